//! The scheduler extender's answers for the drivers that report.
//!
//! The hub has their capacity rows and no ledger, so it sums a pod's claims class by class.

use std::collections::BTreeMap;

use chandler_crds::format_size;
use smol_str::{SmolStr, format_smolstr};

use super::merger::Merger;
use super::offers::Room;
use crate::base::config::Scoring;
use crate::cache::Binding;
use crate::clients::cluster::ObjectKey;
use crate::parts::provisioner::rank;

/// What a pod needs of one class.
#[derive(Clone, Copy, Default)]
struct Need {
    sum: i64,
    largest: i64,
}

/// What must fit on a node.
#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    Sum,
    EachAlone,
}

impl Merger {
    /// For each node, why it cannot hold the claims; empty if none of them needs room.
    pub fn objections(
        &self,
        claims: &[ObjectKey],
        nodes: &[SmolStr],
        check: Check,
    ) -> Vec<Option<SmolStr>> {
        let needs = self.needs(claims);
        if needs.is_empty() {
            return Vec::new();
        }
        let wanted = |need: &Need| if check == Check::Sum { need.sum } else { need.largest };
        // The scheduler counts the nodes that give each text, so it leaves out what is free.
        let text = |(class, need): (&&SmolStr, &Need)| {
            let size = format_size(wanted(need));
            format_smolstr!("node(s) did not have enough free storage: {size} of class {class}")
        };
        let texts: Vec<_> = needs.iter().map(text).collect();
        let is_short = |need: &Need, room: Room| {
            need.largest > room.largest || (check == Check::Sum && need.sum > room.free)
        };
        let objection = |node| {
            let short = needs.iter().position(|(class, need)| {
                self.room(class, node).is_some_and(|room| is_short(need, room))
            })?;
            Some(texts[short].clone())
        };
        nodes.iter().map(objection).collect()
    }

    /// Each node's rank by what the claims would leave free; empty if no node's room is known.
    pub fn scores(&self, claims: &[ObjectKey], nodes: &[SmolStr], scoring: Scoring) -> Vec<i64> {
        let needs = self.needs(claims);
        let leaves = |node| {
            let left = needs.iter().filter_map(|(class, need)| {
                Some(self.room(class, node)?.free.saturating_sub(need.sum))
            });
            left.min().filter(|left| *left >= 0)
        };
        let left: Vec<_> = nodes.iter().map(leaves).collect();
        if left.iter().all(Option::is_none) { Vec::new() } else { rank(&left, scoring) }
    }

    fn room(&self, class: &str, node: &SmolStr) -> Option<Room> {
        self.offers.room_on(class, node, self.cluster.nodes.named(node).map(|node| &node.labels))
    }

    /// A claim that has its node is in the reserved figure already, and one that can bind an
    /// existing PV needs no room.
    fn needs(&self, claims: &[ObjectKey]) -> BTreeMap<&SmolStr, Need> {
        let mut needs = BTreeMap::<_, Need>::new();
        for key in claims {
            let Some(claim) = self.cluster.claims.get(key) else { continue };
            let (Some(name), Some(size)) = (&claim.class, claim.request) else { continue };
            let waits = self
                .cluster
                .classes
                .named(name)
                .is_some_and(|class| class.binding == Binding::WaitForFirstConsumer);
            let has_volume = || {
                claim.volume.is_some()
                    || self.cluster.indexes.volumes_by_claim.contains(key)
                    || self.cluster.matching_volume(claim).is_some()
            };
            if waits && claim.selected_node.is_none() && !has_volume() {
                let need = needs.entry(name).or_default();
                *need =
                    Need { sum: need.sum.saturating_add(size), largest: need.largest.max(size) };
            }
        }
        needs
    }
}
