//! A short story in a real cluster, told by kubectl.

use std::io::{IsTerminal, stdin, stdout};

use chandler_crds::quantity;
use chandler_e2e::driver::{Endpoint, Segment};
use chandler_e2e::prelude::*;
use chandler_e2e::process::{built, output};

const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];
const POOL_GIB: i64 = 10;
const CLASS_NAME: &str = "fast";
const LOCAL_DRIVER: &str = "local.csi.chandler.dev";
const LOCAL_CLASS: &str = "local";
const HOSTNAME: &str = "kubernetes.io/hostname";
/// Slow enough for a reader to see a call under way.
const CALL_TIME: Duration = Duration::from_secs(2);

pub async fn run() -> Result<()> {
    step("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler");
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    Bed::run_alone(cluster, "demo", async |bed| {
        step("Starting a CSI driver with 10Gi in each of three zones, and Chandler beside it");
        let _running = set_up(bed).await?;
        let mut screen = Screen { bed, shown: Default::default() };
        let known = async || free_is(bed, CLASS_NAME, [10, 10, 10]).await;
        screen.follow("capacity to be known", known).await?;
        run_stateful_set(&mut screen).await?;
        grow_claim(&mut screen).await?;
        ask_too_much(&mut screen).await?;
        ask_for_a_missing_driver(&mut screen).await?;
        let _local = add_per_node_driver(&mut screen).await?;
        if stdin().is_terminal() && stdout().is_terminal() {
            stay_up(bed).await?;
        }
        Ok(())
    })
    .await
}

async fn set_up(bed: &Bed) -> Result<(RunningDriver, Replica)> {
    let pools = ZONES.map(|zone| Pool::new(bed.zone(zone), POOL_GIB * GIB));
    let driver = bed.driver_with(|config| config.pools = pools.into()).await?;
    for method in [Method::CreateVolume, Method::ControllerExpandVolume] {
        driver.inject(Fault::on(method).delay(CALL_TIME)).await?;
    }
    for zone in ZONES {
        bed.add_node(&node_in(zone), zone).await?;
    }
    bed.create(bed.csi_driver()).await?;
    bed.create(bed.late_class(CLASS_NAME)).await?;
    let flags = ["--enable-capacity", "--capacity-ownerref-level=-1", "--cluster-wide"];
    let chandler = bed
        .chandler()
        .rights(Rights::documented().cluster_wide())
        .args(flags)
        .api()
        .start()
        .await?;
    chandler.ready().await?;
    bed.register_api(chandler.secure_port).await?;
    Ok((driver, chandler))
}

fn node_in(zone: &str) -> String {
    zone.replace("zone", "node")
}

async fn run_stateful_set(screen: &mut Screen<'_>) -> Result<()> {
    step("Running a StatefulSet of three pods, each with a 4Gi claim");
    let bed = screen.bed;
    let labels = json!({"app": "db"});
    let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
        {"topologyKey": bed.topology_key, "labelSelector": {"matchLabels": labels}},
    ]}});
    let pod = bed.pod("db", &["data"]).with(json!({"spec": {"affinity": apart, "volumes": null}}));
    bed.create(STATEFUL_SET.named("db").with(json!({"spec": {
        "replicas": ZONES.len(),
        "serviceName": "db",
        // No kubelet runs here, so a pod never gets ready and lets the next one start.
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
        "volumeClaimTemplates": [bed.claim("data", CLASS_NAME, "4Gi")],
    }})))
    .await?;
    let attached = async || {
        let attachments = bed.list(ATTACHMENT).await?;
        let done = attachments.iter().filter(|attachment| attachment["status"]["attached"] == true);
        Ok(done.count() == ZONES.len() && free_is(bed, CLASS_NAME, [6, 6, 6]).await?)
    };
    screen.follow("three attached volumes", attached).await?;
    show(bed, &["get", "volumeattachments", "-o", ATTACHMENT_COLUMNS]).await.map(drop)
}

const ATTACHMENT_COLUMNS: &str = "custom-columns=PV:.spec.source.persistentVolumeName,\
    NODE:.spec.nodeName,ATTACHED:.status.attached";

async fn grow_claim(screen: &mut Screen<'_>) -> Result<()> {
    step("Growing the claim data-db-0 from 4Gi to 7Gi");
    let bed = screen.bed;
    bed.resize("data-db-0", "7Gi").await?;
    let grown = async || {
        let claim = bed.get(CLAIM, "data-db-0").await?;
        Ok(claim["status"]["capacity"]["storage"] == "7Gi"
            && free_is(bed, CLASS_NAME, [3, 6, 6]).await?)
    };
    screen.follow("the claim to grow", grown).await?;
    show(bed, &["get", "pvc"]).await.map(drop)
}

async fn ask_too_much(screen: &mut Screen<'_>) -> Result<()> {
    step("Submitting a pod with a 50Gi claim, which fits nowhere");
    let bed = screen.bed;
    bed.create(bed.claim("too-big", CLASS_NAME, "50Gi")).await?;
    bed.create(bed.pod("hungry", &["too-big"])).await?;
    screen.follow_until_reason("NoCapacity").await?;
    let mut command = bed.tool(&bed.cluster.kubeconfig)?;
    command.args(["why", "pod/hungry", "-n", &bed.namespace]);
    let why = output(command).await?;
    println!("\n$ chandler why pod/hungry\n{}", why.trim_end());
    ensure!(why.contains("6Gi"), "the explanation does not give the largest free size");
    Ok(())
}

async fn ask_for_a_missing_driver(screen: &mut Screen<'_>) -> Result<()> {
    step("Submitting a pod with a 5Gi claim for a second driver, which is not installed");
    let bed = screen.bed;
    bed.create(bed.late_class(LOCAL_CLASS).with(json!({"provisioner": LOCAL_DRIVER}))).await?;
    bed.create(bed.claim("scratch", LOCAL_CLASS, "5Gi")).await?;
    bed.create(bed.pod("cache", &["scratch"])).await?;
    screen.follow_until_reason("DriverNotInstalled").await
}

async fn add_per_node_driver(screen: &mut Screen<'_>) -> Result<(RunningDriver, Vec<Replica>)> {
    step("Starting that driver with 20Gi on each node, and on each a Chandler that reports");
    let bed = screen.bed;
    let nodes = ZONES.map(node_in);
    let segment = |node: &String| Segment::from([(HOSTNAME.to_owned(), node.clone())]);
    let driver = bed.driver_with(|config| {
        config.name = LOCAL_DRIVER.to_owned();
        config.dir = bed.dir.join(LOCAL_CLASS);
        config.disabled.insert(Capability::Publish);
        config.pools = nodes.iter().map(|node| Pool::new(segment(node), 20 * GIB)).collect();
        config.endpoints =
            nodes.iter().map(|node| Endpoint::on_node(node, segment(node))).collect();
    });
    let driver = driver.await?;
    bed.create(CSI_DRIVER.named(LOCAL_DRIVER).with(json!({"spec": {"attachRequired": false}})))
        .await?;
    let mut instances = Vec::new();
    for node in &nodes {
        let mut drivers = bed.csi_node(node).items("/spec/drivers").to_vec();
        drivers.push(json!({"name": LOCAL_DRIVER, "nodeID": node, "topologyKeys": [HOSTNAME]}));
        bed.patch(CSI_NODE, node, json!({"spec": {"drivers": drivers}})).await?;
        let instance = bed.chandler().args(["--node-deployment"]).reporting();
        let instance = instance.env("NODE_NAME", node).socket(driver.config.socket(node));
        instances.push(instance.start().await?);
    }
    let served = async || {
        let is_bound = bed.get(CLAIM, "scratch").await?["status"]["phase"] == "Bound";
        Ok(is_bound && free_is(bed, LOCAL_CLASS, [15, 20, 20]).await?)
    };
    screen.follow("the second driver's volume and capacity", served).await?;
    let all_report = async || {
        let rows = bed.rows("storagecontrollers").await?;
        let reporting = rows.iter().filter(|row| row["status"]["state"] == "Reporting");
        Ok(reporting.count() == nodes.len() + 1)
    };
    wait("every instance to report", all_report).await?;
    show(bed, &["get", "storagecontrollers"]).await?;
    Ok((driver, instances))
}

async fn stay_up(bed: &Bed) -> Result<()> {
    bed.kubectl(["config", "set-context", "--current", "--namespace", &bed.namespace]).await?;
    let page = bed.page(&bed.cluster.kubeconfig).await?;
    step("The cluster stays up until you press Ctrl-C. Its live page is at:");
    println!("  {}", page.url);
    println!("\nIn another terminal:");
    println!("  export KUBECONFIG={}", bed.cluster.kubeconfig.display());
    println!("  kubectl get chandler");
    println!("  {} why pod/hungry", built("chandler")?.display());
    println!("\nIf you have no kubectl, there is one in {}.", bed.cluster.bin().display());
    Ok(tokio::signal::ctrl_c().await?)
}

/// Whether a class's segments have these many GiB free, in any order, with nothing reserved.
async fn free_is(bed: &Bed, class: &str, sorted: [i64; 3]) -> Result<bool> {
    let mut free = Vec::new();
    for row in bed.rows("csistoragecapacities").await? {
        if row["storageClassName"] == class && row["capacity"] == row["status"]["reported"] {
            free.push(quantity::parse(row.text("/capacity"))?);
        }
    }
    free.sort_unstable();
    Ok(free == sorted.map(|size| size * GIB))
}

/// Prints each of the two tables whenever more than its clocks has changed.
struct Screen<'a> {
    bed: &'a Bed,
    shown: [Vec<String>; 2],
}

impl Screen<'_> {
    async fn follow(&mut self, what: &str, done: impl AsyncFn() -> Result<bool>) -> Result<()> {
        wait(what, async || {
            let done = done().await?;
            self.refresh().await?;
            Ok(done)
        })
        .await
    }

    async fn follow_until_reason(&mut self, reason: &str) -> Result<()> {
        let bed = self.bed;
        let explained = async || {
            Ok(bed.rows("provisions").await?.iter().any(|row| row["status"]["reason"] == reason))
        };
        self.follow("the reason why the claim waits", explained).await
    }

    async fn refresh(&mut self) -> Result<()> {
        let is_clock =
            |cell: &&str| cell.strip_suffix('s').is_some_and(|n| n.parse::<u32>().is_ok());
        for (resource, shown) in ["provisions", "capacity"].into_iter().zip(&mut self.shown) {
            let args = ["get", resource];
            let table = kubectl(self.bed, &args).await?;
            let cells = table.split_whitespace().filter(|cell| !is_clock(cell));
            let cells: Vec<_> = cells.map(str::to_owned).collect();
            if cells != *shown {
                print(&args, &table);
                *shown = cells;
            }
        }
        Ok(())
    }
}

/// What kubectl says on both streams, since it reports an empty table on the second.
async fn kubectl(bed: &Bed, args: &[&str]) -> Result<String> {
    let mut command = bed.kubectl_command()?;
    command.args(args);
    let output = tokio::process::Command::from(command).output().await?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "kubectl {} failed: {text}", args.join(" "));
    Ok(text)
}

async fn show(bed: &Bed, args: &[&str]) -> Result<String> {
    kubectl(bed, args).await.inspect(|output| print(args, output))
}

fn print(args: &[&str], output: &str) {
    println!("\n$ kubectl {}\n{}", args.join(" "), output.trim_end());
}

fn step(title: &str) {
    let (bold, plain) = if stdout().is_terminal() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    println!("\n{bold}==> {title}{plain}");
}
