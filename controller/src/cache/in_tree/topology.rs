//! In-tree PVs name their place with Kubernetes' zone and region keys, and drivers with their own.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use serde::Deserialize;
use smol_str::SmolStr;

use crate::base::in_tree::{Affinity, InTreePlugin};
use crate::cache::scheduling::NodeSelector;
use crate::cache::settings::LocalNode;

/// Between the zones of a label that has several.
pub const ZONE_SEPARATOR: &str = "__";

pub struct Keys {
    pub zone: &'static str,
    pub region: &'static str,
}

pub const GA: Keys =
    Keys { zone: "topology.kubernetes.io/zone", region: "topology.kubernetes.io/region" };
pub const BETA: Keys = Keys {
    zone: "failure-domain.beta.kubernetes.io/zone",
    region: "failure-domain.beta.kubernetes.io/region",
};

/// The labels of a PV that translation reads.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ZoneLabels {
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub ga: Option<SmolStr>,
    #[serde(rename = "failure-domain.beta.kubernetes.io/zone")]
    pub beta: Option<SmolStr>,
}

/// The one region of these zones, if they have one.
pub fn common_region<'a>(
    zones: impl IntoIterator<Item = &'a str>,
    region_of: fn(&str) -> Option<&str>,
) -> Option<&'a str> {
    let mut regions = zones.into_iter().map(region_of);
    let first = regions.next()??;
    regions.all(|region| region == Some(first)).then_some(first)
}

/// Rewrites the node affinity of a new PV, and returns the PV's labels.
pub fn translate_back(
    plugin: InTreePlugin,
    terms: &mut [NodeSelectorTerm],
) -> Result<BTreeMap<String, String>, &'static str> {
    let rules = plugin.rules();
    let zone_key = match (rules.affinity, rules.zone_key) {
        (Affinity::AsReported, _) | (_, None) => return Ok(BTreeMap::new()),
        (_, Some(key)) => key,
    };
    // A driver may report Kubernetes' keys beside its own.
    let is_beta = values(terms, GA.zone).is_empty() && !values(terms, BETA.zone).is_empty();
    let keys = if is_beta { BETA } else { GA };
    rename(terms, zone_key, keys.zone);
    let zones = values(terms, keys.zone);
    let all_zones = (!zones.is_empty()).then(|| zones.join(ZONE_SEPARATOR));
    let (zone, region) = match rules.affinity {
        Affinity::AsReported | Affinity::Zone => (all_zones, None),
        Affinity::RegionInZone(region_of) => {
            for term in &mut *terms {
                add_region(term, &keys, region_of)?;
            }
            // GCE's handle is made from this label, so such a PV could never be attached or deleted.
            let labelled = all_zones.as_ref().filter(|label| label.contains(ZONE_SEPARATOR));
            if plugin == InTreePlugin::GcePd
                && labelled.is_some_and(|label| {
                    common_region(label.split(ZONE_SEPARATOR), region_of).is_none()
                })
            {
                return Err("its accessible_topology has zones of several regions");
            }
            let mut regions = values(terms, keys.region);
            (all_zones, regions.pop().filter(|_| regions.is_empty()))
        }
        Affinity::RegionKey(region_key) => {
            rename(terms, region_key, keys.region);
            (zones.into_iter().next(), values(terms, keys.region).into_iter().next())
        }
    };
    let labels = [(keys.zone, zone), (keys.region, region)].into_iter();
    Ok(labels.filter_map(|(key, value)| Some((key.to_owned(), value?))).collect())
}

fn add_region(
    term: &mut NodeSelectorTerm,
    keys: &Keys,
    region_of: fn(&str) -> Option<&str>,
) -> Result<(), &'static str> {
    let alone = std::slice::from_ref(term);
    if !values(alone, keys.region).is_empty() {
        return Ok(());
    }
    let zones = values(alone, keys.zone);
    let region = common_region(zones.iter().map(String::as_str), region_of)
        .ok_or("its accessible_topology has no zone whose name gives a region")?;
    term.match_expressions.get_or_insert_default().push(NodeSelectorRequirement {
        key: keys.region.to_owned(),
        operator: "In".to_owned(),
        values: Some(vec![region.to_owned()]),
    });
    Ok(())
}

/// A key's values in all terms, sorted and each once.
fn values(terms: &[NodeSelectorTerm], key: &str) -> Vec<String> {
    let expressions = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
    let values = expressions.filter(|it| it.key == key).flat_map(|it| it.values.iter().flatten());
    BTreeSet::from_iter(values).into_iter().cloned().collect()
}

fn rename(terms: &mut [NodeSelectorTerm], from: &str, to: &str) {
    let expressions = terms.iter_mut().flat_map(|term| term.match_expressions.iter_mut().flatten());
    expressions.filter(|it| it.key == from).for_each(|it| to.clone_into(&mut it.key));
}

/// Whether a per-node instance's node can reach an in-tree PV. An old PV has only a zone label.
pub fn is_in_reach(
    plugin: InTreePlugin,
    node: &LocalNode,
    affinity: Option<&NodeSelector>,
    labels: &ZoneLabels,
) -> bool {
    let rules = plugin.rules();
    let reported = |key| node.segment.get(key).map(SmolStr::as_str);
    let zone = rules.zone_key.and_then(reported);
    let (zone, region) = match rules.affinity {
        Affinity::AsReported => (None, None),
        Affinity::Zone => (zone, None),
        Affinity::RegionInZone(region_of) => (zone, zone.and_then(region_of)),
        Affinity::RegionKey(key) => (zone, reported(key)),
    };
    let Some(affinity) = affinity else {
        let label = labels.ga.as_ref().or(labels.beta.as_ref());
        return label
            .zip(zone)
            .is_none_or(|(label, zone)| label.split(ZONE_SEPARATOR).any(|it| it == zone));
    };
    let added = [(GA.zone, zone), (BETA.zone, zone), (GA.region, region), (BETA.region, region)];
    let added = added.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let own = node.segment.pairs().iter().map(|(key, value)| (key.as_str(), value.as_str()));
    affinity.admits(&node.name, &added.chain(own).collect())
}
