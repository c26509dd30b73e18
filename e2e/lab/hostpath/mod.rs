//! The life cycle of volumes and snapshots against csi-driver-host-path.
//!
//! The test driver is built from our own protobuf definitions, so a wrong field number would go
//! unnoticed with it. Each step here checks what a driver that others wrote has recorded.

mod snapshots;

use std::path::Path;
use std::process::Command;

use chandler_e2e::cluster::definitions::REAL_SNAPSHOT_CRDS;
use chandler_e2e::prelude::*;
use chandler_e2e::process::Process;

const TOPOLOGY_KEY: &str = "topology.hostpath.csi/node";
const NODE_NAME: &str = "node-1";

pub async fn run(programs: &Path) -> Result<()> {
    let plugin = crate::prebuilt(programs, "hostpathplugin")?;
    let controller = crate::prebuilt(programs, "snapshot-controller").ok();
    ensure!(
        controller.is_none() || std::env::var_os(REAL_SNAPSHOT_CRDS).is_some(),
        "snapshot-controller needs its own CRDs; give their folder as {REAL_SNAPSHOT_CRDS}=..."
    );
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    Bed::run_alone(cluster, "hostpath", async |bed| {
        "hostpath.csi.k8s.io".clone_into(&mut bed.driver_name);
        TOPOLOGY_KEY.clone_into(&mut bed.topology_key);
        let _driver = start_driver(bed, &plugin)?;
        bed.add_node(NODE_NAME, NODE_NAME).await?;
        bed.create(bed.csi_driver()).await?;
        bed.create(bed.late_class("fast").with(json!({"parameters": {"kind": "fast"}}))).await?;
        let flags = ["--enable-capacity", "--capacity-ownerref-level=-1", "--reconcile-sync=1s"];
        let chandler = bed.chandler().rights(Rights::documented().snapshotter()).args(flags);
        let parts = "--controllers=provisioner,attacher,resizer,snapshotter";
        let chandler = chandler.args([parts]).api().start().await?;
        chandler.ready().await?;
        bed.register_api(chandler.secure_port).await?;

        capacity_is(bed, "20Gi").await?;
        let volume = provision_and_attach(bed).await?;
        capacity_is(bed, "19Gi").await?;
        expand(bed, &volume).await?;
        if bed.cluster.attributes_class_version().is_some() {
            modify(bed).await?;
        }
        clone(bed, &volume).await?;
        match &controller {
            Some(controller) => snapshots::run(bed, controller).await?,
            None => println!("NOT RUN  snapshots: {programs:?} has no snapshot-controller"),
        }
        delete(bed).await?;
        let leaks = chandler.metrics().await?.sum("chandler_possible_leaks_total", &[]);
        ensure!(leaks == 0.0, "Chandler has reported {leaks} possible leaks");
        capacity_is(bed, "20Gi").await
    })
    .await
}

fn start_driver(bed: &Bed, plugin: &Path) -> Result<Process> {
    let mut command = Command::new(plugin);
    command.arg(format!("--endpoint=unix://{}", bed.socket.display()));
    command.arg("--statedir").arg(bed.dir.join("state")).args(["--nodeid", NODE_NAME]);
    command.args(["--capacity=fast=20Gi", "--enable-attach", "--check-volume-lifecycle", "-v=5"]);
    command.args(["--enable-controller-modify-volume", "--accepted-mutable-parameter-names=tier"]);
    Process::spawn(command, &bed.dir.join("hostpathplugin.log"))
}

/// The `Volumes`, `Snapshots` or `GroupSnapshots` in the driver's own state file.
async fn backend(bed: &Bed, list: &str) -> Result<Vec<Value>> {
    // The driver rewrites the file in place.
    let state: Value = eventually("a whole state file", async || {
        Ok(serde_json::from_slice(&std::fs::read(bed.dir.join("state/state.json"))?)?)
    })
    .await?;
    Ok(state.items(&format!("/{list}")).to_vec())
}

async fn recorded(bed: &Bed, volume: &Value) -> Result<Value> {
    let handle = volume.text("/spec/csi/volumeHandle");
    backend(bed, "Volumes")
        .await?
        .into_iter()
        .find(|v| v["VolID"] == handle)
        .context("the driver lacks the volume")
}

async fn capacity_is(bed: &Bed, free: &str) -> Result<()> {
    eventually(&format!("{free} to be free"), async || {
        for rows in [bed.list(CAPACITY).await?, bed.rows("csistoragecapacities").await?] {
            let sizes: Vec<_> = rows.iter().map(|row| row.text("/capacity")).collect();
            ensure!(sizes == [free], "the sizes are {sizes:?}");
            ensure!(rows[0]["nodeTopology"]["matchLabels"] == json!({TOPOLOGY_KEY: NODE_NAME}));
        }
        Ok(())
    })
    .await?;
    println!("ok  capacity: {free} is free, in the native object and in the live API");
    Ok(())
}

async fn provision_and_attach(bed: &Bed) -> Result<Value> {
    bed.create(bed.claim("data", "fast", "1Gi")).await?;
    bed.create(bed.pod("app", &["data"])).await?;
    let volume = bed.bound("data").await?;
    let made = recorded(bed, &volume).await?;
    ensure!(made["VolName"] == volume.name() && made["VolSize"] == GIB, "the driver made {made}");
    let term = "/spec/nodeAffinity/required/nodeSelectorTerms/0/matchExpressions/0";
    ensure!(volume.text(&format!("{term}/values/0")) == NODE_NAME, "wrong affinity in {volume}");
    println!("ok  provision: {} has 1Gi on {NODE_NAME}", volume.name());

    bed.attached(volume.name()).await?;
    ensure!(recorded(bed, &volume).await?["Attached"] == true, "the driver knows of no attachment");
    println!("ok  attach");
    Ok(volume)
}

async fn expand(bed: &Bed, volume: &Value) -> Result<()> {
    bed.resize("data", "2Gi").await?;
    bed.until(CLAIM, "data", |claim| claim.condition("FileSystemResizePending").is_some()).await?;
    ensure!(bed.get(VOLUME, volume.name()).await?["spec"]["capacity"]["storage"] == "2Gi");
    ensure!(recorded(bed, volume).await?["VolSize"] == 2 * GIB, "the driver's volume did not grow");
    println!("ok  expand: the volume has 2Gi, and the claim waits for the kubelet's step");
    Ok(())
}

async fn modify(bed: &Bed) -> Result<()> {
    bed.create(bed.attributes_class("gold", json!({"tier": "gold"}))).await?;
    bed.patch(CLAIM, "data", json!({"spec": {"volumeAttributesClassName": "gold"}})).await?;
    bed.until(CLAIM, "data", |claim| claim["status"]["currentVolumeAttributesClassName"] == "gold")
        .await?;
    println!("ok  modify");
    Ok(())
}

async fn clone(bed: &Bed, source: &Value) -> Result<()> {
    let file = |volume: &Value| Path::new(volume.text("/VolPath")).join("greeting");
    std::fs::write(file(&recorded(bed, source).await?), "hello")?;
    let from = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": "data"}}});
    bed.create(bed.claim("copy", "fast", "2Gi").with(from)).await?;
    bed.create(bed.pod("copier", &["copy"])).await?;
    let copy = recorded(bed, &bed.bound("copy").await?).await?;
    ensure!(std::fs::read_to_string(file(&copy))? == "hello", "the clone has other data");
    println!("ok  clone: the copy has the source's data");
    Ok(())
}

async fn delete(bed: &Bed) -> Result<()> {
    for kind in [POD, CLAIM] {
        for object in bed.list(kind).await? {
            bed.delete(kind, object.name()).await?;
        }
    }
    for kind in [ATTACHMENT, CLAIM, VOLUME] {
        wait(&format!("no {}", kind.plural), async || Ok(bed.list(kind).await?.is_empty())).await?;
    }
    ensure!(backend(bed, "Volumes").await?.is_empty(), "the driver still has volumes");
    println!("ok  detach and delete: the driver has no volume left");
    Ok(())
}
