//! One class in one segment: the driver's last report, and the promises that it does not show.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use chandler_crds::{CapacityState, Live};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::ledger::PromiseId;
use crate::clients::driver::DriverError;

/// How late a driver may report a new volume. A thinly provisioned one never lowers the report.
pub const SETTLING_TIME: Duration = Duration::from_secs(5);

/// A reply to GetCapacity. Neither figure is negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub available: i64,
    pub maximum: Option<i64>,
}

/// A run of failed polls.
#[derive(Debug)]
pub struct PollFailures {
    pub since: Timestamp,
    pub failures: u32,
    pub error: DriverError,
    /// When the error was first seen. A repeat of it does not change the row.
    pub error_time: Timestamp,
}

#[derive(Debug, Default)]
pub struct Account {
    pub report: Option<Report>,
    pub poll_failures: Option<Box<PollFailures>>,
    /// Absent for the many accounts that have none.
    promises: Option<Box<Promises>>,
    /// Whether a volume has left the report as it was, and none has lowered it since. That is so
    /// with thin volumes, and on a node with several equal disks.
    is_flat: bool,
    /// Seconds since the Unix epoch; 0 before the first answer.
    polled: Arc<AtomicI64>,
}

/// The promises that are charged to one account.
#[derive(Debug, Default)]
struct Promises {
    /// Those whose call has not ended.
    open: BTreeMap<PromiseId, i64>,
    /// Those whose call has ended, oldest first, with the time of that end.
    settling: VecDeque<(Instant, i64)>,
    /// The sum of both kinds.
    reserved: i128,
    /// How far reports have dropped with no ended promise to explain it yet.
    unexplained: i64,
}

impl Account {
    pub fn state(&self) -> CapacityState {
        match (&self.report, &self.poll_failures) {
            (None, _) => CapacityState::Unknown,
            (Some(_), Some(_)) => CapacityState::Stale,
            (Some(_), None) => CapacityState::Fresh,
        }
    }

    pub fn reserved(&self) -> i64 {
        self.promises
            .as_ref()
            .map_or(0, |promises| promises.reserved.try_into().unwrap_or(i64::MAX))
    }

    pub fn free(&self) -> Option<i64> {
        self.report.map(|report| (report.available - self.reserved()).max(0))
    }

    /// The driver's limit on one volume. The scheduler reads nothing else if there is one, so it
    /// must not exceed what is free; where volumes `are_thin`, only a full pool lowers it.
    pub fn maximum(&self, are_thin: bool) -> Option<i64> {
        let (maximum, free) = (self.report?.maximum?, self.free()?);
        Some(if are_thin && free > 0 { maximum } else { maximum.min(free) })
    }

    /// Whether the report has room for a volume, and the promises probably take none of that.
    pub fn may_hold_despite_promises(&self, bytes: i64) -> bool {
        let fits = |report: Report| bytes <= report.available.min(report.maximum.unwrap_or(bytes));
        self.is_flat && self.report.is_some_and(fits)
    }

    pub fn is_settling(&self) -> bool {
        self.promises.as_ref().is_some_and(|promises| !promises.settling.is_empty())
    }

    /// When the driver last answered, as a value that keeps itself up to date.
    pub fn polled(&self) -> Live<Timestamp> {
        let polled = self.polled.clone();
        Live::new(move || match polled.load(Ordering::Relaxed) {
            0 => None,
            second => Timestamp::from_second(second).ok(),
        })
    }

    pub fn promise(&mut self, id: &PromiseId, bytes: i64) {
        let promises = self.promises.get_or_insert_default();
        let before = promises.open.insert(id.clone(), bytes).unwrap_or(0);
        promises.reserved += i128::from(bytes) - i128::from(before);
    }

    pub fn withdraw(&mut self, id: &PromiseId) {
        if let Some(promises) = &mut self.promises {
            promises.reserved -= i128::from(promises.open.remove(id).unwrap_or(0));
        }
        self.trim_promises();
    }

    /// Keeps `bytes` reserved, for a call that has just ended, until a report accounts for them.
    pub fn settle(&mut self, bytes: i64, now: Instant) {
        let promises = self.promises.get_or_insert_default();
        promises.settling.push_back((now, bytes));
        promises.reserved += i128::from(bytes);
    }

    /// Must follow the end of any promise.
    fn trim_promises(&mut self) {
        self.promises.take_if(|promises| promises.open.is_empty() && promises.settling.is_empty());
        let reserved = self.reserved();
        if let Some(promises) = &mut self.promises {
            // A larger drop has another cause, and must not end a later promise early.
            promises.unexplained = promises.unexplained.min(reserved);
        }
    }

    /// Takes in the answer to a poll that was sent at `began`.
    ///
    /// A report does not say whose volume made it drop. So promises end oldest first, as far as
    /// the drop covers them. If that ends the wrong one, the sum that stays reserved is still right.
    pub fn record(&mut self, report: Report, began: Instant, time: Timestamp) {
        let drop = self.report.map_or(0, |last| last.available - report.available);
        self.is_flat &= drop <= 0;
        if let Some(promises) = &mut self.promises {
            let Promises { settling, reserved, unexplained, .. } = &mut **promises;
            *unexplained = unexplained.saturating_add(drop).max(0);
            let shows_none = *unexplained == 0;
            while let Some(&(ended, bytes)) = settling.front()
                && ended <= began
                && (bytes <= *unexplained || began >= ended + SETTLING_TIME)
            {
                settling.pop_front();
                self.is_flat |= shows_none && bytes > 0;
                *reserved -= i128::from(bytes);
                *unexplained = (*unexplained - bytes).max(0);
            }
        }
        self.trim_promises();
        (self.report, self.poll_failures) = (Some(report), None);
        self.polled.store(time.as_second(), Ordering::Relaxed);
    }

    pub fn record_failure(&mut self, error: DriverError, time: Timestamp) {
        let first =
            || PollFailures { since: time, failures: 0, error: error.clone(), error_time: time };
        let poll_failures = self.poll_failures.get_or_insert_with(|| Box::new(first()));
        poll_failures.failures = poll_failures.failures.saturating_add(1);
        if poll_failures.error != error {
            (poll_failures.error, poll_failures.error_time) = (error, time);
        }
        // No promise ends without a report, so they are merged to keep the list from growing.
        if let Some(promises) = &mut self.promises
            && let Some(&(last, _)) = promises.settling.back()
        {
            let sum = promises.settling.drain(..).map(|(_, bytes)| i128::from(bytes)).sum::<i128>();
            promises.reserved -= sum;
            self.settle(sum.try_into().unwrap_or(i64::MAX), last);
        }
    }
}
