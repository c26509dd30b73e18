//! What must come out of a burst. How fast it does is the benchmark's concern.

use chandler_e2e::prelude::*;
use futures::future::try_join_all;

use super::rig::*;

async fn add_claims(rig: &Rig<'_>, class: &str, count: usize) -> Result<Vec<Value>> {
    let claims = (0..count).map(|index| rig.claim(&format!("{class}{index}"), class, "1Mi"));
    try_join_all(claims.map(|claim| rig.create(claim))).await
}

/// Has kube-apiserver answer 429 whenever Chandler has more than a few writes in flight.
async fn throttle(rig: &Rig<'_>) -> Result<()> {
    let name = rig.name("narrow");
    let limits = json!({
        "nominalConcurrencyShares": 1,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    });
    rig.create(
        PRIORITY_LEVEL.named(&name).with(spec(json!({"type": "Limited", "limited": limits}))),
    )
    .await?;
    let rule = json!({
        "subjects": [{"kind": "User", "user": {"name": rig.chandler.user}}],
        "resourceRules": [{
            "verbs": ["*"],
            "apiGroups": ["*"],
            "resources": ["*"],
            "namespaces": ["*"],
            "clusterScope": true,
        }],
    });
    let schema = json!({"priorityLevelConfiguration": {"name": name}, "rules": [rule]});
    rig.create(FLOW_SCHEMA.named(&name).with(spec(schema))).await?;
    rig.until(FLOW_SCHEMA, &name, |schema| schema.condition("Dangling").is_some()).await.map(drop)
}

#[test]
fn a_burst_comes_and_goes_through_429s_with_one_volume_for_each_claim() -> Result<()> {
    const CLAIMS: usize = 40;
    Rig::test(&[], async |rig| {
        throttle(rig).await?;
        // Released together, the replies make sure that the writes collide.
        let hold = rig.driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        let claims = add_claims(rig, "plain", CLAIMS).await?;
        wait("every call", async || Ok(rig.driver.volumes().await?.len() == CLAIMS)).await?;
        rig.driver.clear(hold).await?;
        for claim in &claims {
            rig.bound(claim.name()).await?;
        }
        assert_eq!(rig.driver.volumes().await?.len(), CLAIMS);
        try_join_all(claims.iter().map(|claim| rig.delete(CLAIM, claim.name()))).await?;
        wait("every volume to go", async || Ok(rig.list(VOLUME).await?.is_empty())).await?;
        assert_eq!(rig.driver.volumes().await?, []);

        let requests = rig.cluster.requests(&rig.chandler.user)?;
        assert!(requests.iter().any(|request| request.code == 429), "nothing was throttled");
        for request in requests.iter().filter(|request| request.resource == POD.plural) {
            assert!(request.uri.contains("Pending"), "running pods are read: {request:?}");
        }
        Ok(())
    })
}

#[test]
fn a_burst_of_attachments_costs_one_call_and_two_writes_each() -> Result<()> {
    const VOLUMES: usize = 64;
    Rig::test(&[], async |rig| {
        let publish = Method::ControllerPublishVolume;
        rig.driver.inject(Fault::on(publish).delay(Duration::from_millis(100))).await?;
        let add = async |index| {
            let volume = rig.add_static(&format!("disk{index}"), json!({})).await?;
            rig.create(rig.attachment(volume.name(), volume.name(), "n1")).await
        };
        for attachment in try_join_all((0..VOLUMES).map(add)).await? {
            rig.until(ATTACHMENT, attachment.name(), is_attached).await?;
        }
        rig.no_more(publish, VOLUMES).await?;
        let mut writes = rig.cluster.requests(&rig.chandler.user)?;
        writes.retain(|it| it.verb == "patch" && it.resource.starts_with(ATTACHMENT.plural));
        assert_eq!(writes.len(), 2 * VOLUMES);
        Ok(())
    })
}

#[test]
fn an_attach_overtakes_the_claims_at_a_serial_driver_and_invalid_ones_slow_down() -> Result<()> {
    const GOOD: usize = 30;
    const INVALID: usize = 12;
    let flags = ["--worker-threads=1", "--timeout=5m", "--retry-interval-max=5m"];
    Rig::test_with(
        &flags,
        |driver| driver.serial = true,
        async |rig| {
            let create = || Fault::on(Method::CreateVolume);
            let pause = Duration::from_millis(100);
            let gate =
                rig.driver.inject(create().times(1).parameter("first", "yes").hang()).await?;
            let invalid = create().parameter("valid", "no").fail(Code::InvalidArgument, "no");
            rig.driver.inject(invalid.delay(pause)).await?;
            rig.driver.inject(create().delay(pause)).await?;
            rig.add_class("first", json!({"first": "yes"})).await?;
            rig.add_class("invalid", json!({"valid": "no"})).await?;

            let first = add_claims(rig, "first", 1).await?;
            rig.request(Method::CreateVolume, &volume_name(&first[0]), 1).await?;
            let good = add_claims(rig, "plain", GOOD).await?;
            add_claims(rig, "invalid", INVALID).await?;
            let disk = rig.add_static("disk", json!({})).await?;
            rig.create(rig.attachment("disk", disk.name(), "n1")).await?;
            rig.request(Method::ControllerPublishVolume, disk.name(), 1).await?;
            assert_eq!(rig.count(Method::CreateVolume).await?, 1, "the attach is next in line");
            rig.driver.clear(gate).await?;

            rig.attached(disk.name()).await?;
            for claim in good {
                rig.bound(claim.name()).await?;
            }
            let all = 1 + GOOD + INVALID;
            wait("every call", async || Ok(rig.count(Method::CreateVolume).await? >= all)).await?;
            rig.no_more(Method::CreateVolume, all).await
        },
    )
}
