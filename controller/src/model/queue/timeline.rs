//! Where an operation's time has gone, and when its wait is worth an event.

use std::time::Duration;

use chandler_crds::{Phase, Reason, format_age};
use tokio::time::Instant;

/// A wait that is shorter than this is not worth a word.
const PATIENCE: Duration = Duration::from_secs(5);
/// Longer than any default call timeout, so a lane that stands still for this long is not just busy.
const STANDSTILL: Duration = Duration::from_secs(20);
/// A claim's age is read from kube-apiserver's clock, so a smaller gap may be only the clocks'.
const MIN_UNSEEN: Duration = Duration::from_mins(1);

/// What a wait says about the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    /// It waits for its turn, as every operation of a healthy burst does.
    Turn,
    /// It waits for something in particular, which ends by itself.
    Passing,
    /// Somebody may have to act.
    Fault,
}

impl WaitKind {
    pub fn of(reason: Reason) -> Self {
        use Reason::*;
        match reason {
            NoPod | AwaitingScheduler | AwaitingNode | NotHandedOver | AwaitingWorker
            | CallingDriver | UpdatingCluster | AwaitingJournal | AwaitingTrial
            | AwaitingBinder => Self::Turn,
            AwaitingPopulator | AwaitingTakeover | AwaitingDetach => Self::Passing,
            _ => Self::Fault,
        }
    }
}

/// What time is spent on.
#[derive(Clone, Copy, Debug)]
enum Activity {
    Consumer,
    Room,
    Blocked,
    Queue,
    Driver,
    Backoff,
    Cluster,
}

impl Activity {
    const ALL: [Self; 7] = [
        Self::Consumer,
        Self::Room,
        Self::Blocked,
        Self::Queue,
        Self::Driver,
        Self::Backoff,
        Self::Cluster,
    ];

    fn of(phase: Phase, reason: Reason) -> Self {
        use Reason::*;
        match reason {
            NoPod | AwaitingScheduler | AwaitingNode => Self::Consumer,
            NoCapacity | CapacityUnknown | AwaitingTrial => Self::Room,
            AwaitingWorker => Self::Queue,
            CallingDriver => Self::Driver,
            NotHandedOver | UpdatingCluster | AwaitingJournal | AwaitingBinder => Self::Cluster,
            _ if phase == Phase::Backoff => Self::Backoff,
            _ => Self::Blocked,
        }
    }

    /// The words that follow a length of time.
    fn words(self) -> &'static str {
        match self {
            Self::Consumer => "waiting for a pod or a node",
            Self::Room => "waiting for room",
            Self::Blocked => "blocked",
            Self::Queue => "in the queue",
            Self::Driver => "in driver calls",
            Self::Backoff => "between tries",
            Self::Cluster => "waiting for Kubernetes",
        }
    }
}

/// Every unfinished operation has one, so it takes no heap.
#[derive(Debug)]
pub struct Timeline {
    activity: Activity,
    /// `spent` counts up to here.
    updated: Instant,
    /// Seconds, by `Activity as usize`.
    spent: [f32; Activity::ALL.len()],
    /// Whatever their intent.
    failures: u32,
    cause: Reason,
    cause_since: Instant,
    last_event: Option<LastEvent>,
}

#[derive(Clone, Copy, Debug)]
struct LastEvent {
    cause: Reason,
    time: Instant,
    count: u32,
}

impl Timeline {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            activity: Activity::Cluster,
            updated: now,
            spent: Default::default(),
            failures: 0,
            cause: Reason::UpdatingCluster,
            cause_since: now,
            last_event: None,
        }
    }

    /// Notes how the operation stands from `now` on.
    pub(super) fn update(&mut self, phase: Phase, reason: Reason, cause: Reason, now: Instant) {
        self.spent = self.spent_until(now);
        (self.activity, self.updated) = (Activity::of(phase, reason), now);
        if cause != self.cause {
            (self.cause, self.cause_since) = (cause, now);
        }
    }

    pub(super) fn count_failure(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    fn spent_until(&self, now: Instant) -> [f32; Activity::ALL.len()] {
        let mut spent = self.spent;
        spent[self.activity as usize] += (now - self.updated).as_secs_f32();
        spent
    }

    /// `moved` is when the operation's lane last got something done.
    pub(super) fn time_to_event(
        &self,
        moved: Option<Instant>,
        refresh: Duration,
        now: Instant,
    ) -> Duration {
        let left = |length: Duration, from: Instant| length.saturating_sub(now - from);
        match (self.event_of_cause(), WaitKind::of(self.cause)) {
            (Some(event), _) => left(refresh, event.time).max(left(PATIENCE, self.cause_since)),
            (None, WaitKind::Turn) => {
                left(STANDSTILL, self.cause_since.max(moved.unwrap_or(self.cause_since)))
            }
            (None, WaitKind::Passing | WaitKind::Fault) => left(PATIENCE, self.cause_since),
        }
    }

    /// Returns how many events in a row have given the present cause.
    pub(super) fn note_event(&mut self, now: Instant) -> u32 {
        let count = self.event_of_cause().map_or(1, |event| event.count.saturating_add(1));
        self.last_event = Some(LastEvent { cause: self.cause, time: now, count });
        count
    }

    fn event_of_cause(&self) -> Option<LastEvent> {
        self.last_event.filter(|event| event.cause == self.cause)
    }

    /// Such as "after 3 tries and 12s: 9s in driver calls, 3s between tries", for an operation that
    /// succeeds now. `None` if it went well. `unseen` is how long it was due before it was queued.
    pub fn story(&self, unseen: Duration, now: Instant) -> Option<String> {
        let spent = self.spent_until(now).map(Duration::try_from_secs_f32);
        let spent = spent.map(Result::unwrap_or_default);
        let mut shares = Vec::from_iter(spent.into_iter().zip(Activity::ALL.map(Activity::words)));
        if unseen >= MIN_UNSEEN {
            shares.push((unseen, "before this provisioner took it up"));
        }
        let total: Duration = shares.iter().map(|(length, _)| *length).sum();
        let tries = match self.failures {
            0 if total < PATIENCE => return None,
            0 => "1 try".to_owned(),
            failures => format!("{} tries", failures.saturating_add(1)),
        };
        shares.retain(|(length, _)| length.as_millis() >= 100 && *length >= total / 100);
        shares.sort_by_key(|(length, _)| std::cmp::Reverse(*length));
        let shares = shares.iter().map(|(length, words)| format!("{} {words}", show(*length)));
        let (shares, total) = (Vec::from_iter(shares).join(", "), show(total));
        let colon = if shares.is_empty() { "" } else { ": " };
        Some(format!("after {tries} and {total}{colon}{shares}"))
    }
}

/// With tenths while they matter, and else as kubectl prints an age.
fn show(length: Duration) -> String {
    match length.as_secs() {
        0..10 => format!("{:.1}s", length.as_secs_f32()).replace(".0", ""),
        _ => format_age((length + Duration::from_millis(500)).try_into().unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The story of an operation that stood in each way for so many seconds.
    fn story(stints: &[(Phase, Reason, f32)], unseen: u64) -> Option<String> {
        let mut now = Instant::now();
        let mut timeline = Timeline::new(now);
        for &(phase, reason, seconds) in stints {
            if phase == Phase::Backoff {
                timeline.count_failure();
            }
            timeline.update(phase, reason, reason, now);
            now += Duration::from_secs_f32(seconds);
        }
        timeline.story(Duration::from_secs(unseen), now)
    }

    fn call(seconds: f32) -> (Phase, Reason, f32) {
        (Phase::InProgress, Reason::CallingDriver, seconds)
    }

    #[test]
    fn an_operation_that_went_well_has_no_story() {
        assert_eq!(story(&[(Phase::Queued, Reason::AwaitingWorker, 2.0), call(2.5)], 0), None);
    }

    #[test]
    fn a_story_counts_the_tries_and_gives_the_largest_share_first() {
        let pause = |seconds| (Phase::Backoff, Reason::DriverError, seconds);
        let full = (Phase::WaitingForConsumer, Reason::NoCapacity, 130.0);
        let moment = (Phase::Queued, Reason::AwaitingWorker, 0.25);
        let stints = [full, moment, call(10.0), pause(1.0), call(10.0), pause(2.5), call(4.0)];
        assert_eq!(
            story(&stints, 0).unwrap(),
            "after 3 tries and 2m38s: 2m10s waiting for room, 24s in driver calls, 3.5s between tries"
        );
        assert_eq!(story(&[pause(0.01)], 0).unwrap(), "after 2 tries and 0s");
        let missing = (Phase::Blocked, Reason::ClassMissing, 6.0);
        assert_eq!(story(&[missing], 0).unwrap(), "after 1 try and 6s: 6s blocked");
    }

    #[test]
    fn the_time_before_this_leader_counts_unless_it_may_be_the_clocks() {
        assert_eq!(story(&[call(1.0)], 30), None);
        assert_eq!(
            story(&[call(1.0)], 3600).unwrap(),
            "after 1 try and 60m: 60m before this provisioner took it up"
        );
    }
}
