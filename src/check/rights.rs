//! The rights that a command line needs, and the list of those that an account lacks.

use std::fmt;

use chandler_controller::Part;
use chandler_controller::config::Config;

use super::arguments::Parsed;
use super::report::Report;
use super::swap::Swap;
use crate::flags::{Certificate, Sharing};

const STORAGE: &str = "storage.k8s.io";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io";
const GROUP_SNAPSHOTS: &str = "groupsnapshot.storage.k8s.io";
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
    let parsed = &swap.parsed;
    let mut rights = Vec::new();
    for (part, common) in parsed.parts() {
        rights.extend(of_part(part, parsed, namespace));
        let leases = right("get create update", "leases", LEASES);
        rights.extend(common.election.as_ref().map(|lease| leases.within(&lease.namespace)));
    }
    rights.extend(of_api(parsed, namespace));
    if parsed.tuning.sharing == Sharing::ClusterWide {
        rights.extend(of_cluster_wide());
    }
    if let Some((group, driver)) = swap.reports_to().zip(driver) {
        let resource = if parsed.is_per_node() { NODE_REPORT } else { REPORT };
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
    swap.parsed.is_per_node().then_some(right("create", REPORT, group).named(driver?))
}

fn of_part(part: Part, parsed: &Parsed, namespace: &str) -> Vec<Right> {
    let events = right("create patch", "events", "").or_lose("no events are written");
    let attributes = right("get", "volumeattributesclasses", STORAGE)
        .or_lose("claims that name a VolumeAttributesClass wait");
    let volumes = right("get list watch patch", "persistentvolumes", "");
    let mut rights =
        vec![right("get", "secrets", "").or_lose("classes and PVs that name a Secret do not work")];
    match part {
        Part::Provisioner => {
            rights.push(volumes);
            rights.extend(of_provisioner(&parsed.settings.controller, namespace));
            rights.extend([events, attributes]);
        }
        Part::Attacher => rights.extend([
            volumes,
            right("get list watch patch", "volumeattachments", STORAGE),
            right("patch", "volumeattachments/status", STORAGE),
            right("list watch", "csinodes", STORAGE),
        ]),
        Part::Resizer => rights.extend([
            volumes,
            right(READ, "persistentvolumeclaims", ""),
            right("patch", "persistentvolumeclaims/status", ""),
            events,
            attributes,
        ]),
        Part::Snapshotter => {
            rights.extend(of_snapshotter(parsed));
            rights.push(events);
        }
        // `Part` is open to other crates. A test fails for a part that is not listed here.
        _ => {}
    }
    rights
}

fn of_snapshotter(parsed: &Parsed) -> Vec<Right> {
    let mut rights = vec![
        right("get list watch patch", "volumesnapshotcontents", SNAPSHOTS),
        right("patch", "volumesnapshotcontents/status", SNAPSHOTS),
        right("list watch", "volumesnapshotclasses", SNAPSHOTS),
        right("get", "volumesnapshots", SNAPSHOTS)
            .or_lose("a deleted content that nobody releases stays, as with the Go snapshotter"),
    ];
    if !parsed.is_per_node() && parsed.tuning.snapshotter.as_ref().is_some_and(|it| it.groups) {
        let groups = [
            right("get list watch patch", "volumegroupsnapshotcontents", GROUP_SNAPSHOTS),
            right("patch", "volumegroupsnapshotcontents/status", GROUP_SNAPSHOTS),
            right("list watch", "volumegroupsnapshotclasses", GROUP_SNAPSHOTS),
        ];
        rights.extend(groups.map(|right| right.or_lose("no group snapshots")));
        let loss = "a deleted group content that nobody releases stays, as with the Go snapshotter";
        rights.push(right("get", "volumegroupsnapshots", GROUP_SNAPSHOTS).or_lose(loss));
    }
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

fn of_api(parsed: &Parsed, namespace: &str) -> Vec<Right> {
    let Some(api) = &parsed.settings.api else { return Vec::new() };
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
    if parsed.parts().all(|(_, part)| part.election.is_none()) {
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

/// Whether an account has a right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    Missing,
    /// Something that the check cannot see may grant it.
    Unknown,
}

/// The rights that were not found to be granted, each with only the verbs concerned.
#[derive(Default)]
pub(super) struct Gaps {
    missing: Vec<Right>,
    unknown: Vec<Right>,
}

impl Gaps {
    pub fn note(&mut self, right: &Right, verb: &'static str, verdict: Verdict) {
        let list = match verdict {
            Verdict::Granted => return,
            Verdict::Missing => &mut self.missing,
            Verdict::Unknown => &mut self.unknown,
        };
        match list.last_mut() {
            Some(last) if last.has_same_target(right) && last.loss == right.loss => {
                last.verbs.push(verb);
            }
            _ => list.push(Right { verbs: vec![verb], ..right.clone() }),
        }
    }

    pub fn has_unknowns(&self) -> bool {
        !self.unknown.is_empty()
    }

    pub fn list(&self, report: &mut Report) {
        if self.missing.is_empty() && self.unknown.is_empty() {
            report.line("None is missing.");
        }
        for right in &self.missing {
            match right.loss {
                None => report.problem(format_args!("it cannot {right}")),
                Some(loss) => report.line(format_args!("It cannot {right}: {loss}.")),
            }
        }
        for right in &self.unknown {
            match right.loss {
                None => report.unknown(format_args!("whether it can {right}, which is required")),
                Some(loss) => {
                    report.unknown(format_args!("whether it can {right}; if not, {loss}"))
                }
            }
        }
    }
}
