//! Tells a journal that is refused for good from a passing fault.

use std::collections::BTreeMap;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

/// A kube-apiserver that has just started refuses everything until it has read its roles and
/// CRDs. So a journal that has worked is given up only after this long, and this many tries.
const GRACE: Duration = Duration::from_secs(15);
const MIN_FAILURES: u32 = 3;

/// The present run of failures of each object, while kube-apiserver answered other requests.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<SmolStr, (Instant, u32)>);

impl Refusals {
    /// Counts a request that was sent at `sent`. Returns whether the run has lasted too long.
    pub fn count(&mut self, object: &SmolStr, sent: Instant) -> bool {
        let (since, failures) = self.0.entry(object.clone()).or_insert((sent, 0));
        *failures = failures.saturating_add(1);
        since.elapsed() >= GRACE && *failures >= MIN_FAILURES
    }

    /// How many objects are failing.
    pub fn objects(&self) -> usize {
        self.0.len()
    }

    pub fn end(&mut self, object: &SmolStr) {
        self.0.remove(object);
    }
}
