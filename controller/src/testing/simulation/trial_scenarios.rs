//! Pods whose claims each fit on a node, though the figures say that their sum does not.

use std::time::Duration;

use tokio::time::sleep;

use super::backend::{ONE_DISK, TWO_DISKS};
use super::backup::{Backup, Replicas};
use super::hardship::TOO_LARGE;
use super::invariants::Invariant;
use super::kubernetes::limit_capacity;
use super::lasting_scenarios::{PATIENCE, TWO_ATTEMPTS, expect, play};
use super::run::simulate;
use super::users::{Claim, create_pod};
use super::weather::{Weather, pick, up_to};

#[test]
fn pods_that_fit_only_across_disks_are_placed_and_one_that_does_not_fit_gets_nothing() {
    let outcome = play(async |world| {
        limit_capacity(&mut world.lock(), TWO_DISKS);
        sleep(TWO_ATTEMPTS).await;
        let too_large = create_pod(&world, "too-large", &[4, 4]);
        sleep(Duration::from_mins(10)).await;
        expect(&world, "no volume", || world.lock().backend.volumes.is_empty()).await;
        let pods = ["one", "two", "three"].map(|name| create_pod(&world, name, &[3, 4]));
        expect(&world, "six bound claims", || pods.iter().flatten().all(Claim::is_bound)).await;
        expect(&world, "no PV", || too_large.iter().all(|claim| claim.pv().is_none())).await;
    });
    assert_eq!(outcome.volumes, 3 + 6, "each node has one failed trial");
}

#[test]
fn a_trial_whose_other_request_is_refused_for_good_ends_by_the_clock() {
    play(async |world| {
        limit_capacity(&mut world.lock(), ONE_DISK);
        sleep(TWO_ATTEMPTS).await;
        let claims = create_pod(&world, "pod", &[TOO_LARGE, 2]);
        expect(&world, "the small claim to be bound", || claims[1].is_bound()).await;
    });
}

#[test]
fn a_restored_pod_that_is_tried_keeps_its_volumes() {
    for replicas in [Replicas::Restarted, Replicas::LeftRunning] {
        play(async |world| {
            limit_capacity(&mut world.lock(), TWO_DISKS);
            sleep(TWO_ATTEMPTS).await;
            let claims = create_pod(&world, "pod", &[3, 2]);
            let backup = Backup::take(&mut world.lock());
            expect(&world, "bound claims", || claims.iter().all(Claim::is_bound)).await;
            backup.restore(&world, replicas).await;
            sleep(PATIENCE).await;
        });
    }
}

#[test]
fn without_faults_every_pod_gets_all_of_its_pvs_or_none() {
    for seed in 0..40 {
        let outcome = simulate(seed, Weather::default, async |world| {
            limit_capacity(&mut world.lock(), pick(&[ONE_DISK, TWO_DISKS]));
            sleep(TWO_ATTEMPTS).await;
            // Claims that are older than the process are tried with stand-ins.
            world.lock().store.backdating = Duration::from_mins(10 * (seed % 2));
            let mut pods = Vec::new();
            for number in 0..5 {
                let sizes = Vec::from_iter((0..pick(&[2, 2, 3])).map(|_| fastrand::u8(1..=4)));
                pods.push(create_pod(&world, &format!("pod-{number}"), &sizes));
                sleep(up_to(Duration::from_secs(pick(&[0, 1, 20])))).await;
            }
            sleep(2 * PATIENCE).await;
            for (number, claims) in pods.iter().enumerate() {
                let with_pv = claims.iter().filter(|claim| claim.pv().is_some()).count();
                if with_pv != 0 && with_pv != claims.len() {
                    let detail = format!("pod-{number} has only {with_pv} of its PVs");
                    world.lock().violate(Invariant::WholePods, detail);
                }
            }
        });
        outcome.assert_sound();
    }
}
