//! Calls GetCapacity as the schedule says, and books the answers.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use chandler_csi::{GetCapacityRequest, GetCapacityResponse};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::account::Report;
use super::schedule::{Poll, Priority};
use super::{Signals, Tracker, with_tracker};
use crate::driver::DriverError;
use crate::election::Term;
use crate::engine::Context;
use crate::queue::Now;

/// How many polls run at once unless `--capacity-threads` says.
pub const DEFAULT_THREADS: usize = 16;
/// The gap between polls of an account whose report has yet to show a volume.
const SETTLING_GAP: Duration = Duration::from_millis(500);
/// A flag may name any duration, and a clock can overflow.
const MAX_GAP: Duration = Duration::from_hours(24 * 365);

pub async fn run(context: &Context, term: &Term, signals: &Signals) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        let next = with_tracker(context, |tracker| {
            let now = Instant::now();
            tracker.schedule.begin_sweeps(now, |class| tracker.ledger.slots_of(class));
            while let Some((poll, request)) = tracker.start_poll(now) {
                running.push(ask(context, term, poll, request));
            }
            tracker.schedule.next_due()
        });
        let next = next.flatten();
        tokio::select! {
            biased;
            Some(()) = running.next() => {}
            () = signals.polls.notified() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    }
}

async fn ask(context: &Context, term: &Term, poll: Poll, request: GetCapacityRequest) {
    if !term.is_valid() {
        return pending().await;
    }
    let timeout = context.settings.config.provisioner.common.timeout;
    let answer = context.driver.get_capacity(request, timeout).await.map(Report::from);
    with_tracker(context, |tracker| tracker.finish_poll(poll, answer, Now::read()));
}

impl From<GetCapacityResponse> for Report {
    fn from(reply: GetCapacityResponse) -> Self {
        Self {
            available: reply.available_capacity.max(0),
            maximum: reply.maximum_volume_size.map(|maximum| maximum.max(0)),
        }
    }
}

impl Tracker {
    pub(super) fn start_poll(&mut self, now: Instant) -> Option<(Poll, GetCapacityRequest)> {
        let poll = self.schedule.start(now)?;
        let class = self.classes.get(&poll.slot.class);
        let labels = self.segments.get(poll.slot.segment).map(|members| &members.labels);
        let request = GetCapacityRequest {
            volume_capabilities: Vec::new(),
            parameters: class.map(|class| class.raw_parameters.clone()).unwrap_or_default(),
            accessible_topology: labels.filter(|labels| !labels.is_empty()).map(|l| l.to_csi()),
        };
        Some((poll, request))
    }

    pub(super) fn finish_poll(
        &mut self,
        poll: Poll,
        answer: Result<Report, DriverError>,
        now: Now,
    ) {
        if self.schedule.is_current(&poll) {
            self.log_change(&poll, answer.as_ref().err());
            self.ledger.edit(&poll.slot, |account| match answer {
                Ok(report) => account.record(report, poll.began, now.time),
                Err(error) => account.record_failure(error, now.time),
            });
        }
        let (config, account) = (&self.settings.config, self.ledger.account(&poll.slot));
        let interval = config.capacity.poll_interval.min(MAX_GAP);
        let (priority, gap) = match account.map(|a| (&a.trouble, a.is_settling())) {
            Some((Some(trouble), _)) => {
                (Priority::Retry, config.provisioner.common.retry.gap(trouble.failures))
            }
            Some((None, true)) => (Priority::Prompt, SETTLING_GAP),
            _ => (Priority::Routine, interval),
        };
        self.schedule.finish(poll, priority, now.instant + gap.min(interval));
        self.wake();
    }

    /// Logs a class's first failing segment and its last recovery, and not the thousands between.
    fn log_change(&self, poll: &Poll, error: Option<&DriverError>) {
        let (class, id) = (&poll.slot.class, poll.slot.segment);
        let Some((book, members)) = self.ledger.book(class).zip(self.segments.get(id)) else {
            return;
        };
        match error {
            Some(error) if book.failing.is_empty() => {
                warn!(%class, segment = %members.labels, "GetCapacity failed: {error}");
            }
            None if book.failing.iter().eq([&id]) => info!(%class, "GetCapacity works again"),
            _ => {}
        }
    }
}
