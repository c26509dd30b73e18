//! The outbox's bounds, and what the tests of this layer share.

use chandler_crds::{StorageController, WorkQueue, WorkQueueSpec, WorkQueueStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Outbox;
use super::report::{MAX_REPORT_BYTES, MAX_ROW_BYTES, Report, max_rows};
use crate::testing::DRIVER;

pub fn queue(name: &str, text: &str) -> WorkQueue {
    WorkQueue {
        metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
        spec: WorkQueueSpec { driver: DRIVER.to_owned(), queue: text.to_owned(), workers: 1 },
        status: WorkQueueStatus {
            queued: 0,
            in_flight: 0,
            backing_off: 0,
            blocked: 0,
            oldest_queued_time: None,
        },
    }
}

/// The outbox of an instance that leads the provisioner, with its first list begun.
pub fn leading(node: Option<&str>, epoch: u64) -> Outbox {
    let (outbox, mut row) = (Outbox::for_reporter(node), StorageController::default());
    (row.spec.driver, row.spec.node_name) = (DRIVER.to_owned(), node.map(str::to_owned));
    row.spec.parts = vec!["provisioner".to_owned()];
    outbox.sinks().queues.open(epoch, Vec::new());
    outbox.sinks().capacities.open(epoch, Vec::new());
    outbox.own_row().open(epoch, vec![row]);
    outbox.begin_list();
    outbox
}

pub fn drain(outbox: &Outbox) -> Vec<Report> {
    std::iter::from_fn(|| outbox.take()).collect()
}

#[test]
fn changes_to_a_row_are_folded_and_an_unchanged_one_is_not_sent() {
    let outbox = leading(None, 1);
    drain(&outbox);
    (0..1000).for_each(|round| outbox.sinks().queues.put(queue("q", &round.to_string())));
    assert_eq!(Vec::from_iter(drain(&outbox).iter().map(|report| report.changes.len())), [1]);
    outbox.sinks().queues.put(queue("q", "999"));
    assert!(outbox.take().is_none());
}

#[test]
fn removals_that_nobody_takes_give_way_to_a_new_list() {
    let outbox = leading(None, 1);
    drain(&outbox);
    for name in (0..5000).map(|index| format!("q{index}")) {
        outbox.sinks().queues.put(queue(&name, ""));
        outbox.sinks().queues.remove(None, &name);
    }
    let reports = drain(&outbox);
    assert!(reports[0].begins_list);
    assert!(reports.iter().map(|report| report.changes.len()).sum::<usize>() <= max_rows(true));
}

#[test]
fn a_reporter_keeps_the_limits_and_says_that_rows_are_missing() {
    let outbox = leading(Some("a"), 1);
    drain(&outbox);
    outbox.sinks().queues.put(queue("huge", &"x".repeat(MAX_ROW_BYTES)));
    (0..1100)
        .for_each(|index| outbox.sinks().queues.put(queue(&format!("q{index}"), &"x".repeat(500))));
    let reports = drain(&outbox);
    assert_eq!(reports.iter().map(|report| report.changes.len()).sum::<usize>(), max_rows(true));
    assert!(reports.iter().all(|report| report.omits_rows));
    assert!(
        reports.iter().all(|report| serde_json::to_vec(report).unwrap().len() <= MAX_REPORT_BYTES)
    );
}
