//! What the roles in a set of manifests grant to a workload's account.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::manifest::{self, items, text};
use super::rights::{Right, Verdict};
use super::workload::Workload;

/// The namespace that a binding is confined to. `None` is the whole cluster.
type Reach<'a> = Option<&'a str>;

#[derive(Default)]
pub(super) struct Grants<'a> {
    rules: Vec<(Reach<'a>, &'a Value)>,
    /// Roles that are bound, but whose rules the manifests do not spell out.
    unseen: Vec<(Reach<'a>, &'a str)>,
}

impl<'a> Grants<'a> {
    /// `None` if the manifests bind nothing to the account.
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
            let grants = grants.get_or_insert_with(Self::default);
            let (kind, name) = (text(binding, "/roleRef/kind"), text(binding, "/roleRef/name"));
            let role = objects.iter().find(|role| {
                let is_near = kind == "ClusterRole" || Some(namespace(role)) == reach;
                role["kind"] == kind && manifest::name(role) == name && is_near
            });
            match role {
                Some(role) => grants.add(role, reach, objects),
                None => grants.unseen.push((reach, name)),
            }
        }
        grants
    }

    /// Adds a role's rules. Those of an aggregated ClusterRole are the rules of the ClusterRoles
    /// that it selects, which may be aggregated in turn.
    fn add(&mut self, role: &'a Value, reach: Reach<'a>, objects: &'a [Value]) {
        let (mut pending, mut visited) = (vec![role], BTreeSet::new());
        while let Some(role) = pending.pop() {
            let name = manifest::name(role);
            if !visited.insert(name) {
                continue;
            }
            let selectors = items(role, "/aggregationRule/clusterRoleSelectors");
            // A cluster overwrites an aggregated role's own rules, so they count only in an export.
            if selectors.is_empty() || !text(role, "/metadata/uid").is_empty() {
                self.rules.extend(items(role, "/rules").iter().map(|rule| (reach, rule)));
                continue;
            }
            for selector in selectors {
                let mut sources = selected(selector, objects);
                sources.retain(|source| manifest::name(source) != name);
                if sources.is_empty() {
                    self.unseen.push((reach, name));
                }
                pending.extend(sources);
            }
        }
    }

    pub fn verdict(&self, right: &Right, verb: &str) -> Verdict {
        let covers = |reach: Reach<'_>| reach.is_none() || reach == right.namespace.as_deref();
        if self.rules.iter().any(|(reach, rule)| covers(*reach) && allows(rule, right, verb)) {
            Verdict::Granted
        } else if self.unseen.iter().any(|(reach, _)| covers(*reach)) {
            Verdict::Unknown
        } else {
            Verdict::Missing
        }
    }

    pub fn unseen_roles(&self) -> BTreeSet<&str> {
        self.unseen.iter().map(|(_, name)| *name).collect()
    }
}

/// The ClusterRoles that a label selector picks. A malformed one picks none.
fn selected<'a>(selector: &Value, objects: &'a [Value]) -> Vec<&'a Value> {
    let selector = LabelSelector::deserialize(selector).ok();
    let Some(Ok(selector)) = selector.map(Selector::try_from) else { return Vec::new() };
    let is_picked = |role: &&Value| {
        let labels = role["metadata"]["labels"].as_object().into_iter().flatten();
        let labels: BTreeMap<_, _> = labels
            .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
            .collect();
        role["kind"] == "ClusterRole" && selector.matches(&labels)
    };
    objects.iter().filter(is_picked).collect()
}

fn allows(rule: &Value, right: &Right, verb: &str) -> bool {
    let has = |list, wanted: &str| items(rule, list).iter().any(|x| x == wanted || x == "*");
    let on_any_resource = right.resource.split_once('/').map(|(_, sub)| format!("*/{sub}"));
    let names = items(rule, "/resourceNames");
    has("/apiGroups", &right.group)
        && (has("/resources", right.resource)
            || on_any_resource.is_some_and(|pattern| has("/resources", &pattern)))
        && has("/verbs", verb)
        && (names.is_empty() || names.iter().any(|name| name.as_str() == right.name.as_deref()))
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
