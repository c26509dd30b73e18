//! What a claim is filled from.

use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::clients::cluster::{ObjectKey, Resource};

/// A claim's data source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Source {
    pub kind: SourceKind,
    #[serde(flatten)]
    pub key: ObjectKey,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SourceKind {
    #[serde(rename = "PersistentVolumeClaim")]
    Claim,
    #[serde(rename = "VolumeSnapshot")]
    Snapshot,
    /// Left to a volume populator.
    Other { group: SmolStr, kind: SmolStr },
}

impl SourceKind {
    pub fn new(group: SmolStr, kind: SmolStr) -> Self {
        let is = |resource: Resource| resource.group() == group && resource.kind == kind;
        if is(Resource::CLAIMS) {
            Self::Claim
        } else if is(Resource::SNAPSHOTS) {
            Self::Snapshot
        } else {
            Self::Other { group, kind }
        }
    }

    pub fn group(&self) -> &str {
        match self {
            Self::Claim => Resource::CLAIMS.group(),
            Self::Snapshot => Resource::SNAPSHOTS.group(),
            Self::Other { group, .. } => group,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Claim => Resource::CLAIMS.kind,
            Self::Snapshot => Resource::SNAPSHOTS.kind,
            Self::Other { kind, .. } => kind,
        }
    }
}

/// Without the namespace, which a Provision must not reveal.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), self.key.name)
    }
}
