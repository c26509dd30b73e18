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

use std::sync::Arc;

use chandler_csi::VolumeCapability;
pub use doubt::{Call, begin_term, note_doubt};
pub use plan::{plan, plan_release};
pub use reconcile::run_reconciliation;

use crate::cache::{Attachment, CsiVolume, Publication, Volume};
use crate::queue::Problem;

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
    /// Whether the node has had another ID since. The Go attacher does not make this call.
    is_superseded: bool,
}
