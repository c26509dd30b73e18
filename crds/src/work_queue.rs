//! The `WorkQueue` kind: the backlog of one pool of workers.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::served::metadata_accessors;
use crate::{Cell, Column, Portable, Scope, Served, format_age};

/// WorkQueue counts the operations of one pool of workers. Its changes are coalesced, so it may
/// be up to a second behind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkQueue {
    /// Standard object metadata.
    pub metadata: ObjectMeta,
    /// Which queue this is.
    pub spec: WorkQueueSpec,
    /// What the queue holds.
    pub status: WorkQueueStatus,
}

/// Which queue a row stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkQueueSpec {
    /// The CSI driver.
    pub driver: String,
    /// The work that the queue holds, such as provision or attach.
    pub queue: String,
    /// How many operations may run at once.
    pub workers: u32,
}

/// What a queue holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkQueueStatus {
    /// Operations that wait for a worker.
    pub queued: u32,
    /// Operations that are running.
    pub in_flight: u32,
    /// Operations that failed and wait for their next try.
    pub backing_off: u32,
    /// Operations that wait for another object.
    pub blocked: u32,
    /// When the operation that has waited longest for a worker was queued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_queued_time: Option<Time>,
}

impl Served for WorkQueue {
    const KIND: &str = "WorkQueue";
    const PLURAL: &str = "workqueues";
    const SHORT_NAMES: &[&str] = &[];
    const SCOPE: Scope = Scope::Cluster;
    const COLUMNS: &[Column] = &[
        Column::NAME,
        Column::integer("Queued", "Operations that wait for a worker."),
        Column::integer("In-Flight", "Operations that are running."),
        Column::integer("Backoff", "Operations that wait for their next try."),
        Column::integer("Blocked", "Operations that wait for another object."),
        Column::text("Oldest", "The longest present wait for a worker."),
        Column::integer("Workers", "How many operations may run at once."),
        Column::DRIVER,
        Column::SOURCE,
    ];
    const FIELDS: &[&str] = &["spec.driver", "spec.queue"];

    metadata_accessors!();

    fn field(&self, path: &str) -> Option<Cow<'_, str>> {
        match path {
            "spec.driver" => Some(Cow::Borrowed(&self.spec.driver)),
            "spec.queue" => Some(Cow::Borrowed(&self.spec.queue)),
            _ => None,
        }
    }

    fn cells(&self, now: Timestamp) -> Vec<Cell> {
        let status = &self.status;
        vec![
            Cell::name(&self.metadata),
            Cell::Integer(status.queued.into()),
            Cell::Integer(status.in_flight.into()),
            Cell::Integer(status.backing_off.into()),
            Cell::Integer(status.blocked.into()),
            Cell::optional(
                status.oldest_queued_time.as_ref().map(|at| format_age(now.duration_since(at.0))),
            ),
            Cell::Integer(self.spec.workers.into()),
            self.spec.driver.as_str().into(),
            Cell::source(&self.metadata),
        ]
    }
}

impl Portable for WorkQueue {}
