//! When each account is polled next, and how many polls run at once. It reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use smol_str::SmolStr;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::segments::SegmentId;

/// The least gap between two polls of one account, so that a burst shares them.
const MIN_GAP: Duration = Duration::from_millis(100);
/// The least gap between two sweeps of a class, and what each of its accounts adds to it.
const SWEEP_GAP: Duration = Duration::from_secs(1);
const SWEEP_GAP_PER_ACCOUNT: Duration = Duration::from_millis(5);

/// Which poll starts first when several are due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A promise or a pod waits for it.
    Prompt,
    Routine,
    /// The last poll failed. At most half of the concurrent polls are these, since they may hang.
    Retry,
}

/// A poll under way. Dropping it wakes whoever waits for its answer.
#[derive(Debug)]
pub struct Poll {
    pub account_key: AccountKey,
    pub began: Instant,
    number: u64,
    priority: Priority,
    _waiters: Vec<oneshot::Sender<()>>,
}

#[derive(Debug, Default)]
struct Turn {
    /// It is in `queues` unless a poll is running.
    next: Option<(Priority, Instant)>,
    last_began: Option<Instant>,
}

/// Every account's turn, by class so that no entry repeats the class's name.
#[derive(Debug, Default)]
struct Turns(BTreeMap<SmolStr, BTreeMap<SegmentId, Box<Turn>>>);

impl Turns {
    fn get(&self, AccountKey { class, segment }: &AccountKey) -> Option<&Turn> {
        self.0.get(class)?.get(segment).map(Box::as_ref)
    }

    fn get_mut(&mut self, AccountKey { class, segment }: &AccountKey) -> Option<&mut Turn> {
        self.0.get_mut(class)?.get_mut(segment).map(Box::as_mut)
    }

    fn add(&mut self, AccountKey { class, segment }: &AccountKey) {
        self.0.entry(class.clone()).or_default().entry(*segment).or_default();
    }

    fn remove(&mut self, AccountKey { class, segment }: &AccountKey) {
        let Some(turns) = self.0.get_mut(class) else { return };
        turns.remove(segment);
        if turns.is_empty() {
            self.0.remove(class);
        }
    }
}

#[derive(Debug, Default)]
struct Sweep {
    due: Option<Instant>,
    not_before: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Schedule {
    turns: Turns,
    /// The number of each poll under way. Few accounts have this or the next two, so a turn does not.
    under_way: BTreeMap<AccountKey, u64>,
    /// One poll must begin at this time or later.
    rechecks: BTreeMap<AccountKey, Instant>,
    /// Who waits for the next poll.
    waiters: BTreeMap<AccountKey, Vec<oneshot::Sender<()>>>,
    /// By `Priority as usize`, as is `running`.
    queues: [BTreeSet<(Instant, AccountKey)>; 3],
    running: [usize; 3],
    limit: usize,
    started: u64,
    sweeps: BTreeMap<SmolStr, Sweep>,
}

impl Schedule {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Polls an account now, even if it is backing off.
    pub fn add(&mut self, account_key: &AccountKey, now: Instant) {
        self.turns.add(account_key);
        self.set(account_key, Some((Priority::Routine, now)));
    }

    pub fn remove(&mut self, account_key: &AccountKey) {
        self.set(account_key, None);
        self.turns.remove(account_key);
        self.under_way.remove(account_key);
        self.rechecks.remove(account_key);
        self.waiters.remove(account_key);
    }

    /// Polls an account as soon as possible, unless it is backing off.
    pub fn hurry(&mut self, account_key: &AccountKey, now: Instant) {
        let last = self.turns.get(account_key).and_then(|turn| turn.last_began);
        self.request(
            account_key,
            Priority::Prompt,
            last.map_or(now, |last| now.max(last + MIN_GAP)),
        );
    }

    /// Makes sure of one more poll, at `time` or later.
    pub fn recheck(&mut self, account_key: &AccountKey, time: Instant) {
        if self.turns.get(account_key).is_some() {
            self.rechecks.insert(account_key.clone(), time);
        }
    }

    /// Signals when a poll that begins after this call has ended, or an earlier one has failed.
    pub fn confirm(&mut self, account_key: &AccountKey, now: Instant) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.hurry(account_key, now);
        if self.turns.get(account_key).is_some() {
            self.waiters.entry(account_key.clone()).or_default().push(sender);
        }
        receiver
    }

    /// Polls all of a class's accounts. That is a lot of work, so requests share one sweep.
    pub fn sweep(&mut self, class: &SmolStr, now: Instant) {
        let sweep = self.sweeps.entry(class.clone()).or_default();
        sweep.due = Some(sweep.not_before.map_or(now, |time| time.max(now)));
    }

    pub fn forget_sweeps(&mut self, class: &str) {
        self.sweeps.remove(class);
    }

    /// Queues the polls of the sweeps that are due.
    pub fn begin_sweeps(&mut self, now: Instant, keys_of: impl Fn(&SmolStr) -> Vec<AccountKey>) {
        let mut all = Vec::new();
        for (class, sweep) in &mut self.sweeps {
            if sweep.due.take_if(|due| *due <= now).is_some() {
                let account_keys = keys_of(class);
                let count = account_keys.len().try_into().unwrap_or(u32::MAX);
                sweep.not_before = Some(now + SWEEP_GAP + SWEEP_GAP_PER_ACCOUNT * count);
                all.extend(account_keys);
            }
        }
        for account_key in &all {
            self.request(account_key, Priority::Routine, now);
        }
    }

    /// The next poll that is due and within the limit. It must be passed to [`Self::finish`].
    pub fn start(&mut self, now: Instant) -> Option<Poll> {
        let (priority, (_, account_key)) = self.heads().find(|(_, (due, _))| *due <= now)?;
        let account_key = account_key.clone();
        self.set(&account_key, None);
        let turn = self.turns.get_mut(&account_key)?;
        self.started += 1;
        self.running[priority as usize] += 1;
        turn.last_began = Some(now);
        self.under_way.insert(account_key.clone(), self.started);
        if self.rechecks.get(&account_key).is_some_and(|time| *time <= now) {
            self.rechecks.remove(&account_key);
        }
        let waiters = self.waiters.remove(&account_key).unwrap_or_default();
        Some(Poll { account_key, began: now, number: self.started, priority, _waiters: waiters })
    }

    /// Whether the poll's account is still the one that it began with.
    pub fn is_current(&self, poll: &Poll) -> bool {
        self.under_way.get(&poll.account_key) == Some(&poll.number)
    }

    /// Ends a poll, and sets the latest time for the account's next one.
    pub fn finish(&mut self, poll: Poll, priority: Priority, due: Instant) {
        self.running[poll.priority as usize] -= 1;
        if !self.is_current(&poll) {
            return;
        }
        self.under_way.remove(&poll.account_key);
        let asked = [
            self.turns.get_mut(&poll.account_key).and_then(|turn| turn.next.take()),
            self.rechecks.get(&poll.account_key).map(|&time| (Priority::Routine, time)),
        ];
        if priority == Priority::Retry {
            self.waiters.remove(&poll.account_key);
        }
        self.set(&poll.account_key, Some((priority, due)));
        for (priority, due) in asked.into_iter().flatten() {
            self.request(&poll.account_key, priority, due);
        }
    }

    /// When there is something to start, unless a poll ends first.
    pub fn next_due(&self) -> Option<Instant> {
        let sweeps = self.sweeps.values().filter_map(|sweep| sweep.due);
        self.heads().map(|(_, (due, _))| *due).chain(sweeps).min()
    }

    /// The earliest poll of each priority that is below its limit of concurrent polls.
    fn heads(&self) -> impl Iterator<Item = (Priority, &(Instant, AccountKey))> {
        let is_full = self.running.iter().sum::<usize>() >= self.limit;
        let may_retry = self.running[Priority::Retry as usize] < self.limit.div_ceil(2);
        [Priority::Prompt, Priority::Routine, Priority::Retry]
            .into_iter()
            .filter(move |&priority| !is_full && (priority != Priority::Retry || may_retry))
            .filter_map(|priority| Some((priority, self.queues[priority as usize].first()?)))
    }

    /// Brings an account's next poll forward.
    fn request(&mut self, account_key: &AccountKey, priority: Priority, due: Instant) {
        match self.turns.get(account_key).and_then(|turn| turn.next) {
            Some((Priority::Retry, _)) => {}
            Some((was, then)) => self.set(account_key, Some((was.min(priority), then.min(due)))),
            None => self.set(account_key, Some((priority, due))),
        }
    }

    fn set(&mut self, account_key: &AccountKey, next: Option<(Priority, Instant)>) {
        let Some(turn) = self.turns.get_mut(account_key) else { return };
        if let Some((priority, due)) = std::mem::replace(&mut turn.next, next) {
            self.queues[priority as usize].remove(&(due, account_key.clone()));
        }
        if !self.under_way.contains_key(account_key)
            && let Some((priority, due)) = next
        {
            self.queues[priority as usize].insert((due, account_key.clone()));
        }
    }
}
