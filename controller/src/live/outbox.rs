//! One instance's rows, and which of them have changed since they were last taken.
//!
//! Changes to a row are folded into one, so a slow or absent reader costs no memory beyond the rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use chandler_crds::{
    ControllerSpec, Packer, RowSink, Sinks, SnapshotOperation, StorageController, StoragePool,
};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;

use super::kind::{Kind, OfKind, RowKey};
use super::report::{Change, HeldRow, MAX_REPORT_BYTES, MAX_ROW_BYTES, Report, max_rows};

/// A report is full at this size, which leaves room for one more row and for its head.
const FULL: usize = MAX_REPORT_BYTES - 2 * MAX_ROW_BYTES;
/// What a change counts for if the hub is in this process, which then takes some 200 at once.
const LOCAL_SIZE: usize = 1 << 10;

/// Takes a controller's rows for a [`super::Hub`] or a [`super::Reporter`]. It never waits for them.
#[derive(Clone)]
pub struct Outbox(Arc<Shared>);

struct Shared {
    contents: Mutex<Contents>,
    changed: Notify,
}

/// Who takes the rows.
#[derive(Clone, Debug, PartialEq)]
enum Reader {
    Hub,
    /// It has limits. With a node, it reports only the claims for which that node is selected.
    Reporter {
        node: Option<String>,
    },
}

struct Contents {
    reader: Reader,
    /// The epoch, and what the instance leads. `None` while it leads nothing.
    lead: Option<(u64, ControllerSpec)>,
    rows: BTreeMap<RowKey, Entry>,
    packers: BTreeMap<Kind, Packer>,
    /// The kinds whose sinks are open.
    open: BTreeSet<Kind>,
    omits_rows: bool,
    /// Whether a row may have a place in a queue.
    has_queued: bool,
    sequence: u64,
    /// `None` while nobody takes changes.
    progress: Option<Progress>,
}

struct Entry {
    row: HeldRow,
    sent_figure: Option<i64>,
}

/// What the reader has yet to take.
#[derive(Default)]
struct Progress {
    list: List,
    dirty: BTreeMap<RowKey, Dirt>,
    is_head_due: bool,
}

impl Progress {
    fn has_more(&self) -> bool {
        !matches!(self.list, List::Ended) || self.is_head_due || !self.dirty.is_empty()
    }
}

#[derive(Default)]
enum List {
    #[default]
    NotBegun,
    From(Bound<RowKey>),
    Ended,
}

#[derive(Clone, Copy, PartialEq)]
enum Dirt {
    Row,
    Figure,
}

impl Outbox {
    /// For a hub in this process.
    pub fn for_hub() -> Self {
        Self::new(Reader::Hub)
    }

    /// For a reporter. `node` is set in per-node mode.
    pub fn for_reporter(node: Option<&str>) -> Self {
        Self::new(Reader::Reporter { node: node.map(str::to_owned) })
    }

    fn new(reader: Reader) -> Self {
        let contents = Contents {
            reader,
            lead: None,
            rows: BTreeMap::new(),
            packers: BTreeMap::new(),
            open: BTreeSet::new(),
            omits_rows: false,
            has_queued: false,
            sequence: 0,
            progress: None,
        };
        Self(Arc::new(Shared { contents: Mutex::new(contents), changed: Notify::new() }))
    }

    /// The sinks for [`crate::Controller::new`].
    pub fn sinks(&self) -> Sinks {
        let sink = Arc::new(Sink(self.clone()));
        Sinks {
            capacities: sink.clone(),
            provisions: sink.clone(),
            operations: sink.clone(),
            segments: sink.clone(),
            queues: sink,
        }
    }

    /// The sink for [`crate::Controller::with_pools`].
    pub fn pools(&self) -> Arc<dyn RowSink<StoragePool>> {
        Arc::new(Sink(self.clone()))
    }

    /// The sink for [`crate::Controller::with_snapshot_rows`].
    pub fn snapshots(&self) -> Arc<dyn RowSink<SnapshotOperation>> {
        Arc::new(Sink(self.clone()))
    }

    /// The sink for [`crate::Controller::with_own_row`]. Nothing is sent while it is closed.
    pub fn own_row(&self) -> Arc<dyn RowSink<StorageController>> {
        Arc::new(LeadSink(self.clone()))
    }

    pub(super) fn lead(&self) -> Option<ControllerSpec> {
        self.0.contents.lock().lead.as_ref().map(|(_, spec)| spec.clone())
    }

    /// Ends once something may have changed since it last ended.
    pub(super) async fn changed(&self) {
        self.0.changed.notified().await;
    }

    /// Has the next reports list every row, and then carry the changes.
    pub(super) fn begin_list(&self) {
        self.0.contents.lock().progress = Some(Progress::default());
    }

    /// Stops noting changes.
    pub(super) fn pause(&self) {
        self.0.contents.lock().progress = None;
    }

    /// The next report, if there is anything to say.
    pub(super) fn take(&self) -> Option<Report> {
        self.0.contents.lock().take()
    }

    /// Whether [`Self::take`] would give a report.
    pub(super) fn has_more(&self) -> bool {
        let contents = self.0.contents.lock();
        contents.lead.is_some() && contents.progress.as_ref().is_some_and(Progress::has_more)
    }

    pub(super) fn has_queued(&self) -> bool {
        self.0.contents.lock().has_queued
    }

    /// Notes the places in the queues that have moved.
    pub(super) fn sample_queues(&self) {
        let mut contents = self.0.contents.lock();
        let kinds = [Kind::Provision, Kind::VolumeOperation, Kind::SnapshotOperation];
        contents.has_queued = kinds.map(|kind| contents.sample(kind)).contains(&true);
    }

    /// Notes the polling times that have moved, and has a report follow even if none has.
    pub(super) fn heartbeat(&self) {
        let mut contents = self.0.contents.lock();
        contents.sample(Kind::CSIStorageCapacity);
        if let Some(progress) = &mut contents.progress {
            progress.is_head_due = true;
        }
    }

    fn edit(&self, edit: impl FnOnce(&mut Contents) -> bool) {
        if edit(&mut self.0.contents.lock()) {
            self.0.changed.notify_one();
        }
    }
}

impl Contents {
    /// Returns whether anything changed, as the other edits do.
    fn put<T: OfKind>(&mut self, row: &T) -> bool {
        let metadata = row.metadata();
        let [namespace, name] =
            [&metadata.namespace, &metadata.name].map(|part| part.as_deref().unwrap_or_default());
        let key = RowKey::new(T::TAG, namespace, name);
        let Ok(json) = serde_json::to_vec(row) else { return self.remove(&key) };
        if let Reader::Reporter { node } = &self.reader {
            let is_anothers = T::TAG == Kind::Provision
                && node.is_some()
                && row.field("spec.selectedNode").as_deref() != node.as_deref();
            let is_full =
                self.rows.len() >= max_rows(node.is_some()) && !self.rows.contains_key(&key);
            if is_anothers {
                return self.remove(&key);
            }
            if is_full || json.len() > MAX_ROW_BYTES {
                self.omits_rows = true;
                return self.remove(&key);
            }
        }
        let figure = row.figure();
        self.has_queued |= T::TAG != Kind::CSIStorageCapacity && figure.get().is_some();
        // The hub shares the text of the key that it was first given.
        let (key, old) = match self.rows.get_key_value(&key) {
            Some((key, old)) => (key.clone(), Some(&old.row)),
            None => (key, None),
        };
        let json = match old.filter(|old| old.json.unpack() == json) {
            Some(old) if old.figure.get() == figure.get() => return false,
            Some(old) => old.json.clone(),
            None => self.packers.entry(T::TAG).or_default().pack(&json),
        };
        self.rows.insert(key.clone(), Entry { row: HeldRow { json, figure }, sent_figure: None });
        self.mark(key)
    }

    fn remove(&mut self, key: &RowKey) -> bool {
        self.rows.remove(key).is_some() && self.mark(key.clone())
    }

    fn close(&mut self, kind: Kind) -> bool {
        self.open.remove(&kind);
        let keys = self.rows.range(RowKey::first(kind)..).map(|(key, _)| key);
        let keys: Vec<_> = keys.take_while(|key| key.kind == kind).cloned().collect();
        keys.iter().filter(|key| self.remove(key)).count() > 0
    }

    fn mark(&mut self, key: RowKey) -> bool {
        let Some(progress) = &mut self.progress else { return false };
        progress.dirty.insert(key, Dirt::Row);
        // Removals can pile up without end, and a new list says the same.
        if progress.dirty.len() > self.rows.len() + max_rows(true) {
            *progress = Progress::default();
        }
        true
    }

    fn set_lead(&mut self, lead: Option<(u64, ControllerSpec)>) -> bool {
        if self.lead == lead {
            return false;
        }
        let parts = |lead: &Option<(u64, ControllerSpec)>| {
            lead.as_ref().map(|(_, spec)| spec.parts.clone())
        };
        if let Some(progress) = &mut self.progress {
            progress.is_head_due = true;
            // The end of a list tells the hub when it has all of a new part's rows.
            if parts(&self.lead) != parts(&lead) {
                *progress = Progress::default();
            }
        }
        self.omits_rows &= lead.is_some();
        self.lead = lead;
        true
    }

    /// Returns whether any row of the kind has a figure.
    fn sample(&mut self, kind: Kind) -> bool {
        let mut has_figure = false;
        let rows = self.rows.range(RowKey::first(kind)..);
        for (key, entry) in rows.take_while(|(key, _)| key.kind == kind) {
            let Some(figure) = entry.row.figure.get() else { continue };
            has_figure = true;
            if let Some(progress) =
                self.progress.as_mut().filter(|_| entry.sent_figure != Some(figure))
            {
                progress.dirty.entry(key.clone()).or_insert(Dirt::Figure);
            }
        }
        has_figure
    }

    fn take(&mut self) -> Option<Report> {
        let ((epoch, controller), progress) = (self.lead.as_ref()?, self.progress.as_mut()?);
        if !progress.has_more() {
            return None;
        }
        let is_listing = !matches!(progress.list, List::Ended);
        let mut taken = Taken { is_local: self.reader == Reader::Hub, ..Taken::default() };
        // Changes leave half of the room to a list, so that it ends however many there are.
        while taken.size < if is_listing { FULL / 2 } else { FULL }
            && let Some((key, dirt)) = progress.dirty.pop_first()
        {
            taken.add(&key, self.rows.get_mut(&key), dirt);
        }
        let begins_list = matches!(progress.list, List::NotBegun);
        let start = match std::mem::replace(&mut progress.list, List::Ended) {
            List::NotBegun => Some(Bound::Unbounded),
            List::From(start) => Some(start),
            List::Ended => None,
        };
        if let Some(start) = start {
            for (key, entry) in self.rows.range_mut((start, Bound::Unbounded)) {
                if taken.size >= FULL {
                    progress.list = List::From(Bound::Included(key.clone()));
                    break;
                }
                taken.add(key, Some(entry), Dirt::Row);
            }
        }
        progress.is_head_due = false;
        self.sequence += 1;
        let (snapshot_changes, changes) =
            taken.changes.into_iter().partition(|change| change.kind == Kind::SnapshotOperation);
        Some(Report {
            sequence: self.sequence,
            begins_list,
            ends_list: is_listing && matches!(progress.list, List::Ended),
            epoch: *epoch,
            controller: controller.clone(),
            omits_rows: self.omits_rows,
            changes,
            snapshot_changes,
            local_changes: taken.local_changes,
        })
    }
}

/// The changes of the report that is being made.
#[derive(Default)]
struct Taken {
    is_local: bool,
    changes: Vec<Change>,
    local_changes: Vec<(RowKey, Option<HeldRow>)>,
    size: usize,
}

impl Taken {
    /// Without an entry, the change is a removal.
    fn add(&mut self, key: &RowKey, entry: Option<&mut Entry>, dirt: Dirt) {
        if self.is_local {
            self.size += LOCAL_SIZE;
            return self.local_changes.push((key.clone(), entry.map(|entry| entry.row.clone())));
        }
        let mut change = Change::removal(key);
        if let Some(Entry { row, sent_figure }) = entry {
            *sent_figure = row.figure.get();
            change.figure = *sent_figure;
            // A change with neither would be a removal.
            if dirt == Dirt::Row || change.figure.is_none() {
                let json = String::from_utf8(row.json.unpack()).ok();
                change.row = json.and_then(|json| RawValue::from_string(json).ok()).map(Arc::from);
            }
        }
        self.size += change.size();
        self.changes.push(change);
    }
}

struct Sink(Outbox);

impl<T: OfKind> RowSink<T> for Sink {
    fn open(&self, _: u64, rows: Vec<T>) {
        self.0.edit(|contents| {
            contents.close(T::TAG);
            contents.open.insert(T::TAG);
            for row in &rows {
                contents.put(row);
            }
            true
        });
    }

    fn put(&self, row: T) {
        self.0.edit(|contents| contents.open.contains(&T::TAG) && contents.put(&row));
    }

    fn remove(&self, namespace: Option<&str>, name: &str) {
        let key = RowKey::new(T::TAG, namespace.unwrap_or_default(), name);
        self.0.edit(|contents| contents.remove(&key));
    }

    fn close(&self) {
        self.0.edit(|contents| contents.close(T::TAG));
    }
}

/// The instance's own row goes at the head of every report.
struct LeadSink(Outbox);

impl RowSink<StorageController> for LeadSink {
    fn open(&self, epoch: u64, mut rows: Vec<StorageController>) {
        self.0.edit(|contents| contents.set_lead(rows.pop().map(|row| (epoch, row.spec))));
    }

    fn put(&self, row: StorageController) {
        self.0.edit(|contents| {
            let epoch = contents.lead.as_ref().map(|(epoch, _)| *epoch);
            contents.set_lead(epoch.map(|epoch| (epoch, row.spec)))
        });
    }

    fn remove(&self, _: Option<&str>, _: &str) {
        self.close();
    }

    fn close(&self) {
        self.0.edit(|contents| contents.set_lead(None));
    }
}
