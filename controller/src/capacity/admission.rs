//! Admits all of a pod's claims to a node, or none of them.
//!
//! An admitted claim has a hold: a promise of room that begins before its journal entry does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::{Reason, format_size};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::Fit;
use super::ledger::{Promise, PromiseId, Slot};
use super::segments::SegmentId;
use super::{Demand, Tracker};
use crate::cache::{Claim, Coverage, Delta, Index};
use crate::cluster::{ObjectKey, Uid};
use crate::engine::State;
use crate::journal::Book;
use crate::queue::Problem;

/// The scheduler writes a pod's selected nodes one claim after another. A claim that has none
/// after this long will need another scheduling attempt.
const SELECTION_DELAY: Duration = Duration::from_secs(1);
/// How long room is held for that attempt: three times the scheduler's longest back-off.
const UNSELECTED_LIMIT: Duration = Duration::from_secs(30);
/// How long it is held for a claim that keeps failing: as long as the scheduler waits for it.
const SELECTED_LIMIT: Duration = Duration::from_mins(10);
/// How many of the pods that share a claim are looked at.
pub const MAX_PODS: usize = 16;
/// The claims of a pod that has more than this are judged one by one. Judging them together costs
/// a look at all of them for each, and again whenever one changes.
pub const MAX_CLAIMS: usize = 32;

#[derive(Debug)]
struct Hold {
    node: SmolStr,
    slot: Slot,
    bytes: i64,
    since: Instant,
    is_selected: bool,
    /// A claim that came alone strands no other if it loses its room between two attempts.
    is_alone: bool,
}

#[derive(Debug, Default)]
pub struct Holds {
    by_claim: BTreeMap<Uid, Hold>,
    /// The holds whose claims still have to pass the scheduler's own check.
    awaited: Index<Slot, (i64, Uid)>,
    /// The claims that have had their time on their present node, and get no second hold there.
    expired: BTreeSet<Uid>,
}

impl Holds {
    pub fn contains(&self, claim: &Uid) -> bool {
        self.by_claim.contains_key(claim)
    }

    pub fn has_expired(&self, claim: &Uid) -> bool {
        self.expired.contains(claim)
    }

    pub fn is_empty(&self) -> bool {
        self.by_claim.is_empty()
    }

    /// The volume size that the scheduler must be told fits, or it would keep an admitted pod
    /// from its own room. A claim that has its selected node is made whatever is published.
    pub fn floor(&self, slot: &Slot) -> Option<i64> {
        self.awaited.get(slot).last().map(|(bytes, _)| *bytes)
    }
}

/// What admission says to a claim with a selected node.
#[derive(Debug)]
pub enum Verdict {
    /// Admission does not apply, or the claim has been admitted with another.
    Proceed,
    Admit(Candidate),
    Refuse(Candidate, Problem),
}

/// A claim and those that go with it.
#[derive(Debug)]
pub struct Candidate {
    pub pod: Option<ObjectKey>,
    pub demand: Demand,
    pub segment: SegmentId,
}

/// Whether the scheduler minds this driver's capacity, and we can see what it schedules.
pub fn applies(state: &State) -> bool {
    let (cache, settings) = (&state.cache, &state.settings);
    settings.config.capacity.admission
        && state.capacity.is_some()
        && cache.pods.coverage != Coverage::Denied
        && cache.csi_drivers.coverage == Coverage::Following
        && cache.csi_drivers.named(&settings.driver).is_some_and(|driver| driver.storage_capacity)
}

pub fn judge(state: &State, claim: &Claim, node: &SmolStr) -> Verdict {
    let Some(tracker) = state.capacity.as_ref().filter(|_| applies(state)) else {
        return Verdict::Proceed;
    };
    let Some(segment) = tracker.segments.of_node(node) else { return Verdict::Proceed };
    // An earlier request may have made the claim's volume, which the figures then count against it.
    let volume = state.settings.volume_name(&claim.meta.id.uid);
    let mut given_up = state.journal.given_up_for(&volume, &claim.meta.id);
    if state.predates_term(claim)
        || given_up.any(|(_, slot)| slot.entry.selected_node.as_ref() == Some(node))
    {
        return Verdict::Proceed;
    }
    let mut refusal = None;
    for (pod, demand) in demands(state, claim, node) {
        if !demand.needs.iter().any(|need| need.claim.meta.id == claim.meta.id) {
            return Verdict::Proceed;
        }
        let lack = demand.shape.fits(&tracker.ledger, segment).find_map(|(share, fit)| {
            let lack = match fit {
                Fit::Short(free) => format!("has {} free", format_size(free)),
                Fit::AboveMaximum(most) => format!("takes no volume over {}", format_size(most)),
                Fit::Leaves(_) | Fit::Unknown | Fit::NotOffered => return None,
            };
            Some(format!("{}, and node {node} {lack}", share.describe()))
        });
        let whose = pod.as_ref().map(|pod| format!("for pod {}, ", pod.name)).unwrap_or_default();
        let candidate = Candidate { pod, demand, segment };
        let Some(lack) = lack else { return Verdict::Admit(candidate) };
        let problem = Problem::new(Reason::NoCapacity, format!("{whose}{lack}"));
        refusal.get_or_insert(Verdict::Refuse(candidate, problem));
    }
    refusal.unwrap_or(Verdict::Proceed)
}

/// The demands of the pods that the node may have been selected for, or else the claim's own.
/// Nothing names that pod, so it is taken to be one with the fewest claims left to select.
fn demands(state: &State, claim: &Claim, node: &SmolStr) -> Vec<(Option<ObjectKey>, Demand)> {
    let (cache, key) = (&state.cache, claim.meta.key());
    let names = cache.indexes.pods_by_claim.get(key).take(MAX_PODS);
    let pods = names
        .filter_map(|name| cache.pods.get(&ObjectKey::new(key.namespace.clone(), name.clone())))
        .filter(|pod| pod.claim_count() <= MAX_CLAIMS);
    let mut demands: Vec<_> =
        pods.map(|pod| (Some(pod.meta.key().clone()), Demand::of(state, pod.claims()))).collect();
    let count = |demand: &Demand, wanted: fn(Option<&SmolStr>, &SmolStr) -> bool| {
        demand.needs.iter().filter(|need| wanted(need.claim.selected_node.as_ref(), node)).count()
    };
    demands
        .retain(|(_, demand)| count(demand, |own, node| own.is_some_and(|own| own != node)) == 0);
    let unselected = |demand: &Demand| count(demand, |own, _| own.is_none());
    let fewest = demands.iter().map(|(_, demand)| unselected(demand)).min();
    demands.retain(|(_, demand)| Some(unselected(demand)) == fewest);
    if demands.is_empty() {
        demands.push((None, Demand::of(state, std::iter::once(key.clone()))));
    }
    demands
}

impl Tracker {
    /// Holds room for each of the candidate's claims.
    pub(super) fn admit(&mut self, candidate: &Candidate, node: &SmolStr, now: Instant) {
        let Candidate { pod, demand, segment } = candidate;
        for need in &demand.needs {
            let (uid, bytes) = (&need.claim.meta.id.uid, need.bytes);
            let promise = Promise { class: need.class.clone(), segments: vec![*segment], bytes };
            self.ledger.promise(PromiseId::Create(uid.clone()), promise);
            let hold = Hold {
                node: node.clone(),
                slot: Slot::new(&need.class, *segment),
                bytes,
                since: now,
                is_selected: need.claim.selected_node.is_some(),
                is_alone: demand.needs.len() == 1,
            };
            self.holds.by_claim.insert(uid.clone(), hold);
        }
        pod.iter().for_each(|pod| self.stop_steering(pod, now));
        self.signals.review.notify_one();
    }

    /// Ends the hold of a claim that came alone, once its attempt is over.
    pub(super) fn attempt_ended(&mut self, claim: &Uid, journal: &Book) {
        if self.holds.by_claim.get(claim).is_some_and(|hold| hold.is_alone) {
            self.release(claim, journal);
        }
    }

    /// Ends the hold of a claim that has gone, been bound or left its node.
    pub(super) fn review_hold(&mut self, delta: &Delta<Claim>, journal: &Book, now: Instant) {
        let Some(id) = delta.old.as_ref().map(|old| &old.meta.id) else { return };
        let is_waiting = |claim: &&Arc<Claim>| claim.meta.id == *id && claim.volume.is_none();
        let selected =
            delta.new.as_ref().filter(is_waiting).map(|claim| claim.selected_node.as_ref());
        if selected != delta.old.as_ref().map(|old| old.selected_node.as_ref()) {
            self.holds.expired.remove(&id.uid);
        }
        let Some(hold) = self.holds.by_claim.get(&id.uid) else { return };
        match selected {
            Some(None) if !hold.is_selected => {}
            Some(Some(node)) if *node == hold.node => {
                if let Some(hold) = self.remove_hold(&id.uid) {
                    let since = if hold.is_selected { hold.since } else { now };
                    let hold = Hold { is_selected: true, since, ..hold };
                    self.holds.by_claim.insert(id.uid.clone(), hold);
                }
            }
            _ => self.release(&id.uid, journal),
        }
    }

    /// Ends the holds whose time is up, and notes those that wait for the scheduler.
    pub(super) fn age_holds(&mut self, journal: &Book, now: Instant) {
        let mut expired = Vec::new();
        for (uid, hold) in &self.holds.by_claim {
            let age = now - hold.since;
            if age >= if hold.is_selected { SELECTED_LIMIT } else { UNSELECTED_LIMIT } {
                expired.push(uid.clone());
                self.holds.expired.extend(hold.is_selected.then(|| uid.clone()));
            } else if !hold.is_selected && age >= SELECTION_DELAY {
                self.holds.awaited.insert(hold.slot.clone(), (hold.bytes, uid.clone()));
                self.ledger.changed.insert(hold.slot.clone());
            }
        }
        expired.iter().for_each(|uid| self.release(uid, journal));
    }

    /// Ends a hold, and its promise too unless a journal entry has taken that over.
    fn release(&mut self, claim: &Uid, journal: &Book) {
        self.remove_hold(claim);
        if journal.open_entry_of(claim).is_none() {
            self.ledger.withdraw(&PromiseId::Create(claim.clone()));
        }
    }

    /// Ends a hold and leaves its promise to the caller.
    pub(super) fn forget_hold(&mut self, claim: &Uid) {
        self.remove_hold(claim);
    }

    fn remove_hold(&mut self, claim: &Uid) -> Option<Hold> {
        let hold = self.holds.by_claim.remove(claim)?;
        if !hold.is_selected {
            self.holds.awaited.remove(hold.slot.clone(), (hold.bytes, claim.clone()));
            self.ledger.changed.insert(hold.slot.clone());
        }
        Some(hold)
    }
}
