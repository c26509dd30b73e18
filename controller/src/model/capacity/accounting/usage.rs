//! What this driver's PVs use, by the term of their node affinity, their class and their namespace.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use crate::cache::Volume;
use crate::cache::topology::Segment;
use crate::model::capacity::segments::Volumes;

#[derive(Debug, Default)]
pub struct Usage {
    /// By term, class and namespace. An empty name stands for no class, or for no claim.
    volumes: BTreeMap<(Segment, SmolStr, SmolStr), Volumes>,
    /// The lists of keys that terms have. A driver uses one or two.
    key_lists: BTreeSet<Vec<SmolStr>>,
    /// The terms whose volumes or segments have changed.
    pub changed: BTreeSet<Segment>,
}

impl Usage {
    /// Counts a PV in (`sign` 1) or out (-1).
    pub fn count(&mut self, term: &Segment, volume: &Volume, sign: i32) {
        let namespace = volume.claim.as_ref().map(|claim| claim.key.namespace.clone());
        let class = volume.class.clone().unwrap_or_default();
        let key = (term.clone(), class, namespace.unwrap_or_default());
        let volumes = self.volumes.entry(key.clone()).or_default();
        volumes.add(volume.capacity, sign);
        if volumes.count == 0 {
            self.volumes.remove(&key);
        }
        self.key_lists.insert(term.keys().cloned().collect());
        self.changed.insert(term.clone());
    }

    /// The class, the namespace and the sums of the volumes that have this term.
    pub fn of<'a>(
        &'a self,
        term: &'a Segment,
    ) -> impl Iterator<Item = (&'a SmolStr, &'a SmolStr, Volumes)> {
        self.volumes
            .range((term.clone(), SmolStr::default(), SmolStr::default())..)
            .take_while(move |((own, ..), _)| own == term)
            .map(|((_, class, namespace), volumes)| (class, namespace, *volumes))
    }

    pub fn has(&self, term: &Segment) -> bool {
        self.of(term).next().is_some()
    }

    /// The terms that a segment or a node with these labels meets, whether or not they are in use.
    /// A volume may name fewer keys than its segment has.
    pub fn terms_met_by(&self, labels: &Segment) -> Vec<Segment> {
        self.key_lists.iter().filter_map(|keys| labels.project(keys).ok()).collect()
    }
}
