//! The interface between the controller, which makes rows, and the store that serves them.

use std::sync::Arc;

use crate::{CSIStorageCapacity, Provision, TopologySegment, VolumeOperation, WorkQueue};

/// Receives the rows of one kind.
///
/// A sink starts closed. While it is closed, readers are told to retry or are sent to the
/// leader, and `put` and `remove` do nothing. No method may wait on a reader.
pub trait RowSink<T>: Send + Sync {
    /// Starts serving exactly `rows`. `epoch` comes from the cluster and is greater than that of
    /// any earlier leader, so resource versions built on it never go backwards.
    fn open(&self, epoch: u64, rows: Vec<T>);
    /// Adds or replaces a row. A row equal to the present one changes nothing.
    fn put(&self, row: T);
    /// Removes a row, if it exists. `namespace` is `None` for a cluster-scoped kind.
    fn remove(&self, namespace: Option<&str>, name: &str);
    /// Stops serving, drops the rows and ends the watches.
    fn close(&self);
}

/// One sink for each served kind.
#[derive(Clone)]
pub struct Sinks {
    /// Rows of `csistoragecapacities`.
    pub capacities: Arc<dyn RowSink<CSIStorageCapacity>>,
    /// Rows of `provisions`.
    pub provisions: Arc<dyn RowSink<Provision>>,
    /// Rows of `volumeoperations`.
    pub operations: Arc<dyn RowSink<VolumeOperation>>,
    /// Rows of `topologysegments`.
    pub segments: Arc<dyn RowSink<TopologySegment>>,
    /// Rows of `workqueues`.
    pub queues: Arc<dyn RowSink<WorkQueue>>,
}
