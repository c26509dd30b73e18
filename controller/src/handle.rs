//! What the rest of the process can ask a running controller.

use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::election::Election;
use crate::engine::{Context, State};
use crate::{ExtenderRequest, FilterReply, HostScore};

/// A view of the controller that any thread may use, also before it has started.
#[derive(Clone)]
pub struct Handle {
    pub(crate) election: Election,
    /// Set once the driver has answered.
    pub(crate) context: Arc<OnceLock<Arc<Context>>>,
    pub(crate) stopping: CancellationToken,
}

impl Handle {
    /// The named checks of readiness. A standby passes them too.
    pub fn readiness(&self) -> Vec<(&'static str, Result<(), String>)> {
        let check =
            |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
        let state = self
            .context
            .get()
            .map(|context| context.with(|state| (state.cache.unfilled(), state.driver_up)));
        let caches = match &state {
            Some((unfilled, _)) => {
                let names: Vec<_> = unfilled.iter().map(ToString::to_string).collect();
                check(names.is_empty(), &format!("waiting to read {}", names.join(", ")))
            }
            None => Err("waiting for the driver and kube-apiserver".to_owned()),
        };
        vec![
            ("caches", caches),
            ("driver", check(state.is_some_and(|(_, is_up)| is_up), "the driver does not answer")),
            ("shutdown", check(!self.stopping.is_cancelled(), "shutting down")),
        ]
    }

    /// Fails when this replica leads and has long failed to renew a Lease.
    pub fn leader_election_health(&self) -> Result<(), String> {
        self.election.health()
    }

    /// The scheduler extender's `filter`. Every node passes while nothing is known.
    pub fn filter<'a>(&self, request: &'a ExtenderRequest) -> FilterReply<'a> {
        request.filter(self.consult(request, |state| request.objections(state)))
    }

    /// The scheduler extender's `prioritize`.
    pub fn prioritize<'a>(&self, request: &'a ExtenderRequest) -> Vec<HostScore<'a>> {
        self.consult(request, |state| request.prioritize(state))
    }

    /// A pod without claims does not even wait for the lock.
    fn consult<T>(&self, request: &ExtenderRequest, read: impl FnOnce(&State) -> Vec<T>) -> Vec<T> {
        let context = self.context.get().filter(|_| request.has_claims());
        context.map(|context| context.with(|state| read(state))).unwrap_or_default()
    }

    /// The API address of the leader, while that is another Chandler replica.
    pub fn leader_address(&self) -> watch::Receiver<Option<String>> {
        self.election.leader_address()
    }
}
