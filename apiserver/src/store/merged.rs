//! The [`RowStore`], which keeps its rows while it does not answer.

use std::marker::PhantomData;
use std::sync::Arc;

use chandler_crds::{Live, Packed, Portable, RowStore};
use http::HeaderValue;

use super::{Key, Row, State, UntypedStore, WatchCache, first_version};
use crate::kind::Kind;

const MAX_WARNING_CHARS: usize = 512;

pub(crate) struct MergedStore<T> {
    pub untyped: Arc<UntypedStore>,
    rows: PhantomData<fn(T)>,
}

impl<T: Portable> MergedStore<T> {
    pub fn new(group: &str) -> Self {
        let hidden = State::Hidden(WatchCache::new(0, Vec::new()));
        Self { untyped: UntypedStore::new(Kind::of::<T>(group), hidden), rows: PhantomData }
    }

    fn row(&self, key: &Key) -> Option<Arc<Row>> {
        Some(self.untyped.state.lock().cache()?.get(key)?.row)
    }

    fn insert(&self, encoded: Result<Row, serde_json::Error>) {
        let Some(row) = self.untyped.checked(encoded) else { return };
        if !self.row(row.key()).is_some_and(|present| present.absorb(&row)) {
            self.untyped.apply(row.key(), Some(row.clone()));
        }
    }
}

impl<T: Portable> RowStore<T> for MergedStore<T> {
    fn put(&self, mut row: T) {
        row.metadata_mut().resource_version = None;
        let json = self.untyped.pack(&row);
        self.insert(json.and_then(|json| {
            Row::portable::<T>(self.untyped.selectable(&row), json, row.figure())
        }));
    }

    fn put_packed(&self, mut row: T, json: Packed, figure: Live<i64>) {
        if row.metadata().resource_version.is_some() {
            // The JSON must have none.
            row.set_figure(&figure);
            return self.put(row);
        }
        self.insert(Row::portable::<T>(self.untyped.selectable(&row), json, figure));
    }

    fn remove(&self, namespace: Option<&str>, name: &str) {
        self.untyped.apply(&Key::new(namespace, name), None);
    }

    fn get(&self, namespace: Option<&str>, name: &str) -> Option<T> {
        self.row(&Key::new(namespace, name))?.decode()
    }

    fn show(&self, epoch: u64) {
        if !self.untyped.is_open() {
            self.untyped.replace(|state| match state {
                State::Hidden(cache) => {
                    let first = first_version(epoch, cache.version());
                    State::Open(cache.restarted_at(first))
                }
                other => other,
            });
        }
    }

    fn hide(&self) {
        if self.untyped.is_open() {
            self.untyped.replace(|state| match state {
                State::Open(cache) => State::Hidden(cache),
                other => other,
            });
        }
    }

    fn warn(&self, warnings: &[String]) {
        *self.untyped.warnings.lock() = warnings.iter().filter_map(|text| header(text)).collect();
    }
}

/// A `Warning` header as kube-apiserver writes them, which kubectl prints.
fn header(text: &str) -> Option<HeaderValue> {
    let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, '"' | '\\');
    let plain = text.chars().take(MAX_WARNING_CHARS).map(|c| if is_plain(c) { c } else { ' ' });
    format!("299 - \"{}\"", String::from_iter(plain)).try_into().ok()
}

#[cfg(test)]
mod tests {
    use chandler_crds::{Cell, Live, Packer, Phase, Provision};
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;

    fn queued(position: i64) -> Provision {
        let status = json!({
            "phase": Phase::Queued, "reason": "AwaitingWorker", "message": "", "attempts": 0,
            "since": "2026-01-01T00:00:00Z",
        });
        let mut row: Provision = serde_json::from_value(json!({
            "metadata": {"namespace": "a", "name": "data", "labels": {"k": "", "l": "v"}},
            "spec": {"driver": "d", "storageClassName": "c", "volumeName": ""},
            "status": status,
        }))
        .unwrap();
        row.set_figure(&Live::new(move || Some(position)));
        row
    }

    #[test]
    fn rows_outlast_hiding_and_versions_only_grow() {
        let store = MergedStore::new("g.example");
        let version = || store.untyped.read(|cache| cache.version()).ok();
        store.put(queued(1));
        assert_eq!(version(), None);
        store.show(7);
        let first = version().unwrap();
        store.show(8);
        assert_eq!(version(), Some(first));
        store.hide();
        store.show(7);
        assert!(version().unwrap() > first);
        assert_eq!(store.get(Some("a"), "data"), Some(queued(1)));
    }

    #[test]
    fn a_new_figure_shows_in_the_table_and_is_no_change() {
        let store = MergedStore::new("g.example");
        store.show(1);
        store.put(queued(9));
        let version = store.untyped.read(|cache| cache.version());
        store.put(queued(2));
        assert_eq!(store.untyped.read(|cache| cache.version()), version);
        let row = store.row(&Key::new(Some("a"), "data")).unwrap();
        assert!(row.table_cells(Timestamp::now()).contains(&Cell::from("#2")));
        let read = &row.selectable;
        assert_eq!(
            [read.label("k"), read.label("l"), read.label("v")],
            [Some(""), Some("v"), None]
        );
        assert_eq!([read.field("spec.selectedNode"), read.field("status.phase")], ["", "Queued"]);
    }

    #[test]
    fn a_packed_row_is_served_as_any_other() {
        let store = MergedStore::new("g.example");
        store.show(1);
        let put_packed = |row: Provision| {
            let json = Packer::default().pack(&serde_json::to_vec(&row).unwrap());
            let figure = row.figure();
            store.put_packed(row, json, figure);
        };
        put_packed(queued(9));
        let version = store.untyped.read(|cache| cache.version());
        store.put(queued(5));
        let mut versioned = queued(2);
        versioned.metadata.resource_version = Some("7".to_owned());
        put_packed(versioned);
        assert_eq!(store.untyped.read(|cache| cache.version()), version);
        let row = store.get(Some("a"), "data").unwrap();
        assert_eq!((row.figure().get(), row), (Some(2), queued(2)));
    }

    #[test]
    fn a_warning_cannot_leave_its_quotes() {
        assert_eq!(header("a\"b\\c\r\né").unwrap(), "299 - \"a b c   \"");
    }
}
