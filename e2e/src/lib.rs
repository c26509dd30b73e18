//! A real control plane, a test CSI driver, and the tests that run Chandler between them.
//!
//! A test runs in a [`Bed`](bed::Bed): its share of a [`Cluster`](cluster::Cluster), in which it
//! starts the [test driver](driver) and Chandler's real binary. `docs/testing.md` has an example.

pub mod bed;
pub mod browser;
pub mod burst;
pub mod cluster;
pub mod deploy;
pub mod driver;
pub mod extender;
pub mod histories;
pub mod in_tree;
pub mod keeper;
pub mod kind;
pub mod metrics;
pub mod object;
pub mod pair;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod rest;
pub mod rights;
pub mod tools;
pub mod wait;

/// What nearly every test needs.
pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};

    pub use crate::bed::{Account, Bed, Launch, Replica, RunningDriver};
    pub use crate::cluster::{Cluster, ClusterOptions};
    pub use crate::driver::{Capability, Code, Fault, GIB, Method, Pool};
    pub use crate::kind::*;
    pub use crate::object::Object;
    pub use crate::process::Signal;
    pub use crate::proxy::Proxy;
    pub use crate::rights::{Rights, Sidecar};
    pub use crate::tools;
    pub use crate::wait::{eventually, eventually_within, stays, wait};
}
