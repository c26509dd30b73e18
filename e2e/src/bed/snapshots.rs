//! What the cluster's snapshot controller would do. No test runs one, so each chooses its timing.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Bed;
use crate::kind::*;
use crate::object::Object;

/// The finalizer of a VolumeSnapshotContent.
pub const FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
/// The annotation that says that a create may be under way.
pub const CREATING: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
/// The annotation that lets a content go.
pub const RELEASED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
const GROUP_RELEASED: &str =
    "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted";
const GROUP_FINALIZER: &str =
    "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection";

impl Bed {
    /// A VolumeSnapshotClass or VolumeGroupSnapshotClass.
    pub fn snapshot_class(&self, kind: Kind, name: &str, parameters: Value) -> Value {
        let fields = json!({"driver": self.driver_name, "deletionPolicy": "Delete", "parameters": parameters});
        kind.named(&self.name(name)).with(fields)
    }

    /// The content for a new snapshot `name` of a volume, with its finalizer. The snapshot's UID is
    /// made up, so that the backend's snapshot is named `snapshot-uid-NAME`.
    pub fn dynamic_content(&self, name: &str, class: &str, volume: &str) -> Value {
        SNAPSHOT_CONTENT.named(&self.name(name)).with(json!({
            "metadata": {"finalizers": [FINALIZER]},
            "spec": {
                "driver": self.driver_name,
                "deletionPolicy": "Delete",
                "source": {"volumeHandle": volume},
                "volumeSnapshotClassName": self.name(class),
                "volumeSnapshotRef": self.snapshot_reference(name),
            },
        }))
    }

    /// A pre-provisioned content that is bound, and has no class.
    pub fn imported_content(&self, name: &str, handle: &str) -> Value {
        let source = json!({"volumeHandle": null, "snapshotHandle": handle});
        let spec = json!({"source": source, "volumeSnapshotClassName": null});
        self.dynamic_content(name, "", "").with(json!({"spec": spec}))
    }

    /// The content for a new group snapshot.
    pub fn group_content(&self, name: &str, class: &str, volumes: &[String]) -> Value {
        GROUP_CONTENT.named(&self.name(name)).with(json!({
            "metadata": {"finalizers": [GROUP_FINALIZER]},
            "spec": {
                "driver": self.driver_name,
                "deletionPolicy": "Delete",
                "source": {"volumeHandles": volumes},
                "volumeGroupSnapshotClassName": self.name(class),
                "volumeGroupSnapshotRef": self.snapshot_reference(name),
            },
        }))
    }

    /// Creates the content of one entry in a group's status.
    pub async fn add_member(&self, name: &str, group: &Value, index: usize) -> Result<Value> {
        let entry =
            group.items("/status/volumeSnapshotInfoList").get(index).context("no member")?;
        let handle = group.text("/status/volumeGroupSnapshotHandle");
        let content = self.dynamic_content(name, "", entry.text("/volumeHandle")).with(json!({
            "metadata": {"annotations": {"groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle": handle}},
            "spec": {"volumeSnapshotClassName": null},
            "status": {
                "snapshotHandle": entry["snapshotHandle"],
                "readyToUse": entry["readyToUse"],
                "volumeGroupSnapshotHandle": handle,
            },
        }));
        self.create_with_status(content).await
    }

    /// Says that a content's snapshot is being deleted.
    pub async fn release(&self, kind: Kind, name: &str) -> Result<()> {
        let annotation = if kind.kind == GROUP_CONTENT.kind { GROUP_RELEASED } else { RELEASED };
        let patch = json!({"metadata": {"annotations": {annotation: "yes"}}});
        self.patch(kind, name, patch).await.map(drop)
    }

    /// Releases a content and deletes it, and does not wait for it to go.
    pub async fn discard(&self, kind: Kind, name: &str) -> Result<()> {
        self.release(kind, name).await?;
        self.delete(kind, name).await
    }

    /// Waits until a content is ready and no longer marked as being created.
    pub async fn taken(&self, kind: Kind, name: &str) -> Result<Value> {
        self.until(kind, name, |content| {
            let mut annotations =
                content["metadata"]["annotations"].as_object().into_iter().flatten();
            content["status"]["readyToUse"] == true
                && !annotations.any(|(key, _)| key.ends_with("-being-created"))
        })
        .await
    }

    fn snapshot_reference(&self, name: &str) -> Value {
        json!({"namespace": self.namespace, "name": name, "uid": format!("uid-{name}")})
    }
}
