//! Carries rows from the controller to the API that serves them.
//!
//! ```text
//! controller -> Outbox -+-> Reporter -> kube-apiserver -> Hub (elsewhere) -> stores
//!                       +-> Hub (in this process) -> stores
//! ```
//!
//! The controller only ever writes to its outbox, so nothing here can hold it up.

mod hub;
mod kind;
mod outbox;
mod report;
mod reporter;
#[cfg(test)]
mod tests;

pub use hub::{ApiScope, Hub};
pub use outbox::Outbox;
pub use reporter::Reporter;
