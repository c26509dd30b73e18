//! The `StorageController` kind: one Chandler instance, as the API knows it.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Portable, Scope, Served, format_age};

/// StorageController is a Chandler instance that leads a part of a driver or serves this API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StorageController {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// What the instance says about itself.
    pub spec: ControllerSpec,
    /// Whether the API hears from it.
    pub status: ControllerStatus,
}

/// What an instance says about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ControllerSpec {
    /// Its CSI driver. Empty for a hub, and for an instance that only serves the API.
    pub driver: String,
    /// The node that it works for, in per-node mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// Its hostname, which as a rule is its pod's name.
    pub hostname: String,
    /// The parts that it leads, such as provisioner.
    pub parts: Vec<String>,
    /// The parts that it is set to run and does not lead.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub awaited_parts: Vec<String>,
    /// Its version of Chandler.
    pub version: String,
    /// The driver's capabilities that Chandler uses, by their names in the CSI specification.
    pub capabilities: Vec<String>,
    /// Whether it records its CreateVolume requests in the journal.
    pub journal: bool,
}

/// Whether the API hears from an instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ControllerStatus {
    /// Whether its rows are current.
    pub state: ControllerState,
    /// When it entered this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// Whether it is the instance that serves this API.
    pub serving: bool,
}

/// Whether an instance's rows are current.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum ControllerState {
    /// The API hears from it.
    #[default]
    Reporting,
    /// The API has lost it, and shows its last rows.
    Silent,
}

impl ControllerState {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reporting => "Reporting",
            Self::Silent => "Silent",
        }
    }
}

impl Served for StorageController {
    const KIND: &str = "StorageController";
    const PLURAL: &str = "storagecontrollers";
    const SHORT_NAMES: &[&str] = &[];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::text("Driver", "The CSI driver."),
        Column::text("Node", "The node, in per-node mode."),
        Column::text("Parts", "What the instance leads. The one that serves has api too."),
        Column::text("State", "Whether its rows are current."),
        Column::text("Since", "How long it has been in that state."),
        Column::text("Journal", "Whether it keeps a journal.").wide(),
        Column::text("Version", "Its version of Chandler.").wide(),
        Column::text("Host", "Its hostname.").wide(),
        Column::text("Capabilities", "The driver's capabilities.").wide(),
    ];
    const FIELDS: &[&str] = &["spec.driver", "spec.nodeName", "status.state"];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        let value = match path {
            "spec.driver" => &self.spec.driver,
            "spec.nodeName" => self.spec.node_name.as_deref()?,
            "status.state" => self.status.state.as_str(),
            _ => return None,
        };
        Some(Cow::Borrowed(value))
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let Self { spec, status, .. } = self;
        let parts = spec.parts.iter().map(String::as_str).chain(status.serving.then_some("api"));
        vec![
            Cell::name(&self.metadata),
            Cell::clipped(Some(spec.driver.as_str()).filter(|name| !name.is_empty()), 20),
            Cell::node(spec.node_name.as_deref(), 11),
            Cell::Text(Vec::from_iter(parts).join(",")),
            status.state.as_str().into(),
            Cell::optional(status.since.as_ref().map(|at| format_age(now.duration_since(at.0)))),
            Cell::Text(spec.journal.to_string()),
            spec.version.as_str().into(),
            spec.hostname.as_str().into(),
            Cell::optional((!spec.capabilities.is_empty()).then(|| spec.capabilities.join(","))),
        ]
    }
}

impl Portable for StorageController {}
