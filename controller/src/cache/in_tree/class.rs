//! An in-tree class in the CSI driver's terms.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use super::topology::{BETA, GA};
use crate::base::in_tree::InTreePlugin;
use crate::cache::class::{WireExpression, WireTerm};
use crate::cache::parameters::{FS_TYPE, RESERVED_PREFIX};

/// The vSphere driver takes these with a suffix.
const VSPHERE_PARAMETERS: [&str; 8] = [
    "cachereservation",
    "datastore",
    "diskformat",
    "diskstripes",
    "forceprovisioning",
    "hostfailurestotolerate",
    "iopslimit",
    "objectspacereservation",
];

/// The uses of Portworx's one secret.
const PORTWORX_SECRETS: [&str; 6] = [
    "provisioner",
    "controller-publish",
    "controller-expand",
    "node-stage",
    "node-publish",
    "node-expand",
];

/// Rewrites a class's parameters and `allowedTopologies`. Of two keys that say the same, such as
/// `zone` and `zones`, the later in order wins.
pub fn translate_class(
    plugin: InTreePlugin,
    parameters: &mut BTreeMap<String, String>,
    terms: &mut Vec<WireTerm>,
) -> Result<(), String> {
    let rules = plugin.rules();
    let mut zones: Option<Vec<SmolStr>> = None;
    for (key, value) in std::mem::take(parameters) {
        match key.to_lowercase().as_str() {
            "fstype" if rules.moves_fs_type => drop(parameters.insert(FS_TYPE.to_owned(), value)),
            "zone" if rules.has_zone_parameters => zones = Some(vec![value.into()]),
            "zones" if rules.has_zone_parameters => {
                zones = Some(value.split(',').map(SmolStr::from).collect());
            }
            _ => parameters
                .extend(driver_keys(plugin, key).into_iter().map(|key| (key, value.clone()))),
        }
    }
    let has = |wanted| parameters.keys().any(|key| key.eq_ignore_ascii_case(wanted));
    let switch = match plugin {
        // The plugin raised too low a rate to the volume type's minimum.
        InTreePlugin::AwsEbs if has("iopspergb") => Some("allowautoiopspergbincrease"),
        InTreePlugin::Vsphere => Some("csimigration"),
        _ => None,
    };
    parameters.extend(switch.map(|key| (key.to_owned(), "true".to_owned())));

    let Some(zone_key) = rules.zone_key else { return Ok(()) };
    if let Some(values) = zones {
        if !terms.is_empty() {
            return Err(
                "allowedTopologies and the parameter zone or zones exclude each other".to_owned()
            );
        }
        let expression = WireExpression { key: zone_key.into(), values };
        terms.push(WireTerm { match_label_expressions: vec![expression] });
    }
    for expression in terms.iter_mut().flat_map(|term| &mut term.match_label_expressions) {
        if expression.key == GA.zone || expression.key == BETA.zone {
            expression.key = zone_key.into();
        }
        if plugin == InTreePlugin::AzureDisk && expression.key == zone_key {
            // A number is the fault domain of a node without a zone, whose zone the driver leaves empty.
            let is_number = |zone: &&mut SmolStr| zone.bytes().all(|byte| byte.is_ascii_digit());
            expression
                .values
                .iter_mut()
                .filter(is_number)
                .for_each(|zone| *zone = SmolStr::default());
        }
    }
    Ok(())
}

/// The keys under which a parameter's value goes on.
fn driver_keys(plugin: InTreePlugin, key: String) -> Vec<String> {
    let lower = key.to_lowercase();
    match (plugin, lower.strip_prefix("openstorage.io/auth-secret-")) {
        (InTreePlugin::Portworx, Some(half @ ("name" | "namespace"))) => {
            PORTWORX_SECRETS.map(|stem| format!("{RESERVED_PREFIX}{stem}-secret-{half}")).into()
        }
        (InTreePlugin::Vsphere, _) if lower == "storagepolicyname" => vec![lower],
        (InTreePlugin::Vsphere, _) if VSPHERE_PARAMETERS.contains(&lower.as_str()) => {
            vec![format!("{lower}-migrationparam")]
        }
        (InTreePlugin::Vsphere, _) => Vec::new(),
        _ => vec![key],
    }
}
