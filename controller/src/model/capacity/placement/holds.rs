//! Holds room for an admitted claim: a promise that begins before its journal entry does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::Demand;
use crate::cache::{Claim, Delta, Index, Pod};
use crate::clients::cluster::Uid;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::{AccountKey, Promise, PromiseId};
use crate::model::capacity::segments::SegmentId;
use crate::model::journal::Book;

/// The scheduler writes a pod's selected nodes one claim after another. A claim that has none
/// after this long will need another scheduling attempt.
const SELECTION_DELAY: Duration = Duration::from_secs(1);
/// How long room is held for that attempt: three times the scheduler's longest back-off.
const UNSELECTED_LIMIT: Duration = Duration::from_secs(30);
/// How long it is held for a claim with a node: as long as the scheduler waits for it.
const SELECTED_LIMIT: Duration = Duration::from_mins(10);
/// How long it is held once the driver has refused the claim, which may go on for ever.
const REFUSED_LIMIT: Duration = Duration::from_secs(20);

/// A pod's claims, and the segment that they are to be made in.
#[derive(Debug)]
pub struct Placement {
    pub pod: Option<Arc<Pod>>,
    pub demand: Demand,
    pub segment: SegmentId,
}

#[derive(Debug)]
struct Hold {
    node: SmolStr,
    account_key: AccountKey,
    bytes: i64,
    since: Instant,
    is_selected: bool,
    /// Whether its pod has no other claim to provision. Such a hold ends with each attempt.
    is_alone: bool,
    was_refused: bool,
}

impl Hold {
    fn limit(&self) -> Duration {
        if !self.is_selected {
            UNSELECTED_LIMIT
        } else if self.was_refused {
            REFUSED_LIMIT
        } else {
            SELECTED_LIMIT
        }
    }
}

#[derive(Debug, Default)]
pub struct Holds {
    by_claim: BTreeMap<Uid, Hold>,
    /// The holds whose claims still have to pass the scheduler's own check.
    awaited: Index<AccountKey, (i64, Uid)>,
    /// The claims whose hold on their present node has run out. They get no second one there.
    expired: BTreeSet<Uid>,
}

impl Holds {
    pub fn contains(&self, claim: &Uid) -> bool {
        self.by_claim.contains_key(claim)
    }

    pub fn has_expired(&self, claim: &Uid) -> bool {
        self.expired.contains(claim)
    }

    /// Shortens the hold of a claim whose request has ended without a volume.
    pub fn note_refusal(&mut self, claim: &Uid) {
        if let Some(hold) = self.by_claim.get_mut(claim) {
            hold.was_refused = true;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_claim.is_empty()
    }

    /// Whether room is held in a segment for a pod that would be pinned if it lost that room.
    pub fn has_whole_pod_in(&self, segment: SegmentId) -> bool {
        self.by_claim.values().any(|hold| !hold.is_alone && hold.account_key.segment == segment)
    }

    /// The least `maximumVolumeSize` to publish. With less, the scheduler would reject an admitted
    /// pod's remaining claims, because the room that is held for them counts as used.
    pub fn floor(&self, account_key: &AccountKey) -> Option<i64> {
        self.awaited.get(account_key).last().map(|(bytes, _)| *bytes)
    }
}

impl Tracker {
    /// Holds room for each of the placement's claims.
    pub fn admit(&mut self, placement: &Placement, node: &SmolStr, now: Instant) {
        let Placement { pod, demand, segment } = placement;
        for need in &demand.needs {
            let (uid, bytes) = (&need.claim.meta.id.uid, need.bytes);
            let promise = Promise { class: need.class.clone(), segments: vec![*segment], bytes };
            self.ledger.promise(PromiseId::Create(uid.clone()), promise);
            let hold = Hold {
                node: node.clone(),
                account_key: AccountKey::new(&need.class, *segment),
                bytes,
                since: now,
                is_selected: need.claim.selected_node.is_some(),
                is_alone: demand.needs.len() == 1,
                was_refused: false,
            };
            self.holds.by_claim.insert(uid.clone(), hold);
        }
        pod.iter().for_each(|pod| self.stop_steering(pod.meta.key(), now));
        self.wakeups.review.notify_one();
    }

    /// Ends the hold of a pod's only claim, once its attempt is over.
    pub fn attempt_ended(&mut self, claim: &Uid, journal: &Book) {
        if self.holds.by_claim.get(claim).is_some_and(|hold| hold.is_alone) {
            self.release(claim, journal);
        }
    }

    /// Ends the hold of a claim that has gone, been bound or left its node.
    pub fn review_hold(&mut self, delta: &Delta<Claim>, journal: &Book, now: Instant) {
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
    pub fn age_holds(&mut self, journal: &Book, now: Instant) {
        let mut expired = Vec::new();
        for (uid, hold) in &self.holds.by_claim {
            let age = now - hold.since;
            if age >= hold.limit() {
                expired.push(uid.clone());
                self.holds.expired.extend(hold.is_selected.then(|| uid.clone()));
            } else if !hold.is_selected && age >= SELECTION_DELAY {
                self.holds.awaited.insert(hold.account_key.clone(), (hold.bytes, uid.clone()));
                self.ledger.changed.insert(hold.account_key.clone());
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

    /// Ends a claim's hold, and lets it have another on the same node.
    pub(super) fn reset_hold(&mut self, claim: &Uid, journal: &Book) {
        self.release(claim, journal);
        self.holds.expired.remove(claim);
    }

    /// Ends a hold and leaves its promise to the caller.
    pub fn forget_hold(&mut self, claim: &Uid) {
        self.remove_hold(claim);
    }

    fn remove_hold(&mut self, claim: &Uid) -> Option<Hold> {
        let hold = self.holds.by_claim.remove(claim)?;
        if !hold.is_selected {
            self.holds.awaited.remove(hold.account_key.clone(), (hold.bytes, claim.clone()));
            self.ledger.changed.insert(hold.account_key.clone());
        }
        Some(hold)
    }
}
