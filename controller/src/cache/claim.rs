//! PersistentVolumeClaims.

use std::sync::Arc;

use chandler_crds::quantity::{self, QuantityError};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::intern::{Intern, share_text};
use super::meta::{Storage, WireMeta, non_empty, wire};
use super::settings::Settings;
use super::{
    AccessMode, Cache, Finalizer, Meta, Owner, Record, Refusal, Source, SourceKind, VolumeMode,
};
use crate::base::part::Part;
use crate::clients::cluster::{ObjectKey, Resource};

/// A claim of any driver, since its class may not exist yet.
#[derive(Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    pub phase: ClaimPhase,
    pub class: Option<SmolStr>,
    /// Whom kube-controller-manager handed the claim to, once it has.
    pub provisioner: Option<Owner>,
    /// Whether it has handed the expansion of an in-tree volume to this driver.
    pub names_us_as_resizer: bool,
    pub selected_node: Option<SmolStr>,
    /// The PV that it is bound to.
    pub volume: Option<SmolStr>,
    pub request: Result<i64, QuantityError>,
    pub capacity: Option<i64>,
    pub access_modes: Arc<[AccessMode]>,
    pub volume_mode: VolumeMode,
    pub has_selector: bool,
    pub source: Option<Box<Source>>,
    /// Whether the source is given with a namespace, which takes a feature gate.
    pub source_has_namespace: bool,
    /// In per-node mode, why an instance last handed the unbound claim back.
    pub refusal: Option<Box<Refusal>>,
    /// Absent for the many claims that were never expanded or modified.
    changes: Option<Box<Changes>>,
}

/// The state of a claim's expansion and modification.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub allocated: Option<i64>,
    pub resize: Option<ResizeStatus>,
    pub wanted_attributes: Option<SmolStr>,
    pub current_attributes: Option<SmolStr>,
    pub modify: Option<ModifyState>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ClaimPhase {
    #[default]
    Pending,
    Bound,
    #[serde(other)]
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ResizeStatus {
    ControllerResizeInProgress,
    ControllerResizeInfeasible,
    NodeResizePending,
    NodeResizeInProgress,
    /// Kubernetes 1.30 calls it `NodeResizeFailed`.
    #[serde(alias = "NodeResizeFailed")]
    NodeResizeInfeasible,
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ModifyState {
    pub status: ModifyStatus,
    #[serde(default, rename = "targetVolumeAttributesClassName")]
    pub target: SmolStr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModifyStatus {
    Pending,
    InProgress,
    Infeasible,
    #[serde(other)]
    Unrecognised,
}

/// One of a claim's conditions.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Condition {
    #[serde(rename = "type")]
    pub condition_type: ConditionType,
    #[serde(default)]
    pub status: SmolStr,
    pub reason: Option<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionType {
    Resizing,
    FileSystemResizePending,
    ControllerResizeError,
    NodeResizeError,
    ModifyingVolume,
    ModifyVolumeError,
    #[serde(other)]
    Other,
}

impl Claim {
    pub fn changes(&self) -> &Changes {
        static NONE: Changes = Changes {
            allocated: None,
            resize: None,
            wanted_attributes: None,
            current_attributes: None,
            modify: None,
            conditions: Vec::new(),
        };
        self.changes.as_deref().unwrap_or(&NONE)
    }

    pub fn condition(&self, condition_type: ConditionType) -> Option<&Condition> {
        self.changes()
            .conditions
            .iter()
            .find(|condition| condition.condition_type == condition_type)
    }
}

impl Record for Claim {
    const RESOURCE: Resource = Resource::CLAIMS;
    type Wire = WireClaim;

    fn fold(WireClaim { metadata, spec, status }: WireClaim, settings: &Settings) -> Self {
        let meta = metadata.fold(settings);
        let annotations = metadata.annotations;
        let source = spec.data_source.or(spec.data_source_ref);
        let changes = Changes {
            allocated: status.allocated_resources.bytes(),
            resize: status.allocated_resource_statuses.storage,
            wanted_attributes: non_empty(spec.volume_attributes_class_name),
            current_attributes: non_empty(status.current_volume_attributes_class_name),
            modify: status.modify_volume_status,
            conditions: status
                .conditions
                .into_iter()
                .filter(|c| c.condition_type != ConditionType::Other)
                .collect(),
        };
        let volume = non_empty(spec.volume_name);
        let refusal = annotations.refusal.filter(|_| settings.node.is_some() && volume.is_none());
        let provisioner = annotations.provisioner.or(annotations.beta_provisioner);
        let provisioner = match provisioner.map(|name| Owner::of(&name, settings)) {
            // The claim was handed to the plugin before the cluster began to migrate it.
            Some(Owner::InTree) if annotations.migrated_to.as_ref() == Some(&settings.driver) => {
                Some(Owner::Us)
            }
            other => other,
        };
        Self {
            refusal: refusal.and_then(|text| Refusal::parse(&text)).map(Box::new),
            phase: status.phase,
            class: non_empty(annotations.beta_class.or(spec.storage_class_name)).interned(),
            provisioner,
            names_us_as_resizer: annotations.resizer.as_ref() == Some(&settings.driver),
            selected_node: non_empty(annotations.selected_node.or(annotations.alpha_selected_node))
                .interned(),
            volume,
            request: requested_bytes(&spec.resources.requests.storage.unwrap_or_default()),
            capacity: status.capacity.bytes(),
            access_modes: spec.access_modes.interned(),
            volume_mode: spec.volume_mode,
            has_selector: spec.selector.is_some(),
            source_has_namespace: source
                .as_ref()
                .is_some_and(|source| !source.namespace.is_empty()),
            source: source.map(|source| Box::new(source.fold(meta.key()))),
            changes: (changes != Changes::default()).then(|| Box::new(changes)),
            meta,
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn share_names(&mut self, cache: &Cache) {
        let Some(name) = &mut self.volume else { return };
        let Some(volume) = cache.volumes.named(name) else { return };
        share_text(name, volume.meta.name());
        if let Some(claim) = &volume.claim {
            share_text(&mut self.meta.id.key.name, &claim.key.name);
        }
    }

    fn is_wanted(&self, settings: &Settings) -> bool {
        let Some(local) = &settings.node else { return true };
        // A source's finalizer is held for claims on any node.
        let takes_part_in_copy = self.meta.has(Finalizer::CloneSource)
            || (self.source.is_some() && self.volume.is_none());
        takes_part_in_copy
            || match (&self.selected_node, self.provisioner) {
                (Some(node), _) => *node == local.name,
                (None, Some(owner)) => owner == Owner::Us,
                // Only the resizer has a use for a claim of a static PV.
                (None, None) if self.volume.is_some() => settings.runs(Part::Resizer),
                // The scheduler may be about to select this node for it, with its pod's others.
                (None, None) => settings.admits_pods(),
            }
    }
}

/// kube-apiserver caps a binary quantity at 2^63-1, so that value stands for any larger one.
fn requested_bytes(text: &str) -> Result<i64, QuantityError> {
    quantity::parse(text)
        .and_then(|bytes| if bytes == i64::MAX { Err(QuantityError::TooLarge) } else { Ok(bytes) })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireClaim {
    metadata: WireMeta,
    spec: WireSpec,
    status: WireStatus,
}
wire!(WireClaim);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    access_modes: Arc<[AccessMode]>,
    selector: Option<IgnoredAny>,
    resources: WireResources,
    volume_name: Option<SmolStr>,
    storage_class_name: Option<SmolStr>,
    volume_mode: VolumeMode,
    data_source: Option<WireSource>,
    data_source_ref: Option<WireSource>,
    volume_attributes_class_name: Option<SmolStr>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireResources {
    requests: Storage,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSource {
    api_group: Option<SmolStr>,
    kind: SmolStr,
    name: SmolStr,
    namespace: SmolStr,
}

impl WireSource {
    fn fold(self, claim: &ObjectKey) -> Source {
        let namespace = non_empty(Some(self.namespace)).unwrap_or_else(|| claim.namespace.clone());
        Source {
            kind: SourceKind::new(self.api_group.unwrap_or_default(), self.kind),
            key: ObjectKey::new(namespace, self.name),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    phase: ClaimPhase,
    capacity: Storage,
    conditions: Vec<Condition>,
    allocated_resources: Storage,
    allocated_resource_statuses: Storage<ResizeStatus>,
    current_volume_attributes_class_name: Option<SmolStr>,
    modify_volume_status: Option<ModifyState>,
}
