//! Bursts under the real kube-scheduler. Their times are the benchmark's business.

use chandler_e2e::burst::{Burst, STOCK_SCHEDULER};
use chandler_e2e::wait::DEADLINE;

use super::*;

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Central,
    WithExtender,
    PerNode,
}

fn every_pod_is_placed(burst: Burst, setup: Setup) -> Result<()> {
    Bed::test(async |bed| {
        let driver = burst.prepare(bed).await?;
        let replicas = match setup {
            Setup::PerNode => bed.start_on_each_node(&driver, publisher(bed)).await?,
            _ => vec![publisher(bed).api().start().await?],
        };
        for replica in &replicas {
            replica.ready().await?;
        }
        let own = match setup {
            Setup::WithExtender => Some(bed.scheduler_calling(&replicas[0]).await?),
            _ => None,
        };
        let scheduler = own.as_ref().map_or(STOCK_SCHEDULER, |own| &own.name);

        let outcome = burst.run(bed, &driver, scheduler, DEADLINE).await?;
        println!("{outcome:?}");
        assert_eq!((outcome.placed, outcome.refused, outcome.half_provisioned), (burst.pods, 0, 0));
        assert_eq!(driver.volumes().await?.len(), burst.pods * burst.claims_per_pod);
        Ok(())
    })
}

#[test]
fn single_claims_are_all_placed_by_the_stock_scheduler() -> Result<()> {
    every_pod_is_placed(Burst::SINGLES, Setup::Central)
}

#[test]
fn pairs_of_claims_are_all_placed_by_the_stock_scheduler() -> Result<()> {
    every_pod_is_placed(Burst::PAIRS, Setup::Central)
}

#[test]
fn single_claims_are_all_placed_with_the_extender() -> Result<()> {
    every_pod_is_placed(Burst::SINGLES, Setup::WithExtender)
}

#[test]
fn pairs_of_claims_are_all_placed_with_the_extender() -> Result<()> {
    every_pod_is_placed(Burst::PAIRS, Setup::WithExtender)
}

#[test]
fn single_claims_are_all_placed_by_per_node_instances() -> Result<()> {
    every_pod_is_placed(Burst::SINGLES, Setup::PerNode)
}

#[test]
fn pairs_of_claims_are_all_placed_by_per_node_instances() -> Result<()> {
    every_pod_is_placed(Burst::PAIRS, Setup::PerNode)
}

#[test]
fn pools_are_filled_to_the_last_byte_though_the_driver_reports_late() -> Result<()> {
    Bed::test(async |bed| {
        let zones = ["a", "b", "c", "d"];
        let driver = bed.driver_with(|config| {
            config.pools = zones.map(|zone| Pool::new(bed.zone(zone), 10 * GIB)).into();
            config.report_lag = Duration::from_secs(2);
        });
        let driver = driver.await?;
        driver.inject(Fault::on(Method::CreateVolume).delay(Duration::from_secs(2))).await?;
        for zone in zones {
            bed.add_node(zone, zone).await?;
        }
        bed.create_all([bed.csi_driver(), bed.late_class("local")]).await?;
        let _chandler = publisher(bed).start().await?;
        bed.published(4).await?;

        let names: Vec<_> = (0..40).map(|n| format!("p{n}")).collect();
        bed.create_all(names.iter().map(|name| bed.claim(name, "local", "1Gi"))).await?;
        bed.create_all(names.iter().map(|name| bed.pod(name, &[name]))).await?;
        for name in &names {
            placed(bed, name).await?;
        }
        assert_eq!(refusals(&driver).await?, 0);
        for zone in zones {
            object(bed, "local", zone, json!({"capacity": "0"})).await?;
        }
        Ok(())
    })
}
