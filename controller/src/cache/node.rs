//! Nodes and CSINodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use smol_str::SmolStr;

use super::intern::Intern;
use super::meta::{WireMeta, wire};
use super::scheduling::Taint;
use super::settings::Settings;
use super::topology::{Keys, Labels, NodeTopology};
use super::{Meta, Record};
use crate::clients::cluster::Resource;

/// A node's labels. Any of them may become a topology key.
#[derive(Debug, PartialEq)]
pub struct Node {
    pub meta: Meta,
    pub labels: Labels,
    /// Those that keep pods off, a cordon included. Empty if only metadata is watched.
    pub taints: Box<[Taint]>,
}

#[derive(Debug, PartialEq)]
pub struct CsiNode {
    pub meta: Meta,
    /// Set while this driver is registered on the node.
    pub registration: Option<Registration>,
}

#[derive(Debug, PartialEq)]
pub struct Registration {
    pub node_id: SmolStr,
    pub keys: Keys,
}

/// What the two records of one node mean to the topology index.
pub(super) fn topology<'a>(
    node: Option<&'a Arc<Node>>,
    csi_node: Option<&'a Arc<CsiNode>>,
) -> NodeTopology<'a> {
    let registration = csi_node.and_then(|csi_node| csi_node.registration.as_ref());
    NodeTopology {
        labels: node.map(|node| &node.labels),
        keys: registration.map(|registration| &registration.keys),
    }
}

impl Record for Node {
    const RESOURCE: Resource = Resource::NODES;
    type Wire = WireNode;

    fn fold(WireNode { metadata, spec }: WireNode, settings: &Settings) -> Self {
        let meta = metadata.fold(settings);
        let labels =
            metadata.labels.into_iter().map(|(key, value)| (key.interned(), value.interned()));
        let taints = spec.taints.into_iter().filter(Taint::keeps_pods_off);
        let taints = taints.chain(spec.unschedulable.then(Taint::cordon)).collect();
        Self { meta, labels: labels.collect(), taints }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Record for CsiNode {
    const RESOURCE: Resource = Resource::CSI_NODES;
    type Wire = WireCsiNode;

    fn fold(WireCsiNode { metadata, spec }: WireCsiNode, settings: &Settings) -> Self {
        let entry =
            spec.drivers.into_iter().flatten().find(|driver| driver.name == settings.driver);
        let registration = entry.map(|driver| Registration {
            node_id: driver.node_id,
            keys: driver.topology_keys.into_iter().flatten().collect::<Keys>().interned(),
        });
        Self { meta: metadata.fold(settings), registration }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireNode {
    metadata: WireMeta<BTreeMap<SmolStr, SmolStr>>,
    spec: WireNodeSpec,
}
wire!(WireNode);

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireNodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireCsiNode {
    metadata: WireMeta,
    spec: WireSpec,
}
wire!(WireCsiNode);

#[derive(Default, Deserialize)]
struct WireSpec {
    drivers: Option<Vec<WireDriver>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireDriver {
    name: SmolStr,
    #[serde(rename = "nodeID")]
    node_id: SmolStr,
    topology_keys: Option<BTreeSet<SmolStr>>,
}
