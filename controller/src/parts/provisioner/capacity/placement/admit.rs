//! The step before a claim's first request: it admits the claim's pod, or hands it back.

use std::time::Duration;

use futures::future::join_all;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep, timeout};

use super::admission::{self, Admission};
use crate::cache::{Claim, Coverage};
use crate::clients::cluster::Uid;
use crate::engine::{Job, State};
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::placement::holds::Placement;
use crate::model::queue::{Failure, Key};
use crate::parts::provisioner::provision::hand_back;

/// Pods and claims come by different watches, so a claim can be ahead of its pod by a moment.
const POD_DELAY: Duration = Duration::from_millis(100);

/// How long a refusal waits for a fresh report. Past that, the last one has to do.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);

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
/// agrees, it gives them all back to the scheduler and fails.
pub async fn admit<'a>(job: &'a Job, claim: &Claim) -> Result<Option<Admitted<'a>>, Failure> {
    let applies = |_: &&SmolStr| job.with(|state| admission::applies(state));
    let Some(node) = claim.selected_node.as_ref().filter(applies) else { return Ok(None) };
    if job.with(|state| lacks_pod(state, claim)) {
        sleep(POD_DELAY).await;
    }
    let mut admission = job.with(|state| try_admit(state, claim, node))?;
    if let Admission::Refuse(placement, _) = &admission {
        confirm(job, placement).await;
        admission = job.with(|state| try_admit(state, claim, node))?;
    }
    let Admission::Refuse(placement, problem) = admission else {
        return Ok(Some(Admitted { job, claim: claim.meta.id.uid.clone() }));
    };
    job.context.metrics.capacity.count_admission("refused");
    job.context.with_tracker(|tracker| tracker.steer(&placement, Instant::now()));
    // A sibling whose own attempt is running will be refused by that attempt.
    for sibling in placement.demand.needs.iter().map(|need| &need.claim) {
        let key = Key::Provision(sibling.meta.id.clone());
        let is_left_alone = |state: &mut State| {
            state.queue.is_busy(&key) || state.provisioner.predates_term(sibling)
        };
        if sibling.selected_node.is_some() && !job.with(is_left_alone) {
            hand_back(job, &sibling.meta.id, node, problem.clone().into()).await;
        }
    }
    Err(hand_back(job, &claim.meta.id, node, problem.into()).await)
}

fn lacks_pod(state: &State, claim: &Claim) -> bool {
    state.cache.pods.coverage == Coverage::Following
        && !state.cache.indexes.pods_by_claim.contains(claim.meta.key())
}

/// Judges and reserves under one lock, so that no two pods get the same room.
fn try_admit(state: &mut State, claim: &Claim, node: &SmolStr) -> Result<Admission, Failure> {
    let is_unchanged = state.cache.claims.get(claim.meta.key()).is_some_and(|known| {
        known.meta.id == claim.meta.id && known.selected_node == claim.selected_node
    });
    if !is_unchanged {
        return Err(Failure::stale());
    }
    let admission = admission::judge(state, claim, node);
    if let (Admission::Admit(placement), Some(tracker)) =
        (&admission, &mut state.provisioner.capacity)
    {
        tracker.admit(placement, node, Instant::now());
        tracker.wake();
        state.metrics.capacity.count_admission("admitted");
    }
    Ok(admission)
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
