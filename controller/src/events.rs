//! Kubernetes events, written on a lane of their own so that they never hold up an operation.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use crate::cluster::{Api, ApiError, ObjectId, ObjectKey, Patch, Refusal, Resource};
use crate::config::Part;
use crate::engine::Context;

/// Past this many waiting events of one severity, new ones are dropped.
const MAX_WAITING: usize = 10_000;
/// Routine events wait for operations to pause this long, so that a burst gets kube-apiserver first.
const LULL: Duration = Duration::from_millis(500);
/// They wait no longer than this.
const MAX_DELAY: Duration = Duration::from_secs(15);
/// A repeat within this time raises the count of the earlier event.
const FOLD_WINDOW: Duration = Duration::from_mins(10);
const MAX_REMEMBERED: usize = 2048;

/// The reasons of the Go sidecars' events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum EventReason {
    Provisioning,
    ProvisioningSucceeded,
    ProvisioningFailed,
    VolumeFailedDelete,
    Resizing,
    FileSystemResizeRequired,
    VolumeResizeSuccessful,
    VolumeResizeFailed,
    VolumeModify,
    VolumeModifySuccessful,
    VolumeModifyCanceled,
    VolumeModifyFailed,
    /// Ours: a PV in in-tree form, which is not served.
    InTreeVolume,
    /// Ours: a request was given up, and may have left something in the backend.
    PossibleLeak,
    /// Ours: the new volume is not where the claim's pod is to run.
    VolumeUnreachable,
}

impl EventReason {
    pub fn on_claim(self, claim: &ObjectId, message: impl ToString) -> Notice {
        Notice {
            resource: Resource::CLAIMS,
            object: claim.clone(),
            reason: self,
            message: message.to_string(),
        }
    }

    pub fn on_volume(self, volume: &ObjectId, message: impl ToString) -> Notice {
        Notice { resource: Resource::VOLUMES, ..self.on_claim(volume, message) }
    }

    fn is_warning(self) -> bool {
        use EventReason::*;
        matches!(
            self,
            ProvisioningFailed
                | VolumeFailedDelete
                | VolumeResizeFailed
                | VolumeModifyFailed
                | InTreeVolume
                | PossibleLeak
                | VolumeUnreachable
        )
    }

    fn is_provisioners(self) -> bool {
        use EventReason::*;
        matches!(
            self,
            Provisioning
                | ProvisioningSucceeded
                | ProvisioningFailed
                | VolumeFailedDelete
                | InTreeVolume
                | PossibleLeak
                | VolumeUnreachable
        )
    }
}

/// An event that is yet to be written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Notice {
    resource: Resource,
    object: ObjectId,
    reason: EventReason,
    message: String,
}

/// Takes events without ever waiting.
#[derive(Clone, Debug, Default)]
pub struct Events(Arc<Outbox>);

#[derive(Debug, Default)]
struct Outbox {
    warnings: Mutex<VecDeque<Pending>>,
    routine: Mutex<VecDeque<Pending>>,
    filled: Notify,
}

#[derive(Debug)]
struct Pending {
    notice: Notice,
    time: Timestamp,
    queued: Instant,
}

impl Events {
    pub fn write(&self, notice: Notice) {
        let mut line =
            if notice.reason.is_warning() { self.0.warnings.lock() } else { self.0.routine.lock() };
        if line.len() < MAX_WAITING {
            line.push_back(Pending { notice, time: crate::clock::now(), queued: Instant::now() });
            self.0.filled.notify_one();
        }
    }

    /// The next event: a warning, or else a routine one that `is_due`.
    fn take(&self, is_due: impl FnOnce(&mut Pending) -> bool) -> Option<Pending> {
        let warning = self.0.warnings.lock().pop_front();
        warning.or_else(|| self.0.routine.lock().pop_front_if(is_due))
    }
}

/// Writes the events, one at a time.
pub struct EventWriter {
    events: Events,
    provisioner: Reporter,
    resizer: Reporter,
    /// Recent events that may repeat: their name, their count, and when they were first written.
    written: BTreeMap<Notice, (ObjectKey, u32, Instant)>,
    has_reported_denial: bool,
}

/// A part, as the source of events.
struct Reporter {
    component: String,
    api: Api,
}

impl EventWriter {
    pub fn new(context: &Context) -> Self {
        let (driver, hostname) = (&context.settings.driver, &context.settings.config.hostname);
        let reporter =
            |part, component| Reporter { component, api: context.api_of(part).background() };
        let instance =
            uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        Self {
            events: context.events.clone(),
            provisioner: reporter(Part::Provisioner, format!("{driver}_{hostname}_{instance}")),
            resizer: reporter(Part::Resizer, format!("external-resizer {driver}")),
            written: BTreeMap::new(),
            has_reported_denial: false,
        }
    }

    pub async fn run(&mut self) -> Infallible {
        loop {
            let is_quiet = self.provisioner.api.idle_for() >= LULL;
            if let Some(pending) =
                self.events.take(|oldest| is_quiet || oldest.queued.elapsed() >= MAX_DELAY)
            {
                self.send(pending).await;
            } else if self.events.0.routine.lock().is_empty() {
                self.events.0.routine.lock().shrink_to_fit();
                self.events.0.filled.notified().await;
            } else {
                sleep(LULL / 10).await;
            }
        }
    }

    /// Writes whatever is waiting.
    pub async fn flush(&mut self) {
        while let Some(pending) = self.events.take(|_| true) {
            self.send(pending).await;
        }
    }

    async fn send(&mut self, pending: Pending) {
        match self.repeat_or_create(pending).await {
            Err(error) if error.refusal == Refusal::Forbidden && !self.has_reported_denial => {
                self.has_reported_denial = true;
                warn!("an event was lost: {error}");
            }
            Err(error) => debug!("an event was lost: {error}"),
            Ok(()) => {}
        }
    }

    async fn repeat_or_create(
        &mut self,
        Pending { notice, time, .. }: Pending,
    ) -> Result<(), ApiError> {
        let reporter =
            if notice.reason.is_provisioners() { &self.provisioner } else { &self.resizer };
        if let Some((key, count, first)) = self.written.get_mut(&notice)
            && first.elapsed() < FOLD_WINDOW
        {
            *count += 1;
            let patch = Patch::Merge(json!({ "count": count, "lastTimestamp": Time(time) }));
            match reporter.api.patch::<IgnoredAny>(Resource::EVENTS, key, &patch).await {
                Err(error) if error.is_denied() => {}
                result => return result.map(drop),
            }
        }
        let key = reporter.create(&notice, time).await?;
        if notice.reason != EventReason::ProvisioningSucceeded {
            if self.written.len() >= MAX_REMEMBERED {
                self.written.clear();
            }
            self.written.insert(notice, (key, 1, Instant::now()));
        }
        Ok(())
    }
}

impl Reporter {
    async fn create(&self, notice: &Notice, time: Timestamp) -> Result<ObjectKey, ApiError> {
        let ObjectKey { namespace, name } = &notice.object.key;
        // A name has at most 253 characters, and a label may not end in a dash.
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let unique = time.as_nanosecond() + i128::from(fastrand::u16(..1000));
        let key = ObjectKey::new(
            if namespace.is_empty() { "default" } else { namespace },
            format!("{stem}.{unique:x}"),
        );
        let component = &self.component;
        let event = json!({
            "apiVersion": Resource::EVENTS.api_version,
            "kind": Resource::EVENTS.kind,
            "metadata": key,
            "involvedObject": {
                "apiVersion": notice.resource.api_version,
                "kind": notice.resource.kind,
                "namespace": namespace,
                "name": name,
                "uid": notice.object.uid,
            },
            "type": if notice.reason.is_warning() { "Warning" } else { "Normal" },
            "reason": notice.reason,
            "message": notice.message,
            "source": { "component": component },
            "reportingComponent": component,
            "firstTimestamp": Time(time),
            "lastTimestamp": Time(time),
            "count": 1,
        });
        self.api.create::<IgnoredAny>(Resource::EVENTS, &key.namespace, &event).await?;
        Ok(key)
    }
}
