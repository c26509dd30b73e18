//! How long a new leader allows for the calls of a predecessor that vanished.
//!
//! A Lease does not fence a call that is under way. Only an operation that such a call could undo
//! waits for it, and only briefly: a driver's timeout can be ten minutes.

use std::time::Duration;

use tokio::time::Instant;

const LONGEST_CALL: Duration = Duration::from_secs(20);
/// The time that a detach which had to wait then gets, before a publish goes ahead of it.
const DETACH_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Takeover {
    calls_end: Instant,
    /// Whether the cache has the predecessor's writes.
    pub is_caught_up: bool,
}

impl Takeover {
    /// Begins now. `timeout` is that of the part's driver calls.
    pub fn new(timeout: Duration) -> Self {
        Self { calls_end: Instant::now() + timeout.min(LONGEST_CALL), is_caught_up: false }
    }

    /// For how much longer the predecessor's calls count as running.
    pub fn calls_left(self) -> Option<Duration> {
        crate::base::clock::time_until(self.calls_end)
    }

    /// For how much longer a detach may be late because of them.
    pub fn detaches_left(self) -> Option<Duration> {
        crate::base::clock::time_until(self.calls_end + DETACH_TIME)
    }
}
