//! What the probes and the election are told about this replica.
//!
//! The engine publishes its status here, so that a probe never waits for the engine's lock: it
//! must answer above all when the engine does not.

mod heartbeat;
mod requests;

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::watch;

use self::heartbeat::Heartbeat;
use self::requests::Failures;
pub use self::requests::observed;

use crate::base::part::Part;
use crate::clients::cluster::Resource;
use crate::clients::election::Eligibility;

/// Named checks, each with the reason for which it fails.
pub type Checks = Vec<(&'static str, Result<(), String>)>;

/// What the engine last said about itself.
#[derive(Clone, Debug)]
pub struct EngineStatus {
    pub unfilled: Vec<Unfilled>,
    /// The parts that take no Lease, and do not make the replica unready.
    pub off: Vec<Part>,
    pub driver_up: bool,
}

/// A resource that a part is waiting to read.
#[derive(Clone, Debug)]
pub struct Unfilled {
    pub part: Part,
    pub resource: Resource,
    pub is_denied: bool,
}

#[derive(Debug, Default)]
struct ReplicaStatus {
    /// `None` until the driver and kube-apiserver have answered.
    engine: Option<EngineStatus>,
    is_stuck: bool,
    /// Why the election was stuck at the last heartbeat, if it was.
    election_fault: Option<String>,
}

#[derive(Debug, Default)]
pub struct Health {
    status: Mutex<ReplicaStatus>,
    /// By `Part as usize`.
    eligibility: [watch::Sender<Eligibility>; Part::ALL.len()],
    heartbeat: Heartbeat,
    failures: Mutex<Failures>,
}

impl Health {
    pub fn publish(&self, engine: EngineStatus) {
        self.update(|status| status.engine = Some(engine));
    }

    /// Whether this replica could do a part's work, and so should hold its Lease.
    pub fn eligibility(&self, part: Part) -> watch::Receiver<Eligibility> {
        self.eligibility[part as usize].subscribe()
    }

    /// What keeps this replica from a part's work, if anything does.
    pub fn obstacle(&self, part: Part) -> Option<String> {
        let status = self.status.lock();
        if status.eligibility(part) == Eligibility::Eligible {
            return None;
        }
        let checks = [status.driver_check(), status.engine_check()];
        checks.into_iter().chain([status.caches_check()]).find_map(Result::err)
    }

    pub fn is_stuck(&self) -> bool {
        self.status.lock().is_stuck
    }

    pub fn liveness(&self) -> Checks {
        let status = self.status.lock();
        vec![
            ("leader-election", status.election_fault.clone().map_or(Ok(()), Err)),
            ("engine", status.engine_check()),
        ]
    }

    pub fn readiness(&self) -> Checks {
        let status = self.status.lock();
        vec![
            ("caches", status.caches_check()),
            ("driver", status.driver_check()),
            ("requests", self.failures.lock().check()),
            ("engine", status.engine_check()),
        ]
    }

    fn update(&self, change: impl FnOnce(&mut ReplicaStatus)) {
        let mut status = self.status.lock();
        change(&mut status);
        for (part, sender) in Part::ALL.into_iter().zip(&self.eligibility) {
            let now = status.eligibility(part);
            if *sender.borrow() != now {
                sender.send_replace(now);
            }
        }
    }
}

impl ReplicaStatus {
    /// A failing request is no reason to step down: every replica has the same rights, and the
    /// leader may still do part of the work.
    fn eligibility(&self, part: Part) -> Eligibility {
        let Some(engine) = &self.engine else { return Eligibility::NotYet };
        let awaited = || engine.unfilled.iter().filter(|unfilled| unfilled.part == part);
        if engine.off.contains(&part) || awaited().any(|unfilled| unfilled.is_denied) {
            return Eligibility::Denied;
        }
        let can_work = engine.driver_up && !self.is_stuck;
        if can_work && awaited().next().is_none() {
            Eligibility::Eligible
        } else {
            Eligibility::NotYet
        }
    }

    fn caches_check(&self) -> Result<(), String> {
        let Some(engine) = &self.engine else {
            return Err("waiting for the driver and kube-apiserver".to_owned());
        };
        if engine.unfilled.is_empty() {
            return Ok(());
        }
        let names: BTreeSet<_> =
            engine.unfilled.iter().map(|unfilled| unfilled.resource.to_string()).collect();
        let names = Vec::from_iter(names);
        Err(format!("waiting to read {}", names.join(", ")))
    }

    fn driver_check(&self) -> Result<(), String> {
        match &self.engine {
            Some(engine) if engine.driver_up => Ok(()),
            _ => Err("the driver does not answer".to_owned()),
        }
    }

    fn engine_check(&self) -> Result<(), String> {
        if self.is_stuck {
            let seconds = heartbeat::STUCK_AFTER.as_secs();
            return Err(format!("the engine has been blocked or spinning for over {seconds} s"));
        }
        Ok(())
    }
}
