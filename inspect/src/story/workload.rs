//! The steps of a pod and of a StatefulSet.

use k8s_openapi::jiff::Timestamp;

use super::{Action, Object, State, Step};
use crate::facts::WithEvents;
use crate::objects::{EventType, Pod, StatefulSet};
use crate::subject::Kind;

pub fn tell_set(set: &WithEvents<StatefulSet>, pods: usize, now: Timestamp) -> Object {
    let wanted = set.object.spec.replicas;
    let count = format!("{pods} of {wanted} pods exist.");
    let step = match set.events.last() {
        _ if pods >= wanted => Step::new(Action::Create, State::Done, count),
        Some(event) if event.r#type == EventType::Warning => Step::from_event(
            Action::Create,
            event,
            now,
        )
        .or_advise(
            "Correct the StatefulSet, or ask an administrator if a quota or a policy refuses it.",
        ),
        _ => Step::new(
            Action::Create,
            State::Waiting,
            format!("{count} As a rule, the next is created once the last is ready."),
        ),
    };
    Object::new(Kind::StatefulSet, &set.object.metadata.name, "", vec![step])
}

/// `claims` are the claims of the whole story.
pub fn tell_pod(facts: &WithEvents<Pod>, claims: &[Object], now: Timestamp) -> Object {
    let pod = &facts.object;
    let own = Vec::from_iter(claims.iter().filter(|claim| pod.uses(&claim.name)));
    let detail = if pod.claims().is_empty() { "no claims" } else { "" };
    Object::new(
        Kind::Pod,
        &pod.metadata.name,
        detail,
        vec![schedule(pod, &own, now), mount(facts, &own, now)],
    )
}

fn schedule(pod: &Pod, claims: &[&Object], now: Timestamp) -> Step {
    if let Some(node) = &pod.spec.node_name {
        return Step::new(Action::Schedule, State::Done, format!("It is on the node {node}."));
    }
    let verdict = pod.status.conditions.iter().find(|condition| condition.r#type == "PodScheduled");
    // The scheduler's verdict then only repeats what the claim's own step says better.
    if let Some(claim) = claims.iter().find(|claim| claim.state() >= State::Running) {
        let said =
            verdict.map(|it| format!(" The scheduler says: {}", it.message)).unwrap_or_default();
        return Step::new(
            Action::Schedule,
            State::Waiting,
            format!("It waits for pvc/{}.{said}", claim.name),
        );
    }
    match verdict {
        Some(verdict) => Step::new(Action::Schedule, State::Stuck, &verdict.message)
            .because(&verdict.reason)
            .since(verdict.last_transition_time.as_ref())
            .advise("Change what the scheduler objects to, or ask an administrator for a node that fits."),
        None => {
            let since = pod.metadata.creation_timestamp.as_ref();
            Step::new(Action::Schedule, State::running_since(since, now), "No scheduler has placed it yet.")
                .since(since)
                .or_advise("Check the pod's schedulerName, or ask an administrator to check the scheduler.")
        }
    }
}

fn mount(facts: &WithEvents<Pod>, claims: &[&Object], now: Timestamp) -> Step {
    let pod = &facts.object;
    if pod.has_ended() {
        return Step::new(Action::Mount, State::Done, "The pod has ended, and needs no volume.");
    }
    if pod.has_mounted() {
        return Step::new(Action::Mount, State::Done, "Its volumes are mounted.");
    }
    let steps = claims.iter().flat_map(|claim| &claim.steps);
    let needed = steps.filter(|step| !matches!(step.action, Action::Expand | Action::Modify));
    let volumes = needed.map(|step| step.state).max().unwrap_or(State::Done);
    if pod.spec.node_name.is_none() || volumes >= State::Waiting {
        return Step::new(Action::Mount, State::Waiting, "");
    }
    match facts.events.iter().rfind(|event| ["FailedMount", "FailedMapVolume"].contains(&&*event.reason)) {
        Some(event) => Step::from_event(Action::Mount, event, now).or_advise(
            "If the message names a Secret or ConfigMap, create it. Otherwise ask an administrator to read the log of the driver's node plugin.",
        ),
        None if volumes == State::Unknown => Step::new(Action::Mount, State::Unknown, ""),
        None => Step::new(Action::Mount, State::Running, "The kubelet has yet to mount its volumes."),
    }
}
