//! The life of a Helm release.

use std::cell::Cell;

use chandler_e2e::deploy::Helm;
use chandler_e2e::prelude::*;

use super::images::{BROKEN, DRIVER, REPOSITORY, TAG};
use super::{DISCOVERY_PATIENCE, step, workload};

pub const JOURNAL_CRD: &str = "provisionjournals.chandler.dev";
/// Its name, and a group of its own.
pub const SECOND_DRIVER: (&str, &str) = ("files.csi.chandler.dev", "files.chandler.dev");
const RELEASE: &str = "disk";
const MOST_CLAIMS: usize = 300;

pub async fn run(bed: &Bed) -> Result<()> {
    let helm = Helm::new(bed, RELEASE, &bed.namespace);
    let values = values(bed, &bed.driver_name)
        .with(json!({"capacity": {"enabled": true}, "api": {"clusterWide": true}}));
    step("helm install", helm.install(&values, &["--wait"])).await?;
    step("a pod writes to a provisioned volume", async {
        bed.create(bed.claim("data", "late", "1Gi")).await?;
        workload::start_pod(bed, "data").await?;
        workload::write(bed, "data", "precious").await
    })
    .await?;
    step("the volume grows while in use", workload::grow(bed, "data", "2Gi")).await?;
    step("kubectl get capacity answers", workload::expect_capacity(bed, "late")).await?;
    step("helm upgrade rolls under a stream of claims", upgrade(bed, &helm, values)).await?;
    step("the data is intact in a new pod", async {
        workload::stop_pod(bed, "data").await?;
        workload::start_pod(bed, "data").await?;
        workload::expect_text(bed, "data", "precious").await?;
        workload::stop_pod(bed, "data").await?;
        workload::delete_claims(bed).await
    })
    .await?;
    step("a second driver comes, and goes with its namespace", second_driver(bed)).await?;
    step("a namespace deletes while every driver crash-loops", crash_loop(bed)).await?;
    step("helm uninstall refuses while the journal has an entry", refuse(bed, &helm)).await?;
    step("a namespace deletes after helm uninstall", async {
        uninstall(bed, &helm, RELEASE).await?;
        bed.get(CRD, JOURNAL_CRD).await?;
        delete_namespace(bed, &bed.add_namespace("after").await?).await
    })
    .await
}

/// Uninstalls a release that serves the API.
pub async fn uninstall(bed: &Bed, helm: &Helm<'_>, release: &str) -> Result<()> {
    helm.run(&["uninstall", release, "--wait"]).await?;
    ensure!(bed.find(API_SERVICE, &bed.api_service()).await?.is_none(), "the APIService is left");
    Ok(())
}

pub fn values(bed: &Bed, driver: &str) -> Value {
    json!({
        "image": {"repository": REPOSITORY, "tag": TAG},
        "driver": {"name": driver, "container": workload::driver_container(bed, driver)},
        "extraVolumes": [workload::backend_volume(bed, driver)],
        "uninstall": {"waitForJournal": "2s"},
    })
}

async fn replicas(bed: &Bed) -> Result<Vec<Value>> {
    let selector = format!("app.kubernetes.io/instance={RELEASE}");
    bed.list_at(&format!("{}?labelSelector={selector}", bed.path(POD))).await
}

async fn upgrade(bed: &Bed, helm: &Helm<'_>, values: Value) -> Result<()> {
    let old = replicas(bed).await?;
    let rolled = Cell::new(false);
    let roll = async {
        helm.install(&values.with(json!({"log": {"format": "json"}})), &["--wait"]).await?;
        for pod in &old {
            bed.gone(POD, pod.name()).await?;
        }
        rolled.set(true);
        anyhow::Ok(())
    };
    let stream = async {
        let mut names = Vec::new();
        while !rolled.get() && names.len() < MOST_CLAIMS {
            let name = format!("stream-{}", names.len());
            bed.create(bed.claim(&name, "immediate", "1Mi")).await?;
            names.push(name);
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
        Ok(names)
    };
    let ((), claims) = tokio::try_join!(roll, stream)?;
    for claim in &claims {
        bed.bound(claim).await?;
    }
    let volumes = workload::backend(bed).volumes().await?.len();
    ensure!(volumes == claims.len() + 1, "{} claims have {volumes} volumes", claims.len() + 1);
    println!("    {} claims were made during the roll", claims.len());
    workload::expect_capacity(bed, "late").await
}

async fn second_driver(bed: &Bed) -> Result<()> {
    let (driver, group) = SECOND_DRIVER;
    let namespace = bed.add_namespace("files").await?;
    let helm = Helm::new(bed, "files", &namespace);
    let values = values(bed, driver).with(json!({"replicas": 1}));
    let clash = helm.install(&values, &[]).await.err().context("one group was served twice")?;
    ensure!(format!("{clash:#}").contains("api.report"), "{clash:#}");
    helm.install(&values.with(json!({"api": {"group": group}})), &["--wait"]).await?;
    eventually_within(DISCOVERY_PATIENCE, "rows of both drivers", async || {
        let rows = bed.kubectl(["get", "chandler", "-A", "-o", "name"]).await?;
        ensure!(rows.contains(group) && rows.contains(&bed.api_group), "{rows}");
        Ok(())
    })
    .await?;
    delete_namespace(bed, &namespace).await?;
    group_is_gone(bed, group).await
}

pub async fn group_is_gone(bed: &Bed, group: &str) -> Result<()> {
    bed.gone(API_SERVICE, &format!("v1alpha1.{group}")).await?;
    // This also refreshes kubectl's cache, in which `capacity` would go on meaning that group.
    wait("the group to go", async || Ok(!bed.kubectl(["api-versions"]).await?.contains(group)))
        .await
}

async fn crash_loop(bed: &Bed) -> Result<()> {
    let pods = replicas(bed).await?;
    let set_image = async |pod: &Value, image: &str| {
        bed.kubectl(["set", "image", "pod", pod.name(), &format!("driver={image}")]).await
    };
    let status = |pod: &Value, container: &str| {
        let mut statuses = pod.items("/status/containerStatuses").iter();
        statuses.find(|status| status["name"] == container).cloned().unwrap_or_default()
    };
    for pod in &pods {
        set_image(pod, BROKEN).await?;
    }
    for pod in &pods {
        let loops = |pod: &Value| status(pod, "driver")["restartCount"].as_u64() >= Some(2);
        bed.until(POD, pod.name(), loops).await?;
    }
    delete_namespace(bed, &bed.add_namespace("during").await?).await?;
    for pod in &pods {
        let restarts = &status(&bed.get(POD, pod.name()).await?, "chandler")["restartCount"];
        ensure!(restarts == 0, "Chandler restarted {restarts} times in {}", pod.name());
        set_image(pod, DRIVER).await?;
    }
    bed.create(bed.claim("recovered", "immediate", "1Mi")).await?;
    bed.bound("recovered").await?;
    workload::delete_claims(bed).await
}

async fn refuse(bed: &Bed, helm: &Helm<'_>) -> Result<()> {
    // No Chandler reads this format, so the entry stays open.
    let entries = json!([{"volumeName": "pvc-unsettled"}]);
    let spec = json!({"formatVersion": 999, "driver": bed.driver_name, "entries": entries});
    bed.create(JOURNAL.named("unsettled").with(json!({"spec": spec}))).await?;
    ensure!(helm.run(&["uninstall", RELEASE]).await.is_err(), "it went ahead");
    let log = bed.kubectl(["logs", &format!("{RELEASE}-journal-open")]).await?;
    ensure!(log.contains("pvc-unsettled"), "the check said: {log}");
    bed.get(DEPLOYMENT, RELEASE).await?;
    bed.delete(JOURNAL, "unsettled").await
}

pub async fn delete_namespace(bed: &Bed, name: &str) -> Result<()> {
    bed.delete(NAMESPACE, name).await?;
    eventually_within(DISCOVERY_PATIENCE, "the namespace to go", async || {
        bed.find(NAMESPACE, name).await?.map_or(Ok(()), |left| bail!("{}", left["status"]))
    })
    .await
}
