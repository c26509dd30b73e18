//! How full each pool is in each segment, and the pools that have lost their nodes.
//!
//! A change only notes the labels that it concerns. [`Tracker::update_pools`] then works out the
//! pools of those labels again, from the ledger and from what the PVs use.

pub mod forecast;
pub mod lost;
pub mod row;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use chandler_crds::StoragePool;
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;

use self::forecast::History;
use self::lost::Vacancies;
use super::Tracker;
use super::accounting::usage::Usage;
use crate::cache::topology::Segment;
use crate::cache::{Cache, Delta, Node, Pod};
use crate::model::queue::Now;

#[derive(Debug, Default)]
pub struct Pools {
    pub usage: Usage,
    pub vacancies: Vacancies,
    /// By the labels of a segment, or by a vacant term.
    known: BTreeMap<Segment, Box<[Pool]>>,
    pub outdated: BTreeSet<Segment>,
    /// Set when a class changes, which may regroup every pool.
    pub is_all_outdated: bool,
}

/// What is kept of one pool in one segment.
#[derive(Debug, Default)]
pub struct Pool {
    /// The name of its row.
    pub name: String,
    pub classes: Box<[SmolStr]>,
    pub free: Option<i64>,
    pub used: i64,
    pub full_time: Option<Timestamp>,
    history: History,
}

/// What an update means for the rows, beside those that it puts.
#[derive(Debug, Default)]
pub struct PoolChanges {
    pub removed: Vec<String>,
    /// The outdated labels that are no segment. Each is a vacant term, or is gone.
    pub without_segment: Vec<Segment>,
}

impl Pool {
    /// From 0 to 1. A pool that has nothing and offers nothing is not full: it is not there.
    pub fn fullness(&self) -> Option<f64> {
        let total = self.used.saturating_add(self.free?);
        (total > 0).then(|| self.used as f64 / total as f64)
    }
}

impl Pools {
    pub fn iter(&self) -> impl Iterator<Item = (&Segment, &Pool)> {
        self.known.iter().flat_map(|(labels, pools)| pools.iter().map(move |pool| (labels, pool)))
    }

    pub fn is_outdated(&self) -> bool {
        self.is_all_outdated
            || !self.outdated.is_empty()
            || !self.usage.changed.is_empty()
            || self.vacancies.needs_survey()
    }

    pub fn segment_added(&mut self, labels: &Segment) {
        for term in self.usage.terms_met_by(labels) {
            if self.vacancies.close(&term) {
                self.outdated.insert(term);
            }
        }
        self.outdated.insert(labels.clone());
    }

    pub fn segment_removed(&mut self, labels: &Segment) {
        let mut terms = self.usage.terms_met_by(labels);
        terms.retain(|term| self.usage.has(term));
        self.usage.changed.extend(terms);
        self.outdated.insert(labels.clone());
    }

    pub fn node_changed(&mut self, delta: &Delta<Node>) {
        if delta.old.as_ref().map(|old| &old.labels) != delta.new.as_ref().map(|new| &new.labels) {
            delta.sides().for_each(|node| self.vacancies.labels_changed(&self.usage, &node.labels));
        }
    }

    /// A lost pool's row names the pods that wait for its volumes.
    pub fn pod_changed(&mut self, cache: &Cache, delta: &Delta<Pod>) {
        if self.vacancies.terms().next().is_none() {
            return;
        }
        let claims = delta.sides().flat_map(Pod::claims);
        let volumes = claims
            .filter_map(|claim| cache.volumes.named(cache.claims.get(&claim)?.volume.as_ref()?));
        let terms = volumes.flat_map(|volume| volume.affinity.iter());
        self.outdated.extend(terms.filter(|term| self.vacancies.is_lost(term)).cloned());
    }

    /// A pool at rest causes no update, yet its history needs samples.
    pub fn outdate_unsampled(&mut self, now: Timestamp) {
        for (labels, pools) in &self.known {
            if pools.iter().any(|pool| pool.free.is_some() && pool.history.is_due(now)) {
                self.outdated.insert(labels.clone());
            }
        }
    }
}

impl Tracker {
    /// `put` takes each row as it is made, since an update may concern every pool.
    pub fn update_pools(
        &mut self,
        cache: &Cache,
        now: Now,
        mut put: impl FnMut(StoragePool),
    ) -> PoolChanges {
        self.place_changed_terms();
        let pools = &mut self.pools;
        if pools.vacancies.needs_survey() {
            pools.vacancies.survey(cache, &pools.usage, self.settings.event_refresh, now);
            pools.outdated.extend(pools.vacancies.terms().cloned());
        }
        if take(&mut pools.is_all_outdated) {
            pools.outdated.extend(self.segments.iter().map(|(_, members)| members.labels.clone()));
            pools.outdated.extend(pools.vacancies.terms().cloned());
        }
        let (mut changes, first_classes) = (PoolChanges::default(), self.first_classes());
        for labels in take(&mut self.pools.outdated) {
            let mut before = self.pools.known.remove(&labels).unwrap_or_default().into_vec();
            let place =
                row::Place { tracker: self, cache, labels: &labels, first_classes: &first_classes };
            let (pools, rows): (Vec<_>, Vec<_>) =
                place.pools(&mut before, now.time).into_iter().unzip();
            rows.into_iter().for_each(&mut put);
            changes.removed.extend(before.into_iter().map(|pool| pool.name));
            if self.segments.id(&labels).is_none() {
                changes.without_segment.push(labels.clone());
            }
            if !pools.is_empty() {
                self.pools.known.insert(labels, pools.into());
            }
        }
        changes
    }

    /// Outdates the segments that meet each changed term. A term that none meets is vacant.
    fn place_changed_terms(&mut self) {
        let pools = &mut self.pools;
        for term in take(&mut pools.usage.changed) {
            if !pools.vacancies.contains(&term) {
                let ids = self.segments.matching(std::slice::from_ref(&term));
                let members = ids.iter().filter_map(|&id| self.segments.get(id));
                pools.outdated.extend(members.map(|members| members.labels.clone()));
                if ids.is_empty() && pools.usage.has(&term) {
                    pools.vacancies.open(term.clone());
                }
            } else if !pools.usage.has(&term) {
                pools.vacancies.close(&term);
            }
            pools.outdated.insert(term);
        }
    }

    /// For each class in the ledger, the first class of its pool. A row is named after that.
    fn first_classes(&self) -> BTreeMap<SmolStr, SmolStr> {
        let mut by_pool = BTreeMap::new();
        self.ledger
            .classes()
            .map(|(class, accounts)| {
                let first: &SmolStr = by_pool.entry(&accounts.pool).or_insert(class);
                (class.clone(), first.clone())
            })
            .collect()
    }
}
