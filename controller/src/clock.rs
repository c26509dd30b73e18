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
