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
