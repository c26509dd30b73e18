//! Everything outside the controller, behind one lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::backend::Backend;
use super::invariants::Violation;
use super::replica::{CrashPoint, Process};
use super::reports::Reports;
use super::snapshots::Snapshots;
use super::store::{self, CLAIMS, JOURNALS, Object, Store, VOLUMES};
use super::weather::Weather;
use crate::base::names::{PUBLISHED, SELECTED_NODE};
use crate::base::part::Part;
use crate::clients::election::lease_name;

pub const DRIVER: &str = "sim.csi.chandler.dev";
pub const NAMESPACE: &str = "default";
pub const ZONE_KEY: &str = "zone";
/// Each node is a zone of its own, under the same name.
pub const NODES: [&str; 3] = ["a", "b", "c"];

/// Who last renewed a Lease, and when.
pub struct Holder {
    pub process: u32,
    pub renewed: Instant,
}

pub struct World {
    pub store: Store,
    pub backend: Backend,
    pub weather: Weather,
    /// When the last passing fault so far ends.
    pub disturbed_until: Instant,
    /// Cancelled while kube-apiserver is down.
    pub server_stopped: CancellationToken,
    pub restores: u32,
    /// The handles of PVs that a restore brought back after their volumes were deleted.
    pub deleted_before_restore: BTreeSet<String>,
    pub reports: Reports,
    pub snapshots: Snapshots,
    /// Whether the journal's CRD is installed.
    pub has_journal: bool,
    /// A crash that is planned rather than left to the weather.
    pub crash_point: Option<CrashPoint>,
    /// Makes the next driver call panic inside the controller.
    pub plants_panic: bool,
    pub planted_panics: u32,
    pub processes: u32,
    /// The latest process of each replica.
    pub replicas: BTreeMap<&'static str, Weak<Process>>,
    pub crashes: u32,
    pub crashed: Arc<Notify>,
    /// By the name of the Lease.
    pub holders: BTreeMap<String, Holder>,
    /// The volumes whose PV was deleted under Retain. They must stay for ever.
    pub retained: BTreeSet<String>,
    /// The PVs that a controller has read live as ready for deletion. No rescue can be in time.
    pub condemned: BTreeSet<String>,
    /// By zone, the volumes deleted with no PV since the last takeover or reclaimed PV.
    pub discards: BTreeMap<String, u32>,
    /// Wakes the simulated kube-controller-manager.
    pub changed: Arc<Notify>,
    written: Arc<Notify>,
    pub violation: Option<Violation>,
    pub trace: Vec<String>,
    started: Instant,
}

/// A handle on the world.
#[derive(Clone)]
pub struct Shared {
    world: Arc<Mutex<World>>,
    in_flight: TaskTracker,
}

impl Shared {
    pub fn new(weather: Weather) -> Self {
        let world = World {
            store: Store::default(),
            backend: Backend::default(),
            weather,
            disturbed_until: Instant::now(),
            server_stopped: CancellationToken::new(),
            restores: 0,
            deleted_before_restore: BTreeSet::new(),
            reports: Reports::default(),
            snapshots: Snapshots::default(),
            has_journal: true,
            crash_point: None,
            plants_panic: false,
            planted_panics: 0,
            processes: 0,
            replicas: BTreeMap::new(),
            crashes: 0,
            crashed: Arc::default(),
            holders: BTreeMap::new(),
            retained: BTreeSet::new(),
            condemned: BTreeSet::new(),
            discards: BTreeMap::new(),
            changed: Arc::default(),
            written: Arc::default(),
            violation: None,
            trace: vec![format!("{weather:?}")],
            started: Instant::now(),
        };
        Self { world: Arc::new(Mutex::new(world)), in_flight: TaskTracker::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    /// Marks a request or a call as under way, which keeps the run from ending.
    pub fn busy(&self) -> TaskTrackerToken {
        self.in_flight.token()
    }

    pub fn is_quiet(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Waits out a delay that is a fault.
    pub async fn delay(&self, length: Duration) {
        self.lock().disturb(length);
        sleep(length).await;
    }

    /// Waits for the write that makes `condition` hold. Says whether it came within `limit`.
    pub async fn wait_for(&self, limit: Duration, condition: impl Fn() -> bool) -> bool {
        let written = self.lock().written.clone();
        let wait = async {
            while !condition() {
                written.notified().await;
            }
        };
        timeout(limit, wait).await.is_ok()
    }
}

impl World {
    pub fn log(&mut self, line: impl Display) {
        self.trace.push(format!("{:>7} {line}", self.started.elapsed().as_millis()));
    }

    /// Notes a passing fault that begins now.
    pub fn disturb(&mut self, length: Duration) {
        self.disturbed_until = self.disturbed_until.max(Instant::now() + length);
    }

    /// Follows up on any write to the store.
    pub fn wrote(&mut self, who: impl Display, what: &str, resource: &str, object: &Object) {
        let gone = self.store.get(resource, object.name()).is_none();
        let detail = match resource {
            _ if gone => "gone".to_owned(),
            JOURNALS => Vec::from_iter(entries(object).map(describe_entry)).join(", "),
            store::CAPACITIES => format!(
                "{} has {:?}, at most {:?}",
                object.text("/nodeTopology/matchLabels/zone"),
                object.text("/capacity"),
                object.text("/maximumVolumeSize")
            ),
            CLAIMS => format!(
                "{}, {}, node {:?}, {} finalizers",
                volume_name(object),
                object.text("/status/phase"),
                object.annotation(SELECTED_NODE),
                object.finalizers().len()
            ),
            store::ATTACHMENTS => format!(
                "attached {}, records {:?}, {} finalizers",
                object.value["status"]["attached"],
                recorded_ids(object),
                object.finalizers().len()
            ),
            store::CONTENTS | store::GROUP_CONTENTS => format!(
                "{} {}, {} finalizers",
                object.value["metadata"]["annotations"],
                object.value["status"],
                object.finalizers().len()
            ),
            _ => format!(
                "phase {:?}, {} finalizers",
                object.text("/status/phase"),
                object.finalizers().len()
            ),
        };
        self.log(format_args!("{who}: {what} {resource}/{}: {detail}", object.name()));
        if gone && resource == VOLUMES && is_retained(object) {
            self.retained.insert(handle(object).to_owned());
        }
        if gone && resource == store::SNAPSHOTS {
            self.backend.snapshots.remove(object.uid());
        }
        match resource {
            CLAIMS | store::SNAPSHOTS if gone => self.note_source_gone(object),
            CLAIMS => self.reports.note_claim(object),
            JOURNALS if !gone => self.note_journal(object),
            _ => {}
        }
        self.check_safety();
        self.changed.notify_one();
        self.written.notify_waiters();
    }

    /// Creates an object, unless its name is taken.
    pub fn add(&mut self, who: &str, resource: &str, object: Value) -> Option<Arc<Object>> {
        let object = self.store.create(resource, object).ok()?;
        self.wrote(who, "create", resource, &object);
        Some(object)
    }

    /// Applies a strategic merge patch to an object, status included, if it exists.
    pub fn edit(&mut self, who: &str, resource: &str, name: &str, patch: &Value) {
        let Some(old) = self.store.get(resource, name) else { return };
        let mut new = old.value.clone();
        store::merge_strategically(&mut new, patch);
        if new != old.value
            && let Ok(object) = self.store.replace(resource, name, new)
        {
            self.wrote(who, "edit", resource, &object);
        }
    }

    pub fn remove(&mut self, who: &str, resource: &str, name: &str) {
        if let Ok(object) = self.store.delete(resource, name, &Value::Null) {
            self.wrote(who, "delete", resource, &object);
        }
    }

    /// The process that holds the provisioner's Lease, or else the other one.
    pub fn replica(&self, leads: bool) -> Arc<Process> {
        let leader = self.holders[&lease_name(Part::Provisioner, DRIVER)].process;
        let mut running = self.replicas.values().filter_map(Weak::upgrade);
        running.find(|process| (process.id == leader) == leads).unwrap()
    }

    /// Changes nothing of meaning but the resourceVersion.
    pub fn touch(&mut self, resource: &str, name: &str) {
        let annotations = json!({ "touched": self.store.version.to_string() });
        self.edit("rival", resource, name, &json!({ "metadata": { "annotations": annotations } }));
    }
}

pub fn handle(volume: &Object) -> &str {
    volume.text("/spec/csi/volumeHandle")
}

pub fn is_retained(volume: &Object) -> bool {
    volume.text("/spec/persistentVolumeReclaimPolicy") == "Retain"
}

/// The name of the volume that is made for a claim.
pub fn volume_name(claim: &Object) -> String {
    format!("pvc-{}", claim.uid())
}

/// The node IDs that a VolumeAttachment says it may have been published to.
pub fn recorded_ids(attachment: &Object) -> Vec<String> {
    let published: Vec<Value> =
        serde_json::from_str(attachment.annotation(PUBLISHED)).unwrap_or_default();
    published.iter().map(|entry| entry["nodeID"].as_str().unwrap().to_owned()).collect()
}

/// A journal object's entries, those that were given up included.
pub fn entries(journal: &Object) -> impl Iterator<Item = &Value> {
    journal.value["spec"]["entries"].as_array().into_iter().flatten()
}

/// The name of the volume that a journal entry asks for.
pub fn entry_name(entry: &Value) -> &str {
    entry["volumeName"].as_str().unwrap()
}

pub fn is_given_up(entry: &Value) -> bool {
    entry.get("givenUp").is_some()
}

fn describe_entry(entry: &Value) -> String {
    let fields = ["selectedNode", "discard", "givenUp"].into_iter();
    let fields = fields.filter_map(|field| Some(format!(" {field}={}", entry.get(field)?)));
    format!("{}{}", entry_name(entry), String::from_iter(fields))
}
