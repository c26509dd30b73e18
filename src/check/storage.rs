//! Looks at a driver's objects: which driver it is, its in-tree volumes, its open journal entries.

use std::time::Duration;

use anyhow::Result;
use chandler_controller::election::sanitize_name;
use chandler_controller::in_tree::InTreePlugin;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::live::ClusterReader;
use super::manifest::{self, items, text};
use super::report::Report;
use super::workload::Workload;

/// Picks the workload's driver from the CSIDrivers, by its Leases or by its name in the pod.
pub(super) fn driver_of(
    workload: &Workload,
    drivers: &[Value],
    leases: &[String],
) -> Option<String> {
    let pod = workload.object["spec"]["template"].to_string();
    let clues: [&dyn Fn(&str) -> bool; 3] = [
        &|name| leases.iter().any(|lease| lease.ends_with(&sanitize_name(name))),
        &|name| pod.contains(&format!("={name}\"")) || pod.contains(&format!("\"{name}\"")),
        &|_| true,
    ];
    clues.into_iter().find_map(|clue| {
        let drivers = drivers
            .iter()
            .filter(|object| object["kind"] == "CSIDriver" || object["kind"].is_null());
        let mut names = drivers.map(manifest::name).filter(|name| clue(name));
        match (names.next(), names.next()) {
            (Some(only), None) => Some(only.to_owned()),
            _ => None,
        }
    })
}

/// `are_ignored` says whether Chandler is told to leave such objects alone.
pub(super) async fn in_tree(
    live: &ClusterReader,
    plugin: InTreePlugin,
    are_ignored: bool,
    report: &mut Report,
) -> Result<()> {
    let names = |objects: Vec<Value>| -> Vec<String> {
        objects.iter().map(|object| manifest::name(object).to_owned()).collect()
    };
    let is_in_tree = |volume: &Value| !volume["spec"][plugin.source_field()].is_null();
    let volumes = names(live.list("/api/v1/persistentvolumes", is_in_tree).await?);
    let uses_plugin = |class: &Value| class["provisioner"] == plugin.provisioner();
    let classes = names(live.list("/apis/storage.k8s.io/v1/storageclasses", uses_plugin).await?);
    let fate =
        if are_ignored { "--ignore-in-tree-volumes leaves alone" } else { "Chandler serves" };
    for (kind, names) in [("PVs", volumes), ("classes", classes)] {
        report.line(format_args!("In-tree {kind}, which {fate}: {}", names.len()));
        report.list(&names);
    }
    Ok(())
}

/// Lists the open entries. With `wait`, those that outlast it are a problem.
pub(super) async fn journal(
    live: &ClusterReader,
    namespace: &str,
    driver: Option<&str>,
    wait: Option<Duration>,
    report: &mut Report,
) -> Result<()> {
    report.heading(format_args!("Journal in {namespace}:"));
    let deadline = Instant::now() + wait.unwrap_or_default();
    let open = loop {
        let Some(journals) = live.journals(namespace).await? else {
            report
                .line("Its CRD is not installed, so a crash can leak a volume. See chandler crds.");
            return Ok(());
        };
        let open = open_entries(&journals, driver);
        if open.is_empty() || Instant::now() >= deadline {
            break open;
        }
        sleep(Duration::from_secs(1)).await;
    };
    let found = format!("open entries, which only Chandler can settle: {}", open.len());
    match wait {
        _ if open.is_empty() => report.line("No open entries."),
        Some(_) => report.problem(found),
        None => report.line(format_args!("There are {found}")),
    }
    report.list(&open);
    Ok(())
}

fn open_entries(journals: &[Value], driver: Option<&str>) -> Vec<String> {
    let mut open = Vec::new();
    for journal in journals.iter().filter(|j| driver.is_none_or(|name| j["spec"]["driver"] == name))
    {
        let (object, created) =
            (manifest::name(journal), text(journal, "/metadata/creationTimestamp"));
        let describe =
            |entry| format!("{} in {object}, since {created}", text(entry, "/volumeName"));
        // An entry that was given up only records a possible leak. Chandler will not retry it.
        let entries =
            items(journal, "/spec/entries").iter().filter(|entry| entry["givenUp"].is_null());
        open.extend(entries.map(describe));
    }
    open
}
