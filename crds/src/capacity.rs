//! The `CSIStorageCapacity` kind: what is free for one class in one topology segment.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::segment::{topology_cell, topology_values_cell};
use crate::served::metadata_accessors;
use crate::{Cell, Column, LastError, Live, Portable, Scope, Served, format_age};

/// CSIStorageCapacity tells how much storage is free for one StorageClass in one topology
/// segment, allowing for the volumes that are being created.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CSIStorageCapacity {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// The StorageClass that the figures hold for.
    pub storage_class_name: String,
    /// The nodes that reach this storage. An empty selector means all nodes.
    pub node_topology: LabelSelector,
    /// What is free: reported minus reserved. Unset until the driver has answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Quantity>,
    /// The largest volume that can be made now, if the driver reports a limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maximum_volume_size: Option<Quantity>,
    /// Where the figures come from, and whether they are current.
    pub status: CapacityStatus,
}

/// Where a capacity figure comes from, and whether it is current.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityStatus {
    /// The CSI driver.
    pub driver: String,
    /// What the driver last reported as available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported: Option<Quantity>,
    /// What is promised to creates and expansions that the report does not show yet.
    pub reserved: Quantity,
    /// How many nodes are in the segment.
    pub node_count: u32,
    /// Whether the report is current.
    pub state: CapacityState,
    /// When polls began to fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale_since: Option<Time>,
    /// Why polls fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<LastError>,
    /// When the driver last answered.
    #[serde(skip)]
    pub polled: Live<Timestamp>,
}

/// Whether a capacity report is current.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum CapacityState {
    /// The last poll succeeded.
    Fresh,
    /// The last poll failed; the figures are those of an earlier one.
    Stale,
    /// No poll has succeeded yet.
    Unknown,
}

impl CapacityState {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fresh => "Fresh",
            Self::Stale => "Stale",
            Self::Unknown => "Unknown",
        }
    }
}

impl Served for CSIStorageCapacity {
    const KIND: &str = "CSIStorageCapacity";
    const PLURAL: &str = "csistoragecapacities";
    const SHORT_NAMES: &[&str] = &["capacity"];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::text("Class", "The StorageClass."),
        Column::text("Segment", "The values of the segment's labels."),
        Column::text("Free", "Reported minus reserved."),
        Column::text("Reserved", "What is promised to creates and expansions under way."),
        Column::text("Max", "The largest volume that can be made, if the driver reports a limit."),
        Column::integer("Nodes", "How many nodes are in the segment."),
        Column::text("State", "Whether the report is current."),
        Column::text("Polled", "How long ago the driver last answered."),
        Column::text("Reported", "What the driver last reported.").wide(),
        Column::text("Topology", "The segment's labels.").wide(),
        Column::DRIVER,
        Column::SOURCE,
        Column::text("Error", "Why polls fail.").wide(),
    ];
    const FIELDS: &[&str] = &["storageClassName", "status.driver", "status.state"];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        let value = match path {
            "storageClassName" => &self.storage_class_name,
            "status.driver" => &self.status.driver,
            "status.state" => self.status.state.as_str(),
            _ => return None,
        };
        Some(Cow::Borrowed(value))
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let status = &self.status;
        let labels = self.node_topology.match_labels.iter().flatten();
        vec![
            Cell::name(&self.metadata),
            Cell::clipped(Some(&self.storage_class_name), 14),
            topology_values_cell(labels.clone()),
            Cell::size(self.capacity.as_ref()),
            Cell::size(Some(&status.reserved)),
            Cell::size(self.maximum_volume_size.as_ref()),
            Cell::Integer(status.node_count.into()),
            status.state.as_str().into(),
            Cell::optional(status.polled.get().map(|at| format_age(now.duration_since(at)))),
            Cell::size(status.reported.as_ref()),
            topology_cell(labels),
            status.driver.as_str().into(),
            Cell::source(&self.metadata),
            Cell::optional(
                status
                    .last_error
                    .as_ref()
                    .map(|error| format!("{}: {}", error.code, error.message)),
            ),
        ]
    }
}

impl Portable for CSIStorageCapacity {
    fn figure(&self) -> Live<i64> {
        self.status.polled.map(|time| Some(time.as_millisecond()))
    }

    fn set_figure(&mut self, figure: &Live<i64>) {
        self.status.polled = figure.map(|time| Timestamp::from_millisecond(time).ok());
    }
}
