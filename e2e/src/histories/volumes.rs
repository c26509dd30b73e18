//! Volumes that exist, in settings that are unusual but valid.

use super::Outcome;
use super::stage::Stage;
use crate::prelude::*;

/// The driver derives a volume from its claim's name. The claim is made again while its old PV,
/// which is retained, remains.
pub async fn claim_made_again(stage: &Stage<'_>) -> Result<Outcome> {
    stage.add_node("n1", "a").await?;
    stage.create(stage.class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
    let _replicas = stage.start(&[], &["--extra-create-metadata"]).await?;
    let claim = stage.claim("data", "kept", &stage.some_size());
    stage.create(claim.clone()).await?;
    let old = stage.bound("data").await?;
    stage.write_to(&old).await?;
    stage.delete(CLAIM, "data").await?;
    stage.until(VOLUME, old.name(), |pv| pv["status"]["phase"] == "Released").await?;

    stage.create(claim).await?;
    stage.serve(stage.bound("data")).await?;
    stage.outcome().await
}

/// A claim is cloned from one that is bound to a static PV, with `storageClassName: ""`.
pub async fn classless_source_cloned(stage: &Stage<'_>) -> Result<Outcome> {
    stage.add_node("n1", "a").await?;
    stage.create(stage.class("fast")).await?;
    let _replicas = stage.start(&[], &[]).await?;
    let pv = stage.add_static("disk", json!({})).await?;
    let classless = json!({"spec": {"storageClassName": "", "volumeName": pv.name()}});
    stage.create(stage.claim("origin", "", "1Gi").with(classless)).await?;
    stage.write_to(&stage.bound("origin").await?).await?;

    let source = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": "origin"}}});
    let size = format!("{}Gi", stage.pick(1..=4));
    stage.create(stage.claim("clone", "fast", &size).with(source)).await?;
    if let Some(pv) = stage.serve(stage.bound("clone")).await?
        && stage.behind(&pv).await?.is_none_or(|clone| clone.source.is_none())
    {
        stage.note_loss("the clone is empty".to_owned());
    }
    stage.outcome().await
}

/// A PV has no annotations that name its deletion secret, and its class has a reserved key that
/// no release knows.
pub async fn unknown_key_at_deletion(stage: &Stage<'_>) -> Result<Outcome> {
    stage.create(stage.secret("login", &[("key", "value")])).await?;
    let parameters = json!({"parameters": {
        "csi.storage.k8s.io/not-invented-yet": "true",
        "csi.storage.k8s.io/provisioner-secret-name": "login",
        "csi.storage.k8s.io/provisioner-secret-namespace": stage.namespace,
    }});
    stage.create(stage.class("odd").with(parameters)).await?;
    let _replicas = stage.start(&[], &[]).await?;
    let provisioned = json!({
        "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": stage.driver_name}},
        "spec": {"storageClassName": stage.name("odd"), "persistentVolumeReclaimPolicy": "Delete"},
    });
    let pv = stage.add_static("disk", provisioned).await?;
    let chosen = json!({"spec": {"volumeName": pv.name()}});
    stage.create(stage.claim("data", "odd", "1Gi").with(chosen)).await?;
    stage.bound("data").await?;

    stage.delete(CLAIM, "data").await?;
    stage.serve(stage.gone(VOLUME, pv.name())).await?;
    let without_secret =
        stage.count(Method::DeleteVolume, |call| call.request["secrets"]["key"] != "value");
    ensure!(without_secret.await? == 0, "DeleteVolume lacked the class's secret");
    stage.outcome().await
}

/// An expansion is refused because the volume is in use. Its pod is replaced by one that has no
/// node, and the volume is detached.
pub async fn pod_replaced_in_mid_expansion(stage: &Stage<'_>) -> Result<Outcome> {
    stage.add_node("n1", "a").await?;
    stage.create(stage.class("fast")).await?;
    let _replicas = stage.start(&[], &[]).await?;
    stage.create(stage.claim("data", "fast", "1Gi")).await?;
    let pv = stage.bound("data").await?;
    stage.write_to(&pv).await?;
    stage.create(stage.pod("old", &["data"])).await?;
    let attachment = stage.attached(pv.name()).await?;
    stage.patch_status(POD, "old", json!({"status": {"phase": "Running"}})).await?;
    let size = format!("{}Gi", stage.pick(2..=20));
    stage.resize("data", &size).await?;
    stage.event_saying("data", "VolumeResizeFailed", "an attached volume cannot grow").await?;

    stage.create(stage.unscheduled_pod("new", "data")).await?;
    stage.delete(POD, "old").await?;
    stage.gone(ATTACHMENT, attachment.name()).await?;
    let has_grown = |claim: &Value| claim.text("/status/capacity/storage") == size;
    stage.serve(stage.until(CLAIM, "data", has_grown)).await?;
    stage.outcome().await
}
