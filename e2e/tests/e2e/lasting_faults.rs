//! A slow or refused discard, or a refused PV, costs no data and strands no claim.

use chandler_e2e::driver::VolumeIds;
use chandler_e2e::prelude::*;

const PROMPTLY: Duration = Duration::from_secs(30);

async fn start(bed: &Bed, flags: &[&str]) -> Result<Replica> {
    let retries = ["--retry-interval-start=100ms", "--retry-interval-max=1s"];
    let replica = bed.chandler().args(retries).args(flags.iter().copied()).start().await?;
    // Once this is bound, later claims are watched for all of their lives.
    bed.add_node("n1", "a").await?;
    bed.add_node("neighbour", "a").await?;
    bed.add_node("n2", "b").await?;
    bed.create(bed.class("fast")).await?;
    bed.create(bed.late_class("late")).await?;
    bed.create(bed.claim("first", "fast", "1Mi")).await?;
    bed.bound("first").await?;
    Ok(replica)
}

fn on_node(bed: &Bed, node: &str) -> Value {
    json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": bed.name(node)}}})
}

/// Moves the claim `data` from `n1` to `node` while its create is unanswered.
async fn move_in_mid_create(bed: &Bed, driver: &RunningDriver, node: &str) -> Result<()> {
    let hold = driver.inject(Fault::on(Method::CreateVolume).hold_reply().times(1)).await?;
    let claim = bed.create(bed.claim("data", "late", "1Gi").with(on_node(bed, "n1"))).await?;
    let volume = format!("pvc-{}", claim.uid());
    wait("the volume", async || Ok(driver.volume(&volume).await?.is_some())).await?;
    bed.patch(CLAIM, "data", on_node(bed, node)).await?;
    // Once a later claim is served, the watch has shown the move.
    bed.create(bed.claim("later", "fast", "1Mi")).await?;
    bed.bound("later").await?;
    driver.clear(hold).await
}

async fn is_bound(bed: &Bed) -> Result<bool> {
    Ok(bed.get(CLAIM, "data").await?["spec"]["volumeName"].is_string())
}

async fn binds_within(limit: Duration, bed: &Bed, driver: &RunningDriver) -> Result<()> {
    eventually_within(limit, "the claim to bind", async || {
        let creates = driver.calls_of(Method::CreateVolume).await?.len();
        let deletes = driver.calls_of(Method::DeleteVolume).await?.len();
        ensure!(
            is_bound(bed).await?,
            "it is unbound after {creates} creates and {deletes} deletes"
        );
        Ok(())
    })
    .await
}

async fn a_deletion_starts(driver: &RunningDriver) -> Result<()> {
    wait("a deletion", async || Ok(!driver.calls_of(Method::DeleteVolume).await?.is_empty())).await
}

/// Lets a slow deletion end once the claim is bound, or after `patience`. The claim's volume must exist.
async fn outlives_the_deletion(
    bed: &Bed,
    driver: &RunningDriver,
    patience: Duration,
) -> Result<()> {
    // Waiting for the deletion is right too.
    let _ = binds_within(patience, bed, driver).await;
    driver.clear_all().await?;
    let pv = bed.bound("data").await?;
    wait("every deletion to end", async || {
        Ok(driver.calls_of(Method::DeleteVolume).await?.iter().all(|call| call.code().is_some()))
    })
    .await?;
    let handle = &pv["spec"]["csi"]["volumeHandle"];
    let exists = driver.volumes().await?.iter().any(|volume| *handle == volume.id);
    ensure!(exists, "the claim is bound to {handle}, which was deleted");
    Ok(())
}

#[test]
fn a_claim_that_moves_within_its_volumes_zone_keeps_the_volume() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let _chandler = start(bed, &[]).await?;
        move_in_mid_create(bed, &driver, "neighbour").await?;
        bed.bound("data").await?;
        assert!(driver.calls_of(Method::DeleteVolume).await?.is_empty());
        Ok(())
    })
}

#[test]
fn a_moved_claims_volume_is_kept_if_its_name_may_have_led_to_older_data() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| config.volume_ids = VolumeIds::FromClaimName).await?;
        let _chandler = start(bed, &["--extra-create-metadata"]).await?;
        // A claim's creation time has whole seconds.
        tokio::time::sleep(Duration::from_secs(1)).await;
        move_in_mid_create(bed, &driver, "n2").await?;
        bed.bound("data").await?;
        assert!(driver.calls_of(Method::DeleteVolume).await?.is_empty());
        bed.event_saying("data", "VolumeUnreachable", &bed.name("n2")).await.map(drop)
    })
}

#[test]
fn a_new_leader_binds_no_claim_to_a_volume_that_its_predecessor_is_deleting() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let chandler = start(bed, &["--leader-election", "--timeout=40s"]).await?;
        driver.inject(Fault::on(Method::DeleteVolume).hang()).await?;
        move_in_mid_create(bed, &driver, "n2").await?;
        a_deletion_starts(&driver).await?;
        chandler.stop().await?;
        chandler.restart().await?;
        outlives_the_deletion(bed, &driver, PROMPTLY).await
    })
}

#[test]
fn a_namesake_is_not_bound_to_a_volume_that_is_still_being_discarded() -> Result<()> {
    Bed::test(async |bed| {
        let driver =
            bed.driver_with(|config| config.volume_ids = VolumeIds::FromEncodedClaimName).await?;
        let _chandler = start(bed, &["--extra-create-metadata", "--timeout=5s"]).await?;
        driver.inject(Fault::on(Method::DeleteVolume).hang()).await?;
        move_in_mid_create(bed, &driver, "n2").await?;
        a_deletion_starts(&driver).await?;
        bed.delete(CLAIM, "data").await?;
        bed.gone(CLAIM, "data").await?;
        bed.create(bed.claim("data", "late", "1Gi").with(on_node(bed, "n2"))).await?;
        // This outlasts the reservation of a handle for a PV, which is 35 s and one call.
        outlives_the_deletion(bed, &driver, Duration::from_secs(50)).await
    })
}

#[test]
fn a_moved_claim_binds_although_the_driver_refuses_every_deletion() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let _chandler = start(bed, &["--timeout=600s"]).await?;
        driver.inject(Fault::on(Method::DeleteVolume).fail(Code::PermissionDenied, "no")).await?;
        move_in_mid_create(bed, &driver, "n2").await?;
        binds_within(PROMPTLY, bed, &driver).await
    })
}

#[test]
fn a_mended_reply_binds_its_claim_although_the_driver_refuses_every_deletion() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let _chandler = start(bed, &[]).await?;
        driver.inject(Fault::on(Method::DeleteVolume).fail(Code::PermissionDenied, "no")).await?;
        driver.inject(Fault::on(Method::CreateVolume).wrong_size(1).times(1)).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        binds_within(PROMPTLY, bed, &driver).await
    })
}

#[test]
fn a_claim_whose_pv_a_policy_rejects_binds_once_its_class_is_corrected() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let driver = bed.driver().await?;
        let _chandler = start(bed, &[]).await?;
        forbid_mount_option(bed, "suid").await?;
        let class = |option| bed.class("mounted").with(json!({"mountOptions": [option]}));
        bed.create(class("suid")).await?;
        bed.create(bed.claim("data", "mounted", "1Gi")).await?;
        bed.event_saying("data", "ProvisioningFailed", "ValidatingAdmissionPolicy").await?;

        bed.delete(CLASS, "mounted").await?;
        bed.create(class("nosuid")).await?;
        binds_within(PROMPTLY, bed, &driver).await
    })
}

async fn forbid_mount_option(bed: &Bed, option: &str) -> Result<()> {
    let post = async |path: &str, body| bed.request(http::Method::POST, path, Some(body)).await;
    let group = "admissionregistration.k8s.io/v1";
    let object = |kind: &str, spec: Value| json!({"apiVersion": group, "kind": kind, "metadata": {"name": "mounts"}, "spec": spec});
    let rule = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["persistentvolumes"],
    });
    let check =
        format!("!has(object.spec.mountOptions) || !('{option}' in object.spec.mountOptions)");
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": check}]});
    let policy = object("ValidatingAdmissionPolicy", policy);
    post(&format!("/apis/{group}/validatingadmissionpolicies"), policy).await?;
    let binding = json!({"policyName": "mounts", "validationActions": ["Deny"]});
    let binding = object("ValidatingAdmissionPolicyBinding", binding);
    post(&format!("/apis/{group}/validatingadmissionpolicybindings"), binding).await?;
    let probe =
        bed.volume("probe", "probe", "1Gi").with(json!({"spec": {"mountOptions": [option]}}));
    let dry_run = format!("{}?dryRun=All", bed.path(VOLUME));
    wait("the policy", async || Ok(post(&dry_run, probe.clone()).await.is_err())).await
}
