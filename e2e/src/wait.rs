//! Waiting on conditions, with a deadline.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::{Instant, sleep, timeout_at};

/// Long enough for an overloaded machine: a passing test never waits it out.
pub const DEADLINE: Duration = Duration::from_secs(90);

const FIRST_GAP: Duration = Duration::from_millis(20);
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// Repeats `attempt` until it succeeds. At the deadline, the last error says what was wrong.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    eventually_within(DEADLINE, what, attempt).await
}

/// The same with another deadline.
pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut gap = FIRST_GAP;
    let mut last = anyhow!("the first attempt never ended");
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(gap).await;
        gap = (gap * 3 / 2).min(LONGEST_GAP);
    }
    Err(last.context(format!("waited {limit:?} for {what}")))
}

/// Waits until `condition` holds.
pub async fn wait(what: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    eventually(what, async || condition().await?.then_some(()).context("it did not happen")).await
}

/// Checks that `condition` holds throughout `period`.
pub async fn stays(
    period: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    loop {
        ensure!(condition().await?, "after {:?} it is no longer so that {what}", start.elapsed());
        if start.elapsed() >= period {
            return Ok(());
        }
        sleep(LONGEST_GAP).await;
    }
}
