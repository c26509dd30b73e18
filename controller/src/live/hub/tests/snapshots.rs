//! SnapshotOperations in reports.

use chandler_crds::SnapshotOperation;
use serde_json::json;

use super::*;
use crate::live::Outbox;
use crate::live::tests::{drain, leading, queue};

fn operation(content: &str) -> SnapshotOperation {
    let row = json!({
        "metadata": { "namespace": "ns", "name": "nightly" },
        "spec": { "driver": DRIVER, "type": "Create", "snapshotKind": "VolumeSnapshot", "snapshotName": "nightly", "contentName": content },
        "status": { "phase": "Blocked", "reason": "Uploading", "message": "", "since": "2026-01-01T00:00:00Z", "attempts": 1 },
    });
    serde_json::from_value(row).unwrap()
}

#[test]
fn a_hub_that_lacks_the_kind_finds_it_in_no_field_that_it_reads() {
    let outbox = leading(None, 1);
    outbox.snapshots().open(1, vec![operation("c")]);
    outbox.sinks().queues.put(queue("q", ""));
    let mut report = json!(outbox.take().unwrap());
    assert!(report.as_object_mut().unwrap().remove("snapshotChanges").is_some());
    assert!(!report.to_string().contains("SnapshotOperation"));
    // That is also what a reporter without the kind sends.
    let older: Report = serde_json::from_str(&report.to_string()).unwrap();
    Server::new().take("p", &older).unwrap();
}

#[test]
fn no_instance_replaces_or_removes_the_row_of_another() {
    let mut server = Server::new();
    let mut deliver = |outbox: &Outbox| {
        drain(outbox).iter().for_each(|report| server.take("p", report).unwrap());
        let rows = server.rows::<SnapshotOperation>();
        let describe = |row: &Value| {
            (
                row["spec"]["contentName"].as_str().unwrap().to_owned(),
                row["metadata"]["name"] == "nightly",
            )
        };
        Vec::from_iter(rows.iter().map(describe))
    };
    let [first, second] = ["a", "b"].map(|node| leading(Some(node), 1));
    first.snapshots().open(1, vec![operation("first")]);
    deliver(&first);
    second.snapshots().open(1, vec![operation("second")]);
    assert_eq!(deliver(&second), [("first".into(), true), ("second".into(), false)]);
    first.snapshots().remove(Some("ns"), "nightly");
    assert_eq!(deliver(&first), [("second".into(), false)]);
    second.snapshots().put(operation("changed"));
    assert_eq!(deliver(&second), [("changed".into(), false)]);
    second.snapshots().close();
    assert_eq!(deliver(&second), []);
}
