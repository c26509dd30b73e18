//! Shows the queue's own state as API rows. It keeps no state of its own: a row is rebuilt from
//! the queue and the cache whenever its operation was planned.

pub mod controller;
mod operation;
mod provision;
mod snapshot;
mod summary;
mod waits;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use chandler_crds::{OperationStatus, Reason};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
pub use summary::run_summary;
use tokio::time::Instant;
pub use waits::run_waits;

use crate::base::part::Part;
use crate::engine::{Context, State};
use crate::model::queue::{Item, Key, Stage};
use crate::model::row_metadata::last_error;

/// Changes within this time make one watch event: a quick operation passes through several stages.
const COALESCE: Duration = Duration::from_millis(20);
/// The same for the stages within one attempt. In a burst, most are over before this.
const COALESCE_RUNNING: Duration = Duration::from_millis(200);

/// Starts serving each kind whose parts are led.
pub fn open(state: &mut State) {
    let Some(sinks) = state.rows.sinks.clone() else { return };
    if !state.rows.shows_provisions
        && let Some(lead) = state.lead(Part::Provisioner)
    {
        let claims = state.queue.iter().filter_map(|(key, _)| {
            if let Key::Provision(claim) = key { Some(&claim.key) } else { None }
        });
        let claims: BTreeSet<_> = claims.collect();
        sinks.provisions.open(
            lead.epoch,
            claims.into_iter().filter_map(|claim| provision::row(state, claim)).collect(),
        );
        state.rows.shows_provisions = true;
    }
    let epochs: Option<Vec<_>> =
        super::parts::active(state).map(|part| Some(state.lead(part)?.epoch)).collect();
    let epoch = match state.rows.controller {
        // That row has the epoch, and names the parts that are missing.
        Some(_) => Some(0),
        None if state.rows.shows_operations => None,
        None => epochs.into_iter().flatten().max(),
    };
    if let Some(epoch) = epoch {
        let rows: Vec<_> = state
            .queue
            .iter()
            .filter_map(|(key, _)| Some((key.clone(), operation::row(state, key)?)))
            .collect();
        state.rows.names = rows
            .iter()
            .filter_map(|(key, row)| Some((key.clone(), row.metadata.name.clone()?)))
            .collect();
        sinks.operations.open(epoch, rows.into_iter().map(|(_, row)| row).collect());
        sinks.queues.open(epoch, summary::rows(state));
        snapshot::open(state, epoch);
        state.rows.shows_operations = true;
    }
    controller::show(state, None);
}

/// Keeps the open sinks current.
pub async fn run_rows(context: &Context) -> Infallible {
    let mut running_due = Instant::now();
    loop {
        context.signals.rows.notified().await;
        let is_running_due = running_due <= Instant::now();
        if is_running_due {
            running_due = Instant::now() + COALESCE_RUNNING;
        }
        context.with(|state| refresh(state, is_running_due));
        tokio::time::sleep(COALESCE).await;
    }
}

fn refresh(state: &mut State, is_running_due: bool) {
    let Some(sinks) = state.rows.sinks.clone() else { return };
    let mut keys = std::mem::take(&mut state.rows.dirty);
    if is_running_due {
        keys.append(&mut state.rows.running);
    }
    for key in keys {
        state.rows.running.remove(&key);
        if let Key::Provision(claim) = &key {
            match provision::row(state, &claim.key) {
                Some(row) => sinks.provisions.put(row),
                None => sinks.provisions.remove(Some(&claim.key.namespace), &claim.key.name),
            }
        }
        snapshot::refresh(state, &key);
        let row = if state.rows.shows_operations { operation::row(state, &key) } else { None };
        let name = row.as_ref().and_then(|row| row.metadata.name.clone());
        if let Some(old) = state.rows.names.remove(&key).filter(|old| Some(old) != name.as_ref()) {
            sinks.operations.remove(None, &old);
        }
        if let Some((name, row)) = name.zip(row) {
            state.rows.names.insert(key, name);
            sinks.operations.put(row);
        }
    }
    if !state.rows.running.is_empty() {
        state.signals.rows.notify_one();
    }
}

fn status(item: &Item) -> OperationStatus {
    let (reason, details) = item.reason();
    OperationStatus {
        phase: item.phase(),
        reason,
        message: message(reason, details),
        since: Time(item.since.time),
        attempts: item.attempts,
        last_error: item.last_failure.as_ref().map(|(failure, time)| last_error(failure, *time)),
        next_retry_time: item.stage.due().map(|due| Time(due.time)),
        position: if let Stage::Queued(ticket) = &item.stage {
            ticket.position()
        } else {
            Default::default()
        },
    }
}

/// What is the matter, and what to do.
fn message(reason: Reason, details: Option<&str>) -> String {
    let what = details.map_or_else(|| reason.meaning().to_owned(), sentence);
    format!("{what} {}", reason.advice())
}

/// Turns a clause into a sentence. A gRPC error and a field's path keep their spelling.
fn sentence(clause: &str) -> String {
    let clause = clause.trim_end_matches('.');
    if clause.starts_with("rpc error") {
        return format!("The driver answered: {clause}.");
    }
    if clause.starts_with("spec.") {
        return format!("The field {clause}.");
    }
    let mut letters = clause.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::cache::{Attachment, Volume};
    use crate::model::queue::{Failure, Lane, Now};
    use crate::testing::*;

    #[test]
    fn only_the_stages_within_an_attempt_wait_for_their_turn_and_none_is_forgotten() {
        let mut fixture = Fixture::default();
        fixture.state.rows.sinks = Some(sinks());
        open(&mut fixture.state);
        fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(attachment(json!({})));
        let state = &mut fixture.state;
        // Whether a row is still outdated, and whether the loop will come back for it.
        let after_refresh = |state: &mut State, is_running_due| {
            state.signals.rows.notified().now_or_never();
            refresh(state, is_running_due);
            let is_outdated = !state.rows.dirty.is_empty() || !state.rows.running.is_empty();
            (is_outdated, state.signals.rows.notified().now_or_never().is_some())
        };
        assert_eq!(after_refresh(state, false), (false, false));

        let (key, _) = state.queue.start(Lane::Attach, Now::read()).unwrap();
        state.mark_row_dirty(&key);
        assert_eq!(after_refresh(state, false), (true, true));
        assert_eq!(after_refresh(state, true), (false, false));

        state.mark_row_dirty(&key);
        state.queue.finish(&key, Err(Failure::new(Reason::ClusterError, "refused")), Now::read());
        state.replan(&key);
        assert_eq!(after_refresh(state, false), (false, false));
    }
}
