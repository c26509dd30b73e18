//! Finds kube-apiserver and the credentials for it.

mod kubeconfig;
mod proxy;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::{HeaderValue, USER_AGENT};
use kube::{Client, Config};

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
    Client::try_from(config.clone()).map_err(|error| {
        anyhow!("cannot use the certificates or credentials for kube-apiserver: {error}")
    })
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
