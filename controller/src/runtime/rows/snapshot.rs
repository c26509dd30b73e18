//! The SnapshotOperation of a queued content.

use chandler_crds::text::sanitize;
use chandler_crds::{SnapshotOperation, SnapshotOperationSpec, SnapshotOperationType};

use super::provision::MAX_NAME;
use crate::clients::cluster::ObjectKey;
use crate::engine::State;
use crate::model::queue::Key;
use crate::model::row_metadata::{cluster_name, metadata};

/// Starts serving the rows of all queued contents.
pub(super) fn open(state: &mut State, epoch: u64) {
    let Some(sink) = state.rows.snapshots.clone() else { return };
    state.rows.snapshot_names.clear();
    state.rows.taken_snapshot_names.clear();
    let keys = state.queue.iter().map(|(key, _)| key);
    let keys: Vec<_> = keys.filter(|key| matches!(key, Key::Snapshot(..))).cloned().collect();
    sink.open(epoch, keys.iter().filter_map(|key| named_row(state, key)).collect());
}

pub(super) fn refresh(state: &mut State, key: &Key) {
    let (Key::Snapshot(..), Some(sink)) = (key, state.rows.snapshots.clone()) else { return };
    let old = state.rows.snapshot_names.remove(key);
    if let Some(old) = &old {
        state.rows.taken_snapshot_names.remove(old);
    }
    let row = named_row(state, key);
    if let Some(old) = old.filter(|old| state.rows.snapshot_names.get(key) != Some(old)) {
        sink.remove(Some(&old.namespace), &old.name);
    }
    if let Some(row) = row {
        sink.put(row);
    }
}

/// Makes the row, and takes a name for it. A group may have the name of a snapshot, and so may an
/// earlier snapshot whose content is still there.
fn named_row(state: &mut State, key: &Key) -> Option<SnapshotOperation> {
    let mut row = row(state, key)?;
    let namespace = row.metadata.namespace.clone()?;
    let mut name = ObjectKey::new(namespace, row.spec.snapshot_name.as_str());
    if state.rows.taken_snapshot_names.contains(&name) {
        name.name = cluster_name(&state.settings.driver, &name.name, &[&key.to_string()]).into();
    }
    row.metadata.name = Some(name.name.to_string());
    state.rows.taken_snapshot_names.insert(name.clone());
    state.rows.snapshot_names.insert(key.clone(), name);
    Some(row)
}

fn row(state: &State, key: &Key) -> Option<SnapshotOperation> {
    let Key::Snapshot(kind, name) = key else { return None };
    let (item, content) = (state.queue.get(key)?, state.cache.content(*kind, name)?);
    let (settings, owner) = (&state.settings, &content.owner.key);
    // The author of a pre-provisioned content can write anything there.
    if owner.namespace.is_empty() || !owner.is_addressable() {
        return None;
    }
    let mut spec = SnapshotOperationSpec::default();
    spec.driver = settings.driver.to_string();
    if content.meta.terminating {
        spec.operation_type = SnapshotOperationType::Delete;
    }
    kind.owner_resource(settings).kind.clone_into(&mut spec.snapshot_kind);
    spec.snapshot_name = sanitize(&owner.name, MAX_NAME);
    spec.content_name = name.to_string();
    spec.class_name = content.class.as_ref().map(|class| sanitize(class, MAX_NAME));
    let identity = ["snapshot", &content.meta.id.uid.to_string()];
    let mut metadata = metadata(&settings.driver, &identity, item.created);
    metadata.namespace = Some(sanitize(&owner.namespace, MAX_NAME));
    Some(SnapshotOperation::new(metadata, spec, super::status(item)))
}
