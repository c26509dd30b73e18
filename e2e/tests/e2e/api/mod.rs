//! The live API.
//!
//! What a user sees is tested against the binary. Where a test must choose the rows, the limits
//! or the leader, it embeds the server instead; kube-apiserver is the real one in both.

mod access;
mod browser;
mod certificates;
mod clients;
mod cluster;
pub mod direct;
mod embedded;
mod events;
mod kubectl;
mod limits;
pub mod live;
mod operations;
mod pending;
mod protocol;
mod reference;
mod standby;
mod websocket;
