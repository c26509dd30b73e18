//! Every resource answers, whatever keeps the controller from its work.

use super::*;

/// Checks that every list works, and that a claim's row and the warning both give `cause`.
async fn answers_without_a_provisioner(
    bed: &Bed,
    launch: Launch<'_>,
    cause: &str,
) -> Result<Replica> {
    bed.create(bed.class("fast")).await?;
    bed.create(bed.claim("data", "fast", "1Gi")).await?;
    let replica = serving(bed, launch.api()).await?;
    eventually("the row to give the cause", async || {
        says(&pending(bed, "data", Phase::Blocked, Reason::NotServed).await?, cause)
    })
    .await?;
    warned(bed, "provisions", cause).await?;
    warned(bed, "csistoragecapacities", cause).await?;
    Ok(replica)
}

#[test]
fn lists_answer_while_the_driver_is_down() -> Result<()> {
    Bed::test(async |bed| {
        let launch = bed.chandler().args(["--leader-election"]);
        let _chandler =
            answers_without_a_provisioner(bed, launch, "the driver does not answer").await?;
        let _driver = bed.driver().await?;
        bed.add_node("n", "a").await?;
        bed.bound("data").await?;
        counted(bed, "provisions", 0, |_| true).await.map(drop)
    })
}

#[test]
fn lists_answer_with_the_provisioner_left_out() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let launch = bed.chandler().args(["--controllers=attacher"]);
        let _chandler =
            answers_without_a_provisioner(bed, launch, "not set to run the provisioner").await?;
        counted(bed, "workqueues", 2, |_| true).await.map(drop)
    })
}

#[test]
fn lists_answer_while_a_go_sidecar_holds_the_lease() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let held = json!({"spec": {"holderIdentity": "go-sidecar", "leaseDurationSeconds": 3600}});
        bed.create(LEASE.named(&bed.driver_name.replace('.', "-")).with(held)).await?;
        let launch = bed.chandler().args(["--leader-election"]);
        answers_without_a_provisioner(bed, launch, "does not hold the provisioner's Lease")
            .await
            .map(drop)
    })
}

#[test]
fn a_standby_hub_passes_reports_on_and_takes_over_from_a_killed_leader() -> Result<()> {
    Bed::test(async |bed| {
        let launch = bed.hub().args(["--leader-election"]);
        let leader = serving(bed, launch.clone()).await?;
        let standby = serving(bed, launch).await?;
        let _driver = bed.driver().await?;
        let _reporter = bed.chandler().reporting().start().await?;
        for (server, other) in [(&leader, Some(&standby)), (&standby, None)] {
            let is_server = |row: &Value| {
                row["status"]["serving"] == true && row["spec"]["hostname"] == server.hostname
            };
            counted(bed, "storagecontrollers", 1, is_server).await?;
            counted(bed, "storagecontrollers", 1, |row| row["spec"]["driver"] == bed.driver_name)
                .await?;
            if let Some(other) = other {
                assert_eq!(other.metrics().await?.sum("chandler_api_serving", &[]), 0.0);
            }
            all_answer(bed).await?;
            leader.kill();
        }
        Ok(())
    })
}
