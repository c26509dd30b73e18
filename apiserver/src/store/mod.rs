//! The versioned store: a [`RowSink`] on one side, snapshots and changes on the other.
//!
//! Readers take the lock only to copy pointers; they filter and encode outside it. So a writer
//! never waits for a client.

mod log;
mod row;

use std::marker::PhantomData;
use std::sync::Arc;

use chandler_crds::{RowSink, Served};
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::log::{Change, Entry, Log, OutOfReach, Span};
#[cfg(test)]
pub(crate) use self::log::{HISTORY_AGE, HISTORY_LENGTH};
pub(crate) use self::row::{Content, Key, Row};
use crate::kind::Kind;
use crate::status::ApiError;

/// A resource version: the epoch times [`EPOCH_SPAN`], plus the number of changes since.
pub(crate) type Version = u128;

/// Room for a thousand changes a second for over three months; more only spills into the next
/// epoch's numbers, which a live cluster has long passed by then.
const EPOCH_SPAN: Version = 10_000_000_000;

/// The rows of one kind, as [`crate::Builder::serve`] hands them out to be filled.
pub struct Store<T> {
    pub(crate) shelf: Arc<Shelf>,
    rows: PhantomData<fn(T)>,
}

/// The readers' side of a [`Store`], the same type for every kind.
pub(crate) struct Shelf {
    pub kind: Kind,
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

enum State {
    Closed { last: Version },
    Open(Log),
}

impl State {
    fn version(&self) -> Version {
        match self {
            Self::Closed { last } => *last,
            Self::Open(log) => log.version(),
        }
    }
}

impl Shelf {
    /// Runs `read` under the lock; a closed store answers "retry".
    pub fn read<R>(&self, read: impl FnOnce(&mut Log) -> R) -> Result<R, ApiError> {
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

    /// Lets go of old changes, so that memory returns after a burst.
    pub fn age_out(&self) {
        drop(self.if_open(Log::take_aged));
    }

    fn if_open<R>(&self, act: impl FnOnce(&mut Log) -> R) -> Option<R> {
        match &mut *self.state.lock() {
            State::Open(log) => Some(act(log)),
            State::Closed { .. } => None,
        }
    }

    fn apply(&self, key: Key, row: Option<Arc<Row>>) {
        if self.if_open(|log| log.apply(key, row)) == Some(true) {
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
        let shelf = Shelf {
            kind: Kind::of::<T>(group),
            state: Mutex::new(State::Closed { last: 0 }),
            changed: watch::Sender::new(()),
        };
        Self { shelf: Arc::new(shelf), rows: PhantomData }
    }

    fn encode(&self, mut row: T) -> Option<Arc<Row>> {
        row.metadata_mut().resource_version = None;
        Row::encode(&self.shelf.kind.api_version, row)
            .inspect_err(|error| tracing::error!(kind = T::KIND, %error, "cannot serve a row"))
            .ok()
            .map(Arc::new)
    }
}

impl<T: Served> RowSink<T> for Store<T> {
    fn open(&self, epoch: u64, rows: Vec<T>) {
        let rows = rows.into_iter().filter_map(|row| self.encode(row)).collect();
        let first = Version::from(epoch) * EPOCH_SPAN;
        self.shelf.replace(|last| State::Open(Log::new(first.max(last + 1), rows)));
    }

    fn put(&self, mut row: T) {
        row.metadata_mut().resource_version = None;
        let key = Key::of(row.metadata());
        let differs = |log: &mut Log| log.get(&key).is_none_or(|entry| !entry.row.holds(&row));
        if self.shelf.if_open(differs) == Some(true)
            && let Some(row) = self.encode(row)
        {
            self.shelf.apply(key, Some(row));
        }
    }

    fn remove(&self, namespace: Option<&str>, name: &str) {
        self.shelf.apply(Key::new(namespace, name), None);
    }

    fn close(&self) {
        self.shelf.replace(|last| State::Closed { last });
    }
}
