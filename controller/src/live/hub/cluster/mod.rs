//! What the hub knows of the cluster: just enough, of every driver, to explain an unbound claim,
//! and to tell which volumes of per-node drivers have lost their node.
//!
//! The controller's cache does not serve for this. Its records depend on a driver, and a hub has
//! none or cannot wait for one.

mod records;
mod volume;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use smol_str::SmolStr;

pub use self::records::{
    Claim, ClaimWarning, Class, CsiDriver, CsiNode, NativeCapacity, Node, Pod, shared_labels,
};
pub use self::volume::{LocalVolume, Site, UnboundVolume, Volume};
use crate::cache::Index;
use crate::cache::topology::Segment;
use crate::clients::cluster::{Event, Listed, ObjectKey, Query, Resource};

/// The compact form of one kind of object.
pub trait Observed: PartialEq + Sized + Send + Sync + 'static {
    type Wire: Wire;

    fn query() -> Query;
    /// `None` for an object that is of no use here.
    fn fold(wire: Self::Wire) -> Option<Self>;
    fn table(cluster: &mut Cluster) -> &mut Table<Self>;
    /// Adds the record to the indexes, or takes it out.
    fn index(&self, _key: &ObjectKey, _indexes: &mut Indexes, _is_present: bool) {}
}

/// The fields that are read from kube-apiserver. They must also be in `proto/kubernetes.proto`.
pub trait Wire: DeserializeOwned + Listed + Send {
    fn key(&self) -> ObjectKey;
}

/// How far a watch has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Filling,
    Filled,
    Denied,
}

/// A record before and after an event.
pub struct Delta<R> {
    pub key: ObjectKey,
    pub old: Option<Arc<R>>,
    pub new: Option<Arc<R>>,
}

impl<R> Delta<R> {
    pub fn sides(&self) -> impl Iterator<Item = &R> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }
}

pub struct Table<R> {
    /// Each record, and the list that last had it.
    records: BTreeMap<ObjectKey, (Arc<R>, u32)>,
    list: u32,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self { records: BTreeMap::new(), list: 0 }
    }
}

impl<R> Table<R> {
    pub fn get(&self, key: &ObjectKey) -> Option<&R> {
        self.records.get(key).map(|(record, _)| &**record)
    }

    pub fn named(&self, name: &SmolStr) -> Option<&R> {
        self.get(&ObjectKey::cluster(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectKey, &R)> {
        self.records.iter().map(|(key, (record, _))| (key, &**record))
    }
}

#[derive(Default)]
pub struct Cluster {
    /// Those that are not bound.
    pub claims: Table<Claim>,
    pub classes: Table<Class>,
    pub csi_drivers: Table<CsiDriver>,
    pub csi_nodes: Table<CsiNode>,
    pub capacities: Table<NativeCapacity>,
    pub nodes: Table<Node>,
    /// Pending ones that use claims.
    pub pods: Table<Pod>,
    pub volumes: Table<Volume>,
    pub warnings: Table<ClaimWarning>,
    pub indexes: Indexes,
    /// Of each resource that is being watched.
    pub coverage: BTreeMap<Resource, Coverage>,
}

#[derive(Default)]
pub struct Indexes {
    /// A claim with no class is under the empty name.
    pub claims_by_class: Index<SmolStr, ObjectKey>,
    pub capacities_by_labels: Index<Segment, ObjectKey>,
    pub nodes_by_driver: Index<SmolStr, SmolStr>,
    pub pods_by_claim: Index<ObjectKey, SmolStr>,
    /// The PVs that no claim has reserved, by class, size and name.
    pub free_volumes: BTreeSet<(SmolStr, i64, SmolStr)>,
    pub volumes_by_claim: Index<ObjectKey, SmolStr>,
    pub volumes_by_site: Index<Site, SmolStr>,
    pub warnings_by_claim: Index<ObjectKey, ObjectKey>,
}

impl Cluster {
    /// Whether the absence of a record means the absence of the object.
    pub fn knows(&self, resource: Resource) -> bool {
        self.coverage.get(&resource) == Some(&Coverage::Filled)
    }

    pub fn is_filling(&self) -> bool {
        self.coverage.values().any(|coverage| *coverage == Coverage::Filling)
    }

    /// The claim's provisioner. kube-controller-manager's word counts where the class is missing,
    /// or names an in-tree plugin that it has translated.
    pub fn driver_of<'a>(&'a self, claim: &'a Claim) -> Option<&'a SmolStr> {
        let class = claim.class.as_ref().and_then(|name| self.classes.named(name));
        match (class, &claim.provisioner) {
            (Some(class), Some(handed_to)) if class.is_in_tree() => Some(handed_to),
            (Some(class), _) => Some(&class.provisioner),
            (None, handed_to) => handed_to.as_ref(),
        }
    }

    /// Whether a CSIDriver or a node names the driver.
    pub fn has_driver(&self, driver: &SmolStr) -> bool {
        self.csi_drivers.named(driver).is_some() || self.indexes.nodes_by_driver.contains(driver)
    }

    /// The name of an Available PV that the claim could bind, on some node.
    pub fn matching_volume(&self, claim: &Claim) -> Option<&SmolStr> {
        let class = claim.class.clone().unwrap_or_default();
        let large_enough =
            self.indexes.free_volumes.range((class.clone(), claim.request?, SmolStr::default())..);
        let mut names = large_enough.take_while(|entry| entry.0 == class).map(|(.., name)| name);
        names.find(|name| self.unbound_volume(name).is_some_and(|volume| volume.suits(claim)))
    }

    pub fn unbound_volume(&self, name: &SmolStr) -> Option<&UnboundVolume> {
        self.volumes.named(name)?.unbound()
    }

    pub fn ingest<R: Observed>(&mut self, event: Event<R::Wire>) -> Vec<Delta<R>> {
        let (resource, table) = (R::query().resource, R::table(self));
        match event {
            Event::Put(wire) => Vec::from_iter(self.set(wire.key(), R::fold(wire))),
            Event::Deleted(wire) => Vec::from_iter(self.set(wire.key(), None)),
            Event::Listing => {
                table.list = table.list.wrapping_add(1);
                Vec::new()
            }
            Event::Listed => {
                let missed = table.records.iter().filter(|(_, (_, list))| *list != table.list);
                let missed: Vec<_> = missed.map(|(key, _)| key.clone()).collect();
                self.coverage.insert(resource, Coverage::Filled);
                missed.into_iter().filter_map(|key| self.set(key, None)).collect()
            }
            Event::Following => Vec::new(),
            // What can no longer be followed would go stale.
            Event::Denied => {
                let all: Vec<_> = table.records.keys().cloned().collect();
                self.coverage.insert(resource, Coverage::Denied);
                all.into_iter().filter_map(|key| self.set(key, None)).collect()
            }
        }
    }

    fn set<R: Observed>(&mut self, key: ObjectKey, new: Option<R>) -> Option<Delta<R>> {
        let (table, new) = (R::table(self), new.map(Arc::new));
        let old = match &new {
            Some(record) => table.records.insert(key.clone(), (record.clone(), table.list)),
            None => table.records.remove(&key),
        };
        let old = old.map(|(record, _)| record);
        if old == new {
            return None;
        }
        for (side, is_present) in [(&old, false), (&new, true)] {
            if let Some(record) = side {
                record.index(&key, &mut self.indexes, is_present);
            }
        }
        Some(Delta { key, old, new })
    }
}
