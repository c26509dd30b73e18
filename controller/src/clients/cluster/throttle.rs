//! Paces requests: a bound on those in flight, which a 429 narrows, and optional fixed rates.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::base::config::RateLimit;

/// More requests than this only queue inside kube-apiserver.
const MAX_IN_FLIGHT: usize = 24;
/// How long a narrowed bound must go without a 429 before it doubles. Each try that overshoots
/// costs everyone a pause of a second or more.
const WIDEN_AFTER: Duration = Duration::from_secs(5);

/// What all requests of the process share.
#[derive(Debug)]
pub(super) struct Gate {
    slots: Semaphore,
    bound: Mutex<Bound>,
    paused_until: Mutex<Instant>,
    last_entered: Mutex<Instant>,
}

/// How many slots exist, free or taken.
#[derive(Debug)]
struct Bound {
    slots: usize,
    since: Instant,
}

impl Gate {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            slots: Semaphore::new(MAX_IN_FLIGHT),
            bound: Bound { slots: MAX_IN_FLIGHT, since: now }.into(),
            paused_until: now.into(),
            last_entered: now.into(),
        }
    }

    /// Waits for a slot, and then for the end of any pause.
    pub async fn enter(&self) -> Option<SemaphorePermit<'_>> {
        let slot = self.slots.acquire().await.ok();
        self.unpaused().await;
        self.widen();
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

    /// Holds back every request, since kube-apiserver is too busy for an operation's.
    ///
    /// The bound shrinks to the other requests in flight. Otherwise all would be sent at once after
    /// the pause, most would be refused again, and the server would ask for ever longer pauses.
    pub fn refused(&self, slot: Option<SemaphorePermit<'_>>, pause: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Instant::now() + pause);
        let Some(slot) = slot else { return };
        let mut bound = self.bound.lock();
        bound.since = *until;
        bound.slots -= self.slots.forget_permits(MAX_IN_FLIGHT);
        if bound.slots > 1 {
            bound.slots -= 1;
            slot.forget();
        }
    }

    fn widen(&self) {
        let mut bound = self.bound.lock();
        while bound.slots < MAX_IN_FLIGHT && bound.since.elapsed() >= WIDEN_AFTER {
            let added = bound.slots.min(MAX_IN_FLIGHT - bound.slots);
            self.slots.add_permits(added);
            *bound = Bound { slots: bound.slots + added, since: bound.since + WIDEN_AFTER };
        }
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
        gate.refused(None, Duration::from_secs(3));
        gate.refused(None, Duration::from_secs(1));
        let _slot = gate.enter().await;
        assert_eq!(start.elapsed(), Duration::from_secs(3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_429_narrows_the_bound_to_what_was_accepted_and_quiet_widens_it() {
        let gate = Gate::new();
        let mut slots = futures::future::join_all((0..10).map(|_| gate.enter())).await;
        for slot in slots.drain(3..) {
            gate.refused(slot, Duration::ZERO);
        }
        drop(slots);
        for (quiet, bound) in [(0, 3), (1, 6), (5, MAX_IN_FLIGHT)] {
            tokio::time::advance(WIDEN_AFTER * quiet).await;
            drop(gate.enter().await);
            assert_eq!(gate.slots.available_permits(), bound);
        }
        for _ in 0..2 {
            gate.refused(gate.enter().await, Duration::ZERO);
            assert_eq!(gate.slots.available_permits(), 1);
        }
    }
}
