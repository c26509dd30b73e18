//! Says what keeps a pod's claims from fitting anywhere.

use chandler_crds::{Reason, format_size};

use super::demand::{Fit, Share};
use super::follow::allows;
use super::segments::SegmentId;
use super::{Demand, Tracker};
use crate::cache::Class;
use crate::engine::{State, View};
use crate::queue::{Problem, Topic};

/// Why the scheduler cannot place a pod that has a claim of `class`, as far as storage tells.
pub fn obstacle(view: &View, class: &Class, demand: &Demand) -> Option<Problem> {
    let tracker = view.state.capacity.as_ref()?;
    let name = class.meta.name();
    view.depend_on(Topic::Capacity(name.clone()));
    for share in &demand.shape.0 {
        view.depend_on(Topic::Capacity(share.class.clone()));
    }
    let has_segment = match tracker.ledger.book(name) {
        Some(book) => !book.accounts.is_empty(),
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
    let books = || demand.shape.0.iter().filter_map(|s| Some((s, tracker.ledger.book(&s.class)?)));
    for (share, book) in books() {
        let failing = book.failing.first().and_then(|id| book.accounts.get(id)?.trouble.as_ref());
        if let Some(trouble) = failing {
            let (class, failing, all) = (&share.class, book.failing.len(), book.accounts.len());
            let message = format!(
                "no segment is known to have room, and GetCapacity for class {class} fails in {failing} of {all}: {}",
                trouble.error
            );
            return Some(Problem::new(Reason::CapacityUnknown, message));
        }
    }
    // The first polls are under way.
    if books().any(|(_, book)| book.unknown > 0) {
        return None;
    }
    Some(Problem::new(Reason::NoCapacity, shortage(tracker, demand)))
}

/// The figures, if they agree with a driver that says it has no room for a volume of `class`.
pub fn lack_of_room(state: &State, class: &str, bytes: i64) -> Option<String> {
    let &(most, _) = state.capacity.as_ref()?.ledger.book(class)?.fresh.last()?;
    (most < bytes).then(|| {
        let (size, most) = (format_size(bytes), format_size(most));
        format!("the claim needs {size} of class {class}, and the most that is free in any segment is {most}")
    })
}

fn shortage(tracker: &Tracker, demand: &Demand) -> String {
    let anchored = demand.anchored_to(tracker);
    let place =
        if anchored.is_some() { "where the pod's other volumes are" } else { "in any segment" };
    let roomiest = |share: &Share| -> Option<SegmentId> {
        let book = tracker.ledger.book(&share.class)?;
        match &anchored {
            Some(ids) => ids.iter().copied().max_by_key(|id| book.accounts.get(id)?.free()),
            None => book.fresh.last().map(|&(_, id)| id),
        }
    };
    let explain = |share: &Share| {
        let lack = match roomiest(share)
            .map_or(Fit::NotOffered, |id| share.fit(&tracker.ledger, id))
        {
            Fit::Short(free) => format!("the most that is free {place} is {}", format_size(free)),
            Fit::AboveMaximum(most) => {
                format!("the largest volume that the driver makes is {}", format_size(most))
            }
            Fit::NotOffered => format!("the class is not offered {place}"),
            Fit::Leaves(_) | Fit::Unknown => return None,
        };
        Some(format!("{}, and {lack}", share.describe()))
    };
    demand.shape.0.iter().find_map(explain).unwrap_or_else(|| {
        let shares: Vec<_> = demand.shape.0.iter().map(Share::describe).collect();
        format!("{}, and no one segment has room for all of that", shares.join(" and "))
    })
}
