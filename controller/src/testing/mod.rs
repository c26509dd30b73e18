//! Builds a [`State`] from JSON, so that decisions can be tested with no cluster.

mod layers;
pub mod protobuf;
mod simulation;

use std::sync::Arc;

use chandler_crds::{Phase, Reason};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::base::config::Config;
use crate::base::in_tree::InTreePlugin;
use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::cache::{Cached, Class, CsiNode, Node, Record};
use crate::clients::cluster::{Event, ObjectId, ObjectKey, Resource};
use crate::clients::driver::Capabilities;
use crate::engine::events::Events;
use crate::engine::metrics::Metrics;
use crate::engine::{Halt, Lead, Plan, State, View};
use crate::model::queue::{Item, Key};

pub const DRIVER: &str = "test.csi.chandler.dev";
pub const ATTACHER_FINALIZER: &str = "external-attacher/test-csi-chandler-dev";
pub const GIB: i64 = 1 << 30;

/// The default settings for a driver that can do everything, after `change`.
pub fn settings(change: impl FnOnce(&mut Config, &mut Capabilities)) -> Settings {
    let mut config = Config::default();
    let mut capabilities = Capabilities {
        create_delete: true,
        topology: true,
        publish: true,
        clone: true,
        snapshot: true,
        controller_expand: true,
        modify: true,
        capacity: true,
        ..Capabilities::default()
    };
    change(&mut config, &mut capabilities);
    Settings::new(config, DRIVER.into(), capabilities, Some(Resource::ATTRIBUTES_CLASSES), None)
}

/// The same for the driver that replaces `plugin`.
pub fn migrated_settings(plugin: InTreePlugin) -> Settings {
    let Settings { config, capabilities, attributes_classes, .. } = settings(|_, _| {});
    Settings::new(config, plugin.rules().driver.into(), capabilities, attributes_classes, None)
}

/// A leader's state, fed as its watches would feed it.
pub struct Fixture {
    pub state: State,
    version: u64,
}

impl Fixture {
    /// Has class `fast`, and the nodes `node-a` to `node-c` in the zones `a` to `c`.
    pub fn new(change: impl FnOnce(&mut Config, &mut Capabilities)) -> Self {
        Self::with_settings(settings(change))
    }

    pub fn with_settings(settings: Settings) -> Self {
        let metrics = Metrics::register(&mut Registry::default());
        let mut fixture = Self {
            state: State::new(
                Arc::new(settings),
                None,
                Events::default(),
                metrics,
                crate::runtime::parts::planner,
            ),
            version: 0,
        };
        for part in Part::ALL {
            fixture.begin_term(part, Lead { epoch: 1, takeover: None });
        }
        fixture.put::<Class>(class(json!({})));
        for zone in ["a", "b", "c"] {
            fixture.add_node(zone);
        }
        fixture
    }

    pub fn begin_term(&mut self, part: Part, lead: Lead) {
        crate::runtime::lead::begin_term(&mut self.state, part, lead);
    }

    pub fn ingest<R: Cached>(&mut self, event: Event<R::Wire>) {
        crate::runtime::triggers::ingest::<R>(&mut self.state, event);
    }

    pub fn add_node(&mut self, zone: &str) {
        let name = format!("node-{zone}");
        let driver =
            json!({ "name": DRIVER, "nodeID": format!("id-{zone}"), "topologyKeys": ["zone"] });
        self.put::<Node>(json!({ "metadata": { "name": name, "labels": { "zone": zone } } }));
        self.put::<CsiNode>(
            json!({ "metadata": { "name": name }, "spec": { "drivers": [driver] } }),
        );
    }

    pub fn put<R: Cached>(&mut self, object: Value) -> &mut Self {
        let wire = self.wire::<R>(object);
        self.ingest::<R>(Event::Put(wire));
        self
    }

    pub fn delete<R: Cached>(&mut self, object: Value) -> &mut Self {
        let wire = self.wire::<R>(object);
        self.ingest::<R>(Event::Deleted(wire));
        self
    }

    pub fn record<R: Record>(&mut self, object: Value) -> R {
        R::fold(self.wire::<R>(object), &self.state.settings)
    }

    pub fn wire<R: Record>(&mut self, mut object: Value) -> R::Wire {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        protobuf::read(R::RESOURCE, &object)
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.state)
    }

    /// Where the queue has the operation.
    pub fn standing(&self, key: &Key) -> Option<(Phase, Reason)> {
        self.state.queue.get(key).map(|item: &Item| (item.phase(), item.reason().0))
    }
}

impl Default for Fixture {
    fn default() -> Self {
        Self::new(|_, _| {})
    }
}

/// A plan in a few words: `idle`, `Reason: message`, or what `step` says.
pub fn summary<S>(plan: Plan<S>, step: impl FnOnce(S) -> String) -> String {
    match plan {
        Ok(work) => step(work.step),
        Err(Halt::Idle) => "idle".to_owned(),
        Err(Halt::Wait { problem, .. }) => format!("{}: {}", problem.reason, problem.message),
    }
}

#[track_caller]
pub fn assert_starts(summary: &str, expected: &str) {
    assert!(summary.starts_with(expected), "{summary:?} does not start with {expected:?}");
}

pub fn merged(mut base: Value, change: Value) -> Value {
    json_patch::merge(&mut base, &change);
    base
}

/// Sinks that nobody reads.
pub fn sinks() -> chandler_crds::Sinks {
    crate::Outbox::for_hub().sinks()
}

pub fn claim_id() -> ObjectId {
    ObjectId { key: ObjectKey::new("ns", "data-web-0"), uid: "1".into() }
}

pub fn class(change: Value) -> Value {
    merged(json!({ "metadata": { "name": "fast" }, "provisioner": DRIVER }), change)
}

/// The claim of [`claim_id`], unbound and handed to the driver.
pub fn claim(change: Value) -> Value {
    let annotations = json!({ "volume.kubernetes.io/storage-provisioner": DRIVER });
    let claim = json!({
        "metadata": merged(json!(claim_id()), json!({ "annotations": annotations })),
        "spec": { "storageClassName": "fast", "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } },
    });
    merged(claim, change)
}

pub fn bound_claim(change: Value) -> Value {
    merged(
        claim(
            json!({ "spec": { "volumeName": "pvc-1" }, "status": { "phase": "Bound", "capacity": { "storage": "1Gi" } } }),
        ),
        change,
    )
}

/// The PV of [`bound_claim`].
pub fn volume(change: Value) -> Value {
    let volume = json!({
        "metadata": { "name": "pvc-1", "uid": "2", "finalizers": [crate::base::names::VOLUME_FINALIZER] },
        "spec": {
            "capacity": { "storage": "1Gi" },
            "accessModes": ["ReadWriteOnce"],
            "claimRef": claim_id(),
            "storageClassName": "fast",
            "persistentVolumeReclaimPolicy": "Delete",
            "csi": { "driver": DRIVER, "volumeHandle": "vol-1" },
        },
        "status": { "phase": "Bound" },
    });
    merged(volume, change)
}

/// The same with an in-tree source.
pub fn in_tree_volume(plugin: InTreePlugin, source: Value) -> Value {
    volume(json!({ "spec": { "csi": null, plugin.source_field(): source } }))
}

/// The attachment `va`, of [`volume`] to `node-a`.
pub fn attachment(change: Value) -> Value {
    let spec = json!({ "attacher": DRIVER, "nodeName": "node-a", "source": { "persistentVolumeName": "pvc-1" } });
    merged(json!({ "metadata": { "name": "va", "uid": "3" }, "spec": spec }), change)
}

pub fn terminating(object: Value) -> Value {
    merged(object, json!({ "metadata": { "deletionTimestamp": "2026-01-01T00:00:00Z" } }))
}

/// Property tests run the same cases every time.
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
