//! VolumeSnapshotContents and VolumeGroupSnapshotContents, which differ little but in their words.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::meta::{WireMeta, non_empty, wire};
use super::settings::Settings;
use super::{Finalizer, Meta, Record};
use crate::clients::cluster::{ObjectId, ObjectKey, Resource, Uid};

/// Whether a content is that of one snapshot or of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ContentKind {
    Single,
    Group,
}

/// A content of either kind. Only this driver's are kept.
#[derive(Debug, PartialEq)]
pub struct Content {
    pub meta: Meta,
    pub kind: ContentKind,
    is_ours: bool,
    /// Its VolumeSnapshot or VolumeGroupSnapshot. The UID is empty until the two are bound.
    pub owner: ObjectId,
    pub class: Option<SmolStr>,
    /// Whether its deletion policy is `Delete`.
    pub deletes: bool,
    pub source: Source,
    /// The secret for creating and deleting it. Either half may be empty.
    pub secret: Option<ObjectKey>,
    /// Whether a create may be running, or may have made a snapshot whose handle is not stored.
    pub is_creating: bool,
    /// Whether the snapshot controller has said that its owner is being deleted.
    pub is_released: bool,
    /// Whether it is part of a group, and so is made and deleted only with that.
    pub is_member: bool,
    /// What the driver has returned under the same name, besides the stored handle.
    pub others: Box<[Target]>,
    pub deleted: Option<Timestamp>,
    pub status: Status,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// The snapshot is to be taken, of the volumes with these handles.
    Volumes(Box<[SmolStr]>),
    /// The content is pre-provisioned.
    Existing(Target),
    /// Both or neither.
    Invalid,
}

/// What a call needs to name a snapshot or a group. A list of these, as JSON, is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    pub handle: SmolStr,
    /// The handles of a group's snapshots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<SmolStr>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Status {
    pub handle: Option<SmolStr>,
    /// The handle of the group that a snapshot is part of.
    pub group: Option<SmolStr>,
    pub ready: Option<bool>,
    pub has_time: bool,
    pub has_size: bool,
    /// The message of `error`; empty if that has none.
    pub error: Option<Box<str>>,
    pub members: Vec<Member>,
}

/// One snapshot in a group's status.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    pub volume_handle: SmolStr,
    pub snapshot_handle: SmolStr,
    /// Nanoseconds since the Unix epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_to_use: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_size: Option<i64>,
}

impl ContentKind {
    fn pick<T>(self, single: T, group: T) -> T {
        match self {
            Self::Single => single,
            Self::Group => group,
        }
    }

    pub fn noun(self) -> &'static str {
        self.pick("snapshot", "group snapshot")
    }

    pub fn finalizer(self) -> Finalizer {
        self.pick(Finalizer::Content, Finalizer::GroupContent)
    }

    /// The annotation behind [`Content::is_creating`].
    pub fn creating_annotation(self) -> &'static str {
        self.pick(
            "snapshot.storage.kubernetes.io/volumesnapshot-being-created",
            "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created",
        )
    }

    /// The annotation behind [`Content::is_released`].
    pub fn released_annotation(self) -> &'static str {
        self.pick(
            "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted",
            "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted",
        )
    }

    /// The stem of the parameters and the token that name the owner and the content.
    pub fn stem(self) -> &'static str {
        self.pick("volumesnapshot", "volumegroupsnapshot")
    }

    pub fn resource(self, settings: &Settings) -> Resource {
        self.pick(Resource::SNAPSHOT_CONTENTS, settings.group_version.of(Resource::GROUP_CONTENTS))
    }

    pub fn class_resource(self, settings: &Settings) -> Resource {
        self.pick(Resource::SNAPSHOT_CLASSES, settings.group_version.of(Resource::GROUP_CLASSES))
    }

    pub fn owner_resource(self, settings: &Settings) -> Resource {
        self.pick(Resource::SNAPSHOTS, settings.group_version.of(Resource::GROUP_SNAPSHOTS))
    }
}

impl Content {
    pub fn is_ready(&self) -> bool {
        self.status.ready == Some(true)
    }

    pub fn is_bound(&self) -> bool {
        self.owner.uid != Uid::default()
    }

    /// Whether it may go. Deleting a content whose snapshot is still wanted is not enough.
    pub fn is_due_for_deletion(&self) -> bool {
        let is_unclaimed = matches!(self.source, Source::Existing(_)) && !self.is_bound();
        self.meta.terminating && (self.is_released || is_unclaimed)
    }

    /// The snapshot or group that the status names, or else the spec.
    pub fn target(&self) -> Option<Target> {
        let named = if let Source::Existing(target) = &self.source { Some(target) } else { None };
        let Some(handle) = self.status.handle.clone() else { return named.cloned() };
        let members = match named {
            Some(named) if self.status.members.is_empty() => named.members.clone(),
            _ => self.status.members.iter().map(|member| member.snapshot_handle.clone()).collect(),
        };
        Some(Target { handle, members })
    }

    pub(super) fn index_pair(&self) -> Option<((ContentKind, SmolStr), SmolStr)> {
        Some(((self.kind, self.target()?.handle), self.meta.name().clone()))
    }

    fn fold(wire: WireContent, kind: ContentKind, settings: &Settings) -> Self {
        let WireContent { metadata, spec, status } = wire;
        let (meta, status) = (metadata.fold(settings), status.unwrap_or_default());
        let notes = metadata.annotations;
        let (creating, released, secret) = kind.pick(
            (
                notes.snapshot_creating,
                notes.snapshot_released,
                notes.snapshot_secret_namespace.zip(notes.snapshot_secret_name),
            ),
            (
                notes.group_creating,
                notes.group_released,
                notes.group_secret_namespace.zip(notes.group_secret_name),
            ),
        );
        let group_handle = non_empty(status.volume_group_snapshot_handle);
        let (handle, group) = kind
            .pick((non_empty(status.snapshot_handle), group_handle.clone()), (group_handle, None));
        let others = notes.other_snapshots.and_then(|json| serde_json::from_str(&json).ok());
        let unbound = || ObjectId { key: ObjectKey::default(), uid: Uid::default() };
        Self {
            meta,
            kind,
            is_ours: spec.driver == settings.driver,
            owner: spec.volume_snapshot_ref.unwrap_or_else(unbound),
            class: non_empty(spec.volume_snapshot_class_name),
            deletes: spec.deletion_policy == "Delete",
            source: spec.source.fold(),
            secret: secret.map(|(namespace, name)| ObjectKey::new(namespace, name)),
            is_creating: creating.is_some(),
            is_released: released.is_some(),
            is_member: kind == ContentKind::Single
                && (notes.member_of.is_some() || group.is_some()),
            others: others.unwrap_or_default(),
            deleted: metadata.deletion_timestamp.and_then(|time| time.parse().ok()),
            status: Status {
                handle,
                group,
                ready: status.ready_to_use,
                has_time: status.creation_time.is_some(),
                has_size: status.restore_size.is_some(),
                error: status.error.map(|error| error.message),
                members: status.volume_snapshot_info_list,
            },
        }
    }
}

/// A content in the table of its kind.
#[derive(Debug, PartialEq)]
pub struct ContentRecord<const IS_GROUP: bool>(pub Arc<Content>);
pub type SingleContent = ContentRecord<false>;
pub type GroupContent = ContentRecord<true>;

pub(super) const fn kind_of(is_group: bool) -> ContentKind {
    if is_group { ContentKind::Group } else { ContentKind::Single }
}

impl<const IS_GROUP: bool> Record for ContentRecord<IS_GROUP> {
    const RESOURCE: Resource =
        if IS_GROUP { Resource::GROUP_CONTENTS } else { Resource::SNAPSHOT_CONTENTS };
    type Wire = WireContent;

    fn fold(wire: WireContent, settings: &Settings) -> Self {
        Self(Arc::new(Content::fold(wire, kind_of(IS_GROUP), settings)))
    }

    fn meta(&self) -> &Meta {
        &self.0.meta
    }

    fn resource(settings: &Settings) -> Resource {
        kind_of(IS_GROUP).resource(settings)
    }

    fn is_wanted(&self, _: &Settings) -> bool {
        self.0.is_ours
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireContent {
    metadata: WireMeta,
    spec: WireSpec,
    status: Option<WireStatus>,
}
wire!(WireContent);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    driver: SmolStr,
    deletion_policy: SmolStr,
    source: WireSource,
    #[serde(alias = "volumeGroupSnapshotRef")]
    volume_snapshot_ref: Option<ObjectId>,
    #[serde(alias = "volumeGroupSnapshotClassName")]
    volume_snapshot_class_name: Option<SmolStr>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSource {
    volume_handle: Option<SmolStr>,
    volume_handles: Vec<SmolStr>,
    snapshot_handle: Option<SmolStr>,
    group_snapshot_handles: WireGroupHandles,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireGroupHandles {
    volume_group_snapshot_handle: Option<SmolStr>,
    volume_snapshot_handles: Vec<SmolStr>,
}

impl WireSource {
    fn fold(self) -> Source {
        let volumes: Box<[_]> = self.volume_handle.into_iter().chain(self.volume_handles).collect();
        let group = self.group_snapshot_handles;
        // To some drivers an empty handle means every snapshot.
        match non_empty(self.snapshot_handle.or(group.volume_group_snapshot_handle)) {
            Some(handle) if volumes.is_empty() => {
                Source::Existing(Target { handle, members: group.volume_snapshot_handles })
            }
            None if !volumes.is_empty() => Source::Volumes(volumes),
            _ => Source::Invalid,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    snapshot_handle: Option<SmolStr>,
    volume_group_snapshot_handle: Option<SmolStr>,
    ready_to_use: Option<bool>,
    creation_time: Option<IgnoredAny>,
    restore_size: Option<IgnoredAny>,
    error: Option<WireError>,
    #[serde(alias = "volumeSnapshotHandlePairList")]
    volume_snapshot_info_list: Vec<Member>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireError {
    message: Box<str>,
}
