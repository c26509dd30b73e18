//! One step on an object's way, and how a row or an event becomes one.

use std::fmt;

use chandler_crds::text::sanitize;
use chandler_crds::{OperationStatus, Phase, Reason, format_age};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::objects::{Event, EventType};
use crate::reader::reason_named;

/// How long a step that as a rule takes seconds may last before it counts as stuck.
const PATIENCE: SignedDuration = SignedDuration::from_mins(2);
const MAX_TEXT: usize = 2048;

/// The order is that of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum State {
    Done,
    /// What would tell could not be read.
    Unknown,
    /// It cannot begin before another step is done.
    Waiting,
    Running,
    /// It has failed, or will not end unless someone acts.
    Stuck,
}

impl State {
    /// Stands beside the word, so that nothing depends on colour.
    pub fn symbol(self) -> char {
        match self {
            Self::Done => '✓',
            Self::Unknown => '?',
            Self::Waiting => '○',
            Self::Running => '●',
            Self::Stuck => '✗',
        }
    }

    /// For a step that as a rule takes seconds.
    pub fn running_since(since: Option<&Time>, now: Timestamp) -> Self {
        match since {
            Some(since) if now.duration_since(since.0) > PATIENCE => Self::Stuck,
            _ => Self::Running,
        }
    }

    pub fn of_row(status: &OperationStatus, now: Timestamp) -> Self {
        match Step::failure_being_retried(status) {
            Some(_) => Self::Stuck,
            None => Self::of_reason(status.reason, Some(&status.since), now),
        }
    }

    fn of_reason(reason: Reason, since: Option<&Time>, now: Timestamp) -> Self {
        match reason {
            Reason::NoPod | Reason::AwaitingScheduler | Reason::SourceNotReady => Self::Waiting,
            Reason::AwaitingPopulator
            | Reason::AwaitingTakeover
            | Reason::AwaitingTrial
            | Reason::AwaitingWorker
            | Reason::CallingDriver
            | Reason::SourceInUse
            | Reason::StillCopying
            | Reason::Uploading => Self::Running,
            Reason::AwaitingBinder
            | Reason::AwaitingDetach
            | Reason::AwaitingGroup
            | Reason::AwaitingJournal
            | Reason::AwaitingNode
            | Reason::AwaitingReport
            | Reason::NotHandedOver
            | Reason::NotServed
            | Reason::StillAttached
            | Reason::UpdatingCluster => Self::running_since(since, now),
            _ => Self::Stuck,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Done => "done",
            Self::Unknown => "unknown",
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Stuck => "stuck",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Action {
    Create,
    Schedule,
    Provision,
    Bind,
    Detach,
    Attach,
    Mount,
    Expand,
    Modify,
    Take,
    Delete,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// Its texts are bounded, and free of control characters.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub action: Action,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_retry_time: Option<Time>,
}

impl Step {
    pub fn new(action: Action, state: State, message: impl AsRef<str>) -> Self {
        let message = sanitize(message.as_ref(), MAX_TEXT);
        Self {
            action,
            state,
            reason: None,
            message,
            advice: None,
            since: None,
            attempts: None,
            next_retry_time: None,
        }
    }

    pub fn because(self, reason: &str) -> Self {
        Self { reason: Some(sanitize(reason, 128)).filter(|it| !it.is_empty()), ..self }
    }

    pub fn advise(self, advice: &str) -> Self {
        Self { advice: Some(sanitize(advice, MAX_TEXT)), ..self }
    }

    /// Advice that is needed only once the step is stuck, and that yields to any it has.
    pub fn or_advise(self, advice: &str) -> Self {
        if self.state == State::Stuck && self.advice.is_none() { self.advise(advice) } else { self }
    }

    pub fn since(self, since: Option<&Time>) -> Self {
        Self { since: since.cloned(), ..self }
    }

    /// An operation that keeps failing is no better off for the moment in which it is tried again.
    pub fn failure_being_retried(status: &OperationStatus) -> Option<(Reason, &str)> {
        let is_trying =
            matches!(status.phase, Phase::Queued | Phase::Provisioning | Phase::InProgress);
        let error = status
            .last_error
            .as_ref()
            .filter(|_| is_trying && status.reason != Reason::Uploading)?;
        Some((reason_named(&error.code).unwrap_or(Reason::DriverError), &error.message))
    }

    pub fn from_row(action: Action, status: &OperationStatus, now: Timestamp) -> Self {
        let state = State::of_row(status, now);
        let step = match Self::failure_being_retried(status) {
            Some((reason, error)) => {
                let message = format!("It is being tried again, after this error: {error}");
                Self::new(action, state, message).because(reason.as_str()).advise(reason.advice())
            }
            None => Self::explained(action, state, status.reason, &status.message),
        };
        // The time in the phase says little of an operation that goes from try to try.
        let since = Some(&status.since).filter(|_| status.last_error.is_none());
        Self {
            attempts: Some(status.attempts).filter(|&attempts| attempts > 0),
            next_retry_time: status.next_retry_time.clone(),
            ..step.since(since)
        }
    }

    /// Chandler's own events have a row's reason and message.
    pub fn from_event(action: Action, event: &Event, now: Timestamp) -> Self {
        let since = event.metadata.creation_timestamp.as_ref();
        let step = match (reason_named(&event.reason), event.r#type) {
            (Some(reason), _) => Self::explained(
                action,
                State::of_reason(reason, since, now),
                reason,
                &event.message,
            ),
            (None, EventType::Warning) => Self::new(action, State::Stuck, &event.message),
            (None, EventType::Normal) => {
                Self::new(action, State::running_since(since, now), &event.message)
            }
        };
        step.because(&event.reason).since(since)
    }

    /// A message ends in its advice. One from another version may word it differently, and stays whole.
    fn explained(action: Action, state: State, reason: Reason, message: &str) -> Self {
        let step = match message.strip_suffix(reason.advice()) {
            Some(cause) => Self::new(action, state, cause.trim_end()).advise(reason.advice()),
            None => Self::new(action, state, message),
        };
        step.because(reason.as_str())
    }

    /// Such as `3 tries, the next in 8s`. Empty if there is nothing to count.
    pub fn figures(&self, now: Timestamp) -> String {
        let age = self
            .since
            .as_ref()
            .map(|since| format!("for {}", format_age(now.duration_since(since.0))));
        let tries = self
            .attempts
            .map(|count| format!("{count} {}", if count == 1 { "try" } else { "tries" }));
        let next = self
            .next_retry_time
            .as_ref()
            .map(|at| format!("next try in {}", format_age(at.0.duration_since(now))));
        Vec::from_iter([age, tries, next].into_iter().flatten()).join(", ")
    }
}
