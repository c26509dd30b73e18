//! Runs a part's operations, and wakes the ones whose back-off has ended.

use std::any::Any;
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug, error_span, warn};

use super::plan::{Step, plan};
use super::{Context, Job, Outcome, State, View};
use crate::cluster::Api;
use crate::config::Part;
use crate::election::Term;
use crate::queue::{Failure, Key, Lane, Now};

/// How long shutdown waits for running operations. A standby waits too, and whatever is cut
/// short here is in the journal or on its object.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether shutdown left driver calls running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drained {
    Fully,
    WithCallsRunning,
}

/// Runs the part's operations until `shutdown`, and then lets the running ones finish.
/// Dropping the future cancels them all.
pub async fn work(
    context: &Arc<Context>,
    part: Part,
    term: &Term,
    api: &Api,
    shutdown: &CancellationToken,
) -> Drained {
    let mut running = FuturesUnordered::new();
    loop {
        for lane in Lane::ALL.into_iter().filter(|lane| lane.part() == part) {
            while let Some((key, step, attempt, failures)) = context.with(|state| state.start(lane))
            {
                let span = error_span!("operation", object = %key);
                let job = Job {
                    context: context.clone(),
                    api: api.clone(),
                    term: term.clone(),
                    attempt,
                    failures,
                    key,
                    writes: Default::default(),
                };
                running.push(attempt_step(job, step).instrument(span));
            }
        }
        tokio::select! {
            biased;
            () = shutdown.cancelled() => break,
            Some(()) = running.next() => {}
            () = context.signals.work[part as usize].notified() => {}
        }
    }
    let _ = timeout(DRAIN_TIMEOUT, running.by_ref().count()).await;
    match context.with(|state| state.queue.is_calling_driver(part)) {
        true => Drained::WithCallsRunning,
        false => Drained::Fully,
    }
}

async fn attempt_step(job: Job, step: Step) {
    let started = Instant::now();
    let outcome = AssertUnwindSafe(step.run(&job))
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| Err(panicked(&*panic)));
    let key = &job.key;
    match &outcome {
        Err(failure) if failure.is_stale() => debug!("{failure}"),
        Err(failure) => warn!(reason = %failure.problem.reason, attempt = job.attempt, "{failure}"),
        Ok(()) => {}
    }
    job.context.metrics.queues.finished(job.settings(), key.lane(), started.elapsed(), &outcome);
    job.with(|state| {
        state.queue.settle(key);
        state.signals.work[key.part() as usize].notify_one();
    });
    job.settle().await;
    job.with(|state| state.finish(key, outcome));
}

fn panicked(panic: &(dyn Any + Send)) -> Failure {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| panic.downcast_ref::<&str>().copied());
    Failure::new(
        Reason::InternalError,
        format!("the operation panicked: {}", text.unwrap_or("no message")),
    )
}

impl State {
    /// The lane's next key, its step, and its counts of attempts and failures.
    fn start(&mut self, lane: Lane) -> Option<(Key, Step, u32, u32)> {
        loop {
            let (key, waited) = self.queue.start(lane, Now::read())?;
            let Ok(work) = plan(&View::new(self), &key) else {
                self.finish(&key, Ok(()));
                continue;
            };
            self.metrics.queues.started(&self.settings, lane, waited);
            self.mark(&key);
            let item = self.queue.get(&key)?;
            return Some((key, work.step, item.attempts, item.failures));
        }
    }

    fn finish(&mut self, key: &Key, outcome: Outcome) {
        if outcome.is_err() {
            self.signals.timers.notify_one();
        }
        self.queue.finish(key, outcome, Now::read());
        self.touch(key);
    }
}

/// Plans each operation again when its timer is due, and keeps its events from expiring.
pub async fn run_timers(context: &Context) -> Infallible {
    let period = context.settings.event_refresh;
    let mut reminder = Now::read().plus(period).instant;
    loop {
        let next = context.with(|state| {
            while let Some(key) = state.queue.expire(Now::read()) {
                state.touch(&key);
            }
            if reminder <= Instant::now() {
                state.repeat_events(period);
                reminder = Now::read().plus(period).instant;
            }
            state.queue.next_timer().map_or(reminder, |timer| timer.min(reminder))
        });
        tokio::select! {
            biased;
            () = context.signals.timers.notified() => {}
            () = sleep_until(next) => {}
        }
    }
}
