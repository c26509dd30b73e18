//! Shows the native capacity objects of the classes and segments that no instance reports.

use std::collections::BTreeMap;

use chandler_crds::{
    CSIStorageCapacity, CapacityState, CapacityStatus, Live, SOURCE_ANNOTATION, quantity,
};
use kube::core::{Selector, SelectorExt};
use smol_str::SmolStr;

use super::cluster::{Cluster, Delta, NativeCapacity, Node};
use super::merger::Merger;
use super::offers::{Offer, Source};
use crate::cache::topology::{Keys, Segment};
use crate::clients::cluster::ObjectKey;
use crate::model::capacity::publishing::rows::selector;
use crate::model::row_metadata::{cluster_name, metadata};

/// How many nodes each segment has, for each set of keys that has been asked about.
#[derive(Default)]
pub struct NodeCounts(BTreeMap<Keys, BTreeMap<Segment, u32>>);

impl NodeCounts {
    pub fn of(&mut self, segment: &Segment, cluster: &Cluster) -> u32 {
        let counts = self.0.entry(segment.keys().cloned().collect()).or_insert_with_key(|keys| {
            let mut counts = BTreeMap::new();
            for segment in
                cluster.nodes.iter().filter_map(|(_, node)| node.labels.project(keys).ok())
            {
                *counts.entry(segment).or_default() += 1;
            }
            counts
        });
        counts.get(segment).copied().unwrap_or(0)
    }

    /// Returns the segments whose count has changed.
    fn follow(&mut self, delta: &Delta<Node>) -> Vec<Segment> {
        let mut changed = Vec::new();
        for (keys, counts) in &mut self.0 {
            let [old, new] =
                [&delta.old, &delta.new].map(|node| node.as_ref()?.labels.project(keys).ok());
            if old == new {
                continue;
            }
            if let Some(old) = &old
                && let Some(count) = counts.remove(old).filter(|count| *count > 1)
            {
                counts.insert(old.clone(), count - 1);
            }
            if let Some(new) = &new {
                *counts.entry(new.clone()).or_default() += 1;
            }
            changed.extend(old.into_iter().chain(new));
        }
        changed
    }
}

impl Merger {
    pub fn node_changed(&mut self, delta: &Delta<Node>) {
        for segment in self.node_counts.follow(delta) {
            self.refresh_natives_in(&segment);
            self.lost.outdate_in(&self.cluster, Some(&segment));
        }
    }

    pub fn refresh_natives_in(&mut self, segment: &Segment) {
        let keys: Vec<_> =
            self.cluster.indexes.capacities_by_labels.get(segment).cloned().collect();
        keys.iter().for_each(|key| self.refresh_native(key));
    }

    pub fn hide_native(&mut self, key: &ObjectKey, object: &NativeCapacity) {
        self.hide_row(&row_name(key, object));
    }

    fn hide_row(&mut self, name: &SmolStr) {
        self.stores.capacities.remove(None, name);
        self.set_offer(name, None);
    }

    /// Shows an object's row, unless an instance reports the same class and segment.
    pub fn refresh_native(&mut self, key: &ObjectKey) {
        let Some(object) = self.cluster.capacities.get(key) else { return };
        let name = row_name(key, object);
        if self.offers.is_reported(&object.class, &object.labels) {
            return self.hide_row(&name);
        }

        let class = self.cluster.classes.named(&object.class);
        let driver = object.driver.as_ref().or(class.map(|class| &class.provisioner));
        let driver = driver.map_or("", SmolStr::as_str);
        let mut metadata = metadata(driver, &["native", &name], object.created);
        metadata.name = Some(name.to_string());
        metadata.labels.get_or_insert_default().extend(object.labels.to_map());
        let source = format!("csistoragecapacity/{key}");
        metadata.annotations = Some([(SOURCE_ANNOTATION.to_owned(), source)].into());
        let node_count =
            match object.selector.as_deref().map(|whole| Selector::try_from(whole.clone())) {
                None => self.node_counts.of(&object.labels, &self.cluster),
                Some(whole) => {
                    let selects = |node: &Node| {
                        whole.as_ref().is_ok_and(|whole| whole.matches(&node.labels.to_map()))
                    };
                    let nodes = self.cluster.nodes.iter().filter(|(_, node)| selects(node));
                    nodes.count().try_into().unwrap_or(u32::MAX)
                }
            };
        let has_figure = object.capacity.is_some() || object.maximum.is_some();
        let row = CSIStorageCapacity {
            metadata,
            storage_class_name: object.class.to_string(),
            node_topology: object
                .selector
                .as_deref()
                .cloned()
                .unwrap_or_else(|| selector(&object.labels)),
            capacity: object.capacity.clone(),
            maximum_volume_size: object.maximum.clone(),
            status: CapacityStatus {
                driver: driver.to_owned(),
                reported: object.capacity.clone(),
                reserved: quantity::from_bytes(0),
                node_count,
                state: if has_figure { CapacityState::Fresh } else { CapacityState::Unknown },
                stale_since: None,
                last_error: None,
                polled: Live::default(),
            },
        };
        // The scheduler takes an object with no figure for a full one.
        let mut offer = Offer::of(&row, Source::Native);
        offer.room.get_or_insert_default();
        self.set_offer(&name, Some(offer));
        self.stores.capacities.put(row);
    }
}

fn row_name(key: &ObjectKey, object: &NativeCapacity) -> SmolStr {
    let values = object.labels.pairs().iter().map(|(_, value)| value.as_str());
    let hint = Vec::from_iter([object.class.as_str()].into_iter().chain(values)).join("-");
    cluster_name("", &hint, &["native", &key.namespace, &key.name]).into()
}
