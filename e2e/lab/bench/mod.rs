//! Measures Chandler and the Go sidecars on the same work. `docs/performance.md` has the method.

mod api;
mod burst;
mod capacity;
mod chart;
mod contender;
pub mod feed;
mod figure;
mod load;
mod memory;
mod population;
mod report;
mod reporters;
mod snapshots;
mod stateful_sets;

use std::path::{Path, PathBuf};
use std::time::Instant;

use chandler_e2e::prelude::*;
use clap::ValueEnum;

use self::contender::Contender;
use self::report::Report;

#[derive(clap::Args)]
pub struct Options {
    /// The build of Chandler to measure.
    #[arg(long)]
    chandler: PathBuf,
    /// A folder that holds the four Go sidecars, to measure them too.
    #[arg(long)]
    programs: Option<PathBuf>,
    /// How often each contender does each piece of work.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Runs only these scenarios.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Where bench.json and bench.svg go. Figures that are not measured again stay in them.
    #[arg(long)]
    output: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// 300 claims and their attachments, on each contender's defaults.
    Defaults,
    /// 1,000 claims and their attachments, made and deleted, with the Go sidecars unthrottled.
    Burst,
    /// 200 pods of StatefulSets, with a distant kube-apiserver and a slow driver.
    StatefulSets,
    /// Requests for one volume, from the audit log.
    Requests,
    /// 80 snapshots, their requests, and how late the end of an upload is seen.
    Snapshots,
    /// Idle memory with and without the snapshotter, and one claim on an idle cluster.
    Idle,
    /// Memory and cold start beside 1,000 and then 10,000 volumes, and a per-node instance there.
    Scale,
    /// Memory after rounds of creating and deleting claims.
    Churn,
    /// Memory and the cost of an event with 150,000 volumes, fed in process.
    Growth,
    /// Publishing the capacity of 1,000 nodes.
    Capacity,
    /// Memory for the capacity rows of 3,000 segments and 10 classes.
    Rows,
    /// Placing pods on nodes with small pools.
    Placement,
    /// A list of 10,000 rows.
    List,
    /// 500 watchers during a burst.
    Watchers,
    /// The extender's filter over 5,000 nodes.
    Extender,
    /// A hub with 5,000 reporters.
    Reporters,
}

/// What every scenario needs.
pub struct Bench {
    chandler: PathBuf,
    programs: Option<PathBuf>,
    runs: u32,
    report: Report,
}

impl Bench {
    /// Each contender once for each run, taking turns so that drift hits them all alike.
    fn turns(&self, contenders: &[Contender]) -> Vec<Contender> {
        let present =
            contenders.iter().filter(|contender| self.programs.is_some() || !contender.is_go());
        (0..self.runs).flat_map(|_| present.clone().copied()).collect()
    }
}

pub async fn run(options: Options) -> Result<()> {
    let Options { chandler, programs, runs, only, output } = options;
    uncache(&chandler)?;
    match &programs {
        Some(folder) => Sidecar::WITH_SNAPSHOTTER
            .iter()
            .try_for_each(|sidecar| uncache(&crate::prebuilt(folder, sidecar.program())?))?,
        None => {
            eprintln!("The Go sidecars are not measured: PROGRAMS names no folder that holds them.")
        }
    }
    let mut bench = Bench { chandler, programs, runs, report: Report::open(output)? };
    for scenario in Scenario::value_variants()
        .iter()
        .filter(|scenario| only.is_empty() || only.contains(scenario))
    {
        let (bench, start) = (&mut bench, Instant::now());
        match scenario {
            Scenario::Defaults => burst::on_defaults(bench).await,
            Scenario::Burst => burst::unthrottled(bench).await,
            Scenario::StatefulSets => stateful_sets::burst(bench).await,
            Scenario::Requests => burst::requests(bench).await,
            Scenario::Snapshots => snapshots::snapshots(bench).await,
            Scenario::Idle => memory::idle(bench).await,
            Scenario::Scale => memory::at_scale(bench).await,
            Scenario::Churn => memory::after_churn(bench).await,
            Scenario::Growth => feed::growth(bench).await,
            Scenario::Capacity => capacity::publishing(bench).await,
            Scenario::Rows => capacity::row_memory(bench).await,
            Scenario::Placement => capacity::placement(bench).await,
            Scenario::List => api::list(bench).await,
            Scenario::Watchers => api::watchers(bench).await,
            Scenario::Extender => api::extender(bench).await,
            Scenario::Reporters => reporters::reporters(bench).await,
        }?;
        eprintln!("The scenario {scenario:?} took {} s.", start.elapsed().as_secs());
        bench.report.save()?;
    }
    println!("{}", bench.report);
    Ok(())
}

/// A program that has just been written may be cached, and so mapped, in larger pieces. Its resident
/// memory would then depend on what wrote it.
fn uncache(program: &Path) -> Result<()> {
    let file = std::fs::File::open(program).with_context(|| format!("{}", program.display()))?;
    file.sync_all()?;
    Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
}
