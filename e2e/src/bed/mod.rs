//! One test's share of a cluster: its own driver name, namespace, nodes, classes and API group.

mod account;
mod aggregation;
mod backend;
mod builders;
mod cast;
mod launch;
mod page;
pub mod snapshots;
mod teardown;

use std::ffi::OsStr;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::timeout;

pub use self::account::Account;
pub use self::backend::RunningDriver;
pub use self::cast::Cast;
pub use self::launch::{Launch, Replica, http_get};
pub use self::page::Page;
use crate::cluster::{Cluster, ClusterOptions};
use crate::in_tree::Plugin;
use crate::keeper;
use crate::kind::{ATTACHMENT, CSI_DRIVER, Kind, NAMESPACE, VOLUME};
use crate::object::Object;
use crate::process::output;
use crate::proxy::Proxy;
use crate::rest::Rest;
use crate::wait::{DEADLINE, eventually};

/// The label that ties a bed's pods to its nodes.
pub const OWNER_LABEL: &str = "e2e.chandler.dev/bed";

/// Ends a test that hangs outside any wait.
const TEST_LIMIT: Duration = Duration::from_mins(6);

/// A test's surroundings. It derefs to an administrator's [`Rest`] client.
pub struct Bed {
    /// The cluster, which other tests may be using too.
    pub cluster: Arc<Cluster>,
    /// The CSI driver's name.
    pub driver_name: String,
    /// The node label that the driver's topology uses.
    pub topology_key: String,
    /// The in-tree plugin that the driver replaces; see [`Self::migrate_from`].
    pub plugin: Option<&'static Plugin>,
    /// The group that Chandler serves.
    pub api_group: String,
    /// A scratch folder. Each `*.log` below it is shown on failure.
    pub dir: PathBuf,
    /// Where the driver listens.
    pub socket: PathBuf,
    rest: Rest,
    replicas: AtomicU32,
    _folder: TempDir,
}

impl Deref for Bed {
    type Target = Rest;

    fn deref(&self) -> &Rest {
        &self.rest
    }
}

impl Bed {
    /// Runs a test on the shared cluster.
    pub fn test(body: impl AsyncFnOnce(&mut Bed) -> Result<()>) -> Result<()> {
        Self::test_on(Cluster::shared(), body)
    }

    /// Runs a test on a cluster of its own.
    pub fn private(
        options: ClusterOptions,
        body: impl AsyncFnOnce(&mut Bed) -> Result<()>,
    ) -> Result<()> {
        Self::test_on(Cluster::start(options), body)
    }

    fn test_on(
        cluster: impl Future<Output = Result<Arc<Cluster>>>,
        body: impl AsyncFnOnce(&mut Bed) -> Result<()>,
    ) -> Result<()> {
        // The worker keeps proxies and connections going while the test itself blocks.
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        runtime.block_on(Box::pin(async {
            let limited = async |bed: &mut Bed| {
                timeout(TEST_LIMIT, Box::pin(body(bed))).await.context("the test hung")?
            };
            Self::run(cluster.await?, limited).await
        }))
    }

    /// Runs `body` in a new bed on `cluster`, with names that no other bed has.
    pub async fn run<T>(
        cluster: Arc<Cluster>,
        body: impl AsyncFnOnce(&mut Bed) -> Result<T>,
    ) -> Result<T> {
        static BEDS: AtomicU32 = AtomicU32::new(1);
        let id = format!("t{}", BEDS.fetch_add(1, Ordering::Relaxed));
        let mut bed = Self::open(cluster, &id).await?;
        bed.rest.prefix = format!("{id}-");
        bed.api_group = format!("{id}.{}", chandler_crds::DEFAULT_GROUP);
        bed.host(body).await
    }

    /// Runs `body` alone on `cluster`, in the namespace `name`, with no prefix and the default group.
    pub async fn run_alone<T>(
        cluster: Arc<Cluster>,
        name: &str,
        body: impl AsyncFnOnce(&mut Bed) -> Result<T>,
    ) -> Result<T> {
        Self::open(cluster, name).await?.host(body).await
    }

    async fn open(cluster: Arc<Cluster>, id: &str) -> Result<Self> {
        let folder = keeper::scratch(&format!("{id}-"))?;
        let mut rest = Rest::new(cluster.client().await?, id);
        if let Some(version) = cluster.attributes_class_version() {
            rest.attributes_class_version = version;
        }
        rest.create(NAMESPACE.named(id)).await?;
        Ok(Self {
            cluster,
            driver_name: format!("{id}.csi.chandler.dev"),
            topology_key: format!("{id}.csi.chandler.dev/zone"),
            plugin: None,
            api_group: chandler_crds::DEFAULT_GROUP.to_owned(),
            dir: folder.path().to_owned(),
            socket: folder.path().join("csi.sock"),
            rest,
            replicas: AtomicU32::new(0),
            _folder: folder,
        })
    }

    async fn host<T>(mut self, body: impl AsyncFnOnce(&mut Bed) -> Result<T>) -> Result<T> {
        let outcome = AssertUnwindSafe(Box::pin(body(&mut self))).catch_unwind().await;
        if !matches!(outcome, Ok(Ok(_))) {
            let report = timeout(DEADLINE, self.report()).await;
            eprintln!("{}", report.as_deref().unwrap_or("kube-apiserver does not answer"));
        }
        // A cluster that nobody else holds is about to end.
        let cleaned = match Arc::strong_count(&self.cluster) {
            1 => Ok(()),
            _ => eventually("the clean-up", async || self.clean_up().await).await,
        };
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        cleaned.map(|()| value)
    }

    /// Makes the driver, the zones and the nodes resemble those of a plugin's driver. Two beds that
    /// do so for one plugin must not be on a cluster at once.
    pub fn migrate_from(&mut self, plugin: &'static Plugin) {
        plugin.driver.clone_into(&mut self.driver_name);
        plugin.zone_key.clone_into(&mut self.topology_key);
        self.plugin = Some(plugin);
    }

    /// This bed's objects of a kind, in all of its namespaces.
    pub async fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        if kind.is_namespaced() {
            for namespace in self.namespaces() {
                objects.extend(self.list_at(&self.in_namespace(&namespace).path(kind)).await?);
            }
        } else {
            objects = self.list_at(&self.path(kind)).await?;
            objects.retain(|object| {
                let driver = match kind {
                    VOLUME => object.text("/spec/csi/driver"),
                    ATTACHMENT => object.text("/spec/attacher"),
                    CSI_DRIVER => object.name(),
                    _ => "",
                };
                let is_in_tree = self.plugin.is_some_and(|it| object["spec"][it.field].is_object())
                    && object.text("/spec/storageClassName").starts_with(&self.prefix);
                is_in_tree || driver == self.driver_name || object.name().starts_with(&self.prefix)
            });
        }
        Ok(objects)
    }

    fn namespaces(&self) -> Vec<String> {
        let created = self.created.lock();
        created
            .iter()
            .filter(|(kind, ..)| *kind == NAMESPACE)
            .map(|(.., name)| name.clone())
            .collect()
    }

    /// Waits until a PersistentVolume is attached to a node, and returns the VolumeAttachment.
    pub async fn attached(&self, volume: &str) -> Result<Value> {
        eventually(&format!("{volume} to be attached"), async || {
            let mut attachments = self.list(ATTACHMENT).await?.into_iter();
            attachments
                .find(|attachment| {
                    attachment.text("/spec/source/persistentVolumeName") == volume
                        && attachment["status"]["attached"] == true
                })
                .context("no VolumeAttachment says so")
        })
        .await
    }

    /// A proxy in front of kube-apiserver, for [`Launch::through`].
    pub async fn proxy(&self) -> Result<Proxy> {
        Proxy::to(&[self.cluster.port]).await
    }

    /// kubectl as an administrator in this bed's namespace, with a discovery cache of its own.
    pub fn kubectl_command(&self) -> Result<Command> {
        let mut command = keeper::command(self.cluster.bin().join("kubectl"))?;
        command.env_clear().env("HOME", &self.dir).env("KUBECONFIG", &self.cluster.kubeconfig);
        command.args(["--namespace", &self.namespace]);
        Ok(command)
    }

    /// Runs kubectl and returns its standard output. A failure carries all its output.
    pub async fn kubectl(
        &self,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let mut command = self.kubectl_command()?;
        command.args(args);
        output(command).await
    }
}
