//! Feeds the controller more objects than a control plane on this machine could hold.
//!
//! The controller runs in a child process of the benchmark, so that its memory can be read. Its
//! client leads to a generator of list pages and watch events, which keeps nothing. Its rows pass
//! through an outbox and a hub into the API's stores, as in the binary.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use chandler_apiserver::{CertificateSource, Limits, Server};
use chandler_controller::config::Config;
use chandler_controller::{ApiScope, Controller, Hub, Outbox};
use chandler_crds::DEFAULT_GROUP;
use chandler_e2e::driver::{self, DRIVER_NAME, Driver, ZONE_KEY};
use chandler_e2e::prelude::*;
use chandler_e2e::{keeper, process};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use super::Bench;
use super::contender::{Contender, Memory};
use super::figure::Figure;

const NODES: usize = 5000;
const PAGE: usize = 500;
/// How many claims, PVs and attachments each are changed to time an event.
const CHANGES: usize = 5000;
const CHANGED: [Kind; 3] = [CLAIM, VOLUME, ATTACHMENT];

#[derive(clap::Args)]
pub struct Options {
    socket: PathBuf,
    volumes: usize,
}

#[derive(Serialize, Deserialize)]
struct Outcome {
    resident: f64,
    anonymous: f64,
    event_micros: f64,
}

pub async fn growth(bench: &mut Bench) -> Result<()> {
    let folder = keeper::scratch("feed-")?;
    let mut config = driver::Config::new(folder.path()).without([Capability::ListVolumes]);
    (config.pools, config.record) = (vec![Pool::new(Default::default(), 1 << 60)], false);
    let _driver =
        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(driver::serve(config.clone())));
    Driver::new(&config).ready().await?;
    let feed = async |volumes: usize| -> Result<Outcome> {
        let mut command = keeper::command(std::env::current_exe()?)?;
        command.arg("bench-feed").arg(config.socket("csi")).arg(volumes.to_string());
        Ok(serde_json::from_str(&process::output(command).await?)?)
    };
    for contender in bench.turns(&[Contender::Chandler]) {
        let (small, large) = (feed(15_000).await?, feed(150_000).await?);
        bench.report.record(Figure::FedMemory, contender, large.resident);
        bench.report.record(Figure::FedAnonymous, contender, large.anonymous);
        bench.report.record(Figure::FedEvent, contender, large.event_micros);
        bench.report.record(
            Figure::FedEventGrowth,
            contender,
            large.event_micros / small.event_micros,
        );
    }
    Ok(())
}

/// The child process. It prints an [`Outcome`].
pub async fn run(Options { socket, volumes }: Options) -> Result<()> {
    let (start_changes, changes) = watch::channel(false);
    let cluster = Arc::new(Generator { volumes, changes, delivered: Arc::new(Semaphore::new(0)) });
    let answer = cluster.clone();
    let service = tower::service_fn(move |request: http::Request<_>| {
        std::future::ready(answer.respond(request.uri()))
    });
    let (client, outbox) = (kube::Client::new(service, "default"), Outbox::for_hub());
    let mut config = Config { csi_socket: socket, ..Config::default() };
    // No round of polls may fall among the timed events.
    config.capacity.poll_interval = Duration::from_hours(1);
    let mut registry = Default::default();
    let controller =
        Controller::new(config.clone(), client.clone(), Some(outbox.sinks()), &mut registry)
            .with_pools(outbox.pools())
            .with_own_row(outbox.own_row());
    let (handle, hub) = (controller.handle(), hub(config, &controller, outbox));
    let measure = async {
        eventually_within(Duration::from_mins(10), "the caches and the rows", async || {
            ensure!(handle.readiness().iter().all(|(_, check)| check.is_ok()), "not ready");
            // The pools' rows come a second after the last poll.
            ensure!(is_at_rest().await? && is_at_rest().await?, "still at work");
            Ok(())
        })
        .await?;
        let Memory { resident, anonymous, .. } = Memory::of([std::process::id()])?;
        let start = Instant::now();
        start_changes.send(true)?;
        let _ = cluster.delivered.acquire_many(CHANGED.len() as u32).await?;
        anyhow::Ok(Outcome {
            resident,
            anonymous,
            event_micros: start.elapsed().as_secs_f64() * 1e6 / (CHANGED.len() * CHANGES) as f64,
        })
    };
    tokio::select! {
        stopped = controller.run(Default::default()) => bail!("the controller stopped: {stopped:?}"),
        () = hub.run(client, DEFAULT_GROUP, Default::default()) => bail!("the hub stopped"),
        outcome = measure => println!("{}", json!(outcome?)),
    }
    Ok(())
}

/// A hub with the real stores. The server is never bound, so it reads no certificate.
fn hub(config: Config, controller: &Controller, outbox: Outbox) -> Hub {
    let server = chandler_apiserver::Config {
        group: DEFAULT_GROUP.to_owned(),
        listen: ([127, 0, 0, 1], 0).into(),
        certificate: CertificateSource::Files { certificate: PathBuf::new(), key: PathBuf::new() },
        limits: Limits::default(),
        shutdown_delay: Duration::ZERO,
    };
    let (local, registry) = (Some((controller.handle(), outbox)), &mut Default::default());
    let mut stores = Server::builder(server, registry);
    Hub::new(ApiScope::Driver, config, Duration::from_mins(30), local, &mut stores, registry)
}

/// Whether this process's threads together run for less than 2% of the next second.
async fn is_at_rest() -> Result<bool> {
    let run_time = || -> Result<Duration> {
        let mut nanos = 0;
        for thread in std::fs::read_dir("/proc/self/task")? {
            let stat = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanos))
    };
    let before = run_time()?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(run_time()?.abs_diff(before) < Duration::from_millis(20))
}

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

struct Generator {
    volumes: usize,
    changes: watch::Receiver<bool>,
    /// Gains a permit when a watch's reader asks for more after the last change.
    delivered: Arc<Semaphore>,
}

impl Generator {
    fn respond(&self, uri: &http::Uri) -> http::Result<http::Response<Body>> {
        let counts = [
            (CLAIM, self.volumes),
            (VOLUME, self.volumes),
            (ATTACHMENT, self.volumes),
            (NODE, NODES),
            (CSI_NODE, NODES),
            (CLASS, 2),
            (POD, 0),
        ];
        let found =
            counts.into_iter().find(|(kind, _)| uri.path().rsplit('/').next() == Some(kind.plural));
        let parameter = |name: &str| {
            uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        let (status, chunks) = match found {
            None => (404, stream::empty().boxed()),
            Some((kind, _)) if parameter("watch").is_some() => (200, self.watch(kind)),
            Some((kind, count)) => {
                let first = parameter("continue").and_then(|text| text.parse().ok()).unwrap_or(0);
                let end = count.min(first + PAGE);
                let next = if end < count { end.to_string() } else { String::new() };
                let items = (first..end).map(|n| object(kind, n, 1)).collect::<Vec<_>>().join(",");
                (200, stream::iter([format!(r#"{{"metadata":{{"resourceVersion":"1","continue":"{next}"}},"items":[{items}]}}"#)]).boxed())
            }
        };
        http::Response::builder()
            .status(status)
            .body(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk.into()))).boxed()))
    }

    fn watch(&self, kind: Kind) -> BoxStream<'static, String> {
        if !CHANGED.contains(&kind) {
            return stream::pending().boxed();
        }
        let (mut changes, delivered, stride) =
            (self.changes.clone(), self.delivered.clone(), self.volumes / CHANGES);
        let events = (0..CHANGES).map(move |n| {
            format!("{{\"type\":\"MODIFIED\",\"object\":{}}}\n", object(kind, n * stride, 2))
        });
        let started =
            stream::once(async move { changes.wait_for(|&started| started).await.is_ok() });
        let done = stream::once(async move {
            delivered.add_permits(1);
            std::future::pending().await
        });
        started.flat_map(move |_| stream::iter(events.clone())).chain(done).boxed()
    }
}

/// The `n`th object of a kind, as kube-apiserver would send it but for `managedFields`.
fn object(kind: Kind, n: usize, version: u64) -> String {
    let uid = format!("00000000-0000-4000-8000-{n:012}");
    let (claim, volume, namespace) =
        (format!("data-postgres-{n}"), format!("pvc-{uid}"), format!("team-{}", n % 500));
    let node = format!("ip-10-0-{:04}.eu-west-1.compute.internal", n % NODES);
    let meta = |name: &str| {
        format!(
            r#""name":"{name}","uid":"{uid}","resourceVersion":"{version}","creationTimestamp":"2026-01-01T00:00:00Z""#
        )
    };
    let size = r#"{"storage":"1Gi"}"#;
    match kind {
        CLAIM => format!(
            r#"{{"metadata":{{{},"namespace":"{namespace}","annotations":{{"volume.kubernetes.io/storage-provisioner":"{DRIVER_NAME}","volume.kubernetes.io/selected-node":"{node}"}},"finalizers":["kubernetes.io/pvc-protection"]}},"spec":{{"accessModes":["ReadWriteOnce"],"resources":{{"requests":{size}}},"volumeName":"{volume}","storageClassName":"class-0"}},"status":{{"phase":"Bound","capacity":{size}}}}}"#,
            meta(&claim)
        ),
        VOLUME => format!(
            r#"{{"metadata":{{{},"annotations":{{"pv.kubernetes.io/provisioned-by":"{DRIVER_NAME}"}},"finalizers":["external-provisioner.volume.kubernetes.io/finalizer"]}},"spec":{{"capacity":{size},"accessModes":["ReadWriteOnce"],"claimRef":{{"namespace":"{namespace}","name":"{claim}","uid":"{uid}"}},"persistentVolumeReclaimPolicy":"Delete","storageClassName":"class-0","csi":{{"driver":"{DRIVER_NAME}","volumeHandle":"vol-{n:017x}","fsType":"ext4","volumeAttributes":{{"storage.kubernetes.io/csiProvisionerIdentity":"1700000000000-1234-{DRIVER_NAME}"}}}},"nodeAffinity":{{"required":{{"nodeSelectorTerms":[{{"matchExpressions":[{{"key":"{ZONE_KEY}","operator":"In","values":["{node}"]}}]}}]}}}}}},"status":{{"phase":"Bound"}}}}"#,
            meta(&volume)
        ),
        ATTACHMENT => format!(
            r#"{{"metadata":{{{},"annotations":{{"csi.alpha.kubernetes.io/node-id":"i-{:017x}","chandler.dev/published":"[{{\"volumeHandle\":\"vol-{n:017x}\",\"nodeID\":\"i-{1:017x}\"}}]"}}}},"spec":{{"attacher":"{DRIVER_NAME}","nodeName":"{node}","source":{{"persistentVolumeName":"{volume}"}}}},"status":{{"attached":true}}}}"#,
            meta(&format!("csi-{n:064}")),
            n % NODES
        ),
        NODE => format!(
            r#"{{"metadata":{{{},"labels":{{"kubernetes.io/hostname":"{node}","{ZONE_KEY}":"{node}"}}}}}}"#,
            meta(&node)
        ),
        CSI_NODE => format!(
            r#"{{"metadata":{{{}}},"spec":{{"drivers":[{{"name":"{DRIVER_NAME}","nodeID":"i-{n:017x}","topologyKeys":["{ZONE_KEY}"]}}]}}}}"#,
            meta(&node)
        ),
        _ => format!(
            r#"{{"metadata":{{{}}},"provisioner":"{DRIVER_NAME}","volumeBindingMode":"WaitForFirstConsumer"}}"#,
            meta(&format!("class-{n}"))
        ),
    }
}
