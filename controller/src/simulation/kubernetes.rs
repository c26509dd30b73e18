//! The cluster's fixtures, and the simulated kube-controller-manager and scheduler.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backend::LOCAL;
use super::store::{CLAIMS, Object, VOLUME_PROTECTION, VOLUMES};
use super::weather::{pick, up_to};
use super::world::{DRIVER, NAMESPACE, NODES, Shared, World, ZONE_KEY};
use crate::names::SELECTED_NODE;

pub const IMMEDIATE: &str = "immediate";
pub const LATE: &str = "late";
pub const RETAINING: &str = "retaining";

pub fn install(world: &mut World) {
    let secret = json!({
        "csi.storage.k8s.io/secret-name": "credentials",
        "csi.storage.k8s.io/secret-namespace": NAMESPACE,
    });
    let classes = [
        (IMMEDIATE, "Immediate", "Delete", secret),
        (LATE, "WaitForFirstConsumer", "Delete", json!({ LOCAL: "true" })),
        (RETAINING, "Immediate", "Retain", json!({})),
    ];
    for (name, binding, policy, parameters) in classes {
        let class = json!({
            "metadata": { "name": name },
            "provisioner": DRIVER,
            "volumeBindingMode": binding,
            "reclaimPolicy": policy,
            "parameters": parameters,
        });
        world.add("admin", "storageclasses", class);
    }
    let metadata = json!({ "name": "credentials", "namespace": NAMESPACE });
    world.add("admin", "secrets", json!({ "metadata": metadata, "data": { "key": "c2VjcmV0" } }));
    for name in NODES {
        let node = json!({ "metadata": { "name": name, "labels": { ZONE_KEY: name } } });
        world.add("admin", "nodes", node);
        world.add("admin", "csinodes", csi_node(name, 0));
    }
}

pub fn csi_node(name: &str, machine: u64) -> Value {
    let id = format!("{name}#{machine}");
    let driver = json!({ "name": DRIVER, "nodeID": id, "topologyKeys": [ZONE_KEY] });
    json!({ "metadata": { "name": name }, "spec": { "drivers": [driver] } })
}

/// Follows each change after a lag of its own.
pub async fn run(world: Shared) -> Infallible {
    let changed = world.lock().changed.clone();
    loop {
        changed.notified().await;
        sleep(up_to(Duration::from_millis(pick(&[20, 20, 200, 2000])))).await;
        let world = &mut *world.lock();
        world.store.all(CLAIMS).iter().for_each(|claim| schedule(world, claim));
        world.store.all(VOLUMES).iter().for_each(|pv| bind_or_release(world, pv));
    }
}

fn schedule(world: &mut World, claim: &Object) {
    if claim.text("/spec/storageClassName") == LATE
        && claim.text("/spec/volumeName").is_empty()
        && claim.value["metadata"]["annotations"].get(SELECTED_NODE).is_none()
    {
        let patch = json!({ "metadata": { "annotations": { SELECTED_NODE: pick(&NODES) } } });
        world.edit("scheduler", CLAIMS, claim.name(), &patch);
    }
}

fn bind_or_release(world: &mut World, pv: &Object) {
    let claim = world.store.get(CLAIMS, pv.text("/spec/claimRef/name")).filter(|claim| {
        claim.uid() == pv.text("/spec/claimRef/uid")
            && ["", pv.name()].contains(&claim.text("/spec/volumeName"))
    });
    let phase = |phase| json!({ "status": { "phase": phase } });
    match (claim, pv.text("/status/phase")) {
        (Some(claim), "Pending") if !pv.is_terminating() => {
            world.check_binding(pv);
            world.edit("binder", VOLUMES, pv.name(), &phase("Bound"));
            let patch = bound_to(pv.name(), pv.text("/spec/capacity/storage"));
            world.edit("binder", CLAIMS, claim.name(), &patch);
        }
        (None, "Pending" | "Bound") => world.edit("binder", VOLUMES, pv.name(), &phase("Released")),
        (_, "Released") if pv.is_terminating() => {
            let metadata = json!({ "$deleteFromPrimitiveList/finalizers": [VOLUME_PROTECTION] });
            world.edit("protection", VOLUMES, pv.name(), &json!({ "metadata": metadata }));
        }
        _ => {}
    }
}

/// The patch that binds a claim.
pub fn bound_to(volume: &str, size: &str) -> Value {
    json!({
        "spec": { "volumeName": volume },
        "status": { "phase": "Bound", "capacity": { "storage": size } },
    })
}
