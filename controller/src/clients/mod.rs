//! Talks to kube-apiserver and to the driver, and holds the Leases.

pub mod cluster;
pub mod driver;
pub mod election;
pub mod term;
