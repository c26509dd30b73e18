//! What the queue holds, and what can wake it.

use std::fmt;

use smol_str::SmolStr;

use crate::base::part::Part;
use crate::cache::{ContentKind, Kind, Source};
use crate::clients::cluster::{ObjectId, ObjectKey, Uid};
use crate::model::journal::EntryId;

/// One operation on one object. No key runs twice at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// Makes a claim's volume, or settles its journal entry once the claim has moved on.
    Provision(ObjectId),
    /// Keeps the provisioner's finalizer on a PV, and deletes the volume when it is due.
    Reclaim(SmolStr),
    /// Takes the finalizer off a source that nothing is copied from any more.
    ReleaseSource(Box<Source>),
    /// Reports a journal object that cannot be read.
    Journal(SmolStr),
    /// Reports a request that was given up, for a while.
    PossibleLeak(EntryId),
    /// Attaches or detaches.
    Attachment(SmolStr),
    /// Takes the attacher's finalizer off a PV.
    ReleaseVolume(SmolStr),
    Expand(ObjectKey),
    Modify(ObjectKey),
    /// Makes, looks up or deletes the snapshot or group of the content that has this name.
    Snapshot(ContentKind, SmolStr),
}

/// A pool of workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Provision,
    Delete,
    Sources,
    Attach,
    AttachFinalizers,
    Expand,
    Modify,
    Snapshot,
    GroupSnapshot,
}

/// Something that a plan read. When it changes, the plan is made again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Claim(ObjectKey),
    Volume(SmolStr),
    Class(SmolStr),
    /// A Node's labels, or its CSINode.
    Node(SmolStr),
    /// The cluster's set of segments.
    Topology,
    /// What is free for a class.
    Capacity(SmolStr),
    AttributesClass(SmolStr),
    Snapshot(ObjectKey),
    Content(ContentKind, SmolStr),
    SnapshotClass(ContentKind, SmolStr),
    /// The group contents that have a handle.
    Group(SmolStr),
    /// The ReferenceGrants of a namespace.
    Grants(SmolStr),
    /// The claims that are to be copied from a source, and the journal's entries that hold it.
    Source(Box<Source>),
    Attachment(SmolStr),
    /// The attachments of a PV.
    Attachments(SmolStr),
    /// The PVs that have a handle.
    Handle(SmolStr),
    /// The pods that use a claim.
    Pods(ObjectKey),
    /// The journal's entries for a volume name.
    Journal(SmolStr),
    JournalObject(SmolStr),
    /// The trial that a claim takes part in.
    Trial(Uid),
    /// Whether the watch of a kind works.
    Coverage(Kind),
    /// Whether the driver is connected.
    Driver,
    /// Whether the cache has the predecessor's writes.
    Takeover,
}

impl Key {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Provision(_) => Lane::Provision,
            Self::Reclaim(_) | Self::Journal(_) | Self::PossibleLeak(_) => Lane::Delete,
            Self::ReleaseSource(_) => Lane::Sources,
            Self::Attachment(_) => Lane::Attach,
            Self::ReleaseVolume(_) => Lane::AttachFinalizers,
            Self::Expand(_) => Lane::Expand,
            Self::Modify(_) => Lane::Modify,
            Self::Snapshot(ContentKind::Single, _) => Lane::Snapshot,
            Self::Snapshot(ContentKind::Group, _) => Lane::GroupSnapshot,
        }
    }

    pub fn part(&self) -> Part {
        self.lane().part()
    }
}

/// The object, as log lines name it.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Provision(ObjectId { key, .. }) | Self::Expand(key) | Self::Modify(key) => {
                write!(f, "pvc/{key}")
            }
            Self::Reclaim(name) | Self::ReleaseVolume(name) => write!(f, "pv/{name}"),
            Self::ReleaseSource(source) => {
                write!(f, "{}/{}", source.kind.name().to_lowercase(), source.key)
            }
            Self::Journal(name) => write!(f, "provisionjournal/{name}"),
            Self::PossibleLeak(id) => write!(f, "provisionjournal/{}/{}", id.page, id.volume),
            Self::Attachment(name) => write!(f, "volumeattachment/{name}"),
            Self::Snapshot(kind, name) => write!(f, "{}content/{name}", kind.stem()),
        }
    }
}

impl Lane {
    pub const ALL: [Self; 9] = [
        Self::Provision,
        Self::Delete,
        Self::Sources,
        Self::Attach,
        Self::AttachFinalizers,
        Self::Expand,
        Self::Modify,
        Self::Snapshot,
        Self::GroupSnapshot,
    ];

    pub fn part(self) -> Part {
        match self {
            Self::Provision | Self::Delete | Self::Sources => Part::Provisioner,
            Self::Attach | Self::AttachFinalizers => Part::Attacher,
            Self::Expand | Self::Modify => Part::Resizer,
            Self::Snapshot | Self::GroupSnapshot => Part::Snapshotter,
        }
    }

    /// The name that the API and the metrics show.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provision => "provision",
            Self::Delete => "delete",
            Self::Sources => "source-finalizers",
            Self::Attach => "attach",
            Self::AttachFinalizers => "attach-finalizers",
            Self::Expand => "expand",
            Self::Modify => "modify",
            Self::Snapshot => "snapshot",
            Self::GroupSnapshot => "group-snapshot",
        }
    }
}
