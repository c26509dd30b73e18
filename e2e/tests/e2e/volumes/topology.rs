//! Where the driver is asked to put a volume.

use chandler_e2e::prelude::*;

use super::rig::*;

/// Gives the rig one node in each of the zones a, b and c, and the late class `late`.
async fn three_zones(rig: &Rig<'_>) -> Result<()> {
    rig.add_node("n2", "b").await?;
    rig.add_node("n3", "c").await?;
    rig.create(rig.late_class("late")).await.map(drop)
}

/// The one-letter zones of a request's `requisite` or `preferred` terms, run together.
fn zones(rig: &Rig<'_>, request: &Value, list: &str) -> String {
    let terms = request.items(&format!("/accessibility_requirements/{list}"));
    terms.iter().filter_map(|term| term["segments"][&rig.topology_key].as_str()).collect()
}

#[test]
fn requisite_and_preferred_follow_the_node_the_class_and_the_flags() -> Result<()> {
    Rig::test(&[], async |rig| {
        three_zones(rig).await?;
        let allowed = json!([{"key": rig.topology_key, "values": ["c", "b"]}]);
        let allowed = json!({"allowedTopologies": [{"matchLabelExpressions": allowed}]});
        rig.create(rig.class("narrow").with(allowed)).await?;

        // Each claim is called `<case>-web-1`, which rotates two terms by 0 and three by 1.
        let strict = ["--strict-topology", "--immediate-topology=false"];
        let tables: [(&[&str], &[_]); 3] = [
            (
                &[],
                &[
                    ("narrow", Some("n3"), "bc", "cb"),
                    ("late", Some("n3"), "abc", "cab"),
                    ("narrow", None, "bc", "bc"),
                    ("plain", None, "abc", "bca"),
                ],
            ),
            (
                &strict,
                &[
                    ("narrow", Some("n3"), "c", "c"),
                    ("late", Some("n2"), "b", "b"),
                    ("narrow", None, "bc", "bc"),
                    ("plain", None, "", ""),
                ],
            ),
            (&["--feature-gates=Topology=false"], &[("late", Some("n2"), "", "")]),
        ];
        for (table, (flags, cases)) in tables.into_iter().enumerate() {
            rig.relaunch(flags).await?;
            for (row, &(class, node, requisite, preferred)) in cases.iter().enumerate() {
                let name = format!("case{table}{row}-web-1");
                let node = annotated(SELECTED_NODE, node.map(|node| rig.name(node)));
                let volume = rig.provision(rig.claim(&name, class, "1Gi").with(node)).await?;
                let request = rig.request(Method::CreateVolume, volume.name(), 1).await?;
                let sent = ["requisite", "preferred"].map(|list| zones(rig, &request, list));
                assert_eq!(sent, [requisite, preferred], "{name}");
            }
        }
        Ok(())
    })
}

#[test]
fn ordinals_go_round_the_zones_and_keep_their_claims_together_across_a_restart() -> Result<()> {
    Rig::test(&[], async |rig| {
        three_zones(rig).await?;
        for template in ["data", "log"] {
            rig.relaunch(&[]).await?;
            for (ordinal, zone) in ["a", "b", "c", "a"].into_iter().enumerate() {
                let claim = rig.claim(&format!("{template}-web-{ordinal}"), "plain", "1Gi");
                let volume = rig.backend(&rig.provision(claim).await?).await?;
                assert_eq!(volume.segment, rig.zone(zone), "{template} {ordinal}");
            }
        }
        Ok(())
    })
}

#[test]
fn a_throttled_claim_keeps_preferring_its_pods_zone_across_a_restart() -> Result<()> {
    Rig::test(&[], async |rig| {
        three_zones(rig).await?;
        rig.create(rig.late_class("slow").with(json!({"parameters": {"slow": "yes"}}))).await?;
        for (pod, code) in [("busy", Code::Unavailable), ("full", Code::ResourceExhausted)] {
            let earlier = rig.count(Method::CreateVolume).await?;
            let throttle = Fault::on(Method::CreateVolume).parameter("slow", "yes");
            let throttle = rig.driver.inject(throttle.fail(code, "slow down")).await?;
            let claims = ["x", "y", "z"].map(|suffix| format!("{pod}-{suffix}"));
            let claims = claims.each_ref().map(String::as_str);
            for (claim, class) in claims.into_iter().zip(["late", "late", "slow"]) {
                rig.create(rig.claim(claim, class, "1Gi")).await?;
            }
            rig.create(rig.pod(pod, &claims)).await?;
            let third = volume_name(&rig.get(CLAIM, claims[2]).await?);
            rig.request(Method::CreateVolume, &third, 2).await?;
            rig.relaunch(&[]).await?;
            rig.driver.clear(throttle).await?;

            let pod = rig.until(POD, pod, |pod| pod["spec"]["nodeName"].is_string()).await?;
            let node = rig.get(NODE, pod.text("/spec/nodeName")).await?;
            for call in &rig.driver.calls_of(Method::CreateVolume).await?[earlier..] {
                let first = &zones(rig, &call.request, "preferred")[..1];
                assert_eq!(node["metadata"]["labels"][&rig.topology_key], first, "{call:?}");
            }
        }
        Ok(())
    })
}

/// A node in `zone` and in rack 1, on which the driver has registered both keys.
async fn add_racked_node(rig: &Rig<'_>, name: &str, zone: &str, rack_key: &str) -> Result<()> {
    rig.create(rig.node(name, zone).with(json!({"metadata": {"labels": {rack_key: "1"}}}))).await?;
    let mut csi_node = rig.csi_node(name);
    csi_node["spec"]["drivers"][0]["topologyKeys"] = json!([rig.topology_key, rack_key]);
    rig.create(csi_node).await.map(drop)
}

#[test]
fn only_registered_nodes_are_offered_and_immediate_binding_covers_every_key_set() -> Result<()> {
    Rig::test(&[], async |rig| {
        rig.create(rig.late_class("late")).await?;
        rig.create(rig.node("driverless", "b")).await?;
        add_racked_node(rig, "racked", "c", &format!("{}-rack", rig.topology_key)).await?;
        // A new process has seen all of the nodes.
        rig.relaunch(&[]).await?;
        let offered = async |claim: Value| {
            let name = volume_name(&rig.create(claim).await?);
            anyhow::Ok(zones(rig, &rig.request(Method::CreateVolume, &name, 1).await?, "requisite"))
        };
        assert_eq!(offered(rig.claim("anywhere", "plain", "1Gi")).await?, "ac");
        assert_eq!(offered(rig.claim_on("near", "late", "n1")).await?, "a");

        rig.create(rig.csi_node("driverless")).await?;
        rig.delete(CSI_NODE, &rig.name("n1")).await?;
        let mut count = 0;
        wait("the offer to follow the registrations", async || {
            count += 1;
            Ok(offered(rig.claim(&format!("later-{count}"), "plain", "1Mi")).await? == "bc")
        })
        .await
    })
}

#[test]
fn a_key_of_allowed_topologies_that_the_driver_has_not_registered_is_named() -> Result<()> {
    Rig::test(&[], async |rig| {
        let rack_key = format!("{}-rack", rig.topology_key);
        add_racked_node(rig, "racked", "c", &rack_key).await?;
        rig.relaunch(&[]).await?;
        let unregistered =
            |key, place| format!("the key {key}, which the driver has not registered on {place}");
        let hostname = "kubernetes.io/hostname";
        let cases = [
            ("host", hostname, rig.name("n1"), unregistered(hostname, "any node")),
            ("rack", &rack_key, "1".to_owned(), unregistered(&rack_key, "that node")),
            ("zone", &rig.topology_key, "c".to_owned(), "is outside".to_owned()),
        ];
        for (name, key, value, _) in &cases {
            let allowed = json!([{"matchLabelExpressions": [{"key": key, "values": [value]}]}]);
            rig.create(rig.late_class(name).with(json!({"allowedTopologies": allowed}))).await?;
            rig.create(rig.claim_on(name, name, "n1")).await?;
        }
        for (name, _, _, text) in &cases {
            rig.event_saying(name, "ProvisioningFailed", text).await?;
        }
        Ok(())
    })
}
