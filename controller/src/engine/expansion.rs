//! Lets the resizer reserve room in the provisioner's ledger, where both run in one process.

use tokio::time::Instant;

use super::Context;
use crate::cache::Volume;
use crate::clients::driver::DriverError;
use crate::model::capacity::accounting::ledger::{Promise, PromiseId};

/// Room for an expansion. When it is dropped, the call counts as one that may have taken it.
pub struct ExpansionPromise<'a> {
    context: &'a Context,
    id: PromiseId,
}

impl<'a> ExpansionPromise<'a> {
    pub fn new(context: &'a Context, volume: &Volume, target: i64) -> Self {
        let id = PromiseId::Expand(volume.meta.id.uid.clone());
        if target > volume.capacity
            && let Some(class) = volume.class.clone()
        {
            context.with_tracker(|tracker| {
                let segments = tracker.segments.matching(&volume.affinity);
                let promise = Promise { class, segments, bytes: target - volume.capacity };
                tracker.ledger.promise(id.clone(), promise);
                tracker.wake();
            });
        }
        Self { context, id }
    }

    /// Ends the promise at once if the call certainly took no room.
    pub fn failed(self, error: &DriverError) {
        if !error.is_uncertain() {
            self.context.with_tracker(|tracker| tracker.ledger.withdraw(&self.id));
        }
    }
}

impl Drop for ExpansionPromise<'_> {
    fn drop(&mut self) {
        self.context.with_tracker(|tracker| {
            tracker.settle(&self.id, Instant::now());
            tracker.wake();
        });
    }
}
