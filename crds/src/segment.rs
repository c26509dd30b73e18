//! The `TopologySegment` kind: a set of nodes that reach the same storage.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Portable, Scope, Served};

/// TopologySegment is a set of nodes that have the same values for the driver's topology keys.
/// The row carries those labels too, so a label selector finds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TopologySegment {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// Which segment this is.
    pub spec: SegmentSpec,
    /// What the segment holds.
    pub status: SegmentStatus,
}

/// Which segment a row stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SegmentSpec {
    /// The CSI driver.
    pub driver: String,
    /// The driver's topology keys, with the values that the segment's nodes have.
    pub labels: BTreeMap<String, String>,
}

/// What a segment holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SegmentStatus {
    /// How many nodes are in the segment.
    pub node_count: u32,
    /// How many of the driver's PersistentVolumes name the segment in their node affinity.
    pub volume_count: u32,
    /// The summed capacity of those volumes.
    pub volume_bytes: Quantity,
    /// How many unbound claims have a selected node in the segment.
    pub pending_claims: u32,
}

impl Served for TopologySegment {
    const KIND: &str = "TopologySegment";
    const PLURAL: &str = "topologysegments";
    const SHORT_NAMES: &[&str] = &["segments"];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::text("Segment", "The values of the segment's labels."),
        Column::integer("Nodes", "How many nodes are in the segment."),
        Column::integer("Volumes", "How many volumes are in the segment."),
        Column::text("Size", "The summed capacity of those volumes."),
        Column::integer("Pending", "How many claims are on their way to the segment."),
        Column::text("Topology", "The segment's labels.").wide(),
        Column::DRIVER,
    ];
    const FIELDS: &[&str] = &["spec.driver"];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        (path == "spec.driver").then_some(Cow::Borrowed(&self.spec.driver))
    }

    fn cells(&self, _: Timestamp) -> Vec<Cell> {
        vec![
            Cell::name(&self.metadata),
            topology_values_cell(self.spec.labels.iter()),
            Cell::Integer(self.status.node_count.into()),
            Cell::Integer(self.status.volume_count.into()),
            Cell::size(Some(&self.status.volume_bytes)),
            Cell::Integer(self.status.pending_claims.into()),
            topology_cell(self.spec.labels.iter()),
            self.spec.driver.as_str().into(),
        ]
    }
}

impl Portable for TopologySegment {}

/// The values alone, which is what tells segments apart in a narrow table.
pub(crate) fn topology_values_cell<'a>(
    labels: impl Iterator<Item = (&'a String, &'a String)>,
) -> Cell {
    Cell::clipped(Some(&joined(labels.map(|(_, value)| value.clone()))), 18)
}

pub(crate) fn topology_cell<'a>(labels: impl Iterator<Item = (&'a String, &'a String)>) -> Cell {
    Cell::Text(joined(labels.map(|(key, value)| format!("{key}={value}"))))
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    let parts: Vec<_> = parts.collect();
    if parts.is_empty() { "<all>".to_owned() } else { parts.join(",") }
}
