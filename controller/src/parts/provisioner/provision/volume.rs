//! Checks the driver's reply, and writes it out as a PersistentVolume.

use std::collections::BTreeMap;

use chandler_crds::{Reason, quantity};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    ObjectReference, PersistentVolume, PersistentVolumeSpec, SecretReference, VolumeNodeAffinity,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use prost::Message;
use serde::Deserialize;
use smol_str::SmolStr;

use crate::base::in_tree::InTreePlugin;
use crate::base::names;
use crate::cache::settings::Settings;
use crate::cache::{ReclaimPolicy, Record, SecretKind, Volume, VolumeMode, WireVolume, in_tree};
use crate::clients::cluster::{ApiError, ErrorKind, Resource};
use crate::model::journal::Entry;
use crate::model::queue::Failure;

/// etcd stores no larger object.
const MAX_REPLY_BYTES: usize = 3 << 19;

/// What makes a volume unfit for its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    TooSmall,
    NotCopied,
    /// The reply does not fit in a PV.
    TooLarge,
    /// The reply has no in-tree form, for this reason.
    Untranslatable(&'static str),
}

impl Fault {
    /// A size of 0 means unknown.
    pub fn of(settings: &Settings, entry: &Entry, volume: &chandler_csi::Volume) -> Option<Self> {
        if volume.capacity_bytes != 0 && volume.capacity_bytes < entry.request.required_bytes {
            Some(Self::TooSmall)
        } else if entry.request.content.is_some() && volume.content_source.is_none() {
            Some(Self::NotCopied)
        } else if volume.encoded_len() > MAX_REPLY_BYTES {
            Some(Self::TooLarge)
        } else {
            in_tree_object(settings, entry, volume, None)?.err().map(Self::Untranslatable)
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
            Self::Untranslatable(why) => {
                format!("the reply to CreateVolume makes no in-tree PersistentVolume: {why}")
            }
        }
    }
}

/// Why a PV could not be written. If the field at fault came from the driver, the driver is blamed.
pub(super) fn refusal(error: ApiError) -> Failure {
    const FROM_REPLY: [&str; 5] = [
        "metadata.labels: Invalid",
        "spec.nodeAffinity",
        "spec.csi.volumeHandle",
        "spec.csi.volumeAttributes",
        "too large",
    ];
    let text = error.to_string();
    let names_source =
        |plugin: InTreePlugin| text.contains(&format!("spec.{}.", plugin.source_field()));
    let is_from_reply = FROM_REPLY.iter().any(|field| text.contains(field))
        || InTreePlugin::ALL.into_iter().any(names_source);
    if error.kind != ErrorKind::Forbidden && is_from_reply {
        let message = format!("the reply to CreateVolume makes no valid PersistentVolume: {text}");
        return Failure::new(Reason::BadDriverReply, message);
    }
    error.into()
}

/// The PV to create. With `kept_because`, its policy is Retain whatever the class says.
///
/// An untranslatable reply gets a PV only once its claim is gone. That PV is in CSI form, in which
/// the volume can still be reclaimed.
pub(super) fn object(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
    kept_because: Option<&str>,
) -> PersistentVolume {
    match in_tree_object(settings, entry, volume, kept_because) {
        Some(Ok(translated)) => translated,
        _ => csi_object(settings, entry, volume, kept_because),
    }
}

/// The handle that the cache will show for the PV. That of an in-tree PV can differ from the reply's.
pub(super) fn cached_handle(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
) -> SmolStr {
    let translated = || {
        let object = in_tree_object(settings, entry, volume, None)?.ok()?;
        let wire = WireVolume::deserialize(serde_json::to_value(object).ok()?).ok()?;
        Some(Volume::fold(wire, settings).csi?.handle)
    };
    translated().unwrap_or_else(|| volume.volume_id.as_str().into())
}

/// `None` unless the entry's class is in-tree.
fn in_tree_object(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
    kept_because: Option<&str>,
) -> Option<Result<PersistentVolume, &'static str>> {
    let plugin = settings.in_tree.filter(|_| entry.volume.in_tree)?;
    Some(in_tree::translate_back(plugin, csi_object(settings, entry, volume, kept_because)))
}

fn csi_object(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
    kept_because: Option<&str>,
) -> PersistentVolume {
    let (request, template) = (&entry.request, &entry.volume);
    let size =
        if volume.capacity_bytes > 0 { volume.capacity_bytes } else { request.required_bytes };
    let policy =
        if kept_because.is_some() { ReclaimPolicy::Retain } else { template.reclaim_policy };
    let metadata = ObjectMeta {
        name: Some(entry.volume_name.to_string()),
        annotations: Some(annotations(settings, entry, kept_because)),
        finalizers: Some(vec![names::VOLUME_FINALIZER.to_owned()]),
        ..ObjectMeta::default()
    };
    let claim = ObjectReference {
        api_version: Some(Resource::CLAIMS.api_version.to_owned()),
        kind: Some(Resource::CLAIMS.kind.to_owned()),
        namespace: Some(entry.claim.key.namespace.to_string()),
        name: Some(entry.claim.key.name.to_string()),
        uid: Some(entry.claim.uid.to_string()),
        resource_version: Some(template.claim_resource_version.to_string()),
        field_path: None,
    };
    let spec = PersistentVolumeSpec {
        access_modes: Some(template.access_modes.iter().map(api_name).collect()),
        volume_mode: Some(api_name(request.volume_mode)),
        capacity: Some([("storage".to_owned(), quantity::from_bytes(size))].into()),
        claim_ref: Some(claim),
        storage_class_name: Some(template.storage_class_name.to_string()),
        volume_attributes_class_name: template
            .attributes_class_name
            .as_ref()
            .map(ToString::to_string),
        persistent_volume_reclaim_policy: Some(api_name(policy)),
        mount_options: Some(request.mount_flags.iter().map(ToString::to_string).collect()),
        csi: Some(csi_source(settings, entry, volume)),
        node_affinity: if settings.uses_topology() { node_affinity(volume) } else { None },
        ..PersistentVolumeSpec::default()
    };
    PersistentVolume { metadata, spec: Some(spec), status: None }
}

/// One of our enums as the API spells it, which k8s-openapi takes as a string.
fn api_name(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

fn annotations(
    settings: &Settings,
    entry: &Entry,
    kept_because: Option<&str>,
) -> BTreeMap<String, String> {
    let deletion = entry.secret();
    let mut annotations = vec![
        (names::PROVISIONED_BY, settings.driver.as_str()),
        (names::DELETION_SECRET_NAME, deletion.map_or("", |secret| &secret.name)),
        (names::DELETION_SECRET_NAMESPACE, deletion.map_or("", |secret| &secret.namespace)),
    ];
    if let Some(secret) = entry.volume.secret_refs.get(&SecretKind::ControllerModify) {
        annotations.push((names::MODIFY_SECRET_NAME, &secret.name));
        annotations.push((names::MODIFY_SECRET_NAMESPACE, &secret.namespace));
    }
    if let Some(why) = kept_because {
        annotations.push((names::RECOVERED, why));
    }
    annotations.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn csi_source(
    settings: &Settings,
    entry: &Entry,
    volume: &chandler_csi::Volume,
) -> CSIPersistentVolumeSource {
    let mut attributes =
        BTreeMap::from([(names::IDENTITY_ATTRIBUTE.to_owned(), settings.identity.clone())]);
    attributes.extend(volume.volume_context.clone());
    let secret = |kind| {
        let key = entry.volume.secret_refs.get(&kind)?;
        Some(SecretReference {
            namespace: Some(key.namespace.to_string()),
            name: Some(key.name.to_string()),
        })
    };
    CSIPersistentVolumeSource {
        driver: settings.driver.to_string(),
        volume_handle: volume.volume_id.clone(),
        volume_attributes: Some(attributes),
        read_only: Some(entry.volume.read_only),
        fs_type: match entry.request.volume_mode {
            VolumeMode::Filesystem => Some(entry.request.fs_type.to_string()),
            VolumeMode::Block => None,
        },
        controller_publish_secret_ref: secret(SecretKind::ControllerPublish),
        node_stage_secret_ref: secret(SecretKind::NodeStage),
        node_publish_secret_ref: secret(SecretKind::NodePublish),
        controller_expand_secret_ref: secret(SecretKind::ControllerExpand),
        node_expand_secret_ref: secret(SecretKind::NodeExpand),
    }
}

fn node_affinity(volume: &chandler_csi::Volume) -> Option<VolumeNodeAffinity> {
    let requirement = |(key, value): (&String, &String)| NodeSelectorRequirement {
        key: key.clone(),
        operator: "In".to_owned(),
        values: Some(vec![value.clone()]),
    };
    let mut terms = Vec::new();
    for place in volume.accessible_topology.iter().filter(|place| !place.segments.is_empty()) {
        let match_expressions = Some(place.segments.iter().map(requirement).collect());
        terms.push(NodeSelectorTerm { match_expressions, match_fields: None });
    }
    if terms.is_empty() {
        return None;
    }
    Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: terms }) })
}
