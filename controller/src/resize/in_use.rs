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

use crate::cache::{Coverage, Index, Pod, Table, Volume};
use crate::cluster::{Event, Need, ObjectKey, Query, Resource, Watch};
use crate::engine::{Context, State, View};
use crate::queue::Topic;

/// A namespace's pods that are neither Succeeded nor Failed.
#[derive(Debug, Default)]
pub(super) struct LivePods {
    table: Table<Pod>,
    /// Only the pods that have a node.
    by_claim: Index<ObjectKey, SmolStr>,
}

/// A pod that keeps the claim's expansion from being tried again. In any doubt there is none: the
/// driver is then asked with back-off, and it knows best.
pub(super) fn blocking_pod<'a>(
    view: &View<'a>,
    claim: &ObjectKey,
    volume: &Volume,
) -> Option<&'a SmolStr> {
    let memory = &view.state.resize;
    view.depend_on(Topic::Pods(claim.clone()));
    if !memory.marks(claim).in_use || is_detached(view, volume) {
        return None;
    }
    let pods = memory.pods.get(&claim.namespace)?;
    if pods.table.coverage != Coverage::Following {
        return None;
    }
    pods.by_claim.get(claim).next()
}

/// Whether the volume must be attached to be used, and is not. Its pods are then only waiting,
/// perhaps for this very expansion.
fn is_detached(view: &View, volume: &Volume) -> bool {
    view.settings.capabilities.publish
        && view.state.cache.attachments.coverage == Coverage::Following
        && !view.attachments(volume.meta.name()).any(|attachment| attachment.attached)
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
    let coverage = pods.table.coverage;
    let deltas = pods.table.apply(event, &state.settings);
    // A pod with no node uses nothing yet.
    let uses = |pod: &Pod| if pod.node.is_some() { pod.index_pairs() } else { Vec::new() };
    for delta in &deltas {
        pods.by_claim.update(delta, uses);
    }
    let mut claims: Vec<_> =
        deltas.iter().flat_map(|delta| delta.sides()).flat_map(Pod::claims).collect();
    if pods.table.coverage != coverage {
        let marked = state.resize.marks.keys();
        claims.extend(marked.filter(|claim| claim.namespace == *namespace).cloned());
    }
    for claim in claims {
        state.notify(&Topic::Pods(claim));
    }
}
