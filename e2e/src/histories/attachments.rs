//! Detaching after a change of leader, or of a node's ID.

use super::Outcome;
use super::stage::{ELECTION, Stage};
use crate::bed::Cast;
use crate::driver::Call;
use crate::prelude::*;

const PUBLISH: Method = Method::ControllerPublishVolume;
const UNPUBLISH: Method = Method::ControllerUnpublishVolume;

/// Asks for a PV on a node, in a VolumeAttachment that is named after the node.
async fn ask_for(stage: &Stage<'_>, pv: &Value, node: &str) -> Result<()> {
    stage.create(stage.attachment(node, pv.name(), node)).await.map(drop)
}

async fn attached(stage: &Stage<'_>, node: &str) -> Result<()> {
    let is_attached = |attachment: &Value| attachment["status"]["attached"] == true;
    stage.until(ATTACHMENT, &stage.name(node), is_attached).await.map(drop)
}

async fn detach(stage: &Stage<'_>, node: &str) -> Result<()> {
    stage.delete(ATTACHMENT, &stage.name(node)).await?;
    stage.gone(ATTACHMENT, &stage.name(node)).await
}

/// Registers the driver on a node under `id`, in place of any earlier ID.
async fn register(stage: &Stage<'_>, node: &str, id: &str) -> Result<()> {
    if stage.find(CSI_NODE, node).await?.is_some() {
        stage.delete(CSI_NODE, node).await?;
    }
    let mut csi_node = stage.csi_node(node);
    csi_node["spec"]["drivers"][0]["nodeID"] = id.into();
    stage.create(csi_node).await.map(drop)
}

/// The call timeout is ten minutes, and an idle leader is killed. Then a ReadWriteOnce volume
/// moves to another node, and another volume is deleted.
pub async fn idle_leader_killed(stage: &Stage<'_>) -> Result<Outcome> {
    take_over(stage, async || {
        // Go sidecars on one machine share a name, so a successor would take the Lease for its own.
        if let Cast::Go(_) = stage.cast {
            stage.leave_leases_as_go().await?;
        }
        Ok(())
    })
    .await
}

/// The same, where the Leases and the VolumeAttachment are as the Go sidecars leave them.
pub async fn go_swapped_out(stage: &Stage<'_>) -> Result<Outcome> {
    take_over(stage, async || {
        let unrecorded = json!({"metadata": {"annotations": {"chandler.dev/published": null}}});
        stage.patch(ATTACHMENT, &stage.name("from"), unrecorded).await?;
        stage.leave_leases_as_go().await
    })
    .await
}

async fn take_over(
    stage: &Stage<'_>,
    between: impl AsyncFnOnce() -> Result<()>,
) -> Result<Outcome> {
    let [zone, ..] = stage.zones();
    stage.add_node("from", zone).await?;
    stage.add_node("to", zone).await?;
    stage.create(stage.class("fast")).await?;
    let flags = [&ELECTION[..], &["--timeout=600s"]].concat();
    let leaders = stage.start(&flags, &[]).await?;
    for claim in ["moved", "unwanted"] {
        stage.create(stage.claim(claim, "fast", &stage.some_size())).await?;
    }
    let (moved, unwanted) = (stage.bound("moved").await?, stage.bound("unwanted").await?);
    stage.write_to(&moved).await?;
    ask_for(stage, &moved, "from").await?;
    attached(stage, "from").await?;
    wait("an empty journal", async || Ok(stage.list(JOURNAL).await?.is_empty())).await?;

    drop(leaders);
    between().await?;
    stage.delete(ATTACHMENT, &stage.name("from")).await?;
    ask_for(stage, &moved, "to").await?;
    stage.delete(CLAIM, "unwanted").await?;
    let _successors = stage.start(&flags, &[]).await?;
    let work = async {
        stage.gone(ATTACHMENT, &stage.name("from")).await?;
        attached(stage, "to").await?;
        stage.gone(VOLUME, unwanted.name()).await
    };
    stage.serve(work).await?;
    stage
        .promise("no publish ahead of the detach", async || {
            let is_early = |call: &Call| call.code() == Some(Code::FailedPrecondition);
            let early = stage.count(PUBLISH, is_early).await?;
            ensure!(early == 0, "there were {early}");
            Ok(())
        })
        .await;
    stage.outcome().await
}

/// A node's ID has ceased to exist, so a publish gets NotFound. The node returns with a new ID,
/// and the volume is attached and then detached.
pub async fn node_id_changed(stage: &Stage<'_>) -> Result<Outcome> {
    stage.create(stage.node("n1", "a")).await?;
    let _replicas = stage.start(&[], &[]).await?;
    let pv = stage.add_static("disk", json!({})).await?;
    stage.write_to(&pv).await?;
    for life in 0..stage.pick(1..=2) {
        let id = format!("instance-{life}");
        for method in [PUBLISH, UNPUBLISH] {
            let unknown = Fault::on(method).node(&id).fail(Code::NotFound, "no such node");
            stage.driver.inject(unknown).await?;
        }
        register(stage, "n1", &id).await?;
        if life == 0 {
            ask_for(stage, &pv, "n1").await?;
        }
        let is_to_it = |call: &Call| call.request["node_id"] == id;
        wait("a publish", async || Ok(stage.count(PUBLISH, is_to_it).await? > 0)).await?;
    }

    register(stage, "n1", "instance-live").await?;
    let work = async {
        attached(stage, "n1").await?;
        detach(stage, "n1").await
    };
    stage.serve(work).await?;
    stage.outcome().await
}

/// Node IDs are addresses, and one node inherits another's. A volume that both use leaves the first.
pub async fn node_id_inherited(stage: &Stage<'_>) -> Result<Outcome> {
    let address = format!("address-{}", stage.pick(1..=254));
    stage.create_all(["n0", "n1"].map(|node| stage.node(node, "a"))).await?;
    register(stage, "n0", &address).await?;
    let _replicas = stage.start(&[], &[]).await?;
    let shared = json!({"spec": {"accessModes": ["ReadWriteMany"]}});
    let pv = stage.add_static("shared", shared).await?;
    stage.write_to(&pv).await?;
    ask_for(stage, &pv, "n0").await?;
    attached(stage, "n0").await?;
    register(stage, "n0", "another-address").await?;
    register(stage, "n1", &address).await?;
    ask_for(stage, &pv, "n1").await?;
    attached(stage, "n1").await?;

    stage.serve(detach(stage, "n0")).await?;
    if stage.count(UNPUBLISH, |call| call.request["node_id"] == address).await? > 0 {
        stage.note_loss("the volume was taken from n1, which uses it".to_owned());
    }
    // Leaving the address alone must not mean that nobody ever unpublishes it.
    detach(stage, "n1").await?;
    stage.outcome().await
}
