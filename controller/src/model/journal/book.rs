//! The journal in memory: which entries are open, and which objects are due to be written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use smol_str::{SmolStr, format_smolstr};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Entry, Origin, format};
use crate::base::config::Retry;
use crate::cache::settings::Settings;
use crate::cache::topology::Segment;
use crate::cache::{Index, Source};
use crate::clients::cluster::{ApiError, ObjectId, Uid, Version};
use crate::model::queue::Key;

/// In a burst, new entries gather this long after the last new object. A lone one never waits.
const GATHER: Duration = Duration::from_millis(100);
/// A closed entry waits this long for the rest of its page, so that one deletion ends them all.
const LINGER: Duration = Duration::from_secs(1);
/// A page takes no more entries once it is this large, well inside etcd's 1.5 MiB.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// kube-apiserver gives up on a write after 34 s, whether or not its sender is still there.
const WRITE_LIFETIME: Duration = Duration::from_secs(35);
/// How long an entry keeps its source after its claim has gone. The Go provisioner lets go at once.
const SOURCE_HOLD: Duration = Duration::from_mins(1);
/// A flag may name any timeout, and a clock can overflow.
const LONGEST_CALL: Duration = Duration::from_hours(1);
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
pub struct TrackedEntry {
    pub entry: Arc<Entry>,
    pub progress: Progress,
    pub origin: Origin,
    pub state: EntryState,
    /// Whether it has been given up before, and so reported.
    pub was_given_up: bool,
    /// Whether it is open again because a later request ran into its volume.
    pub has_volume: bool,
    /// Until when an unanswered DeleteVolume for its `discard` may still be running.
    deleting_until: Option<Instant>,
    holds_source_until: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryState {
    /// Its request is repeated until it is settled.
    Open,
    /// It stays stored, as a report.
    GivenUp,
    /// It goes with the next write of its object.
    Closed,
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
pub enum Stored {
    #[default]
    No,
    /// A write failed, and may have taken effect all the same.
    Unknown,
    At(ObjectId, Version),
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
    /// Whether its object has been refused for so long that nothing waits for it any more.
    is_unwritable: bool,
    was_stored: bool,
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
pub struct PageWrite {
    pub page: SmolStr,
    pub stored: Stored,
    pub entries: Vec<Arc<Entry>>,
    /// Whether every request in it is known to have been made in this cluster.
    pub is_from_here: bool,
    /// Whether the object has been created, so that this changes or deletes it.
    pub was_stored: bool,
    closed: Vec<SmolStr>,
}

/// How a write ended.
pub enum Written {
    Done,
    Failed(ApiError),
    /// It failed, and is not expected to succeed soon. It is still tried again.
    Refused,
}

#[derive(Debug, Default)]
pub struct Book {
    entries: BTreeMap<EntryId, TrackedEntry>,
    pages: BTreeMap<SmolStr, Page>,
    /// Open entries only.
    by_claim: Index<Uid, EntryId>,
    by_source: Index<Source, EntryId>,
    gathering: Option<Gathering>,
    last_gathered: Option<Instant>,
    /// Until when an unanswered write of a PV may still land, by its name. This outlives the entry.
    late_pvs: BTreeMap<SmolStr, Instant>,
    /// Handles that an entry is writing a PV for or deleting, which the cache cannot show yet: the
    /// entry's volume name, and until when.
    handles: BTreeMap<SmolStr, (SmolStr, Instant)>,
    /// Objects that are left alone, and why.
    pub unreadable: BTreeMap<SmolStr, String>,
    /// Set while the journal is refused, and entries are kept in memory only.
    pub denied_since: Option<Instant>,
    /// Whether an object has appeared that is not in the book.
    pub has_strangers: bool,
}

impl Book {
    pub fn is_available(&self) -> bool {
        self.denied_since.is_none()
    }

    pub fn get(&self, id: &EntryId) -> Option<&TrackedEntry> {
        self.entries.get(id)
    }

    pub fn open_entry_of(&self, claim: &Uid) -> Option<(&EntryId, &TrackedEntry)> {
        self.entries.get_key_value(self.by_claim.get(claim).next()?)
    }

    pub fn open_entries(&self) -> impl Iterator<Item = &TrackedEntry> {
        self.entries.values().filter(|tracked| tracked.state == EntryState::Open)
    }

    fn named(&self, volume: &SmolStr) -> impl Iterator<Item = (&EntryId, &TrackedEntry)> {
        let first = EntryId { volume: volume.clone(), page: SmolStr::default() };
        self.entries.range(first..).take_while(move |(id, _)| id.volume == *volume)
    }

    /// The entries of this volume name that an object may still show as open.
    pub fn replayable(&self, volume: &SmolStr) -> impl Iterator<Item = (&EntryId, &TrackedEntry)> {
        self.named(volume).filter(|(id, tracked)| {
            tracked.state == EntryState::Open
                || self.pages.get(&id.page).is_some_and(Page::is_behind)
        })
    }

    /// Whether the volume name has an open entry, or one whose end is about to be stored.
    pub fn is_busy_with(&self, volume: &SmolStr) -> bool {
        self.replayable(volume).any(|(id, tracked)| {
            tracked.state == EntryState::Open
                || self.pages.get(&id.page).is_some_and(|page| !page.is_unwritable)
        })
    }

    /// The entry, if it has been given up.
    pub fn given_up(&self, id: &EntryId) -> Option<&TrackedEntry> {
        self.get(id).filter(|tracked| tracked.state == EntryState::GivenUp)
    }

    /// The requests for this claim's volume that were given up.
    pub fn given_up_for(
        &self,
        volume: &SmolStr,
        claim: &ObjectId,
    ) -> impl Iterator<Item = (&EntryId, &TrackedEntry)> {
        self.named(volume).filter(move |(_, tracked)| {
            tracked.state == EntryState::GivenUp && tracked.entry.claim == *claim
        })
    }

    /// For how much longer an open entry keeps this source, should no claim wait for it.
    pub fn holds(&self, source: &Source) -> Option<Duration> {
        let holders = self.by_source.get(source).filter_map(|id| self.get(id));
        crate::base::clock::time_until(holders.map(|tracked| tracked.holds_source_until).max()?)
    }

    /// Restarts the clock on the source of an unbound claim that has changed. It runs out only
    /// after the last change, which is the claim's deletion or its binding.
    pub fn claim_changed(&mut self, claim: &Uid) {
        if let Some(tracked) =
            self.by_claim.get(claim).next().and_then(|id| self.entries.get_mut(id))
        {
            tracked.holds_source_until = Instant::now() + SOURCE_HOLD;
        }
    }

    /// The operations that the book calls for.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let entries = self.entries.iter().filter_map(|(id, tracked)| match tracked.state {
            EntryState::Open => Some(Key::Provision(tracked.entry.claim.clone())),
            EntryState::GivenUp => Some(Key::PossibleLeak(id.clone())),
            EntryState::Closed => None,
        });
        entries.chain(self.unreadable.keys().cloned().map(Key::Journal))
    }

    pub fn open(
        &mut self,
        mut entry: Entry,
        claim_created: Timestamp,
        settings: &Settings,
    ) -> Option<EntryId> {
        if self.is_busy_with(&entry.volume_name) {
            return None;
        }
        entry.topology = entry.topology.map(format::bounded);
        let (now, is_burst) =
            (Instant::now(), self.is_available() && self.open_entries().next().is_some());
        let due = match self.last_gathered {
            Some(last) if is_burst => last + GATHER,
            _ => now,
        };
        let name = self.gather(&entry);
        let page = self.pages.entry(name.clone()).or_default();
        // With half of the workers waiting here, few more entries could join.
        let is_full =
            page.volumes.len() + 1 >= settings.config.provisioner.common.workers.get() / 2;
        page.schedule(if is_full { now } else { due });
        Some(self.insert(name, entry, Origin::ThisTerm { claim_created }))
    }

    /// The page that a new entry joins.
    fn gather(&mut self, entry: &Entry) -> SmolStr {
        let gathering = self.gathering.take().filter(|gathering| {
            gathering.bytes < MAX_PAGE_BYTES
                && self.named(&entry.volume_name).all(|(id, _)| id.page != gathering.page)
        });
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

    fn insert(&mut self, page: SmolStr, entry: Entry, origin: Origin) -> EntryId {
        let id = EntryId { volume: entry.volume_name.clone(), page };
        self.pages.entry(id.page.clone()).or_default().volumes.insert(id.volume.clone());
        let was_given_up = entry.given_up.is_some();
        let tracked = TrackedEntry {
            entry: Arc::new(entry),
            progress: match origin {
                Origin::ThisTerm { .. } => Progress::Unsent,
                _ => Progress::Uncertain { exhausted: 0 },
            },
            origin,
            state: EntryState::Closed,
            was_given_up,
            has_volume: false,
            deleting_until: None,
            holds_source_until: Instant::now() + SOURCE_HOLD,
        };
        self.entries.insert(id.clone(), tracked);
        self.set_state(&id, if was_given_up { EntryState::GivenUp } else { EntryState::Open });
        id
    }

    fn set_state(&mut self, id: &EntryId, state: EntryState) {
        let Some(tracked) = self.entries.get_mut(id) else { return };
        tracked.state = state;
        let (claim, source) = (tracked.entry.claim.uid.clone(), tracked.entry.source.clone());
        if state == EntryState::Open {
            self.by_claim.insert(claim, id.clone());
            source.into_iter().for_each(|source| self.by_source.insert(source, id.clone()));
        } else {
            self.by_claim.remove(claim, id.clone());
            source.into_iter().for_each(|source| self.by_source.remove(source, id.clone()));
        }
    }

    pub fn knows(&self, object: &SmolStr) -> bool {
        self.pages.contains_key(object) || self.unreadable.contains_key(object)
    }

    /// Takes over an earlier leader's object. Any of its requests may have been sent.
    pub fn inherit(
        &mut self,
        object: ObjectId,
        version: Version,
        entries: Vec<Entry>,
        origin: Origin,
    ) -> Vec<EntryId> {
        let name = object.key.name.clone();
        // It is written before any replay, so that its version changes. Otherwise a late write of
        // the earlier leader could still remove an entry whose volume the replay has just made.
        let due = Some(Instant::now());
        self.pages.insert(
            name.clone(),
            Page { stored: Stored::At(object, version), due, ..Page::default() },
        );
        self.expect_late_pvs(entries.iter().map(|entry| entry.volume_name.clone()));
        entries.into_iter().map(|entry| self.insert(name.clone(), entry, origin)).collect()
    }

    /// All but the newest of a claim's open entries. There are two only if the end of the older
    /// could not be stored.
    pub fn outdated_entries(&self, claim: &Uid) -> Vec<EntryId> {
        let mut open: Vec<_> = self.by_claim.get(claim).cloned().collect();
        open.sort_by_key(|id| self.get(id).map(|tracked| tracked.entry.opened.0));
        open.pop();
        open
    }

    /// Whether another open entry makes the same request, and so settles the same volume.
    pub fn is_repeated(&self, id: &EntryId) -> bool {
        let Some(TrackedEntry { entry, .. }) = self.get(id) else { return false };
        let others = self.by_claim.get(&entry.claim.uid).filter(|other| *other != id);
        let mut others = others.filter_map(|other| self.get(other));
        entry.discard.is_none()
            && others
                .any(|other| other.entry.asks_like(entry) && other.entry.topology == entry.topology)
    }

    /// Keeps other entries from this handle until the cache shows its PV, or for one driver call.
    pub fn reserve_handle(&mut self, handle: &SmolStr, volume: &SmolStr, call: Duration) {
        let now = Instant::now();
        self.handles.retain(|_, (_, until)| now < *until);
        let until = now + WRITE_LIFETIME + call.min(LONGEST_CALL);
        self.handles.insert(handle.clone(), (volume.clone(), until));
    }

    pub fn release_handle(&mut self, handle: &SmolStr, volume: &SmolStr) {
        if self.handle_owner(handle) == Some(volume) {
            self.handles.remove(handle);
        }
    }

    /// The volume name for which a handle is reserved.
    pub fn handle_owner(&self, handle: &SmolStr) -> Option<&SmolStr> {
        let (volume, until) = self.handles.get(handle)?;
        (Instant::now() < *until).then_some(volume)
    }

    /// Notes that a write of these PVs may be under way, with nobody waiting for its answer.
    pub fn expect_late_pvs(&mut self, volumes: impl IntoIterator<Item = SmolStr>) {
        let now = Instant::now();
        self.late_pvs.retain(|_, until| now < *until);
        self.late_pvs.extend(volumes.into_iter().map(|volume| (volume, now + WRITE_LIFETIME)));
    }

    /// For how much longer such a write can land.
    pub fn late_pv(&self, volume: &SmolStr) -> Option<Duration> {
        crate::base::clock::time_until(*self.late_pvs.get(volume)?)
    }

    pub fn set_progress(&mut self, id: &EntryId, progress: Progress) {
        if let Some(tracked) = self.entries.get_mut(id) {
            tracked.progress = progress;
        }
    }

    /// Changes what is stored of an entry.
    pub fn edit(&mut self, id: &EntryId, change: impl FnOnce(&mut Entry)) {
        let Some(tracked) = self.entries.get_mut(id) else { return };
        let mut entry = Entry::clone(&tracked.entry);
        change(&mut entry);
        if entry != *tracked.entry {
            tracked.entry = Arc::new(entry);
            self.schedule(&id.page, Urgency::Now);
        }
    }

    pub fn close(&mut self, id: &EntryId, urgency: Urgency) {
        self.set_state(id, EntryState::Closed);
        self.schedule(&id.page, urgency);
    }

    pub fn give_up(&mut self, id: &EntryId) {
        self.set_state(id, EntryState::GivenUp);
        self.edit(id, |entry| entry.given_up = Some(MicroTime(crate::base::clock::now())));
        if let Some(tracked) = self.entries.get_mut(id) {
            (tracked.was_given_up, tracked.has_volume) = (true, false);
        }
    }

    /// Notes that a DeleteVolume for the entry's `discard` may run for this long, unseen.
    pub fn expect_late_delete(&mut self, id: &EntryId, length: Duration) {
        if let Some(tracked) = self.entries.get_mut(id) {
            tracked.deleting_until = Some(Instant::now() + length.min(LONGEST_CALL));
        }
    }

    /// For how much longer it may.
    pub fn late_delete(&self, id: &EntryId) -> Option<Duration> {
        crate::base::clock::time_until(self.get(id)?.deleting_until?)
    }

    pub fn set_has_volume(&mut self, id: &EntryId) {
        if let Some(tracked) = self.entries.get_mut(id) {
            tracked.has_volume = true;
        }
    }

    pub fn reopen(&mut self, id: &EntryId) {
        self.set_state(id, EntryState::Open);
        self.edit(id, |entry| entry.given_up = None);
    }

    fn schedule(&mut self, page: &SmolStr, urgency: Urgency) {
        if let Some(page) = self.pages.get_mut(page) {
            page.schedule(
                Instant::now() + if urgency == Urgency::Soon { LINGER } else { Duration::ZERO },
            );
        }
    }

    /// Signals when the entry's object has caught up with the book; `None` if it has.
    pub fn when_written(
        &mut self,
        id: &EntryId,
    ) -> Option<oneshot::Receiver<Result<(), ApiError>>> {
        let page = self.pages.get_mut(&id.page)?;
        let waiters = if page.due.is_some() { &mut page.waiting } else { page.writing.as_mut()? };
        let (sender, receiver) = oneshot::channel();
        waiters.push(sender);
        Some(receiver)
    }

    pub fn object_seen(&mut self, object: &SmolStr) {
        // An unreadable object that changes may have been repaired.
        self.unreadable.remove(object);
        self.has_strangers |= !self.pages.contains_key(object);
    }

    /// Writes an object again that was deleted with entries open: they would be lost in a crash.
    pub fn object_deleted(&mut self, object: &ObjectId) {
        self.unreadable.remove(&object.key.name);
        if let Some(page) = self.pages.get_mut(&object.key.name)
            && matches!(&page.stored, Stored::At(stored, _) if stored == object)
        {
            (page.stored, page.was_stored) = (Stored::No, false);
            page.schedule(Instant::now());
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.pages.values().filter_map(|page| page.due).min()
    }

    /// Starts the writes that are due by `now`. Each must be passed to [`Self::written`].
    pub fn begin_writes(&mut self, now: Instant) -> Vec<PageWrite> {
        let mut writes = Vec::new();
        for (name, page) in
            self.pages.iter_mut().filter(|(_, page)| page.due.is_some_and(|due| due <= now))
        {
            if self.gathering.take_if(|gathering| gathering.page == *name).is_some() {
                self.last_gathered = Some(now);
            }
            page.due = None;
            page.was_stored |= matches!(page.stored, Stored::At(..));
            page.writing = Some(std::mem::take(&mut page.waiting));
            let entries = page.volumes.iter().filter_map(|volume| {
                self.entries.get(&EntryId { volume: volume.clone(), page: name.clone() })
            });
            let (closed, kept): (Vec<_>, Vec<_>) =
                entries.partition(|tracked| tracked.state == EntryState::Closed);
            writes.push(PageWrite {
                page: name.clone(),
                stored: page.stored.clone(),
                entries: kept.iter().map(|tracked| tracked.entry.clone()).collect(),
                was_stored: page.was_stored,
                is_from_here: kept.iter().all(|tracked| tracked.origin.is_here()),
                closed: closed.iter().map(|tracked| tracked.entry.volume_name.clone()).collect(),
            });
        }
        writes
    }

    /// Ends a write. Returns the volume names that may no longer have to wait for the journal.
    pub fn written(&mut self, write: PageWrite, stored: Stored, result: Written) -> Vec<SmolStr> {
        let Some(page) = self.pages.get_mut(&write.page) else { return Vec::new() };
        page.stored = stored;
        for waiter in page.writing.take().into_iter().flatten() {
            // The operation may have been dropped.
            let _ = waiter.send(match &result {
                Written::Done | Written::Refused => Ok(()),
                Written::Failed(error) => Err(error.clone()),
            });
        }
        let given_up = write.entries.iter().filter(|entry| entry.given_up.is_some());
        let mut ended: Vec<_> = given_up.map(|entry| entry.volume_name.clone()).collect();
        ended.extend(write.closed.iter().cloned());
        page.is_unwritable = matches!(result, Written::Refused);
        if !matches!(result, Written::Done) {
            page.failures = page.failures.saturating_add(1);
            page.schedule(Instant::now() + RETRY.gap(page.failures));
            return ended;
        }
        page.failures = 0;
        for volume in &write.closed {
            page.volumes.remove(volume);
            self.entries.remove(&EntryId { volume: volume.clone(), page: write.page.clone() });
        }
        if page.volumes.is_empty() {
            self.pages.remove(&write.page);
        }
        ended
    }
}

impl Page {
    /// Whether the object may differ from the page.
    fn is_behind(&self) -> bool {
        self.due.is_some() || self.writing.is_some()
    }

    fn schedule(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }
}
