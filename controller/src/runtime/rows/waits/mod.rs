//! Puts a row's reason and message on its claim as an event, once the operation has waited long
//! enough. It reads the queue and not the rows, so it does not need the API.

#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::time::Duration;

use chandler_crds::text::sanitize;
use smol_str::SmolStr;
use tokio::time::{sleep, timeout};

use super::provision::MAX_NAME;
use crate::base::digest;
use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::clients::cluster::ObjectId;
use crate::engine::events::EventReason;
use crate::engine::{Context, State};
use crate::model::queue::{Key, Now, WaitKind};

/// The queue is looked through at most this often.
const INTERVAL: Duration = Duration::from_secs(1);
/// One fault can hold up thousands of claims, and their events must not crowd out the others.
const MAX_AT_ONCE: usize = 20;
/// Their share of a rate limit, so that operations still find its burst unspent.
const SHARE_OF_LIMIT: f64 = 0.25;

pub async fn run_waits(context: &Context) -> Infallible {
    let (_, interval) = context.with(|state| pace(&state.settings));
    loop {
        let next = context.with(|state| announce(state, Now::read()));
        sleep(interval).await;
        let changed = context.signals.waits.notified();
        match next {
            Some(next) => drop(timeout(next.saturating_sub(interval), changed).await),
            None => changed.await,
        }
    }
}

/// How many events are written at once, and the time between two such batches.
fn pace(settings: &Settings) -> (usize, Duration) {
    let limits = Part::ALL.into_iter().filter_map(|part| settings.part(part).rate_limit);
    let rate = limits.map(|limit| limit.qps * SHARE_OF_LIMIT).fold(MAX_AT_ONCE as f64, f64::min);
    if rate >= 1.0 {
        (rate as usize, INTERVAL)
    } else {
        (1, INTERVAL.div_f64(rate.max(1.0 / 3600.0)))
    }
}

/// Writes the events that are due. Returns when to look again if nothing changes.
fn announce(state: &mut State, now: Now) -> Option<Duration> {
    let room = if state.events.is_backed_up() { 0 } else { pace(&state.settings).0 };
    let (mut faults, mut others, mut next) = (Vec::new(), Vec::new(), None);
    for (key, item) in state.queue.iter().filter(|(key, _)| audience(state, key).is_some()) {
        let left = state.queue.time_to_event(key, item, state.settings.event_refresh, now);
        next = Some(left.min(next.unwrap_or(left)));
        let is_fault = WaitKind::of(item.cause().0) == WaitKind::Fault;
        let due = if is_fault { &mut faults } else { &mut others };
        if left.is_zero() && due.len() < room {
            due.push(key.clone());
        }
    }
    for key in faults.iter().chain(&others).take(room) {
        write(state, key, now);
    }
    next
}

fn write(state: &mut State, key: &Key, now: Now) -> Option<()> {
    let count = state.queue.note_event(key, now)?;
    let Audience { claim, node } = audience(state, key)?;
    let (reason, details) = state.queue.get(key)?.cause();
    let mut message = super::message(reason, details);
    if let Some(node) = node {
        let node = sanitize(node, MAX_NAME);
        message = format!("The attach to node {node} has not finished. {message}");
    }
    let operation = digest::of(&[key.lane().as_str(), &key.to_string()]) as u64;
    let event = EventReason::Waiting { reason, part: key.part(), operation, count };
    state.events.write(event.on_claim(claim, message));
    Some(())
}

/// Whom an operation keeps waiting.
struct Audience<'a> {
    claim: &'a ObjectId,
    /// Set for an attach.
    node: Option<&'a SmolStr>,
}

fn audience<'a>(state: &'a State, key: &'a Key) -> Option<Audience<'a>> {
    let cache = &state.cache;
    match key {
        Key::Provision(id) => {
            let claim = cache.claims.get(&id.key)?;
            // Until the claim has a node, every per-node instance would give a reason of its own.
            let local = state.settings.node.as_ref();
            let is_ours = local.is_none_or(|it| claim.selected_node.as_ref() == Some(&it.name));
            (claim.meta.id == *id && claim.volume.is_none() && is_ours)
                .then_some(Audience { claim: id, node: None })
        }
        Key::Attachment(name) => {
            let attachment = cache.attachments.named(name).filter(|it| !it.meta.terminating)?;
            // An attacher may have no right to read claims.
            let claim = cache.volumes.named(attachment.volume_name()?)?.claim.as_ref()?;
            Some(Audience { claim, node: Some(&attachment.node) })
        }
        Key::Expand(claim) => {
            Some(Audience { claim: &cache.claims.get(claim)?.meta.id, node: None })
        }
        Key::Reclaim(_)
        | Key::ReleaseSource(_)
        | Key::Journal(_)
        | Key::PossibleLeak(_)
        | Key::ReleaseVolume(_)
        | Key::Modify(_)
        | Key::Snapshot(..) => None,
    }
}
