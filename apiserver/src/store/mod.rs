//! The versioned store: a [`RowSink`] on one side, snapshots and changes on the other.
//!
//! Readers take the lock only to copy pointers; they filter and encode outside it. So a writer
//! never waits for a client.

mod cache;
mod merged;
mod row;
mod selectable;

use std::marker::PhantomData;
use std::sync::Arc;

use chandler_crds::{Packed, Packer, RowSink, Served};
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::cache::{Change, Entry, Span, VersionOutOfRange, WatchCache};
#[cfg(test)]
pub(crate) use self::cache::{HISTORY_AGE, HISTORY_LENGTH};
pub(crate) use self::merged::MergedStore;
pub(crate) use self::row::{Key, Row};
use self::selectable::Names;
pub(crate) use self::selectable::Selectable;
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
    warnings: Mutex<Vec<HeaderValue>>,
    packer: Mutex<Packer>,
    /// Those of the last row that was put.
    names: Mutex<Arc<Names>>,
}

enum State {
    Closed {
        last: Version,
    },
    /// It takes rows, and answers no reader.
    Hidden(WatchCache),
    Open(WatchCache),
}

impl State {
    fn version(&self) -> Version {
        match self {
            Self::Closed { last } => *last,
            Self::Hidden(cache) | Self::Open(cache) => cache.version(),
        }
    }

    fn cache(&mut self) -> Option<&mut WatchCache> {
        match self {
            Self::Closed { .. } => None,
            Self::Hidden(cache) | Self::Open(cache) => Some(cache),
        }
    }
}

/// The version at which a store opens, if it had got as far as `last`.
fn first_version(epoch: u64, last: Version) -> Version {
    (Version::from(epoch) * EPOCH_SPAN).max(last + 1)
}

impl UntypedStore {
    fn new(kind: Kind, state: State) -> Arc<Self> {
        let (state, changed) = (Mutex::new(state), watch::Sender::new(()));
        Arc::new(Self {
            kind,
            state,
            changed,
            warnings: Mutex::default(),
            packer: Mutex::default(),
            names: Mutex::default(),
        })
    }

    /// The `Warning` headers of a reply.
    pub fn warnings(&self) -> Vec<HeaderValue> {
        self.warnings.lock().clone()
    }

    /// Runs `read` under the lock; a closed store answers "retry".
    pub fn read<R>(&self, read: impl FnOnce(&mut WatchCache) -> R) -> Result<R, ApiError> {
        self.if_open(read).ok_or_else(|| {
            ApiError::unavailable(&format!(
                "{}.{} is not available yet: a replica is starting to serve it",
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
        let aged = self.state.lock().cache().map(WatchCache::take_aged);
        drop(aged);
    }

    fn if_open<R>(&self, act: impl FnOnce(&mut WatchCache) -> R) -> Option<R> {
        match &mut *self.state.lock() {
            State::Open(cache) => Some(act(cache)),
            State::Closed { .. } | State::Hidden(_) => None,
        }
    }

    fn apply(&self, key: &Key, row: Option<Arc<Row>>) {
        let is_change = self.state.lock().cache().is_some_and(|cache| cache.apply(key, row));
        if is_change {
            self.changed.send_replace(());
        }
    }

    fn replace(&self, next: impl FnOnce(State) -> State) {
        let mut state = self.state.lock();
        *state = next(std::mem::replace(&mut *state, State::Closed { last: 0 }));
        drop(state);
        self.changed.send_replace(());
    }

    fn pack(&self, row: &impl Served) -> Result<Packed, serde_json::Error> {
        let json = serde_json::to_vec(row)?;
        Ok(self.packer.lock().pack(&json))
    }

    fn selectable(&self, row: &impl Served) -> Selectable {
        Selectable::of(row, &mut self.names.lock())
    }

    fn checked(&self, encoded: Result<Row, serde_json::Error>) -> Option<Arc<Row>> {
        let log = |error: &_| tracing::error!(kind = self.kind.name, %error, "cannot serve a row");
        encoded.inspect_err(log).ok().map(Arc::new)
    }
}

impl<T: Served> Store<T> {
    pub(crate) fn new(group: &str) -> Self {
        let untyped = UntypedStore::new(Kind::of::<T>(group), State::Closed { last: 0 });
        Self { untyped, rows: PhantomData }
    }

    fn encode(&self, mut row: T) -> Option<Arc<Row>> {
        row.metadata_mut().resource_version = None;
        let (selectable, json) = (self.untyped.selectable(&row), self.untyped.pack(&row));
        self.untyped.checked(json.and_then(|json| Row::kept(row, selectable, json)))
    }
}

impl<T: Served> RowSink<T> for Store<T> {
    fn open(&self, epoch: u64, rows: Vec<T>) {
        let rows = rows.into_iter().filter_map(|row| self.encode(row)).collect();
        self.untyped
            .replace(|old| State::Open(WatchCache::new(first_version(epoch, old.version()), rows)));
    }

    fn put(&self, mut row: T) {
        row.metadata_mut().resource_version = None;
        let key = Key::of(row.metadata());
        let differs =
            |cache: &mut WatchCache| cache.get(&key).is_none_or(|entry| !entry.row.holds(&row));
        if self.untyped.if_open(differs) == Some(true)
            && let Some(row) = self.encode(row)
        {
            self.untyped.apply(&key, Some(row));
        }
    }

    fn remove(&self, namespace: Option<&str>, name: &str) {
        self.untyped.apply(&Key::new(namespace, name), None);
    }

    fn close(&self) {
        self.untyped.replace(|old| State::Closed { last: old.version() });
    }
}
