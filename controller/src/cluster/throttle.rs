//! Paces requests: a bound on those in flight, a pause after a 429, and optional fixed rates.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::config::RateLimit;

/// Each request in flight takes a connection. More than this only queue inside kube-apiserver.
const MAX_IN_FLIGHT: usize = 24;

/// What all requests of the process share.
#[derive(Debug)]
pub(super) struct Gate {
    slots: Semaphore,
    paused_until: Mutex<Instant>,
    last_entered: Mutex<Instant>,
}

impl Gate {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            slots: Semaphore::new(MAX_IN_FLIGHT),
            paused_until: now.into(),
            last_entered: now.into(),
        }
    }

    /// Waits for a slot, and then for the end of any pause.
    pub async fn enter(&self) -> Option<SemaphorePermit<'_>> {
        let slot = self.slots.acquire().await.ok();
        self.unpaused().await;
        *self.last_entered.lock() = Instant::now();
        slot
    }

    pub async fn unpaused(&self) {
        loop {
            let until = *self.paused_until.lock();
            if until <= Instant::now() {
                return;
            }
            sleep_until(until).await;
        }
    }

    /// Holds back every request, since the server asked one of them to wait.
    pub fn pause(&self, length: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Instant::now() + length);
    }

    pub fn idle_for(&self) -> Duration {
        self.last_entered.lock().elapsed()
    }
}

/// A token bucket, kept as the time at which it would be full again.
#[derive(Debug)]
pub(super) struct Bucket {
    interval: Duration,
    depth: Duration,
    full_at: Mutex<Instant>,
}

impl Bucket {
    pub fn new(limit: RateLimit) -> Self {
        let slowest = Duration::from_hours(1);
        let interval =
            Duration::try_from_secs_f64(limit.qps.recip()).unwrap_or(slowest).min(slowest);
        Self {
            interval,
            depth: interval.saturating_mul(limit.burst.max(1)),
            full_at: Instant::now().into(),
        }
    }

    pub async fn take(&self) {
        let now = Instant::now();
        let debt = {
            let mut full_at = self.full_at.lock();
            *full_at = (*full_at).max(now) + self.interval;
            (*full_at - now).saturating_sub(self.depth)
        };
        if !debt.is_zero() {
            sleep_until(now + debt).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_bucket_lets_a_burst_through_and_then_holds_its_rate() {
        let bucket = Bucket::new(RateLimit { qps: 5.0, burst: 10 });
        let start = Instant::now();
        for _ in 0..10 {
            bucket.take().await;
        }
        assert_eq!(start.elapsed(), Duration::ZERO);
        for _ in 0..10 {
            bucket.take().await;
        }
        assert_eq!(start.elapsed(), Duration::from_secs(2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_holds_back_every_request() {
        let gate = Gate::new();
        let start = Instant::now();
        gate.pause(Duration::from_secs(3));
        gate.pause(Duration::from_secs(1));
        let _slot = gate.enter().await;
        assert_eq!(start.elapsed(), Duration::from_secs(3));
    }
}
