//! The kinds of object that tests handle.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::object::Object;

/// Where a kind's objects live, and how a test names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// In a namespace.
    Namespaced,
    /// In the cluster, under names that others choose too.
    Cluster,
    /// In the cluster, always under a bed's prefix, which a test may therefore leave out.
    Prefixed,
}

/// A kind and its resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// The group and version.
    pub api_version: &'static str,
    /// The kind.
    pub kind: &'static str,
    /// The resource.
    pub plural: &'static str,
    /// Where the objects live.
    pub scope: Scope,
}

impl Kind {
    /// An object that has only a name.
    pub fn named(self, name: &str) -> Value {
        json!({"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}})
    }

    /// Whether the objects live in a namespace.
    pub fn is_namespaced(self) -> bool {
        self.scope == Scope::Namespaced
    }

    pub(crate) fn of(object: &Value) -> Result<Self> {
        let name = object.text("/kind");
        let kind = ALL.iter().find(|kind| kind.kind == name).copied();
        kind.with_context(|| format!("the test bed does not know the kind {name:?}"))
    }
}

macro_rules! kinds {
    ($($name:ident = $scope:ident $api_version:literal $kind:literal $plural:literal;)*) => {
        $(
            #[doc = concat!($kind, ".")]
            pub const $name: Kind =
                Kind { api_version: $api_version, kind: $kind, plural: $plural, scope: Scope::$scope };
        )*
        const ALL: &[Kind] = &[$($name),*];
    };
}

kinds! {
    CLAIM = Namespaced "v1" "PersistentVolumeClaim" "persistentvolumeclaims";
    CONFIG_MAP = Namespaced "v1" "ConfigMap" "configmaps";
    EVENT = Namespaced "v1" "Event" "events";
    NAMESPACE = Cluster "v1" "Namespace" "namespaces";
    NODE = Prefixed "v1" "Node" "nodes";
    POD = Namespaced "v1" "Pod" "pods";
    SECRET = Namespaced "v1" "Secret" "secrets";
    SERVICE = Namespaced "v1" "Service" "services";
    SERVICE_ACCOUNT = Namespaced "v1" "ServiceAccount" "serviceaccounts";
    VOLUME = Cluster "v1" "PersistentVolume" "persistentvolumes";
    DEPLOYMENT = Namespaced "apps/v1" "Deployment" "deployments";
    REPLICA_SET = Namespaced "apps/v1" "ReplicaSet" "replicasets";
    STATEFUL_SET = Namespaced "apps/v1" "StatefulSet" "statefulsets";
    ATTACHMENT = Cluster "storage.k8s.io/v1" "VolumeAttachment" "volumeattachments";
    ATTRIBUTES_CLASS = Prefixed "storage.k8s.io/v1" "VolumeAttributesClass" "volumeattributesclasses";
    CAPACITY = Namespaced "storage.k8s.io/v1" "CSIStorageCapacity" "csistoragecapacities";
    CLASS = Prefixed "storage.k8s.io/v1" "StorageClass" "storageclasses";
    CSI_DRIVER = Cluster "storage.k8s.io/v1" "CSIDriver" "csidrivers";
    CSI_NODE = Prefixed "storage.k8s.io/v1" "CSINode" "csinodes";
    SNAPSHOT = Namespaced "snapshot.storage.k8s.io/v1" "VolumeSnapshot" "volumesnapshots";
    SNAPSHOT_CONTENT = Prefixed "snapshot.storage.k8s.io/v1" "VolumeSnapshotContent" "volumesnapshotcontents";
    SNAPSHOT_CLASS = Prefixed "snapshot.storage.k8s.io/v1" "VolumeSnapshotClass" "volumesnapshotclasses";
    GROUP_SNAPSHOT = Namespaced "groupsnapshot.storage.k8s.io/v1" "VolumeGroupSnapshot" "volumegroupsnapshots";
    GROUP_CLASS = Prefixed "groupsnapshot.storage.k8s.io/v1" "VolumeGroupSnapshotClass" "volumegroupsnapshotclasses";
    GROUP_CONTENT = Prefixed "groupsnapshot.storage.k8s.io/v1" "VolumeGroupSnapshotContent" "volumegroupsnapshotcontents";
    REFERENCE_GRANT = Namespaced "gateway.networking.k8s.io/v1beta1" "ReferenceGrant" "referencegrants";
    JOURNAL = Namespaced "chandler.dev/v1alpha1" "ProvisionJournal" "provisionjournals";
    LEASE = Namespaced "coordination.k8s.io/v1" "Lease" "leases";
    CLUSTER_ROLE = Cluster "rbac.authorization.k8s.io/v1" "ClusterRole" "clusterroles";
    CLUSTER_ROLE_BINDING = Cluster "rbac.authorization.k8s.io/v1" "ClusterRoleBinding" "clusterrolebindings";
    ROLE = Namespaced "rbac.authorization.k8s.io/v1" "Role" "roles";
    ROLE_BINDING = Namespaced "rbac.authorization.k8s.io/v1" "RoleBinding" "rolebindings";
    API_SERVICE = Cluster "apiregistration.k8s.io/v1" "APIService" "apiservices";
    FLOW_SCHEMA = Prefixed "flowcontrol.apiserver.k8s.io/v1" "FlowSchema" "flowschemas";
    PRIORITY_LEVEL = Prefixed "flowcontrol.apiserver.k8s.io/v1" "PriorityLevelConfiguration" "prioritylevelconfigurations";
    CRD = Cluster "apiextensions.k8s.io/v1" "CustomResourceDefinition" "customresourcedefinitions";
}
