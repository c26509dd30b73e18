//! Topology: segments, the cluster's set of them, and what CreateVolume is offered.

mod index;
mod requirement;
mod segment;
mod spread;

pub use index::{NodeTopology, TopologyIndex};
pub use requirement::{NodeProblem, Requirement};
pub use segment::{Keys, Labels, Segment, cross_product};
pub use spread::first_choice;
