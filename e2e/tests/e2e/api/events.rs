//! A row causes a watch event only when its content changes.

use chandler_crds::{Phase, Reason};
use chandler_e2e::prelude::*;

use super::direct::{Direct, everywhere, provisions};
use super::live::{Live, pending, table};

#[test]
fn a_burst_of_claims_causes_a_few_events_for_each() -> Result<()> {
    const CLAIMS: usize = 60;
    Bed::test(async |bed| {
        bed.create(bed.class("fast")).await?;
        bed.add_node("n1", "a").await?;
        let live = Live::start(bed, &["--worker-threads=1", "--timeout=5m"]).await?;
        let client = Direct::admin(bed, bed.cluster.port).await?;
        let mut events = client.watch(&provisions(bed), "").await?;

        // Each claim moves up a long queue, which would take some 1,800 events if places were fields.
        live.driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        for index in 0..CLAIMS {
            bed.create(bed.claim(&format!("c{index}"), "fast", "1Mi")).await?;
        }
        pending(bed, &format!("c{}", CLAIMS - 1), Phase::Queued, Reason::AwaitingWorker).await?;
        live.driver.clear_all().await?;

        let (mut seen, mut gone) = (0, 0);
        while gone < CLAIMS {
            let event = events.next().await?.context("the watch ended")?;
            seen += 1;
            gone += usize::from(event["type"] == "DELETED");
        }
        println!("{seen} events for {CLAIMS} claims");
        ensure!(seen <= 10 * CLAIMS, "{seen} events for {CLAIMS} claims");
        Ok(())
    })
}

#[test]
fn a_poll_that_changes_nothing_causes_no_event() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.late_class("late")).await?;
        bed.add_node("n1", "a").await?;
        let live = Live::start(bed, &["--capacity-poll-interval=1s"]).await?;
        let fresh = async || Ok(table(bed, "capacity").await?.contains("Fresh"));
        wait("the first poll", fresh).await?;
        let client = Direct::admin(bed, bed.cluster.port).await?;
        let mut events = client.watch(&everywhere(bed, "csistoragecapacities"), "").await?;
        assert_eq!(events.expect("ADDED").await?["capacity"], "100Gi");

        let polls = async || anyhow::Ok(live.driver.calls_of(Method::GetCapacity).await?.len());
        let before = polls().await?;
        wait("three more polls", async || Ok(polls().await? > before + 3)).await?;
        live.driver.set_pool(Pool::new(bed.zone("a"), 1536 * GIB)).await?;
        assert_eq!(events.expect("MODIFIED").await?["capacity"], "1536Gi");
        ensure!(table(bed, "capacity").await?.contains(" 1.5Ti "));
        Ok(())
    })
}
