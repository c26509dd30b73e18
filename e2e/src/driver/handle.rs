//! A test's view of the driver.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{
    Call, Config, Fault, FaultId, Method, Pool, Segment, Snapshot, Volume,
    backend::{Backend, Change},
    calls::History,
    control::{self, Command},
    controller::{allocate, detach},
};

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads and scripts a test driver. It outlives the driver's restarts, though faults do not.
#[derive(Clone)]
pub struct Driver {
    config: Arc<Config>,
    backend: Arc<Mutex<Backend>>,
    history: Arc<Mutex<History>>,
}

impl Driver {
    /// A handle for the driver that runs, or will run, with `config`.
    pub fn new(config: &Config) -> Self {
        Self {
            config: Arc::new(config.clone()),
            backend: Arc::new(Mutex::new(Backend::new(&config.dir))),
            history: Arc::new(Mutex::new(History::new(&config.dir))),
        }
    }

    /// Waits until the driver listens on all its sockets.
    pub async fn ready(&self) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        while let Err(error) = self.ask(Command::Ping).await {
            ensure!(Instant::now() < deadline, "the test driver did not start: {error:#}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// All volumes, ordered by the text of their IDs.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        let backend = self.backend.clone();
        spawn_blocking(move || Ok(backend.lock().refresh()?.volumes().values().cloned().collect()))
            .await?
    }

    /// The volume with this name, which is also its PersistentVolume's.
    pub async fn volume(&self, name: &str) -> Result<Option<Volume>> {
        let (backend, name) = (self.backend.clone(), name.to_owned());
        spawn_blocking(move || Ok(backend.lock().refresh()?.volume_named(&name).cloned())).await?
    }

    /// All snapshots, those of groups included, ordered by the text of their IDs.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let backend = self.backend.clone();
        spawn_blocking(move || {
            Ok(backend.lock().refresh()?.snapshots().values().cloned().collect())
        })
        .await?
    }

    /// Every attachment, as volume ID and node ID.
    pub async fn attachments(&self) -> Result<Vec<(String, String)>> {
        let pairs =
            |Volume { id, nodes, .. }| nodes.into_iter().map(move |node| (id.clone(), node));
        Ok(self.volumes().await?.into_iter().flat_map(pairs).collect())
    }

    /// All calls, in order of arrival.
    pub async fn calls(&self) -> Result<Vec<Call>> {
        self.calls_where(|_| true).await
    }

    /// The calls of one method, in order of arrival.
    pub async fn calls_of(&self, method: Method) -> Result<Vec<Call>> {
        self.calls_where(move |call| call.method == method).await
    }

    /// Puts a fault in force for the calls that arrive from now on.
    pub async fn inject(&self, fault: Fault) -> Result<FaultId> {
        self.ask(Command::Inject(Box::new(fault))).await?.context("the driver gave no fault ID")
    }

    /// Ends a fault and releases the calls that it holds.
    pub async fn clear(&self, fault: FaultId) -> Result<()> {
        self.ask(Command::Clear(Some(fault))).await.map(drop)
    }

    /// Ends all faults and releases the calls that they hold.
    pub async fn clear_all(&self) -> Result<()> {
        self.ask(Command::Clear(None)).await.map(drop)
    }

    /// Closes an endpoint and its connections, as if that replica's driver had died.
    pub async fn stop_serving(&self, endpoint: &str) -> Result<()> {
        self.ask(Command::Stop(endpoint.to_owned())).await.map(drop)
    }

    /// Opens an endpoint again.
    pub async fn resume_serving(&self, endpoint: &str) -> Result<()> {
        self.ask(Command::Resume(endpoint.to_owned())).await.map(drop)
    }

    /// Adds a pool, or resizes the one with that name and segment.
    pub async fn set_pool(&self, pool: Pool) -> Result<()> {
        self.commit(Change::PutPool(pool)).await
    }

    /// Adds a snapshot that volumes can be restored from.
    pub async fn add_snapshot(&self, id: &str, bytes: i64) -> Result<()> {
        self.commit(Change::PutSnapshot(Snapshot {
            id: id.to_owned(),
            bytes,
            ..Snapshot::default()
        }))
        .await
    }

    /// Removes a snapshot.
    pub async fn remove_snapshot(&self, id: &str) -> Result<()> {
        self.commit(Change::RemoveSnapshot(id.to_owned())).await
    }

    /// Makes a volume in the segment's default pool with no CSI call, as an administrator would.
    pub async fn add_volume(&self, name: &str, bytes: i64, segment: Segment) -> Result<Volume> {
        let (config, name) = (self.config.clone(), name.to_owned());
        self.edit(move |backend| {
            ensure!(backend.volume_named(&name).is_none(), "volume {name} exists");
            let volume = backend.number(Volume { name, bytes, segment, ..Volume::default() });
            allocate(&config, &volume)?;
            backend.commit(Change::PutVolume(volume.clone()))?;
            Ok(volume)
        })
        .await
    }

    /// Detaches a volume behind everyone's back.
    pub async fn drop_attachment(&self, volume_id: &str, node: &str) -> Result<()> {
        let (id, node) = (volume_id.to_owned(), node.to_owned());
        self.edit(move |backend| {
            let volume = backend.volumes().get(&id).filter(|volume| volume.nodes.contains(&node));
            let volume = volume.with_context(|| format!("{id} is not attached to {node}"))?.clone();
            Ok(detach(backend, volume, &node)?)
        })
        .await
    }

    async fn calls_where(
        &self,
        keep: impl Fn(&Call) -> bool + Send + 'static,
    ) -> Result<Vec<Call>> {
        ensure!(self.config.record, "this driver does not record its calls");
        let history = self.history.clone();
        spawn_blocking(move || {
            Ok(history.lock().refresh()?.iter().filter(|call| keep(call)).cloned().collect())
        })
        .await?
    }

    async fn commit(&self, change: Change) -> Result<()> {
        self.edit(|backend| Ok(backend.commit(change)?)).await
    }

    async fn edit<T: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Backend) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let backend = self.backend.clone();
        spawn_blocking(move || backend.lock().transact(edit)).await?
    }

    async fn ask(&self, command: Command) -> Result<Option<FaultId>> {
        control::ask(&self.config.socket(&self.config.control), command).await
    }
}
