//! One watch: a cursor into the store's shared history.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::CHUNK_BYTES;
use super::encode::Encoder;
use super::list::Page;
use crate::request::selector::Selection;
use crate::request::{Freshness, ListOptions, WatchOptions, WatchStart};
use crate::status::ApiError;
use crate::store::{Change, Entry, Row, UntypedStore, Version, VersionOutOfRange};

const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
/// The most changes that a watcher reads from the history at once.
const BATCH: usize = 128;
/// During a burst a watcher pauses between batches, for longer the more watchers there are, so that
/// each write carries many events. A single event is not delayed, nor are a few watchers.
const PAUSE_PER_WATCHER: Duration = Duration::from_micros(80);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

enum Stage {
    /// Sending `ADDED` for the rows of a snapshot.
    Initial {
        entries: std::vec::IntoIter<Entry>,
        marked: bool,
    },
    /// The history has changes that have not been sent yet.
    Behind,
    /// Every change had been sent at this time.
    CaughtUp(Instant),
    Ended,
}

pub(super) struct Watcher {
    store: Arc<UntypedStore>,
    selection: Selection,
    encoder: Encoder,
    stage: Stage,
    /// The version up to which the client has been told everything.
    cursor: Version,
    changed: watch::Receiver<()>,
    /// `None` if the client takes no bookmarks.
    next_bookmark: Option<Instant>,
    deadline: Instant,
    stop: CancellationToken,
    sent_columns: bool,
}

impl Watcher {
    pub fn start(
        store: Arc<UntypedStore>,
        selection: Selection,
        options: WatchOptions,
        encoder: Encoder,
        stop: CancellationToken,
    ) -> Result<Self, ApiError> {
        let current = store.read(|cache| cache.version())?;
        let (cursor, stage) = match options.start {
            WatchStart::Now => (current, Stage::Behind),
            WatchStart::After(version) => (version, Stage::Behind),
            // A version that we never issued is reported by the first read of the history.
            WatchStart::Snapshot { at_least, .. } if at_least > current => {
                (at_least, Stage::Behind)
            }
            WatchStart::Snapshot { marked, .. } => {
                let whole = ListOptions { freshness: Freshness::AtLeast(0), limit: None };
                let page = Page::select(&store, &selection, &whole)?;
                (page.version, Stage::Initial { entries: page.entries.into_iter(), marked })
            }
        };
        // The default is random, so that watchers that started together do not all reconnect at
        // once.
        let timeout = options.timeout.unwrap_or(Duration::from_secs(fastrand::u64(1800..3600)));
        let now = Instant::now();
        Ok(Self {
            changed: store.subscribe(),
            next_bookmark: options.bookmarks.then(|| now + BOOKMARK_PERIOD),
            deadline: now + timeout,
            sent_columns: false,
            store,
            selection,
            encoder,
            stage,
            cursor,
            stop,
        })
    }

    /// The next events, as whole lines; `None` when the watch is over.
    pub async fn next_chunk(&mut self) -> Option<Bytes> {
        let mut out = Vec::new();
        while out.is_empty() {
            match self.stage {
                Stage::Ended => return None,
                Stage::Initial { .. } => self.send_initial(&mut out),
                Stage::Behind => self.send_changes(&mut out),
                Stage::CaughtUp(since) => {
                    self.wait(since).await;
                    self.stage = Stage::Behind;
                }
            }
        }
        Some(out.into())
    }

    async fn wait(&mut self, since: Instant) {
        let watchers = u32::try_from(self.store.watcher_count()).unwrap_or(u32::MAX);
        let pause = LONGEST_PAUSE.min(PAUSE_PER_WATCHER * watchers);
        // Timers count in milliseconds.
        if pause >= Duration::from_millis(1) {
            sleep_until(since + pause).await;
        }
        let due = self.next_bookmark.map_or(self.deadline, |at| at.min(self.deadline));
        tokio::select! {
            _ = self.changed.changed() => {}
            () = sleep_until(due) => {}
            () = self.stop.cancelled() => {}
        }
    }

    fn send_initial(&mut self, out: &mut Vec<u8>) {
        while out.len() < CHUNK_BYTES {
            let Stage::Initial { entries, marked } = &mut self.stage else { return };
            let (entry, marked) = (entries.next(), *marked);
            match entry {
                Some(entry) => self.send_row("ADDED", &entry.row, entry.version, out),
                None => {
                    if marked {
                        self.send_bookmark(true, out);
                    }
                    self.stage = Stage::Behind;
                }
            }
        }
    }

    fn send_changes(&mut self, out: &mut Vec<u8>) {
        self.changed.mark_unchanged();
        let batch = self.store.read(|cache| {
            let changes: Vec<_> = cache.changes_after(self.cursor)?.take(BATCH).cloned().collect();
            Ok((changes, cache.version()))
        });
        let (changes, latest) = match batch {
            Ok(Ok(batch)) => batch,
            Ok(Err(fault)) => return self.expire(fault, out),
            Err(_closed) => return self.stage = Stage::Ended,
        };
        for change in changes {
            self.send_change(&change, out);
            if out.len() >= CHUNK_BYTES {
                break;
            }
        }
        let now = Instant::now();
        let over = now >= self.deadline || self.stop.is_cancelled();
        if self.next_bookmark.is_some_and(|due| over || now >= due) {
            self.send_bookmark(false, out);
            self.next_bookmark = Some(now + BOOKMARK_PERIOD);
        }
        if over {
            self.stage = Stage::Ended;
        } else if self.cursor == latest {
            self.stage = Stage::CaughtUp(now);
        }
    }

    /// A row that enters the selection is added, and one that leaves it is deleted.
    fn send_change(&mut self, change: &Change, out: &mut Vec<u8>) {
        let selected = |row: &&Arc<Row>| self.selection.matches(&row.selectable);
        let before = change.before.as_ref().map(|entry| &entry.row).filter(selected);
        self.cursor = change.version;
        let (event, row) = match (before, change.after.as_ref().filter(selected)) {
            (None, Some(row)) => ("ADDED", row),
            (Some(_), Some(row)) => ("MODIFIED", row),
            (Some(row), None) => ("DELETED", row),
            (None, None) => return,
        };
        // A row that leaves a selection is sent as it was, while other watchers get it as it is.
        let is_same_for_all = change.after.as_ref().is_none_or(|after| Arc::ptr_eq(after, row));
        if is_same_for_all && self.encoder.is_plain() && self.store.watcher_count() > 1 {
            let object = change.object.get_or_init(|| {
                let mut object = Vec::new();
                self.encoder.single(row, change.version, false, &mut object);
                object.into()
            });
            write_event(event, out, |out| out.extend_from_slice(object));
        } else {
            self.send_row(event, row, change.version, out);
        }
    }

    /// Ends the watch with a 410 in an `ERROR` event. After any other error, some clients retry the
    /// same version for ever.
    fn expire(&mut self, fault: VersionOutOfRange, out: &mut Vec<u8>) {
        let error = match fault {
            VersionOutOfRange::TooOld { oldest } => ApiError::too_old(self.cursor, oldest),
            VersionOutOfRange::TooNew { current } => {
                ApiError::expired(&format!("unknown resource version: {} ({current})", self.cursor))
            }
        };
        write_event("ERROR", out, |out| out.extend_from_slice(error.to_json().as_bytes()));
        self.stage = Stage::Ended;
    }

    fn send_row(&mut self, event: &str, row: &Row, version: Version, out: &mut Vec<u8>) {
        let with_columns = !std::mem::replace(&mut self.sent_columns, true);
        write_event(event, out, |out| self.encoder.single(row, version, with_columns, out));
    }

    fn send_bookmark(&self, ends_initial_events: bool, out: &mut Vec<u8>) {
        write_event("BOOKMARK", out, |out| {
            self.encoder.bookmark(self.cursor, ends_initial_events, out);
        });
    }
}

fn write_event(event: &str, out: &mut Vec<u8>, object: impl FnOnce(&mut Vec<u8>)) {
    for part in [r#"{"type":""#, event, r#"","object":"#] {
        out.extend_from_slice(part.as_bytes());
    }
    object(out);
    out.extend_from_slice(b"}\n");
}
