//! Faults that, unlike the weather, never end, each with a user who runs into it.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::backend::{DeadNode, ONE_DISK, TWO_DISKS, WRONG_SERVER};
use super::backup::{Backup, Origin, Replicas, copy_journal};
use super::kubernetes::{
    IMMEDIATE, LATE, add_class, delete_node, limit_capacity, register, replace_machine,
};
use super::store::{CLASSES, PODS, SNAPSHOTS};
use super::users::{Claim, a_while, create_pod, take_snapshot};
use super::weather::{happens, pick, up_to};
use super::world::{NODES, Shared, World};

pub const MISTYPED: &str = "mistyped";
/// In GiB: more than the backend makes, and less than a zone holds.
pub const TOO_LARGE: u8 = 5;
/// How long a story waits for the controller, in bad weather, before it goes on regardless.
const CUE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardship {
    DeadNode,
    /// A class names a server that never answers, and may be replaced.
    MistypedClass,
    RefusedRequest,
    /// Machines are replaced, and may get each other's IDs.
    NodeIds,
    Restore,
    CopiedJournal,
    /// Zones are finite, and pods compete for them.
    Capacity,
}

impl Hardship {
    const ALL: [Self; 7] = [
        Self::DeadNode,
        Self::MistypedClass,
        Self::RefusedRequest,
        Self::NodeIds,
        Self::Restore,
        Self::CopiedJournal,
        Self::Capacity,
    ];

    /// Of twelve seeds in a row, one has each hardship, two have three, and three have none.
    pub fn of_seed(seed: u64) -> Vec<Self> {
        let mut all = Self::ALL;
        fastrand::Rng::with_seed(seed).shuffle(&mut all);
        match seed % 12 {
            one @ 0..7 => vec![Self::ALL[one as usize]],
            7 | 8 => all[..3].to_vec(),
            _ => Vec::new(),
        }
    }

    pub async fn play(self, world: &Shared) {
        match self {
            Self::DeadNode => dead_node(world).await,
            Self::MistypedClass => mistyped_class(world).await,
            Self::RefusedRequest => refused_request(world).await,
            Self::NodeIds => node_ids(world).await,
            Self::Restore => restore(world).await,
            Self::CopiedJournal => copied_journal(world).await,
            Self::Capacity => {
                limit_capacity(&mut world.lock(), pick(&[ONE_DISK, TWO_DISKS]));
                futures::future::join_all((0..4).map(|n| pod(world, format!("pod-{n}")))).await;
            }
        }
    }
}

/// The Node's deletion, the driver's noticing and the user's reaction come in any order.
async fn dead_node(world: &Shared) {
    let name = pick(&NODES);
    a_while(world).await;
    let claim = Claim::create(world, "on-dead-node", LATE, None);
    claim.reschedule(Some(name));
    a_moment().await;
    world.lock().log(format_args!("node {name} dies"));
    world.lock().backend.kill_node(name);
    let mut acts = [0, 1, 2];
    fastrand::shuffle(&mut acts);
    for act in acts {
        a_while(world).await;
        match act {
            0 => delete_node(&mut world.lock(), name),
            1 => world.lock().backend.dead_node = Some(DeadNode { name, is_noticed: happens(70) }),
            _ if happens(40) => claim.reschedule(None),
            _ if happens(20) => claim.delete(),
            _ => {}
        }
    }
}

pub fn add_mistyped_class(world: &mut World) {
    add_class(world, MISTYPED, "Immediate", "Delete", json!({ WRONG_SERVER: "true" }));
}

pub fn mend_class(world: &mut World) {
    world.remove("admin", CLASSES, MISTYPED);
    add_class(world, MISTYPED, "Immediate", "Delete", json!({}));
}

async fn mistyped_class(world: &Shared) {
    add_mistyped_class(&mut world.lock());
    a_while(world).await;
    let claim = Claim::create(world, "on-mistyped", MISTYPED, None);
    world.wait_for(CUE, || claim.has_entry()).await;
    a_while(world).await;
    if happens(80) {
        mend_class(&mut world.lock());
        world.lock().reports.changed.insert(claim.volume.clone());
    }
    a_while(world).await;
    if happens(30) {
        claim.delete();
    }
}

async fn refused_request(world: &Shared) {
    a_while(world).await;
    let source = happens(50).then(|| take_snapshot(&mut world.lock(), "refused-source"));
    let claim = Claim::of_size(world, "refused", pick(&[IMMEDIATE, LATE, LATE]), TOO_LARGE, source);
    world.wait_for(CUE, || claim.has_entry()).await;
    a_while(world).await;
    if happens(70) {
        claim.delete();
    }
    world.lock().remove("user", SNAPSHOTS, "refused-source");
}

async fn node_ids(world: &Shared) {
    let claim = Claim::create(world, "shared", IMMEDIATE, None);
    world.wait_for(CUE, || claim.is_bound()).await;
    for _ in 0..10 {
        let node = pick(&NODES);
        match fastrand::u8(..4) {
            0 | 1 => claim.attach(node),
            2 => claim.detach_from(node),
            _ => {
                replace_machine(&mut world.lock(), node, happens(70));
                a_moment().await;
                register(&mut world.lock(), node);
            }
        }
        a_moment().await;
    }
    a_while(world).await;
    claim.detach_from(pick(&NODES));
}

/// The backup often falls into a create, and the claim often moves before it or after it.
async fn restore(world: &Shared) {
    world.lock().backend.ids_are_names = happens(50);
    a_while(world).await;
    let claim = Claim::create(world, "restored", LATE, None);
    let may_move = async || {
        if happens(50) {
            claim.reschedule(Some(pick(&NODES)));
            a_moment().await;
        }
    };
    if happens(70) {
        world.wait_for(CUE, || claim.has_entry()).await;
    }
    may_move().await;
    let backup = Backup::take(&mut world.lock());
    may_move().await;
    world.wait_for(CUE, || claim.is_bound()).await;
    a_while(world).await;
    backup.restore(world, pick(&[Replicas::Restarted, Replicas::LeftRunning])).await;
    Claim::create(world, "after-restore", IMMEDIATE, None);
    world.wait_for(CUE, || claim.has_entry() || claim.is_bound()).await;
    may_move().await;
    if happens(30) {
        claim.delete();
    }
}

async fn copied_journal(world: &Shared) {
    if happens(50) {
        a_while(world).await;
    }
    copy_journal(&mut world.lock(), pick(&[Origin::OtherCluster, Origin::Unknown]), happens(25));
    sleep(CUE).await;
}

/// The life of a pod with one or two claims.
async fn pod(world: &Shared, name: String) {
    if happens(50) {
        a_while(world).await;
    }
    let sizes = [fastrand::u8(1..=4), fastrand::u8(1..=4)];
    let claims = create_pod(world, &name, &sizes[..pick(&[1, 2, 2])]);
    if happens(40) {
        a_while(world).await;
        world.lock().remove("user", PODS, &name);
        claims.iter().for_each(Claim::delete);
    }
}

/// Often less than an operation takes.
async fn a_moment() {
    sleep(up_to(Duration::from_millis(pick(&[20, 150, 2000])))).await;
}
