//! The users: each takes one claim after another through its life.

use std::convert::Infallible;

use chandler_e2e::prelude::*;
use chandler_e2e::rest::status_code;
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::Run;

/// Faults follow each other closely, so a user may have to sit out several.
const PATIENCE: Duration = Duration::from_mins(3);

/// Each has one node of the same name.
const ZONES: [&str; 3] = ["a", "b", "c"];
const NODE_STATUS_PERIOD: Duration = Duration::from_secs(5);
const CLASSES: [&str; 5] = ["immediate", "immediate", "late", "late", "retaining"];

pub async fn prepare(bed: &Bed) -> Result<()> {
    for zone in ZONES {
        bed.add_node(zone, zone).await?;
    }
    bed.create(bed.class("immediate")).await?;
    bed.create(bed.late_class("late")).await?;
    bed.create(bed.class("retaining").with(json!({"reclaimPolicy": "Retain"}))).await.map(drop)
}

/// Posts each node's status, as its kubelet would.
///
/// After a failed attach, kube-controller-manager takes the volume for mounted until the Node next
/// changes, and asks for no detach for six minutes (kubernetes/kubernetes#117042).
pub async fn kubelets(bed: &Bed) -> Infallible {
    loop {
        sleep(NODE_STATUS_PERIOD).await;
        for zone in ZONES {
            // This fails while kube-apiserver is away, and the next round makes up for it.
            bed.post_node_status(zone).await.ok();
        }
    }
}

pub async fn user(run: &Run<'_>, number: u16, mut rng: Rng) -> Result<()> {
    for serial in (0u32..).take_while(|_| Instant::now() < run.ends) {
        let mut story = Story { run, name: format!("user{number}-{serial}"), rng: rng.fork() };
        if let Err(error) = story.play().await {
            run.audit.violated(format!("{} did not settle: {error:#}", story.name));
        }
    }
    Ok(())
}

struct Story<'a> {
    run: &'a Run<'a>,
    /// Of the claim and of its pod.
    name: String,
    rng: Rng,
}

impl Story<'_> {
    async fn play(&mut self) -> Result<()> {
        let (bed, name) = (self.run.bed, self.name.clone());
        let class = CLASSES[self.rng.usize(..CLASSES.len())];
        let has_pod = class == "late" || self.rng.bool();
        self.create(bed.claim(&name, class, "1Mi")).await?;
        if has_pod {
            self.create(bed.pod(&name, &[&name])).await?;
        }
        if class != "retaining" && self.rng.u8(..3) == 0 {
            self.pause().await;
            self.run.operations.count("claims deleted without waiting for a volume");
            return self.delete_claim().await;
        }

        let claim = self.until(CLAIM, &name, |claim| claim["status"]["phase"] == "Bound").await?;
        let volume = self.until(VOLUME, claim.text("/spec/volumeName"), |_| true).await?;
        self.run.operations.count("claims bound");
        self.run.audit.protect(&volume);
        self.use_volume(volume.name(), has_pod).await?;
        if class == "retaining" {
            self.delete_claim().await?;
            self.run.operations.count("volumes retained");
            return self.delete(VOLUME, volume.name()).await;
        }
        self.run.audit.release(&volume);
        if self.rng.u8(..4) == 0 {
            self.delete(VOLUME, volume.name()).await?;
        }
        self.run.operations.count("bound claims deleted");
        self.delete_claim().await
    }

    async fn use_volume(&mut self, volume: &str, has_pod: bool) -> Result<()> {
        let (bed, name) = (self.run.bed, &self.name);
        if has_pod {
            eventually_within(PATIENCE, "the attachment", async || bed.attached(volume).await)
                .await?;
            self.run.operations.count("volumes attached");
        }
        if self.rng.u8(..3) == 0 {
            eventually("the resize request", async || bed.resize(name, "2Mi").await).await?;
            self.until(CLAIM, name, |claim| claim["status"]["capacity"]["storage"] == "2Mi")
                .await?;
            self.run.operations.count("volumes expanded");
        }
        self.pause().await;
        Ok(())
    }

    async fn pause(&mut self) {
        let longest = if self.rng.bool() { 100 } else { 3000 };
        sleep(Duration::from_millis(self.rng.u64(..longest))).await;
    }

    async fn until(&self, kind: Kind, name: &str, done: fn(&Value) -> bool) -> Result<Value> {
        let attempt = async || self.run.bed.until(kind, name, done).await;
        eventually_within(PATIENCE, &format!("{} {name}", kind.kind), attempt).await
    }

    async fn create(&self, object: Value) -> Result<()> {
        insist(409, async || self.run.bed.create(object.clone()).await.map(drop)).await
    }

    async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        insist(404, async || self.run.bed.delete(kind, name).await).await
    }

    async fn delete_claim(&self) -> Result<()> {
        self.delete(POD, &self.name).await?;
        self.delete(CLAIM, &self.name).await
    }
}

/// Repeats a request through restarts of kube-apiserver. The status `done` also ends it.
pub async fn insist(done: u16, request: impl AsyncFn() -> Result<()>) -> Result<()> {
    let attempt = async || match request().await {
        Err(error) if status_code(&error) == Some(done) => Ok(()),
        result => result,
    };
    eventually("kube-apiserver", attempt).await
}
