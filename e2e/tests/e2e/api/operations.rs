//! `kubectl get volumeoperations` tells why work on a volume is stuck.

use chandler_crds::Phase::{self, Backoff, Blocked, InProgress};
use chandler_crds::Reason;
use chandler_e2e::prelude::*;

use super::live::{Live, explained, resource, says, table};

const NODE_NAME: &str = "ip-10-100-120-134.eu-central-1.compute.internal";
const CLAIM_NAME: &str = "data-release-postgresql-primary-0";

/// A bound claim, and its volume.
async fn bound(bed: &Bed) -> Result<(Live, Value)> {
    bed.add_node(NODE_NAME, "a").await?;
    bed.create(bed.class("fast")).await?;
    let live = Live::start(bed, &["--retry-interval-max=2s", "--timeout=5m"]).await?;
    bed.create(bed.claim(CLAIM_NAME, "fast", "1Gi")).await?;
    Ok((live, bed.bound(CLAIM_NAME).await?))
}

async fn stuck(bed: &Bed, kind: &str, phase: Phase, reason: Reason) -> Result<Value> {
    let of_kind = |row: &Value| row["spec"]["type"] == kind;
    let row = explained(bed, "volumeoperations", of_kind, (phase, reason)).await?;
    table(bed, "volumeoperations").await?;
    Ok(row)
}

async fn all_done(bed: &Bed) -> Result<()> {
    wait("the rows to go", async || Ok(bed.rows("volumeoperations").await?.is_empty())).await
}

#[test]
fn a_stuck_attach_and_detach_name_their_claim_node_and_cause() -> Result<()> {
    Bed::test(async |bed| {
        let (Live { driver, chandler: _chandler }, volume) = bound(bed).await?;
        driver
            .inject(Fault::on(Method::ControllerPublishVolume).fail(Code::Internal, "no free slot"))
            .await?;
        bed.create(bed.pod("db", &[CLAIM_NAME])).await?;

        let row = stuck(bed, "Attach", Backoff, Reason::DriverError).await?;
        says(&row, "no free slot")?;
        assert_eq!(row["spec"]["claim"], json!({"namespace": bed.namespace, "name": CLAIM_NAME}));
        assert_eq!(row["spec"]["volumeName"], volume.name());
        for (kind, found) in [("Attach", true), ("Detach", false)] {
            let selector =
                format!("--field-selector=spec.type={kind},spec.nodeName={}", bed.name(NODE_NAME));
            let listed = bed.kubectl(["get", &resource(bed, "volop"), &selector]).await?;
            assert_eq!(listed.contains(row.name()), found, "{listed}");
        }
        driver.clear_all().await?;
        bed.attached(volume.name()).await?;
        all_done(bed).await?;
        // While its own last attempt stands as failed, the controller manager of 1.30 may take
        // minutes to ask for a detach (kubernetes/kubernetes#117042).
        let is_reported = |node: &Value| !node.items("/status/volumesAttached").is_empty();
        bed.until(NODE, &bed.name(NODE_NAME), is_reported).await?;

        driver.inject(Fault::on(Method::ControllerUnpublishVolume).hang()).await?;
        bed.delete(POD, "db").await?;
        stuck(bed, "Detach", InProgress, Reason::CallingDriver).await?;
        bed.delete(CLAIM, CLAIM_NAME).await?;
        says(&stuck(bed, "Delete", Blocked, Reason::StillAttached).await?, &bed.name(NODE_NAME))?;
        driver.clear_all().await?;
        bed.gone(VOLUME, volume.name()).await?;
        all_done(bed).await
    })
}

#[test]
fn a_stuck_expansion_and_deletion_show_the_drivers_error() -> Result<()> {
    Bed::test(async |bed| {
        let (Live { driver, chandler: _chandler }, volume) = bound(bed).await?;
        driver
            .inject(Fault::on(Method::ControllerExpandVolume).fail(Code::Internal, "rebuilding"))
            .await?;
        bed.resize(CLAIM_NAME, "2Gi").await?;
        says(&stuck(bed, "Expand", Backoff, Reason::DriverError).await?, "rebuilding")?;
        driver.clear_all().await?;
        all_done(bed).await?;

        driver
            .inject(Fault::on(Method::DeleteVolume).fail(Code::Internal, "it has snapshots"))
            .await?;
        bed.delete(CLAIM, CLAIM_NAME).await?;
        says(&stuck(bed, "Delete", Backoff, Reason::DriverError).await?, "it has snapshots")?;
        driver.clear_all().await?;
        bed.gone(VOLUME, volume.name()).await?;
        all_done(bed).await
    })
}
