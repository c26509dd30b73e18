//! Histories that random weather would take too many seeds to find.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::backend::TWO_DISKS;
use super::kubernetes::{IMMEDIATE, LATE, limit_capacity};
use super::replica::{CrashPoint, Fate};
use super::run::simulate;
use super::store::{CLAIMS, SNAPSHOTS};
use super::users::{Claim, create_pod, take_snapshot};
use super::weather::Weather;
use super::world::{NODES, Shared, World};

/// Longer than any write or call can linger.
const AFTERMATH: Duration = Duration::from_secs(40);

pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(100)).await;
    }
}

/// Plays `story` once for each write that it causes and each fate of that write, with the leader
/// killed at that write. Returns the number of writes.
pub fn crash_at_every_write(story: impl AsyncFn(&Shared) + Sync) -> usize {
    let crashes_at = |writes_before, fate| {
        let outcome = simulate(0, Weather::default, async |world| {
            world.lock().crash_point = Some(CrashPoint { writes_before, fate });
            story(&world).await;
        });
        outcome.assert_sound();
        outcome.crashes > 0
    };
    (0..).take_while(|&write| Fate::ALL.into_iter().all(|fate| crashes_at(write, fate))).count()
}

/// Restores a snapshot, attaches and expands the volume, then deletes everything. A user who
/// `gives_up` skips ahead to that end as soon as the leader has crashed.
async fn life_cycle(world: &Shared, gives_up: bool) {
    let source = take_snapshot(&mut world.lock(), "snapshot");
    let claim = Claim::create(world, "claim", IMMEDIATE, Some(source));
    let may_go_on = || {
        let world = world.lock();
        gives_up && world.crashes > 0 || world.unsettled().is_none()
    };
    until(may_go_on).await;
    claim.attach(NODES[0]);
    claim.expand();
    until(may_go_on).await;
    claim.detach();
    claim.delete();
    world.lock().remove("user", SNAPSHOTS, "snapshot");
}

/// Keeps the data of a bound claim, with no object left to show for it.
async fn rescue(claim: &Claim) {
    until(|| claim.is_bound()).await;
    claim.retain();
    claim.delete();
    claim.delete_volume();
    until(|| claim.pv().is_none()).await;
}

#[test]
fn a_crash_at_any_write_of_a_life_cycle_leaves_nothing_behind() {
    for gives_up in [false, true] {
        let writes = crash_at_every_write(async |world| life_cycle(world, gives_up).await);
        assert!(writes >= 15, "a life cycle of only {writes} writes has skipped something");
    }
}

#[test]
fn a_crash_at_any_write_of_a_trial_loses_and_leaks_nothing() {
    let (fitting, too_large) = ([4, 3], [4, 4]);
    let cases = [(fitting, false), (too_large, false), (fitting, true), (too_large, true)];
    for (sizes, uses_stand_ins) in cases {
        let writes = crash_at_every_write(async |world| {
            limit_capacity(&mut world.lock(), TWO_DISKS);
            // Claims that are older than the process are tried with stand-ins.
            world.lock().store.backdating = Duration::from_secs(uses_stand_ins.into());
            let claims = create_pod(world, "pod", &sizes);
            world.lock().store.backdating = Duration::ZERO;
            until(|| {
                let is_bound = claims.iter().all(Claim::is_bound);
                let World { backend, crashes, .. } = &*world.lock();
                let has_failed = backend.created > 0 && backend.volumes.is_empty();
                is_bound || *crashes > 0 || (has_failed && sizes == too_large)
            })
            .await;
            // A pod that is handed back for ever causes writes for ever.
            world.lock().crash_point = None;
            sleep(AFTERMATH).await;
            claims.iter().for_each(Claim::delete);
        });
        assert!(writes >= 6, "a trial of only {writes} writes has skipped something");
    }
}

#[test]
fn a_dead_leaders_late_pv_never_binds_a_rescheduled_claim_to_a_discarded_volume() {
    let writes = crash_at_every_write(async |world| {
        let claim = Claim::create(world, "claim", LATE, None);
        claim.reschedule(Some(NODES[0]));
        until(|| claim.is_bound() || world.lock().crashes > 0).await;
        claim.reschedule(Some(NODES[1]));
        // The successor discards the volume, and cannot make another before the late write lands.
        world.lock().backend.is_refusing = true;
        sleep(AFTERMATH).await;
        world.lock().backend.is_refusing = false;
    });
    assert!(writes >= 3);
}

#[test]
fn a_dead_leaders_late_write_never_deletes_a_rescued_volume() {
    let writes = crash_at_every_write(async |world| {
        rescue(&Claim::create(world, "claim", IMMEDIATE, None)).await;
        sleep(AFTERMATH).await;
    });
    assert!(writes >= 3);
}

#[test]
fn a_dead_leaders_late_close_never_ends_an_entry_that_its_successor_has_replayed() {
    for writes_before in 0..3 {
        let outcome = simulate(0, Weather::default, async |world| {
            // The entry is stored, the request is refused, and the third write ends the entry.
            world.lock().backend.is_refusing = true;
            world.lock().crash_point = Some(CrashPoint { writes_before: 2, fate: Fate::Late });
            Claim::create(&world, "claim", IMMEDIATE, None);
            until(|| world.lock().crashes > 0).await;
            world.lock().backend.is_refusing = false;
            world.lock().crash_point = Some(CrashPoint { writes_before, fate: Fate::Done });
            sleep(AFTERMATH).await;
        });
        outcome.assert_sound();
    }
}

#[test]
fn a_new_leader_that_still_sees_the_claim_pending_never_deletes_a_rescued_volume() {
    let outcome = simulate(0, Weather::default, async |world| {
        sleep(Duration::from_secs(5)).await;
        let claim = Claim::create(&world, "claim", IMMEDIATE, None);
        sleep(Duration::from_millis(15)).await;
        let standby = world.lock().replica(false);
        *standby.lag.lock() = Some((CLAIMS, Instant::now() + AFTERMATH));
        rescue(&claim).await;
        sleep(Duration::from_secs(1)).await;
        world.lock().replica(true).terminated.cancel();
        sleep(AFTERMATH).await;
    });
    outcome.assert_sound();
}

#[test]
fn a_panic_fails_one_attempt_at_one_operation() {
    let outcome = simulate(0, Weather::default, async |world| {
        world.lock().plants_panic = true;
        let claims = ["one", "two"].map(|name| Claim::create(&world, name, IMMEDIATE, None));
        until(|| claims.iter().all(Claim::is_bound)).await;
        let world = world.lock();
        assert_eq!((world.planted_panics, world.processes), (1, 2));
    });
    outcome.assert_sound();
}
