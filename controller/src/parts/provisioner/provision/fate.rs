//! Decides what becomes of a volume that the driver has returned.
//!
//! CreateVolume is idempotent, so its reply does not say whether the volume is new. Deleting one
//! without a PV takes proof that it is empty. Anything less gets a PV, whose policy then decides.

use super::Standing;
use super::volume::Fault;
use crate::cache::ReclaimPolicy;

#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub standing: Standing,
    pub policy: ReclaimPolicy,
    pub history: History,
    pub handle: HandleUse,
    /// Whether the driver was told the claim's name, and the handle has it. An earlier claim of
    /// that name may then have left data and no PV.
    pub is_named_after_claim: bool,
    pub fault: Option<Fault>,
    /// Whether the node that is now selected for the claim is known to reach the volume.
    pub is_in_reach: bool,
    pub pv: Pv,
    /// Why the volume may hold data although its claim is gone.
    pub suspicion: Option<Suspicion>,
    pub trial: InTrial,
}

/// What a trial of the claim's pod wants of the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InTrial {
    No,
    /// The pod's other volumes are still being made.
    Undecided,
    /// One of them cannot be made, or this is a stand-in that has served.
    Unwanted,
}

/// How much of the claim's life this process has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum History {
    /// All of it, and the entry is its own: the claim has never been bound.
    Whole,
    /// The entry is its own, but the claim may have been bound before a restore of etcd.
    OwnEntry,
    /// An earlier leader opened the entry.
    Inherited,
}

/// Who else has the volume's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HandleUse {
    Free,
    /// Only retained PVs whose claims are gone. Some drivers derive it from the claim's name.
    Retained,
    /// Another PV or another entry, which is in use or may be deleted.
    Taken,
}

/// How far the writing of the PV has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pv {
    Unwritten,
    /// A write went unanswered.
    MayExist,
    /// kube-apiserver has just refused it, and no write went unanswered.
    Refused,
    /// Another node's instance has given the claim a volume of its own.
    OnAnotherNode,
    /// The claim has a PV with another handle, which may name the same data.
    OtherHandle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspicion {
    GoSidecar,
    Age,
    UnknownOrigin,
    Namesake,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// Gets a PV with the class's policy.
    Write,
    /// Gets a PV with policy Retain, for an administrator to look at.
    Retain(Suspicion),
    /// Is deleted, with no PV.
    Discard,
    /// Waits for the end of its trial.
    Await,
    /// Is neither bound nor deleted. The entry stays open, and the request is repeated.
    Keep,
    /// Belongs to another PV. The entry ends.
    Disown,
    /// Is reported as a possible leak.
    GiveUp,
}

impl Suspicion {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::GoSidecar => "a Go sidecar held the Lease after the volume was requested",
            Self::Age => "the volume was requested more than an hour before it was recovered",
            Self::UnknownOrigin => "its journal object may have come from a backup",
            Self::Namesake => "a later claim has the same name, which the driver was told",
        }
    }
}

pub(super) fn decide(facts: Facts) -> Fate {
    let Facts { standing, handle, fault, pv, suspicion, .. } = facts;
    let is_gone = standing == Standing::Gone;
    if handle == HandleUse::Taken || (handle == HandleUse::Retained && is_gone) {
        return Fate::Disown;
    }
    let is_empty = is_surely_empty(facts);
    // A trial has a say only over a volume that could be deleted anyway.
    match facts.trial {
        _ if !is_empty || pv != Pv::Unwritten || fault.is_some() => {}
        InTrial::Undecided => return Fate::Await,
        InTrial::Unwanted => return Fate::Discard,
        InTrial::No => {}
    }
    let unless_empty = |fate| if is_empty { Fate::Discard } else { fate };
    match (pv, standing, fault) {
        (Pv::OtherHandle, ..) => Fate::GiveUp,
        (Pv::OnAnotherNode, ..) => unless_empty(Fate::GiveUp),
        (Pv::Refused, Standing::Gone, _) => unless_empty(Fate::Keep),
        (Pv::Refused, ..) => Fate::Keep,
        (_, Standing::Gone, None) => suspicion.map_or(Fate::Write, Fate::Retain),
        (_, Standing::Gone, Some(_)) => unless_empty(suspicion.map_or(Fate::Write, Fate::Retain)),
        (_, Standing::Waiting | Standing::Rescheduled, Some(_)) => unless_empty(Fate::Keep),
        (_, Standing::Rescheduled, None) if facts.is_in_reach => Fate::Write,
        (_, Standing::Rescheduled, None) => unless_empty(Fate::Write),
        (_, Standing::Waiting, None) => Fate::Write,
    }
}

fn is_surely_empty(facts: Facts) -> bool {
    let was_never_bound = match facts.history {
        History::Whole => true,
        // No claim can have been bound to a volume that is too small for it.
        History::OwnEntry => facts.fault == Some(Fault::TooSmall),
        History::Inherited => false,
    };
    // With Retain, an earlier claim of the same name may have left data and no PV.
    was_never_bound
        && facts.policy == ReclaimPolicy::Delete
        && facts.handle == HandleUse::Free
        && !facts.is_named_after_claim
        && facts.pv != Pv::MayExist
        && (facts.standing != Standing::Gone || facts.suspicion.is_none())
}

#[cfg(test)]
mod tests {
    use Standing::{Gone, Rescheduled, Waiting};

    use super::*;

    const USUAL: Facts = Facts {
        standing: Waiting,
        policy: ReclaimPolicy::Delete,
        history: History::Whole,
        handle: HandleUse::Free,
        is_named_after_claim: false,
        fault: None,
        is_in_reach: false,
        pv: Pv::Unwritten,
        suspicion: None,
        trial: InTrial::No,
    };

    fn every_combination() -> Vec<Facts> {
        fn vary<T: Copy>(all: Vec<Facts>, values: &[T], set: fn(Facts, T) -> Facts) -> Vec<Facts> {
            all.into_iter()
                .flat_map(|facts| values.iter().map(move |&value| set(facts, value)))
                .collect()
        }
        let all =
            vary(vec![USUAL], &[Waiting, Rescheduled, Gone], |f, standing| Facts { standing, ..f });
        let all = vary(all, &[ReclaimPolicy::Delete, ReclaimPolicy::Retain], |f, policy| Facts {
            policy,
            ..f
        });
        let all =
            vary(all, &[History::Whole, History::OwnEntry, History::Inherited], |f, history| {
                Facts { history, ..f }
            });
        let all =
            vary(all, &[HandleUse::Free, HandleUse::Retained, HandleUse::Taken], |f, handle| {
                Facts { handle, ..f }
            });
        let faults = [None, Some(Fault::TooSmall), Some(Fault::NotCopied), Some(Fault::TooLarge)];
        let all = vary(all, &faults, |f, fault| Facts { fault, ..f });
        let all = vary(all, &[false, true], |f, is_in_reach| Facts { is_in_reach, ..f });
        let all = vary(all, &[false, true], |f, is_named_after_claim| Facts {
            is_named_after_claim,
            ..f
        });
        let pvs = [Pv::Unwritten, Pv::MayExist, Pv::Refused, Pv::OnAnotherNode, Pv::OtherHandle];
        let all = vary(all, &pvs, |f, pv| Facts { pv, ..f });
        let trials = [InTrial::No, InTrial::Undecided, InTrial::Unwanted];
        let all = vary(all, &trials, |f, trial| Facts { trial, ..f });
        vary(all, &[None, Some(Suspicion::Age)], |f, suspicion| Facts { suspicion, ..f })
    }

    #[test]
    fn each_history_has_its_fate() {
        let (moved, gone) =
            (Facts { standing: Rescheduled, ..USUAL }, Facts { standing: Gone, ..USUAL });
        let (small, not_copied) = (Some(Fault::TooSmall), Some(Fault::NotCopied));
        let (old, retained) = (Some(Suspicion::Age), Fate::Retain(Suspicion::Age));
        let cases = [
            (USUAL, Fate::Write),
            (Facts { history: History::Inherited, suspicion: old, ..USUAL }, Fate::Write),
            (Facts { pv: Pv::MayExist, ..USUAL }, Fate::Write),
            (Facts { pv: Pv::Refused, ..USUAL }, Fate::Keep),
            (Facts { handle: HandleUse::Retained, ..USUAL }, Fate::Write),
            (Facts { handle: HandleUse::Taken, ..USUAL }, Fate::Disown),
            (Facts { fault: not_copied, ..USUAL }, Fate::Discard),
            (Facts { fault: not_copied, history: History::OwnEntry, ..USUAL }, Fate::Keep),
            (Facts { fault: small, history: History::OwnEntry, ..USUAL }, Fate::Discard),
            (Facts { fault: small, history: History::Inherited, ..USUAL }, Fate::Keep),
            (Facts { fault: small, policy: ReclaimPolicy::Retain, ..USUAL }, Fate::Keep),
            (Facts { fault: small, handle: HandleUse::Retained, ..USUAL }, Fate::Keep),
            (moved, Fate::Discard),
            (Facts { is_in_reach: true, ..moved }, Fate::Write),
            (Facts { history: History::OwnEntry, ..moved }, Fate::Write),
            (Facts { history: History::Inherited, ..moved }, Fate::Write),
            (Facts { policy: ReclaimPolicy::Retain, ..moved }, Fate::Write),
            (Facts { handle: HandleUse::Retained, ..moved }, Fate::Write),
            (Facts { pv: Pv::MayExist, ..moved }, Fate::Write),
            (Facts { is_named_after_claim: true, ..moved }, Fate::Write),
            (Facts { is_named_after_claim: true, fault: small, ..USUAL }, Fate::Keep),
            (gone, Fate::Write),
            (Facts { history: History::Inherited, ..gone }, Fate::Write),
            (Facts { history: History::Inherited, suspicion: old, ..gone }, retained),
            (Facts { handle: HandleUse::Retained, ..gone }, Fate::Disown),
            (Facts { fault: small, ..gone }, Fate::Discard),
            (Facts { fault: small, suspicion: old, ..gone }, retained),
            (Facts { fault: small, history: History::Inherited, ..gone }, Fate::Write),
            (Facts { pv: Pv::Refused, ..gone }, Fate::Discard),
            (Facts { pv: Pv::Refused, suspicion: old, ..gone }, Fate::Keep),
            (Facts { pv: Pv::Refused, history: History::Inherited, ..gone }, Fate::Keep),
            (Facts { pv: Pv::OnAnotherNode, ..gone }, Fate::Discard),
            (Facts { pv: Pv::OnAnotherNode, history: History::Inherited, ..gone }, Fate::GiveUp),
            (Facts { pv: Pv::OtherHandle, ..gone }, Fate::GiveUp),
        ];
        for (facts, fate) in cases {
            assert_eq!(decide(facts), fate, "{facts:?}");
        }
    }

    #[test]
    fn a_trial_holds_back_or_deletes_only_a_volume_that_is_surely_empty() {
        for (trial, fate) in [(InTrial::Undecided, Fate::Await), (InTrial::Unwanted, Fate::Discard)]
        {
            let tried = Facts { trial, ..USUAL };
            let cases = [
                (tried, fate),
                (Facts { standing: Gone, ..tried }, fate),
                (Facts { history: History::OwnEntry, ..tried }, Fate::Write),
                (Facts { history: History::Inherited, ..tried }, Fate::Write),
                (Facts { policy: ReclaimPolicy::Retain, ..tried }, Fate::Write),
                (Facts { handle: HandleUse::Retained, ..tried }, Fate::Write),
                (Facts { handle: HandleUse::Taken, ..tried }, Fate::Disown),
                (Facts { pv: Pv::MayExist, ..tried }, Fate::Write),
                (Facts { pv: Pv::Refused, ..tried }, Fate::Keep),
                (Facts { fault: Some(Fault::TooSmall), ..tried }, Fate::Discard),
            ];
            for (facts, fate) in cases {
                assert_eq!(decide(facts), fate, "{facts:?}");
            }
        }
    }

    #[test]
    fn no_combination_of_facts_risks_data_or_strands_a_claim() {
        for facts in every_combination() {
            let (fate, is_gone) = (decide(facts), facts.standing == Gone);
            let has_pv = matches!(fate, Fate::Write | Fate::Retain(_));
            let is_safe = match fate {
                Fate::Discard | Fate::Await => {
                    facts.history != History::Inherited
                        && facts.policy == ReclaimPolicy::Delete
                        && facts.handle == HandleUse::Free
                        && !facts.is_named_after_claim
                        && !matches!(facts.pv, Pv::MayExist | Pv::OtherHandle)
                        && !(is_gone && facts.suspicion.is_some())
                }
                // A PV whose claim is gone leads to a deletion.
                Fate::Write if is_gone => {
                    facts.suspicion.is_none() && facts.handle == HandleUse::Free
                }
                Fate::Write => facts.fault.is_none() && facts.handle != HandleUse::Taken,
                Fate::Retain(_) => is_gone,
                Fate::Disown => facts.handle != HandleUse::Free,
                Fate::Keep | Fate::GiveUp => true,
            };
            assert!(is_safe, "{facts:?} gives {fate:?}");
            let can_bind = (facts.standing == Waiting
                || (facts.standing == Rescheduled && facts.is_in_reach))
                && facts.fault.is_none()
                && facts.handle != HandleUse::Taken
                && (facts.trial == InTrial::No || !is_surely_empty(facts))
                && matches!(facts.pv, Pv::Unwritten | Pv::MayExist);
            assert!(has_pv || !can_bind, "{facts:?} gives {fate:?}");
        }
    }
}
