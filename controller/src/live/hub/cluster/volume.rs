//! The hub's records of PVs.

use std::collections::BTreeMap;

use kube::core::SelectorExt;
use smol_str::SmolStr;

use super::records::name;
use super::wire::{WireVolume, WireVolumeSpec};
use super::{Claim, Cluster, Indexes, Observed, Table};
use crate::cache::topology::Segment;
use crate::cache::{AccessMode, VolumeMode};
use crate::clients::cluster::{ObjectId, ObjectKey, Query, Resource};

/// The hub keeps no other PV.
#[derive(Debug, PartialEq)]
pub enum Volume {
    Unbound(Box<UnboundVolume>),
    Local(LocalVolume),
}

/// A PV that is yet to be bound.
#[derive(Debug, PartialEq)]
pub struct UnboundVolume {
    pub class: SmolStr,
    pub size: i64,
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub attributes_class: SmolStr,
    pub labels: BTreeMap<String, String>,
    pub reserved_for: Option<ObjectId>,
}

/// A PV that a per-node provisioner made, and that is or was bound.
#[derive(Debug, PartialEq)]
pub struct LocalVolume {
    pub site: Site,
    pub class: SmolStr,
    pub size: i64,
    pub claim: ObjectId,
    pub is_bound: bool,
}

/// One segment of one driver.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub labels: Segment,
    pub driver: SmolStr,
}

impl Volume {
    pub fn unbound(&self) -> Option<&UnboundVolume> {
        if let Self::Unbound(volume) = self { Some(volume) } else { None }
    }

    pub fn local(&self) -> Option<&LocalVolume> {
        if let Self::Local(volume) = self { Some(volume) } else { None }
    }
}

impl UnboundVolume {
    /// The binder's conditions other than class and size.
    pub fn suits(&self, claim: &Claim) -> bool {
        self.volume_mode == claim.volume_mode
            && self.attributes_class == claim.attributes_class
            && claim.access_modes.iter().all(|mode| self.access_modes.contains(mode))
            && claim.selector.as_ref().is_none_or(|selector| selector.matches(&self.labels))
    }
}

impl Observed for Volume {
    type Wire = WireVolume;

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.volumes
    }

    fn query() -> Query {
        Query::all(Resource::VOLUMES)
    }

    fn fold(WireVolume { metadata, spec, status }: WireVolume) -> Option<Self> {
        let class =
            name(metadata.annotations.beta_class.as_ref().unwrap_or(&spec.storage_class_name));
        let size = spec.capacity.bytes().unwrap_or(0);
        if !matches!(status.phase.as_str(), "" | "Pending" | "Available") {
            let (site, is_bound) = (per_node_site(&spec)?, status.phase == "Bound");
            let claim = spec.claim_ref?;
            return Some(Self::Local(LocalVolume { site, class, size, claim, is_bound }));
        }
        if metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self::Unbound(Box::new(UnboundVolume {
            class,
            size,
            access_modes: spec.access_modes,
            volume_mode: spec.volume_mode,
            attributes_class: spec.volume_attributes_class_name,
            labels: metadata.labels,
            reserved_for: spec.claim_ref,
        })))
    }

    fn index(&self, key: &ObjectKey, indexes: &mut Indexes, is_present: bool) {
        let name = key.name.clone();
        let volume = match self {
            Self::Unbound(volume) => volume,
            Self::Local(volume) => {
                return indexes.volumes_by_site.set(volume.site.clone(), name, is_present);
            }
        };
        if let Some(claim) = &volume.reserved_for {
            indexes.volumes_by_claim.set(claim.key.clone(), name, is_present);
        } else if is_present {
            indexes.free_volumes.insert((volume.class.clone(), volume.size, name));
        } else {
            indexes.free_volumes.remove(&(volume.class.clone(), volume.size, name));
        }
    }
}

/// The one segment of a PV that a per-node provisioner made. Ours and Go's both sign a PV with
/// `<time>-<number>-<driver>`, and add `-<node>` in that mode.
fn per_node_site(spec: &WireVolumeSpec) -> Option<Site> {
    let csi = spec.csi.as_ref()?;
    let signer = csi.volume_attributes.identity.splitn(3, '-').nth(2)?;
    let _node = signer.strip_prefix(csi.driver.as_str())?.strip_prefix('-')?;
    let mut segments = spec.node_affinity.required.segments();
    match (segments.next(), segments.next()) {
        (Some(labels), None) => Some(Site { labels, driver: name(&csi.driver) }),
        _ => None,
    }
}
