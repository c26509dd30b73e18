//! Group snapshots and their members.

use super::*;

/// Asks for the group snapshot `all` of this many new volumes.
async fn request_group(bed: &Bed, driver: &RunningDriver, size: usize) -> Result<Vec<String>> {
    let mut volumes = Vec::new();
    for n in 0..size {
        volumes.push(driver.add_volume(&format!("disk-{n}"), GIB, bed.zone("a")).await?.id);
    }
    bed.create(bed.snapshot_class(GROUP_CLASS, "gold", json!({"tier": "gold"}))).await?;
    bed.create(bed.group_content("all", "gold", &volumes)).await?;
    Ok(volumes)
}

#[test]
fn a_group_goes_whole_though_a_member_is_lost_and_the_leader_is_killed() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = snapshotter(bed).start().await?;
        let volumes = request_group(bed, &scene.driver, 10).await?;
        let group = bed.taken(GROUP_CONTENT, "all").await?;
        let request = &scene.driver.calls_of(Method::CreateVolumeGroupSnapshot).await?[0].request;
        let expected = json!({"name": "groupsnapshot-uid-all", "source_volume_ids": volumes, "parameters": {"tier": "gold"}, "secrets": {}});
        assert_eq!(*request, expected);
        // The tenth member has no content.
        for n in 0..9 {
            bed.add_member(&format!("m{n}"), &group, n).await?;
        }
        let hang = scene.driver.inject(Fault::on(Method::DeleteVolumeGroupSnapshot).hang()).await?;
        bed.discard(GROUP_CONTENT, "all").await?;
        scene.called(Method::DeleteVolumeGroupSnapshot, 1).await?;
        chandler.kill();
        for n in 0..9 {
            bed.discard(SNAPSHOT_CONTENT, &format!("m{n}")).await?;
        }
        scene.driver.clear(hang).await?;
        chandler.restart().await?;
        bed.gone(GROUP_CONTENT, "all").await?;
        wait("the members to go", async || Ok(bed.list(SNAPSHOT_CONTENT).await?.is_empty()))
            .await?;
        assert_eq!(scene.handles().await?, [""; 0]);
        let calls = [Method::CreateSnapshot, Method::DeleteSnapshot];
        assert!(scene.driver.calls().await?.iter().all(|call| !calls.contains(&call.method)));
        Ok(())
    })
}

#[test]
fn a_member_is_not_ready_before_its_group_though_it_cannot_be_looked_up() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| config.disabled.extend([Capability::ListSnapshots]));
        let scene = Scene::with(bed, driver.await?).await?;
        let _chandler = snapshotter(bed).start().await?;
        let upload =
            scene.driver.inject(Fault::on(Method::CreateVolumeGroupSnapshot).not_ready()).await?;
        request_group(bed, &scene.driver, 2).await?;
        let group =
            bed.until(GROUP_CONTENT, "all", |it| it["status"]["creationTime"].is_string()).await?;
        bed.add_member("member", &group, 0).await?;
        bed.create(bed.imported_content("later", "unchecked")).await?;
        bed.taken(SNAPSHOT_CONTENT, "later").await?;
        assert_eq!(bed.get(SNAPSHOT_CONTENT, "member").await?["status"]["readyToUse"], false);

        scene.driver.clear(upload).await?;
        let group = bed.taken(GROUP_CONTENT, "all").await?;
        let members = group.items("/status/volumeSnapshotInfoList");
        assert_eq!(Vec::from_iter(members.iter().map(|it| &it["readyToUse"])), [true, true]);
        bed.taken(SNAPSHOT_CONTENT, "member").await.map(drop)
    })
}

#[test]
fn a_retained_group_can_be_imported_and_then_deleted() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        request_group(bed, &scene.driver, 2).await?;
        let group = bed.taken(GROUP_CONTENT, "all").await?;
        bed.patch(GROUP_CONTENT, "all", json!({"spec": {"deletionPolicy": "Retain"}})).await?;
        bed.discard(GROUP_CONTENT, "all").await?;
        bed.gone(GROUP_CONTENT, "all").await?;

        let (handle, members) =
            (&group["status"]["volumeGroupSnapshotHandle"], scene.handles().await?);
        let handles =
            json!({"volumeGroupSnapshotHandle": handle, "volumeSnapshotHandles": members});
        let source =
            json!({"spec": {"source": {"volumeHandles": null, "groupSnapshotHandles": handles}}});
        bed.create(bed.group_content("again", "gold", &[]).with(source)).await?;
        let time = &group["status"]["creationTime"];
        let status =
            json!({"volumeGroupSnapshotHandle": handle, "readyToUse": true, "creationTime": time});
        assert_eq!(bed.taken(GROUP_CONTENT, "again").await?["status"], status);

        // A look-up shows that this is a member, which must not be deleted by itself.
        bed.create(bed.imported_content("member", &members[0])).await?;
        assert_eq!(
            bed.taken(SNAPSHOT_CONTENT, "member").await?["status"]["volumeGroupSnapshotHandle"],
            *handle
        );
        for (kind, name) in [(SNAPSHOT_CONTENT, "member"), (GROUP_CONTENT, "again")] {
            bed.discard(kind, name).await?;
            bed.gone(kind, name).await?;
        }
        assert_eq!(
            (scene.handles().await?.len(), scene.count(Method::DeleteSnapshot).await?),
            (0, 0)
        );
        Ok(())
    })
}
