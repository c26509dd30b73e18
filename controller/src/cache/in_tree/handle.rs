//! GCE's handles, in which an in-tree PV leaves the project open, and sometimes the zone.
//!
//! One disk can thus have two handles, which the guards against lost data must see as one.

use std::fmt;

use smol_str::{SmolStr, ToSmolStr};

use crate::base::in_tree::{InTreePlugin, gce_region};

pub(super) const UNSPECIFIED: &str = "UNSPECIFIED";

/// `projects/PROJECT/SCOPE/LOCATION/disks/NAME`. A node's ID has the same shape.
#[derive(Clone, Copy)]
pub(super) struct Disk<'a> {
    pub project: &'a str,
    /// `zones` or `regions`.
    pub scope: &'a str,
    pub location: &'a str,
    pub name: &'a str,
}

impl<'a> Disk<'a> {
    /// As lax as Kubernetes, which only counts the parts.
    pub fn parse(path: &'a str) -> Option<Self> {
        let mut parts = path.split('/').skip(1);
        let (project, scope, location) = (parts.next()?, parts.next()?, parts.next()?);
        Some(Self { project, scope, location, name: parts.nth(1)? })
    }

    /// Strict, since it meets the handles of every driver.
    fn recognise(handle: &'a str) -> Option<Self> {
        let has_shape =
            handle.starts_with("projects/") && handle.split('/').nth(4) == Some("disks");
        Self::parse(handle).filter(|_| has_shape && handle.split('/').count() == 6)
    }
}

impl fmt::Display for Disk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { project, scope, location, name } = self;
        write!(f, "projects/{project}/{scope}/{location}/disks/{name}")
    }
}

/// What all handles of a volume have in common.
pub fn key(handle: &str) -> &str {
    Disk::recognise(handle).map_or(handle, |disk| disk.name)
}

/// Whether two handles may name one volume.
pub fn may_be_same(a: &str, b: &str) -> bool {
    let agree = |a: &str, b: &str| a == b || a == UNSPECIFIED || b == UNSPECIFIED;
    match (Disk::recognise(a), Disk::recognise(b)) {
        (Some(a), Some(b)) => {
            a.name == b.name && agree(a.project, b.project) && agree(a.location, b.location)
        }
        _ => a == b,
    }
}

/// A translated handle as ListVolumes has it, with what it leaves open taken from the ID of a node
/// that the volume is attached to. `None` if either is malformed.
pub fn completed(plugin: InTreePlugin, handle: &SmolStr, node_id: &str) -> Option<SmolStr> {
    if plugin != InTreePlugin::GcePd {
        return Some(handle.clone());
    }
    let disk = Disk::parse(handle)?;
    if disk.project != UNSPECIFIED {
        return Some(handle.clone());
    }
    let node = Disk::parse(node_id)?;
    let location = match (disk.scope, disk.location) {
        ("zones", UNSPECIFIED) => node.location,
        ("regions", UNSPECIFIED) => gce_region(node.location)?,
        ("zones" | "regions", known) => known,
        _ => return None,
    };
    Some(Disk { project: node.project, location, ..disk }.to_smolstr())
}
