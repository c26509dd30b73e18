//! VolumeAttachments.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::index::Indexed;
use super::intern::{Intern, share_text};
use super::meta::{WireMeta, non_empty, wire};
use super::settings::Settings;
use super::volume::WireVolumeSpec;
use super::{Cache, CsiVolume, Meta, Record};
use crate::clients::cluster::{ObjectKey, Resource};

/// An attachment of any driver: each of them holds back its PV's deletion.
#[derive(Debug, PartialEq)]
pub struct Attachment {
    pub meta: Meta,
    pub is_ours: bool,
    pub node: SmolStr,
    pub source: AttachmentSource,
    pub attached: bool,
    /// Whether `status.attachmentMetadata` is set.
    pub has_metadata: bool,
    /// The message of `attachError`, or of `detachError` once it is being deleted.
    pub error: Option<Box<str>>,
    /// The node ID of the last attempt, by us or by the Go attacher.
    pub node_id: Option<SmolStr>,
    /// Everything that Chandler may have published for it.
    pub published: Box<[Publication]>,
}

#[derive(Debug, PartialEq)]
pub enum AttachmentSource {
    /// A PV, by name.
    Volume(SmolStr),
    Inline(CsiVolume),
    /// Both, neither, or an inline volume that is not CSI.
    Invalid,
}

/// All that ControllerUnpublishVolume needs. A list of these, as JSON, is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Publication {
    pub volume_handle: SmolStr,
    #[serde(rename = "nodeID")]
    pub node_id: SmolStr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<Box<ObjectKey>>,
}

impl Attachment {
    /// Whether its volume may have been published to this node ID for it.
    pub fn records(&self, node_id: &SmolStr) -> bool {
        self.node_id.as_ref() == Some(node_id)
            || self.published.iter().any(|entry| entry.node_id == *node_id)
    }

    pub fn volume_name(&self) -> Option<&SmolStr> {
        match &self.source {
            AttachmentSource::Volume(name) => Some(name),
            AttachmentSource::Inline(_) | AttachmentSource::Invalid => None,
        }
    }
}

impl Indexed for Attachment {
    fn term(&self) -> Option<&str> {
        self.volume_name().map(SmolStr::as_str)
    }
}

impl Record for Attachment {
    const RESOURCE: Resource = Resource::ATTACHMENTS;
    type Wire = WireAttachment;

    fn fold(
        WireAttachment { metadata, spec, status }: WireAttachment,
        settings: &Settings,
    ) -> Self {
        let meta = metadata.fold(settings);
        let is_ours = spec.attacher == settings.driver;
        let source =
            match (non_empty(spec.source.persistent_volume_name), spec.source.inline_volume_spec) {
                (Some(name), None) => AttachmentSource::Volume(name),
                (None, Some(inline)) => {
                    inline.into_csi().map_or(AttachmentSource::Invalid, AttachmentSource::Inline)
                }
                _ => AttachmentSource::Invalid,
            };
        // Of another driver's attachment, only that it exists matters.
        let error = if meta.terminating { status.detach_error } else { status.attach_error };
        let (annotations, error) =
            if is_ours { (metadata.annotations, error) } else { Default::default() };
        let record = annotations.published;
        let mut published: Vec<Publication> =
            record.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        // An empty node ID would unpublish from every node.
        published.retain(|entry| !entry.node_id.is_empty() && !entry.volume_handle.is_empty());
        Self {
            meta,
            is_ours,
            node: spec.node_name.interned(),
            source,
            attached: status.attached,
            has_metadata: status.attachment_metadata.is_some(),
            error: error.map(|error| error.message),
            node_id: non_empty(annotations.node_id).interned(),
            published: published
                .into_iter()
                .map(|entry| Publication { node_id: entry.node_id.interned(), ..entry })
                .collect(),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn share_names(&mut self, cache: &Cache) {
        let AttachmentSource::Volume(name) = &mut self.source else { return };
        let Some(volume) = cache.volumes.named(name) else { return };
        share_text(name, volume.meta.name());
        if let Some((entry, csi)) = self.published.last_mut().zip(volume.csi.as_ref()) {
            share_text(&mut entry.volume_handle, &csi.handle);
        }
    }

    fn is_wanted(&self, settings: &Settings) -> bool {
        settings.node.as_ref().is_none_or(|local| local.name == self.node)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireAttachment {
    metadata: WireMeta,
    spec: WireSpec,
    status: WireStatus,
}
wire!(WireAttachment);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    attacher: SmolStr,
    node_name: SmolStr,
    source: WireSource,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSource {
    persistent_volume_name: Option<SmolStr>,
    inline_volume_spec: Option<Box<WireVolumeSpec>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    attached: bool,
    attachment_metadata: Option<IgnoredAny>,
    attach_error: Option<WireError>,
    detach_error: Option<WireError>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireError {
    message: Box<str>,
}
