//! Chandler's own port: lists, watchers and the extender.

use std::collections::HashMap;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::burst::PUBLISH;
use chandler_e2e::prelude::*;
use futures::future;
use http::Request;
use http_body_util::BodyExt;
use kube::client::Body;
use parking_lot::Mutex;

use super::Bench;
use super::capacity::late_classes;
use super::contender::Contender::*;
use super::figure::Figure;
use super::load::{self, Watch};
use super::report::percentile;

/// An administrator's client for a replica's own port.
pub async fn direct(bed: &Bed, replica: &Replica) -> Result<kube::Client> {
    let identity = bed.cluster.pki.client.issue_client("admin", &["system:masters"])?;
    let mut config = bed.cluster.kubeconfig_for(replica.secure_port, "", &bed.namespace);
    let [certificate, key] =
        [identity.certificate, identity.key].map(|pem| BASE64_STANDARD.encode(pem));
    config["users"][0]["user"] =
        json!({ "client-certificate-data": certificate, "client-key-data": key });
    let path = bed.dir.join("direct.kubeconfig");
    std::fs::write(&path, config.to_string())?;
    chandler_e2e::cluster::client(&path).await
}

pub fn served(bed: &Bed, plural: &str) -> String {
    format!("/apis/{}/{}/{plural}", bed.api_group, chandler_crds::VERSION)
}

/// The milliseconds until the whole reply has been read, and the reply.
async fn timed(client: &kube::Client, request: Request<Vec<u8>>) -> Result<(f64, Value)> {
    let start = Instant::now();
    let response = client.send(request.map(Into::into)).await?;
    let (status, body) = (response.status(), response.into_body().collect_bytes().await?);
    let took = start.elapsed().as_secs_f64() * 1000.0;
    ensure!(status.is_success(), "{status}: {}", String::from_utf8_lossy(&body));
    Ok((took, serde_json::from_slice(&body)?))
}

pub async fn list(bench: &mut Bench) -> Result<()> {
    const ROWS: usize = 10_000;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let _driver = load::stage(bed, ROWS / 10).await?;
        let mut native = Watch::open(bed, CAPACITY).await?;
        bed.delete(CLASS, load::CLASS_NAME).await?;
        late_classes(bed, 10).await?;
        let running = bench.start(bed, Chandler, &PUBLISH).await?;
        native.collect(ROWS, |_| true).await?;
        running.rest().await?;
        let ours = direct(bed, &running.replicas[0]).await?;
        for contender in bench.turns(&[Chandler, KubeApiserver]) {
            let (client, path) = match contender {
                Chandler => (&ours, served(bed, CAPACITY.plural)),
                // From its watch cache, which is the faster of its two ways.
                _ => (&bed.client, format!("{}?resourceVersion=0", bed.path(CAPACITY))),
            };
            let (took, list) = timed(client, Request::get(path).body(Vec::new())?).await?;
            ensure!(
                list.items("/items").len() == ROWS,
                "{contender} listed {} rows",
                list.items("/items").len()
            );
            bench.report.record(Figure::List, contender, took);
        }
        Ok(())
    })
    .await
}

pub async fn watchers(bench: &mut Bench) -> Result<()> {
    for contender in bench.turns(&[Chandler]) {
        let (alone, _) = watched_burst(bench, 0).await?;
        let (watched, delays) = watched_burst(bench, 500).await?;
        bench.report.record(
            Figure::WatchDelay,
            contender,
            percentile(delays, 99.0).context("no watcher saw a row")?,
        );
        bench.report.record(Figure::WatchSlowdown, contender, watched / alone);
    }
    Ok(())
}

/// The seconds that a burst takes, and for each watcher and claim the milliseconds from
/// kube-apiserver's event for the claim to the watcher's first event for its row.
async fn watched_burst(bench: &Bench, watchers: usize) -> Result<(f64, Vec<f64>)> {
    const CLAIMS: usize = 300;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        let _driver = load::stage(bed, 3).await?;
        let running = bench.start(bed, Chandler, &[]).await?;
        load::warm_up(bed).await?;
        running.rest().await?;
        let client = direct(bed, &running.replicas[0]).await?;
        let mut readers = Vec::new();
        for _ in 0..watchers {
            let request = Request::get(format!("{}?watch=true", served(bed, "provisions")))
                .body(Vec::new())?;
            let body = client.send(request.map(Into::into)).await?.into_body();
            readers.push(tokio::spawn(arrivals(body, CLAIMS)));
        }
        let (mut claims, created) = (Watch::open(bed, CLAIM).await?, Mutex::new(HashMap::new()));
        let note = |claim: &Value| {
            created.lock().entry(claim.name().to_owned()).or_insert_with(Instant::now);
            claim.name().starts_with("data-")
        };
        let ((seconds, _), _) =
            future::try_join(load::provision(bed, "data", CLAIMS), claims.collect(CLAIMS, note))
                .await?;
        let mut delays = Vec::new();
        for reader in readers {
            let arrivals = tokio::time::timeout(chandler_e2e::wait::DEADLINE, reader)
                .await
                .context("a watcher missed a row")???;
            let created = created.lock();
            delays.extend(arrivals.iter().map(|(name, at)| {
                at.saturating_duration_since(created[name]).as_secs_f64() * 1000.0
            }));
        }
        Ok((seconds, delays))
    })
    .await
}

/// When each of the next `count` rows was added. Nothing is parsed, and only a broken line is
/// copied: these readers share their cores with what they measure.
async fn arrivals(mut watch: Body, count: usize) -> Result<Vec<(String, Instant)>> {
    let (mut arrivals, mut partial) = (Vec::new(), Vec::new());
    while arrivals.len() < count {
        let frame = watch.frame().await.context("a watch was closed")??;
        let (chunk, now) = (frame.into_data().unwrap_or_default(), Instant::now());
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &chunk) {
            let mut line = &chunk[start..end];
            if !partial.is_empty() {
                partial.extend_from_slice(line);
                line = &partial;
            }
            arrivals.extend(added_claim(line).map(|name| (name, now)));
            partial.clear();
            start = end + 1;
        }
        partial.extend_from_slice(&chunk[start..]);
    }
    Ok(arrivals)
}

fn added_claim(line: &[u8]) -> Option<String> {
    const NAME: &[u8] = br#""name":""#;
    let event = line.strip_prefix(br#"{"type":"ADDED""#)?;
    let rest = &event[memchr::memmem::find(event, NAME)? + NAME.len()..];
    String::from_utf8(rest[..memchr::memchr(b'"', rest)?].to_vec()).ok()
}

pub async fn extender(bench: &mut Bench) -> Result<()> {
    const NODES: usize = 5000;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        bed.cluster.scheduler.kill();
        let _driver = load::stage(bed, NODES).await?;
        late_classes(bed, 1).await?;
        bed.create(bed.csi_driver()).await?;
        load::each(["a", "b"], async |name| {
            bed.create(bed.claim(name, "late-0", "1Gi")).await.map(drop)
        })
        .await?;
        let pod = bed.create(bed.pod("web", &["a", "b"])).await?;
        let running = bench.start(bed, Chandler, &[]).await?;
        running.replicas[0].ready().await?;
        running.rest().await?;
        let client = direct(bed, &running.replicas[0]).await?;
        let body =
            json!({ "Pod": pod, "NodeNames": (0..NODES).map(load::node_name).collect::<Vec<_>>() })
                .to_string();
        for contender in bench.turns(&[Chandler]) {
            let mut samples = Vec::new();
            for _ in 0..20 {
                let request = Request::post("/extender/filter")
                    .header("content-type", "application/json")
                    .body(body.clone().into_bytes())?;
                let (took, reply) = timed(&client, request).await?;
                ensure!(
                    reply.items("/NodeNames").len() == NODES,
                    "the filter passed {} nodes",
                    reply.items("/NodeNames").len()
                );
                samples.push(took);
            }
            bench.report.record(
                Figure::Filter,
                contender,
                percentile(samples, 50.0).context("no samples")?,
            );
        }
        Ok(())
    })
    .await
}
