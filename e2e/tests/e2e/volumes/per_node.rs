//! `--node-deployment`: one Chandler beside the driver on each node.

use chandler_e2e::driver::Endpoint;
use chandler_e2e::prelude::*;

use super::rig::*;

#[test]
fn each_instance_serves_only_its_node_and_competes_only_for_what_fits() -> Result<()> {
    Bed::test(async |bed| {
        let nodes = [("small", "a", 2), ("large", "b", 20)];
        let driver = bed.driver_with(|config| {
            config.disabled.insert(Capability::Publish);
            config.pools = nodes.map(|(_, zone, gib)| Pool::new(bed.zone(zone), gib * GIB)).into();
            config.endpoints =
                nodes.map(|(node, zone, _)| Endpoint::on_node(node, bed.zone(zone))).into();
        });
        let driver = driver.await?;
        let mut instances = Vec::new();
        for (node, ..) in nodes {
            let flags = ["--node-deployment", "--node-deployment-base-delay=200ms"];
            let rights =
                Rights::stock(&[Sidecar::Provisioner]).without("nodes").without("csinodes");
            let instance = launch(bed, &flags).rights(rights).env("NODE_NAME", bed.name(node));
            instances.push(instance.socket(driver.config.socket(node)).start().await?);
        }
        let only_a =
            json!([{"matchLabelExpressions": [{"key": bed.topology_key, "values": ["a"]}]}]);
        bed.create(bed.class("only-a").with(json!({"allowedTopologies": only_a}))).await?;
        bed.create(bed.class("any")).await?;
        bed.create(bed.late_class("late")).await?;

        let on = |node| annotated(SELECTED_NODE, bed.name(node));
        let left_alone = [
            bed.claim("elsewhere", "late", "1Gi").with(on("third")),
            bed.claim("unscheduled", "late", "1Gi"),
            bed.claim("huge", "any", "50Gi"),
        ];
        for claim in left_alone {
            bed.create(claim).await?;
        }
        for (claim, node) in [
            (bed.claim("scheduled", "late", "1Gi").with(on("small")), "small"),
            (bed.claim("restricted", "only-a", "1Gi"), "small"),
            (bed.claim("big", "any", "10Gi"), "large"),
        ] {
            let volume = bed.bound(bed.create(claim.clone()).await?.name()).await?;
            let claim = bed.get(CLAIM, claim.name()).await?;
            assert_eq!(claim.annotation(SELECTED_NODE), Some(&*bed.name(node)));
            bed.delete(CLAIM, claim.name()).await?;
            bed.gone(VOLUME, volume.name()).await?;
            let mut calls = driver.calls().await?;
            calls.retain(|call| call.volume == volume.name());
            let calls: Vec<_> = calls.iter().map(|call| (call.method, &*call.endpoint)).collect();
            assert_eq!(calls, [(Method::CreateVolume, node), (Method::DeleteVolume, node)]);
        }

        // The first winner's refusal reopens the contest.
        let refusal = Fault::on(Method::CreateVolume).fail(Code::ResourceExhausted, "full");
        driver.inject(refusal.times(1)).await?;
        let start = bed.create(bed.claim("contested", "any", "1Gi")).await?;
        bed.bound("contested").await?;
        let history = history(bed, &start).await?;
        let mut taken: Vec<_> =
            history.iter().map(|it| it.annotation(SELECTED_NODE).is_some()).collect();
        taken.dedup();
        assert_eq!(taken, [false, true, false, true]);
        let creates = async || Ok(driver.calls_of(Method::CreateVolume).await?.len() == 5);
        stays(A_WHILE, "only a winner called the driver", creates).await?;
        assert_eq!(bed.get(CLAIM, "huge").await?.annotation(SELECTED_NODE), None);
        Ok(())
    })
}
