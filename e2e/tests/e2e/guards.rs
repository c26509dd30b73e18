//! Each of Chandler's own waits has a row and an end, and holds up nobody else.

use chandler_e2e::prelude::*;
use futures::{StreamExt, TryStreamExt, stream};

use crate::leaks::Scene;

fn clone_of(bed: &Bed, name: &str, source: &str) -> Value {
    let source = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": source}}});
    bed.claim(name, "fast", "1Gi").with(source)
}

#[test]
fn a_hold_on_a_source_has_a_row_and_ends_though_the_driver_never_answers() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        bed.create(bed.claim("original", "fast", "1Gi")).await?;
        bed.bound("original").await?;
        scene.create_unanswered(clone_of(bed, "copy", "original")).await?;
        bed.delete(CLAIM, "original").await?;
        let row = scene.operation("Cleanup", "StillCopying").await?;
        assert_eq!(row["spec"]["claim"]["name"], "original");

        scene.delete_claim("copy").await?;
        let row = scene.operation("Cleanup", "SourceInUse").await?;
        ensure!(row["status"]["nextRetryTime"].is_string(), "{row}");
        wait("the wait to be measured", async || {
            let metrics = scene.chandler.metrics().await?;
            Ok(metrics.sum("chandler_blocked_seconds", &[("reason", "SourceInUse")]) > 0.)
        })
        .await?;
        bed.gone(CLAIM, "original").await
    })
}

#[test]
fn a_journal_that_can_never_be_cleaned_holds_up_no_deletion_and_no_new_request() -> Result<()> {
    Bed::test(async |bed| {
        let verbs = ["update", "patch", "delete"].into_iter();
        let rights =
            verbs.fold(Rights::documented(), |r, v| r.without_verb("provisionjournals", v));
        let scene = Scene::launching(bed, bed.chandler().rights(rights)).await?;
        scene
            .driver
            .inject(Fault::on(Method::CreateVolume).fail(Code::Internal, "no").times(1))
            .await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let pv = bed.bound("data").await?;
        scene.delete_claim("data").await?;
        bed.gone(VOLUME, pv.name()).await?;
        assert!(scene.driver.volumes().await?.is_empty());
        assert_eq!(bed.journaled().await?, [pv.name(); 2], "both requests stay stored");
        Ok(())
    })
}

#[test]
fn a_request_whose_claim_is_long_gone_is_given_up_and_reported() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        let volume = scene.orphan("fast").await?;
        scene.age_journal().await?;
        scene.driver.inject(Fault::on(Method::CreateVolume).fail(Code::Internal, "never")).await?;
        scene.chandler.restart().await?;
        let row = scene.operation("Cleanup", "PossibleLeak").await?;
        assert_eq!(row["spec"]["volumeName"], volume);
        ensure!(row["status"]["nextRetryTime"].is_string(), "{row}");
        bed.event_saying("orphan", "PossibleLeak", &volume).await?;

        // The report outlives the process, and ends an hour after it began.
        let journal = eventually("the report to be stored", async || {
            let journal = bed.list(JOURNAL).await?.remove(0);
            ensure!(journal["spec"]["entries"][0]["givenUp"].is_string(), "{journal}");
            Ok(journal)
        })
        .await?;
        scene.chandler.restart().await?;
        scene.operation("Cleanup", "PossibleLeak").await?;
        scene.chandler.kill();
        let mut entries = journal["spec"]["entries"].clone();
        entries[0]["givenUp"] = entries[0]["opened"].clone();
        bed.patch(JOURNAL, journal.name(), json!({"spec": {"entries": entries}})).await?;
        scene.chandler.restart().await?;
        bed.gone(JOURNAL, journal.name()).await?;
        assert!(scene.driver.volume(&volume).await?.is_some());
        Ok(())
    })
}

#[test]
fn a_class_that_turns_to_retain_during_a_create_keeps_the_volume() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        scene.create_unanswered(bed.claim("data", "fast", "1Gi")).await?;
        scene.chandler.kill();
        bed.delete(CLASS, "fast").await?;
        bed.create(bed.class("fast").with(json!({"reclaimPolicy": "Retain"}))).await?;
        scene.driver.clear_all().await?;
        scene.chandler.restart().await?;
        assert_eq!(bed.bound("data").await?["spec"]["persistentVolumeReclaimPolicy"], "Retain");
        Ok(())
    })
}

#[test]
fn a_former_node_id_that_never_answers_does_not_hold_up_a_detach() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let pv = bed.bound("data").await?;
        let attachment = bed.create(bed.attachment("data", pv.name(), "n1")).await?;
        bed.attached(pv.name()).await?;
        bed.delete(CSI_NODE, "n1").await?;
        let mut replaced = bed.csi_node("n1");
        replaced["spec"]["drivers"][0]["nodeID"] = "new-machine".into();
        bed.create(replaced).await?;
        let old_machine = Fault::on(Method::ControllerUnpublishVolume).node(&bed.name("n1"));
        scene.driver.inject(old_machine.fail(Code::Internal, "no such instance")).await?;
        bed.delete(ATTACHMENT, attachment.name()).await?;
        bed.gone(ATTACHMENT, attachment.name()).await?;
        assert_eq!(scene.chandler.metrics().await?.sum("chandler_possible_leaks_total", &[]), 1.);
        Ok(())
    })
}

#[test]
fn a_pod_with_hundreds_of_late_claims_holds_up_no_other_claim() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        let bed = &*bed;
        bed.register_api(scene.chandler.secure_port).await?;
        bed.create(bed.late_class("late")).await?;
        let names = Vec::from_iter((0..400).map(|n| format!("claim-{n}")));
        let claims = Vec::from_iter(names.iter().map(String::as_str));
        let unattended = json!({"spec": {"schedulerName": "nobody"}});
        bed.create(bed.pod("hoarder", &claims).with(unattended)).await?;
        let creates = stream::iter(&names).map(|name| bed.create(bed.claim(name, "late", "1Mi")));
        creates.buffer_unordered(8).try_collect::<Vec<_>>().await?;
        bed.create(bed.claim("other", "fast", "1Gi")).await?;
        bed.bound("other").await?;
        let explained = |row: &&Value| row["status"]["reason"] == "AwaitingScheduler";
        wait("every row", async || {
            Ok(bed.rows("provisions").await?.iter().filter(explained).count() == 400)
        })
        .await
    })
}

#[test]
fn a_reason_that_still_holds_outlives_its_event() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().args(["--event-refresh=2s"])).await?;
        // Neither is tried again for minutes.
        let invalid = Fault::on(Method::CreateVolume).fail(Code::InvalidArgument, "no such tier");
        scene.driver.inject(invalid).await?;
        let selector = json!({"spec": {"selector": {"matchLabels": {"a": "b"}}}});
        bed.create(bed.claim("blocked", "fast", "1Gi").with(selector)).await?;
        bed.create(bed.claim("refused", "fast", "1Gi")).await?;
        for (claim, text) in [("blocked", "spec.selector"), ("refused", "no such tier")] {
            let event = bed.event_saying(claim, "ProvisioningFailed", text).await?;
            bed.delete(EVENT, event.name()).await?;
            bed.event_saying(claim, "ProvisioningFailed", text).await?;
        }
        assert_eq!(scene.driver.calls_of(Method::CreateVolume).await?.len(), 1);
        Ok(())
    })
}
