//! Keeps the provisioner's finalizer on PVs, and deletes a volume when its policy says so.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use chandler_crds::Reason;
use chandler_csi::DeleteVolumeRequest;
use smol_str::SmolStr;
use tokio::time::Instant;
use tracing::info;

use super::journal;
use crate::base::part::Part;
use crate::cache::in_tree::{Translation, Untranslatable};
use crate::cache::{
    DeletionSecret, Finalizer, Owner, ReclaimPolicy, Secrets, Tokens, Volume, VolumePhase,
};
use crate::clients::cluster::{ObjectKey, Resource};
use crate::engine::events::EventReason;
use crate::engine::{FinalizerEdit, Halt, Job, Plan, View, Work};
use crate::model::queue::{Failure, Outcome, Problem};

#[derive(Debug)]
pub enum Step {
    AddFinalizer(Arc<Volume>),
    RemoveFinalizer(Arc<Volume>),
    Delete { volume: Arc<Volume>, secret: Option<ObjectKey> },
}

pub fn plan(view: &View, name: &SmolStr) -> Plan<Step> {
    let volume = view.volume(name).filter(|volume| volume.reclaimed_by_us).ok_or(Halt::Idle)?;
    let meta = &volume.meta;
    if let Translation::Failed(why @ Untranslatable::Ignored) = volume.translation {
        let problem = Problem::new(Reason::InTreeVolume, format!("the volume {why}"));
        return Err(Halt::announced(problem, |message| {
            EventReason::InTreeVolume.on_volume(&meta.id, message)
        }));
    }
    let work = match (volume.policy, meta.has(Finalizer::Provisioner)) {
        (ReclaimPolicy::Retain, true) => {
            // Once the PV can go, an entry left behind would bring its volume back.
            journal::cannot_replay(view, name)?;
            // So could a late write of the PV, with policy Delete.
            if !volume.recovered {
                journal::no_pv_in_flight(view, name)?;
            }
            Work::new(Step::RemoveFinalizer(volume.clone()), "let go")
        }
        (ReclaimPolicy::Retain, false) if volume.recovered && !meta.terminating => {
            return Err(Halt::blocked(
                Reason::RetainedVolume,
                format!("volume {name} was recovered after its claim was gone"),
            ));
        }
        // This is refused, and a finalizer would only keep an administrator from removing the PV.
        (ReclaimPolicy::Delete, false)
            if !meta.terminating && volume.is_due_for_deletion() && volume.csi.is_none() =>
        {
            plan_deletion(view, volume)?
        }
        (ReclaimPolicy::Delete, false)
            if !meta.terminating
                && (volume.phase == VolumePhase::Bound || volume.is_due_for_deletion()) =>
        {
            Work::new(Step::AddFinalizer(volume.clone()), "hold")
        }
        (ReclaimPolicy::Delete, true) if volume.is_due_for_deletion() => {
            plan_deletion(view, volume)?
        }
        (ReclaimPolicy::Delete, true)
            if meta.terminating
                && matches!(volume.phase, VolumePhase::Available | VolumePhase::Failed) =>
        {
            let message = "the PV is being deleted but was never released; set persistentVolumeReclaimPolicy to Retain to let it go and keep the data";
            return Err(Halt::blocked(Reason::InvalidVolume, message));
        }
        _ => return Err(Halt::Idle),
    };
    Ok(work.in_flow(volume.class.as_ref(), volume.claim.as_ref().map(|claim| &claim.key.namespace)))
}

fn plan_deletion(view: &View, volume: &Arc<Volume>) -> Plan<Step> {
    let refuse = |problem| {
        Halt::announced(problem, |message| {
            EventReason::VolumeFailedDelete.on_volume(&volume.meta.id, message)
        })
    };
    if let Translation::Failed(why) = volume.translation {
        return Err(refuse(Problem::new(why.reason(), format!("the volume {why}"))));
    }
    let (name, csi) = (volume.meta.name(), volume.csi.as_ref().ok_or(Halt::Idle)?);
    if let Some(attachment) = view.attachments(name).next()
        && view.settings.capabilities.publish
    {
        return Err(Halt::blocked(
            Reason::StillAttached,
            format!("the volume is still attached to node {}", attachment.node),
        ));
    }
    if let Some(twin) =
        view.volumes_with_handle(&csi.handle).find(|twin| !twin.is_due_for_deletion())
    {
        let message = format!(
            "its volumeHandle is also that of PersistentVolume {}, whose data would be lost",
            twin.meta.name()
        );
        return Err(refuse(Problem::new(Reason::InvalidVolume, message)));
    }
    let secret = deletion_secret(view, volume)
        .map_err(|fault| refuse(Problem::new(Reason::InvalidClass, fault)))?;
    view.journal_is_clear_of(name)?;
    view.is_caught_up(Part::Provisioner)?;
    if view.journal(name).late_pv(name).is_some() {
        view.outwait_predecessor(Part::Provisioner, "CreateVolume")?;
    }
    view.driver_is_up()?;
    Ok(Work::new(
        Step::Delete { volume: volume.clone(), secret: secret.clone() },
        ("delete", secret),
    ))
}

fn deletion_secret(view: &View, volume: &Volume) -> Result<Option<ObjectKey>, String> {
    match &volume.deletion_secret {
        DeletionSecret::None => Ok(None),
        DeletionSecret::Named(secret) => Ok(Some((**secret).clone())),
        DeletionSecret::FromClass => {
            let class = volume.class.as_ref().and_then(|name| view.class(name));
            let Some((class, claim)) = class.zip(volume.claim.as_ref()) else { return Ok(None) };
            let tokens = Tokens {
                volume: volume.meta.name(),
                claim: &claim.key,
                annotations: &BTreeMap::new(),
            };
            let secret = Secrets::for_deletion(&class.raw_parameters, &tokens);
            secret.map_err(|fault| format!("class {}: {fault}", class.meta.name()))
        }
    }
}

impl Step {
    pub async fn run(self, job: &Job) -> Outcome {
        match self {
            Self::AddFinalizer(volume) => Ok(job
                .edit_finalizer::<Volume>(FinalizerEdit::add(&volume.meta, Finalizer::Provisioner))
                .await?),
            Self::RemoveFinalizer(volume) => {
                let removal = FinalizerEdit::remove(&volume.meta, Finalizer::Provisioner);
                Ok(job.edit_finalizer::<Volume>(removal.guarded()).await?)
            }
            Self::Delete { volume, secret } => {
                let started = Instant::now();
                let outcome = delete(job, &volume, secret.as_ref()).await;
                let labels = vec![("class", volume.class.clone().unwrap_or_default().into())];
                job.context.metrics.deletions.record(&labels, started.elapsed(), &outcome);
                if let Some(failure) = outcome.as_ref().err().filter(|failure| !failure.is_stale())
                {
                    job.context
                        .events
                        .write(EventReason::VolumeFailedDelete.on_volume(&volume.meta.id, failure));
                }
                outcome
            }
        }
    }
}

async fn delete(job: &Job, known: &Volume, secret: Option<&ObjectKey>) -> Outcome {
    let secrets = job.secret_or_none("provisioner", secret).await?;
    // The last thing before the call: an administrator's rescue must beat a stale cache.
    let live = job.fetch::<Volume>(known.meta.key()).await?;
    let live = live.filter(|live| is_as_planned(known, live)).ok_or_else(Failure::stale)?;
    let volume_id = live.csi.as_ref().ok_or_else(Failure::stale)?.handle.to_string();
    let request = DeleteVolumeRequest { volume_id, secrets };
    job.call(async |driver, timeout| {
        driver.migrated(live.owner == Owner::InTree).delete_volume(request, timeout).await
    })
    .await?;
    if !live.meta.terminating {
        job.api.delete(Resource::VOLUMES, &live.meta.id, None).await?;
    }
    job.edit_finalizer::<Volume>(FinalizerEdit::remove(&live.meta, Finalizer::Provisioner)).await?;
    info!("deleted");
    Ok(())
}

/// The plan looked for other PVs of the volume by its handle, which for an in-tree PV can change
/// with a label or an annotation.
fn is_as_planned(known: &Volume, live: &Volume) -> bool {
    live.meta.id == known.meta.id
        && live.csi.as_ref().map(|csi| &csi.handle) == known.csi.as_ref().map(|csi| &csi.handle)
        && live.claim == known.claim
        && live.is_due_for_deletion()
        && live.meta.has(Finalizer::Provisioner)
}
