//! The object that stands for nodes that do not exist yet. No autoscaler runs here: a real node
//! with the template's label stands in for its simulated one.

use chandler_e2e::driver::Endpoint;

use super::*;

const TEMPLATE_NODE: &str = "cluster-autoscaler.kubernetes.io/template-node";
const INVALID: &str = "InvalidTemplateCapacity";

async fn annotate(bed: &Bed, class: &str, capacity: Option<&str>) -> Result<()> {
    let annotations = json!({"chandler.dev/template-capacity": capacity});
    bed.patch(CLASS, class, json!({"metadata": {"annotations": annotations}})).await.map(drop)
}

async fn templates(bed: &Bed) -> Result<Vec<Value>> {
    let mut objects = bed.list(CAPACITY).await?;
    objects
        .retain(|object| object["nodeTopology"] == json!({"matchLabels": {TEMPLATE_NODE: "true"}}));
    Ok(objects)
}

async fn template(bed: &Bed, capacity: &str) -> Result<Value> {
    only_one("the template", json!({"capacity": capacity}), async || templates(bed).await).await
}

async fn no_template(bed: &Bed) -> Result<()> {
    wait("the template to go", async || Ok(templates(bed).await?.is_empty())).await
}

#[test]
fn the_scheduler_takes_a_template_node_only_once_its_class_has_a_template() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.pool_on_each_node([GIB]).await?;
        // As in a simulation, the new node has the driver and no capacity object of its own.
        let labels = json!({TEMPLATE_NODE: "true", &bed.topology_key: null});
        let node = bed.node("new", "new").with(json!({"metadata": {"labels": labels}}));
        bed.create_all([node, bed.csi_node("new"), bed.late_class("local")]).await?;
        let chandler = publisher(bed).start().await?;
        bed.published(1).await?;
        bed.create_all([bed.claim("data", "local", "5Gi"), bed.pod("web", &["data"])]).await?;
        bed.event_saying("web", "FailedScheduling", "2 node(s) did not have enough free").await?;

        annotate(bed, "local", Some("4Gi")).await?;
        let first = template(bed, "4Gi").await?;
        annotate(bed, "local", Some("10Gi")).await?;
        assert_eq!(template(bed, "10Gi").await?.uid(), first.uid());
        bed.delete(CAPACITY, first.name()).await?;
        template(bed, "10Gi").await?;

        // With no provisioner to hand the claim back, the scheduler's choice stays to be seen.
        drop(chandler);
        let is_selected =
            |claim: &Value| claim["metadata"]["annotations"][SELECTED_NODE] == bed.name("new");
        bed.until(CLAIM, "data", is_selected).await?;

        annotate(bed, "local", None).await?;
        let _chandler = publisher(bed).start().await?;
        no_template(bed).await
    })
}

#[test]
fn per_node_instances_share_one_template_and_one_warning() -> Result<()> {
    const ZONES: [&str; 3] = ["a", "b", "c"];
    Bed::test(async |bed| {
        let endpoints = ZONES.map(|zone| Endpoint::on_node(zone, bed.zone(zone)));
        let driver = bed.driver_with(|config| config.endpoints = endpoints.into()).await?;
        bed.create_all([bed.csi_driver(), bed.late_class("local")]).await?;
        annotate(bed, "local", Some("lots")).await?;
        let mut instances = Vec::new();
        for zone in ZONES {
            let flags = ["--node-deployment", "--event-refresh=8760h"];
            let launch = publisher(bed).args(flags).env("NODE_NAME", bed.name(zone));
            instances.push(launch.socket(driver.config.socket(zone)).start().await?);
        }
        bed.published(ZONES.len()).await?;
        bed.event_saying(&bed.name("local"), INVALID, "\"lots\", which is not a quantity").await?;
        stays(Duration::from_secs(4), "one warning and no template", async || {
            let warnings = bed.events(&bed.name("local")).await?.len();
            Ok(warnings == 1 && templates(bed).await?.is_empty())
        })
        .await?;

        annotate(bed, "local", Some("1Ti")).await?;
        let first = template(bed, "1Ti").await?;
        stays(Duration::from_secs(4), "the same one template", async || {
            Ok(templates(bed).await?.iter().eq([&first]))
        })
        .await?;
        instances.truncate(1);
        bed.delete(CLASS, "local").await?;
        no_template(bed).await
    })
}
