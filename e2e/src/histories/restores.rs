//! Stored state comes back from a backup.

use super::Outcome;
use super::stage::Stage;
use crate::driver::FaultId;
use crate::prelude::*;

/// The driver's endpoint for the cluster that a backup is restored into.
pub const SECOND_CLUSTER: &str = "second";

/// A backup tool copies open journal objects, their claims bind, and the copies are created in a
/// new cluster on the same backend: one before its controller starts, and one after.
pub async fn journal_copied(stage: &Stage<'_>) -> Result<Outcome> {
    let [zone, ..] = stage.zones();
    stage.add_node("n1", zone).await?;
    stage.create(stage.class("fast")).await?;
    let second_cluster = Cluster::start(ClusterOptions::default()).await?;
    let _first = stage.start(&["--timeout=5m"], &[]).await?;
    let (early, early_backup) = back_up_in_mid_create(stage, "early").await?;
    let (late, late_backup) = back_up_in_mid_create(stage, "late").await?;

    Bed::run_alone(second_cluster, &stage.namespace, async |second| {
        second.add_node("n1", zone).await?;
        second.create(stage.class("fast")).await?;
        second.create_all(early_backup).await?;
        let replicas = stage.start_in(second, SECOND_CLUSTER, &[], &[]).await?;
        second.create(stage.claim("own", "fast", &stage.some_size())).await?;
        stage.serve(second.bound("own")).await?;
        second.create_all(late_backup).await?;

        stage.promise_leak_rows(second, &replicas, &[&early, &late]).await?;
        stage
            .promise("the copies to cause no call", async || {
                let mut calls = stage.driver.calls().await?;
                calls.retain(|call| call.endpoint == SECOND_CLUSTER);
                calls.retain(|call| call.volume == early || call.volume == late);
                ensure!(calls.is_empty(), "they caused {}", calls.len());
                Ok(())
            })
            .await;
        stage.outcome_across(&[stage, second]).await
    })
    .await
}

/// Binds and uses a claim. Returns its volume's name, and the journal as it was during the create.
async fn back_up_in_mid_create(stage: &Stage<'_>, claim: &str) -> Result<(String, Vec<Value>)> {
    wait("an empty journal", async || Ok(stage.list(JOURNAL).await?.is_empty())).await?;
    let hold = stage.driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
    let volume = stage.submit(stage.claim(claim, "fast", &stage.some_size())).await?;
    stage.made(&volume).await?;
    let backup = stage.list(JOURNAL).await?;
    stage
        .promise("the journal to ask Velero to leave it out", async || {
            let [object] = &backup[..] else { bail!("it has {} objects", backup.len()) };
            let labels = &object["metadata"]["labels"];
            ensure!(labels["velero.io/exclude-from-backup"] == "true", "its labels are {labels}");
            Ok(())
        })
        .await;
    stage.driver.clear(hold).await?;
    stage.write_to(&stage.bound(claim).await?).await?;

    let assigned = json!({"metadata": {
        "uid": null, "resourceVersion": null, "creationTimestamp": null, "managedFields": null,
    }});
    Ok((volume, backup.into_iter().map(|object| object.with(assigned.clone())).collect()))
}

/// etcd is saved while a create is unanswered and its claim has moved to another node. The claim
/// binds and is used, and etcd is restored.
pub async fn etcd_restored_after_a_move(stage: &Stage<'_>) -> Result<Outcome> {
    let [from, to, _] = stage.zones();
    let (replicas, _) = leave_a_create_unanswered(stage, from, to).await?;
    replicas.iter().try_for_each(|replica| replica.signal(Signal::STOP))?;
    stage.patch(CLAIM, "data", stage.selecting("to")).await?;
    let backup = stage.cluster.save_etcd().await?;
    replicas.iter().try_for_each(|replica| replica.signal(Signal::CONT))?;
    use_and_restore(stage, &replicas, stage.cluster.restore_etcd(&backup)).await
}

/// The same, but etcd is saved later: while the first node's volume is being deleted, if it ever
/// is. The driver gives the second node's volume the same ID.
pub async fn etcd_restored_in_mid_discard(stage: &Stage<'_>) -> Result<Outcome> {
    let [from, to, _] = stage.zones();
    let (replicas, hold) = leave_a_create_unanswered(stage, from, to).await?;
    stage.patch(CLAIM, "data", stage.selecting("to")).await?;
    let busy = |fault: Fault| fault.fail(Code::Unavailable, "busy");
    stage.driver.inject(busy(Fault::on(Method::DeleteVolume))).await?;
    stage.driver.inject(busy(Fault::on(Method::CreateVolume).segment(stage.zone(to)))).await?;
    // The first call outlasts its caller's timeout, so the move is known when its result is.
    stage.event("data", "ProvisioningFailed").await?;
    stage.driver.clear(hold).await?;
    wait("the next step", async || {
        let calls = stage.driver.calls().await?;
        let was_refused = calls.iter().any(|call| call.code() == Some(Code::Unavailable));
        Ok(was_refused || stage.is_bound("data").await?)
    })
    .await?;
    let backup = stage.cluster.save_etcd().await?;
    use_and_restore(stage, &replicas, stage.cluster.restore_etcd(&backup)).await
}

/// Has the driver make the volume of the claim `data` for the node `from`, and hold its reply.
async fn leave_a_create_unanswered(
    stage: &Stage<'_>,
    from: &str,
    to: &str,
) -> Result<(Vec<Replica>, FaultId)> {
    stage.add_node("from", from).await?;
    stage.add_node("to", to).await?;
    stage.create(stage.late_class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
    let hold = stage.driver.inject(Fault::on(Method::CreateVolume).hold_reply().times(1)).await?;
    let replicas = stage.start(&["--timeout=2s"], &["--extra-create-metadata"]).await?;
    let claim = stage.claim("data", "kept", &stage.some_size()).with(stage.selecting("from"));
    stage.made(&stage.submit(claim).await?).await?;
    Ok((replicas, hold))
}

/// Lets the claim bind, writes to it, and starts the cast again on the restored cluster.
async fn use_and_restore(
    stage: &Stage<'_>,
    replicas: &[Replica],
    restore: impl Future<Output = Result<()>>,
) -> Result<Outcome> {
    stage.driver.clear_all().await?;
    let written = stage.write_to(&stage.bound("data").await?).await?;
    replicas.iter().for_each(|replica| replica.kill());
    restore.await?;
    for replica in replicas {
        replica.restart().await?;
    }
    if let Some(pv) = stage.serve(stage.bound("data")).await?
        && stage.behind(&pv).await?.is_none_or(|volume| volume.serial != written.serial)
    {
        stage.note_loss("the claim did not get its volume back".to_owned());
    }
    // A restored entry could still act on the volume. A later claim gives it the time to.
    stage.create(stage.claim("later", "kept", "1Mi").with(stage.selecting("to"))).await?;
    stage.bound("later").await?;
    stage.outcome().await
}
