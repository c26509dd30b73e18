//! Takes, looks up and deletes snapshots and group snapshots, as their contents ask.
//!
//! The cluster's snapshot controller makes the contents and binds them. A content is its own
//! journal: before the first call it gets its finalizer and the `being-created` annotation, which
//! stays until the snapshot is ready or is known not to exist. A content that is deleted with that
//! annotation has its create repeated, to learn what there is to delete.

mod attempt;
mod calls;
mod create;
mod delete;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use plan::plan;
use smol_str::SmolStr;

use crate::cache::content::Target;
use crate::cache::{Change, Content, ContentKind, Coverage, Delta, Kind, Record};
use crate::clients::cluster::{Need, ObjectKey};
use crate::engine::State;
use crate::model::queue::{Key, Problem};
use crate::model::snapshotter::{Answer, SnapshotterMemory};

#[derive(Debug)]
pub struct Step {
    content: Arc<Content>,
    action: Action,
    /// Whether the content has waited so long for its release that its owner may be gone.
    is_overdue: bool,
}

#[derive(Debug)]
enum Action {
    /// Takes the snapshot, or asks whether it is ready by the same call.
    Create(Request),
    /// Asks about a snapshot by its handle, with this secret.
    LookUp(Target, Option<ObjectKey>),
    /// Stores an answer whose first write failed.
    Store(Arc<Answer>),
    /// Takes the `being-created` annotation off.
    Unmark,
    /// Tells the snapshot's owner what the content waits for.
    Report(Problem),
    AwaitRelease,
    /// Repeats the create for a content that is to go.
    Settle(Request),
    /// Deletes what there is, which may be nothing, and lets the content go.
    Delete(Deletion),
}

/// A create, but for its secrets.
#[derive(Debug, Hash)]
struct Request {
    name: SmolStr,
    volumes: Box<[SmolStr]>,
    parameters: BTreeMap<String, String>,
}

#[derive(Debug, Default, Hash)]
struct Deletion {
    /// What the status names.
    stored: Option<Target>,
    /// What the Go snapshotter would leave behind. These hold the content only briefly.
    others: Vec<Target>,
    /// The secret with which to look those up.
    look_up_secret: Option<ObjectKey>,
}

pub fn watches(state: &State) -> Vec<(Kind, Need)> {
    let need = Need::Optional("the snapshotter is off for now");
    let mut watches = vec![(Kind::SingleContent, need), (Kind::SingleClass, need)];
    if state.settings.takes_groups() {
        let need = Need::Optional("group snapshots are off for now");
        watches.extend([(Kind::GroupContent, need), (Kind::GroupClass, need)]);
    }
    watches
}

/// Whether the CRDs or the rights are missing.
pub fn is_off(state: &State) -> bool {
    let kinds = [Kind::SingleContent, Kind::SingleClass];
    kinds.into_iter().any(|kind| state.cache.coverage(kind) == Coverage::Denied)
}

pub fn observe(state: &mut State, change: &Change) {
    fn forget_gone<R: Record>(memory: &mut SnapshotterMemory, Delta { old, new }: &Delta<R>) {
        let [old, new] = [old, new].map(|side| side.as_ref().map(|record| &record.meta().id.uid));
        if let Some(gone) = old.filter(|_| old != new) {
            memory.forget(gone);
        }
    }
    match change {
        Change::SingleContent(delta) => forget_gone(&mut state.snapshotter, delta),
        Change::GroupContent(delta) => forget_gone(&mut state.snapshotter, delta),
        _ => {}
    }
}

pub fn keys_for(change: &Change, keys: &mut Vec<Key>) {
    match change {
        Change::SingleContent(delta) => keys.extend(delta.sides().map(|record| key(&record.0))),
        Change::GroupContent(delta) => keys.extend(delta.sides().map(|record| key(&record.0))),
        _ => {}
    }
}

pub fn all_keys(state: &State) -> impl Iterator<Item = Key> {
    let singles = state.cache.single_contents.iter().map(|record| key(&record.0));
    singles.chain(state.cache.group_contents.iter().map(|record| key(&record.0)))
}

pub fn begin_term(state: &mut State) {
    state.snapshotter.began = crate::base::clock::now();
}

pub fn end_term(state: &mut State) {
    state.snapshotter = SnapshotterMemory::default();
}

fn key(content: &Content) -> Key {
    Key::Snapshot(content.kind, content.meta.name().clone())
}

/// Whether the driver can be asked about such a snapshot by its handle.
fn can_look_up(kind: ContentKind, settings: &crate::cache::settings::Settings) -> bool {
    kind == ContentKind::Group || settings.snapshot_capabilities.list
}
