//! Decides what happens to a pod whose claims, by the figures, do not fit on its node.
//!
//! The figures may send a pod to a better node, but must never keep it off every node.

use crate::model::capacity::placement::trials::Volumes;

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// Whether a single claim lacks only room that is promised, where new volumes do not lower the
    /// report. It probably fits, and asking the driver can pin no pod.
    pub is_harmless: bool,
    /// Whether each claim fits alone, and no trial has failed here at these figures.
    pub is_untried: bool,
    /// Whether a node that the pod may use has room for the sum, or may have soon.
    pub has_better_node: bool,
    /// Whether room is promised to other claims here, which a trial could take from them.
    pub is_pool_busy: bool,
    /// Whether the pod has been refused for as long as it may be.
    pub is_overdue: bool,
    /// Whether a crash would leave a record of each volume.
    pub has_journal: bool,
    /// Whether the policy of every claim's class is Delete.
    pub may_delete: bool,
    /// Whether one of the claims may have a volume already, which the figures count against it.
    pub may_have_volume: bool,
    /// Whether this process has watched every claim since its creation.
    pub has_whole_history: bool,
    /// Whether the driver is told the claims' names, which may lead it to an earlier claim's data.
    pub names_claims: bool,
    /// Whether the claims have passed a trial here. The driver may still be freeing its stand-ins.
    pub has_passed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The claims go back to the scheduler.
    Refuse,
    Trial(Volumes),
    /// Each claim gets its PV if the driver makes its volume, as with the Go provisioner.
    LeaveToDriver,
}

pub fn decide(facts: Facts) -> Verdict {
    let can_wait = (facts.has_better_node || facts.is_pool_busy) && !facts.is_overdue;
    if facts.is_harmless {
        Verdict::LeaveToDriver
    } else if !facts.is_untried || can_wait {
        Verdict::Refuse
    } else if !facts.has_journal || !facts.may_delete || facts.may_have_volume || facts.has_passed {
        Verdict::LeaveToDriver
    } else if facts.has_whole_history && !facts.names_claims {
        Verdict::Trial(Volumes::Own)
    } else {
        Verdict::Trial(Volumes::StandIns)
    }
}

#[cfg(test)]
mod tests {
    use Verdict::{LeaveToDriver, Refuse, Trial};

    use super::*;

    #[test]
    fn a_trial_is_the_last_resort_and_needs_the_right_to_delete() {
        let usual = Facts {
            is_harmless: false,
            is_untried: true,
            has_better_node: false,
            is_pool_busy: false,
            is_overdue: false,
            has_journal: true,
            may_delete: true,
            may_have_volume: false,
            has_whole_history: true,
            names_claims: false,
            has_passed: false,
        };
        let overdue = Facts { is_overdue: true, ..usual };
        let cases = [
            (usual, Trial(Volumes::Own)),
            (Facts { has_whole_history: false, ..usual }, Trial(Volumes::StandIns)),
            (Facts { names_claims: true, ..usual }, Trial(Volumes::StandIns)),
            (Facts { has_passed: true, ..usual }, LeaveToDriver),
            (Facts { is_untried: false, ..usual }, Refuse),
            (Facts { is_untried: false, is_harmless: true, ..usual }, LeaveToDriver),
            (Facts { is_untried: false, ..overdue }, Refuse),
            (Facts { is_untried: false, has_journal: false, ..overdue }, Refuse),
            (Facts { has_better_node: true, ..usual }, Refuse),
            (Facts { has_better_node: true, may_delete: false, ..usual }, Refuse),
            (Facts { has_better_node: true, ..overdue }, Trial(Volumes::Own)),
            (Facts { has_better_node: true, may_delete: false, ..overdue }, LeaveToDriver),
            (Facts { is_pool_busy: true, ..usual }, Refuse),
            (Facts { is_pool_busy: true, ..overdue }, Trial(Volumes::Own)),
            (Facts { has_journal: false, ..usual }, LeaveToDriver),
            (Facts { may_delete: false, ..usual }, LeaveToDriver),
            (Facts { may_delete: false, has_whole_history: false, ..usual }, LeaveToDriver),
            (Facts { may_have_volume: true, ..usual }, LeaveToDriver),
        ];
        for (facts, verdict) in cases {
            assert_eq!(decide(facts), verdict, "{facts:?}");
        }
    }
}
