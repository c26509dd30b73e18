//! Chandler's provisioner, attacher, resizer, snapshotter and capacity tracker.
//!
//! The modules are layers, and each imports only from those below it: `live`, `runtime`, `parts`,
//! `engine`, `model`, `cache`, `clients` and `base`. `docs/architecture.md` says what each one holds.

mod base;
mod cache;
mod clients;
mod engine;
mod live;
mod model;
mod parts;
mod runtime;
#[cfg(test)]
mod testing;

#[doc(hidden)]
pub use base::clock;
pub use base::config;
pub use base::in_tree;
pub use base::part::Part;
pub use cache::settings::DEFAULT_EVENT_REFRESH;
#[doc(hidden)]
pub use clients::cluster::protobuf;
pub use clients::driver;
#[doc(hidden)]
pub use clients::election;
pub use live::{ApiScope, Hub, Outbox, Reporter};
pub use parts::provisioner::{ExtenderError, ExtenderRequest, FilterReply, HostScore, OwnerError};
pub use runtime::{Controller, Error, Handle};
