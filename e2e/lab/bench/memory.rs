//! Memory and latency at rest, beside many volumes, and after churn.

use std::time::Instant;

use chandler_e2e::prelude::*;
use http::Method as Verb;

use super::Bench;
use super::contender::Contender::{self, *};
use super::contender::{Memory, Running, unthrottled};
use super::figure::Figure;
use super::load::{self, CLASS_NAME, Watch};
use super::population::{self, SELECTED_NODE};
use super::report::percentile;

const NODES: usize = 1000;

pub async fn idle(bench: &mut Bench) -> Result<()> {
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let _driver = load::stage(bed, 3).await?;
        let mut volumes = Watch::open(bed, VOLUME).await?;
        for (turn, contender) in bench.turns(&[Chandler, GoUnthrottled]).into_iter().enumerate() {
            let running = bench.start(bed, contender, &[]).await?;
            one_claim(bed, &mut volumes, bed.claim(&format!("first-{turn}"), CLASS_NAME, "1Gi"))
                .await?;
            running.rest().await?;
            let memory = running.memory()?;
            bench.report.record(Figure::IdleMemory, contender, memory.resident);
            bench.report.record(Figure::IdleAnonymous, contender, memory.anonymous);
            let latency = latency(bed, &mut volumes, |n| {
                bed.claim(&format!("one-{turn}-{n}"), CLASS_NAME, "1Gi")
            })
            .await?;
            bench.report.record(Figure::OneClaim, contender, latency);
        }
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, CLASS_NAME, json!({}))).await?;
        for (turn, contender) in bench.turns(&[Chandler, GoUnthrottled]).into_iter().enumerate() {
            let running = bench.start_with_snapshotter(bed, contender).await?;
            let name = format!("copied-{turn}");
            bed.create(bed.claim(&name, CLASS_NAME, "1Gi")).await?;
            let volume = bed.bound(&name).await?;
            let handle = volume.text("/spec/csi/volumeHandle");
            bed.create(bed.dynamic_content(&name, CLASS_NAME, handle)).await?;
            bed.taken(SNAPSHOT_CONTENT, &name).await?;
            running.rest().await?;
            bench.report.record(Figure::IdleWithSnapshotter, contender, running.memory()?.resident);
        }
        Ok(())
    })
    .await
}

/// The milliseconds from sending a claim to seeing its PV.
async fn one_claim(bed: &Bed, volumes: &mut Watch, claim: Value) -> Result<f64> {
    let (start, name) = (Instant::now(), claim.name().to_owned());
    bed.create(claim).await?;
    volumes.collect(1, |volume| volume.text("/spec/claimRef/name") == name).await?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

/// The median of a few claims, far enough apart for each to find the contender at rest.
async fn latency(bed: &Bed, volumes: &mut Watch, claim: impl Fn(usize) -> Value) -> Result<f64> {
    let mut samples = Vec::new();
    for n in 0..5 {
        tokio::time::sleep(Duration::from_millis(700)).await;
        samples.push(one_claim(bed, volumes, claim(n)).await?);
    }
    percentile(samples, 50.0).context("no samples")
}

/// The controller manager and the scheduler are stopped: on two cores their own work on this many
/// objects would be most of what is timed. So the claims come handed over, and stay unbound.
pub async fn at_scale(bench: &mut Bench) -> Result<()> {
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        bed.cluster.controller_manager.kill();
        bed.cluster.scheduler.kill();
        let driver = load::stage(bed, NODES).await?;
        per_node(bench, bed, &driver, Figure::PerNodeAlone, &[Chandler]).await?;
        population::add_volumes(bed, 0..1_000, NODES).await?;
        for (turn, contender) in bench.turns(&[Chandler]).into_iter().enumerate() {
            let visit = visit(bench, bed, contender, &format!("small-{turn}")).await?;
            bench.report.record(Figure::Memory1000, contender, visit.resident);
            bench.report.record(Figure::OneClaim1000, contender, visit.latency);
        }
        per_node(bench, bed, &driver, Figure::PerNode1000, &[Chandler]).await?;
        population::add_volumes(bed, 1_000..10_000, NODES).await?;
        per_node(bench, bed, &driver, Figure::PerNode10000, &[Chandler, GoUnthrottled]).await?;
        let [few, many] = [Figure::PerNode1000, Figure::PerNode10000]
            .map(|figure| bench.report.median(figure, Chandler).context("no samples"));
        bench.report.record(Figure::PerNodeGrowth, Chandler, many? - few?);
        for (turn, contender) in bench.turns(&[Chandler, GoUnthrottled]).into_iter().enumerate() {
            let name = format!("large-{turn}");
            let visit = visit(bench, bed, contender, &name).await?;
            bench.report.record(Figure::ColdStart, contender, visit.cold_start);
            bench.report.record(Figure::Memory10000, contender, visit.resident);
            bench.report.record(Figure::OneClaim10000, contender, visit.latency);
            // A restarted kube-apiserver has no history, so every watch has to list again.
            bed.cluster.restart_api_server().await?;
            one_claim(
                bed,
                &mut Watch::open(bed, VOLUME).await?,
                handed_over(bed, &format!("{name}-relisted")),
            )
            .await?;
            visit.running.rest().await?;
            bench.report.record(Figure::Peak10000, contender, visit.running.memory()?.peak);
        }
        Ok(())
    })
    .await
}

/// Records the memory of one per-node instance that has made one volume. Of the Go sidecars, only
/// the provisioner runs.
async fn per_node(
    bench: &mut Bench,
    bed: &Bed,
    driver: &RunningDriver,
    figure: Figure,
    contenders: &[Contender],
) -> Result<()> {
    let mut volumes = Watch::open(bed, VOLUME).await?;
    let selected = json!({ "metadata": { "annotations": { SELECTED_NODE: load::OWN_NODE } } });
    for (turn, contender) in bench.turns(contenders).into_iter().enumerate() {
        let launch = match bench.programs.as_ref().filter(|_| contender.is_go()) {
            Some(folder) => {
                bed.go_sidecar(folder, Sidecar::Provisioner).args(unthrottled(Sidecar::Provisioner))
            }
            None => bed.chandler().binary(&bench.chandler),
        };
        let running = Running { replicas: bed.start_on_each_node(driver, launch).await? };
        let name = format!("{figure:?}-{turn}").to_lowercase();
        one_claim(bed, &mut volumes, handed_over(bed, &name).with(selected.clone())).await?;
        running.rest().await?;
        bench.report.record(figure, contender, running.memory()?.resident);
    }
    Ok(())
}

struct Visit {
    running: Running,
    cold_start: f64,
    resident: f64,
    latency: f64,
}

async fn visit(bench: &Bench, bed: &Bed, contender: Contender, name: &str) -> Result<Visit> {
    let mut volumes = Watch::open(bed, VOLUME).await?;
    let start = Instant::now();
    let running = bench.start(bed, contender, &[]).await?;
    one_claim(bed, &mut volumes, handed_over(bed, name)).await?;
    let cold_start = start.elapsed().as_secs_f64();
    running.rest().await?;
    let resident = running.memory()?.resident;
    let latency = latency(bed, &mut volumes, |n| handed_over(bed, &format!("{name}-{n}"))).await?;
    Ok(Visit { running, cold_start, resident, latency })
}

fn handed_over(bed: &Bed, name: &str) -> Value {
    let annotations = json!({ "volume.kubernetes.io/storage-provisioner": bed.driver_name });
    bed.claim(name, CLASS_NAME, "1Gi").with(json!({ "metadata": { "annotations": annotations } }))
}

async fn running_pod(bed: &Bed, name: &str, claims: &[&str], node: &str) -> Result<()> {
    bed.create(bed.pod(name, claims).with(json!({ "spec": { "nodeName": node } }))).await?;
    bed.patch_status(POD, name, json!({ "status": { "phase": "Running" } })).await.map(drop)
}

/// One long run, whatever the number of runs.
pub async fn after_churn(bench: &mut Bench) -> Result<()> {
    const CLAIMS: usize = 1000;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let _driver = load::stage(bed, 3).await?;
        let running = bench.start(bed, Chandler, &[]).await?;
        let mut after = Vec::new();
        for round in 1..=10 {
            load::provision(bed, &format!("round-{round}"), CLAIMS).await?;
            load::bound(bed, CLAIMS).await?;
            bed.request(Verb::DELETE, &bed.path(CLAIM), None).await?;
            let first_volume = format!("{}?limit=1", bed.path(VOLUME));
            wait("the volumes to be deleted", async || {
                Ok(bed.list_at(&first_volume).await?.is_empty())
            })
            .await?;
            running.rest().await?;
            let Memory { resident, anonymous, .. } = running.memory()?;
            after.push(resident);
            eprintln!("After round {round}: {resident:.1} MiB, of which {anonymous:.1} anonymous");
        }
        bench.report.record(Figure::ChurnGrowth, Chandler, after[9] / after[0]);
        load::each(0..10_000, async |n| {
            running_pod(bed, &format!("unrelated-{n}"), &[], &load::node_name(0)).await
        })
        .await?;
        running.rest().await?;
        bench.report.record(Figure::UnrelatedPods, Chandler, running.memory()?.resident - after[9]);
        Ok(())
    })
    .await
}
