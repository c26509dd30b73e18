//! Many claims at once, then their attachments, and then the deletion of both.

use std::collections::BTreeSet;

use chandler_e2e::prelude::*;

use super::Bench;
use super::contender::Contender::{self, *};
use super::contender::Running;
use super::figure::Figure;
use super::load;

pub async fn on_defaults(bench: &mut Bench) -> Result<()> {
    // One run of these takes four minutes, and their rate limit alone decides how long.
    let throttled = bench.programs.is_some().then_some(GoDefaults);
    for contender in bench.turns(&[Chandler]).into_iter().chain(throttled) {
        let burst = staged(bench, contender, async |scene| scene.fill(300).await).await?;
        bench.report.record(Figure::Provision300, contender, burst.provision);
        bench.report.record(Figure::Attach300, contender, burst.attach);
    }
    Ok(())
}

pub async fn unthrottled(bench: &mut Bench) -> Result<()> {
    const CLAIMS: usize = 1000;
    let each = |cpu: Duration| cpu.as_secs_f64() * 1000.0 / CLAIMS as f64;
    for contender in bench.turns(&[Chandler, GoUnthrottled]) {
        let (burst, removal) = staged(bench, contender, async |scene| {
            let burst = scene.fill(CLAIMS).await?;
            let removal = scene.empty(&burst.volumes).await?;
            Ok((burst, removal))
        })
        .await?;
        bench.report.record(Figure::Provision1000, contender, burst.provision);
        bench.report.record(Figure::Attach1000, contender, burst.attach);
        bench.report.record(Figure::Cpu, contender, each(burst.cpu));
        bench.report.record(Figure::Detach1000, contender, removal.detach);
        bench.report.record(Figure::Delete1000, contender, removal.delete);
        bench.report.record(Figure::RemovalCpu, contender, each(removal.cpu));
    }
    Ok(())
}

struct Burst {
    volumes: BTreeSet<String>,
    provision: f64,
    attach: f64,
    cpu: Duration,
}

struct Removal {
    detach: f64,
    delete: f64,
    cpu: Duration,
}

struct Scene<'a> {
    bed: &'a Bed,
    driver: RunningDriver,
    running: Running,
    /// How many volumes the warm-up has left.
    warm: usize,
}

/// Runs `work` on a new cluster, once the contender has warmed up and come to rest.
async fn staged<T>(
    bench: &Bench,
    contender: Contender,
    work: impl AsyncFnOnce(&Scene<'_>) -> Result<T>,
) -> Result<T> {
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let driver = load::stage(bed, 3).await?;
        let running = bench.start(bed, contender, &[]).await?;
        let warm = load::warm_up(bed).await?;
        running.rest().await?;
        work(&Scene { bed, driver, running, warm }).await
    })
    .await
}

impl Scene<'_> {
    async fn fill(&self, count: usize) -> Result<Burst> {
        let Self { bed, running, warm, .. } = self;
        let cpu = running.cpu()?;
        let (provision, volumes) = load::provision(bed, "data", count).await?;
        load::bound(bed, warm + count).await?;
        running.rest().await?;
        let attach = load::attach(bed, &volumes).await?;
        running.rest().await?;
        Ok(Burst { volumes, provision, attach, cpu: running.cpu()? - cpu })
    }

    /// Undoes [`Self::fill`].
    async fn empty(&self, volumes: &BTreeSet<String>) -> Result<Removal> {
        let Self { bed, driver, running, warm } = self;
        let cpu = running.cpu()?;
        let detach = load::delete(bed, ATTACHMENT, volumes, ATTACHMENT).await?;
        running.rest().await?;
        let claims = (0..volumes.len()).map(|n| format!("data-{n}")).collect();
        let delete = load::delete(bed, CLAIM, &claims, VOLUME).await?;
        running.rest().await?;
        let left = driver.volumes().await?.len();
        ensure!(left == *warm, "the driver has {left} volumes, and should have {warm}");
        Ok(Removal { detach, delete, cpu: running.cpu()? - cpu })
    }
}

/// The audit log slows kube-apiserver, so requests are counted in a burst that is not timed.
pub async fn requests(bench: &mut Bench) -> Result<()> {
    const CLAIMS: usize = 300;
    for contender in bench.turns(&[Chandler, GoUnthrottled]) {
        let [before, provisioned, attached] =
            Bed::run_alone(load::cluster(true).await?, "bench", async |bed| {
                let _driver = load::stage(bed, 3).await?;
                let running = bench.start(bed, contender, &[]).await?;
                let warm = load::warm_up(bed).await?;
                let before = sent(bed, &running).await?;
                let (_, volumes) = load::provision(bed, "data", CLAIMS).await?;
                load::bound(bed, warm + CLAIMS).await?;
                let provisioned = sent(bed, &running).await?;
                load::attach(bed, &volumes).await?;
                Ok([before, provisioned, sent(bed, &running).await?])
            })
            .await?;
        bench.report.record(
            Figure::ProvisionRequests,
            contender,
            (provisioned - before) as f64 / CLAIMS as f64,
        );
        bench.report.record(
            Figure::AttachRequests,
            contender,
            (attached - provisioned) as f64 / CLAIMS as f64,
        );
    }
    Ok(())
}

/// The requests so far, but for watches and their lists, once the deferred ones have been sent.
pub async fn sent(bed: &Bed, running: &Running) -> Result<usize> {
    running.rest().await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let count = |replica: &Replica| {
        let requests = bed.cluster.requests(&replica.user)?;
        Ok(requests
            .iter()
            .filter(|request| !matches!(request.verb.as_str(), "list" | "watch"))
            .count())
    };
    running.replicas.iter().map(count).sum()
}
