//! The fields that the hub reads of kube-apiserver's objects.

use std::collections::BTreeMap;

use chandler_crds::{DataSource, quantity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use serde::Deserialize;
use serde::de::IgnoredAny;
use smol_str::SmolStr;

use super::Wire;
use crate::cache::{AccessMode, Binding, ClaimPhase, VolumeMode, WireAffinity};
use crate::clients::cluster::{Listed, ObjectId, ObjectKey, Uid};

/// Declares whole objects, each with its metadata.
macro_rules! objects {
    ($($wire:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $wire {
            pub metadata: WireMeta,
            $(pub $field: $type,)*
        }

        impl Listed for $wire {
            fn resource_version(&self) -> &str {
                &self.metadata.resource_version
            }
        }

        impl Wire for $wire {
            fn key(&self) -> ObjectKey {
                ObjectKey::new(self.metadata.namespace.clone(), self.metadata.name.clone())
            }
        }
    )*};
}

objects! {
    WireClaim { spec: WireClaimSpec, status: WireStatus<ClaimPhase> }
    WireVolume { spec: WireVolumeSpec, status: WireStatus<SmolStr> }
    WireClass { provisioner: SmolStr, volume_binding_mode: Binding }
    WireNode {}
    WireCsiDriver { spec: WireDriverSpec }
    WireCsiNode { spec: WireCsiNodeSpec }
    WireCapacity {
        storage_class_name: SmolStr,
        node_topology: Option<LabelSelector>,
        capacity: Option<Quantity>,
        maximum_volume_size: Option<Quantity>,
    }
    WireEvent {
        involved_object: Option<ObjectId>,
        reason: String,
        message: String,
        source: WireEventSource,
        series: Option<WireSeries>,
        last_timestamp: Option<Time>,
    }
    WirePod { spec: WirePodSpec }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireMeta {
    pub namespace: SmolStr,
    pub name: SmolStr,
    pub uid: Uid,
    pub resource_version: SmolStr,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
    pub labels: BTreeMap<String, String>,
    pub annotations: WireAnnotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireAnnotations {
    #[serde(rename = "volume.beta.kubernetes.io/storage-class")]
    pub beta_class: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/storage-provisioner")]
    pub provisioner: Option<SmolStr>,
    #[serde(rename = "volume.beta.kubernetes.io/storage-provisioner")]
    pub beta_provisioner: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/selected-node")]
    pub selected_node: Option<SmolStr>,
    #[serde(rename = "pv.kubernetes.io/bind-completed")]
    pub bind_completed: Option<SmolStr>,
    #[serde(rename = "storageclass.kubernetes.io/is-default-class")]
    pub default_class: SmolStr,
    #[serde(rename = "storageclass.beta.kubernetes.io/is-default-class")]
    pub beta_default_class: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireStatus<Phase: Default> {
    pub phase: Phase,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireClaimSpec {
    pub access_modes: Vec<AccessMode>,
    pub selector: Option<LabelSelector>,
    pub resources: WireResources,
    pub volume_name: Option<SmolStr>,
    pub storage_class_name: Option<SmolStr>,
    pub volume_mode: VolumeMode,
    pub volume_attributes_class_name: SmolStr,
    pub data_source: Option<DataSource>,
    pub data_source_ref: Option<DataSource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireVolumeSpec {
    pub access_modes: Vec<AccessMode>,
    pub capacity: WireStorage,
    pub claim_ref: Option<ObjectId>,
    pub csi: Option<WireCsi>,
    pub node_affinity: WireAffinity,
    pub storage_class_name: SmolStr,
    pub volume_mode: VolumeMode,
    pub volume_attributes_class_name: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireCsi {
    pub driver: SmolStr,
    pub volume_attributes: WireAttributes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireAttributes {
    #[serde(rename = "storage.kubernetes.io/csiProvisionerIdentity")]
    pub identity: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireResources {
    pub requests: WireStorage,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireStorage {
    pub storage: SmolStr,
}

impl WireStorage {
    pub fn bytes(&self) -> Option<i64> {
        quantity::parse(&self.storage).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireDriverSpec {
    pub storage_capacity: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireCsiNodeSpec {
    pub drivers: Option<Vec<WireRegistration>>,
}

#[derive(Deserialize)]
pub struct WireRegistration {
    pub name: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireEventSource {
    pub component: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireSeries {
    pub last_observed_time: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePodSpec {
    pub node_name: Option<SmolStr>,
    pub volumes: Vec<WirePodVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePodVolume {
    pub name: SmolStr,
    pub persistent_volume_claim: Option<WirePodClaim>,
    pub ephemeral: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WirePodClaim {
    pub claim_name: SmolStr,
}
