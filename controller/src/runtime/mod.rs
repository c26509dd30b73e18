//! Runs the controller: start-up, watches, leading, workers and rows.
//!
//! Start reading at `controller`. This is the only layer that lists the parts, in `parts`.

mod controller;
mod handle;
mod health;
pub mod lead;
pub mod parts;
mod rows;
mod startup;
mod status;
pub mod triggers;
mod watches;
mod worker;

pub use controller::{Controller, Error};
pub use handle::Handle;
