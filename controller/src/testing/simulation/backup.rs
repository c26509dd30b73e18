//! State that comes from a backup: an earlier etcd, or another cluster's journal object.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::time::Duration;

use chandler_crds::DRIVER_LABEL;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::backend::{GIB, Volume};
use super::kubernetes::{IMMEDIATE, delete_node, register};
use super::snapshots::Wishes;
use super::store::{JOURNALS, Store, VOLUMES};
use super::world::{DRIVER, NAMESPACE, NODES, Shared, World, ZONE_KEY, handle};
use crate::base::clock;

/// How long kube-apiserver is down for a restore, at the least.
const DOWNTIME: Duration = Duration::from_secs(15);

/// A snapshot of etcd.
pub struct Backup {
    store: Store,
    retained: BTreeSet<String>,
    volumes_created: u32,
    wishes: Wishes,
}

/// What becomes of the replicas at a restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    Restarted,
    LeftRunning,
}

impl Backup {
    pub fn take(world: &mut World) -> Self {
        world.log("BACKUP");
        let (store, retained) = (world.store.clone(), world.retained.clone());
        let wishes = world.snapshots.wishes.clone();
        Self { store, retained, volumes_created: world.backend.created, wishes }
    }

    /// Takes the cluster back, while the backend stays as it is.
    pub async fn restore(self, world: &Shared, replicas: Replicas) {
        world.lock().log("kube-apiserver stops");
        world.lock().server_stopped.cancel();
        world.delay(DOWNTIME).await;
        // No call of a real driver outlasts a real restore.
        while !world.lock().backend.running.is_empty() {
            sleep(Duration::from_secs(1)).await;
        }
        if replicas == Replicas::Restarted {
            let running = Vec::from_iter(world.lock().replicas.values().filter_map(Weak::upgrade));
            running.iter().for_each(|process| process.kill());
        }
        let world = &mut *world.lock();
        world.log(format_args!("RESTORE, with the replicas {replicas:?}"));
        world.store.restore(self.store);
        world.retained = self.retained;
        world.restores += 1;
        write_off(world, self.volumes_created);
        world.write_off_snapshots(self.wishes);
        world.server_stopped = CancellationToken::new();
        world.disturb(Duration::ZERO);
        for node in NODES {
            match world.backend.is_dead(node) {
                true => delete_node(world, node),
                false => register(world, node),
            }
        }
        world.changed.notify_one();
    }
}

/// Notes the harm that the restore itself has done, for which the controller is not to blame.
fn write_off(world: &mut World, volumes_at_backup: u32) {
    for at in 0..world.backend.volumes.len() {
        let volume = &world.backend.volumes[at];
        let is_orphan = volume.serial >= volumes_at_backup && world.pv_of(volume).is_none();
        // An administrator undoes the attachments that the cluster no longer knows of.
        let strays = world.stray_ids(volume);
        let volume = &mut world.backend.volumes[at];
        volume.is_orphan = is_orphan;
        volume.nodes.retain(|id| !strays.contains(id));
    }
    for pv in world.store.all(VOLUMES) {
        if world.backend.volume(handle(&pv)).is_none() {
            world.deleted_before_restore.insert(handle(&pv).to_owned());
        }
    }
}

/// What a copied journal object says of where it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    OtherCluster,
    /// As an object of an older release, or of a replica that may not read its Namespace.
    Unknown,
}

/// Copies in a journal object of another cluster on the same backend, where the entry's claim has
/// been bound since. Returns the volume's name.
pub fn copy_journal(world: &mut World, origin: Origin, has_discard: bool) -> String {
    let uid = format!("ffffffff-0000-0000-0000-{:012}", world.backend.created);
    let name = format!("pvc-{uid}");
    let volume = world.backend.add(Volume::new(&name, NODES[1], GIB));
    volume.is_in_use_elsewhere = true;
    let mut entry = json!({
        "volumeName": name,
        "opened": format!("{:.6}", clock::now()),
        "claim": { "namespace": NAMESPACE, "name": "elsewhere", "uid": uid },
        "request": { "requiredBytes": GIB, "accessModes": [5], "volumeMode": "Filesystem" },
        "volume": {
            "storageClassName": IMMEDIATE,
            "reclaimPolicy": "Delete",
            "accessModes": ["ReadWriteMany"],
            "claimResourceVersion": "7",
        },
        "topology": { "list": 0, "first": 1 },
    });
    if has_discard {
        // The other cluster discarded an earlier volume that had the same ID.
        entry["discard"] = volume.id.as_str().into();
    }
    let mut journal = json!({
        "metadata": {
            "name": format!("journal-{uid}"),
            "namespace": NAMESPACE,
            "labels": { DRIVER_LABEL: DRIVER },
        },
        "spec": {
            "formatVersion": 1,
            "driver": DRIVER,
            "entries": [entry],
            "topologies": [{ "runs": [{ "keys": [ZONE_KEY], "values": NODES }] }],
        },
    });
    if origin == Origin::OtherCluster {
        journal["metadata"]["annotations"] = json!({ "chandler.dev/cluster": "another-cluster" });
    }
    world.reports.copied.insert(name.clone());
    world.add("backup tool", JOURNALS, journal);
    name
}
