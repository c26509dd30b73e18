//! StatefulSets that start at once, with a distant kube-apiserver and a slow driver.

use std::time::Instant;

use chandler_e2e::prelude::*;
use futures::future;

use super::Bench;
use super::contender::Contender::{self, *};
use super::contender::unthrottled;
use super::figure::Figure;
use super::load::{self, Watch};

const SETS: usize = 10;
const REPLICAS: usize = 20;
const NODES: usize = 20;
const CLASS_NAME: &str = "late";
const ROUND_TRIP: Duration = Duration::from_millis(20);
const DRIVER_TIME: Duration = Duration::from_secs(1);

/// What the AWS EBS chart gives every sidecar.
const EBS: &str = "--v=2 --leader-election=true";
const EBS_RATE: &str = "--kube-api-qps=20 --kube-api-burst=100";
/// What it gives each of them besides, without its feature gates.
fn ebs(sidecar: Sidecar) -> &'static str {
    match sidecar {
        Sidecar::Provisioner => {
            "--timeout=60s --worker-threads=100 --retry-interval-max=30m \
             --extra-create-metadata --default-fstype=ext4"
        }
        Sidecar::Attacher => "--timeout=6m --worker-threads=100 --retry-interval-max=5m",
        Sidecar::Resizer => {
            "--timeout=60s --workers=100 --retry-interval-max=30m \
             --extra-modify-metadata --handle-volume-inuse-error=false"
        }
        Sidecar::Snapshotter => {
            "--worker-threads=100 --retry-interval-max=30m --extra-create-metadata"
        }
    }
}
/// The flags of the first three, for one process.
const EBS_MERGED: &str = "--timeout=60s --attacher-timeout=6m --worker-threads=100 \
    --retry-interval-max=30m --attacher-retry-interval-max=5m --extra-create-metadata \
    --default-fstype=ext4 --extra-modify-metadata --handle-volume-inuse-error=false";

pub async fn burst(bench: &mut Bench) -> Result<()> {
    for contender in bench.turns(&[Chandler, GoUnthrottled]) {
        let seconds = timed(bench, contender, &[EBS], &[EBS_MERGED]).await?;
        bench.report.record(Figure::StatefulSets, contender, seconds);
    }
    // The rate limit alone decides how long these take, so each runs once.
    for contender in [Chandler].into_iter().chain(bench.programs.is_some().then_some(GoEbs)) {
        let seconds = timed(bench, contender, &[EBS, EBS_RATE], &[EBS_MERGED]).await?;
        bench.report.record(Figure::StatefulSetsLimited, contender, seconds);
    }
    // And here the attacher's ten workers do.
    let seconds = timed(bench, Chandler, &[], &[]).await?;
    bench.report.record(Figure::StatefulSetsOnDefaults, Chandler, seconds);
    Ok(())
}

/// The seconds from creating the StatefulSets until every pod's volume is attached. Each process
/// gets the `common` flags. A Go sidecar also gets its own from the chart, and Chandler `merged`.
async fn timed(
    bench: &Bench,
    contender: Contender,
    common: &[&str],
    merged: &[&str],
) -> Result<f64> {
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let driver = load::stage(bed, NODES).await?;
        bed.create(bed.late_class(CLASS_NAME)).await?;
        let proxy = Proxy::distant(&[bed.cluster.port], ROUND_TRIP).await?;
        let mut replicas = Vec::new();
        for launch in launches(bench, bed, contender, merged) {
            replicas.push(launch.args(words(common)).through(&proxy).start().await?);
        }
        load::warm_up(bed).await?;
        // A leader is never quite at rest. This is enough to win back the rate limit's burst.
        tokio::time::sleep(Duration::from_secs(3)).await;
        for method in [Method::CreateVolume, Method::ControllerPublishVolume] {
            driver.inject(Fault::on(method).delay(DRIVER_TIME)).await?;
        }

        let mut attachments = Watch::open(bed, ATTACHMENT).await?;
        let start = Instant::now();
        let create = load::each(0..SETS, async |n| {
            bed.create(stateful_set(bed, &format!("db-{n}"))).await.map(drop)
        });
        // The attach-detach controller's names start so, and those of the warm-up do not.
        let is_attached =
            |it: &Value| it.name().starts_with("csi-") && it["status"]["attached"] == true;
        future::try_join(create, attachments.collect(SETS * REPLICAS, is_attached)).await?;
        Ok(start.elapsed().as_secs_f64())
    })
    .await
}

fn launches<'a>(
    bench: &Bench,
    bed: &'a Bed,
    contender: Contender,
    merged: &[&str],
) -> Vec<Launch<'a>> {
    let Some(folder) = bench.programs.as_ref().filter(|_| contender.is_go()) else {
        return vec![bed.chandler().binary(&bench.chandler).api().args(words(merged))];
    };
    let launch = |sidecar| {
        let lifted = if contender == GoUnthrottled { unthrottled(sidecar) } else { Vec::new() };
        bed.go_sidecar(folder, sidecar).args(words(&[ebs(sidecar)])).args(lifted)
    };
    Sidecar::ALL.map(launch).into()
}

fn words<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    lines.iter().flat_map(|line| line.split_whitespace()).collect()
}

fn stateful_set(bed: &Bed, name: &str) -> Value {
    let labels = json!({ "app": name });
    let pod = bed.pod(name, &["data"]).with(json!({ "spec": { "volumes": null } }));
    STATEFUL_SET.named(name).with(json!({ "spec": {
        "replicas": REPLICAS,
        "serviceName": name,
        "podManagementPolicy": "Parallel",
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels }, "spec": pod["spec"] },
        "volumeClaimTemplates": [bed.claim("data", CLASS_NAME, "1Gi")],
    }}))
}
