//! The records of one kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::oneshot;

use super::by_key::ByKey;
use super::settings::Settings;
use super::{Delta, Record};
use crate::clients::cluster::{Event, ObjectKey, Version};

/// How far a table can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    /// Nothing watches this kind.
    #[default]
    Unwatched,
    /// The first list is under way.
    Filling,
    Following,
    /// The watch is not granted, or the kind is not installed. Records may be old or missing.
    Denied,
}

/// What a writer waits to see of an object. Its deletion ends every wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// This version, or a later one.
    Version(Version),
    LaterThan(Version),
    Deletion,
}

impl Awaited {
    fn is_met_by(&self, seen: &Version) -> bool {
        match self {
            Self::Version(version) => !seen.is_before(version),
            Self::LaterThan(version) => version.is_before(seen),
            Self::Deletion => false,
        }
    }
}

/// Records by namespace and name.
#[derive(Debug)]
pub struct Table<R> {
    pub coverage: Coverage,
    /// The number of the last request to catch up that a finished list has answered.
    pub caught_up: u64,
    /// Each record, with the number of the last list during or after which it was seen.
    records: BTreeMap<ByKey<R>, u32>,
    list: u32,
    /// Writers that wait to see their write, and how to wake them.
    waiters: BTreeMap<ObjectKey, Vec<(Awaited, oneshot::Sender<()>)>>,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self {
            coverage: Coverage::default(),
            caught_up: 0,
            records: BTreeMap::new(),
            list: 0,
            waiters: BTreeMap::new(),
        }
    }
}

impl<R: Record> Table<R> {
    pub fn get(&self, key: &ObjectKey) -> Option<&Arc<R>> {
        self.records.get_key_value(key).map(|(ByKey(record), _)| record)
    }

    /// The cluster-scoped record of this name.
    pub fn named(&self, name: &SmolStr) -> Option<&Arc<R>> {
        self.get(&ObjectKey::cluster(name))
    }

    /// Whether the table is at least as new as the request to catch up that has this number.
    pub fn has_answered(&self, request: u64) -> bool {
        self.coverage == Coverage::Unwatched || self.caught_up >= request
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<R>> {
        self.records.keys().map(|ByKey(record)| record)
    }

    pub fn in_namespace<'a>(
        &'a self,
        namespace: &SmolStr,
    ) -> impl Iterator<Item = &'a Arc<R>> + use<'a, R> {
        let namespace = namespace.clone();
        let range = self.records.range::<ObjectKey, _>(ObjectKey::new(namespace.clone(), "")..);
        range
            .map(|(ByKey(record), _)| record)
            .take_while(move |record| record.meta().key().namespace == namespace)
    }

    /// Applies what a watch reports, and returns the changes that it made.
    pub fn apply(&mut self, event: Event<R::Wire>, settings: &Settings) -> Vec<Delta<R>> {
        self.apply_folded(event.map(|wire| R::fold(wire, settings)), settings)
    }

    /// The same for an event whose object is a record already.
    pub fn apply_folded(&mut self, event: Event<R>, settings: &Settings) -> Vec<Delta<R>> {
        match event {
            Event::Put(record) if record.is_wanted(settings) => {
                return self.put(record).into_iter().collect();
            }
            Event::Put(record) | Event::Deleted(record) => {
                return self.remove(record.meta().key()).into_iter().collect();
            }
            // A relist replaces records in place, so it never holds two copies of the table.
            Event::Listing => self.list = self.list.wrapping_add(1),
            Event::Listed => {
                let unlisted = self.records.iter().filter(|(_, list)| **list != self.list);
                let deleted_unseen: Vec<_> =
                    unlisted.map(|(ByKey(record), _)| record.meta().key().clone()).collect();
                return deleted_unseen.iter().filter_map(|key| self.remove(key)).collect();
            }
            Event::Following => self.coverage = Coverage::Following,
            Event::Denied => self.coverage = Coverage::Denied,
        }
        Vec::new()
    }

    /// Stores a record. One that is here already is no change. Its version alone cannot tell, because
    /// etcd gives versions out again after a restore.
    fn put(&mut self, record: R) -> Option<Delta<R>> {
        let meta = record.meta();
        let mut old = self.take(meta.key());
        if let Some(known) = old.take_if(|known| **known == record) {
            self.records.insert(ByKey(known), self.list);
            return None;
        }
        self.wake(meta.key(), |awaited| awaited.is_met_by(&meta.version));
        let new = Arc::new(record);
        self.records.insert(ByKey(new.clone()), self.list);
        Some(Delta { old, new: Some(new) })
    }

    fn remove(&mut self, key: &ObjectKey) -> Option<Delta<R>> {
        self.wake(key, |_| true);
        self.take(key).map(|old| Delta { old: Some(old), new: None })
    }

    fn take(&mut self, key: &ObjectKey) -> Option<Arc<R>> {
        self.records.remove_entry(key).map(|(ByKey(record), _)| record)
    }

    /// Signals when the object is seen as `awaited`.
    /// `None` if it has been already, or if no watch would tell.
    pub fn when_seen(
        &mut self,
        key: &ObjectKey,
        awaited: Awaited,
    ) -> Option<oneshot::Receiver<()>> {
        if self.coverage != Coverage::Following
            || self.get(key).is_some_and(|known| awaited.is_met_by(&known.meta().version))
        {
            return None;
        }
        let (sender, receiver) = oneshot::channel();
        self.waiters.entry(key.clone()).or_default().push((awaited, sender));
        Some(receiver)
    }

    /// Drops the waiters that have given up.
    pub fn forget_waiters(&mut self, key: &ObjectKey) {
        self.wake(key, |_| false);
    }

    fn wake(&mut self, key: &ObjectKey, is_met: impl Fn(&Awaited) -> bool) {
        let Some(waiters) = self.waiters.get_mut(key) else { return };
        // Dropping a sender is the signal.
        waiters.retain(|(awaited, sender)| !is_met(awaited) && !sender.is_closed());
        if waiters.is_empty() {
            self.waiters.remove(key);
        }
    }
}
