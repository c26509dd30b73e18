//! What the rest of the process can ask a running controller.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smol_str::SmolStr;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::health::Health;
use crate::base::config::{Config, Part, SnapshotterConfig};
use crate::clients::election::Election;
use crate::engine::{Context, State};
use crate::parts::provisioner::{ExtenderRequest, FilterReply, HostScore};

/// How long the extender waits for the engine before it answers as if nothing were known. It has
/// one of the API's two threads meanwhile.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// A view of the controller that any thread may use, also before it has started.
#[derive(Clone)]
pub struct Handle {
    pub(crate) election: Election,
    /// Set once the driver has answered.
    pub(crate) context: Arc<OnceLock<Arc<Context>>>,
    pub(crate) health: Arc<Health>,
    pub(crate) stopping: CancellationToken,
    /// Set if the snapshotter is to run.
    pub(crate) snapshotter: Option<Arc<SnapshotterConfig>>,
}

impl Handle {
    /// The named checks of readiness. A standby passes them too.
    pub fn readiness(&self) -> Vec<(&'static str, Result<(), String>)> {
        let mut checks = self.health.readiness();
        let is_stopping = self.stopping.is_cancelled();
        checks.push(("shutdown", if is_stopping { Err("shutting down".into()) } else { Ok(()) }));
        checks
    }

    /// The named checks whose failure a restart would cure, as [`Self::run_watchdog`] last saw them.
    pub fn liveness(&self) -> Vec<(&'static str, Result<(), String>)> {
        self.health.liveness()
    }

    /// Watches for a stuck engine, which then fails both probes and gives up its Leases.
    /// Run this on another thread than the controller.
    pub async fn run_watchdog(&self) -> Infallible {
        self.health.run_watchdog(|| self.election.health()).await
    }

    /// Fails when this replica leads and has long failed to renew a Lease.
    pub fn leader_election_health(&self) -> Result<(), String> {
        self.election.health()
    }

    /// The scheduler extender's `filter`. Every node passes while nothing is known.
    pub fn filter<'a>(&self, request: &'a ExtenderRequest) -> FilterReply<'a> {
        request.filter(self.objections(request, &[]))
    }

    pub(crate) fn objections(
        &self,
        request: &ExtenderRequest,
        others: &[Option<SmolStr>],
    ) -> Vec<Option<SmolStr>> {
        self.consult(request, |state| request.objections(state, others))
    }

    /// The scheduler extender's `prioritize`.
    pub fn prioritize<'a>(&self, request: &'a ExtenderRequest) -> Vec<HostScore<'a>> {
        self.consult(request, |state| request.prioritize(state))
    }

    /// A pod without claims does not even wait for the lock, and no pod waits for a stuck engine.
    fn consult<T>(&self, request: &ExtenderRequest, read: impl FnOnce(&State) -> Vec<T>) -> Vec<T> {
        if !request.has_claims() || self.health.is_stuck() {
            return Vec::new();
        }
        self.context
            .get()
            .and_then(|context| context.try_with(LOCK_PATIENCE, read))
            .unwrap_or_default()
    }

    /// The driver's name, once it has answered.
    pub(crate) fn driver(&self) -> Option<SmolStr> {
        self.context.get().map(|context| context.settings.driver.clone())
    }

    /// A clause that says why this replica leads no provisioner, given that it does not.
    pub(crate) fn why_no_provisioner(&self, config: &Config) -> String {
        let part = Part::Provisioner;
        if !config.parts.contains(&part) {
            return "it is not set to run the provisioner".to_owned();
        }
        if self.context.get().is_some_and(|context| !context.settings.runs(part.into())) {
            return "its driver creates no volumes".to_owned();
        }
        match self.health.obstacle(part.into()) {
            Some(obstacle) => obstacle,
            None if self.stopping.is_cancelled() => "it is shutting down".to_owned(),
            None if config.part(part).election.is_some()
                && self.election.term(part).borrow().is_none() =>
            {
                "it does not hold the provisioner's Lease, which a Go sidecar may".to_owned()
            }
            None => "its provisioner is starting".to_owned(),
        }
    }

    /// The API address of the leader, while that is another Chandler replica.
    pub fn leader_address(&self) -> watch::Receiver<Option<String>> {
        self.election.leader_address()
    }
}
