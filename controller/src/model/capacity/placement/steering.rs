//! Keeps the stock scheduler from sending a refused pod to a segment that cannot hold it.
//!
//! The scheduler checks each claim alone, so it would pick such a segment again and again. While
//! a pod is steered, those segments publish a `maximumVolumeSize` one byte below its largest
//! claim. That also turns away other pods' claims of that size, so steering is rationed.

use std::collections::BTreeMap;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::{Fit, Shape};
use crate::clients::cluster::ObjectKey;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::{AccountKey, Ledger};
use crate::model::capacity::segments::SegmentId;

/// How long one pod is steered: twice the scheduler's longest back-off.
pub const POD_LIMIT: Duration = Duration::from_secs(20);
/// One namespace steers for a fifth of the time at most.
const NAMESPACE: Ration =
    Ration { most: Duration::from_secs(40), least: Duration::from_secs(10), rest_factor: 4 };
/// All of them together steer for half of it, and a used-up ration gives a pause that outlasts
/// the scheduler's longest back-off.
const CLUSTER: Ration =
    Ration { most: Duration::from_secs(60), least: Duration::from_secs(15), rest_factor: 1 };
/// Each detour is checked for each object that is published.
const MAX_DETOURS: usize = 32;

/// The segments that pods of one shape are kept out of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Detour {
    pub shape: Shape,
    /// Of the segments that are short, only these; sorted. `None` for all of them.
    pub only: Option<Vec<SegmentId>>,
}

#[derive(Debug)]
struct Steered {
    detour: Detour,
    /// Where it is known to fit. Steering ends once all of these are full, if there are any.
    targets: Vec<SegmentId>,
    until: Instant,
}

#[derive(Clone, Copy, Debug)]
struct Ration {
    most: Duration,
    /// With less than this left no pod is taken on, until it is back at twice as much.
    least: Duration,
    /// How many seconds of rest earn one second of steering.
    rest_factor: u32,
}

/// Steering time, which runs down while any pod is steered and comes back while none is.
#[derive(Debug)]
struct Budget {
    ration: Ration,
    left: Duration,
    at: Instant,
    pods: usize,
    is_spent: bool,
}

impl Budget {
    fn new(ration: Ration, now: Instant) -> Self {
        Self { ration, left: ration.most, at: now, pods: 0, is_spent: false }
    }

    fn advance(&mut self, now: Instant) -> &mut Self {
        let elapsed = now - std::mem::replace(&mut self.at, now);
        self.left = match self.pods {
            0 => (self.left + elapsed / self.ration.rest_factor).min(self.ration.most),
            _ => self.left.saturating_sub(elapsed),
        };
        self.is_spent = self.left < self.ration.least * if self.is_spent { 2 } else { 1 };
        self
    }

    fn allowance(&mut self, now: Instant) -> Option<Duration> {
        (!self.advance(now).is_spent).then_some(self.left)
    }
}

#[derive(Debug)]
pub struct Steering {
    pods: BTreeMap<ObjectKey, Steered>,
    /// How many of them take each detour.
    detours: BTreeMap<Detour, usize>,
    namespaces: BTreeMap<SmolStr, Budget>,
    cluster: Budget,
}

impl Steering {
    pub fn new(now: Instant) -> Self {
        Self {
            pods: BTreeMap::new(),
            detours: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            cluster: Budget::new(CLUSTER, now),
        }
    }

    pub fn pods(&self) -> usize {
        self.pods.len()
    }

    /// The classes whose limits depend on the account of `class` in the same segment.
    pub fn classes_with<'a>(&'a self, class: &'a str) -> impl Iterator<Item = &'a SmolStr> {
        let shapes = self.detours.keys().map(|detour| &detour.shape);
        let shapes = shapes.filter(move |shape| shape.0.iter().any(|s| s.class == class));
        shapes.flat_map(|shape| &shape.0).map(|class_demand| &class_demand.class)
    }

    /// The highest limit on a volume's size that keeps every steered pod out of an account that
    /// cannot hold it.
    pub fn ceiling(&self, ledger: &Ledger, account_key: &AccountKey) -> Option<i64> {
        let ceiling = |Detour { shape, only }: &Detour| {
            if only.as_ref().is_some_and(|only| only.binary_search(&account_key.segment).is_err()) {
                return None;
            }
            let mut lever = None;
            for (class_demand, fit) in shape.fits(ledger, account_key.segment) {
                match fit {
                    Fit::Leaves(_) | Fit::Unknown => {}
                    Fit::Short(free) if free >= class_demand.largest => {
                        lever = lever.or(Some(class_demand))
                    }
                    // The scheduler sees this by itself.
                    Fit::Short(_) | Fit::AboveMaximum(_) | Fit::NotOffered => return None,
                }
            }
            lever
                .filter(|class_demand| class_demand.class == account_key.class)
                .map(|class_demand| (class_demand.largest - 1).max(0))
        };
        self.detours.keys().filter_map(ceiling).min()
    }

    /// When the steering of a further pod would end; `None` if its budgets are spent.
    fn deadline(&mut self, pod: &ObjectKey, now: Instant) -> Option<Instant> {
        self.namespaces
            .retain(|_, budget| budget.advance(now).left < NAMESPACE.most || budget.pods > 0);
        let own = self.namespaces.entry(pod.namespace.clone());
        let own = own.or_insert_with(|| Budget::new(NAMESPACE, now));
        let (ours, all) = own.allowance(now).zip(self.cluster.allowance(now))?;
        Some(now + POD_LIMIT.min(ours).min(all))
    }

    /// Returns whether the pod's detour is new.
    fn start(&mut self, pod: &ObjectKey, steered: Steered, now: Instant) -> bool {
        let is_new = !self.detours.contains_key(&steered.detour);
        if is_new && self.detours.len() >= MAX_DETOURS {
            return false;
        }
        self.budgets(pod).for_each(|budget| budget.advance(now).pods += 1);
        *self.detours.entry(steered.detour.clone()).or_default() += 1;
        self.pods.insert(pod.clone(), steered);
        is_new
    }

    /// Returns the pod's detour if no other pod takes it.
    fn stop(&mut self, pod: &ObjectKey, now: Instant) -> Option<Detour> {
        let Steered { detour, .. } = self.pods.remove(pod)?;
        self.budgets(pod).for_each(|budget| budget.advance(now).pods -= 1);
        let count = self.detours.get_mut(&detour)?;
        *count -= 1;
        (*count == 0).then(|| self.detours.remove(&detour)).map(|_| detour)
    }

    fn budgets(&mut self, pod: &ObjectKey) -> impl Iterator<Item = &mut Budget> {
        self.namespaces.get_mut(&pod.namespace).into_iter().chain([&mut self.cluster])
    }
}

impl Tracker {
    /// Steers a refused pod. One that is steered already takes the new detour, and gets no more time.
    pub fn steer(
        &mut self,
        pod: &ObjectKey,
        detour: Detour,
        targets: Vec<SegmentId>,
        now: Instant,
    ) {
        if self.settings.config.capacity.publish.is_none() {
            return;
        }
        let until = self.steering.pods.get(pod).map(|steered| steered.until);
        let Some(until) = until.or_else(|| self.steering.deadline(pod, now)) else { return };
        self.stop_steering(pod, now);
        let shape = detour.shape.clone();
        if self.steering.start(pod, Steered { detour, targets, until }, now) {
            self.republish(&shape);
        }
        self.wakeups.review.notify_one();
    }

    pub fn stop_steering(&mut self, pod: &ObjectKey, now: Instant) {
        if let Some(detour) = self.steering.stop(pod, now) {
            self.republish(&detour.shape);
        }
    }

    /// Stops steering the pods whose time is up, and those that no longer fit where they did.
    pub fn age_steering(&mut self, now: Instant) {
        let is_over = |Steered { detour, targets, until }: &Steered| {
            let is_full = |&target: &SegmentId| detour.shape.leaves(&self.ledger, target).is_none();
            *until <= now || (!targets.is_empty() && targets.iter().all(is_full))
        };
        let over = self.steering.pods.iter().filter(|(_, steered)| is_over(steered));
        for pod in over.map(|(pod, _)| pod.clone()).collect::<Vec<_>>() {
            self.stop_steering(&pod, now);
        }
    }

    fn republish(&mut self, shape: &Shape) {
        for class_demand in &shape.0 {
            self.ledger.changed.extend(self.ledger.keys_of(&class_demand.class));
        }
        self.wake();
    }
}
