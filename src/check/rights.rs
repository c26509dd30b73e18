//! The rights that a command line needs, and whether a manifest's roles grant them.

use std::fmt;

use chandler_controller::config::{Config, Part};
use serde_json::Value;

use super::manifest::{self, items, text};
use super::swap::Swap;
use super::workload::Workload;
use crate::flags::{Certificate, Settings, Sharing};

const STORAGE: &str = "storage.k8s.io";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io";
const REPORT: &str = "storagecontrollers/report";
const NODE_REPORT: &str = "storagecontrollers/nodereport";
const LEASES: &str = "coordination.k8s.io";
const READ: &str = "get list watch";

/// Some verbs on one resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Right {
    pub group: String,
    /// With its subresource, if any.
    pub resource: &'static str,
    pub verbs: Vec<&'static str>,
    /// `None` is the whole cluster.
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// What is lost without it. `None` means that Chandler cannot work.
    pub loss: Option<&'static str>,
}

fn right(verbs: &'static str, resource: &'static str, group: &str) -> Right {
    let verbs = verbs.split(' ').collect();
    Right { group: group.to_owned(), resource, verbs, namespace: None, name: None, loss: None }
}

impl Right {
    fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self }
    }

    fn named(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    fn or_lose(self, loss: &'static str) -> Self {
        Self { loss: Some(loss), ..self }
    }

    /// Whether both rights are about the same objects, whatever their verbs.
    fn has_same_target(&self, other: &Self) -> bool {
        self.group == other.group
            && self.resource == other.resource
            && self.namespace == other.namespace
            && self.name == other.name
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(f, "{} {}{dot}{}", self.verbs.join(", "), self.resource, self.group)?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

/// Every right that Chandler's container uses, each verb once, the required ones first.
pub(super) fn needed(swap: &Swap, namespace: &str, driver: Option<&str>) -> Vec<Right> {
    let config = &swap.settings.controller;
    let mut rights: Vec<_> =
        config.parts.iter().flat_map(|p| of_part(*p, config, namespace)).collect();
    rights.extend(of_api(&swap.settings, namespace));
    if swap.sharing == Sharing::ClusterWide {
        rights.extend(of_cluster_wide());
    }
    if let Some((group, driver)) = swap.reports_to().zip(driver) {
        let resource = if swap.is_per_node() { NODE_REPORT } else { REPORT };
        let loss = "the API gets none of this driver's rows";
        rights.push(right("create watch", resource, group).named(driver).or_lose(loss));
    }
    rights.sort_by_key(|right| right.loss.is_some());
    let mut distinct: Vec<Right> = Vec::new();
    for mut right in rights {
        for earlier in &distinct {
            if earlier.has_same_target(&right) {
                right.verbs.retain(|verb| !earlier.verbs.contains(verb));
            }
        }
        if !right.verbs.is_empty() {
            distinct.push(right);
        }
    }
    distinct
}

/// The right that a per-node account must not have, whether or not its instances report.
pub(super) fn excessive(swap: &Swap, driver: Option<&str>) -> Option<Right> {
    let group = swap.reports_to().unwrap_or(chandler_crds::DEFAULT_GROUP);
    swap.is_per_node().then_some(right("create", REPORT, group).named(driver?))
}

fn of_part(part: Part, config: &Config, namespace: &str) -> Vec<Right> {
    let events = right("create patch", "events", "").or_lose("no events are written");
    let attributes = right("get", "volumeattributesclasses", STORAGE)
        .or_lose("claims that name a VolumeAttributesClass wait");
    let mut rights = vec![
        right("get list watch patch", "persistentvolumes", ""),
        right("get", "secrets", "").or_lose("classes and PVs that name a Secret do not work"),
    ];
    match part {
        Part::Provisioner => {
            rights.extend(of_provisioner(config, namespace));
            rights.extend([events, attributes]);
        }
        Part::Attacher => rights.extend([
            right("get list watch patch", "volumeattachments", STORAGE),
            right("patch", "volumeattachments/status", STORAGE),
            right("list watch", "csinodes", STORAGE),
        ]),
        Part::Resizer => rights.extend([
            right(READ, "persistentvolumeclaims", ""),
            right("patch", "persistentvolumeclaims/status", ""),
            events,
            attributes,
        ]),
    }
    let leases = right("get create update", "leases", LEASES);
    rights.extend(config.part(part).election.as_ref().map(|lease| leases.within(&lease.namespace)));
    rights
}

fn of_provisioner(config: &Config, namespace: &str) -> Vec<Right> {
    let topology = "a driver with topology cannot provision";
    let restores = "snapshots cannot be restored";
    let mut rights = vec![
        right("create delete", "persistentvolumes", ""),
        right("get list watch update", "persistentvolumeclaims", ""),
        right("list watch", "storageclasses", STORAGE),
        right("list watch create patch delete", "provisionjournals", "chandler.dev")
            .within(namespace)
            .or_lose("a crash can leak a volume, as with the Go provisioner"),
        right("get", "namespaces", "")
            .within(namespace)
            .named(namespace)
            .or_lose("after a crash, a deleted claim's volume is kept as a Retain PV"),
        right("list watch", "volumeattachments", STORAGE)
            .or_lose("a deletion does not wait for the volume's detach"),
        right("get", "volumesnapshots", SNAPSHOTS).or_lose(restores),
        right("get", "volumesnapshotcontents", SNAPSHOTS).or_lose(restores),
        right("list update", "volumesnapshots", SNAPSHOTS)
            .or_lose("a snapshot can be deleted while it is being restored"),
    ];
    if config.node_deployment.is_none() {
        rights.extend([
            right("list watch", "nodes", "").or_lose(topology),
            right("list watch", "csinodes", STORAGE).or_lose(topology),
            right("list watch", "pods", "")
                .or_lose("no capacity admission, and no waiting pods in rows"),
        ]);
    } else if config.capacity.admission {
        rights.extend([
            right("list", "nodes", "").or_lose("steering ignores cordons and selectors"),
            right("list", "pods", "").or_lose("a pod's claims are not admitted together"),
        ]);
    }
    if config.capacity.admission {
        rights.push(right("list watch", "csidrivers", STORAGE).or_lose("no capacity admission"));
    }
    if config.gates.cross_namespace_sources {
        rights.push(right("list watch", "referencegrants", "gateway.networking.k8s.io"));
    }
    if let Some(publish) = &config.capacity.publish {
        let objects = right("list watch create patch delete", "csistoragecapacities", STORAGE);
        let owners = [right("get", "pods", ""), right("get", "replicasets", "apps")];
        let level = publish.owner.as_ref().map_or(0, |owner| owner.level.max(1) as usize);
        let all = owners.into_iter().take(level).chain([objects]);
        rights.extend(all.map(|right| right.within(&publish.namespace)));
    }
    rights
}

fn of_api(settings: &Settings, namespace: &str) -> Vec<Right> {
    let Some(api) = &settings.api else { return Vec::new() };
    let registration =
        |verbs| right(verbs, "apiservices", "apiregistration.k8s.io").named(&api.registration());
    let unserved = "claims have no rows while no provisioner leads";
    let mut rights = vec![
        right("create", "tokenreviews", "authentication.k8s.io"),
        right("create", "subjectaccessreviews", "authorization.k8s.io"),
        right(READ, "configmaps", "")
            .within("kube-system")
            .named("extension-apiserver-authentication"),
        right("list watch", "persistentvolumeclaims", "").or_lose(unserved),
        right("list watch", "storageclasses", STORAGE).or_lose(unserved),
    ];
    // With an election, the API's Lease is covered by the right that the parts need.
    let config = &settings.controller;
    if config.parts.iter().all(|part| config.part(*part).election.is_none()) {
        let loss = "after a restart, the API's watchers may miss changes";
        rights.push(right("get create update", "leases", LEASES).within(namespace).or_lose(loss));
    }
    if let Certificate::Managed { secret } = &api.certificate {
        rights.push(right("get update", "secrets", "").within(namespace).named(secret));
        rights.push(registration("get patch"));
    }
    if api.unregister_with_namespace {
        let loss = "deleting this namespace leaves an APIService that blocks every namespace";
        rights.push(right("list watch", "namespaces", "").named(namespace).or_lose(loss));
        rights.push(registration("get delete").or_lose(loss));
    }
    rights
}

fn of_cluster_wide() -> Vec<Right> {
    let core = ["persistentvolumeclaims", "persistentvolumes", "pods", "nodes", "events"];
    let storage = ["storageclasses", "csidrivers", "csinodes", "csistoragecapacities"];
    let all = core.map(|name| (name, "")).into_iter().chain(storage.map(|name| (name, STORAGE)));
    let loss = "the API knows less about drivers that do not report";
    all.map(|(resource, group)| right("list watch", resource, group).or_lose(loss)).collect()
}

/// The rules that a manifest binds to a workload's account.
pub(super) struct Grants<'a> {
    /// Each rule, with the namespace that it is confined to.
    rules: Vec<(Option<&'a str>, &'a Value)>,
    /// Roles that are bound, but that the manifest does not spell out.
    pub unseen: Vec<&'a str>,
}

impl<'a> Grants<'a> {
    /// `None` if the manifest binds nothing to the account.
    pub fn of(objects: &'a [Value], workload: &'a Workload) -> Option<Self> {
        let namespace = |object| manifest::namespace(object, &workload.namespace);
        let mut grants = None;
        for binding in objects {
            let reach = match text(binding, "/kind") {
                "ClusterRoleBinding" => None,
                "RoleBinding" => Some(namespace(binding)),
                _ => continue,
            };
            if !items(binding, "/subjects").iter().any(|s| is_account(s, reach, workload)) {
                continue;
            }
            let grants = grants.get_or_insert(Self { rules: Vec::new(), unseen: Vec::new() });
            let (kind, name) = (text(binding, "/roleRef/kind"), text(binding, "/roleRef/name"));
            let role = objects.iter().find(|role| {
                let is_near = kind == "ClusterRole" || Some(namespace(role)) == reach;
                role["kind"] == kind && manifest::name(role) == name && is_near
            });
            match role.filter(|role| role["aggregationRule"].is_null()) {
                Some(role) => grants.rules.extend(items(role, "/rules").iter().map(|r| (reach, r))),
                None => grants.unseen.push(name),
            }
        }
        grants
    }

    pub fn allow(&self, right: &Right, verb: &str) -> bool {
        self.rules.iter().any(|(reach, rule)| {
            let has = |list, wanted| items(rule, list).iter().any(|x| x == wanted || x == "*");
            let names = items(rule, "/resourceNames");
            reach.is_none_or(|reach| right.namespace.as_deref() == Some(reach))
                && has("/apiGroups", right.group.as_str())
                && has("/resources", right.resource)
                && has("/verbs", verb)
                && (names.is_empty() || names.iter().any(|n| n.as_str() == right.name.as_deref()))
        })
    }
}

fn is_account(subject: &Value, binding_namespace: Option<&str>, workload: &Workload) -> bool {
    let name = text(subject, "/name");
    match text(subject, "/kind") {
        "ServiceAccount" => {
            let namespace = subject["namespace"].as_str().or(binding_namespace);
            name == workload.service_account && namespace == Some(&workload.namespace)
        }
        "Group" => workload.groups().iter().any(|group| group == name),
        _ => name == workload.user(),
    }
}
