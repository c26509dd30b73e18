//! A hub with a reporter for each of 5,000 nodes. The reporters are the product's own, in this
//! process, with made-up rows and each with its own token and client.
//! All goes through kube-apiserver.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use chandler_controller::{Outbox, Reporter};
use chandler_crds::{CSIStorageCapacity, DRIVER_LABEL, StorageController};
use chandler_e2e::prelude::*;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, future};
use http::Request;
use http::header::AUTHORIZATION;
use kube::client::Body;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::from_value;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Bench;
use super::api::served;
use super::contender::Contender::Chandler;
use super::contender::Memory;
use super::figure::Figure;
use super::load;
use super::report::percentile;

const NODES: usize = 5000;
const CLASSES: [&str; 2] = ["fast", "slow"];
const CHANGES: usize = 500;
const CHANGE_GAP: Duration = Duration::from_millis(20);
/// Two of a reporter's heartbeats.
const REST: Duration = Duration::from_secs(130);
const PATIENCE: Duration = Duration::from_mins(5);

struct Instance {
    node: String,
    outbox: Outbox,
    _task: AbortOnDropHandle<std::convert::Infallible>,
}

pub async fn reporters(bench: &mut Bench) -> Result<()> {
    // Each reporter has a connection, here and in kube-apiserver.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        bed.cluster.scheduler.kill();
        bed.cluster.controller_manager.kill();
        load::each(0..NODES, async |n| {
            bed.add_node(&load::node_name(n), &load::node_name(n)).await
        })
        .await?;
        let hub = bed.hub().binary(&bench.chandler).start().await?;
        bed.register_api(hub.secure_port).await?;
        let requests = Arc::new(AtomicU32::new(0));
        let instances = start_instances(bed, &requests).await?;
        all_reporting(&hub).await?;

        for _ in 0..bench.runs {
            let start = Instant::now();
            hub.restart().await?;
            all_reporting(&hub).await?;
            bench.report.record(Figure::HubReturn, Chandler, start.elapsed().as_secs_f64());
            let mut rows = 0;
            for plural in ["csistoragecapacities", "storagepools", "topologysegments"] {
                rows += eventually(plural, async || bed.rows(plural).await).await?.len();
            }
            ensure!(rows == 4 * NODES, "the hub has {rows} rows");
            let delays = change_delays(bed, &instances).await?;
            bench.report.record(
                Figure::ReportDelay,
                Chandler,
                percentile(delays, 99.0).context("no delays")?,
            );
            bench.report.record(Figure::HubMemory, Chandler, Memory::of([hub.pid()])?.resident);
        }
        requests.store(0, Ordering::Relaxed);
        sleep(REST).await;
        let each = f64::from(requests.load(Ordering::Relaxed)) / NODES as f64;
        bench.report.record(Figure::RestRequests, Chandler, each * 60.0 / REST.as_secs_f64());
        Ok(())
    })
    .await
}

/// An instance's rows fit one report, so the hub has them all once it counts the instance.
async fn all_reporting(hub: &Replica) -> Result<()> {
    eventually_within(PATIENCE, "every reporter", async || {
        let count = hub.metrics().await?.sum("chandler_api_reporters", &[("state", "Reporting")]);
        ensure!(count == NODES as f64, "the hub has {count}");
        Ok(())
    })
    .await
}

async fn start_instances(bed: &Bed, requests: &Arc<AtomicU32>) -> Result<Vec<Instance>> {
    let rights =
        Rights::default().with(&bed.api_group, "storagecontrollers/nodereport", "create watch");
    let account = bed.account("reporter", &rights).await?;
    let mut config = bed.cluster.kubeconfig_for(bed.cluster.port, "", &bed.namespace);
    config["users"][0]["user"] = json!({});
    std::fs::write(&account.kubeconfig, config.to_string())?;
    let config = chandler_e2e::cluster::client_config(&account.kubeconfig).await?;
    let (path, instances) =
        (format!("{}/reporter/token", bed.path(SERVICE_ACCOUNT)), Mutex::new(Vec::new()));
    load::each((0..NODES).map(load::node_name), async |node| {
        let bound =
            json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node}}});
        let token = bed.request(http::Method::POST, &path, Some(bound)).await?;
        let bearer: http::HeaderValue =
            format!("Bearer {}", token.text("/status/token")).parse()?;
        let (connections, requests) = (chandler::cluster::client(&config)?, requests.clone());
        let send = tower::service_fn(move |mut request: Request<Body>| {
            requests.fetch_add(1, Ordering::Relaxed);
            request.headers_mut().insert(AUTHORIZATION, bearer.clone());
            let connections = connections.clone();
            async move { connections.send(request).await }
        });
        let outbox = outbox(bed, &node)?;
        let reporter = Reporter::new(outbox.clone(), &bed.api_group, &mut Registry::default());
        let task = tokio::spawn(async move { reporter.run(kube::Client::new(send, "")).await });
        instances.lock().push(Instance { node, outbox, _task: AbortOnDropHandle::new(task) });
        Ok(())
    })
    .await?;
    Ok(instances.into_inner())
}

/// Two capacity rows, a pool and a segment.
fn outbox(bed: &Bed, node: &str) -> Result<Outbox> {
    let (outbox, labels) = (Outbox::for_reporter(Some(node)), bed.zone(node));
    let spec = json!({"driver": bed.driver_name, "labels": labels, "storageClassNames": CLASSES});
    let capacities = CLASSES.map(|class| capacity(bed, node, class, "900Gi"));
    outbox.sinks().capacities.open(1, capacities.into_iter().collect::<Result<_>>()?);
    let status =
        json!({"nodeCount": 1, "volumeCount": 12, "volumeBytes": "100Gi", "pendingClaims": 0});
    let segment =
        json!({"metadata": metadata(bed, node, "segment"), "spec": spec, "status": status});
    outbox.sinks().segments.open(1, vec![from_value(segment)?]);
    let status = json!({
        "state": "Fresh", "nodeCount": 1, "free": "900Gi", "used": "100Gi", "total": "1000Gi", "percentFull": 10, "volumeCount": 12,
        "topNamespaces": [{"namespace": "databases", "used": "80Gi"}, {"namespace": "logging", "used": "20Gi"}],
    });
    let pool = json!({"metadata": metadata(bed, node, "pool"), "spec": spec, "status": status});
    outbox.pools().open(1, vec![from_value(pool)?]);
    let mut own = StorageController::default();
    own.spec = from_value(json!({
        "driver": bed.driver_name, "nodeName": node, "hostname": format!("driver-{node}"), "parts": ["provisioner"],
        "capabilities": ["CREATE_DELETE_VOLUME", "VOLUME_ACCESSIBILITY_CONSTRAINTS", "GET_CAPACITY"],
    }))?;
    outbox.own_row().open(1, vec![own]);
    Ok(outbox)
}

fn metadata(bed: &Bed, node: &str, hint: &str) -> Value {
    json!({
        "name": format!("{hint}-{node}-0000000"),
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {DRIVER_LABEL: bed.driver_name, &bed.topology_key: node},
    })
}

fn capacity(bed: &Bed, node: &str, class: &str, size: &str) -> Result<CSIStorageCapacity> {
    Ok(from_value(json!({
        "metadata": metadata(bed, node, class),
        "storageClassName": class,
        "nodeTopology": {"matchLabels": bed.zone(node)},
        "capacity": size,
        "status": {"driver": bed.driver_name, "reported": size, "reserved": "0", "nodeCount": 1, "state": "Fresh"},
    }))?)
}

/// The milliseconds from each change on a reporter to its event at a watcher.
async fn change_delays(bed: &Bed, instances: &[Instance]) -> Result<Vec<f64>> {
    let path = served(bed, "csistoragecapacities");
    let list = bed.request(http::Method::GET, &format!("{path}?limit=1"), None).await?;
    let watch =
        format!("{path}?watch=true&resourceVersion={}", list.text("/metadata/resourceVersion"));
    let lines = bed.client.request_stream(Request::get(watch).body(Vec::new())?).await?.lines();
    let (made, round) = (Mutex::new(HashMap::new()), fastrand::u32(..));
    let change = async {
        for (index, instance) in instances.iter().step_by(NODES / CHANGES).enumerate() {
            let size = format!("{round}{index:03}");
            let row = capacity(bed, &instance.node, CLASSES[0], &size)?;
            made.lock().insert(size, Instant::now());
            instance.outbox.sinks().capacities.put(row);
            sleep(CHANGE_GAP).await;
        }
        anyhow::Ok(())
    };
    let delays = lines.take(CHANGES).map(|line| {
        let event: Value = serde_json::from_str(&line?)?;
        let made = made.lock().get(event.text("/object/capacity")).copied();
        Ok(made.with_context(|| format!("nobody caused {event}"))?.elapsed().as_secs_f64() * 1000.0)
    });
    let both = future::try_join(change, delays.try_collect());
    Ok(tokio::time::timeout(PATIENCE, both).await.context("a change never came")??.1)
}
