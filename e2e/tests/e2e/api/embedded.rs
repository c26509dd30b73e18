//! The API server inside the test's process, with rows, limits and a leader that the test sets.

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use chandler_apiserver::{CertificateSource, Config, Limits, Server, Store};
use chandler_crds::{Provision, RowSink};
use chandler_e2e::metrics::Metrics;
use chandler_e2e::prelude::*;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// A mounted route that answers with its server's name and the request's body.
pub const ECHO: &str = "/extra/echo";

pub struct Setup {
    pub name: &'static str,
    pub limits: Limits,
    /// `None` for the files `tls.crt` and `tls.key` in the bed's folder.
    pub certificate: Option<CertificateSource>,
    pub rights: Rights,
    pub shutdown_delay: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            name: "api",
            limits: Limits::default(),
            certificate: None,
            rights: Rights::documented(),
            shutdown_delay: Duration::ZERO,
        }
    }
}

pub struct Embedded {
    pub port: u16,
    pub store: Arc<Store<Provision>>,
    pub leader: watch::Sender<Option<String>>,
    pub shutdown: CancellationToken,
    pub task: AbortOnDropHandle<Result<(), chandler_apiserver::Error>>,
    registry: Registry,
}

impl Setup {
    /// Starts a server whose store is closed, and waits until it knows the cluster's CAs.
    pub async fn start(self, bed: &Bed) -> Result<Embedded> {
        let waits = self.certificate.is_none();
        let account = bed.account(self.name, &self.rights).await?;
        bed.allow_authentication_lookup(&account).await?;
        let config = Config {
            group: bed.api_group.clone(),
            listen: ([127, 0, 0, 1], 0).into(),
            certificate: self.certificate.map_or_else(|| shared_files(bed), Ok)?,
            limits: self.limits,
            shutdown_delay: self.shutdown_delay,
        };
        let mut registry = Registry::default();
        let mut builder = Server::builder(config, &mut registry);
        let store = builder.serve();
        let (leader, shutdown) = (watch::Sender::new(None), CancellationToken::new());
        let echo = post(async move |body: String| format!("{} got {body}", self.name));
        let builder = builder.leader(leader.subscribe());
        let server = builder.routes("/extra", Router::new().route(ECHO, echo)).bind()?;
        let port = server.address().port();
        let client = chandler_e2e::cluster::client(&account.kubeconfig).await?;
        let task = AbortOnDropHandle::new(tokio::spawn(server.run(client, shutdown.clone())));
        if waits {
            let probe = super::direct::Direct::admin(bed, port).await?;
            wait("the server to be ready", async || Ok(probe.code("/readyz").await? == 200))
                .await?;
        }
        Ok(Embedded { port, store, leader, shutdown, task, registry })
    }

    /// The same, with the store open and holding rows of these names.
    pub async fn serving(self, bed: &Bed, names: &[&str]) -> Result<Embedded> {
        let server = self.start(bed).await?;
        server.store.open(1, names.iter().map(|name| row(bed, name, "")).collect::<Result<_>>()?);
        Ok(server)
    }
}

impl Embedded {
    pub fn follow(&self, port: u16) {
        self.leader.send_replace(Some(format!("127.0.0.1:{port}")));
    }

    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)?;
        Ok(Metrics { text }.sum(&format!("chandler_api_{name}"), labels))
    }
}

fn shared_files(bed: &Bed) -> Result<CertificateSource> {
    let (certificate, key) = (bed.dir.join("tls.crt"), bed.dir.join("tls.key"));
    if !certificate.exists() {
        bed.cluster.pki.serving.issue_server(&[&bed.service_host()])?.write(&bed.dir, "tls")?;
    }
    Ok(CertificateSource::Files { certificate, key })
}

/// A row in the bed's namespace.
pub fn row(bed: &Bed, name: &str, message: &str) -> Result<Provision> {
    Ok(serde_json::from_value(json!({
        "metadata": {"namespace": bed.namespace, "name": name},
        "spec": {"driver": bed.driver_name, "storageClassName": "fast", "volumeName": name},
        "status": {
            "phase": "Queued",
            "reason": "AwaitingWorker",
            "message": message,
            "since": "2026-01-01T00:00:00Z",
            "attempts": 0,
        },
    }))?)
}
