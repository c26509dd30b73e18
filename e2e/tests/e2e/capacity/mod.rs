//! Capacity: the ledger as users see it, the native objects, admission and the extender.

mod admission;
mod bursts;
mod extender;
mod ledger;
mod objects;
mod pools;
mod templates;
mod trials;

use chandler_e2e::burst::PUBLISH;
use chandler_e2e::prelude::*;

const QUICK_POLLS: &str = "--capacity-poll-interval=500ms";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

fn publisher(bed: &Bed) -> Launch<'_> {
    bed.chandler().args(PUBLISH)
}

/// Starts a replica that serves the API, and registers it.
async fn serving(bed: &Bed, launch: Launch<'_>) -> Result<Replica> {
    let chandler = launch.api().start().await?;
    bed.register_api(chandler.secure_port).await?;
    Ok(chandler)
}

/// Whether a row or a native object is for this class and zone.
fn is_for(bed: &Bed, object: &Value, class: &str, zone: &str) -> bool {
    object["storageClassName"] == bed.name(class)
        && object["nodeTopology"]["matchLabels"] == json!(bed.zone(zone))
}

/// Waits until the one item for a class and zone has the fields of `wanted`, and returns it.
async fn showing(
    bed: &Bed,
    (class, zone): (&str, &str),
    wanted: Value,
    list: impl AsyncFn() -> Result<Vec<Value>>,
) -> Result<Value> {
    only_one(&format!("class {class} in {zone}"), wanted, async || {
        let mut items = list().await?;
        items.retain(|item| is_for(bed, item, class, zone));
        Ok(items)
    })
    .await
}

/// Waits until `list` gives one item, which has the fields of `wanted`, and returns it.
async fn only_one(
    what: &str,
    wanted: Value,
    list: impl AsyncFn() -> Result<Vec<Value>>,
) -> Result<Value> {
    eventually(&format!("{what} to show {wanted}"), async || {
        let items = list().await?;
        let [item] = &items[..] else { bail!("there are {} of them", items.len()) };
        ensure!(item.clone().with(wanted.clone()) == *item, "it is {item}");
        Ok(item.clone())
    })
    .await
}

async fn object(bed: &Bed, class: &str, zone: &str, wanted: Value) -> Result<Value> {
    showing(bed, (class, zone), wanted, async || bed.list(CAPACITY).await).await
}

async fn row(bed: &Bed, class: &str, zone: &str, wanted: Value) -> Result<Value> {
    showing(bed, (class, zone), wanted, async || bed.rows("csistoragecapacities").await).await
}

/// Waits until a claim's Provision has this reason, and a message that contains `text`.
async fn waits_because(bed: &Bed, claim: &str, reason: &str, text: &str) -> Result<()> {
    eventually(&format!("{claim} to wait with {reason} {text:?}"), async || {
        let rows = bed.rows("provisions").await?;
        let status = &rows.iter().find(|row| row.name() == claim).context("no row")?["status"];
        ensure!(status["reason"] == reason && status.text("/message").contains(text), "{status}");
        Ok(())
    })
    .await
}

/// A claim that a scheduler has given to a node.
fn claim_on(bed: &Bed, name: &str, class: &str, size: &str, node: &str) -> Value {
    bed.claim(name, class, size).with(selection(bed, node))
}

fn selection(bed: &Bed, node: &str) -> Value {
    json!({"metadata": {"annotations": {SELECTED_NODE: bed.name(node)}}})
}

/// A pod that no scheduler looks at, so that the test can play that part.
fn unattended_pod(bed: &Bed, name: &str, claims: &[&str]) -> Value {
    bed.pod(name, claims).with(json!({"spec": {"schedulerName": "nobody"}}))
}

/// A pod that goes to this node whenever the scheduler thinks that it can.
fn pod_preferring(bed: &Bed, name: &str, claims: &[&str], node: &str) -> Value {
    let zone = json!({"key": bed.topology_key, "operator": "In", "values": [node]});
    let preference = json!([{"weight": 100, "preference": {"matchExpressions": [zone]}}]);
    let affinity = json!({"preferredDuringSchedulingIgnoredDuringExecution": preference});
    bed.pod(name, claims).with(json!({"spec": {"affinity": {"nodeAffinity": affinity}}}))
}

/// Waits until a pod has a node, and returns the node's name.
async fn placed(bed: &Bed, pod: &str) -> Result<String> {
    let pod = bed.until(POD, pod, |pod| pod["spec"]["nodeName"].is_string()).await?;
    Ok(pod.text("/spec/nodeName").to_owned())
}

async fn refusals(driver: &RunningDriver) -> Result<usize> {
    let creates = driver.calls_of(Method::CreateVolume).await?;
    Ok(creates.iter().filter(|call| call.code() == Some(Code::ResourceExhausted)).count())
}

/// Waits until the driver has had `count` more polls.
async fn more_polls(driver: &RunningDriver, count: usize) -> Result<()> {
    let polls = async || anyhow::Ok(driver.calls_of(Method::GetCapacity).await?.len());
    let before = polls().await?;
    wait("more polls", async || Ok(polls().await? >= before + count)).await
}
