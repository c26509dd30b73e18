//! Gives a claim back to the scheduler, by removing its selected node.

use std::time::Duration;

use smol_str::SmolStr;

use crate::base::names::{ALPHA_SELECTED_NODE, REFUSAL, SELECTED_NODE};
use crate::cache::{Claim, Refusal};
use crate::clients::cluster::{ErrorKind, ObjectId};
use crate::engine::Job;
use crate::model::queue::{Failure, Outcome, Problem};

/// A new node gets pods a little before its driver has registered.
const REGISTRATION_GRACE: Duration = Duration::from_secs(10);
/// The pause if the scheduler picks the same node again before we have seen it removed.
const SAME_NODE_PAUSE: Duration = Duration::from_secs(1);
const MAX_CONFLICTS: u32 = 5;

/// Hands back a claim whose node cannot take it, unless the node recovers in time.
pub(super) async fn after_grace(
    job: &Job,
    claim: &Claim,
    problem: Problem,
    at_once: bool,
) -> Outcome {
    let failure = Failure::from(problem);
    match &claim.selected_node {
        Some(node) if at_once || job.failures > 0 => {
            Err(hand_back(job, &claim.meta.id, node, failure, None).await)
        }
        _ => Err(failure.retry_after(REGISTRATION_GRACE)),
    }
}

/// Hands a claim back because of `failure`, and returns the failure to report. In per-node mode,
/// `refusal` is what the other instances are told.
pub async fn hand_back(
    job: &Job,
    claim: &ObjectId,
    node: &SmolStr,
    failure: Failure,
    refusal: Option<&Refusal>,
) -> Failure {
    match unselect(job, claim, node, refusal).await {
        Ok(()) => {
            failure.and("the scheduler will choose a node again").retry_after(SAME_NODE_PAUSE)
        }
        Err(error) => failure.and(&format!("and the claim could not be handed back: {error}")),
    }
}

async fn unselect(job: &Job, id: &ObjectId, node: &SmolStr, refusal: Option<&Refusal>) -> Outcome {
    for _ in 0..MAX_CONFLICTS {
        let live = job.fetch_raw::<Claim>(&id.key).await?;
        let is_on_node = |claim: &Claim| {
            claim.meta.id == *id
                && claim.volume.is_none()
                && claim.selected_node.as_ref() == Some(node)
        };
        let Some((claim, mut raw)) = live.filter(|(claim, _)| is_on_node(claim)) else {
            return Ok(());
        };
        if let Some(annotations) = raw["metadata"]["annotations"].as_object_mut() {
            annotations.retain(|name, _| {
                ![SELECTED_NODE, ALPHA_SELECTED_NODE, REFUSAL].contains(&&**name)
            });
            let text = refusal.and_then(|refusal| serde_json::to_string(refusal).ok());
            annotations.extend(text.map(|text| (REFUSAL.to_owned(), text.into())));
        }
        match job.update::<Claim>(&claim.meta, &raw).await {
            Err(error) if error.kind == ErrorKind::Conflict => {}
            result => return Ok(result?),
        }
    }
    Err(Failure::stale())
}
