//! Serves SnapshotOperations under the names of their snapshots.
//!
//! The hub does not watch snapshots, so it cannot tell whose a name is. The first row keeps the
//! name, and another driver's or node's gets a suffix. So no reporter can replace another's row.

use chandler_crds::{SOURCE_ANNOTATION, SnapshotOperation};
use k8s_openapi::jiff::Timestamp;

use super::instances::{Edit, InstanceId};
use super::merger::{Merger, mark_operation_silent};
use crate::clients::cluster::ObjectKey;
use crate::live::kind::Row;
use crate::model::row_metadata::cluster_name;

impl Merger {
    pub(super) fn edit_snapshot(&self, id: &InstanceId, key: &ObjectKey, edit: Edit) {
        let store = &self.stores.snapshots;
        let Some((name, shown)) = self.place(id, key) else { return };
        match (edit, shown) {
            (Edit::Put(mut row, figure, _), _) => {
                row.metadata_mut().name = Some(name);
                row.set_figure(&figure);
                self.stores.put(row);
            }
            (Edit::Move(figure), Some(row)) => {
                let mut row = Row::Snapshot(Box::new(row));
                row.set_figure(&figure);
                self.stores.put(row);
            }
            (Edit::Remove, Some(_)) => store.remove(Some(&key.namespace), &name),
            (Edit::Move(_) | Edit::Remove, None) => {}
        }
    }

    pub(super) fn silence_snapshot(&self, id: &InstanceId, key: &ObjectKey, since: Timestamp) {
        if let Some((_, Some(mut row))) = self.place(id, key) {
            mark_operation_silent(&mut row.status, id, since);
            self.stores.snapshots.put(row);
        }
    }

    /// The name that an instance's row has or would get, and the row if it is there. `None` if
    /// others have both of its names.
    fn place(
        &self,
        id: &InstanceId,
        key: &ObjectKey,
    ) -> Option<(String, Option<SnapshotOperation>)> {
        let source = id.source();
        let suffixed = cluster_name(&id.driver, &key.name, &["reported", &source, &key.name]);
        let mut free = None;
        for name in [key.name.to_string(), suffixed] {
            match self.stores.snapshots.get(Some(&key.namespace), &name) {
                Some(row) if row.spec.driver == id.driver && source_of(&row) == source => {
                    return Some((name, Some(row)));
                }
                Some(_) => {}
                None => free = free.or(Some((name, None))),
            }
        }
        free
    }
}

fn source_of(row: &SnapshotOperation) -> &str {
    let source = row.metadata.annotations.as_ref().and_then(|all| all.get(SOURCE_ANNOTATION));
    source.map_or("controller", String::as_str)
}
