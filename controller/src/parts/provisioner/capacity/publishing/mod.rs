//! Writes the native CSIStorageCapacity objects, and shows the pools.

pub mod owner;
pub mod pools;
pub mod publish;
pub mod templates;
