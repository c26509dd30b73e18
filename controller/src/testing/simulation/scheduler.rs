//! The simulated kube-scheduler. Like the real one, it checks each claim alone.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::kubernetes::LATE;
use super::store::{CAPACITIES, CLAIMS, Object, PODS};
use super::weather::{happens, pick, up_to};
use super::world::{NODES, Shared, World};
use crate::base::names::SELECTED_NODE;

pub async fn run(world: Shared) -> Infallible {
    loop {
        sleep(up_to(Duration::from_millis(pick(&[20, 200, 2000])))).await;
        let world = &mut *world.lock();
        // A pod that fits nowhere is handed back for ever, so its attempts are spaced out.
        if world.backend.disks.is_some() && happens(70) {
            continue;
        }
        for claim in world.store.all(CLAIMS) {
            // Read again: it may just have been placed with another claim of its pod.
            let claim = world.store.get(CLAIMS, claim.name()).unwrap();
            if claim.text("/spec/storageClassName") == LATE && needs_node(&claim) {
                world.place(&claim);
            }
        }
        // To a watch of Pending pods, one that starts is one that goes.
        for pod in world.store.all(PODS) {
            if !world.claims_of(&pod).iter().any(|claim| is_unbound(claim)) {
                world.remove("scheduler", PODS, pod.name());
            }
        }
    }
}

impl World {
    fn place(&mut self, claim: &Object) {
        let claims = self.claims_placed_with(claim);
        let nodes = Vec::from_iter(NODES.into_iter().filter(|node| {
            self.store.get("nodes", node).is_some()
                && claims.iter().all(|claim| self.passes(claim, node))
        }));
        if nodes.is_empty() {
            return;
        }
        let node = pick(&nodes);
        let patch = json!({ "metadata": { "annotations": { SELECTED_NODE: node } } });
        for claim in claims.iter().filter(|claim| needs_node(claim)) {
            self.edit("scheduler", CLAIMS, claim.name(), &patch);
        }
    }

    fn passes(&self, claim: &Object, node: &str) -> bool {
        if !is_unbound(claim) {
            return self.reaches(claim, node);
        }
        if !needs_node(claim) {
            return claim.annotation(SELECTED_NODE) == node;
        }
        let has_room = |object: &Arc<Object>| {
            let most = object.bytes("/maximumVolumeSize").or(object.bytes("/capacity"));
            object.text("/storageClassName") == LATE
                && object.text("/nodeTopology/matchLabels/zone") == node
                && most >= Some(request(claim))
        };
        self.backend.disks.is_none() || self.store.all(CAPACITIES).iter().any(has_room)
    }

    /// Whether a node can use a claim's volume, if it has one.
    pub fn reaches(&self, claim: &Object, node: &str) -> bool {
        self.volume_behind(claim.text("/spec/volumeName")).is_none_or(|volume| volume.zone == node)
    }

    /// The claims of a claim's pod. One with no pod stands for a pod of its own.
    pub fn claims_placed_with(&self, claim: &Object) -> Vec<Arc<Object>> {
        let mut pods = self.store.all(PODS).into_iter().map(|pod| self.claims_of(&pod));
        pods.find(|claims| claims.iter().any(|known| known.name() == claim.name()))
            .unwrap_or_else(|| Vec::from_iter(self.store.get(CLAIMS, claim.name())))
    }

    fn claims_of(&self, pod: &Object) -> Vec<Arc<Object>> {
        let volumes = pod.value["spec"]["volumes"].as_array().unwrap().iter();
        let names = volumes.map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
        names.filter_map(|name| self.store.get(CLAIMS, name.unwrap())).collect()
    }
}

fn needs_node(claim: &Object) -> bool {
    is_unbound(claim) && claim.annotation(SELECTED_NODE).is_empty()
}

pub fn is_unbound(claim: &Object) -> bool {
    claim.text("/spec/volumeName").is_empty()
}

pub fn request(claim: &Object) -> i64 {
    claim.bytes("/spec/resources/requests/storage").unwrap()
}
