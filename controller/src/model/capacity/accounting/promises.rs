//! Where the room for a journal entry is promised, and how a promise ends.

use tokio::time::Instant;

use super::ledger::{Promise, PromiseId};
use crate::model::capacity::Tracker;
use crate::model::capacity::segments::SegmentId;
use crate::model::journal::Entry;

impl Tracker {
    /// Where the volume is likely to land: at its node, or else at the request's first preference.
    pub fn expected_segments(&self, entry: &Entry) -> Vec<SegmentId> {
        let node = entry.selected_node.as_deref().unwrap_or_default();
        let preferred = || self.segments.id(entry.place()?);
        self.segments.of_node(node).or_else(preferred).into_iter().collect()
    }

    pub fn promise_entry(&mut self, entry: &Entry, segments: Vec<SegmentId>) {
        let class = entry.volume.storage_class_name.clone();
        let promise = Promise { class, segments, bytes: entry.request.required_bytes.max(0) };
        self.ledger.promise(PromiseId::Create(entry.claim.uid.clone()), promise);
    }

    pub fn settle(&mut self, id: &PromiseId, now: Instant) {
        for account_key in self.ledger.settle(id, now) {
            self.schedule.hurry(&account_key, now);
        }
    }
}
