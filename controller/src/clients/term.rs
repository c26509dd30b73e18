//! One unbroken stretch of leadership.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The right to act for one part. A term that has ended never becomes valid again.
#[derive(Clone, Debug)]
pub struct Term {
    /// Greater for each later term of this process, and of any other unless etcd was restored in
    /// between. It is no resourceVersion: comparing it with an object's proves nothing.
    pub epoch: u64,
    /// When the term began.
    pub started: Instant,
    /// Whether driver calls of the term before may still be running.
    pub unclean: bool,
    /// The last time at which a Go sidecar is known to have held the Lease.
    pub foreign_holder_until: Option<Timestamp>,
    validity: Arc<Mutex<Validity>>,
}

#[derive(Clone, Copy, Debug)]
enum Validity {
    Endless,
    Until(Instant),
    Ended,
}

impl Term {
    /// The term of a part that runs without an election.
    pub fn endless(epoch: u64) -> Self {
        Self {
            epoch,
            started: Instant::now(),
            unclean: false,
            foreign_holder_until: None,
            validity: Arc::new(Mutex::new(Validity::Endless)),
        }
    }

    /// Whether a driver call may start now.
    ///
    /// This reads the clock itself, so it is right even when the process has just been resumed
    /// and the election has not run yet.
    pub fn is_valid(&self) -> bool {
        match *self.validity.lock() {
            Validity::Endless => true,
            Validity::Until(deadline) => Instant::now() < deadline,
            Validity::Ended => false,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match *self.validity.lock() {
            Validity::Until(deadline) => Some(deadline),
            Validity::Endless | Validity::Ended => None,
        }
    }

    pub(super) fn last_until(&self, deadline: Instant) {
        *self.validity.lock() = Validity::Until(deadline);
    }

    pub(super) fn end(&self) {
        *self.validity.lock() = Validity::Ended;
    }
}

impl PartialEq for Term {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.validity, &other.validity)
    }
}

impl Eq for Term {}
