//! Shows the pools of per-node drivers that have lost their node, and has their claims warned.
//!
//! A per-node instance goes with its node, so only the hub can tell. The hub may write no event:
//! it passes each warning to whichever instance of the driver it greets next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chandler_crds::quantity::from_bytes;
use chandler_crds::{ClaimReference, PoolState, SOURCE_ANNOTATION, StoragePool, UnreachableVolume};
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::cluster::{Cluster, LocalVolume, Site};
use super::merger::Merger;
use crate::base::clock;
use crate::cache::topology::Segment;
use crate::clients::cluster::{ObjectKey, Resource};
use crate::live::report::Unreachable;
use crate::model::capacity::pools::lost::{WARNING_DELAY, WARNINGS_PER_ROUND, warning};
use crate::model::capacity::pools::row::{
    MAX_PODS, MAX_UNREACHABLE, NO_NODE, clamp, top_namespaces,
};
use crate::model::capacity::publishing::rows::pool_metadata;

/// Stands for the class in a row's name. One row has all of a site's classes, since only the lost
/// instance knew which of them shared a pool.
const HINT: &str = "lost";

pub struct LostSites {
    /// How often a warning is renewed.
    refresh: Duration,
    sites: BTreeMap<Site, Loss>,
    /// The claims that the rows name, each with its site.
    named_claims: BTreeMap<ObjectKey, Site>,
    outdated: BTreeSet<Site>,
    /// How many more warnings may go out before the next sweep.
    allowance: usize,
}

struct Loss {
    since: Timestamp,
    named_claims: Vec<ObjectKey>,
    next_round: Instant,
    /// The volumes whose claims are yet to be warned in this round.
    due: Vec<SmolStr>,
}

impl LostSites {
    pub fn new(refresh: Duration) -> Self {
        let (sites, named_claims, outdated) = Default::default();
        Self { refresh, sites, named_claims, outdated, allowance: 0 }
    }

    pub fn outdate(&mut self, site: &Site) {
        self.outdated.insert(site.clone());
    }

    /// A row names the pods that wait for its claims.
    pub fn outdate_claim(&mut self, claim: &ObjectKey) {
        self.outdated.extend(self.named_claims.get(claim).cloned());
    }

    /// Notes the sites with these labels, or all of them.
    pub fn outdate_in(&mut self, cluster: &Cluster, labels: Option<&Segment>) {
        let first = Site { labels: labels.cloned().unwrap_or_default(), driver: "".into() };
        let sites = cluster.indexes.volumes_by_site.keys_from(first);
        let concerned = sites.take_while(|site| labels.is_none_or(|labels| site.labels == *labels));
        self.outdated.extend(concerned.cloned());
    }

    /// The next warnings for an instance of `driver` to write.
    pub fn take_warnings(&mut self, cluster: &Cluster, driver: &SmolStr) -> Vec<Unreachable> {
        let mut warnings = Vec::new();
        if self.allowance == 0 {
            return warnings;
        }
        for (site, loss) in self.sites.iter_mut().filter(|(site, _)| site.driver == *driver) {
            while warnings.len() < self.allowance
                && let Some(name) = loss.due.pop()
            {
                let volume = cluster.volumes.named(&name).and_then(|volume| volume.local());
                if let Some(volume) = volume.filter(|volume| volume.is_bound) {
                    let message = warning(&name, &site.labels);
                    warnings.push(Unreachable { claim: volume.claim.clone(), message });
                }
            }
        }
        self.allowance -= warnings.len();
        warnings
    }
}

impl Merger {
    /// To be called once a second.
    pub fn sweep_lost_sites(&mut self, now: Instant) {
        for site in std::mem::take(&mut self.lost.outdated) {
            self.refresh_site(site, now);
        }
        let LostSites { sites, refresh, allowance, .. } = &mut self.lost;
        *allowance = WARNINGS_PER_ROUND;
        // A round waits for the one before, so that each of the site's claims gets its turn.
        let is_due = |loss: &Loss| loss.next_round <= now && loss.due.is_empty();
        for (site, loss) in sites.iter_mut().filter(|(_, loss)| is_due(loss)) {
            loss.next_round = now + *refresh;
            loss.due = self.cluster.indexes.volumes_by_site.get(site).cloned().collect();
        }
    }

    fn refresh_site(&mut self, site: Site, now: Instant) {
        let (cluster, lost) = (&self.cluster, &mut self.lost);
        let known = lost.sites.remove(&site);
        for claim in known.iter().flat_map(|loss| &loss.named_claims) {
            lost.named_claims.remove(claim);
        }
        let is_lost = cluster.knows(Resource::NODES)
            && cluster.indexes.volumes_by_site.contains(&site)
            && self.node_counts.of(&site.labels, cluster) == 0;
        if !is_lost {
            if let Some(loss) = known {
                let name = pool_metadata(&site.driver, HINT, &site.labels, loss.since).name;
                self.stores.pools.remove(None, &name.unwrap_or_default());
            }
            return;
        }
        let mut loss = known.unwrap_or_else(|| Loss {
            since: clock::now(),
            named_claims: Vec::new(),
            next_round: now + WARNING_DELAY.min(lost.refresh),
            due: Vec::new(),
        });
        let named = volumes_at(cluster, &site).take(MAX_UNREACHABLE);
        loss.named_claims = named.map(|(_, volume)| volume.claim.key.clone()).collect();
        lost.named_claims.extend(loss.named_claims.iter().map(|key| (key.clone(), site.clone())));
        self.stores.pools.put(row(cluster, &site, loss.since));
        lost.sites.insert(site, loss);
    }
}

fn volumes_at<'a>(
    cluster: &'a Cluster,
    site: &Site,
) -> impl Iterator<Item = (&'a SmolStr, &'a LocalVolume)> + use<'a> {
    let names = cluster.indexes.volumes_by_site.get(site);
    names.filter_map(|name| Some((name, cluster.volumes.named(name)?.local()?)))
}

fn row(cluster: &Cluster, site: &Site, since: Timestamp) -> StoragePool {
    let mut row = StoragePool::default();
    row.metadata = pool_metadata(&site.driver, HINT, &site.labels, since);
    row.metadata.annotations = Some([(SOURCE_ANNOTATION.to_owned(), "cluster".to_owned())].into());
    (row.spec.driver, row.spec.labels) = (site.driver.to_string(), site.labels.to_map());

    let status = &mut row.status;
    (status.state, status.message) = (PoolState::NoNode, Some(NO_NODE.to_owned()));
    let (mut classes, mut by_namespace) = (BTreeSet::new(), BTreeMap::<_, i128>::new());
    for (name, volume) in volumes_at(cluster, site) {
        classes.insert(&volume.class);
        *by_namespace.entry(volume.claim.key.namespace.clone()).or_default() +=
            i128::from(volume.size);
        status.volume_count = status.volume_count.saturating_add(1);
        if status.unreachable_volumes.len() < MAX_UNREACHABLE {
            status.unreachable_volumes.push(unreachable(cluster, name, volume));
        }
    }
    status.used = from_bytes(clamp(by_namespace.values().sum()));
    status.top_namespaces = top_namespaces(by_namespace);
    row.spec.storage_class_names = classes.into_iter().map(SmolStr::to_string).collect();
    row
}

fn unreachable(cluster: &Cluster, name: &SmolStr, volume: &LocalVolume) -> UnreachableVolume {
    let (mut entry, claim) = (UnreachableVolume::default(), &volume.claim.key);
    entry.volume_name = name.to_string();
    entry.claim = Some(ClaimReference {
        namespace: claim.namespace.to_string(),
        name: claim.name.to_string(),
    });
    // The pods of a later claim of the same name wait for something else.
    if volume.is_bound {
        let pods = cluster.indexes.pods_by_claim.get(claim).take(MAX_PODS);
        entry.pending_pods = pods.map(SmolStr::to_string).collect();
    }
    entry
}
