//! Installs Chandler's images under a real kubelet and containerd, as an operator would.
//!
//! The run starts itself again in new network, mount and PID namespaces. The node's addresses and
//! mounts exist only there, and every process ends with it.

mod chart;
mod hub;
mod images;
mod isolation;
mod kubelet;
mod swap;
mod workload;

use std::path::PathBuf;
use std::time::Instant;

use chandler_e2e::prelude::*;

/// Discovery that failed once is tried again only a minute later.
const DISCOVERY_PATIENCE: Duration = Duration::from_mins(3);

#[derive(clap::Args)]
pub struct Options {
    /// Runs only this test.
    #[arg(long)]
    only: Option<Test>,
    /// A folder that holds the Go sidecars, statically linked, for the swap to start from.
    #[arg(long)]
    programs: Option<PathBuf>,
    #[arg(long, hide = true)]
    isolated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Test {
    /// Installs a hub, and a per-node driver that reports to it.
    Hub,
    /// Installs, upgrades and uninstalls the Helm chart.
    Chart,
    /// Swaps the images of a three-sidecar pod, then the three containers for one.
    Swap,
}

pub async fn run(options: Options) -> Result<()> {
    // Inside, nothing can be downloaded.
    let kubelet = tools::kubernetes()?.join("kubelet");
    ensure!(kubelet.is_file(), "{} is missing", kubelet.display());
    tools::program(&tools::HELM)?;
    if !options.isolated {
        return isolation::run_again().await;
    }
    isolation::furnish().await?;
    let cluster = Cluster::start(kubelet::cluster_options()).await?;
    Bed::run_alone(cluster, "storage", async |bed| {
        let _node = step("start the node", kubelet::Node::start(bed)).await?;
        step("load the images", images::load(bed, options.programs.as_deref())).await?;
        step("register the driver's node plugin", workload::start_node_plugin(bed)).await?;
        let runs = |test| options.only.is_none_or(|only| only == test);
        // First, while the cluster has no journal CRD.
        if runs(Test::Hub) {
            hub::run(bed).await?;
        }
        if runs(Test::Chart) {
            chart::run(bed).await?;
        }
        if runs(Test::Swap) {
            swap::run(bed, options.programs.is_some()).await?;
        }
        Ok(())
    })
    .await
}

async fn step<T>(what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let start = Instant::now();
    let value = Box::pin(work).await.with_context(|| what.to_owned())?;
    println!("ok  {what} ({} s)", start.elapsed().as_secs());
    Ok(value)
}
