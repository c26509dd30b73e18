//! What depends on nothing else in the crate.

pub mod clock;
pub mod config;
pub mod digest;
pub mod in_tree;
pub mod names;
pub mod part;
