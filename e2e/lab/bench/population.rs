//! Nodes and volumes with the labels, annotations and status that they have in a real cluster.
//!
//! kube-apiserver adds the managed fields: one entry for an object's creator, and one for whoever
//! wrote its status.

use std::ops::Range;

use chandler_e2e::prelude::*;
use http::Method as Verb;

use super::load::{self, CLASS_NAME};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const TIME: &str = "2025-01-01T00:00:00Z";

/// A node of a cloud's node group, as its kubelet reports it, and its CSINode.
pub async fn add_node(bed: &Bed, n: usize) -> Result<()> {
    let (name, address) = (load::node_name(n), address(n));
    let host = format!("ip-{}.eu-west-1.compute.internal", address.replace('.', "-"));
    let zone = format!("eu-west-1{}", ["a", "b", "c"][n % 3]);
    let condition = |(kind, status, reason): (&str, &str, &str)| {
        json!({
            "type": kind, "status": status, "reason": reason,
            "message": format!("the kubelet reports {reason}"),
            "lastHeartbeatTime": TIME, "lastTransitionTime": TIME,
        })
    };
    let conditions = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    let image = |i: usize| {
        let image = format!("registry.example/team/service-{i}");
        let names = [format!("{image}@sha256:{i:064}"), format!("{image}:v1.{i}.0")];
        json!({ "names": names, "sizeBytes": 50_000_000 + i })
    };
    let metadata = json!({
        "labels": {
            "beta.kubernetes.io/arch": "amd64",
            "beta.kubernetes.io/instance-type": "m6i.4xlarge",
            "beta.kubernetes.io/os": "linux",
            "eks.amazonaws.com/capacityType": "ON_DEMAND",
            "eks.amazonaws.com/nodegroup": format!("workers-{zone}"),
            "eks.amazonaws.com/nodegroup-image": "ami-0123456789abcdef0",
            "failure-domain.beta.kubernetes.io/region": "eu-west-1",
            "failure-domain.beta.kubernetes.io/zone": zone,
            "kubernetes.io/arch": "amd64",
            "kubernetes.io/os": "linux",
            "node.kubernetes.io/instance-type": "m6i.4xlarge",
            "topology.kubernetes.io/region": "eu-west-1",
            "topology.kubernetes.io/zone": zone,
        },
        "annotations": {
            "alpha.kubernetes.io/provided-node-ip": address,
            "csi.volume.kubernetes.io/nodeid": json!({ &bed.driver_name: name }).to_string(),
            "node.alpha.kubernetes.io/ttl": "0",
        },
    });
    let status = json!({
        "addresses": [
            { "type": "InternalIP", "address": address },
            { "type": "InternalDNS", "address": host },
            { "type": "Hostname", "address": host },
        ],
        "conditions": conditions.map(condition),
        "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } },
        "images": Vec::from_iter((0..20).map(image)),
        "nodeInfo": {
            "architecture": "amd64", "operatingSystem": "linux", "osImage": "Amazon Linux 2023",
            "bootID": uid(n), "systemUUID": uid(n), "machineID": format!("{n:032}"),
            "containerRuntimeVersion": "containerd://2.1.4", "kernelVersion": "6.12.40",
            "kubeletVersion": "v1.34.1",
        },
    });
    let spec = json!({ "providerID": format!("aws:///{zone}/i-{n:017}") });
    let fields = json!({ "metadata": metadata, "spec": spec, "status": status });
    create(bed, NODE, "kubelet", bed.node(&name, &load::zone_name(n)).with(fields)).await?;
    create(bed, CSI_NODE, "kubelet", bed.csi_node(&name)).await.map(drop)
}

/// Bound claims of StatefulSets, each with its PV, its attachment and a running pod, spread over the
/// first `nodes` nodes. kube-controller-manager must not run, since the pods' owners do not exist.
pub async fn add_volumes(bed: &Bed, numbers: Range<usize>, nodes: usize) -> Result<()> {
    eprintln!("Creating volumes {numbers:?}");
    load::each(numbers, async |number| {
        let member = Member { bed, number, node: number % nodes };
        let claim = member.add_claim().await?;
        member.add_volume(&claim).await?;
        member.add_attachment().await?;
        member.add_pod(&claim).await
    })
    .await
}

/// One replica of a StatefulSet of five.
struct Member<'a> {
    bed: &'a Bed,
    number: usize,
    node: usize,
}

impl Member<'_> {
    fn set(&self) -> String {
        format!("shop-{}-postgresql", self.number / 5)
    }

    fn pod(&self) -> String {
        format!("{}-{}", self.set(), self.number % 5)
    }

    fn volume(&self) -> String {
        format!("pvc-{}", uid(self.number))
    }

    fn handle(&self) -> String {
        format!("vol-{:017}", self.number)
    }

    fn labels(&self) -> Value {
        json!({
            "app.kubernetes.io/component": "primary",
            "app.kubernetes.io/instance": self.set(),
            "app.kubernetes.io/name": "postgresql",
        })
    }

    fn attacher_finalizer(&self) -> String {
        format!("external-attacher/{}", self.bed.driver_name.replace('.', "-"))
    }

    async fn add_claim(&self) -> Result<Value> {
        let bed = self.bed;
        let annotations = json!({
            "pv.kubernetes.io/bind-completed": "yes",
            "pv.kubernetes.io/bound-by-controller": "yes",
            "volume.beta.kubernetes.io/storage-provisioner": bed.driver_name,
            "volume.kubernetes.io/storage-provisioner": bed.driver_name,
            SELECTED_NODE: load::node_name(self.node),
        });
        let claim = bed.claim(&format!("data-{}", self.pod()), CLASS_NAME, "1Gi").with(json!({
            "metadata": { "labels": self.labels(), "annotations": annotations },
            "spec": { "volumeName": self.volume() },
        }));
        let claim = create(bed, CLAIM, CONTROLLER_MANAGER, claim).await?;
        let status = json!({
            "phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": { "storage": "1Gi" },
        });
        set_status(bed, CLAIM, CONTROLLER_MANAGER, claim.name(), status).await?;
        Ok(claim)
    }

    async fn add_volume(&self, claim: &Value) -> Result<()> {
        let (bed, name) = (self.bed, self.volume());
        let metadata = json!({
            "annotations": {
                "pv.kubernetes.io/provisioned-by": bed.driver_name,
                "volume.kubernetes.io/provisioner-deletion-secret-name": "",
                "volume.kubernetes.io/provisioner-deletion-secret-namespace": "",
            },
            "finalizers": [
                "external-provisioner.volume.kubernetes.io/finalizer", self.attacher_finalizer(),
            ],
        });
        let reference = json!({
            "apiVersion": "v1", "kind": CLAIM.kind, "namespace": bed.namespace,
            "name": claim.name(), "uid": claim.uid(),
            "resourceVersion": claim["metadata"]["resourceVersion"],
        });
        let identity = format!("1700000000000-1234-{}", bed.driver_name);
        let attributes = json!({ "storage.kubernetes.io/csiProvisionerIdentity": identity });
        let zones = [load::zone_name(self.node)];
        let zone = json!({ "key": bed.topology_key, "operator": "In", "values": zones });
        let spec = json!({
            "claimRef": reference,
            "storageClassName": CLASS_NAME,
            "persistentVolumeReclaimPolicy": "Delete",
            "csi": { "fsType": "ext4", "volumeAttributes": attributes },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [zone] }] } },
        });
        let volume = bed.volume(&name, &self.handle(), "1Gi");
        let volume = volume.with(json!({ "metadata": metadata, "spec": spec }));
        create(bed, VOLUME, "csi-provisioner", volume).await?;
        set_status(bed, VOLUME, CONTROLLER_MANAGER, &name, json!({ "phase": "Bound" })).await
    }

    async fn add_attachment(&self) -> Result<()> {
        let (bed, node) = (self.bed, load::node_name(self.node));
        let published = json!([{ "volumeHandle": self.handle(), "nodeID": node }]).to_string();
        let metadata = json!({
            "annotations": {
                "csi.alpha.kubernetes.io/node-id": node, "chandler.dev/published": published,
            },
            "finalizers": [self.attacher_finalizer()],
        });
        let name = format!("csi-{:064}", self.number);
        let attachment =
            bed.attachment(&name, &self.volume(), &node).with(json!({ "metadata": metadata }));
        create(bed, ATTACHMENT, CONTROLLER_MANAGER, attachment).await?;
        let status =
            json!({ "attached": true, "attachmentMetadata": { "devicePath": "/dev/xvdaa" } });
        set_status(bed, ATTACHMENT, "csi-attacher", &name, status).await
    }

    async fn add_pod(&self, claim: &Value) -> Result<()> {
        const IMAGE: &str = "registry.example/postgresql:17.6";
        let (bed, set, name) = (self.bed, self.set(), self.pod());
        let owner = json!({
            "apiVersion": STATEFUL_SET.api_version, "kind": STATEFUL_SET.kind, "name": set,
            "uid": uid(self.number / 5), "controller": true, "blockOwnerDeletion": true,
        });
        let labels = self.labels().with(json!({
            "apps.kubernetes.io/pod-index": (self.number % 5).to_string(),
            "controller-revision-hash": format!("{set}-7c9d5b6f48"),
            "statefulset.kubernetes.io/pod-name": name,
        }));
        let annotations = json!({ "prometheus.io/scrape": "true", "prometheus.io/port": "9187" });
        let container = json!({
            "name": "main",
            "image": IMAGE,
            "env": [{ "name": "PGDATA", "value": "/data" }, { "name": "PGPORT", "value": "5432" }],
            "ports": [{ "name": "sql", "containerPort": 5432 }],
            "readinessProbe": { "tcpSocket": { "port": "sql" } },
            "resources": { "requests": { "cpu": "250m", "memory": "256Mi" } },
            "volumeMounts": [{ "name": claim.name(), "mountPath": "/data" }],
        });
        let pod = bed.pod(&name, &[claim.name()]).with(json!({
            "metadata": { "labels": labels, "annotations": annotations, "ownerReferences": [owner] },
            "spec": {
                "nodeName": load::node_name(self.node), "hostname": name, "subdomain": set,
                "containers": [container],
            },
        }));
        create(bed, POD, CONTROLLER_MANAGER, pod).await?;
        let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"]
            .map(|kind| json!({ "type": kind, "status": "True", "lastTransitionTime": TIME }));
        let container = json!({
            "name": "main", "image": IMAGE, "ready": true, "restartCount": 0,
            "imageID": format!("{IMAGE}@sha256:{:064}", 0),
            "containerID": format!("containerd://{:064}", self.number),
            "state": { "running": { "startedAt": TIME } },
        });
        let status = json!({
            "phase": "Running", "startTime": TIME, "hostIP": address(self.node),
            "conditions": conditions, "containerStatuses": [container],
        });
        set_status(bed, POD, "kubelet", &name, status).await
    }
}

fn uid(n: usize) -> String {
    format!("00000000-0000-4000-8000-{n:012}")
}

/// On loopback, although nothing dials it.
fn address(node: usize) -> String {
    format!("127.78.{}.{}", node / 250, node % 250 + 1)
}

async fn create(bed: &Bed, kind: Kind, manager: &str, object: Value) -> Result<Value> {
    let path = format!("{}?fieldManager={manager}", bed.path(kind));
    bed.request(Verb::POST, &path, Some(object)).await
}

async fn set_status(bed: &Bed, kind: Kind, manager: &str, name: &str, status: Value) -> Result<()> {
    let path = format!("{}/{name}/status?fieldManager={manager}", bed.path(kind));
    bed.request(Verb::PATCH, &path, Some(json!({ "status": status }))).await.map(drop)
}
