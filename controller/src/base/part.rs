//! The list of the parts.

use std::fmt;

use super::config::{self, Config, PartConfig, SnapshotterConfig};

/// One of the sidecars that Chandler stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Part {
    /// Creates and deletes volumes, and tracks capacity.
    Provisioner,
    /// Publishes volumes to nodes.
    Attacher,
    /// Expands and modifies volumes.
    Resizer,
    /// Creates and deletes snapshots.
    Snapshotter,
}

impl Part {
    /// Every part, in the order in which their Leases are taken.
    pub const ALL: [Self; 4] =
        [Self::Provisioner, Self::Attacher, Self::Resizer, Self::Snapshotter];

    /// The name that `--controllers` takes.
    pub fn as_str(self) -> &'static str {
        self.in_config().map_or("snapshotter", config::Part::as_str)
    }

    /// The same part as [`Config`] names it. The snapshotter has a [`SnapshotterConfig`] instead.
    pub fn in_config(self) -> Option<config::Part> {
        match self {
            Self::Provisioner => Some(config::Part::Provisioner),
            Self::Attacher => Some(config::Part::Attacher),
            Self::Resizer => Some(config::Part::Resizer),
            Self::Snapshotter => None,
        }
    }
}

impl From<config::Part> for Part {
    fn from(part: config::Part) -> Self {
        match part {
            config::Part::Provisioner => Self::Provisioner,
            config::Part::Attacher => Self::Attacher,
            config::Part::Resizer => Self::Resizer,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The parts that are set to run, in order, each with the settings that all parts have.
pub fn configured<'a>(
    config: &'a Config,
    snapshotter: Option<&'a SnapshotterConfig>,
) -> impl Iterator<Item = (Part, &'a PartConfig)> + Clone {
    let parts = config.parts.iter().map(|&part| (Part::from(part), config.part(part)));
    parts.chain(snapshotter.map(|snapshotter| (Part::Snapshotter, &snapshotter.common)))
}
