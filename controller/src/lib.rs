//! Chandler's provisioner, attacher, resizer and capacity tracker.
//!
//! `engine` explains how an event becomes a driver call. The operations are `provision` (with its
//! `journal`), `reclaim`, `attach` and `resize`; each has a pure `plan` and a thin layer that acts.

mod attach;
mod attributes;
mod cache;
mod capability;
mod capacity;
pub mod clock;
mod cluster;
pub mod config;
mod controller;
mod digest;
pub mod driver;
pub mod election;
mod engine;
mod events;
mod handle;
mod health;
pub mod in_tree;
mod journal;
mod lead;
mod metrics;
mod names;
mod provision;
mod queue;
mod reclaim;
mod resize;
mod rows;
mod settings;
#[cfg(test)]
mod simulation;
mod startup;
#[cfg(test)]
mod testing;
mod topology;

pub use capacity::{ExtenderError, ExtenderRequest, FilterReply, HostScore, OwnerError};
pub use controller::{Controller, Error};
pub use handle::Handle;
pub use settings::DEFAULT_EVENT_REFRESH;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
