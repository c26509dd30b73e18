//! The `lab` program: the demo, the benchmark, chaos, and the runs that need other programs.

mod bench;
mod chaos;
mod demo;
mod differential;
mod hostpath;
mod node;
mod page;
mod recovery;
mod upgrade;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

/// Runs Chandler on a real control plane.
#[derive(Parser)]
enum Command {
    /// Shows Chandler at work in a cluster with three zones.
    Demo,
    /// Takes screenshots of `chandler ui`, and measures it.
    Page(page::Options),
    /// Churns volumes while faults strike two replicas, and checks that nothing leaks or is lost.
    Chaos(chaos::Options),
    /// Measures how Chandler comes through a kill, a failover, a driver restart and a hung backend.
    Recovery,
    /// Measures Chandler and the Go sidecars on the same work.
    Bench(bench::Options),
    /// The part of the benchmark that runs in a process of its own.
    #[command(hide = true)]
    BenchFeed(bench::feed::Options),
    /// Takes volumes and snapshots through their life cycle with csi-driver-host-path.
    Hostpath {
        /// A folder that holds hostpathplugin and, for the snapshots, snapshot-controller.
        programs: String,
    },
    /// Installs the images under a real kubelet and containerd. Needs root.
    Node(node::Options),
    /// Gives the same objects to the Go sidecars and to Chandler, and compares what they do.
    Differential {
        /// A folder that holds csi-provisioner, csi-attacher, csi-resizer and csi-snapshotter.
        programs: String,
        /// Runs only the scenarios whose names contain this.
        #[arg(default_value = "")]
        only: String,
        /// Varies the fault histories.
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Replaces an earlier release in the middle of a burst, and checks that everything settles.
    Upgrade {
        /// The earlier release's chandler binary.
        from: String,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    // The benchmark runs Chandler's reporters in this process, which must connect as real ones do.
    chandler::cluster::prefer_x25519();
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(options).await,
        Command::BenchFeed(options) => bench::feed::run(options).await,
        Command::Demo => demo::run().await,
        Command::Page(options) => page::run(options).await,
        Command::Chaos(options) => chaos::run(options).await,
        Command::Recovery => recovery::run().await,
        Command::Hostpath { programs } => hostpath::run(programs.as_ref()).await,
        Command::Node(options) => node::run(options).await,
        Command::Differential { programs, only, seed } => {
            differential::run(programs.as_ref(), &only, seed).await
        }
        Command::Upgrade { from } => upgrade::run(from.as_ref()).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// The path of a prebuilt program in the folder that the user named.
fn prebuilt(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    ensure!(path.is_file(), "{folder:?} has no {name}; give a folder that does, as PROGRAMS=...");
    Ok(std::path::absolute(path)?)
}
