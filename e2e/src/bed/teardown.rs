//! The end of a test: the report of a failure, and the clean-up that others depend on.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::Bed;
use crate::kind::*;
use crate::object::Object;
use crate::process::{read_lossy, tail};
use crate::rest::{Rest, brief, status_code};

const SHOWN_KINDS: [Kind; 12] = [
    CLASS,
    CLAIM,
    VOLUME,
    ATTACHMENT,
    POD,
    SNAPSHOT,
    SNAPSHOT_CONTENT,
    GROUP_SNAPSHOT,
    GROUP_CONTENT,
    CAPACITY,
    JOURNAL,
    LEASE,
];
const SHOWN_OBJECTS: usize = 8;
const SHOWN_EVENTS: usize = 40;
const SHOWN_LOG_LINES: usize = 60;
const SHOWN_CLUSTER_LOG_LINES: usize = 4;

/// What controllers make on a test's behalf, with each kind before those that it would recreate.
const DERIVED_KINDS: [Kind; 7] = [STATEFUL_SET, POD, CLAIM, ATTACHMENT, VOLUME, CAPACITY, JOURNAL];

impl Bed {
    /// The logs, objects and events that explain the bed's present state.
    pub async fn report(&self) -> String {
        let mut report = String::new();
        let mut section = |title: &str, body: &str| {
            if !body.is_empty() {
                writeln!(report, "---- {title}\n{body}").ok();
            }
        };
        for (dir, lines) in
            [(self.cluster.dir(), SHOWN_CLUSTER_LOG_LINES), (&self.dir, SHOWN_LOG_LINES)]
        {
            for log in logs(dir) {
                let name = log.strip_prefix(dir).unwrap_or(&log).display();
                section(&format!("end of {name}"), &tail(&read_lossy(&log), lines));
            }
        }
        for kind in SHOWN_KINDS {
            let objects = self.list(kind).await.unwrap_or_default();
            let title = format!("{} ({})", kind.plural, objects.len());
            let shown = objects.into_iter().take(SHOWN_OBJECTS).map(|o| brief(o).to_string());
            section(&title, &shown.collect::<Vec<_>>().join("\n"));
        }
        let mut events = self.list(EVENT).await.unwrap_or_default();
        events.sort_by_key(|event| event.text("/metadata/resourceVersion").parse::<u64>().ok());
        let events = events.iter().map(|event| {
            ["/involvedObject/name", "/reason", "/message"].map(|at| event.text(at)).join(": ")
        });
        section("events", &tail(&events.collect::<Vec<_>>().join("\n"), SHOWN_EVENTS));
        report
    }

    /// Removes whatever could cost or disturb a later test on the same cluster.
    ///
    /// The emptied namespaces stay: deleting one takes a request for every resource, and waits for
    /// as long as any other test has its APIService down.
    pub(super) async fn clean_up(&self) -> Result<()> {
        remove(self, API_SERVICE, &self.api_service()).await?;
        for kind in DERIVED_KINDS {
            for object in self.list(kind).await? {
                let rest = self.in_namespace(object.text("/metadata/namespace"));
                remove(&rest, kind, object.name()).await?;
            }
        }
        let created = self.created.lock().clone();
        for (kind, namespace, name) in created {
            if kind != NAMESPACE && !DERIVED_KINDS.contains(&kind) {
                remove(&self.in_namespace(&namespace), kind, &name).await?;
            }
        }
        Ok(())
    }
}

async fn remove(rest: &Rest, kind: Kind, name: &str) -> Result<()> {
    let removal = async {
        rest.delete(kind, name).await?;
        rest.patch(kind, name, json!({"metadata": {"finalizers": null}})).await
    };
    match removal.await {
        Err(error) if status_code(&error) != Some(404) => Err(error),
        _ => Ok(()),
    }
}

fn logs(dir: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(logs(&path));
        } else if path.extension().is_some_and(|extension| extension == "log") {
            found.push(path);
        }
    }
    found.sort();
    found
}
