//! Reads a VolumeAttributesClass, for a create or a modification.

use std::collections::BTreeMap;

use chandler_crds::Reason;
use serde::Deserialize;
use smol_str::SmolStr;

use super::Job;
use crate::clients::cluster::{ObjectKey, Resource};
use crate::model::queue::Failure;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireClass {
    driver_name: SmolStr,
    parameters: BTreeMap<String, String>,
}

/// The class's parameters, read live: many roles grant no watch on this kind.
pub async fn parameters(job: &Job, name: &SmolStr) -> Result<BTreeMap<String, String>, Failure> {
    let resource = job.settings().attributes_classes.unwrap_or(Resource::ATTRIBUTES_CLASSES);
    match job.api.get::<WireClass>(resource, &ObjectKey::cluster(name)).await? {
        Some(class) if class.driver_name == job.settings().driver => Ok(class.parameters),
        Some(class) => Err(Failure::new(
            Reason::InvalidClaim,
            format!("VolumeAttributesClass {name} has the driverName {}", class.driver_name),
        )),
        None => Err(Failure::new(
            Reason::AttributesMissing,
            format!("VolumeAttributesClass {name} does not exist"),
        )),
    }
}
