//! Admits all of a pod's claims to a node, or none of them.

use std::sync::Arc;

use chandler_crds::{Reason, format_size};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::elsewhere::Elsewhere;
use super::verdict::Facts;
use crate::cache::{Claim, Coverage, Pod, ReclaimPolicy};
use crate::clients::cluster::ObjectKey;
use crate::engine::State;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Account;
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::placement::demand::{ClaimDemand, Demand, Fit};
use crate::model::capacity::placement::holds::Placement;
use crate::model::queue::Problem;

/// How many of the pods that share a claim are looked at.
pub const MAX_PODS: usize = 16;
/// The claims of a pod that has more than this are judged one by one. Judging them together costs
/// a look at all of them for each, and again whenever one changes.
pub const MAX_CLAIMS: usize = 32;

/// What admission says to a claim with a selected node.
#[derive(Debug)]
pub enum Admission {
    /// Admission does not apply, or the claim has been admitted with another.
    Proceed,
    Admit(Placement),
    /// By the figures there is no room. `verdict` says what follows.
    Short(Placement, Problem),
}

/// Whether the CSIDriver has the scheduler check capacity, and we may watch pods.
pub fn applies(state: &State) -> bool {
    let (cache, settings) = (&state.cache, &state.settings);
    settings.config.capacity.admission
        && state.provisioner.capacity.is_some()
        && cache.pods.coverage != Coverage::Denied
        && cache.csi_drivers.coverage == Coverage::Following
        && cache.csi_drivers.named(&settings.driver).is_some_and(|driver| driver.storage_capacity)
}

/// The Pending pods that use a claim, where pods are watched.
pub fn cached_pods(state: &State, claim: &Claim) -> Vec<Arc<Pod>> {
    let (cache, key) = (&state.cache, claim.meta.key());
    let names = cache.indexes.pods_by_claim.get(key).take(MAX_PODS);
    let keys = names.map(|name| ObjectKey::new(key.namespace.clone(), name.clone()));
    keys.filter_map(|key| cache.pods.get(&key).cloned()).collect()
}

/// Whether an earlier request may have made the claim's volume, which the figures then count
/// against it.
fn may_have_volume(state: &State, claim: &Claim, node: &SmolStr) -> bool {
    let volume = state.settings.volume_name(&claim.meta.id.uid);
    let mut given_up = state.provisioner.journal.given_up_for(&volume, &claim.meta.id);
    (claim.selected_node.is_some() && state.provisioner.predates_term(claim))
        || given_up.any(|(_, tracked)| tracked.entry.selected_node.as_ref() == Some(node))
}

/// Judges a claim with the others of one of `pods`, which are those that use it.
pub fn judge(state: &State, claim: &Claim, node: &SmolStr, pods: &[Arc<Pod>]) -> Admission {
    let (true, Some(tracker)) = (applies(state), &state.provisioner.capacity) else {
        return Admission::Proceed;
    };
    let Some(segment) = tracker.segments.of_node(node) else { return Admission::Proceed };
    if may_have_volume(state, claim, node) || tracker.trials.of(&claim.meta.id.uid).is_some() {
        return Admission::Proceed;
    }
    let mut refusal = None;
    for (pod, demand) in demands(state, tracker, claim, node, pods) {
        if !demand.needs.iter().any(|need| need.claim.meta.id == claim.meta.id) {
            return Admission::Proceed;
        }
        let lack = demand.shape.fits(&tracker.ledger, segment).find_map(|(class_demand, fit)| {
            let lack = match fit {
                Fit::Short(free) => {
                    let accounts = tracker.ledger.class(&class_demand.class)?;
                    describe_room(free, accounts.by_segment.get(&segment)?)
                }
                Fit::AboveMaximum(most) => format!("takes no volume over {}", format_size(most)),
                Fit::Leaves(_) | Fit::Unknown | Fit::NotOffered => return None,
            };
            Some(format!("{}, and node {node} {lack}", class_demand.describe()))
        });
        let whose =
            pod.as_ref().map(|pod| format!("for pod {}, ", pod.meta.name())).unwrap_or_default();
        let placement = Placement { pod, demand, segment };
        let Some(lack) = lack else { return Admission::Admit(placement) };
        let problem = Problem::new(Reason::NoCapacity, format!("{whose}{lack}"));
        refusal.get_or_insert(Admission::Short(placement, problem));
    }
    refusal.unwrap_or(Admission::Proceed)
}

/// Names what is reserved, since the backend's own tools show more as free.
fn describe_room(free: i64, account: &Account) -> String {
    let free = format_size(free);
    match account.report {
        Some(report) if account.reserved() > 0 => {
            let [reported, reserved] = [report.available, account.reserved()].map(format_size);
            format!("has {free} free ({reported} reported, less {reserved} reserved)")
        }
        _ => format!("has {free} free"),
    }
}

/// The demands of the pods that the node may have been selected for, or else the claim's own.
/// The claim does not say which pod that was, so we take those with the fewest unselected claims.
fn demands(
    state: &State,
    tracker: &Tracker,
    claim: &Claim,
    node: &SmolStr,
    pods: &[Arc<Pod>],
) -> Vec<(Option<Arc<Pod>>, Demand)> {
    let demand =
        |pod: &Pod| state.demand(pod.claims()).on_node(&state.cache, tracker, node).into_owned();
    let pods = pods.iter().filter(|pod| pod.claim_count() <= MAX_CLAIMS);
    let mut demands: Vec<_> = pods.map(|pod| (Some(pod.clone()), demand(pod))).collect();
    let count = |demand: &Demand, wanted: fn(Option<&SmolStr>, &SmolStr) -> bool| {
        demand.needs.iter().filter(|need| wanted(need.claim.selected_node.as_ref(), node)).count()
    };
    demands
        .retain(|(_, demand)| count(demand, |own, node| own.is_some_and(|own| own != node)) == 0);
    let unselected = |demand: &Demand| count(demand, |own, _| own.is_none());
    let fewest = demands.iter().map(|(_, demand)| unselected(demand)).min();
    demands.retain(|(_, demand)| Some(unselected(demand)) == fewest);
    if demands.is_empty() {
        demands.push((None, state.demand(std::iter::once(claim.meta.key().clone()))));
    }
    demands
}

/// What the verdict on a placement that is short rests on.
pub fn facts(
    state: &State,
    tracker: &Tracker,
    Placement { pod, demand, segment }: &Placement,
    node: &SmolStr,
    elsewhere: &Elsewhere,
    now: Instant,
) -> Facts {
    let claims = || demand.needs.iter().map(|need| &need.claim);
    let may_delete = |need: &ClaimDemand| {
        let spec = tracker.classes.get(&need.class).and_then(|class| class.spec.as_ref().ok());
        spec.is_some_and(|spec| spec.policy == ReclaimPolicy::Delete)
    };
    let mut accounts = demand.shape.accounts(&tracker.ledger, *segment).flatten();
    let is_harmless = match &demand.needs[..] {
        [only] => {
            let account = tracker.ledger.account(&AccountKey::new(&only.class, *segment));
            account.is_some_and(|account| account.may_hold_despite_promises(only.bytes))
                && !tracker.holds.has_whole_pod_in(*segment)
        }
        _ => false,
    };
    Facts {
        is_harmless,
        is_untried: pod.as_ref().is_some_and(|pod| {
            tracker.is_untried(&pod.meta.key().namespace, &demand.shape, *segment)
        }),
        has_better_node: elsewhere.is_better(),
        is_pool_busy: accounts.any(|account| account.reserved() > 0),
        is_overdue: claims().any(|claim| tracker.refusals.is_overdue(&claim.meta.id.uid, now)),
        has_journal: state.provisioner.journal.is_available(),
        may_delete: demand.needs.iter().all(may_delete),
        may_have_volume: claims().any(|claim| may_have_volume(state, claim, node)),
        has_whole_history: claims()
            .all(|claim| state.provisioner.has_watched_since(claim.meta.created())),
        names_claims: state.settings.config.provisioner.extra_create_metadata,
        has_passed: claims().all(|claim| tracker.refusals.has_passed(&claim.meta.id.uid, *segment)),
    }
}
