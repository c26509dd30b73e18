//! What the resizer knows beyond the cache and the claims' status.

use std::collections::BTreeMap;
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::Notify;

use crate::cache::{Cache, Index, Pod, Table};
use crate::clients::cluster::ObjectKey;

#[derive(Debug, Default)]
pub struct ResizerMemory {
    pub last_calls: BTreeMap<ObjectKey, LastCalls>,
    /// The live pods of each namespace in which an expansion was refused as in use.
    pub pods: BTreeMap<SmolStr, LivePods>,
    /// Wakes the task that watches those pods.
    pub in_use_changed: Arc<Notify>,
}

/// How a claim's last calls ended. With none set, as after a restart, one may still be running.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LastCalls {
    pub expansion_failed: bool,
    pub in_use: bool,
    pub modification_failed: bool,
}

/// A namespace's pods that are neither Succeeded nor Failed.
#[derive(Debug, Default)]
pub struct LivePods {
    pub table: Table<Pod>,
    /// Only the pods that have a node.
    pub by_claim: Index<ObjectKey, SmolStr>,
}

impl ResizerMemory {
    pub fn last_calls(&self, claim: &ObjectKey) -> LastCalls {
        self.last_calls.get(claim).copied().unwrap_or_default()
    }

    /// Nothing is kept for a claim that is no longer in the cache.
    pub fn note_calls(
        &mut self,
        cache: &Cache,
        claim: &ObjectKey,
        change: impl FnOnce(&mut LastCalls),
    ) {
        let before = self.last_calls.remove(claim).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after != LastCalls::default() && cache.claims.get(claim).is_some() {
            self.last_calls.insert(claim.clone(), after);
        }
        if after.in_use != before.in_use {
            self.in_use_changed.notify_one();
        }
    }
}
