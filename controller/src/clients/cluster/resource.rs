//! The API resources that the controller uses, and their paths.

use std::fmt;

use parking_lot::Mutex;

use super::{Api, ApiError, ObjectKey};

/// One version of an API resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub plural: &'static str,
    pub api_version: &'static str,
    pub kind: &'static str,
    /// Whether a CRD defines it. Such a resource takes no strategic merge patch.
    pub is_custom: bool,
}

const STORAGE: &str = "storage.k8s.io/v1";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io/v1";
const GROUPS: &str = "groupsnapshot.storage.k8s.io/v1";
/// The oldest of the versions, whose contents list their members in another form.
pub const GROUPS_V1BETA1: &str = "groupsnapshot.storage.k8s.io/v1beta1";
const GROUP_VERSIONS: [&str; 3] = [GROUPS, "groupsnapshot.storage.k8s.io/v1beta2", GROUPS_V1BETA1];

impl Resource {
    pub const ATTACHMENTS: Self = Self::new(STORAGE, "VolumeAttachment", "volumeattachments");
    /// The newest version; [`super::Api::served`] finds the one that a cluster has.
    pub const ATTRIBUTES_CLASSES: Self =
        Self::new(STORAGE, "VolumeAttributesClass", "volumeattributesclasses");
    pub const ATTRIBUTES_CLASSES_BETA: Self =
        Self { api_version: "storage.k8s.io/v1beta1", ..Self::ATTRIBUTES_CLASSES };
    pub const CAPACITIES: Self = Self::new(STORAGE, "CSIStorageCapacity", "csistoragecapacities");
    pub const CLAIMS: Self = Self::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
    pub const CLASSES: Self = Self::new(STORAGE, "StorageClass", "storageclasses");
    pub const CSI_DRIVERS: Self = Self::new(STORAGE, "CSIDriver", "csidrivers");
    pub const CSI_NODES: Self = Self::new(STORAGE, "CSINode", "csinodes");
    pub const EVENTS: Self = Self::new("v1", "Event", "events");
    pub const GRANTS: Self =
        Self::custom("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");
    /// These three are in the newest version; [`GroupVersion`] has the one that a cluster serves.
    pub const GROUP_CLASSES: Self =
        Self::custom(GROUPS, "VolumeGroupSnapshotClass", "volumegroupsnapshotclasses");
    pub const GROUP_CONTENTS: Self =
        Self::custom(GROUPS, "VolumeGroupSnapshotContent", "volumegroupsnapshotcontents");
    pub const GROUP_SNAPSHOTS: Self =
        Self::custom(GROUPS, "VolumeGroupSnapshot", "volumegroupsnapshots");
    pub const JOURNALS: Self =
        Self::custom("chandler.dev/v1alpha1", "ProvisionJournal", "provisionjournals");
    pub const LEASES: Self = Self::new("coordination.k8s.io/v1", "Lease", "leases");
    pub const NODES: Self = Self::new("v1", "Node", "nodes");
    pub const PODS: Self = Self::new("v1", "Pod", "pods");
    pub const SECRETS: Self = Self::new("v1", "Secret", "secrets");
    pub const SNAPSHOTS: Self = Self::custom(SNAPSHOTS, "VolumeSnapshot", "volumesnapshots");
    pub const SNAPSHOT_CLASSES: Self =
        Self::custom(SNAPSHOTS, "VolumeSnapshotClass", "volumesnapshotclasses");
    pub const SNAPSHOT_CONTENTS: Self =
        Self::custom(SNAPSHOTS, "VolumeSnapshotContent", "volumesnapshotcontents");
    pub const VOLUMES: Self = Self::new("v1", "PersistentVolume", "persistentvolumes");

    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { plural, api_version, kind, is_custom: false }
    }

    const fn custom(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { plural, api_version, kind, is_custom: true }
    }

    /// The API group; empty for the core group.
    pub fn group(self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub(super) fn version_path(self) -> String {
        let root = if self.group().is_empty() { "api" } else { "apis" };
        format!("/{root}/{}", self.api_version)
    }

    /// An empty namespace means the cluster scope, or all namespaces.
    pub(super) fn collection_path(self, namespace: &str) -> String {
        match namespace {
            "" => format!("{}/{}", self.version_path(), self.plural),
            _ => {
                format!("{}/namespaces/{}/{}", self.version_path(), segment(namespace), self.plural)
            }
        }
    }

    pub(super) fn object_path(self, key: &ObjectKey) -> String {
        format!("{}/{}", self.collection_path(&key.namespace), segment(&key.name))
    }
}

/// The version in which the cluster serves group snapshots. Their CRDs may be installed or
/// upgraded at any time, so each list looks it up anew.
#[derive(Debug, Default)]
pub struct GroupVersion(Mutex<Option<&'static str>>);

impl GroupVersion {
    /// A resource of that API group, in the version that was last found.
    pub fn of(&self, resource: Resource) -> Resource {
        Resource { api_version: self.0.lock().unwrap_or(GROUPS), ..resource }
    }

    /// Finds the newest version that has `resource`. If none has, the last one stays.
    pub(super) async fn discover(
        &self,
        api: &Api,
        resource: Resource,
    ) -> Result<Resource, ApiError> {
        let versions = GROUP_VERSIONS.map(|api_version| Resource { api_version, ..resource });
        if let Some(served) = api.served(&versions).await? {
            *self.0.lock() = Some(served.api_version);
        }
        Ok(self.of(resource))
    }
}

/// Names in a claim's data source are whatever a user typed, and must stay one path segment.
fn segment(name: &str) -> impl fmt::Display {
    use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(name, RESERVED)
}

/// The name that RBAC and kubectl use, such as `csinodes.storage.k8s.io`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group() {
            "" => f.write_str(self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}
