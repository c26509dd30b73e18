//! Finds out whether the engine's tasks still get their turns.
//!
//! A watchdog on another thread asks once a second, and a task among the engine's own answers.
//! The watchdog counts its own ticks and not the clock, so a process that was stopped and
//! continued has lost one tick and no more.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Health;

/// The gap between questions, and the time in which an answer counts as prompt.
const TICK: Duration = Duration::from_secs(1);
/// How long the engine may go without one prompt answer. Its longest honest pause is the planning
/// of a whole cluster at the start of a term, which is far shorter.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(30);
const ELECTION_FAULTS: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Heartbeat {
    /// Set by the watchdog, and cleared by the engine.
    is_asked: watch::Sender<bool>,
}

impl Health {
    /// The engine's side. It must be polled just as the engine's other tasks are.
    pub async fn answer_heartbeats(&self) -> Infallible {
        let mut is_asked = self.heartbeat.is_asked.subscribe();
        let mut was_stuck = false;
        loop {
            let _ = is_asked.wait_for(|is_asked| *is_asked).await;
            let is_stuck = self.is_stuck();
            if is_stuck && !was_stuck {
                warn!("the engine has been blocked or spinning for over {STUCK_AFTER:?}");
            }
            was_stuck = is_stuck;
            self.heartbeat.is_asked.send_replace(false);
            // The next question is for the next turn, even if it comes at once.
            tokio::task::yield_now().await;
        }
    }

    /// The watchdog's side. It logs nothing, since a full log pipe is one way to get stuck.
    ///
    /// The election counts as stuck only if it is so several times in a row. Right after a SIGCONT
    /// it seems to have missed its deadline, until its thread has had a turn.
    pub async fn run_watchdog(&self, election: impl Fn() -> Result<(), String>) -> Infallible {
        let mut is_asked = self.heartbeat.is_asked.subscribe();
        let mut election_faults = 0u32;
        let mut since_prompt_answer = Duration::ZERO;
        loop {
            let is_new_question = !self.heartbeat.is_asked.send_replace(true);
            let is_answered = timeout(TICK, is_asked.wait_for(|is_asked| !is_asked)).await.is_ok();
            // An engine that spins answers too, but always late.
            if is_answered && is_new_question {
                since_prompt_answer = Duration::ZERO;
            } else {
                since_prompt_answer += TICK;
            }
            let fault = election().err();
            election_faults = if fault.is_some() { election_faults.saturating_add(1) } else { 0 };
            self.update(|status| {
                status.is_stuck = since_prompt_answer > STUCK_AFTER;
                status.election_fault =
                    if election_faults >= ELECTION_FAULTS { fault } else { None };
            });
            if is_answered && is_new_question {
                sleep(TICK).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::{Pin, pin};

    use futures::FutureExt;

    use super::*;
    use crate::base::part::Part;
    use crate::clients::election::Eligibility;
    use crate::runtime::health::EngineStatus;

    fn serving() -> Health {
        let health = Health::default();
        health.publish(EngineStatus { unfilled: Vec::new(), off: Vec::new(), driver_up: true });
        health
    }

    /// Runs the watchdog for `seconds`, while the engine gets a turn once in each `gap`.
    async fn run(
        health: &Health,
        watchdog: Pin<&mut impl Future<Output = Infallible>>,
        gap: Duration,
        seconds: u64,
    ) {
        let engine = async {
            loop {
                sleep(gap).await;
                health.answer_heartbeats().now_or_never();
            }
        };
        let both = async { tokio::join!(biased; watchdog, engine) };
        let _ = timeout(Duration::from_secs(seconds), both).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_engine_that_spins_fails_liveness_and_yields_until_it_recovers() {
        let health = serving();
        let mut watchdog = pin!(health.run_watchdog(|| Ok(())));
        let verdict = || {
            (
                health.liveness()[1].1.is_ok(),
                *health.eligibility(Part::Attacher).borrow() == Eligibility::Eligible,
            )
        };
        let (busy, spinning) = (Duration::from_millis(700), Duration::from_millis(2500));
        run(&health, watchdog.as_mut(), busy, 300).await;
        assert_eq!(verdict(), (true, true));
        run(&health, watchdog.as_mut(), spinning, 20).await;
        assert_eq!(verdict(), (true, true));
        run(&health, watchdog.as_mut(), spinning, 20).await;
        assert_eq!(verdict(), (false, false));
        run(&health, watchdog.as_mut(), busy, 5).await;
        assert_eq!(verdict(), (true, true));
    }

    #[tokio::test(start_paused = true)]
    async fn time_in_which_the_whole_process_was_stopped_does_not_count() {
        let health = serving();
        let mut watchdog = pin!(health.run_watchdog(|| Ok(())));
        watchdog.as_mut().now_or_never();
        tokio::time::advance(Duration::from_hours(1)).await;
        watchdog.as_mut().now_or_never();
        assert!(!health.is_stuck());
    }
}
