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

use crate::cache::{Coverage, Kind, Pod, Volume};
use crate::clients::cluster::{Event, Need, ObjectKey, Query, Resource, Watch};
use crate::engine::{Context, State, View};
use crate::model::queue::Topic;

/// A pod that keeps the claim's expansion from being tried again. In any doubt there is none: the
/// driver is then asked with back-off, and it knows best.
pub(super) fn blocking_pod<'a>(
    view: &View<'a>,
    claim: &ObjectKey,
    volume: &Volume,
) -> Option<&'a SmolStr> {
    let pods = view.live_pods(claim)?;
    if !view.last_resize_calls(claim).in_use || is_detached(view, volume) {
        return None;
    }
    if pods.table.coverage != Coverage::Following {
        return None;
    }
    pods.by_claim.get(claim).next()
}

/// Whether the volume must be attached to be used, and is not. Its pods are then only waiting,
/// perhaps for this very expansion.
fn is_detached(view: &View, volume: &Volume) -> bool {
    view.settings.capabilities.publish
        && view.coverage(Kind::Attachment) == Coverage::Following
        && !view.attachments(volume.meta.name()).any(|attachment| attachment.attached)
}

/// Starts and stops the namespaces' watches as expansions are refused as in use, and go on.
pub async fn run_pod_watches(context: &Context) -> Infallible {
    if !context.settings.config.resizer.handle_volume_inuse_error {
        return std::future::pending().await;
    }
    let changed = context.with(|state| state.resizer.in_use_changed.clone());
    let mut watches = FuturesUnordered::new();
    let mut handles = BTreeMap::<SmolStr, AbortHandle>::new();
    loop {
        let wanted = context.with(|state| {
            let refused = state.resizer.last_calls.iter().filter(|(_, calls)| calls.in_use);
            let wanted: BTreeSet<_> = refused.map(|(claim, _)| claim.namespace.clone()).collect();
            state.resizer.pods.retain(|namespace, _| wanted.contains(namespace));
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
            () = changed.notified() => {}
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
    let pods = state.resizer.pods.entry(namespace.clone()).or_default();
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
        let refused = state.resizer.last_calls.keys();
        claims.extend(refused.filter(|claim| claim.namespace == *namespace).cloned());
    }
    for claim in claims {
        state.notify(&Topic::Pods(claim));
    }
}
