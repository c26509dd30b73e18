//! Which watches this process needs, and how they fill the cache.

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::Context;
use crate::cache::{
    Attachment, AttributesClass, Cached, Claim, Class, Coverage, CsiDriver, CsiNode, Grant,
    JournalObject, Node, Pod, Snapshot, Volume,
};
use crate::cluster::{Event, Need, Query, Resource, Watch};
use crate::config::Part;
use crate::journal;

/// The kinds that a leader writes, and that are listed again after an unclean takeover.
const CAUGHT_UP: [Resource; 3] = [Resource::CLAIMS, Resource::VOLUMES, Resource::ATTACHMENTS];

/// The watches to run, leader or not. Their tables count as unfilled from now on.
pub fn feeds(context: &Context) -> Vec<BoxFuture<'_, Infallible>> {
    let settings = &context.settings;
    let (config, driver) = (&settings.config, settings.capabilities);
    let [provisions, attaches, resizes] = Part::ALL.map(|part| settings.runs(part));
    let publishes = attaches && driver.publish;
    let sees_nodes = settings.node.is_none();
    let places = provisions && settings.uses_topology() && sees_nodes;

    let required = |query| Watch::new(&context.api, query, Need::Required);
    let optional =
        |query, consequence| Watch::new(&context.api, query, Need::Optional(consequence));
    let metadata = |query| Query { metadata_only: true, ..query };
    let mut feeds = Vec::new();

    if provisions || resizes {
        feeds.push(follow::<Claim>(context, required(Query::all(Resource::CLAIMS))));
    }
    if provisions || resizes || publishes || settings.in_tree.is_some() {
        feeds.push(follow::<Volume>(context, required(Query::all(Resource::VOLUMES))));
    }
    if attaches || driver.publish {
        let query = Query::all(Resource::ATTACHMENTS);
        feeds.push(follow::<Attachment>(
            context,
            if publishes {
                required(query)
            } else {
                optional(query, "going on without attachments")
            },
        ));
    }
    if places || (publishes && sees_nodes) {
        feeds.push(follow::<CsiNode>(context, required(Query::all(Resource::CSI_NODES))));
    }
    if places {
        feeds.push(follow::<Node>(context, required(metadata(Query::all(Resource::NODES)))));
    }
    if let Some(resource) =
        settings.attributes_classes.filter(|_| driver.modify && (provisions || resizes))
    {
        let watch = optional(
            metadata(Query::all(resource)),
            "a missing VolumeAttributesClass is looked for with back-off",
        );
        feeds.push(follow::<AttributesClass>(context, watch));
    }
    if !provisions {
        return feeds;
    }
    feeds.push(follow::<Class>(context, required(Query::all(Resource::CLASSES))));
    feeds.push(follow::<JournalObject>(
        context,
        optional(metadata(journal::query(settings)), "the journal's objects are not watched"),
    ));
    if sees_nodes {
        let pending =
            Query { fields: Some("status.phase=Pending".to_owned()), ..Query::all(Resource::PODS) };
        feeds.push(follow::<Pod>(
            context,
            optional(
                pending,
                "waiting pods are not shown, and a pod's claims are not admitted together",
            ),
        ));
    }
    if config.capacity.admission && context.with(|state| crate::capacity::is_polled(state)) {
        let own = Query {
            fields: Some(format!("metadata.name={}", settings.driver)),
            ..Query::all(Resource::CSI_DRIVERS)
        };
        feeds.push(follow::<CsiDriver>(context, optional(own, "capacity admission is off")));
    }
    if driver.snapshot {
        let watch = optional(
            Query::all(Resource::SNAPSHOTS),
            "a missing snapshot is looked for with back-off",
        );
        let sweep = config.provisioner.snapshot_sweep_interval.unwrap_or(Duration::MAX);
        feeds.push(follow::<Snapshot>(context, watch.polling_every(sweep)));
    }
    if config.gates.cross_namespace_sources {
        let watch = optional(
            metadata(Query::all(Resource::GRANTS)),
            "a missing ReferenceGrant is looked for with back-off",
        );
        feeds.push(follow::<Grant>(context, watch));
    }
    feeds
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
                    state.ingest::<R>(event);
                    if is_milestone {
                        R::table(&mut state.cache).caught_up = request;
                        state.signals.feeds.notify_waiters();
                    }
                });
            };
            tokio::select! {
                biased;
                () = next_request, if CAUGHT_UP.contains(&R::RESOURCE) => {}
                never = watch.run(emit) => return never,
            }
        }
    }
    .boxed()
}

/// Lists claims, PVs and attachments again, so that the cache has everything that was written
/// before this call. A quiet watch cannot tell whether it is current or stalled.
pub async fn catch_up(context: &Context) {
    let request = context.with(|state| {
        state.catch_ups += 1;
        state.catch_ups
    });
    context.signals.catch_up.notify_waiters();
    let is_done = || {
        context.with(|state| {
            let cache = &state.cache;
            cache.claims.has_answered(request)
                && cache.volumes.has_answered(request)
                && cache.attachments.has_answered(request)
        })
    };
    loop {
        let progress = context.signals.feeds.notified();
        if is_done() {
            return;
        }
        progress.await;
    }
}
