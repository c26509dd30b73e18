//! Makes the request of each poll, and enters its answer in the ledger.

use std::time::Duration;

use chandler_csi::{GetCapacityRequest, GetCapacityResponse};
use tokio::time::Instant;
use tracing::{info, warn};

use super::schedule::{Poll, Priority};
use crate::clients::driver::DriverError;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Report;
use crate::model::queue::Now;

/// How many polls run at once unless `--capacity-threads` says.
pub const DEFAULT_THREADS: usize = 16;
/// The gap between polls of an account whose report has yet to show a volume.
const SETTLING_GAP: Duration = Duration::from_millis(500);
/// A flag may name any duration, and a clock can overflow.
const MAX_GAP: Duration = Duration::from_hours(24 * 365);

impl From<GetCapacityResponse> for Report {
    fn from(reply: GetCapacityResponse) -> Self {
        Self {
            available: reply.available_capacity.max(0),
            maximum: reply.maximum_volume_size.map(|maximum| maximum.max(0)),
        }
    }
}

impl Tracker {
    pub fn start_poll(&mut self, now: Instant) -> Option<(Poll, GetCapacityRequest)> {
        let poll = self.schedule.start(now)?;
        let class = self.classes.get(&poll.account_key.class);
        let labels = self.segments.get(poll.account_key.segment).map(|members| &members.labels);
        let request = GetCapacityRequest {
            volume_capabilities: Vec::new(),
            parameters: class.map(|class| class.raw_parameters.clone()).unwrap_or_default(),
            accessible_topology: labels.filter(|labels| !labels.is_empty()).map(|l| l.to_csi()),
        };
        Some((poll, request))
    }

    pub fn finish_poll(&mut self, poll: Poll, answer: Result<Report, DriverError>, now: Now) {
        if self.schedule.is_current(&poll) {
            self.log_change(&poll, answer.as_ref().err());
            self.ledger.edit(&poll.account_key, |account| match answer {
                Ok(report) => account.record(report, poll.began, now.time),
                Err(error) => account.record_failure(error, now.time),
            });
        }
        let (config, account) = (&self.settings.config, self.ledger.account(&poll.account_key));
        let interval = config.capacity.poll_interval.min(MAX_GAP);
        let (priority, gap) = match account.map(|a| (&a.poll_failures, a.is_settling())) {
            Some((Some(poll_failures), _)) => {
                (Priority::Retry, config.provisioner.common.retry.gap(poll_failures.failures))
            }
            Some((None, true)) => (Priority::Prompt, SETTLING_GAP),
            _ => (Priority::Routine, interval),
        };
        self.schedule.finish(poll, priority, now.instant + gap.min(interval));
        self.wake();
    }

    /// Logs a class's first failing segment and its last recovery, and not the thousands between.
    fn log_change(&self, poll: &Poll, error: Option<&DriverError>) {
        let (class, id) = (&poll.account_key.class, poll.account_key.segment);
        let Some((accounts, members)) = self.ledger.class(class).zip(self.segments.get(id)) else {
            return;
        };
        match error {
            Some(error) if accounts.failing.is_empty() => {
                warn!(%class, segment = %members.labels, "GetCapacity failed: {error}");
            }
            None if accounts.failing.iter().eq([&id]) => info!(%class, "GetCapacity works again"),
            _ => {}
        }
    }
}
