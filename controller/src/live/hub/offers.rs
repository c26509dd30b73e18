//! An index of the capacity rows, from which the hub explains claims and answers the extender.

use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::{CSIStorageCapacity, CapacityState, quantity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use smol_str::SmolStr;

use super::cluster::shared_labels;
use crate::cache::Index;
use crate::cache::topology::{Keys, Labels, Segment};

/// What one capacity row says.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub class: SmolStr,
    pub labels: Segment,
    pub source: Source,
    /// `None` unless the row is fresh.
    pub room: Option<Room>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The controller in this process, which answers the extender from its own ledger.
    Local,
    /// A central instance.
    Central,
    /// A per-node instance. Its word counts for its node alone, whatever the row's labels select.
    Node(SmolStr),
    Native,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub free: i64,
    /// The largest volume that fits.
    pub largest: i64,
}

/// What is known of a class in all segments together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outlook {
    /// It has no capacity row.
    Untracked,
    /// Some row is not fresh.
    Uncertain,
    /// The largest volume that fits anywhere.
    Largest(i64),
}

#[derive(Default)]
pub struct Offers {
    by_name: BTreeMap<SmolStr, Offer>,
    classes: BTreeMap<SmolStr, ClassOffers>,
}

/// The names of one class's rows.
#[derive(Default)]
struct ClassOffers {
    by_largest: BTreeSet<(i64, SmolStr)>,
    uncertain: usize,
    /// Those that are not native.
    by_labels: Index<Segment, SmolStr>,
    by_node: Index<SmolStr, SmolStr>,
    /// How many of a central instance's rows have each set of keys.
    central_keys: BTreeMap<Keys, usize>,
}

impl Offer {
    pub fn of(row: &CSIStorageCapacity, source: Source) -> Self {
        let bytes = |size: &Option<Quantity>| quantity::parse(&size.as_ref()?.0).ok();
        let (free, maximum) = (bytes(&row.capacity), bytes(&row.maximum_volume_size));
        // As for the scheduler, a maximum takes the place of the capacity.
        let room = maximum.or(free).map(|largest| Room { free: free.unwrap_or(largest), largest });
        Self {
            class: row.storage_class_name.as_str().into(),
            labels: row.node_topology.match_labels.as_ref().map(shared_labels).unwrap_or_default(),
            source,
            room: room.filter(|_| row.status.state == CapacityState::Fresh),
        }
    }
}

impl Offers {
    pub fn get(&self, name: &str) -> Option<&Offer> {
        self.by_name.get(name)
    }

    /// Sets or removes the offer of a row.
    pub fn set(&mut self, name: &SmolStr, offer: Option<Offer>) {
        if let Some(old) = self.by_name.remove(name) {
            self.index(name, &old, false);
        }
        if let Some(offer) = offer {
            self.index(name, &offer, true);
            self.by_name.insert(name.clone(), offer);
        }
    }

    pub fn outlook(&self, class: &str) -> Outlook {
        match self.classes.get(class).map(|offers| (offers.uncertain, offers.by_largest.last())) {
            None => Outlook::Untracked,
            Some((0, Some((largest, _)))) => Outlook::Largest(*largest),
            Some(_) => Outlook::Uncertain,
        }
    }

    /// Whether an instance has a row for this class and segment.
    pub fn is_reported(&self, class: &str, labels: &Segment) -> bool {
        self.classes.get(class).is_some_and(|offers| offers.by_labels.contains(labels))
    }

    /// What another process reports for a class on a node, if that is fresh.
    pub fn room_on(&self, class: &str, node: &SmolStr, labels: Option<&Labels>) -> Option<Room> {
        let offers = self.classes.get(class)?;
        if let Some(name) = offers.by_node.get(node).next() {
            return self.by_name.get(name)?.room;
        }
        let segments = offers.central_keys.keys().filter_map(|keys| labels?.project(keys).ok());
        let mut found = segments.flat_map(|segment| offers.by_labels.get(&segment));
        found
            .find_map(|name| {
                self.by_name.get(name).filter(|offer| offer.source == Source::Central)
            })?
            .room
    }

    fn index(&mut self, name: &SmolStr, offer: &Offer, is_present: bool) {
        let offers = self.classes.entry(offer.class.clone()).or_default();
        let count = |count: &mut usize| *count = if is_present { *count + 1 } else { *count - 1 };
        match offer.room {
            Some(room) if is_present => _ = offers.by_largest.insert((room.largest, name.clone())),
            Some(room) => _ = offers.by_largest.remove(&(room.largest, name.clone())),
            None => count(&mut offers.uncertain),
        }
        if offer.source != Source::Native {
            offers.by_labels.set(offer.labels.clone(), name.clone(), is_present);
        }
        match &offer.source {
            Source::Node(node) => offers.by_node.set(node.clone(), name.clone(), is_present),
            Source::Central => {
                count(
                    offers.central_keys.entry(offer.labels.keys().cloned().collect()).or_default(),
                );
                offers.central_keys.retain(|_, rows| *rows > 0);
            }
            Source::Local | Source::Native => {}
        }
        if offers.by_largest.is_empty() && offers.uncertain == 0 {
            self.classes.remove(&offer.class);
        }
    }
}
