//! The one queue, which is also the status that the API shows.
//!
//! It does no I/O and reads no clock of its own. The engine plans a key and submits the
//! [`Planned`]; the queue dedups, backs off, shares out the workers, and remembers which topics
//! each unfinished key depends on.

mod failure;
mod fair;
mod key;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chandler_crds::{Phase, Reason};
pub use failure::{Again, Failure, Outcome, Problem};
use fair::FairLane;
pub use fair::{Flow, Ticket};
use k8s_openapi::jiff::Timestamp;
pub use key::{Key, Lane, Topic};
pub use timeline::{Timeline, WaitKind};
use tokio::time::Instant;

use crate::base::config::Retry;
use crate::base::part::Part;
use crate::cache::Index;
use crate::cache::settings::Settings;

/// The gaps after attempts that met a newer object. The cache is usually a moment behind.
const WHEN_FRESH: Retry = Retry { start: Duration::from_millis(20), max: Duration::from_secs(10) };
/// A step that succeeds this often in a row without getting anywhere is being undone by someone.
const MAX_FRUITLESS: u32 = 5;

/// One moment on both clocks: the monotonic one for timers, the wall clock for people.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub time: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), time: crate::base::clock::now() }
    }

    pub fn plus(self, gap: Duration) -> Self {
        // A flag may name any duration, and a clock can overflow.
        let gap = gap.min(Duration::from_hours(24 * 365));
        Self {
            instant: self.instant + gap,
            time: self.time.saturating_add(gap).unwrap_or(self.time),
        }
    }
}

/// What a plan means for the queue.
#[derive(Debug)]
pub enum Planned {
    /// Nothing is left to do.
    Idle,
    Wait(Wait),
    Ready(Readiness),
}

/// Nothing can be done until a topic changes, or until the wait ends by itself.
#[derive(Debug)]
pub struct Wait {
    pub phase: Phase,
    pub problem: Problem,
    pub until: Option<Now>,
}

/// How a runnable operation is to be scheduled.
#[derive(Clone, Debug, Default)]
pub struct Readiness {
    /// A hash of what the attempt aims at. Back-off lasts only while this stays the same, so our
    /// own status writes cause no retry and a change by someone else causes one at once.
    pub intent: u64,
    pub flow: Flow,
    /// Holds back each new intent by a random part of this growing gap.
    pub delay: Option<Retry>,
}

/// An unfinished operation.
#[derive(Debug)]
pub struct Item {
    pub stage: Stage,
    pub created: Timestamp,
    /// When it entered its stage.
    pub since: Now,
    pub attempts: u32,
    pub last_failure: Option<(Failure, Timestamp)>,
    pub timeline: Timeline,
    readiness: Readiness,
    /// Attempts with the present intent that failed.
    pub failures: u32,
    /// Those that met a newer object.
    stale: u32,
    /// Those that succeeded and yet left the same thing to do.
    fruitless: u32,
    /// The end of the back-off from a call that lost its connection. That call may be what broke
    /// it, so the driver's return must not cut this short.
    not_before: Option<Now>,
    topics: Vec<Topic>,
}

#[derive(Debug)]
pub enum Stage {
    Waiting(Wait),
    Queued(Ticket),
    /// It holds a worker.
    Running {
        calling_driver: bool,
    },
    /// It has given back its worker, and waits for the cache to show what it wrote.
    Settling,
    /// It runs again at this time. `failed` is false for a mere pause.
    Timer {
        due: Now,
        failed: bool,
    },
    /// Between two stages. No item is left like this.
    Unplanned,
}

#[derive(Debug)]
pub struct Queue {
    items: BTreeMap<Key, Item>,
    /// By `Lane as usize`.
    lanes: [(FairLane, Retry); Lane::ALL.len()],
    /// By `Lane as usize`: when one of its operations last succeeded in a step, or ended.
    moved: [Option<Instant>; Lane::ALL.len()],
    timers: BTreeSet<(Instant, Key)>,
    readers: Index<Topic, Key>,
}

/// How many operations of a lane may run at once.
pub fn workers(settings: &Settings, lane: Lane) -> usize {
    match lane {
        Lane::Sources => settings.config.provisioner.cloning_protection_threads.get(),
        Lane::Provision
        | Lane::Delete
        | Lane::Attach
        | Lane::AttachFinalizers
        | Lane::Expand
        | Lane::Modify
        | Lane::Snapshot
        | Lane::GroupSnapshot => settings.part(lane.part()).workers.get(),
    }
}

impl Queue {
    pub fn new(settings: &Settings) -> Self {
        let lanes = Lane::ALL
            .map(|lane| (FairLane::new(workers(settings, lane)), settings.part(lane.part()).retry));
        Self {
            items: BTreeMap::new(),
            lanes,
            moved: Default::default(),
            timers: BTreeSet::new(),
            readers: Index::default(),
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Item> {
        self.items.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Item)> {
        self.items.iter()
    }

    /// The unfinished operations whose last plan read `topic`.
    pub fn readers(&self, topic: &Topic) -> Vec<Key> {
        self.readers.get(topic).cloned().collect()
    }

    /// Whether the key is under way. It is planned again when it finishes, and not before.
    pub fn is_busy(&self, key: &Key) -> bool {
        self.get(key)
            .is_some_and(|item| matches!(item.stage, Stage::Running { .. } | Stage::Settling))
    }

    /// Records a fresh plan for a key that is not busy.
    pub fn submit(&mut self, key: &Key, planned: Planned, topics: Vec<Topic>, now: Now) {
        let known = self.items.remove(key);
        if known.is_none() && matches!(planned, Planned::Idle) {
            return;
        }
        let mut item = known.unwrap_or_else(|| Item::new(now));
        match planned {
            Planned::Idle => {
                self.moved[key.lane() as usize] = Some(now.instant);
                return self.discard(key, item);
            }
            Planned::Wait(wait) => {
                let since = match &item.stage {
                    Stage::Waiting(before) if before.phase == wait.phase => item.since,
                    _ => now,
                };
                // These two follow from an attempt's own failure, and are no reason to hurry.
                let keeps_back_off = match wait.problem.reason {
                    Reason::AwaitingJournal => true,
                    Reason::DriverUnavailable => item.not_before.is_some(),
                    _ => false,
                };
                if !keeps_back_off {
                    item.start_afresh();
                }
                self.enter(key, &mut item, Stage::Waiting(wait), since);
            }
            Planned::Ready(readiness) => self.make_ready(key, &mut item, readiness, now),
        }
        item.update_timeline(now);
        self.subscribe(key, &mut item, topics);
        self.items.insert(key.clone(), item);
    }

    fn make_ready(&mut self, key: &Key, item: &mut Item, readiness: Readiness, now: Now) {
        let is_new = item.readiness.intent != readiness.intent
            || item.attempts == 0 && matches!(item.stage, Stage::Unplanned);
        match item.stage {
            Stage::Queued(_) if item.readiness.flow == readiness.flow => {
                return item.readiness = readiness;
            }
            Stage::Timer { .. } if !is_new => return,
            _ => {}
        }
        self.enter(key, item, Stage::Unplanned, now);
        if is_new {
            item.start_afresh();
        }
        item.readiness = readiness;
        if let Some(due) = item.not_before.filter(|due| now.instant < due.instant) {
            return self.enter(key, item, Stage::Timer { due, failed: true }, now);
        }
        let pause = match item.readiness.delay {
            Some(delay) if is_new => Some(
                delay.gap(item.attempts + 1).saturating_sub(delay.start.mul_f64(fastrand::f64())),
            ),
            _ if item.fruitless >= MAX_FRUITLESS => {
                Some(self.retry(key).gap(item.fruitless + 1 - MAX_FRUITLESS))
            }
            _ => None,
        };
        match pause {
            Some(pause) => {
                self.enter(key, item, Stage::Timer { due: now.plus(pause), failed: false }, now)
            }
            None => self.enqueue(key, item, now),
        }
    }

    /// Starts the lane's next operation. Returns its key and how long it was queued.
    pub fn start(&mut self, lane: Lane, now: Now) -> Option<(Key, Duration)> {
        let key = self.lanes[lane as usize].0.pop()?;
        let item = self.items.get_mut(&key)?;
        let waited = now.instant - item.since.instant;
        (item.stage, item.since) = (Stage::Running { calling_driver: false }, now);
        item.attempts = item.attempts.saturating_add(1);
        item.update_timeline(now);
        Some((key, waited))
    }

    pub fn set_calling_driver(&mut self, key: &Key, calling: bool, now: Now) {
        if let Some(item) = self.items.get_mut(key)
            && let Stage::Running { calling_driver } = &mut item.stage
        {
            *calling_driver = calling;
            item.update_timeline(now);
        }
    }

    pub fn is_calling_driver(&self, part: Part) -> bool {
        self.iter().any(|(key, item)| {
            key.part() == part && matches!(item.stage, Stage::Running { calling_driver: true })
        })
    }

    /// Frees a running operation's worker.
    pub fn settle(&mut self, key: &Key) {
        self.edit(key, |queue, item| queue.enter(key, item, Stage::Settling, item.since));
    }

    /// Ends an attempt. The key must then be planned and submitted again.
    pub fn finish(&mut self, key: &Key, result: Result<(), Failure>, now: Now) {
        self.edit(key, |queue, item| {
            let stage = match result {
                Ok(()) => {
                    item.fruitless += 1;
                    queue.moved[key.lane() as usize] = Some(now.instant);
                    Stage::Unplanned
                }
                Err(failure) if failure.is_stale() => {
                    item.stale = item.stale.saturating_add(1);
                    Stage::Timer { due: now.plus(WHEN_FRESH.gap(item.stale)), failed: false }
                }
                Err(failure) => {
                    item.failures = item.failures.saturating_add(1);
                    item.timeline.count_failure();
                    let gap = if let Again::After(gap) = failure.again {
                        gap
                    } else {
                        queue.retry(key).gap(item.failures)
                    };
                    let lost_connection = failure.code() == Some(tonic::Code::Unavailable);
                    item.not_before = lost_connection.then(|| now.plus(gap));
                    item.last_failure = Some((failure, now.time));
                    Stage::Timer { due: now.plus(gap), failed: true }
                }
            };
            queue.enter(key, item, stage, now);
        });
    }

    /// How long from `now` until the operation's cause is worth an event, if nothing changes.
    pub fn time_to_event(&self, key: &Key, item: &Item, refresh: Duration, now: Now) -> Duration {
        item.timeline.time_to_event(self.moved[key.lane() as usize], refresh, now.instant)
    }

    /// Notes that an event gives the operation's cause. Returns how many have in a row.
    pub fn note_event(&mut self, key: &Key, now: Now) -> Option<u32> {
        Some(self.items.get_mut(key)?.timeline.note_event(now.instant))
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Takes one operation whose time has come, and queues it unless it was waiting. Either way it
    /// must then be planned and submitted again.
    pub fn expire(&mut self, now: Now) -> Option<Key> {
        let (_, key) = self.timers.first().filter(|(due, _)| *due <= now.instant)?.clone();
        if !matches!(self.get(&key)?.stage, Stage::Waiting(_)) {
            self.edit(&key, |queue, item| queue.enqueue(&key, item, now));
        }
        Some(key)
    }

    /// Forgets a part's operations, once none of them can still be running.
    pub fn clear(&mut self, part: Part) {
        let removed: Vec<_> = self.items.extract_if(.., |key, _| key.part() == part).collect();
        for (key, item) in removed {
            self.discard(&key, item);
        }
    }

    fn retry(&self, key: &Key) -> Retry {
        self.lanes[key.lane() as usize].1
    }

    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Self, &mut Item)) {
        if let Some((key, mut item)) = self.items.remove_entry(key) {
            change(self, &mut item);
            self.items.insert(key, item);
        }
    }

    fn enqueue(&mut self, key: &Key, item: &mut Item, now: Now) {
        let ticket = self.lanes[key.lane() as usize].0.push(&item.readiness.flow, key.clone());
        self.enter(key, item, Stage::Queued(ticket), now);
    }

    fn discard(&mut self, key: &Key, mut item: Item) {
        let since = item.since;
        self.enter(key, &mut item, Stage::Unplanned, since);
        self.subscribe(key, &mut item, Vec::new());
    }

    /// Changes an item's stage, and gives back whatever the old stage held.
    fn enter(&mut self, key: &Key, item: &mut Item, stage: Stage, since: Now) {
        let lane = &mut self.lanes[key.lane() as usize].0;
        match &item.stage {
            Stage::Queued(ticket) => lane.cancel(&item.readiness.flow, ticket),
            Stage::Running { .. } => lane.release(&item.readiness.flow),
            Stage::Timer { .. } | Stage::Waiting(_) | Stage::Settling | Stage::Unplanned => {}
        }
        if let Some(due) = item.stage.due() {
            self.timers.remove(&(due.instant, key.clone()));
        }
        if let Some(due) = stage.due() {
            self.timers.insert((due.instant, key.clone()));
        }
        (item.stage, item.since) = (stage, since);
    }

    fn subscribe(&mut self, key: &Key, item: &mut Item, topics: Vec<Topic>) {
        if item.topics != topics {
            for topic in std::mem::replace(&mut item.topics, topics) {
                self.readers.remove(topic, key.clone());
            }
            for topic in &item.topics {
                self.readers.insert(topic.clone(), key.clone());
            }
        }
    }
}

impl Stage {
    /// When it ends by the clock.
    pub fn due(&self) -> Option<Now> {
        match self {
            Self::Timer { due, .. } => Some(*due),
            Self::Waiting(wait) => wait.until,
            Self::Queued(_) | Self::Running { .. } | Self::Settling | Self::Unplanned => None,
        }
    }
}

impl Item {
    fn new(now: Now) -> Self {
        Self {
            stage: Stage::Unplanned,
            created: now.time,
            since: now,
            attempts: 0,
            last_failure: None,
            timeline: Timeline::new(now.instant),
            readiness: Readiness::default(),
            failures: 0,
            stale: 0,
            fruitless: 0,
            not_before: None,
            topics: Vec::new(),
        }
    }

    fn start_afresh(&mut self) {
        (self.failures, self.stale, self.fruitless) = (0, 0, 0);
        self.not_before = None;
    }

    /// The phase that the API shows; a Provision calls `InProgress` by another name.
    pub fn phase(&self) -> Phase {
        match (&self.stage, self.current_failure()) {
            (Stage::Waiting(wait), _) => wait.phase,
            (Stage::Running { .. } | Stage::Settling, _) => Phase::InProgress,
            (_, Some(failure)) if failure.awaits_object() => Phase::Blocked,
            (_, Some(_)) => Phase::Backoff,
            (Stage::Queued(_) | Stage::Timer { .. } | Stage::Unplanned, None) => Phase::Queued,
        }
    }

    /// Why it is in that phase, with the details if there are any.
    pub fn reason(&self) -> (Reason, Option<&str>) {
        match (&self.stage, self.current_failure()) {
            (Stage::Waiting(Wait { problem, .. }), _) | (_, Some(Failure { problem, .. })) => {
                (problem.reason, Some(&problem.message))
            }
            (Stage::Queued(_), _) => (Reason::AwaitingWorker, None),
            (Stage::Running { calling_driver: true }, _) => (Reason::CallingDriver, None),
            (Stage::Timer { .. }, _) if self.readiness.delay.is_some() => {
                (Reason::AwaitingNode, None)
            }
            _ => (Reason::UpdatingCluster, None),
        }
    }

    /// What holds it up. That is its reason, except that a retry does not hide the failure before it.
    pub fn cause(&self) -> (Reason, Option<&str>) {
        match &self.last_failure {
            Some((Failure { problem, .. }, _))
                if self.failures > 0 && !matches!(self.stage, Stage::Waiting(_)) =>
            {
                (problem.reason, Some(&problem.message))
            }
            _ => self.reason(),
        }
    }

    fn update_timeline(&mut self, now: Now) {
        let (phase, reason, cause) = (self.phase(), self.reason().0, self.cause().0);
        self.timeline.update(phase, reason, cause, now.instant);
    }

    /// The failure that it is backing off from.
    pub fn current_failure(&self) -> Option<&Failure> {
        let (failure, _) = self.last_failure.as_ref()?;
        matches!(self.stage, Stage::Timer { failed: true, .. }).then_some(failure)
    }
}
