//! The `SnapshotOperation` kind: a snapshot that is not ready yet, or not deleted yet.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Live, OperationStatus, Portable, Scope, Served};

/// SnapshotOperation tells why a VolumeSnapshot or VolumeGroupSnapshot is not ready, or not deleted.
/// It has that object's namespace and name, with a suffix if another row has the name already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SnapshotOperation {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// What is to be done, and to which snapshot.
    pub spec: SnapshotOperationSpec,
    /// Where the operation stands, and why.
    pub status: OperationStatus,
}

/// What is to be done, and to which snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SnapshotOperationSpec {
    /// The CSI driver.
    pub driver: String,
    /// What is to be done.
    #[serde(rename = "type")]
    pub operation_type: SnapshotOperationType,
    /// VolumeSnapshot or VolumeGroupSnapshot.
    pub snapshot_kind: String,
    /// The name of that object.
    pub snapshot_name: String,
    /// Its VolumeSnapshotContent or VolumeGroupSnapshotContent.
    pub content_name: String,
    /// Its class, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class_name: Option<String>,
}

/// What a SnapshotOperation does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum SnapshotOperationType {
    /// Takes the snapshot or looks it up, and waits until it is ready.
    #[default]
    Create,
    /// Lets its content go, and deletes the snapshot if the policy says so.
    Delete,
}

impl SnapshotOperationType {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "Create",
            Self::Delete => "Delete",
        }
    }
}

impl SnapshotOperation {
    /// A row with these parts.
    pub fn new(metadata: ObjectMeta, spec: SnapshotOperationSpec, status: OperationStatus) -> Self {
        Self { metadata, spec, status }
    }
}

impl Served for SnapshotOperation {
    const KIND: &str = "SnapshotOperation";
    const PLURAL: &str = "snapshotoperations";
    const SHORT_NAMES: &[&str] = &["snapop"];
    const SCOPE: Scope = Scope::Namespaced;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::text("Type", "What is to be done."),
        OperationStatus::PHASE,
        Column::text("Class", "The snapshot's class."),
        OperationStatus::TRIES,
        OperationStatus::NEXT,
        OperationStatus::REASON,
        Column::AGE.wide(),
        Column::text("Kind", "VolumeSnapshot or VolumeGroupSnapshot.").wide(),
        Column::text("Content", "The snapshot's content.").wide(),
        Column::DRIVER,
        Column::SOURCE,
        OperationStatus::MESSAGE,
    ];
    const FIELDS: &[&str] = &[
        "spec.driver",
        "spec.type",
        "spec.snapshotKind",
        "spec.snapshotName",
        "spec.contentName",
        "status.phase",
        "status.reason",
    ];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        let value = match path {
            "spec.driver" => &self.spec.driver,
            "spec.type" => self.spec.operation_type.as_str(),
            "spec.snapshotKind" => &self.spec.snapshot_kind,
            "spec.snapshotName" => &self.spec.snapshot_name,
            "spec.contentName" => &self.spec.content_name,
            _ => self.status.field(path)?,
        };
        Some(Cow::Borrowed(value))
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let (spec, status) = (&self.spec, &self.status);
        vec![
            Cell::name(&self.metadata),
            spec.operation_type.as_str().into(),
            status.phase.as_str().into(),
            Cell::clipped(spec.class_name.as_deref(), 20),
            Cell::Integer(status.attempts.into()),
            status.next_cell(now),
            status.reason.as_str().into(),
            Cell::age(&self.metadata, now),
            spec.snapshot_kind.as_str().into(),
            spec.content_name.as_str().into(),
            spec.driver.as_str().into(),
            Cell::source(&self.metadata),
            status.message.as_str().into(),
        ]
    }
}

impl Portable for SnapshotOperation {
    fn figure(&self) -> Live<i64> {
        self.status.figure()
    }

    fn set_figure(&mut self, figure: &Live<i64>) {
        self.status.set_figure(figure);
    }
}
