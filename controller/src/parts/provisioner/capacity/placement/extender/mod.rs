//! The scheduler extender's two verbs, answered from the ledger.

mod arguments;
mod ranking;

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use smol_str::{SmolStr, format_smolstr};

use self::arguments::Arguments;
use self::ranking::NO_ROOM_NEEDED;
pub use self::ranking::rank;

use crate::clients::cluster::ObjectKey;
use crate::engine::State;
use crate::model::capacity::placement::demand::Fit;

/// Why a request gets no answer.
#[derive(Debug, thiserror::Error)]
pub enum ExtenderError {
    /// It is not what kube-scheduler sends.
    #[error("the body is not a scheduler's ExtenderArgs: {0}")]
    Malformed(String),
    /// It names more than any cluster has.
    #[error("the request has more than {0} {1}")]
    TooLarge(usize, &'static str),
}

/// A pod, and the nodes that the scheduler offers it.
#[derive(Debug)]
pub struct ExtenderRequest<'a> {
    claims: Vec<ObjectKey>,
    names: Vec<SmolStr>,
    /// The nodes themselves, from a scheduler that is not `nodeCacheCapable`.
    nodes: Option<Vec<&'a RawValue>>,
}

/// The nodes that pass, in the request's form, and a reason for each of the others.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct FilterReply<'a> {
    nodes: Option<NodeList<'a>>,
    node_names: Option<Vec<&'a str>>,
    /// Unresolvable, because evicting a pod frees no volume.
    #[serde(serialize_with = "as_map")]
    failed_and_unresolvable_nodes: Vec<(&'a str, SmolStr)>,
}

/// A node's rank, from 0 to 10.
#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostScore<'a> {
    host: &'a str,
    score: i64,
}

#[derive(Debug, Serialize)]
struct NodeList<'a> {
    items: Option<Vec<&'a RawValue>>,
}

fn as_map<S: Serializer>(pairs: &[(&str, SmolStr)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(node, reason)| (node, reason)))
}

impl<'a> ExtenderRequest<'a> {
    /// Reads the JSON that kube-scheduler posts.
    pub fn parse(body: &'a [u8]) -> Result<Self, ExtenderError> {
        let arguments = Arguments::parse(body)?;
        let claims = arguments.claims()?;
        let (names, nodes) = arguments.into_nodes()?;
        Ok(Self { claims, names, nodes })
    }

    pub(crate) fn claims(&self) -> &[ObjectKey] {
        &self.claims
    }

    pub(crate) fn node_names(&self) -> &[SmolStr] {
        &self.names
    }

    /// The mean of two rankings, of which either may be empty.
    pub(crate) fn with_scores<'b>(
        &'b self,
        own: Vec<HostScore<'b>>,
        other: &[i64],
    ) -> Vec<HostScore<'b>> {
        if other.is_empty() {
            return own;
        }
        let mean = |index: usize, other: i64| {
            own.get(index).map_or(other, |own| (own.score + other + 1) / 2)
        };
        let scores = self.names.iter().zip(other).enumerate();
        scores
            .map(|(index, (host, &other))| HostScore { host, score: mean(index, other) })
            .collect()
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    /// For each node, why it cannot hold the pod's claims; empty if the pod has none of ours.
    /// A node whose report is not fresh passes. `others` are the objections of other drivers.
    ///
    /// The scheduler counts the nodes that give each text, so a reason leaves out what is free.
    pub(crate) fn objections(
        &self,
        state: &State,
        others: &[Option<SmolStr>],
    ) -> Vec<Option<SmolStr>> {
        let demand = state.demand(self.claims.iter().cloned());
        let (false, Some(tracker)) = (demand.needs.is_empty(), &state.provisioner.capacity) else {
            return Vec::new();
        };
        let no_driver = format_smolstr!("node(s) did not run CSI driver {}", state.settings.driver);
        let mut texts = BTreeMap::new();
        let objection = |node: &SmolStr| {
            let demand = demand.on_node(&state.cache, tracker, node);
            let Some(segment) = tracker.segments.of_node(node) else {
                return demand.needs.first().map(|_| no_driver.clone());
            };
            let (class_demand, lack) =
                demand.shape.fits(&tracker.ledger, segment).find_map(|(class_demand, fit)| {
                    let lack = match fit {
                        Fit::Leaves(_) | Fit::Unknown => return None,
                        Fit::Short(_) => "did not have enough free storage",
                        Fit::AboveMaximum(_) => "did not take volumes that large",
                        Fit::NotOffered => "did not offer the class",
                    };
                    Some((class_demand, lack))
                })?;
            let text = || format_smolstr!("node(s) {lack}: {}", class_demand.describe());
            Some(texts.entry((class_demand.clone(), lack)).or_insert_with(text).clone())
        };
        let mut objections: Vec<_> = self.names.iter().map(objection).collect();
        // The sums alone must not keep a pod off every node.
        let passes = |index: usize| {
            objections[index].is_none() && others.get(index).is_none_or(Option::is_none)
        };
        if let (false, Some(claim)) = ((0..objections.len()).any(passes), self.claims.first()) {
            for (node, objection) in self.names.iter().zip(&mut objections) {
                let shape = &demand.on_node(&state.cache, tracker, node).shape;
                let segment = tracker.segments.of_node(node);
                objection.take_if(|_| {
                    segment.is_some_and(|id| tracker.is_untried(&claim.namespace, shape, id))
                });
            }
        }
        objections
    }

    pub(crate) fn filter(&self, objections: Vec<Option<SmolStr>>) -> FilterReply<'_> {
        let passes = |index: &usize| objections.get(*index).is_none_or(Option::is_none);
        let passing = (0..self.names.len()).filter(passes);
        let mut reply = FilterReply::default();
        match &self.nodes {
            Some(nodes) => {
                let items = passing.filter_map(|index| nodes.get(index).copied());
                reply.nodes = Some(NodeList { items: Some(items.collect()) });
            }
            None => reply.node_names = Some(passing.map(|i| self.names[i].as_str()).collect()),
        }
        let failed = self.names.iter().zip(objections);
        reply.failed_and_unresolvable_nodes =
            failed.filter_map(|(node, reason)| Some((node.as_str(), reason?))).collect();
        reply
    }

    /// Ranks the nodes that are known to have room by what the pod would leave free.
    pub(crate) fn prioritize(&self, state: &State) -> Vec<HostScore<'_>> {
        let demand = state.demand(self.claims.iter().cloned());
        let (false, Some(tracker)) = (demand.needs.is_empty(), &state.provisioner.capacity) else {
            return Vec::new();
        };
        let leaves = |node: &SmolStr| {
            let demand = demand.on_node(&state.cache, tracker, node);
            match demand.needs.is_empty() {
                true => Some(NO_ROOM_NEEDED),
                false => demand.shape.leaves(&tracker.ledger, tracker.segments.of_node(node)?),
            }
        };
        let left: Vec<_> = self.names.iter().map(leaves).collect();
        let scores = rank(&left, state.settings.config.capacity.scoring);
        self.names.iter().zip(scores).map(|(host, score)| HostScore { host, score }).collect()
    }
}
