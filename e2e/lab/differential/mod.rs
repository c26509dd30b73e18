//! The differential run: each scenario is played once for the Go sidecars and once for Chandler,
//! and the two records must be equal. One cluster is then handed from Go to Chandler and back.
//! Last come the fault histories, in which Chandler must do at least as well as Go.

mod handover;
mod in_tree;
mod provisioning;
mod record;
mod scenarios;
mod snapshots;
mod stage;
mod volumes;

use std::path::Path;
use std::sync::Arc;

use chandler_e2e::bed::Cast;
use chandler_e2e::histories::{self, History};
use chandler_e2e::prelude::*;

pub async fn run(programs: &Path, only: &str, seed: u64) -> Result<()> {
    for sidecar in Sidecar::WITH_SNAPSHOTTER {
        crate::prebuilt(programs, sidecar.program())?;
    }
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    ensure!(
        cluster.minor() >= 34,
        "the Go sidecars modify volumes only on Kubernetes 1.34 and later"
    );
    let (mut passed, mut failed) = (0, 0);
    let mut tally = |name: &str, outcome: Result<String>| match outcome {
        Ok(summary) => {
            passed += 1;
            println!("ok    {name}: {summary}");
        }
        Err(error) => {
            failed += 1;
            println!("FAIL  {name}: {error:#}");
        }
    };
    for scenario in scenarios::all().iter().filter(|scenario| scenario.name.contains(only)) {
        let play = async |cast| {
            Bed::run(cluster.clone(), async |bed| stage::play(bed, scenario, cast).await).await
        };
        let comparison = async {
            let go = play(Cast::Go(programs)).await.context("with the Go sidecars")?;
            let chandler = play(Cast::Chandler).await.context("with Chandler")?;
            record::compare(&go, &chandler)
        };
        tally(scenario.name, comparison.await);
    }
    if "handover".contains(only) {
        let run = Bed::run(cluster.clone(), async |bed| handover::run(bed, programs).await);
        tally("handover", run.await);
    }
    if "snapshots-handover".contains(only) {
        let run = Bed::run(cluster.clone(), async |bed| snapshots::handover(bed, programs).await);
        tally("snapshots-handover", run.await);
    }
    for history in histories::ALL {
        let name = format!("fault-{}", history.name.replace('_', "-"));
        if name.contains(only) {
            tally(&name, compare(history, &cluster, programs, seed).await);
        }
    }
    println!("{passed} passed, {failed} failed");
    ensure!(passed + failed > 0, "no scenario's name contains {only:?}");
    ensure!(failed == 0, "Chandler and the Go sidecars differ");
    Ok(())
}

/// Plays a history with both, and fails unless Chandler's outcome is at least as good.
async fn compare(
    history: &History,
    shared: &Arc<Cluster>,
    programs: &Path,
    seed: u64,
) -> Result<String> {
    let play = async |cast| {
        let cluster = if history.needs_own_cluster {
            Cluster::start(ClusterOptions::default()).await?
        } else {
            shared.clone()
        };
        Bed::run(cluster, async |bed| history.play(bed, cast, seed).await).await
    };
    let go = play(Cast::Go(programs)).await.context("with the Go sidecars")?;
    let chandler = play(Cast::Chandler).await.context("with Chandler")?;
    let both = format!("seed {seed}\n        Go:       {go}\n        Chandler: {chandler}");
    ensure!(chandler.is_as_good_as(&go), both);
    Ok(both)
}
