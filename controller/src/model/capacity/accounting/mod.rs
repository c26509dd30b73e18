//! What is free: each class's account in each segment, and the promises that are charged to it.

pub mod account;
pub mod ledger;
pub mod promises;
pub mod usage;
