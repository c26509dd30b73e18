//! Which rows of the API are served, and which of them are out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chandler_crds::{RowSink, Sinks, SnapshotOperation, StorageController, StoragePool};

use crate::base::part::Part;
use crate::clients::cluster::ObjectKey;
use crate::model::queue::Key;

/// The sinks, and what is open and outdated in them.
pub struct Rows {
    /// `None` when the API is off.
    pub sinks: Option<Sinks>,
    /// Opened and closed with the capacity rows.
    pub pools: Option<Arc<dyn RowSink<StoragePool>>>,
    /// Opened and closed with the VolumeOperations.
    pub snapshots: Option<Arc<dyn RowSink<SnapshotOperation>>>,
    /// Takes this instance's own row.
    pub controller: Option<Arc<dyn RowSink<StorageController>>>,
    pub shows_provisions: bool,
    /// Operations and queues span all parts, and a partial list would read as deletions. So they
    /// are shown only while all are led, unless `controller` tells which ones are.
    pub shows_operations: bool,
    pub dirty: BTreeSet<Key>,
    /// The operations that have moved on within an attempt. Their rows follow less often.
    pub running: BTreeSet<Key>,
    /// The name of each key's VolumeOperation, to remove it by.
    pub names: BTreeMap<Key, String>,
    /// The same for SnapshotOperations.
    pub snapshot_names: BTreeMap<Key, ObjectKey>,
    /// The values of `snapshot_names`.
    pub taken_snapshot_names: BTreeSet<ObjectKey>,
}

impl Rows {
    pub fn new(sinks: Option<Sinks>) -> Self {
        Self {
            sinks,
            pools: None,
            snapshots: None,
            controller: None,
            shows_provisions: false,
            shows_operations: false,
            dirty: BTreeSet::new(),
            running: BTreeSet::new(),
            names: BTreeMap::new(),
            snapshot_names: BTreeMap::new(),
            taken_snapshot_names: BTreeSet::new(),
        }
    }

    /// Opens a sink of the provisioner's with the rows that `fill` gives. Until they are encoded,
    /// rows take several times the memory, and the allocator would keep it. So they go one by one
    /// where `controller` tells the reader when it has them all.
    pub fn open<T>(&self, sink: &dyn RowSink<T>, epoch: u64, fill: impl FnOnce(&mut dyn FnMut(T))) {
        let mut rows = Vec::new();
        if self.controller.is_some() {
            sink.open(epoch, rows);
            fill(&mut |row| sink.put(row));
        } else {
            fill(&mut |row| rows.push(row));
            sink.open(epoch, rows);
        }
    }

    /// Notes that a key's rows may be outdated. Returns whether that is news.
    pub fn mark_dirty(&mut self, key: &Key, is_running: bool) -> bool {
        let keys = if is_running { &mut self.running } else { &mut self.dirty };
        (self.shows_provisions || self.shows_operations) && keys.insert(key.clone())
    }

    /// Stops serving what depends on a part that is no longer led.
    pub fn close(&mut self, part: Part) {
        let Some(sinks) = &self.sinks else { return };
        if part == Part::Provisioner && std::mem::take(&mut self.shows_provisions) {
            sinks.provisions.close();
        }
        if std::mem::take(&mut self.shows_operations) && self.controller.is_none() {
            sinks.operations.close();
            sinks.queues.close();
            self.snapshots.iter().for_each(|sink| sink.close());
            self.names.clear();
        }
    }
}
