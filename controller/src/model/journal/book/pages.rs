//! Which of the journal's objects are due to be written, and who waits for that.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Book, EntryId, EntryState};
use crate::base::config::Retry;
use crate::clients::cluster::{ApiError, ObjectId, Version};
use crate::model::journal::Entry;

/// A closed entry waits this long for the rest of its page, so that one deletion ends them all.
const LINGER: Duration = Duration::from_secs(1);
const RETRY: Retry = Retry { start: Duration::from_millis(100), max: Duration::from_secs(5) };

/// How soon a change must be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Now,
    Soon,
}

/// What is known of a page's object.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Stored {
    #[default]
    No,
    /// A write failed, and may have taken effect all the same.
    Unknown,
    At(ObjectId, Version),
}

type Waiter = oneshot::Sender<Result<(), ApiError>>;

#[derive(Debug, Default)]
pub(super) struct Page {
    pub volumes: BTreeSet<SmolStr>,
    stored: Stored,
    /// Set while the object differs from the page and no write of it is under way.
    due: Option<Instant>,
    /// Who waits for the next write, and who for the one under way.
    waiting: Vec<Waiter>,
    writing: Option<Vec<Waiter>>,
    failures: u32,
    /// Whether its object has been refused for so long that nothing waits for it any more.
    pub is_unwritable: bool,
    was_stored: bool,
}

/// One object to bring in line with its page. With no entries, it is to be deleted.
#[derive(Debug)]
pub struct PageWrite {
    pub page: SmolStr,
    pub stored: Stored,
    pub entries: Vec<Arc<Entry>>,
    /// Whether every request in it is known to have been made in this cluster.
    pub is_from_here: bool,
    /// Whether the object has been created, so that this changes or deletes it.
    pub was_stored: bool,
    closed: Vec<SmolStr>,
}

/// How a write ended.
pub enum Written {
    Done,
    Failed(ApiError),
    /// It failed, and is not expected to succeed soon. It is still tried again.
    Refused,
}

impl Book {
    pub(super) fn schedule(&mut self, page: &SmolStr, urgency: Urgency) {
        if let Some(page) = self.pages.get_mut(page) {
            page.schedule(
                Instant::now() + if urgency == Urgency::Soon { LINGER } else { Duration::ZERO },
            );
        }
    }

    /// Signals when the entry's object has caught up with the book; `None` if it has.
    pub fn when_written(
        &mut self,
        id: &EntryId,
    ) -> Option<oneshot::Receiver<Result<(), ApiError>>> {
        let page = self.pages.get_mut(&id.page)?;
        let waiters = if page.due.is_some() { &mut page.waiting } else { page.writing.as_mut()? };
        let (sender, receiver) = oneshot::channel();
        waiters.push(sender);
        Some(receiver)
    }

    pub fn object_seen(&mut self, object: &SmolStr) {
        // An unreadable object that changes may have been repaired.
        self.unreadable.remove(object);
        self.has_strangers |= !self.pages.contains_key(object);
    }

    /// Writes an object again that was deleted with entries open: they would be lost in a crash.
    pub fn object_deleted(&mut self, object: &ObjectId) {
        self.unreadable.remove(&object.key.name);
        if let Some(page) = self.pages.get_mut(&object.key.name)
            && matches!(&page.stored, Stored::At(stored, _) if stored == object)
        {
            (page.stored, page.was_stored) = (Stored::No, false);
            page.schedule(Instant::now());
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.pages.values().filter_map(|page| page.due).min()
    }

    /// Starts the writes that are due by `now`. Each must be passed to [`Self::written`].
    pub fn begin_writes(&mut self, now: Instant) -> Vec<PageWrite> {
        let mut writes = Vec::new();
        for (name, page) in
            self.pages.iter_mut().filter(|(_, page)| page.due.is_some_and(|due| due <= now))
        {
            if self.gathering.take_if(|gathering| gathering.page == *name).is_some() {
                self.last_gathered = Some(now);
            }
            page.due = None;
            page.was_stored |= matches!(page.stored, Stored::At(..));
            page.writing = Some(std::mem::take(&mut page.waiting));
            let entries = page.volumes.iter().filter_map(|volume| {
                self.entries.get(&EntryId { volume: volume.clone(), page: name.clone() })
            });
            let (closed, kept): (Vec<_>, Vec<_>) =
                entries.partition(|tracked| tracked.state == EntryState::Closed);
            writes.push(PageWrite {
                page: name.clone(),
                stored: page.stored.clone(),
                entries: kept.iter().map(|tracked| tracked.entry.clone()).collect(),
                was_stored: page.was_stored,
                is_from_here: kept.iter().all(|tracked| tracked.origin.is_here()),
                closed: closed.iter().map(|tracked| tracked.entry.volume_name.clone()).collect(),
            });
        }
        writes
    }

    /// Ends a write. Returns the volume names that may no longer have to wait for the journal.
    pub fn written(&mut self, write: PageWrite, stored: Stored, result: Written) -> Vec<SmolStr> {
        let Some(page) = self.pages.get_mut(&write.page) else { return Vec::new() };
        page.stored = stored;
        for waiter in page.writing.take().into_iter().flatten() {
            // The operation may have been dropped.
            let _ = waiter.send(match &result {
                Written::Done | Written::Refused => Ok(()),
                Written::Failed(error) => Err(error.clone()),
            });
        }
        let given_up = write.entries.iter().filter(|entry| entry.given_up.is_some());
        let mut ended: Vec<_> = given_up.map(|entry| entry.volume_name.clone()).collect();
        ended.extend(write.closed.iter().cloned());
        page.is_unwritable = matches!(result, Written::Refused);
        if !matches!(result, Written::Done) {
            page.failures = page.failures.saturating_add(1);
            page.schedule(Instant::now() + RETRY.gap(page.failures));
            return ended;
        }
        page.failures = 0;
        for volume in &write.closed {
            page.volumes.remove(volume);
            self.entries.remove(&EntryId { volume: volume.clone(), page: write.page.clone() });
        }
        if page.volumes.is_empty() {
            self.pages.remove(&write.page);
        }
        ended
    }
}

impl Page {
    /// An earlier leader's object. It is written before any replay, so that its version changes.
    /// Otherwise a late write of that leader could still remove an entry whose volume the replay
    /// has just made.
    pub(super) fn inherited(object: ObjectId, version: Version) -> Self {
        Self { stored: Stored::At(object, version), due: Some(Instant::now()), ..Self::default() }
    }

    /// Whether the object may differ from the page.
    pub(super) fn is_behind(&self) -> bool {
        self.due.is_some() || self.writing.is_some()
    }

    pub(super) fn schedule(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }
}
