//! VolumeSnapshots and their contents, as a restore reads them.

use serde::Deserialize;
use smol_str::SmolStr;

use super::meta::{WireMeta, non_empty, wire};
use super::settings::Settings;
use super::{Meta, Record, VolumeMode};
use crate::clients::cluster::{ObjectId, Resource};

#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub meta: Meta,
    pub is_ready: bool,
    /// The content that it is bound to.
    pub content: Option<SmolStr>,
    pub restore_size: Option<i64>,
}

/// It is read live. The snapshotter's record of the same object is a [`super::Content`].
#[derive(Debug, PartialEq)]
pub struct SnapshotContent {
    pub meta: Meta,
    pub is_ours: bool,
    pub snapshot: Option<ObjectId>,
    pub handle: Option<SmolStr>,
    pub source_mode: Option<VolumeMode>,
    pub allows_mode_change: bool,
}

impl Record for Snapshot {
    const RESOURCE: Resource = Resource::SNAPSHOTS;
    type Wire = WireSnapshot;

    fn fold(WireSnapshot { metadata, status }: WireSnapshot, settings: &Settings) -> Self {
        let status = status.unwrap_or_default();
        Self {
            meta: metadata.fold(settings),
            is_ready: status.ready_to_use.unwrap_or(false),
            content: non_empty(status.bound_volume_snapshot_content_name),
            restore_size: status.restore_size.and_then(|size| match size {
                Size::Number(bytes) => Some(bytes),
                Size::Text(text) => chandler_crds::quantity::parse(&text).ok(),
            }),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Record for SnapshotContent {
    const RESOURCE: Resource = Resource::SNAPSHOT_CONTENTS;
    type Wire = WireContent;

    fn fold(WireContent { metadata, spec, status }: WireContent, settings: &Settings) -> Self {
        let consent = metadata.annotations.allow_volume_mode_change.as_deref();
        Self {
            meta: metadata.fold(settings),
            is_ours: spec.driver == settings.driver,
            snapshot: spec.volume_snapshot_ref,
            handle: non_empty(status.and_then(|status| status.snapshot_handle)),
            source_mode: spec.source_volume_mode,
            allows_mode_change: matches!(consent, Some("1" | "t" | "T" | "true" | "True" | "TRUE")),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireSnapshot {
    metadata: WireMeta,
    status: Option<WireSnapshotStatus>,
}
wire!(WireSnapshot);

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireSnapshotStatus {
    ready_to_use: Option<bool>,
    bound_volume_snapshot_content_name: Option<SmolStr>,
    restore_size: Option<Size>,
}

/// A custom resource stores a quantity as it was written.
#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Number(i64),
    Text(SmolStr),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireContent {
    metadata: WireMeta,
    spec: WireContentSpec,
    status: Option<WireContentStatus>,
}
wire!(WireContent);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireContentSpec {
    driver: SmolStr,
    volume_snapshot_ref: Option<ObjectId>,
    source_volume_mode: Option<VolumeMode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireContentStatus {
    snapshot_handle: Option<SmolStr>,
}
