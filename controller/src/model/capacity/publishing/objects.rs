//! Decides which native CSIStorageCapacity objects to create, change and delete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::oneshot;

use crate::cache::topology::Segment;
use crate::cache::{Awaited, Figures, Index, Published, Record, Table};
use crate::clients::cluster::{Event, ObjectKey};
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::AccountKey;

/// The class and segment of an object. Only a plain set of labels makes a segment.
type Target = (SmolStr, Option<Segment>);

/// An item of the publisher's queue. Deletions are separate, so a failing one delays no update.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Sync(Target),
    Remove(ObjectKey),
}

#[derive(Debug)]
pub enum ObjectWrite {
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
    pub fn outdate_object(&mut self, class: &SmolStr, labels: &Segment) {
        if self.settings.config.capacity.publish.is_some() {
            self.objects.push(Task::Sync((class.clone(), Some(labels.clone()))));
            self.wakeups.objects.notify_one();
        }
    }

    /// Takes in what the watch of our objects reports.
    pub fn object_event(&mut self, event: Event<<Published as Record>::Wire>) {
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
        self.wakeups.objects.notify_one();
    }

    /// The next write. Its task must go through [`Objects::written`] and [`Objects::release`].
    pub fn next_write(&mut self) -> Option<(Task, ObjectWrite)> {
        while self.objects.is_listed {
            let task = self.objects.queue.pop_front()?;
            self.objects.queued.remove(&task);
            self.wakeups.review.notify_one();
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
    fn published_account(&self, (class, labels): &Target) -> Option<AccountKey> {
        let account_key = AccountKey::new(class, self.segments.id(labels.as_ref()?)?);
        let is_published = self.is_published(self.classes.get(class)?);
        (is_published && self.ledger.account(&account_key).is_some()).then_some(account_key)
    }

    fn sync(&mut self, target: &Target) -> Option<ObjectWrite> {
        let account_key = self.published_account(target);
        let mut objects = self.objects.of(target).into_iter();
        let kept = account_key.as_ref().and_then(|_| objects.next());
        objects.for_each(|surplus| self.objects.push(Task::Remove(surplus.meta.key().clone())));
        let figures = account_key.and_then(|account_key| self.figures(&account_key));
        let Some(kept) = kept else {
            self.objects.matched.remove(target);
            let (class, labels) = target.clone();
            return Some(ObjectWrite::Create { class, labels: labels?, figures: figures? });
        };
        self.objects.matched.insert(target.clone());
        // Until the driver answers, an adopted object keeps its figures but not its steering.
        let figures = figures.unwrap_or_else(|| kept.figures.unsteered());
        let owner = self.settings.capacity_owner.as_ref();
        let is_owned = owner.is_none_or(|owner| kept.controller.as_deref() == Some(&owner.uid));
        (kept.figures != figures || !is_owned).then_some(ObjectWrite::Update(kept, figures))
    }

    fn removal(&self, key: &ObjectKey) -> Option<ObjectWrite> {
        let object = self.objects.table.get(key)?;
        let target = target(object);
        let is_first =
            self.objects.of(&target).first().is_some_and(|first| first.meta.key() == key);
        let is_kept = is_first && self.published_account(&target).is_some();
        (!is_kept).then(|| ObjectWrite::Delete(object.clone()))
    }

    /// What the scheduler is told about an account; `None` before its first report.
    pub fn figures(&self, account_key: &AccountKey) -> Option<Figures> {
        let account = self.ledger.account(account_key)?;
        let (free, usual) =
            (account.free()?, account.maximum(!self.settings.config.capacity.admission));
        let natural = usual.unwrap_or(free);
        let limit = self
            .steering
            .ceiling(&self.ledger, account_key)
            .map_or(natural, |most| most.min(natural));
        let limit = self.holds.floor(account_key).map_or(limit, |least| least.max(limit));
        Some(match limit == natural {
            true => Figures { capacity: Some(free), maximum: usual, usual_maximum: None },
            false => {
                Figures { capacity: Some(free), maximum: Some(limit), usual_maximum: Some(usual) }
            }
        })
    }
}
