//! Lists a resource page by page, then follows it, for as long as it is polled.
//!
//! Only a watch that ran to its timeout is resumed. During any other gap etcd may have been
//! restored, and kube-apiserver accepts a version of the lost history without a word, whether it
//! lies in the future or has been given out again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, info, warn};

use super::frames::{Format, Frames};
use super::receiver::{EventType, Milestone, Receiver, Typed, status_in};
use super::reply::{BadPage, ListPage};
use super::request::Request;
use super::{Api, ApiError, ErrorKind, Event, GroupVersion, Listed, ObjectKey, Query, Version};
use crate::base::config::Retry;

/// The server ends a watch after this many seconds, plus up to as many again.
const WATCH_SECONDS: u32 = 240;
/// How far from its timeout a watch may end, and how soon the next must then be open.
const SLACK: Duration = Duration::from_secs(5);
/// Bookmarks come every minute, so a longer silence means a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(150);
const RETRY: Retry = Retry { start: Duration::from_millis(100), max: Duration::from_secs(3) };
/// For a resource that is not granted or not installed, which may change at any time.
const RETRY_DENIED: Retry =
    Retry { start: Duration::from_millis(500), max: Duration::from_secs(30) };

/// What it means when a resource is denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    group_version: Option<Arc<GroupVersion>>,
    /// The last version that was listed or watched.
    version: Option<Version>,
    next: Next,
    has_followed: bool,
    failures: u32,
    /// The failure that was last logged, so that a lasting one takes one line.
    reported: Option<ErrorKind>,
    /// The object that was last logged as the one at which the list stops.
    malformed: Option<ObjectKey>,
}

/// How the next attempt begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    List,
    /// With a watch from the last version, which must be open by this time.
    Resume(Instant),
    /// The watch could not be opened. A list is due once it can, and would be wasted until then.
    Probe,
}

impl Watch {
    pub fn new(api: &Api, query: Query, need: Need) -> Self {
        let poll_interval = Duration::from_mins(1);
        Self {
            api: api.background(),
            query,
            need,
            poll_interval,
            group_version: None,
            version: None,
            next: Next::List,
            has_followed: false,
            failures: 0,
            reported: None,
            malformed: None,
        }
    }

    /// Sets the gap between lists of an optional resource that may be listed but not watched.
    pub fn polling_every(self, poll_interval: Duration) -> Self {
        Self { poll_interval, ..self }
    }

    /// Reads a kind of the group snapshot API in whichever version the cluster serves.
    pub fn in_version(self, version: &Arc<GroupVersion>) -> Self {
        Self { group_version: Some(version.clone()), ..self }
    }

    /// Starts with a fresh list, also when it is called again after being dropped.
    pub async fn run<T: Listed>(&mut self, mut emit: impl FnMut(Event<T>) + Send) -> Infallible {
        self.run_into(&mut Typed(&mut emit)).await
    }

    async fn run_into(&mut self, receiver: &mut dyn Receiver) -> Infallible {
        let went_back = self.api.went_back.clone();
        loop {
            tokio::select! {
                biased;
                // Forgetting the version keeps this watch from raising the same alarm again.
                () = went_back.notified() => self.version = None,
                never = self.keep_following(receiver) => return never,
            }
        }
    }

    async fn keep_following(&mut self, receiver: &mut dyn Receiver) -> Infallible {
        self.next = Next::List;
        loop {
            let started = Instant::now();
            let result = self.list_and_follow(receiver).await;
            // A stream that ends at once, cleanly or not, must not spin.
            self.failures =
                if started.elapsed() > RETRY.max { 0 } else { self.failures.saturating_add(1) };
            let retry = match result {
                Ok(()) => RETRY,
                Err(error) => self.recover(&error, receiver),
            };
            sleep(retry.gap(self.failures)).await;
        }
    }

    fn recover(&mut self, error: &ApiError, receiver: &mut dyn Receiver) -> Retry {
        if error.kind == ErrorKind::Expired {
            debug!(resource = %self.query.resource, "the watch expired; listing again");
            self.next = Next::List;
            return RETRY;
        }
        let is_news = self.reported.replace(error.kind) != Some(error.kind);
        match (error.is_denied(), self.need) {
            (true, Need::Optional(consequence)) => {
                if is_news {
                    info!("{consequence}: {error}");
                }
                receiver.milestone(Milestone::Denied);
                let may_list = std::mem::replace(&mut self.next, Next::List) != Next::List;
                let poll = Retry { start: self.poll_interval, max: self.poll_interval };
                // One refusal may come from a kube-apiserver that has yet to load its roles.
                return if may_list && !is_news { poll } else { RETRY_DENIED };
            }
            (true, Need::Required) => {
                if is_news {
                    error!("waiting for a missing right: {error}");
                }
                if !self.has_followed {
                    receiver.milestone(Milestone::Denied);
                }
            }
            (false, _) if is_news => warn!("waiting for kube-apiserver: {error}"),
            (false, _) => {}
        }
        RETRY
    }

    async fn list_and_follow(&mut self, receiver: &mut dyn Receiver) -> Result<(), ApiError> {
        let open_by = match self.next {
            Next::List => {
                self.list(receiver).await?;
                // However slow, or a slow kube-apiserver would be listed for ever.
                None
            }
            Next::Resume(open_by) => Some(open_by),
            Next::Probe => Some(Instant::now()),
        };
        let (request, lifetime) = self.request();
        self.next = Next::Probe;
        let response = self.api.open(&request).await?;
        self.next = Next::List;
        if open_by.is_some_and(|open_by| open_by <= Instant::now()) {
            return Ok(());
        }
        if self.reported.take().is_some() {
            info!(resource = %self.query.resource, "the watch is up");
        }
        self.has_followed = true;
        receiver.milestone(Milestone::Following);

        let end = Instant::now() + lifetime;
        self.follow(&request, response, lifetime, receiver).await?;
        if Instant::now() + SLACK >= end {
            self.next = Next::Resume(end + SLACK);
        }
        Ok(())
    }

    /// Opens one watch, which starts with the present objects and so needs no list. Returns when
    /// it ends.
    pub async fn follow_once<T: Listed>(
        &mut self,
        mut emit: impl FnMut(Event<T>) + Send,
    ) -> Result<(), ApiError> {
        self.version = None;
        let (request, lifetime) = self.request();
        let response = self.api.open(&request).await?;
        self.follow(&request, response, lifetime, &mut Typed(&mut emit)).await
    }

    /// A watch from the last version, and how long kube-apiserver will keep it open.
    fn request(&self) -> (Request, Duration) {
        let seconds = WATCH_SECONDS + fastrand::u32(..WATCH_SECONDS);
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", self.version.as_ref().map_or("", Version::as_str)),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        (self.query.request("watch", &parameters), Duration::from_secs(seconds.into()))
    }

    /// Returns when kube-apiserver ends the stream.
    async fn follow(
        &mut self,
        request: &Request,
        response: http::Response<Body>,
        lifetime: Duration,
        receiver: &mut dyn Receiver,
    ) -> Result<(), ApiError> {
        // Without a watch cache there are no bookmarks. HTTP/2 has its pings then.
        let has_pings = response.version() == http::Version::HTTP_2;
        let mut patience = if has_pings { lifetime + SLACK } else { MAX_SILENCE };
        let silent = |_| request.error(ErrorKind::Unknown, "the connection has gone silent");
        let format = Format::of(response.headers());
        let (mut body, mut events) = (response.into_body(), Frames::new(format));
        while let Some(frame) = timeout(patience, body.frame()).await.map_err(silent)? {
            let frame = frame.map_err(|error| request.transport_error(&error))?;
            let Some(chunk) = frame.data_ref() else { continue };
            events.push(chunk);
            while let Some(event) = events.pop().map_err(|error| request.transport_error(&error))? {
                let read = receiver.frame(format, &event);
                let (change, version) = read.ok_or_else(|| self.stream_error(format, &event))?;
                self.version = Some(version);
                if change == EventType::Bookmark {
                    patience = MAX_SILENCE;
                }
            }
        }
        Ok(())
    }

    async fn list(&mut self, receiver: &mut dyn Receiver) -> Result<(), ApiError> {
        if let Some(version) = &self.group_version {
            self.query.resource = version.discover(&self.api, self.query.resource).await?;
        }
        let (mut version, mut after) = (None, String::new());
        loop {
            let request = self.query.page(&after);
            let page = self.api.fetch(&request).await?;
            let metadata = request.decode::<ListPage<IgnoredAny>>(&page)?.metadata;
            if version.is_none() {
                self.note_list(version.insert(metadata.resource_version.as_str().into()));
                receiver.milestone(Milestone::Listing);
            }
            if let Err(BadPage { why, item }) = receiver.page(&page) {
                self.note_malformed(item);
                return Err(request.unreadable(&why));
            }
            after = metadata.next;
            if after.is_empty() {
                receiver.milestone(Milestone::Listed);
                self.version = version;
                self.malformed = None;
                return Ok(());
            }
        }
    }

    fn note_malformed(&mut self, item: Option<ObjectKey>) {
        if let Some(key) = item.filter(|key| self.malformed.as_ref() != Some(key)) {
            error!(resource = %self.query.resource, "the object {key} is malformed, and stops the list");
            self.malformed = Some(key);
        }
    }

    /// Forgets the last version, and tells every watch if the new list's is older.
    fn note_list(&mut self, version: &Version) {
        if let Some(last) = self.version.take().filter(|last| version.is_before(last)) {
            warn!(
                resource = %self.query.resource,
                "the resource version went back from {last} to {version}, as after a restore of etcd; \
                 listing everything again"
            );
            self.api.went_back.notify_waiters();
        }
    }

    fn stream_error(&self, format: Format, frame: &[u8]) -> ApiError {
        let resource = self.query.resource;
        match status_in(format, frame) {
            Some(status) => ApiError::from_status("watch", resource, &status),
            None => ApiError::new(ErrorKind::Unknown, "watch", resource, "unreadable event"),
        }
    }
}
