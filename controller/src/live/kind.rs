//! The served kinds as one list, so that the outbox and the hub handle them all with the same code.

use std::borrow::Cow;
use std::sync::Arc;

use chandler_crds::{
    CSIStorageCapacity, Live, Packed, Portable, Provision, RowStore, Served, SnapshotOperation,
    StorageController, StoragePool, StoreSource, TopologySegment, VolumeOperation, WorkQueue,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::clients::cluster::ObjectKey;

/// A row's kind, namespace and name. The outbox and the hub each have a tree of these, so it is
/// small, and its clones share the text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub kind: Kind,
    /// The namespace and the name, with nothing between.
    text: Arc<str>,
    name_start: u32,
}

impl RowKey {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let name_start = namespace.len().try_into().unwrap_or(u32::MAX);
        Self { kind, text: [namespace, name].concat().into(), name_start }
    }

    /// It sorts before every key of the kind.
    pub fn first(kind: Kind) -> Self {
        Self::new(kind, "", "")
    }

    pub fn object(&self) -> ObjectKey {
        let parts = self.text.split_at_checked(self.name_start as usize);
        let (namespace, name) = parts.unwrap_or_default();
        ObjectKey::new(namespace, name)
    }
}

/// A type that is one of the kinds.
pub trait OfKind: Portable {
    const TAG: Kind;
}

macro_rules! kinds {
    ($($kind:ident($row:ident) in $store:ident,)*) => {
        /// Each has its type's name, also in a report.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Kind {
            $($row,)*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$row,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$row => $row::KIND,)* }
            }
        }

        $(impl OfKind for $row {
            const TAG: Kind = Kind::$row;
        })*

        /// A row of any kind.
        #[derive(Debug)]
        pub enum Row {
            $($kind(Box<$row>),)*
        }

        impl Row {
            pub fn decode(kind: Kind, json: &str) -> serde_json::Result<Self> {
                match kind { $(Kind::$row => serde_json::from_str(json).map(Self::$kind),)* }
            }

            pub fn metadata_mut(&mut self) -> &mut ObjectMeta {
                match self { $(Self::$kind(row) => row.metadata_mut(),)* }
            }

            pub fn field(&self, path: &str) -> Option<Cow<'_, str>> {
                match self { $(Self::$kind(row) => row.field(path),)* }
            }

            pub fn set_figure(&mut self, figure: &Live<i64>) {
                match self { $(Self::$kind(row) => row.set_figure(figure),)* }
            }
        }

        /// One store for each kind.
        pub struct Stores {
            $(pub $store: Arc<dyn RowStore<$row>>,)*
        }

        impl Stores {
            pub fn new(source: &mut impl StoreSource) -> Self {
                Self { $($store: source.store(),)* }
            }

            pub fn put(&self, row: Row) {
                match row { $(Row::$kind(row) => self.$store.put(*row),)* }
            }

            pub fn put_packed(&self, row: Row, json: Packed, figure: Live<i64>) {
                match row { $(Row::$kind(row) => self.$store.put_packed(*row, json, figure),)* }
            }

            /// A cluster-scoped row.
            pub fn get(&self, kind: Kind, name: &str) -> Option<Row> {
                match kind {
                    $(Kind::$row => self.$store.get(None, name).map(Box::new).map(Row::$kind),)*
                }
            }

            /// Removes a cluster-scoped row.
            pub fn remove(&self, kind: Kind, name: &str) {
                match kind { $(Kind::$row => self.$store.remove(None, name),)* }
            }

            pub fn show(&self, kind: Kind, epoch: u64) {
                match kind { $(Kind::$row => self.$store.show(epoch),)* }
            }

            pub fn hide(&self, kind: Kind) {
                match kind { $(Kind::$row => self.$store.hide(),)* }
            }

            pub fn warn(&self, kind: Kind, warnings: &[String]) {
                match kind { $(Kind::$row => self.$store.warn(warnings),)* }
            }
        }
    };
}

kinds! {
    Provision(Provision) in provisions,
    Operation(VolumeOperation) in operations,
    Capacity(CSIStorageCapacity) in capacities,
    Pool(StoragePool) in pools,
    Segment(TopologySegment) in segments,
    Queue(WorkQueue) in queues,
    Controller(StorageController) in controllers,
    Snapshot(SnapshotOperation) in snapshots,
}

impl Kind {
    /// Whether the provisioner alone makes these rows.
    pub fn is_provisioners(self) -> bool {
        match self {
            Self::Provision
            | Self::CSIStorageCapacity
            | Self::StoragePool
            | Self::TopologySegment => true,
            Self::VolumeOperation
            | Self::WorkQueue
            | Self::StorageController
            | Self::SnapshotOperation => false,
        }
    }
}
