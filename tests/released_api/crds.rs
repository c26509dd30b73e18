//! `chandler-crds`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::sync::Arc;

use chandler_crds::journal::{self, ProvisionJournalSpec};
use chandler_crds::quantity::{self, QuantityError};
use chandler_crds::{
    CSIStorageCapacity, CapacityState, CapacityStatus, Cell, ClaimReference, Column, ColumnType,
    DataSource, LastError, Live, OperationStatus, OperationType, Phase, Provision,
    ProvisionJournal, ProvisionSpec, ProvisionStatus, Reason, RowSink, Scope, SegmentSpec,
    SegmentStatus, Served, Sinks, TopologySegment, VolumeOperation, VolumeOperationSpec, WorkQueue,
    WorkQueueSpec, WorkQueueStatus, format_age, format_size, text,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

all_fields! { ProvisionJournal { metadata: ObjectMeta, spec: ProvisionJournalSpec } }
all_fields! {
    CSIStorageCapacity {
        metadata: ObjectMeta,
        storage_class_name: String,
        node_topology: LabelSelector,
        capacity: Option<Quantity>,
        maximum_volume_size: Option<Quantity>,
        status: CapacityStatus,
    }
}
all_fields! {
    CapacityStatus {
        driver: String,
        reported: Option<Quantity>,
        reserved: Quantity,
        node_count: u32,
        state: CapacityState,
        stale_since: Option<Time>,
        last_error: Option<LastError>,
        polled: Live<Timestamp>,
    }
}
all_variants! { CapacityState { Fresh, Stale, Unknown } }
all_fields! {
    ProvisionJournalSpec {
        format_version: u32,
        driver: String,
        node: Option<String>,
        entries: Vec<serde_json::Value>,
        topologies: Vec<serde_json::Value>,
    }
}
all_variants! {
    Phase {
        WaitingForConsumer,
        Blocked,
        Queued,
        Provisioning,
        InProgress,
        Backoff,
        Provisioned,
    }
}
all_fields! { LastError { code: String, message: String, time: Time } }
all_fields! {
    OperationStatus {
        phase: Phase,
        reason: Reason,
        message: String,
        since: Time,
        attempts: u32,
        last_error: Option<LastError>,
        next_retry_time: Option<Time>,
        position: Live<u64>,
    }
}
all_fields! { Provision { metadata: ObjectMeta, spec: ProvisionSpec, status: ProvisionStatus } }
all_fields! {
    ProvisionSpec {
        driver: String,
        storage_class_name: String,
        size: Option<Quantity>,
        selected_node: Option<String>,
        volume_name: String,
        data_source: Option<DataSource>,
    }
}
all_fields! { DataSource { api_group: Option<String>, kind: String, name: String } }
all_fields! { ProvisionStatus { operation: OperationStatus, waiting_pods: Vec<String> } }
all_variants! { QuantityError { Malformed, Negative, TooLarge } }
all_fields! { TopologySegment { metadata: ObjectMeta, spec: SegmentSpec, status: SegmentStatus } }
all_fields! { SegmentSpec { driver: String, labels: BTreeMap<String, String> } }
all_fields! {
    SegmentStatus {
        node_count: u32,
        volume_count: u32,
        volume_bytes: Quantity,
        pending_claims: u32,
    }
}
all_variants! { Scope { Cluster, Namespaced } }
all_fields! {
    Column {
        name: &'static str,
        cell_type: ColumnType,
        description: &'static str,
        wide: bool,
    }
}
all_variants! { ColumnType { Name, Text, Integer } }
all_variants! { Cell { Text(String), Integer(u64) } }
all_fields! {
    Sinks {
        capacities: Arc<dyn RowSink<CSIStorageCapacity>>,
        provisions: Arc<dyn RowSink<Provision>>,
        operations: Arc<dyn RowSink<VolumeOperation>>,
        segments: Arc<dyn RowSink<TopologySegment>>,
        queues: Arc<dyn RowSink<WorkQueue>>,
    }
}
all_fields! {
    VolumeOperation {
        metadata: ObjectMeta,
        spec: VolumeOperationSpec,
        status: OperationStatus,
    }
}
all_fields! {
    VolumeOperationSpec {
        driver: String,
        operation_type: OperationType,
        volume_name: Option<String>,
        claim: Option<ClaimReference>,
        node_name: Option<String>,
    }
}
all_variants! { OperationType { Attach, Detach, Expand, Modify, Delete, Cleanup } }
all_fields! { ClaimReference { namespace: String, name: String } }
all_fields! { WorkQueue { metadata: ObjectMeta, spec: WorkQueueSpec, status: WorkQueueStatus } }
all_fields! { WorkQueueSpec { driver: String, queue: String, workers: u32 } }
all_fields! {
    WorkQueueStatus {
        queued: u32,
        in_flight: u32,
        backing_off: u32,
        blocked: u32,
        oldest_queued_time: Option<Time>,
    }
}

implements! {
    CSIStorageCapacity, CapacityStatus, LastError, OperationStatus, Provision, DataSource,
    ProvisionStatus, TopologySegment, SegmentSpec, SegmentStatus, VolumeOperation,
    VolumeOperationSpec, ClaimReference, WorkQueue, WorkQueueSpec:
        Clone + Debug + PartialEq + Serialize + DeserializeOwned + JsonSchema
}
implements! {
    CapacityState, Phase, OperationType:
        Copy + Debug + Ord + Hash + Serialize + DeserializeOwned + JsonSchema
}
implements! {
    ProvisionSpec, WorkQueueStatus:
        Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + JsonSchema
}
implements! { QuantityError: Copy + Eq + StdError }
implements! { Scope: Copy + Debug + Eq + Serialize }
implements! { Column: Copy + Debug }
implements! { ColumnType: Copy + Debug + Eq }
implements! { Cell: Clone + Debug + Eq + Serialize }
implements! { Sinks: Clone }
implements! { CSIStorageCapacity, Provision, TopologySegment, VolumeOperation, WorkQueue: Served }
implements! { ProvisionJournal: Clone + Debug + Serialize + DeserializeOwned + JsonSchema }
implements! { ProvisionJournal: kube::Resource<DynamicType = ()> + kube::CustomResourceExt }
implements! { Reason: Copy + Debug + Display + Ord + Hash + Serialize + DeserializeOwned + JsonSchema }
implements! { Live<u64>: Clone + Debug + Default + PartialEq + Send + Sync }
implements! { Cell: for<'a> From<&'a str> }

/// `Reason` is the one enum that may gain variants.
const _: &[Reason] = &[
    Reason::NoPod,
    Reason::AwaitingScheduler,
    Reason::NoCapacity,
    Reason::CapacityUnknown,
    Reason::NoSegment,
    Reason::AwaitingNode,
    Reason::NotHandedOver,
    Reason::ClassMissing,
    Reason::SecretMissing,
    Reason::SourceMissing,
    Reason::SourceNotReady,
    Reason::SourceNotGranted,
    Reason::SourceInvalid,
    Reason::AwaitingPopulator,
    Reason::AttributesMissing,
    Reason::NodeLacksDriver,
    Reason::InvalidClaim,
    Reason::InvalidClass,
    Reason::InvalidVolume,
    Reason::Unsupported,
    Reason::InTreeVolume,
    Reason::VolumeMissing,
    Reason::StillAttached,
    Reason::VolumeInUse,
    Reason::Infeasible,
    Reason::AwaitingWorker,
    Reason::CallingDriver,
    Reason::UpdatingCluster,
    Reason::DriverError,
    Reason::DriverUnavailable,
    Reason::BadDriverReply,
    Reason::ClusterError,
    Reason::InternalError,
    Reason::AwaitingTakeover,
    Reason::AwaitingJournal,
    Reason::AwaitingBinder,
    Reason::RetainedVolume,
    Reason::UnreadableJournal,
];
const _: &[Reason] = Reason::ALL;
const _: [fn(Reason) -> &'static str; 3] = [Reason::as_str, Reason::meaning, Reason::advice];

const _: fn(CapacityState) -> &'static str = CapacityState::as_str;
const _: fn(OperationType) -> &'static str = OperationType::as_str;
const _: fn(Phase) -> &'static str = Phase::as_str;
const _: fn(i64) -> String = format_size;
const _: fn(SignedDuration) -> String = format_age;
const _: fn() -> Vec<CustomResourceDefinition> = journal::definitions;
const _: fn(&str, ProvisionJournalSpec) -> journal::ProvisionJournal = ProvisionJournal::new;
const _: fn(&str) -> Result<i64, QuantityError> = quantity::parse;
const _: fn(i64) -> Quantity = quantity::from_bytes;
const _: fn(&str, usize) -> String = text::sanitize;
const _: fn(&str, usize) -> String = text::clip;

fn live<T>(read: impl Fn() -> Option<T> + Send + Sync + 'static) -> Option<T> {
    Live::<T>::new(read).get()
}

/// Fails to compile if either trait gains a required item or a supertrait.
#[derive(Clone, PartialEq, Serialize, JsonSchema)]
struct OwnKind;

impl Served for OwnKind {
    const KIND: &'static str = "";
    const PLURAL: &'static str = "";
    const SHORT_NAMES: &'static [&'static str] = &[];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &'static [Column] =
        &[Column::NAME, Column::AGE, Column::text("", ""), Column::integer("", "").wide()];
    const FIELDS: &'static [&'static str] = &[];

    fn metadata(&self) -> &ObjectMeta {
        unreachable!()
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        unreachable!()
    }

    fn field(&self, _: &str) -> Option<Cow<'_, str>> {
        unreachable!()
    }

    fn cells(&self, _: Timestamp) -> Vec<Cell> {
        unreachable!()
    }
}

impl<T> RowSink<T> for OwnKind {
    fn open(&self, _: u64, _: Vec<T>) {}
    fn put(&self, _: T) {}
    fn remove(&self, _: Option<&str>, _: &str) {}
    fn close(&self) {}
}
