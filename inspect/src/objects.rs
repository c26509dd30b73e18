//! The fields that a story reads from the cluster's own objects.
//!
//! k8s-openapi's types would put a decoder for every field of a pod into the sidecar's binary.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

/// Declares structs whose fields may all be absent.
macro_rules! objects {
    ($($name:ident { $($(#[$meta:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$meta])* pub $field: $type),* }
    )*};
}

objects! {
    Named { metadata: Meta }
    Meta {
        name: String,
        uid: String,
        resource_version: String,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        owner_references: Vec<Owner>,
    }
    Owner { uid: String }
    Condition {
        r#type: String,
        status: String,
        reason: String,
        message: String,
        last_transition_time: Option<Time>,
    }
    Failure { message: String }

    StatefulSet { metadata: Meta, spec: SetSpec }
    SetSpec { replicas: usize, selector: LabelSelector }

    Pod { metadata: Meta, spec: PodSpec, status: PodStatus }
    PodSpec { node_name: Option<String>, volumes: Vec<PodVolume> }
    PodVolume {
        name: String,
        persistent_volume_claim: Option<ClaimSource>,
        ephemeral: Option<Named>,
    }
    ClaimSource { claim_name: String }
    PodStatus {
        phase: PodPhase,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<Container>,
        container_statuses: Vec<Container>,
    }
    Container { state: ContainerState }
    ContainerState { waiting: Option<ContainerWait> }
    ContainerWait { reason: String }

    Claim { metadata: Meta, spec: ClaimSpec, status: ClaimStatus }
    ClaimSpec {
        storage_class_name: Option<String>,
        volume_attributes_class_name: Option<String>,
        volume_name: String,
        resources: Resources,
        data_source: Option<DataSource>,
    }
    Resources { requests: Size }
    Size { storage: String }
    DataSource { kind: String, name: String }
    ClaimStatus {
        phase: ClaimPhase,
        capacity: Size,
        conditions: Vec<Condition>,
        current_volume_attributes_class_name: Option<String>,
    }

    Volume { spec: VolumeSpec }
    VolumeSpec { csi: Option<CsiSource> }
    CsiSource { driver: String, volume_handle: String }
    Driver { spec: DriverSpec }
    DriverSpec { attach_required: Option<bool> }
    Attachment { metadata: Meta, status: AttachmentStatus }
    AttachmentStatus { attached: bool, attach_error: Option<Failure> }

    Snapshot { metadata: Meta, spec: SnapshotSpec, status: SnapshotStatus }
    SnapshotSpec { source: SnapshotSource, volume_snapshot_class_name: Option<String> }
    SnapshotSource { persistent_volume_claim_name: Option<String> }
    SnapshotStatus {
        bound_volume_snapshot_content_name: Option<String>,
        creation_time: Option<Time>,
        ready_to_use: bool,
        error: Option<Failure>,
    }

    Event {
        metadata: Meta,
        r#type: EventType,
        reason: String,
        message: String,
        last_timestamp: Option<Time>,
        event_time: Option<MicroTime>,
        series: Option<Series>,
    }
    Series { last_observed_time: Option<MicroTime> }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PodPhase {
    Running,
    Succeeded,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ClaimPhase {
    Bound,
    Lost,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum EventType {
    Warning,
    #[default]
    #[serde(other)]
    Normal,
}

/// The condition of this type, if it is true.
pub fn holding<'a>(conditions: &'a [Condition], r#type: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == r#type && condition.status == "True")
}

impl Pod {
    /// The names of its claims, with those of its ephemeral volumes.
    pub fn claims(&self) -> Vec<String> {
        let claim_of = |volume: &PodVolume| match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => {
                volume.ephemeral.as_ref().map(|_| format!("{}-{}", self.metadata.name, volume.name))
            }
        };
        self.spec.volumes.iter().filter_map(claim_of).collect()
    }

    pub fn uses(&self, claim: &str) -> bool {
        self.claims().iter().any(|name| name == claim)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// The kubelet pulls no image and starts no container before all volumes are mounted.
    pub fn has_mounted(&self) -> bool {
        let status = &self.status;
        let mut containers =
            status.init_container_statuses.iter().chain(&status.container_statuses);
        status.phase == PodPhase::Running
            || holding(&status.conditions, "PodReadyToStartContainers").is_some()
            || containers.any(|container| match &container.state.waiting {
                Some(wait) => !["ContainerCreating", "PodInitializing"].contains(&&*wait.reason),
                None => true,
            })
    }
}

impl Event {
    /// When it last happened. Each of the two event APIs has fields of its own for that.
    pub fn time(&self) -> Option<Timestamp> {
        let repeated = self.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
        let precise = repeated.or(self.event_time.as_ref()).map(|time| time.0);
        precise.max(self.last_timestamp.as_ref().map(|time| time.0))
    }

    /// Sorts events from old to new. Most of their times are whole seconds.
    pub fn order(&self) -> (Option<i64>, Option<u128>) {
        (self.time().map(Timestamp::as_second), self.metadata.resource_version.parse().ok())
    }
}
