//! The smallest valid object of each kind, tied to one bed's driver. Change one with `with`.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{Bed, OWNER_LABEL};
use crate::in_tree::{GCE, ZONE_PREFIX};
use crate::kind::*;
use crate::object::Object;

impl Bed {
    /// A class with Immediate binding that allows expansion.
    pub fn class(&self, name: &str) -> Value {
        let fields = json!({"provisioner": self.driver_name, "allowVolumeExpansion": true});
        CLASS.named(&self.name(name)).with(fields)
    }

    /// The same with WaitForFirstConsumer.
    pub fn late_class(&self, name: &str) -> Value {
        self.class(name).with(json!({"volumeBindingMode": "WaitForFirstConsumer"}))
    }

    /// A VolumeAttributesClass.
    pub fn attributes_class(&self, name: &str, parameters: Value) -> Value {
        ATTRIBUTES_CLASS.named(&self.name(name)).with(json!({
            "apiVersion": self.attributes_class_version,
            "driverName": self.driver_name,
            "parameters": parameters,
        }))
    }

    /// A ReadWriteOnce claim.
    pub fn claim(&self, name: &str, class: &str, size: &str) -> Value {
        CLAIM.named(name).with(json!({"spec": {
            "storageClassName": self.name(class),
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": size}},
        }}))
    }

    /// A pod that uses these claims and fits only this bed's nodes. No kubelet runs it.
    pub fn pod(&self, name: &str, claims: &[&str]) -> Value {
        let (volumes, mounts): (Vec<_>, Vec<_>) = claims
            .iter()
            .map(|claim| {
                let volume = json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
                (volume, json!({"name": claim, "mountPath": format!("/{claim}")}))
            })
            .unzip();
        POD.named(name).with(json!({"spec": {
            "nodeSelector": {OWNER_LABEL: self.namespace},
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": "none", "volumeMounts": mounts}],
            "volumes": volumes,
        }}))
    }

    /// A ready Node whose topology key has the value `zone`.
    pub fn node(&self, name: &str, zone: &str) -> Value {
        let name = self.name(name);
        let room = json!({"cpu": "64", "memory": "256Gi", "pods": "10000"});
        let zone = self.zone_name(zone);
        let node = NODE.named(&name).with(json!({
            "metadata": {
                "labels": {
                    OWNER_LABEL: self.namespace,
                    "kubernetes.io/hostname": name,
                    &self.topology_key: zone,
                },
                "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
            },
            "status": {
                "capacity": room,
                "allocatable": room,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }));
        let Some(plugin) = self.plugin else { return node };
        // GCE drops a zone's whole last part, and AWS only its letter.
        let region = if plugin.name == GCE.name { "eu-north" } else { ZONE_PREFIX };
        let labels =
            json!({"topology.kubernetes.io/zone": zone, "topology.kubernetes.io/region": region});
        node.with(json!({"metadata": {"labels": labels}}))
    }

    /// A CSINode that lists the driver, with the node's name as its ID.
    pub fn csi_node(&self, name: &str) -> Value {
        let name = self.name(name);
        let migrated = self
            .plugin
            .map(|it| json!({"storage.alpha.kubernetes.io/migrated-plugins": it.provisioner()}));
        CSI_NODE.named(&name).with(
            json!({"metadata": {"annotations": migrated}, "spec": {"drivers": [
                {"name": self.driver_name, "nodeID": name, "topologyKeys": [self.topology_key]},
            ]}}),
        )
    }

    /// Creates a Node and its CSINode.
    pub async fn add_node(&self, name: &str, zone: &str) -> Result<()> {
        self.create(self.node(name, zone)).await?;
        self.create(self.csi_node(name)).await.map(drop)
    }

    /// Renews a Node's Ready condition, as a kubelet does.
    pub async fn post_node_status(&self, name: &str) -> Result<()> {
        let now = Time(Timestamp::now());
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now});
        let status = json!({"status": {"conditions": [ready]}});
        self.patch_status(NODE, &self.name(name), status).await.map(drop)
    }

    /// The CSIDriver, which tells the scheduler to mind capacity.
    pub fn csi_driver(&self) -> Value {
        CSI_DRIVER.named(&self.driver_name).with(json!({"spec": {"storageCapacity": true}}))
    }

    /// A static ReadWriteOnce PersistentVolume, to be retained.
    pub fn volume(&self, name: &str, handle: &str, size: &str) -> Value {
        VOLUME.named(&self.name(name)).with(json!({"spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": size},
            "csi": {"driver": self.driver_name, "volumeHandle": handle},
        }}))
    }

    /// A VolumeAttachment of the PersistentVolume whose full name is `volume`.
    pub fn attachment(&self, name: &str, volume: &str, node: &str) -> Value {
        ATTACHMENT.named(&self.name(name)).with(json!({"spec": {
            "attacher": self.driver_name,
            "nodeName": self.name(node),
            "source": {"persistentVolumeName": volume},
        }}))
    }

    /// A Secret.
    pub fn secret(&self, name: &str, data: &[(&str, &str)]) -> Value {
        let data: BTreeMap<_, _> = data.iter().copied().collect();
        SECRET.named(name).with(json!({"stringData": data}))
    }

    /// A ready VolumeSnapshot, bound to the content of the same short name.
    pub fn snapshot(&self, name: &str) -> Value {
        SNAPSHOT.named(name).with(json!({
            "spec": {"source": {"volumeSnapshotContentName": self.name(name)}},
            "status": {"boundVolumeSnapshotContentName": self.name(name), "readyToUse": true},
        }))
    }

    /// The content of the snapshot `name`. It lacks the snapshot's UID.
    pub fn snapshot_content(&self, name: &str, handle: &str) -> Value {
        SNAPSHOT_CONTENT.named(&self.name(name)).with(json!({
            "spec": {
                "driver": self.driver_name,
                "deletionPolicy": "Retain",
                "source": {"snapshotHandle": handle},
                "volumeSnapshotRef": {"namespace": self.namespace, "name": name},
            },
            "status": {"snapshotHandle": handle, "readyToUse": true},
        }))
    }

    /// Creates a ready snapshot and its content, bound to each other.
    pub async fn add_snapshot(&self, name: &str, handle: &str, size: &str) -> Result<()> {
        self.add_snapshot_in(&self.namespace, name, handle, size).await
    }

    /// The same in another namespace.
    pub async fn add_snapshot_in(
        &self,
        namespace: &str,
        name: &str,
        handle: &str,
        size: &str,
    ) -> Result<()> {
        let snapshot = self.snapshot(name).with(json!({"status": {"restoreSize": size}}));
        let snapshot = self.in_namespace(namespace).create(snapshot).await?;
        let reference = json!({"namespace": namespace, "uid": snapshot.uid()});
        let bound = json!({"spec": {"volumeSnapshotRef": reference}});
        self.create_with_status(self.snapshot_content(name, handle).with(bound)).await.map(drop)
    }

    /// Lets claims in the namespace `from` use any source of the kind `to`.
    pub fn reference_grant(&self, name: &str, from: &str, to: Kind) -> Value {
        let group = to.api_version.split_once('/').unwrap_or_default().0;
        REFERENCE_GRANT.named(name).with(json!({"spec": {
            "from": [{"group": "", "kind": CLAIM.kind, "namespace": from}],
            "to": [{"group": group, "kind": to.kind}],
        }}))
    }

    /// Creates another namespace, and returns its full name.
    pub async fn add_namespace(&self, name: &str) -> Result<String> {
        Ok(self.create(NAMESPACE.named(&self.name(name))).await?.name().to_owned())
    }
}
