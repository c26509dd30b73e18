//! Decides when a resource starts to answer. A list that comes too early would read as deletions,
//! and one that keeps failing would stop tools that list everything.

use std::time::Duration;

use tokio::time::Instant;

/// The longest that a serving replica waits for rows.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long one driver's API waits for its provisioner before it looks for the claims itself.
pub const HEAD_START: Duration = Duration::from_secs(5);
/// A small cluster's reporters try again at least this often during a failover.
const FIRST_ARRIVALS: Duration = Duration::from_secs(3);
/// Reporters that come closer together than this are a crowd that is still returning.
const LULL: Duration = Duration::from_secs(1);

/// What the controller in this process has given of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    /// It does not lead all the parts that make these rows.
    Lacking,
    Arriving,
    Complete,
}

/// The state of one resource of one driver's API, while this replica serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    /// When the replica began to serve, or the rows were last lost.
    pub waiting_since: Instant,
    pub is_open: bool,
    was_supplied: bool,
}

impl Gate {
    pub fn new(now: Instant) -> Self {
        Self { waiting_since: now, is_open: false, was_supplied: false }
    }

    /// For one driver's API. When its rows go, it closes for a while: as a rule another replica is
    /// about to have them.
    pub fn follow_own(&mut self, supply: Supply, now: Instant) {
        if std::mem::replace(&mut self.was_supplied, supply != Supply::Lacking)
            && supply == Supply::Lacking
        {
            *self = Self::new(now);
        }
        self.is_open |= supply == Supply::Complete || now >= self.waiting_since + PATIENCE;
    }

    /// For a cluster-wide API, which stays open whatever becomes of one driver.
    pub fn follow_all(&mut self, has_own_rows: bool, last_arrival: Option<Instant>, now: Instant) {
        let have_all_come = now >= self.waiting_since + FIRST_ARRIVALS
            && last_arrival.is_none_or(|arrival| now >= arrival + LULL);
        self.is_open |= (has_own_rows && have_all_come) || now >= self.waiting_since + PATIENCE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_drivers_api_answers_with_its_rows_or_after_ten_seconds() {
        use Supply::{Arriving, Complete, Lacking};
        let start = Instant::now();
        let mut gate = Gate::new(start);
        let steps = [
            (0, Lacking, false),
            (1, Arriving, false),
            (2, Complete, true),
            (3, Arriving, true),
            (20, Lacking, false),
            (29, Lacking, false),
            (30, Lacking, true),
            (31, Arriving, true),
        ];
        for (second, supply, is_open) in steps {
            gate.follow_own(supply, start + Duration::from_secs(second));
            assert_eq!(gate.is_open, is_open, "at {second} s");
        }
    }

    #[test]
    fn a_cluster_wide_api_waits_for_a_returning_crowd_but_not_for_ever() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let opens = |has_own_rows, arrival: Option<u64>, second| {
            let mut gate = Gate::new(start);
            gate.follow_all(has_own_rows, arrival.map(at), at(second));
            gate.is_open
        };
        assert!(!opens(true, None, 2) && opens(true, None, 3));
        assert!(!opens(true, Some(6), 6) && opens(true, Some(6), 7));
        assert!(!opens(false, None, 9) && opens(false, Some(10), 10));
    }
}
