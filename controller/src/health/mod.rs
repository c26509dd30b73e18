//! What the probes and the election are told about this replica.
//!
//! The engine publishes its status here, so that a probe never waits for the engine's lock: it
//! must answer above all when the engine does not.

mod heartbeat;
mod requests;

use parking_lot::Mutex;
use tokio::sync::watch;

use self::heartbeat::Heartbeat;
use self::requests::Failures;
pub use self::requests::observed;
use crate::cluster::Resource;

/// Named checks, each with the reason for which it fails.
pub type Checks = Vec<(&'static str, Result<(), String>)>;

/// What the engine last said about itself.
#[derive(Clone, Debug)]
pub struct EngineStatus {
    /// The watched resources that have not been read yet.
    pub unfilled: Vec<Resource>,
    pub driver_up: bool,
    /// How many in-tree PVs keep this replica from starting to work.
    pub in_tree_volumes: usize,
}

#[derive(Debug, Default)]
struct Status {
    /// `None` until the driver and kube-apiserver have answered.
    engine: Option<EngineStatus>,
    is_stuck: bool,
    /// Why the election was stuck at the last heartbeat, if it was.
    election_fault: Option<String>,
}

#[derive(Debug, Default)]
pub struct Health {
    status: Mutex<Status>,
    eligible: watch::Sender<bool>,
    heartbeat: Heartbeat,
    failures: Mutex<Failures>,
}

impl Health {
    pub fn publish(&self, engine: EngineStatus) {
        self.update(|status| status.engine = Some(engine));
    }

    /// Whether this replica could do the work, and so should hold Leases.
    pub fn eligible(&self) -> watch::Receiver<bool> {
        self.eligible.subscribe()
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
            ("in-tree-volumes", status.in_tree_check()),
            ("requests", self.failures.lock().check()),
            ("engine", status.engine_check()),
        ]
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        let mut status = self.status.lock();
        change(&mut status);
        let is_eligible = status.is_eligible();
        self.eligible.send_if_modified(|was| std::mem::replace(was, is_eligible) != is_eligible);
    }
}

impl Status {
    /// A failing request is no reason to step down: every replica has the same rights, and the
    /// leader may still do part of the work.
    fn is_eligible(&self) -> bool {
        let Some(engine) = &self.engine else { return false };
        engine.unfilled.is_empty()
            && engine.driver_up
            && engine.in_tree_volumes == 0
            && !self.is_stuck
    }

    fn caches_check(&self) -> Result<(), String> {
        let Some(engine) = &self.engine else {
            return Err("waiting for the driver and kube-apiserver".to_owned());
        };
        if engine.unfilled.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = engine.unfilled.iter().map(ToString::to_string).collect();
        Err(format!("waiting to read {}", names.join(", ")))
    }

    fn driver_check(&self) -> Result<(), String> {
        match &self.engine {
            Some(engine) if engine.driver_up => Ok(()),
            _ => Err("the driver does not answer".to_owned()),
        }
    }

    fn in_tree_check(&self) -> Result<(), String> {
        match self.engine.as_ref().map_or(0, |engine| engine.in_tree_volumes) {
            0 => Ok(()),
            count => Err(in_tree_complaint(count)),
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

/// Why in-tree PVs stop this replica, and what to do.
pub fn in_tree_complaint(count: usize) -> String {
    format!(
        "{count} PersistentVolumes are in this driver's in-tree form, which Chandler does not \
         serve; keep the Go sidecars, or pass --ignore-in-tree-volumes"
    )
}
