//! Keeps the segments and the set of accounts in line with the cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use chandler_crds::Sinks;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::Tracker;
use super::accounting::account::SETTLING_TIME;
use super::accounting::ledger::AccountKey;
use super::placement::steering::Steering;
use super::polling::polls::DEFAULT_THREADS;
use super::polling::schedule::Schedule;
use super::publishing::rows;
use super::segments::{SegmentId, Segments};
use crate::cache::settings::Settings;
use crate::cache::topology::Segment;
use crate::cache::{Binding, Cache, Claim, Class, Delta, Owner, Volume};

impl Tracker {
    pub fn new(settings: Arc<Settings>, has_rows: bool, now: Instant) -> Self {
        let threads = settings.config.capacity.threads.map_or(DEFAULT_THREADS, usize::from);
        Self {
            segments: Segments::new(only_segment(&settings)),
            schedule: Schedule::new(threads),
            steering: Steering::new(now),
            wakeups: Arc::default(),
            classes: BTreeMap::new(),
            ledger: Default::default(),
            holds: Default::default(),
            trials: Default::default(),
            refusals: Default::default(),
            objects: Default::default(),
            pools: Default::default(),
            moved: Default::default(),
            has_rows,
            settings,
        }
    }

    /// Whether the class has native objects.
    pub fn is_published(&self, class: &Class) -> bool {
        let publish = self.settings.config.capacity.publish.as_ref();
        publish.is_some_and(|publish| {
            class.binding == Binding::WaitForFirstConsumer || publish.immediate_binding
        })
    }

    pub fn place_node(&mut self, cache: &Cache, node: &SmolStr, sinks: Option<&Sinks>) {
        let before = self.segments.of_node(node);
        let moved = self.segments.place(node, node_segment(&self.settings, cache, node));
        let after = self.segments.of_node(node);
        if before == after && only_segment(&self.settings).is_none() {
            return;
        }
        for class in self.classes.values().cloned().collect::<Vec<_>>() {
            let name = class.meta.name();
            if let Some(id) = moved.added {
                self.open_account(&class, id, Instant::now());
            }
            if let Some((id, labels)) = &moved.removed {
                self.close_account(&AccountKey::new(name, *id), labels, sinks);
            }
            // Their rows show the number of nodes.
            self.ledger
                .changed
                .extend(before.iter().chain(&after).map(|&id| AccountKey::new(name, id)));
            self.moved.insert(name.clone());
        }
        if let Some(members) = moved.added.and_then(|id| self.segments.get(id)) {
            self.pools.segment_added(&members.labels);
        }
        if let Some((_, labels)) = moved.removed {
            self.pools.segment_removed(&labels);
        }
    }

    pub fn class_changed(&mut self, delta: &Delta<Class>, sinks: Option<&Sinks>, now: Instant) {
        let [old, new] = [&delta.old, &delta.new]
            .map(|side| side.as_ref().filter(|class| class.owner == Owner::Us));
        if old.or(new).is_some() {
            self.wakeups.templates.notify_one();
        }
        if let Some(old) = old.filter(|old| new.is_none_or(|new| new.meta.id != old.meta.id)) {
            let name = old.meta.name();
            for account_key in self.ledger.keys_of(name) {
                if let Some(labels) =
                    self.segments.get(account_key.segment).map(|m| m.labels.clone())
                {
                    self.close_account(&account_key, &labels, sinks);
                }
            }
            self.classes.remove(name);
            self.ledger.remove_class(name);
            self.schedule.forget_sweeps(name);
            self.moved.insert(name.clone());
            self.assign_pools();
        }
        if let Some(new) = new {
            self.put_class(new, now);
            for account_key in self.ledger.keys_of(new.meta.name()) {
                let labels =
                    self.segments.get(account_key.segment).map(|members| members.labels.clone());
                if let Some(labels) = labels.filter(|labels| !allows(new, labels)) {
                    self.close_account(&account_key, &labels, sinks);
                }
            }
        }
    }

    pub fn put_class(&mut self, class: &Arc<Class>, now: Instant) {
        self.classes.insert(class.meta.name().clone(), class.clone());
        self.moved.insert(class.meta.name().clone());
        self.assign_pools();
        for id in self.segments.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.open_account(class, id, now);
        }
        self.ledger.recharge();
    }

    /// Enters each polled class in the ledger, under its pool.
    fn assign_pools(&mut self) {
        self.pools.is_all_outdated = true;
        for (class, pool) in pools(&self.classes) {
            if self.settings.capabilities.capacity && (self.has_rows || self.is_published(class)) {
                self.ledger.set_pool(class.meta.name(), pool.clone());
            }
        }
    }

    fn open_account(&mut self, class: &Class, id: SegmentId, now: Instant) {
        let is_allowed =
            self.segments.get(id).is_some_and(|members| allows(class, &members.labels));
        if is_allowed && self.ledger.class(class.meta.name()).is_some() {
            let account_key = AccountKey::new(class.meta.name(), id);
            self.ledger.open_account(&account_key);
            self.schedule.add(&account_key, now);
        }
    }

    fn close_account(&mut self, account_key: &AccountKey, labels: &Segment, sinks: Option<&Sinks>) {
        if self.ledger.close_account(account_key) {
            self.schedule.remove(account_key);
            self.outdate_object(&account_key.class, labels);
            if let Some(sinks) = sinks {
                rows::remove_capacity(&self.settings, sinks, &account_key.class, labels);
            }
        }
    }

    pub fn count_volume(&mut self, volume: &Volume, sign: i32) {
        if volume.owner != Owner::Us {
            return;
        }
        if self.has_rows {
            self.segments.count_volume(&volume.affinity, volume.capacity, sign);
        }
        let only = only_segment(&self.settings);
        for term in only.as_ref().map_or(&*volume.affinity, std::slice::from_ref) {
            self.pools.usage.count(term, volume, sign);
        }
        self.pools.vacancies.count(volume, sign);
    }

    pub fn count_claim(&mut self, claim: &Claim, sign: i32) {
        let is_pending = claim.provisioner == Some(Owner::Us) && claim.volume.is_none();
        if self.has_rows
            && is_pending
            && let Some(node) = &claim.selected_node
        {
            self.segments.count_claim(node, sign);
        }
    }

    pub fn volume_changed(&mut self, Delta { old, new }: &Delta<Volume>, now: Instant) {
        old.iter().for_each(|volume| self.count_volume(volume, -1));
        new.iter().for_each(|volume| self.count_volume(volume, 1));
        // A PV that is deleted or grows means that the backend's free space has just changed.
        let Some(old) = old.as_ref().filter(|old| old.owner == Owner::Us) else { return };
        if let Some(class) = &old.class
            && new.as_ref().is_none_or(|new| new.capacity != old.capacity)
        {
            let account_keys =
                self.ledger.keys_sharing(class, &self.segments.matching(&old.affinity));
            for account_key in &account_keys {
                self.schedule.hurry(account_key, now);
                self.schedule.recheck(account_key, now + SETTLING_TIME);
            }
            if old.affinity.is_empty() && account_keys.is_empty() {
                self.sweep_pool(class, now);
            }
        }
    }

    /// Polls every segment of the class and of those that share its pool.
    pub fn sweep_pool(&mut self, class: &str, now: Instant) {
        self.ledger.pool_of(class).for_each(|class| self.schedule.sweep(class, now));
    }
}

/// Whether the class may have volumes in a segment. The empty segment allows every class. So does
/// an invalid class, whose claims then get the warning that names its fault.
pub fn allows(class: &Class, labels: &Segment) -> bool {
    labels.is_empty() || class.spec.as_ref().map_or(true, |spec| spec.allows(labels))
}

fn only_segment(settings: &Settings) -> Option<Segment> {
    match &settings.node {
        Some(local) => Some(local.segment.clone()),
        None => (!settings.uses_topology()).then(Segment::default),
    }
}

fn node_segment(settings: &Settings, cache: &Cache, node: &SmolStr) -> Option<Segment> {
    if let Some(local) = &settings.node {
        return (local.name == *node).then(|| local.segment.clone());
    }
    let keys = &cache.csi_nodes.named(node)?.registration.as_ref()?.keys;
    match settings.uses_topology() {
        true => cache.nodes.named(node)?.labels.project(keys).ok(),
        false => Some(Segment::default()),
    }
}

/// Each class with its pool, which is named after one of its members. Equal parameters join two
/// classes, and so does an equal pool annotation.
fn pools(classes: &BTreeMap<SmolStr, Arc<Class>>) -> Vec<(&Class, &SmolStr)> {
    let mut pools: Vec<(&Class, &SmolStr)> = Vec::new();
    for (name, class) in classes {
        let shares = |other: &Class| {
            (class.pool.is_some() && class.pool == other.pool)
                || class.backend_parameters().eq(other.backend_parameters())
        };
        let joined: Vec<_> =
            pools.iter().filter(|(other, _)| shares(other)).map(|&(_, pool)| pool).collect();
        for (_, pool) in pools.iter_mut().filter(|(_, pool)| joined.contains(pool)) {
            *pool = name;
        }
        pools.push((class, name));
    }
    pools
}
