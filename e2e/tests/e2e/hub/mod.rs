//! One API for the whole cluster: the hub, `--cluster-wide` and `--report`.

mod alone;
mod lists;
mod merged;
mod outages;
mod trust;

use chandler_crds::{Phase, Reason, SOURCE_ANNOTATION};
use chandler_e2e::driver::Endpoint;
use chandler_e2e::prelude::*;

use crate::api::direct::{Credential, Direct, everywhere};
use crate::api::live::{pending, says};

const RESOURCES: [&str; 8] = [
    "provisions",
    "volumeoperations",
    "snapshotoperations",
    "csistoragecapacities",
    "storagepools",
    "topologysegments",
    "workqueues",
    "storagecontrollers",
];
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// Starts a replica that serves the API, and waits until every resource answers.
async fn serving(bed: &Bed, launch: Launch<'_>) -> Result<Replica> {
    let replica = launch.start().await?;
    bed.register_api(replica.secure_port).await?;
    all_answer(bed).await?;
    Ok(replica)
}

async fn all_answer(bed: &Bed) -> Result<()> {
    for plural in RESOURCES {
        eventually(plural, async || bed.rows(plural).await).await?;
    }
    Ok(())
}

/// Waits until a list has a `Warning` header with this text.
async fn warned(bed: &Bed, plural: &str, text: &str) -> Result<()> {
    let client = Direct::admin(bed, bed.cluster.port).await?;
    eventually(&format!("{plural} to warn of {text}"), async || {
        let reply = client.get(&everywhere(bed, plural)).await?;
        let warnings = format!("{:?}", Vec::from_iter(reply.headers.get_all("warning")));
        ensure!(reply.code == 200 && warnings.contains(text), "{}: {warnings}", reply.code);
        Ok(())
    })
    .await
}

/// Waits until a resource has `count` rows that `pick` accepts, and returns them.
async fn counted(
    bed: &Bed,
    plural: &str,
    count: usize,
    pick: impl Fn(&Value) -> bool,
) -> Result<Vec<Value>> {
    eventually(&format!("{count} such {plural}"), async || {
        let all = bed.rows(plural).await?;
        let rows: Vec<_> = all.iter().filter(|row| pick(row)).cloned().collect();
        ensure!(rows.len() == count, "there are {} among {}", rows.len(), json!(all));
        Ok(rows)
    })
    .await
}

/// A further central driver, named `short` and a dot before the bed's.
async fn central_driver(bed: &Bed, short: &str) -> Result<RunningDriver> {
    bed.driver_with(|config| {
        config.name = format!("{short}.{}", bed.driver_name);
        config.dir = bed.dir.join(short);
    })
    .await
}

/// A per-node driver with a reporting instance on each node. A node's zone has the node's name.
struct Local {
    driver: RunningDriver,
    instances: Vec<Replica>,
}

impl Local {
    async fn start(bed: &Bed, nodes: &[(&str, i64)]) -> Result<Self> {
        let driver = bed.driver_with(|config| {
            config.name = format!("local.{}", bed.driver_name);
            config.dir = bed.dir.join("local");
            config.disabled.insert(Capability::Publish);
            config.pools =
                nodes.iter().map(|(node, gib)| Pool::new(bed.zone(node), gib * GIB)).collect();
            config.endpoints =
                nodes.iter().map(|(node, _)| Endpoint::on_node(node, bed.zone(node))).collect();
        });
        let (driver, mut instances) = (driver.await?, Vec::new());
        bed.create(class_of(bed, "local", &driver)).await?;
        for (node, _) in nodes {
            let launch = bed.chandler().reporting().args(["--node-deployment"]);
            let launch = launch.env("NODE_NAME", bed.name(node)).socket(driver.config.socket(node));
            instances.push(launch.start().await?);
        }
        Ok(Self { driver, instances })
    }
}

/// A WaitForFirstConsumer class of a driver.
fn class_of(bed: &Bed, name: &str, driver: &RunningDriver) -> Value {
    bed.late_class(name).with(json!({"provisioner": driver.config.name}))
}

/// Creates a node in the zone of its own name, with these drivers on it.
async fn add_node(bed: &Bed, name: &str, drivers: &[&str]) -> Result<()> {
    let entry = |driver| json!({"name": driver, "nodeID": bed.name(name), "topologyKeys": [bed.topology_key]});
    let drivers: Vec<_> = drivers.iter().map(entry).collect();
    bed.create(bed.node(name, name)).await?;
    bed.create(bed.csi_node(name).with(json!({"spec": {"drivers": drivers}}))).await.map(drop)
}

/// A claim of 1Gi for which the scheduler has chosen a node.
fn placed(bed: &Bed, name: &str, class: &str, node: &str) -> Value {
    let annotations = json!({SELECTED_NODE: bed.name(node)});
    bed.claim(name, class, "1Gi").with(json!({"metadata": {"annotations": annotations}}))
}

/// What a Go provisioner would publish.
fn native_capacity(bed: &Bed, class: &str, zone: &str, size: &str) -> Value {
    CAPACITY.named(&format!("{class}-{zone}")).with(json!({
        "storageClassName": bed.name(class),
        "nodeTopology": {"matchLabels": {&bed.topology_key: zone}},
        "capacity": size,
    }))
}

fn source(row: &Value) -> &str {
    row.annotation(SOURCE_ANNOTATION).unwrap_or("controller")
}

fn refusing_creates(text: &str) -> Fault {
    Fault::on(Method::CreateVolume).fail(Code::InvalidArgument, text)
}
