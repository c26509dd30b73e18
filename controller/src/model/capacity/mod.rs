//! Capacity that the scheduler can trust: what the driver reports, less what is promised.
//!
//! ```text
//! Nodes, CSINodes -> segments -+            +-> rows        the API
//! classes ---------------------+-> ledger --+-> objects     the stock scheduler, with steering
//! schedule -> poll ------------+     ^      +-> extender    a scheduler that calls us
//!                                    |      +-> pools       with what PVs use: the API, metrics
//!            promises, admission ----+
//! ```
//!
//! The [`Tracker`] is part of the provisioner's memory during its term. Nothing here does I/O.

pub mod accounting;
pub mod follow;
pub mod placement;
pub mod polling;
pub mod pools;
pub mod publishing;
pub mod segments;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::Notify;

use self::accounting::ledger::Ledger;
use self::placement::holds::Holds;
use self::placement::refusals::Refusals;
use self::placement::steering::Steering;
use self::placement::trials::Trials;
use self::polling::schedule::Schedule;
use self::pools::Pools;
use self::publishing::objects::Objects;
use self::segments::Segments;
use crate::cache::Class;
use crate::cache::settings::Settings;

/// Everything that the leading provisioner knows about capacity.
pub struct Tracker {
    pub settings: Arc<Settings>,
    pub wakeups: Arc<TrackerWakeups>,
    pub has_rows: bool,
    /// This driver's classes. Those that are polled are also in the ledger.
    pub classes: BTreeMap<SmolStr, Arc<Class>>,
    pub segments: Segments,
    pub ledger: Ledger,
    pub schedule: Schedule,
    pub holds: Holds,
    pub steering: Steering,
    pub trials: Trials,
    pub refusals: Refusals,
    pub objects: Objects,
    pub pools: Pools,
    /// The classes whose waiting claims may have another reason by now.
    pub moved: BTreeSet<SmolStr>,
}

/// Wakes the tracker's loops. Each `Notify` has one waiter.
#[derive(Default)]
pub struct TrackerWakeups {
    pub polls: Notify,
    pub changes: Notify,
    pub review: Notify,
    pub objects: Notify,
    pub pools: Notify,
    pub templates: Notify,
}

impl Tracker {
    pub fn wake_pools(&self) {
        if self.pools.is_outdated() {
            self.wakeups.pools.notify_one();
        }
    }

    /// Must follow every change from outside the loops.
    pub fn wake(&self) {
        self.wakeups.polls.notify_one();
        self.wake_pools();
        if !self.ledger.changed.is_empty()
            || !self.segments.changed.is_empty()
            || !self.moved.is_empty()
        {
            self.wakeups.changes.notify_one();
        }
    }
}
