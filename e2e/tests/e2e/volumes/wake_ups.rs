//! Nothing waits on a timer for what a watch can tell. Every retry interval here is an hour.

use chandler_e2e::prelude::*;

use super::rig::*;

/// Serves the API too, so that a test knows that Chandler is waiting before it ends the wait.
fn test(body: impl AsyncFnOnce(&Rig) -> Result<()>) -> Result<()> {
    Bed::test(async |bed| {
        let rights = stock_rights().with("authentication.k8s.io", "tokenreviews", "create").with(
            "authorization.k8s.io",
            "subjectaccessreviews",
            "create",
        );
        let rig = Rig::start(bed, launch(bed, &NO_TIMERS).rights(rights).api(), |_| {}).await?;
        rig.register_api(rig.chandler.secure_port).await?;
        body(&rig).await
    })
}

/// Waits for a row that is `Blocked` for `reason`, and whose message names what it waits for.
async fn blocked(rig: &Rig<'_>, plural: &str, reason: &str, awaited: &str) -> Result<()> {
    eventually(&format!("{reason} among the {plural}"), async || {
        let rows = rig.rows(plural).await?;
        let found = rows.iter().map(|row| &row["status"]).any(|status| {
            (status.text("/phase"), status.text("/reason")) == ("Blocked", reason)
                && status.text("/message").contains(awaited)
        });
        ensure!(found, "they are {}", json!(rows));
        Ok(())
    })
    .await
}

#[test]
fn a_claim_wakes_for_its_class_and_for_its_source() -> Result<()> {
    test(async |rig| {
        let waits = async |reason, awaited| blocked(rig, "provisions", reason, awaited).await;
        rig.create(rig.claim("clone", "plain", "1Gi").with(from_source(CLAIM, "origin"))).await?;
        waits("SourceMissing", "origin").await?;
        rig.create(rig.claim("origin", "future", "1Gi")).await?;
        waits("ClassMissing", "future").await?;
        waits("SourceNotReady", "origin").await?;
        rig.create(rig.class("future")).await?;
        rig.bound("clone").await?;

        rig.create(rig.claim("restore", "plain", "1Gi").with(from_source(SNAPSHOT, "snap")))
            .await?;
        waits("SourceMissing", "snap").await?;
        let ready = |ready| json!({"status": {"readyToUse": ready}});
        let snapshot = rig.create(rig.snapshot("snap").with(ready(false))).await?;
        waits("SourceNotReady", "snap").await?;
        rig.driver.add_snapshot("snap-1", GIB).await?;
        let bound = spec(json!({"volumeSnapshotRef": {"uid": snapshot.uid()}}));
        rig.create_with_status(rig.snapshot_content("snap", "snap-1").with(bound)).await?;
        rig.patch(SNAPSHOT, "snap", ready(true)).await?;
        rig.bound("restore").await.map(drop)
    })
}

#[test]
fn an_attachment_wakes_for_its_volume_its_node_and_its_own_deletion() -> Result<()> {
    test(async |rig| {
        let waits = async |reason, awaited| blocked(rig, "volumeoperations", reason, awaited).await;
        let name = rig.name("disk");
        rig.create(rig.attachment("first", &name, "n2")).await?;
        waits("VolumeMissing", "disk").await?;
        rig.add_static("disk", json!({})).await?;
        waits("NodeLacksDriver", "n2").await?;
        rig.create(rig.csi_node("n2").with(spec(json!({"drivers": []})))).await?;
        rig.patch(CSI_NODE, "n2", rig.csi_node("n2")).await?;
        rig.attached(&name).await?;

        // The driver refuses a second node, so this one backs off for an hour.
        let second = rig.create(rig.attachment("second", &name, "n1")).await?;
        rig.until(ATTACHMENT, second.name(), |it| it["status"]["attachError"].is_object()).await?;
        rig.remove(ATTACHMENT, second.name()).await?;
        assert_eq!(rig.driver.attachments().await?, [("vol-1".into(), rig.name("n2"))]);
        Ok(())
    })
}

#[test]
fn a_deletion_waits_quietly_for_a_slow_detach_and_then_calls_once() -> Result<()> {
    test(async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        let attachment = rig.attach(&volume).await?;
        rig.delete(CLAIM, "data").await?;
        blocked(rig, "volumeoperations", "StillAttached", "n1").await?;
        rig.driver.inject(Fault::on(Method::ControllerUnpublishVolume).delay(2 * A_WHILE)).await?;
        rig.delete(ATTACHMENT, attachment.name()).await?;
        rig.gone(VOLUME, volume.name()).await?;

        let deletes = rig.driver.calls_of(Method::DeleteVolume).await?;
        assert_eq!(deletes.iter().map(|call| call.code()).collect::<Vec<_>>(), [Some(Code::Ok)]);
        assert_eq!(rig.events(volume.name()).await?, [] as [Value; 0]);
        Ok(())
    })
}

#[test]
fn pods_that_share_a_claim_and_come_before_it_all_get_their_attachment() -> Result<()> {
    Rig::test(&NO_TIMERS, async |rig| {
        let nodes = ["n1", "n2", "n3"];
        for node in &nodes[1..] {
            rig.add_node(node, "a").await?;
        }
        for (index, node) in nodes.iter().cycle().take(5).enumerate() {
            let pinned = spec(json!({"nodeSelector": {"kubernetes.io/hostname": rig.name(node)}}));
            rig.create(rig.pod(&format!("app{index}"), &["shared"]).with(pinned)).await?;
        }
        let shared = spec(json!({"accessModes": ["ReadWriteMany"]}));
        let volume = rig.provision(rig.claim("shared", "plain", "1Gi").with(shared)).await?;
        wait("an attachment on each node", async || {
            Ok(rig.list(ATTACHMENT).await?.into_iter().filter(is_attached).count() == nodes.len())
        })
        .await?;
        assert_eq!(rig.backend(&volume).await?.nodes, nodes.map(|node| rig.name(node)).into());
        assert_eq!(rig.count(Method::ControllerPublishVolume).await?, nodes.len());
        Ok(())
    })
}
