//! VolumeSnapshotClasses and VolumeGroupSnapshotClasses.

use std::collections::BTreeMap;

use serde::Deserialize;
use smol_str::SmolStr;

use super::content::kind_of;
use super::meta::{WireMeta, wire};
use super::secrets::{is_namespace, is_secret_name};
use super::settings::Settings;
use super::{Content, ContentKind, Meta, RESERVED_PREFIX, Record};
use crate::clients::cluster::{ObjectKey, Resource};

const LIST_SECRET: &str = "snapshotter-list-secret";
const GROUP_GET_SECRET: &str = "group-snapshotter-get-secret";
/// The snapshot controller resolves the first two, and notes the result on the content.
const SECRETS: [&str; 4] =
    ["snapshotter-secret", "group-snapshotter-secret", LIST_SECRET, GROUP_GET_SECRET];

/// A class of either kind, and of any driver.
#[derive(Debug, PartialEq)]
pub struct SnapshotClass {
    pub meta: Meta,
    pub driver: SmolStr,
    parameters: BTreeMap<String, String>,
}

impl SnapshotClass {
    /// The parameters that a create gets.
    pub fn for_driver(&self) -> BTreeMap<String, String> {
        let plain = self.parameters.iter().filter(|(key, _)| !key.starts_with(RESERVED_PREFIX));
        plain.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Refuses a reserved key that means nothing, which as a rule is a typo.
    pub fn check_keys(&self) -> Result<(), String> {
        let is_known = |rest: &str| {
            let stem = rest.strip_suffix("-name").or_else(|| rest.strip_suffix("-namespace"));
            stem.is_some_and(|stem| SECRETS.contains(&stem))
        };
        let mut keys = self.parameters.keys();
        match keys.find(|key| key.strip_prefix(RESERVED_PREFIX).is_some_and(|it| !is_known(it))) {
            Some(key) => Err(format!("parameter {key} is unknown, and its prefix is reserved")),
            None => Ok(()),
        }
    }

    /// The secret with which a content's snapshot is looked up.
    pub fn look_up_secret(&self, content: &Content) -> Result<Option<ObjectKey>, String> {
        let stem = match content.kind {
            ContentKind::Single => LIST_SECRET,
            ContentKind::Group => GROUP_GET_SECRET,
        };
        let token = format!("${{{}content.name}}", content.kind.stem());
        let half = |suffix: &str, is_valid: fn(&str) -> bool| {
            let key = format!("{RESERVED_PREFIX}{stem}-{suffix}");
            match self.parameters.get(&key).map(|text| text.replace(&token, content.meta.name())) {
                Some(text) if !is_valid(&text) => Err(format!(
                    "parameter {key} does not give a valid {suffix}; its only token is {token}"
                )),
                text => Ok((text, key)),
            }
        };
        match (half("namespace", is_namespace)?, half("name", is_secret_name)?) {
            ((None, _), (None, _)) => Ok(None),
            ((Some(namespace), _), (Some(name), _)) => Ok(Some(ObjectKey::new(namespace, name))),
            ((Some(_), set), (None, missing)) | ((None, missing), (Some(_), set)) => {
                Err(format!("parameter {set} is set without {missing}"))
            }
        }
    }
}

/// A class in the table of its kind.
#[derive(Debug, PartialEq)]
pub struct ClassRecord<const IS_GROUP: bool>(pub SnapshotClass);
pub type SingleClass = ClassRecord<false>;
pub type GroupClass = ClassRecord<true>;

impl<const IS_GROUP: bool> Record for ClassRecord<IS_GROUP> {
    const RESOURCE: Resource =
        if IS_GROUP { Resource::GROUP_CLASSES } else { Resource::SNAPSHOT_CLASSES };
    type Wire = WireClass;

    fn fold(WireClass { metadata, driver, parameters }: WireClass, settings: &Settings) -> Self {
        Self(SnapshotClass { meta: metadata.fold(settings), driver, parameters })
    }

    fn meta(&self) -> &Meta {
        &self.0.meta
    }

    fn resource(settings: &Settings) -> Resource {
        kind_of(IS_GROUP).class_resource(settings)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireClass {
    metadata: WireMeta,
    driver: SmolStr,
    parameters: BTreeMap<String, String>,
}
wire!(WireClass);
