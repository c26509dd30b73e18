//! Joins the controller, the API server and the HTTP endpoint, and runs them until a signal.
//!
//! The controller has the main thread. The API server has a runtime of its own, so that no
//! reader can slow provisioning and no burst of claims can delay discovery. The HTTP endpoint has a
//! thread too, so that its probes answer while the controller is stuck.

use std::net::TcpListener;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io, process};

use anyhow::{Context, Result, anyhow, bail};
use chandler_controller::config::Config;
use chandler_controller::{ApiScope, Controller, Outbox, Part, Reporter};
use prometheus_client::registry::Registry;
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::api::UnboundApi;
use crate::diagnostics::Subject;
use crate::flags::{Endpoint, Environment, Note, Settings, Sharing, Tuning};
use crate::{cluster, diagnostics, driver_health, listen, process_metrics};

/// Two, so that one long list cannot hold up discovery.
const API_THREADS: usize = 2;

/// Runs until the process is told to stop, or cannot go on.
pub fn run(settings: Settings, env: &Environment) -> Result<()> {
    run_tuned(settings, None, env)
}

/// Like [`run`], but also takes the [`Tuning`] that [`crate::flags::parse_tuned`] returns.
pub fn run_tuned(mut settings: Settings, tuning: Option<Tuning>, env: &Environment) -> Result<()> {
    let tuning = tuning.unwrap_or_else(|| Tuning::default_for(&settings.controller));
    if tuning.sharing != Sharing::Hub {
        check_socket(&settings.controller.csi_socket)?;
    }
    let cluster = cluster::configure(&settings.cluster, env)?;
    let namespace = settings.namespace.take();
    settings.controller.namespace = namespace.unwrap_or_else(|| cluster.default_namespace.clone());

    let main = runtime::Builder::new_current_thread().enable_all().build()?;
    let mut api = runtime::Builder::new_multi_thread();
    api.worker_threads(API_THREADS).thread_name("api").enable_all();
    let api = settings.api.is_some().then(|| api.build()).transpose()?;
    let outcome = main.block_on(serve(settings, tuning, cluster, api.as_ref()));
    // Dropping a runtime would wait for a name lookup that hangs.
    api.into_iter().chain([main]).for_each(Runtime::shutdown_background);
    outcome
}

async fn serve(
    settings: Settings,
    tuning: Tuning,
    cluster: kube::Config,
    runtime: Option<&Runtime>,
) -> Result<()> {
    let Settings { controller: config, api, http_endpoints, metrics_path, notes, .. } = settings;
    let shutdown = watch_signals()?;
    let mut registry = Registry::default();
    process_metrics::register(&mut registry);
    let requests = cluster::RequestMetrics::register(&mut registry);
    let connect = || cluster::measured_client(&cluster, requests.clone());

    let node = config.node_deployment.as_ref().map(|deployment| deployment.node_name.as_str());
    let (outbox, reporter) = match &tuning.sharing {
        Sharing::Report { group } => {
            let outbox = Outbox::for_reporter(node);
            // With a client of its own, so that no report shares a connection with an operation.
            let reporter = (Reporter::new(outbox.clone(), group, &mut registry), connect()?);
            (Some(outbox), Some(reporter))
        }
        Sharing::Alone | Sharing::ClusterWide => (api.is_some().then(Outbox::for_hub), None),
        Sharing::Hub => (None, None),
    };
    let controller = match tuning.sharing {
        Sharing::Hub => None,
        _ => Some(controller(config.clone(), &tuning, connect()?, outbox.as_ref(), &mut registry)),
    };
    let handle = controller.as_ref().map(Controller::handle);
    let scope = if tuning.sharing == Sharing::Alone { ApiScope::Driver } else { ApiScope::Cluster };
    let local = handle.clone().zip(outbox);
    let reporter = reporter.map(|(it, client)| (it.with_controller(handle.clone()), client));
    let api = api.map(|api| {
        UnboundApi::new(api, scope, &config, tuning.event_refresh, local, &mut registry)
    });

    let subject =
        handle.map(Subject::Controller).or(api.as_ref().map(|api| Subject::Hub(api.hub())));
    let (subject, registry) = (subject.context("a hub needs --secure-port")?, Arc::new(registry));
    let api = api.map(|api| api.bind(&subject, &registry)).transpose()?;
    let router = diagnostics::routes(metrics_path, registry, &subject);
    diagnostics::spawn(bind_http(&http_endpoints)?, &router, subject)?;
    if let Some(endpoint) = &tuning.health_endpoint {
        let listener = listen::bind(endpoint, "--health-port or --health-endpoint")?;
        info!(address = %listener.local_addr()?, "serving the driver's health");
        driver_health::spawn(listener, &config.csi_socket, tuning.probe_timeout)?;
    }

    let parts = match controller {
        Some(_) => {
            let snapshotter = tuning.snapshotter.as_ref().map(|_| Part::Snapshotter.as_str());
            let parts = config.parts.iter().map(|part| part.as_str());
            Vec::from_iter(parts.chain(snapshotter)).join(",")
        }
        None => "hub".to_owned(),
    };
    let (version, namespace) = (env!("CARGO_PKG_VERSION"), config.namespace);
    info!(version, parts, namespace, server = %cluster.cluster_url, "starting");
    for note in notes {
        match note {
            Note::Info(note) => info!("{note}"),
            Note::Warning(note) => warn!("{note}"),
        }
    }

    if let Some((reporter, client)) = reporter {
        tokio::spawn(async move { reporter.run(client).await });
    }
    let stop_api = CancellationToken::new();
    let api = api.zip(runtime).map(|(api, runtime)| {
        let (stop, shutdown) = (stop_api.clone(), shutdown.clone());
        runtime.spawn(async move {
            // If the API stops with an error, shut the controller down so that the pod restarts.
            let _drain = shutdown.drop_guard();
            api.run(cluster::measured_client(&cluster, requests)?, stop).await
        })
    });
    let outcome = match controller {
        Some(controller) => controller.run(shutdown).await.map_err(|error| anyhow!("{error}")),
        None => {
            shutdown.cancelled().await;
            Ok(())
        }
    };
    // Stop the API only after the controller: the Service sends discovery here until the pod is
    // gone.
    stop_api.cancel();
    match api {
        Some(api) => outcome.and(api.await.context("the API server failed")?),
        None => outcome,
    }
}

fn controller(
    mut config: Config,
    tuning: &Tuning,
    client: kube::Client,
    outbox: Option<&Outbox>,
    registry: &mut Registry,
) -> Controller {
    // With no Lease to carry it, the address would only make the parts write an epoch for nobody.
    let parts = config.parts.iter().map(|&part| config.part(part));
    let mut parts = parts.chain(tuning.snapshotter.iter().map(|snapshotter| &snapshotter.common));
    if parts.all(|part| part.election.is_none()) {
        config.api_address = None;
    }
    let mut controller = Controller::new(config, client, outbox.map(Outbox::sinks), registry)
        .with_event_refresh(tuning.event_refresh)
        .with_resize_timeout(tuning.resize_timeout)
        .with_modify_timeout(tuning.modify_timeout)
        .with_pool_metrics(tuning.pool_metrics);
    if let Some(snapshotter) = &tuning.snapshotter {
        controller = controller.with_snapshotter(snapshotter.clone());
    }
    match outbox {
        Some(outbox) => controller
            .with_snapshot_rows(outbox.snapshots())
            .with_pools(outbox.pools())
            .with_own_row(outbox.own_row()),
        None => controller,
    }
}

/// A socket that does not exist yet is waited for, but a path that can never be one is a mistake.
fn check_socket(path: &Path) -> Result<()> {
    let shown = path.display();
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => bail!("--csi-address {shown} is a folder, not a socket"),
        Ok(found) if !found.file_type().is_socket() => {
            bail!("--csi-address {shown} is not a socket")
        }
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            bail!("--csi-address {shown}: {error}")
        }
        _ => Ok(()),
    }
}

/// The first signal starts the drain; a second one ends the process at once.
fn watch_signals() -> io::Result<CancellationToken> {
    let shutdown = CancellationToken::new();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let drain = shutdown.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if drain.is_cancelled() {
                warn!("second signal: exiting without the drain");
                process::exit(1);
            }
            info!("signal received: draining");
            drain.cancel();
        }
    });
    Ok(shutdown)
}

fn bind_http(endpoints: &[Endpoint]) -> Result<Vec<TcpListener>> {
    let listeners = endpoints.iter().map(|endpoint| listen::bind(endpoint, "--http-endpoint"));
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    for listener in &listeners {
        info!(address = %listener.local_addr()?, "serving metrics and health");
    }
    Ok(listeners)
}
