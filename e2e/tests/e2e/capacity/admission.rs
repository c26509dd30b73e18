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
        bed.create(pod_preferring(bed, "web", &["a", "b"], "n0")).await?;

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
        object(bed, "local", "n1", json!({"capacity": "200Gi"})).await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;

        bed.event_saying("a", "ProvisioningFailed", "300Gi").await?;
        waits_because(bed, "b", "NoCapacity", "the most that is free in any segment is 200Gi")
            .await?;
        object(bed, "local", "n1", json!({"capacity": "200Gi", "maximumVolumeSize": null})).await?;
        assert_eq!(chandler.metrics().await?.values("chandler_capacity_steered_pods", &[]), [0.0]);
        assert!(driver.volumes().await?.is_empty());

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

#[test]
fn per_node_instances_place_a_pod_whole_and_watch_no_pods() -> Result<()> {
    let options = ClusterOptions { audit: true, ..ClusterOptions::default() };
    Bed::private(options, async |bed| {
        let driver = bed.pool_on_each_node([6 * GIB, 10 * GIB, 10 * GIB]).await?;
        bed.create(bed.late_class("local")).await?;
        let launch = publisher(bed).args(["--controllers=provisioner"]);
        let instances = bed.start_on_each_node(&driver, launch).await?;
        bed.published(3).await?;
        bed.create_all(["a", "b"].map(|name| bed.claim(name, "local", "4Gi"))).await?;
        bed.create(pod_preferring(bed, "web", &["a", "b"], "n0")).await?;

        let event = bed.event("a", "ProvisioningFailed").await?;
        assert!(event.text("/message").contains("n0 has 6Gi free"), "{event}");
        assert_ne!(placed(bed, "web").await?, bed.name("n0"));
        assert_eq!(driver.calls_of(Method::CreateVolume).await?.len(), 2);
        object(bed, "local", "n0", json!({"capacity": "6Gi", "maximumVolumeSize": null})).await?;
        let mut requests = bed.cluster.requests(&instances[0].user)?;
        requests.retain(|request| ["pods", "nodes"].contains(&request.resource.as_str()));
        assert!(!requests.is_empty() && requests.iter().all(|request| request.verb == "list"));
        Ok(())
    })
}

#[test]
fn a_per_node_instance_that_may_not_list_pods_admits_each_claim_alone() -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "40Gi").await?;
        let launch = publisher(bed).args(["--controllers=provisioner"]);
        let launch = launch.rights(Rights::documented().without("pods"));
        let instances = bed.start_on_each_node(&driver, launch).await?;
        bed.published(2).await?;
        bed.create(pod_preferring(bed, "web", &["a", "b"], "n0")).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n0"));
        assert_eq!(instances[0].log().matches("are not admitted together").count(), 1);
        Ok(())
    })
}

fn room_on_a_cordoned_node_is_no_reason_to_steer(is_per_node: bool) -> Result<()> {
    Bed::test(async |bed| {
        let driver = small_and_large(bed, "60Gi").await?;
        bed.patch(NODE, &bed.name("n1"), json!({"spec": {"unschedulable": true}})).await?;
        let replicas = match is_per_node {
            true => bed.start_on_each_node(&driver, publisher(bed)).await?,
            false => vec![publisher(bed).start().await?],
        };
        bed.published(2).await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;

        bed.event_saying("a", "ProvisioningFailed", "the scheduler will choose").await?;
        let is_unsteered = async || {
            Ok(bed.list(CAPACITY).await?.iter().all(|own| own["maximumVolumeSize"].is_null()))
        };
        stays(Duration::from_secs(2), "no object steers", is_unsteered).await?;
        let metrics = replicas[0].metrics().await?;
        assert_eq!(metrics.values("chandler_capacity_steered_pods", &[]), [0.0]);
        bed.create(bed.claim("other", "local", "70Gi")).await?;
        bed.create(bed.pod("unrelated", &["other"])).await?;
        assert_eq!(placed(bed, "unrelated").await?, bed.name("n0"));
        Ok(())
    })
}

#[test]
fn no_pod_is_steered_to_a_cordoned_node() -> Result<()> {
    room_on_a_cordoned_node_is_no_reason_to_steer(false)
}

#[test]
fn per_node_instances_steer_no_pod_to_a_cordoned_node() -> Result<()> {
    room_on_a_cordoned_node_is_no_reason_to_steer(true)
}
