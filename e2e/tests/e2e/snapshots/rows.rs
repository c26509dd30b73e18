//! `kubectl get snapshotoperations`.

use chandler_crds::{Phase, Reason};

use super::*;
use crate::api::live::{explained, resource};

const ROWS: &str = "snapshotoperations";

async fn shows(bed: &Bed, name: &str, phase: Phase, reason: Reason) -> Result<Value> {
    explained(bed, ROWS, |row| row.name() == name, (phase, reason)).await
}

#[test]
fn a_tenant_sees_why_a_snapshot_is_not_ready_or_not_gone() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = all_parts(bed).api().args(["--snapshot-poll-interval=2s"]).start().await?;
        bed.register_api(chandler.secure_port).await?;
        let upload = scene.driver.inject(creates().not_ready()).await?;
        scene.request(bed, "big").await?;
        let row = shows(bed, "big", Phase::Blocked, Reason::Uploading).await?;
        assert_eq!(row.text("/spec/contentName"), bed.name("big"));
        assert!(row["status"]["nextRetryTime"].is_string());

        // A group of the same name gets a row of its own.
        bed.create(bed.group_content("big", "absent", std::slice::from_ref(&scene.volume))).await?;
        let is_group = |row: &Value| row["spec"]["snapshotKind"] == "VolumeGroupSnapshot";
        let row =
            explained(bed, ROWS, is_group, (Phase::Blocked, Reason::SnapshotClassMissing)).await?;
        assert!(row.name().starts_with("big-") && row["spec"]["snapshotName"] == "big", "{row}");

        let tenant = bed
            .account("tenant", &Rights::default().with_local(&bed.api_group, ROWS, "list"))
            .await?;
        let get = ["--as", &tenant.user, "get", &resource(bed, "snapop")];
        let table = eventually("the table", async || bed.kubectl(get).await).await?;
        assert!(table.starts_with("NAME") && table.contains("SnapshotClassMissing"), "{table}");
        assert!(bed.kubectl(get.into_iter().chain(["-A"])).await.is_err());

        scene.driver.clear(upload).await?;
        bed.taken(SNAPSHOT_CONTENT, "big").await?;
        bed.discard(GROUP_CONTENT, "big").await?;
        wait("the rows to go", async || Ok(bed.rows(ROWS).await?.is_empty())).await?;
        bed.delete(SNAPSHOT_CONTENT, "big").await?;
        let row = shows(bed, "big", Phase::Blocked, Reason::AwaitingRelease).await?;
        assert_eq!(row["spec"]["type"], "Delete");
        Ok(())
    })
}

#[test]
fn a_snapshotter_reports_its_rows_to_a_hub() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let hub = bed.hub().start().await?;
        bed.register_api(hub.secure_port).await?;
        let reporter = snapshotter(bed).reporting().start().await?;
        let refusal = scene.driver.inject(creates().fail(Code::Internal, "no way")).await?;
        scene.request(bed, "nightly").await?;
        let row = shows(bed, "nightly", Phase::Backoff, Reason::DriverError).await?;
        assert!(row.text("/status/message").contains("no way"), "{row}");
        reporter.kill();
        shows(bed, "nightly", Phase::Blocked, Reason::ControllerSilent).await?;
        scene.driver.clear(refusal).await?;
        reporter.restart().await?;
        wait("the row to go", async || Ok(bed.rows(ROWS).await?.is_empty())).await?;
        bed.taken(SNAPSHOT_CONTENT, "nightly").await.map(drop)
    })
}
