//! The server's side: fills the API's stores from the local controller, from reports, and from the
//! cluster itself.
//!
//! A report passes through `vetting`, `instances` and `merger`. `watches` fills `cluster`, from
//! which `explain`, `native` and `lost` make the rows that nobody reports. `upkeep` is the loop.

mod cluster;
mod explain;
mod extender;
mod gate;
mod instances;
mod lost;
mod merger;
mod metrics;
mod native;
mod offers;
mod provisions;
mod refusal;
mod snapshots;
#[cfg(test)]
mod tests;
mod upkeep;
mod vetting;
mod warnings;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chandler_crds::StoreSource;
use chandler_crds::report::ReportCall;
use futures::stream::{self, BoxStream, StreamExt};
use kube::core::Status;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use smol_str::SmolStr;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use self::extender::Check;
use self::instances::InstanceId;
use self::merger::Merger;
use self::metrics::HubMetrics;
use self::refusal::Refusal;
use super::Outbox;
use super::kind::Stores;
use super::report::{GREETING_PERIOD, Greeting};
use crate::base::config::Config;
use crate::clients::cluster::Api;
use crate::clients::election::{Election, Role};
use crate::parts::provisioner::{ExtenderRequest, FilterReply, HostScore};
use crate::runtime::Handle;

/// How long a shutdown waits for the loop to end the turn that it is in.
const LAST_TURN: Duration = Duration::from_secs(2);

/// Whose rows an API has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApiScope {
    /// Only those of the driver beside it.
    Driver,
    /// Every driver's: it takes reports, and makes rows for the drivers that send none.
    Cluster,
}

/// What stands behind an API server: it decides which replica serves, and with which rows.
#[derive(Clone)]
pub struct Hub(Arc<Shared>);

struct Shared {
    scope: ApiScope,
    config: Config,
    /// The controller in this process.
    local: Option<(Handle, Outbox)>,
    merger: Mutex<Merger>,
    /// A watch has outdated some rows.
    outdated: Notify,
    role: watch::Sender<Role>,
    leader_address: watch::Sender<Option<String>>,
    metrics: HubMetrics,
}

impl Hub {
    /// Takes a store for each kind, and registers the metrics. Of `config`, the hub reads the
    /// election's and the extender's settings.
    pub fn new(
        scope: ApiScope,
        config: Config,
        event_refresh: Duration,
        local: Option<(Handle, Outbox)>,
        stores: &mut impl StoreSource,
        registry: &mut Registry,
    ) -> Self {
        if let Some((_, outbox)) = &local {
            outbox.begin_list();
        }
        Self(Arc::new(Shared {
            scope,
            config,
            local,
            merger: Mutex::new(Merger::new(scope, Stores::new(stores), event_refresh)),
            outdated: Notify::new(),
            role: watch::Sender::new(Role::Vacant),
            leader_address: watch::Sender::new(None),
            metrics: HubMetrics::register(registry),
        }))
    }

    /// Runs until `shutdown`, and then frees the API's Lease. The client must not retry by itself.
    pub async fn run(&self, client: kube::Client, group: &str, shutdown: CancellationToken) {
        let (api, Shared { config, local, role, leader_address, .. }) =
            (Api::new(client), &*self.0);
        let parts = match local {
            Some((handle, _)) => handle.election.clone(),
            None => Election::register(&mut Registry::default()),
        };
        let snapshotter = local.as_ref().and_then(|(handle, _)| handle.snapshotter.as_deref());
        let publish = |now: Role| {
            let address =
                if let Role::Following(address) = &now { Some(address.clone()) } else { None };
            leader_address
                .send_if_modified(|known| std::mem::replace(known, address.clone()) != address);
            role.send_replace(now);
        };
        let stop = CancellationToken::new();
        let stop_upkeep = stop.clone().drop_guard();
        let upkeep_ended = match upkeep::spawn(self.clone(), api.clone(), stop) {
            Ok(ended) => ended,
            Err(error) => return tracing::error!("cannot start the hub's thread: {error}"),
        };
        let role = parts.follow_api_role(&api, config, snapshotter, group, publish, shutdown);
        upkeep_ended.run_until_cancelled(role).await;
        // The runtime may end once this returns, and the loop must not outlive its timers.
        drop(stop_upkeep);
        if timeout(LAST_TURN, upkeep_ended.cancelled()).await.is_err() {
            tracing::warn!("the hub's thread is still busy after {LAST_TURN:?}; stopping anyway");
        }
    }

    /// The address of the replica that serves, while that is another.
    pub fn leader_address(&self) -> watch::Receiver<Option<String>> {
        self.0.leader_address.subscribe()
    }

    /// Fails until every watch has filled.
    pub fn readiness(&self) -> Result<(), String> {
        let cluster = &self.0.merger.lock().cluster;
        let unread = cluster.coverage.keys().filter(|resource| !cluster.knows(**resource));
        match Vec::from_iter(unread.map(ToString::to_string)).join(", ") {
            _ if cluster.coverage.is_empty() => Err("starting".to_owned()),
            names if names.is_empty() => Ok(()),
            names => Err(format!("cannot read these yet: {names}")),
        }
    }

    /// Answers a reporter whose caller has been authorized, with the lines of the reply.
    pub fn take(&self, call: ReportCall) -> Result<BoxStream<'static, Bytes>, Box<Status>> {
        let answer = || {
            let sender = vetting::sender(&call)?;
            self.serving(|merger| merger.instances.count_request(&sender))?;
            let Some(body) = call.body else { return self.greet(sender) };
            let batch = vetting::read(&sender, body)?;
            self.serving(|merger| {
                vetting::check_owner(&sender, &batch, &merger.cluster)?;
                merger.apply(&sender, batch, Instant::now())
            })?;
            let taken = r#"{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Success"}"#;
            Ok(stream::iter([Bytes::from(taken)]).boxed())
        };
        answer().map_err(|refusal: Refusal| refusal.0)
    }

    /// The role is read under the lock, so that nothing is added after the loop has seen it end.
    fn serving<T>(
        &self,
        act: impl FnOnce(&mut Merger) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let merger = &mut *self.0.merger.lock();
        let is_serving = matches!(*self.0.role.borrow(), Role::Serving(_));
        if is_serving { act(merger) } else { Err(Refusal::not_serving()) }
    }

    fn greet(&self, sender: InstanceId) -> Result<BoxStream<'static, Bytes>, Refusal> {
        let id = sender.clone();
        let ended = self.serving(|merger| Ok(merger.instances.watch(sender, Instant::now())))?;
        let pauses = stream::unfold(ended, |mut ended| async {
            timeout(GREETING_PERIOD, &mut ended).await.is_err().then_some(((), ended))
        });
        let hub = self.clone();
        let line = move |()| {
            let Merger { instances, lost, cluster, .. } = &mut *hub.0.merger.lock();
            // Only a caller that has reported is sure to be an instance.
            let unreachable = match instances.get(&id) {
                Some(_) => lost.take_warnings(cluster, &id.driver),
                None => Vec::new(),
            };
            let greeting = Greeting { reporters: instances.watch_count(), unreachable };
            Bytes::from(serde_json::to_string(&greeting).unwrap_or_default() + "\n")
        };
        Ok(stream::iter([()]).chain(pauses).map(line).boxed())
    }

    /// The scheduler extender's `filter`, for the local driver and all that report.
    pub fn filter<'a>(&self, request: &'a ExtenderRequest) -> FilterReply<'a> {
        let mut objections = self.objections(request, Check::Sum);
        // Some drivers report only their roomiest disk, so sums must not rule out every node.
        if !objections.is_empty() && objections.iter().all(Option::is_some) {
            objections = self.objections(request, Check::EachAlone);
        }
        request.filter(objections)
    }

    /// `check` is for the drivers that report. The local one has its ledger.
    fn objections(&self, request: &ExtenderRequest, check: Check) -> Vec<Option<SmolStr>> {
        let mut reported = Vec::new();
        if self.0.scope == ApiScope::Cluster && request.has_claims() {
            reported =
                self.0.merger.lock().objections(request.claims(), request.node_names(), check);
        }
        let own = self.0.local.iter().flat_map(|(handle, _)| handle.objections(request, &reported));
        let mut objections: Vec<_> = own.collect();
        objections.resize(objections.len().max(reported.len()), None);
        for (own, reported) in objections.iter_mut().zip(reported) {
            *own = own.take().or(reported);
        }
        objections
    }

    /// The scheduler extender's `prioritize`. A pod with claims of both kinds gets the mean.
    pub fn prioritize<'a>(&self, request: &'a ExtenderRequest) -> Vec<HostScore<'a>> {
        let own =
            self.0.local.as_ref().map(|(handle, _)| handle.prioritize(request)).unwrap_or_default();
        if self.0.scope == ApiScope::Driver || !request.has_claims() {
            return own;
        }
        let (nodes, scoring) = (request.node_names(), self.0.config.capacity.scoring);
        let reported = self.0.merger.lock().scores(request.claims(), nodes, scoring);
        request.with_scores(own, &reported)
    }
}
