//! Several drivers in one list, and in one extender.

use super::*;
use crate::api::live::{cells, explained, resource, table};

const NODES: [(&str, i64); 3] = [("a", 2), ("b", 10), ("c", 20)];

#[test]
fn two_central_drivers_three_nodes_and_an_unserved_driver_share_one_list() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let (own, other) = (bed.driver().await?, central_driver(bed, "other").await?);
        let launch = bed.chandler().rights(Rights::documented().cluster_wide()).api();
        let _server = serving(bed, launch.args(["--cluster-wide"])).await?;
        // This driver's images were swapped one by one.
        let socket = other.config.socket("csi");
        let _provisioner =
            bed.sidecar(Sidecar::Provisioner).socket(&socket).reporting().start().await?;
        warned(bed, "volumeoperations", &format!("the attacher of {}", other.config.name)).await?;
        let _attacher = bed.sidecar(Sidecar::Attacher).socket(&socket).reporting().start().await?;
        let local = Local::start(bed, &NODES).await?;
        let drivers =
            [&own.config.name, &other.config.name, &local.driver.config.name, "go.example.com"];
        for (node, _) in NODES {
            add_node(bed, node, &drivers).await?;
        }
        bed.create(class_of(bed, "own", &own)).await?;
        bed.create(class_of(bed, "other", &other)).await?;
        bed.create(bed.late_class("go").with(json!({"provisioner": drivers[3]}))).await?;
        bed.create(native_capacity(bed, "go", "a", "7Gi")).await?;

        other
            .inject(Fault::on(Method::ControllerPublishVolume).fail(Code::Internal, "no slot"))
            .await?;
        bed.create(bed.claim("used", "other", "1Gi")).await?;
        bed.create(bed.pod("web", &["used"])).await?;
        let is_attach = |row: &Value| row["spec"]["type"] == "Attach";
        let attach =
            explained(bed, "volumeoperations", is_attach, (Phase::Backoff, Reason::DriverError))
                .await?;
        says(&attach, "no slot")?;
        assert!(bed.kubectl(["get", "volop"]).await?.contains(attach.name()));

        for (driver, class) in [(&own, "own"), (&other, "other"), (&local.driver, "local")] {
            driver.inject(refusing_creates(&format!("{class} says no"))).await?;
            bed.create(placed(bed, class, class, "b")).await?;
            let row = pending(bed, class, Phase::Backoff, Reason::DriverError).await?;
            says(&row, &format!("{class} says no"))?;
            assert_eq!(row["spec"]["driver"], driver.config.name);
        }
        bed.create(placed(bed, "go", "go", "b")).await?;
        pending(bed, "go", Phase::Blocked, Reason::NotServed).await?;
        // No node's instance has this claim, and only the server sees all of their figures.
        bed.create(bed.claim("huge", "local", "30Gi")).await?;
        bed.create(bed.pod("huge", &["huge"]).with(json!({"spec": {"schedulerName": "none"}})))
            .await?;
        says(
            &pending(bed, "huge", Phase::WaitingForConsumer, Reason::NoCapacity).await?,
            "is 20Gi",
        )?;
        let rows = bed.rows("provisions").await?;
        let sources: Vec<_> = rows.iter().map(|row| (row.name(), source(row))).collect();
        let node_b = format!("node/{}", bed.name("b"));
        let wanted = [
            ("go", "cluster"),
            ("huge", "cluster"),
            ("local", &node_b),
            ("other", "controller"),
            ("own", "controller"),
        ];
        assert_eq!(sources, wanted);

        let capacities =
            counted(bed, "csistoragecapacities", 10, |row| row["status"]["state"] == "Fresh")
                .await?;
        let native = format!("csistoragecapacity/{}/go-a", bed.namespace);
        assert_eq!(
            capacities
                .iter()
                .filter(|row| source(row) == native && row["capacity"] == "7Gi")
                .count(),
            1
        );
        counted(bed, "storagepools", 3, |row| row["spec"]["driver"] == drivers[2]).await?;
        counted(bed, "storagepools", 9, |_| true).await?;
        let controllers =
            counted(bed, "storagecontrollers", 6, |row| row["status"]["state"] == "Reporting")
                .await?;
        let server: Vec<_> =
            controllers.iter().filter(|row| row["status"]["serving"] == true).collect();
        assert_eq!(Vec::from_iter(server.iter().map(|row| &row["spec"]["driver"])), [drivers[0]]);
        assert_eq!(server[0]["spec"]["journal"], true);
        warned(bed, "workqueues", "go.example.com").await?;

        // Merged rows keep paging, selectors and the computed columns.
        let capacity = resource(bed, "csistoragecapacities");
        let paged = bed.kubectl(["get", &capacity, "--chunk-size=3", "-o", "name"]).await?;
        assert_eq!(paged.lines().count(), 10);
        let in_zone = format!("{}=a", bed.topology_key);
        assert_eq!(
            bed.kubectl(["get", &capacity, "-l", &in_zone, "-o", "name"]).await?.lines().count(),
            4
        );
        let of_driver = format!("--field-selector=spec.driver={}", drivers[2]);
        assert_eq!(
            bed.kubectl(["get", "provisions", &of_driver, "-o", "name"]).await?.lines().count(),
            2
        );
        // No driver here takes snapshots, so that table has no rows.
        for plural in RESOURCES.into_iter().filter(|plural| *plural != "snapshotoperations") {
            table(bed, plural).await?;
        }
        let listed = table(bed, "provisions").await?;
        assert_eq!(cells(&listed, "local")?.len(), cells(&listed, "own")?.len(), "{listed}");
        Ok(())
    })
}

#[test]
fn the_extender_answers_for_every_reporting_driver() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let hub = serving(bed, bed.hub()).await?;
        let central = bed.driver().await?;
        central.set_pool(Pool::new(bed.zone("c"), GIB)).await?;
        let _reporter = bed.chandler().reporting().start().await?;
        let local = Local::start(bed, &NODES).await?;
        for (node, _) in NODES {
            add_node(bed, node, &[&bed.driver_name, &local.driver.config.name]).await?;
        }
        bed.create(bed.late_class("central")).await?;
        for (claim, class) in [("l1", "local"), ("l2", "local"), ("c1", "central")] {
            bed.create(bed.claim(claim, class, "2Gi")).await?;
            pending(bed, claim, Phase::WaitingForConsumer, Reason::NoPod).await?;
        }
        counted(bed, "csistoragecapacities", 6, |row| row["status"]["state"] == "Fresh").await?;

        let identity = Credential::Certificate(bed.extender_caller().await?);
        let scheduler = Direct::new(bed, hub.secure_port, identity).await?;
        let [a, b, c] = NODES.map(|(node, _)| bed.name(node));
        let ask = async |verb: &str, claims: &[&str]| {
            let pod =
                bed.pod("web", claims).with(json!({"metadata": {"namespace": bed.namespace}}));
            let request = json!({"Pod": pod, "NodeNames": [a, b, c]}).to_string();
            anyhow::Ok(scheduler.send("POST", &format!("/extender/{verb}"), &request).await?.json())
        };
        assert_eq!(ask("filter", &["l1"]).await?["NodeNames"], json!([a, b, c]));
        assert_eq!(ask("filter", &["l1", "l2"]).await?["NodeNames"], json!([b, c]));
        let reply = ask("filter", &["l1", "l2", "c1"]).await?;
        assert_eq!(reply["NodeNames"], json!([b]));
        assert!(reply["FailedAndUnresolvableNodes"][&c].to_string().contains("central"), "{reply}");
        let scores = ask("prioritize", &["l1", "l2"]).await?;
        assert_eq!(Vec::from_iter(scores.items("").iter().map(|node| &node["Score"])), [0, 1, 10]);

        let scheduler = bed.scheduler_calling(&hub).await?;
        let pod = bed.pod("web", &["l1", "l2", "c1"]);
        bed.create(pod.with(json!({"spec": {"schedulerName": scheduler.name}}))).await?;
        bed.until(POD, "web", |pod| pod["spec"]["nodeName"] == b).await.map(drop)
    })
}

#[test]
fn a_per_node_drivers_lost_node_stays_visible_and_another_instance_warns_its_claim() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let hub = serving(bed, bed.hub().args(["--event-refresh=2s"])).await?;
        let local = Local::start(bed, &NODES[..2]).await?;
        for (node, claim) in [("a", "lost"), ("b", "safe")] {
            add_node(bed, node, &[&local.driver.config.name]).await?;
            bed.create(placed(bed, claim, "local", node)).await?;
        }
        let (volume, _) = (bed.bound("lost").await?, bed.bound("safe").await?);

        local.instances[0].kill();
        bed.delete(NODE, "a").await?;
        bed.event_saying("lost", "VolumeUnreachable", volume.name()).await?;
        bed.create(bed.pod("web", &["lost"])).await?;
        let volumes = json!([{
            "volumeName": volume.name(),
            "claim": {"namespace": bed.namespace, "name": "lost"},
            "pendingPods": ["web"],
        }]);
        let is_lost = |row: &Value| {
            row["status"]["state"] == "NoNode" && row["status"]["unreachableVolumes"] == volumes
        };
        counted(bed, "storagepools", 1, is_lost).await?;
        // A new server never knew the instance.
        hub.restart().await?;
        let rows = counted(bed, "storagepools", 1, is_lost).await?;
        assert_eq!((source(&rows[0]), &rows[0]["status"]["used"]), ("cluster", &json!("1Gi")));

        bed.create(bed.node("a", "a")).await?;
        counted(bed, "storagepools", 0, |row| row["status"]["state"] == "NoNode").await?;
        assert!(bed.events("safe").await?.iter().all(|it| it["reason"] != "VolumeUnreachable"));
        assert!(local.driver.calls_of(Method::DeleteVolume).await?.is_empty());
        Ok(())
    })
}

#[test]
fn the_sums_of_two_drivers_together_do_not_rule_out_every_node() -> Result<()> {
    Bed::test(async |bed| {
        let own = bed.driver().await?;
        own.set_pool(Pool::new(bed.zone("a"), 10 * GIB)).await?;
        own.set_pool(Pool::new(bed.zone("b"), 3 * GIB)).await?;
        let launch = bed.chandler().rights(Rights::documented().cluster_wide()).api();
        let server = serving(bed, launch.args(["--cluster-wide"])).await?;
        let local = Local::start(bed, &[("a", 3), ("b", 10)]).await?;
        for node in ["a", "b"] {
            add_node(bed, node, &[&bed.driver_name, &local.driver.config.name]).await?;
        }
        bed.create(bed.late_class("own")).await?;
        let claims = ["own-1", "own-2", "local-1", "local-2"];
        for claim in claims {
            bed.create(bed.claim(claim, &claim[..claim.len() - 2], "2Gi")).await?;
        }

        let identity = Credential::Certificate(bed.extender_caller().await?);
        let scheduler = Direct::new(bed, server.secure_port, identity).await?;
        let [a, b] = ["a", "b"].map(|node| bed.name(node));
        let passing = async |claims: &[&str]| {
            let pod =
                bed.pod("web", claims).with(json!({"metadata": {"namespace": bed.namespace}}));
            let request = json!({"Pod": pod, "NodeNames": [a, b]}).to_string();
            anyhow::Ok(
                scheduler.send("POST", "/extender/filter", &request).await?.json()["NodeNames"]
                    .take(),
            )
        };
        wait("one sum", async || Ok(passing(&claims[..2]).await? == json!([a]))).await?;
        wait("the other", async || Ok(passing(&claims[2..]).await? == json!([b]))).await?;
        assert_ne!(passing(&claims).await?, json!([]));
        Ok(())
    })
}
