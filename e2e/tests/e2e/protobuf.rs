//! Checks `kubernetes.proto` against kube-apiserver: each object must read the same in both encodings.

use std::collections::BTreeSet;

use chandler_controller::protobuf::{self, MEDIA_TYPE, Message, Shape, Type};
use chandler_e2e::prelude::*;
use http::Method;

/// Fields, as `Message.field`.
type Fields = BTreeSet<String>;

#[test]
fn every_field_that_is_read_has_the_same_value_in_protobuf_as_in_json() -> Result<()> {
    let gate = "--feature-gates=CrossNamespaceVolumeDataSource=true".to_owned();
    let options = ClusterOptions { api_server_args: vec![gate], ..ClusterOptions::default() };
    Bed::private(options, async |bed| {
        let has_attributes = bed.cluster.attributes_class_version();
        let (mut all, mut filled) = (Fields::new(), Fields::new());
        for (kind, mut object) in samples(&bed.namespace) {
            if kind == ATTRIBUTES_CLASS {
                let Some(version) = has_attributes else { continue };
                object["apiVersion"] = version.into();
            }
            let list = format!("{}List", kind.kind);
            collect(Message::named(&list).context("no such message")?, &mut all);
            // Each state is read at its own version, whatever the controllers do to it next.
            for version in life(bed, kind, object).await? {
                let at = format!("resourceVersion={version}&resourceVersionMatch=Exact");
                for query in [at.clone(), format!("{at}&limit=1")] {
                    let path = format!("{}?{query}", bed.path(kind));
                    compare(bed, &path, &list, "", &mut filled).await?;
                    let partial = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
                    compare(bed, &path, "PartialObjectMetadataList", partial, &mut filled).await?;
                }
            }
        }
        let missing = format!("{}/missing", bed.path(VOLUME));
        compare(bed, &missing, "Status", "", &mut filled).await?;
        collect(Message::named("Status").context("no such message")?, &mut all);

        let is_served = |field: &&String| {
            let field = field.to_lowercase();
            if field.contains("attributescl") || field.contains("modify") {
                return has_attributes.is_some();
            }
            // Before 1.32, kube-apiserver drops a claim's allocated size and its state.
            !field.contains("allocatedresource") || bed.cluster.minor() >= 32
        };
        let unchecked = Vec::from_iter(all.difference(&filled).filter(is_served));
        ensure!(unchecked.is_empty(), "no sample has a value in {unchecked:?}");
        Ok(())
    })
}

#[test]
fn a_watch_in_protobuf_has_objects_bookmarks_and_errors() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let before = bed.request(Method::GET, &bed.path(CLAIM), None).await?;
        let since = format!("resourceVersion={}", before.text("/metadata/resourceVersion"));
        let claim = bed.create(bed.claim("data", "none", "1Gi")).await?;
        let events = async |query: &str| {
            let path = format!("{}?watch=true&timeoutSeconds=4&{query}", bed.path(CLAIM));
            let stream = fetch(bed, &path, MEDIA_TYPE).await?;
            let (mut rest, mut events) = (&stream[..], Vec::new());
            while let Some((length, after)) = rest.split_first_chunk() {
                let frame;
                (frame, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
                events.push(protobuf::event::<Value>(frame)?);
            }
            anyhow::Ok(events)
        };
        // A bookmark is due shortly before a watch ends, and may miss that.
        let seen = eventually("a bookmark", async || {
            let seen = events(&format!("{since}&allowWatchBookmarks=true")).await?;
            ensure!(seen.iter().any(|event| event["type"] == "BOOKMARK"), "there are {seen:?}");
            Ok(seen)
        })
        .await?;
        assert_eq!(seen[0]["type"], "ADDED");
        assert_eq!(seen[0]["object"]["metadata"]["uid"], claim["metadata"]["uid"]);
        for event in &seen {
            event.text("/object/metadata/resourceVersion").parse::<u64>()?;
        }

        // A restarted kube-apiserver has no history.
        bed.cluster.restart_api_server().await?;
        let expired = eventually("a watch", async || events(&since).await).await?;
        assert_eq!(expired[0]["type"], "ERROR");
        assert_eq!(expired[0]["object"]["code"], 410);
        Ok(())
    })
}

async fn fetch(bed: &Bed, path: &str, accept: &str) -> Result<bytes::Bytes> {
    let request = http::Request::get(path).header("accept", accept).body(Vec::new().into())?;
    Ok(bed.client.send(request).await?.into_body().collect_bytes().await?)
}

async fn compare(bed: &Bed, path: &str, kind: &str, form: &str, filled: &mut Fields) -> Result<()> {
    let json = fetch(bed, path, &format!("application/json{form}")).await?;
    let json: Value = serde_json::from_slice(&json)?;
    ensure!(json["kind"] == kind, "{path} gave {json}");
    let expected = pruned(Message::named(kind).context("no such message")?, &json, filled);
    let read: Value = protobuf::object(&fetch(bed, path, &format!("{MEDIA_TYPE}{form}")).await?)?;
    ensure!(read == expected, "{path} has\n{read}\nin protobuf, and in JSON\n{expected}");
    Ok(())
}

/// The fields of `json` that the schema names. Those that have a value are noted in `filled`.
fn pruned(message: &Message, json: &Value, filled: &mut Fields) -> Value {
    let mut kept = serde_json::Map::new();
    for field in message.fields {
        let value = match (field.shape, field.of, &json[field.name]) {
            (Shape::Inline, Type::Message(inner), _) => {
                kept.extend(pruned(inner, json, filled).as_object().cloned().unwrap_or_default());
                continue;
            }
            (_, _, Value::Null) => continue,
            (_, _, Value::Array(items)) if items.is_empty() => continue,
            (_, Type::Message(inner), Value::Array(items)) => {
                items.iter().map(|item| pruned(inner, item, filled)).collect()
            }
            (_, Type::Message(inner), value) => pruned(inner, value, filled),
            (_, _, value) => value.clone(),
        };
        if value != "" && value != false && value != 0 {
            filled.insert(format!("{}.{}", message.name, field.name));
        }
        kept.insert(field.name.to_owned(), value);
    }
    kept.into()
}

/// Notes every field of a message and of those in it.
fn collect(message: &Message, all: &mut Fields) {
    for field in message.fields {
        if field.shape != Shape::Inline {
            all.insert(format!("{}.{}", message.name, field.name));
        }
        if let Type::Message(inner) = field.of {
            collect(inner, all);
        }
    }
}

/// Creates an object, writes its status and deletes it if it has finalizers. Returns each version.
async fn life(bed: &Bed, kind: Kind, object: Value) -> Result<Vec<String>> {
    // A pod is refused until its namespace has a service account.
    let mut states = vec![eventually("a sample", async || bed.create(object.clone()).await).await?];
    let path = format!("{}/{}", bed.path(kind), object.name());
    if !object["status"].is_null() {
        let status = json!({"status": object["status"]});
        states.push(bed.request(Method::PATCH, &format!("{path}/status"), Some(status)).await?);
    }
    if !object["metadata"]["finalizers"].is_null() {
        states.push(bed.request(Method::DELETE, &path, None).await?);
    }
    Ok(states.iter().map(|state| state.text("/metadata/resourceVersion").to_owned()).collect())
}

/// Full objects, in which neighbouring fields differ, and then the barest that are allowed.
fn samples(namespace: &str) -> Vec<(Kind, Value)> {
    let requirement = |key: &str| json!({"key": key, "operator": "In", "values": [key]});
    let exists = json!({"key": "rack", "operator": "Exists"});
    let labels =
        json!({"matchLabels": {"a": "b", "c": ""}, "matchExpressions": [requirement("d"), exists]});
    let nodes = json!({"nodeSelectorTerms": [
        {"matchExpressions": [requirement("zone"), exists], "matchFields": [requirement("metadata.name")]},
        {"matchExpressions": [requirement("region")]},
    ]});
    let secret = |name: &str| json!({"name": name, "namespace": format!("of-{name}")});
    let size = |size: &str| json!({"storage": size});
    let csi = json!({
        "driver": "d.example.com", "volumeHandle": "vol-é", "readOnly": true, "fsType": "xfs",
        "volumeAttributes": {"a": "b", "empty": ""},
        "controllerPublishSecretRef": secret("publish"), "controllerExpandSecretRef": secret("expand"),
        "nodeStageSecretRef": secret("stage"), "nodePublishSecretRef": secret("mount"),
        "nodeExpandSecretRef": secret("grow"),
    });
    let bare_csi = json!({"driver": "d.example.com", "volumeHandle": "h"});
    let modes = json!(["ReadWriteOnce", "ReadOnlyMany"]);
    let volume = |spec: Value| {
        let base = json!({"capacity": size("1536Mi"), "accessModes": modes});
        (VOLUME, json!({"spec": base.with(spec)}))
    };
    let claim = json!({"accessModes": modes, "resources": {"requests": size("1.5Gi")}});
    let containers = json!([{"name": "c", "image": "none"}]);
    let disk = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d";
    let full = [
        (
            VOLUME,
            json!({
                "spec": {
                    "capacity": size("1e9"), "accessModes": modes, "csi": csi, "volumeMode": "Block",
                    "claimRef": {"kind": "PersistentVolumeClaim", "namespace": "ns", "name": "data", "uid": "u", "resourceVersion": "5"},
                    "persistentVolumeReclaimPolicy": "Delete", "storageClassName": "fast",
                    "mountOptions": ["ro", "soft"], "nodeAffinity": {"required": nodes},
                    "volumeAttributesClassName": "gold",
                },
                "status": {"phase": "Released", "message": "m", "reason": "r"},
            }),
        ),
        volume(
            json!({"gcePersistentDisk": {"pdName": "pd", "fsType": "xfs", "partition": 2, "readOnly": true}}),
        ),
        volume(
            json!({"awsElasticBlockStore": {"volumeID": "vol-1", "fsType": "xfs", "partition": 3, "readOnly": true}}),
        ),
        volume(
            json!({"cinder": {"volumeID": "c", "fsType": "xfs", "readOnly": true, "secretRef": secret("s")}}),
        ),
        volume(
            json!({"azureFile": {"secretName": "s", "shareName": "share", "readOnly": true, "secretNamespace": "ns"}}),
        ),
        volume(
            json!({"vsphereVolume": {"volumePath": "[ds] a.vmdk", "fsType": "xfs", "storagePolicyName": "p", "storagePolicyID": "i"}}),
        ),
        volume(
            json!({"azureDisk": {"diskName": "d", "diskURI": disk, "cachingMode": "None", "fsType": "xfs", "readOnly": true, "kind": "Managed"}}),
        ),
        volume(json!({"portworxVolume": {"volumeID": "px", "fsType": "xfs", "readOnly": true}})),
        (
            CLAIM,
            json!({
                "spec": claim.clone().with(json!({
                    "resources": {"limits": size("9Gi")}, "selector": labels, "volumeName": "pv",
                    "storageClassName": "fast", "volumeMode": "Block", "volumeAttributesClassName": "gold",
                    "dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s"},
                })),
                "status": {
                    "phase": "Bound", "accessModes": modes, "capacity": size("2Gi"),
                    "conditions": [
                        {"type": "Resizing", "status": "True", "reason": "r", "message": "m"},
                        {"type": "ModifyingVolume", "status": ""},
                    ],
                    "allocatedResources": size("3Gi"), "allocatedResourceStatuses": size("NodeResizePending"),
                    "currentVolumeAttributesClassName": "silver",
                    "modifyVolumeStatus": {"targetVolumeAttributesClassName": "bronze", "status": "InProgress"},
                },
            }),
        ),
        (
            CLAIM,
            json!({"spec": claim.clone().with(json!({
                "storageClassName": "", "selector": {},
                "dataSourceRef": {"kind": "PersistentVolumeClaim", "name": "origin", "namespace": "other"},
            }))}),
        ),
        (
            ATTACHMENT,
            json!({
                "spec": {"attacher": "d.example.com", "nodeName": "n", "source": {"inlineVolumeSpec": {"accessModes": modes, "csi": csi}}},
                "status": {
                    "attached": true, "attachmentMetadata": {"device": "/dev/x"},
                    "attachError": {"message": "a"}, "detachError": {"message": "d"},
                },
            }),
        ),
        (
            CLASS,
            json!({
                "provisioner": "d.example.com", "parameters": {"type": "ssd", "empty": ""},
                "reclaimPolicy": "Retain", "mountOptions": ["ro", "soft"], "allowVolumeExpansion": true,
                "volumeBindingMode": "WaitForFirstConsumer",
                "allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["a", "b"]}]}],
            }),
        ),
        (ATTRIBUTES_CLASS, json!({"driverName": "d.example.com", "parameters": {"iops": "1"}})),
        (CSI_DRIVER, json!({"spec": {"storageCapacity": true, "attachRequired": false}})),
        (
            CAPACITY,
            json!({"storageClassName": "fast", "nodeTopology": labels, "capacity": "0", "maximumVolumeSize": "1Ti"}),
        ),
        (
            NODE,
            json!({"spec": {"unschedulable": true, "taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}}),
        ),
        (
            CSI_NODE,
            json!({"spec": {"drivers": [
                {"name": "d.example.com", "nodeID": "i-1", "topologyKeys": ["zone", "rack"]},
                {"name": "e.example.com", "nodeID": "i-2"},
            ]}}),
        ),
        (
            POD,
            json!({"spec": {
                "containers": containers, "nodeName": "n", "nodeSelector": {"disk": "ssd"},
                "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nodes}},
                "tolerations": [{"key": "k", "operator": "Equal", "value": "v", "effect": "NoSchedule"}, {"operator": "Exists"}],
                "volumes": [
                    {"name": "a", "persistentVolumeClaim": {"claimName": "data"}},
                    {"name": "b", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}},
                    {"name": "c", "emptyDir": {}},
                ],
            }}),
        ),
        (
            EVENT,
            json!({
                "involvedObject": {"kind": "PersistentVolumeClaim", "namespace": namespace, "name": "data", "uid": "u"},
                "reason": "Failed", "message": "m", "type": "Warning", "source": {"component": "c", "host": "h"},
                "firstTimestamp": "2026-01-02T03:04:05Z", "lastTimestamp": "1970-01-01T00:00:00Z",
                "series": {"count": 2, "lastObservedTime": "2026-01-02T03:04:06.123456Z"},
            }),
        ),
    ];
    let bare = [
        volume(json!({"csi": bare_csi, "claimRef": {}})),
        volume(json!({"gcePersistentDisk": {"pdName": "pd"}})),
        volume(json!({"awsElasticBlockStore": {"volumeID": "vol-1"}})),
        volume(json!({"cinder": {"volumeID": "c"}})),
        volume(json!({"azureFile": {"secretName": "s", "shareName": "share"}})),
        volume(json!({"vsphereVolume": {"volumePath": "[ds] a.vmdk"}})),
        volume(
            json!({"azureDisk": {"diskName": "d", "diskURI": disk, "kind": "Managed", "fsType": ""}}),
        ),
        volume(json!({"portworxVolume": {"volumeID": "px"}})),
        volume(json!({"nfs": {"server": "nfs.invalid", "path": "/"}})),
        (CLAIM, json!({"spec": claim})),
        (
            ATTACHMENT,
            json!({"spec": {"attacher": "d.example.com", "nodeName": "n", "source": {"persistentVolumeName": "pv"}}}),
        ),
        (CLASS, json!({"provisioner": "d.example.com"})),
        (CSI_DRIVER, json!({"spec": {}})),
        (CAPACITY, json!({"storageClassName": "fast"})),
        (CAPACITY, json!({"storageClassName": "fast", "nodeTopology": {}})),
        (NODE, json!({})),
        (CSI_NODE, json!({"spec": {"drivers": []}})),
        (POD, json!({"spec": {"containers": containers}})),
        (EVENT, json!({"involvedObject": {"namespace": namespace}})),
    ];
    let metadata = json!({"metadata": {
        "labels": {"a": "b", "empty": ""},
        "annotations": {"note": "é\n\"", "empty": ""},
        "finalizers": ["example.com/a", "example.com/b"],
        "ownerReferences": [
            {"apiVersion": "example.com/v1", "kind": "Owner", "name": "a", "uid": "1", "controller": true, "blockOwnerDeletion": false},
            {"apiVersion": "example.com/v1", "kind": "Owner", "name": "b", "uid": "2"},
        ],
    }});
    let full = full.into_iter().map(|(kind, object)| (kind, object.with(metadata.clone())));
    let named = |(n, (kind, object)): (usize, (Kind, Value))| {
        (kind, kind.named(&format!("sample-{n}")).with(object))
    };
    full.chain(bare).enumerate().map(named).collect()
}
