//! Starts the controller's tasks, and stops them in order.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::{RowSink, Sinks, SnapshotOperation, StorageController, StoragePool};
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use super::handle::Handle;
use super::{health, lead, parts, rows, startup, status, watches, worker};
use crate::base::config::{Config, Part, SnapshotterConfig};
use crate::cache::settings::DEFAULT_EVENT_REFRESH;
use crate::clients::cluster::Api;
use crate::clients::driver::{ConnectError, DriverError, DriverMetrics, Transport};
use crate::clients::election::{Election, ElectionError};
use crate::engine::events::{EventWriter, Events};
use crate::engine::metrics::Metrics;
use crate::engine::{Context, State};
use crate::parts::provisioner::OwnerError;

/// How long shutdown waits for events that are not written yet. The Leases are free by then.
const EVENT_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Why the controller cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The driver cannot be used, or came back as another driver.
    #[error(transparent)]
    Driver(#[from] ConnectError),
    /// The Leases cannot be held as configured.
    #[error(transparent)]
    Election(#[from] ElectionError),
    /// Per-node mode could not learn the node's topology.
    #[error("--node-deployment needs NodeGetInfo, which failed: {0}")]
    NodeInfo(DriverError),
    /// The native capacity objects cannot have the owner that was asked for.
    #[error(transparent)]
    Owner(#[from] OwnerError),
    /// The driver has no use for any of these parts. None stands for the snapshotter alone.
    #[error("the driver has no capability that the {} could use", part_names(.0))]
    NothingToDo(Vec<Part>),
}

fn part_names(parts: &[Part]) -> String {
    if parts.is_empty() {
        return "snapshotter".to_owned();
    }
    Vec::from_iter(parts.iter().map(|part| part.as_str())).join(" or the ")
}

/// The parts, over one cache.
pub struct Controller {
    config: Config,
    transport: Transport,
    client: kube::Client,
    sinks: Option<Sinks>,
    pools: Option<Arc<dyn RowSink<StoragePool>>>,
    snapshot_rows: Option<Arc<dyn RowSink<SnapshotOperation>>>,
    own_row: Option<Arc<dyn RowSink<StorageController>>>,
    pool_metrics: u16,
    metrics: Metrics,
    driver_metrics: DriverMetrics,
    handle: Handle,
    event_refresh: Duration,
    resize_timeout: Duration,
    modify_timeout: Duration,
}

impl Controller {
    /// Registers the metrics and does nothing else yet. `sinks` is `None` when the API is off.
    /// The client must not retry by itself.
    pub fn new(
        config: Config,
        client: kube::Client,
        sinks: Option<Sinks>,
        registry: &mut Registry,
    ) -> Self {
        Self {
            transport: Transport::unix(&config.csi_socket),
            metrics: Metrics::register(registry),
            driver_metrics: DriverMetrics::register(registry),
            handle: Handle {
                election: Election::register(registry),
                context: Arc::default(),
                health: Arc::default(),
                stopping: CancellationToken::new(),
                snapshotter: None,
            },
            event_refresh: DEFAULT_EVENT_REFRESH,
            resize_timeout: config.resizer.common.timeout,
            modify_timeout: config.resizer.common.timeout,
            config,
            client,
            sinks,
            pools: None,
            snapshot_rows: None,
            own_row: None,
            pool_metrics: 0,
        }
    }

    /// Reaches the driver in another way than through its socket.
    #[must_use]
    pub fn with_transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets how often an event is written again while its reason holds.
    #[must_use]
    pub fn with_event_refresh(self, event_refresh: Duration) -> Self {
        Self { event_refresh, ..self }
    }

    /// Sets the deadline of ControllerExpandVolume, in place of the resizer's timeout.
    #[must_use]
    pub fn with_resize_timeout(self, resize_timeout: Duration) -> Self {
        Self { resize_timeout, ..self }
    }

    /// Sets the deadline of ControllerModifyVolume, in place of the resizer's timeout.
    #[must_use]
    pub fn with_modify_timeout(self, modify_timeout: Duration) -> Self {
        Self { modify_timeout, ..self }
    }

    /// Runs the snapshotter too. Call it before [`Self::handle`].
    #[must_use]
    pub fn with_snapshotter(mut self, snapshotter: SnapshotterConfig) -> Self {
        self.handle.snapshotter = Some(Arc::new(snapshotter));
        self
    }

    /// Hands the rows of `snapshotoperations` to this sink.
    #[must_use]
    pub fn with_snapshot_rows(self, rows: Arc<dyn RowSink<SnapshotOperation>>) -> Self {
        Self { snapshot_rows: Some(rows), ..self }
    }

    /// Hands the rows of `storagepools` to this sink.
    #[must_use]
    pub fn with_pools(self, pools: Arc<dyn RowSink<StoragePool>>) -> Self {
        Self { pools: Some(pools), ..self }
    }

    /// Hands this instance's row of `storagecontrollers` to this sink, while it leads something.
    /// The other sinks then get the rows of whichever parts it leads.
    #[must_use]
    pub fn with_own_row(self, own_row: Arc<dyn RowSink<StorageController>>) -> Self {
        Self { own_row: Some(own_row), ..self }
    }

    /// Exports metrics for each of the fullest pools, up to this many.
    #[must_use]
    pub fn with_pool_metrics(self, pool_metrics: u16) -> Self {
        Self { pool_metrics, ..self }
    }

    /// A handle for health checks and for the API.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs until `shutdown`, then drains and releases the Leases. Its work is not spawned, so a
    /// panic outside an operation ends it, and dropping it stops everything.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), Error> {
        let Self { config, transport, client, sinks, metrics, driver_metrics, handle, .. } = self;
        let (api, snapshotter) = (Api::new(client.clone()), handle.snapshotter.as_deref());
        let (mut settings, driver) = tokio::select! {
            biased;
            () = shutdown.cancelled() => return Ok(()),
            found = startup::discover(config, snapshotter, transport, driver_metrics, &api) => found?,
            never = handle.health.answer_heartbeats() => match never {},
        };
        settings.event_refresh = self.event_refresh;
        settings.resize_timeout = self.resize_timeout;
        settings.modify_timeout = self.modify_timeout;
        settings.pool_metrics = self.pool_metrics;
        let client = health::observed(client, &handle.health, &settings);
        let api = Api::new(client);
        let context = Arc::new(Context::new(
            State::new(Arc::new(settings), sinks, Events::default(), metrics, parts::planner),
            driver,
            api,
        ));
        context.with(|state| {
            (state.rows.pools, state.rows.controller) = (self.pools, self.own_row);
            state.rows.snapshots = self.snapshot_rows;
        });
        let mut events = EventWriter::new(context.events.clone(), &context.settings, |part| {
            context.api_of(part).clone()
        });
        let result = serve(&context, &handle, &mut events, &shutdown).await;
        let _ = tokio::time::timeout(EVENT_FLUSH_TIMEOUT, events.flush()).await;
        result
    }
}

async fn serve(
    context: &Arc<Context>,
    handle: &Handle,
    events: &mut EventWriter,
    shutdown: &CancellationToken,
) -> Result<(), Error> {
    let (settings, stopping) = (&context.settings, &handle.stopping);
    let release = CancellationToken::new();
    let mut failure = None;

    // Each of these is polled only when it was woken.
    let mut tasks: FuturesUnordered<_> = watches::start(context).into_iter().collect();
    handle.context.get_or_init(|| context.clone());
    tasks.extend([
        worker::run_timers(context).boxed(),
        rows::run_rows(context).boxed(),
        rows::run_summary(context).boxed(),
        rows::run_waits(context).boxed(),
        events.run().boxed(),
        status::publish(context, &handle.health).boxed(),
        handle.health.answer_heartbeats().boxed(),
    ]);
    let parts = async {
        join_all(
            settings
                .parts
                .iter()
                .map(|&part| lead::lead(context, &handle.election, part, stopping)),
        )
        .await;
        release.cancel();
        pending().await
    };
    tasks.push(parts.boxed());

    let stop = async {
        tokio::select! {
            biased;
            () = shutdown.cancelled() => {}
            Err(error) = context.driver.monitor() => failure = Some(error),
        }
        stopping.cancel();
        pending().await
    };
    tasks.push(stop.boxed());

    let parts = settings
        .parts
        .iter()
        .map(|&part| (part, settings.part(part), handle.health.eligibility(part)))
        .collect();
    let election = handle.election.run_parts(
        &context.api,
        &settings.config,
        &settings.driver,
        parts,
        release.clone(),
    );
    tokio::select! {
        biased;
        result = election => result?,
        Some(never) = tasks.next() => match never {},
    }
    drop(tasks);
    failure.map_or(Ok(()), |error| Err(error.into()))
}
