//! Makes each CreateVolume request durable before it is sent, so that no volume is forgotten.
//!
//! The [`Book`] is the leader's copy of the journal. Entries that are opened together share a
//! page, which is one ProvisionJournal object. The writer brings the objects in line with the
//! book; what an entry means, and when it ends, is up to [`crate::provision`].

mod book;
mod entry;
mod format;
mod origin;
mod refusals;
mod writer;

use std::time::Duration;

use book::EntryState;
pub use book::{Book, EntryId, Progress, Slot, Urgency};
use chandler_crds::{DRIVER_LABEL, Reason};
pub use entry::{Content, Entry, Request, VolumeTemplate};
use k8s_openapi::jiff::Timestamp;
pub use origin::{Origin, TRUSTED_AGE};
use smol_str::SmolStr;
pub use writer::Writer;

use crate::cache::{Change, Delta};
use crate::capacity;
use crate::cluster::{ObjectKey, Query, Resource};
use crate::engine::{Halt, Job, Outcome, State, View};
use crate::events::EventReason;
use crate::queue::{Failure, Key, Topic};
use crate::settings::Settings;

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
    settings.node.as_ref().map(|node| format!("{:032x}", crate::digest::of(&[&node.name])))
}

fn object_key(settings: &Settings, page: &SmolStr) -> ObjectKey {
    ObjectKey::new(&settings.config.namespace, page.clone())
}

/// Opens an entry, in memory. It fails if the volume name has one already.
pub fn open(job: &Job, entry: Entry, claim_created: Timestamp) -> Result<EntryId, Failure> {
    job.with(|state| {
        state.signals.journal.notify_one();
        let id = state.journal.open(entry, claim_created, &state.settings);
        let id = id.ok_or_else(Failure::stale)?;
        promise_room(state, &id);
        Ok(id)
    })
}

fn promise_room(state: &mut State, id: &EntryId) {
    if let Some(entry) = state.journal.get(id).map(|slot| slot.entry.clone()) {
        capacity::entry_opened(state, &entry);
    }
}

/// Ends an entry. Its volume name stays taken until that is durable.
pub fn close(job: &Job, id: &EntryId, urgency: Urgency) {
    job.with(|state| {
        let Some(slot) = state.journal.get(id).cloned() else { return };
        if slot.state == EntryState::Open {
            capacity::entry_closed(state, &slot);
        }
        state.journal.close(id, urgency);
        ended(state, &slot.entry);
    });
}

/// Stops repeating an entry's request, and reports its volume as a possible leak.
pub fn give_up(state: &mut State, id: &EntryId, why: &str) {
    let Some(slot) = state.journal.get(id).cloned() else { return };
    capacity::end_promise(state, &slot.entry);
    state.journal.give_up(id);
    if !slot.was_given_up {
        let message = format!("The {} was given up: {why}", describe(&slot.entry));
        tracing::warn!(volume = %id.volume, "possible leak. {message}");
        state.metrics.journal.given_up.inc();
        state.events.write(EventReason::PossibleLeak.on_claim(&slot.entry.claim, message));
    }
    ended(state, &slot.entry);
    state.touch(&Key::PossibleLeak(id.clone()));
}

/// Takes up a request again that was given up. Its claim must have no open entry.
pub fn reopen(state: &mut State, id: &EntryId) {
    state.journal.reopen(id);
    state.signals.journal.notify_one();
    promise_room(state, id);
    state.touch(&Key::PossibleLeak(id.clone()));
}

fn ended(state: &mut State, entry: &Entry) {
    state.signals.journal.notify_one();
    if let Some(source) = entry.source.clone() {
        state.touch(&Key::ReleaseSource(Box::new(source)));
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
    let Some(written) = job.with(|state| state.journal.when_written(id)) else { return Ok(()) };
    job.context.signals.journal.notify_one();
    let result = written.await.map_err(|_| Failure::stale())?;
    result.map_err(|error| {
        Failure::new(
            Reason::ClusterError,
            format!("the journal cannot be written: {}", error.discreet()),
        )
    })
}

/// Waits for as long as an unanswered write of this PV may still land.
pub fn no_pv_in_flight(view: &View, volume: &SmolStr) -> Result<(), Halt> {
    let Some(left) = view.state.journal.late_pv(volume) else { return Ok(()) };
    Err(Halt::blocked_for(left, Reason::AwaitingTakeover, LATE_PV))
}

pub const LATE_PV: &str = "an unanswered write of the volume's PV may still take effect";

/// Waits until no replay could give this volume a PV with policy Delete: until the end of its
/// entry is stored, or the entry is so old that a replay would retain the volume.
pub fn cannot_replay(view: &View, volume: &SmolStr) -> Result<(), Halt> {
    view.depend_on(Topic::Journal(volume.clone()));
    let opened = view.state.journal.replayable(volume).map(|(_, slot)| slot.entry.opened.0).max();
    match opened.and_then(|opened| crate::clock::time_left(opened, TRUSTED_AGE + CLOCK_SKEW)) {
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
    view.depend_on(Topic::Journal(id.volume.clone()));
    let object = view.state.cache.journals.get(&object_key(view.settings, &id.page));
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
    match view.state.journal.unreadable.get(object) {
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
                (_, Some(object)) => state.journal.object_seen(object.meta.name()),
                (Some(object), None) => state.journal.object_deleted(&object.meta.id),
                (None, None) => {}
            }
            state.signals.journal.notify_one();
        }
        Change::Claim(Delta { old: Some(old), .. }) if old.volume.is_none() => {
            state.journal.claim_changed(&old.meta.id.uid);
        }
        Change::Volume(Delta { new: Some(volume), .. }) => {
            if let Some(csi) = &volume.csi {
                state.journal.release_handle(&csi.handle, volume.meta.name());
            }
        }
        _ => {}
    }
}
