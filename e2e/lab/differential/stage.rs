//! Plays one scenario with one implementation.

use std::cell::RefCell;
use std::ops::Deref;

use chandler_e2e::bed::Cast;
use chandler_e2e::driver::Config;
use chandler_e2e::in_tree::Plugin;
use chandler_e2e::prelude::*;
use futures::future::LocalBoxFuture;

use super::in_tree;
use super::record::Record;

/// How long nothing must change before the objects count as settled.
const QUIET: Duration = Duration::from_millis(1500);

/// A setting of the flags and the driver, and what then happens in the cluster.
pub struct Scenario {
    pub name: &'static str,
    /// The snapshotter runs only if one of these is for it.
    pub flags: &'static [(Sidecar, &'static str)],
    pub plugin: Option<&'static Plugin>,
    pub driver: fn(&mut Config),
    pub play: for<'a> fn(&'a Stage<'a>) -> LocalBoxFuture<'a, Result<()>>,
}

/// What a scenario acts on: a bed with the nodes a1, b1, b2 and c1 in the zones a, b and c.
pub struct Stage<'a> {
    bed: &'a Bed,
    pub driver: RunningDriver,
    record: RefCell<Record>,
}

impl Deref for Stage<'_> {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        self.bed
    }
}

pub async fn play(bed: &mut Bed, scenario: &Scenario, cast: Cast<'_>) -> Result<Record> {
    if let Some(plugin) = scenario.plugin {
        bed.migrate_from(plugin);
    }
    for node in ["a1", "b1", "b2", "c1"] {
        let mut csi_node = bed.csi_node(node);
        if scenario.plugin.is_some() {
            csi_node["spec"]["drivers"][0]["nodeID"] = json!(in_tree::node_id(node));
        }
        bed.create(bed.node(node, &node[..1])).await?;
        bed.create(csi_node).await?;
    }
    let driver = bed.driver_with(scenario.driver).await?;
    let mut replicas = cast.start(bed, &[], scenario.flags).await?;
    let flags = scenario.flags.iter().filter(|(sidecar, _)| *sidecar == Sidecar::Snapshotter);
    let flags: Vec<_> = flags.map(|&(_, flag)| flag).collect();
    let takes_snapshots = !flags.is_empty();
    if takes_snapshots {
        replicas.push(cast.snapshotter(bed).args(flags).start().await?);
    }
    let stage = Stage { bed, driver, record: RefCell::default() };
    (scenario.play)(&stage).await?;
    stage.checkpoint("at the end").await?;
    if takes_snapshots {
        stage.delete_contents().await?;
    }
    stage.delete_everything().await?;
    stage.checkpoint("after deletion").await?;
    let calls = stage.driver.calls().await?;
    let mut record = stage.record.take();
    record.add_calls(&calls)?;
    record.anonymize(bed)
}

impl Stage<'_> {
    /// Waits for the objects to settle, and records them.
    pub async fn checkpoint(&self, label: &str) -> Result<()> {
        let objects = eventually("the objects to settle", async || {
            let before = self.objects().await?;
            tokio::time::sleep(QUIET).await;
            ensure!(before == self.objects().await?, "they still change");
            Ok(before)
        });
        let objects = objects.await?;
        self.record.borrow_mut().add_objects(label, objects);
        Ok(())
    }

    async fn objects(&self) -> Result<Vec<(Kind, Value)>> {
        let mut objects = Vec::new();
        for kind in [CLAIM, VOLUME, ATTACHMENT, SNAPSHOT, SNAPSHOT_CONTENT, GROUP_CONTENT] {
            objects.extend(self.list(kind).await?.into_iter().map(|object| (kind, object)));
        }
        Ok(objects)
    }

    /// Creates a claim, and returns its PersistentVolume once it is bound.
    pub async fn provision(&self, claim: Value) -> Result<Value> {
        let claim = self.create(claim).await?;
        self.bound(claim.name()).await
    }

    /// Attaches a PersistentVolume to a node, and waits until that is done.
    pub async fn attach(&self, name: &str, volume: &Value, node: &str) -> Result<()> {
        let attachment = self.create(self.attachment(name, volume.name(), node)).await?;
        let done = |attachment: &Value| attachment["status"]["attached"] == true;
        self.until(ATTACHMENT, attachment.name(), done).await.map(drop)
    }

    async fn delete_contents(&self) -> Result<()> {
        for kind in [GROUP_CONTENT, SNAPSHOT_CONTENT] {
            for content in self.list(kind).await? {
                self.discard(kind, content.name()).await?;
                self.gone(kind, content.name()).await?;
            }
        }
        Ok(())
    }

    async fn delete_everything(&self) -> Result<()> {
        self.driver.clear_all().await?;
        for kind in [POD, ATTACHMENT, CLAIM] {
            for object in self.list(kind).await? {
                let namespace = object.text("/metadata/namespace");
                self.in_namespace(namespace).delete(kind, object.name()).await?;
            }
            wait(&format!("no {}", kind.plural), async || Ok(self.list(kind).await?.is_empty()))
                .await?;
        }
        wait("volumes to be reclaimed", async || {
            let volumes = self.list(VOLUME).await?;
            Ok(volumes.iter().all(|pv| pv["spec"]["persistentVolumeReclaimPolicy"] == "Retain"))
        })
        .await
    }
}
