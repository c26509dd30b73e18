//! Writes the native CSIStorageCapacity objects.

pub mod owner;
pub mod publish;
