//! Capacity that the scheduler can trust: what the driver reports, less what is promised.
//!
//! ```text
//! Nodes, CSINodes -> segments -+            +-> rows        the API
//! classes ---------------------+-> ledger --+-> objects     the stock scheduler, with steering
//! schedule -> poll ------------+     ^      +-> extender    a scheduler that calls us
//!                                    |
//!            promises, admission ----+
//! ```
//!
//! The [`Tracker`] is part of the engine's state while this replica leads the provisioner. Only
//! `admit`, `owner`, `poll` and `publish` do I/O.

mod account;
mod admission;
mod admit;
mod demand;
mod extender;
mod follow;
mod ledger;
mod metrics;
mod objects;
mod outlook;
mod owner;
mod poll;
mod promises;
mod publish;
mod rows;
mod schedule;
mod segments;
mod steering;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use admission::{MAX_CLAIMS, MAX_PODS};
pub use admit::admit;
pub use demand::Demand;
pub use extender::{ExtenderError, ExtenderRequest, FilterReply, HostScore};
pub use follow::{begin, driver_returned, end, observe};
pub use metrics::CapacityMetrics;
pub use outlook::{lack_of_room, obstacle};
pub use owner::{OwnerError, find_owner};
pub use promises::{ExpansionPromise, end_promise, entry_closed, entry_opened};
use smol_str::SmolStr;
use tokio::sync::Notify;
pub use upkeep::run;

use crate::cache::Class;
use crate::engine::{Context, State};
use crate::settings::Settings;

/// Everything that the leading provisioner knows about capacity.
pub struct Tracker {
    settings: Arc<Settings>,
    signals: Arc<Signals>,
    has_rows: bool,
    /// This driver's classes. Those that are polled have a book in the ledger.
    classes: BTreeMap<SmolStr, Arc<Class>>,
    segments: segments::Segments,
    ledger: ledger::Ledger,
    schedule: schedule::Schedule,
    holds: admission::Holds,
    steering: steering::Steering,
    objects: objects::Objects,
    /// The classes whose waiting claims may have another reason by now.
    moved: BTreeSet<SmolStr>,
}

/// Wakes the tracker's loops. Each `Notify` has one waiter.
#[derive(Default)]
struct Signals {
    polls: Notify,
    changes: Notify,
    review: Notify,
    objects: Notify,
}

/// Whether anything asks the driver for its capacity.
pub fn is_polled(state: &State) -> bool {
    let settings = &state.settings;
    settings.capabilities.capacity
        && (state.rows.sinks.is_some() || settings.config.capacity.publish.is_some())
}

impl Tracker {
    /// Must follow every change from outside the loops.
    fn wake(&self) {
        self.signals.polls.notify_one();
        if !self.ledger.changed.is_empty()
            || !self.segments.changed.is_empty()
            || !self.moved.is_empty()
        {
            self.signals.changes.notify_one();
        }
    }
}

/// Runs `action` under the lock, if there is a tracker.
fn with_tracker<T>(context: &Context, action: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
    context.with(|state| state.capacity.as_mut().map(action))
}
