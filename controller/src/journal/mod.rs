//! Makes each CreateVolume request durable before it is sent, so that no volume is forgotten.
//!
//! The [`Book`] is the leader's copy of the journal. Entries that are opened together share a
//! page, which is one ProvisionJournal object. The writer brings the objects in line with the
//! book; what an entry means, and when it ends, is up to [`crate::provision`].

mod book;
mod entry;
mod format;
mod writer;

pub use book::{Book, EntryId, Progress, Slot, Urgency};
use chandler_crds::{DRIVER_LABEL, Reason};
pub use entry::{Content, Entry, Request, VolumeTemplate};
use smol_str::SmolStr;
pub use writer::Writer;

use crate::cache::{Delta, JournalObject};
use crate::capacity;
use crate::cluster::{ObjectKey, Query, Resource};
use crate::engine::{Halt, Job, Outcome, State, View};
use crate::queue::{Failure, Key, Topic};
use crate::settings::Settings;

/// In per-node mode, a hash of the node's name, which may be too long for a label itself.
const NODE_LABEL: &str = "chandler.dev/node";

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
pub fn open(job: &Job, entry: Entry) -> Result<EntryId, Failure> {
    job.with(|state| {
        state.signals.journal.notify_one();
        let id = state.journal.open(entry, &state.settings).ok_or_else(Failure::stale)?;
        if let Some(entry) = state.journal.get(&id).map(|slot| slot.entry.clone()) {
            capacity::entry_opened(state, &entry);
        }
        Ok(id)
    })
}

/// Ends an entry. Its volume name stays taken until that is durable.
pub fn close(job: &Job, id: &EntryId, urgency: Urgency) {
    job.with(|state| {
        let source = state.journal.get(id).and_then(|slot| slot.entry.source.clone());
        if let Some(slot) = state.journal.get(id).filter(|slot| slot.is_open).cloned() {
            capacity::entry_closed(state, &slot);
        }
        state.journal.close(id, urgency);
        state.signals.journal.notify_one();
        if let Some(source) = source {
            state.touch(&Key::ReleaseSource(Box::new(source)));
        }
    });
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

/// Fails for as long as an unanswered write of this PV may still land.
pub fn no_pv_in_flight(job: &Job, volume: &SmolStr) -> Outcome {
    let Some(left) = job.with(|state| state.journal.late_pv(volume)) else { return Ok(()) };
    let message = "an unanswered write of the volume's PV may still take effect";
    Err(Failure::new(Reason::AwaitingTakeover, message).retry_after(left))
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

/// Reacts to a journal object that someone else has written or deleted.
pub fn observe(state: &mut State, delta: &Delta<JournalObject>) {
    match (&delta.old, &delta.new) {
        (_, Some(object)) => state.journal.object_seen(object.meta.name()),
        (Some(object), None) => state.journal.object_deleted(&object.meta.id),
        (None, None) => {}
    }
    state.signals.journal.notify_one();
}
