//! Keeps one CSIStorageCapacity for cluster-autoscaler's simulated nodes, for each class that asks.
//!
//! Every per-node instance does this. They agree on the object's name, so there is only one.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use chandler_crds::{DRIVER_LABEL, quantity};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use smol_str::{SmolStr, format_smolstr};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, warn};

use super::publish::{MANAGED_BY_LABEL, RETRY, objects_of};
use crate::base::digest;
use crate::cache::{Class, Figures, Owner, Published, Record, Table};
use crate::clients::cluster::{
    Api, ApiError, ErrorKind, Event, Need, ObjectId, ObjectKey, Patch, Resource, Watch,
};
use crate::engine::Context;
use crate::engine::events::{EventReason, Notice};
use crate::model::queue::Now;

const TEMPLATE_NODE_LABEL: &str = "cluster-autoscaler.kubernetes.io/template-node";
/// Not the Go provisioner's value, under which it would delete an object that matches no segment.
pub const MANAGER: &str = "chandler-template";
/// A per-node instance waits up to this long, and then mostly finds that another has acted.
const MAX_JITTER_MILLIS: u64 = 3000;

pub struct Templates<'a> {
    pub context: &'a Context,
    pub api: &'a Api,
    pub namespace: &'a str,
    /// Signals a change of a class or of an object.
    pub changes: &'a Notify,
}

#[derive(Debug, PartialEq)]
struct Template {
    class: ObjectId,
    bytes: i64,
}

/// What the classes ask for.
#[derive(Default)]
struct Wanted {
    /// By the name of their object.
    templates: BTreeMap<SmolStr, Template>,
    warnings: BTreeSet<Notice>,
}

#[derive(Default)]
struct Found {
    table: Table<Published>,
    is_listed: bool,
}

impl Wanted {
    fn add(&mut self, class: &Class) {
        let (Some(text), id) = (&class.template_capacity, &class.meta.id) else { return };
        match quantity::parse(text) {
            Ok(bytes) if bytes > 0 => {
                let hash = digest::of(&[&id.key.name, &id.uid.to_string()]) as u64;
                let template = Template { class: id.clone(), bytes };
                self.templates.insert(format_smolstr!("{MANAGER}-{hash:016x}"), template);
            }
            _ => {
                let message = format!(
                    "the annotation chandler.dev/template-capacity is {:?}, which is not a quantity \
                     above zero such as 500Gi, so no capacity is published for new nodes",
                    chandler_crds::text::sanitize(text, 64)
                );
                self.warnings.insert(EventReason::InvalidTemplateCapacity.on_class(id, message));
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.templates.is_empty() && self.warnings.is_empty()
    }

    /// The names of the objects that are missing, wrong or not wanted, each with its class.
    fn differences(&self, found: &Table<Published>) -> BTreeMap<SmolStr, SmolStr> {
        let wanted = self.templates.iter();
        let mut names: BTreeMap<_, _> = wanted
            .map(|(name, template)| (name.clone(), template.class.key.name.clone()))
            .collect();
        for object in found.iter().filter(|object| object.meta.name().starts_with(MANAGER)) {
            let Figures { capacity, maximum, .. } = object.figures;
            match self.templates.get(object.meta.name()) {
                Some(template) if (capacity, maximum) == (Some(template.bytes), None) => {
                    names.remove(object.meta.name());
                }
                Some(_) => {}
                None => drop(names.insert(object.meta.name().clone(), object.class.clone())),
            }
        }
        names
    }
}

impl Templates<'_> {
    /// Lists once, for what an earlier leader left, and then watches only while a class asks.
    pub async fn run(&self) -> Infallible {
        loop {
            let found = Mutex::new(Found::default());
            let query = objects_of(&self.context.settings, self.namespace, MANAGER);
            let mut watch = Watch::new(&self.context.api, query, Need::Required);
            let follow = watch.run(|event| {
                let mut found = found.lock();
                match event {
                    Event::Listing => found.is_listed = false,
                    Event::Following => found.is_listed = true,
                    _ => {}
                }
                found.table.apply(event, &self.context.settings);
                self.changes.notify_one();
            });
            tokio::select! {
                biased;
                never = follow => return never,
                () = self.reconcile(&found) => {}
            }
            while self.wanted().is_empty() {
                self.changes.notified().await;
            }
        }
    }

    fn wanted(&self) -> Wanted {
        let mut wanted = Wanted::default();
        self.context.with_tracker(|tracker| {
            let classes = tracker.classes.values().filter(|class| tracker.is_published(class));
            classes.for_each(|class| wanted.add(class));
        });
        wanted
    }

    /// Returns when nothing is wanted and nothing is left.
    async fn reconcile(&self, found: &Mutex<Found>) {
        let settings = &self.context.settings;
        let (mut warned, mut reminder, mut rounds) = (BTreeSet::new(), Instant::now(), 0u32);
        loop {
            if settings.node.is_some() {
                sleep(Duration::from_millis(fastrand::u64(..MAX_JITTER_MILLIS))).await;
            }
            let wanted = self.wanted();
            if reminder <= Instant::now() {
                reminder = Now::read().plus(settings.event_refresh).instant;
                warned.clear();
            }
            let news = wanted.warnings.difference(&warned);
            news.for_each(|notice| self.context.events.write(notice.clone()));
            warned.clone_from(&wanted.warnings);

            let differences = {
                let found = found.lock();
                found.is_listed.then(|| wanted.differences(&found.table))
            };
            match differences {
                Some(differences) if !differences.is_empty() => {
                    rounds = rounds.saturating_add(1);
                    for (name, class) in &differences {
                        match self.repair(name, class, found).await {
                            // The first failure may be a race with another instance.
                            Err(error) if rounds == 2 => warn!(%class, "{error}"),
                            Err(error) => debug!(%class, "{error}"),
                            Ok(()) => {}
                        }
                    }
                    let _ = timeout(RETRY.gap(rounds), self.changes.notified()).await;
                    sleep(RETRY.start).await;
                }
                Some(_) if wanted.is_empty() => return,
                _ => {
                    rounds = 0;
                    let _ = timeout_at(reminder, self.changes.notified()).await;
                }
            }
        }
    }

    /// Reads the class live, so that an instance whose cache lags does not undo the others' work.
    async fn repair(
        &self,
        name: &SmolStr,
        class: &SmolStr,
        found: &Mutex<Found>,
    ) -> Result<(), ApiError> {
        let mut wanted = Wanted::default();
        if let Some(wire) = self.api.get(Resource::CLASSES, &ObjectKey::cluster(class)).await? {
            let class = Class::fold(wire, &self.context.settings);
            let is_published = self.context.with_tracker(|tracker| tracker.is_published(&class));
            if class.owner == Owner::Us && is_published == Some(true) {
                wanted.add(&class);
            }
        }
        let key = ObjectKey::new(self.namespace, name.clone());
        let object = found.lock().table.get(&key).cloned();
        let (verb, result) = match (wanted.templates.get(name), object) {
            (Some(template), None) => ("create", self.create(&key, template).await),
            (Some(template), Some(_)) => ("patch", self.update(&key, template).await),
            (None, Some(object)) => {
                ("delete", self.api.delete(Resource::CAPACITIES, &object.meta.id, None).await)
            }
            (None, None) => return Ok(()),
        };
        self.context.metrics.capacity.count_write(verb, result.is_ok());
        result
    }

    async fn create(&self, key: &ObjectKey, template: &Template) -> Result<(), ApiError> {
        let class = &template.class;
        let object = json!({
            "apiVersion": Resource::CAPACITIES.api_version,
            "kind": Resource::CAPACITIES.kind,
            "metadata": {
                "name": key.name,
                "labels": self.labels(),
                // It outlives any one instance, and goes with its class even when none runs.
                "ownerReferences": [{
                    "apiVersion": Resource::CLASSES.api_version,
                    "kind": Resource::CLASSES.kind,
                    "name": class.key.name,
                    "uid": class.uid,
                }],
            },
            "storageClassName": class.key.name,
            "nodeTopology": { "matchLabels": { TEMPLATE_NODE_LABEL: "true" } },
            "capacity": quantity::from_bytes(template.bytes),
        });
        match self.api.create::<IgnoredAny>(Resource::CAPACITIES, self.namespace, &object).await {
            // Another instance was first, or the object has lost its labels.
            Err(error) if error.kind == ErrorKind::AlreadyExists => {
                self.update(key, template).await
            }
            result => result.map(drop),
        }
    }

    /// The name stands for the class's UID, so any object of that name is the right one.
    async fn update(&self, key: &ObjectKey, template: &Template) -> Result<(), ApiError> {
        let patch = Patch::Merge(json!({
            "metadata": { "labels": self.labels() },
            "capacity": quantity::from_bytes(template.bytes),
            "maximumVolumeSize": null,
        }));
        self.api.patch::<IgnoredAny>(Resource::CAPACITIES, key, &patch).await.map(drop)
    }

    fn labels(&self) -> serde_json::Value {
        json!({ DRIVER_LABEL: self.context.settings.driver, MANAGED_BY_LABEL: MANAGER })
    }
}
