//! Decides which queued operation gets the next worker of a lane.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use chandler_crds::Live;
use smol_str::SmolStr;

use super::Key;

/// A class may hold this many workers for each one that is left free. So a class whose backend
/// hangs stops at nine tenths of them, and a healthy class never waits for its timeouts.
const HELD_PER_FREE: usize = 9;

/// The class and namespace that an operation counts against, like a flow in priority and fairness.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub class: SmolStr,
    pub namespace: SmolStr,
}

/// The next worker goes to the class that has the fewest. Its namespaces take turns, and within a
/// namespace the oldest operation goes first.
#[derive(Debug)]
pub(super) struct FairLane {
    free: usize,
    classes: BTreeMap<SmolStr, ClassLine>,
    turns: u64,
}

#[derive(Debug, Default)]
struct ClassLine {
    running: usize,
    last_turn: u64,
    last_namespace: SmolStr,
    namespaces: BTreeMap<SmolStr, Line>,
}

#[derive(Debug, Default)]
struct Line {
    keys: BTreeMap<u64, Key>,
    issued: u64,
    /// The first waiting ticket, shared with the rows that show their distance from it.
    head: Arc<AtomicU64>,
}

/// A place in a line.
#[derive(Clone, Debug)]
pub struct Ticket {
    number: u64,
    head: Arc<AtomicU64>,
}

impl Ticket {
    /// The place among the operations of the same flow. Those that left from the middle of the
    /// line count until the head passes them.
    pub fn position(&self) -> Live<u64> {
        let Self { number, head } = self.clone();
        Live::new(move || Some(number.saturating_sub(head.load(Relaxed)) + 1))
    }
}

impl FairLane {
    pub fn new(workers: usize) -> Self {
        Self { free: workers, classes: BTreeMap::new(), turns: 0 }
    }

    pub fn push(&mut self, flow: &Flow, key: Key) -> Ticket {
        let class = self.classes.entry(flow.class.clone()).or_default();
        let line = class.namespaces.entry(flow.namespace.clone()).or_default();
        let number = line.issued;
        line.issued += 1;
        line.keys.insert(number, key);
        Ticket { number, head: line.head.clone() }
    }

    /// Takes an operation out of its line.
    pub fn cancel(&mut self, flow: &Flow, ticket: &Ticket) {
        if let Some(class) = self.classes.get_mut(&flow.class) {
            class.take(&flow.namespace, Some(ticket.number));
        }
        self.tidy(&flow.class);
    }

    /// Gives a worker to the next operation, if one is free for it.
    pub fn pop(&mut self) -> Option<Key> {
        let limit = self.free.saturating_mul(HELD_PER_FREE);
        let waiting = self
            .classes
            .values_mut()
            .filter(|class| !class.namespaces.is_empty() && class.running < limit);
        let class = waiting.min_by_key(|class| (class.running, class.last_turn))?;
        let after =
            class.namespaces.range::<SmolStr, _>((Excluded(&class.last_namespace), Unbounded));
        let namespace = after.chain(&class.namespaces).next()?.0.clone();
        let key = class.take(&namespace, None)?;
        self.turns += 1;
        self.free -= 1;
        class.running += 1;
        class.last_turn = self.turns;
        class.last_namespace = namespace;
        Some(key)
    }

    /// Takes back the worker that `pop` gave.
    pub fn release(&mut self, flow: &Flow) {
        if let Some(class) = self.classes.get_mut(&flow.class) {
            class.running -= 1;
            self.free += 1;
        }
        self.tidy(&flow.class);
    }

    fn tidy(&mut self, class: &SmolStr) {
        if self
            .classes
            .get(class)
            .is_some_and(|line| line.running == 0 && line.namespaces.is_empty())
        {
            self.classes.remove(class);
        }
    }
}

impl ClassLine {
    /// Removes the given ticket, or else the first.
    fn take(&mut self, namespace: &SmolStr, ticket: Option<u64>) -> Option<Key> {
        let line = self.namespaces.get_mut(namespace)?;
        let key = line.keys.remove(&ticket.unwrap_or(line.head.load(Relaxed)));
        match line.keys.first_key_value() {
            Some((&first, _)) => line.head.store(first, Relaxed),
            None => drop(self.namespaces.remove(namespace)),
        }
        key
    }
}
