//! The segments of all nodes, for each set of keys that the driver registers.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, OnceLock};

use super::{Keys, Labels, Segment};

/// Follows Nodes and CSINodes, so that no claim has to scan them.
///
/// A node counts as soon as it has the labels, whether or not the driver runs on it.
#[derive(Debug, Default)]
pub struct TopologyIndex(BTreeMap<Keys, Aggregate>);

#[derive(Debug, Default)]
struct Aggregate {
    /// How many CSINodes register these keys.
    registrations: usize,
    /// How many nodes each segment has.
    nodes: BTreeMap<Segment, usize>,
    /// The keys of `nodes`, built on demand and shared by all requests until they change.
    sorted: OnceLock<Arc<[Segment]>>,
}

impl TopologyIndex {
    /// The keys that most nodes register.
    pub fn usual_keys(&self) -> Option<&Keys> {
        self.0.iter().max_by_key(|(_, aggregate)| aggregate.registrations).map(|(keys, _)| keys)
    }

    /// The sorted segments over `keys`.
    pub fn segments(&self, keys: &Keys) -> Arc<[Segment]> {
        let sorted = |aggregate: &Aggregate| {
            aggregate.sorted.get_or_init(|| aggregate.nodes.keys().cloned().collect()).clone()
        };
        self.0.get(keys).map(sorted).unwrap_or_default()
    }

    /// Records a change of one node's labels. Returns whether a segment came or went.
    pub fn relabel(&mut self, old: Option<&Labels>, new: Option<&Labels>) -> bool {
        let mut changed = false;
        for (keys, aggregate) in &mut self.0 {
            // Adding first keeps a segment that only this node is in from flickering.
            changed |= new.is_some_and(|labels| aggregate.add(keys, labels));
            changed |= old.is_some_and(|labels| aggregate.remove(keys, labels));
        }
        changed
    }

    /// Records a change of one CSINode's keys. Only a set of keys never seen before reads `nodes`.
    /// Returns whether a set of keys came or went.
    pub fn register<'a>(
        &mut self,
        old: Option<&Keys>,
        new: Option<&Keys>,
        nodes: impl Iterator<Item = &'a Labels>,
    ) -> bool {
        let mut changed = false;
        if let Some(keys) = new.filter(|keys| !keys.is_empty()) {
            let aggregate = self.0.entry(keys.clone()).or_default();
            aggregate.registrations += 1;
            if aggregate.registrations == 1 {
                changed = true;
                for labels in nodes {
                    aggregate.add(keys, labels);
                }
            }
        }
        if let Some(Entry::Occupied(mut entry)) = old.map(|keys| self.0.entry(keys.clone())) {
            entry.get_mut().registrations -= 1;
            if entry.get().registrations == 0 {
                changed = true;
                entry.remove();
            }
        }
        changed
    }
}

impl Aggregate {
    fn add(&mut self, keys: &Keys, labels: &Labels) -> bool {
        let Ok(segment) = labels.project(keys) else { return false };
        let count = self.nodes.entry(segment).or_default();
        *count += 1;
        let is_new = *count == 1;
        if is_new {
            self.sorted.take();
        }
        is_new
    }

    fn remove(&mut self, keys: &Keys, labels: &Labels) -> bool {
        let Ok(Entry::Occupied(mut entry)) =
            labels.project(keys).map(|segment| self.nodes.entry(segment))
        else {
            return false;
        };
        *entry.get_mut() -= 1;
        let is_gone = *entry.get() == 0;
        if is_gone {
            entry.remove();
            self.sorted.take();
        }
        is_gone
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_order_of_events_gives_what_a_scan_would(events in prop::collection::vec((0u8..4, any::<bool>(), prop::option::of(0u8..3)), 0..40)) {
            let keys: Keys = ["zone".into()].into();
            let mut index = TopologyIndex::default();
            let (mut nodes, mut registered) = (BTreeMap::new(), BTreeSet::new());
            for (node, is_registration, zone) in events {
                if is_registration {
                    let was = if zone.is_some() { !registered.insert(node) } else { registered.remove(&node) };
                    index.register(was.then_some(&keys), zone.map(|_| &keys), nodes.values());
                } else {
                    let new = zone.map(|zone| Labels::from_iter([("zone", zone.to_string())]));
                    let old = match new.clone() { Some(new) => nodes.insert(node, new), None => nodes.remove(&node) };
                    index.relabel(old.as_ref(), new.as_ref());
                }
                let scanned: BTreeSet<_> = nodes.values().filter(|_| !registered.is_empty()).cloned().collect();
                prop_assert_eq!(index.segments(&keys).to_vec(), Vec::from_iter(scanned));
            }
        }
    }
}
