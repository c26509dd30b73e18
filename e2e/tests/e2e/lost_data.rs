//! No volume that may hold data is deleted, and no attachment is forgotten.

use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;
use k8s_openapi::jiff::Timestamp;

use crate::leaks::Scene;

fn is_released(pv: &Value) -> bool {
    pv["status"]["phase"] == "Released"
}

/// The caller has seen Chandler finish with the volume.
async fn is_kept(scene: &Scene<'_>, volume: &str) -> Result<()> {
    ensure!(scene.driver.volume(volume).await?.is_some(), "{volume} was deleted");
    Ok(())
}

#[test]
fn a_rescue_beats_a_stale_cache() -> Result<()> {
    Bed::test(async |bed| {
        let proxy = bed.proxy().await?;
        let scene = Scene::launching(bed, bed.chandler().api().through(&proxy)).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let pv = bed.bound("data").await?;
        scene.driver.stop_serving("csi").await?;
        scene.delete_claim("data").await?;
        scene.operation("Delete", "DriverUnavailable").await?;

        proxy.stall();
        let rescue = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        bed.patch(VOLUME, pv.name(), rescue).await?;
        scene.driver.resume_serving("csi").await?;
        scene.chandler.ready().await?;
        wait("the deletion to start on the stale record", async || {
            let metrics = scene.chandler.metrics().await?;
            Ok(metrics.sum("chandler_operations", &[("queue", "delete"), ("phase", "InProgress")])
                == 1.)
        })
        .await?;
        proxy.resume();
        bed.until(VOLUME, pv.name(), |pv| pv.finalizers() == ["kubernetes.io/pv-protection"])
            .await?;
        assert!(scene.driver.calls_of(Method::DeleteVolume).await?.is_empty());
        Ok(())
    })
}

#[test]
fn a_pv_deleted_before_its_claim_while_we_are_stopped_follows_its_policy() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        bed.create(bed.class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let mut volumes = Vec::new();
        for class in ["fast", "kept"] {
            bed.create(bed.claim(class, class, "1Gi")).await?;
            volumes.push(bed.bound(class).await?.name().to_owned());
        }
        scene.chandler.stop().await?;
        for (claim, volume) in ["fast", "kept"].iter().zip(&volumes) {
            bed.delete(VOLUME, volume).await?;
            scene.delete_claim(claim).await?;
        }
        bed.until(VOLUME, &volumes[0], is_released).await?;
        scene.chandler.restart().await?;
        bed.gone(VOLUME, &volumes[0]).await?;
        assert!(scene.driver.volume(&volumes[0]).await?.is_none());
        bed.gone(VOLUME, &volumes[1]).await?;
        is_kept(&scene, &volumes[1]).await
    })
}

#[test]
fn a_pv_keeps_its_finalizer_until_its_entry_is_durably_closed() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        bed.create(bed.class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let volume = scene.create_unanswered(bed.claim("data", "kept", "1Gi")).await?;
        scene.chandler.kill();
        let verbs = ["update", "patch", "delete"].into_iter();
        let rights =
            verbs.fold(Rights::documented(), |r, v| r.without_verb("provisionjournals", v));
        bed.account(&scene.chandler.hostname, &rights).await?;
        scene.driver.clear_all().await?;
        scene.chandler.restart().await?;
        bed.bound("data").await?;
        scene.delete_claim("data").await?;
        bed.delete(VOLUME, &volume).await?;
        let row = scene.operation("Delete", "AwaitingJournal").await?;
        ensure!(row["status"]["nextRetryTime"].is_string(), "{row}");
        assert!(bed.find(VOLUME, &volume).await?.is_some());

        bed.account(&scene.chandler.hostname, &Rights::documented()).await?;
        bed.gone(VOLUME, &volume).await?;
        assert_eq!(bed.journaled().await?, [""; 0]);
        is_kept(&scene, &volume).await
    })
}

#[test]
fn recovery_writes_no_pv_for_a_handle_that_another_pv_has() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let volume = scene.orphan("fast").await?;
        let handle = scene.driver.volumes().await?.remove(0).id;
        bed.create(bed.volume("imported", &handle, "1Gi")).await?;
        scene.chandler.restart().await?;
        wait("the entry to go", async || Ok(bed.journaled().await?.is_empty())).await?;
        is_kept(&scene, &volume).await?;
        assert_eq!(bed.list(VOLUME).await?.len(), 1);
        Ok(())
    })
}

#[test]
fn recovery_keeps_the_volume_of_a_retaining_class() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        bed.create(bed.class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let volume = scene.orphan("kept").await?;
        scene.chandler.restart().await?;
        bed.until(VOLUME, &volume, is_released).await?;
        scene.rests_with(&[&volume]).await
    })
}

/// The recovered PV is retained and shown, until an administrator lets it go.
async fn is_retained_for_inspection(scene: &Scene<'_>, volume: &str) -> Result<()> {
    let pv = scene.bed.until(VOLUME, volume, is_released).await?;
    assert_eq!(pv["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    assert_eq!(scene.operation("Cleanup", "RetainedVolume").await?["spec"]["volumeName"], volume);
    let policy = json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}});
    scene.bed.patch(VOLUME, volume, policy).await?;
    scene.rests_with(&[]).await
}

#[test]
fn an_entry_over_an_hour_old_is_recovered_as_retained() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        let volume = scene.orphan("fast").await?;
        scene.age_journal().await?;
        scene.chandler.restart().await?;
        is_retained_for_inspection(&scene, &volume).await
    })
}

#[test]
fn an_entry_that_cannot_be_told_from_a_copy_is_recovered_as_retained() -> Result<()> {
    Bed::test(async |bed| {
        let rights = Rights::documented().without("namespaces");
        let scene = Scene::launching(bed, bed.chandler().api().rights(rights)).await?;
        let volume = scene.orphan("fast").await?;
        scene.chandler.restart().await?;
        is_retained_for_inspection(&scene, &volume).await
    })
}

#[test]
fn an_entry_from_before_a_go_sidecar_led_is_recovered_as_retained() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api().args(SHORT_LEASE)).await?;
        let volume = scene.orphan("fast").await?;
        let released_by_go = json!({"spec": {
            "holderIdentity": "",
            "renewTime": format!("{:.6}", Timestamp::now()),
        }});
        bed.patch(LEASE, &bed.lease_name(Sidecar::Provisioner), released_by_go).await?;
        scene.chandler.restart().await?;
        is_retained_for_inspection(&scene, &volume).await
    })
}

#[test]
fn detach_unpublishes_every_recorded_node_id_without_the_pv_the_node_or_the_csinode() -> Result<()>
{
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let driver = &scene.driver;
        bed.create(
            bed.claim("data", "fast", "1Gi")
                .with(json!({"spec": {"accessModes": ["ReadWriteMany"]}})),
        )
        .await?;
        let pv = bed.bound("data").await?;
        let publish = Fault::on(Method::ControllerPublishVolume);
        driver.inject(publish.node(&bed.name("n1")).lose_reply(Code::Unavailable)).await?;
        let attachment = bed.create(bed.attachment("data", pv.name(), "n1")).await?;
        wait("the first publish", async || Ok(driver.attachments().await?.len() == 1)).await?;

        bed.delete(CSI_NODE, "n1").await?;
        let mut replaced = bed.csi_node("n1");
        replaced["spec"]["drivers"][0]["nodeID"] = "new-machine".into();
        bed.create(replaced).await?;
        bed.attached(pv.name()).await?;
        assert_eq!(driver.attachments().await?.len(), 2);

        scene.chandler.kill();
        bed.delete(CSI_NODE, "n1").await?;
        bed.delete(NODE, "n1").await?;
        bed.delete(VOLUME, pv.name()).await?;
        bed.patch(VOLUME, pv.name(), json!({"metadata": {"finalizers": null}})).await?;
        bed.gone(VOLUME, pv.name()).await?;
        bed.delete(ATTACHMENT, attachment.name()).await?;
        scene.chandler.restart().await?;
        bed.gone(ATTACHMENT, attachment.name()).await?;
        assert_eq!(driver.attachments().await?, []);
        for call in driver.calls_of(Method::ControllerUnpublishVolume).await? {
            assert_ne!(call.request["node_id"], "");
        }
        Ok(())
    })
}
