//! In-tree volumes of the migrated drivers are not served, so they must never be stranded quietly.
//!
//! These tests need real drivers' names, so each takes a different one.

use chandler_e2e::prelude::*;

use crate::life_cycle::whole_life;

fn in_tree_volume(bed: &Bed, source: Value) -> Value {
    bed.volume("old", "", "1Gi").with(json!({"spec": {"csi": null}})).with(json!({"spec": source}))
}

#[test]
fn a_replica_is_unready_and_takes_no_lease_while_the_driver_has_in_tree_volumes() -> Result<()> {
    Bed::test(async |bed| {
        bed.driver_name = "ebs.csi.aws.com".into();
        let driver = bed.driver().await?;
        let source = json!({"awsElasticBlockStore": {"volumeID": "vol-0123"}});
        let old = bed.create(in_tree_volume(bed, source)).await?;
        let chandler = bed.chandler().args(["--leader-election"]).start().await?;
        chandler.logged("--ignore-in-tree-volumes").await?;
        let no_lease = async || Ok(bed.list(LEASE).await?.is_empty());
        stays(Duration::from_secs(1), "there is no Lease", no_lease).await?;
        let (status, why) = chandler.get("/readyz").await?;
        assert!(status == 500 && why.contains("--ignore-in-tree-volumes"), "{status} {why}");
        assert_eq!(chandler.get("/livez").await?.0, 200);

        bed.delete(VOLUME, old.name()).await?;
        chandler.ready().await?;
        whole_life(bed, &driver).await?;
        let migrated = [("driver_name", "ebs.csi.aws.com"), ("migrated", "false")];
        assert!(chandler.metrics().await?.has("csi_sidecar_operations_seconds_count", &migrated));
        Ok(())
    })
}

#[test]
fn with_the_override_csi_volumes_are_served_and_in_tree_ones_are_shown_as_blocked() -> Result<()> {
    Bed::test(async |bed| {
        bed.driver_name = "pd.csi.storage.gke.io".into();
        let driver = bed.driver().await?;
        let source = json!({"gcePersistentDisk": {"pdName": "disk-1"}});
        let old = bed.create(in_tree_volume(bed, source)).await?;
        let flags = ["--leader-election", "--ignore-in-tree-volumes"];
        let chandler = bed.chandler().args(flags).api().start().await?;
        bed.register_api(chandler.secure_port).await?;
        whole_life(bed, &driver).await?;
        let calls = async || {
            let creates = driver.calls_of(Method::CreateVolume).await?.len();
            anyhow::Ok((creates, driver.calls_of(Method::ControllerPublishVolume).await?.len()))
        };
        let before = calls().await?;

        bed.create(bed.class("old").with(json!({"provisioner": "kubernetes.io/gce-pd"}))).await?;
        bed.create(bed.claim("legacy", "old", "1Gi")).await?;
        bed.create(bed.attachment("legacy", old.name(), "n1")).await?;
        bed.event_saying("legacy", "ProvisioningFailed", "in-tree").await?;
        for resource in ["provisions", "volumeoperations"] {
            wait(&format!("a blocked row in {resource}"), async || {
                let blocked = |row: &Value| {
                    row["status"]["phase"] == "Blocked" && row["status"]["reason"] == "InTreeVolume"
                };
                Ok(bed.rows(resource).await?.iter().any(blocked))
            })
            .await?;
        }
        assert_eq!(calls().await?, before);
        Ok(())
    })
}
