//! A CSI driver for tests: as strict as real ones, and able to misbehave on request.
//!
//! It runs as its own process ([`serve`], or the `test-driver` binary) and keeps its volumes and a
//! record of its calls in two append-only files. Any number of processes may share those files, and
//! so one backend. A test's [`Driver`] handle reads them too, which works while the driver is down;
//! only [`Fault`]s, which live in one process's memory, travel over a control socket.

mod backend;
mod calls;
mod config;
mod control;
mod controller;
mod dispatch;
mod fault;
mod flags;
mod grpc;
mod handle;
mod log;
mod node;
mod registration;
mod server;
#[cfg(test)]
mod tests;

pub use backend::{Snapshot, Source, Volume};
pub use calls::{Call, Method, Outcome};
pub use config::{
    Capability, Config, DRIVER_NAME, Endpoint, GIB, NodeInfo, POOL_PARAMETER, Pool, Registration,
    Segment, VolumeIds, ZONE_KEY, zone,
};
pub use fault::{Fault, FaultId};
pub use flags::Flags;
pub use handle::Driver;
pub use server::serve;
pub use tonic::Code;
