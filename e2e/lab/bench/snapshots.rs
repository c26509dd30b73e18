//! Many snapshots at once, and one upload. The contents come as the snapshot controller makes them.

use std::time::Instant;

use chandler_e2e::bed::snapshots::CREATING;
use chandler_e2e::prelude::*;
use futures::future;

use super::contender::Contender::{self, *};
use super::contender::Running;
use super::figure::Figure;
use super::load::{self, CLASS_NAME, Watch};
use super::{Bench, burst};

const SNAPSHOTS: usize = 80;
const UPLOAD: Duration = Duration::from_secs(35);

pub async fn snapshots(bench: &mut Bench) -> Result<()> {
    // Its rate limit and its back-off alone decide these times, so it runs once.
    let throttled = bench.programs.is_some().then_some(GoDefaults);
    for contender in bench.turns(&[Chandler, GoUnthrottled]).into_iter().chain(throttled) {
        let seconds = staged(bench, contender, false, async |scene| scene.burst().await).await?;
        bench.report.record(Figure::Snapshot80, contender, seconds);
    }
    // The audit log slows kube-apiserver, so requests are counted in a burst that is not timed.
    for contender in bench.turns(&[Chandler, GoUnthrottled]) {
        let requests = staged(bench, contender, true, async |scene| {
            let before = burst::sent(scene.bed, &scene.running).await?;
            scene.burst().await?;
            Ok(burst::sent(scene.bed, &scene.running).await? - before)
        });
        let each = requests.await? as f64 / SNAPSHOTS as f64;
        bench.report.record(Figure::SnapshotRequests, contender, each);
    }
    for contender in bench.turns(&[Chandler]).into_iter().chain(throttled) {
        let late = staged(bench, contender, false, async |scene| scene.upload().await).await?;
        bench.report.record(Figure::UploadLateness, contender, late);
    }
    Ok(())
}

struct Scene<'a> {
    bed: &'a Bed,
    driver: RunningDriver,
    running: Running,
    volume: String,
}

/// Runs `work` on a new cluster, once the contender has taken one snapshot and come to rest.
async fn staged<T>(
    bench: &Bench,
    contender: Contender,
    audit: bool,
    work: impl AsyncFnOnce(&Scene<'_>) -> Result<T>,
) -> Result<T> {
    Bed::run_alone(load::cluster(audit).await?, "bench", async |bed| {
        let driver = load::stage(bed, 3).await?;
        let volume = driver.add_volume("data", GIB, Default::default()).await?.id;
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, CLASS_NAME, json!({}))).await?;
        let running = bench.start_with_snapshotter(bed, contender).await?;
        let scene = Scene { bed, driver, running, volume };
        scene.request("warm").await?;
        bed.taken(SNAPSHOT_CONTENT, "warm").await?;
        scene.running.rest().await?;
        work(&scene).await
    })
    .await
}

impl Scene<'_> {
    async fn request(&self, name: &str) -> Result<()> {
        self.bed.create(self.bed.dynamic_content(name, CLASS_NAME, &self.volume)).await.map(drop)
    }

    /// The seconds until all snapshots are ready, and nothing is left to write for them.
    async fn burst(&self) -> Result<f64> {
        let mut contents = Watch::open(self.bed, SNAPSHOT_CONTENT).await?;
        let start = Instant::now();
        let create = load::each(0..SNAPSHOTS, async |n| self.request(&format!("data-{n}")).await);
        let is_done = |content: &Value| is_ready(content) && content.annotation(CREATING).is_none();
        future::try_join(create, contents.collect(SNAPSHOTS, is_done)).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The seconds from the end of an upload until its content says so.
    async fn upload(&self) -> Result<f64> {
        let mut contents = Watch::open(self.bed, SNAPSHOT_CONTENT).await?;
        let upload = self.driver.inject(Fault::on(Method::CreateSnapshot).not_ready()).await?;
        self.request("big").await?;
        contents.collect(1, |content| content["status"]["snapshotHandle"].is_string()).await?;
        tokio::time::sleep(UPLOAD).await;
        let end = Instant::now();
        self.driver.clear(upload).await?;
        contents.collect(1, is_ready).await?;
        Ok(end.elapsed().as_secs_f64())
    }
}

fn is_ready(content: &Value) -> bool {
    content["status"]["readyToUse"] == true
}
