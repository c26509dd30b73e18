//! A deterministic simulation: two replicas of the real [`Controller`](crate::Controller), against
//! a model of Kubernetes and of a driver, on a paused clock.
//!
//! A seed fixes the users' acts, the faults and every delay. `CHANDLER_SEEDS=17` or
//! `CHANDLER_SEEDS=1000..5000` picks the seeds; a failure prints the trace of its run, and so does
//! a single seed with `--nocapture`. `CHANDLER_HARDSHIP=Capacity` keeps only the seeds that have it.

mod backend;
mod backup;
mod driver;
mod hardship;
mod invariants;
mod kubernetes;
mod lasting_scenarios;
mod progress;
mod replica;
mod reports;
mod run;
mod scenarios;
mod scheduler;
mod server;
mod snapshot_scenarios;
mod snapshots;
mod store;
mod trial_scenarios;
mod users;
mod weather;
mod world;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use futures::future::join_all;

use self::hardship::Hardship;
use self::invariants::Invariant;
use self::run::{Outcome, simulate};
use self::weather::{Weather, happens};
use self::world::NODES;

const SEEDS: Range<u64> = 0..900;

/// A few users, in random weather, with the seed's hardships.
fn storm(seed: u64, has_journal: bool) -> Outcome {
    let hardships = Hardship::of_seed(seed);
    simulate(seed, Weather::random, async |world| {
        world.lock().log(format_args!("{hardships:?}"));
        world.lock().has_journal = has_journal;
        world.lock().backend.full_zone = happens(30).then_some(NODES[0]);
        // Each hardship brings a user of its own.
        let users = if hardships.is_empty() { 4 } else { 2 };
        let stories = (0..users).map(|n| users::story(world.clone(), format!("claim-{n}")));
        let hardships = hardships.iter().map(|hardship| hardship.play(&world));
        tokio::join!(biased; join_all(hardships), join_all(stories));
    })
}

/// Prints one line for each kind of run.
fn summarize(outcomes: &[Outcome]) {
    let mut kinds = BTreeMap::<_, Vec<&Outcome>>::new();
    for outcome in outcomes {
        let kind = match Hardship::of_seed(outcome.seed)[..] {
            [] => "Weather alone".to_owned(),
            [one] => format!("{one:?}"),
            _ => "Several".to_owned(),
        };
        kinds.entry(kind).or_default().push(outcome);
    }
    for (kind, outcomes) in kinds {
        let total = |count: fn(&Outcome) -> u32| outcomes.iter().copied().map(count).sum::<u32>();
        let slowest = outcomes.iter().max_by_key(|outcome| outcome.longest_wait).unwrap();
        let mut violations = BTreeMap::<_, u32>::new();
        for violation in outcomes.iter().filter_map(|outcome| outcome.violation.as_ref()) {
            *violations.entry(violation.invariant).or_default() += 1;
        }
        println!(
            "{kind}: {} seeds, {} volumes, {} crashes, {} reports, longest wait {:.0?} (seed {}), \
             violations {violations:?}",
            outcomes.len(),
            total(|o| o.volumes),
            total(|o| o.crashes),
            total(|o| o.reports),
            slowest.longest_wait,
            slowest.seed,
        );
    }
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("CHANDLER_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("CHANDLER_SEEDS takes N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

fn has_chosen_hardship(seed: &u64) -> bool {
    let Ok(name) = std::env::var("CHANDLER_HARDSHIP") else { return true };
    Hardship::of_seed(*seed).iter().any(|hardship| format!("{hardship:?}") == name)
}

#[test]
fn the_invariants_hold_under_every_fault() {
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let outcomes = std::thread::scope(|scope| {
        let share = |first| chosen_seeds().filter(has_chosen_hardship).skip(first).step_by(threads);
        let run = |first| scope.spawn(move || Vec::from_iter(share(first).map(|s| storm(s, true))));
        let workers = Vec::from_iter((0..threads).map(run));
        Vec::from_iter(workers.into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    assert!(!outcomes.is_empty(), "no seed was chosen");
    summarize(&outcomes);

    let failures = Vec::from_iter(outcomes.iter().filter(|outcome| outcome.violation.is_some()));
    for Outcome { seed, violation, .. } in &failures {
        println!("CHANDLER_SEEDS={seed}: {violation:?}");
    }
    if let Some(shortest) = failures.iter().min_by_key(|outcome| outcome.trace.len()) {
        shortest.assert_sound();
    }
    if let [only] = &outcomes[..] {
        println!("{}", only.trace.join("\n"));
    }
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    for seed in chosen_seeds().take(20) {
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
    assert!(SEEDS.filter(|&seed| Hardship::of_seed(seed).is_empty()).any(leaks));
}
