//! kube-apiserver's audit log, which counts service accounts' requests exactly.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::object::Object;

/// One request to kube-apiserver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The verb, as RBAC spells it.
    pub verb: String,
    /// The resource, such as `persistentvolumeclaims/status`; empty for other paths.
    pub resource: String,
    /// The object's name, if the request has one.
    pub name: String,
    /// The path and query.
    pub uri: String,
    /// The reply's HTTP status.
    pub code: u64,
}

pub(super) fn configure(dir: &Path) -> Result<[&'static str; 2]> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
    });
    std::fs::write(dir.join("audit-policy.json"), policy.to_string())?;
    Ok(["--audit-policy-file=audit-policy.json", "--audit-log-path=audit.jsonl"])
}

pub(super) fn requests(dir: &Path, user: &str) -> Result<Vec<Request>> {
    let log = std::fs::read_to_string(dir.join("audit.jsonl")).context("the audit log is off")?;
    // A watch is logged when it starts and again when it ends.
    let mut seen = HashSet::new();
    let entries = log.lines().filter(|line| line.contains(user));
    Ok(entries
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|entry| entry.text("/user/username") == user)
        .filter(|entry| seen.insert(entry.text("/auditID").to_owned()))
        .map(|entry| Request {
            verb: entry.text("/verb").to_owned(),
            resource: match entry.text("/objectRef/subresource") {
                "" => entry.text("/objectRef/resource").to_owned(),
                part => format!("{}/{part}", entry.text("/objectRef/resource")),
            },
            name: entry.text("/objectRef/name").to_owned(),
            uri: entry.text("/requestURI").to_owned(),
            code: entry["responseStatus"]["code"].as_u64().unwrap_or_default(),
        })
        .collect())
}
