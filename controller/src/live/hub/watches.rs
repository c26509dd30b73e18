//! The hub's watches, and which rows each change may outdate.

use std::convert::Infallible;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};

use super::cluster::{
    Claim, ClaimWarning, Class, Cluster, Coverage, CsiDriver, CsiNode, Delta, NativeCapacity, Node,
    Observed, Pod, Volume,
};
use super::merger::Merger;
use super::{ApiScope, Hub};
use crate::clients::cluster::{Api, Event, Need, Watch};

const WITHOUT: Need = Need::Optional("the API explains claims with less, and warns of that");

/// A record whose changes the merger follows.
pub trait Followed: Observed {
    fn changed(merger: &mut Merger, delta: &Delta<Self>);
}

/// Runs the watches that the scope needs. One driver's API has only to find its unserved claims.
pub async fn run(hub: &Hub, api: &Api) -> Infallible {
    let mut watches = vec![follow::<Claim>(hub, api), follow::<Class>(hub, api)];
    if hub.0.scope == ApiScope::Cluster {
        watches.extend([
            follow::<Volume>(hub, api),
            follow::<Pod>(hub, api),
            follow::<Node>(hub, api),
            follow::<CsiDriver>(hub, api),
            follow::<CsiNode>(hub, api),
            follow::<NativeCapacity>(hub, api),
            follow::<ClaimWarning>(hub, api),
        ]);
    }
    select_all(watches).await.0
}

fn follow<'a, R: Followed>(hub: &'a Hub, api: &Api) -> BoxFuture<'a, Infallible> {
    hub.0.merger.lock().cluster.coverage.insert(R::query().resource, Coverage::Filling);
    let mut watch = Watch::new(api, R::query(), WITHOUT);
    let emit = move |event| {
        hub.0.merger.lock().observe::<R>(event);
        hub.0.outdated.notify_one();
    };
    async move { watch.run(emit).await }.boxed()
}

impl Merger {
    pub fn observe<R: Followed>(&mut self, event: Event<R::Wire>) {
        let resource = R::query().resource;
        let before = self.cluster.coverage.get(&resource).copied();
        for delta in self.cluster.ingest::<R>(event) {
            R::changed(self, &delta);
        }
        if self.cluster.coverage.get(&resource).copied() != before {
            self.refresh_all();
        }
    }

    /// Drops what the watches have found, once they have stopped.
    pub fn forget_cluster(&mut self) {
        let cluster = std::mem::take::<Cluster>(&mut self.cluster);
        cluster.claims.iter().for_each(|(key, _)| self.refresh_claim(key, None));
    }

    fn refresh_all(&mut self) {
        self.outdated.everything();
        self.expand_outdated();
        let reported = self.instances.iter().flat_map(|(id, instance)| {
            instance.provisions.keys().map(move |key| (id.clone(), key.clone()))
        });
        for (id, key) in reported.collect::<Vec<_>>() {
            self.refresh_claim(&key, Some(&id));
        }
        self.refresh_natives(|object| object.selector.is_some());
        self.lost.outdate_in(&self.cluster, None);
    }

    fn refresh_natives(&mut self, is_concerned: impl Fn(&NativeCapacity) -> bool) {
        let concerned = self.cluster.capacities.iter().filter(|(_, object)| is_concerned(object));
        for key in concerned.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.refresh_native(&key);
        }
    }
}

impl Followed for Claim {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        merger.outdate_with_neighbours(&delta.key);
    }
}

impl Followed for Class {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        let name = &delta.key.name;
        merger.outdated.class(name);
        if delta.sides().any(|class| class.is_default) {
            merger.outdated.class(&Default::default());
        }
        merger.refresh_natives(|object| object.driver.is_none() && object.class == *name);
    }
}

impl Followed for Volume {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        for volume in delta.sides() {
            match volume {
                Volume::Local(volume) => merger.lost.outdate(&volume.site),
                Volume::Unbound(volume) => match &volume.reserved_for {
                    Some(claim) => merger.outdated.claim(&claim.key),
                    None => merger.outdated.class(&volume.class),
                },
            }
        }
    }
}

impl Followed for Pod {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        for claim in delta.sides().flat_map(|pod| &pod.claims) {
            merger.outdated.claim(claim);
            merger.lost.outdate_claim(claim);
        }
    }
}

impl Followed for Node {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        merger.node_changed(delta);
    }
}

impl Followed for CsiDriver {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        // A denied watch drops its records too, and that is no deletion.
        if delta.new.is_none() && merger.cluster.knows(Self::query().resource) {
            merger.removed_drivers.insert(delta.key.name.clone());
        } else {
            merger.removed_drivers.remove(&delta.key.name);
        }
        merger.outdated.everything();
    }
}

impl Followed for CsiNode {
    fn changed(merger: &mut Merger, _: &Delta<Self>) {
        merger.outdated.everything();
    }
}

impl Followed for NativeCapacity {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        // A relist can show another object under the same name.
        if let Some(old) = &delta.old
            && delta
                .new
                .as_ref()
                .is_none_or(|new| (&new.class, &new.labels) != (&old.class, &old.labels))
        {
            merger.hide_native(&delta.key, old);
        }
        merger.refresh_native(&delta.key);
    }
}

impl Followed for ClaimWarning {
    fn changed(merger: &mut Merger, delta: &Delta<Self>) {
        delta.sides().for_each(|warning| merger.outdated.claim(&warning.claim.key));
    }
}
