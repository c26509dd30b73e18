//! The journal in memory: which entries are open, and which objects are due to be written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use smol_str::{SmolStr, format_smolstr};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Entry, format};
use crate::cache::{Index, Source};
use crate::cluster::{ApiError, ObjectId, Uid};
use crate::config::Retry;
use crate::queue::Key;
use crate::settings::Settings;
use crate::topology::Segment;

/// In a burst, new entries gather this long after the last new object. A lone one never waits.
const GATHER: Duration = Duration::from_millis(100);
/// A closed entry waits this long for the rest of its page, so that one deletion ends them all.
const LINGER: Duration = Duration::from_secs(1);
/// A page takes no more entries once it is this large, well inside etcd's 1.5 MiB.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// kube-apiserver gives up on a write after 34 s, whether or not its sender is still there.
const WRITE_LIFETIME: Duration = Duration::from_secs(35);
const RETRY: Retry = Retry { start: Duration::from_millis(100), max: Duration::from_secs(5) };

/// Names an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    pub volume: SmolStr,
    /// The name of its object.
    pub page: SmolStr,
}

/// An entry, with what this leader knows beyond what is stored.
#[derive(Clone, Debug)]
pub struct Slot {
    pub entry: Arc<Entry>,
    pub progress: Progress,
    /// Whether an earlier leader opened it.
    pub inherited: bool,
    pub(super) is_open: bool,
}

/// What is known of an entry's volume.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// No call has been made.
    Unsent,
    /// A call may have made the volume. The count is of ResourceExhausted replies in a row since.
    Uncertain { exhausted: u8 },
    /// The driver has answered with this volume.
    Made {
        volume: Arc<chandler_csi::Volume>,
        /// Whether a write of its PV went unanswered, and so may still land.
        may_have_pv: bool,
    },
}

/// How soon a change must be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Now,
    Soon,
}

/// What is known of a page's object.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Stored {
    #[default]
    No,
    /// A write failed in a way that says nothing.
    Unknown,
    At(ObjectId, u64),
}

type Waiter = oneshot::Sender<Result<(), ApiError>>;

#[derive(Debug, Default)]
struct Page {
    volumes: BTreeSet<SmolStr>,
    stored: Stored,
    /// Set while the object differs from the page and no write of it is under way.
    due: Option<Instant>,
    /// Who waits for the next write, and who for the one under way.
    waiting: Vec<Waiter>,
    writing: Option<Vec<Waiter>>,
    failures: u32,
}

/// The page that still takes entries.
#[derive(Debug)]
struct Gathering {
    page: SmolStr,
    bytes: usize,
    topologies: Vec<Arc<[Segment]>>,
}

/// One object to bring in line with its page. With no entries, it is to be deleted.
#[derive(Debug)]
pub(super) struct Write {
    pub page: SmolStr,
    pub stored: Stored,
    pub entries: Vec<Arc<Entry>>,
    closed: Vec<SmolStr>,
}

#[derive(Debug, Default)]
pub struct Book {
    slots: BTreeMap<EntryId, Slot>,
    pages: BTreeMap<SmolStr, Page>,
    /// Open entries only.
    by_claim: Index<Uid, EntryId>,
    by_source: Index<Source, EntryId>,
    gathering: Option<Gathering>,
    last_gathered: Option<Instant>,
    /// Until when an unanswered write of a PV may still land, by its name. This outlives the entry.
    late_pvs: BTreeMap<SmolStr, Instant>,
    /// Objects that are left alone, and why.
    pub unreadable: BTreeMap<SmolStr, String>,
    /// Set while the CRD or a right is missing, and entries are kept in memory only.
    pub(super) denied_since: Option<Instant>,
    /// Whether an object has appeared that is not in the book.
    pub(super) has_strangers: bool,
}

impl Book {
    pub fn is_available(&self) -> bool {
        self.denied_since.is_none()
    }

    pub fn get(&self, id: &EntryId) -> Option<&Slot> {
        self.slots.get(id)
    }

    pub fn open_entry_of(&self, claim: &Uid) -> Option<(&EntryId, &Slot)> {
        self.slots.get_key_value(self.by_claim.get(claim).next()?)
    }

    pub fn open_entries(&self) -> impl Iterator<Item = &Slot> {
        self.slots.values().filter(|slot| slot.is_open)
    }

    /// Whether an object may hold an entry for this volume name: an open one, or one whose end is
    /// not stored yet.
    pub fn mentions(&self, volume: &SmolStr) -> bool {
        let first = EntryId { volume: volume.clone(), page: SmolStr::default() };
        self.slots.range(first..).next().is_some_and(|(id, _)| id.volume == *volume)
    }

    pub fn holds(&self, source: &Source) -> bool {
        self.by_source.contains(source)
    }

    /// The operations that the book calls for.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let entries = self.open_entries().map(|slot| Key::Provision(slot.entry.claim.clone()));
        entries.chain(self.unreadable.keys().cloned().map(Key::Journal))
    }

    pub(super) fn open(&mut self, mut entry: Entry, settings: &Settings) -> Option<EntryId> {
        if self.mentions(&entry.volume_name) {
            return None;
        }
        entry.topology = entry.topology.map(format::bounded);
        let (now, is_burst) =
            (Instant::now(), self.is_available() && self.open_entries().next().is_some());
        let due = self.last_gathered.filter(|_| is_burst).map_or(now, |last| last + GATHER);
        let name = self.gather(&entry);
        let page = self.pages.entry(name.clone()).or_default();
        // With half of the workers waiting here, few more entries could join.
        let is_full =
            page.volumes.len() + 1 >= settings.config.provisioner.common.workers.get() / 2;
        page.schedule(if is_full { now } else { due });
        Some(self.insert(name, entry, Progress::Unsent))
    }

    /// The page that a new entry joins.
    fn gather(&mut self, entry: &Entry) -> SmolStr {
        let gathering = self.gathering.take().filter(|gathering| gathering.bytes < MAX_PAGE_BYTES);
        let fresh = || Gathering {
            page: format_smolstr!("journal-{:016x}", fastrand::u64(..)),
            bytes: 0,
            topologies: Vec::new(),
        };
        let gathering = self.gathering.insert(gathering.unwrap_or_else(fresh));
        gathering.bytes += serde_json::to_vec(entry).map_or(0, |json| json.len());
        if let Some(topology) = &entry.topology
            && !gathering.topologies.iter().any(|known| Arc::ptr_eq(known, &topology.segments))
        {
            gathering.bytes += format::stored_size(&topology.segments);
            gathering.topologies.push(topology.segments.clone());
        }
        gathering.page.clone()
    }

    fn insert(&mut self, page: SmolStr, entry: Entry, progress: Progress) -> EntryId {
        let id = EntryId { volume: entry.volume_name.clone(), page };
        self.pages.entry(id.page.clone()).or_default().volumes.insert(id.volume.clone());
        self.by_claim.insert(entry.claim.uid.clone(), id.clone());
        if let Some(source) = &entry.source {
            self.by_source.insert(source.clone(), id.clone());
        }
        let inherited = progress != Progress::Unsent;
        self.slots.insert(
            id.clone(),
            Slot { entry: Arc::new(entry), progress, inherited, is_open: true },
        );
        id
    }

    pub(super) fn knows(&self, object: &SmolStr) -> bool {
        self.pages.contains_key(object) || self.unreadable.contains_key(object)
    }

    /// Takes over an earlier leader's object. Any of its requests may have been sent.
    pub(super) fn inherit(&mut self, object: ObjectId, version: u64, entries: Vec<Entry>) {
        let name = object.key.name.clone();
        let due = entries.is_empty().then(Instant::now);
        self.pages.insert(
            name.clone(),
            Page { stored: Stored::At(object, version), due, ..Page::default() },
        );
        self.expect_late_pvs(entries.iter().map(|entry| entry.volume_name.clone()));
        for entry in entries {
            self.insert(name.clone(), entry, Progress::Uncertain { exhausted: 0 });
        }
    }

    /// Notes that a write of these PVs may be under way, with nobody waiting for its answer.
    pub fn expect_late_pvs(&mut self, volumes: impl IntoIterator<Item = SmolStr>) {
        let now = Instant::now();
        self.late_pvs.retain(|_, until| now < *until);
        self.late_pvs.extend(volumes.into_iter().map(|volume| (volume, now + WRITE_LIFETIME)));
    }

    /// For how much longer such a write can land.
    pub(super) fn late_pv(&self, volume: &SmolStr) -> Option<Duration> {
        self.late_pvs
            .get(volume)?
            .checked_duration_since(Instant::now())
            .filter(|left| !left.is_zero())
    }

    pub fn set_progress(&mut self, id: &EntryId, progress: Progress) {
        if let Some(slot) = self.slots.get_mut(id) {
            slot.progress = progress;
        }
    }

    /// See [`Entry::discard`].
    pub fn set_discard(&mut self, id: &EntryId, handle: Option<SmolStr>) {
        if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.entry.discard != handle) {
            Arc::make_mut(&mut slot.entry).discard = handle;
            self.schedule(&id.page, Urgency::Now);
        }
    }

    pub(super) fn close(&mut self, id: &EntryId, urgency: Urgency) {
        let Some(slot) = self.slots.get_mut(id) else { return };
        slot.is_open = false;
        self.by_claim.remove(slot.entry.claim.uid.clone(), id.clone());
        if let Some(source) = &slot.entry.source {
            self.by_source.remove(source.clone(), id.clone());
        }
        self.schedule(&id.page, urgency);
    }

    fn schedule(&mut self, page: &SmolStr, urgency: Urgency) {
        if let Some(page) = self.pages.get_mut(page) {
            page.schedule(
                Instant::now() + if urgency == Urgency::Soon { LINGER } else { Duration::ZERO },
            );
        }
    }

    /// Signals when the entry's object has caught up with the book; `None` if it has.
    pub(super) fn when_written(
        &mut self,
        id: &EntryId,
    ) -> Option<oneshot::Receiver<Result<(), ApiError>>> {
        let page = self.pages.get_mut(&id.page)?;
        let waiters = if page.due.is_some() { &mut page.waiting } else { page.writing.as_mut()? };
        let (sender, receiver) = oneshot::channel();
        waiters.push(sender);
        Some(receiver)
    }

    pub(super) fn object_seen(&mut self, object: &SmolStr) {
        // An unreadable object that changes may have been repaired.
        self.unreadable.remove(object);
        self.has_strangers |= !self.pages.contains_key(object);
    }

    /// Writes an object again that was deleted with entries open: they would be lost in a crash.
    pub(super) fn object_deleted(&mut self, object: &ObjectId) {
        self.unreadable.remove(&object.key.name);
        if let Some(page) = self.pages.get_mut(&object.key.name)
            && matches!(&page.stored, Stored::At(stored, _) if stored == object)
        {
            page.stored = Stored::No;
            page.schedule(Instant::now());
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.pages.values().filter_map(|page| page.due).min()
    }

    /// Starts the writes that are due by `now`. Each must be passed to [`Self::written`].
    pub(super) fn begin_writes(&mut self, now: Instant) -> Vec<Write> {
        let mut writes = Vec::new();
        for (name, page) in
            self.pages.iter_mut().filter(|(_, page)| page.due.is_some_and(|due| due <= now))
        {
            if self.gathering.take_if(|gathering| gathering.page == *name).is_some() {
                self.last_gathered = Some(now);
            }
            page.due = None;
            page.writing = Some(std::mem::take(&mut page.waiting));
            let slots = page.volumes.iter().filter_map(|volume| {
                self.slots.get(&EntryId { volume: volume.clone(), page: name.clone() })
            });
            let (open, closed): (Vec<_>, Vec<_>) = slots.partition(|slot| slot.is_open);
            writes.push(Write {
                page: name.clone(),
                stored: page.stored.clone(),
                entries: open.iter().map(|slot| slot.entry.clone()).collect(),
                closed: closed.iter().map(|slot| slot.entry.volume_name.clone()).collect(),
            });
        }
        writes
    }

    /// Ends a write. Returns the volume names whose entries are now durably closed.
    pub(super) fn written(
        &mut self,
        write: Write,
        stored: Stored,
        result: Result<(), ApiError>,
    ) -> Vec<SmolStr> {
        let Some(page) = self.pages.get_mut(&write.page) else { return Vec::new() };
        page.stored = stored;
        for waiter in page.writing.take().into_iter().flatten() {
            // The operation may have been dropped.
            let _ = waiter.send(result.clone());
        }
        if result.is_err() {
            page.failures = page.failures.saturating_add(1);
            page.schedule(Instant::now() + RETRY.gap(page.failures));
            return Vec::new();
        }
        page.failures = 0;
        for volume in &write.closed {
            page.volumes.remove(volume);
            self.slots.remove(&EntryId { volume: volume.clone(), page: write.page.clone() });
        }
        if page.volumes.is_empty() {
            self.pages.remove(&write.page);
        }
        write.closed
    }
}

impl Page {
    fn schedule(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }
}
