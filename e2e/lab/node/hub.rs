//! A hub alone, and then a per-node driver that reports to it.

use chandler_e2e::deploy::Helm;
use chandler_e2e::prelude::*;

use super::chart::{self, JOURNAL_CRD, SECOND_DRIVER, delete_namespace, uninstall};
use super::images::{REPOSITORY, TAG};
use super::kubelet::NODE_NAME;
use super::workload::expect_row;
use super::{step, workload};

const DRIVER: &str = "local.csi.chandler.dev";

pub async fn run(bed: &Bed) -> Result<()> {
    let image = json!({"image": {"repository": REPOSITORY, "tag": TAG}});
    let namespace = bed.add_namespace("hub").await?;
    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    bed.kubectl(["label", "namespace", &namespace, enforce]).await?;
    let hub = Helm::new(bed, "hub", &namespace);
    let local = Helm::new(bed, "local", &bed.namespace);

    step("helm installs a hub, with no CRD and no privilege", async {
        hub.install(&image.clone().with(json!({"hub": true})), &["--skip-crds", "--wait"]).await?;
        ensure!(bed.find(CRD, JOURNAL_CRD).await?.is_none(), "the CRD was installed");
        Ok(())
    })
    .await?;
    step("it explains a claim whose driver is not installed", async {
        bed.create(bed.class("local").with(json!({"provisioner": DRIVER}))).await?;
        bed.create(bed.claim("scratch", "local", "1Gi")).await?;
        let is_explained = |row: &Value| row["status"]["reason"] == "DriverNotInstalled";
        wait("the claim's row", async || Ok(bed.rows("provisions").await?.iter().any(is_explained)))
            .await
    })
    .await?;
    let row = expect_row(bed, "provisions", &["scratch", "DriverNotInstalled"]);
    step("kubectl discovers the API, and shows that row", row).await?;
    step("helm installs that driver as a DaemonSet, which reports", async {
        let spec = json!({"spec": {"attachRequired": false}});
        bed.create(CSI_DRIVER.named(DRIVER).with(spec)).await?;
        local.install(&image.clone().with(per_node_values(bed)), &["--wait"]).await?;
        expect_row(bed, "storagecontrollers", &[NODE_NAME, "provisioner", "Reporting"]).await?;
        workload::expect_capacity(bed, "local").await
    })
    .await?;
    step("a pod writes to the claim's volume", async {
        workload::start_pod(bed, "scratch").await?;
        workload::write(bed, "scratch", "local").await?;
        workload::stop_pod(bed, "scratch").await
    })
    .await?;
    step("a driver gives up a group of its own, and reports", give_up_group(bed)).await?;
    step("the hub goes with its namespace, and the driver works on", async {
        uninstall(bed, &hub, "hub").await?;
        delete_namespace(bed, &namespace).await?;
        workload::delete_claims(bed).await?;
        local.run(&["uninstall", "local", "--wait"]).await?;
        bed.delete(CLASS, "local").await?;
        bed.delete(CSI_DRIVER, DRIVER).await
    })
    .await
}

async fn give_up_group(bed: &Bed) -> Result<()> {
    let (driver, group) = SECOND_DRIVER;
    let helm = Helm::new(bed, "moving", &bed.namespace);
    let values = chart::values(bed, driver).with(json!({"replicas": 1}));
    helm.install(&values.clone().with(json!({"api": {"group": group}})), &["--wait"]).await?;
    helm.install(&values.with(json!({"api": {"report": true}})), &["--wait"]).await?;
    chart::group_is_gone(bed, group).await?;
    expect_row(bed, "storagecontrollers", &["files", "attacher", "Reporting"]).await?;
    helm.run(&["uninstall", "moving", "--no-hooks"]).await.map(drop)
}

fn per_node_values(bed: &Bed) -> Value {
    let (container, volumes) = workload::node_container(bed, DRIVER);
    let container = workload::append(container, "args", [json!("--disable=publish")]);
    json!({
        "driver": {"name": DRIVER, "container": container, "perNode": true},
        "extraVolumes": volumes,
        "capacity": {"enabled": true},
        // An instance waits up to this long before it competes for an Immediate claim.
        "extraArgs": ["--node-deployment-base-delay=1s"],
    })
}
