//! The step before a claim's first request: it admits the claim's pod, or hands it back.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep, timeout};

use super::admission::{self, Admission};
use super::elsewhere::{self, Elsewhere};
use super::per_node;
use super::verdict::{self, Verdict};
use crate::cache::{Claim, Coverage, Pod};
use crate::clients::cluster::Uid;
use crate::engine::{Job, State};
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::placement::holds::Placement;
use crate::model::queue::{Failure, Key, Problem};
use crate::parts::provisioner::provision::hand_back;

/// Pods and claims come by different watches, so a claim can be ahead of its pod by a moment.
const POD_DELAY: Duration = Duration::from_millis(100);

/// How long a refusal waits for a fresh report. Past that, the last one has to do.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);

/// Another instance's object can show too little for a moment, while a volume is both promised and
/// reported. So a per-node instance looks twice before it takes its node for the last resort.
const SECOND_LOOK: Duration = Duration::from_secs(2);

/// Lasts for as long as the attempt does.
pub struct Admitted<'a> {
    job: &'a Job,
    claim: Uid,
}

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        self.job.with(|state| {
            if let Some(tracker) = &mut state.provisioner.capacity {
                tracker.attempt_ended(&self.claim, &state.provisioner.journal);
                tracker.wake();
            }
        });
    }
}

/// Reserves room for the claim and the rest of its pod's. If there is none, and a fresh poll
/// agrees, it starts a trial, or gives them all back to the scheduler and fails.
pub async fn admit<'a>(job: &'a Job, claim: &Claim) -> Result<Option<Admitted<'a>>, Failure> {
    let applies = |_: &&SmolStr| job.with(|state| admission::applies(state));
    let Some(node) = claim.selected_node.as_ref().filter(applies) else { return Ok(None) };
    let pods = find_pods(job, claim).await;
    let admitted = || Ok(Some(Admitted { job, claim: claim.meta.id.uid.clone() }));
    let Some((placement, _)) = job.with(|state| try_admit(state, claim, node, &pods))? else {
        return admitted();
    };
    let published = read_other_nodes(job, claim, &placement).await;
    confirm(job, &placement).await;
    let refused = job.with(|state| {
        let short = try_admit(state, claim, node, &pods)?;
        Ok::<_, Failure>(
            short.and_then(|short| settle(state, short, node, published, Instant::now())),
        )
    })?;
    let Some(Refused { placement, problem, elsewhere }) = refused else { return admitted() };
    let refusal = job.with(|state| per_node::refusal(state, claim, &placement, elsewhere.avoid()));
    // A sibling whose own attempt is running will be refused by that attempt.
    for sibling in placement.demand.needs.iter().map(|need| &need.claim) {
        let key = Key::Provision(sibling.meta.id.clone());
        let is_left_alone = |state: &mut State| {
            state.queue.is_busy(&key) || state.provisioner.predates_term(sibling)
        };
        if sibling.selected_node.is_some() && !job.with(is_left_alone) {
            hand_back(job, &sibling.meta.id, node, problem.clone().into(), refusal.as_ref()).await;
        }
    }
    Err(hand_back(job, &claim.meta.id, node, problem.into(), refusal.as_ref()).await)
}

async fn find_pods(job: &Job, claim: &Claim) -> Vec<Arc<Pod>> {
    if job.settings().node.is_some() {
        // Admission has no say over a claim that has its room already, or binds at once.
        let alone = job.with(|state| state.demand(std::iter::once(claim.meta.key().clone())));
        if alone.needs.is_empty() {
            return Vec::new();
        }
        return per_node::pods_using(job, claim).await;
    }
    if job.with(|state| lacks_pod(state, claim)) {
        sleep(POD_DELAY).await;
    }
    job.with(|state| admission::cached_pods(state, claim))
}

fn lacks_pod(state: &State, claim: &Claim) -> bool {
    state.cache.pods.coverage == Coverage::Following
        && !state.cache.indexes.pods_by_claim.contains(claim.meta.key())
}

/// In per-node mode, what the other nodes offer. Otherwise the ledger knows.
async fn read_other_nodes(job: &Job, claim: &Claim, placement: &Placement) -> Option<Elsewhere> {
    let (Some(_), Some(pod), true) =
        (&job.settings().node, &placement.pod, placement.demand.shape.has_sum())
    else {
        return None;
    };
    let found = per_node::elsewhere(job, claim, placement).await;
    let is_untried = job.context.with_tracker(|tracker| {
        tracker.is_untried(&pod.meta.key().namespace, &placement.demand.shape, placement.segment)
    });
    if found.is_better() || is_untried != Some(true) {
        return Some(found);
    }
    sleep(SECOND_LOOK).await;
    Some(per_node::elsewhere(job, claim, placement).await)
}

/// Judges and reserves under one lock, so that no two pods get the same room. Returns the
/// placement if it is short.
fn try_admit(
    state: &mut State,
    claim: &Claim,
    node: &SmolStr,
    pods: &[Arc<Pod>],
) -> Result<Option<(Placement, Problem)>, Failure> {
    let is_unchanged = state.cache.claims.get(claim.meta.key()).is_some_and(|known| {
        known.meta.id == claim.meta.id && known.selected_node == claim.selected_node
    });
    if !is_unchanged {
        return Err(Failure::stale());
    }
    match admission::judge(state, claim, node, pods) {
        Admission::Proceed => {}
        Admission::Admit(placement) => {
            hold_room(state, &placement, node, "admitted", Instant::now())
        }
        Admission::Short(placement, problem) => return Ok(Some((placement, problem))),
    }
    Ok(None)
}

fn hold_room(state: &mut State, placement: &Placement, node: &SmolStr, result: &str, now: Instant) {
    if let Some(tracker) = &mut state.provisioner.capacity {
        tracker.admit(placement, node, now);
        tracker.wake();
        state.metrics.capacity.count_admission(result);
    }
}

/// A pod that goes back to the scheduler.
pub struct Refused {
    placement: Placement,
    pub problem: Problem,
    elsewhere: Elsewhere,
}

/// Carries out the verdict on a placement that is short.
pub fn settle(
    state: &mut State,
    (placement, mut problem): (Placement, Problem),
    node: &SmolStr,
    published: Option<Elsewhere>,
    now: Instant,
) -> Option<Refused> {
    if let Some((tracker, pod)) = state.provisioner.capacity.as_mut().zip(placement.pod.as_ref()) {
        // A pod that was made again gets a new trial.
        tracker.refusals.forget_pod(pod.meta.key(), Some(&pod.meta.id.uid));
    }
    let (tracker, shape) = (state.provisioner.capacity.as_ref()?, &placement.demand.shape);
    let elsewhere = match published {
        Some(found) => found,
        None if shape.has_sum() => elsewhere::in_ledger(&state.cache, tracker, &placement),
        None => Elsewhere::Nothing,
    };
    let facts = admission::facts(state, tracker, &placement, node, &elsewhere, now);
    let tracker = state.provisioner.capacity.as_mut()?;
    match verdict::decide(facts) {
        Verdict::Refuse => {}
        Verdict::Trial(volumes) => {
            tracker.start_trial(&placement, volumes, problem.message, now);
            hold_room(state, &placement, node, "tried", now);
            return None;
        }
        Verdict::LeaveToDriver => {
            hold_room(state, &placement, node, "left_to_driver", now);
            return None;
        }
    }
    let namespace = placement.pod.as_ref().map(|pod| &pod.meta.key().namespace);
    if namespace.is_some_and(|namespace| tracker.has_failed(namespace, shape, placement.segment)) {
        problem.message += "; in a trial there, the driver had no room for all of them";
    }
    let is_in_doubt = shape.is_in_doubt(&tracker.ledger, placement.segment);
    for need in &placement.demand.needs {
        tracker.refusals.note(&need.claim.meta.id.uid, is_in_doubt, now);
    }
    // Per-node instances all steer when they see the claims come back.
    if tracker.settings.node.is_none() {
        elsewhere::steer(tracker, &placement, elsewhere.clone(), now);
    }
    state.metrics.capacity.count_admission("refused");
    Some(Refused { placement, problem, elsewhere })
}

/// Waits for a new report on each account that has no room for the placement.
async fn confirm(job: &Job, Placement { demand, segment, .. }: &Placement) {
    let polls = job.context.with_tracker(|tracker| {
        let refusing =
            demand.shape.fits(&tracker.ledger, *segment).filter(|(_, fit)| fit.is_refusal());
        let account_keys =
            refusing.map(|(class_demand, _)| AccountKey::new(&class_demand.class, *segment));
        let polls: Vec<_> = account_keys
            .map(|account_key| tracker.schedule.confirm(&account_key, Instant::now()))
            .collect();
        tracker.wake();
        polls
    });
    let _ = timeout(CONFIRM_TIMEOUT, join_all(polls.unwrap_or_default())).await;
}
