//! The accounts of every class, and the promises that are charged to them. It reads no clock.

use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::CapacityState;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::account::Account;
use super::segments::SegmentId;
use crate::cluster::Uid;

/// Names an account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub class: SmolStr,
    pub segment: SegmentId,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PromiseId {
    /// The volume of the claim with this UID.
    Create(Uid),
    /// The growth of the PV with this UID.
    Expand(Uid),
}

/// Room that a call will take, in each of `segments`.
#[derive(Clone, Debug)]
pub struct Promise {
    pub class: SmolStr,
    pub segments: Vec<SegmentId>,
    pub bytes: i64,
}

#[derive(Debug, Default)]
pub struct Ledger {
    books: BTreeMap<SmolStr, Book>,
    /// Each open promise, with the accounts that it is charged to.
    promises: BTreeMap<PromiseId, (Promise, Vec<Slot>)>,
    /// The accounts that may show other figures than before.
    pub changed: BTreeSet<Slot>,
}

/// One class's accounts, with what would otherwise take a scan of them.
#[derive(Debug, Default)]
pub struct Book {
    /// Equal for the classes that draw on the same storage.
    pub pool: SmolStr,
    pub accounts: BTreeMap<SegmentId, Account>,
    /// The fresh accounts, by what is free.
    pub fresh: BTreeSet<(i64, SegmentId)>,
    /// The accounts whose last poll failed.
    pub failing: BTreeSet<SegmentId>,
    /// How many accounts have no report.
    pub unknown: usize,
    pub free: i128,
    pub reserved: i128,
}

impl Slot {
    pub fn new(class: &SmolStr, segment: SegmentId) -> Self {
        Self { class: class.clone(), segment }
    }
}

impl Book {
    pub fn count(&self, state: CapacityState) -> usize {
        match state {
            CapacityState::Fresh => self.fresh.len(),
            CapacityState::Stale => self.accounts.len() - self.fresh.len() - self.unknown,
            CapacityState::Unknown => self.unknown,
        }
    }

    fn insert(&mut self, segment: SegmentId, account: Account) {
        let free = account.free().unwrap_or(0);
        match account.state() {
            CapacityState::Fresh => drop(self.fresh.insert((free, segment))),
            CapacityState::Stale => {}
            CapacityState::Unknown => self.unknown += 1,
        }
        self.failing.extend(account.trouble.as_ref().map(|_| segment));
        self.free += i128::from(free);
        self.reserved += i128::from(account.reserved());
        self.accounts.insert(segment, account);
    }

    fn remove(&mut self, segment: SegmentId) -> Option<Account> {
        let account = self.accounts.remove(&segment)?;
        let free = account.free().unwrap_or(0);
        self.fresh.remove(&(free, segment));
        self.failing.remove(&segment);
        self.unknown -= usize::from(account.report.is_none());
        self.free -= i128::from(free);
        self.reserved -= i128::from(account.reserved());
        Some(account)
    }
}

impl Ledger {
    pub fn book(&self, class: &str) -> Option<&Book> {
        self.books.get(class)
    }

    pub fn books(&self) -> impl Iterator<Item = (&SmolStr, &Book)> {
        self.books.iter()
    }

    pub fn account(&self, slot: &Slot) -> Option<&Account> {
        self.book(&slot.class)?.accounts.get(&slot.segment)
    }

    pub fn slots_of(&self, class: &SmolStr) -> Vec<Slot> {
        let segments = self.book(class).into_iter().flat_map(|book| book.accounts.keys());
        segments.map(|&segment| Slot::new(class, segment)).collect()
    }

    /// The classes in `class`'s pool, itself included.
    pub fn pool_of(&self, class: &str) -> impl Iterator<Item = &SmolStr> {
        let pool = self.book(class).map(|book| &book.pool);
        self.books.iter().filter(move |(_, book)| Some(&book.pool) == pool).map(|(name, _)| name)
    }

    /// The accounts that a volume of `class` in `segments` takes room from.
    pub fn slots_sharing(&self, class: &str, segments: &[SegmentId]) -> Vec<Slot> {
        let slots = |class| segments.iter().map(move |&segment| Slot::new(class, segment));
        self.pool_of(class).flat_map(slots).filter(|slot| self.account(slot).is_some()).collect()
    }

    /// Opens a book if the class has none.
    pub fn set_pool(&mut self, class: &SmolStr, pool: SmolStr) {
        self.books.entry(class.clone()).or_default().pool = pool;
    }

    pub fn remove_book(&mut self, class: &str) {
        self.books.remove(class);
    }

    pub fn open_account(&mut self, slot: &Slot) {
        if let Some(book) = self.books.get_mut(&slot.class)
            && !book.accounts.contains_key(&slot.segment)
        {
            book.insert(slot.segment, Account::default());
            self.changed.insert(slot.clone());
        }
    }

    /// Returns whether there was one.
    pub fn close_account(&mut self, slot: &Slot) -> bool {
        self.books.get_mut(&slot.class).and_then(|book| book.remove(slot.segment)).is_some()
    }

    pub fn edit(&mut self, slot: &Slot, change: impl FnOnce(&mut Account)) {
        let Some(book) = self.books.get_mut(&slot.class) else { return };
        let Some(mut account) = book.remove(slot.segment) else { return };
        let shown = |account: &Account| (account.report, account.reserved(), account.state());
        let before = shown(&account);
        change(&mut account);
        if shown(&account) != before || account.trouble.is_some() {
            self.changed.insert(slot.clone());
        }
        book.insert(slot.segment, account);
    }

    /// Opens a promise, in place of any earlier one with this ID.
    pub fn promise(&mut self, id: PromiseId, promise: Promise) {
        let slots = self.slots_sharing(&promise.class, &promise.segments);
        for slot in &slots {
            self.edit(slot, |account| account.promise(&id, promise.bytes));
        }
        let before = self.promises.remove(&id).map(|(_, slots)| slots).unwrap_or_default();
        for slot in before.iter().filter(|slot| !slots.contains(slot)) {
            self.edit(slot, |account| account.withdraw(&id));
        }
        self.promises.insert(id, (promise, slots));
    }

    /// Charges the open promises again, after the classes or their pools have changed.
    pub fn recharge(&mut self) {
        let open = self.promises.iter().map(|(id, (promise, _))| (id.clone(), promise.clone()));
        // A deleted class's volume still takes room from the classes that shared its pool.
        let open = open.filter(|(_, promise)| self.books.contains_key(&promise.class));
        for (id, promise) in open.collect::<Vec<_>>() {
            self.promise(id, promise);
        }
    }

    /// Ends a promise whose call took no room. Returns the accounts that it was charged to.
    pub fn withdraw(&mut self, id: &PromiseId) -> Vec<Slot> {
        let slots = self.promises.remove(id).map(|(_, slots)| slots).unwrap_or_default();
        for slot in &slots {
            self.edit(slot, |account| account.withdraw(id));
        }
        slots
    }

    /// Ends the call of a promise that has or may have taken room, which stays reserved until a
    /// report shows it. Returns the accounts that wait for such a report.
    pub fn settle(&mut self, id: &PromiseId, now: Instant) -> Vec<Slot> {
        let Some((promise, slots)) = self.promises.get(id).cloned() else { return Vec::new() };
        for slot in &slots {
            self.edit(slot, |account| account.settle(promise.bytes, now));
        }
        self.withdraw(id)
    }
}
