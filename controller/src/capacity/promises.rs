//! Turns journal entries and expansions into promises.

use tokio::time::Instant;

use super::ledger::{Promise, PromiseId};
use super::segments::SegmentId;
use super::{Tracker, with_tracker};
use crate::cache::Volume;
use crate::driver::DriverError;
use crate::engine::{Context, State};
use crate::journal::{Entry, Progress, Slot};
use crate::topology::Segment;

/// Promises room to a CreateVolume, be its entry new or inherited.
pub fn entry_opened(state: &mut State, entry: &Entry) {
    let Some(tracker) = &mut state.capacity else { return };
    let segments = tracker.expected_segments(entry);
    tracker.promise_entry(entry, segments);
    tracker.wake();
}

/// Ends that promise, at once if no volume was made and otherwise when a report shows it.
pub fn entry_closed(state: &mut State, slot: &Slot) {
    let Some(tracker) = &mut state.capacity else { return };
    let (entry, now) = (&slot.entry, Instant::now());
    let id = PromiseId::Create(entry.claim.uid.clone());
    let mut is_placed = false;
    if let Progress::Made { volume, .. } = &slot.progress {
        let terms = volume.accessible_topology.iter().map(|term| term.segments.iter().collect());
        let segments = tracker.segments.matching(&terms.collect::<Vec<Segment>>());
        is_placed = !segments.is_empty();
        if is_placed {
            tracker.promise_entry(entry, segments);
        }
    }
    if slot.origin.is_inherited() || matches!(slot.progress, Progress::Made { .. }) {
        tracker.forget_hold(&entry.claim.uid);
        tracker.settle(&id, now);
    } else if !tracker.holds.contains(&entry.claim.uid) {
        tracker.ledger.withdraw(&id);
    }
    // A refusal says that the figures may be wrong, and a volume without topology may be anywhere.
    if !is_placed {
        let class = &entry.volume.storage_class_name;
        for slot in tracker.ledger.slots_sharing(class, &tracker.expected_segments(entry)) {
            tracker.schedule.hurry(&slot, now);
        }
        tracker.sweep_pool(class, now);
    }
    tracker.wake();
}

/// Ends the promise of an entry that stays unsettled. If it has a volume, the reports show that.
pub fn end_promise(state: &mut State, entry: &Entry) {
    let Some(tracker) = &mut state.capacity else { return };
    tracker.forget_hold(&entry.claim.uid);
    for slot in tracker.ledger.withdraw(&PromiseId::Create(entry.claim.uid.clone())) {
        tracker.schedule.hurry(&slot, Instant::now());
    }
    tracker.wake();
}

/// Room for an expansion. When it is dropped, the call counts as one that may have taken it.
pub struct ExpansionPromise<'a> {
    context: &'a Context,
    id: PromiseId,
}

impl<'a> ExpansionPromise<'a> {
    pub fn new(context: &'a Context, volume: &Volume, target: i64) -> Self {
        let id = PromiseId::Expand(volume.meta.id.uid.clone());
        if let Some(class) = volume.class.clone().filter(|_| target > volume.capacity) {
            with_tracker(context, |tracker| {
                let segments = tracker.segments.matching(&volume.affinity);
                let promise = Promise { class, segments, bytes: target - volume.capacity };
                tracker.ledger.promise(id.clone(), promise);
                tracker.wake();
            });
        }
        Self { context, id }
    }

    /// Ends the promise at once if the call certainly took no room.
    pub fn failed(self, error: &DriverError) {
        if !error.is_uncertain() {
            with_tracker(self.context, |tracker| tracker.ledger.withdraw(&self.id));
        }
    }
}

impl Drop for ExpansionPromise<'_> {
    fn drop(&mut self) {
        with_tracker(self.context, |tracker| {
            tracker.settle(&self.id, Instant::now());
            tracker.wake();
        });
    }
}

impl Tracker {
    /// Where the volume is likely to land: at its node, or else at the request's first preference.
    fn expected_segments(&self, entry: &Entry) -> Vec<SegmentId> {
        let node = entry.selected_node.as_deref().unwrap_or_default();
        let preferred = || self.segments.id(entry.place()?);
        self.segments.of_node(node).or_else(preferred).into_iter().collect()
    }

    fn promise_entry(&mut self, entry: &Entry, segments: Vec<SegmentId>) {
        let class = entry.volume.storage_class_name.clone();
        let promise = Promise { class, segments, bytes: entry.request.required_bytes.max(0) };
        self.ledger.promise(PromiseId::Create(entry.claim.uid.clone()), promise);
    }

    fn settle(&mut self, id: &PromiseId, now: Instant) {
        for slot in self.ledger.settle(id, now) {
            self.schedule.hurry(&slot, now);
        }
    }
}
