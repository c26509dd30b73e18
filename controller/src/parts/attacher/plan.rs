//! Decides what an attachment needs next.

use std::sync::Arc;

use chandler_crds::Reason;
use smol_str::SmolStr;

use super::{Attach, Step, Unpublish, doubt};
use crate::cache::in_tree::{Translation, handle};
use crate::cache::topology::NodeProblem;
use crate::cache::{
    Attachment, AttachmentSource, CsiVolume, Finalizer, Owner, Publication, Volume, capability,
};
use crate::engine::{Halt, Plan, View, Work};
use crate::model::queue::Problem;

pub fn plan(view: &View, name: &SmolStr) -> Plan<Step> {
    let attachment =
        view.attachment(name).filter(|attachment| attachment.is_ours).ok_or(Halt::Idle)?;
    let (meta, is_forced) = (&attachment.meta, view.is_forced(name));
    let work = if !view.settings.capabilities.publish {
        (!attachment.attached)
            .then(|| Work::new(Step::MarkAttached(attachment.clone()), &meta.id.uid))
            .ok_or(Halt::Idle)?
    } else if meta.terminating && (meta.has(Finalizer::Attacher) || is_forced) {
        match unpublishes(view, attachment) {
            Ok(calls) => {
                doubt::may_detach(view, attachment, &calls)?;
                view.driver_is_up()?;
                Work::new(Step::Detach(attachment.clone(), calls), ("detach", &meta.id.uid))
            }
            Err(problem) => report(attachment, problem)?,
        }
    } else if !meta.terminating && (!attachment.attached || is_forced) {
        match attach(view, attachment) {
            Ok(attach) => {
                doubt::may_attach(view, &attach)?;
                view.driver_is_up()?;
                let Publication { volume_handle, node_id, .. } = attach.publication.clone();
                Work::new(
                    Step::Attach(Box::new(attach)),
                    ("attach", &meta.id.uid, volume_handle, node_id),
                )
            }
            Err(problem) => report(attachment, problem)?,
        }
    } else {
        return Err(Halt::Idle);
    };
    let volume = attachment.volume_name().and_then(|name| view.volume(name));
    Ok(work.in_flow(
        volume.and_then(|volume| volume.class.as_ref()),
        volume.and_then(|volume| Some(&volume.claim.as_ref()?.key.namespace)),
    ))
}

/// The attacher's finalizer outlives each detach, and goes only when the PV does. An in-tree PV
/// that is not marked as migrated may go back to its plugin, which would never remove it.
pub fn plan_release(view: &View, name: &SmolStr) -> Plan<Step> {
    let volume = view.volume(name).filter(|volume| {
        volume.meta.has(Finalizer::Attacher)
            && (volume.meta.terminating || volume.translation == Translation::Unmarked)
    });
    let volume = volume.ok_or(Halt::Idle)?;
    if view.attachments(name).next().is_some() {
        return Err(Halt::Idle);
    }
    Ok(Work::new(Step::Release(volume.clone()), &volume.meta.id.uid))
}

/// Writes the problem to the attachment once, and then waits for it to go away.
fn report(attachment: &Arc<Attachment>, problem: Problem) -> Plan<Step> {
    if attachment.error.as_deref() == Some(&problem.message) {
        return Err(problem.into());
    }
    Ok(Work::new(Step::Report(attachment.clone(), problem.clone()), ("report", problem.message)))
}

fn attach(view: &View, attachment: &Arc<Attachment>) -> Result<Attach, Problem> {
    let (volume, csi) = source(view, attachment)?;
    if let Some(volume) = volume.filter(|volume| volume.meta.terminating) {
        return Err(Problem::new(
            Reason::VolumeMissing,
            format!("PersistentVolume {} is being deleted", volume.meta.name()),
        ));
    }
    let settings = view.settings;
    let capability =
        capability::of_volume(csi, &settings.config.attacher.default_fstype, settings.capabilities);
    let node_id = node_id(view, &attachment.node)
        .ok_or_else(|| NodeProblem::NotRegistered(attachment.node.clone()))?;
    Ok(Attach {
        attachment: attachment.clone(),
        volume: volume.cloned(),
        csi: csi.clone(),
        capability: capability.map_err(|fault| Problem::new(Reason::InvalidVolume, fault))?,
        publication: publication(csi, node_id),
    })
}

/// The calls that undo an attachment, the newest node ID first.
fn unpublishes(view: &View, attachment: &Attachment) -> Result<Vec<Unpublish>, Problem> {
    let latest = node_id(view, &attachment.node).or(attachment.node_id.as_ref());
    let mut all = publications(view, attachment)?;
    for corrected in all.clone().iter().filter_map(|old| correction(view, attachment, old)) {
        if !all.contains(&corrected) {
            all.push(corrected);
        }
    }
    let mut calls = Vec::new();
    for publication in all.into_iter().rev() {
        // Where IDs are addresses, another node may have this one by now.
        let is_in_use = doubt::others(view, attachment, &publication.volume_handle)
            .iter()
            .any(|other| !other.meta.terminating && other.records(&publication.node_id));
        if !is_in_use {
            let is_superseded = latest.is_some_and(|latest| *latest != publication.node_id)
                || correction(view, attachment, &publication).is_some();
            calls.push(Unpublish { publication, is_superseded });
        }
    }
    calls.sort_by_key(|call| call.is_superseded);
    Ok(calls)
}

/// What a publication would be now, if that differs. An in-tree PV takes its zone from a label and
/// its secret from annotations, and the driver may refuse the old ones for good.
fn correction(view: &View, attachment: &Attachment, old: &Publication) -> Option<Publication> {
    let (volume, csi) = source(view, attachment).ok()?;
    let is_same_disk = handle::key(&csi.handle) == handle::key(&old.volume_handle);
    let new = publication(csi, &old.node_id);
    (volume?.owner == Owner::InTree && is_same_disk && new != *old).then_some(new)
}

/// Everything that may be published for an attachment, oldest first.
fn publications(view: &View, attachment: &Attachment) -> Result<Vec<Publication>, Problem> {
    let mut all = attachment.published.to_vec();
    if let Some(last) = all.last().cloned() {
        // The Go attacher may have made a later attempt, and it records only its node ID. And a
        // driver may have given the same machine a new ID, by which alone it now knows it.
        for node_id in attachment.node_id.iter().chain(node_id(view, &attachment.node)) {
            if all.iter().all(|known| known.node_id != *node_id) {
                all.push(Publication { node_id: node_id.clone(), ..last.clone() });
            }
        }
        return Ok(all);
    }
    let (_, csi) = source(view, attachment)?;
    let mut node_ids: Vec<_> =
        attachment.node_id.iter().chain(node_id(view, &attachment.node)).collect();
    node_ids.dedup();
    if node_ids.is_empty() {
        return Err(NodeProblem::NotRegistered(attachment.node.clone()).into());
    }
    Ok(node_ids.into_iter().map(|node_id| publication(csi, node_id)).collect())
}

fn publication(csi: &CsiVolume, node_id: &SmolStr) -> Publication {
    Publication {
        volume_handle: csi.handle.clone(),
        node_id: node_id.clone(),
        secret_ref: csi.traits.publish_secret.clone(),
    }
}

pub(super) fn source<'a>(
    view: &View<'a>,
    attachment: &'a Attachment,
) -> Result<(Option<&'a Arc<Volume>>, &'a CsiVolume), Problem> {
    let name = match &attachment.source {
        AttachmentSource::Volume(name) => name,
        AttachmentSource::Inline(csi) => return Ok((None, csi)),
        AttachmentSource::Invalid => {
            return Err(Problem::new(
                Reason::InvalidVolume,
                "spec.source must have either persistentVolumeName or an inlineVolumeSpec with csi",
            ));
        }
    };
    let problem =
        |reason, what: &str| Problem::new(reason, format!("PersistentVolume {name} {what}"));
    let volume =
        view.volume(name).ok_or_else(|| problem(Reason::VolumeMissing, "does not exist"))?;
    match (&volume.csi, volume.translation) {
        (_, Translation::Failed(why)) => Err(problem(why.reason(), &why.to_string())),
        (Some(csi), _) => Ok((Some(volume), csi)),
        (None, _) => Err(problem(Reason::InvalidVolume, "has no spec.csi of this driver")),
    }
}

/// The driver's present ID for a node. It is never empty, which would mean every node.
pub(super) fn node_id<'a>(view: &View<'a>, node: &SmolStr) -> Option<&'a SmolStr> {
    let id = match &view.settings.node {
        Some(local) => (local.name == *node).then_some(&local.id),
        None => view.registration(node).map(|registration| &registration.node_id),
    };
    id.filter(|id| !id.is_empty())
}
