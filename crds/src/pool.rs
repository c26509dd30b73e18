//! The `StoragePool` kind: how full one pool is in one topology segment, and who fills it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::segment::{topology_cell, topology_values_cell};
use crate::served::metadata_accessors;
use crate::{
    Cell, ClaimReference, Column, Portable, Scope, Served, format_age, format_size, quantity,
};

/// StoragePool tells how full the storage is that one or more StorageClasses draw on in one
/// topology segment. The row carries the segment's labels, so a label selector finds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StoragePool {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// Which pool this is.
    pub spec: PoolSpec,
    /// How full it is.
    pub status: PoolStatus,
}

/// Which pool a row stands for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PoolSpec {
    /// The CSI driver that makes the pool's volumes.
    pub driver: String,
    /// The driver's topology keys, with the values that the segment's nodes have.
    pub labels: BTreeMap<String, String>,
    /// The classes that draw on the pool in this segment.
    pub storage_class_names: Vec<String>,
}

/// How full a pool is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PoolStatus {
    /// Whether the figures are current, and whether any node reaches the pool.
    pub state: PoolState,
    /// Why the state is not Fresh, and what to do. It is for people and may be reworded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// How many nodes run the driver in the segment.
    pub node_count: u32,
    /// What the driver reports, less what is reserved. Unset while there is no report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<Quantity>,
    /// The summed capacity of the pool's PersistentVolumes, whatever is written in them.
    pub used: Quantity,
    /// Used plus free. CSI reports no total, so whatever else takes room is not in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<Quantity>,
    /// Used as a share of the total, rounded down. Unset while the total is unknown or zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent_full: Option<u8>,
    /// How many PersistentVolumes the pool holds.
    pub volume_count: u32,
    /// The three namespaces that use most, the largest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top_namespaces: Vec<NamespaceUsage>,
    /// When the pool will be full. Unset without enough history, or if it is not filling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forecast: Option<PoolForecast>,
    /// The first 50 volumes, by name, that no node can reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_volumes: Vec<UnreachableVolume>,
}

/// Whether a pool's figures are current, and whether any node reaches it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum PoolState {
    /// The last poll succeeded.
    Fresh,
    /// The last poll failed; the figures are those of an earlier one.
    Stale,
    /// There is no report of what is free.
    #[default]
    Unknown,
    /// The pool has volumes, and no node has its segment's labels.
    NoNode,
}

/// What one namespace uses of a pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NamespaceUsage {
    /// The namespace of the volumes' claims.
    pub namespace: String,
    /// The summed capacity of those volumes.
    pub used: Quantity,
}

/// When a pool will be full at its recent rate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PoolForecast {
    /// When nothing will be free.
    pub full_time: Time,
    /// How long a history the rate was taken from.
    pub window_seconds: u32,
}

/// A PersistentVolume that no node can reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct UnreachableVolume {
    /// The name of the PersistentVolume.
    pub volume_name: String,
    /// The claim that it is or was bound to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<ClaimReference>,
    /// Up to three Pending pods that use the claim.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_pods: Vec<String>,
}

impl PoolState {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fresh => "Fresh",
            Self::Stale => "Stale",
            Self::Unknown => "Unknown",
            Self::NoNode => "NoNode",
        }
    }
}

impl NamespaceUsage {
    /// The entry of a namespace that uses this many bytes.
    pub fn new(namespace: &str, bytes: i64) -> Self {
        Self { namespace: namespace.to_owned(), used: quantity::from_bytes(bytes) }
    }

    fn text(&self) -> String {
        format!("{}={}", self.namespace, format_size(quantity::parse(&self.used.0).unwrap_or(0)))
    }
}

impl PoolForecast {
    /// A forecast from a history of `window_seconds`.
    pub fn new(full_time: Timestamp, window_seconds: u32) -> Self {
        Self { full_time: Time(full_time), window_seconds }
    }
}

impl Served for StoragePool {
    const KIND: &str = "StoragePool";
    const PLURAL: &str = "storagepools";
    const SHORT_NAMES: &[&str] = &["pools"];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::text("Classes", "The classes that draw on the pool."),
        Column::text("Segment", "The values of the segment's labels."),
        Column::text("Free", "Reported minus reserved."),
        Column::text("Used", "The summed capacity of the pool's volumes."),
        Column::text("Use%", "Used as a share of used plus free."),
        Column::text("Full-In", "The time until the pool is full at its recent rate."),
        Column::text("Top-User", "The namespace that uses most."),
        Column::text("State", "Whether the figures are current, and a node reaches the pool."),
        Column::integer("Volumes", "How many volumes the pool holds.").wide(),
        Column::text("Window", "How long a history the forecast is from.").wide(),
        Column::text("Namespaces", "The namespaces that use most.").wide(),
        Column::text("Topology", "The segment's labels.").wide(),
        Column::text("Message", "Why the state is not Fresh.").wide(),
        Column::DRIVER,
    ];
    const FIELDS: &[&str] = &["spec.driver", "status.state"];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        match path {
            "spec.driver" => Some(Cow::Borrowed(&self.spec.driver)),
            "status.state" => Some(Cow::Borrowed(self.status.state.as_str())),
            _ => None,
        }
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let (spec, status, forecast) = (&self.spec, &self.status, self.status.forecast.as_ref());
        let joined = |parts: &[String]| (!parts.is_empty()).then(|| parts.join(","));
        let namespaces: Vec<_> = status.top_namespaces.iter().map(NamespaceUsage::text).collect();
        let or_dash = |text: Option<String>| Cell::Text(text.unwrap_or_else(|| "-".to_owned()));
        let window = forecast.map(|f| SignedDuration::from_secs(f.window_seconds.into()));
        vec![
            Cell::name(&self.metadata),
            Cell::clipped(joined(&spec.storage_class_names).as_deref(), 12),
            topology_values_cell(spec.labels.iter()),
            Cell::size(status.free.as_ref()),
            Cell::size(Some(&status.used)),
            or_dash(status.percent_full.map(|percent| format!("{percent}%"))),
            or_dash(forecast.map(|f| format_age(f.full_time.0.duration_since(now)))),
            Cell::clipped(status.top_namespaces.first().map(|top| top.namespace.as_str()), 11),
            status.state.as_str().into(),
            Cell::Integer(status.volume_count.into()),
            or_dash(window.map(format_age)),
            Cell::optional(joined(&namespaces)),
            topology_cell(spec.labels.iter()),
            Cell::optional(status.message.as_deref()),
            spec.driver.as_str().into(),
        ]
    }
}

impl Portable for StoragePool {}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn widest() -> serde_json::Value {
        let long = "x".repeat(63);
        json!({
            "metadata": { "name": "x".repeat(25) },
            "spec": { "driver": "d", "labels": { "node": long }, "storageClassNames": [long] },
            "status": {
                "state": "Unknown", "message": "m", "nodeCount": 1, "volumeCount": 2,
                "free": "1023Gi", "used": "1023Gi", "total": "2046Gi", "percentFull": 100,
                "topNamespaces": [{ "namespace": long, "used": "1Gi" }],
                "forecast": { "fullTime": "1970-01-01T07:30:00Z", "windowSeconds": 7200 },
                "unreachableVolumes": [{
                    "volumeName": "v", "claim": { "namespace": "n", "name": "c" }, "pendingPods": ["p"],
                }],
            },
        })
    }

    #[test]
    fn a_row_reads_back_whole() {
        let row: StoragePool = serde_json::from_value(widest()).unwrap();
        assert_eq!(json!(row), widest());
        let empty = StoragePool::default();
        assert_eq!(serde_json::from_value::<StoragePool>(json!(empty)).unwrap(), empty);
    }

    #[test]
    fn the_widest_row_fits_120_columns_and_counts_down() {
        const GAP: usize = 3;
        let row: StoragePool = serde_json::from_value(widest()).unwrap();
        let cells = row.cells(Timestamp::from_second(600).unwrap());
        assert_eq!(cells.len(), StoragePool::COLUMNS.len());
        assert_eq!((&cells[6], &cells[10]), (&"7h20m".into(), &"120m".into()));
        let narrow = StoragePool::COLUMNS.iter().zip(&cells).filter(|(column, _)| !column.wide);
        let widths = narrow.map(|(column, cell)| match cell {
            Cell::Text(text) => text.len().max(column.name.len()) + GAP,
            Cell::Integer(_) => column.name.len() + GAP,
        });
        assert!(widths.sum::<usize>() - GAP <= 120);
    }
}
