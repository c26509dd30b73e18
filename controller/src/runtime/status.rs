//! Tells the probes and the election what this replica could do, and the queue whether the driver
//! is up.

use std::convert::Infallible;

use tracing::error;

use super::health::{self, EngineStatus, Health, Unfilled};
use super::parts;
use crate::cache::{Coverage, Kind};
use crate::clients::cluster::Need;
use crate::engine::{Context, State};
use crate::model::queue::Topic;
use crate::parts::provisioner;

pub async fn publish(context: &Context, health: &Health) -> Infallible {
    let mut driver = context.driver.available();
    let mut in_tree = InTreeCheck::new(context.settings.config.ignore_in_tree_volumes);
    loop {
        let progress = context.signals.watches.notified();
        let driver_up = *driver.borrow_and_update();
        let status = context.with(|state| {
            set_driver_up(state, driver_up);
            EngineStatus {
                unfilled: unfilled(state),
                driver_up,
                in_tree_volumes: in_tree.count(state),
            }
        });
        health.publish(status);
        tokio::select! {
            biased;
            () = progress => {}
            Ok(()) = driver.changed() => {}
        }
    }
}

fn set_driver_up(state: &mut State, is_up: bool) {
    if state.driver_up == is_up {
        return;
    }
    state.driver_up = is_up;
    state.notify(&Topic::Driver);
    if is_up {
        provisioner::driver_returned(state);
    }
}

fn unfilled(state: &State) -> Vec<Unfilled> {
    let mut unfilled = Vec::new();
    for &part in &state.settings.parts {
        for (kind, need) in parts::watches(state, part) {
            let coverage = state.cache.coverage(kind);
            let is_denied = coverage == Coverage::Denied && need == Need::Required;
            if is_denied || coverage == Coverage::Filling {
                unfilled.push(Unfilled { part, resource: kind.resource(), is_denied });
            }
        }
    }
    unfilled
}

/// Holding a Lease without serving in-tree PVs would strand them. One that turns up later is only
/// reported: stopping then would strand all the others too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InTreeCheck {
    Looking,
    Found,
    Passed,
}

impl InTreeCheck {
    fn new(is_ignored: bool) -> Self {
        if is_ignored { Self::Passed } else { Self::Looking }
    }

    /// How many in-tree PVs keep this replica from leading.
    fn count(&mut self, state: &State) -> usize {
        if *self == Self::Passed {
            return 0;
        }
        let count = state.cache.indexes.in_tree_volumes;
        if matches!(state.cache.coverage(Kind::Volume), Coverage::Filling | Coverage::Denied) {
            return count;
        }
        if count == 0 {
            *self = Self::Passed;
        } else if *self == Self::Looking {
            error!("taking no Lease: {}", health::in_tree_complaint(count));
            *self = Self::Found;
        }
        count
    }
}
