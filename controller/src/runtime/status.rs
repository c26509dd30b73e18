//! Tells the probes and the election what this replica could do, and the queue whether the driver
//! is up.

use std::convert::Infallible;

use super::health::{EngineStatus, Health, Unfilled};
use super::parts;
use crate::base::part::Part;
use crate::cache::{Coverage, Kind};
use crate::clients::cluster::Need;
use crate::engine::{Context, State};
use crate::model::queue::Topic;
use crate::parts::provisioner;

pub async fn publish(context: &Context, health: &Health) -> Infallible {
    let mut driver = context.driver.available();
    loop {
        let progress = context.signals.watches.notified();
        let driver_up = *driver.borrow_and_update();
        let status = context.with(|state| {
            set_driver_up(state, driver_up);
            EngineStatus {
                unfilled: unfilled(state),
                off: Part::ALL.into_iter().filter(|&part| parts::is_off(state, part)).collect(),
                driver_up,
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
    for part in parts::active(state) {
        for (kind, need) in parts::watches(state, part) {
            // A conversion webhook that is down must not stop the plain snapshots too.
            if matches!(kind, Kind::GroupContent | Kind::GroupClass) {
                continue;
            }
            let coverage = state.cache.coverage(kind);
            let is_denied = coverage == Coverage::Denied && need == Need::Required;
            if is_denied || coverage == Coverage::Filling {
                unfilled.push(Unfilled { part, resource: kind.resource(), is_denied });
            }
        }
    }
    unfilled
}
