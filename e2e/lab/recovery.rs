//! Measures how Chandler comes through five faults, with its default timings.

use chandler_e2e::pair::Pair;
use chandler_e2e::prelude::*;
use tokio::time::{Instant, sleep};

/// Prints one line for each fault.
pub async fn run() -> Result<()> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let measure = async |fault: &str, scenario: &dyn Fn(&Bed) -> Measurement<'_>| {
        let result = Bed::run(cluster.clone(), async |bed| {
            bed.add_node("n1", "a").await?;
            bed.create(bed.class("good")).await?;
            scenario(bed).await
        });
        println!("{fault}: {}", result.await?);
        anyhow::Ok(())
    };
    measure("Killed with 20 creates unanswered", &|bed| Box::pin(killed_in_mid_create(bed)))
        .await?;
    measure("The leader gets SIGTERM", &|bed| Box::pin(failover(bed, Signal::TERM))).await?;
    measure("The leader gets SIGKILL", &|bed| Box::pin(failover(bed, Signal::KILL))).await?;
    measure("The driver restarts", &|bed| Box::pin(driver_restart(bed))).await?;
    measure("A class hangs under 300 claims", &|bed| Box::pin(hung_class(bed))).await
}

type Measurement<'a> = futures::future::LocalBoxFuture<'a, Result<String>>;

async fn killed_in_mid_create(bed: &Bed) -> Result<String> {
    let (driver, chandler) = (bed.driver().await?, bed.chandler().start().await?);
    driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
    let claims = Vec::from_iter((0..20).map(|n| format!("claim-{n}")));
    for name in &claims {
        bed.create(bed.claim(name, "good", "1Mi")).await?;
    }
    wait("20 volumes", async || Ok(driver.volumes().await?.len() == 20)).await?;
    chandler.kill();
    for name in &claims {
        bed.delete(CLAIM, name).await?;
        bed.gone(CLAIM, name).await?;
    }
    driver.clear_all().await?;
    chandler.restart().await?;
    wait("the clean-up", async || {
        Ok(bed.journaled().await?.is_empty() && bed.list(VOLUME).await?.is_empty())
    })
    .await?;
    Ok(format!("{} of 20 volumes leaked", driver.volumes().await?.len()))
}

async fn hung_class(bed: &Bed) -> Result<String> {
    let (driver, chandler) = (bed.driver().await?, bed.chandler().start().await?);
    chandler.ready().await?;
    bed.create(bed.class("hung").with(json!({"parameters": {"backend": "hung"}}))).await?;
    driver.inject(Fault::on(Method::CreateVolume).parameter("backend", "hung").hang()).await?;
    for n in 0..300 {
        bed.create(bed.claim(&format!("claim-{n}"), "hung", "1Mi")).await?;
    }
    // kube-controller-manager hands claims over one by one; its backlog is not what is measured.
    let key = "volume.kubernetes.io/storage-provisioner";
    bed.until(CLAIM, "claim-299", |claim| claim.annotation(key).is_some()).await?;
    next_volume(bed, Instant::now()).await
}

async fn failover(bed: &Bed, signal: Signal) -> Result<String> {
    let pair = Pair::start(bed, bed.chandler().args(["--leader-election"])).await?;
    let (leader, _) = pair.roles(bed).await?;
    // The worst moment is just after a renewal.
    let name = bed.lease_name(Sidecar::Provisioner);
    let seen = bed.get(LEASE, &name).await?;
    bed.until(LEASE, &name, |lease| lease["spec"] != seen["spec"]).await?;
    let start = Instant::now();
    leader.signal(signal)?;
    next_volume(bed, start).await
}

async fn driver_restart(bed: &Bed) -> Result<String> {
    let (driver, chandler) = (bed.driver().await?, bed.chandler().start().await?);
    chandler.ready().await?;
    let start = Instant::now();
    driver.restart().await?;
    let result = next_volume(bed, start).await?;
    chandler.ensure_running().map(|()| result)
}

/// Submits a claim, and says how long after `start` its PV existed.
async fn next_volume(bed: &Bed, start: Instant) -> Result<String> {
    let claim = bed.create(bed.claim("probe", "good", "1Mi")).await?;
    let name = format!("pvc-{}", claim.uid());
    while bed.find(VOLUME, &name).await?.is_none() {
        ensure!(start.elapsed() < Duration::from_mins(2), "no volume after two minutes");
        sleep(Duration::from_millis(20)).await;
    }
    Ok(format!("{:.2} s until the next volume", start.elapsed().as_secs_f64()))
}
