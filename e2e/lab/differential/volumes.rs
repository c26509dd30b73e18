//! Plays about attaching, expanding and modifying volumes.

use chandler_e2e::prelude::*;

use super::stage::Stage;

pub async fn attach(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    let shared = json!({"spec": {"accessModes": ["ReadWriteMany"]}});
    let shared = s.provision(s.claim("shared", "any", "1Gi").with(shared)).await?;
    s.attach("first", &shared, "a1").await?;
    s.attach("second", &shared, "b1").await?;

    let handle = s.driver.add_volume("static", GIB, s.zone("a")).await?.id;
    let csi = json!({"readOnly": true, "volumeAttributes": {"colour": "blue"}});
    let fields = json!({"spec": {"csi": csi, "mountOptions": ["ro"]}});
    let volume = s.create(s.volume("static", &handle, "1Gi").with(fields)).await?;
    s.attach("static", &volume, "a1").await?;

    let handle = s.driver.add_volume("inline", GIB, s.zone("a")).await?.id;
    let spec = s.volume("", &handle, "1Gi").with(json!({"spec": {"capacity": null}}));
    let source = json!({"persistentVolumeName": null, "inlineVolumeSpec": spec["spec"]});
    s.create(s.attachment("inline", "", "a1").with(json!({"spec": {"source": source}}))).await?;
    s.until(ATTACHMENT, &s.name("inline"), |inline| inline["status"]["attached"] == true).await?;
    s.checkpoint("attached").await?;

    s.delete(ATTACHMENT, &s.name("second")).await?;
    s.gone(ATTACHMENT, &s.name("second")).await?;
    let busy = Fault::on(Method::ControllerPublishVolume).fail(Code::ResourceExhausted, "no slot");
    s.driver.inject(busy).await?;
    s.create(s.attachment("refused", shared.name(), "c1")).await?;
    let answered = |attachment: &Value| {
        attachment["status"]["attached"] == true || attachment["status"]["attachError"].is_object()
    };
    s.until(ATTACHMENT, &s.name("refused"), answered).await.map(drop)
}

pub async fn expand(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    let volume = s.provision(s.claim("data", "any", "1Gi")).await?;
    for size in ["2Gi", "3Gi"] {
        s.resize("data", size).await?;
        s.until(VOLUME, volume.name(), |pv| pv["spec"]["capacity"]["storage"] == size).await?;
        s.checkpoint(&format!("at {size}")).await?;
        finish_on_node(s, size).await?;
    }
    Ok(())
}

/// Does to the claim what the kubelet would, if a step is left for it.
async fn finish_on_node(s: &Stage<'_>, size: &str) -> Result<()> {
    if s.get(CLAIM, "data").await?.condition("FileSystemResizePending").is_some() {
        let status = json!({"capacity": {"storage": size}, "conditions": null, "allocatedResourceStatuses": null});
        s.patch_status(CLAIM, "data", json!({"status": status})).await?;
        s.checkpoint(&format!("after the kubelet's step to {size}")).await?;
    }
    Ok(())
}

pub async fn recover_expansion(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    s.provision(s.claim("data", "any", "1Gi")).await?;
    let refusal = Fault::on(Method::ControllerExpandVolume).fail(Code::OutOfRange, "too large");
    let refusal = s.driver.inject(refusal).await?;
    s.resize("data", "10Pi").await?;
    s.until(CLAIM, "data", |claim| {
        claim["status"]["allocatedResourceStatuses"]["storage"] == "ControllerResizeInfeasible"
    })
    .await?;
    s.checkpoint("refused").await?;
    s.driver.clear(refusal).await?;
    s.resize("data", "2Gi").await?;
    s.until(CLAIM, "data", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await.map(drop)
}

pub async fn modify(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    for tier in ["silver", "gold", "bogus"] {
        s.create(s.attributes_class(tier, json!({"tier": tier}))).await?;
    }
    let silver = json!({"spec": {"volumeAttributesClassName": s.name("silver")}});
    s.provision(s.claim("data", "any", "1Gi").with(silver)).await?;
    s.checkpoint("created with attributes").await?;
    move_to(s, "data", "gold").await?;
    s.checkpoint("modified").await?;

    let refusal = Fault::on(Method::ControllerModifyVolume).parameter("tier", "bogus");
    s.driver.inject(refusal.fail(Code::InvalidArgument, "no such tier")).await?;
    for (class, state) in [("absent", "Pending"), ("bogus", "Infeasible")] {
        ask_for(s, "data", class).await?;
        s.until(CLAIM, "data", |claim| claim["status"]["modifyVolumeStatus"]["status"] == state)
            .await?;
        s.checkpoint(state).await?;
    }
    move_to(s, "data", "silver").await
}

async fn ask_for(s: &Stage<'_>, claim: &str, class: &str) -> Result<Value> {
    s.patch(CLAIM, claim, json!({"spec": {"volumeAttributesClassName": s.name(class)}})).await
}

/// Changes a claim's VolumeAttributesClass, and waits until that is done.
pub async fn move_to(s: &Stage<'_>, claim: &str, class: &str) -> Result<()> {
    ask_for(s, claim, class).await?;
    let done = |claim: &Value| claim["status"]["currentVolumeAttributesClassName"] == s.name(class);
    s.until(CLAIM, claim, done).await.map(drop)
}
