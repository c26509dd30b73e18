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
use axum::Router;
use axum::routing::get;
use chandler_apiserver::{
    Builder, CertificateSource, DEFAULT_SHUTDOWN_DELAY, Limits, ManagedCertificate, Server,
};
use chandler_controller::{Controller, Handle};
use chandler_crds::Sinks;
use prometheus_client::registry::Registry;
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::flags::{ApiSettings, Certificate, Endpoint, Environment, Note, Settings, Tuning};
use crate::{cluster, diagnostics, listen, process_metrics, unregister};

/// Two, so that one long list cannot hold up discovery.
const API_THREADS: usize = 2;

/// Runs until the process is told to stop, or cannot go on.
pub fn run(settings: Settings, env: &Environment) -> Result<()> {
    run_tuned(settings, None, env)
}

/// Like [`run`], but also takes the [`Tuning`] that [`crate::flags::parse_tuned`] returns.
pub fn run_tuned(mut settings: Settings, tuning: Option<Tuning>, env: &Environment) -> Result<()> {
    let tuning = tuning.unwrap_or_else(|| Tuning::default_for(&settings.controller));
    check_socket(&settings.controller.csi_socket)?;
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
    let parts = config.parts.iter().map(|part| part.as_str()).collect::<Vec<_>>().join(",");
    let namespace = config.namespace.clone();

    let mut registry = Registry::default();
    process_metrics::register(&mut registry);
    let unregister = api.clone().filter(|api| api.unregister_with_namespace);
    let mut api = api.map(|api| api_builder(api, &namespace, &mut registry));
    let sinks = api.as_mut().map(sinks);
    let requests = cluster::RequestMetrics::register(&mut registry);
    let client = cluster::measured_client(&cluster, requests.clone())?;
    let mut controller = Controller::new(config, client, sinks, &mut registry)
        .with_event_refresh(tuning.event_refresh)
        .with_resize_timeout(tuning.resize_timeout)
        .with_modify_timeout(tuning.modify_timeout)
        .with_pool_metrics(tuning.pool_metrics);
    if let Some(api) = &mut api {
        controller = controller.with_pools(api.serve());
    }
    let (handle, registry) = (controller.handle(), Arc::new(registry));
    let server = api.map(|api| bind_api(api, &handle, &registry)).transpose()?;
    let router = diagnostics::router(metrics_path, registry, handle.clone());
    diagnostics::spawn(bind_http(&http_endpoints)?, &router, handle)?;

    let version = env!("CARGO_PKG_VERSION");
    info!(version, parts, namespace, server = %cluster.cluster_url, "starting");
    for note in notes {
        match note {
            Note::Info(note) => info!("{note}"),
            Note::Warning(note) => warn!("{note}"),
        }
    }

    let stop_api = CancellationToken::new();
    let api = server.zip(runtime).map(|(server, runtime)| {
        let (stop, shutdown) = (stop_api.clone(), shutdown.clone());
        runtime.spawn(async move {
            // If the API server stops with an error, shut the controller down so that the pod
            // restarts.
            let _drain = shutdown.drop_guard();
            let client = cluster::measured_client(&cluster, requests)?;
            if let Some(api) = unregister {
                tokio::spawn(unregister::with_namespace(client.clone(), namespace, api));
            }
            server.run(client, stop).await.map_err(|error| anyhow!("{error}"))
        })
    });
    let outcome = controller.run(shutdown).await.map_err(|error| anyhow!("{error}"));
    // Stop the API only after the controller: the Service sends discovery here until the pod is
    // gone.
    stop_api.cancel();
    match api {
        Some(api) => outcome.and(api.await.context("the API server failed")?),
        None => outcome,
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

fn api_builder(api: ApiSettings, namespace: &str, registry: &mut Registry) -> Builder {
    let certificate = match api.certificate {
        Certificate::Files { cert, key } => CertificateSource::Files { certificate: cert, key },
        Certificate::Managed { secret } => CertificateSource::Managed(ManagedCertificate {
            namespace: namespace.to_owned(),
            secret,
            service: api.service,
        }),
    };
    let config = chandler_apiserver::Config {
        group: api.group,
        listen: listen::address(api.bind_address, api.port),
        certificate,
        limits: Limits::default(),
        shutdown_delay: DEFAULT_SHUTDOWN_DELAY,
    };
    Server::builder(config, registry)
}

fn sinks(api: &mut Builder) -> Sinks {
    Sinks {
        capacities: api.serve(),
        provisions: api.serve(),
        operations: api.serve(),
        segments: api.serve(),
        queues: api.serve(),
    }
}

fn bind_api(api: Builder, handle: &Handle, registry: &Arc<Registry>) -> Result<Server> {
    let (ready, live, registry) = (handle.clone(), handle.clone(), Arc::clone(registry));
    let metrics = get(move || async move { diagnostics::metrics(&registry) });
    api.readiness(move || ready.readiness())
        .liveness(move || diagnostics::liveness(&live))
        .leader(handle.leader_address())
        .routes(crate::extender::PREFIX, crate::extender::routes(handle.clone()))
        .local_routes("/metrics", Router::new().route("/metrics", metrics))
        .bind()
        .map_err(|error| anyhow!("{error}"))
}
