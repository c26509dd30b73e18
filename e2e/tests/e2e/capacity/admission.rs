//! A pod's claims get a node together or not at all.

use super::*;

/// The nodes n0 with 100Gi and n1 with 200Gi, and the claims `a` and `b` of this size.
async fn small_and_large(bed: &Bed, size: &str) -> Result<RunningDriver> {
    let driver = bed.pool_on_each_node([100 * GIB, 200 * GIB]).await?;
    bed.create(bed.late_class("local")).await?;
    bed.create_all(["a", "b"].map(|name| bed.claim(name, "local", size))).await?;
    Ok(driver)
}

/// Does the scheduler's part for a pod with the claims `a` and `b`.
async fn send_to_the_small_node(bed: &Bed) -> Result<()> {
    bed.create(unattended_pod(bed, "web", &["a", "b"])).await?;
    waits_because(bed, "a", "AwaitingScheduler", "").await?;
    for claim in ["a", "b"] {
        bed.patch(CLAIM, claim, selection(bed, "n0")).await?;
    }
    Ok(())
}

#[test]
fn a_pod_that_prefers_a_small_node_ends_whole_on_the_large_one() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        let _chandler = publisher(bed).start().await?;
        bed.published(2).await?;
        let small = json!({"key": bed.topology_key, "operator": "In", "values": ["n0"]});
        let preference = json!([{"weight": 100, "preference": {"matchExpressions": [small]}}]);
        let affinity = json!({"preferredDuringSchedulingIgnoredDuringExecution": preference});
        let affinity = json!({"spec": {"affinity": {"nodeAffinity": affinity}}});
        bed.create(bed.pod("web", &["a", "b"]).with(affinity)).await?;

        assert_eq!(placed(bed, "web").await?, bed.name("n1"));
        let creates = driver.calls_of(Method::CreateVolume).await?;
        assert_eq!(Vec::from_iter(creates.iter().map(|call| call.code())), [Some(Code::Ok); 2]);
        let sums = format!("2 claims need 120Gi of class {} together", bed.name("local"));
        let event = bed.event_saying("a", "ProvisioningFailed", &sums).await?;
        assert!(event.text("/message").contains("n0 has 100Gi free"), "{event}");
        object(bed, "local", "n0", json!({"capacity": "100Gi", "maximumVolumeSize": null})).await?;
        Ok(())
    })
}

#[test]
fn a_pod_that_fits_nowhere_is_not_steered_and_gets_its_room_when_there_is_some() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "150Gi").await?;
        let chandler = serving(bed, publisher(bed).args([QUICK_POLLS])).await?;
        let before = object(bed, "local", "n1", json!({"capacity": "200Gi"})).await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;

        bed.event_saying("a", "ProvisioningFailed", "300Gi").await?;
        waits_because(bed, "b", "NoCapacity", "the most that is free in any segment is 200Gi")
            .await?;
        assert_eq!(bed.get(CAPACITY, before.name()).await?["metadata"], before["metadata"]);
        assert_eq!(chandler.metrics().await?.values("chandler_capacity_steered_pods", &[]), [0.0]);
        assert!(driver.calls_of(Method::CreateVolume).await?.is_empty());

        driver.set_pool(Pool::new(bed.zone("n1"), 300 * GIB)).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n1"));
        Ok(())
    })
}

#[test]
fn a_new_leader_undoes_steering_even_while_polls_fail() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        let chandler = serving(bed, publisher(bed)).await?;
        bed.published(2).await?;
        send_to_the_small_node(bed).await?;
        let steered = json!({"capacity": "100Gi", "maximumVolumeSize": (60 * GIB - 1).to_string()});
        object(bed, "local", "n0", steered).await?;
        object(bed, "local", "n1", json!({"maximumVolumeSize": null})).await?;
        for claim in ["a", "b"] {
            bed.until(CLAIM, claim, |claim| claim.annotation(SELECTED_NODE).is_none()).await?;
        }

        driver.inject(Fault::on(Method::GetCapacity).fail(Code::Internal, "down")).await?;
        chandler.restart().await?;
        let undone = json!({"capacity": "100Gi", "maximumVolumeSize": null});
        let undone = object(bed, "local", "n0", undone).await?;
        assert_eq!(undone.annotation("chandler.dev/usual-maximum"), None);
        Ok(())
    })
}

#[test]
fn a_refusal_is_confirmed_by_a_fresh_poll() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        let _chandler = serving(bed, publisher(bed).args(["--capacity-poll-interval=1h"])).await?;
        bed.published(2).await?;
        driver.set_pool(Pool::new(bed.zone("n0"), 120 * GIB)).await?;
        send_to_the_small_node(bed).await?;
        bed.bound("a").await?;
        bed.bound("b").await.map(drop)
    })
}

/// Without admission the driver gets both requests, and refuses one.
async fn is_left_to_the_driver(bed: &Bed, driver: &RunningDriver) -> Result<()> {
    bed.published(2).await?;
    send_to_the_small_node(bed).await?;
    wait("a refusal", async || Ok(refusals(driver).await? == 1)).await
}

#[test]
fn the_flag_turns_admission_off() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        let _chandler = serving(bed, publisher(bed).args(["--capacity-admission=false"])).await?;
        is_left_to_the_driver(bed, &driver).await
    })
}

#[test]
fn a_missing_right_turns_admission_off_with_one_log_line() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        let rights = Rights::documented().without("csidrivers");
        let chandler = serving(bed, publisher(bed).rights(rights)).await?;
        is_left_to_the_driver(bed, &driver).await?;
        assert_eq!(chandler.log().matches("capacity admission is off").count(), 1);
        Ok(())
    })
}
