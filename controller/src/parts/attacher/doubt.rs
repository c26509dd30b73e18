//! Keeps a publish and an unpublish of one volume from overtaking each other, where the queue
//! cannot: across a change of leader, and across attachments.

use std::sync::Arc;

use chandler_crds::Reason;
use smol_str::SmolStr;

use super::plan::node_id;
use super::{Attach, Unpublish};
use crate::base::part::Part;
use crate::cache::{AccessMode, Attachment, Finalizer};
use crate::engine::{Halt, State, Takeover, View};
use crate::model::attacher::Call;
use crate::model::queue::Key;

/// Notes the attachments that the predecessor had not finished with.
pub fn begin_term(state: &mut State) {
    if state.takeover(Part::Attacher).is_some() {
        let all = state.cache.attachments.iter();
        let unfinished = all.filter_map(|va| Some((va.meta.name().clone(), running_call(va)?)));
        state.attacher.in_doubt = unfinished.collect();
    }
}

/// The same for one that a lagging watch shows only later.
pub fn note_doubt(state: &mut State, attachment: &Attachment) {
    if state.takeover(Part::Attacher).is_some_and(|takeover| !takeover.is_caught_up)
        && let Some(call) = running_call(attachment)
    {
        let known = state.attacher.in_doubt.entry(attachment.meta.name().clone()).or_insert(call);
        if *known != call {
            *known = Call::Either;
        }
    }
}

/// Both attachers add their finalizer before any call.
fn running_call(attachment: &Attachment) -> Option<Call> {
    if !attachment.is_ours || !attachment.meta.has(Finalizer::Attacher) {
        return None;
    }
    match (attachment.attached, attachment.meta.terminating) {
        (true, false) => None,
        (true, true) => Some(Call::Unpublish),
        (false, false) => Some(Call::Publish),
        (false, true) => Some(Call::Either),
    }
}

pub(super) fn may_attach(view: &View, attach: &Attach) -> Result<(), Halt> {
    let Attach { attachment, csi, publication, .. } = attach;
    // The name is the same for every attachment of this volume to this node.
    let doubt = view.call_in_doubt(attachment.meta.name());
    if matches!(doubt, Some(Call::Unpublish | Call::Either)) {
        view.outwait_predecessor(Part::Attacher, "ControllerUnpublishVolume")?;
    }
    let is_shared =
        |mode: &AccessMode| matches!(mode, AccessMode::ReadOnlyMany | AccessMode::ReadWriteMany);
    let late_detaches = view.takeover(Part::Attacher).and_then(Takeover::detaches_left);
    for other in others(view, attachment, &csi.handle) {
        if !other.meta.terminating || !other.meta.has(Finalizer::Attacher) {
            continue;
        }
        let message = format!("the volume is being detached from node {}", other.node);
        if let Some(left) = late_detaches
            && !csi.traits.access_modes.iter().any(is_shared)
        {
            return Err(Halt::blocked_for(left, Reason::AwaitingDetach, message));
        }
        if other.records(&publication.node_id) {
            view.outwait_attempt(&key_of(other), Reason::AwaitingDetach, &message)?;
        }
    }
    Ok(())
}

pub(super) fn may_detach(
    view: &View,
    attachment: &Attachment,
    calls: &[Unpublish],
) -> Result<(), Halt> {
    let doubt = view.call_in_doubt(attachment.meta.name());
    if matches!(doubt, Some(Call::Publish | Call::Either)) {
        view.outwait_predecessor(Part::Attacher, "ControllerPublishVolume")?;
    }
    for Unpublish { publication, .. } in calls {
        for other in others(view, attachment, &publication.volume_handle) {
            // Its record of the ID has yet to reach the cache.
            if !other.meta.terminating && node_id(view, &other.node) == Some(&publication.node_id) {
                let message = format!("node {} has taken over this node's ID", other.node);
                view.outwait_attempt(&key_of(other), Reason::UpdatingCluster, &message)?;
            }
        }
    }
    Ok(())
}

/// The driver's other attachments of the volume with this handle, through any of its PVs.
pub(super) fn others<'a>(
    view: &View<'a>,
    attachment: &Attachment,
    handle: &SmolStr,
) -> Vec<&'a Arc<Attachment>> {
    let twins = view.volumes_with_handle(handle).map(|volume| volume.meta.name());
    let own = attachment.volume_name();
    let names = twins.filter(|name| Some(*name) != own).chain(own);
    let all = names.flat_map(|name| view.attachments(name));
    all.filter(|other| other.is_ours && other.meta.name() != attachment.meta.name()).collect()
}

fn key_of(attachment: &Attachment) -> Key {
    Key::Attachment(attachment.meta.name().clone())
}
