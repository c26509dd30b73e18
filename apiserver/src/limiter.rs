//! A concurrency limit, such as that on watchers, which is shared fairly among clients.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use crate::metrics::{Limit, Metrics};
use crate::status::ApiError;

/// A flow may always hold this many permits, if they are free: enough for a list and its watch.
const MIN_SHARE: usize = 2;
/// A flow must leave this many permits free for each one that it holds. So the first flow gets at
/// most a quarter, the next a quarter of the rest, and it takes about twenty to use them all.
const FREE_FOR_EACH_HELD: usize = 3;

/// The requests that count against one share of a limit, as in API Priority and Fairness.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Flow {
    /// Has no share of its own: only the total limits it.
    Exempt,
    /// A user, or the service accounts of one namespace, as a hash of the name.
    Tenant(String),
    /// A client that has not been authenticated yet.
    Address(IpAddr),
}

/// A fixed number of permits, of which no single flow can take all.
pub(crate) struct FairLimiter {
    what: &'static str,
    capacity: usize,
    taken: Arc<Mutex<Taken>>,
    rejections: Counter,
}

#[derive(Default)]
struct Taken {
    /// The gauge is also the counter that the limiter reads, so the two cannot disagree.
    total: Gauge,
    by_flow: HashMap<Flow, usize>,
}

/// One unit of a [`FairLimiter`], released when dropped.
pub(crate) struct Permit {
    taken: Arc<Mutex<Taken>>,
    flow: Flow,
}

impl FairLimiter {
    /// A limiter that reports its permits in use in `total`, and its rejections under `limit`.
    pub fn new(limit: Limit, capacity: usize, total: Gauge, metrics: &Metrics) -> Self {
        let taken = Arc::new(Mutex::new(Taken { total, by_flow: HashMap::new() }));
        Self { what: limit.as_str(), capacity, taken, rejections: metrics.rejections(limit) }
    }

    /// A limiter without metrics. A rejection says "too many `what`".
    pub fn unmetered(what: &'static str, capacity: usize) -> Self {
        Self { what, capacity, taken: Arc::default(), rejections: Counter::default() }
    }

    pub fn take(&self, flow: &Flow) -> Result<Permit, ApiError> {
        let mut taken = self.taken.lock();
        let free = self.capacity.saturating_sub(taken.total.get().try_into().unwrap_or(0));
        let held = taken.by_flow.get(flow).copied().unwrap_or(0);
        if free == 0 {
            return Err(self.refuse(&format!("the limit is {}", self.capacity)));
        }
        if *flow != Flow::Exempt && held >= MIN_SHARE && held * FREE_FOR_EACH_HELD >= free {
            return Err(self.refuse(&format!("this caller has {held}, which is its share")));
        }
        taken.total.inc();
        taken.by_flow.insert(flow.clone(), held + 1);
        Ok(Permit { taken: self.taken.clone(), flow: flow.clone() })
    }

    fn refuse(&self, why: &str) -> ApiError {
        self.rejections.inc();
        ApiError::too_many_requests(&format!("too many {}: {why}", self.what))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        taken.total.dec();
        match taken.by_flow.get_mut(&self.flow) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(taken.by_flow.remove(&self.flow)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flow_gets_a_quarter_of_the_permits_that_are_still_free() {
        let limiter = FairLimiter::unmetered("watchers", 2048);
        let fill = |flow| Vec::from_iter(std::iter::from_fn(|| limiter.take(&flow).ok()));
        let held = ["a", "b", "c"].map(|name| fill(Flow::Tenant(name.into())));
        assert_eq!(held.each_ref().map(Vec::len), [512, 384, 288]);
        assert_eq!(fill(Flow::Exempt).len(), 864);
        drop(held);
        let taken = limiter.taken.lock();
        assert_eq!((taken.total.get(), taken.by_flow.len()), (0, 0));
    }
}
