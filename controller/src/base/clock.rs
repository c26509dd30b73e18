//! The wall clock, for timestamps that others read. Deadlines use tokio's monotonic clock.

use k8s_openapi::jiff::Timestamp;

/// The time of day.
#[cfg(not(test))]
pub fn now() -> Timestamp {
    Timestamp::now()
}

/// The time of day: a fixed date plus what tokio's clock has run since this thread first asked.
#[cfg(test)]
pub fn now() -> Timestamp {
    thread_local! {
        static ORIGIN: tokio::time::Instant = tokio::time::Instant::now();
    }
    Timestamp::constant(1_800_000_000, 0) + ORIGIN.with(tokio::time::Instant::elapsed)
}

/// The time left until `deadline`; `None` once it has come.
pub(crate) fn time_until(deadline: tokio::time::Instant) -> Option<std::time::Duration> {
    deadline.checked_duration_since(tokio::time::Instant::now()).filter(|left| !left.is_zero())
}

/// The time left of a period that began at a stored time; `None` once it is over. A time in the
/// future, as from another machine's clock, counts as now.
pub(crate) fn time_left(
    began: Timestamp,
    length: std::time::Duration,
) -> Option<std::time::Duration> {
    let elapsed = now().duration_since(began).try_into().unwrap_or_default();
    length.checked_sub(elapsed).filter(|left| !left.is_zero())
}
