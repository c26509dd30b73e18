//! A play for each in-tree plugin: classes with its special parameters, static PVs, and an
//! attachment that the backend loses.

use chandler_e2e::in_tree::{Plugin, ZONE_PREFIX};
use chandler_e2e::prelude::*;

use super::stage::Stage;

const ZONE: &str = "topology.kubernetes.io/zone";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";

/// The ID of the backend's volume behind the static PV, which is the first to be made.
const STATIC: &str = "vol-1";

pub async fn ebs(s: &Stage<'_>) -> Result<()> {
    let parameters = json!({"fsType": "xfs", "iopsPerGB": "8", "type": "io1", "zone": zone("a")});
    let source = json!({"volumeID": format!("aws://{}/{STATIC}", zone("a")), "partition": 2, "readOnly": true});
    play(s, parameters, source, json!({})).await
}

pub async fn azure_disk(s: &Stage<'_>) -> Result<()> {
    let parameters = json!({"fsType": "xfs", "skuName": "Premium_LRS", "Zone": zone("a")});
    let uri = plugin(s)?.handle.replace("{id}", STATIC);
    let source =
        json!({"diskName": STATIC, "diskURI": uri, "kind": "Managed", "cachingMode": "None"});
    play(s, parameters, source, json!({})).await
}

pub async fn azure_file(s: &Stage<'_>) -> Result<()> {
    let parameters = json!({
        "skuName": "Standard_LRS",
        "csi.storage.k8s.io/node-stage-secret-name": "azure-storage-account-acme-secret",
        "csi.storage.k8s.io/node-stage-secret-namespace": s.namespace,
    });
    let source = json!({"shareName": STATIC, "secretName": "key", "secretNamespace": "keys"});
    let annotations = json!({"kubernetes.io/azure-file-resource-group": "files"});
    play(s, parameters, source, json!({"metadata": {"annotations": annotations}})).await
}

pub async fn cinder(s: &Stage<'_>) -> Result<()> {
    let parameters = json!({"fstype": "xfs", "availability": "nova", "zone": "not-special"});
    play(s, parameters, json!({"volumeID": STATIC, "fsType": "ext3", "readOnly": true}), json!({}))
        .await
}

pub async fn gce(s: &Stage<'_>) -> Result<()> {
    let parameters =
        json!({"fstype": "xfs", "type": "pd-ssd", "zones": format!("{},{}", zone("a"), zone("c"))});
    let regional = json!({
        "metadata": {"labels": {BETA_ZONE: format!("{}__{}", zone("a"), zone("b"))}},
        "spec": {"accessModes": ["ReadWriteMany", "ReadOnlyMany"]},
    });
    play(s, parameters, json!({"pdName": STATIC, "partition": 1}), regional).await
}

pub async fn portworx(s: &Stage<'_>) -> Result<()> {
    s.create(s.secret("auth", &[("auth-token", "hunter2")])).await?;
    let secret = json!({"openstorage.io/auth-secret-name": "auth", "openstorage.io/auth-secret-namespace": s.namespace});
    let parameters = secret.clone().with(json!({"repl": "2"}));
    let source = json!({"volumeID": STATIC, "readOnly": true});
    play(s, parameters, source, json!({"metadata": {"annotations": secret}})).await
}

pub async fn vsphere(s: &Stage<'_>) -> Result<()> {
    let parameters = json!({"fstype": "xfs", "DataStore": "d7", "storagePolicyName": "gold", "unknown": "dropped"});
    let source =
        json!({"volumePath": format!("[store] {STATIC}.vmdk"), "storagePolicyName": "gold"});
    play(s, parameters, source, json!({})).await
}

/// In the GCE driver's form, which supplies the project that its in-tree PVs lack.
pub fn node_id(node: &str) -> String {
    format!("projects/p/zones/{}/instances/{node}", zone(&node[..1]))
}

fn zone(short: &str) -> String {
    format!("{ZONE_PREFIX}{short}")
}

fn plugin(s: &Stage<'_>) -> Result<&'static Plugin> {
    s.plugin.context("the scenario names no plugin")
}

/// `static_fields` are merged into the PV that has `source`.
async fn play(s: &Stage<'_>, parameters: Value, source: Value, static_fields: Value) -> Result<()> {
    let plugin = plugin(s)?;
    s.driver.add_volume("static", GIB, s.zone("a")).await?;
    let static_volume = s.create(plugin.volume(s, "static", source).with(static_fields)).await?;
    s.attach("static", &static_volume, "a1").await?;

    let fields = json!({"parameters": parameters, "mountOptions": ["noatime"]});
    s.create(plugin.class(s, "special").with(fields)).await?;
    let volume = s.provision(s.claim("data", "special", "1Gi")).await?;
    s.attach("data", &volume, "a1").await?;
    let disk = s.driver.volume(volume.name()).await?.context("the driver lacks the volume")?.id;
    let lost = (disk, node_id("a1"));
    s.driver.drop_attachment(&lost.0, &lost.1).await?;
    wait("the repair", async || Ok(s.driver.attachments().await?.contains(&lost))).await?;

    // The classes of these two plugins keep their keys, so they must have the driver's.
    let key = if plugin.zone_key.contains("chandler.dev") { plugin.zone_key } else { ZONE };
    let terms = json!([{"matchLabelExpressions": [{"key": key, "values": [zone("b")]}]}]);
    s.create(plugin.class(s, "zonal").with(json!({"allowedTopologies": terms}))).await?;
    let block = json!({"spec": {"volumeMode": "Block"}});
    let raw = s.provision(s.claim("raw", "zonal", "1Gi").with(block)).await?;
    s.attach("raw", &raw, "b1").await?;

    s.create(s.class("csi")).await?;
    s.provision(s.claim("modern", "csi", "1Gi")).await?;
    s.checkpoint("attached").await?;

    s.resize("data", "2Gi").await?;
    s.until(CLAIM, "data", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await.map(drop)
}
