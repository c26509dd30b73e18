//! What the provisioner knows beyond the cache.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::sync::Notify;

use super::capacity::Tracker;
use super::capacity::placement::trials::Trial;
use super::journal::Book;
use crate::cache::Claim;
use crate::clients::cluster::{ObjectKey, Uid, Version};

const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

pub struct ProvisionerMemory {
    pub journal: Book,
    /// Wakes the journal's writer.
    pub journal_changed: Arc<Notify>,
    /// Set during a term, if something has a use for capacity.
    pub capacity: Option<Tracker>,
    /// The snapshots that have our finalizer, as far as the watch or our own writes tell.
    pub protected_snapshots: BTreeSet<ObjectKey>,
    /// Set during a term.
    pub term_start: Option<TermStart>,
    /// A claim created since then has been watched all its life, so no restore has unbound it.
    pub claims_watched_since: Timestamp,
}

/// The moment at which this replica began to lead the provisioner.
#[derive(Clone, Debug)]
pub struct TermStart {
    /// The version of the claims. That of a Lease would not do: versions of different resources
    /// cannot be compared.
    pub claims_version: Version,
    pub time: Timestamp,
}

impl ProvisionerMemory {
    pub fn new(started: Timestamp) -> Self {
        Self {
            journal: Book::default(),
            journal_changed: Arc::default(),
            capacity: None,
            protected_snapshots: BTreeSet::new(),
            term_start: None,
            claims_watched_since: started,
        }
    }

    /// The trial that a claim or a stand-in takes part in.
    pub fn trial(&self, claim: &Uid) -> Option<&Trial> {
        self.capacity.as_ref()?.trials.of(claim)
    }

    /// Whether a claim that was created at this time has been watched all its life.
    pub fn has_watched_since(&self, created: Timestamp) -> bool {
        // A claim's creation time has whole seconds.
        created.as_second() >= self.claims_watched_since.as_second()
    }

    /// Whether this record of a claim is from before the term.
    pub fn predates_term(&self, claim: &Claim) -> bool {
        let Some(start) = &self.term_start else { return false };
        // After a restore of etcd, new claims get old versions.
        !start.claims_version.is_before(&claim.meta.version)
            && claim.meta.created().duration_since(start.time) <= CLOCK_SKEW
    }
}
