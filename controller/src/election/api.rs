//! The election's requests. They bypass the controller's limits, so no backlog delays a renewal.

use std::time::Duration;

use chandler_crds::text::sanitize;
use futures::{Stream, StreamExt, stream};
use kube::core::params::{GetParams, PostParams, WatchParams};
use kube::core::{Request, WatchEvent};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::lease::{Identity, Lease};
use crate::clock;
use crate::cluster::{Version, WRITE_TIMEOUT};

/// How often a Lease is read while it cannot be watched: a handover still takes under 2 s.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How many polls pass before a forbidden watch is tried again.
const POLLS_WHILE_FORBIDDEN: usize = 60;
/// How long kube-apiserver keeps a watch open. One that outlasts this has died silently.
const WATCH_SECONDS: u32 = 240;
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request failed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("not found: {0}")]
    NotFound(String),
    #[error("another writer came first")]
    Conflict,
    #[error("missing right: {verb} {resource}")]
    Forbidden { verb: &'static str, resource: &'static str },
    #[error("{0}")]
    Invalid(String),
    #[error("kube-apiserver did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Other(String),
}

impl RequestError {
    fn new(verb: &'static str, resource: &'static str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Other(sanitize(&error.to_string(), 512));
        };
        let message = sanitize(&status.message, 512);
        match status.code {
            // Admission also answers 403, for a namespace that is being deleted, say.
            403 if message.contains("cannot ") => Self::Forbidden { verb, resource },
            404 => Self::NotFound(message),
            409 => Self::Conflict,
            422 => Self::Invalid(message),
            _ => Self::Other(message),
        }
    }
}

const LEASES: &str = "leases.coordination.k8s.io";

/// Sends one request, which must be answered by `deadline`.
pub async fn send<T: DeserializeOwned>(
    client: &kube::Client,
    (verb, resource): (&'static str, &'static str),
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    deadline: Instant,
) -> Result<T, RequestError> {
    let mut request = request.map_err(|error| RequestError::Invalid(error.to_string()))?;
    if request.method() != http::Method::GET {
        let uri = format!("{}?{WRITE_TIMEOUT}", request.uri().path()).parse::<http::Uri>();
        *request.uri_mut() = uri.map_err(|error| RequestError::Invalid(error.to_string()))?;
    }
    let reply = timeout_at(deadline, client.request(request)).await;
    reply.map_err(|_| RequestError::TimedOut)?.map_err(|e| RequestError::new(verb, resource, &e))
}

/// The resourceVersion of an object or a list.
pub fn resource_version(object: &Value) -> Version {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default().into()
}

/// The requests for one Lease.
#[derive(Clone)]
pub struct LeaseApi {
    client: kube::Client,
    pub namespace: String,
    pub name: String,
}

impl LeaseApi {
    pub fn new(client: kube::Client, namespace: &str, name: String) -> Self {
        Self { client, namespace: namespace.to_owned(), name }
    }

    fn collection(&self) -> Request {
        Request::new(format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace))
    }

    pub async fn read(&self, deadline: Instant) -> Result<Option<Lease>, RequestError> {
        let request = self.collection().get(&self.name, &GetParams::default());
        match send(&self.client, ("get", LEASES), request, deadline).await {
            Err(RequestError::NotFound(_)) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Creates the Lease, or updates it on condition of the resourceVersion that it carries.
    pub async fn write(&self, lease: &Lease, deadline: Instant) -> Result<Lease, RequestError> {
        let (params, body) = (PostParams::default(), lease.json().to_string().into_bytes());
        let (verb, request) = if lease.is_stored() {
            ("update", self.collection().replace(&self.name, &params, body))
        } else {
            ("create", self.collection().create(&params, body))
        };
        send(&self.client, (verb, LEASES), request, deadline).await
    }

    /// Yields each new state of the Lease, and `None` whenever a read is needed instead. Never ends.
    pub fn changes(self) -> impl Stream<Item = Option<Lease>> + Send {
        let watches = stream::unfold((self, false), |(api, mut warned)| async move {
            let deadline = Instant::now() + Duration::from_secs(u64::from(WATCH_SECONDS) + 10);
            let (events, polls) = match api.watch(deadline).await {
                Ok(events) => (Some(events), 1),
                Err(error @ RequestError::Forbidden { .. }) => {
                    if !std::mem::replace(&mut warned, true) {
                        tracing::info!(lease = api.name, %error, "polling the Lease instead");
                    }
                    (None, POLLS_WHILE_FORBIDDEN)
                }
                Err(_) => (None, 1),
            };
            let polls = stream::repeat(None).take(polls).then(|hint| async move {
                sleep(POLL_INTERVAL).await;
                hint
            });
            Some((stream::iter(events).flatten().chain(polls), (api, warned)))
        });
        watches.flatten()
    }

    /// A watch with no resourceVersion starts with the current state, so it needs no list.
    async fn watch(
        &self,
        deadline: Instant,
    ) -> Result<impl Stream<Item = Option<Lease>> + Send + use<>, RequestError> {
        let selector = format!("metadata.name={}", self.name);
        let params = WatchParams::default().fields(&selector).timeout(WATCH_SECONDS);
        let request = self.collection().watch(&params.disable_bookmarks(), "");
        let request = request.map_err(|error| RequestError::Invalid(error.to_string()))?;
        let events = timeout_at(deadline, self.client.request_events::<Lease>(request)).await;
        let events = events.map_err(|_| RequestError::TimedOut)?;
        let events = events.map_err(|error| RequestError::new("watch", LEASES, &error))?;
        let changes = events.scan((), |(), event| {
            std::future::ready(match event {
                Ok(WatchEvent::Added(lease) | WatchEvent::Modified(lease)) => Some(Some(lease)),
                Ok(WatchEvent::Deleted(_) | WatchEvent::Bookmark(_)) => Some(None),
                Ok(WatchEvent::Error(_)) | Err(_) => None,
            })
        });
        Ok(changes.take_until(tokio::time::sleep_until(deadline)))
    }

    /// Emits the `LeaderElection` event in the background. The attacher's stock role forbids it.
    pub fn announce(&self, lease: &Lease, lock_name: &str, us: &Identity) {
        let now = clock::now();
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": format!("{}.{:x}", self.name, now.as_nanosecond()) },
            "involvedObject": {
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "namespace": self.namespace,
                "name": self.name,
                "uid": lease.json()["metadata"]["uid"],
            },
            "type": "Normal",
            "reason": "LeaderElection",
            "message": format!("{} became leader", us.holder),
            "source": { "component": format!("{lock_name}/{}", us.hostname) },
            "count": 1,
            "firstTimestamp": format!("{now:.0}"),
            "lastTimestamp": format!("{now:.0}"),
        });
        let request = Request::new(format!("/api/v1/namespaces/{}/events", self.namespace))
            .create(&PostParams::default(), event.to_string().into_bytes());
        let (client, deadline) = (self.client.clone(), Instant::now() + EVENT_TIMEOUT);
        tokio::spawn(async move {
            if let Err(error) =
                send::<Value>(&client, ("create", "events"), request, deadline).await
            {
                tracing::debug!(%error, "cannot emit the LeaderElection event");
            }
        });
    }
}
