//! The segments of the nodes on which the driver has registered.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, OnceLock};

use smol_str::SmolStr;

use super::{Keys, Labels, Segment};

/// Follows Nodes and CSINodes, so that no claim has to scan them.
///
/// A node counts only under the keys that the driver has registered on it. Labels alone are not
/// enough: a volume made for a node that lacks the driver could never be mounted.
#[derive(Debug, Default)]
pub struct TopologyIndex {
    by_keys: BTreeMap<Keys, Aggregate>,
    /// The segments of all of `by_keys`, built on demand and shared until they change.
    all: OnceLock<Arc<[Segment]>>,
}

/// What a node's Node and CSINode say of it. Either may be missing.
#[derive(Clone, Copy, Debug)]
pub struct NodeTopology<'a> {
    pub labels: Option<&'a Labels>,
    pub keys: Option<&'a Keys>,
}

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
    /// The sorted segments of the nodes that register exactly `keys`.
    pub fn segments(&self, keys: &Keys) -> Arc<[Segment]> {
        let sorted = |aggregate: &Aggregate| {
            aggregate.sorted.get_or_init(|| aggregate.nodes.keys().cloned().collect()).clone()
        };
        self.by_keys.get(keys).map(sorted).unwrap_or_default()
    }

    /// The sorted segments of all registered nodes, whatever their keys.
    pub fn all_segments(&self) -> Arc<[Segment]> {
        let gather = || {
            let segments = self.by_keys.values().flat_map(|aggregate| aggregate.nodes.keys());
            let mut segments: Vec<_> = segments.cloned().collect();
            segments.sort_unstable();
            segments.into()
        };
        self.all.get_or_init(gather).clone()
    }

    /// A key of a class's `allowed` segments that the driver has registered on no node.
    /// `None` too while no node has any key, since the class is not at fault then.
    pub fn unregistered_key<'a>(&self, allowed: &'a [Segment]) -> Option<&'a SmolStr> {
        if self.by_keys.is_empty() {
            return None;
        }
        let mut used = allowed.iter().flat_map(Segment::keys);
        used.find(|key| !self.by_keys.keys().any(|registered| registered.contains(key)))
    }

    /// Records a change of one node. Returns whether a segment or a set of keys came or went.
    pub fn update(&mut self, old: NodeTopology, new: NodeTopology) -> bool {
        // Adding first keeps a segment that only this node is in from flickering.
        let added = self.add(new);
        let removed = self.remove(old);
        if added || removed {
            self.all.take();
        }
        added || removed
    }

    fn add(&mut self, node: NodeTopology) -> bool {
        let Some(keys) = node.keys.filter(|keys| !keys.is_empty()) else { return false };
        let aggregate = self.by_keys.entry(keys.clone()).or_default();
        aggregate.registrations += 1;
        let is_new_segment = node.labels.is_some_and(|labels| aggregate.add(keys, labels));
        is_new_segment || aggregate.registrations == 1
    }

    fn remove(&mut self, node: NodeTopology) -> bool {
        let Some(keys) = node.keys else { return false };
        let Some(aggregate) = self.by_keys.get_mut(keys) else { return false };
        aggregate.registrations -= 1;
        if aggregate.registrations == 0 {
            self.by_keys.remove(keys);
            return true;
        }
        node.labels.is_some_and(|labels| aggregate.remove(keys, labels))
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

    fn topology((labels, keys): &(Option<Labels>, Option<Keys>)) -> NodeTopology<'_> {
        NodeTopology { labels: labels.as_ref(), keys: keys.as_ref() }
    }

    #[test]
    fn a_key_is_unregistered_only_while_others_are_registered() {
        let allowed = [Segment::from_iter([("rack", "1"), ("zone", "a")])];
        let (mut index, absent) = (TopologyIndex::default(), (None, None));
        assert_eq!(index.unregistered_key(&allowed), None);
        for (key, unregistered) in [("zone", Some("rack")), ("rack", None)] {
            index.update(topology(&absent), topology(&(None, Some([key.into()].into()))));
            assert_eq!(index.unregistered_key(&allowed).map(SmolStr::as_str), unregistered);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn any_order_of_events_gives_what_a_scan_would(events in prop::collection::vec((0usize..4, any::<bool>(), prop::option::of(0usize..3)), 0..40)) {
            let key_sets: [Keys; 3] = [["zone".into()].into(), ["rack".into(), "zone".into()].into(), Keys::default()];
            let mut index = TopologyIndex::default();
            let mut nodes: [(Option<Labels>, Option<Keys>); 4] = Default::default();
            for (node, is_registration, choice) in events {
                let (old, before) = (nodes[node].clone(), index.all_segments());
                if is_registration {
                    nodes[node].1 = choice.map(|set| key_sets[set].clone());
                } else {
                    // The last zone has no racks.
                    let labels = |zone: usize| [("zone", zone), ("rack", node)].into_iter().take(if zone == 2 { 1 } else { 2 });
                    nodes[node].0 = choice.map(|zone| labels(zone).map(|(key, value)| (key, value.to_string())).collect());
                }
                let changed = index.update(topology(&old), topology(&nodes[node]));

                let segments = nodes.iter().filter_map(|(labels, keys)| labels.as_ref()?.project(keys.as_ref()?).ok());
                let scanned = Vec::from_iter(segments.filter(|segment| !segment.is_empty()).collect::<BTreeSet<_>>());
                prop_assert_eq!(&index.all_segments()[..], &scanned[..]);
                prop_assert!(changed || before[..] == scanned[..]);
                for keys in &key_sets {
                    let own = scanned.iter().filter(|segment| segment.keys().eq(keys.iter()));
                    prop_assert_eq!(index.segments(keys).to_vec(), Vec::from_iter(own.cloned()));
                }
            }
        }
    }
}
