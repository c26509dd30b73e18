//! Says what each resource's lists lack.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use super::ApiScope;
use super::cluster::Coverage;
use super::instances::{Instance, InstanceId};
use super::merger::Merger;
use crate::base::part::Part;
use crate::clients::cluster::Resource;
use crate::live::kind::Kind;

/// How many instances or drivers a warning names.
const NAMED: usize = 3;

impl Merger {
    pub fn warnings(&self, kind: Kind) -> Vec<String> {
        if kind == Kind::StorageController {
            return Vec::new();
        }
        let mut warnings = Vec::new();
        let mut add = |text: &str, names: Option<String>| {
            warnings.extend(names.map(|names| format!("{text}: {names}")));
        };
        let has_no_rows = self.instances.iter().next().is_none();
        if kind.is_provisioners() || has_no_rows || self.scope == ApiScope::Cluster {
            add("this API's own instance does not provision", self.own_absence.clone());
        }
        let instances = |is_meant: fn(&Instance) -> bool| {
            let makes_kind =
                |instance: &Instance| sole_maker(kind).is_none_or(|part| instance.leads(part));
            let meant = self.instances.iter().filter(|(_, it)| is_meant(it) && makes_kind(it));
            enumerate(meant.map(|(id, _): (&InstanceId, _)| id))
        };
        add(
            "rows are out of date for these silent instances",
            instances(|it| it.silent_from.is_some()),
        );
        add(
            "rows are still arriving from",
            instances(|it| !it.is_list_complete && it.silent_from.is_none()),
        );
        add("there are more rows than may be reported for", instances(|it| it.omits_rows));
        // The hub makes up for these two kinds itself, if it can read the cluster.
        if matches!(kind, Kind::Provision | Kind::CSIStorageCapacity) {
            let unread = |wanted: Coverage| {
                let is_read = |resource: Resource| {
                    kind == Kind::Provision || resource == Resource::CAPACITIES
                };
                let resources = self.cluster.coverage.iter();
                enumerate(
                    resources
                        .filter(|(it, coverage)| **coverage == wanted && is_read(**it))
                        .map(|(it, _)| it),
                )
            };
            add(
                "rows or reasons are missing, since this API may not watch",
                unread(Coverage::Denied),
            );
            add(
                "rows or reasons are missing, since this API has yet to read",
                unread(Coverage::Filling),
            );
        } else {
            add("no rows are reported for", enumerate(self.unreported(kind).iter()));
        }
        warnings
    }

    /// The drivers, and parts of drivers, that could have rows of the kind and have no instance.
    fn unreported(&self, kind: Kind) -> Vec<String> {
        let of_classes = self.cluster.classes.iter().map(|(_, class)| &class.provisioner);
        let mut drivers: BTreeSet<&SmolStr> =
            of_classes.filter(|driver| self.cluster.has_driver(driver)).collect();
        drivers.extend(self.instances.drivers());
        let mut missing = Vec::new();
        for driver in drivers {
            let Some((_, first)) = self.instances.of_driver(driver).next() else {
                missing.push(driver.to_string());
                continue;
            };
            for &part in &first.useful_parts {
                let is_led =
                    self.instances.of_driver(driver).any(|(_, instance)| instance.leads(part));
                // The snapshotter is not a default part, so only its own kind misses it.
                let is_missed =
                    sole_maker(kind).map_or(part != Part::Snapshotter, |maker| part == maker);
                if !is_led && is_missed {
                    missing.push(format!("the {part} of {driver}"));
                }
            }
        }
        missing
    }
}

/// The part that alone makes the rows of a kind, if there is one.
fn sole_maker(kind: Kind) -> Option<Part> {
    match kind {
        Kind::SnapshotOperation => Some(Part::Snapshotter),
        _ => kind.is_provisioners().then_some(Part::Provisioner),
    }
}

/// The first few, and how many more there are. `None` if there is none.
fn enumerate(mut items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let named: Vec<_> = items.by_ref().take(NAMED).map(|item| item.to_string()).collect();
    match items.count() {
        _ if named.is_empty() => None,
        0 => Some(named.join(", ")),
        more => Some(format!("{} and {more} more", named.join(", "))),
    }
}
