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

use super::parts::{Step, plan};
use crate::base::part::Part;
use crate::clients::cluster::Api;
use crate::clients::election::Term;
use crate::engine::{Context, Job, State, View};
use crate::model::queue::{Failure, Key, Lane, Now, Outcome};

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
            let start = |state: &mut State| {
                let (key, step) = start_next(state, lane)?;
                let item = state.queue.get(&key)?;
                Some((Job::new(context.clone(), api.clone(), term.clone(), key, item), step))
            };
            while let Some((job, step)) = context.with(start) {
                let span = error_span!("operation", object = %job.key);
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
    job.with(|state| finish(state, key, outcome));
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

/// Gives a worker to the lane's next operation, and plans its step.
fn start_next(state: &mut State, lane: Lane) -> Option<(Key, Step)> {
    loop {
        let (key, waited) = state.queue.start(lane, Now::read())?;
        let Ok(work) = plan(&View::new(state), &key) else {
            finish(state, &key, Ok(()));
            continue;
        };
        state.metrics.queues.started(&state.settings, lane, waited);
        state.mark_row_dirty(&key);
        return Some((key, work.step));
    }
}

fn finish(state: &mut State, key: &Key, outcome: Outcome) {
    if outcome.is_err() {
        state.signals.timers.notify_one();
    }
    state.queue.finish(key, outcome, Now::read());
    state.replan(key);
}

/// Plans each operation again when its timer is due, and keeps its events from expiring.
pub async fn run_timers(context: &Context) -> Infallible {
    let period = context.settings.event_refresh;
    let mut reminder = Now::read().plus(period).instant;
    loop {
        let next = context.with(|state| {
            while let Some(key) = state.queue.expire(Now::read()) {
                state.replan(&key);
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
