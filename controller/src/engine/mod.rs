//! What every part works with: the state, a view of it to plan from, and a job to act with.
//!
//! All state sits in one [`State`] behind one lock that is never held across an await. An event
//! changes the cache and, under the same lock, plans every operation that it concerns. A plan
//! reads through a [`View`], which notes what was read, so a blocked operation is woken by
//! exactly the objects that it waits for and no wake-up can be lost. A [`Job`] then does the I/O.

pub mod attributes;
pub mod events;
mod expansion;
mod finalizers;
mod job;
pub mod metrics;
mod plan;
mod reminders;
mod rows;
mod state;
mod takeover;
mod view;

use std::sync::Arc;
use std::time::Duration;

pub use expansion::ExpansionPromise;
pub use finalizers::FinalizerEdit;
pub use job::Job;
use parking_lot::Mutex;
pub use plan::{Halt, Plan, Planner, Work};
pub use rows::Rows;
pub use state::{Lead, Signals, State};
pub use takeover::Takeover;
use tokio::sync::RwLock;
pub use view::View;

use self::events::Events;
use self::metrics::Metrics;
use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::clients::cluster::Api;
use crate::clients::driver::Driver;
use crate::model::capacity::Tracker;

/// What every task of the controller shares.
pub struct Context {
    pub settings: Arc<Settings>,
    pub driver: Driver,
    /// Without any part's rate limit.
    pub api: Api,
    /// By `Part as usize`, each with its own rate limit.
    part_apis: [Api; Part::ALL.len()],
    pub events: Events,
    pub metrics: Metrics,
    pub signals: Arc<Signals>,
    /// Shared while a source is protected and its journal entry is opened; exclusive while a
    /// source is released. So a finalizer cannot come off between those two steps.
    pub sources: RwLock<()>,
    state: Mutex<State>,
}

impl Context {
    pub fn new(state: State, driver: Driver, api: Api) -> Self {
        Self {
            settings: state.settings.clone(),
            events: state.events.clone(),
            metrics: state.metrics.clone(),
            signals: state.signals.clone(),
            part_apis: Part::ALL.map(|part| api.limited(state.settings.part(part).rate_limit)),
            driver,
            api,
            sources: RwLock::new(()),
            state: Mutex::new(state),
        }
    }

    /// For everything that a part sends but its watches and its Lease.
    pub fn api_of(&self, part: Part) -> &Api {
        &self.part_apis[part as usize]
    }

    /// Runs `action` under the lock, unless that takes longer to get than `patience`.
    pub fn try_with<T>(&self, patience: Duration, action: impl FnOnce(&State) -> T) -> Option<T> {
        self.state.try_lock_for(patience).map(|state| action(&state))
    }

    /// Runs `action` under the lock.
    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        action(&mut self.state.lock())
    }

    /// The same for the capacity tracker, if there is one.
    pub fn with_tracker<T>(&self, action: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        self.with(|state| state.provisioner.capacity.as_mut().map(action))
    }
}
