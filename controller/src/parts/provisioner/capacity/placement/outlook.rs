//! Says what keeps a pod's claims from fitting anywhere.

use chandler_crds::{Reason, format_size};

use crate::cache::Class;
use crate::engine::{State, View};
use crate::model::capacity::Tracker;
use crate::model::capacity::follow::allows;
use crate::model::capacity::placement::demand::{ClassDemand, Demand, Fit};
use crate::model::capacity::segments::SegmentId;
use crate::model::queue::Problem;

/// Why the scheduler cannot place a pod that has a claim of `class`, as far as storage tells.
pub fn obstacle(view: &View, class: &Class, demand: &Demand) -> Option<Problem> {
    let name = class.meta.name();
    let tracker = view.capacity(name)?;
    let has_segment = match tracker.ledger.class(name) {
        Some(accounts) => !accounts.by_segment.is_empty(),
        None => tracker.segments.iter().any(|(_, members)| allows(class, &members.labels)),
    };
    if !has_segment {
        let allowed = class.spec.as_ref().map_or(&[][..], |spec| &spec.allowed);
        let message = match (
            tracker.segments.iter().next(),
            view.topology().unregistered_key(allowed),
        ) {
            (Some(_), Some(key)) => format!(
                "the allowedTopologies of class {name} use the key {key}, which the driver has not registered on any node"
            ),
            (Some(_), None) => format!("the allowedTopologies of class {name} match no segment"),
            (None, _) => "no node has the driver registered, with its topology labels".to_owned(),
        };
        return Some(Problem::new(Reason::NoSegment, message));
    }
    if demand.needs.is_empty() || demand.fits_somewhere(tracker) {
        return None;
    }
    let classes =
        || demand.shape.0.iter().filter_map(|s| Some((s, tracker.ledger.class(&s.class)?)));
    for (class_demand, accounts) in classes() {
        let failing = accounts
            .failing
            .first()
            .and_then(|id| accounts.by_segment.get(id)?.poll_failures.as_ref());
        if let Some(poll_failures) = failing {
            let (class, failing, all) =
                (&class_demand.class, accounts.failing.len(), accounts.by_segment.len());
            let message = format!(
                "no segment is known to have room, and GetCapacity for class {class} fails in {failing} of {all}: {}",
                poll_failures.error
            );
            return Some(Problem::new(Reason::CapacityUnknown, message));
        }
    }
    // The first polls are under way.
    if classes().any(|(_, accounts)| accounts.unknown > 0) {
        return None;
    }
    let namespace = &demand.needs.first()?.claim.meta.key().namespace;
    let trials = match tracker.failed_segments(namespace, &demand.shape).len() {
        0 => String::new(),
        1 => "; a trial has failed in 1 segment".to_owned(),
        count => format!("; a trial has failed in {count} segments"),
    };
    Some(Problem::new(Reason::NoCapacity, shortage(tracker, demand) + &trials))
}

/// The figures, if they agree with a driver that says it has no room for a volume of `class`.
pub fn lack_of_room(state: &State, class: &str, bytes: i64) -> Option<String> {
    let &(most, _) = state.provisioner.capacity.as_ref()?.ledger.class(class)?.fresh.last()?;
    (most < bytes).then(|| {
        let (size, most) = (format_size(bytes), format_size(most));
        format!("the claim needs {size} of class {class}, and the most that is free in any segment is {most}")
    })
}

fn shortage(tracker: &Tracker, demand: &Demand) -> String {
    let anchored = demand.anchored_to(tracker);
    let place =
        if anchored.is_some() { "where the pod's other volumes are" } else { "in any segment" };
    let roomiest = |class_demand: &ClassDemand| -> Option<SegmentId> {
        let accounts = tracker.ledger.class(&class_demand.class)?;
        match &anchored {
            Some(ids) => ids.iter().copied().max_by_key(|id| accounts.by_segment.get(id)?.free()),
            None => accounts.fresh.last().map(|&(_, id)| id),
        }
    };
    let explain = |class_demand: &ClassDemand| {
        let lack = match roomiest(class_demand)
            .map_or(Fit::NotOffered, |id| class_demand.fit(&tracker.ledger, id))
        {
            Fit::Short(free) => format!("the most that is free {place} is {}", format_size(free)),
            Fit::AboveMaximum(most) => {
                format!("the largest volume that the driver makes is {}", format_size(most))
            }
            Fit::NotOffered => format!("the class is not offered {place}"),
            Fit::Leaves(_) | Fit::Unknown => return None,
        };
        Some(format!("{}, and {lack}", class_demand.describe()))
    };
    demand.shape.0.iter().find_map(explain).unwrap_or_else(|| {
        let class_demands: Vec<_> = demand.shape.0.iter().map(ClassDemand::describe).collect();
        format!("{}, and no one segment has room for all of that", class_demands.join(" and "))
    })
}
