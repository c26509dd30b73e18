//! Decides which native CSIStorageCapacity objects to create, change and delete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::oneshot;

use super::Tracker;
use super::ledger::Slot;
use crate::cache::{Awaited, Figures, Index, Published, Record, Table};
use crate::cluster::{Event, ObjectKey};
use crate::topology::Segment;

/// What an object is matched by. One with no plain set of labels matches no account.
type Target = (SmolStr, Option<Segment>);

/// Something to look at. Deletions have tasks of their own, so a failing one delays nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Sync(Target),
    Remove(ObjectKey),
}

#[derive(Debug)]
pub enum Write {
    Create { class: SmolStr, labels: Segment, figures: Figures },
    Update(Arc<Published>, Figures),
    Delete(Arc<Published>),
}

#[derive(Debug, Default)]
pub struct Objects {
    table: Table<Published>,
    by_target: Index<Target, ObjectKey>,
    count: usize,
    /// The targets that should have an object, and do.
    matched: BTreeSet<Target>,
    /// False until the list is complete: a write decided on half of it would make duplicates.
    is_listed: bool,
    /// In order of arrival, so that a busy target cannot keep the others waiting.
    queue: VecDeque<Task>,
    queued: BTreeSet<Task>,
    /// The tasks that have a write under way or pause after one. They are looked at again then.
    busy: BTreeSet<Task>,
    failures: BTreeMap<Task, u32>,
    /// How many requests are in flight.
    pub writing: usize,
}

fn target(object: &Published) -> Target {
    (object.class.clone(), object.topology.clone())
}

impl Objects {
    /// How many objects are wanted, and how many are not.
    pub fn counts(&self) -> (usize, usize) {
        (self.matched.len(), self.count.saturating_sub(self.matched.len()))
    }

    /// Signals when the watch shows an object as `awaited`.
    pub fn when_seen(
        &mut self,
        key: &ObjectKey,
        awaited: Awaited,
    ) -> Option<oneshot::Receiver<()>> {
        let is_gone = awaited == Awaited::Deletion && self.table.get(key).is_none();
        if is_gone { None } else { self.table.when_seen(key, awaited) }
    }

    pub fn stop_waiting(&mut self, key: &ObjectKey) {
        self.table.forget_waiters(key);
    }

    /// Notes how a task's write ended. Returns how many have failed in a row.
    pub fn written(&mut self, task: &Task, succeeded: bool) -> u32 {
        self.writing -= 1;
        let before = self.failures.remove(task).unwrap_or(0);
        if succeeded {
            return 0;
        }
        *self.failures.entry(task.clone()).or_insert(before.saturating_add(1))
    }

    pub fn failing_tasks(&self) -> usize {
        self.failures.len()
    }

    /// Lets a task run again.
    pub fn release(&mut self, task: Task) {
        self.busy.remove(&task);
        self.push(task);
    }

    fn push(&mut self, task: Task) {
        if !self.busy.contains(&task) && self.queued.insert(task.clone()) {
            self.queue.push_back(task);
        }
    }

    /// A target's objects, with the one to keep first: the oldest.
    fn of(&self, target: &Target) -> Vec<Arc<Published>> {
        let objects = self.by_target.get(target).filter_map(|key| self.table.get(key));
        let mut objects: Vec<_> = objects.cloned().collect();
        objects.sort_by_key(|object| object.meta.created());
        objects
    }
}

impl Tracker {
    pub(super) fn outdate_object(&mut self, class: &SmolStr, labels: &Segment) {
        if self.settings.config.capacity.publish.is_some() {
            self.objects.push(Task::Sync((class.clone(), Some(labels.clone()))));
            self.signals.objects.notify_one();
        }
    }

    /// Takes in what the watch of our objects reports.
    pub(super) fn object_event(&mut self, event: Event<<Published as Record>::Wire>) {
        let objects = &mut self.objects;
        match event {
            Event::Listing => objects.is_listed = false,
            Event::Following => objects.is_listed = true,
            _ => {}
        }
        for delta in objects.table.apply(event, &self.settings) {
            objects
                .by_target
                .update(&delta, |object| [(target(object), object.meta.key().clone())]);
            objects.count += usize::from(delta.new.is_some());
            objects.count -= usize::from(delta.old.is_some());
            delta.sides().for_each(|object| objects.push(Task::Sync(target(object))));
        }
        self.signals.objects.notify_one();
    }

    /// The next write. Its task must go through [`Objects::written`] and [`Objects::release`].
    pub(super) fn next_write(&mut self) -> Option<(Task, Write)> {
        while self.objects.is_listed {
            let task = self.objects.queue.pop_front()?;
            self.objects.queued.remove(&task);
            self.signals.review.notify_one();
            let write = match &task {
                Task::Sync(target) => self.sync(target),
                Task::Remove(key) => self.removal(key),
            };
            if let Some(write) = write {
                self.objects.busy.insert(task.clone());
                self.objects.writing += 1;
                return Some((task, write));
            }
            self.objects.failures.remove(&task);
        }
        None
    }

    /// The account that a target's object shows, if it should have one.
    fn published_slot(&self, (class, labels): &Target) -> Option<Slot> {
        let slot = Slot::new(class, self.segments.id(labels.as_ref()?)?);
        let is_published = self.is_published(self.classes.get(class)?);
        (is_published && self.ledger.account(&slot).is_some()).then_some(slot)
    }

    fn sync(&mut self, target: &Target) -> Option<Write> {
        let slot = self.published_slot(target);
        let mut objects = self.objects.of(target).into_iter();
        let kept = slot.as_ref().and_then(|_| objects.next());
        objects.for_each(|surplus| self.objects.push(Task::Remove(surplus.meta.key().clone())));
        let figures = slot.and_then(|slot| self.figures(&slot));
        let Some(kept) = kept else {
            self.objects.matched.remove(target);
            let (class, labels) = target.clone();
            return Some(Write::Create { class, labels: labels?, figures: figures? });
        };
        self.objects.matched.insert(target.clone());
        // Until the driver answers, an adopted object keeps its figures but not its steering.
        let figures = figures.unwrap_or_else(|| kept.figures.unsteered());
        let owner = self.settings.capacity_owner.as_ref();
        let is_owned = owner.is_none_or(|owner| kept.controller.as_deref() == Some(&owner.uid));
        (kept.figures != figures || !is_owned).then_some(Write::Update(kept, figures))
    }

    fn removal(&self, key: &ObjectKey) -> Option<Write> {
        let object = self.objects.table.get(key)?;
        let target = target(object);
        let is_first =
            self.objects.of(&target).first().is_some_and(|first| first.meta.key() == key);
        let is_kept = is_first && self.published_slot(&target).is_some();
        (!is_kept).then(|| Write::Delete(object.clone()))
    }

    /// What the scheduler is told about an account; `None` before its first report.
    pub(super) fn figures(&self, slot: &Slot) -> Option<Figures> {
        let account = self.ledger.account(slot)?;
        let (free, usual) =
            (account.free()?, account.maximum(!self.settings.config.capacity.admission));
        let natural = usual.unwrap_or(free);
        let limit =
            self.steering.ceiling(&self.ledger, slot).map_or(natural, |most| most.min(natural));
        let limit = self.holds.floor(slot).map_or(limit, |least| least.max(limit));
        Some(match limit == natural {
            true => Figures { capacity: Some(free), maximum: usual, usual_maximum: None },
            false => {
                Figures { capacity: Some(free), maximum: Some(limit), usual_maximum: Some(usual) }
            }
        })
    }
}
