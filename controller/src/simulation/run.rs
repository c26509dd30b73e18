//! One run of the simulation, from its seed to its verdict.

use std::cell::Cell;
use std::sync::Once;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::invariants::{Invariant, Violation};
use super::weather::{Weather, up_to};
use super::world::Shared;
use super::{kubernetes, replica};

/// Of simulated time, for the users to finish, and again for the calm after them.
const PATIENCE: Duration = Duration::from_mins(5);

pub struct Outcome {
    pub seed: u64,
    pub violation: Option<Violation>,
    pub trace: Vec<String>,
    pub volumes: u32,
    pub crashes: u32,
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
    for name in ["left", "right"] {
        tokio::spawn(replica::keep_running(world.clone(), name));
    }
    if timeout(PATIENCE, users(world.clone())).await.is_ok() {
        sleep(up_to(Duration::from_secs(15))).await;
        settle(&world).await;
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
    }
}

async fn settle(world: &Shared) {
    world.lock().weather = Weather::default();
    world.lock().log("calm");
    let is_over = || {
        let state = world.lock();
        state.violation.is_some() || world.is_quiet() && state.unsettled().is_none()
    };
    let settled = async {
        while !is_over() {
            sleep(Duration::from_secs(1)).await;
        }
    };
    if timeout(PATIENCE, settled).await.is_err() {
        let mut world = world.lock();
        match (world.unaccounted_volume(), world.unsettled()) {
            (Some(name), _) => world.violate(Invariant::NoLeak, format!("{name} has no PV")),
            (None, left) => world.violate(Invariant::Settles, left.unwrap_or("no rest".into())),
        }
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
