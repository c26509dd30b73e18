//! One cluster goes from the Go sidecars to Chandler and back, each time with calls under way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use chandler_e2e::bed::Cast;
use chandler_e2e::prelude::*;

/// Each of the three reigns gets this many new pods, each with a claim.
const BURST: usize = 60;
/// Each successor grows this many of its predecessor's volumes, and deletes as many.
const INHERITED: usize = 10;
/// Few workers and slow calls make a burst last long enough to be interrupted.
const CALL_TIME: Duration = Duration::from_secs(1);
const WORKERS: &[(Sidecar, &str)] = &[(Sidecar::Provisioner, "--worker-threads=5")];
const ELECTION: &[&str] = &[
    "--leader-election",
    "--leader-election-lease-duration=8s",
    "--leader-election-renew-deadline=6s",
    "--leader-election-retry-period=1s",
];

pub async fn run(bed: &Bed, programs: &Path) -> Result<String> {
    for zone in ["a", "b", "c"] {
        bed.add_node(zone, zone).await?;
    }
    bed.create(bed.late_class("any")).await?;
    let driver = bed.driver().await?;
    for method in [Method::CreateVolume, Method::ControllerPublishVolume] {
        driver.inject(Fault::on(method).delay_up_to(CALL_TIME)).await?;
    }

    let mut leaders = Cast::Go(programs).start(bed, ELECTION, WORKERS).await?;
    let mut unfinished = Vec::new();
    for (reign, successor) in [Cast::Chandler, Cast::Go(programs)].into_iter().enumerate() {
        let standbys = hand_over(bed, reign, &leaders, successor).await?;
        unfinished.push((reign + 1) * BURST - bound(bed, 0..(reign + 1) * BURST).await?);
        leaders = standbys;
        inherit(bed, reign * BURST).await?;
    }
    submit(bed, 2 * BURST..3 * BURST).await?;
    let made = check_volumes(bed, &driver).await?;
    ensure!(made.len() == 3, "not each of the three reigns made volumes: {made:?}");
    ensure!(!unfinished.contains(&0), "a handover came after its burst: {unfinished:?}");

    for claim in bed.list(CLAIM).await? {
        remove(bed, claim.name()).await?;
    }
    wait("all volumes to go", async || Ok(bed.list(VOLUME).await?.is_empty())).await?;
    ensure!(driver.volumes().await?.is_empty(), "the backend has volumes with no PV");
    Ok(format!(
        "{} claims; {unfinished:?} were unbound at the handovers; none lost, doubled or leaked",
        3 * BURST
    ))
}

/// Starts the successor as a standby, submits a burst, and ends the leaders a third of the way in.
async fn hand_over(
    bed: &Bed,
    reign: usize,
    leaders: &[Replica],
    successor: Cast<'_>,
) -> Result<Vec<Replica>> {
    let holders = async || {
        let leases = bed.list(LEASE).await?;
        let holders = leases.iter().map(|lease| lease.text("/spec/holderIdentity").to_owned());
        anyhow::Ok(holders.filter(|holder| !holder.is_empty()).collect::<Vec<_>>())
    };
    let before = eventually("one side to hold all Leases", async || {
        let holders = holders().await?;
        ensure!(matches!(&holders[..], [a, b, c] if a == b && b == c), "they are {holders:?}");
        Ok(holders)
    });
    let before = before.await?;
    let standbys = successor.start(bed, ELECTION, WORKERS).await?;
    let burst = reign * BURST..(reign + 1) * BURST;
    let interrupt = async {
        wait("a third of the burst", async || Ok(bound(bed, burst.clone()).await? >= BURST / 3))
            .await?;
        ensure!(holders().await? == before, "a standby took a Lease that was held");
        futures::future::try_join_all(leaders.iter().map(|leader| leader.stop())).await
    };
    tokio::try_join!(submit(bed, burst.clone()), interrupt)?;
    Ok(standbys)
}

fn name(index: usize) -> String {
    format!("c{index}")
}

async fn submit(bed: &Bed, indexes: Range<usize>) -> Result<()> {
    for name in indexes.map(name) {
        bed.create(bed.claim(&name, "any", "100Mi")).await?;
        bed.create(bed.pod(&name, &[&name])).await?;
    }
    Ok(())
}

/// How many of these claims are not waiting for a volume.
async fn bound(bed: &Bed, indexes: Range<usize>) -> Result<usize> {
    let claims = bed.list(CLAIM).await?;
    let phase =
        |name: &str| claims.iter().find(|c| c.name() == name).map(|c| c.text("/status/phase"));
    let first_of_burst = indexes.end - BURST;
    // A claim of an earlier burst that is absent was deleted; one of this burst is yet to come.
    let done =
        |&index: &usize| phase(&name(index)).map_or(index < first_of_burst, |p| p == "Bound");
    Ok(indexes.filter(done).count())
}

/// Has the new leader grow, detach and delete volumes that its predecessor made.
async fn inherit(bed: &Bed, first: usize) -> Result<()> {
    for name in (first..first + INHERITED).map(name) {
        bed.bound(&name).await?;
        bed.resize(&name, "200Mi").await?;
        bed.until(CLAIM, &name, |claim| claim["status"]["capacity"]["storage"] == "200Mi").await?;
    }
    let mut deleted = Vec::new();
    for name in (first + INHERITED..first + 2 * INHERITED).map(name) {
        let volume = bed.bound(&name).await?;
        bed.attached(volume.name()).await?;
        remove(bed, &name).await?;
        deleted.push(volume);
    }
    for volume in deleted {
        bed.gone(VOLUME, volume.name()).await?;
    }
    Ok(())
}

async fn remove(bed: &Bed, name: &str) -> Result<()> {
    bed.delete(POD, name).await?;
    bed.delete(CLAIM, name).await
}

/// Waits until each claim has exactly one volume, attached once, and counts volumes by maker.
async fn check_volumes(bed: &Bed, driver: &RunningDriver) -> Result<BTreeMap<String, usize>> {
    let expected = 3 * BURST - 2 * INHERITED;
    eventually("every claim to have one attached volume", async || {
        let (volumes, backend) = (bed.list(VOLUME).await?, driver.volumes().await?);
        let attachments = bed.list(ATTACHMENT).await?;
        let attached = attachments.iter().filter(|a| a["status"]["attached"] == true).count();
        let counts = [volumes.len(), backend.len(), attached, driver.attachments().await?.len()];
        ensure!(counts == [expected; 4], "PVs, volumes, attachments and publications: {counts:?}");
        let mut makers = BTreeMap::new();
        for pv in volumes {
            let csi = &pv["spec"]["csi"];
            ensure!(backend.iter().any(|v| v.name == pv.name() && csi["volumeHandle"] == v.id));
            let maker = &csi["volumeAttributes"]["storage.kubernetes.io/csiProvisionerIdentity"];
            *makers.entry(maker.to_string()).or_default() += 1;
        }
        Ok(makers)
    })
    .await
}
