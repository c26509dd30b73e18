//! Bursts of pods on nodes that have barely room for them, for tests and for the benchmark.
//!
//! There are 20 nodes, each with a pool of its own; the pools alternate between small and 16Gi.
//! Each claim asks for 4Gi, and each create takes half a second.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::bed::{Bed, Launch, Replica, RunningDriver};
use crate::driver::{Code, Endpoint, Fault, GIB, Method, Pool};
use crate::kind::{CAPACITY, CLAIM, POD};
use crate::object::Object;
use crate::wait::eventually;

/// The flags that make Chandler, or the Go provisioner, publish capacity with no owner.
pub const PUBLISH: [&str; 2] = ["--enable-capacity", "--capacity-ownerref-level=-1"];
/// The `schedulerName` of the cluster's own scheduler.
pub const STOCK_SCHEDULER: &str = "default-scheduler";

const NODES: usize = 20;
const CLASS: &str = "local";
const CREATE_TIME: Duration = Duration::from_millis(500);
const LOOK_GAP: Duration = Duration::from_millis(200);

/// The shape of a burst.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    /// How many pods there are.
    pub pods: usize,
    /// How many claims each pod has.
    pub claims_per_pod: usize,
    /// The size of the small pools, in bytes.
    pub small_pool: i64,
}

/// How a burst ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// How many pods got a node.
    pub placed: usize,
    /// The time from the first pod's creation until the last one had its node, or until the limit.
    pub took: Duration,
    /// How many creates the driver refused for lack of room.
    pub refused: usize,
    /// How many pods have a volume for only some of their claims.
    pub half_provisioned: usize,
}

impl Burst {
    /// 45 pods for 50 places. A scheduler that ignores volumes being made overfills the pools.
    pub const SINGLES: Self = Self { pods: 45, claims_per_pod: 1, small_pool: 4 * GIB };
    /// 18 pods for 20 places. A small pool has room for either claim of a pod, but not for both.
    pub const PAIRS: Self = Self { pods: 18, claims_per_pod: 2, small_pool: 6 * GIB };

    /// Starts the driver, and creates the nodes, the CSIDriver and the class.
    pub async fn prepare(self, bed: &Bed) -> Result<RunningDriver> {
        let sizes = [self.small_pool, 16 * GIB].into_iter().cycle().take(NODES);
        let driver = bed.pool_on_each_node(sizes).await?;
        driver.inject(Fault::on(Method::CreateVolume).delay(CREATE_TIME)).await?;
        bed.create(bed.late_class(CLASS)).await?;
        Ok(driver)
    }

    /// Runs the burst against a provisioner that was started with [`PUBLISH`] after
    /// [`Self::prepare`]. It gives up on the pods that have no node after `limit`.
    pub async fn run(
        self,
        bed: &Bed,
        driver: &RunningDriver,
        scheduler: &str,
        limit: Duration,
    ) -> Result<Outcome> {
        bed.published(NODES).await?;
        let claims_of = |pod| (0..self.claims_per_pod).map(move |n| format!("p{pod}-c{n}"));
        let claims = (0..self.pods).flat_map(claims_of);
        bed.create_all(claims.map(|name| bed.claim(&name, CLASS, "4Gi"))).await?;
        let pod = |number| {
            let claims: Vec<_> = claims_of(number).collect();
            let pod = bed.pod(&format!("p{number}"), &Vec::from_iter(claims.iter().map(|c| &**c)));
            pod.with(json!({"spec": {"schedulerName": scheduler}}))
        };
        let start = Instant::now();
        bed.create_all((0..self.pods).map(pod)).await?;
        let unplaced = format!("{}?fieldSelector=spec.nodeName%3D", bed.path(POD));
        let (waiting, took) = loop {
            let waiting = bed.list_at(&unplaced).await?.len();
            if waiting == 0 || start.elapsed() >= limit {
                break (waiting, start.elapsed());
            }
            sleep(LOOK_GAP).await;
        };

        let (claims, creates) = (bed.list(CLAIM).await?, driver.calls_of(Method::CreateVolume));
        let is_bound = |name: &String| {
            claims.iter().any(|claim| claim.name() == name && claim["status"]["phase"] == "Bound")
        };
        let volumes = (0..self.pods).map(|pod| claims_of(pod).filter(is_bound).count());
        let codes = creates.await?.into_iter().filter_map(|call| call.code());
        Ok(Outcome {
            placed: self.pods - waiting,
            took,
            refused: codes.filter(|&code| code == Code::ResourceExhausted).count(),
            half_provisioned: volumes.filter(|n| (1..self.claims_per_pod).contains(n)).count(),
        })
    }
}

impl Bed {
    /// Starts the driver with a pool of each size, on the nodes `n0`, `n1` and so on, each of which
    /// is in a zone of its own name. The CSIDriver tells the scheduler to mind capacity. Each node
    /// also has a socket of its own, for per-node mode.
    pub async fn pool_on_each_node(
        &self,
        sizes: impl IntoIterator<Item = i64>,
    ) -> Result<RunningDriver> {
        let pools: Vec<_> = (0..).map(|n| format!("n{n}")).zip(sizes).collect();
        let nodes = pools.iter().flat_map(|(name, _)| [self.node(name, name), self.csi_node(name)]);
        self.create_all(nodes.chain([self.csi_driver()])).await?;
        let pools = pools.iter().map(|(name, bytes)| Pool::new(self.zone(name), *bytes));
        let driver = self.driver_with(|config| {
            config.pools = pools.collect();
            let nodes = config.pools.iter().flat_map(|pool| pool.segment.values());
            config.endpoints.extend(nodes.map(|node| Endpoint::on_node(node, self.zone(node))));
        });
        driver.await
    }

    /// Starts a per-node provisioner on each node of [`Self::pool_on_each_node`].
    pub async fn start_on_each_node(
        &self,
        driver: &RunningDriver,
        launch: Launch<'_>,
    ) -> Result<Vec<Replica>> {
        let nodes = driver.config.endpoints.iter().filter(|endpoint| endpoint.node.is_some());
        let start = |Endpoint { name, .. }: &Endpoint| {
            let launch = launch.clone().args(["--node-deployment"]);
            launch.env("NODE_NAME", self.name(name)).socket(driver.config.socket(name)).start()
        };
        try_join_all(nodes.map(start)).await
    }

    /// Creates objects, several at a time.
    pub async fn create_all(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let creates = stream::iter(objects).map(async |object| self.create(object).await.map(drop));
        creates.buffer_unordered(8).try_collect().await
    }

    /// Waits until the bed has exactly `count` native CSIStorageCapacity objects, and returns them.
    pub async fn published(&self, count: usize) -> Result<Vec<Value>> {
        eventually(&format!("{count} CSIStorageCapacity objects"), async || {
            let objects = self.list(CAPACITY).await?;
            ensure!(objects.len() == count, "there are {}", objects.len());
            Ok(objects)
        })
        .await
    }
}
