//! Makes each CreateVolume request durable before it is sent, so that no volume is forgotten.
//!
//! These functions change the leader's copy of the journal, and the writer brings the objects in
//! line with it. What an entry means, and when it ends, is up to `provision`.

mod refusals;
mod writer;

use std::time::Duration;

use chandler_crds::{DRIVER_LABEL, Reason};
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
pub use writer::Writer;

use super::capacity;
use crate::cache::settings::Settings;
use crate::cache::{Change, Delta};
use crate::clients::cluster::{ObjectKey, Query, Resource};
use crate::engine::events::EventReason;
use crate::engine::{Halt, Job, State, View};
use crate::model::journal::{Entry, EntryId, EntryState, TRUSTED_AGE, Urgency};
use crate::model::queue::{Failure, Key, Outcome};

/// In per-node mode, a hash of the node's name, which may be too long for a label itself.
const NODE_LABEL: &str = "chandler.dev/node";

/// A successor judges an entry's age by its own clock.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

/// The journal objects that this instance may replay.
pub fn query(settings: &Settings) -> Query {
    let node = node_label(settings)
        .map_or_else(|| format!("!{NODE_LABEL}"), |node| format!("{NODE_LABEL}={node}"));
    Query {
        namespace: settings.config.namespace.as_str().into(),
        labels: Some(format!("{DRIVER_LABEL}={},{node}", settings.driver)),
        ..Query::all(Resource::JOURNALS)
    }
}

fn node_label(settings: &Settings) -> Option<String> {
    settings.node.as_ref().map(|node| format!("{:032x}", crate::base::digest::of(&[&node.name])))
}

fn object_key(settings: &Settings, page: &SmolStr) -> ObjectKey {
    ObjectKey::new(&settings.config.namespace, page.clone())
}

/// Opens an entry, in memory. It fails if the volume name has one already.
pub fn open(job: &Job, entry: Entry, claim_created: Timestamp) -> Result<EntryId, Failure> {
    job.with(|state| {
        state.provisioner.journal_changed.notify_one();
        let id = state.provisioner.journal.open(entry, claim_created, &state.settings);
        let id = id.ok_or_else(Failure::stale)?;
        promise_room(state, &id);
        Ok(id)
    })
}

fn promise_room(state: &mut State, id: &EntryId) {
    if let Some(entry) = state.provisioner.journal.get(id).map(|tracked| tracked.entry.clone()) {
        capacity::entry_opened(state, &entry);
    }
}

/// Ends an entry. Its volume name stays taken until that is durable.
pub fn close(job: &Job, id: &EntryId, urgency: Urgency) {
    job.with(|state| {
        let Some(tracked) = state.provisioner.journal.get(id).cloned() else { return };
        if tracked.state == EntryState::Open {
            capacity::entry_closed(state, &tracked);
        }
        state.provisioner.journal.close(id, urgency);
        ended(state, &tracked.entry);
    });
}

/// Stops repeating an entry's request, and reports its volume as a possible leak.
pub fn give_up(state: &mut State, id: &EntryId, why: &str) {
    let Some(tracked) = state.provisioner.journal.get(id).cloned() else { return };
    capacity::end_promise(state, &tracked.entry);
    state.provisioner.journal.give_up(id);
    if !tracked.was_given_up {
        let message = format!("The {} was given up: {why}", describe(&tracked.entry));
        tracing::warn!(volume = %id.volume, "possible leak. {message}");
        state.metrics.journal.given_up.inc();
        state.events.write(EventReason::PossibleLeak.on_claim(&tracked.entry.claim, message));
    }
    ended(state, &tracked.entry);
    state.replan(&Key::PossibleLeak(id.clone()));
}

/// Takes up a request again that was given up. Its claim must have no open entry.
pub fn reopen(state: &mut State, id: &EntryId) {
    state.provisioner.journal.reopen(id);
    state.provisioner.journal_changed.notify_one();
    promise_room(state, id);
    state.replan(&Key::PossibleLeak(id.clone()));
}

fn ended(state: &mut State, entry: &Entry) {
    state.provisioner.journal_changed.notify_one();
    if let Some(source) = entry.source.clone() {
        state.replan(&Key::ReleaseSource(Box::new(source)));
    }
}

/// Such as "request for volume pvc-1 of class fast in zone=a".
pub fn describe(entry: &Entry) -> String {
    let (volume, class) = (&entry.volume_name, &entry.volume.storage_class_name);
    let mut text = format!("request for volume {volume} of class {class}");
    if let Some(node) = &entry.selected_node {
        text += &format!(" for node {node}");
    }
    if let Some(place) = entry.place() {
        text += &format!(" in {place}");
    }
    chandler_crds::text::sanitize(&text, 500)
}

/// Waits until the entry's object says what the book says.
pub async fn sync(job: &Job, id: &EntryId) -> Outcome {
    let Some(written) = job.with(|state| state.provisioner.journal.when_written(id)) else {
        return Ok(());
    };
    job.with(|state| state.provisioner.journal_changed.notify_one());
    let result = written.await.map_err(|_| Failure::stale())?;
    result.map_err(|error| {
        Failure::new(
            Reason::ClusterError,
            format!("the journal cannot be written: {}", error.redacted()),
        )
    })
}

/// Waits for as long as an unanswered write of this PV may still land.
pub fn no_pv_in_flight(view: &View, volume: &SmolStr) -> Result<(), Halt> {
    let Some(left) = view.journal(volume).late_pv(volume) else { return Ok(()) };
    Err(Halt::blocked_for(left, Reason::AwaitingTakeover, LATE_PV))
}

pub const LATE_PV: &str = "an unanswered write of the volume's PV may still take effect";

/// Waits until no replay could give this volume a PV with policy Delete: until the end of its
/// entry is stored, or the entry is so old that a replay would retain the volume.
pub fn cannot_replay(view: &View, volume: &SmolStr) -> Result<(), Halt> {
    let opened =
        view.journal(volume).replayable(volume).map(|(_, tracked)| tracked.entry.opened.0).max();
    match opened.and_then(|opened| crate::base::clock::time_left(opened, TRUSTED_AGE + CLOCK_SKEW))
    {
        Some(left) => Err(Halt::blocked_for(
            left,
            Reason::AwaitingJournal,
            format!("the journal still has an entry for {volume}"),
        )),
        None => Ok(()),
    }
}

/// Whether an operator has given up on an entry.
pub fn is_abandoned(view: &View, id: &EntryId) -> bool {
    let object = view.journal_object(&object_key(view.settings, &id.page));
    object.is_some_and(|object| object.abandoned.contains(&id.volume))
}

/// The command with which an operator gives up on an entry.
pub fn how_to_abandon(settings: &Settings, id: &EntryId) -> String {
    let annotation = chandler_crds::journal::ABANDON_ANNOTATION;
    format!(
        "kubectl -n {} annotate --overwrite provisionjournal {} {annotation}={}",
        settings.config.namespace, id.page, id.volume
    )
}

/// The standing of a journal object that may be unreadable.
pub fn report_unreadable(view: &View, object: &SmolStr) -> Halt {
    match view.unreadable_journal(object) {
        Some(why) => Halt::blocked(
            Reason::UnreadableJournal,
            format!("journal object {object} cannot be read: {why}"),
        ),
        None => Halt::Idle,
    }
}

/// Takes in a change that the cache has made.
pub fn observe(state: &mut State, change: &Change) {
    match change {
        Change::JournalObject(delta) => {
            match (&delta.old, &delta.new) {
                (_, Some(object)) => state.provisioner.journal.object_seen(object.meta.name()),
                (Some(object), None) => state.provisioner.journal.object_deleted(&object.meta.id),
                (None, None) => {}
            }
            state.provisioner.journal_changed.notify_one();
        }
        Change::Claim(Delta { old: Some(old), .. }) if old.volume.is_none() => {
            state.provisioner.journal.claim_changed(&old.meta.id.uid);
        }
        Change::Volume(Delta { new: Some(volume), .. }) => {
            if let Some(csi) = &volume.csi {
                state.provisioner.journal.release_handle(&csi.handle, volume.meta.name());
            }
        }
        _ => {}
    }
}
