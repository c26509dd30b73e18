//! Joins the API server to the hub that fills its stores.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use axum::Router;
use axum::routing::get;
use chandler_apiserver::{
    Builder, CertificateSource, DEFAULT_SHUTDOWN_DELAY, Limits, ManagedCertificate, Server,
};
use chandler_controller::config::Config;
use chandler_controller::{ApiScope, Handle, Hub, Outbox};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use crate::diagnostics::{self, Subject};
use crate::flags::{ApiSettings, Certificate};
use crate::{extender, listen, unregister};

/// The API, which has its port once `S` is a [`Server`].
pub struct Api<S> {
    server: S,
    hub: Hub,
    settings: ApiSettings,
    namespace: String,
}

pub type UnboundApi = Api<Builder>;

impl UnboundApi {
    /// `local` is the controller in this process.
    pub fn new(
        settings: ApiSettings,
        scope: ApiScope,
        config: &Config,
        event_refresh: Duration,
        local: Option<(Handle, Outbox)>,
        registry: &mut Registry,
    ) -> Self {
        let namespace = config.namespace.clone();
        let certificate = match settings.certificate.clone() {
            Certificate::Files { cert, key } => CertificateSource::Files { certificate: cert, key },
            Certificate::Managed { secret } => CertificateSource::Managed(ManagedCertificate {
                namespace: namespace.clone(),
                secret,
                service: settings.service.clone(),
            }),
        };
        let server = chandler_apiserver::Config {
            group: settings.group.clone(),
            listen: listen::address(settings.bind_address, settings.port),
            certificate,
            limits: Limits::default(),
            shutdown_delay: DEFAULT_SHUTDOWN_DELAY,
        };
        let mut server = Server::builder(server, registry);
        let hub = Hub::new(scope, config.clone(), event_refresh, local, &mut server, registry);
        if scope == ApiScope::Cluster {
            let hub = hub.clone();
            server = server.reports(move |call| hub.take(call));
        }
        Self { server, hub, settings, namespace }
    }

    pub fn hub(&self) -> Hub {
        self.hub.clone()
    }

    pub fn bind(self, subject: &Subject, registry: &Arc<Registry>) -> Result<Api<Server>> {
        let Self { server, hub, settings, namespace } = self;
        let (ready, live, registry) = (subject.clone(), subject.clone(), Arc::clone(registry));
        let metrics = get(move || async move { diagnostics::metrics(&registry) });
        let server = server
            .readiness(move || ready.readiness())
            .liveness(move || live.liveness())
            .leader(hub.leader_address())
            .routes(extender::PREFIX, extender::routes(hub.clone()))
            .local_routes("/metrics", Router::new().route("/metrics", metrics))
            .bind()
            .map_err(|error| anyhow!("{error}"))?;
        Ok(Api { server, hub, settings, namespace })
    }
}

impl Api<Server> {
    /// Serves until `stop`, or until the server or the hub fails.
    pub async fn run(self, client: kube::Client, stop: CancellationToken) -> Result<()> {
        let Self { server, hub, settings, namespace } = self;
        let group = settings.group.clone();
        if settings.unregister_with_namespace {
            tokio::spawn(unregister::with_namespace(client.clone(), namespace, settings));
        }
        let serve = async {
            server.run(client.clone(), stop.clone()).await.map_err(|error| anyhow!("{error}"))
        };
        let fill = async {
            hub.run(client.clone(), &group, stop.clone()).await;
            if !stop.is_cancelled() {
                bail!("the API's rows are no longer kept");
            }
            Ok(())
        };
        tokio::try_join!(serve, fill).map(drop)
    }
}
