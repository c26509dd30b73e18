//! The rules for one Lease, free of I/O.
//!
//! Two terms never overlap because a holder counts its renew deadline from before it sent a write,
//! while everyone else counts the longer lease duration from after they saw that write. Clocks
//! need to tick at about the same rate, and never to agree.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::base::config::ElectionConfig;
use crate::clients::cluster::Version;

/// What a Lease says, as far as the rules care.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseRecord {
    pub version: Version,
    pub holder: Holder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Released. `clean` says that no driver call of the last holder can still be running.
    Nobody { clean: bool },
    /// This very process.
    Us,
    /// Any other process, even one under our name: pods on the host's network can share a name.
    Other {
        duration: Duration,
        /// Tells renewals apart when etcd gives a version out again after a restore.
        renewed: Option<Timestamp>,
    },
}

/// What the rest of the process wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    /// Take the Lease and keep it.
    Lead,
    /// The same, without waiting for its holder to go. Two terms then overlap until that holder
    /// sees the write, so this is only for a Lease that guards no action.
    Seize,
    /// Take nothing, and give the Lease up if this lasts for a lease duration.
    Pause,
    /// Give the Lease up now.
    Yield,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Read,
    /// Write ourselves in as the holder, on condition that the Lease is as last seen.
    Hold,
    /// Write no holder, on the same condition.
    Release,
    Wait(Instant),
}

/// The time for which this process may act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenure {
    pub epoch: u64,
    pub unclean: bool,
    pub deadline: Instant,
    renew_at: Instant,
}

/// One process's view of one Lease.
#[derive(Debug)]
pub struct Candidate {
    config: ElectionConfig,
    /// `None` when the Lease does not exist.
    seen: Option<LeaseRecord>,
    /// Set when `seen` cannot be trusted: at the start, and after any failure.
    must_read: bool,
    heard_at: Instant,
    /// When the last holder seen can no longer be acting. Deleting the Lease does not change it.
    free_at: Instant,
    /// Whether the last holder seen left nothing running.
    clean: bool,
    tenure: Option<Tenure>,
    last_epoch: u64,
    /// Two processes that both seize then take turns slowly.
    may_seize_at: Instant,
    paused_since: Option<Instant>,
    retry_at: Instant,
    failures: u32,
}

impl Candidate {
    pub fn new(config: ElectionConfig, now: Instant) -> Self {
        Self {
            config,
            seen: None,
            must_read: true,
            heard_at: now,
            free_at: now,
            clean: true,
            tenure: None,
            last_epoch: 0,
            may_seize_at: now,
            paused_since: None,
            retry_at: now,
            failures: 0,
        }
    }

    pub fn tenure(&self) -> Option<Tenure> {
        self.tenure
    }

    /// Whether another process holds the Lease and has renewed it in time.
    pub fn follows(&self, now: Instant) -> bool {
        matches!(self.holder(), Some(Holder::Other { .. })) && now < self.free_at
    }

    /// Whether the Lease may name this process as its holder.
    pub fn may_hold(&self) -> bool {
        self.must_read || self.holder() == Some(Holder::Us)
    }

    /// Whether a watch event adds to what is known. A watch runs behind our own reads and writes.
    pub fn is_news(&self, record: &LeaseRecord) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.version.is_before(&record.version))
    }

    /// Ends a tenure that is over, and says what to do next.
    pub fn step(&mut self, now: Instant, wish: Wish) -> Step {
        self.paused_since = (wish == Wish::Pause).then(|| self.paused_since.unwrap_or(now));
        let patience = self.paused_since.map(|since| since + self.config.lease_duration);
        let yields = wish == Wish::Yield || patience.is_some_and(|end| end <= now);
        self.tenure = self.tenure.filter(|tenure| !yields && now < tenure.deadline);

        let (due, step) = self.next_request(now, wish);
        let due = due.max(self.retry_at);
        if due <= now {
            return step;
        }
        let alarms = [self.tenure.map(|tenure| tenure.deadline), patience, Some(self.free_at)];
        Step::Wait(alarms.into_iter().flatten().filter(|at| now < *at).fold(due, Instant::min))
    }

    fn next_request(&self, now: Instant, wish: Wish) -> (Instant, Step) {
        // A live leader is heard once a retry period. Longer silence may be a dead watch.
        let poll_at = self.heard_at + self.config.retry_period.mul_f64(1.2);
        match (self.tenure, self.holder()) {
            _ if self.must_read => (now, Step::Read),
            (Some(_), None) => (now, Step::Hold),
            (Some(tenure), Some(_)) => (tenure.renew_at, Step::Hold),
            _ if wish == Wish::Seize && self.free_at.min(self.may_seize_at) <= poll_at => {
                (self.free_at.min(self.may_seize_at), Step::Hold)
            }
            (None, Some(Holder::Us)) if wish != Wish::Lead => (now, Step::Release),
            _ if wish == Wish::Lead && self.free_at <= poll_at => (self.free_at, Step::Hold),
            _ => (poll_at, Step::Read),
        }
    }

    /// Takes in the Lease as read, watched or released.
    pub fn observe(&mut self, now: Instant, record: Option<LeaseRecord>) {
        let before = std::mem::replace(&mut self.seen, record.clone());
        (self.must_read, self.heard_at) = (false, now);
        let Some(record) = record.filter(|record| before.as_ref() != Some(record)) else { return };
        let (free_at, clean) = match record.holder {
            Holder::Nobody { clean } => (now, clean),
            Holder::Us => (now, false),
            Holder::Other { duration, .. } => (now + duration, false),
        };
        // A Lease from a backup says nothing of the holders since, who may still be acting. Our
        // own term ends too: the next one reads again what this one knew of the cluster.
        let is_restored = before.is_some_and(|before| record.version.is_before(&before.version));
        self.free_at = if is_restored { self.free_at.max(free_at) } else { free_at };
        self.clean = clean && !is_restored;
        if is_restored || record.holder != Holder::Us {
            (self.tenure, self.failures) = (None, 0);
        }
    }

    /// Takes in the success of a [`Step::Hold`] that began at `sent`.
    pub fn held(&mut self, sent: Instant, now: Instant, version: Version) {
        let (epoch, unclean) = match self.tenure.filter(|tenure| now < tenure.deadline) {
            Some(current) => (current.epoch, current.unclean),
            None => (version.truncated().max(self.last_epoch.saturating_add(1)), !self.clean),
        };
        if epoch != self.last_epoch && now < self.free_at {
            self.may_seize_at = now + self.config.lease_duration;
        }
        self.last_epoch = epoch;
        let deadline = sent + self.config.renew_deadline;
        let renew_at = sent + self.config.retry_period;
        self.tenure = Some(Tenure { epoch, unclean, deadline, renew_at });
        self.failures = 0;
        self.observe(now, Some(LeaseRecord { version, holder: Holder::Us }));
    }

    /// Takes in a request that failed, or whose outcome is unknown.
    pub fn failed(&mut self, now: Instant) {
        // The first retry is prompt, since a conflict is cured by reading. A leader stays quick
        // enough to get several more tries before its deadline.
        let longest = self.config.retry_period / if self.tenure.is_some() { 8 } else { 2 };
        let gap = Duration::from_millis(20).saturating_mul(4u32.saturating_pow(self.failures));
        self.retry_at = now + gap.min(longest);
        self.failures = self.failures.saturating_add(1);
        self.must_read = true;
    }

    /// Takes in a hint that the Lease may have changed unseen.
    pub fn doubt(&mut self) {
        self.must_read = true;
    }

    fn holder(&self) -> Option<Holder> {
        self.seen.as_ref().map(|record| record.holder)
    }
}

#[cfg(test)]
mod tests;
