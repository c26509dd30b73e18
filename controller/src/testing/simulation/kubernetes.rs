//! The cluster's fixtures, its nodes, and the simulated kube-controller-manager.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backend::LOCAL;
use super::store::{CLAIMS, CLASSES, CSI_NODES, Object, VOLUME_PROTECTION, VOLUMES};
use super::weather::{pick, up_to};
use super::world::{DRIVER, NAMESPACE, NODES, Shared, World, ZONE_KEY, volume_name};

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
        add_class(world, name, binding, policy, parameters);
    }
    world.add("admin", "namespaces", json!({ "metadata": { "name": NAMESPACE } }));
    let metadata = json!({ "name": "credentials", "namespace": NAMESPACE });
    world.add("admin", "secrets", json!({ "metadata": metadata, "data": { "key": "c2VjcmV0" } }));
    for name in NODES {
        let node = json!({ "metadata": { "name": name, "labels": { ZONE_KEY: name } } });
        world.add("admin", "nodes", node);
        world.backend.machines.push((format!("id-{name}"), name));
        register(world, name);
    }
}

pub fn add_class(world: &mut World, name: &str, binding: &str, policy: &str, parameters: Value) {
    let class = json!({
        "metadata": { "name": name },
        "provisioner": DRIVER,
        "volumeBindingMode": binding,
        "reclaimPolicy": policy,
        "parameters": parameters,
    });
    world.add("admin", CLASSES, class);
}

/// Makes the zones finite, and turns admission on. It must come before the replicas start.
pub fn limit_capacity(world: &mut World, disks: &'static [i64]) {
    world.backend.disks = Some(disks);
    let driver = json!({ "metadata": { "name": DRIVER }, "spec": { "storageCapacity": true } });
    world.add("admin", "csidrivers", driver);
}

/// Writes a node's newest ID to its CSINode, as its kubelet does.
pub fn register(world: &mut World, node: &str) {
    let machine = world.backend.machines.iter().rfind(|(_, owner)| *owner == node);
    let Some((id, _)) = machine.cloned() else { return };
    let driver = json!({ "name": DRIVER, "nodeID": id, "topologyKeys": [ZONE_KEY] });
    let csi_node = json!({ "metadata": { "name": node }, "spec": { "drivers": [driver] } });
    world.log(format_args!("kubelet: {node} is {id}"));
    world.edit("kubelet", CSI_NODES, node, &csi_node);
    world.add("kubelet", CSI_NODES, csi_node);
}

/// Takes the driver off a node, which changes the zones that any pending claim would ask for.
fn unregister(world: &mut World, node: &str) {
    world.remove("kubelet", CSI_NODES, node);
    let machines = world.backend.machines.iter().filter(|(_, owner)| *owner == node);
    world.reports.former_ids.extend(machines.map(|(id, _)| id.clone()));
    let claims = world.store.all(CLAIMS);
    world.reports.changed.extend(claims.iter().map(|claim| volume_name(claim)));
}

/// Gives a node one more ID. Its machine stays, and still answers to the old ones.
pub fn add_node_id(world: &mut World, node: &'static str) {
    if !world.backend.is_dead(node) {
        unregister(world, node);
        world.backend.machines.push((new_node_id(), node));
        register(world, node);
    }
}

/// Gives a node a new machine, which is yet to register. IDs are addresses: it gets one that
/// another machine has left, if `reuses_id` and there is one.
pub fn replace_machine(world: &mut World, node: &'static str, reuses_id: bool) {
    if !world.backend.is_dead(node) {
        unregister(world, node);
        let backend = &mut world.backend;
        let id = backend.free_ids.pop_if(|_| reuses_id).unwrap_or_else(new_node_id);
        let old_ids = backend.remove_machine(node);
        backend.free_ids.extend(old_ids);
        backend.machines.push((id, node));
    }
}

fn new_node_id() -> String {
    format!("id-{:08x}", fastrand::u32(..))
}

pub fn delete_node(world: &mut World, node: &str) {
    world.remove("admin", "nodes", node);
    unregister(world, node);
}

/// Follows each change after a lag of its own.
pub async fn run(world: Shared) -> Infallible {
    let changed = world.lock().changed.clone();
    loop {
        changed.notified().await;
        sleep(up_to(Duration::from_millis(pick(&[20, 20, 200, 2000])))).await;
        let world = &mut *world.lock();
        world.store.all(VOLUMES).iter().for_each(|pv| bind_or_release(world, pv));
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
