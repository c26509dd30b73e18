//! Talks to kube-apiserver: bounded requests, and watches that decode into the caller's types.
//!
//! This sits on [`kube::Client`] rather than on `kube::Api` and `kube::runtime`, which decode
//! whole objects. Here a reply is read straight into the few fields that its caller needs.

mod api;
mod error;
mod event;
mod frames;
mod object;
pub mod protobuf;
mod receiver;
mod reply;
mod request;
mod resource;
mod throttle;
mod version;
mod watch;

#[cfg(test)]
mod tests;

pub use api::Api;
pub use error::{ApiError, ErrorKind};
pub use event::NewEvent;
pub use object::{ObjectId, ObjectKey, Uid};
pub use receiver::{Event, Listed};
pub use request::{Patch, Query};
pub use resource::{GROUPS_V1BETA1, GroupVersion, Resource};
pub use version::Version;
pub use watch::{Need, Watch};
