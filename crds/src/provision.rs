//! The `Provision` kind: a claim on its way to a volume.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Live, OperationStatus, Portable, Scope, Served};

/// Provision tells why a PersistentVolumeClaim is not bound yet. It has the claim's namespace
/// and name, and goes when the claim is bound or deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Provision {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// What the claim asks for.
    pub spec: ProvisionSpec,
    /// Where provisioning stands, and why.
    pub status: ProvisionStatus,
}

/// What a claim asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProvisionSpec {
    /// The claim's provisioner, as a rule a CSI driver. Empty while the claim has none.
    pub driver: String,
    /// The claim's StorageClass.
    pub storage_class_name: String,
    /// The storage request. Unset when it is no valid byte count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Quantity>,
    /// The node that the scheduler chose for the claim's pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selected_node: Option<String>,
    /// The name that the PersistentVolume gets. Empty if no Chandler instance serves the claim.
    pub volume_name: String,
    /// The object that the volume is filled from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_source: Option<DataSource>,
}

/// The object that a volume is filled from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DataSource {
    /// The source's API group. Unset for a claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    /// The source's kind, such as VolumeSnapshot.
    pub kind: String,
    /// The source's name, as the claim gives it.
    pub name: String,
}

/// Where provisioning stands, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProvisionStatus {
    /// The fields that every operation has.
    #[serde(flatten)]
    pub operation: OperationStatus,
    /// Pending pods that use the claim: the first ten by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_pods: Vec<String>,
}

impl Served for Provision {
    const KIND: &str = "Provision";
    const PLURAL: &str = "provisions";
    const SHORT_NAMES: &[&str] = &["prov"];
    const SCOPE: Scope = Scope::Namespaced;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        OperationStatus::PHASE,
        Column::text("Class", "The claim's StorageClass."),
        Column::text("Size", "The storage request."),
        Column::text("Node", "The node that the scheduler chose."),
        OperationStatus::TRIES,
        OperationStatus::NEXT,
        OperationStatus::REASON,
        Column::AGE.wide(),
        Column::text("Pods", "Pending pods that use the claim.").wide(),
        Column::DRIVER,
        Column::SOURCE,
        OperationStatus::MESSAGE,
    ];
    const FIELDS: &[&str] = &[
        "spec.driver",
        "spec.storageClassName",
        "spec.selectedNode",
        "spec.volumeName",
        "status.phase",
        "status.reason",
    ];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        let value = match path {
            "spec.driver" => &self.spec.driver,
            "spec.storageClassName" => &self.spec.storage_class_name,
            "spec.selectedNode" => self.spec.selected_node.as_deref()?,
            "spec.volumeName" => &self.spec.volume_name,
            _ => self.status.operation.field(path)?,
        };
        Some(Cow::Borrowed(value))
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let (status, pods) = (&self.status.operation, &self.status.waiting_pods);
        vec![
            Cell::name(&self.metadata),
            status.phase.as_str().into(),
            Cell::clipped(Some(&self.spec.storage_class_name), 12),
            Cell::size(self.spec.size.as_ref()),
            Cell::node(self.spec.selected_node.as_deref(), 12),
            Cell::Integer(status.attempts.into()),
            status.next_cell(now),
            status.reason.as_str().into(),
            Cell::age(&self.metadata, now),
            Cell::optional((!pods.is_empty()).then(|| pods.join(","))),
            Cell::optional(Some(&self.spec.driver).filter(|name| !name.is_empty())),
            Cell::source(&self.metadata),
            status.message.as_str().into(),
        ]
    }
}

impl Portable for Provision {
    fn figure(&self) -> Live<i64> {
        self.status.operation.figure()
    }

    fn set_figure(&mut self, figure: &Live<i64>) {
        self.status.operation.set_figure(figure);
    }
}
