//! When a request is no longer repeated, and the report of the volume that it may have left.
//!
//! Repeating a request is the only way to learn whether it made a volume. But it may fail for
//! ever, and its claim must not wait for that.

use std::time::Duration;

use chandler_crds::Reason;

use super::Draft;
use crate::engine::{Halt, Job, Plan, View, Work};
use crate::model::journal::{Entry, EntryId, Origin, TRUSTED_AGE, Urgency};
use crate::model::queue::{Failure, Outcome};
use crate::parts::provisioner::journal;

/// How long the last repeat of a request may take while its claim wants another.
pub(super) const LAST_TRY: Duration = Duration::from_secs(5);
/// How long a request is repeated without an answer while its claim might do better with another.
const PATIENCE: Duration = Duration::from_mins(5);
/// How often the request of a claim that is gone is repeated at the least, however old it is.
const MIN_CLEANUP_ATTEMPTS: u32 = 3;
/// How long a possible leak is shown.
const REPORT_TIME: Duration = Duration::from_hours(1);

/// What the claim of an open entry would ask for now.
#[derive(Debug)]
pub enum Wanted {
    Request(Box<Draft>),
    /// The cache shows another selected node, or none.
    AnotherNode,
    /// Its selected node no longer exists.
    NodeIsGone,
    /// Its selected node cannot take the volume at present.
    AnotherNodeUnlessItRecovers,
    /// No request could be made, as when the class is missing.
    Unknown,
    /// It is gone or bound.
    Nothing,
}

/// How that differs from the entry's request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Difference {
    None,
    /// Only in what a healthy cluster changes all the time, such as the set of places.
    Minor,
    /// The place that the request prefers is no longer on offer.
    Place,
    /// In what is asked for, or for which node.
    Request,
    ClaimIsGone,
}

impl Difference {
    pub fn between(old: &Entry, new: &Entry) -> Self {
        let offered = new.topology.as_ref().map_or(&[][..], |topology| &topology.segments);
        if !old.asks_like(new) {
            Self::Request
        } else if old.topology == new.topology {
            Self::None
        } else if old.place().is_some_and(|place| !offered.is_empty() && !offered.contains(place)) {
            Self::Place
        } else {
            Self::Minor
        }
    }

    /// Whether the request gets one short repeat only.
    pub fn is_urgent(self) -> bool {
        matches!(self, Self::Place | Self::Request)
    }

    /// Whether it gets none. After a restore of etcd the new request may already have a volume
    /// with data, and the old one would bind the claim to an empty one.
    pub fn forbids_repeat(self, origin: Origin, has_volume: bool) -> bool {
        self.is_urgent() && origin.is_inherited() && !has_volume
    }

    /// Whether to give up after a repeat that ended in `failure`, which was the `attempt`th.
    pub fn gives_up(self, failure: &Failure, age: Duration, attempt: u32) -> bool {
        let is_final = failure.driver.as_ref().is_some_and(|error| !error.is_uncertain());
        // A new request would meet the same kube-apiserver.
        let is_the_requests_fault = !failure.is_stale()
            && !matches!(failure.problem.reason, Reason::ClusterError | Reason::AwaitingTakeover);
        match self {
            Self::None => false,
            Self::Minor => is_the_requests_fault && (is_final || age >= PATIENCE),
            Self::Place | Self::Request => is_the_requests_fault,
            Self::ClaimIsGone => {
                !failure.is_stale() && age >= TRUSTED_AGE && attempt >= MIN_CLEANUP_ATTEMPTS
            }
        }
    }
}

/// Removes an entry that was given up from the journal.
#[derive(Debug)]
pub struct DropReport(EntryId);

pub fn plan_report(view: &View, id: &EntryId) -> Plan<DropReport> {
    let tracked = view.journal(&id.volume).given_up(id).ok_or(Halt::Idle)?;
    let since = tracked.entry.given_up.as_ref().ok_or(Halt::Idle)?.0;
    let left = match crate::base::clock::time_left(since, REPORT_TIME) {
        Some(left) if !journal::is_abandoned(view, id) => left,
        _ => return Ok(Work::new(DropReport(id.clone()), ())),
    };
    let request = journal::describe(&tracked.entry);
    let message = match tracked.origin {
        Origin::OtherCluster => {
            format!("the {request} was made in another cluster, which may be using the volume")
        }
        _ => format!("the {request} was given up without a clear answer"),
    };
    Err(Halt::blocked_for(left, Reason::PossibleLeak, message))
}

impl DropReport {
    pub async fn run(self, job: &Job) -> Outcome {
        if job.with(|state| state.provisioner.journal.given_up(&self.0).is_some()) {
            journal::close(job, &self.0, Urgency::Now);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;
    use tonic::Code;

    use super::*;
    use crate::clients::driver::DriverError;

    #[test]
    fn a_request_is_given_up_only_if_its_claim_could_do_better_or_is_long_gone() {
        let driver = |code| Failure::from(DriverError { code, message: String::new() });
        let (timeout, refusal) = (driver(Code::DeadlineExceeded), driver(Code::NotFound));
        let (cluster, secret) =
            (Failure::new(Reason::ClusterError, ""), Failure::new(Reason::SecretMissing, ""));
        let (young, old) = (Duration::from_secs(20), TRUSTED_AGE);
        let cases = [
            (Difference::None, &refusal, old, 9, false),
            (Difference::Minor, &timeout, young, 9, false),
            (Difference::Minor, &timeout, PATIENCE, 1, true),
            (Difference::Minor, &refusal, young, 1, true),
            (Difference::Place, &timeout, young, 1, true),
            (Difference::Request, &timeout, young, 1, true),
            (Difference::Request, &secret, young, 1, true),
            (Difference::Request, &cluster, old, 9, false),
            (Difference::Request, &Failure::stale(), old, 9, false),
            (Difference::ClaimIsGone, &refusal, young, 9, false),
            (Difference::ClaimIsGone, &refusal, old, 2, false),
            (Difference::ClaimIsGone, &cluster, old, 3, true),
        ];
        for (difference, failure, age, attempt, expected) in cases {
            assert_eq!(
                difference.gives_up(failure, age, attempt),
                expected,
                "{difference:?} {failure:?} {age:?} {attempt}"
            );
        }
    }

    #[test]
    fn an_inherited_request_is_not_repeated_ahead_of_a_different_one() {
        let own = Origin::ThisTerm { claim_created: Timestamp::UNIX_EPOCH };
        assert!(Difference::Request.forbids_repeat(Origin::EarlierTerm, false));
        assert!(!Difference::Request.forbids_repeat(Origin::EarlierTerm, true));
        assert!(!Difference::Request.forbids_repeat(own, false));
        assert!(!Difference::Minor.forbids_repeat(Origin::EarlierTerm, false));
    }
}
