//! The hub's records.

use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::text::sanitize;
use chandler_crds::{DRIVER_LABEL, DataSource};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use k8s_openapi::jiff::Timestamp;
use kube::core::Selector;
use smol_str::{SmolStr, format_smolstr};

use super::wire::{
    WireAnnotations, WireCapacity, WireClaim, WireClass, WireCsiDriver, WireCsiNode, WireEvent,
    WireNode, WirePod, WirePodVolume,
};
use super::{Cluster, Indexes, Observed, Table};
use crate::cache::topology::{Labels, Segment};
use crate::cache::{AccessMode, Binding, ClaimPhase, Intern, VolumeMode};
use crate::clients::cluster::{ObjectId, ObjectKey, Query, Resource, Uid};

const MAX_NAME: usize = 253;
const MAX_MESSAGE: usize = 1024;

/// A claim that is not bound.
#[derive(Debug, Default, PartialEq)]
pub struct Claim {
    pub uid: Uid,
    pub created: Timestamp,
    /// Empty if the claim asks for no class, and `None` if it leaves the choice to the cluster.
    pub class: Option<SmolStr>,
    /// Whom kube-controller-manager handed the claim to.
    pub provisioner: Option<SmolStr>,
    pub selected_node: Option<SmolStr>,
    pub volume: Option<SmolStr>,
    /// Whether kube-controller-manager has bound it, and has only its phase left to write.
    pub is_nearly_bound: bool,
    pub request: Option<i64>,
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub attributes_class: SmolStr,
    pub selector: Option<Selector>,
    pub source: Option<DataSource>,
}

#[derive(Debug, PartialEq)]
pub struct Class {
    pub provisioner: SmolStr,
    pub binding: Binding,
    pub is_default: bool,
}

#[derive(Debug, PartialEq)]
pub struct Pod {
    pub node: Option<SmolStr>,
    pub claims: Vec<ObjectKey>,
}

#[derive(Debug, PartialEq)]
pub struct Node {
    pub labels: Labels,
}

#[derive(Debug, PartialEq)]
pub struct CsiDriver {
    /// Whether the scheduler goes by its capacity objects.
    pub has_capacity: bool,
}

#[derive(Debug, PartialEq)]
pub struct CsiNode {
    drivers: Vec<SmolStr>,
}

/// A `storage.k8s.io` CSIStorageCapacity.
#[derive(Debug, PartialEq)]
pub struct NativeCapacity {
    pub created: Timestamp,
    pub driver: Option<SmolStr>,
    pub class: SmolStr,
    /// The selector's `matchLabels`.
    pub labels: Segment,
    /// The whole selector, in the rare case that it has expressions.
    pub selector: Option<Box<LabelSelector>>,
    pub capacity: Option<Quantity>,
    pub maximum: Option<Quantity>,
}

/// A warning event on a claim.
#[derive(Debug, PartialEq)]
pub struct ClaimWarning {
    pub claim: ObjectId,
    pub reason: String,
    pub message: String,
    pub time: Timestamp,
    /// Whether kube-controller-manager wrote it.
    pub is_binders: bool,
}

impl Class {
    pub fn is_in_tree(&self) -> bool {
        self.provisioner.starts_with("kubernetes.io/")
    }
}

impl Observed for Claim {
    type Wire = WireClaim;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.claims
    }

    fn query() -> Query {
        Query::all(Resource::CLAIMS)
    }

    fn fold(WireClaim { metadata, spec, status }: WireClaim) -> Option<Self> {
        let annotations = metadata.annotations;
        let source = spec.data_source.or(spec.data_source_ref);
        (status.phase != ClaimPhase::Bound).then(|| Self {
            created: time(metadata.creation_timestamp),
            uid: metadata.uid,
            class: annotations.beta_class.or(spec.storage_class_name).as_deref().map(name),
            provisioner: optional_name(annotations.provisioner.or(annotations.beta_provisioner)),
            selected_node: optional_name(annotations.selected_node),
            volume: optional_name(spec.volume_name),
            is_nearly_bound: annotations.bind_completed.is_some()
                && status.phase == ClaimPhase::Pending,
            request: spec.resources.requests.bytes(),
            access_modes: spec.access_modes,
            volume_mode: spec.volume_mode,
            attributes_class: spec.volume_attributes_class_name,
            selector: spec.selector.and_then(|selector| selector.try_into().ok()),
            source: source.map(|source| DataSource {
                api_group: optional_name(source.api_group.map(Into::into)).map(Into::into),
                kind: sanitize(&source.kind, MAX_NAME),
                name: sanitize(&source.name, MAX_NAME),
            }),
        })
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        let class = self.class.clone().unwrap_or_default();
        indexes.claims_by_class.set(class, key.clone(), is_present);
    }
}

impl Observed for Class {
    type Wire = WireClass;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.classes
    }

    fn query() -> Query {
        Query::all(Resource::CLASSES)
    }

    fn fold(wire: WireClass) -> Option<Self> {
        let WireAnnotations { default_class, beta_default_class, .. } = wire.metadata.annotations;
        Some(Self {
            provisioner: name(&wire.provisioner),
            binding: wire.volume_binding_mode,
            is_default: default_class == "true" || beta_default_class == "true",
        })
    }
}

impl Observed for Node {
    type Wire = WireNode;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.nodes
    }

    fn query() -> Query {
        Query { metadata_only: true, ..Query::all(Resource::NODES) }
    }

    fn fold(wire: WireNode) -> Option<Self> {
        Some(Self { labels: shared_labels(&wire.metadata.labels) })
    }
}

impl Observed for CsiDriver {
    type Wire = WireCsiDriver;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.csi_drivers
    }

    fn query() -> Query {
        Query::all(Resource::CSI_DRIVERS)
    }

    fn fold(wire: WireCsiDriver) -> Option<Self> {
        Some(Self { has_capacity: wire.spec.storage_capacity })
    }
}

impl Observed for CsiNode {
    type Wire = WireCsiNode;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.csi_nodes
    }

    fn query() -> Query {
        Query::all(Resource::CSI_NODES)
    }

    fn fold(wire: WireCsiNode) -> Option<Self> {
        let drivers = wire.spec.drivers.iter().flatten().map(|driver| name(&driver.name));
        Some(Self { drivers: drivers.collect() })
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        for driver in &self.drivers {
            indexes.nodes_by_driver.set(driver.clone(), key.name.clone(), is_present);
        }
    }
}

impl Observed for NativeCapacity {
    type Wire = WireCapacity;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.capacities
    }

    fn query() -> Query {
        Query::all(Resource::CAPACITIES)
    }

    /// An object with no topology is for no node.
    fn fold(wire: WireCapacity) -> Option<Self> {
        let selector = wire.node_topology?;
        let has_expressions = selector.match_expressions.iter().flatten().next().is_some();
        Some(Self {
            created: time(wire.metadata.creation_timestamp),
            driver: wire.metadata.labels.get(DRIVER_LABEL).map(|driver| name(driver)),
            class: name(&wire.storage_class_name),
            labels: selector.match_labels.as_ref().map(shared_labels).unwrap_or_default(),
            selector: has_expressions.then(|| Box::new(selector)),
            capacity: wire.capacity,
            maximum: wire.maximum_volume_size,
        })
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        indexes.capacities_by_labels.set(self.labels.clone(), key.clone(), is_present);
    }
}

impl Observed for ClaimWarning {
    type Wire = WireEvent;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.warnings
    }

    fn query() -> Query {
        let fields = "involvedObject.kind=PersistentVolumeClaim,type=Warning";
        Query { fields: Some(fields.to_owned()), ..Query::all(Resource::EVENTS) }
    }

    fn fold(wire: WireEvent) -> Option<Self> {
        let repeated = wire.series.and_then(|series| series.last_observed_time);
        Some(Self {
            // An event in one namespace must not speak for a claim in another.
            claim: wire
                .involved_object
                .filter(|claim| claim.key.namespace == wire.metadata.namespace)?,
            reason: sanitize(&wire.reason, MAX_NAME),
            message: sanitize(&wire.message, MAX_MESSAGE),
            time: time(repeated.or(wire.last_timestamp).or(wire.metadata.creation_timestamp)),
            is_binders: wire.source.component == "persistentvolume-controller",
        })
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        indexes.warnings_by_claim.set(self.claim.key.clone(), key.clone(), is_present);
    }
}

impl Observed for Pod {
    type Wire = WirePod;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.pods
    }

    fn query() -> Query {
        Query { fields: Some("status.phase=Pending".to_owned()), ..Query::all(Resource::PODS) }
    }

    fn fold(wire: WirePod) -> Option<Self> {
        let WirePod { metadata, spec } = wire;
        let name = |volume: WirePodVolume| match (volume.persistent_volume_claim, volume.ephemeral)
        {
            (Some(source), _) => Some(source.claim_name),
            (None, ephemeral) => {
                ephemeral.map(|_| format_smolstr!("{}-{}", metadata.name, volume.name))
            }
        };
        let names: BTreeSet<_> = spec.volumes.into_iter().filter_map(name).collect();
        let claims =
            names.iter().map(|name| ObjectKey::new(metadata.namespace.clone(), name.clone()));
        (!names.is_empty())
            .then(|| Self { node: optional_name(spec.node_name), claims: claims.collect() })
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        for claim in &self.claims {
            indexes.pods_by_claim.set(claim.clone(), key.name.clone(), is_present);
        }
    }
}

/// An annotation can hold anything.
pub(super) fn name(text: &str) -> SmolStr {
    SmolStr::from(sanitize(text, MAX_NAME)).interned()
}

fn optional_name(text: Option<SmolStr>) -> Option<SmolStr> {
    text.as_deref().filter(|text| !text.is_empty()).map(name)
}

fn time(time: Option<Time>) -> Timestamp {
    time.map(|time| time.0).unwrap_or_default()
}

/// Thousands of nodes repeat the same keys, and most values.
pub fn shared_labels(labels: &BTreeMap<String, String>) -> Segment {
    let shared = |text: &String| SmolStr::from(text).interned();
    labels.iter().map(|(key, value)| (shared(key), shared(value))).collect()
}
