//! The capacity metrics. Segments can number thousands, so no label names one.

use std::sync::atomic::AtomicU64;

use chandler_crds::CapacityState;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{MetricLabels, plain};
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::ClassAccounts;

type Bytes = Family<MetricLabels, Gauge<f64, AtomicU64>>;

#[derive(Debug)]
pub struct CapacityMetrics {
    goal: Gauge,
    current: Gauge,
    obsolete: Gauge,
    free: Bytes,
    reserved: Bytes,
    largest_free: Bytes,
    segments: Family<MetricLabels, Gauge>,
    steered_pods: Gauge,
    admissions: Family<MetricLabels, Counter>,
    writes: Family<MetricLabels, Counter>,
}

impl CapacityMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        Self {
            goal: plain(
                registry,
                "csistoragecapacities_desired_goal",
                "CSIStorageCapacity objects that should exist",
            ),
            current: plain(
                registry,
                "csistoragecapacities_desired_current",
                "CSIStorageCapacity objects that should exist, and do",
            ),
            obsolete: plain(
                registry,
                "csistoragecapacities_obsolete",
                "CSIStorageCapacity objects that are yet to be deleted",
            ),
            free: plain(
                registry,
                "chandler_capacity_free_bytes",
                "Reported less reserved, summed over a class's segments",
            ),
            reserved: plain(
                registry,
                "chandler_capacity_reserved_bytes",
                "Promised to creates and expansions, summed over a class's segments",
            ),
            largest_free: plain(
                registry,
                "chandler_capacity_largest_free_bytes",
                "The most that is free in one fresh segment of a class",
            ),
            segments: plain(
                registry,
                "chandler_capacity_segments",
                "A class's segments, by the state of their reports",
            ),
            steered_pods: plain(
                registry,
                "chandler_capacity_steered_pods",
                "Pods that are being kept from segments too small for them",
            ),
            admissions: plain(
                registry,
                "chandler_capacity_admissions",
                "Verdicts on a selected node, by result",
            ),
            writes: plain(
                registry,
                "chandler_capacity_writes",
                "Writes of CSIStorageCapacity objects, by verb and result",
            ),
        }
    }

    pub fn count_admission(&self, result: &str) {
        self.admissions.get_or_create(&vec![("result", result.to_owned())]).inc();
    }

    pub fn count_write(&self, verb: &str, succeeded: bool) {
        let result = if succeeded { "ok" } else { "failed" };
        let labels = vec![("verb", verb.to_owned()), ("result", result.to_owned())];
        self.writes.get_or_create(&labels).inc();
    }

    pub fn clear(&self) {
        [&self.free, &self.reserved, &self.largest_free].into_iter().for_each(Family::clear);
        self.segments.clear();
        for gauge in [&self.goal, &self.current, &self.obsolete, &self.steered_pods] {
            gauge.set(0);
        }
    }

    pub fn show(&self, tracker: &Tracker) {
        for class in tracker.moved.iter().filter(|class| tracker.ledger.class(class).is_none()) {
            self.show_class(class, None);
        }
        let mut goal = 0;
        for (class, accounts) in tracker.ledger.classes() {
            self.show_class(class, Some(accounts));
            if tracker.classes.get(class).is_some_and(|class| tracker.is_published(class)) {
                goal += accounts.by_segment.len();
            }
        }
        let (current, obsolete) = tracker.objects.counts();
        self.goal.set(goal as i64);
        self.current.set(current as i64);
        self.obsolete.set(obsolete as i64);
        self.steered_pods.set(tracker.steering.pods() as i64);
    }

    /// Sets a class's series, or removes them if it is not in the ledger.
    fn show_class(&self, class: &str, accounts: Option<&ClassAccounts>) {
        let labels = vec![("class", class.to_owned())];
        let largest =
            accounts.map(|accounts| accounts.fresh.last().map_or(0, |(free, _)| i128::from(*free)));
        let (free, reserved) =
            (accounts.map(|accounts| accounts.free), accounts.map(|accounts| accounts.reserved));
        for (family, bytes) in
            [(&self.free, free), (&self.reserved, reserved), (&self.largest_free, largest)]
        {
            match bytes {
                Some(bytes) => drop(family.get_or_create(&labels).set(bytes as f64)),
                None => drop(family.remove(&labels)),
            }
        }
        for state in [CapacityState::Fresh, CapacityState::Stale, CapacityState::Unknown] {
            let labels = vec![("class", class.to_owned()), ("state", state.as_str().to_owned())];
            match accounts.map(|accounts| accounts.count(state)) {
                Some(count) => drop(self.segments.get_or_create(&labels).set(count as i64)),
                None => drop(self.segments.remove(&labels)),
            }
        }
    }
}
