//! Fills a cluster for `chandler ui`, takes its screenshots, and measures how smooth it stays.

use std::path::PathBuf;
use std::time::Instant;

use chandler_e2e::browser::Browser;
use chandler_e2e::prelude::*;

const POOL_GIB: i64 = 500;
const NAMESPACES: [&str; 4] = ["checkout", "search", "analytics", "billing"];
/// How many claims come one by one while the page is timed.
const CHANGES: usize = 20;

/// Records the browser's frames. A frame is due every 17 ms.
const WATCH_FRAMES: &str = "window.gaps = []; let last = performance.now();
    const frame = now => { gaps.push(now - last); last = now; requestAnimationFrame(frame) };
    requestAnimationFrame(frame)";
const READ_FRAMES: &str = "gaps.sort((a, b) => a - b);
    return [gaps[Math.floor(gaps.length * 0.99)], gaps.at(-1), document.querySelectorAll('*').length].map(Math.round)";

#[derive(clap::Args)]
pub struct Options {
    /// How many nodes there are, each with a pool. Up to 200 of them get a volume.
    #[arg(long, default_value_t = 96, value_parser = clap::value_parser!(u32).range(10..=5000))]
    pools: u32,
    /// How many claims wait for a pod.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(..=20_000))]
    claims: u32,
    /// The folder for the screenshots.
    #[arg(long)]
    output: PathBuf,
    /// The binary that serves the page, if not the one beside this program.
    #[arg(long)]
    chandler: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    std::fs::create_dir_all(&options.output)?;
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    Bed::run_alone(cluster, "demo", async |bed| {
        let (driver, _chandler) = set_up(bed, &options).await?;
        let mut command = match &options.chandler {
            Some(path) => std::process::Command::new(path),
            None => bed.tool(&bed.cluster.kubeconfig)?,
        };
        command.args(["ui", "--kubeconfig"]).arg(&bed.cluster.kubeconfig);
        let (page, browser) = (bed.page_from(command).await?, Browser::start().await?);
        browser.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true})).await?;
        browser.open(&page.url).await?;
        resize(&browser, 1280, 800).await?;
        add_trouble(bed, &driver, &browser).await?;
        browser.shows("#pools-tile", &format!("of {}", options.pools)).await?;

        let story = "?why=analytics/pvc/warehouse";
        for (name, query, scheme, width, height) in [
            ("light", "", "light", 1280, 800),
            ("dark", "", "dark", 1280, 800),
            ("story", story, "light", 1280, 1400),
            ("narrow", story, "dark", 390, 2400),
        ] {
            let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            browser.devtools("Emulation.setEmulatedMedia", features).await?;
            resize(&browser, width, height).await?;
            browser.open(&format!("{}{query}", page.url)).await?;
            if !query.is_empty() {
                browser.shows("#story", "NoCapacity").await?;
            }
            std::fs::write(
                options.output.join(format!("ui-{name}.png")),
                browser.screenshot().await?,
            )?;
        }
        resize(&browser, 1280, 800).await?;
        browser.open(&page.url).await?;
        measure(bed, &browser, page.process.pid()).await
    })
    .await
}

async fn resize(browser: &Browser, width: u32, height: u32) -> Result<()> {
    let window =
        json!({"width": width, "height": height, "deviceScaleFactor": 1.5, "mobile": false});
    browser.devtools("Emulation.setDeviceMetricsOverride", window).await.map(drop)
}

fn node(index: u32) -> String {
    format!("node-{index:02}")
}

fn claim(bed: &Bed, namespace: &str, name: &str, gib: i64, on: Option<u32>) -> Value {
    let selected = on.map(|index| json!({"volume.kubernetes.io/selected-node": node(index)}));
    let metadata = json!({"metadata": {"namespace": namespace, "annotations": selected}});
    bed.claim(name, "nvme", &format!("{gib}Gi")).with(metadata)
}

async fn set_up(bed: &Bed, options: &Options) -> Result<(RunningDriver, Replica)> {
    let nodes = Vec::from_iter((0..options.pools).map(node));
    let pools = nodes.iter().map(|name| Pool::new(bed.zone(name), POOL_GIB * GIB)).collect();
    let driver = bed.driver_with(|config| config.pools = pools).await?;
    bed.create_all(nodes.iter().flat_map(|name| [bed.node(name, name), bed.csi_node(name)]))
        .await?;
    bed.create_all([bed.csi_driver(), bed.late_class("nvme")]).await?;
    bed.create_all(NAMESPACES.map(|name| NAMESPACE.named(name))).await?;
    let chandler =
        bed.chandler().api().args(["--timeout=10m", "--retry-interval-start=1m"]).start().await?;
    bed.register_api(chandler.secure_port).await?;

    let mut random = fastrand::Rng::with_seed(1);
    let filled = options.pools.min(200);
    let sizes = [460, 410, 380]
        .into_iter()
        .chain(std::iter::repeat_with(|| 20 + random.i64(0..=20).pow(2) * 39 / 40));
    bed.create_all(
        (0..filled)
            .zip(sizes)
            .map(|(n, gib)| claim(bed, "search", &format!("index-{n}"), gib, Some(n))),
    )
    .await?;
    wait("the pools to fill", async || Ok(bed.list(VOLUME).await?.len() == filled as usize))
        .await?;
    bed.create_all(
        (0..options.claims).map(|n| claim(bed, "billing", &format!("reports-{n}"), 20, None)),
    )
    .await?;
    Ok((driver, chandler))
}

/// Adds a pool that grows, a claim that fits nowhere, failing calls, and a call that hangs.
async fn add_trouble(bed: &Bed, driver: &RunningDriver, browser: &Browser) -> Result<()> {
    browser.shows("#pools", "steady").await?;
    bed.create(claim(bed, "search", "segments", 70, Some(1))).await?;
    bed.in_namespace("search").bound("segments").await?;

    let analytics = bed.in_namespace("analytics");
    bed.create(claim(bed, "analytics", "warehouse", 2048, None)).await?;
    // Capacity is not published here, so a real scheduler would try node after node.
    analytics
        .create(
            bed.pod("warehouse-0", &["warehouse"])
                .with(json!({"spec": {"schedulerName": "absent"}})),
        )
        .await?;

    let offline = Fault::on(Method::CreateVolume).segment(bed.zone(&node(5)));
    driver.inject(offline.fail(Code::Internal, "volume group nvme0 is read-only")).await?;
    bed.create_all(
        (0..2).map(|n| claim(bed, "checkout", &format!("data-postgres-{n}"), 10, Some(5))),
    )
    .await?;

    driver
        .inject(
            Fault::on(Method::ControllerPublishVolume)
                .fail(Code::Internal, "no free NVMe slot on the node"),
        )
        .await?;
    bed.in_namespace("search").create(bed.pod("indexer-7", &["index-7"])).await?;
    driver.inject(Fault::on(Method::CreateVolume).segment(bed.zone(&node(2))).hang()).await?;
    bed.create(claim(bed, "checkout", "sessions", 60, Some(2))).await?;
    for (section, text) in [
        ("#claims", "NoCapacity"),
        ("#claims", "postgres-1"),
        ("#operations", "slot"),
        ("#pools", "reserved"),
    ] {
        browser.shows(section, text).await?;
    }
    Ok(())
}

async fn measure(bed: &Bed, browser: &Browser, pid: u32) -> Result<()> {
    let tile = browser.text("#claims-tile small").await?;
    let waiting: usize = tile.split(' ').nth(1).context("the tile has no count")?.parse()?;
    browser.run(WATCH_FRAMES, json!([])).await?;
    let mut delays = Vec::new();
    for n in 1..=CHANGES {
        let start = Instant::now();
        bed.create(claim(bed, "billing", &format!("late-{n}"), 1, None)).await?;
        browser.shows("#claims-tile", &format!("of {} waiting", waiting + n)).await?;
        delays.push(start.elapsed());
    }
    delays.sort();
    let frames = browser.run(READ_FRAMES, json!([])).await?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let memory = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    println!("Waiting claims: {waiting}. Elements on the page: {}.", frames[2]);
    println!(
        "From a new claim to the page: median {:.0?}, most {:.0?}.",
        delays[CHANGES / 2],
        delays[CHANGES - 1]
    );
    println!("Between frames: {} ms at the 99th percentile, most {} ms.", frames[0], frames[1]);
    println!("Peak memory of chandler ui: {}.", memory.trim());
    Ok(())
}
