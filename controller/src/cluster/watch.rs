//! Lists a resource page by page, then follows it, for as long as it is polled.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, info, warn};

use super::error::Status;
use super::{Api, ApiError, Query, Refusal};
use crate::config::Retry;

/// The server ends a watch after this many seconds, plus up to as many again.
const WATCH_SECONDS: u32 = 240;
/// Bookmarks come every minute, so a longer silence means a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(150);
const RETRY: Retry = Retry { start: Duration::from_millis(100), max: Duration::from_secs(3) };
/// For a resource that is not granted or not installed, which may change at any time.
const RETRY_DENIED: Retry =
    Retry { start: Duration::from_millis(500), max: Duration::from_secs(30) };

/// What a watch decodes objects into. It must also accept a bookmark's nearly empty object.
pub trait Listed: DeserializeOwned {
    fn resource_version(&self) -> &str;
}

/// What a watch tells its owner.
pub enum Event<T> {
    /// A list begins. Whatever is not put before `Listed` was deleted in the meantime.
    Listing,
    Put(T),
    Deleted(T),
    Listed,
    /// The list is complete and changes are flowing.
    Following,
    /// An optional resource is not granted or not installed.
    Denied,
}

/// What it means when a resource is denied.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Nothing works without it, so it is waited for.
    Required,
    /// The text says what happens without it.
    Optional(&'static str),
}

/// A list and watch that recovers from every failure.
pub struct Watch {
    api: Api,
    query: Query,
    need: Need,
    poll_interval: Duration,
    /// Where to resume; `None` calls for a list.
    version: Option<String>,
    failures: u32,
    /// The failure that was last logged, so that a lasting one takes one line.
    reported: Option<Refusal>,
}

#[derive(Deserialize)]
struct Line<T> {
    #[serde(rename = "type")]
    change: Change,
    object: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Change {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Watch {
    pub fn new(api: &Api, query: Query, need: Need) -> Self {
        let poll_interval = Duration::from_mins(1);
        Self {
            api: api.background(),
            query,
            need,
            poll_interval,
            version: None,
            failures: 0,
            reported: None,
        }
    }

    /// Sets the gap between lists of an optional resource that may be listed but not watched.
    pub fn polling_every(self, poll_interval: Duration) -> Self {
        Self { poll_interval, ..self }
    }

    /// Starts with a fresh list, also when it is called again after being dropped.
    pub async fn run<T: Listed>(&mut self, mut emit: impl FnMut(Event<T>)) -> Infallible {
        self.version = None;
        loop {
            let started = Instant::now();
            let result = self.list_and_follow(&mut emit).await;
            // A stream that ends at once, cleanly or not, must not spin.
            self.failures =
                if started.elapsed() > RETRY.max { 0 } else { self.failures.saturating_add(1) };
            let retry = match result {
                Ok(()) => RETRY,
                Err(error) => self.recover(&error, &mut emit),
            };
            sleep(retry.gap(self.failures)).await;
        }
    }

    fn recover<T>(&mut self, error: &ApiError, emit: &mut impl FnMut(Event<T>)) -> Retry {
        if error.refusal == Refusal::Expired {
            debug!(resource = %self.query.resource, "the watch expired; listing again");
            self.version = None;
            return RETRY;
        }
        let is_news = self.reported.replace(error.refusal) != Some(error.refusal);
        match (error.is_denied(), self.need) {
            (true, Need::Optional(consequence)) => {
                if is_news {
                    info!("{consequence}: {error}");
                }
                emit(Event::Denied);
                let may_list = self.version.take().is_some();
                let poll = Retry { start: self.poll_interval, max: self.poll_interval };
                // One refusal may come from a kube-apiserver that has yet to load its roles.
                return if may_list && !is_news { poll } else { RETRY_DENIED };
            }
            (true, Need::Required) if is_news => error!("waiting for a missing right: {error}"),
            (false, _) if is_news => warn!("waiting for kube-apiserver: {error}"),
            _ => {}
        }
        RETRY
    }

    async fn list_and_follow<T: Listed>(
        &mut self,
        emit: &mut impl FnMut(Event<T>),
    ) -> Result<(), ApiError> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list(emit).await?,
        };
        let seconds = (WATCH_SECONDS + fastrand::u32(..WATCH_SECONDS)).to_string();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &version),
            ("timeoutSeconds", &seconds),
        ];
        let accept =
            "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
        let request = self.query.request("watch", &parameters, accept);
        self.version = Some(version);
        let mut body = self.api.open(&request).await?.into_body();
        if self.reported.take().is_some() {
            info!(resource = %self.query.resource, "the watch is up");
        }
        emit(Event::Following);

        let mut partial = Vec::new();
        while let Ok(Some(frame)) = timeout(MAX_SILENCE, body.frame()).await {
            let frame = frame.map_err(|error| request.transport_error(&error))?;
            let Some(chunk) = frame.data_ref() else { continue };
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', chunk) {
                partial.extend_from_slice(&chunk[start..end]);
                self.dispatch(&partial, emit)?;
                partial.clear();
                start = end + 1;
            }
            partial.extend_from_slice(&chunk[start..]);
        }
        Ok(())
    }

    async fn list<T: Listed>(&self, emit: &mut impl FnMut(Event<T>)) -> Result<String, ApiError> {
        let mut page = self.api.page(&self.query, "").await?;
        emit(Event::Listing);
        loop {
            page.items.into_iter().flatten().map(Event::Put).for_each(&mut *emit);
            if page.metadata.next.is_empty() {
                emit(Event::Listed);
                return Ok(page.metadata.resource_version);
            }
            page = self.api.page(&self.query, &page.metadata.next).await?;
        }
    }

    fn dispatch<T: Listed>(
        &mut self,
        line: &[u8],
        emit: &mut impl FnMut(Event<T>),
    ) -> Result<(), ApiError> {
        let (change, object) = match serde_json::from_slice::<Line<T>>(line) {
            Ok(Line { change: Change::Error, .. }) | Err(_) => return Err(self.stream_error(line)),
            Ok(Line { change, object }) => (change, object),
        };
        self.version = Some(object.resource_version().to_owned());
        match change {
            Change::Added | Change::Modified => emit(Event::Put(object)),
            Change::Deleted => emit(Event::Deleted(object)),
            Change::Bookmark | Change::Error => {}
        }
        Ok(())
    }

    /// After an error inside the stream only a list is sure to make progress.
    fn stream_error(&mut self, line: &[u8]) -> ApiError {
        self.version = None;
        match serde_json::from_slice::<Line<Status>>(line) {
            Ok(Line { change: Change::Error, object }) => {
                ApiError::from_status("watch", self.query.resource, &object)
            }
            _ => ApiError::new(Refusal::Unknown, "watch", self.query.resource, "unreadable event"),
        }
    }
}
