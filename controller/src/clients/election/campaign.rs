//! Performs a [`Candidate`]'s steps for one Lease, and publishes the outcome.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::api::LeaseApi;
use super::candidate::{Candidate, Step, Tenure, Wish};
use super::conditions::Conditions;
use super::lease::{Identity, Lease};
use super::{Election, ElectionError, Office, Term};
use crate::base::clock;
use crate::base::config::ElectionConfig;
use crate::clients::cluster::{Api, ApiError, ErrorKind};

/// How long an exit waits for kube-apiserver. After that the Lease runs out by itself.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Campaign {
    election: Election,
    office: Office,
    config: ElectionConfig,
    us: Identity,
    /// The name under which a new leader is announced in an event, if it is.
    lock_name: Option<String>,
    api: LeaseApi,
    conditions: Conditions,
    candidate: Candidate,
    /// The object behind the candidate's view.
    lease: Option<Lease>,
    term: Option<Term>,
    /// Kept here too, so that it survives the deletion of the Lease.
    foreign_holder_until: Option<Timestamp>,
    last_error: Option<String>,
}

impl Campaign {
    /// `subject` is the driver of a part, or the group of the API.
    pub fn new(
        election: Election,
        api: &Api,
        (office, config): (Office, &ElectionConfig),
        subject: &str,
        us: Identity,
        conditions: Conditions,
    ) -> Self {
        let lock_name = office.lock_name(subject);
        let api = LeaseApi::new(api, &config.namespace, office.lease_name(subject));
        election.0.metrics.set_leading(&api.name, false);
        Self {
            election,
            office,
            config: config.clone(),
            us,
            lock_name,
            api,
            conditions,
            candidate: Candidate::new(config.clone(), Instant::now()),
            lease: None,
            term: None,
            foreign_holder_until: None,
            last_error: None,
        }
    }

    /// Competes until `release`. `call_timeout` is the longest that a driver call can run.
    pub async fn run(
        mut self,
        call_timeout: Duration,
        release: CancellationToken,
    ) -> Result<(), ElectionError> {
        tokio::select! {
            biased;
            () = release.cancelled() => {}
            Err(error) = self.compete() => return Err(error),
        }
        // If this term was short, its predecessor's calls may still be running.
        let inherited = |term: &Term| term.unclean && term.started.elapsed() < call_timeout;
        let clean = self.term.as_ref().is_some_and(|term| term.is_valid() && !inherited(term))
            && !self.election.is_marked_unclean();
        self.end_term();
        if self.config.release_on_exit && timeout(RELEASE_TIMEOUT, self.leave(clean)).await.is_err()
        {
            tracing::warn!(lease = self.api.name, "cannot release the Lease, so it will run out");
        }
        Ok(())
    }

    async fn compete(&mut self) -> Result<Infallible, ElectionError> {
        let mut changes = pin!(self.api.clone().changes());
        loop {
            let step =
                self.candidate.step(Instant::now(), self.conditions.wish(self.lease.is_some()));
            self.publish();
            let outcome = match step {
                Step::Read => self.read().await,
                Step::Hold => self.hold().await,
                // Nothing drained before this release, unlike the one on exit.
                Step::Release => self.release(false).await,
                Step::Wait(until) => {
                    tokio::select! {
                        biased;
                        Some(change) = changes.next() => self.watched(change),
                        () = self.conditions.changed() => {}
                        () = sleep_until(until) => {}
                    }
                    Ok(())
                }
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::Invalid && !self.ever_stored() => {
                    let cause = error.to_string();
                    return Err(ElectionError::Refused { lease: self.api.name.clone(), cause });
                }
                Err(error) => self.failed(error),
            }
        }
    }

    /// A create that is refused as invalid has a bad name or label, which no retry cures.
    fn ever_stored(&self) -> bool {
        self.lease.is_some() || self.term.is_some()
    }

    async fn leave(&mut self, clean: bool) {
        while self.candidate.may_hold() {
            let outcome = match self.candidate.step(Instant::now(), Wish::Yield) {
                Step::Release => self.release(clean).await,
                Step::Read | Step::Hold => self.read().await,
                Step::Wait(until) => {
                    sleep_until(until).await;
                    Ok(())
                }
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.lacks_right() => return,
                Err(error) => self.failed(error),
            }
        }
    }

    /// No request outlasts the term, so that its end is published on time.
    fn deadline(&self) -> Instant {
        let unbound = || Instant::now() + self.config.renew_deadline;
        self.candidate.tenure().map_or_else(unbound, |tenure| tenure.deadline)
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        let lease = self.api.read(self.deadline()).await?;
        self.observe(lease);
        Ok(())
    }

    async fn hold(&mut self) -> Result<(), ApiError> {
        let (sent, now, lease) = (Instant::now(), clock::now(), self.current());
        self.foreign_holder_until = self.foreign_holder_until.max(lease.foreign_holder_until(now));
        let lease = lease.held(&self.us, &self.config, self.foreign_holder_until, now);
        // Should an exit interrupt this write, it must look at what became of it.
        self.candidate.doubt();
        let stored = self.api.write(&lease, self.deadline()).await?;
        self.candidate.held(sent, Instant::now(), stored.version());
        (self.lease, self.last_error) = (Some(stored), None);
        Ok(())
    }

    async fn release(&mut self, clean: bool) -> Result<(), ApiError> {
        let lease = self.current().released(clean, clock::now());
        let stored = self.api.write(&lease, self.deadline()).await?;
        tracing::info!(lease = self.api.name, clean, "released the Lease");
        self.observe(Some(stored));
        Ok(())
    }

    fn current(&self) -> Lease {
        self.lease.clone().unwrap_or_else(|| Lease::blank(&self.api.name))
    }

    fn watched(&mut self, change: Option<Lease>) {
        match change {
            Some(lease) if self.candidate.is_news(&lease.record(&self.us)) => {
                self.observe(Some(lease));
            }
            Some(_) if self.lease.is_some() => {}
            _ => self.candidate.doubt(),
        }
    }

    fn observe(&mut self, lease: Option<Lease>) {
        let now = Instant::now();
        self.candidate.observe(now, lease.as_ref().map(|lease| lease.record(&self.us)));
        if let Some(lease) = &lease {
            let until = lease.foreign_holder_until(clock::now());
            self.foreign_holder_until = self.foreign_holder_until.max(until);
            let holder = lease.holder();
            if self.candidate.follows(now) && self.lease.as_ref().map(Lease::holder) != Some(holder)
            {
                let holder = chandler_crds::text::sanitize(holder, 253);
                tracing::info!(lease = self.api.name, holder, "waiting for the Lease");
            }
        }
        self.lease = lease;
    }

    fn failed(&mut self, error: ApiError) {
        self.candidate.failed(Instant::now());
        if self.term.is_some() {
            self.election.0.metrics.count_slow_renewal(&self.api.name);
        }
        let (is_race, error) = (error.is_race(), error.to_string());
        if !is_race && self.last_error.as_ref() != Some(&error) {
            let (lease, namespace) = (&self.api.name, &self.api.namespace);
            tracing::warn!(lease, namespace, %error, "cannot read or write the Lease; retrying");
            self.last_error = Some(error);
        }
    }

    fn publish(&mut self) {
        match (self.candidate.tenure(), &self.term) {
            (Some(tenure), Some(term)) if tenure.epoch == term.epoch => {
                term.last_until(tenure.deadline);
            }
            (Some(tenure), _) => self.begin_term(tenure),
            (None, _) => self.end_term(),
        }
        if self.conditions.is_first() {
            let leader =
                if self.candidate.follows(Instant::now()) { self.lease.as_ref() } else { None };
            // Our own address there was left by an earlier run of this container.
            let address = leader
                .and_then(Lease::api_address)
                .filter(|address| Some(*address) != self.us.api_address.as_deref());
            self.election.set_leader_address(address);
        }
    }

    fn begin_term(&mut self, tenure: Tenure) {
        self.end_term();
        let mut term = Term::endless(tenure.epoch);
        term.unclean = tenure.unclean;
        term.foreign_holder_until = self.foreign_holder_until;
        term.last_until(tenure.deadline);
        tracing::info!(lease = self.api.name, unclean = term.unclean, "became leader");
        if let Some(lock_name) = &self.lock_name {
            self.api.announce(&self.current(), lock_name, &self.us);
        }
        self.election.0.metrics.set_leading(&self.api.name, true);
        self.election.set_term(self.office, Some(term.clone()));
        self.term = Some(term);
    }

    fn end_term(&mut self) {
        if self.term.take().is_some() {
            tracing::info!(lease = self.api.name, "stopped leading");
            self.election.0.metrics.set_leading(&self.api.name, false);
            self.election.set_term(self.office, None);
        }
    }
}

impl Drop for Campaign {
    fn drop(&mut self) {
        self.end_term();
    }
}
