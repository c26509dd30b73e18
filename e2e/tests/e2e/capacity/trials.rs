//! Where the figures cannot tell whether a pod fits, it gets all of its PVs or none.

use chandler_e2e::driver::VolumeIds;

use super::*;

const TWO_DISKS: &[i64] = &[10 * GIB, 10 * GIB];
/// The driver reports the same for this as for [`TWO_DISKS`].
const ONE_DISK: &[i64] = &[10 * GIB];
const REFUSED: &str = "in a trial there, the driver had no room for all of them";

/// Nodes with these disks, of which the driver reports the roomiest, and the class `local`.
async fn nodes(bed: &Bed, disks: &[&[i64]]) -> Result<RunningDriver> {
    let driver = bed.pool_on_each_node(disks.iter().map(|_| 0)).await?;
    for (number, disks) in disks.iter().enumerate() {
        driver.set_pool(Pool::of_disks(bed.zone(&format!("n{number}")), disks)).await?;
    }
    bed.create(bed.late_class("local")).await?;
    Ok(driver)
}

/// Creates the claims `a` of 7Gi and `b` of 6Gi. The larger is made first.
async fn claims(bed: &Bed, class: &str) -> Result<()> {
    bed.create_all([bed.claim("a", class, "7Gi"), bed.claim("b", class, "6Gi")]).await
}

/// Creates them, once `nodes` have published, and their pod `web`, which prefers n0.
async fn pod(bed: &Bed, class: &str, objects: usize) -> Result<()> {
    bed.published(objects).await?;
    claims(bed, class).await?;
    bed.create(pod_preferring(bed, "web", &["a", "b"], "n0")).await.map(drop)
}

/// How many creates and deletes the driver has had.
async fn calls(driver: &RunningDriver) -> Result<(usize, usize)> {
    let creates = driver.calls_of(Method::CreateVolume).await?.len();
    Ok((creates, driver.calls_of(Method::DeleteVolume).await?.len()))
}

/// Waits until the scheduler has brought the pod back after its trial, and it was refused again.
/// The driver must have had no more than that trial's `creates`, and one delete.
async fn is_refused_for_good(
    bed: &Bed,
    chandler: &Replica,
    driver: &RunningDriver,
    creates: usize,
) -> Result<()> {
    bed.event_saying("a", "ProvisioningFailed", REFUSED).await?;
    wait("further refusals", async || {
        let metrics = chandler.metrics().await?;
        let refused =
            metrics.values("chandler_capacity_admissions_total", &[("result", "refused")]);
        Ok(refused.iter().sum::<f64>() >= 4.0)
    })
    .await?;
    assert_eq!(calls(driver).await?, (creates, 1));
    assert!(driver.volumes().await?.is_empty() && bed.list(VOLUME).await?.is_empty());
    Ok(())
}

#[test]
fn a_pod_that_fits_on_two_disks_is_placed_though_the_driver_reports_one() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[TWO_DISKS, TWO_DISKS]).await?;
        let _chandler = publisher(bed).start().await?;
        pod(bed, "local", 2).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n0"));
        assert_eq!(calls(&driver).await?, (2, 0));
        Ok(())
    })
}

#[test]
fn a_pod_that_does_not_fit_gets_nothing_and_one_trial_until_there_is_more_room() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB]).await?;
        bed.create(bed.late_class("local")).await?;
        let chandler = serving(bed, publisher(bed).args([QUICK_POLLS])).await?;
        pod(bed, "local", 1).await?;
        is_refused_for_good(bed, &chandler, &driver, 3).await?;
        waits_because(bed, "b", "NoCapacity", "is 10Gi; a trial has failed in 1 segment").await?;

        driver.set_pool(Pool::of_disks(bed.zone("n0"), &[11 * GIB, 6 * GIB])).await?;
        placed(bed, "web").await?;
        assert_eq!(calls(&driver).await?, (5, 1));
        Ok(())
    })
}

fn a_failed_trial_sends_the_pod_on(is_per_node: bool) -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK, TWO_DISKS]).await?;
        let _replicas = match is_per_node {
            true => bed.start_on_each_node(&driver, publisher(bed)).await?,
            false => vec![publisher(bed).start().await?],
        };
        pod(bed, "local", 2).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n1"));
        assert_eq!((calls(&driver).await?, driver.volumes().await?.len()), ((5, 1), 2));
        Ok(())
    })
}

#[test]
fn a_pod_whose_trial_fails_is_steered_to_an_untried_node() -> Result<()> {
    a_failed_trial_sends_the_pod_on(false)
}

#[test]
fn per_node_instances_steer_a_pod_to_an_untried_node() -> Result<()> {
    a_failed_trial_sends_the_pod_on(true)
}

#[test]
fn claims_that_are_older_than_the_process_are_tried_with_stand_ins() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK]).await?;
        let (chandler, _) = with_stand_ins(bed).await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;
        is_refused_for_good(bed, &chandler, &driver, 4).await?;

        driver.set_pool(Pool::of_disks(bed.zone("n0"), &[11 * GIB, 6 * GIB])).await?;
        placed(bed, "web").await?;
        let own = [bed.bound("a").await?, bed.bound("b").await?];
        let deletes = driver.calls_of(Method::DeleteVolume).await?;
        assert!(deletes.iter().all(|call| own.iter().all(|pv| pv.name() != call.volume)));
        assert_eq!((deletes.len(), driver.volumes().await?.len()), (3, 2));
        Ok(())
    })
}

/// Starts an instance that tries with stand-ins, and returns it with a fault for each own volume.
async fn with_stand_ins(bed: &Bed) -> Result<(Replica, [Fault; 2])> {
    claims(bed, "local").await?;
    // A claim's creation time has whole seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let chandler = publisher(bed).args([QUICK_POLLS]).start().await?;
    bed.published(1).await?;
    let own = [bed.get(CLAIM, "a").await?, bed.get(CLAIM, "b").await?];
    let fault =
        |claim: Value| Fault::on(Method::CreateVolume).volume(&format!("pvc-{}", claim.uid()));
    Ok((chandler, own.map(fault)))
}

#[test]
fn a_driver_that_frees_the_stand_ins_room_late_gets_no_second_trial() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[TWO_DISKS]).await?;
        let (_chandler, own) = with_stand_ins(bed).await?;
        for fault in own {
            driver.inject(fault.fail(Code::ResourceExhausted, "still wiping").times(2)).await?;
        }
        bed.create(bed.pod("web", &["a", "b"])).await?;
        placed(bed, "web").await?;
        assert_eq!((calls(&driver).await?.1, driver.volumes().await?.len()), (2, 2));
        Ok(())
    })
}

#[test]
fn a_driver_that_looks_claims_up_is_asked_for_one_stand_in_only() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[TWO_DISKS]).await?;
        let (_chandler, own) = with_stand_ins(bed).await?;
        // The first fault that matches a call applies, and these do nothing.
        for fault in own {
            driver.inject(fault).await?;
        }
        driver
            .inject(Fault::on(Method::CreateVolume).fail(Code::Internal, "no such claim"))
            .await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;
        placed(bed, "web").await?;
        assert_eq!(calls(&driver).await?, (3, 0));
        Ok(())
    })
}

#[test]
fn a_crash_in_mid_trial_loses_and_leaks_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[TWO_DISKS]).await?;
        let chandler = serving(bed, publisher(bed)).await?;
        bed.published(1).await?;
        claims(bed, "local").await?;
        let second = format!("pvc-{}", bed.get(CLAIM, "b").await?.uid());
        let hold =
            driver.inject(Fault::on(Method::CreateVolume).volume(&second).hold_reply()).await?;
        bed.create(bed.pod("web", &["a", "b"])).await?;
        wait("both volumes", async || Ok(driver.volumes().await?.len() == 2)).await?;
        waits_because(bed, "a", "AwaitingTrial", "2 claims need 13Gi").await?;
        assert!(bed.list(VOLUME).await?.is_empty());

        chandler.kill();
        driver.clear(hold).await?;
        chandler.restart().await?;
        placed(bed, "web").await?;
        assert_eq!((driver.volumes().await?.len(), calls(&driver).await?.1), (2, 0));
        Ok(())
    })
}

#[test]
fn a_claim_that_leaves_its_node_in_mid_trial_leaves_no_other_pinned() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK]).await?;
        let _chandler = serving(bed, publisher(bed)).await?;
        bed.published(1).await?;
        claims(bed, "local").await?;
        let hold = driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        bed.create(unattended_pod(bed, "web", &["a", "b"])).await?;
        waits_because(bed, "a", "NoCapacity", "2 claims need 13Gi").await?;
        for claim in ["a", "b"] {
            bed.patch(CLAIM, claim, selection(bed, "n0")).await?;
        }
        waits_because(bed, "b", "AwaitingTrial", "").await?;
        wait("the larger volume", async || Ok(driver.volumes().await?.len() == 1)).await?;

        bed.patch(CLAIM, "b", json!({"metadata": {"annotations": {SELECTED_NODE: null}}})).await?;
        waits_because(bed, "b", "NoCapacity", "").await?;
        driver.clear(hold).await?;
        wait("its deletion", async || Ok(calls(&driver).await?.1 == 1)).await?;
        bed.patch(CLAIM, "b", selection(bed, "n0")).await?;
        bed.event_saying("a", "ProvisioningFailed", REFUSED).await?;
        assert!(driver.volumes().await?.is_empty() && bed.list(VOLUME).await?.is_empty());
        Ok(())
    })
}

#[test]
fn a_per_node_instance_gives_nothing_to_a_pod_that_does_not_fit() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK]).await?;
        let instances = bed.start_on_each_node(&driver, publisher(bed)).await?;
        pod(bed, "local", 1).await?;
        is_refused_for_good(bed, &instances[0], &driver, 3).await
    })
}

/// As with the Go provisioner, one claim gets its volume, and the other is handed back.
async fn the_driver_decides(bed: &Bed, driver: &RunningDriver) -> Result<()> {
    wait("a refusal", async || Ok(refusals(driver).await? > 0)).await?;
    wait("a PV", async || Ok(bed.list(VOLUME).await?.len() == 1)).await?;
    assert_eq!((driver.volumes().await?.len(), calls(driver).await?.1), (1, 0));
    Ok(())
}

#[test]
fn a_class_that_retains_has_no_trial() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK]).await?;
        bed.create(bed.late_class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let _chandler = publisher(bed).start().await?;
        pod(bed, "kept", 2).await?;
        the_driver_decides(bed, &driver).await
    })
}

#[test]
fn without_the_journal_there_is_no_trial() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[ONE_DISK]).await?;
        let rights = Rights::documented().without("provisionjournals");
        let _chandler = publisher(bed).rights(rights).start().await?;
        pod(bed, "local", 1).await?;
        the_driver_decides(bed, &driver).await
    })
}

#[test]
fn a_trial_never_deletes_a_volume_that_the_driver_hands_back() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| {
            config.pools = vec![Pool::new(bed.zone("n0"), 17 * GIB)];
            config.volume_ids = VolumeIds::FromClaimName;
        });
        let driver = driver.await?;
        bed.add_node("n0", "n0").await?;
        bed.create_all([bed.csi_driver(), bed.late_class("local")]).await?;
        let _chandler = publisher(bed).args(["--extra-create-metadata"]).start().await?;
        bed.create(claim_on(bed, "a", "local", "7Gi", "n0")).await?;
        let old = bed.bound("a").await?;
        let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        bed.patch(VOLUME, old.name(), retain).await?;
        bed.delete(CLAIM, "a").await?;
        bed.until(VOLUME, old.name(), |pv| pv["status"]["phase"] == "Released").await?;
        object(bed, "local", "n0", json!({"capacity": "10Gi"})).await?;

        pod(bed, "local", 1).await?;
        placed(bed, "web").await?;
        let handle = |pv: &Value| pv.text("/spec/csi/volumeHandle").to_owned();
        assert_eq!(handle(&bed.bound("a").await?), handle(&old));
        let deletes = driver.calls_of(Method::DeleteVolume).await?;
        assert!(deletes.iter().all(|call| call.volume != old.name()));
        assert_eq!(driver.volumes().await?.len(), 2);
        Ok(())
    })
}

#[test]
fn claims_do_not_take_turns_on_a_node_whose_report_a_volume_does_not_lower() -> Result<()> {
    Bed::test(async |bed| {
        let driver = nodes(bed, &[&[10 * GIB; 4]]).await?;
        let _chandler = publisher(bed).start().await?;
        bed.published(1).await?;
        let hold = driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        bed.create(claim_on(bed, "first", "local", "6Gi", "n0")).await?;
        object(bed, "local", "n0", json!({"capacity": "4Gi"})).await?;
        driver.clear(hold).await?;
        object(bed, "local", "n0", json!({"capacity": "10Gi"})).await?;

        // They have no pods, so one that is handed back stays Pending.
        let names = ["a", "b", "c"];
        bed.create_all(names.map(|name| claim_on(bed, name, "local", "6Gi", "n0"))).await?;
        for name in names {
            bed.bound(name).await?;
        }
        assert_eq!(calls(&driver).await?, (4, 0));
        Ok(())
    })
}
