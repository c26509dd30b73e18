//! Looks for another node for a pod that is refused, among those that the scheduler could choose.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::cache::{Avoid, Cache};
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Account;
use crate::model::capacity::placement::holds::Placement;
use crate::model::capacity::placement::steering::Detour;
use crate::model::capacity::segments::SegmentId;

/// How many segments with room are followed while a pod is steered.
const MAX_TARGETS: usize = 16;

/// The best that another node offers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Elsewhere {
    Nothing,
    /// Each claim fits alone, and no trial has failed there.
    Untried,
    /// There is room unless promises take it, or the figures could not be read.
    Unsettled,
    /// There is room for the sum in these segments. A per-node instance cannot name them.
    Room(Vec<SegmentId>),
}

impl Elsewhere {
    pub fn is_better(&self) -> bool {
        *self >= Self::Unsettled
    }

    /// What it is worth steering the pod away from.
    pub fn avoid(&self) -> Option<Avoid> {
        match self {
            Self::Room(_) => Some(Avoid::Short),
            Self::Untried => Some(Avoid::Failed),
            Self::Nothing | Self::Unsettled => None,
        }
    }
}

/// Asks the ledger, which in central mode has every segment.
pub fn in_ledger(cache: &Cache, tracker: &Tracker, placement: &Placement) -> Elsewhere {
    let Placement { pod: Some(pod), demand, segment: own } = placement else {
        return Elsewhere::Nothing;
    };
    let (shape, anchored) = (&demand.shape, demand.anchored_to(tracker));
    let is_reported = |segment| {
        let reports = shape.accounts(&tracker.ledger, segment).map(|own| own.and_then(reported));
        reports.zip(&shape.0).all(|(free, class_demand)| free >= Some(class_demand.total))
    };
    let (mut targets, mut best) = (BTreeSet::new(), Elsewhere::Nothing);
    for node in cache.nodes.iter() {
        let Some(segment) = tracker.segments.of_node(node.meta.name()) else { continue };
        let is_in_reach = anchored.as_ref().is_none_or(|ids| ids.binary_search(&segment).is_ok());
        if segment == *own || !is_in_reach || !pod.rules.allow(node) {
            continue;
        }
        if shape.leaves(&tracker.ledger, segment).is_some() {
            targets.insert(segment);
        } else if is_reported(segment) {
            best = Elsewhere::Unsettled;
        } else if tracker.is_untried(&pod.meta.key().namespace, shape, segment) {
            best = best.max(Elsewhere::Untried);
        }
        if targets.len() == MAX_TARGETS {
            break;
        }
    }
    if targets.is_empty() { best } else { Elsewhere::Room(targets.into_iter().collect()) }
}

fn reported(account: &Account) -> Option<i64> {
    account.report.map(|report| report.available)
}

/// Steers a refused pod, if there is a node to steer it to.
pub fn steer(tracker: &mut Tracker, placement: &Placement, elsewhere: Elsewhere, now: Instant) {
    let (Some(pod), shape) = (&placement.pod, placement.demand.shape.clone()) else { return };
    let pod = pod.meta.key();
    match elsewhere {
        Elsewhere::Room(targets) => tracker.steer(pod, Detour { shape, only: None }, targets, now),
        Elsewhere::Untried => {
            let failed = tracker.failed_segments(&pod.namespace, &shape);
            if !failed.is_empty() {
                tracker.steer(pod, Detour { shape, only: Some(failed) }, Vec::new(), now);
            }
        }
        Elsewhere::Unsettled => {}
        Elsewhere::Nothing => tracker.stop_steering(pod, now),
    }
}
