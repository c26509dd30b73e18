//! The status that Provisions, VolumeOperations and SnapshotOperations share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Cell, Column, Live, Reason, format_age};

/// Where an operation stands.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum Phase {
    /// The claim waits for a pod to be scheduled.
    WaitingForConsumer,
    /// The operation waits for another object, which the message names.
    Blocked,
    /// The operation waits for a worker.
    Queued,
    /// The claim's volume is being created.
    Provisioning,
    /// The volume operation is running.
    InProgress,
    /// The last attempt failed, and another will follow.
    Backoff,
    /// The volume exists, and the binder has yet to bind it.
    Provisioned,
}

impl Phase {
    /// The name that the API shows.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::WaitingForConsumer => "WaitingForConsumer",
            Self::Blocked => "Blocked",
            Self::Queued => "Queued",
            Self::Provisioning => "Provisioning",
            Self::InProgress => "InProgress",
            Self::Backoff => "Backoff",
            Self::Provisioned => "Provisioned",
        }
    }
}

/// A failure of the driver or of kube-apiserver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LastError {
    /// The gRPC code's name when the driver failed, such as DeadlineExceeded; otherwise the reason.
    pub code: String,
    /// The error's text, bounded and free of control characters.
    pub message: String,
    /// When it happened.
    pub time: Time,
}

/// Where an operation stands, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OperationStatus {
    /// Where the operation stands.
    pub phase: Phase,
    /// Why it stands there, in one word that programs can match.
    pub reason: Reason,
    /// Why it stands there, as a sentence, and what to do next.
    pub message: String,
    /// When it entered this phase.
    pub since: Time,
    /// How many attempts have started, the running one included.
    pub attempts: u32,
    /// The most recent failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<LastError>,
    /// When the next attempt is due, unless a change brings it forward.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_retry_time: Option<Time>,
    /// The place in the queue, from 1, while the phase is Queued.
    #[serde(skip)]
    pub position: Live<u64>,
}

impl OperationStatus {
    pub(crate) const PHASE: Column = Column::text("Phase", "Where the operation stands.");
    pub(crate) const TRIES: Column = Column::integer("Tries", "How many attempts have started.");
    pub(crate) const NEXT: Column = Column::text(
        "Next",
        "The place in the queue (#3), the time to the next try (in 8s), or how long the attempt has run (for 2s).",
    );
    pub(crate) const REASON: Column = Column::text("Reason", "Why the operation stands there.");
    pub(crate) const MESSAGE: Column =
        Column::text("Message", "The reason in full, and what to do next.").wide();

    pub(crate) fn field(&self, path: &str) -> Option<&'static str> {
        match path {
            "status.phase" => Some(self.phase.as_str()),
            "status.reason" => Some(self.reason.as_str()),
            _ => None,
        }
    }

    pub(crate) fn figure(&self) -> Live<i64> {
        self.position.map(|position| position.try_into().ok())
    }

    pub(crate) fn set_figure(&mut self, figure: &Live<i64>) {
        self.position = figure.map(|position| position.try_into().ok());
    }

    /// The cell of [`Self::NEXT`].
    pub(crate) fn next_cell(&self, now: Timestamp) -> Cell {
        let next = match (self.phase, &self.next_retry_time) {
            (Phase::Queued, _) => self.position.get().map(|position| format!("#{position}")),
            (Phase::Provisioning | Phase::InProgress, _) => {
                Some(format!("for {}", format_age(now.duration_since(self.since.0))))
            }
            (_, retry) => {
                retry.as_ref().map(|at| format!("in {}", format_age(at.0.duration_since(now))))
            }
        };
        Cell::Text(next.unwrap_or_else(|| "-".to_owned()))
    }
}
