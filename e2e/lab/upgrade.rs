//! An earlier release is replaced by this build while calls of every kind are under way.

use std::path::Path;
use std::time::Instant;

use chandler_e2e::driver::{FaultId, Volume};
use chandler_e2e::histories::{publications_without_attachment, volumes_without_pv};
use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;

/// The claims in each group. It is more than the attacher has workers, so some work is only queued.
const GROUP: usize = 15;
/// Longer than a leader waits for its calls after SIGTERM.
const CALL_TIME: Duration = Duration::from_secs(4);
const SLOW_METHODS: [Method; 4] = [
    Method::CreateVolume,
    Method::DeleteVolume,
    Method::ControllerPublishVolume,
    Method::ControllerUnpublishVolume,
];

// The groups, by what is happening to their claims at the upgrade.
const ATTACHING: &str = "attaching";
const DETACHING: &str = "detaching";
const DELETING: &str = "deleting";
const CREATING: &str = "creating";
/// These are being created, and are deleted while nobody leads.
const ABANDONED: &str = "abandoned";

pub async fn run(old: &Path) -> Result<()> {
    ensure!(old.is_file(), "{old:?} is no file; give an earlier chandler binary, as FROM=...");
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    for (name, signal) in [("SIGKILL", Signal::KILL), ("SIGTERM", Signal::TERM)] {
        let round = Bed::run(cluster.clone(), async |bed| upgrade(bed, old, signal).await);
        println!("ok    {name}: {}", round.await.with_context(|| format!("after {name}"))?);
    }
    Ok(())
}

fn members(groups: &[&str]) -> Vec<String> {
    groups.iter().flat_map(|group| (0..GROUP).map(move |n| format!("{group}-{n}"))).collect()
}

async fn upgrade(bed: &Bed, old: &Path, signal: Signal) -> Result<String> {
    bed.add_node("n1", "a").await?;
    bed.create(bed.class("fast")).await?;
    let driver = bed.driver().await?;
    let old = bed.chandler().binary(old).args(SHORT_LEASE).start().await?;
    submit(bed, &[ATTACHING, DETACHING, DELETING]).await?;
    let mut written = Vec::new();
    for claim in members(&[ATTACHING, DETACHING]) {
        let pv = bed.bound(&claim).await?;
        written.push(driver.volume(pv.name()).await?.context("a PV has no volume")?);
    }
    for claim in members(&[DELETING]) {
        bed.bound(&claim).await?;
    }
    attach(bed, DETACHING).await?;
    wait("the attachments", async || Ok(driver.attachments().await?.len() == GROUP)).await?;

    let holds = start_burst(bed, &driver).await?;
    old.signal(signal)?;
    old.exited().await?;
    let (open, start) = (bed.journaled().await?.len(), Instant::now());
    ensure!(open > 0, "the old release left no journal entry");
    for claim in members(&[ABANDONED]) {
        bed.delete(CLAIM, &claim).await?;
    }
    let new = bed.chandler().args(SHORT_LEASE).start().await?;
    bed.led_by(&new).await?;
    for hold in holds {
        driver.clear(hold).await?;
    }
    let retained = eventually("everything to settle", async || settled(bed, &driver).await).await?;

    let left = driver.volumes().await?;
    for Volume { name, serial, .. } in &written {
        ensure!(left.iter().any(|volume| volume.serial == *serial), "{name} was lost");
    }
    Ok(format!(
        "{open} open entries; settled in {:.1} s; {} volumes, all with a PV, of which {retained} \
         are retained for deleted claims; none lost",
        start.elapsed().as_secs_f64(),
        left.len(),
    ))
}

async fn submit(bed: &Bed, groups: &[&str]) -> Result<()> {
    bed.create_all(members(groups).iter().map(|name| bed.claim(name, "fast", "100Mi"))).await
}

async fn attach(bed: &Bed, group: &str) -> Result<()> {
    let mut attachments = Vec::new();
    for claim in members(&[group]) {
        attachments.push(bed.attachment(&claim, bed.bound(&claim).await?.name(), "n1"));
    }
    bed.create_all(attachments).await
}

/// Returns once the driver, now slow, is in the middle of each kind of call. Two of each kind get
/// no reply until the returned faults are cleared.
async fn start_burst(bed: &Bed, driver: &RunningDriver) -> Result<Vec<FaultId>> {
    let mut holds = Vec::new();
    for method in SLOW_METHODS {
        holds.push(driver.inject(Fault::on(method).hold_reply().times(2)).await?);
        driver.inject(Fault::on(method).delay(CALL_TIME)).await?;
    }
    let detach = async {
        for claim in members(&[DETACHING]) {
            bed.delete(ATTACHMENT, &bed.name(&claim)).await?;
        }
        anyhow::Ok(())
    };
    let delete = async {
        for claim in members(&[DELETING]) {
            bed.delete(CLAIM, &claim).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(attach(bed, ATTACHING), detach, delete)?;
    wait("a delete, an attach and a detach", async || {
        let calls = driver.calls().await?;
        let is_running = |method| calls.iter().any(|c| c.method == method && c.outcome.is_none());
        Ok(SLOW_METHODS.into_iter().filter(|&it| it != Method::CreateVolume).all(is_running))
    })
    .await?;
    // These come last, so that they have not ended when the others have begun.
    submit(bed, &[ABANDONED, CREATING]).await?;
    let creates = async || anyhow::Ok(driver.calls_of(Method::CreateVolume).await?.len());
    wait(
        "a create for each of the five groups' claims",
        async || Ok(creates().await? >= 5 * GROUP),
    )
    .await?;
    Ok(holds)
}

/// Checks that no work is left, and returns how many PVs are retained with no claim.
async fn settled(bed: &Bed, driver: &RunningDriver) -> Result<usize> {
    let open = bed.journaled().await?;
    ensure!(open.is_empty(), "the journal has {open:?}");
    ensure!(driver.calls().await?.iter().all(|call| call.outcome.is_some()), "a call is running");

    let claims = bed.list(CLAIM).await?;
    let bound = claims.iter().filter(|claim| claim["status"]["phase"] == "Bound").count();
    ensure!([bound, claims.len()] == [3 * GROUP; 2], "{bound} of {} are bound", claims.len());

    let attachments = bed.list(ATTACHMENT).await?;
    let attached = attachments.iter().filter(|it| it["status"]["attached"] == true).count();
    let counts = [attachments.len(), attached, driver.attachments().await?.len()];
    ensure!(counts == [GROUP; 3], "VolumeAttachments, attached ones and publications: {counts:?}");

    let mut leaks = volumes_without_pv(driver, &[bed]).await?;
    leaks.extend(publications_without_attachment(driver, bed).await?);
    ensure!(leaks.is_empty(), "{leaks:?}");

    let mut retained = 0;
    for pv in bed.list(VOLUME).await? {
        let (claim, policy) =
            (pv.text("/spec/claimRef/name"), pv.text("/spec/persistentVolumeReclaimPolicy"));
        ensure!(driver.volume(pv.name()).await?.is_some(), "the PV of {claim} has no volume");
        match pv.text("/status/phase") {
            "Bound" => {}
            "Released" if claim.starts_with(ABANDONED) && policy == "Retain" => retained += 1,
            phase => bail!("the PV of {claim} is {phase}, with the policy {policy}"),
        }
    }
    Ok(retained)
}
