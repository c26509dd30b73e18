//! The `VolumeOperation` kind: unfinished work on a volume that exists.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Live, OperationStatus, Portable, Scope, Served};

/// VolumeOperation is an attach, detach, expansion, modification, deletion or cleanup that has
/// not finished. It goes when the work is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeOperation {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// What is to be done, and to which volume.
    pub spec: VolumeOperationSpec,
    /// Where the operation stands, and why.
    pub status: OperationStatus,
}

/// What is to be done, and to which volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeOperationSpec {
    /// The CSI driver.
    pub driver: String,
    /// What is to be done.
    #[serde(rename = "type")]
    pub operation_type: OperationType,
    /// The PersistentVolume. Unset for an inline volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_name: Option<String>,
    /// The claim that the volume was made for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<ClaimReference>,
    /// The node of an attach or a detach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
}

/// What a VolumeOperation does.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum OperationType {
    /// Publishes the volume to a node.
    Attach,
    /// Unpublishes the volume from a node.
    Detach,
    /// Grows the volume.
    Expand,
    /// Applies a VolumeAttributesClass.
    Modify,
    /// Deletes a released volume.
    Delete,
    /// Settles a create whose claim no longer waits for it.
    Cleanup,
}

impl OperationType {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Attach => "Attach",
            Self::Detach => "Detach",
            Self::Expand => "Expand",
            Self::Modify => "Modify",
            Self::Delete => "Delete",
            Self::Cleanup => "Cleanup",
        }
    }
}

/// Names a PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimReference {
    /// The claim's namespace.
    pub namespace: String,
    /// The claim's name.
    pub name: String,
}

impl Served for VolumeOperation {
    const KIND: &str = "VolumeOperation";
    const PLURAL: &str = "volumeoperations";
    const SHORT_NAMES: &[&str] = &["volop"];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        OperationStatus::PHASE,
        Column::text("Claim", "The claim that the volume was made for."),
        Column::text("Node", "The node of an attach or a detach."),
        OperationStatus::TRIES,
        OperationStatus::NEXT,
        OperationStatus::REASON,
        Column::AGE.wide(),
        Column::text("Type", "What is to be done. The name starts with it too.").wide(),
        Column::text("Volume", "The PersistentVolume.").wide(),
        Column::DRIVER,
        OperationStatus::MESSAGE,
    ];
    const FIELDS: &[&str] = &[
        "spec.driver",
        "spec.type",
        "spec.volumeName",
        "spec.nodeName",
        "spec.claim.namespace",
        "spec.claim.name",
        "status.phase",
        "status.reason",
    ];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        let value = match path {
            "spec.driver" => &self.spec.driver,
            "spec.type" => self.spec.operation_type.as_str(),
            "spec.volumeName" => self.spec.volume_name.as_deref()?,
            "spec.nodeName" => self.spec.node_name.as_deref()?,
            "spec.claim.namespace" => &self.spec.claim.as_ref()?.namespace,
            "spec.claim.name" => &self.spec.claim.as_ref()?.name,
            _ => self.status.field(path)?,
        };
        Some(Cow::Borrowed(value))
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let claim =
            self.spec.claim.as_ref().map(|claim| format!("{}/{}", claim.namespace, claim.name));
        vec![
            Cell::name(&self.metadata),
            self.status.phase.as_str().into(),
            Cell::clipped(claim.as_deref(), 22),
            Cell::node(self.spec.node_name.as_deref(), 14),
            Cell::Integer(self.status.attempts.into()),
            self.status.next_cell(now),
            self.status.reason.as_str().into(),
            Cell::age(&self.metadata, now),
            self.spec.operation_type.as_str().into(),
            Cell::optional(self.spec.volume_name.as_deref()),
            self.spec.driver.as_str().into(),
            self.status.message.as_str().into(),
        ]
    }
}

impl Portable for VolumeOperation {
    fn figure(&self) -> Live<i64> {
        self.status.figure()
    }

    fn set_figure(&mut self, figure: &Live<i64>) {
        self.status.set_figure(figure);
    }
}
