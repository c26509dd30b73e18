//! Turns the facts about an object into its story: the steps that it and its storage go through,
//! and where they stand. Nothing here does I/O.

mod claim;
mod snapshot;
mod step;
#[cfg(test)]
mod tests;
mod workload;

use chandler_crds::text::sanitize;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

pub use self::step::{Action, State, Step};
use crate::facts::Facts;
use crate::reader::{HOW_TO_GET_AN_API, Unreadable};
use crate::subject::{Kind, Subject};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Story {
    #[serde(flatten)]
    pub subject: Subject,
    /// The most urgent state of any step.
    pub state: State,
    /// One sentence that names the step which holds the others up.
    pub summary: String,
    pub objects: Vec<Object>,
    /// What the story lacks, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Object {
    pub kind: Kind,
    pub name: String,
    /// Such as a claim's size and class.
    pub detail: String,
    pub steps: Vec<Step>,
}

impl Object {
    fn new(kind: Kind, name: &str, detail: &str, steps: Vec<Step>) -> Self {
        Self { kind, name: sanitize(name, 253), detail: sanitize(detail, 512), steps }
    }

    fn state(&self) -> State {
        self.steps.iter().map(|step| step.state).max().unwrap_or(State::Done)
    }
}

pub fn tell(subject: &Subject, facts: &Facts, now: Timestamp) -> Story {
    let mut claims =
        Vec::from_iter(facts.claims.iter().map(|claim| claim::tell(claim, &facts.pods, now)));
    let pods = Vec::from_iter(facts.pods.iter().map(|pod| workload::tell_pod(pod, &claims, now)));

    let mut objects = Vec::new();
    let pod_count = pods.len() + facts.omitted_pods;
    objects.extend(facts.set.iter().map(|set| workload::tell_set(set, pod_count, now)));
    for (told, pod) in pods.into_iter().zip(&facts.pods) {
        objects.push(told);
        objects.extend(claims.extract_if(.., |claim| pod.object.uses(&claim.name)));
    }
    objects.extend(claims);
    objects.extend(facts.snapshots.iter().map(|snapshot| snapshot::tell(snapshot, now)));
    objects.sort_by_key(|object| object.kind != subject.kind || object.name != subject.name);

    let (state, summary) = summarize(subject, &objects);
    Story { subject: subject.clone(), state, summary, objects, notes: notes(facts) }
}

fn summarize(subject: &Subject, objects: &[Object]) -> (State, String) {
    let steps =
        objects.iter().flat_map(|object| object.steps.iter().map(move |step| (object, step)));
    // Of equally urgent steps, one with a reason is the likeliest cause, and then one of storage.
    let cause = steps.rev().max_by_key(|(object, step)| {
        (step.state, step.reason.is_some(), !matches!(object.kind, Kind::Pod | Kind::StatefulSet))
    });
    let Some((object, step)) = cause.filter(|(_, step)| step.state != State::Done) else {
        return (State::Done, format!("{subject} waits for no storage."));
    };
    let verb = match step.state {
        State::Stuck => "is stuck at",
        State::Unknown => "may be waiting at",
        _ => "is waiting at",
    };
    let mut summary = format!("{subject} {verb} {}", step.action);
    if object.kind != subject.kind || object.name != subject.name {
        summary += &format!(" of {}/{}", object.kind, object.name);
    }
    summary.extend(step.reason.iter().map(|reason| format!(": {reason}")));
    (step.state, summary + ".")
}

fn notes(facts: &Facts) -> Vec<String> {
    let mut notes = Vec::new();
    for (count, what) in [(facts.omitted_pods, "pods"), (facts.omitted_claims, "claims")] {
        if count > 0 {
            notes
                .push(format!("{count} more {what} are not shown. Ask about one of them by name."));
        }
    }
    if facts.lacks_api {
        notes.push(format!("This cluster serves no Chandler API, so the reasons here come from events. {HOW_TO_GET_AN_API}"));
    }
    for (cause, resources) in &facts.unread {
        let resources = Vec::from_iter(resources.iter().copied()).join(", ");
        notes.push(match cause {
            Unreadable::Forbidden => format!(
                "You may not read {resources}. An administrator who runs this command sees more."
            ),
            _ => format!("Could not read {resources}: {cause}."),
        });
    }
    notes
}
