//! Clones, restores and populators, and the finalizers that protect a source.

use chandler_e2e::driver::Source;
use chandler_e2e::prelude::*;

use super::rig::*;

const CLONE_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";
const SNAPSHOT_FINALIZER: &str =
    "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";

/// Adds the 2Gi claim `origin` and the 2Gi snapshot `snap`, and returns the claim's volume.
async fn add_sources(rig: &Rig<'_>) -> Result<Value> {
    rig.driver.add_snapshot("snap-1", 2 * GIB).await?;
    rig.add_snapshot("snap", "snap-1", "2Gi").await?;
    rig.provision(rig.claim("origin", "plain", "2Gi")).await
}

/// Starts a clone and a restore, and checks that both sources are protected before the driver is called.
async fn start_copies(rig: &Rig<'_>) -> Result<()> {
    for (name, kind, source, finalizer) in [
        ("clone", CLAIM, "origin", CLONE_FINALIZER),
        ("restore", SNAPSHOT, "snap", SNAPSHOT_FINALIZER),
    ] {
        let claim = rig.claim(name, "plain", "2Gi").with(from_source(kind, source));
        rig.request(Method::CreateVolume, &volume_name(&rig.create(claim).await?), 1).await?;
        assert!(rig.get(kind, source).await?.finalizers().contains(&finalizer));
    }
    Ok(())
}

#[test]
fn a_source_outlasts_its_deletion_until_the_copy_is_made() -> Result<()> {
    Rig::test(&["--timeout=5m"], async |rig| {
        let origin = rig.backend(&add_sources(rig).await?).await?;
        let hang = rig.driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        start_copies(rig).await?;
        rig.delete(CLAIM, "origin").await?;
        rig.delete(SNAPSHOT, "snap").await?;
        // Acting on a later claim and a later snapshot shows that Chandler has seen both deletions.
        rig.create(rig.claim("late", "plain", "2Gi").with(from_source(SNAPSHOT, "later"))).await?;
        rig.event("late", "ProvisioningFailed").await?;
        rig.add_snapshot("later", "snap-1", "2Gi").await?;
        rig.until(SNAPSHOT, "later", |it| it.finalizers().contains(&SNAPSHOT_FINALIZER)).await?;
        rig.no_more(Method::DeleteVolume, 0).await?;
        rig.get(CLAIM, "origin").await?;
        rig.get(SNAPSHOT, "snap").await?;

        rig.driver.clear(hang).await?;
        for (claim, source) in
            [("clone", Source::Volume(origin.id)), ("restore", Source::Snapshot("snap-1".into()))]
        {
            assert_eq!(rig.backend(&rig.bound(claim).await?).await?.source, Some(source));
        }
        rig.gone(CLAIM, "origin").await?;
        rig.gone(SNAPSHOT, "snap").await
    })
}

#[test]
fn the_source_of_a_copy_that_failed_for_good_is_freed_after_a_crash() -> Result<()> {
    Rig::test(&NO_TIMERS, async |rig| {
        add_sources(rig).await?;
        rig.driver.inject(Fault::on(Method::CreateVolume).fail(Code::Internal, "never")).await?;
        start_copies(rig).await?;
        rig.chandler.kill();
        for claim in ["clone", "restore", "origin"] {
            rig.delete(CLAIM, claim).await?;
        }
        rig.delete(SNAPSHOT, "snap").await?;
        rig.relaunch(&NO_TIMERS).await?;
        rig.gone(CLAIM, "origin").await?;
        rig.gone(SNAPSHOT, "snap").await
    })
}

#[test]
fn a_copy_that_does_not_suit_its_source_never_reaches_the_driver() -> Result<()> {
    Rig::test(&[], async |rig| {
        add_sources(rig).await?;
        rig.patch(SNAPSHOT_CONTENT, "snap", spec(json!({"sourceVolumeMode": "Filesystem"})))
            .await?;
        for (name, kind, source, size, mode, cause) in [
            ("small-clone", CLAIM, "origin", "1Gi", "Filesystem", "2Gi"),
            ("block-clone", CLAIM, "origin", "2Gi", "Block", "volumeMode"),
            ("small-restore", SNAPSHOT, "snap", "1Gi", "Filesystem", "2Gi"),
            ("block-restore", SNAPSHOT, "snap", "2Gi", "Block", "allow-volume-mode-change"),
        ] {
            let claim = rig.claim(name, "plain", size).with(from_source(kind, source));
            rig.create(claim.with(spec(json!({"volumeMode": mode})))).await?;
            rig.event_saying(name, "ProvisioningFailed", cause).await?;
        }
        let source = json!({"apiGroup": "example.com", "kind": "Image", "name": "debian"});
        rig.create(
            rig.claim("filled", "plain", "1Gi").with(spec(json!({"dataSourceRef": source}))),
        )
        .await?;
        rig.event_saying("filled", "Provisioning", "populator").await?;
        rig.no_more(Method::CreateVolume, 1).await?;

        let consent = annotated("snapshot.storage.kubernetes.io/allow-volume-mode-change", "true");
        rig.patch(SNAPSHOT_CONTENT, "snap", consent).await?;
        assert!(rig.backend(&rig.bound("block-restore").await?).await?.block);
        Ok(())
    })
}

#[test]
fn a_source_in_another_namespace_needs_the_gate_and_a_grant() -> Result<()> {
    const GATE: &str = "--feature-gates=CrossNamespaceVolumeDataSource=true";
    Rig::test(&[], async |rig| {
        let vault = rig.add_namespace("vault").await?;
        rig.driver.add_snapshot("snap-1", GIB).await?;
        rig.add_snapshot_in(&vault, "snap", "snap-1", "1Gi").await?;
        rig.in_namespace(&vault).create(rig.claim("origin", "plain", "1Gi")).await?;
        rig.in_namespace(&vault).bound("origin").await?;

        let copies = [("restore", SNAPSHOT, "snap"), ("clone", CLAIM, "origin")];
        for (name, kind, source) in copies {
            let source = from_source(kind, source)["spec"]["dataSource"].take();
            let source = spec(json!({"dataSourceRef": source.with(json!({"namespace": vault}))}));
            rig.create(rig.claim(name, "plain", "1Gi").with(source)).await?;
            rig.event_saying(name, "ProvisioningFailed", "CrossNamespaceVolumeDataSource").await?;
        }
        rig.relaunch(&[&NO_TIMERS[..], &[GATE]].concat()).await?;
        for (created, (name, kind, source)) in (1..).zip(copies) {
            rig.event_saying(name, "ProvisioningFailed", "ReferenceGrant").await?;
            rig.no_more(Method::CreateVolume, created).await?;
            let grant = rig.reference_grant(name, &rig.namespace, kind);
            rig.in_namespace(&vault).create(grant).await?;
            assert!(rig.backend(&rig.bound(name).await?).await?.source.is_some());
            rig.in_namespace(&vault).delete(kind, source).await?;
            rig.in_namespace(&vault).gone(kind, source).await?;
        }
        Ok(())
    })
}
