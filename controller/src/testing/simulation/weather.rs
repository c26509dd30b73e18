//! Which faults a run has, and how often.

use std::time::Duration;

use tokio::time::sleep;

/// The odds of each fault, in percent. The default is calm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    /// Of a request to kube-apiserver: refused with a 500 or a 429.
    pub refusal: u8,
    /// Of a write: done, but answered with an error.
    pub lost_reply: u8,
    /// Of a request: takes effect or is answered many seconds late.
    pub slow_request: u8,
    /// Of a write: someone else has just written the same object.
    pub rival_write: u8,
    /// Of a watch event: held back, while other watches go on.
    pub stalled_watch: u8,
    /// Of a watch event: the watch ends instead, perhaps as expired.
    pub broken_watch: u8,
    /// Of a driver call: fails without effect.
    pub driver_error: u8,
    /// Of a driver call: has its effect, but fails or outlasts its deadline.
    pub driver_doubt: u8,
    /// Of a write or a driver call: the process is killed just before or after it.
    pub crash: u8,
    /// Of every few seconds: a replica is ended, stopped or cut off, lags, or loses its driver.
    pub outage: u8,
}

impl Weather {
    /// Each fault is absent from about half of the runs, so that no fault masks another in all.
    pub fn random() -> Self {
        let odds = |most| if fastrand::bool() { fastrand::u8(1..=most) } else { 0 };
        Self {
            refusal: odds(10),
            lost_reply: odds(20),
            slow_request: odds(10),
            rival_write: odds(25),
            stalled_watch: odds(20),
            broken_watch: odds(10),
            driver_error: odds(30),
            driver_doubt: odds(50),
            crash: odds(20) + odds(10),
            outage: odds(70),
        }
    }
}

pub fn happens(percent: u8) -> bool {
    fastrand::u8(..100) < percent
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

pub fn up_to(limit: Duration) -> Duration {
    Duration::from_millis(fastrand::u64(..=u64::try_from(limit.as_millis()).unwrap()))
}

/// What any message takes to arrive.
pub async fn latency() {
    sleep(Duration::from_millis(fastrand::u64(1..10))).await;
}
