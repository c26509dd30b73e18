//! The native CSIStorageCapacity objects.

use std::collections::BTreeSet;

use chandler_csi::GetCapacityRequest;
use chandler_e2e::driver::Endpoint;

use super::*;

const MANAGED_BY: &str = "csi.storage.k8s.io/managed-by";

/// An object as the Go provisioner would have left it.
fn left_behind(bed: &Bed, name: &str, class: &str, zone: &str) -> Value {
    let labels = json!({"csi.storage.k8s.io/drivername": bed.driver_name, MANAGED_BY: "external-provisioner"});
    CAPACITY.named(name).with(json!({
        "metadata": {"labels": labels},
        "storageClassName": bed.name(class),
        "nodeTopology": {"matchLabels": bed.zone(zone)},
        "capacity": "1Mi",
    }))
}

fn uids(objects: &[Value]) -> BTreeSet<&str> {
    objects.iter().map(Object::uid).collect()
}

fn owned_by(owner: &Value) -> Value {
    json!({"metadata": {"ownerReferences": [{
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner.name(),
        "uid": owner.uid(),
        "controller": true,
    }]}})
}

#[test]
fn objects_and_polls_have_the_go_provisioners_form() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([3 * GIB]).await?;
        let parameters = json!({"csi.storage.k8s.io/fstype": "xfs", "tier": "gold"});
        bed.create(bed.late_class("late").with(json!({"parameters": parameters}))).await?;
        bed.create(bed.class("immediate")).await?;
        let chandler = publisher(bed).start().await?;

        let wanted = left_behind(bed, "", "late", "n0").with(json!({"capacity": "3Gi"}));
        let labels = &wanted["metadata"]["labels"];
        let metadata = json!({"generateName": "csisc-", "labels": labels, "ownerReferences": null});
        let fields = json!({"metadata": metadata, "capacity": "3Gi", "maximumVolumeSize": null});
        object(bed, "late", "n0", fields).await?;
        let [poll] = &driver.calls_of(Method::GetCapacity).await?[..] else {
            bail!("not one poll")
        };
        let poll: GetCapacityRequest = poll.decode()?;
        assert_eq!(json!(poll.parameters), parameters);
        assert_eq!(
            poll.accessible_topology.map(|topology| topology.segments),
            Some(bed.zone("n0"))
        );
        assert!(poll.volume_capabilities.is_empty());

        drop(chandler);
        let _chandler = publisher(bed).args(["--capacity-for-immediate-binding"]).start().await?;
        object(bed, "immediate", "n0", json!({"capacity": "3Gi"})).await?;
        bed.delete(CLASS, "late").await?;
        assert!(is_for(bed, &bed.published(1).await?[0], "immediate", "n0"));
        Ok(())
    })
}

#[test]
fn duplicates_churn_and_a_restart_leave_one_object_for_each_class_and_segment() -> Result<()> {
    const NODES: usize = 40;
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([GIB; NODES]).await?;
        bed.create_all(["one", "two"].map(|name| bed.late_class(name))).await?;
        let planted =
            (0..20).map(|n| left_behind(bed, &format!("c{n}"), "one", &format!("n{}", n / 4)));
        bed.create_all(planted.chain([left_behind(bed, "classless", "gone", "n0")])).await?;
        let chandler = publisher(bed).args(["--capacity-poll-interval=1s"]).start().await?;
        for node in (0..10).map(|n| format!("n{n}")) {
            bed.delete(NODE, &node).await?;
            bed.create(bed.node(&node, &node)).await?;
        }
        chandler.restart().await?;

        let gauges = ["desired_goal", "desired_current", "obsolete"];
        eventually("the objects to settle", async || {
            let (metrics, objects) = (chandler.metrics().await?, bed.list(CAPACITY).await?);
            let counts =
                gauges.map(|name| metrics.sum(&format!("csistoragecapacities_{name}"), &[]));
            ensure!(counts == [80.0, 80.0, 0.0], "the gauges are {counts:?}");
            ensure!(objects.iter().all(|object| object["capacity"] == "1Gi"), "one is outdated");
            Ok(())
        })
        .await?;
        let settled = bed.published(2 * NODES).await?;
        let targets =
            settled.iter().map(|o| format!("{}{}", o["storageClassName"], o["nodeTopology"]));
        assert_eq!(targets.collect::<BTreeSet<_>>().len(), 2 * NODES);

        let writes = async || {
            anyhow::Ok(chandler.metrics().await?.sum("chandler_capacity_writes_total", &[]))
        };
        more_polls(&driver, 2 * NODES).await?;
        let before = writes().await?;
        more_polls(&driver, 4 * NODES).await?;
        assert_eq!((writes().await?, bed.list(CAPACITY).await?), (before, settled));
        Ok(())
    })
}

#[test]
fn a_segment_appears_in_every_order_of_events_though_deletes_fail_and_watches_break() -> Result<()>
{
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        bed.create(bed.late_class("local")).await?;
        bed.create(left_behind(bed, "undeletable", "local", "gone")).await?;
        let rights = Rights::documented().without_verb("csistoragecapacities", "delete");
        let proxy = bed.proxy().await?;
        let chandler = publisher(bed).hostname("a").rights(rights).through(&proxy).start().await?;
        chandler.logged("cannot delete csistoragecapacities").await?;

        // A label needs its Node, and a driver entry its CSINode; every other order occurs.
        let orders = ["NLCD", "NCLD", "NCDL", "CNLD", "CNDL", "CDNL"];
        for (number, order) in orders.into_iter().enumerate() {
            let name = &format!("n{number}");
            let (node, csi_node) = (bed.node(name, name), bed.csi_node(name));
            let no_label = json!({"metadata": {"labels": {&bed.topology_key: null}}});
            for step in order.chars() {
                let object = match step {
                    'N' => node.clone().with(no_label.clone()),
                    'L' => node.clone(),
                    'C' => csi_node.clone().with(json!({"spec": {"drivers": []}})),
                    _ => csi_node.clone(),
                };
                bed.apply(object).await?;
            }
            object(bed, "local", name, json!({})).await?;
            if number % 2 == 1 {
                proxy.cut();
            }
        }
        bed.delete(NODE, "n0").await?;
        bed.create(bed.node("n0", "a")).await?;
        object(bed, "local", "a", json!({"capacity": "100Gi"})).await?;

        bed.account("a", &Rights::documented()).await?;
        bed.published(orders.len()).await.map(drop)
    })
}

#[test]
fn a_new_owner_adopts_every_object_in_place() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.pool_on_each_node([GIB; 3]).await?;
        bed.create(bed.late_class("local")).await?;
        let start = async |name: &str, level: u32| {
            let labels = json!({"app": name});
            let template =
                json!({"metadata": {"labels": labels}, "spec": bed.pod(name, &[])["spec"]});
            let spec = json!({"spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}});
            let top = bed.create(CONFIG_MAP.named(name)).await?;
            let set = bed.create(REPLICA_SET.named(name).with(spec).with(owned_by(&top))).await?;
            let pod = bed.create(unattended_pod(bed, name, &[]).with(owned_by(&set))).await?;
            let flags = ["--enable-capacity", &format!("--capacity-ownerref-level={level}")];
            let replica = bed.chandler().hostname(name).args(flags).start().await?;
            anyhow::Ok((replica, owned_by([&pod, &set, &top][level as usize])))
        };
        let (old, owner) = start("old", 0).await?;
        let mut kept = bed.published(3).await?;
        let gone = object(bed, "local", "n2", owner).await?;
        kept.retain(|object| object.uid() != gone.uid());
        drop(old);
        bed.delete(NODE, "n2").await?;

        let (_new, owner) = start("new", 2).await?;
        for zone in ["n0", "n1"] {
            object(bed, "local", zone, owner.clone()).await?;
        }
        assert_eq!(uids(&bed.published(2).await?), uids(&kept));
        Ok(())
    })
}

#[test]
fn an_owner_that_cannot_be_found_is_fatal() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let chandler = bed.chandler().hostname("ghost").args(["--enable-capacity"]).start().await?;
        assert!(!chandler.exited().await?.success());
        assert!(chandler.log().contains("/ghost does not exist"), "{}", chandler.log());
        Ok(())
    })
}

#[test]
fn our_objects_are_repaired_and_others_left_alone() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.pool_on_each_node([GIB]).await?;
        bed.create(bed.late_class("local")).await?;
        let by_hand = left_behind(bed, "template", "local", "template-node");
        let by_hand = bed.create(by_hand.with(json!({"metadata": {"labels": null}}))).await?;
        let adopted = bed.create(left_behind(bed, "from-go", "local", "n0")).await?;
        let _chandler = publisher(bed).args(["--capacity-poll-interval=1h"]).start().await?;
        let right = json!({"capacity": "1Gi", "maximumVolumeSize": null});
        assert_eq!(object(bed, "local", "n0", right.clone()).await?.uid(), adopted.uid());

        bed.patch(CAPACITY, "from-go", json!({"capacity": "9Ti", "maximumVolumeSize": "1"}))
            .await?;
        object(bed, "local", "n0", right.clone()).await?;
        bed.delete(CAPACITY, "from-go").await?;
        let second = object(bed, "local", "n0", right).await?;
        let theirs = json!({"metadata": {"labels": {MANAGED_BY: "someone"}}});
        let relabelled = bed.patch(CAPACITY, second.name(), theirs).await?;
        bed.published(3).await?;

        bed.delete(NODE, "n0").await?;
        assert_eq!(uids(&bed.published(2).await?), [by_hand.uid(), relabelled.uid()].into());
        assert_eq!(bed.get(CAPACITY, "template").await?, by_hand);
        Ok(())
    })
}

#[test]
fn each_per_node_instance_publishes_and_admits_for_its_own_node() -> Result<()> {
    Bed::test(async |bed| {
        let endpoints = ["a", "b"].map(|zone| Endpoint::on_node(zone, bed.zone(zone)));
        let driver = bed.driver_with(|config| config.endpoints = endpoints.into()).await?;
        bed.create_all([bed.csi_driver(), bed.late_class("local")]).await?;
        let mut instances = Vec::new();
        for zone in ["a", "b"] {
            let launch =
                publisher(bed).args(["--node-deployment"]).env("NODE_NAME", bed.name(zone));
            instances.push(launch.socket(driver.config.socket(zone)).start().await?);
            let labels = json!({MANAGED_BY: format!("external-provisioner-{}", bed.name(zone))});
            object(bed, "local", zone, json!({"metadata": {"labels": labels}})).await?;
        }
        bed.create(claim_on(bed, "first", "local", "70Gi", "b")).await?;
        bed.bound("first").await?;
        object(bed, "local", "b", json!({"capacity": "30Gi"})).await?;
        object(bed, "local", "a", json!({"capacity": "100Gi"})).await?;

        bed.create(claim_on(bed, "second", "local", "70Gi", "b")).await?;
        bed.event_saying("second", "ProvisioningFailed", "has 30Gi free").await?;
        assert_eq!(refusals(&driver).await?, 0);
        Ok(())
    })
}

#[test]
fn a_driver_without_topology_has_one_object_for_all_nodes() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| {
            config.disabled.insert(Capability::Topology);
            config.pools = vec![Pool::new(Default::default(), 5 * GIB)];
        });
        let _driver = driver.await?;
        let no_keys = json!([{"name": bed.driver_name, "nodeID": "n0"}]);
        let csi_node = bed.csi_node("n0").with(json!({"spec": {"drivers": no_keys}}));
        bed.create_all([bed.node("n0", "a"), csi_node, bed.csi_driver(), bed.late_class("any")])
            .await?;
        let _chandler = publisher(bed).start().await?;
        let object = bed.published(1).await?.remove(0);
        assert_eq!((&object["nodeTopology"], &object["capacity"]), (&json!({}), &json!("5Gi")));

        bed.create_all([bed.claim("data", "any", "2Gi"), bed.pod("web", &["data"])]).await?;
        placed(bed, "web").await?;
        bed.until(CAPACITY, object.name(), |object| object["capacity"] == "3Gi").await.map(drop)
    })
}
