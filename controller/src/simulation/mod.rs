//! A deterministic simulation: two replicas of the real [`Controller`](crate::Controller), against
//! a model of Kubernetes and of a driver, on a paused clock.
//!
//! A seed fixes the users' acts, the faults and every delay. `CHANDLER_SEEDS=17` or
//! `CHANDLER_SEEDS=1000..5000` picks the seeds; a failure prints the trace of its run.

mod backend;
mod invariants;
mod kubernetes;
mod replica;
mod run;
mod server;
mod store;
mod users;
mod weather;
mod world;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;

use self::invariants::Invariant;
use self::replica::CrashPoint;
use self::run::{Outcome, simulate};
use self::store::SNAPSHOTS;
use self::users::Claim;
use self::weather::{Weather, happens};
use self::world::{NODES, Shared};

const SEEDS: Range<u64> = 0..1000;

/// A few users, in random weather.
fn storm(seed: u64, has_journal: bool) -> Outcome {
    simulate(seed, Weather::random, async |world| {
        world.lock().has_journal = has_journal;
        world.lock().backend.full_zone = happens(30).then_some(NODES[0]);
        let stories = (0..4).map(|n| users::story(world.clone(), format!("claim-{n}")));
        futures::future::join_all(stories).await;
    })
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("CHANDLER_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("CHANDLER_SEEDS takes N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn the_invariants_hold_under_every_fault() {
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let outcomes = std::thread::scope(|scope| {
        let share = |first| chosen_seeds().skip(first).step_by(threads);
        let run = |first| scope.spawn(move || Vec::from_iter(share(first).map(|s| storm(s, true))));
        let workers = Vec::from_iter((0..threads).map(run));
        Vec::from_iter(workers.into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    let total = |count: fn(&Outcome) -> u32| outcomes.iter().map(count).sum::<u32>();
    let (volumes, crashes) = (total(|o| o.volumes), total(|o| o.crashes));
    println!("{} seeds, {volumes} volumes, {crashes} crashes", outcomes.len());

    let failures = Vec::from_iter(outcomes.iter().filter(|outcome| outcome.violation.is_some()));
    for Outcome { seed, violation, .. } in &failures {
        println!("CHANDLER_SEEDS={seed}: {violation:?}");
    }
    if let Some(shortest) = failures.iter().min_by_key(|outcome| outcome.trace.len()) {
        shortest.assert_sound();
    }
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    for seed in 0..20 {
        let (first, second) = (storm(seed, true).trace, storm(seed, true).trace);
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
    }
}

#[test]
fn without_the_journal_the_simulation_finds_a_leak() {
    let leaks = |seed| {
        storm(seed, false).violation.is_some_and(|found| found.invariant == Invariant::NoLeak)
    };
    assert!(SEEDS.into_iter().any(leaks));
}

/// Restores a snapshot, attaches and expands the volume, then deletes everything. A user who
/// `gives_up` skips ahead to that end as soon as the leader has crashed.
async fn life_cycle(world: &Shared, gives_up: bool) {
    let source = users::take_snapshot(&mut world.lock(), "snapshot");
    let claim = Claim::create(world, "claim", kubernetes::IMMEDIATE, Some(source));
    let settle = async || {
        let waits = || !(gives_up && world.lock().crashes > 0);
        sleep(Duration::from_secs(1)).await;
        while waits() && world.lock().unsettled().is_some() {
            sleep(Duration::from_secs(1)).await;
        }
    };
    settle().await;
    claim.attach(NODES[0]);
    claim.expand();
    settle().await;
    claim.detach();
    claim.delete();
    world.lock().remove("user", SNAPSHOTS, "snapshot");
}

#[test]
fn a_crash_before_or_after_any_write_of_a_life_cycle_leaves_nothing_behind() {
    for (after_effect, gives_up) in [(false, false), (false, true), (true, false), (true, true)] {
        let crashes_at = |writes_before: &u32| {
            let outcome = simulate(0, Weather::default, async |world| {
                let point = CrashPoint { writes_before: *writes_before, after_effect };
                world.lock().crash_point = Some(point);
                life_cycle(&world, gives_up).await;
            });
            outcome.assert_sound();
            outcome.crashes > 0
        };
        let writes = (0..).take_while(crashes_at).count();
        assert!(writes >= 15, "a life cycle of only {writes} writes has skipped something");
    }
}
