//! The work of each Go sidecar. No part imports another.
//!
//! Each offers the same few functions, which `runtime::parts` describes and calls.

pub mod attacher;
pub mod provisioner;
pub mod resizer;
pub mod snapshotter;
