//! Watches and writes the native objects, on requests that take no slot from operations.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use chandler_crds::DRIVER_LABEL;
use chandler_crds::quantity::from_bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::templates::Templates;
use crate::base::config::Retry;
use crate::base::names::USUAL_MAXIMUM;
use crate::cache::settings::Settings;
use crate::cache::{Awaited, Figures, MetadataOnly, Published};
use crate::clients::cluster::{
    Api, ApiError, ErrorKind, Need, ObjectKey, Patch, Query, Resource, Watch,
};
use crate::clients::election::Term;
use crate::engine::Context;
use crate::model::capacity::TrackerWakeups;
use crate::model::capacity::publishing::objects::{ObjectWrite, Task};
use crate::model::capacity::publishing::rows;

pub const MANAGED_BY_LABEL: &str = "csi.storage.k8s.io/managed-by";
/// The Go provisioner's value, so that each of us adopts the other's objects.
const MANAGER: &str = "external-provisioner";
const MAX_WRITING: usize = 16;
/// The least gap between two writes of one object: each makes the scheduler retry waiting pods.
const WRITE_GAP: Duration = Duration::from_millis(250);
/// How long the watch may take to show a write. A create that is repeated makes a duplicate.
const SEEN_TIMEOUT: Duration = Duration::from_secs(10);
pub const RETRY: Retry = Retry { start: Duration::from_millis(500), max: Duration::from_secs(30) };

struct Publisher<'a> {
    context: &'a Context,
    api: Api,
    namespace: &'a str,
    manager: String,
}

pub async fn run(context: &Context, term: &Term, wakeups: &TrackerWakeups) -> Infallible {
    let settings = &context.settings;
    let (true, Some(config)) = (settings.capabilities.capacity, &settings.config.capacity.publish)
    else {
        return pending().await;
    };
    let publisher = Publisher {
        context,
        api: context.api.background().limited(config.rate_limit).during(term),
        namespace: &config.namespace,
        manager: manager(settings.node.as_ref().map(|local| local.name.as_str())),
    };
    let query = objects_of(settings, &config.namespace, &publisher.manager);
    let mut watch = Watch::new(&context.api, query, Need::Required);
    let follow = watch.run(|event| {
        context.with_tracker(|tracker| tracker.object_event(event));
    });
    let templates = Templates {
        context,
        api: &publisher.api,
        namespace: &config.namespace,
        changes: &wakeups.templates,
    };
    tokio::join!(biased; follow, publisher.run(wakeups), templates.run()).0
}

/// Selects this driver's objects that have this `managed-by` label.
pub fn objects_of(settings: &Settings, namespace: &str, manager: &str) -> Query {
    Query {
        namespace: namespace.into(),
        labels: Some(format!("{DRIVER_LABEL}={},{MANAGED_BY_LABEL}={manager}", settings.driver)),
        ..Query::all(Resource::CAPACITIES)
    }
}

impl Publisher<'_> {
    async fn run(&self, wakeups: &TrackerWakeups) -> Infallible {
        let mut running = FuturesUnordered::new();
        loop {
            self.context.with_tracker(|tracker| {
                while tracker.objects.writing < MAX_WRITING
                    && let Some((task, write)) = tracker.next_write()
                {
                    running.push(self.carry_out(task, write, wakeups));
                }
            });
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                () = wakeups.objects.notified() => {}
            }
        }
    }

    /// Writes, and keeps the task busy until the watch shows the result and a pause has passed.
    async fn carry_out(&self, task: Task, write: ObjectWrite, wakeups: &TrackerWakeups) {
        let (verb, result) = self.send(&write).await;
        self.context.metrics.capacity.count_write(verb, result.is_ok());
        let failures = self.context.with_tracker(|t| t.objects.written(&task, result.is_ok()));
        wakeups.objects.notify_one();
        match result {
            Ok((key, awaited)) => {
                tokio::join!(biased; self.until_seen(&key, awaited), sleep(WRITE_GAP));
            }
            Err(error) => {
                // A missing right fails thousands of writes, so only the first is a warning.
                let is_first = self.context.with_tracker(|t| t.objects.failing_tasks()) == Some(1);
                let is_race = matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict);
                match is_first && !(is_race && failures == Some(1)) {
                    true => warn!("{error}"),
                    false => debug!("{error}"),
                }
                sleep(RETRY.gap(failures.unwrap_or(1))).await;
            }
        }
        self.context.with_tracker(|tracker| tracker.objects.release(task));
    }

    async fn until_seen(&self, key: &ObjectKey, awaited: Awaited) {
        let seen = self.context.with_tracker(|tracker| tracker.objects.when_seen(key, awaited));
        if let Some(seen) = seen.flatten()
            && timeout(SEEN_TIMEOUT, seen).await.is_err()
        {
            self.context.with_tracker(|tracker| tracker.objects.stop_waiting(key));
        }
    }

    /// Returns the verb, and the object with what shows the write.
    async fn send(
        &self,
        write: &ObjectWrite,
    ) -> (&'static str, Result<(ObjectKey, Awaited), ApiError>) {
        let (api, settings) = (&self.api, &*self.context.settings);
        let written = |MetadataOnly { metadata }| {
            (
                ObjectKey::new(metadata.namespace.clone(), metadata.name.clone()),
                Awaited::Version(metadata.version()),
            )
        };
        match write {
            ObjectWrite::Create { class, labels, figures } => {
                let mut object = json!({
                    "apiVersion": Resource::CAPACITIES.api_version,
                    "kind": Resource::CAPACITIES.kind,
                    "metadata": {
                        "generateName": "csisc-",
                        "labels": { DRIVER_LABEL: settings.driver, MANAGED_BY_LABEL: self.manager },
                        "ownerReferences": Vec::from_iter(&settings.capacity_owner),
                    },
                    "storageClassName": class,
                    "nodeTopology": rows::selector(labels),
                });
                set_figures(&mut object, figures);
                (
                    "create",
                    api.create(Resource::CAPACITIES, self.namespace, &object).await.map(written),
                )
            }
            ObjectWrite::Update(object, figures) => {
                let patch = Patch::Strategic(update(settings, object, figures));
                (
                    "patch",
                    api.patch(Resource::CAPACITIES, object.meta.key(), &patch).await.map(written),
                )
            }
            ObjectWrite::Delete(object) => {
                let result = api.delete(Resource::CAPACITIES, &object.meta.id, None).await;
                ("delete", result.map(|()| (object.meta.key().clone(), Awaited::Deletion)))
            }
        }
    }
}

fn set_figures(object: &mut Value, figures: &Figures) {
    object["capacity"] = json!(figures.capacity.map(from_bytes));
    object["maximumVolumeSize"] = json!(figures.maximum.map(from_bytes));
    if let Some(usual) = figures.usual_maximum {
        let text = usual.map_or_else(|| "none".to_owned(), |bytes| from_bytes(bytes).0);
        object["metadata"]["annotations"][USUAL_MAXIMUM] = text.into();
    }
}

fn update(settings: &Settings, object: &Published, figures: &Figures) -> Value {
    let mut patch = json!({ "metadata": {
        "uid": object.meta.id.uid,
        "annotations": { USUAL_MAXIMUM: null },
    }});
    set_figures(&mut patch, figures);
    if let Some(owner) = &settings.capacity_owner {
        // An object may have only one controller, so ours takes the place of the last.
        let former = object.controller.iter().filter(|uid| **uid != owner.uid);
        let removal = former.map(|uid| json!({ "$patch": "delete", "uid": uid }));
        patch["metadata"]["ownerReferences"] = removal.chain([json!(owner)]).collect();
    }
    patch
}

/// The `managed-by` label, shortened exactly as the Go provisioner shortens it.
fn manager(node: Option<&str>) -> String {
    const MAX_LABEL: usize = 63;
    let hash = |text: &str| {
        text.bytes()
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    };
    let Some(node) = node else { return MANAGER.to_owned() };
    let whole = format!("{MANAGER}-{node}");
    if whole.len() <= MAX_LABEL {
        return whole;
    }
    let tail = format!("-{:08x}-{node}", hash(MANAGER));
    match MANAGER.get(..MAX_LABEL.saturating_sub(tail.len())) {
        Some(head) if !head.is_empty() => format!("{head}{tail}"),
        _ => format!("{MANAGER}-{:08x}", hash(&whole)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_node_name_is_shortened_as_the_go_provisioner_does() {
        let of = |length| manager(Some(&"n".repeat(length)));
        assert_eq!(manager(None), "external-provisioner");
        assert_eq!(of(42), format!("external-provisioner-{}", "n".repeat(42)));
        assert_eq!(of(43), format!("external-p-53f40b57-{}", "n".repeat(43)));
        assert_eq!(of(52), format!("e-53f40b57-{}", "n".repeat(52)));
        assert_eq!(of(53), "external-provisioner-698d23b8");
    }
}
