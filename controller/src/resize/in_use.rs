//! The in-use guard: an expansion that the driver refused as in use waits for the claim's pods.
//!
//! Running pods are most of a cluster, so they are watched only in the namespaces of such claims,
//! and only for as long as the claims wait.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use smol_str::SmolStr;

use crate::cache::{Coverage, Index, Pod, Table};
use crate::cluster::{Event, Need, ObjectKey, Query, Resource, Watch};
use crate::engine::{Context, State, View};
use crate::queue::Topic;

/// A namespace's pods that are neither Succeeded nor Failed.
#[derive(Debug, Default)]
pub(super) struct LivePods {
    table: Table<Pod>,
    by_claim: Index<ObjectKey, SmolStr>,
}

/// A pod that keeps the claim's expansion from being tried again.
pub(super) fn blocking_pod<'a>(view: &View<'a>, claim: &ObjectKey) -> Option<&'a SmolStr> {
    let memory = &view.state.resize;
    view.depend_on(Topic::Pods(claim.clone()));
    let pods = memory
        .pods
        .get(&claim.namespace)
        .filter(|pods| memory.marks(claim).in_use && pods.table.coverage != Coverage::Denied)?;
    pods.by_claim.get(claim).next()
}

/// Starts and stops the namespaces' watches as claims are marked and unmarked.
pub async fn run_pod_watches(context: &Context) -> Infallible {
    if !context.settings.config.resizer.handle_volume_inuse_error {
        return std::future::pending().await;
    }
    let mut watches = FuturesUnordered::new();
    let mut handles = BTreeMap::<SmolStr, AbortHandle>::new();
    loop {
        let wanted = context.with(|state| {
            let marked = state.resize.marks.iter().filter(|(_, marks)| marks.in_use);
            let wanted: BTreeSet<_> = marked.map(|(claim, _)| claim.namespace.clone()).collect();
            state.resize.pods.retain(|namespace, _| wanted.contains(namespace));
            wanted
        });
        handles
            .extract_if(.., |namespace, _| !wanted.contains(namespace))
            .for_each(|(_, handle)| handle.abort());
        for namespace in wanted {
            handles.entry(namespace.clone()).or_insert_with(|| {
                let (watch, handle) = abortable(watch_namespace(context, namespace));
                watches.push(watch);
                handle
            });
        }
        tokio::select! {
            biased;
            () = context.signals.in_use.notified() => {}
            Some(_aborted) = watches.next() => {}
        }
    }
}

async fn watch_namespace(context: &Context, namespace: SmolStr) -> Infallible {
    let fields = Some("status.phase!=Succeeded,status.phase!=Failed".to_owned());
    let query = Query { namespace: namespace.clone(), fields, ..Query::all(Resource::PODS) };
    let need =
        Need::Optional("an expansion that was refused as in use is tried again with back-off");
    Watch::new(&context.api, query, need)
        .run(|event| context.with(|state| ingest(state, &namespace, event)))
        .await
}

pub(super) fn ingest(
    state: &mut State,
    namespace: &SmolStr,
    event: Event<<Pod as crate::cache::Record>::Wire>,
) {
    let pods = state.resize.pods.entry(namespace.clone()).or_default();
    let deltas = pods.table.apply(event, &state.settings);
    for delta in &deltas {
        pods.by_claim.update(delta, Pod::index_pairs);
    }
    for claim in deltas.iter().flat_map(|delta| delta.sides()).flat_map(Pod::claims) {
        state.notify(&Topic::Pods(claim));
    }
}
