//! The controller's data, with no I/O: the queue, the journal, capacity, and each part's memory.

pub mod attacher;
pub mod capacity;
pub mod journal;
pub mod provisioner;
pub mod queue;
pub mod resizer;
pub mod row_metadata;
pub mod snapshotter;
