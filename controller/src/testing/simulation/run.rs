//! One run of the simulation, from its seed to its verdict.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Once;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::invariants::{Invariant, Violation};
use super::weather::{Weather, up_to};
use super::world::Shared;
use super::{kubernetes, replica, scheduler};

/// The longest that a claim or an attachment that can be served waits, counted from the end of the
/// last passing fault, or from when it can be served if that is later.
///
/// A takeover takes 15 s, and two attempts 12 s each with the longest back-off. The rest is for the
/// simulated scheduler and binder.
const SERVED_WITHIN: Duration = Duration::from_secs(45);
/// How long cleaning up may take after the users have finished.
const PATIENCE: Duration = Duration::from_mins(5);
/// Only a scenario that waits for something that never comes takes this long.
const LONGEST_STORY: Duration = Duration::from_hours(3);

pub struct Outcome {
    pub seed: u64,
    pub violation: Option<Violation>,
    pub trace: Vec<String>,
    pub volumes: u32,
    pub crashes: u32,
    /// How many possible leaks were reported.
    pub reports: u32,
    /// The longest wait of those that [`SERVED_WITHIN`] bounds.
    pub longest_wait: Duration,
}

impl Outcome {
    pub fn assert_sound(&self) {
        if let Some(Violation { invariant, detail }) = &self.violation {
            println!("{}", self.trace.join("\n"));
            panic!("seed {} violates {invariant:?}: {detail}", self.seed);
        }
    }
}

/// Plays `users` in the given weather, then waits in calm weather for everything to settle.
pub fn simulate(
    seed: u64,
    weather: fn() -> Weather,
    users: impl AsyncFnOnce(Shared) + Send,
) -> Outcome {
    // A thread of its own starts the random generator and the wall clock afresh.
    let run = || {
        fastrand::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(play(seed, weather(), users))
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

async fn play(seed: u64, weather: Weather, users: impl AsyncFnOnce(Shared)) -> Outcome {
    let (world, panics) = (Shared::new(weather), count_panics());
    kubernetes::install(&mut world.lock());
    tokio::spawn(kubernetes::run(world.clone()));
    tokio::spawn(scheduler::run(world.clone()));
    for name in ["left", "right"] {
        tokio::spawn(replica::keep_running(world.clone(), name));
    }
    let mut longest_wait = Duration::ZERO;
    if timeout(LONGEST_STORY, users(world.clone())).await.is_ok() {
        sleep(up_to(Duration::from_secs(15))).await;
        longest_wait = settle(&world).await;
    } else {
        world.lock().violate(Invariant::Settles, "the users are still waiting".to_owned());
    }
    let mut world = world.lock();
    if count_panics() > panics + world.planted_panics {
        world.violate(Invariant::StaysUp, "a task panicked".to_owned());
    }
    Outcome {
        seed,
        violation: world.violation.take(),
        trace: std::mem::take(&mut world.trace),
        volumes: world.backend.created,
        crashes: world.crashes,
        reports: u32::try_from(world.reports.all.len()).unwrap() + world.reports.unpublishes,
        longest_wait,
    }
}

/// Ends the passing faults, and waits for all that can be done. Returns the longest wait of a user.
async fn settle(shared: &Shared) -> Duration {
    let calm = Instant::now();
    shared.lock().weather = Weather::default();
    shared.lock().log("calm");
    let (mut waiting_since, mut longest_wait) = (BTreeMap::new(), Duration::ZERO);
    loop {
        {
            let mut world = shared.lock();
            let unserved = world.unserved();
            waiting_since.retain(|what, _| unserved.contains(what));
            for what in unserved {
                let since = *waiting_since.entry(what.clone()).or_insert_with(Instant::now);
                let wait = since.max(world.disturbed_until).elapsed();
                longest_wait = longest_wait.max(wait);
                if wait > SERVED_WITHIN {
                    world.violate(Invariant::Served, what);
                }
            }
            let left = world.unsettled();
            if world.violation.is_some() || shared.is_quiet() && left.is_none() {
                return longest_wait;
            }
            if calm.elapsed() > PATIENCE {
                match world.unaccounted_volume() {
                    Some(name) => world.violate(Invariant::NoLeak, format!("{name} has no PV")),
                    None => world.violate(Invariant::Settles, left.unwrap_or("no rest".into())),
                }
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// The panics on this thread so far. The runtime and the controller both contain them.
fn count_panics() -> u32 {
    thread_local!(static PANICS: Cell<u32> = const { Cell::new(0) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic);
        }));
    });
    PANICS.get()
}
