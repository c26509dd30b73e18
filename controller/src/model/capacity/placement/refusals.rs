//! What admission remembers: since when the sums have refused a claim, and how trials ended.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::Shape;
use super::steering::POD_LIMIT;
use crate::base::clock;
use crate::clients::cluster::{ObjectId, ObjectKey, Uid};
use crate::model::capacity::Tracker;
use crate::model::capacity::segments::SegmentId;

/// A claim that has not been refused for this long is forgotten. The scheduler tries a waiting pod
/// again after five minutes at the latest.
const REFUSAL_MEMORY: Duration = Duration::from_mins(6);
/// How long a trial's result stands. A disk can be added without any change in the figures.
const TRIAL_MEMORY: Duration = Duration::from_hours(1);
/// A PV is written a little after its volume has taken room, and by another clock.
const PV_DELAY: SignedDuration = SignedDuration::from_mins(1);
const SWEEP_GAP: Duration = Duration::from_mins(1);

/// It also stands for the other pods of that namespace and shape, such as a StatefulSet's.
#[derive(Debug)]
pub struct FailedTrial {
    pub pod: ObjectId,
    /// What was free for each class of the shape.
    pub free: Vec<i64>,
    pub at: Timestamp,
}

type BySegment = BTreeMap<SegmentId, FailedTrial>;

#[derive(Debug, Default)]
pub struct Refusals {
    /// When each claim was first and last refused on the sums alone.
    by_claim: BTreeMap<Uid, (Instant, Instant)>,
    /// By namespace.
    failed: BTreeMap<SmolStr, BTreeMap<Shape, BySegment>>,
    /// Where and when each claim last passed a trial with stand-ins.
    passed: BTreeMap<Uid, (SegmentId, Instant)>,
    last_sweep: Option<Instant>,
}

impl Refusals {
    /// Notes a refusal. One that leaves no doubt means that the pod did get to a better node, and
    /// that another pod was quicker, so its time starts again.
    pub fn note(&mut self, claim: &Uid, is_in_doubt: bool, now: Instant) {
        if is_in_doubt {
            self.by_claim.entry(claim.clone()).or_insert((now, now)).1 = now;
        } else {
            self.by_claim.remove(claim);
        }
    }

    /// Whether the claim has had a whole stretch of steering in which to find a better node.
    pub fn is_overdue(&self, claim: &Uid, now: Instant) -> bool {
        self.by_claim.get(claim).is_some_and(|(first, _)| now >= *first + POD_LIMIT)
    }

    pub(super) fn note_pass(&mut self, claim: &Uid, segment: SegmentId, now: Instant) {
        self.passed.insert(claim.clone(), (segment, now));
    }

    pub fn has_passed(&self, claim: &Uid, segment: SegmentId) -> bool {
        self.passed.get(claim).is_some_and(|(place, _)| *place == segment)
    }

    pub(super) fn note_failure(&mut self, shape: &Shape, segment: SegmentId, failed: FailedTrial) {
        let shapes = self.failed.entry(failed.pod.key.namespace.clone()).or_default();
        shapes.entry(shape.clone()).or_default().insert(segment, failed);
    }

    /// Forgets the trials of a pod of this name, unless its UID is `kept`.
    pub fn forget_pod(&mut self, pod: &ObjectKey, kept: Option<&Uid>) {
        for segments in
            self.failed.get_mut(&pod.namespace).into_iter().flat_map(BTreeMap::values_mut)
        {
            segments.retain(|_, failed| failed.pod.key != *pod || Some(&failed.pod.uid) == kept);
        }
    }

    /// Forgets the trials that a deleted volume stood in the way of. The figures need not show
    /// that, if it was not on the roomiest disk.
    pub fn volume_deleted(&mut self, created: Timestamp, places: impl FnOnce() -> Vec<SegmentId>) {
        if self.failed.is_empty() {
            return;
        }
        let places = places();
        for segments in self.failed.values_mut().flat_map(BTreeMap::values_mut) {
            for place in &places {
                if segments.get(place).is_some_and(|own| created.duration_since(own.at) <= PV_DELAY)
                {
                    segments.remove(place);
                }
            }
        }
    }

    pub fn drop_old(&mut self, now: Instant) {
        if self.last_sweep.is_some_and(|last| now < last + SWEEP_GAP) {
            return;
        }
        self.last_sweep = Some(now);
        self.by_claim.retain(|_, (_, last)| now < *last + REFUSAL_MEMORY);
        self.passed.retain(|_, (_, at)| now < *at + TRIAL_MEMORY);
        for shapes in self.failed.values_mut() {
            shapes.values_mut().for_each(|segments| segments.retain(|_, own| own.is_recent()));
            shapes.retain(|_, segments| !segments.is_empty());
        }
        self.failed.retain(|_, shapes| !shapes.is_empty());
    }

    fn failures(&self, namespace: &SmolStr, shape: &Shape) -> Option<&BySegment> {
        self.failed.get(namespace)?.get(shape)
    }
}

impl FailedTrial {
    fn is_recent(&self) -> bool {
        clock::time_left(self.at, TRIAL_MEMORY).is_some()
    }
}

impl Tracker {
    /// Whether a trial of such a pod has failed in the segment, and no more is free there since.
    pub fn has_failed(&self, namespace: &SmolStr, shape: &Shape, segment: SegmentId) -> bool {
        let failed = self.refusals.failures(namespace, shape).and_then(|all| all.get(&segment));
        failed.is_some_and(|failed| {
            let free = self.free_for(shape, segment);
            failed.is_recent() && free.iter().zip(&failed.free).all(|(now, then)| now <= then)
        })
    }

    /// All such segments, sorted.
    pub fn failed_segments(&self, namespace: &SmolStr, shape: &Shape) -> Vec<SegmentId> {
        let segments =
            self.refusals.failures(namespace, shape).into_iter().flat_map(BTreeMap::keys);
        segments.copied().filter(|&segment| self.has_failed(namespace, shape, segment)).collect()
    }

    /// Whether only a trial can tell if such a pod fits in the segment.
    pub fn is_untried(&self, namespace: &SmolStr, shape: &Shape, segment: SegmentId) -> bool {
        shape.is_in_doubt(&self.ledger, segment) && !self.has_failed(namespace, shape, segment)
    }

    pub(super) fn free_for(&self, shape: &Shape, segment: SegmentId) -> Vec<i64> {
        let accounts = shape.accounts(&self.ledger, segment);
        accounts.map(|account| account.and_then(|own| own.free()).unwrap_or(0)).collect()
    }
}
