//! Leader election on the Go sidecars' own Leases, so that old and new can overlap in a rollout.
//!
//! `candidate` holds the rules for one Lease, `lease` its stored form and `api` the requests;
//! a `campaign` joins them. A replica takes its other Leases only while it holds the first, so
//! among Chandler replicas one leads every part. A part whose watch is denied does not count.

mod api;
mod campaign;
mod candidate;
mod conditions;
mod epoch;
mod lease;
mod metrics;
mod serving;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::{join_all, try_join, try_join_all};
use prometheus_client::registry::Registry;
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;

use self::campaign::Campaign;
use self::conditions::{Conditions, EarlierPart};
use self::lease::Identity;
#[cfg(test)]
pub use self::lease::lease_name;
pub use self::lease::sanitize_name;
use self::metrics::ElectionMetrics;
pub(crate) use self::serving::Role;
pub use super::term::Term;

use crate::base::config::{self, Config, ElectionConfig, PartConfig};
use crate::base::part::Part;
use crate::clients::cluster::Api;

/// How long a term may stay published past its deadline before the election counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// Why the election cannot run. Everything else is retried.
#[derive(Debug, thiserror::Error)]
pub enum ElectionError {
    /// The durations would let two replicas act at once, or leave no time to renew.
    #[error("the {0}'s leader election needs lease duration > renew deadline > retry period > 0")]
    Timing(config::Part),
    /// kube-apiserver finds the Lease invalid.
    #[error("cannot create the Lease {lease}: {cause}")]
    Refused {
        /// The Lease's name.
        lease: String,
        /// What kube-apiserver said.
        cause: String,
    },
}

/// Whether this replica could do a part's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Eligibility {
    Eligible,
    /// It waits for a cache to fill, or for the driver.
    #[default]
    NotYet,
    /// It may not watch something that the part needs. The other parts go on without it.
    Denied,
}

/// What a Lease is held for.
#[derive(Clone, Copy, Debug)]
enum Office {
    Part(Part),
    Api,
}

impl Office {
    fn index(self) -> usize {
        match self {
            Self::Part(part) => part as usize,
            Self::Api => Part::ALL.len(),
        }
    }

    fn lease_name(self, subject: &str) -> String {
        match self {
            Self::Part(part) => lease::lease_name(part, subject),
            Self::Api => format!("chandler-api-{}", sanitize_name(subject)),
        }
    }

    /// A hub writes no event, so the API's Lease has no name in one.
    fn lock_name(self, subject: &str) -> Option<String> {
        match self {
            Self::Part(part) => Some(lease::lock_name(part, subject)),
            Self::Api => None,
        }
    }
}

/// Tells each part when it may act.
#[derive(Clone, Debug)]
pub struct Election(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// By [`Office::index`].
    terms: [watch::Sender<Option<Term>>; Part::ALL.len() + 1],
    leader_address: watch::Sender<Option<String>>,
    unclean: AtomicBool,
    metrics: ElectionMetrics,
}

impl Election {
    /// An election that has not started, so that no part has a term.
    pub fn register(registry: &mut Registry) -> Self {
        Self(Arc::new(Shared {
            terms: Default::default(),
            leader_address: watch::Sender::default(),
            unclean: AtomicBool::new(false),
            metrics: ElectionMetrics::register(registry),
        }))
    }

    /// The current term of `part`. One term can follow another with no `None` seen in between.
    pub fn term(&self, part: config::Part) -> watch::Receiver<Option<Term>> {
        self.term_of(part.into())
    }

    /// The same for any part.
    pub(crate) fn term_of(&self, part: Part) -> watch::Receiver<Option<Term>> {
        self.0.terms[part as usize].subscribe()
    }

    /// Where the leader serves the API, while the leader is another Chandler replica.
    pub fn leader_address(&self) -> watch::Receiver<Option<String>> {
        self.0.leader_address.subscribe()
    }

    /// Fails only if the election is stuck. A leader that cannot renew steps down and is healthy.
    pub fn health(&self) -> Result<(), String> {
        for (part, term) in Part::ALL.iter().zip(&self.0.terms) {
            let deadline = term.borrow().as_ref().and_then(Term::deadline);
            if deadline.is_some_and(|deadline| deadline.elapsed() > STUCK_AFTER) {
                return Err(format!("the {part}'s Lease was neither renewed nor given up"));
            }
        }
        Ok(())
    }

    /// Has the release on exit tell the next leader that driver calls may still be running.
    pub fn mark_unclean(&self) {
        self.0.unclean.store(true, Ordering::Relaxed);
    }

    /// Competes for the Leases of `parts` while `eligible`, until `release` frees them.
    pub async fn run(
        &self,
        client: kube::Client,
        config: &Config,
        driver_name: &str,
        parts: &[config::Part],
        mut eligible: watch::Receiver<bool>,
        release: CancellationToken,
    ) -> Result<(), ElectionError> {
        let as_eligibility =
            |eligible| if eligible { Eligibility::Eligible } else { Eligibility::NotYet };
        let (sender, receiver) = watch::channel(as_eligibility(*eligible.borrow_and_update()));
        let forward = async {
            while eligible.changed().await.is_ok() {
                sender.send_replace(as_eligibility(*eligible.borrow_and_update()));
            }
            std::future::pending().await
        };
        let parts =
            parts.iter().map(|&part| (part.into(), config.part(part), receiver.clone())).collect();
        let api = Api::new(client);
        tokio::select! {
            biased;
            result = self.run_parts(&api, config, driver_name, parts, release) => result,
            never = forward => never,
        }
    }

    /// The same, with each part eligible by itself.
    pub(crate) async fn run_parts(
        &self,
        api: &Api,
        config: &Config,
        driver_name: &str,
        parts: Vec<(Part, &PartConfig, watch::Receiver<Eligibility>)>,
        release: CancellationToken,
    ) -> Result<(), ElectionError> {
        let us = Identity::new(&config.hostname, config.api_address.clone());
        let (mut campaigns, mut unelected, mut earlier) = (Vec::new(), Vec::new(), Vec::new());
        for (part, common, eligibility) in parts {
            let Some(settings) = &common.election else {
                unelected.push((part, eligibility));
                continue;
            };
            if !is_sound(settings) {
                let refused = || ElectionError::Refused {
                    lease: lease::lease_name(part, driver_name),
                    cause: "it needs lease duration > renew deadline > retry period > 0".to_owned(),
                };
                return Err(part.in_config().map_or_else(refused, ElectionError::Timing));
            }
            let conditions =
                Conditions::Part { own: eligibility.clone(), earlier: earlier.clone() };
            earlier.push(EarlierPart { eligibility, term: self.term_of(part) });
            let campaign = Campaign::new(
                self.clone(),
                api,
                (Office::Part(part), settings),
                driver_name,
                us.clone(),
                conditions,
            );
            campaigns.push(campaign.run(common.timeout, release.clone()));
        }
        let epoch = &OnceCell::new();
        let appointments = unelected.iter().cloned().map(|(part, mut eligibility)| async move {
            let is_eligible =
                eligibility.wait_for(|now| *now == Eligibility::Eligible).await.is_ok();
            if is_eligible {
                let epoch = epoch.get_or_init(|| epoch::next(api, config, driver_name)).await;
                self.set_term(Office::Part(part), Some(Term::endless(*epoch)));
            }
        });
        let appointments = join_all(appointments);
        let appointed = async {
            release.run_until_cancelled(appointments).await;
            release.cancelled().await;
            unelected.iter().for_each(|&(part, _)| self.set_term(Office::Part(part), None));
            Ok(())
        };
        try_join(try_join_all(campaigns), appointed).await?;
        self.set_leader_address(None);
        Ok(())
    }

    fn is_marked_unclean(&self) -> bool {
        self.0.unclean.load(Ordering::Relaxed)
    }

    fn set_term(&self, office: Office, term: Option<Term>) {
        if let Some(previous) = self.0.terms[office.index()].send_replace(term) {
            previous.end();
        }
    }

    fn set_leader_address(&self, address: Option<&str>) {
        self.0.leader_address.send_if_modified(|current| {
            let changed = current.as_deref() != address;
            *current = address.map(str::to_owned);
            changed
        });
    }
}

fn is_sound(config: &ElectionConfig) -> bool {
    config.lease_duration > config.renew_deadline
        && config.renew_deadline > config.retry_period
        && !config.retry_period.is_zero()
}
