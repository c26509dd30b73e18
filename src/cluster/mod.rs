//! Finds kube-apiserver and the credentials for it.

mod connector;
mod kubeconfig;
mod metrics;
mod proxy;
mod token;
mod transport;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::{AUTHORIZATION, HeaderValue, USER_AGENT};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::ServiceBuilder;

use self::connector::Connector;
pub use self::connector::prefer_x25519;
pub(crate) use self::metrics::RequestMetrics;
use self::token::TokenFile;
use self::transport::Transport;
use crate::flags::{ClusterSettings, Environment};

/// The client settings for the cluster. Nothing is sent yet.
pub fn configure(settings: &ClusterSettings, env: &Environment) -> Result<Config> {
    let master = settings.master.as_deref().map(parse_master).transpose()?;
    let mut config = match (&settings.kubeconfigs[..], &master) {
        ([], Some(master)) => Config::new(master.clone()),
        ([], None) => in_pod(env)?,
        (paths, _) => kubeconfig::load(paths, settings.context.as_deref())?,
    };
    config.cluster_url = master.unwrap_or(config.cluster_url);
    if config.proxy_url.is_none() {
        config.proxy_url = proxy::for_server(&config.cluster_url, env)?;
    }
    // The controller bounds, slows and retries its own requests.
    config.default_retry = false;
    let agent = HeaderValue::from_static(concat!("chandler/", env!("CARGO_PKG_VERSION")));
    config.headers.push((USER_AGENT, agent));
    Ok(config)
}

/// A client whose connections run on the current runtime.
pub fn client(config: &Config) -> Result<Client> {
    measured_client(config, RequestMetrics::default())
}

/// The same, with its requests counted in `metrics`.
pub(crate) fn measured_client(config: &Config, metrics: RequestMetrics) -> Result<Client> {
    build(config.clone(), metrics).map_err(|error| {
        anyhow!("cannot use the certificates or credentials for kube-apiserver: {error}")
    })
}

/// Builds kube's layers on our own transport, because kube's speaks only HTTP/1.1 and cannot ping.
fn build(mut config: Config, metrics: RequestMetrics) -> Result<Client> {
    let token_file = TokenFile::take_from(&mut config.auth_info)?.map(Arc::new);
    let transport = Arc::new(Transport::new(Connector::new(&config)?, metrics));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |mut request: http::Request<Body>| {
            if let Some(file) = &token_file {
                request.headers_mut().insert(AUTHORIZATION, file.header());
            }
            let transport = transport.clone();
            async move { transport.send(request).await }
        });
    Ok(Client::new(service, config.default_namespace))
}

fn parse_master(master: &str) -> Result<http::Uri> {
    let url = if master.contains("://") { master.to_owned() } else { format!("https://{master}") };
    url.parse().with_context(|| format!("invalid value {master:?} for --master"))
}

fn in_pod(env: &Environment) -> Result<Config> {
    ensure!(
        env.get("KUBERNETES_SERVICE_HOST").is_some(),
        "no cluster to connect to: outside a pod, set --kubeconfig or KUBECONFIG"
    );
    Config::incluster().map_err(|error| anyhow!("cannot use the pod's service account: {error}"))
}
