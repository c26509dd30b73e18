//! The steps of a claim. Each takes the best source that could be read: Chandler's row, then the
//! objects' own status, then events.

use std::collections::BTreeMap;

use chandler_crds::{OperationType, Phase, Reason, VolumeOperation, quantity};
use k8s_openapi::jiff::Timestamp;

use super::{Action, Object, State, Step};
use crate::facts::{ClaimFacts, Found, WithEvents};
use crate::objects::{Claim, ClaimPhase, Event, EventType, Pod, holding};
use crate::reader::reason_named;
use crate::subject::Kind;

const ASK: &str = "Show this to an administrator, who can read the driver's log.";

/// After one of these events, earlier troubles are over.
const SUCCESSES: [&str; 3] =
    ["ProvisioningSucceeded", "VolumeResizeSuccessful", "VolumeModifySuccessful"];

pub fn tell(facts: &ClaimFacts, pods: &[WithEvents<Pod>], now: Timestamp) -> Object {
    let told =
        |detail: &str, steps| Object::new(Kind::PersistentVolumeClaim, &facts.name, detail, steps);
    let claim = match &facts.claim {
        Found::Present(claim) => claim,
        Found::Unreadable => {
            return told(
                "",
                vec![Step::new(Action::Provision, State::Unknown, "The claim could not be read.")],
            );
        }
        Found::Absent => {
            let step = Step::new(Action::Create, State::Stuck, "The claim does not exist.");
            return told(
                "",
                vec![
                    step.because("ClaimMissing")
                        .advise("Create the claim, or name one that exists."),
                ],
            );
        }
    };
    let users = pods.iter().filter(|pod| pod.object.uses(&facts.name) && !pod.object.has_ended());
    let teller = Teller { facts, claim, users: users.collect(), now };
    let mut steps = Vec::from(teller.provision_and_bind());
    steps.extend(teller.detaches());
    steps.extend(teller.attaches());
    steps.extend([teller.expand(), teller.modify(), teller.delete()].into_iter().flatten());

    let class = claim.spec.storage_class_name.as_deref().filter(|name| !name.is_empty());
    let class = class.map_or_else(|| "no class".to_owned(), |name| format!("class {name}"));
    told(&format!("{}, {class}", claim.spec.resources.requests.storage), steps)
}

struct Teller<'a> {
    facts: &'a ClaimFacts,
    claim: &'a Claim,
    users: Vec<&'a WithEvents<Pod>>,
    now: Timestamp,
}

impl Teller<'_> {
    fn provision_and_bind(&self) -> [Step; 2] {
        let volume = &self.claim.spec.volume_name;
        let provisioned = Step::new(Action::Provision, State::Done, "");
        let bind = match (self.claim.status.phase, &self.facts.provision) {
            (ClaimPhase::Bound, _) => {
                Step::new(Action::Bind, State::Done, format!("Its volume is {volume}."))
            }
            (ClaimPhase::Lost, _) => Step::new(
                Action::Bind,
                State::Stuck,
                format!("Its volume {volume} is gone, or bound to another claim."),
            )
            .because("ClaimLost")
            .advise("Keep the claim, and ask an administrator to restore the PersistentVolume."),
            (ClaimPhase::Pending, Some(row))
                if row.status.operation.phase == Phase::Provisioned =>
            {
                Step::from_row(Action::Bind, &row.status.operation, self.now)
            }
            (ClaimPhase::Pending, _) => {
                return [self.provision(), Step::new(Action::Bind, State::Waiting, "")];
            }
        };
        [provisioned, bind]
    }

    fn provision(&self) -> Step {
        if let Some(row) = &self.facts.provision {
            return Step::from_row(Action::Provision, &row.status.operation, self.now);
        }
        let since = self.claim.metadata.creation_timestamp.as_ref();
        match self.trouble(|event| event.r#type == EventType::Warning).or(self.facts.events.last())
        {
            Some(event) if awaits_pod(event) && self.users.is_empty() => {
                let reason = Reason::NoPod;
                Step::new(Action::Provision, State::Waiting, reason.meaning())
                    .because(reason.as_str())
                    .advise(reason.advice())
            }
            Some(event) if awaits_pod(event) => {
                Step::new(Action::Provision, State::Waiting, Reason::AwaitingScheduler.meaning())
            }
            Some(event) => Step::from_event(Action::Provision, event, self.now).or_advise(ASK),
            None => Step::new(
                Action::Provision,
                State::running_since(since, self.now),
                "Nothing says yet why it has no volume.",
            )
            .since(since)
            .or_advise("Ask an administrator to check the class's provisioner."),
        }
    }

    fn detaches(&self) -> Vec<Step> {
        self.rows(OperationType::Detach).map(|row| self.on_node(Action::Detach, row)).collect()
    }

    /// One step for each node that has a pod of the claim.
    fn attaches(&self) -> Vec<Step> {
        let placed =
            self.users.iter().filter_map(|&pod| Some((pod.object.spec.node_name.as_deref()?, pod)));
        let nodes: BTreeMap<_, _> = placed.collect();
        let unreachable =
            self.facts.events.iter().rfind(|event| event.reason == "VolumeUnreachable");
        match unreachable {
            _ if self.users.is_empty() => Vec::new(),
            Some(event) if nodes.is_empty() => {
                vec![
                    Step::from_event(Action::Attach, event, self.now)
                        .or_advise("Ask an administrator whether the node will come back."),
                ]
            }
            _ if self.facts.skips_attach => Vec::new(),
            _ if nodes.is_empty() || self.claim.status.phase != ClaimPhase::Bound => {
                vec![Step::new(Action::Attach, State::Waiting, "")]
            }
            _ => nodes.into_iter().map(|(node, pod)| self.attach(node, pod)).collect(),
        }
    }

    fn attach(&self, node: &str, pod: &WithEvents<Pod>) -> Step {
        let done =
            Step::new(Action::Attach, State::Done, format!("The node {node} has the volume."));
        let under_way = format!("It is not attached to the node {node} yet.");
        if let Some(row) =
            self.rows(OperationType::Attach).find(|row| row.spec.node_name.as_deref() == Some(node))
        {
            return self.on_node(Action::Attach, row);
        }
        let attachment = self.facts.attachments.get(node).unwrap_or(&Found::Unreadable);
        if let Found::Present(attachment) = attachment {
            let since = attachment.metadata.creation_timestamp.as_ref();
            let step = match &attachment.status.attach_error {
                _ if attachment.status.attached => return done,
                Some(error) => Step::new(
                    Action::Attach,
                    State::Stuck,
                    format!("The attach to the node {node} fails: {}", error.message),
                )
                .because("AttachError"),
                None => Step::new(Action::Attach, State::running_since(since, self.now), under_way),
            };
            return step.since(since).or_advise(ASK);
        }

        let quoted_volume = format!("\"{}\"", self.claim.spec.volume_name);
        let on_pod = pod.events.iter().rfind(|event| {
            event.reason.ends_with("AttachVolume") && event.message.contains(&quoted_volume)
        });
        if pod.object.has_mounted() || on_pod.is_some_and(|event| event.r#type == EventType::Normal)
        {
            return done;
        }
        let created = pod.object.metadata.creation_timestamp.as_ref().map(|time| time.0);
        let on_claim =
            self.trouble(|_| false).filter(|event| names(event, node) && event.time() >= created);
        match (on_claim.or(on_pod), attachment) {
            (Some(event), _) if event.message.starts_with("Multi-Attach") => {
                Step::from_event(Action::Attach, event, self.now)
                    .or_advise("Stop the other pod that uses the claim, or run both on one node.")
            }
            (Some(event), _) => Step::from_event(Action::Attach, event, self.now).or_advise(ASK),
            (None, Found::Absent) => Step::new(Action::Attach, State::Running, under_way),
            (None, _) => Step::new(
                Action::Attach,
                State::Unknown,
                format!("No event tells of an attach to the node {node}. Some drivers need none."),
            ),
        }
    }

    fn expand(&self) -> Option<Step> {
        let (has, wants) =
            (&self.claim.status.capacity.storage, &self.claim.spec.resources.requests.storage);
        if quantity::parse(wants).ok()? <= quantity::parse(has).ok()? {
            return None;
        }
        let conditions = &self.claim.status.conditions;
        if holding(conditions, "FileSystemResizePending").is_some()
            && holding(conditions, "NodeResizeError").is_none()
        {
            let message = format!(
                "The volume has grown to {wants}, and a node has yet to grow its file system."
            );
            return Some(match self.users.first() {
                Some(_) => Step::new(Action::Expand, State::Running, message),
                None => Step::new(Action::Expand, State::Waiting, message)
                    .because("FileSystemResizePending")
                    .advise("Start a pod that uses the claim."),
            });
        }
        let fallback = Step::new(
            Action::Expand,
            State::Running,
            format!("It is to grow from {has} to {wants}."),
        );
        Some(self.change(
            OperationType::Expand,
            "VolumeResizeFailed",
            &["ControllerResizeError", "NodeResizeError"],
            fallback,
        ))
    }

    fn modify(&self) -> Option<Step> {
        let wanted = self
            .claim
            .spec
            .volume_attributes_class_name
            .as_ref()
            .filter(|name| !name.is_empty())?;
        let status = &self.claim.status;
        if status.phase != ClaimPhase::Bound
            || status.current_volume_attributes_class_name.as_ref() == Some(wanted)
        {
            return None;
        }
        let fallback = Step::new(
            Action::Modify,
            State::Running,
            format!("It is to get the attributes class {wanted}."),
        );
        Some(self.change(
            OperationType::Modify,
            "VolumeModifyFailed",
            &["ModifyVolumeError"],
            fallback,
        ))
    }

    /// An expansion or a modification, whose failures have this event and these conditions.
    fn change(
        &self,
        operation: OperationType,
        failed: &str,
        conditions: &[&str],
        fallback: Step,
    ) -> Step {
        let action = fallback.action;
        if let Some(row) = self.rows(operation).next() {
            return Step::from_row(action, &row.status, self.now);
        }
        if let Some(condition) =
            conditions.iter().find_map(|name| holding(&self.claim.status.conditions, name))
        {
            let step =
                Step::new(action, State::Stuck, &condition.message).because(&condition.r#type);
            return step.since(condition.last_transition_time.as_ref()).advise(ASK);
        }
        let mut nodes = self.users.iter().filter_map(|pod| pod.object.spec.node_name.as_deref());
        match self.trouble(|event| event.reason == failed) {
            // An event that names a node is about an attach.
            Some(event) if !nodes.any(|node| names(event, node)) => {
                Step::from_event(action, event, self.now).or_advise(ASK)
            }
            _ => fallback,
        }
    }

    fn delete(&self) -> Option<Step> {
        let since = Some(self.claim.metadata.deletion_timestamp.as_ref()?);
        let step = match self.users.iter().find(|pod| pod.object.spec.node_name.is_some()) {
            Some(pod) => Step::new(Action::Delete, State::Stuck, format!("It is being deleted, and pod/{} still uses it.", pod.object.metadata.name))
                .because("ClaimInUse")
                .advise("The claim goes once its pods have ended, and its data may go with it. Copy what you need first."),
            None => Step::new(Action::Delete, State::running_since(since, self.now), "It is being deleted, and a finalizer holds it.")
                .or_advise("Read the claim's metadata.finalizers; a snapshot or a copy of it may be under way."),
        };
        Some(step.since(since))
    }

    fn rows(&self, operation: OperationType) -> impl Iterator<Item = &VolumeOperation> {
        self.facts.operations.iter().filter(move |row| row.spec.operation_type == operation)
    }

    fn on_node(&self, action: Action, row: &VolumeOperation) -> Step {
        let mut status = row.status.clone();
        if let Some(node) =
            row.spec.node_name.as_ref().filter(|&node| !status.message.contains(node))
        {
            status.message = format!("On the node {node}: {}", status.message);
        }
        Step::from_row(action, &status, self.now)
    }

    /// The last event since any success that has one of Chandler's reasons, or that `also` accepts.
    fn trouble(&self, also: impl Fn(&Event) -> bool) -> Option<&Event> {
        let mut recent =
            self.facts.events.iter().rev().take_while(|event| !SUCCESSES.contains(&&*event.reason));
        recent.find(|event| reason_named(&event.reason).is_some() || also(event))
    }
}

/// Whether an event's message has a node's name as a word, so that n1 is not found in n10.
fn names(event: &Event, node: &str) -> bool {
    let mut words =
        event.message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.');
    words.any(|word| word.trim_end_matches('.') == node)
}

/// Such an event may date from before the pod, so the pods themselves tell which of the two it is.
fn awaits_pod(event: &Event) -> bool {
    ["WaitForFirstConsumer", "WaitForPodScheduled"].contains(&&*event.reason)
        || matches!(reason_named(&event.reason), Some(Reason::NoPod | Reason::AwaitingScheduler))
}
