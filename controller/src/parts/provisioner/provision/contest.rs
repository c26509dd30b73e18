//! Per-node mode: the instances compete for a claim with Immediate binding.
//!
//! Each waits a random time, checks that it has room, and writes itself as the selected node.
//! kube-apiserver lets one such write through, and the others see it and withdraw.

use chandler_crds::{Reason, format_size};
use chandler_csi::GetCapacityRequest;

use super::{Draft, Step};
use crate::base::names::SELECTED_NODE;
use crate::cache::Claim;
use crate::cache::capability::capability;
use crate::cache::settings::LocalNode;
use crate::engine::{Halt, Job, Plan, View, Work};
use crate::model::queue::{Failure, Outcome};

pub(super) fn plan(view: &View, local: &LocalNode, draft: Draft) -> Plan<Step> {
    let deployment = view.settings.config.node_deployment.as_ref();
    let deployment = deployment
        .filter(|deployment| deployment.immediate_binding && draft.class.allows(&local.segment))
        .ok_or(Halt::Idle)?;
    view.driver_is_up()?;
    let version = draft.claim.meta.version.clone();
    Ok(Work::new(Step::Contest(draft), ("contest", version)).delayed(deployment.delay))
}

pub(super) async fn enter(job: &Job, draft: &Draft) -> Outcome {
    let Some(local) = &job.settings().node else { return Ok(()) };
    let (claim, class) = (&draft.claim, &draft.class);
    let capability = |&mode| {
        capability(mode, claim.volume_mode, &class.parameters.fs_type, &class.mount_options)
    };
    let request = GetCapacityRequest {
        volume_capabilities: draft.access_modes.iter().map(capability).collect(),
        parameters: super::request::parameters(job.settings(), draft),
        accessible_topology: (!local.segment.is_empty()).then(|| local.segment.to_csi()),
    };
    // If GetCapacity fails, the node competes anyway. A refused create hands the claim back.
    if let Ok(reply) = job.call(|driver, timeout| driver.get_capacity(request, timeout)).await
        && reply.available_capacity < draft.bytes
    {
        return Err(Failure::new(
            Reason::NoCapacity,
            format!("this node has only {} free", format_size(reply.available_capacity)),
        ));
    }
    let live = job.fetch_raw::<Claim>(claim.meta.key()).await?;
    let (live, mut raw) = live
        .filter(|(live, _)| live.meta.version == claim.meta.version)
        .ok_or_else(Failure::stale)?;
    raw["metadata"]["annotations"][SELECTED_NODE] = local.name.as_str().into();
    Ok(job.update::<Claim>(&live.meta, &raw).await?)
}
