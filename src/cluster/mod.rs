//! Finds kube-apiserver and the credentials for it.

mod proxy;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::{HeaderValue, USER_AGENT};
use kube::config::{Kubeconfig, KubeconfigError};
use kube::{Client, Config};

use crate::flags::{ClusterSettings, Environment};

/// The client settings for the cluster. Nothing is sent yet.
pub fn configure(settings: &ClusterSettings, env: &Environment) -> Result<Config> {
    let master = settings.master.as_deref().map(parse_master).transpose()?;
    let (mut config, own_proxy) = match (&settings.kubeconfigs[..], &master) {
        ([], Some(master)) => (Config::new(master.clone()), None),
        ([], None) => (in_pod(env)?, None),
        (paths, _) => from_kubeconfigs(paths)?,
    };
    config.cluster_url = master.unwrap_or(config.cluster_url);
    config.proxy_url = match own_proxy {
        Some(proxy) => Some(proxy),
        None => proxy::for_server(&config.cluster_url, env)?,
    };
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

/// Also returns the proxy that the kubeconfig itself names.
fn from_kubeconfigs(paths: &[impl AsRef<Path>]) -> Result<(Config, Option<http::Uri>)> {
    let mut merged = Kubeconfig::default();
    for path in paths.iter().map(AsRef::as_ref) {
        let next = Kubeconfig::read_from(path).and_then(|next| merged.merge(next));
        merged = next.map_err(|error| explain(&path.display().to_string(), error))?;
    }
    let own_proxy = take_proxy(&mut merged).map(|proxy| proxy.parse()).transpose();
    let names: Vec<_> = paths.iter().map(|path| path.as_ref().display().to_string()).collect();
    let config = Config::try_from(merged).map_err(|error| explain(&names.join(":"), error))?;
    let url = &config.cluster_url;
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https")),
        "cannot use kubeconfig {}: the server must start with https://",
        names.join(":")
    );
    Ok((config, own_proxy.context("invalid proxy-url in the kubeconfig")?))
}

fn take_proxy(kubeconfig: &mut Kubeconfig) -> Option<String> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|context| context.name == *current)?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = kubeconfig.clusters.iter_mut().find(|cluster| cluster.name == *name)?;
    cluster.cluster.as_mut()?.proxy_url.take().filter(|proxy| !proxy.is_empty())
}

fn explain(file: &str, error: KubeconfigError) -> anyhow::Error {
    let cause = match error {
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        // The parser's own message quotes the file, which holds credentials.
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => format!("line {}, column {} is not valid there", at.line(), at.column()),
            None => "it is not a kubeconfig".to_owned(),
        },
        KubeconfigError::CurrentContextNotSet => "it has no current-context".to_owned(),
        other => other.to_string(),
    };
    anyhow!("cannot use kubeconfig {file}: {cause}")
}
