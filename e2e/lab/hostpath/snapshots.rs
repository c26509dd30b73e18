//! Snapshots of csi-driver-host-path's volumes, asked for as a user does: the real snapshot
//! controller makes, binds and releases their contents.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use chandler_e2e::prelude::*;
use chandler_e2e::process::Process;

use super::{backend, recorded};

/// The claims whose snapshots are taken. Together they are the group.
const CLAIMS: [&str; 2] = ["db", "log"];
const CLASS_NAME: &str = "copies";

pub async fn run(bed: &Bed, controller: &Path) -> Result<()> {
    let mut command = Command::new(controller);
    command.arg("--kubeconfig").arg(&bed.cluster.kubeconfig);
    command.args(["--feature-gates=CSIVolumeGroupSnapshot=true", "-v=2"]);
    let _controller = Process::spawn(command, &bed.dir.join("snapshot-controller.log"))?;
    for kind in [SNAPSHOT_CLASS, GROUP_CLASS] {
        bed.create(bed.snapshot_class(kind, CLASS_NAME, json!({}))).await?;
    }
    for name in CLAIMS {
        provision(bed, name, json!({"metadata": {"labels": {"app": "shop"}}})).await?;
    }
    let content = single(bed).await?;
    import(bed, &content).await?;
    delete(bed, SNAPSHOT, "nightly").await?;

    let content = group(bed).await?;
    import_group(bed, &content).await?;
    delete(bed, GROUP_SNAPSHOT, "shop").await
}

/// Returns the snapshot's content.
async fn single(bed: &Bed) -> Result<Value> {
    write(bed, "db", "monday").await?;
    let source = json!({"persistentVolumeClaimName": "db"});
    let spec = json!({"source": source, "volumeSnapshotClassName": CLASS_NAME});
    let snapshot = create_ready(bed, SNAPSHOT, "nightly", spec).await?;
    let content = snapshot.text("/status/boundVolumeSnapshotContentName");
    let content = bed.taken(SNAPSHOT_CONTENT, content).await?;
    let [taken] = &backend(bed, "Snapshots").await?[..] else {
        bail!("the driver has not one snapshot")
    };
    ensure!(taken["Name"] == format!("snapshot-{}", snapshot.uid()), "the driver took {taken}");
    ensure!(content["status"] == status_of(taken)?, "{content} does not describe {taken}");
    ensure!(snapshot["status"]["restoreSize"] == "1Gi", "wrong size in {snapshot}");
    println!("ok  snapshot: its content has the driver's handle, time and size");

    write(bed, "db", "tuesday").await?;
    restores(bed, "nightly", "db-restored", &data("db", "monday")).await?;
    println!("ok  restore: the new volume has the data from before the last write");
    Ok(content)
}

/// A second content for the same snapshot, which only ListSnapshots can describe.
async fn import(bed: &Bed, original: &Value) -> Result<()> {
    let content = bed.imported_content("imported", original.text("/status/snapshotHandle"));
    let spec = json!({"deletionPolicy": "Retain", "volumeSnapshotRef": {"uid": null}});
    bed.create(content.with(json!({"metadata": {"finalizers": null}, "spec": spec}))).await?;
    let spec = json!({"source": {"volumeSnapshotContentName": "imported"}});
    create_ready(bed, SNAPSHOT, "imported", spec).await?;
    let content = bed.get(SNAPSHOT_CONTENT, "imported").await?;
    ensure!(content["status"] == original["status"], "{content} differs from {original}");
    restores(bed, "imported", "db-imported", &data("db", "monday")).await?;

    for kind in [SNAPSHOT, SNAPSHOT_CONTENT] {
        bed.delete(kind, "imported").await?;
        bed.gone(kind, "imported").await?;
    }
    ensure!(backend(bed, "Snapshots").await?.len() == 1, "a retained snapshot was deleted");
    println!("ok  import: it restores the same data, and Retain keeps the snapshot");
    Ok(())
}

/// Returns the group's content.
async fn group(bed: &Bed) -> Result<Value> {
    for claim in CLAIMS {
        write(bed, claim, "wednesday").await?;
    }
    let source = json!({"selector": {"matchLabels": {"app": "shop"}}});
    let spec = json!({"source": source, "volumeGroupSnapshotClassName": CLASS_NAME});
    let group = create_ready(bed, GROUP_SNAPSHOT, "shop", spec).await?;
    let content = group.text("/status/boundVolumeGroupSnapshotContentName");
    let content = bed.taken(GROUP_CONTENT, content).await?;
    let [taken] = &backend(bed, "GroupSnapshots").await?[..] else {
        bail!("the driver has not one group snapshot")
    };
    ensure!(content["status"]["volumeGroupSnapshotHandle"] == taken["Id"], "it took {taken}");

    for claim in CLAIMS {
        write(bed, claim, "thursday").await?;
        let member = eventually("a claim's member", async || {
            let mut members = bed.list(SNAPSHOT).await?.into_iter();
            members
                .find(|it| it["spec"]["source"]["persistentVolumeClaimName"] == claim)
                .filter(is_ready)
                .context("none is ready")
        });
        let member = member.await?;
        restores(bed, member.name(), &format!("{claim}-of-group"), &data(claim, "wednesday"))
            .await?;
    }
    let count = backend(bed, "Snapshots").await?.len();
    ensure!(count == CLAIMS.len(), "the driver has {count} snapshots for the group");
    println!("ok  group snapshot: each of its {count} members restores its own claim's data");
    Ok(content)
}

/// A second content for the same group, which only GetVolumeGroupSnapshot can describe.
async fn import_group(bed: &Bed, original: &Value) -> Result<()> {
    let members = original.items("/status/volumeSnapshotInfoList");
    let handles = json!({
        "volumeGroupSnapshotHandle": original["status"]["volumeGroupSnapshotHandle"],
        "volumeSnapshotHandles": Vec::from_iter(members.iter().map(|it| &it["snapshotHandle"])),
    });
    let spec = json!({
        "deletionPolicy": "Retain",
        "source": {"volumeHandles": null, "groupSnapshotHandles": handles},
        "volumeGroupSnapshotRef": {"uid": null},
    });
    let content = bed.group_content("imported", CLASS_NAME, &[]);
    bed.create(content.with(json!({"metadata": {"finalizers": null}, "spec": spec}))).await?;
    let spec = json!({"source": {"volumeGroupSnapshotContentName": "imported"}});
    let group = create_ready(bed, GROUP_SNAPSHOT, "imported", spec).await?;
    let time = &original["status"]["creationTime"];
    ensure!(group["status"]["creationTime"] == *time, "{group} was not taken at {time}");

    for kind in [GROUP_SNAPSHOT, GROUP_CONTENT] {
        bed.delete(kind, "imported").await?;
        bed.gone(kind, "imported").await?;
    }
    ensure!(backend(bed, "GroupSnapshots").await?.len() == 1, "a retained group was deleted");
    println!("ok  group import: it has the driver's time, and Retain keeps the group");
    Ok(())
}

/// Deletes the last snapshot or group, and checks that nothing is left of it.
async fn delete(bed: &Bed, kind: Kind, name: &str) -> Result<()> {
    bed.delete(kind, name).await?;
    for kind in [GROUP_SNAPSHOT, GROUP_CONTENT, SNAPSHOT, SNAPSHOT_CONTENT] {
        wait(&format!("no {}", kind.plural), async || Ok(bed.list(kind).await?.is_empty())).await?;
    }
    for list in ["Snapshots", "GroupSnapshots"] {
        ensure!(backend(bed, list).await?.is_empty(), "the driver still has {list}");
    }
    wait("no row", async || Ok(bed.rows("snapshotoperations").await?.is_empty())).await?;
    println!("ok  delete the {}: the cluster and the driver have nothing left", kind.kind);
    Ok(())
}

async fn create_ready(bed: &Bed, kind: Kind, name: &str, spec: Value) -> Result<Value> {
    bed.create(kind.named(name).with(json!({"spec": spec}))).await?;
    bed.until(kind, name, is_ready).await
}

fn is_ready(snapshot: &Value) -> bool {
    snapshot["status"]["readyToUse"] == true
}

/// The status of a content for a snapshot in the driver's state file.
fn status_of(snapshot: &Value) -> Result<Value> {
    let time = &snapshot["CreationTime"];
    let seconds = time["seconds"].as_i64().context("the driver's snapshot has no time")?;
    Ok(json!({
        "snapshotHandle": snapshot["Id"],
        "creationTime": seconds * 1_000_000_000 + time["nanos"].as_i64().unwrap_or_default(),
        "restoreSize": snapshot["SizeBytes"],
        "readyToUse": true,
    }))
}

/// Creates a claim with these further fields, and a pod that uses it.
async fn provision(bed: &Bed, name: &str, fields: Value) -> Result<()> {
    bed.create(bed.claim(name, "fast", "1Gi").with(fields)).await?;
    bed.create(bed.pod(name, &[name])).await?;
    bed.bound(name).await.map(drop)
}

/// Restores a snapshot into a new claim, whose data must then be `expected`.
async fn restores(bed: &Bed, snapshot: &str, claim: &str, expected: &str) -> Result<()> {
    let source =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT.kind, "name": snapshot});
    provision(bed, claim, json!({"spec": {"dataSource": source}})).await?;
    let found = fs::read_to_string(file(bed, claim).await?).context("reading the restored file")?;
    ensure!(found == expected, "{claim} has {found:?} in place of {expected:?}");
    Ok(())
}

async fn write(bed: &Bed, claim: &str, day: &str) -> Result<()> {
    Ok(fs::write(file(bed, claim).await?, data(claim, day))?)
}

fn data(claim: &str, day: &str) -> String {
    format!("what {claim} held on {day}")
}

async fn file(bed: &Bed, claim: &str) -> Result<PathBuf> {
    let volume = recorded(bed, &bed.bound(claim).await?).await?;
    Ok(Path::new(volume.text("/VolPath")).join("diary"))
}
