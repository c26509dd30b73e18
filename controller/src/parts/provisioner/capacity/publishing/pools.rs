//! Carries the pools to their rows and metrics, and warns the claims whose volumes have no node.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::cache::{Cache, Volume};
use crate::engine::events::{EventReason, Notice};
use crate::engine::{Context, State};
use crate::model::capacity::TrackerWakeups;
use crate::model::capacity::pools::lost;
use crate::model::capacity::publishing::rows;
use crate::model::queue::Now;

/// The least gap between two rounds. It also paces the warnings.
const ROUND_GAP: Duration = Duration::from_secs(1);
/// How often the pools at rest are checked for a sample that is due.
const SAMPLE_CHECK: Duration = Duration::from_mins(5);

pub async fn run(context: &Context, wakeups: &TrackerWakeups) -> Infallible {
    let mut sample_check = Instant::now() + SAMPLE_CHECK;
    loop {
        let now = Now::read();
        if sample_check <= now.instant {
            sample_check = now.instant + SAMPLE_CHECK;
            context.with_tracker(|tracker| tracker.pools.outdate_unsampled(now.time));
        }
        let next = context.with(|state| round(state, now));
        sleep(ROUND_GAP).await;
        tokio::select! {
            biased;
            () = wakeups.pools.notified() => {}
            () = sleep_until(next.map_or(sample_check, |next| next.min(sample_check))) => {}
        }
    }
}

/// Returns when the next warning is due.
fn round(state: &mut State, now: Now) -> Option<Instant> {
    let (tracker, cache) = (state.provisioner.capacity.as_mut()?, &state.cache);
    let sink = state.rows.pools.as_ref();
    let changes = tracker.update_pools(cache, now, |row| {
        if let Some(sink) = sink {
            sink.put(row);
        }
    });
    if let Some(sink) = sink {
        changes.removed.iter().for_each(|name| sink.remove(None, name));
    }
    if let Some(sinks) = &state.rows.sinks {
        for labels in &changes.without_segment {
            match rows::vacant_segment(tracker, labels) {
                Some(row) => sinks.segments.put(row),
                None => rows::remove_segment(&state.settings, sinks, labels),
            }
        }
    }
    state.metrics.pools.show(&tracker.pools, state.settings.pool_metrics);
    let vacancies = &mut tracker.pools.vacancies;
    for volume in vacancies.take_warnings(cache, state.settings.event_refresh, now) {
        warning(cache, &volume).into_iter().for_each(|notice| state.events.write(notice));
    }
    vacancies.next_round(now.instant)
}

fn warning(cache: &Cache, volume: &Volume) -> Option<Notice> {
    let claim = cache.claims.get(&volume.claim.as_ref()?.key)?;
    let (name, labels) = (volume.meta.name(), volume.affinity.first()?);
    let message = lost::warning(name, labels);
    (claim.volume.as_ref() == Some(name))
        .then(|| EventReason::VolumeUnreachable.on_claim(&claim.meta.id, message))
}
