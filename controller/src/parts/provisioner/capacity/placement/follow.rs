//! Keeps trials and steering in line with the cache and the clock.

use tokio::time::Instant;

use crate::cache::{Avoid, Change, Claim, Delta, Owner, Refusal, Volume};
use crate::clients::cluster::{ObjectId, ObjectKey};
use crate::engine::State;
use crate::model::capacity::Tracker;
use crate::model::capacity::placement::demand::Shape;
use crate::model::capacity::placement::steering::Detour;
use crate::model::capacity::placement::trials::Trial;
use crate::model::queue::{Key, Topic};

/// Takes in a change that the cache has made.
pub fn observe(state: &mut State, change: &Change) {
    with_trials(state, |tracker| match change {
        Change::Claim(delta) => claim_changed(tracker, delta, Instant::now()),
        Change::Volume(delta) => volume_changed(tracker, delta),
        Change::Pod(Delta { old: Some(pod), new: None }) => {
            tracker.refusals.forget_pod(pod.meta.key(), None);
        }
        _ => {}
    });
}

/// Changes the tracker, and wakes the claims whose trials have moved on.
pub fn with_trials(state: &mut State, change: impl FnOnce(&mut Tracker)) {
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    change(tracker);
    let moved = std::mem::take(&mut tracker.trials.moved);
    moved.into_iter().for_each(|claim| state.notify(&Topic::Trial(claim)));
}

fn claim_changed(tracker: &mut Tracker, delta: &Delta<Claim>, now: Instant) {
    let (old, new) = (delta.old.as_deref(), delta.new.as_deref());
    if let Some(old) = old {
        match new.filter(|new| new.meta.id == old.meta.id && new.volume.is_none()) {
            None => tracker.trials.drop_out(&old.meta.id.uid),
            Some(new) if old.selected_node.is_some() && old.selected_node != new.selected_node => {
                tracker.trials.withdraw(&old.meta.id.uid, now);
            }
            Some(_) => {}
        }
    }
    match (old.and_then(handed_back), new.and_then(handed_back)) {
        (before, Some((claim, refusal))) if before.is_none_or(|(_, known)| known != refusal) => {
            heed(tracker, claim, refusal, now);
        }
        (Some((claim, refusal)), None) => tracker.stop_steering(&pod_of(claim, refusal), now),
        _ => {}
    }
}

/// In per-node mode, a claim that an instance has handed back, and what that instance said.
fn handed_back(claim: &Claim) -> Option<(&ObjectId, &Refusal)> {
    let refusal = claim.refusal.as_deref().filter(|_| claim.selected_node.is_none())?;
    Some((&claim.meta.id, refusal))
}

fn pod_of(claim: &ObjectId, refusal: &Refusal) -> ObjectKey {
    ObjectKey::new(claim.key.namespace.clone(), refusal.pod.clone())
}

/// Keeps a pod that any instance has refused away from this node, unless it may fit here.
fn heed(tracker: &mut Tracker, claim: &ObjectId, refusal: &Refusal, now: Instant) {
    let Some((segment, _)) = tracker.segments.iter().next() else { return };
    let claims = refusal.claims.iter().map(|(class, bytes)| (class, *bytes));
    let (pod, shape) = (pod_of(claim, refusal), Shape::of(&tracker.ledger, claims));
    let is_avoided = match refusal.avoid {
        Some(Avoid::Short) => shape.is_in_doubt(&tracker.ledger, segment),
        Some(Avoid::Failed) => tracker.has_failed(&pod.namespace, &shape, segment),
        None => false,
    };
    tracker.refusals.note(&claim.uid, refusal.in_doubt, now);
    if is_avoided {
        tracker.steer(&pod, Detour { shape, only: None }, Vec::new(), now);
    }
}

fn volume_changed(tracker: &mut Tracker, delta: &Delta<Volume>) {
    let classes = delta.sides().filter_map(Volume::offer_by_class).map(|(class, _)| class);
    tracker.moved.extend(classes.filter(|class| tracker.classes.contains_key(class)));
    if let (Some(old), None) = (&delta.old, &delta.new)
        && old.owner == Owner::Us
    {
        let places = || tracker.segments.matching(&old.affinity);
        tracker.refusals.volume_deleted(old.meta.created(), places);
    }
}

/// Ends the trials whose time is up, and those that have no volume left to delete.
pub fn review(state: &mut State, now: Instant) {
    let Some(tracker) = &state.provisioner.capacity else { return };
    // A claim whose attempt is still running could yet make its volume.
    let is_busy = |id: &ObjectId| {
        state.queue.is_busy(&Key::Provision(id.clone()))
            || state.provisioner.journal.is_busy_with(&state.settings.volume_name(&id.uid))
    };
    let is_over = |trial: &&Trial| {
        trial.time_left().is_none() || (trial.is_deleting() && !trial.ids().any(is_busy))
    };
    let over = tracker.trials.iter().filter(is_over).filter_map(|trial| trial.ids().next());
    let over: Vec<_> = over.map(|id| id.uid.clone()).collect();
    if let Some(tracker) = &mut state.provisioner.capacity {
        over.iter().for_each(|claim| tracker.end_trial(claim, &state.provisioner.journal, now));
    }
    with_trials(state, |tracker| tracker.refusals.drop_old(now));
}
