//! The versioned store: a [`RowSink`] on one side, snapshots and changes on the other.
//!
//! Readers take the lock only to copy pointers; they filter and encode outside it. So a writer
//! never waits for a client.

mod cache;
mod row;

use std::marker::PhantomData;
use std::sync::Arc;

use chandler_crds::{RowSink, Served};
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::cache::{Change, Entry, Span, VersionOutOfRange, WatchCache};
#[cfg(test)]
pub(crate) use self::cache::{HISTORY_AGE, HISTORY_LENGTH};
pub(crate) use self::row::{Content, Key, Row};
use crate::kind::Kind;
use crate::status::ApiError;

/// A resource version: the epoch times [`EPOCH_SPAN`], plus the number of changes since.
pub(crate) type Version = u128;

/// The versions of one epoch: enough for a thousand changes a second for over three months. Any
/// more run into the next epoch's numbers, which is harmless: by then a new leader would get a much
/// higher epoch.
const EPOCH_SPAN: Version = 10_000_000_000;

/// The rows of one kind, as [`crate::Builder::serve`] hands them out to be filled.
pub struct Store<T> {
    pub(crate) untyped: Arc<UntypedStore>,
    rows: PhantomData<fn(T)>,
}

/// A [`Store`] without its row type, so that readers handle every kind with the same code.
pub(crate) struct UntypedStore {
    pub kind: Kind,
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

enum State {
    Closed { last: Version },
    Open(WatchCache),
}

impl State {
    fn version(&self) -> Version {
        match self {
            Self::Closed { last } => *last,
            Self::Open(cache) => cache.version(),
        }
    }
}

impl UntypedStore {
    /// Runs `read` under the lock; a closed store answers "retry".
    pub fn read<R>(&self, read: impl FnOnce(&mut WatchCache) -> R) -> Result<R, ApiError> {
        self.if_open(read).ok_or_else(|| {
            ApiError::unavailable(&format!(
                "{}.{} is not available: no replica leads its controller with filled caches",
                self.kind.plural, self.kind.group
            ))
        })
    }

    pub fn is_open(&self) -> bool {
        self.if_open(|_| ()).is_some()
    }

    /// Wakes on each change, and when the store opens or closes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn watcher_count(&self) -> usize {
        self.changed.receiver_count()
    }

    /// Drops old changes, so that memory is freed after a burst.
    pub fn age_out(&self) {
        drop(self.if_open(WatchCache::take_aged));
    }

    fn if_open<R>(&self, act: impl FnOnce(&mut WatchCache) -> R) -> Option<R> {
        match &mut *self.state.lock() {
            State::Open(cache) => Some(act(cache)),
            State::Closed { .. } => None,
        }
    }

    fn apply(&self, key: Key, row: Option<Arc<Row>>) {
        if self.if_open(|cache| cache.apply(key, row)) == Some(true) {
            self.changed.send_replace(());
        }
    }

    fn replace(&self, next: impl FnOnce(Version) -> State) {
        let mut state = self.state.lock();
        *state = next(state.version());
        drop(state);
        self.changed.send_replace(());
    }
}

impl<T: Served> Store<T> {
    pub(crate) fn new(group: &str) -> Self {
        let untyped = UntypedStore {
            kind: Kind::of::<T>(group),
            state: Mutex::new(State::Closed { last: 0 }),
            changed: watch::Sender::new(()),
        };
        Self { untyped: Arc::new(untyped), rows: PhantomData }
    }

    fn encode(&self, mut row: T) -> Option<Arc<Row>> {
        row.metadata_mut().resource_version = None;
        Row::encode(&self.untyped.kind.api_version, row)
            .inspect_err(|error| tracing::error!(kind = T::KIND, %error, "cannot serve a row"))
            .ok()
            .map(Arc::new)
    }
}

impl<T: Served> RowSink<T> for Store<T> {
    fn open(&self, epoch: u64, rows: Vec<T>) {
        let rows = rows.into_iter().filter_map(|row| self.encode(row)).collect();
        let first = Version::from(epoch) * EPOCH_SPAN;
        self.untyped.replace(|last| State::Open(WatchCache::new(first.max(last + 1), rows)));
    }

    fn put(&self, mut row: T) {
        row.metadata_mut().resource_version = None;
        let key = Key::of(row.metadata());
        let differs =
            |cache: &mut WatchCache| cache.get(&key).is_none_or(|entry| !entry.row.holds(&row));
        if self.untyped.if_open(differs) == Some(true)
            && let Some(row) = self.encode(row)
        {
            self.untyped.apply(key, Some(row));
        }
    }

    fn remove(&self, namespace: Option<&str>, name: &str) {
        self.untyped.apply(Key::new(namespace, name), None);
    }

    fn close(&self) {
        self.untyped.replace(|last| State::Closed { last });
    }
}
