//! A Kubernetes aggregated API server for rows held in memory.
//!
//! It serves get, list and watch for any [`chandler_crds::Served`] type, and knows nothing of
//! where the rows come from. A request passes through these modules:
//!
//! ```text
//! connection -> handler -> request (parse) -> auth -+-> read -> store    the leader
//!    tls                                            +-> forward          a standby
//!                                                   +-> documents, health, mounted routes, reports
//! ```

mod auth;
mod body;
mod connection;
mod documents;
mod error_reporter;
mod forward;
mod handler;
mod health;
mod kind;
mod limiter;
mod limits;
mod metrics;
mod read;
mod request;
mod server;
mod status;
mod store;
#[cfg(test)]
mod testing;
mod tls;
mod upload;

pub use health::Check;
pub use limits::Limits;
pub use server::{Builder, Config, DEFAULT_SHUTDOWN_DELAY, Error, Server};
pub use store::Store;
pub use tls::{CertificateError, CertificateSource, ManagedCertificate};
