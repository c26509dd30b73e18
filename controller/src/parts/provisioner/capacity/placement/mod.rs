//! Says where a pod's claims fit: to their first request, to their rows and to the scheduler.

pub mod admission;
pub mod admit;
pub mod elsewhere;
pub mod extender;
pub mod follow;
pub mod outlook;
mod per_node;
pub mod verdict;
