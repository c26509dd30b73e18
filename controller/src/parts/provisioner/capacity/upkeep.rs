//! The tracker's loops, which carry the ledger's changes to everything that shows them.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::poll;
use super::publishing::{pools, publish};
use crate::clients::election::Term;
use crate::engine::{Context, State};
use crate::model::capacity::TrackerWakeups;
use crate::model::capacity::publishing::rows;
use crate::model::queue::Topic;

/// Changes within this time make one watch event and one write.
const COALESCE: Duration = Duration::from_millis(20);
/// A review plans every claim that waits for room, so it is done no more often than this.
const REVIEW_GAP: Duration = Duration::from_millis(250);

/// Runs for as long as the provisioner's term.
pub async fn run(context: &Context, term: &Term) -> Infallible {
    let settings = &context.settings;
    if settings.config.capacity.publish.is_some() && !settings.capabilities.capacity {
        warn!("--enable-capacity has no effect: the driver lacks GET_CAPACITY");
    }
    let Some(wakeups) = context.with_tracker(|tracker| tracker.wakeups.clone()) else {
        return pending().await;
    };
    let (never, ..) = tokio::join!(
        biased;
        poll::run(context, term, &wakeups),
        run_changes(context, &wakeups),
        run_reviews(context, &wakeups),
        publish::run(context, term, &wakeups),
        pools::run(context, &wakeups),
    );
    never
}

async fn run_changes(context: &Context, wakeups: &TrackerWakeups) -> Infallible {
    loop {
        context.with(spread_changes);
        wakeups.changes.notified().await;
        sleep(COALESCE).await;
    }
}

pub fn spread_changes(state: &mut State) {
    let (Some(tracker), sinks) = (&mut state.provisioner.capacity, state.rows.sinks.as_ref())
    else {
        return;
    };
    for id in std::mem::take(&mut tracker.segments.changed) {
        if let Some((sinks, row)) =
            sinks.and_then(|sinks| Some((sinks, rows::segment(tracker, id)?)))
        {
            sinks.segments.put(row);
        }
    }
    for account_key in std::mem::take(&mut tracker.ledger.changed) {
        if let Some((sinks, row)) =
            sinks.and_then(|sinks| Some((sinks, rows::capacity(tracker, &account_key)?)))
        {
            sinks.capacities.put(row);
        }
        if let Some(labels) = tracker.segments.get(account_key.segment).map(|m| m.labels.clone()) {
            let steered = tracker.steering.classes_with(&account_key.class);
            for class in steered.chain([&account_key.class]).cloned().collect::<Vec<_>>() {
                tracker.outdate_object(&class, &labels);
            }
            tracker.pools.outdated.insert(labels);
        }
        tracker.moved.insert(account_key.class);
    }
    tracker.wake_pools();
    if !tracker.moved.is_empty() {
        tracker.wakeups.review.notify_one();
    }
}

async fn run_reviews(context: &Context, wakeups: &TrackerWakeups) -> Infallible {
    loop {
        let has_deadlines = context.with(|state| review(state, Instant::now()));
        sleep(REVIEW_GAP).await;
        if !has_deadlines {
            wakeups.review.notified().await;
        }
    }
}

/// Returns whether there are holds, trials or steered pods, which end by the clock.
pub fn review(state: &mut State, now: Instant) -> bool {
    super::placement::follow::review(state, now);
    let Some(tracker) = &mut state.provisioner.capacity else { return false };
    tracker.age_holds(&state.provisioner.journal, now);
    tracker.age_steering(now);
    state.metrics.capacity.show(tracker);
    let moved = std::mem::take(&mut tracker.moved);
    let has_deadlines =
        !tracker.holds.is_empty() || !tracker.trials.is_empty() || tracker.steering.pods() > 0;
    tracker.wake();
    for class in moved {
        state.notify(&Topic::Capacity(class));
    }
    has_deadlines
}
