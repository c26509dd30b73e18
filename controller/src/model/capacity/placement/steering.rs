//! Keeps the stock scheduler from sending a refused pod to a segment that cannot hold it.
//!
//! The scheduler checks each claim alone, so it would pick such a segment again and again. While
//! a pod is steered, those segments publish a `maximumVolumeSize` one byte below its largest
//! claim. That also turns away other pods' claims of that size, so steering is rationed.

use std::collections::BTreeMap;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::{Demand, Fit, Shape};
use super::holds::Placement;
use crate::clients::cluster::ObjectKey;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::{AccountKey, Ledger};

/// How long one pod is steered: twice the scheduler's longest back-off.
pub const POD_LIMIT: Duration = Duration::from_secs(20);
/// One namespace steers for a fifth of the time at most.
const NAMESPACE: Ration =
    Ration { most: Duration::from_secs(40), least: Duration::from_secs(10), rest_factor: 4 };
/// All of them together steer for half of it, and a used-up ration gives a pause that outlasts
/// the scheduler's longest back-off.
const CLUSTER: Ration =
    Ration { most: Duration::from_secs(60), least: Duration::from_secs(15), rest_factor: 1 };
/// Each shape is checked for each object that is published.
const MAX_SHAPES: usize = 32;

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
    /// Each steered pod, with the time at which its steering ends.
    pods: BTreeMap<ObjectKey, (Demand, Instant)>,
    /// How many of them have each shape.
    shapes: BTreeMap<Shape, usize>,
    namespaces: BTreeMap<SmolStr, Budget>,
    cluster: Budget,
}

impl Steering {
    pub fn new(now: Instant) -> Self {
        Self {
            pods: BTreeMap::new(),
            shapes: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            cluster: Budget::new(CLUSTER, now),
        }
    }

    pub fn pods(&self) -> usize {
        self.pods.len()
    }

    /// The classes whose limits depend on the account of `class` in the same segment.
    pub fn classes_with<'a>(&'a self, class: &'a str) -> impl Iterator<Item = &'a SmolStr> {
        let shapes =
            self.shapes.keys().filter(move |shape| shape.0.iter().any(|s| s.class == class));
        shapes.flat_map(|shape| &shape.0).map(|class_demand| &class_demand.class)
    }

    /// The highest limit on a volume's size that keeps every steered pod out of an account that
    /// cannot hold it.
    pub fn ceiling(&self, ledger: &Ledger, account_key: &AccountKey) -> Option<i64> {
        let ceiling = |shape: &Shape| {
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
        self.shapes.keys().filter_map(ceiling).min()
    }

    /// Returns whether the shape is new. A pod that is steered already gets no more time.
    fn start(&mut self, pod: &ObjectKey, demand: &Demand, now: Instant) -> bool {
        let is_new = !self.shapes.contains_key(&demand.shape);
        if self.pods.contains_key(pod) || (is_new && self.shapes.len() >= MAX_SHAPES) {
            return false;
        }
        self.namespaces
            .retain(|_, budget| budget.advance(now).left < NAMESPACE.most || budget.pods > 0);
        let own = self.namespaces.entry(pod.namespace.clone());
        let own = own.or_insert_with(|| Budget::new(NAMESPACE, now));
        let Some((ours, all)) = own.allowance(now).zip(self.cluster.allowance(now)) else {
            return false;
        };
        own.pods += 1;
        self.cluster.pods += 1;
        *self.shapes.entry(demand.shape.clone()).or_default() += 1;
        self.pods.insert(pod.clone(), (demand.clone(), now + POD_LIMIT.min(ours).min(all)));
        is_new
    }

    /// Returns the pod's shape if no other pod has it.
    fn stop(&mut self, pod: &ObjectKey, now: Instant) -> Option<Shape> {
        let (Demand { shape, .. }, _) = self.pods.remove(pod)?;
        for budget in self.namespaces.get_mut(&pod.namespace).into_iter().chain([&mut self.cluster])
        {
            budget.advance(now).pods -= 1;
        }
        let count = self.shapes.get_mut(&shape)?;
        *count -= 1;
        (*count == 0).then(|| self.shapes.remove(&shape)).map(|_| shape)
    }
}

impl Tracker {
    /// Steers a refused pod, if its claims could mislead the scheduler and it fits elsewhere.
    pub fn steer(&mut self, Placement { pod, demand, .. }: &Placement, now: Instant) {
        let Some(pod) = pod else { return };
        if self.settings.config.capacity.publish.is_some()
            && demand.shape.0.iter().any(|class_demand| class_demand.claims > 1)
            && demand.fits_somewhere(self)
            && self.steering.start(pod, demand, now)
        {
            self.republish(&demand.shape);
        }
        self.wakeups.review.notify_one();
    }

    pub fn stop_steering(&mut self, pod: &ObjectKey, now: Instant) {
        if let Some(shape) = self.steering.stop(pod, now) {
            self.republish(&shape);
        }
    }

    /// Stops steering the pods whose time is up, and those that no longer fit anywhere.
    pub fn age_steering(&mut self, now: Instant) {
        let pods = self.steering.pods.iter();
        let over =
            pods.filter(|(_, (demand, until))| *until <= now || !demand.fits_somewhere(self));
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
