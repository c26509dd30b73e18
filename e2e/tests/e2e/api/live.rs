//! The binary with its API on, beside the test driver, registered with the cluster.

use chandler_crds::{Phase, Reason};
use chandler_e2e::prelude::*;

pub struct Live {
    pub driver: RunningDriver,
    pub chandler: Replica,
}

impl Live {
    pub async fn start(bed: &Bed, args: &[&str]) -> Result<Self> {
        Self::beside(bed.driver().await?, bed, args).await
    }

    /// Waits until the rows are served and the cluster's discovery lists them.
    pub async fn beside(driver: RunningDriver, bed: &Bed, args: &[&str]) -> Result<Self> {
        let chandler = bed.chandler().api().args(args.iter().copied()).start().await?;
        chandler.ready().await?;
        bed.register_api(chandler.secure_port).await?;
        eventually("the rows", async || bed.kubectl(["get", &resource(bed, "provisions")]).await)
            .await?;
        Ok(Self { driver, chandler })
    }
}

/// A resource as kubectl must name it on the shared cluster, where other beds serve it too.
pub fn resource(bed: &Bed, name: &str) -> String {
    format!("{name}.{}", bed.api_group)
}

/// Waits until a row of `plural` that `pick` accepts has this phase and reason, and checks that
/// its message says what to do.
pub async fn explained(
    bed: &Bed,
    plural: &str,
    pick: impl Fn(&Value) -> bool,
    (phase, reason): (Phase, Reason),
) -> Result<Value> {
    let row = eventually(&format!("{plural} to show {phase:?}/{reason}"), async || {
        let row = bed.rows(plural).await?.into_iter().find(&pick).context("there is no row")?;
        let status = &row["status"];
        ensure!(status["phase"] == phase.as_str() && status["reason"] == reason.as_str(), "{row}");
        Ok(row)
    })
    .await?;
    says(&row, reason.advice())?;
    Ok(row)
}

/// The same for the Provision of a claim.
pub async fn pending(bed: &Bed, claim: &str, phase: Phase, reason: Reason) -> Result<Value> {
    explained(bed, "provisions", |row| row.name() == claim, (phase, reason)).await
}

pub fn says(row: &Value, text: &str) -> Result<()> {
    ensure!(row.text("/status/message").contains(text), "{text:?} is not in the message of {row}");
    Ok(())
}

/// What `kubectl get` prints for a resource, which must fit a 120-column terminal.
pub async fn table(bed: &Bed, name: &str) -> Result<String> {
    let table = bed.kubectl(["get", &resource(bed, name)]).await?;
    ensure!(table.lines().count() > 1, "{name} has no rows");
    ensure!(table.lines().all(|line| line.chars().count() <= 120), "too wide:\n{table}");
    Ok(table)
}

/// The cells of the line that starts with `name`. kubectl puts three spaces or more between them.
pub fn cells<'a>(table: &'a str, name: &str) -> Result<Vec<&'a str>> {
    let split = |line: &'a str| line.split("   ").map(str::trim).filter(|cell| !cell.is_empty());
    let mut lines = table.lines().map(|line| split(line).collect::<Vec<_>>());
    lines
        .find(|cells| cells.first() == Some(&name))
        .with_context(|| format!("no {name} in\n{table}"))
}
