//! A real control plane on loopback: etcd, kube-apiserver, the controller manager, the scheduler.

mod audit;
mod backup;
mod components;
pub mod definitions;
pub mod pki;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::OnceCell;

pub use self::audit::Request;
pub use self::backup::EtcdSnapshot;
use self::components::Components;
use self::pki::Pki;
use crate::process::{Process, free_port};
use crate::rest::Rest;
use crate::{keeper, tools};

/// How a cluster differs from the shared one.
pub struct ClusterOptions {
    /// Whether service accounts' requests are logged, for [`Cluster::requests`].
    pub audit: bool,
    /// Whether the ProvisionJournal CRD is installed.
    pub journal: bool,
    /// Whether the snapshot and ReferenceGrant CRDs are installed.
    pub snapshots: bool,
    /// Set where pods really run: the address at which they reach kube-apiserver, with their tokens.
    pub service_ip: Option<&'static str>,
    /// A merge patch for the scheduler's configuration.
    pub scheduler: Value,
    /// More flags for kube-apiserver. A later flag beats an earlier one.
    pub api_server_args: Vec<String>,
    /// More flags for kube-controller-manager.
    pub controller_manager_args: Vec<String>,
}

impl Default for ClusterOptions {
    fn default() -> Self {
        Self {
            audit: true,
            journal: true,
            snapshots: true,
            service_ip: None,
            scheduler: json!({}),
            api_server_args: Vec::new(),
            controller_manager_args: Vec::new(),
        }
    }
}

/// A running control plane. Dropping it ends its processes and removes its files.
pub struct Cluster {
    /// kube-apiserver's port on 127.0.0.1.
    pub port: u16,
    /// An administrator's kubeconfig.
    pub kubeconfig: PathBuf,
    /// The certificate authorities.
    pub pki: Pki,
    /// The default scheduler.
    pub scheduler: Process,
    /// kube-controller-manager.
    pub controller_manager: Process,
    /// kube-apiserver.
    pub api_server: Process,
    etcd: Process,
    components: Components,
    etcd_data: TempDir,
    _folder: TempDir,
}

impl Cluster {
    /// The cluster that this process's tests share. It starts on first use.
    pub async fn shared() -> Result<Arc<Self>> {
        static SHARED: OnceCell<Result<Arc<Cluster>>> = OnceCell::const_new();
        match SHARED.get_or_init(|| Self::start(ClusterOptions::default())).await {
            Ok(cluster) => Ok(cluster.clone()),
            Err(error) => Err(anyhow!("the shared cluster did not start: {error:#}")),
        }
    }

    /// Starts a new cluster.
    pub async fn start(options: ClusterOptions) -> Result<Arc<Self>> {
        let (folder, data) = (keeper::scratch("cluster-")?, keeper::memory_scratch("etcd-")?);
        let dir = folder.path();
        let components = Components::new(tools::kubernetes()?, dir).await?;
        let (pki, port) = (Pki::new(dir)?, free_port()?);

        let token = rcgen::KeyPair::generate()?.serialize_der();
        let token = BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, &token));
        fs::write(dir.join("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
        let kubeconfig = dir.join("kubeconfig");
        fs::write(&kubeconfig, kubeconfig_for(&pki, port, &token, "default").to_string())?;

        let (etcd, etcd_url) = components.etcd(data.path())?;
        let api_server = components.api_server(port, &etcd_url, &pki, &options)?;
        let rest = Rest::new(client(&kubeconfig).await?, "default");
        let started = ready(&api_server, &rest).await;
        etcd.ensure_running().and(started)?;
        let controller_manager = components.controller_manager(&options)?;
        let scheduler =
            components.scheduler("default-scheduler", options.scheduler.clone(), &[])?;
        definitions::install(&rest, &options).await?;
        Ok(Arc::new(Self {
            port,
            kubeconfig,
            pki,
            scheduler,
            controller_manager,
            api_server,
            etcd,
            components,
            etcd_data: data,
            _folder: folder,
        }))
    }

    /// Kubernetes's minor version, such as 34.
    pub fn minor(&self) -> u32 {
        self.components.minor
    }

    /// The API version of VolumeAttributesClass, on a cluster that has that kind.
    pub fn attributes_class_version(&self) -> Option<&'static str> {
        match self.minor() {
            34.. => Some("storage.k8s.io/v1"),
            _ => self.components.attributes_classes_are_beta().then_some("storage.k8s.io/v1beta1"),
        }
    }

    /// The folder of Kubernetes's programs.
    pub fn bin(&self) -> &Path {
        &self.components.bin
    }

    /// The folder of the control plane's logs and keys.
    pub fn dir(&self) -> &Path {
        &self.components.dir
    }

    /// An administrator's client, for use on the current runtime.
    pub async fn client(&self) -> Result<kube::Client> {
        client(&self.kubeconfig).await
    }

    /// A kubeconfig for this cluster as reached on `port`.
    pub fn kubeconfig_for(&self, port: u16, token: &str, namespace: &str) -> Value {
        kubeconfig_for(&self.pki, port, token, namespace)
    }

    /// Kills kube-apiserver if it runs, starts it again and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.api_server.restart().await?;
        ready(&self.api_server, &Rest::new(self.client().await?, "default")).await
    }

    /// Starts another scheduler, for pods with this `schedulerName`. `config` is a merge patch.
    pub fn start_scheduler(&self, name: &str, config: Value, args: &[&str]) -> Result<Process> {
        self.components.scheduler(name, config, args)
    }

    /// Every request that the service account `user` has made, in order.
    pub fn requests(&self, user: &str) -> Result<Vec<Request>> {
        audit::requests(self.dir(), user)
    }
}

/// A client for a kubeconfig file.
pub async fn client(kubeconfig: &Path) -> Result<kube::Client> {
    Ok(client_config(kubeconfig).await?.try_into()?)
}

/// The settings of such a client.
pub async fn client_config(kubeconfig: &Path) -> Result<kube::Config> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    config.default_retry = false;
    Ok(config)
}

fn kubeconfig_for(pki: &Pki, port: u16, token: &str, namespace: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{
            "name": "test",
            "context": {"cluster": "test", "user": "test", "namespace": namespace},
        }],
        "clusters": [{"name": "test", "cluster": {
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority-data": BASE64_STANDARD.encode(pki.serving.pem()),
        }}],
        "users": [{"name": "test", "user": {"token": token}}],
    })
}

async fn ready(api_server: &Process, rest: &Rest) -> Result<()> {
    api_server.until("to be ready", async || rest.get_text("/readyz").await.map(drop)).await
}
