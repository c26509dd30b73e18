//! Pods whose claims each fit on their node, though the figures say that their sum does not.

use super::Outcome;
use super::stage::{SELECTED_NODE, Stage};
use crate::burst::PUBLISH;
use crate::driver::Call;
use crate::prelude::*;

/// The node `n1` with these disks, of which the driver reports the roomiest, and the class `late`.
async fn node_with(stage: &Stage<'_>, disks: &[i64]) -> Result<()> {
    stage.add_node("n1", "a").await?;
    stage.driver.set_pool(Pool::of_disks(stage.zone("a"), disks)).await?;
    stage.create_all([stage.csi_driver(), stage.late_class("late")]).await
}

async fn start(stage: &Stage<'_>, flags: &[&str]) -> Result<Vec<Replica>> {
    stage.start(&[], &[&PUBLISH[..], &["--capacity-poll-interval=1s"], flags].concat()).await
}

async fn shows_free(stage: &Stage<'_>, size: &str) -> Result<()> {
    wait("the published capacity", async || {
        Ok(stage.list(CAPACITY).await?.iter().any(|object| object["capacity"] == size))
    })
    .await
}

async fn serve_pod(stage: &Stage<'_>) -> Result<Outcome> {
    stage.serve(stage.until(POD, "app", |pod| pod["spec"]["nodeName"].is_string())).await?;
    stage.outcome().await
}

/// The driver derives a volume from its claim's name, and still has one whose claim and PV are
/// gone. The claim is made again, for a pod whose other claims fit only once the disk has grown.
pub async fn pod_made_again_over_its_data(stage: &Stage<'_>) -> Result<Outcome> {
    node_with(stage, &[17 * GIB]).await?;
    let _replicas = start(stage, &["--extra-create-metadata"]).await?;
    stage.create(stage.claim("a", "late", "7Gi").with(stage.selecting("n1"))).await?;
    let old = stage.bound("a").await?;
    stage.write_to(&old).await?;
    let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
    stage.patch(VOLUME, old.name(), retain).await?;
    for (kind, name) in [(CLAIM, "a"), (VOLUME, old.name())] {
        stage.delete(kind, name).await?;
        stage.gone(kind, name).await?;
    }
    shows_free(stage, "10Gi").await?;

    let claims = [("a", "7Gi"), ("b", "6Gi"), ("c", "5Gi")];
    stage.create_all(claims.map(|(name, size)| stage.claim(name, "late", size))).await?;
    stage.create(stage.pod("app", &["a", "b", "c"])).await?;
    wait("the pod to be handed back", async || {
        let is_refusal = |call: &Call| call.code() == Some(Code::ResourceExhausted);
        let is_unselected = |claim: &Value| claim.annotation(SELECTED_NODE).is_none();
        Ok(stage.count(Method::CreateVolume, is_refusal).await? > 0
            && stage.list(CLAIM).await?.iter().any(is_unselected))
    })
    .await?;
    stage.driver.set_pool(Pool::new(stage.zone("a"), 30 * GIB)).await?;
    serve_pod(stage).await
}

/// A restore has left a pod's claims unbound and with no node. Their volumes exist, and take the
/// room that the claims would need.
pub async fn pod_restored_over_its_volumes(stage: &Stage<'_>) -> Result<Outcome> {
    node_with(stage, &[20 * GIB]).await?;
    for (claim, gib) in [("a", 7), ("b", 6)] {
        let volume = stage.submit(stage.claim(claim, "late", &format!("{gib}Gi"))).await?;
        stage.driver.add_volume(&volume, gib * GIB, stage.zone("a")).await?;
    }
    // A claim's creation time has whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let _replicas = start(stage, &[]).await?;
    shows_free(stage, "7Gi").await?;
    stage.create(stage.pod("app", &["a", "b"])).await?;
    serve_pod(stage).await
}

/// A pod fits on a node's two disks. The driver throttles one request, with `ResourceExhausted`.
pub async fn pod_throttled_once(stage: &Stage<'_>) -> Result<Outcome> {
    node_with(stage, &[10 * GIB, 10 * GIB]).await?;
    let _replicas = start(stage, &[]).await?;
    shows_free(stage, "10Gi").await?;
    stage.create(stage.claim("a", "late", "7Gi")).await?;
    let second = stage.submit(stage.claim("b", "late", "6Gi")).await?;
    let throttle = Fault::on(Method::CreateVolume).fail(Code::ResourceExhausted, "slow down");
    stage.driver.inject(throttle.volume(&second).times(1)).await?;
    stage.create(stage.pod("app", &["a", "b"])).await?;
    serve_pod(stage).await
}
