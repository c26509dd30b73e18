//! Every wait of the resizer ends, and lasts as long as its flags say.

use chandler_e2e::prelude::*;

use super::rig::*;

const EXPAND: Method = Method::ControllerExpandVolume;

/// Runs `body` once the running pod `app` blocks the expansion of the claim `data`.
fn blocked_by_a_pod(body: impl AsyncFnOnce(&Rig) -> Result<()>) -> Result<()> {
    let offline = |driver: &mut DriverConfig| driver.offline_expansion = true;
    Rig::test_with(&NO_TIMERS, offline, async |rig| {
        block(rig).await?;
        body(rig).await
    })
}

async fn block(rig: &Rig<'_>) -> Result<()> {
    let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
    rig.create(rig.pod("app", &["data"])).await?;
    rig.attached(volume.name()).await?;
    rig.patch_status(POD, "app", json!({"status": {"phase": "Running"}})).await?;
    rig.resize("data", "2Gi").await?;
    rig.event_saying("data", "VolumeResizeFailed", "pod app uses it").await.map(drop)
}

async fn grown(rig: &Rig<'_>) -> Result<()> {
    rig.until(CLAIM, "data", |claim| claim.text("/status/capacity/storage") == "2Gi").await?;
    Ok(())
}

#[test]
fn a_pod_with_no_node_does_not_hold_back_an_expansion() -> Result<()> {
    blocked_by_a_pod(async |rig| {
        let nowhere = spec(json!({"nodeSelector": {"example.test/no-such-label": "true"}}));
        rig.create(rig.pod("successor", &["data"]).with(nowhere)).await?;
        rig.remove(POD, "app").await?;
        grown(rig).await
    })
}

#[test]
fn a_pod_whose_volume_cannot_be_attached_does_not_hold_back_an_expansion() -> Result<()> {
    blocked_by_a_pod(async |rig| {
        let refusal = Fault::on(Method::ControllerPublishVolume).fail(Code::Aborted, "resizing");
        rig.driver.inject(refusal).await?;
        rig.add_node("n2", "a").await?;
        let moved = spec(json!({"nodeName": rig.name("n2")}));
        rig.create(rig.pod("successor", &["data"]).with(moved)).await?;
        rig.remove(POD, "app").await?;
        grown(rig).await
    })
}

#[test]
fn a_pod_that_can_no_longer_be_watched_does_not_hold_back_an_expansion() -> Result<()> {
    Bed::test(async |bed| {
        let proxy = bed.proxy().await?;
        let rig = Rig::start(bed, launch(bed, &[]).through(&proxy), |_| {}).await?;
        rig.driver.inject(Fault::on(EXPAND).fail(Code::FailedPrecondition, "in use")).await?;
        block(&rig).await?;
        rig.driver.clear_all().await?;
        rig.account(&rig.chandler.hostname, &stock_rights().without("pods")).await?;
        // A watch that is open outlives its right.
        wait("the watch to be refused", async || {
            proxy.cut();
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(rig.chandler.log().contains("refused as in use is tried again with back-off"))
        })
        .await?;
        grown(&rig).await
    })
}

#[test]
fn the_error_of_an_earlier_attempt_is_gone_once_it_is_the_nodes_turn() -> Result<()> {
    Rig::test_with(
        &[],
        |driver| driver.node_expansion = true,
        async |rig| {
            rig.provision(rig.claim("data", "plain", "1Gi")).await?;
            let fault = rig.driver.inject(Fault::on(EXPAND).fail(Code::Internal, "no")).await?;
            rig.resize("data", "2Gi").await?;
            let has = |kind| move |claim: &Value| claim.condition(kind).is_some();
            rig.until(CLAIM, "data", has("ControllerResizeError")).await?;
            rig.driver.clear(fault).await?;
            let claim = rig.until(CLAIM, "data", has("FileSystemResizePending")).await?;
            assert_eq!(claim.condition("ControllerResizeError"), None);
            Ok(())
        },
    )
}

#[test]
fn expansion_and_modification_each_have_their_own_deadline() -> Result<()> {
    const MODIFY: Method = Method::ControllerModifyVolume;
    let cases = [
        (["--resize-timeout=1s", "--modify-timeout=1h"], "VolumeResizeFailed", MODIFY),
        (["--resize-timeout=1h", "--modify-timeout=1s"], "VolumeModifyFailed", EXPAND),
    ];
    for (flags, failure, patient) in cases {
        Rig::test(&flags, async |rig| {
            let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
            rig.driver.inject(Fault::on(EXPAND).hold_reply()).await?;
            rig.driver.inject(Fault::on(MODIFY).hold_reply()).await?;
            rig.resize("data", "2Gi").await?;
            // A cluster with no VolumeAttributesClasses shows only the expansion's half.
            let modifies = rig.cluster.attributes_class_version().is_some();
            if modifies {
                rig.create(rig.attributes_class("gold", json!({"tier": "gold"}))).await?;
                let gold = spec(json!({"volumeAttributesClassName": rig.name("gold")}));
                rig.patch(CLAIM, "data", gold).await?;
            }
            if modifies || patient == MODIFY {
                rig.event_saying("data", failure, "DeadlineExceeded").await?;
            }
            if modifies || patient == EXPAND {
                rig.request(patient, volume.name(), 1).await?;
                rig.no_more(patient, 1).await?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
