//! The one cache: a compact record of each watched object, and the indexes over them.
//!
//! Each kind has a private wire type with only the fields that decisions read, which is folded
//! into its [`Record`] as it arrives. Every change yields a [`Change`], which keeps the indexes
//! right and tells the engine what to plan again.

mod attachment;
mod by_key;
pub mod capability;
mod capacity;
mod claim;
mod class;
pub mod content;
pub mod in_tree;
mod index;
mod intern;
mod meta;
mod metadata_only;
mod node;
mod parameters;
mod pod;
mod refusal;
mod scheduling;
mod secrets;
pub mod settings;
mod snapshot;
mod snapshot_class;
mod source;
mod table;
#[cfg(test)]
mod tests;
pub mod topology;
mod volume;

use std::sync::Arc;

pub use attachment::{Attachment, AttachmentSource, Publication};
pub use capacity::{CsiDriver, Figures, Published};
pub use claim::{Claim, ClaimPhase, ConditionType, ModifyStatus, ResizeStatus};
pub use class::{Binding, Class, ClassSpec};
pub use content::{Content, ContentKind, GroupContent, SingleContent};
pub use index::Index;
use index::RecordIndex;
pub use intern::Intern;
pub use meta::{Annotations, Finalizer, Meta, MetadataOnly, Owner, Wire, WireMeta};
pub use metadata_only::{AttributesClass, Grant, JournalObject};
pub use node::{CsiNode, Node, Registration};
pub use parameters::{Parameters, RESERVED_PREFIX, name_parameters, names_claim};
pub use pod::{Pod, WirePodClaims};
pub use refusal::{Avoid, Refusal};
pub use scheduling::NodeRules;
pub use secrets::{SecretKind, Secrets, Tokens};
use smol_str::SmolStr;
pub use snapshot::{Snapshot, SnapshotContent};
pub use snapshot_class::{GroupClass, SingleClass, SnapshotClass};
pub use source::{Source, SourceKind};
pub use table::{Awaited, Coverage, Table};
pub use volume::{
    AccessMode, CsiVolume, DeletionSecret, ReclaimPolicy, Volume, VolumeMode, VolumePhase,
    WireAffinity, WireVolume,
};

use self::settings::Settings;
use self::topology::TopologyIndex;
use crate::clients::cluster::{ObjectId, ObjectKey, Resource};

/// What the log says when one of these watches is denied. Several parts can do without them.
pub const WITHOUT_ATTACHMENTS: &str = "going on without attachments";
pub const WITHOUT_ATTRIBUTES_CLASSES: &str =
    "a missing VolumeAttributesClass is looked for with back-off";

/// The compact form of one kind of object.
pub trait Record: PartialEq + Sized + Send + Sync + 'static {
    const RESOURCE: Resource;
    /// The fields that are read from kube-apiserver. Those of a built-in kind must also be in
    /// `proto/kubernetes.proto`.
    type Wire: Wire;

    fn fold(wire: Self::Wire, settings: &Settings) -> Self;
    fn meta(&self) -> &Meta;

    /// [`Self::RESOURCE`], in the version that the cluster serves.
    fn resource(_: &Settings) -> Resource {
        Self::RESOURCE
    }

    /// Drops its own copies of the names that a related record has too. No value changes.
    fn share_names(&mut self, _: &Cache) {}

    /// Whether this instance has a use for the object. One that it has not counts as deleted.
    fn is_wanted(&self, _: &Settings) -> bool {
        true
    }
}

/// A record that has a table in the cache.
pub trait Cached: Record {
    const KIND: Kind;

    fn table(cache: &mut Cache) -> &mut Table<Self>;
    fn change(delta: Delta<Self>) -> Change;
}

/// A record before and after an event. At least one side is set.
#[derive(Debug)]
pub struct Delta<R> {
    pub old: Option<Arc<R>>,
    pub new: Option<Arc<R>>,
}

impl<R> Delta<R> {
    /// The old record and then the new one, where they exist.
    pub fn sides(&self) -> impl Iterator<Item = &R> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }
}

/// Declares the tables, and the variant of [`Change`] that each one yields.
macro_rules! tables {
    ($($field:ident: $record:ident,)*) => {
        /// Everything that the controller knows of the cluster.
        #[derive(Debug, Default)]
        pub struct Cache {
            $(pub $field: Table<$record>,)*
            pub indexes: Indexes,
        }

        /// One object's change.
        #[derive(Debug)]
        pub enum Change {
            $($record(Delta<$record>),)*
        }

        /// Names a table.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind {
            $($record,)*
        }

        impl Kind {
            pub fn resource(self) -> Resource {
                match self {
                    $(Self::$record => $record::RESOURCE,)*
                }
            }
        }

        impl Cache {
            pub fn coverage(&self, kind: Kind) -> Coverage {
                match kind {
                    $(Kind::$record => self.$field.coverage,)*
                }
            }

            /// See [`Table::has_answered`].
            pub fn has_answered(&self, kind: Kind, request: u64) -> bool {
                match kind {
                    $(Kind::$record => self.$field.has_answered(request),)*
                }
            }
        }

        $(impl Cached for $record {
            const KIND: Kind = Kind::$record;

            fn table(cache: &mut Cache) -> &mut Table<Self> {
                &mut cache.$field
            }

            fn change(delta: Delta<Self>) -> Change {
                Change::$record(delta)
            }
        })*
    };
}

tables! {
    attachments: Attachment,
    attributes_classes: AttributesClass,
    claims: Claim,
    classes: Class,
    csi_drivers: CsiDriver,
    csi_nodes: CsiNode,
    grants: Grant,
    group_classes: GroupClass,
    group_contents: GroupContent,
    journals: JournalObject,
    nodes: Node,
    pods: Pod,
    single_classes: SingleClass,
    single_contents: SingleContent,
    snapshots: Snapshot,
    volumes: Volume,
}

/// Finds the records that a change concerns without scanning a table.
#[derive(Debug, Default)]
pub struct Indexes {
    /// Attachments of any driver, by the name of their PV.
    pub attachments_by_volume: RecordIndex<Attachment>,
    /// Unbound claims of any driver, by their class.
    pub claims_by_class: Index<SmolStr, ObjectId>,
    /// Unbound claims of any driver, by what they copy.
    pub claims_by_source: Index<Source, ObjectKey>,
    /// The names of this driver's contents, by the handles that they have or name.
    pub contents_by_handle: Index<(ContentKind, SmolStr), SmolStr>,
    /// Pending pods, by the claims that they use.
    pub pods_by_claim: Index<ObjectKey, SmolStr>,
    /// The names of Available PVs of any driver, by their class.
    pub offers_by_class: Index<SmolStr, SmolStr>,
    /// The same by that and a label that their nodes have, or by the empty label if none tells.
    pub offers_by_label: Index<(SmolStr, scheduling::Label), SmolStr>,
    /// This driver's PVs, by the [key](in_tree::handle::key) of their handle.
    volumes_by_handle: RecordIndex<Volume>,
    pub topology: TopologyIndex,
    /// Counts the changes to `topology`'s segments.
    pub topology_version: u64,
}

impl Indexes {
    /// This driver's PVs that may have the volume with this handle.
    pub fn volumes_with_handle<'a>(
        &'a self,
        handle: &SmolStr,
    ) -> impl Iterator<Item = &'a Arc<Volume>> + use<'a> {
        let handle = handle.clone();
        let candidates = self.volumes_by_handle.get(&in_tree::handle::key(&handle).into());
        candidates.filter(move |volume| volume.has_handle(&handle))
    }
}

impl Cache {
    pub fn content(&self, kind: ContentKind, name: &SmolStr) -> Option<&Arc<Content>> {
        match kind {
            ContentKind::Single => self.single_contents.named(name).map(|record| &record.0),
            ContentKind::Group => self.group_contents.named(name).map(|record| &record.0),
        }
    }

    /// Brings the indexes in line with a change that its table has just made.
    pub fn reindex(&mut self, change: &Change) {
        let indexes = &mut self.indexes;
        match change {
            Change::Attachment(delta) => indexes.attachments_by_volume.update(delta),
            Change::Claim(delta) => {
                let unbound = |claim: &Claim| claim.volume.is_none();
                indexes.claims_by_class.update(delta, |claim| match &claim.class {
                    Some(class) if unbound(claim) => Some((class.clone(), claim.meta.id.clone())),
                    _ => None,
                });
                indexes.claims_by_source.update(delta, |claim| match claim.source.as_deref() {
                    Some(source) if unbound(claim) => {
                        Some((source.clone(), claim.meta.key().clone()))
                    }
                    _ => None,
                });
            }
            Change::SingleContent(delta) => {
                indexes.contents_by_handle.update(delta, |record| record.0.index_pair());
            }
            Change::GroupContent(delta) => {
                indexes.contents_by_handle.update(delta, |record| record.0.index_pair());
            }
            Change::Pod(delta) => indexes.pods_by_claim.update(delta, Pod::index_pairs),
            Change::Volume(delta) => {
                indexes.volumes_by_handle.update(delta);
                indexes.offers_by_class.update(delta, Volume::offer_by_class);
                indexes.offers_by_label.update(delta, Volume::offers_by_label);
            }
            Change::Node(delta) => {
                let csi_node = delta.sides().next().and_then(|n| self.csi_nodes.get(n.meta.key()));
                let [old, new] =
                    [&delta.old, &delta.new].map(|side| node::topology(side.as_ref(), csi_node));
                indexes.topology_version += u64::from(indexes.topology.update(old, new));
            }
            Change::CsiNode(delta) => {
                let node = delta.sides().next().and_then(|n| self.nodes.get(n.meta.key()));
                let [old, new] =
                    [&delta.old, &delta.new].map(|side| node::topology(node, side.as_ref()));
                indexes.topology_version += u64::from(indexes.topology.update(old, new));
            }
            _ => {}
        }
    }
}
