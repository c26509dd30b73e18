//! The driver's containers, and the pods that use its volumes.

use chandler_e2e::driver::{Config, Driver};
use chandler_e2e::prelude::*;

use super::DISCOVERY_PATIENCE;
use super::images::{DRIVER, SANDBOX};
use super::kubelet::NODE_NAME;

const KUBELET: &str = "/var/lib/kubelet";

/// A controller container for the driver `name`. It mounts [`backend_volume`].
pub fn driver_container(bed: &Bed, name: &str) -> Value {
    json!({
        "name": "driver",
        "image": DRIVER,
        "args": [
            format!("--name={name}"),
            "--dir=/backend",
            "--csi-address=/csi/csi.sock",
            "--node-expansion",
            format!("--pool=100Gi@{}=a", bed.topology_key),
        ],
        "volumeMounts": [{"name": "backend", "mountPath": "/backend"}],
    })
}

/// The folder that all of one driver's containers share as their storage system.
pub fn backend_volume(bed: &Bed, driver: &str) -> Value {
    host_volume("backend", &bed.dir.join(driver).display().to_string())
}

pub fn backend(bed: &Bed) -> Driver {
    Driver::new(&Config::new(bed.dir.join(&bed.driver_name)))
}

fn host_volume(name: &str, path: &str) -> Value {
    json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
}

/// `object` with more items in one of its lists.
pub fn append(object: Value, list: &str, more: impl IntoIterator<Item = Value>) -> Value {
    let items: Vec<_> = object.items(&format!("/{list}")).iter().cloned().chain(more).collect();
    object.with(json!({list: items}))
}

/// The container of the driver `name` on the node, and its volumes but for the socket's.
pub fn node_container(bed: &Bed, name: &str) -> (Value, Value) {
    let pods = format!("{KUBELET}/pods");
    let args = [
        format!("--node-id={NODE_NAME}"),
        format!("--segment={}=a", bed.topology_key),
        "--registration-dir=/registration".to_owned(),
        format!("--kubelet-csi-address={KUBELET}/plugins/{name}/csi.sock"),
    ];
    let mounts = [
        json!({"name": "registration", "mountPath": "/registration"}),
        json!({"name": "pods", "mountPath": pods, "mountPropagation": "Bidirectional"}),
    ];
    let container = append(driver_container(bed, name), "args", args.map(Value::from));
    let privileged = json!({"securityContext": {"privileged": true}});
    let volumes = json!([
        backend_volume(bed, name),
        host_volume("registration", &format!("{KUBELET}/plugins_registry")),
        host_volume("pods", &pods),
    ]);
    (append(container, "volumeMounts", mounts).with(privileged), volumes)
}

pub async fn start_node_plugin(bed: &Bed) -> Result<()> {
    let (container, volumes) = node_container(bed, &bed.driver_name);
    let container =
        append(container, "volumeMounts", [json!({"name": "csi", "mountPath": "/csi"})]);
    let socket = host_volume("csi", &format!("{KUBELET}/plugins/{}", bed.driver_name));
    let spec = append(json!({"containers": [container], "volumes": volumes}), "volumes", [socket]);
    let pod = POD.named("node-plugin").with(json!({"spec": spec}));
    bed.until(SERVICE_ACCOUNT, "default", |_| true).await?;
    bed.create(bed.csi_driver()).await?;
    bed.create(bed.class("immediate")).await?;
    bed.create(bed.late_class("late")).await?;
    bed.create(pod).await?;
    bed.until(CSI_NODE, NODE_NAME, |node| !node.items("/spec/drivers").is_empty()).await.map(drop)
}

/// Starts a pod named after `claim`, which mounts it at the same name.
pub async fn start_pod(bed: &Bed, claim: &str) -> Result<()> {
    let mut pod = bed.pod(claim, &[claim]);
    pod["spec"]["containers"][0]["image"] = SANDBOX.into();
    bed.create(
        pod.with(json!({"spec": {"nodeSelector": null, "terminationGracePeriodSeconds": 1}})),
    )
    .await?;
    bed.until(POD, claim, |pod| pod["status"]["phase"] == "Running").await.map(drop)
}

/// Ends the pod and waits for its volume's detach.
pub async fn stop_pod(bed: &Bed, claim: &str) -> Result<()> {
    bed.delete(POD, claim).await?;
    bed.gone(POD, claim).await?;
    wait("the detach", async || Ok(backend(bed).attachments().await?.is_empty())).await
}

pub async fn write(bed: &Bed, claim: &str, text: &str) -> Result<()> {
    let script = format!("echo {text} > /{claim}/file");
    bed.kubectl(["exec", claim, "--", "/busybox", "sh", "-c", &script]).await.map(drop)
}

pub async fn expect_text(bed: &Bed, claim: &str, text: &str) -> Result<()> {
    let path = format!("/{claim}/file");
    let read = bed.kubectl(["exec", claim, "--", "/busybox", "cat", &path]).await?;
    ensure!(read.trim() == text, "the volume holds {read:?}");
    Ok(())
}

/// Grows a claim that is in use, which takes the kubelet's help.
pub async fn grow(bed: &Bed, claim: &str, size: &str) -> Result<()> {
    let on_node = async || anyhow::Ok(backend(bed).calls_of(Method::NodeExpandVolume).await?.len());
    let before = on_node().await?;
    bed.resize(claim, size).await?;
    bed.until(CLAIM, claim, |claim| claim["status"]["capacity"]["storage"] == size).await?;
    ensure!(on_node().await? > before, "the kubelet was not asked to grow the file system");
    Ok(())
}

/// Deletes every claim, and checks that the backend ends up empty.
pub async fn delete_claims(bed: &Bed) -> Result<()> {
    bed.kubectl(["delete", "persistentvolumeclaims", "--all", "--wait=false"]).await?;
    wait("the PVs to go", async || Ok(bed.list(VOLUME).await?.is_empty())).await?;
    let left = backend(bed).volumes().await?;
    ensure!(left.is_empty(), "the backend still has {left:?}");
    Ok(())
}

/// Waits until `kubectl get capacity`, through the Service, shows this class.
pub async fn expect_capacity(bed: &Bed, class: &str) -> Result<()> {
    expect_row(bed, "capacity", &[class, "Gi"]).await
}

/// Waits until kubectl shows a row with all these words.
pub async fn expect_row(bed: &Bed, resource: &str, words: &[&str]) -> Result<()> {
    eventually_within(DISCOVERY_PATIENCE, &format!("a row of {resource}"), async || {
        let table = bed.kubectl(["get", resource]).await?;
        ensure!(table.lines().any(|row| words.iter().all(|word| row.contains(word))), "{table}");
        Ok(())
    })
    .await
}
