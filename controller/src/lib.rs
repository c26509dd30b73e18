//! Chandler's provisioner, attacher, resizer and capacity tracker.

pub mod config;
