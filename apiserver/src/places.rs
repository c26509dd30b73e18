//! Shares a bounded number of places, such as those for watchers, among those who want them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use crate::metrics::{Limit, Metrics};
use crate::status::ApiError;

/// What one list and its watch need. Anyone may hold this many while there are any.
const MIN_SHARE: usize = 2;
/// A holder leaves this many places free for each one that it has. The first thus gets a quarter,
/// the next a quarter of the rest, and it takes about twenty to leave a newcomer nothing.
const FREE_FOR_EACH_HELD: usize = 3;

/// Whose share a place counts against.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Holder {
    /// Bound only by the number of places.
    Exempt,
    /// A user, or the service accounts of one namespace, as a hash of the name.
    Tenant(String),
    /// A client of which nothing else is known yet.
    Address(IpAddr),
}

/// A bounded number of places, of which no one holder can take all.
pub(crate) struct Places {
    what: &'static str,
    capacity: usize,
    taken: Arc<Mutex<Taken>>,
    rejections: Counter,
}

#[derive(Default)]
struct Taken {
    /// The count itself, so the metric cannot drift from it.
    total: Gauge,
    by_holder: HashMap<Holder, usize>,
}

/// One of [`Places`], given back when dropped.
pub(crate) struct Place {
    taken: Arc<Mutex<Taken>>,
    holder: Holder,
}

impl Places {
    /// Places that show in the metrics: in `total`, and among the rejections for `limit`.
    pub fn new(limit: Limit, capacity: usize, total: Gauge, metrics: &Metrics) -> Self {
        let taken = Arc::new(Mutex::new(Taken { total, by_holder: HashMap::new() }));
        Self { what: limit.as_str(), capacity, taken, rejections: metrics.rejections(limit) }
    }

    /// Places that have no metrics. A refusal says "too many `what`".
    pub fn unmetered(what: &'static str, capacity: usize) -> Self {
        Self { what, capacity, taken: Arc::default(), rejections: Counter::default() }
    }

    pub fn take(&self, holder: &Holder) -> Result<Place, ApiError> {
        let mut taken = self.taken.lock();
        let free = self.capacity.saturating_sub(taken.total.get().try_into().unwrap_or(0));
        let held = taken.by_holder.get(holder).copied().unwrap_or(0);
        if free == 0 {
            return Err(self.refuse(&format!("the limit is {}", self.capacity)));
        }
        if *holder != Holder::Exempt && held >= MIN_SHARE && held * FREE_FOR_EACH_HELD >= free {
            return Err(self.refuse(&format!("this caller has {held}, which is its share")));
        }
        taken.total.inc();
        taken.by_holder.insert(holder.clone(), held + 1);
        Ok(Place { taken: self.taken.clone(), holder: holder.clone() })
    }

    fn refuse(&self, why: &str) -> ApiError {
        self.rejections.inc();
        ApiError::too_many_requests(&format!("too many {}: {why}", self.what))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        taken.total.dec();
        match taken.by_holder.get_mut(&self.holder) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(taken.by_holder.remove(&self.holder)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_holder_gets_a_quarter_of_what_the_others_have_left() {
        let places = Places::unmetered("seats", 2048);
        let fill = |holder| Vec::from_iter(std::iter::from_fn(|| places.take(&holder).ok()));
        let held = ["a", "b", "c"].map(|name| fill(Holder::Tenant(name.into())));
        assert_eq!(held.each_ref().map(Vec::len), [512, 384, 288]);
        assert_eq!(fill(Holder::Exempt).len(), 864);
        drop(held);
        let taken = places.taken.lock();
        assert_eq!((taken.total.get(), taken.by_holder.len()), (0, 0));
    }
}
