//! The discovery documents, in their aggregated and their legacy form.

use chandler_crds::{CATEGORY, VERSION};
use serde_json::{Value, json};

use crate::kind::Kind;

/// Without `delete`, the garbage collector and the namespace controller leave the rows alone.
const VERBS: [&str; 3] = ["get", "list", "watch"];

pub(super) fn aggregated(group: &str, kinds: &[&Kind]) -> Value {
    let resources = kinds.iter().map(|kind| {
        json!({
            "resource": kind.plural,
            "singularResource": kind.name.to_lowercase(),
            "responseKind": {"group": group, "version": VERSION, "kind": kind.name},
            "scope": kind.scope,
            "verbs": VERBS,
            "shortNames": kind.short_names,
            "categories": [CATEGORY],
        })
    });
    let version = json!({"version": VERSION, "freshness": "Current", "resources": Value::from_iter(resources)});
    json!({
        "kind": "APIGroupDiscoveryList",
        "apiVersion": "apidiscovery.k8s.io/v2",
        "metadata": {},
        "items": [{"metadata": {"name": group}, "versions": [version]}],
    })
}

pub(super) fn group_list(name: &str) -> Value {
    json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": [group(name)]})
}

pub(super) fn group(name: &str) -> Value {
    let version = json!({"groupVersion": format!("{name}/{VERSION}"), "version": VERSION});
    json!({
        "kind": "APIGroup",
        "apiVersion": "v1",
        "name": name,
        "versions": [version],
        "preferredVersion": version,
    })
}

pub(super) fn resource_list(group: &str, kinds: &[&Kind]) -> Value {
    let resources = kinds.iter().map(|kind| {
        json!({
            "name": kind.plural,
            "singularName": kind.name.to_lowercase(),
            "kind": kind.name,
            "namespaced": kind.is_namespaced(),
            "verbs": VERBS,
            "shortNames": kind.short_names,
            "categories": [CATEGORY],
        })
    });
    json!({
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": format!("{group}/{VERSION}"),
        "resources": Value::from_iter(resources),
    })
}
