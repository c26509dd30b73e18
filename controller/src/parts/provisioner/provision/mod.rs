//! Makes a volume and a PV for each claim, and sees every CreateVolume through to its end.
//!
//! `plan` decides. A first attempt goes through `request`, which reads what the claim refers to
//! and opens a journal entry; from there on `create` works from the entry alone, so a replay
//! after a crash takes the same path as the first call. `fate` decides what becomes of the volume
//! that the driver returns, and `give_up` when a request is no longer repeated. `trial` makes
//! the volumes of a pod wait for each other.

mod conclude;
mod consumer;
mod contest;
mod create;
mod discard;
mod fate;
mod give_up;
mod hand_back;
mod plan;
mod release;
mod request;
mod source;
mod term_start;
#[cfg(test)]
mod tests;
mod topology;
mod trial;
mod volume;

use std::sync::Arc;

pub use create::Standing;
use give_up::Wanted;
pub use give_up::{DropReport, plan_report};
pub use hand_back::hand_back;
pub use plan::plan;
pub use release::{ReleaseSource, plan_release};
use smol_str::SmolStr;
pub use term_start::{claims_version, read_term_start};
use tokio::time::Instant;

use super::journal;
use crate::cache::topology::Requirement;
use crate::cache::{Claim, ClassSpec, Source};
use crate::clients::cluster::ObjectId;
use crate::engine::Job;
use crate::engine::events::EventReason;
use crate::model::journal::{Entry, EntryId, Urgency};
use crate::model::queue::{Failure, Outcome, Problem};

#[derive(Debug)]
pub enum Step {
    /// A claim's first request, or a new one after the last failed for certain.
    Create(Draft),
    /// Goes on with an open entry.
    Resume(EntryId, Arc<Entry>, Wanted),
    /// Ends an entry that an operator has given up on.
    Abandon(EntryId),
    /// The selected node cannot take the volume.
    HandBack { claim: Arc<Claim>, problem: Problem, at_once: bool },
    /// In per-node mode, tries to become the claim's selected node.
    Contest(Draft),
}

/// What the cache contributes to a request.
#[derive(Debug)]
pub struct Draft {
    pub claim: Arc<Claim>,
    pub class_name: SmolStr,
    pub class: Arc<ClassSpec>,
    pub bytes: i64,
    /// The CSI numbers of the claim's access modes.
    pub access_modes: Vec<i32>,
    pub topology: Option<Requirement>,
}

impl Step {
    pub async fn run(self, job: &Job) -> Outcome {
        match self {
            Self::Create(draft) => {
                let attempt = async {
                    let _admitted =
                        crate::parts::provisioner::capacity::admit(job, &draft.claim).await?;
                    create::begin(job, &draft).await
                };
                reported(
                    job,
                    &draft.claim.meta.id,
                    &draft.class_name,
                    draft.claim.source.as_deref(),
                    attempt,
                )
                .await
            }
            Self::Resume(id, entry, wanted) => {
                reported(
                    job,
                    &entry.claim,
                    &entry.volume.storage_class_name,
                    entry.source.as_ref(),
                    create::resume(job, &id, wanted),
                )
                .await
            }
            Self::Abandon(id) => {
                tracing::warn!(volume = %id.volume, "the journal entry was abandoned; the backend may still have its volume");
                journal::close(job, &id, Urgency::Now);
                journal::sync(job, &id).await
            }
            Self::HandBack { claim, problem, at_once } => {
                let class = claim.class.clone().unwrap_or_default();
                let attempt = hand_back::after_grace(job, &claim, problem, at_once);
                reported(job, &claim.meta.id, &class, claim.source.as_deref(), attempt).await
            }
            Self::Contest(draft) => contest::enter(job, &draft).await,
        }
    }
}

/// Counts an attempt, and tells the claim if it failed.
async fn reported(
    job: &Job,
    claim: &ObjectId,
    class: &str,
    source: Option<&Source>,
    attempt: impl Future<Output = Outcome>,
) -> Outcome {
    let started = Instant::now();
    let outcome = attempt.await;
    let labels = vec![
        ("class", class.to_owned()),
        ("source", source.map_or("", |source| source.kind.name()).to_owned()),
    ];
    job.context.metrics.provisions.record(&labels, started.elapsed(), &outcome);
    let still_exists = || {
        job.with(|state| {
            state.cache.claims.get(&claim.key).is_some_and(|known| known.meta.id == *claim)
        })
    };
    if let Some(failure) =
        outcome.as_ref().err().filter(|failure: &&Failure| !failure.is_stale() && still_exists())
    {
        let message = format!("Class {class} could not provide a volume: {failure}");
        job.context.events.write(EventReason::ProvisioningFailed.on_claim(claim, message));
    }
    outcome
}
