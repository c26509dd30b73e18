//! Kubernetes events, written on a lane of their own so that they never hold up an operation.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::clients::cluster::{
    Api, ApiError, ErrorKind, NewEvent, ObjectId, ObjectKey, Patch, Resource,
};
use crate::model::queue::WaitKind;

/// Past this many waiting events of one severity, new ones are dropped.
const MAX_WAITING: usize = 10_000;
/// Past this many unwritten events about waits, further ones are held back.
const BACKLOG: usize = 100;
/// Routine events wait for operations to pause this long, so that a burst gets kube-apiserver first.
const LULL: Duration = Duration::from_millis(500);
/// They wait no longer than this.
const MAX_DELAY: Duration = Duration::from_secs(15);
/// A repeat within this time raises the count of the earlier event.
const FOLD_WINDOW: Duration = Duration::from_mins(10);
const MAX_REMEMBERED: usize = 2048;

/// The reasons of the Go sidecars' events, under the names that they are written with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    SnapshotCreationFailed,
    SnapshotContentCheckandUpdateFailed,
    SnapshotDeleteError,
    GroupSnapshotCreationFailed,
    GroupSnapshotContentCheckandUpdateFailed,
    GroupSnapshotDeleteError,
    /// Ours: an in-tree PV that `--ignore-in-tree-volumes` leaves alone.
    InTreeVolume,
    /// Ours: a request was given up, and may have left something in the backend.
    PossibleLeak,
    /// Ours: the new volume is not where the claim's pod is to run, or a volume has lost its nodes.
    VolumeUnreachable,
    /// Ours: a class's template capacity is no quantity.
    InvalidTemplateCapacity,
    /// Ours: why an operation waits. It is written under the name of `reason`.
    Waiting {
        reason: Reason,
        part: Part,
        /// Tells the operation from the claim's others.
        operation: u64,
        /// How many times in a row this has been said.
        count: u32,
    },
}

impl EventReason {
    pub fn on(self, resource: Resource, object: &ObjectId, message: impl ToString) -> Notice {
        Notice { resource, object: object.clone(), reason: self, message: message.to_string() }
    }

    pub fn on_claim(self, claim: &ObjectId, message: impl ToString) -> Notice {
        self.on(Resource::CLAIMS, claim, message)
    }

    pub fn on_volume(self, volume: &ObjectId, message: impl ToString) -> Notice {
        self.on(Resource::VOLUMES, volume, message)
    }

    pub fn on_class(self, class: &ObjectId, message: impl ToString) -> Notice {
        self.on(Resource::CLASSES, class, message)
    }

    fn name(self) -> String {
        match self {
            Self::Waiting { reason, .. } => reason.to_string(),
            _ => format!("{self:?}"),
        }
    }

    fn is_warning(self) -> bool {
        use EventReason::*;
        match self {
            Waiting { reason, .. } => WaitKind::of(reason) == WaitKind::Fault,
            ProvisioningFailed
            | VolumeFailedDelete
            | VolumeResizeFailed
            | VolumeModifyFailed
            | SnapshotCreationFailed
            | SnapshotContentCheckandUpdateFailed
            | SnapshotDeleteError
            | GroupSnapshotCreationFailed
            | GroupSnapshotContentCheckandUpdateFailed
            | GroupSnapshotDeleteError
            | InTreeVolume
            | PossibleLeak
            | VolumeUnreachable
            | InvalidTemplateCapacity => true,
            Provisioning
            | ProvisioningSucceeded
            | Resizing
            | FileSystemResizeRequired
            | VolumeResizeSuccessful
            | VolumeModify
            | VolumeModifySuccessful
            | VolumeModifyCanceled => false,
        }
    }

    /// The part in whose name, and under whose rate limit, the event is written.
    fn part(self) -> Part {
        use EventReason::*;
        match self {
            Waiting { part, .. } => part,
            Provisioning
            | ProvisioningSucceeded
            | ProvisioningFailed
            | VolumeFailedDelete
            | InTreeVolume
            | PossibleLeak
            | VolumeUnreachable
            | InvalidTemplateCapacity => Part::Provisioner,
            Resizing
            | FileSystemResizeRequired
            | VolumeResizeSuccessful
            | VolumeResizeFailed
            | VolumeModify
            | VolumeModifySuccessful
            | VolumeModifyCanceled
            | VolumeModifyFailed => Part::Resizer,
            SnapshotCreationFailed
            | SnapshotContentCheckandUpdateFailed
            | SnapshotDeleteError
            | GroupSnapshotCreationFailed
            | GroupSnapshotContentCheckandUpdateFailed
            | GroupSnapshotDeleteError => Part::Snapshotter,
        }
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
    /// One fault can cause thousands of these, so they go last.
    waits: Mutex<VecDeque<Pending>>,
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
        let mut line = match notice.reason {
            EventReason::Waiting { .. } => self.0.waits.lock(),
            reason if reason.is_warning() => self.0.warnings.lock(),
            _ => self.0.routine.lock(),
        };
        if line.len() < MAX_WAITING {
            line.push_back(Pending {
                notice,
                time: crate::base::clock::now(),
                queued: Instant::now(),
            });
            self.0.filled.notify_one();
        }
    }

    /// Whether the writer is far behind with the events about waits.
    pub fn is_backed_up(&self) -> bool {
        self.0.waits.lock().len() >= BACKLOG
    }

    /// Takes what is waiting, each as `Type Reason name: message`.
    #[cfg(test)]
    pub fn drain(&self) -> Vec<String> {
        let line = |Pending { notice: Notice { object, reason, message, .. }, .. }| {
            let kind = if reason.is_warning() { "Warning" } else { "Normal" };
            format!("{kind} {} {}: {message}", reason.name(), object.key.name)
        };
        std::iter::from_fn(|| self.take(|_| true)).map(line).collect()
    }

    /// The next event: a warning, or else a routine one that `is_due`, or else one about a wait.
    fn take(&self, is_due: impl FnOnce(&mut Pending) -> bool) -> Option<Pending> {
        let warning = self.0.warnings.lock().pop_front();
        warning
            .or_else(|| self.0.routine.lock().pop_front_if(is_due))
            .or_else(|| self.0.waits.lock().pop_front())
    }
}

/// Writes the events, one at a time.
pub struct EventWriter {
    events: Events,
    /// By `Part as usize`.
    reporters: [Reporter; Part::ALL.len()],
    /// Recent events that may repeat: their name, their count, and when they were first written.
    written: BTreeMap<Notice, (ObjectKey, u32, Instant)>,
    has_reported_denial: bool,
    /// How often a warning is renewed.
    refresh: Duration,
}

/// The source of the snapshotter's events.
pub fn snapshotter_component(driver: &str) -> String {
    format!("csi-snapshotter {driver}")
}

/// A part, as the source of events.
struct Reporter {
    component: String,
    api: Api,
}

impl EventWriter {
    /// `api_of` gives each part's handle on kube-apiserver.
    pub fn new(events: Events, settings: &Settings, api_of: impl Fn(Part) -> Api) -> Self {
        let (driver, hostname) = (&settings.driver, &settings.config.hostname);
        let instance =
            uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        let reporters = Part::ALL.map(|part| {
            let component = match part {
                Part::Provisioner => format!("{driver}_{hostname}_{instance}"),
                Part::Attacher => format!("external-attacher {driver}"),
                Part::Resizer => format!("external-resizer {driver}"),
                Part::Snapshotter => snapshotter_component(driver),
            };
            Reporter { component, api: api_of(part).background() }
        });
        Self {
            events,
            reporters,
            written: BTreeMap::new(),
            has_reported_denial: false,
            refresh: settings.event_refresh,
        }
    }

    pub async fn run(&mut self) -> Infallible {
        loop {
            let is_quiet = self.reporters.iter().all(|reporter| reporter.api.idle_for() >= LULL);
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
            Err(error) if error.kind == ErrorKind::Forbidden && !self.has_reported_denial => {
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
        let reporter = &self.reporters[notice.reason.part() as usize];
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
        let event = NewEvent {
            resource: notice.resource,
            object: &notice.object,
            is_warning: notice.reason.is_warning(),
            reason: &notice.reason.name(),
            message: &notice.message,
            component: &reporter.component,
            time,
        };
        if let EventReason::Waiting { reason, operation, count, .. } = notice.reason {
            // Under a name that any leader would choose, the claim has each reason once.
            let uid = notice.object.uid.to_string();
            let suffix = crate::base::digest::of(&[&uid, &operation.to_string(), reason.as_str()]);
            return reporter.api.put_event(event, i128::from(suffix as u64), count).await;
        }
        let key = if notice.resource == Resource::CLASSES {
            // Every per-node instance has this to say. Under one name, only the first is stored.
            let period = time.as_second().unsigned_abs() / self.refresh.as_secs().max(1);
            let uid = notice.object.uid.to_string();
            let suffix = crate::base::digest::of(&[&uid, &notice.message, &period.to_string()]);
            reporter.api.create_event_as(event, i128::from(suffix as u64)).await?
        } else {
            reporter.api.create_event(event).await?
        };
        if notice.reason != EventReason::ProvisioningSucceeded {
            if self.written.len() >= MAX_REMEMBERED {
                self.written.clear();
            }
            self.written.insert(notice, (key, 1, Instant::now()));
        }
        Ok(())
    }
}
