//! The accounts of every class, and the promises that are charged to them. It reads no clock.

use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::CapacityState;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::account::Account;
use crate::clients::cluster::Uid;
use crate::model::capacity::segments::SegmentId;

/// Names an account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountKey {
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
    classes: BTreeMap<SmolStr, ClassAccounts>,
    /// Each open promise, with the accounts that it is charged to.
    promises: BTreeMap<PromiseId, (Promise, Vec<AccountKey>)>,
    /// The accounts that may show other figures than before.
    pub changed: BTreeSet<AccountKey>,
}

/// One class's accounts, with what would otherwise take a scan of them.
#[derive(Debug, Default)]
pub struct ClassAccounts {
    /// Equal for the classes that draw on the same storage.
    pub pool: SmolStr,
    /// Boxed, since a tree that is filled in order leaves half of its slots empty.
    pub by_segment: BTreeMap<SegmentId, Box<Account>>,
    /// The fresh accounts, by what is free.
    pub fresh: BTreeSet<(i64, SegmentId)>,
    /// The accounts whose last poll failed.
    pub failing: BTreeSet<SegmentId>,
    /// How many accounts have no report.
    pub unknown: usize,
    pub free: i128,
    pub reserved: i128,
}

impl AccountKey {
    pub fn new(class: &SmolStr, segment: SegmentId) -> Self {
        Self { class: class.clone(), segment }
    }
}

impl ClassAccounts {
    pub fn count(&self, state: CapacityState) -> usize {
        match state {
            CapacityState::Fresh => self.fresh.len(),
            CapacityState::Stale => self.by_segment.len() - self.fresh.len() - self.unknown,
            CapacityState::Unknown => self.unknown,
        }
    }

    fn insert(&mut self, segment: SegmentId, account: Box<Account>) {
        let free = account.free().unwrap_or(0);
        match account.state() {
            CapacityState::Fresh => drop(self.fresh.insert((free, segment))),
            CapacityState::Stale => {}
            CapacityState::Unknown => self.unknown += 1,
        }
        self.failing.extend(account.poll_failures.as_ref().map(|_| segment));
        self.free += i128::from(free);
        self.reserved += i128::from(account.reserved());
        self.by_segment.insert(segment, account);
    }

    fn remove(&mut self, segment: SegmentId) -> Option<Box<Account>> {
        let account = self.by_segment.remove(&segment)?;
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
    pub fn class(&self, class: &str) -> Option<&ClassAccounts> {
        self.classes.get(class)
    }

    pub fn classes(&self) -> impl Iterator<Item = (&SmolStr, &ClassAccounts)> {
        self.classes.iter()
    }

    pub fn account(&self, account_key: &AccountKey) -> Option<&Account> {
        self.class(&account_key.class)?.by_segment.get(&account_key.segment).map(Box::as_ref)
    }

    pub fn keys_of(&self, class: &SmolStr) -> Vec<AccountKey> {
        let segments =
            self.class(class).into_iter().flat_map(|accounts| accounts.by_segment.keys());
        segments.map(|&segment| AccountKey::new(class, segment)).collect()
    }

    /// The classes in `class`'s pool, itself included.
    pub fn pool_of(&self, class: &str) -> impl Iterator<Item = &SmolStr> {
        let pool = self.class(class).map(|accounts| &accounts.pool);
        self.classes
            .iter()
            .filter(move |(_, accounts)| Some(&accounts.pool) == pool)
            .map(|(name, _)| name)
    }

    /// The accounts that a volume of `class` in `segments` takes room from.
    pub fn keys_sharing(&self, class: &str, segments: &[SegmentId]) -> Vec<AccountKey> {
        let account_keys =
            |class| segments.iter().map(move |&segment| AccountKey::new(class, segment));
        self.pool_of(class)
            .flat_map(account_keys)
            .filter(|account_key| self.account(account_key).is_some())
            .collect()
    }

    /// Adds the class if it is new.
    pub fn set_pool(&mut self, class: &SmolStr, pool: SmolStr) {
        self.classes.entry(class.clone()).or_default().pool = pool;
    }

    pub fn remove_class(&mut self, class: &str) {
        self.classes.remove(class);
    }

    pub fn open_account(&mut self, account_key: &AccountKey) {
        if let Some(accounts) = self.classes.get_mut(&account_key.class)
            && !accounts.by_segment.contains_key(&account_key.segment)
        {
            accounts.insert(account_key.segment, Box::default());
            self.changed.insert(account_key.clone());
        }
    }

    /// Returns whether there was one.
    pub fn close_account(&mut self, account_key: &AccountKey) -> bool {
        self.classes
            .get_mut(&account_key.class)
            .and_then(|accounts| accounts.remove(account_key.segment))
            .is_some()
    }

    pub fn edit(&mut self, account_key: &AccountKey, change: impl FnOnce(&mut Account)) {
        let Some(accounts) = self.classes.get_mut(&account_key.class) else { return };
        let Some(mut account) = accounts.remove(account_key.segment) else { return };
        let shown = |account: &Account| (account.report, account.reserved(), account.state());
        let before = shown(&account);
        change(&mut account);
        if shown(&account) != before || account.poll_failures.is_some() {
            self.changed.insert(account_key.clone());
        }
        accounts.insert(account_key.segment, account);
    }

    /// Opens a promise, in place of any earlier one with this ID.
    pub fn promise(&mut self, id: PromiseId, promise: Promise) {
        let account_keys = self.keys_sharing(&promise.class, &promise.segments);
        for account_key in &account_keys {
            self.edit(account_key, |account| account.promise(&id, promise.bytes));
        }
        let before =
            self.promises.remove(&id).map(|(_, account_keys)| account_keys).unwrap_or_default();
        for account_key in before.iter().filter(|account_key| !account_keys.contains(account_key)) {
            self.edit(account_key, |account| account.withdraw(&id));
        }
        self.promises.insert(id, (promise, account_keys));
    }

    /// Charges the open promises again, after the classes or their pools have changed.
    pub fn recharge(&mut self) {
        let open = self.promises.iter().map(|(id, (promise, _))| (id.clone(), promise.clone()));
        // A deleted class's volume still takes room from the classes that shared its pool.
        let open = open.filter(|(_, promise)| self.classes.contains_key(&promise.class));
        for (id, promise) in open.collect::<Vec<_>>() {
            self.promise(id, promise);
        }
    }

    /// Ends a promise whose call took no room. Returns the accounts that it was charged to.
    pub fn withdraw(&mut self, id: &PromiseId) -> Vec<AccountKey> {
        let account_keys =
            self.promises.remove(id).map(|(_, account_keys)| account_keys).unwrap_or_default();
        for account_key in &account_keys {
            self.edit(account_key, |account| account.withdraw(id));
        }
        account_keys
    }

    /// Ends the call of a promise that has or may have taken room, which stays reserved until a
    /// report shows it. Returns the accounts that wait for such a report.
    pub fn settle(&mut self, id: &PromiseId, now: Instant) -> Vec<AccountKey> {
        let Some((promise, account_keys)) = self.promises.get(id).cloned() else {
            return Vec::new();
        };
        for account_key in &account_keys {
            self.edit(account_key, |account| account.settle(promise.bytes, now));
        }
        self.withdraw(id)
    }
}
