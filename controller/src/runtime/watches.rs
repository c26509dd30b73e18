//! Which watches this process needs, and how they fill the cache.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::parts;
use super::triggers::ingest;
use crate::cache::{
    Attachment, AttributesClass, Cached, Claim, Class, Coverage, CsiDriver, CsiNode, Grant,
    GroupClass, GroupContent, JournalObject, Kind, Node, Pod, SingleClass, SingleContent, Snapshot,
    Volume,
};
use crate::clients::cluster::{Event, Need, Query, Watch};
use crate::engine::{Context, State};
use crate::parts::provisioner::journal;

/// The kinds that a leader writes, and that are listed again after an unclean takeover. Contents
/// are not among them: the snapshotter checks one against kube-apiserver before it acts on it.
const RELISTED: [Kind; 3] = [Kind::Claim, Kind::Volume, Kind::Attachment];

/// The label with which the snapshot controller gives a content to a node.
const MANAGED_BY: &str = "snapshot.storage.kubernetes.io/managed-by";

/// The watches to run, leader or not. Their tables count as unfilled from now on.
pub fn start(context: &Context) -> Vec<BoxFuture<'_, Infallible>> {
    let mut needs = BTreeMap::new();
    for &part in &context.settings.parts {
        for (kind, need) in context.with(|state| parts::watches(state, part)) {
            let known = needs.entry(kind).or_insert(need);
            if need == Need::Required {
                *known = need;
            }
        }
    }
    needs.into_iter().map(|(kind, need)| start_one(context, kind, need)).collect()
}

fn start_one(context: &Context, kind: Kind, need: Need) -> BoxFuture<'_, Infallible> {
    let (settings, all) = (&context.settings, Query::all(kind.resource()));
    let watch = |query| Watch::new(&context.api, query, need);
    let metadata = |query| watch(Query { metadata_only: true, ..query });
    let selecting =
        |fields: String| watch(Query { fields: Some(fields), ..Query::all(kind.resource()) });
    match kind {
        Kind::Attachment => follow::<Attachment>(context, watch(all)),
        Kind::AttributesClass => {
            let served = settings.attributes_classes.map_or(all, Query::all);
            follow::<AttributesClass>(context, metadata(served))
        }
        Kind::Claim => follow::<Claim>(context, watch(all)),
        Kind::Class => follow::<Class>(context, watch(all)),
        Kind::CsiDriver => {
            follow::<CsiDriver>(context, selecting(format!("metadata.name={}", settings.driver)))
        }
        Kind::CsiNode => follow::<CsiNode>(context, watch(all)),
        Kind::Grant => follow::<Grant>(context, metadata(all)),
        Kind::GroupClass => {
            let watch = watch(all).in_version(&settings.group_version);
            after(context, Kind::GroupContent, follow::<GroupClass>(context, watch))
        }
        Kind::GroupContent => {
            let watch = watch(all).in_version(&settings.group_version);
            after(context, Kind::SingleContent, follow::<GroupContent>(context, watch))
        }
        Kind::JournalObject => follow::<JournalObject>(context, metadata(journal::query(settings))),
        // Steering must know of cordons and taints.
        Kind::Node if settings.admits_pods() && settings.config.capacity.publish.is_some() => {
            follow::<Node>(context, watch(all))
        }
        Kind::Node => follow::<Node>(context, metadata(all)),
        Kind::Pod => follow::<Pod>(context, selecting("status.phase=Pending".to_owned())),
        Kind::SingleClass => {
            after(context, Kind::SingleContent, follow::<SingleClass>(context, watch(all)))
        }
        Kind::SingleContent => {
            let labels = settings.node.as_ref().map(|node| format!("{MANAGED_BY}={}", node.name));
            follow::<SingleContent>(context, watch(Query { labels, ..all }))
        }
        Kind::Snapshot => {
            let sweep =
                settings.config.provisioner.snapshot_sweep_interval.unwrap_or(Duration::MAX);
            follow::<Snapshot>(context, watch(all).polling_every(sweep))
        }
        Kind::Volume => follow::<Volume>(context, watch(all)),
    }
}

/// Starts a watch only once that of `first` works, so that a missing API takes one log line.
fn after<'a>(
    context: &'a Context,
    first: Kind,
    watch: BoxFuture<'a, Infallible>,
) -> BoxFuture<'a, Infallible> {
    let works = move |state: &mut State| state.cache.coverage(first) == Coverage::Following;
    until(context, works).then(|()| watch).boxed()
}

/// Waits for the watches to make `is_done` true.
async fn until(context: &Context, is_done: impl Fn(&mut State) -> bool) {
    loop {
        let progress = context.signals.watches.notified();
        if context.with(&is_done) {
            return;
        }
        progress.await;
    }
}

fn follow<R: Cached>(context: &Context, mut watch: Watch) -> BoxFuture<'_, Infallible> {
    context.with(|state| R::table(&mut state.cache).coverage = Coverage::Filling);
    async move {
        loop {
            let next_request = context.signals.catch_up.notified();
            let request = context.with(|state| state.catch_ups);
            let emit = |event| {
                let is_milestone = matches!(event, Event::Following | Event::Denied);
                context.with(|state| {
                    ingest::<R>(state, event);
                    if is_milestone {
                        R::table(&mut state.cache).caught_up = request;
                        state.signals.watches.notify_waiters();
                    }
                });
            };
            tokio::select! {
                biased;
                () = next_request, if RELISTED.contains(&R::KIND) => {}
                never = watch.run(emit) => return never,
            }
        }
    }
    .boxed()
}

/// Lists the kinds that a leader writes again, so that the cache has everything that was written
/// before this call. A quiet watch cannot tell whether it is current or stalled.
pub async fn catch_up(context: &Context) {
    let request = context.with(|state| {
        state.catch_ups += 1;
        state.catch_ups
    });
    context.signals.catch_up.notify_waiters();
    until(context, |state| {
        RELISTED.into_iter().all(|kind| state.cache.has_answered(kind, request))
    })
    .await;
}
