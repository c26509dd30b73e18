//! The requests for one Lease.

use std::convert::Infallible;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedSender};
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::lease::{Identity, Lease};
use crate::base::clock;
use crate::clients::cluster::{
    Api, ApiError, Event, Listed, Need, NewEvent, ObjectId, ObjectKey, Query, Resource, Watch,
};

/// How often a Lease is read while it cannot be watched: a handover still takes under 2 s.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How many polls pass before a forbidden watch is tried again.
const POLLS_WHILE_FORBIDDEN: usize = 60;
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct LeaseApi {
    api: Api,
    pub namespace: String,
    pub name: String,
}

impl Listed for Lease {
    fn resource_version(&self) -> &str {
        self.json()["metadata"]["resourceVersion"].as_str().unwrap_or_default()
    }
}

impl LeaseApi {
    pub fn new(api: &Api, namespace: &str, name: String) -> Self {
        Self { api: api.for_election(), namespace: namespace.to_owned(), name }
    }

    fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }

    pub async fn read(&self, deadline: Instant) -> Result<Option<Lease>, ApiError> {
        self.api.until(deadline).get(Resource::LEASES, &self.key()).await
    }

    /// Creates the Lease, or updates it on condition of the resourceVersion that it carries.
    pub async fn write(&self, lease: &Lease, deadline: Instant) -> Result<Lease, ApiError> {
        let api = self.api.until(deadline);
        if lease.is_stored() {
            api.update(Resource::LEASES, &self.key(), lease.json()).await
        } else {
            api.create(Resource::LEASES, &self.namespace, lease.json()).await
        }
    }

    /// Yields each new state of the Lease, and `None` whenever a read is needed instead. Never ends.
    pub fn changes(self) -> impl Stream<Item = Option<Lease>> + Send {
        let (sender, changes) = mpsc::unbounded();
        let watching = self.watch(sender).into_stream().map(|never| match never {});
        stream::select(changes, watching)
    }

    /// It runs only while the stream is polled, so the channel never holds more than one read.
    async fn watch(self, changes: UnboundedSender<Option<Lease>>) -> Infallible {
        let query = Query {
            namespace: self.namespace.as_str().into(),
            fields: Some(format!("metadata.name={}", self.name)),
            ..Query::all(Resource::LEASES)
        };
        let mut watch = Watch::new(&self.api, query, Need::Required);
        let send = |change| drop(changes.unbounded_send(change));
        let mut has_logged = false;
        loop {
            let followed = watch.follow_once(|event| match event {
                Event::Put(lease) => send(Some(lease)),
                _ => send(None),
            });
            let polls = match followed.await {
                Err(error) if error.lacks_right() => {
                    if !std::mem::replace(&mut has_logged, true) {
                        tracing::info!(lease = self.name, %error, "polling the Lease instead");
                    }
                    POLLS_WHILE_FORBIDDEN
                }
                _ => 1,
            };
            for _ in 0..polls {
                sleep(POLL_INTERVAL).await;
                send(None);
            }
        }
    }

    /// Writes the `LeaderElection` event in the background. The attacher's stock role forbids it.
    pub fn announce(&self, lease: &Lease, lock_name: &str, us: &Identity) {
        let uid = lease.json()["metadata"]["uid"].as_str().unwrap_or_default().into();
        let object = ObjectId { key: self.key(), uid };
        let message = format!("{} became leader", us.holder);
        let component = format!("{lock_name}/{}", us.hostname);
        let api = self.api.until(Instant::now() + EVENT_TIMEOUT);
        tokio::spawn(async move {
            let event = NewEvent {
                resource: Resource::LEASES,
                object: &object,
                is_warning: false,
                reason: "LeaderElection",
                message: &message,
                component: &component,
                time: clock::now(),
            };
            if let Err(error) = api.create_event(event).await {
                tracing::debug!(%error, "cannot write the LeaderElection event");
            }
        });
    }
}
