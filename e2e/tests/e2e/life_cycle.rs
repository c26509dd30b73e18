//! The main job: a volume is provisioned, attached, expanded, detached and deleted.

use chandler_e2e::prelude::*;

/// Takes the claim `data` through its whole life, and checks the backend at each step.
pub async fn whole_life(bed: &Bed, driver: &RunningDriver) -> Result<()> {
    let volume = provision_and_attach(bed).await?;
    let made = driver.volume(volume.name()).await?.context("the driver has no such volume")?;
    assert_eq!(volume["spec"]["csi"]["volumeHandle"], made.id);
    assert_eq!((made.bytes, made.segment), (GIB, bed.zone("b")));
    assert_eq!(driver.attachments().await?, [(made.id, bed.name("n1"))]);

    grow(bed).await?;
    assert_eq!(bed.get(VOLUME, volume.name()).await?["spec"]["capacity"]["storage"], "2Gi");
    assert_eq!(driver.volume(volume.name()).await?.map(|grown| grown.bytes), Some(2 * GIB));

    release(bed, &volume).await?;
    assert_eq!(driver.volume(volume.name()).await?.map(|left| left.id), None);
    Ok(())
}

/// Runs the pod `app` with the claim `data` on the node n1 in zone b, and returns the PV.
pub async fn provision_and_attach(bed: &Bed) -> Result<Value> {
    bed.add_node("n1", "b").await?;
    bed.create(bed.late_class("late")).await?;
    bed.create(bed.claim("data", "late", "1Gi")).await?;
    bed.create(bed.pod("app", &["data"])).await?;
    let volume = bed.bound("data").await?;
    bed.attached(volume.name()).await?;
    Ok(volume)
}

/// Grows the claim `data` to 2Gi.
pub async fn grow(bed: &Bed) -> Result<Value> {
    bed.resize("data", "2Gi").await?;
    bed.until(CLAIM, "data", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await
}

/// Deletes the pod and the claim, and waits for the PV to go.
pub async fn release(bed: &Bed, volume: &Value) -> Result<()> {
    bed.delete(POD, "app").await?;
    bed.delete(CLAIM, "data").await?;
    bed.gone(VOLUME, volume.name()).await
}

#[test]
fn a_volume_lives_its_whole_life_within_the_documented_rights() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let flags = ["--leader-election", "--enable-capacity", "--capacity-ownerref-level=-1"];
        let chandler = bed.chandler().args(flags).api().start().await?;
        whole_life(bed, &driver).await?;
        wait("the journal to empty", async || {
            Ok(bed.list(JOURNAL).await?.iter().all(|batch| batch.items("/spec/entries").is_empty()))
        })
        .await?;
        assert!(chandler.stop().await?.success());
        let mut refused = bed.cluster.requests(&chandler.user)?;
        refused.retain(|request| request.code == 403);
        assert_eq!(refused, []);
        Ok(())
    })
}

#[test]
fn published_and_served_capacity_follow_a_volume_through_its_life() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        bed.create(bed.csi_driver()).await?;
        let flags = ["--enable-capacity", "--capacity-ownerref-level=-1"];
        let chandler = bed.chandler().args(flags).api().start().await?;
        bed.register_api(chandler.secure_port).await?;
        let free_is = async |size: &str| {
            eventually(&format!("{size} to be free"), async || {
                for rows in [bed.list(CAPACITY).await?, bed.rows("csistoragecapacities").await?] {
                    let sizes: Vec<_> = rows.iter().map(|row| row.text("/capacity")).collect();
                    ensure!(sizes == [size], "the sizes are {sizes:?}");
                }
                Ok(())
            })
            .await
        };
        let volume = provision_and_attach(bed).await?;
        free_is("99Gi").await?;
        grow(bed).await?;
        free_is("98Gi").await?;
        release(bed, &volume).await?;
        free_is("100Gi").await
    })
}

#[test]
fn a_volume_lives_its_whole_life_with_none_of_the_optional_crds() -> Result<()> {
    let bare = ClusterOptions { journal: false, snapshots: false, ..Default::default() };
    Bed::private(bare, async |bed| {
        let driver = bed.driver().await?;
        let chandler = bed.chandler().start().await?;
        chandler.ready().await?;
        whole_life(bed, &driver).await?;
        chandler.logged("provisionjournals").await
    })
}
