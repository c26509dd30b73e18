//! The rows that the watches have delivered, and how current they are.

use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::{
    CSIStorageCapacity, Provision, SnapshotOperation, StorageController, StoragePool,
    VolumeOperation, WorkQueue,
};

use crate::reader::Unreadable;

/// A trend has between half this many samples and this many.
const MAX_SAMPLES: usize = 32;

/// A row's namespace, which may be empty, and its name.
pub type Key = (String, String);

#[derive(Default)]
pub struct Mirror {
    pub discovery: Health,
    /// By API group.
    pub groups: BTreeMap<String, Feeds>,
    pub trends: Trends,
}

#[derive(Default)]
pub struct Feeds {
    pub provisions: Feed<Provision>,
    pub operations: Feed<VolumeOperation>,
    pub snapshots: Feed<SnapshotOperation>,
    pub pools: Feed<StoragePool>,
    /// Only the rows that have something reserved.
    pub reservations: Feed<CSIStorageCapacity>,
    pub queues: Feed<WorkQueue>,
    pub controllers: Feed<StorageController>,
}

/// The rows of one kind in one group.
pub struct Feed<T> {
    pub rows: BTreeMap<Key, T>,
    pub status: FeedStatus,
}

#[derive(Clone, Default)]
pub struct FeedStatus {
    pub health: Health,
    /// The one namespace that is watched, if not all are.
    pub namespace: Option<String>,
    /// What the API says is missing from the rows.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Loading,
    Live,
    Down(Unreadable),
}

impl<T> Default for Feed<T> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), status: FeedStatus::default() }
    }
}

impl<T> Feed<T> {
    /// After an outage the last rows are still the best that is known. After a refusal they are not.
    pub fn fail(&mut self, cause: Unreadable) {
        if !matches!(cause, Unreadable::Failed(_)) {
            self.rows.clear();
        }
        self.status.warnings.clear();
        self.status.health = Health::Down(cause);
    }
}

impl Feeds {
    pub fn statuses(&self) -> [&FeedStatus; 7] {
        let Self { provisions, operations, snapshots, pools, reservations, queues, controllers } =
            self;
        [
            &provisions.status,
            &operations.status,
            &snapshots.status,
            &pools.status,
            &reservations.status,
            &queues.status,
            &controllers.status,
        ]
    }
}

impl Mirror {
    /// The rows of one kind in all groups.
    pub fn rows<'a, T: 'a>(&'a self, pick: fn(&Feeds) -> &Feed<T>) -> impl Iterator<Item = &'a T> {
        self.groups.values().flat_map(move |feeds| pick(feeds).rows.values())
    }

    /// Why a section may have no rows of a kind though the cluster has some.
    pub fn excuse<T>(&self, pick: fn(&Feeds) -> &Feed<T>, what: &str) -> Option<String> {
        let mut healths =
            Vec::from_iter(self.groups.values().map(|feeds| &pick(feeds).status.health));
        if healths.contains(&&Health::Live) {
            return None;
        }
        healths.push(&self.discovery);
        Some(match healths.first()? {
            Health::Loading => format!("Reading {what}…"),
            Health::Down(Unreadable::Forbidden) => format!("You lack the right to list {what}."),
            Health::Down(Unreadable::Failed(_)) => {
                format!("The {what} cannot be read at the moment.")
            }
            Health::Live | Health::Down(Unreadable::NotServed) => {
                format!("This cluster serves no {what}.")
            }
        })
    }

    pub fn warnings(&self) -> BTreeSet<&str> {
        let statuses = self.groups.values().flat_map(Feeds::statuses);
        statuses.flat_map(|status| &status.warnings).map(String::as_str).collect()
    }

    /// Called at a steady pace.
    pub fn sample_pools(&mut self) {
        let pools = self.groups.values().flat_map(|feeds| feeds.pools.rows.values());
        self.trends
            .tick(pools.filter_map(|pool| Some((pool_key(pool), pool.status.percent_full?))));
    }
}

/// A pool's driver and name.
pub fn pool_key(pool: &StoragePool) -> (String, String) {
    (pool.spec.driver.clone(), pool.metadata.name.clone().unwrap_or_default())
}

/// How full each pool has been since the start. The API keeps no history to ask for.
#[derive(Default)]
pub struct Trends {
    pub samples: BTreeMap<(String, String), Vec<u8>>,
    ticks: u64,
}

impl Trends {
    /// The time between samples doubles whenever there are too many, so that a trend covers any
    /// length of time in the same room.
    fn tick(&mut self, pools: impl Iterator<Item = ((String, String), u8)>) {
        let stride = (self.ticks / MAX_SAMPLES as u64 + 1).next_power_of_two();
        let is_due = self.ticks.is_multiple_of(stride);
        let is_doubling = stride > 1 && self.ticks == MAX_SAMPLES as u64 * stride / 2;
        self.ticks += 1;
        if !is_due {
            return;
        }
        let mut earlier = std::mem::take(&mut self.samples);
        for (key, percent) in pools {
            let mut samples = earlier.remove(&key).unwrap_or_default();
            if is_doubling {
                samples = samples.into_iter().step_by(2).collect();
            }
            samples.push(percent);
            self.samples.insert(key, samples);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trend_stays_short_and_evenly_spaced_from_the_start() {
        let (mut trends, key) = (Trends::default(), <(String, String)>::default());
        for tick in 0..=255 {
            trends.tick([(key.clone(), tick)].into_iter());
            let samples = &trends.samples[&key];
            let gaps = BTreeSet::from_iter(samples.windows(2).map(|pair| pair[1] - pair[0]));
            assert!(
                samples[0] == 0 && samples.len() <= MAX_SAMPLES && gaps.len() <= 1,
                "{samples:?}"
            );
        }
        assert_eq!(trends.samples[&key].last(), Some(&248));
    }
}
