//! When GetCapacity is called, and what its answers do to the ledger.

pub mod polls;
pub mod schedule;
