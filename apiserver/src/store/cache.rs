//! The rows of one kind and their recent changes, as plain data.
//!
//! The history is the only record of the past. Watchers read it by cursor, and the later pages
//! of a list undo it to see their snapshot, so neither holds any memory between reads.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::{Key, Row, Version};

/// The most changes that a kind keeps: some 2 MiB of ordinary rows, or 5 with their events.
pub(crate) const HISTORY_LENGTH: usize = 4096;
/// How long a change is kept. Above the bookmark period, so an idle watcher can always resume.
pub(crate) const HISTORY_AGE: Duration = Duration::from_secs(75);

/// A row, and the version at which it last changed.
#[derive(Clone)]
pub(crate) struct Entry {
    pub version: Version,
    pub row: Arc<Row>,
}

/// One row's step from one state to the next. Selectors need both sides.
pub(crate) struct Change {
    pub version: Version,
    pub before: Option<Entry>,
    pub after: Option<Arc<Row>>,
    /// The event's object, once one of several watchers has encoded it for all of them.
    pub object: OnceLock<Box<[u8]>>,
    at: Instant,
}

/// A version that is older than the history, or newer than the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VersionOutOfRange {
    TooOld { oldest: Version },
    TooNew { current: Version },
}

/// The keys that a read covers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span<'a> {
    pub namespace: Option<&'a str>,
    pub after: Option<&'a Key>,
}

impl Span<'_> {
    fn contains(&self, key: &Key) -> bool {
        self.namespace.is_none_or(|namespace| *key.namespace == *namespace)
            && self.after.is_none_or(|after| key > after)
    }

    fn start(&self) -> Bound<Key> {
        let first = Key::new(self.namespace, "");
        match self.after {
            Some(after) if *after >= first => Bound::Excluded(after.clone()),
            _ => Bound::Included(first),
        }
    }
}

/// What is needed to rebuild the rows at one version. The work is done outside the store's lock.
pub(crate) struct PendingSnapshot {
    current: Vec<Entry>,
    undo: Vec<Arc<Change>>,
}

impl PendingSnapshot {
    /// The rows of `span`, in key order.
    pub fn finish(self, span: Span) -> Vec<Entry> {
        if self.undo.is_empty() {
            return self.current;
        }
        let mut rows: BTreeMap<_, _> =
            self.current.into_iter().map(|entry| (entry.row.key().clone(), entry)).collect();
        for change in self.undo.iter().rev() {
            match (&change.before, &change.after) {
                (Some(before), _) => rows.insert(before.row.key().clone(), before.clone()),
                (None, Some(added)) => rows.remove(added.key()),
                (None, None) => None,
            };
        }
        rows.into_iter().filter(|(key, _)| span.contains(key)).map(|(_, entry)| entry).collect()
    }
}

/// A row that is compared by its key alone, so that the tree holds no copy of that.
struct ByKey(Arc<Row>);

impl Borrow<Key> for ByKey {
    fn borrow(&self) -> &Key {
        self.0.key()
    }
}

impl Ord for ByKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.key().cmp(other.0.key())
    }
}

impl PartialOrd for ByKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByKey {}

fn entry((ByKey(row), version): (&ByKey, &Version)) -> Entry {
    Entry { version: *version, row: row.clone() }
}

pub(crate) struct WatchCache {
    /// Each row, with the version at which it last changed.
    rows: BTreeMap<ByKey, Version>,
    version: Version,
    /// The changes up to `version`, whose versions are consecutive.
    history: VecDeque<Arc<Change>>,
}

impl WatchCache {
    pub fn new(version: Version, rows: Vec<Arc<Row>>) -> Self {
        let rows = rows.into_iter().map(|row| (ByKey(row), version));
        Self { rows: rows.collect(), version, history: VecDeque::new() }
    }

    /// The same rows with no history, so that no earlier version is valid.
    pub fn restarted_at(mut self, version: Version) -> Self {
        self.rows.values_mut().for_each(|changed| *changed = version);
        Self { rows: self.rows, version, history: VecDeque::new() }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn get(&self, key: &Key) -> Option<Entry> {
        self.rows.get_key_value(key).map(entry)
    }

    /// Sets or removes a row, and tells whether that was a change.
    pub fn apply(&mut self, key: &Key, after: Option<Arc<Row>>) -> bool {
        let version = self.version + 1;
        // An insertion alone would keep the old row, which is the tree's key.
        let before = self.rows.remove_entry(key);
        let before = before.map(|(ByKey(row), version)| Entry { version, row });
        if let Some(row) = &after {
            self.rows.insert(ByKey(row.clone()), version);
        }
        if before.is_none() && after.is_none() {
            return false;
        }
        if self.history.len() == HISTORY_LENGTH {
            self.history.pop_front();
        }
        self.history.push_back(Arc::new(Change {
            version,
            before,
            after,
            object: OnceLock::new(),
            at: Instant::now(),
        }));
        self.version = version;
        true
    }

    pub fn changes_after(
        &self,
        version: Version,
    ) -> Result<impl Iterator<Item = &Arc<Change>>, VersionOutOfRange> {
        let behind = self.version.checked_sub(version);
        let behind = behind.ok_or(VersionOutOfRange::TooNew { current: self.version })?;
        let start = usize::try_from(behind).ok().and_then(|n| self.history.len().checked_sub(n));
        let oldest = self.version - self.history.len() as Version;
        Ok(self.history.range(start.ok_or(VersionOutOfRange::TooOld { oldest })?..))
    }

    pub fn rewind(
        &self,
        version: Version,
        span: Span,
    ) -> Result<PendingSnapshot, VersionOutOfRange> {
        let undo = self.changes_after(version)?.cloned().collect();
        let rows = self.rows.range::<Key, _>((span.start(), Bound::Unbounded));
        let rows = rows.take_while(|(ByKey(row), _)| span.contains(row.key()));
        Ok(PendingSnapshot { current: rows.map(entry).collect(), undo })
    }

    /// Removes the changes that are past their age, for the caller to drop outside the lock.
    pub fn take_aged(&mut self) -> Vec<Arc<Change>> {
        let aged = self.history.partition_point(|change| change.at.elapsed() >= HISTORY_AGE);
        let aged = self.history.drain(..aged).collect();
        self.history.shrink_to(self.history.len() * 2);
        aged
    }
}
