//! Grows a volume to what its claim asks for.

use std::sync::Arc;

use chandler_crds::{Reason, format_size, quantity};
use chandler_csi::{
    CapacityRange, ControllerExpandVolumeRequest, ControllerExpandVolumeResponse, VolumeCapability,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::json;
use tonic::Code;
use tracing::info;

use super::status::{StatusPatch, record};
use super::{bound_pair, csi_source, in_use, is_final, refuse};
use crate::base::names::{NO_NODE_EXPANSION, PRE_RESIZE_CAPACITY};
use crate::cache::ConditionType::{
    ControllerResizeError, FileSystemResizePending, NodeResizeError, Resizing,
};
use crate::cache::{Claim, CsiVolume, Owner, ResizeStatus, Volume, capability};
use crate::clients::cluster::{ObjectKey, Patch};
use crate::engine::events::EventReason;
use crate::engine::{ExpansionPromise, Halt, Job, Plan, View, Work};
use crate::model::queue::{Failure, Outcome, Problem};

#[derive(Debug)]
pub enum ExpandStep {
    Expand(Box<Expansion>),
    /// Removes the PV's note of the claim's old size, now that the node has caught up.
    ForgetOldSize(Arc<Volume>),
}

#[derive(Debug)]
pub struct Expansion {
    pub claim: Arc<Claim>,
    pub volume: Arc<Volume>,
    csi: CsiVolume,
    capability: VolumeCapability,
    pub target: i64,
}

pub fn plan_expand(view: &View, key: &ObjectKey) -> Plan<ExpandStep> {
    let (claim, volume) = bound_pair(view, key)?;
    let (settings, capacity) = (view.settings, claim.capacity.ok_or(Halt::Idle)?);
    let fail = |reason, message: &str| {
        refuse(claim, EventReason::VolumeResizeFailed, Problem::new(reason, message))
    };
    if volume.has_pre_resize_capacity
        && capacity >= volume.capacity
        && settings.config.gates.annotate_fs_resize
    {
        return Ok(Work::new(ExpandStep::ForgetOldSize(volume.clone()), "forget"));
    }
    let request = claim.request.map_err(|error| {
        fail(Reason::Infeasible, &format!("spec.resources.requests.storage {error}"))
    })?;
    if request <= capacity {
        return Err(Halt::Idle);
    }
    let target = target(view, claim, volume, request).ok_or(Halt::Idle)?;
    let csi = csi_source(claim, volume, EventReason::VolumeResizeFailed)?;
    // Where the cluster does not migrate the plugin, the plugin expands the volume.
    if volume.owner == Owner::InTree && !claim.names_us_as_resizer {
        let message = "the claim does not name this driver as its resizer yet";
        return Err(Halt::blocked(Reason::NotHandedOver, message));
    }
    if !settings.capabilities.controller_expand && !settings.capabilities.node_expand {
        return Err(fail(Reason::Unsupported, "the driver lacks EXPAND_VOLUME"));
    }
    let capability = capability::of_volume(csi, "", settings.capabilities)
        .map_err(|fault| fail(Reason::InvalidVolume, fault))?;
    if let Some(pod) = in_use::blocking_pod(view, key, volume) {
        return Err(fail(
            Reason::VolumeInUse,
            &format!("the driver does not expand a volume that is in use, and pod {pod} uses it"),
        ));
    }
    view.driver_is_up()?;
    // A driver that refuses an attached volume is worth asking again the moment it is detached.
    let attachments = || view.attachments(volume.meta.name());
    let attachment = (attachments().next().is_some(), attachments().any(|it| it.attached));
    let expansion = Expansion {
        claim: claim.clone(),
        volume: volume.clone(),
        csi: csi.clone(),
        capability,
        target,
    };
    let work = Work::new(
        ExpandStep::Expand(Box::new(expansion)),
        (&claim.meta.id.uid, request, target, attachment),
    );
    Ok(work.in_flow(claim.class.as_ref(), Some(&key.namespace)))
}

/// The size to ask for; `None` while it is the kubelet's turn. An expansion that may be under way
/// is finished at its own size before the next begins.
fn target(view: &View, claim: &Claim, volume: &Volume, request: i64) -> Option<i64> {
    let is_large_enough = volume.capacity >= request;
    let awaits_node = is_large_enough
        && claim
            .condition(FileSystemResizePending)
            .is_some_and(|condition| condition.status == "True");
    if !view.settings.config.gates.recover_expansion_failure {
        return (!awaits_node).then_some(request);
    }
    let changes = claim.changes();
    // `allocatedResources` stays set after an expansion has finished, and is then ignored.
    let unfinished = changes.allocated.filter(|&allocated| Some(allocated) > claim.capacity);
    let allocated = unfinished.unwrap_or(request);
    let has_failed = view.last_resize_calls(claim.meta.key()).expansion_failed;
    match (changes.resize, is_large_enough) {
        (Some(ResizeStatus::NodeResizePending | ResizeStatus::NodeResizeInProgress), _) => {
            (!is_large_enough && volume.capacity < allocated).then_some(allocated)
        }
        (Some(ResizeStatus::NodeResizeInfeasible), true)
            if !view.settings.capabilities.controller_expand =>
        {
            Some(request)
        }
        (Some(ResizeStatus::ControllerResizeInProgress), false) if has_failed => Some(request),
        (
            Some(ResizeStatus::ControllerResizeInfeasible | ResizeStatus::Unrecognised) | None,
            false,
        ) => Some(request),
        (Some(ResizeStatus::Unrecognised) | None, true) => {
            unfinished.or((!awaits_node).then_some(request))
        }
        (Some(_), _) => Some(allocated),
    }
}

impl ExpandStep {
    pub async fn run(self, job: &Job) -> Outcome {
        match self {
            Self::Expand(expansion) => expansion.run(job).await.inspect_err(|failure| {
                if !failure.is_stale() {
                    expansion.tell(
                        job,
                        EventReason::VolumeResizeFailed,
                        &format!("The volume was not expanded: {failure}"),
                    );
                }
            }),
            Self::ForgetOldSize(volume) => {
                let patch = Patch::Strategic(
                    json!({ "metadata": { "annotations": { PRE_RESIZE_CAPACITY: null } } }),
                );
                Ok(job.patch_guarded::<Volume>(&volume.meta, patch).await.map(drop)?)
            }
        }
    }
}

impl Expansion {
    async fn run(&self, job: &Job) -> Outcome {
        let claim = self.begin(job).await?;
        self.tell(
            job,
            EventReason::Resizing,
            &format!(
                "Expanding volume {} to {}",
                self.volume.meta.name(),
                format_size(self.target)
            ),
        );
        let result = self.call(job).await;
        let error = result.as_ref().err().and_then(|failure| failure.driver.as_ref());
        job.with(|state| {
            state.resizer.note_calls(&state.cache, claim.meta.key(), |calls| {
                calls.expansion_failed = error.is_some_and(is_final);
                calls.in_use = error.is_some_and(|error| error.code == Code::FailedPrecondition);
            });
        });
        match result {
            Ok(reply) => self.finish(job, claim, reply).await,
            Err(failure) => Err(self.fail(job, claim, failure).await),
        }
    }

    fn tell(&self, job: &Job, reason: EventReason, message: &str) {
        job.context.events.write(reason.on_claim(&self.claim.meta.id, message));
    }

    /// Records the target before the driver hears of it.
    async fn begin(&self, job: &Job) -> Result<Claim, Failure> {
        let others = [FileSystemResizePending, ControllerResizeError, NodeResizeError];
        let patch = StatusPatch::new(&self.claim).condition(Resizing, None);
        let patch = if !job.settings().config.gates.recover_expansion_failure {
            patch.without(&others)
        } else if self.claim.changes().allocated == Some(self.target) {
            patch.annotation(NO_NODE_EXPANSION, None)
        } else {
            patch
                .annotation(NO_NODE_EXPANSION, None)
                .storage("allocatedResources", quantity::from_bytes(self.target))
                .storage("allocatedResourceStatuses", ResizeStatus::ControllerResizeInProgress)
                .without(&others)
        };
        patch.write(job).await
    }

    async fn call(&self, job: &Job) -> Result<ControllerExpandVolumeResponse, Failure> {
        if !job.settings().capabilities.controller_expand {
            return Ok(ControllerExpandVolumeResponse {
                capacity_bytes: self.target,
                node_expansion_required: true,
            });
        }
        let request = ControllerExpandVolumeRequest {
            volume_id: self.csi.handle.to_string(),
            capacity_range: Some(CapacityRange { required_bytes: self.target, limit_bytes: 0 }),
            secrets: job
                .secret("controller-expand", self.csi.traits.expand_secret.as_deref())
                .await?,
            volume_capability: Some(self.capability.clone()),
        };
        let promise = ExpansionPromise::new(&job.context, &self.volume, self.target);
        let timeout = job.settings().resize_timeout;
        let call = job.call_with_timeout(timeout, async |driver, timeout| {
            driver.migrated(self.volume.owner == Owner::InTree).expand(request, timeout).await
        });
        let reply = call.await.inspect_err(move |error| promise.failed(error))?;
        if reply.capacity_bytes < self.target {
            let message = format!(
                "the reply to ControllerExpandVolume has capacity_bytes {}, and {} were required",
                reply.capacity_bytes, self.target
            );
            return Err(Failure::new(Reason::BadDriverReply, message));
        }
        Ok(reply)
    }

    /// The PV first: a claim never shows more than its PV.
    async fn finish(
        &self,
        job: &Job,
        claim: Claim,
        reply: ControllerExpandVolumeResponse,
    ) -> Outcome {
        let (gates, size) =
            (job.settings().config.gates, quantity::from_bytes(reply.capacity_bytes));
        let mut grown = json!({ "spec": { "capacity": { "storage": size } } });
        if reply.node_expansion_required
            && gates.annotate_fs_resize
            && !self.volume.has_pre_resize_capacity
        {
            grown["metadata"]["annotations"][PRE_RESIZE_CAPACITY] =
                json!(claim.capacity.map(quantity::from_bytes));
        }
        job.patch::<Volume>(&self.volume.meta, Patch::Strategic(grown)).await?;
        info!(size = %size.0, awaits_node = reply.node_expansion_required, "expanded");
        match reply.node_expansion_required {
            true => self.leave_to_node(job, claim, reply.capacity_bytes).await,
            false => self.complete(job, claim, size).await,
        }
    }

    async fn leave_to_node(&self, job: &Job, claim: Claim, bytes: i64) -> Outcome {
        let message = "The node grows the file system when a pod uses the volume.";
        record(job, claim, |patch| {
            let patch = patch.without(&[ControllerResizeError]);
            // A kubelet that goes by the PV's size may be done already, and would not come again.
            if patch.claim.capacity >= Some(bytes) {
                return patch;
            }
            let patch = patch.condition(FileSystemResizePending, Some(message));
            match job.settings().config.gates.recover_expansion_failure {
                true => patch.storage("allocatedResourceStatuses", ResizeStatus::NodeResizePending),
                false => patch.without(&[Resizing, NodeResizeError]),
            }
        })
        .await?;
        self.tell(job, EventReason::FileSystemResizeRequired, message);
        Ok(())
    }

    async fn complete(&self, job: &Job, claim: Claim, size: Quantity) -> Outcome {
        let conditions =
            [Resizing, FileSystemResizePending, ControllerResizeError, NodeResizeError];
        record(job, claim, |patch| {
            let patch = patch.storage("capacity", &size).without(&conditions);
            match job.settings().config.gates.recover_expansion_failure {
                true => patch
                    .remove_storage("allocatedResourceStatuses")
                    .annotation(NO_NODE_EXPANSION, Some("true")),
                false => patch,
            }
        })
        .await?;
        let message = format!("The volume now has {}", size.0);
        self.tell(job, EventReason::VolumeResizeSuccessful, &message);
        Ok(())
    }

    async fn fail(&self, job: &Job, claim: Claim, failure: Failure) -> Failure {
        let config = &job.settings().config;
        let is_infeasible = matches!(
            failure.code(),
            Some(Code::InvalidArgument | Code::OutOfRange | Code::NotFound)
        );
        let is_repeat = job.failures > 0
            || claim.changes().resize == Some(ResizeStatus::ControllerResizeInfeasible);
        let is_settled = failure.driver.as_ref().is_some_and(is_final)
            || failure.problem.reason == Reason::BadDriverReply;
        if is_settled && config.gates.recover_expansion_failure {
            let recorded = record(job, claim, |patch| {
                let patch = patch.condition(ControllerResizeError, Some(&failure.problem.message));
                if is_infeasible {
                    patch.storage(
                        "allocatedResourceStatuses",
                        ResizeStatus::ControllerResizeInfeasible,
                    )
                } else {
                    patch
                }
            });
            if let Err(error) = recorded.await {
                return failure.and(&format!("and the claim could not be told: {error}"));
            }
        }
        match (is_infeasible, is_repeat) {
            (true, true) => {
                failure.because(Reason::Infeasible).retry_after(config.resizer.common.retry.max)
            }
            (true, false) => failure.because(Reason::Infeasible),
            (false, _) => failure,
        }
    }
}
