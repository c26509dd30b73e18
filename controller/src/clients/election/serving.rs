//! Decides which replica serves the API.
//!
//! The leader of the parts does. But the API must also answer while nobody leads them, and a hub has
//! none, so it has a Lease of its own, which a new leader of the parts takes at once.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::campaign::Campaign;
use super::conditions::{Conditions, next_value};
use super::lease::Identity;
use super::{Election, Office, epoch};
use crate::base::config::{Config, ElectionConfig, SnapshotterConfig};
use crate::base::part;
use crate::clients::cluster::Api;

/// How long a replica knows of nobody to forward to before it serves what it has. That happens when
/// the Lease may not be written, or when its holder gives no address.
const VACANCY: Duration = Duration::from_secs(10);

/// What a replica does with an API request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// It answers. The epoch is greater than that of any earlier server.
    Serving(u64),
    /// It forwards to this address.
    Following(String),
    Vacant,
}

impl Election {
    /// Tells `publish` of each role until `release`. `self` is the election of this replica's parts.
    pub(crate) async fn follow_api_role(
        &self,
        api: &Api,
        config: &Config,
        snapshotter: Option<&SnapshotterConfig>,
        group: &str,
        publish: impl Fn(Role) + Send + Sync,
        release: CancellationToken,
    ) {
        let parts = part::configured(config, snapshotter);
        let elected: Vec<_> =
            parts.filter_map(|(part, common)| Some((part, common.election.as_ref()?))).collect();
        let Some(&(_, settings)) = elected.first() else {
            let serve = async { publish(Role::Serving(epoch::next(api, config, group).await)) };
            release.run_until_cancelled(serve).await;
            return release.cancelled().await;
        };
        // Its metrics go nowhere: alerts take `leader_election_master_status` for the parts'.
        let own = Self::register(&mut Registry::default());
        let mut terms = Vec::from_iter(elected.iter().map(|&(part, _)| self.term_of(part)));
        let conditions = Conditions::Api { terms: terms.clone(), leader: self.leader_address() };
        terms.push(own.0.terms[Office::Api.index()].subscribe());
        let leaders = [own.leader_address(), self.leader_address()];
        let us = Identity::new(&config.hostname, config.api_address.clone());
        let campaign =
            Campaign::new(own, api, (Office::Api, &timings(settings)), group, us, conditions);
        let compete = async {
            if let Err(error) = campaign.run(Duration::ZERO, release.clone()).await {
                tracing::warn!("{error}");
                release.cancelled().await;
            }
        };
        let alone = || epoch::next(api, config, group);
        tokio::select! {
            biased;
            () = compete => {}
            never = follow(terms, leaders, alone, publish) => match never {},
        }
    }
}

async fn follow<Epoch: Future<Output = u64>>(
    mut terms: Vec<watch::Receiver<Option<super::Term>>>,
    mut leaders: [watch::Receiver<Option<String>>; 2],
    epoch_alone: impl Fn() -> Epoch,
    publish: impl Fn(Role),
) -> Infallible {
    loop {
        let epochs =
            terms.iter_mut().filter_map(|term| Some(term.borrow_and_update().as_ref()?.epoch));
        let epoch = epochs.max();
        let [holder, leader] = leaders.each_mut().map(|leader| leader.borrow_and_update().clone());
        let role = match (epoch, holder.or(leader)) {
            (Some(epoch), _) => Role::Serving(epoch),
            (None, Some(address)) => Role::Following(address),
            (None, None) => Role::Vacant,
        };
        let is_vacant = role == Role::Vacant;
        publish(role);
        let serve_alone = async {
            if is_vacant {
                sleep(VACANCY).await;
                publish(Role::Serving(epoch_alone().await));
            }
            pending::<Infallible>().await
        };
        let mut changes = Vec::from_iter(terms.iter_mut().map(|term| next_value(term).boxed()));
        changes.extend(leaders.iter_mut().map(|leader| next_value(leader).boxed()));
        tokio::select! {
            biased;
            _ = select_all(changes) => {}
            never = serve_alone => match never {},
        }
    }
}

/// Some charts give the parts Leases of minutes. The API must be back sooner.
fn timings(parts: &ElectionConfig) -> ElectionConfig {
    let usual = ElectionConfig::default();
    let timings = if parts.lease_duration < usual.lease_duration { parts.clone() } else { usual };
    ElectionConfig {
        namespace: parts.namespace.clone(),
        // Whoever selects Leases by their labels is looking for the parts'.
        labels: Default::default(),
        release_on_exit: true,
        ..timings
    }
}
