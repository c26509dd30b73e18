//! Plays about snapshots, in which the play stands in for the snapshot controller.

use std::path::Path;

use chandler_e2e::bed::Cast;
use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;

use super::stage::Stage;

pub async fn single(s: &Stage<'_>) -> Result<()> {
    let volume = s.driver.add_volume("data", GIB, s.zone("a")).await?.id;
    let secret = add_class(s, SNAPSHOT_CLASS, "snapshotter-list", "snapshot").await?;
    s.create(s.dynamic_content("plain", "gold", &volume)).await?;
    s.taken(SNAPSHOT_CONTENT, "plain").await?;
    let retain = json!({"spec": {"deletionPolicy": "Retain"}});
    s.create(s.dynamic_content("kept", "gold", &volume).with(retain)).await?;
    let kept = s.taken(SNAPSHOT_CONTENT, "kept").await?;
    let class = json!({"spec": {"volumeSnapshotClassName": s.name("gold")}});
    let import = s.imported_content("imported", kept.text("/status/snapshotHandle"));
    s.create(import.with(class).with(secret.clone())).await?;
    s.taken(SNAPSHOT_CONTENT, "imported").await?;

    let upload = s.driver.inject(Fault::on(Method::CreateSnapshot).not_ready()).await?;
    s.create(s.dynamic_content("slow", "gold", &volume).with(secret.clone())).await?;
    s.until(SNAPSHOT_CONTENT, "slow", |it| it["status"]["snapshotHandle"].is_string()).await?;
    s.driver.clear(upload).await?;
    s.taken(SNAPSHOT_CONTENT, "slow").await?;

    let refusal = Fault::on(Method::CreateSnapshot).fail(Code::InvalidArgument, "no");
    let refusal = s.driver.inject(refusal).await?;
    s.create(s.dynamic_content("refused", "gold", &volume).with(secret)).await?;
    s.event_saying(&s.name("refused"), "SnapshotCreationFailed", "desc = no").await?;
    s.driver.clear(refusal).await?;
    s.taken(SNAPSHOT_CONTENT, "refused").await.map(drop)
}

pub async fn group(s: &Stage<'_>) -> Result<()> {
    let mut volumes = Vec::new();
    for name in ["data", "log"] {
        volumes.push(s.driver.add_volume(name, GIB, s.zone("a")).await?.id);
    }
    let secret = add_class(s, GROUP_CLASS, "group-snapshotter-get", "groupsnapshot").await?;
    s.create(s.group_content("all", "gold", &volumes).with(secret)).await?;
    let group = s.taken(GROUP_CONTENT, "all").await?;
    for (index, name) in ["data", "log"].into_iter().enumerate() {
        s.add_member(name, &group, index).await?;
    }
    let members = group.items("/status/volumeSnapshotInfoList");
    let handles = json!({
        "volumeGroupSnapshotHandle": group["status"]["volumeGroupSnapshotHandle"],
        "volumeSnapshotHandles": Vec::from_iter(members.iter().map(|it| &it["snapshotHandle"])),
    });
    let source = json!({"volumeHandles": null, "groupSnapshotHandles": handles});
    let import = json!({"spec": {"source": source, "deletionPolicy": "Retain"}});
    s.create(s.group_content("imported", "gold", &[]).with(import)).await?;
    s.taken(GROUP_CONTENT, "imported").await.map(drop)
}

/// Adds the class `gold` with a secret for look-ups. Returns a content's reference to another secret.
async fn add_class(s: &Stage<'_>, kind: Kind, look_up: &str, group: &str) -> Result<Value> {
    for name in ["reader", "writer"] {
        s.create(s.secret(name, &[("for", name)])).await?;
    }
    let parameters = json!({
        "tier": "gold",
        format!("csi.storage.k8s.io/{look_up}-secret-name"): "reader",
        format!("csi.storage.k8s.io/{look_up}-secret-namespace"): s.namespace,
    });
    s.create(s.snapshot_class(kind, "gold", parameters)).await?;
    Ok(json!({"metadata": {"annotations": {
        format!("{group}.storage.kubernetes.io/deletion-secret-name"): "writer",
        format!("{group}.storage.kubernetes.io/deletion-secret-namespace"): s.namespace,
    }}}))
}

/// Go, Chandler and Go again lead in turn. Each of the first two is killed with a snapshot that is
/// ready, an upload, and two creates that have had their effect and no answer.
pub async fn handover(bed: &Bed, programs: &Path) -> Result<String> {
    let driver = bed.driver().await?;
    let volume = driver.add_volume("data", GIB, bed.zone("a")).await?.id;
    bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "gold", json!({}))).await?;
    // The Go sidecar overlooks a deletion that comes during its create, until its next resync.
    let start = async |cast: Cast<'_>| {
        cast.snapshotter(bed).args(SHORT_LEASE).args(["--resync-period=2s"]).start().await
    };
    let mut leader = start(Cast::Go(programs)).await?;
    for (reign, successor) in [Cast::Chandler, Cast::Go(programs)].into_iter().enumerate() {
        let names = ["ready", "uploading", "wanted", "unwanted"].map(|it| format!("{it}-{reign}"));
        let [ready, uploading, wanted, unwanted] = &names;
        bed.create(bed.dynamic_content(ready, "gold", &volume)).await?;
        bed.taken(SNAPSHOT_CONTENT, ready).await?;
        let standby = start(successor).await?;
        let create =
            |name: &str| Fault::on(Method::CreateSnapshot).volume(&format!("snapshot-uid-{name}"));
        for fault in [
            create(uploading).not_ready(),
            create(wanted).hold_reply(),
            create(unwanted).hold_reply(),
        ] {
            driver.inject(fault).await?;
        }
        for name in [uploading, wanted, unwanted] {
            bed.create(bed.dynamic_content(name, "gold", &volume)).await?;
        }
        wait("four snapshots", async || Ok(driver.snapshots().await?.len() == 4)).await?;
        leader.kill();
        leader = standby;
        bed.discard(SNAPSHOT_CONTENT, unwanted).await?;
        driver.clear_all().await?;
        for name in [ready, uploading, wanted] {
            bed.taken(SNAPSHOT_CONTENT, name).await?;
            bed.discard(SNAPSHOT_CONTENT, name).await?;
        }
        wait("all to go", async || Ok(bed.list(SNAPSHOT_CONTENT).await?.is_empty())).await?;
        ensure!(driver.snapshots().await?.is_empty(), "the backend has snapshots with no content");
    }
    Ok("each side finished and deleted the other's 4 snapshots; none leaked".into())
}
