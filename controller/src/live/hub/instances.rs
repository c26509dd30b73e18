//! The instances that the hub knows: which report may come next, who replaces whom, and who has
//! gone silent.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::time::Duration;

use chandler_crds::{Live, Packed};
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::refusal::Refusal;
use crate::base::part::Part;
use crate::clients::cluster::ObjectKey;
use crate::live::kind::{Row, RowKey};
use crate::live::report::{HEARTBEAT, HeldRow, Report, max_rows, return_window};

/// Twice the nodes of the largest cluster that Kubernetes supports.
const MAX_INSTANCES_OF_DRIVER: usize = 10_000;
const MAX_ROWS_OF_DRIVER: usize = 200_000;
/// For one driver and node together. Three sidecars send at most 60.
const MAX_REPORTS_A_SECOND: usize = 100;
/// How long a reporter may be without its watch, beyond the time that all need to come back.
const ABSENCE: Duration = Duration::from_secs(3);
/// How long a silent instance's rows are kept.
pub const SILENCE_LIMIT: Duration = Duration::from_hours(1);

/// One process, as its requests name it. Ids sort by driver, and then by node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InstanceId {
    pub driver: SmolStr,
    pub node: Option<SmolStr>,
    /// `None` for the controller in this process.
    pub process: Option<SmolStr>,
}

/// A report that has been read.
pub struct Batch {
    /// Without its changes.
    pub head: Report,
    pub edits: Vec<(RowKey, Edit)>,
}

pub enum Edit {
    /// The local controller's row comes with its JSON, for the store to share.
    Put(Row, Live<i64>, Option<Packed>),
    /// Only the row's moving figure has changed.
    Move(Live<i64>),
    Remove,
}

pub struct Instance {
    /// The name of its StorageController.
    pub name: SmolStr,
    pub parts: Box<[SmolStr]>,
    /// The parts that the driver has a use for.
    pub useful_parts: Box<[Part]>,
    pub epoch: u64,
    pub sequence: u64,
    /// The report that began its latest list.
    pub list_start: u64,
    pub is_list_complete: bool,
    pub omits_rows: bool,
    /// Its rows, each with the report that last had it.
    pub rows: BTreeMap<RowKey, u64>,
    /// Its Provisions as JSON, since they are shown only while the cluster agrees.
    pub provisions: BTreeMap<ObjectKey, HeldRow>,
    pub heard: Instant,
    /// When it was last known to hold its watch.
    pub seen: Instant,
    /// When it began to report, or fell silent.
    pub since: Timestamp,
    pub silent_from: Option<Instant>,
}

/// What becomes of a report that is not refused.
pub enum Admission {
    /// It, or a later one, was applied already.
    Repeated,
    /// It is to be applied, and its sender takes over from these instances.
    Replacing(Vec<InstanceId>),
}

#[derive(Default)]
pub struct Instances {
    all: BTreeMap<InstanceId, Instance>,
    /// The open watches. Dropping a sender ends its watch.
    watches: BTreeMap<InstanceId, oneshot::Sender<Infallible>>,
    /// How many instances and rows each driver has.
    totals: BTreeMap<SmolStr, (usize, usize)>,
    /// How many reports each driver and node has sent since the last sweep.
    rates: BTreeMap<(SmolStr, Option<SmolStr>), usize>,
    /// The most watches that there were at once, which is how many may have to come back.
    crowd: usize,
    /// When a reporter last opened a watch.
    pub last_arrival: Option<Instant>,
}

impl InstanceId {
    /// The value of its rows' source annotation.
    pub fn source(&self) -> String {
        self.node.as_ref().map_or_else(|| "controller".to_owned(), |node| format!("node/{node}"))
    }

    pub fn is_local(&self) -> bool {
        self.process.is_none()
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "{} on node {node}", self.driver),
            None => f.write_str(&self.driver),
        }
    }
}

impl Instance {
    pub fn new(now: Instant, since: Timestamp) -> Self {
        Self {
            name: SmolStr::default(),
            parts: Box::default(),
            useful_parts: Box::default(),
            epoch: 0,
            sequence: 0,
            list_start: 0,
            is_list_complete: false,
            omits_rows: false,
            rows: BTreeMap::new(),
            provisions: BTreeMap::new(),
            heard: now,
            seen: now,
            since,
            silent_from: None,
        }
    }

    pub fn leads(&self, part: Part) -> bool {
        self.parts.iter().any(|led| led == part.as_str())
    }
}

impl Instances {
    pub fn get(&self, id: &InstanceId) -> Option<&Instance> {
        self.all.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&InstanceId, &Instance)> {
        self.all.iter()
    }

    pub fn drivers(&self) -> impl Iterator<Item = &SmolStr> {
        self.totals.keys()
    }

    /// The central ones first.
    pub fn of_driver(&self, driver: &SmolStr) -> impl Iterator<Item = (&InstanceId, &Instance)> {
        self.starting_at(driver, None)
    }

    /// The instance that provisions for a claim with this selected node.
    pub fn provisioner(
        &self,
        driver: &SmolStr,
        node: Option<&SmolStr>,
    ) -> Option<(&InstanceId, &Instance)> {
        let on =
            |node| self.at(driver, node).filter(|(_, instance)| instance.leads(Part::Provisioner));
        // A driver that has changed its mode has a silent instance of the other kind for a while.
        on(node).chain(on(None)).min_by_key(|(_, instance)| instance.silent_from.is_some())
    }

    fn at(
        &self,
        driver: &SmolStr,
        node: Option<&SmolStr>,
    ) -> impl Iterator<Item = (&InstanceId, &Instance)> + use<'_> {
        let wanted = node.cloned();
        self.starting_at(driver, node).take_while(move |(id, _)| id.node == wanted)
    }

    fn starting_at(
        &self,
        driver: &SmolStr,
        node: Option<&SmolStr>,
    ) -> impl Iterator<Item = (&InstanceId, &Instance)> + use<'_> {
        let driver = driver.clone();
        let first = InstanceId { driver: driver.clone(), node: node.cloned(), process: None };
        self.all.range(first..).take_while(move |(id, _)| id.driver == driver)
    }

    pub fn insert(&mut self, id: InstanceId, instance: Instance) {
        let (instances, rows) = self.totals.entry(id.driver.clone()).or_default();
        (*instances, *rows) = (*instances + 1, *rows + instance.rows.len());
        self.all.insert(id, instance);
    }

    /// An instance is edited by taking it out and inserting it again, which keeps the totals right.
    pub fn take(&mut self, id: &InstanceId) -> Option<Instance> {
        let instance = self.all.remove(id)?;
        if let Some((instances, rows)) = self.totals.get_mut(&id.driver) {
            (*instances, *rows) = (*instances - 1, *rows - instance.rows.len());
            if *instances == 0 {
                self.totals.remove(&id.driver);
            }
        }
        Some(instance)
    }

    /// Counts a request against its sender's rate.
    pub fn count_request(&mut self, id: &InstanceId) -> Result<(), Refusal> {
        let count = self.rates.entry((id.driver.clone(), id.node.clone())).or_default();
        *count += 1;
        if *count > MAX_REPORTS_A_SECOND {
            return Err(Refusal::too_many(MAX_REPORTS_A_SECOND, "reports a second"));
        }
        Ok(())
    }

    pub fn admit(&self, id: &InstanceId, batch: &Batch) -> Result<Admission, Refusal> {
        let (head, known) = (&batch.head, self.all.get(id));
        if known.is_some_and(|known| head.sequence <= known.sequence) {
            return Ok(Admission::Repeated);
        }
        let follows =
            |known: &Instance| known.silent_from.is_none() && head.sequence == known.sequence + 1;
        if !head.begins_list && !known.is_some_and(follows) {
            return Err(Refusal::conflict("a report is missing; list every row again"));
        }
        let shares_part = |other: &Instance| {
            head.controller.parts.iter().any(|part| other.parts.iter().any(|led| led == part))
        };
        let rivals = self.at(&id.driver, id.node.as_ref());
        let rivals: Vec<_> =
            rivals.filter(|(other, rival)| *other != id && shares_part(rival)).collect();
        if id.is_local() {
            return Ok(Admission::Replacing(
                rivals.into_iter().map(|(id, _)| id.clone()).collect(),
            ));
        }
        // An epoch can go back with etcd, so it decides only against a rival that is still there.
        let stands = |(other, rival): &&(&InstanceId, &Instance)| {
            other.is_local()
                || (self.is_watching(other)
                    && rival.silent_from.is_none()
                    && rival.epoch >= head.epoch)
        };
        if let Some((_, rival)) = rivals.iter().find(stands) {
            let message = format!("storagecontroller {} leads these parts now", rival.name);
            return Err(Refusal::conflict(message));
        }
        self.check_room(id, batch, &rivals)?;
        Ok(Admission::Replacing(rivals.into_iter().map(|(id, _)| id.clone()).collect()))
    }

    fn check_room(
        &self,
        id: &InstanceId,
        batch: &Batch,
        rivals: &[(&InstanceId, &Instance)],
    ) -> Result<(), Refusal> {
        let known = self.all.get(id);
        let holders = || known.into_iter().chain(rivals.iter().map(|(_, rival)| *rival));
        let is_new = |(key, edit): &&(RowKey, Edit)| {
            matches!(edit, Edit::Put(..)) && !holders().any(|holder| holder.rows.contains_key(key))
        };
        let added = batch.edits.iter().filter(is_new).count();
        let held: usize = holders().map(|holder| holder.rows.len()).sum();
        let (instances, rows) = self.totals.get(&id.driver).copied().unwrap_or_default();
        let limit = 2 * max_rows(id.node.is_some());
        if holders().next().is_none() && instances >= MAX_INSTANCES_OF_DRIVER {
            Err(Refusal::too_large(MAX_INSTANCES_OF_DRIVER, "instances of a driver"))
        } else if added > 0 && held + added > limit {
            Err(Refusal::too_large(limit, "rows of such an instance"))
        } else if added > 0 && rows + added > MAX_ROWS_OF_DRIVER {
            Err(Refusal::too_large(MAX_ROWS_OF_DRIVER, "rows of a driver"))
        } else {
            Ok(())
        }
    }

    /// Notes a reporter's watch, which is to end when the receiver wakes. An earlier one ends now.
    pub fn watch(&mut self, id: InstanceId, now: Instant) -> oneshot::Receiver<Infallible> {
        let (sender, receiver) = oneshot::channel();
        self.watches.insert(id, sender);
        self.crowd = self.crowd.max(self.watches.len());
        self.last_arrival = Some(now);
        receiver
    }

    pub fn end_watch(&mut self, id: &InstanceId) {
        self.watches.remove(id);
    }

    pub fn end_all_watches(&mut self) {
        self.watches.clear();
    }

    pub fn watch_count(&self) -> u32 {
        self.watches.len().try_into().unwrap_or(u32::MAX)
    }

    fn is_watching(&self, id: &InstanceId) -> bool {
        self.watches.get(id).is_some_and(|watch| !watch.is_closed())
    }

    /// To be called once a second. Returns the instances that have just gone silent.
    pub fn sweep(&mut self, now: Instant) -> Vec<InstanceId> {
        self.rates.clear();
        self.watches.retain(|_, watch| !watch.is_closed());
        let absence = ABSENCE + return_window(self.crowd.try_into().unwrap_or(u32::MAX));
        let mut silent = Vec::new();
        for (id, instance) in &mut self.all {
            if id.is_local() || self.watches.contains_key(id) {
                instance.seen = now;
            }
            // kube-apiserver can take minutes to notice that a node has died under a watch.
            let is_unheard = !id.is_local() && now > instance.heard + HEARTBEAT.mul_f64(2.3);
            if instance.silent_from.is_none() && (is_unheard || now > instance.seen + absence) {
                silent.push(id.clone());
            }
        }
        silent
    }
}
