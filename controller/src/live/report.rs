//! What a reporter and a hub send each other, and the limits that both keep.

use std::sync::Arc;
use std::time::Duration;

use chandler_crds::{ControllerSpec, Live, Packed};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use super::kind::{Kind, RowKey};
use crate::clients::cluster::{ObjectId, ObjectKey};

pub const MAX_REPORT_BYTES: usize = 256 << 10;
pub const MAX_ROW_BYTES: usize = 16 << 10;
/// A reporter that has nothing else to say sends a report this often, with its polling times.
pub const HEARTBEAT: Duration = Duration::from_secs(65);
/// The hub writes a line to each reporter's watch this often.
pub const GREETING_PERIOD: Duration = Duration::from_secs(10);

/// The most rows that an instance reports. The hub holds twice as many for it, since the rows of an
/// earlier list stay until a new one is complete.
pub fn max_rows(is_per_node: bool) -> usize {
    if is_per_node { 1_000 } else { 100_000 }
}

/// The time over which this many reporters return to a new server.
pub fn return_window(reporters: u32) -> Duration {
    (Duration::from_micros(1600) * reporters)
        .clamp(Duration::from_millis(500), Duration::from_secs(8))
}

/// One line of a reporter's watch.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// How many instances hold such a watch.
    pub reporters: u32,
    /// Warnings for the instance to write, since the hub may not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable: Vec<Unreachable>,
}

/// A claim of the instance's driver, whose volume is on a node that has gone.
#[derive(Serialize, Deserialize)]
pub struct Unreachable {
    pub claim: ObjectId,
    pub message: String,
}

/// A numbered batch of changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Counts one process's reports.
    pub sequence: u64,
    /// This report begins a list of all rows, so it need not follow the one before.
    #[serde(default)]
    pub begins_list: bool,
    /// This report ends that list. A row that has not been sent since its beginning is gone.
    #[serde(default)]
    pub ends_list: bool,
    /// Greater for a later leader of the same parts.
    pub epoch: u64,
    pub controller: ControllerSpec,
    /// The instance has had more rows than it may report.
    #[serde(default)]
    pub omits_rows: bool,
    #[serde(default)]
    pub changes: Vec<Change>,
    /// Those of SnapshotOperations. A hub that lacks the kind skips this field, and would refuse
    /// the whole report for one such change in `changes`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshot_changes: Vec<Change>,
    /// A hub in the same process gets these in place of both, and shares what the outbox holds.
    /// A key without a row is a removal.
    #[serde(skip)]
    pub local_changes: Vec<(RowKey, Option<HeldRow>)>,
}

/// A row as an outbox or a hub keeps it.
#[derive(Clone, Debug)]
pub struct HeldRow {
    pub json: Packed,
    pub figure: Live<i64>,
}

impl Report {
    /// Takes out the changes of all kinds.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Change> + use<> {
        let changes = std::mem::take(&mut self.changes);
        changes.into_iter().chain(std::mem::take(&mut self.snapshot_changes))
    }
}

/// A new row, or else a new moving figure, or else a removal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "SmolStr::is_empty")]
    pub namespace: SmolStr,
    pub name: SmolStr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row: Option<Arc<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub figure: Option<i64>,
}

impl Change {
    pub fn removal(key: &RowKey) -> Self {
        let ObjectKey { namespace, name } = key.object();
        Self { kind: key.kind, namespace, name, row: None, figure: None }
    }

    pub fn key(&self) -> RowKey {
        RowKey::new(self.kind, &self.namespace, &self.name)
    }

    /// No less than its length as JSON.
    pub fn size(&self) -> usize {
        const PUNCTUATION: usize = 112;
        let row = self.row.as_ref().map_or(0, |row| row.get().len());
        PUNCTUATION + self.namespace.len() + self.name.len() + row
    }
}
