//! The CSIDriver, and the native CSIStorageCapacity objects that we manage.

use std::collections::BTreeMap;

use chandler_crds::quantity;
use serde::Deserialize;
use serde::de::IgnoredAny;
use smol_str::SmolStr;

use super::meta::{WireMeta, wire};
use super::settings::Settings;
use super::topology::Segment;
use super::{Meta, Record, Wire};
use crate::clients::cluster::Resource;

#[derive(Debug, PartialEq)]
pub struct CsiDriver {
    pub meta: Meta,
    /// Whether the scheduler reads the driver's CSIStorageCapacity objects.
    pub storage_capacity: bool,
}

/// A CSIStorageCapacity object. Only the leader watches these, in a table of its own.
#[derive(Debug, PartialEq)]
pub struct Published {
    pub meta: Meta,
    pub class: SmolStr,
    /// `None` unless `nodeTopology` is a plain set of labels.
    pub topology: Option<Segment>,
    pub figures: Figures,
    /// The UID of the owner that is its controller.
    pub controller: Option<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Figures {
    pub capacity: Option<i64>,
    pub maximum: Option<i64>,
    /// Set while `maximum` is bent to steer the scheduler: what it would be otherwise.
    pub usual_maximum: Option<Option<i64>>,
}

impl Figures {
    pub fn unsteered(self) -> Self {
        Self { maximum: self.usual_maximum.unwrap_or(self.maximum), usual_maximum: None, ..self }
    }
}

impl Record for CsiDriver {
    const RESOURCE: Resource = Resource::CSI_DRIVERS;
    type Wire = WireDriver;

    fn fold(WireDriver { metadata, spec }: WireDriver, settings: &Settings) -> Self {
        Self { meta: metadata.fold(settings), storage_capacity: spec.storage_capacity }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Record for Published {
    const RESOURCE: Resource = Resource::CAPACITIES;
    type Wire = WirePublished;

    fn fold(wire: WirePublished, settings: &Settings) -> Self {
        let WireOwned { common, owner_references } = wire.metadata;
        let bytes = |text: &SmolStr| quantity::parse(text).ok();
        let selector = wire.node_topology.filter(|selector| selector.match_expressions.is_empty());
        Self {
            meta: common.fold(settings),
            class: wire.storage_class_name,
            topology: selector.map(|selector| selector.match_labels.into_iter().collect()),
            figures: Figures {
                capacity: wire.capacity.as_ref().and_then(bytes),
                maximum: wire.maximum_volume_size.as_ref().and_then(bytes),
                usual_maximum: common.annotations.usual_maximum.as_ref().map(bytes),
            },
            controller: owner_references.into_iter().find(|o| o.controller).map(|o| o.uid),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    /// One that lingers under someone's finalizer is as good as gone, and gets a successor.
    fn is_wanted(&self, _: &Settings) -> bool {
        !self.meta.terminating
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireDriver {
    metadata: WireMeta,
    spec: WireDriverSpec,
}
wire!(WireDriver);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireDriverSpec {
    storage_capacity: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePublished {
    metadata: WireOwned,
    storage_class_name: SmolStr,
    node_topology: Option<WireSelector>,
    capacity: Option<SmolStr>,
    maximum_volume_size: Option<SmolStr>,
}

impl Wire for WirePublished {
    fn version_text(&self) -> &str {
        &self.metadata.common.resource_version
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireOwned {
    #[serde(flatten)]
    common: WireMeta,
    owner_references: Vec<WireOwner>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireOwner {
    uid: SmolStr,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSelector {
    match_labels: BTreeMap<SmolStr, SmolStr>,
    match_expressions: Vec<IgnoredAny>,
}
