//! The snapshotter, with the tests in the role of the cluster's snapshot controller.

mod drop_in;
mod faults;
mod groups;
mod life_cycle;
mod restored;
mod rows;

use chandler_e2e::bed::snapshots::{CREATING, FINALIZER};
use chandler_e2e::prelude::*;

const QUICK: [&str; 3] =
    ["--retry-interval-start=200ms", "--retry-interval-max=1s", "--snapshot-poll-interval=300ms"];
const A_WHILE: Duration = Duration::from_secs(2);

/// A driver with one volume, and the snapshot class `gold`.
struct Scene {
    driver: RunningDriver,
    volume: String,
}

impl Scene {
    async fn new(bed: &Bed) -> Result<Self> {
        Self::with(bed, bed.driver().await?).await
    }

    async fn with(bed: &Bed, driver: RunningDriver) -> Result<Self> {
        let volume = driver.add_volume("data", GIB, bed.zone("a")).await?.id;
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "gold", json!({"tier": "gold"}))).await?;
        Ok(Self { driver, volume })
    }

    /// Asks for a snapshot of the volume.
    async fn request(&self, bed: &Bed, name: &str) -> Result<Value> {
        bed.create(bed.dynamic_content(name, "gold", &self.volume)).await
    }

    async fn count(&self, method: Method) -> Result<usize> {
        Ok(self.driver.calls_of(method).await?.len())
    }

    async fn called(&self, method: Method, times: usize) -> Result<()> {
        wait(&format!("{times} of {method:?}"), async || Ok(self.count(method).await? >= times))
            .await
    }

    async fn handles(&self) -> Result<Vec<String>> {
        Ok(self.driver.snapshots().await?.into_iter().map(|snapshot| snapshot.id).collect())
    }

    /// Deletes a content as the snapshot controller does, and checks that nothing is left.
    async fn delete_last(&self, bed: &Bed, name: &str) -> Result<()> {
        bed.discard(SNAPSHOT_CONTENT, name).await?;
        bed.gone(SNAPSHOT_CONTENT, name).await?;
        assert_eq!(self.handles().await?, [""; 0]);
        Ok(())
    }
}

/// `csi-snapshotter` under the stock role, with short waits.
fn snapshotter(bed: &Bed) -> Launch<'_> {
    bed.sidecar(Sidecar::Snapshotter).args(QUICK)
}

/// `chandler` with all four parts, under its documented roles.
fn all_parts(bed: &Bed) -> Launch<'_> {
    let launch = bed.chandler().rights(Rights::documented().snapshotter()).args(QUICK);
    launch.args(["--controllers=provisioner,attacher,resizer,snapshotter"])
}

/// Waits until a content's error has this text.
async fn failed(bed: &Bed, name: &str, text: &str) -> Result<Value> {
    bed.until(SNAPSHOT_CONTENT, name, |it| it.text("/status/error/message").contains(text)).await
}

async fn uploading(bed: &Bed, name: &str) -> Result<Value> {
    let is_cut = |status: &Value| status["snapshotHandle"].is_string() && status["error"].is_null();
    bed.until(SNAPSHOT_CONTENT, name, |it| is_cut(&it["status"])).await
}

fn creates() -> Fault {
    Fault::on(Method::CreateSnapshot)
}
