//! The live API.
//!
//! What a user sees is tested against the binary. Where a test must choose the rows, the limits
//! or the leader, it embeds the server instead; kube-apiserver is the real one in both.

mod access;
mod certificates;
mod direct;
mod embedded;
mod kubectl;
mod limits;
mod live;
mod operations;
mod protocol;
mod reference;
mod standby;
