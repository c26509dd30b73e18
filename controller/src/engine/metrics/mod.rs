//! The metrics of operations, queues and the journal, under the Go sidecars' names and ours.

mod capacity;
mod pools;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use self::capacity::CapacityMetrics;
use self::pools::PoolMetrics;

use crate::cache::settings::Settings;
use crate::model::queue::{Lane, Outcome};

pub type MetricLabels = Vec<(&'static str, String)>;
type Histograms = Family<MetricLabels, Histogram, fn() -> Histogram>;
type Seconds = Gauge<f64, AtomicU64>;

#[derive(Clone, Debug)]
pub struct Metrics(Arc<Families>);

#[derive(Debug)]
pub struct Families {
    pub provisions: AttemptMetrics,
    pub deletions: AttemptMetrics,
    pub queues: QueueMetrics,
    pub journal: JournalMetrics,
    pub capacity: CapacityMetrics,
    pub pools: PoolMetrics,
}

#[derive(Debug)]
pub struct AttemptMetrics {
    succeeded: Family<MetricLabels, Counter>,
    failed: Family<MetricLabels, Counter>,
    duration: Histograms,
}

#[derive(Debug)]
pub struct QueueMetrics {
    adds: Family<MetricLabels, Counter>,
    retries: Family<MetricLabels, Counter>,
    queue_duration: Histograms,
    work_duration: Histograms,
    failures: Family<MetricLabels, Counter>,
    pub depth: Family<MetricLabels, Gauge>,
    pub unfinished_work: Family<MetricLabels, Seconds>,
    pub longest_running: Family<MetricLabels, Seconds>,
    pub operations: Family<MetricLabels, Gauge>,
    pub oldest_queued: Family<MetricLabels, Seconds>,
    pub blocked: Family<MetricLabels, Seconds>,
}

#[derive(Debug)]
pub struct JournalMetrics {
    pub available: Family<MetricLabels, Gauge>,
    pub entries: Gauge,
    pub cleanups: Gauge,
    pub possible_leaks: Gauge,
    pub given_up: Counter,
    pub unreadable: Gauge,
    pub writes: Counter,
    pub write_failures: Counter,
}

impl Deref for Metrics {
    type Target = Families;

    fn deref(&self) -> &Families {
        &self.0
    }
}

/// Registers a metric and returns it. A counter's name gains `_total` when it is encoded.
pub fn register<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

pub fn plain<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    register(registry, name, help, M::default())
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        Self(Arc::new(Families {
            provisions: AttemptMetrics::register(
                registry,
                "controller_persistentvolumeclaim_provision",
                "provision a volume",
            ),
            deletions: AttemptMetrics::register(
                registry,
                "controller_persistentvolume_delete",
                "delete a volume",
            ),
            queues: QueueMetrics::register(registry),
            capacity: CapacityMetrics::register(registry),
            pools: PoolMetrics::register(registry),
            journal: JournalMetrics {
                available: plain(
                    registry,
                    "chandler_journal_available",
                    "On the leader, 1 while creates are journalled and 0 while a crash can leak volumes",
                ),
                entries: plain(registry, "chandler_journal_entries", "Open journal entries"),
                cleanups: plain(registry, "chandler_cleanups", "Unfinished Cleanup operations"),
                possible_leaks: plain(
                    registry,
                    "chandler_possible_leaks",
                    "Cleanup operations that report a possible leak",
                ),
                given_up: plain(
                    registry,
                    "chandler_possible_leaks",
                    "Requests that were given up, and may have left something in the backend",
                ),
                unreadable: plain(
                    registry,
                    "chandler_journal_unreadable_objects",
                    "Journal objects that this version cannot read",
                ),
                writes: plain(registry, "chandler_journal_writes", "Writes of journal objects"),
                write_failures: plain(
                    registry,
                    "chandler_journal_write_failures",
                    "Writes of journal objects that failed",
                ),
            },
        }))
    }
}

impl AttemptMetrics {
    fn register(registry: &mut Registry, name: &str, action: &str) -> Self {
        let histograms = Histograms::new_with_constructor(|| {
            Histogram::new([0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0])
        });
        Self {
            succeeded: plain(registry, name, &format!("Attempts to {action} that succeeded")),
            failed: plain(
                registry,
                &format!("{name}_failed"),
                &format!("Attempts to {action} that failed"),
            ),
            duration: register(
                registry,
                &format!("{name}_duration_seconds"),
                &format!("Time taken to {action}"),
                histograms,
            ),
        }
    }

    pub fn record(&self, labels: &MetricLabels, took: Duration, outcome: &Outcome) {
        match outcome {
            Ok(()) => {
                self.succeeded.get_or_create(labels).inc();
                self.duration.get_or_create(labels).observe(took.as_secs_f64());
            }
            Err(failure) if failure.is_stale() => {}
            Err(_) => drop(self.failed.get_or_create(labels).inc()),
        }
    }
}

impl QueueMetrics {
    fn register(registry: &mut Registry) -> Self {
        let histograms = || {
            Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(1e-8, 10.0, 10)))
        };
        Self {
            adds: plain(registry, "workqueue_adds", "Attempts that a queue has started"),
            retries: plain(
                registry,
                "workqueue_retries",
                "Attempts that failed and will be repeated",
            ),
            queue_duration: register(
                registry,
                "workqueue_queue_duration_seconds",
                "Time spent waiting for a worker",
                histograms(),
            ),
            work_duration: register(
                registry,
                "workqueue_work_duration_seconds",
                "Time that an attempt took",
                histograms(),
            ),
            failures: plain(
                registry,
                "chandler_operation_failures",
                "Failed attempts, by queue and reason",
            ),
            depth: plain(registry, "workqueue_depth", "Operations that wait for a worker"),
            unfinished_work: plain(
                registry,
                "workqueue_unfinished_work_seconds",
                "Summed age of the running attempts",
            ),
            longest_running: plain(
                registry,
                "workqueue_longest_running_processor_seconds",
                "Age of the oldest running attempt",
            ),
            operations: plain(
                registry,
                "chandler_operations",
                "Unfinished operations, by queue and phase",
            ),
            blocked: plain(
                registry,
                "chandler_blocked_seconds",
                "The longest present wait for one of Chandler's own guards, by queue and reason",
            ),
            oldest_queued: plain(
                registry,
                "chandler_queue_oldest_seconds",
                "The longest present wait for a worker",
            ),
        }
    }

    pub fn started(&self, settings: &Settings, lane: Lane, waited: Duration) {
        let name = upstream_name(settings, lane);
        self.adds.get_or_create(&name).inc();
        self.queue_duration.get_or_create(&name).observe(waited.as_secs_f64());
    }

    pub fn finished(&self, settings: &Settings, lane: Lane, took: Duration, outcome: &Outcome) {
        let name = upstream_name(settings, lane);
        self.work_duration.get_or_create(&name).observe(took.as_secs_f64());
        self.retries.get_or_create(&name).inc_by(outcome.is_err().into());
        if let Some(failure) = outcome.as_ref().err().filter(|failure| !failure.is_stale()) {
            let labels = vec![
                ("queue", lane.as_str().to_owned()),
                ("reason", failure.problem.reason.to_string()),
            ];
            self.failures.get_or_create(&labels).inc();
        }
    }
}

/// The label of the Go sidecars' queue that does a lane's work. Some lanes share one.
pub fn upstream_name(settings: &Settings, lane: Lane) -> MetricLabels {
    let name = match lane {
        Lane::Provision | Lane::Sources => "claims".to_owned(),
        Lane::Delete => "volumes".to_owned(),
        Lane::Attach => "csi-attacher-va".to_owned(),
        Lane::AttachFinalizers => "csi-attacher-pv".to_owned(),
        Lane::Expand | Lane::Modify => format!("{}-pvc", settings.driver),
        Lane::Snapshot => "csi-snapshotter-content".to_owned(),
        Lane::GroupSnapshot => "csi-snapshotter-groupsnapshotcontent".to_owned(),
    };
    vec![("name", name)]
}
