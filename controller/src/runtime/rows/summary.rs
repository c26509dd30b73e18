//! Counts of each queue, as WorkQueue rows and as gauges.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use chandler_crds::{OperationType, Phase, Reason, WorkQueue, WorkQueueSpec, WorkQueueStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{controller, operation};
use crate::base::part::Part;
use crate::engine::metrics::{JournalMetrics, QueueMetrics, upstream_name};
use crate::engine::{Context, State};
use crate::model::queue::{self, Key, Lane, Now};
use crate::model::row_metadata::cluster_metadata;

/// Counting reads every unfinished operation, so it is done no more often than this.
const INTERVAL: Duration = Duration::from_millis(250);
/// How often the ages of blocked operations are brought up to date while nothing happens.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
const PHASES: [Phase; 6] = [
    Phase::WaitingForConsumer,
    Phase::Blocked,
    Phase::Queued,
    Phase::InProgress,
    Phase::Backoff,
    Phase::Provisioned,
];

/// The reasons for which Chandler waits and the Go sidecars would not.
const OWN_GUARDS: [Reason; 7] = [
    Reason::AwaitingTakeover,
    Reason::AwaitingJournal,
    Reason::AwaitingDetach,
    Reason::AwaitingTrial,
    Reason::SourceInUse,
    Reason::InTreeVolume,
    Reason::UnreadableJournal,
];

#[derive(Default)]
struct Counts {
    /// The longest wait for each of [`OWN_GUARDS`].
    guarded: BTreeMap<Reason, Duration>,
    phases: BTreeMap<Phase, u32>,
    oldest_queued: Option<Now>,
    running_total: Duration,
    running_longest: Duration,
}

impl Counts {
    fn of(&self, phase: Phase) -> u32 {
        self.phases.get(&phase).copied().unwrap_or(0)
    }
}

/// Keeps the counts current while anything is changing, queued or running.
pub async fn run_summary(context: &Context) -> Infallible {
    loop {
        let is_ageing = context.with(|state| {
            let counts = count(state);
            set_queue_gauges(state, &context.metrics.queues, &counts);
            set_journal_gauges(state, &context.metrics.journal);
            if state.rows.shows_operations
                && let Some(sinks) = &state.rows.sinks
            {
                led_rows(state, &counts).for_each(|row| sinks.queues.put(row));
            }
            controller::show(state, None);
            counts
                .values()
                .any(|counts| counts.of(Phase::Queued) + counts.of(Phase::InProgress) > 0)
        });
        tokio::time::sleep(INTERVAL).await;
        if !is_ageing {
            let _ = tokio::time::timeout(IDLE_INTERVAL, context.signals.summary.notified()).await;
        }
    }
}

pub(super) fn rows(state: &State) -> Vec<WorkQueue> {
    led_rows(state, &count(state)).collect()
}

fn led_rows(state: &State, all: &BTreeMap<Lane, Counts>) -> impl Iterator<Item = WorkQueue> {
    let led = all.iter().filter(|(lane, _)| state.lead(lane.part()).is_some());
    led.map(|(&lane, counts)| row(state, lane, counts))
}

fn count(state: &State) -> BTreeMap<Lane, Counts> {
    let lanes = Lane::ALL.into_iter().filter(|lane| state.settings.runs(lane.part()));
    let mut all: BTreeMap<_, _> = lanes.map(|lane| (lane, Counts::default())).collect();
    for (key, item) in state.queue.iter() {
        let (counts, phase) = (all.entry(key.lane()).or_default(), item.phase());
        *counts.phases.entry(phase).or_default() += 1;
        let (reason, _) = item.reason();
        if OWN_GUARDS.contains(&reason) {
            let longest = counts.guarded.entry(reason).or_default();
            *longest = item.since.instant.elapsed().max(*longest);
        }
        if phase == Phase::InProgress {
            let age = item.since.instant.elapsed();
            counts.running_total += age;
            counts.running_longest = counts.running_longest.max(age);
        } else if phase == Phase::Queued
            && counts.oldest_queued.is_none_or(|oldest| item.since.instant < oldest.instant)
        {
            counts.oldest_queued = Some(item.since);
        }
    }
    all
}

fn row(state: &State, lane: Lane, counts: &Counts) -> WorkQueue {
    let settings = &state.settings;
    WorkQueue {
        metadata: cluster_metadata(
            &settings.driver,
            lane.as_str(),
            &["queue", lane.as_str()],
            settings.started,
        ),
        spec: WorkQueueSpec {
            driver: settings.driver.to_string(),
            queue: lane.as_str().to_owned(),
            workers: queue::workers(settings, lane).try_into().unwrap_or(u32::MAX),
        },
        status: WorkQueueStatus {
            queued: counts.of(Phase::Queued),
            in_flight: counts.of(Phase::InProgress),
            backing_off: counts.of(Phase::Backoff),
            blocked: counts.of(Phase::Blocked) + counts.of(Phase::WaitingForConsumer),
            oldest_queued_time: counts.oldest_queued.map(|since| Time(since.time)),
        },
    }
}

fn set_queue_gauges(state: &State, metrics: &QueueMetrics, all: &BTreeMap<Lane, Counts>) {
    let mut upstream = BTreeMap::<_, Vec<&Counts>>::new();
    for (&lane, counts) in all {
        let queue = ("queue", lane.as_str().to_owned());
        for phase in PHASES {
            metrics
                .operations
                .get_or_create(&vec![queue.clone(), ("phase", phase.as_str().to_owned())])
                .set(counts.of(phase).into());
        }
        for reason in OWN_GUARDS {
            let labels = vec![queue.clone(), ("reason", reason.to_string())];
            match counts.guarded.get(&reason) {
                Some(age) => drop(metrics.blocked.get_or_create(&labels).set(age.as_secs_f64())),
                None => drop(metrics.blocked.remove(&labels)),
            }
        }
        let oldest = counts.oldest_queued.map(|since| since.instant.elapsed()).unwrap_or_default();
        metrics.oldest_queued.get_or_create(&vec![queue]).set(oldest.as_secs_f64());
        upstream.entry(upstream_name(&state.settings, lane)).or_default().push(counts);
    }
    for (name, lanes) in &upstream {
        let longest = lanes.iter().map(|counts| counts.running_longest).max().unwrap_or_default();
        metrics
            .depth
            .get_or_create(name)
            .set(lanes.iter().map(|counts| i64::from(counts.of(Phase::Queued))).sum());
        metrics
            .unfinished_work
            .get_or_create(name)
            .set(lanes.iter().map(|counts| counts.running_total.as_secs_f64()).sum());
        metrics.longest_running.get_or_create(name).set(longest.as_secs_f64());
    }
}

fn set_journal_gauges(state: &State, metrics: &JournalMetrics) {
    let (mut cleanups, mut possible_leaks) = (0, 0);
    for (key, _) in state.queue.iter().filter(|(key, _)| key.part() == Part::Provisioner) {
        let operation_type = operation::subject(state, key).map(|subject| subject.operation_type);
        if matches!(key, Key::PossibleLeak(_)) {
            possible_leaks += 1;
        } else if operation_type == Some(OperationType::Cleanup) {
            cleanups += 1;
        }
    }
    metrics.cleanups.set(cleanups);
    metrics.possible_leaks.set(possible_leaks);
    metrics.entries.set(state.provisioner.journal.open_entries().count() as i64);
    metrics.unreadable.set(state.provisioner.journal.unreadable.len() as i64);
    // A standby has no sample, so that an alert on 0 means the leader.
    match state.lead(Part::Provisioner) {
        Some(_) => drop(
            metrics
                .available
                .get_or_create(&Vec::new())
                .set(state.provisioner.journal.is_available().into()),
        ),
        None => metrics.available.clear(),
    }
}
