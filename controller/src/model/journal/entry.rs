//! One journal entry. These types are a stored format: see `docs/reliability.md`.

use std::collections::BTreeMap;

use chandler_csi::volume_content_source::{SnapshotSource, Type, VolumeSource};
use chandler_csi::{CapacityRange, CreateVolumeRequest, VolumeContentSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::cache::capability::capability;
use crate::cache::topology::{Requirement, Segment};
use crate::cache::{AccessMode, ReclaimPolicy, SecretKind, Source, VolumeMode};
use crate::clients::cluster::{ObjectId, ObjectKey};

/// All that it takes to repeat a CreateVolume and write its PV, with the claim and the class gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Entry {
    pub volume_name: SmolStr,
    pub opened: MicroTime,
    pub claim: ObjectId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selected_node: Option<SmolStr>,
    /// The object whose finalizer the entry holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    pub request: StoredRequest,
    pub volume: VolumeTemplate,
    /// The handle of a volume that is being deleted. A successor waits for that call to end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discard: Option<SmolStr>,
    /// When the request was given up. From then on the entry only reports a possible leak.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub given_up: Option<MicroTime>,
    /// Stored apart, once for all the entries of an object that share it.
    #[serde(skip)]
    pub topology: Option<Requirement>,
}

/// The CreateVolume request, but for its name, its topology and its secret's values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StoredRequest {
    pub required_bytes: i64,
    /// One capability for each, by its number in the CSI specification.
    pub access_modes: Vec<i32>,
    pub volume_mode: VolumeMode,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub fs_type: SmolStr,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount_flags: Vec<SmolStr>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mutable_parameters: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
}

/// What the driver copies, by the driver's own ID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Snapshot(SmolStr),
    Volume(SmolStr),
}

/// What the PV takes from the claim and the class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeTemplate {
    pub storage_class_name: SmolStr,
    pub reclaim_policy: ReclaimPolicy,
    pub access_modes: Vec<AccessMode>,
    pub claim_resource_version: SmolStr,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attributes_class_name: Option<SmolStr>,
    /// Whether the PV is stored in the form of the driver's in-tree plugin.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_tree: bool,
    /// The provisioner's is also the request's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_refs: BTreeMap<SecretKind, ObjectKey>,
}

impl Entry {
    pub fn secret(&self) -> Option<&ObjectKey> {
        self.volume.secret_refs.get(&SecretKind::Provisioner)
    }

    /// Whether both ask for the same kind of volume for the same node, whatever places they offer.
    pub fn asks_like(&self, other: &Self) -> bool {
        self.request == other.request
            && self.secret() == other.secret()
            && self.selected_node == other.selected_node
    }

    /// Takes over from a fresh entry for the same claim what its class now says about the PV.
    pub fn follow_class(&mut self, fresh: Self) {
        if fresh.volume.reclaim_policy == ReclaimPolicy::Retain {
            self.volume.reclaim_policy = ReclaimPolicy::Retain;
        }
        if self.asks_like(&fresh) {
            self.volume.in_tree = fresh.volume.in_tree;
            self.volume.secret_refs = fresh.volume.secret_refs;
        }
    }

    /// The place that the request prefers.
    pub fn place(&self) -> Option<&Segment> {
        self.topology.as_ref()?.preferred().next()
    }

    pub fn to_csi(&self, secrets: BTreeMap<String, String>) -> CreateVolumeRequest {
        let request = &self.request;
        let content = request.content.as_ref().map(|content| match content {
            Content::Snapshot(id) => Type::Snapshot(SnapshotSource { snapshot_id: id.to_string() }),
            Content::Volume(id) => Type::Volume(VolumeSource { volume_id: id.to_string() }),
        });
        let capability =
            |&mode| capability(mode, request.volume_mode, &request.fs_type, &request.mount_flags);
        CreateVolumeRequest {
            name: self.volume_name.to_string(),
            capacity_range: Some(CapacityRange {
                required_bytes: request.required_bytes,
                limit_bytes: 0,
            }),
            volume_capabilities: request.access_modes.iter().map(capability).collect(),
            parameters: request.parameters.clone(),
            secrets,
            volume_content_source: content
                .map(|content| VolumeContentSource { r#type: Some(content) }),
            accessibility_requirements: self.topology.as_ref().map(Requirement::to_csi),
            mutable_parameters: request.mutable_parameters.clone(),
        }
    }
}
