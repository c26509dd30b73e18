//! What users and administrators do, at any moment of an operation.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::invariants::attachment_name;
use super::kubernetes::{IMMEDIATE, LATE, RETAINING, add_node_id, bound_to};
use super::store::{ATTACHMENTS, CLAIMS, CONTENTS, Object, PODS, SNAPSHOTS, VOLUMES};
use super::weather::{happens, pick, up_to};
use super::world::{DRIVER, NAMESPACE, NODES, Shared, World, is_retained, volume_name};
use crate::base::names::SELECTED_NODE;

const USER: &str = "user";

/// One claim, and what can be done to it. An act that does not apply at the moment does nothing.
pub struct Claim {
    world: Shared,
    name: String,
    pub volume: String,
}

/// The life of one claim.
pub async fn story(world: Shared, name: String) {
    a_while(&world).await;
    let mut claim = Claim::create(&world, &name, pick(&[IMMEDIATE, LATE, LATE, RETAINING]), None);
    for _ in 0..fastrand::u8(..5) {
        a_while(&world).await;
        match fastrand::u8(..12) {
            0..3 => claim.attach(pick(&NODES)),
            3 => claim.detach(),
            4 | 5 => claim.reschedule(None),
            6 => claim.bind_elsewhere(),
            7 => claim.expand(),
            8 => claim.retain(),
            9 => add_node_id(&mut world.lock(), pick(&NODES)),
            10 => claim.copy().await,
            _ => {
                claim.delete();
                claim.detach();
                if world.lock().store.get(CLAIMS, &name).is_some() {
                    return;
                }
                claim = Claim::create(&world, &name, pick(&[IMMEDIATE, LATE]), None);
            }
        }
    }
    if happens(80) {
        let mut acts: Vec<fn(&Claim)> = vec![Claim::delete, Claim::detach];
        let extras: [fn(&Claim); 2] = [Claim::retain, Claim::delete_volume];
        acts.extend(extras.into_iter().filter(|_| happens(40)));
        fastrand::shuffle(&mut acts);
        for act in acts {
            a_while(&world).await;
            act(&claim);
        }
    }
}

/// Waits for milliseconds or for seconds, so that the next act can fall anywhere in an operation.
/// A crash often ends the wait: what users do while nobody leads is the hardest to recover from.
pub async fn a_while(world: &Shared) {
    let wait = up_to(Duration::from_millis(pick(&[60, 300, 2000, 10_000, 25_000])));
    let crashed = if fastrand::bool() { world.lock().crashed.clone() } else { Arc::default() };
    tokio::time::timeout(wait, crashed.notified()).await.ok();
}

/// Makes a Pending pod with a late claim of each size, in GiB.
pub fn create_pod(world: &Shared, name: &str, sizes: &[u8]) -> Vec<Claim> {
    let names = Vec::from_iter((0..sizes.len()).map(|n| format!("{name}-{n}")));
    let volume = |name| json!({ "name": name, "persistentVolumeClaim": { "claimName": name } });
    let claims = names.iter().zip(sizes);
    let claims =
        claims.map(|(name, &size)| Claim::of_size(world, name, LATE, size, None)).collect();
    let pod = json!({
        "metadata": { "name": name, "namespace": NAMESPACE },
        "spec": { "volumes": Vec::from_iter(names.iter().map(volume)) },
        "status": { "phase": "Pending" },
    });
    world.lock().add(USER, PODS, pod);
    claims
}

impl Claim {
    pub fn create(world: &Shared, name: &str, class: &str, source: Option<Value>) -> Self {
        // A copy has room for a source that has been expanded.
        Self::of_size(world, name, class, if source.is_some() { 2 } else { 1 }, source)
    }

    /// The size is in GiB.
    pub fn of_size(
        world: &Shared,
        name: &str,
        class: &str,
        size: u8,
        source: Option<Value>,
    ) -> Self {
        let annotations = json!({ "volume.kubernetes.io/storage-provisioner": DRIVER });
        let mut claim = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": { "name": name, "namespace": NAMESPACE, "annotations": annotations },
            "spec": {
                "accessModes": ["ReadWriteMany"],
                "volumeMode": "Filesystem",
                "storageClassName": class,
                "resources": { "requests": { "storage": format!("{size}Gi") } },
            },
            "status": { "phase": "Pending" },
        });
        if let Some(source) = source {
            claim["spec"]["dataSource"] = source;
        }
        let volume = volume_name(&world.lock().add(USER, CLAIMS, claim).unwrap());
        Self { world: world.clone(), name: name.to_owned(), volume }
    }

    fn is_pending(&self) -> bool {
        let claim = self.world.lock().store.get(CLAIMS, &self.name);
        claim.is_some_and(|claim| claim.text("/status/phase") == "Pending")
    }

    pub fn pv(&self) -> Option<Arc<Object>> {
        self.world.lock().store.get(VOLUMES, &self.volume)
    }

    pub fn is_bound(&self) -> bool {
        self.pv().is_some_and(|pv| pv.text("/status/phase") == "Bound")
    }

    pub fn has_entry(&self) -> bool {
        self.world.lock().has_entry(&self.volume)
    }

    fn edit(&self, patch: &Value) {
        self.world.lock().edit(USER, CLAIMS, &self.name, patch);
    }

    pub fn delete(&self) {
        self.world.lock().remove(USER, CLAIMS, &self.name);
    }

    pub fn attach(&self, node: &str) {
        if self.is_bound() {
            let source = json!({ "persistentVolumeName": self.volume });
            let attachment = json!({
                "metadata": { "name": attachment_name(&self.volume, node) },
                "spec": { "attacher": DRIVER, "nodeName": node, "source": source },
                "status": { "attached": false },
            });
            self.world.lock().add(USER, ATTACHMENTS, attachment);
        }
    }

    pub fn detach(&self) {
        NODES.into_iter().for_each(|node| self.detach_from(node));
    }

    pub fn detach_from(&self, node: &str) {
        self.world.lock().remove(USER, ATTACHMENTS, &attachment_name(&self.volume, node));
    }

    pub fn expand(&self) {
        if self.is_bound() {
            self.edit(&json!({ "spec": { "resources": { "requests": { "storage": "2Gi" } } } }));
        }
    }

    /// With no node, the scheduler picks one.
    pub fn reschedule(&self, node: Option<&str>) {
        if self.is_pending() {
            self.edit(&json!({ "metadata": { "annotations": { SELECTED_NODE: node } } }));
        }
    }

    fn bind_elsewhere(&self) {
        if self.is_pending() {
            self.edit(&bound_to("static", "1Gi"));
        }
    }

    /// An administrator's rescue, which must beat any cache.
    pub fn retain(&self) {
        if self.pv().is_some_and(|pv| !self.world.lock().condemned.contains(pv.uid())) {
            let patch = json!({ "spec": { "persistentVolumeReclaimPolicy": "Retain" } });
            self.world.lock().edit("admin", VOLUMES, &self.volume, &patch);
        }
    }

    pub fn delete_volume(&self) {
        if self.pv().is_some_and(|pv| self.is_bound() || is_retained(&pv) && !self.is_pending()) {
            self.world.lock().remove("admin", VOLUMES, &self.volume);
        }
    }

    /// Clones the claim or restores a snapshot of it, then deletes the copy and the snapshot.
    async fn copy(&self) {
        let name = format!("{}-copy-{}", self.name, self.world.lock().store.version);
        let source = match fastrand::bool() {
            true => json!({ "kind": "PersistentVolumeClaim", "name": self.name }),
            false => take_snapshot(&mut self.world.lock(), &name),
        };
        let copy = Self::create(&self.world, &name, IMMEDIATE, Some(source));
        a_while(&self.world).await;
        self.world.lock().remove(USER, SNAPSHOTS, &name);
        if fastrand::bool() {
            a_while(&self.world).await;
        }
        copy.delete();
    }
}

/// Returns the data source that names the snapshot.
pub fn take_snapshot(world: &mut World, name: &str) -> Value {
    let snapshot = json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "metadata": { "name": name, "namespace": NAMESPACE },
        "status": { "readyToUse": true, "boundVolumeSnapshotContentName": name, "restoreSize": "1Gi" },
    });
    let snapshot = world.add(USER, SNAPSHOTS, snapshot).unwrap();
    let reference = json!({ "name": name, "namespace": NAMESPACE, "uid": snapshot.uid() });
    let content = json!({
        "metadata": { "name": name },
        "spec": { "driver": DRIVER, "volumeSnapshotRef": reference },
        "status": { "snapshotHandle": snapshot.uid() },
    });
    world.add(USER, CONTENTS, content);
    world.backend.snapshots.insert(snapshot.uid().to_owned());
    json!({ "apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name })
}
