//! Applies the VolumeAttributesClass that a claim names.

use std::sync::Arc;

use chandler_crds::Reason;
use chandler_csi::ControllerModifyVolumeRequest;
use serde_json::json;
use smol_str::SmolStr;
use tonic::Code;
use tracing::info;

use super::status::{StatusPatch, record};
use super::{bound_pair, csi_source, is_final, refuse};
use crate::cache::ConditionType::{ModifyVolumeError, ModifyingVolume};
use crate::cache::{Claim, CsiVolume, ModifyStatus, Owner, Volume, name_parameters};
use crate::clients::cluster::{ObjectKey, Patch};
use crate::clients::driver::DriverError;
use crate::engine::events::EventReason;
use crate::engine::{Halt, Job, Plan, View, Work};
use crate::model::queue::{Failure, Outcome, Problem};

#[derive(Debug)]
pub enum ModifyStep {
    Modify(Modification),
    /// The claim no longer names a class, and no call can be under way.
    Cancel(Arc<Claim>),
}

#[derive(Debug)]
pub struct Modification {
    claim: Arc<Claim>,
    volume: Arc<Volume>,
    csi: CsiVolume,
    /// The class to apply.
    pub class: SmolStr,
    /// Whether this repeats a call that may be under way, whatever the claim names now.
    is_resumed: bool,
}

pub fn plan_modify(view: &View, key: &ObjectKey) -> Plan<ModifyStep> {
    view.settings.attributes_classes.ok_or(Halt::Idle)?;
    let (claim, volume) = bound_pair(view, key)?;
    let changes = claim.changes();
    let wanted = changes.wanted_attributes.as_ref();
    if changes.modify.is_none() && wanted == changes.current_attributes.as_ref() {
        return Err(Halt::Idle);
    }
    let in_progress = changes
        .modify
        .as_ref()
        .filter(|state| state.status == ModifyStatus::InProgress && !state.target.is_empty());
    let (class, is_resumed) = match (in_progress, wanted) {
        (Some(state), None) => (&state.target, true),
        (Some(state), Some(_)) if !view.last_resize_calls(key).modification_failed => {
            (&state.target, true)
        }
        (_, Some(wanted)) => (wanted, false),
        (None, None) if claim.condition(ModifyingVolume).is_some() => {
            return Ok(Work::new(ModifyStep::Cancel(claim.clone()), "cancel"));
        }
        (None, None) => return Err(Halt::Idle),
    };
    let csi = csi_source(claim, volume, EventReason::VolumeModifyFailed)?;
    if volume.owner == Owner::InTree {
        let message = "an in-tree volume cannot have a VolumeAttributesClass";
        return Err(refuse(
            claim,
            EventReason::VolumeModifyFailed,
            Problem::new(Reason::InTreeVolume, message),
        ));
    }
    if !view.settings.capabilities.modify {
        return Err(refuse(
            claim,
            EventReason::VolumeModifyFailed,
            Problem::new(Reason::Unsupported, "the driver lacks MODIFY_VOLUME"),
        ));
    }
    view.driver_is_up()?;
    let intent = (
        &claim.meta.id.uid,
        wanted,
        class,
        view.attributes_class(class).map(|class| &class.meta.id.uid),
    );
    let modification = Modification {
        claim: claim.clone(),
        volume: volume.clone(),
        csi: csi.clone(),
        class: class.clone(),
        is_resumed,
    };
    Ok(Work::new(ModifyStep::Modify(modification), intent)
        .in_flow(claim.class.as_ref(), Some(&key.namespace)))
}

impl ModifyStep {
    pub async fn run(self, job: &Job) -> Outcome {
        match self {
            Self::Modify(modification) => modification.run(job).await.inspect_err(|failure| {
                if !failure.is_stale() {
                    modification.tell(
                        job,
                        EventReason::VolumeModifyFailed,
                        &format!("was not applied: {failure}"),
                    );
                }
            }),
            Self::Cancel(claim) => {
                StatusPatch::new(&claim).without(&[ModifyingVolume]).write(job).await?;
                job.context.events.write(
                    EventReason::VolumeModifyCanceled.on_claim(
                        &claim.meta.id,
                        "The claim no longer names a VolumeAttributesClass",
                    ),
                );
                Ok(())
            }
        }
    }
}

impl Modification {
    async fn run(&self, job: &Job) -> Outcome {
        let mut mutable_parameters =
            match crate::engine::attributes::parameters(job, &self.class).await {
                Err(failure)
                    if failure.problem.reason == Reason::AttributesMissing && !self.is_resumed =>
                {
                    return self.wait(job).await.and(Err(failure));
                }
                result => result?,
            };
        if job.settings().config.resizer.extra_modify_metadata {
            mutable_parameters
                .extend(name_parameters(self.claim.meta.key(), self.volume.meta.name()));
        }
        let claim = self
            .state(StatusPatch::new(&self.claim), ModifyStatus::InProgress, "is being applied")
            .write(job)
            .await?;
        self.tell(job, EventReason::VolumeModify, "is being applied");
        let secret =
            self.volume.modify_secret.as_deref().or(self.csi.traits.expand_secret.as_deref());
        // Until the driver has been called, the claim is free to name another class.
        let secrets = job
            .secret("controller-modify", secret)
            .await
            .inspect_err(|_| self.set_failed(job, !self.is_resumed))?;
        let request = ControllerModifyVolumeRequest {
            volume_id: self.csi.handle.to_string(),
            secrets,
            mutable_parameters,
        };
        let timeout = job.settings().modify_timeout;
        let result =
            job.call_with_timeout(timeout, |driver, timeout| driver.modify(request, timeout)).await;
        self.set_failed(job, result.as_ref().is_err_and(is_final));
        match result {
            Ok(_) => self.finish(job, claim).await,
            Err(error) => self.fail(job, claim, error).await,
        }
    }

    fn tell(&self, job: &Job, reason: EventReason, what: &str) {
        job.context.events.write(
            reason.on_claim(
                &self.claim.meta.id,
                format!("VolumeAttributesClass {} {what}", self.class),
            ),
        );
    }

    fn set_failed(&self, job: &Job, failed: bool) {
        job.with(|state| {
            state.resizer.note_calls(&state.cache, self.claim.meta.key(), |calls| {
                calls.modification_failed = failed
            })
        });
    }

    fn state<'a>(
        &self,
        patch: StatusPatch<'a>,
        status: ModifyStatus,
        what: &str,
    ) -> StatusPatch<'a> {
        patch
            .field(
                "modifyVolumeStatus",
                json!({ "status": status, "targetVolumeAttributesClassName": self.class }),
            )
            .probed_condition(
                ModifyingVolume,
                None,
                &format!("VolumeAttributesClass {} {what}.", self.class),
            )
    }

    async fn wait(&self, job: &Job) -> Outcome {
        if self
            .claim
            .changes()
            .modify
            .as_ref()
            .is_none_or(|state| state.status != ModifyStatus::Pending)
        {
            StatusPatch::new(&self.claim)
                .field("modifyVolumeStatus", json!({ "status": ModifyStatus::Pending }))
                .write(job)
                .await?;
        }
        Ok(())
    }

    async fn finish(&self, job: &Job, claim: Claim) -> Outcome {
        job.patch::<Volume>(
            &self.volume.meta,
            Patch::Strategic(json!({ "spec": { "volumeAttributesClassName": self.class } })),
        )
        .await?;
        record(job, claim, |patch| {
            patch
                .field("currentVolumeAttributesClassName", &self.class)
                .remove_field("modifyVolumeStatus")
                .without(&[ModifyingVolume, ModifyVolumeError])
        })
        .await?;
        self.tell(job, EventReason::VolumeModifySuccessful, "was applied");
        info!(class = %self.class, "modified");
        Ok(())
    }

    async fn fail(&self, job: &Job, claim: Claim, error: DriverError) -> Outcome {
        let is_infeasible = error.code == Code::InvalidArgument;
        let status =
            if is_infeasible { ModifyStatus::Infeasible } else { ModifyStatus::InProgress };
        let what = if is_final(&error) {
            "was refused, and will be tried again"
        } else {
            "may still be being applied"
        };
        let recorded = record(job, claim, |patch| {
            self.state(patch, status, what).probed_condition(
                ModifyVolumeError,
                Some(error.code_name()),
                &error.message,
            )
        })
        .await;
        let failure = Failure::from(error);
        Err(match recorded {
            Err(error) => failure.and(&format!("and the claim could not be told: {error}")),
            Ok(()) if is_infeasible => failure
                .because(Reason::Infeasible)
                .retry_after(job.settings().config.resizer.common.retry.max),
            Ok(()) => failure,
        })
    }
}
