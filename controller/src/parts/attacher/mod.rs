//! Publishes volumes to nodes and unpublishes them, as VolumeAttachments ask.
//!
//! Before any publish, the attachment records what is about to be published. A detach works from
//! that record, so it needs neither the PV nor the node.

mod act;
mod doubt;
mod plan;
mod reconcile;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::Arc;

use chandler_csi::VolumeCapability;
pub use doubt::begin_term;
pub use plan::{plan, plan_release};

use crate::cache::{
    Attachment, Change, CsiVolume, Delta, Kind, Publication, Volume, WITHOUT_ATTACHMENTS,
};
use crate::clients::cluster::Need;
use crate::clients::election::Term;
use crate::engine::{Context, State};
use crate::model::attacher::AttacherMemory;
use crate::model::queue::{Key, Problem};

#[derive(Debug)]
pub enum Step {
    /// The trivial attacher, for a driver that needs no publishing.
    MarkAttached(Arc<Attachment>),
    Attach(Box<Attach>),
    Detach(Arc<Attachment>, Vec<Unpublish>),
    /// Tells kube-controller-manager, and so the pod, what the attachment waits for.
    Report(Arc<Attachment>, Problem),
    /// Takes the attacher's finalizer off a PV.
    Release(Arc<Volume>),
}

#[derive(Debug)]
pub struct Attach {
    attachment: Arc<Attachment>,
    /// `None` for an inline volume.
    volume: Option<Arc<Volume>>,
    csi: CsiVolume,
    capability: VolumeCapability,
    publication: Publication,
}

/// One ControllerUnpublishVolume call of a detach.
#[derive(Debug)]
pub struct Unpublish {
    publication: Publication,
    /// Whether the node has had another ID since, or an in-tree PV another zone or secret. The Go
    /// attacher does not make this call.
    is_superseded: bool,
}

pub fn watches(state: &State) -> Vec<(Kind, Need)> {
    let settings = &state.settings;
    if !settings.capabilities.publish {
        return vec![(Kind::Attachment, Need::Optional(WITHOUT_ATTACHMENTS))];
    }
    let mut watches = vec![(Kind::Volume, Need::Required), (Kind::Attachment, Need::Required)];
    if settings.node.is_none() {
        watches.push((Kind::CsiNode, Need::Required));
    }
    watches
}

pub fn observe(state: &mut State, change: &Change) {
    let Change::Attachment(Delta { old, new }) = change else { return };
    if let Some(new) = new {
        doubt::note_doubt(state, new);
    } else if let Some(old) = old {
        state.attacher.forced.remove(old.meta.name());
    }
}

pub fn keys_for(change: &Change, keys: &mut Vec<Key>) {
    if let Change::Attachment(delta) = change {
        for attachment in delta.sides() {
            keys.push(Key::Attachment(attachment.meta.name().clone()));
            keys.extend(attachment.volume_name().cloned().map(Key::ReleaseVolume));
        }
    }
    if let Change::Volume(delta) = change {
        keys.extend(delta.sides().map(|volume| Key::ReleaseVolume(volume.meta.name().clone())));
    }
}

pub fn all_keys(state: &State) -> impl Iterator<Item = Key> {
    let volumes = state.cache.volumes.iter().map(|volume| volume.meta.name().clone());
    let attachments =
        state.cache.attachments.iter().map(|attachment| attachment.meta.name().clone());
    volumes.map(Key::ReleaseVolume).chain(attachments.map(Key::Attachment))
}

pub async fn upkeep(context: &Context, term: &Term) -> Infallible {
    reconcile::run_reconciliation(context, term).await
}

pub fn end_term(state: &mut State) {
    state.attacher = AttacherMemory::default();
}
