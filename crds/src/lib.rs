//! Chandler's resource types and their schemas. Nothing here does I/O.
//!
//! The controller makes rows of the served kinds and hands them to a [`RowSink`]; the API
//! server keeps any type that is [`Served`]. Neither crate knows the other. [`ProvisionJournal`]
//! is the one kind that is stored in the cluster.

mod capacity;
mod controller;
mod format;
pub mod journal;
mod live;
mod operation;
mod packed;
mod pool;
mod provision;
pub mod quantity;
mod reason;
pub mod report;
mod segment;
mod served;
mod sink;
mod snapshot_operation;
mod store;
pub mod text;
mod volume_operation;
mod work_queue;

pub use capacity::{CSIStorageCapacity, CapacityState, CapacityStatus};
pub use controller::{ControllerSpec, ControllerState, ControllerStatus, StorageController};
pub use format::{format_age, format_size};
pub use journal::ProvisionJournal;
pub use live::Live;
pub use operation::{LastError, OperationStatus, Phase};
pub use packed::{Packed, Packer};
pub use pool::{
    NamespaceUsage, PoolForecast, PoolSpec, PoolState, PoolStatus, StoragePool, UnreachableVolume,
};
pub use provision::{DataSource, Provision, ProvisionSpec, ProvisionStatus};
pub use reason::Reason;
pub use segment::{SegmentSpec, SegmentStatus, TopologySegment};
pub use served::{Cell, Column, ColumnType, Scope, Served};
pub use sink::{RowSink, Sinks};
pub use snapshot_operation::{SnapshotOperation, SnapshotOperationSpec, SnapshotOperationType};
pub use store::{Portable, RowStore, StoreSource};
pub use volume_operation::{ClaimReference, OperationType, VolumeOperation, VolumeOperationSpec};
pub use work_queue::{WorkQueue, WorkQueueSpec, WorkQueueStatus};

/// The API group of the served kinds, unless `--api-group` names another.
pub const DEFAULT_GROUP: &str = "live.chandler.dev";
/// The one version of the served kinds.
pub const VERSION: &str = "v1alpha1";
/// The category that makes `kubectl get chandler` list every served kind.
pub const CATEGORY: &str = "chandler";
/// The label that names the driver on every row, journal and native capacity object.
pub const DRIVER_LABEL: &str = "csi.storage.k8s.io/drivername";
/// The annotation that says where a row of a cluster-wide API came from: `controller`, `node/NAME`,
/// `cluster`, or `csistoragecapacity/NAMESPACE/NAME`.
pub const SOURCE_ANNOTATION: &str = "chandler.dev/source";

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
