//! The main histories of faults that never end, in calm weather.
//!
//! A story only sets the scene. Unless it asserts more, the invariants judge how it ends.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::backend::{DeadNode, ONE_DISK};
use super::backup::{Backup, Origin, Replicas, copy_journal};
use super::hardship::{MISTYPED, TOO_LARGE, add_mistyped_class, mend_class};
use super::invariants::{Invariant, attachment_name, is_attached};
use super::kubernetes::{
    IMMEDIATE, LATE, add_class, delete_node, limit_capacity, register, replace_machine,
};
use super::run::{Outcome, simulate};
use super::store::{ATTACHMENTS, CLASSES, JOURNALS, SNAPSHOTS, VOLUMES};
use super::users::{Claim, create_pod, take_snapshot};
use super::weather::Weather;
use super::world::{NODES, Shared, is_retained};

const A: &str = NODES[0];
const B: &str = NODES[1];
/// Time for a call to time out and be repeated.
pub(super) const TWO_ATTEMPTS: Duration = Duration::from_secs(10);
/// Outlasts every hold that has an end.
pub(super) const PATIENCE: Duration = Duration::from_secs(90);

pub(super) fn play(story: impl AsyncFnOnce(Shared) + Send) -> Outcome {
    let outcome = simulate(0, Weather::default, story);
    outcome.assert_sound();
    outcome
}

/// Fails the run, with its trace, unless `condition` comes to hold.
pub(super) async fn expect(world: &Shared, what: &str, condition: impl Fn() -> bool) {
    if !world.wait_for(PATIENCE, condition).await {
        world.lock().violate(Invariant::Served, format!("expected {what}"));
    }
}

async fn attach(world: &Shared, claim: &Claim, node: &str) {
    expect(world, "a bound claim", || claim.is_bound()).await;
    claim.attach(node);
    let attachment = || world.lock().store.get(ATTACHMENTS, &attachment_name(&claim.volume, node));
    expect(world, "an attachment", || attachment().is_some_and(|found| is_attached(&found))).await;
}

fn late_claim_on(world: &Shared, node: &str) -> Claim {
    let claim = Claim::create(world, "claim", LATE, None);
    claim.reschedule(Some(node));
    claim
}

#[test]
fn a_claim_binds_once_its_mistyped_class_is_replaced() {
    let outcome = play(async |world| {
        add_mistyped_class(&mut world.lock());
        Claim::create(&world, "claim", MISTYPED, None);
        sleep(TWO_ATTEMPTS).await;
        mend_class(&mut world.lock());
    });
    assert_eq!(outcome.reports, 1);
}

#[test]
fn a_claim_on_a_dead_node_binds_on_another() {
    for (is_noticed, is_unselected) in [(true, true), (true, false), (false, true), (false, false)]
    {
        let outcome = play(async |world| {
            world.lock().backend.kill_node(A);
            let claim = late_claim_on(&world, A);
            sleep(TWO_ATTEMPTS).await;
            world.lock().backend.dead_node = Some(DeadNode { name: A, is_noticed });
            delete_node(&mut world.lock(), A);
            if is_unselected {
                claim.reschedule(None);
            }
        });
        assert_eq!(outcome.reports, 1);
    }
}

#[test]
fn requests_that_are_refused_for_good_hold_no_room() {
    play(async |world| {
        limit_capacity(&mut world.lock(), ONE_DISK);
        let refused = NODES.map(|node| {
            let claim = Claim::of_size(&world, &format!("on-{node}"), LATE, TOO_LARGE, None);
            claim.reschedule(Some(node));
            claim
        });
        sleep(TWO_ATTEMPTS).await;
        refused.iter().for_each(Claim::delete);
        create_pod(&world, "pod", &[2]);
    });
}

#[test]
fn a_request_that_never_settles_frees_its_source_is_reported_and_ends() {
    play(async |world| {
        let source = take_snapshot(&mut world.lock(), "snapshot");
        let claim = Claim::of_size(&world, "claim", IMMEDIATE, TOO_LARGE, Some(source));
        sleep(TWO_ATTEMPTS).await;
        claim.delete();
        world.lock().remove("user", SNAPSHOTS, "snapshot");
        expect(&world, "the source to go", || world.lock().store.all(SNAPSHOTS).is_empty()).await;
        sleep(Duration::from_hours(1)).await;
        expect(&world, "an event", || world.lock().reports.announced.contains(&claim.volume)).await;
        sleep(Duration::from_hours(1)).await;
        expect(&world, "the entry to end", || world.lock().store.all(JOURNALS).is_empty()).await;
    });
}

#[test]
fn no_pod_of_a_burst_is_pinned_to_a_node_that_cannot_hold_it() {
    play(async |world| {
        limit_capacity(&mut world.lock(), ONE_DISK);
        let pods = ["one", "two", "three"].map(|name| create_pod(&world, name, &[2, 2]));
        expect(&world, "six bound claims", || pods.iter().flatten().all(Claim::is_bound)).await;
    });
}

#[test]
fn a_volume_is_detached_from_a_node_whose_id_has_changed() {
    for is_published_again in [false, true] {
        play(async |world| {
            let claim = Claim::create(&world, "claim", IMMEDIATE, None);
            attach(&world, &claim, A).await;
            replace_machine(&mut world.lock(), A, false);
            register(&mut world.lock(), A);
            if is_published_again {
                sleep(TWO_ATTEMPTS).await;
            }
            claim.detach();
        });
    }
}

#[test]
fn a_detach_spares_the_node_that_has_inherited_its_id() {
    play(async |world| {
        let claim = Claim::create(&world, "claim", IMMEDIATE, None);
        attach(&world, &claim, A).await;
        for node in [A, B] {
            replace_machine(&mut world.lock(), node, true);
            register(&mut world.lock(), node);
        }
        sleep(TWO_ATTEMPTS).await;
        attach(&world, &claim, B).await;
        claim.detach_from(A);
    });
}

#[test]
fn a_restored_entry_whose_claim_had_moved_gives_the_claim_its_volume_back() {
    for replicas in [Replicas::Restarted, Replicas::LeftRunning] {
        let outcome = play(async |world| {
            let claim = late_claim_on(&world, A);
            expect(&world, "an entry", || claim.has_entry()).await;
            claim.reschedule(Some(B));
            let backup = Backup::take(&mut world.lock());
            claim.reschedule(Some(A));
            expect(&world, "a bound claim", || claim.is_bound()).await;
            backup.restore(&world, replicas).await;
            expect(&world, "the claim to be bound again", || claim.is_bound()).await;
        });
        assert_eq!(outcome.volumes, 1);
    }
}

#[test]
fn a_restored_claim_that_moves_during_its_create_keeps_its_volume() {
    for replicas in [Replicas::Restarted, Replicas::LeftRunning] {
        let outcome = play(async |world| {
            sleep(TWO_ATTEMPTS).await;
            let claim = late_claim_on(&world, A);
            let backup = Backup::take(&mut world.lock());
            expect(&world, "a bound claim", || claim.is_bound()).await;
            backup.restore(&world, replicas).await;
            expect(&world, "an entry", || claim.has_entry()).await;
            claim.reschedule(Some(B));
        });
        assert_eq!(outcome.volumes, 1);
    }
}

#[test]
fn replicas_that_outlive_a_restore_serve_a_new_class() {
    play(async |world| {
        let backup = Backup::take(&mut world.lock());
        sleep(TWO_ATTEMPTS).await;
        for _ in 0..200 {
            world.lock().touch(CLASSES, IMMEDIATE);
        }
        sleep(TWO_ATTEMPTS).await;
        backup.restore(&world, Replicas::LeftRunning).await;
        add_class(&mut world.lock(), "new", "Immediate", "Delete", json!({}));
        Claim::create(&world, "claim", "new", None);
    });
}

#[test]
fn another_clusters_entry_is_reported_and_causes_no_call() {
    for has_discard in [false, true] {
        let outcome = play(async |world| {
            copy_journal(&mut world.lock(), Origin::OtherCluster, has_discard);
            sleep(PATIENCE).await;
            expect(&world, "no call", || world.lock().backend.create_calls == 0).await;
        });
        assert_eq!(outcome.reports, 1);
    }
}

#[test]
fn an_entry_of_unknown_origin_whose_claim_is_gone_gets_a_retained_pv() {
    for has_discard in [false, true] {
        play(async |world| {
            let name = copy_journal(&mut world.lock(), Origin::Unknown, has_discard);
            let pv = || world.lock().store.get(VOLUMES, &name);
            expect(&world, "a Retain PV", || pv().is_some_and(|pv| is_retained(&pv))).await;
        });
    }
}
