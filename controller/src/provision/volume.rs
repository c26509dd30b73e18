//! Checks the driver's reply, and writes it out as a PersistentVolume.

use std::collections::BTreeMap;

use chandler_crds::{Reason, quantity};
use prost::Message;
use serde_json::{Value, json};

use super::SecretKind;
use crate::cache::{ReclaimPolicy, VolumeMode};
use crate::cluster::{ApiError, Refusal, Resource};
use crate::journal::Entry;
use crate::names;
use crate::queue::Failure;
use crate::settings::Settings;

const SECRET_FIELDS: [(SecretKind, &str); 5] = [
    (SecretKind::ControllerPublish, "controllerPublishSecretRef"),
    (SecretKind::NodeStage, "nodeStageSecretRef"),
    (SecretKind::NodePublish, "nodePublishSecretRef"),
    (SecretKind::ControllerExpand, "controllerExpandSecretRef"),
    (SecretKind::NodeExpand, "nodeExpandSecretRef"),
];

/// etcd stores no larger object.
const MAX_REPLY_BYTES: usize = 3 << 19;

/// What makes a volume unfit for its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    TooSmall,
    NotCopied,
    /// The reply does not fit in a PV.
    TooLarge,
}

impl Fault {
    /// A size of 0 means unknown.
    pub fn of(entry: &Entry, volume: &chandler_csi::Volume) -> Option<Self> {
        if volume.capacity_bytes != 0 && volume.capacity_bytes < entry.request.required_bytes {
            Some(Self::TooSmall)
        } else if entry.request.content.is_some() && volume.content_source.is_none() {
            Some(Self::NotCopied)
        } else if volume.encoded_len() > MAX_REPLY_BYTES {
            Some(Self::TooLarge)
        } else {
            None
        }
    }

    /// Names the reply's field.
    pub fn describe(self, entry: &Entry, volume: &chandler_csi::Volume) -> String {
        let (size, required) = (volume.capacity_bytes, entry.request.required_bytes);
        match self {
            Self::TooSmall => format!(
                "the reply to CreateVolume has capacity_bytes {size}, and {required} were required"
            ),
            Self::NotCopied => {
                "the reply to CreateVolume has no content_source, so the volume may be empty"
                    .to_owned()
            }
            Self::TooLarge => format!(
                "the reply to CreateVolume takes {} bytes with its volume_context, which no PersistentVolume can hold",
                volume.encoded_len()
            ),
        }
    }
}

/// Why a PV could not be written. No right mends a field that came from the driver.
pub(super) fn refusal(error: ApiError) -> Failure {
    const FROM_REPLY: [&str; 4] =
        ["spec.nodeAffinity", "spec.csi.volumeHandle", "spec.csi.volumeAttributes", "too large"];
    let text = error.to_string();
    if error.refusal != Refusal::Forbidden && FROM_REPLY.iter().any(|field| text.contains(field)) {
        let message = format!("the reply to CreateVolume makes no valid PersistentVolume: {text}");
        return Failure::new(Reason::BadDriverReply, message);
    }
    error.into()
}

/// The PV to create. With `kept_because`, its policy is Retain whatever the class says.
pub(super) fn object(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
    kept_because: Option<&str>,
) -> Value {
    let (request, template) = (&entry.request, &entry.volume);
    let size =
        if volume.capacity_bytes > 0 { volume.capacity_bytes } else { request.required_bytes };
    // kube-apiserver reads null and empty values as unset.
    json!({
        "apiVersion": Resource::VOLUMES.api_version,
        "kind": Resource::VOLUMES.kind,
        "metadata": {
            "name": entry.volume_name,
            "annotations": annotations(settings, entry, kept_because),
            "finalizers": [names::VOLUME_FINALIZER],
        },
        "spec": {
            "accessModes": template.access_modes,
            "volumeMode": request.volume_mode,
            "capacity": { "storage": quantity::from_bytes(size) },
            "claimRef": {
                "apiVersion": Resource::CLAIMS.api_version,
                "kind": Resource::CLAIMS.kind,
                "namespace": entry.claim.key.namespace,
                "name": entry.claim.key.name,
                "uid": entry.claim.uid,
                "resourceVersion": template.claim_resource_version,
            },
            "storageClassName": template.storage_class_name,
            "volumeAttributesClassName": template.attributes_class_name,
            "persistentVolumeReclaimPolicy": kept_because.map_or(template.reclaim_policy, |_| ReclaimPolicy::Retain),
            "mountOptions": request.mount_flags,
            "csi": csi_source(settings, entry, volume),
            "nodeAffinity": node_affinity(volume).filter(|_| settings.uses_topology()),
        },
    })
}

fn annotations<'a>(
    settings: &'a Settings,
    entry: &'a Entry,
    kept_because: Option<&'a str>,
) -> BTreeMap<&'static str, &'a str> {
    let deletion = entry.secret();
    let mut annotations = BTreeMap::from([
        (names::PROVISIONED_BY, settings.driver.as_str()),
        (names::DELETION_SECRET_NAME, deletion.map_or("", |secret| &secret.name)),
        (names::DELETION_SECRET_NAMESPACE, deletion.map_or("", |secret| &secret.namespace)),
    ]);
    if let Some(secret) = entry.volume.secret_refs.get(&SecretKind::ControllerModify) {
        annotations.extend([
            (names::MODIFY_SECRET_NAME, secret.name.as_str()),
            (names::MODIFY_SECRET_NAMESPACE, &secret.namespace),
        ]);
    }
    annotations.extend(kept_because.map(|why| (names::RECOVERED, why)));
    annotations
}

fn csi_source(settings: &Settings, entry: &Entry, volume: &chandler_csi::Volume) -> Value {
    let mut attributes = BTreeMap::from([(names::IDENTITY_ATTRIBUTE, settings.identity.as_str())]);
    attributes
        .extend(volume.volume_context.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    let mut source = json!({
        "driver": settings.driver,
        "volumeHandle": volume.volume_id,
        "volumeAttributes": attributes,
        "readOnly": entry.volume.read_only,
        "fsType": (entry.request.volume_mode == VolumeMode::Filesystem).then_some(&entry.request.fs_type),
    });
    for (kind, field) in SECRET_FIELDS {
        if let Some(secret) = entry.volume.secret_refs.get(&kind) {
            source[field] = json!(secret);
        }
    }
    source
}

fn node_affinity(volume: &chandler_csi::Volume) -> Option<Value> {
    let term = |topology: &chandler_csi::Topology| {
        let expressions = topology
            .segments
            .iter()
            .map(|(key, value)| json!({ "key": key, "operator": "In", "values": [value] }));
        json!({ "matchExpressions": expressions.collect::<Value>() })
    };
    let terms: Vec<_> = volume
        .accessible_topology
        .iter()
        .filter(|topology| !topology.segments.is_empty())
        .map(term)
        .collect();
    (!terms.is_empty()).then(|| json!({ "required": { "nodeSelectorTerms": terms } }))
}
