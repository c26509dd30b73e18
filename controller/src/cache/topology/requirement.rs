//! The topology that a CreateVolume request offers to the driver.

use std::sync::Arc;

use smol_str::SmolStr;

use super::Segment;

/// `requisite` is `segments`; `preferred` is the same list, rotated to begin at `first`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub segments: Arc<[Segment]>,
    pub first: usize,
}

/// Why a node has no segment.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NodeProblem {
    #[error("node {0} has no CSINode entry for the driver")]
    NotRegistered(SmolStr),
    #[error("the driver registered no topology keys on node {0}")]
    NoKeys(SmolStr),
    #[error("node {0} does not exist")]
    Missing(SmolStr),
    #[error("node {0} lacks the driver's topology label {1}")]
    NoLabel(SmolStr, SmolStr),
}

impl Requirement {
    pub fn preferred(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().cycle().skip(self.first).take(self.segments.len())
    }

    pub fn to_csi(&self) -> chandler_csi::TopologyRequirement {
        chandler_csi::TopologyRequirement {
            requisite: self.segments.iter().map(Segment::to_csi).collect(),
            preferred: self.preferred().map(Segment::to_csi).collect(),
        }
    }
}
