//! Works out the pools of one segment or vacant term, and their StoragePool rows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use chandler_crds::quantity::from_bytes;
use chandler_crds::{
    CapacityState, ClaimReference, NamespaceUsage, PoolState, PoolStatus, StoragePool,
    UnreachableVolume,
};
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;

use super::Pool;
use crate::cache::topology::Segment;
use crate::cache::{Cache, Volume};
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Account;
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::publishing::rows::pool_metadata;

const MAX_NAMESPACES: usize = 3;
pub const MAX_UNREACHABLE: usize = 50;
pub const MAX_PODS: usize = 3;

pub const NO_NODE: &str = "No node has this segment's labels, and Chandler keeps its volumes. Bring a \
    node back, or delete the claims in status.unreachableVolumes if their data is gone.";
const NO_DRIVER: &str = "A node has these labels, but the driver is not registered there with \
    them. If this lasts, check the driver's node plugin.";
const NO_REPORT: &str = "The driver has not reported what is free yet.";

/// A segment, or a term that may be vacant.
pub struct Place<'a> {
    pub tracker: &'a Tracker,
    pub cache: &'a Cache,
    pub labels: &'a Segment,
    pub first_classes: &'a BTreeMap<SmolStr, SmolStr>,
}

/// What is known of one pool in a place.
#[derive(Default)]
struct Sums<'a> {
    classes: BTreeSet<SmolStr>,
    accounts: Vec<&'a Account>,
    volumes: u32,
    by_namespace: BTreeMap<SmolStr, i128>,
}

impl<'a> Place<'a> {
    /// Takes the pools that still exist out of `before`, and keeps their history.
    pub fn pools(&self, before: &mut Vec<Pool>, now: Timestamp) -> Vec<(Pool, StoragePool)> {
        let (mut pools, settings) = (Vec::new(), &self.tracker.settings);
        for (first_class, sums) in self.sums() {
            let mut row = StoragePool::default();
            row.metadata =
                pool_metadata(&settings.driver, &first_class, self.labels, settings.started);
            row.spec.driver = settings.driver.to_string();
            row.spec.labels = self.labels.to_map();
            row.spec.storage_class_names = sums.classes.iter().map(SmolStr::to_string).collect();

            let name = row.metadata.name.clone().unwrap_or_default();
            let known = before.iter().position(|pool| pool.name == name);
            let history = known.map(|index| before.swap_remove(index).history).unwrap_or_default();
            let mut pool = Pool { name, history, ..Pool::default() };
            row.status = sums.status(&mut pool, now);
            self.explain(&mut row.status, &first_class);
            pools.push((pool, row));
        }
        pools
    }

    /// By each pool's first class.
    fn sums(&self) -> BTreeMap<SmolStr, Sums<'a>> {
        let Tracker { segments, ledger, pools, .. } = self.tracker;
        let mut all = BTreeMap::<SmolStr, Sums<'a>>::new();
        let mut terms = Vec::new();
        if let Some(id) = segments.id(self.labels) {
            for (class, first_class) in self.first_classes {
                if let Some(account) = ledger.account(&AccountKey::new(class, id)) {
                    let sums = all.entry(first_class.clone()).or_default();
                    sums.classes.insert(class.clone());
                    sums.accounts.push(account);
                }
            }
            terms = pools.usage.terms_met_by(self.labels);
        } else if pools.vacancies.contains(self.labels) {
            for (class, ..) in pools.usage.of(self.labels) {
                let sums = all.entry(self.first_class(class)).or_default();
                sums.classes.extend((!class.is_empty()).then(|| class.clone()));
            }
            terms.push(self.labels.clone());
        }
        for (class, namespace, volumes) in terms.iter().flat_map(|term| pools.usage.of(term)) {
            if let Some(sums) = all.get_mut(&self.first_class(class)) {
                sums.volumes = sums.volumes.saturating_add(volumes.count);
                *sums.by_namespace.entry(namespace.clone()).or_default() += volumes.bytes;
            }
        }
        all
    }

    /// A class that is not polled, or no longer exists, is a pool of its own.
    fn first_class(&self, class: &SmolStr) -> SmolStr {
        self.first_classes.get(class).unwrap_or(class).clone()
    }

    /// Says how many nodes the pool has, or why it has none.
    fn explain(&self, status: &mut PoolStatus, first_class: &SmolStr) {
        let Tracker { segments, pools, .. } = self.tracker;
        if let Some(members) = segments.id(self.labels).and_then(|id| segments.get(id)) {
            status.node_count = members.nodes;
        } else if pools.vacancies.is_lost(self.labels) {
            let volumes = pools.vacancies.unreachable(self.cache, self.labels).filter(|volume| {
                self.first_class(&volume.class.clone().unwrap_or_default()) == *first_class
            });
            status.unreachable_volumes =
                volumes.take(MAX_UNREACHABLE).map(|volume| self.unreachable(volume)).collect();
            (status.state, status.message) = (PoolState::NoNode, Some(NO_NODE.to_owned()));
        } else {
            status.message = Some(NO_DRIVER.to_owned());
        }
    }

    fn unreachable(&self, volume: &Volume) -> UnreachableVolume {
        let mut entry = UnreachableVolume::default();
        entry.volume_name = volume.meta.name().to_string();
        let Some(claim) = &volume.claim else { return entry };
        let (namespace, name) = (claim.key.namespace.to_string(), claim.key.name.to_string());
        entry.claim = Some(ClaimReference { namespace, name });
        // The pods of a later claim of the same name wait for something else.
        if self.cache.claims.get(&claim.key).is_some_and(|found| found.meta.id == *claim) {
            let pods = self.cache.indexes.pods_by_claim.get(&claim.key);
            entry.pending_pods = pods.take(MAX_PODS).map(SmolStr::to_string).collect();
        }
        entry
    }
}

impl Sums<'_> {
    /// Enters the figures in `pool` too.
    fn status(self, pool: &mut Pool, now: Timestamp) -> PoolStatus {
        // A class that mirrors reports less of the same storage, so the roomiest speaks for it.
        let account =
            self.accounts.iter().min_by_key(|account| (account.state(), Reverse(account.free())));
        pool.classes = self.classes.into_iter().collect();
        pool.used = clamp(self.by_namespace.values().sum());
        pool.free = account.and_then(|account| account.free());

        let mut status = PoolStatus::default();
        status.state = match account.map(|account| account.state()) {
            Some(CapacityState::Fresh) => PoolState::Fresh,
            Some(CapacityState::Stale) => PoolState::Stale,
            Some(CapacityState::Unknown) | None => PoolState::Unknown,
        };
        status.message = match account.and_then(|account| account.poll_failures.as_ref()) {
            Some(failures) => Some(format!("GetCapacity fails: {}", failures.error)),
            None => pool.free.is_none().then(|| NO_REPORT.to_owned()),
        };
        status.used = from_bytes(pool.used);
        status.volume_count = self.volumes;
        if let Some(free) = pool.free {
            if status.state == PoolState::Fresh {
                pool.history.record(free, now);
            }
            let total = i128::from(pool.used) + i128::from(free);
            let percent = (i128::from(pool.used) * 100).checked_div(total);
            status.free = Some(from_bytes(free));
            status.total = Some(from_bytes(clamp(total)));
            status.percent_full = percent.and_then(|percent| percent.try_into().ok());
            status.forecast = pool.history.forecast(free);
            pool.full_time = status.forecast.as_ref().map(|forecast| forecast.full_time.0);
        }
        status.top_namespaces = top_namespaces(self.by_namespace);
        status
    }
}

/// The namespaces that use most. The empty name stands for volumes that have no claim.
pub fn top_namespaces(by_namespace: BTreeMap<SmolStr, i128>) -> Vec<NamespaceUsage> {
    let mut namespaces = Vec::from_iter(by_namespace);
    namespaces.retain(|(namespace, _)| !namespace.is_empty());
    namespaces.sort_by_key(|&(_, bytes)| Reverse(bytes));
    let top = namespaces.iter().take(MAX_NAMESPACES);
    top.map(|(namespace, bytes)| NamespaceUsage::new(namespace, clamp(*bytes))).collect()
}

pub fn clamp(bytes: i128) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}
