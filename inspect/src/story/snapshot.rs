//! The steps of a VolumeSnapshot.

use chandler_crds::{Reason, SnapshotOperationType};
use k8s_openapi::jiff::Timestamp;

use super::{Action, Object, State, Step};
use crate::facts::SnapshotFacts;
use crate::subject::Kind;

const ASK: &str = "Correct what the message names, or show it to an administrator.";
const CHECK_CONTROLLER: &str = "Ask an administrator to check the cluster's snapshot controller.";

pub fn tell(facts: &SnapshotFacts, now: Timestamp) -> Object {
    let snapshot = &facts.snapshot;
    let mut steps = vec![bind(facts, now), take(facts, now)];
    if let since @ Some(_) = snapshot.metadata.deletion_timestamp.as_ref() {
        steps.push(from_row(facts, SnapshotOperationType::Delete, Action::Delete, now).unwrap_or_else(|| {
            Step::new(Action::Delete, State::running_since(since, now), "It is being deleted, and a finalizer holds it.")
                .since(since)
                .or_advise("Wait for any claim that is being restored from it. If there is none, ask an administrator to check the snapshot controller.")
        }));
    }
    let class =
        snapshot.spec.volume_snapshot_class_name.as_ref().map(|name| format!("class {name}"));
    Object::new(Kind::VolumeSnapshot, &snapshot.metadata.name, &class.unwrap_or_default(), steps)
}

fn bind(facts: &SnapshotFacts, now: Timestamp) -> Step {
    let (status, since) =
        (&facts.snapshot.status, facts.snapshot.metadata.creation_timestamp.as_ref());
    let content = status.bound_volume_snapshot_content_name.as_ref();
    match (content.or(facts.operations.first().map(|row| &row.spec.content_name)), &status.error) {
        (Some(content), _) => {
            Step::new(Action::Bind, State::Done, format!("Its content is {content}."))
        }
        (None, Some(error)) => {
            Step::new(Action::Bind, State::Stuck, &error.message).since(since).advise(ASK)
        }
        (None, None) => Step::new(
            Action::Bind,
            State::running_since(since, now),
            "The snapshot controller has made no content for it yet.",
        )
        .since(since)
        .or_advise(CHECK_CONTROLLER),
    }
}

fn take(facts: &SnapshotFacts, now: Timestamp) -> Step {
    let status = &facts.snapshot.status;
    if status.ready_to_use {
        return Step::new(Action::Take, State::Done, "It is ready to use.");
    }
    if let Some(step) = from_row(facts, SnapshotOperationType::Create, Action::Take, now) {
        return step;
    }
    match (&status.error, &status.creation_time) {
        _ if status.bound_volume_snapshot_content_name.is_none() => {
            Step::new(Action::Take, State::Waiting, "")
        }
        (Some(error), _) => Step::new(Action::Take, State::Stuck, &error.message).advise(ASK),
        (None, Some(taken)) => {
            Step::new(Action::Take, State::Running, Reason::Uploading.meaning()).since(Some(taken))
        }
        (None, None) => Step::new(Action::Take, State::Running, "The driver has yet to take it."),
    }
}

fn from_row(
    facts: &SnapshotFacts,
    operation: SnapshotOperationType,
    action: Action,
    now: Timestamp,
) -> Option<Step> {
    let row = facts.operations.iter().find(|row| row.spec.operation_type == operation)?;
    Some(Step::from_row(action, &row.status, now))
}
