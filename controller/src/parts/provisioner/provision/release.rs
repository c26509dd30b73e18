//! Takes our finalizer off a source that nothing is being copied from any more.

use chandler_crds::Reason;

use crate::cache::{Claim, Finalizer, Owner, Snapshot, SnapshotContent, Source, SourceKind};
use crate::clients::cluster::ObjectKey;
use crate::engine::{FinalizerEdit, Halt, Job, Plan, View, Work};
use crate::model::queue::Outcome;

#[derive(Debug)]
pub struct ReleaseSource(Source);

/// A snapshot is released at once, and a claim only when it is being deleted, as upstream does.
/// Another driver's source is left to that driver, whose journal may hold it.
pub fn plan_release(view: &View, source: &Source) -> Plan<ReleaseSource> {
    let is_due = match source.kind {
        SourceKind::Snapshot => view.is_protected(&source.key),
        SourceKind::Claim => view.claim(&source.key).is_some_and(|claim| {
            let volume = claim.volume.as_ref().and_then(|name| view.volume(name));
            claim.meta.terminating
                && claim.meta.has(Finalizer::CloneSource)
                && volume.is_none_or(|volume| volume.owner != Owner::Other)
        }),
        SourceKind::Other { .. } => false,
    };
    if !is_due {
        return Err(Halt::Idle);
    }
    let name = format!("{} {}", source.kind.name(), source.key);
    if let Some(copy) = view.unbound_copies(source).next() {
        let is_terminating = source.kind == SourceKind::Claim
            || view.snapshot(&source.key).is_some_and(|snapshot| snapshot.meta.terminating);
        if !is_terminating {
            return Err(Halt::Idle);
        }
        let message =
            format!("{name} is being deleted, and claim {copy} is still to be copied from it");
        return Err(Halt::blocked(Reason::StillCopying, message));
    }
    if let Some(left) = view.journal_holds(source) {
        let message = format!("{name} is the source of a request whose claim is gone");
        return Err(Halt::blocked_for(left, Reason::SourceInUse, message));
    }
    Ok(Work::new(ReleaseSource(source.clone()), ()))
}

impl ReleaseSource {
    pub async fn run(self, job: &Job) -> Outcome {
        let Self(source) = self;
        let _no_protection = job.context.sources.write().await;
        if job.with(|state| plan_release(&View::new(state), &source).is_err()) {
            return Ok(());
        }
        if source.kind == SourceKind::Claim {
            return match job.fetch_raw::<Claim>(&source.key).await? {
                Some((claim, raw)) if claim.meta.terminating => {
                    let removal = FinalizerEdit::remove(&claim.meta, Finalizer::CloneSource);
                    Ok(job.edit_finalizer::<Claim>(removal.on_fetched(raw)).await?)
                }
                _ => Err(crate::model::queue::Failure::stale()),
            };
        }
        if let Some((snapshot, raw)) = job.fetch_raw::<Snapshot>(&source.key).await?
            && snapshot.meta.has(Finalizer::SnapshotSource)
            && !is_another_drivers(job, &snapshot).await?
        {
            let removal = FinalizerEdit::remove(&snapshot.meta, Finalizer::SnapshotSource);
            job.edit_finalizer::<Snapshot>(removal.on_fetched(raw)).await?;
        }
        job.with(|state| state.provisioner.protected_snapshots.remove(&source.key));
        Ok(())
    }
}

async fn is_another_drivers(
    job: &Job,
    snapshot: &Snapshot,
) -> Result<bool, crate::clients::cluster::ApiError> {
    let Some(name) = &snapshot.content else { return Ok(false) };
    Ok(job
        .fetch::<SnapshotContent>(&ObjectKey::cluster(name))
        .await?
        .is_some_and(|content| !content.is_ours))
}
