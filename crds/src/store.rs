//! The interface between what merges the rows of many instances and the store that serves them.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::{Live, Packed, Served};

/// A kind whose rows can be rebuilt from their JSON and one moving figure. Such a row can travel in
/// a report, and a store need not keep it in both forms.
pub trait Portable: Served + DeserializeOwned {
    /// The row's [`Live`] value, as a number.
    fn figure(&self) -> Live<i64> {
        Live::default()
    }

    /// Undoes [`Self::figure`].
    fn set_figure(&mut self, _figure: &Live<i64>) {}
}

/// Holds the rows of one kind. It starts hidden: it takes rows, but readers are told to retry or
/// are sent to the leader. No method may wait on a reader.
pub trait RowStore<T>: Send + Sync {
    /// Adds or replaces a row. One that differs only in its moving figure causes no watch event.
    fn put(&self, row: T);
    /// The same, for a caller that keeps the row's JSON, which the store may then share.
    fn put_packed(&self, mut row: T, _json: Packed, figure: Live<i64>)
    where
        T: Portable,
    {
        row.set_figure(&figure);
        self.put(row);
    }
    /// Removes a row, if it exists. `namespace` is `None` for a cluster-scoped kind.
    fn remove(&self, namespace: Option<&str>, name: &str);
    /// The row as it was last put.
    fn get(&self, namespace: Option<&str>, name: &str) -> Option<T>;
    /// Starts answering readers, unless it does already. `epoch` is as for [`crate::RowSink::open`].
    fn show(&self, epoch: u64);
    /// Stops answering and ends the watches. The rows stay.
    fn hide(&self);
    /// Sets the `Warning` headers of every reply, which say what is missing.
    fn warn(&self, warnings: &[String]);
}

/// What makes a [`RowStore`] for each kind.
pub trait StoreSource {
    /// Serves the kind `T` from the returned store.
    fn store<T: Portable>(&mut self) -> Arc<dyn RowStore<T>>;
}
