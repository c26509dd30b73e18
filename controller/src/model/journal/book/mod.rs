//! The journal in memory: its entries, and the page that each belongs to.

mod in_flight;
mod pages;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use pages::Page;
pub use pages::{PageWrite, Stored, Urgency, Written};
use smol_str::{SmolStr, format_smolstr};
use tokio::time::Instant;

use super::{Entry, Origin, format};
use crate::cache::settings::Settings;
use crate::cache::topology::Segment;
use crate::cache::{Index, Source};
use crate::clients::cluster::{ObjectId, Uid, Version};
use crate::model::queue::Key;

/// In a burst, new entries gather this long after the last new object. A lone one never waits.
const GATHER: Duration = Duration::from_millis(100);
/// A page takes no more entries once it is this large, well inside etcd's 1.5 MiB.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// How long an entry keeps its source after its claim has gone. The Go provisioner lets go at once.
const SOURCE_HOLD: Duration = Duration::from_mins(1);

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

/// The page that still takes entries.
#[derive(Debug)]
struct Gathering {
    page: SmolStr,
    bytes: usize,
    topologies: Vec<Arc<[Segment]>>,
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
        self.pages.insert(name.clone(), Page::inherited(object, version));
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

    pub fn set_has_volume(&mut self, id: &EntryId) {
        if let Some(tracked) = self.entries.get_mut(id) {
            tracked.has_volume = true;
        }
    }

    pub fn reopen(&mut self, id: &EntryId) {
        self.set_state(id, EntryState::Open);
        self.edit(id, |entry| entry.given_up = None);
    }
}
