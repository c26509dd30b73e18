//! Where the Go snapshotter leaks a snapshot, or keeps a content for ever.

use super::*;

/// Has a create take its snapshot and lose the reply, and then refuses every further one.
async fn timeout_then_refusal(bed: &Bed, scene: &Scene) -> Result<()> {
    scene.driver.inject(creates().lose_reply(Code::DeadlineExceeded).times(1)).await?;
    scene.driver.inject(creates().fail(Code::PermissionDenied, "token expired")).await?;
    scene.request(bed, "lost").await?;
    let content = failed(bed, "lost", "token expired").await?;
    assert_eq!((content.annotation(CREATING), scene.handles().await?.len()), (Some("yes"), 1));
    Ok(())
}

#[test]
fn a_refusal_after_a_timeout_leaks_nothing_even_across_a_kill() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = snapshotter(bed).start().await?;
        timeout_then_refusal(bed, &scene).await?;
        bed.discard(SNAPSHOT_CONTENT, "lost").await?;
        bed.event_saying(&bed.name("lost"), "SnapshotDeleteError", "token expired").await?;
        chandler.kill();
        scene.driver.clear_all().await?;
        chandler.restart().await?;
        bed.gone(SNAPSHOT_CONTENT, "lost").await?;
        assert_eq!(scene.handles().await?, [""; 0]);
        Ok(())
    })
}

#[test]
fn a_lasting_refusal_ends_in_a_report_and_not_in_a_stuck_content() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = snapshotter(bed).start().await?;
        let quota = creates().volume("snapshot-uid-full").fail(Code::ResourceExhausted, "quota");
        scene.driver.inject(quota).await?;
        scene.request(bed, "full").await?;
        failed(bed, "full", "quota").await?;
        timeout_then_refusal(bed, &scene).await?;
        scene
            .driver
            .inject(Fault::on(Method::DeleteSnapshot).fail(Code::InvalidArgument, "no"))
            .await?;
        bed.create(bed.imported_content("mistyped", "no such handle")).await?;
        failed(bed, "mistyped", "the driver has no such snapshot").await?;
        let reports =
            [("lost", "snapshot-uid-lost"), ("mistyped", "no such handle"), ("full", "uid-full")];
        for (name, _) in reports {
            bed.discard(SNAPSHOT_CONTENT, name).await?;
        }
        for (name, text) in reports {
            bed.gone(SNAPSHOT_CONTENT, name).await?;
            bed.event_saying(&bed.name(name), "PossibleLeak", text).await?;
        }
        assert_eq!(chandler.metrics().await?.sum("chandler_possible_leaks_total", &[]), 3.0);
        Ok(())
    })
}

#[test]
fn a_create_that_is_throttled_after_its_effect_leaks_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let flags = ["--retry-interval-start=1h", "--snapshot-poll-interval=1h"];
        let _chandler = bed.sidecar(Sidecar::Snapshotter).args(flags).start().await?;
        let throttle = creates().lose_reply(Code::ResourceExhausted).times(1);
        scene.driver.inject(throttle.clone()).await?;
        scene.request(bed, "throttled").await?;
        failed(bed, "throttled", "ResourceExhausted").await?;
        assert_eq!(scene.handles().await?.len(), 1);
        scene.delete_last(bed, "throttled").await?;

        // As after a restore of etcd, the stored snapshot is gone, so the repeat takes another.
        scene.driver.inject(creates().not_ready().times(1)).await?;
        scene.request(bed, "outdated").await?;
        let content = uploading(bed, "outdated").await?;
        scene.driver.remove_snapshot(content.text("/status/snapshotHandle")).await?;
        scene.driver.inject(throttle).await?;
        scene.delete_last(bed, "outdated").await
    })
}

#[test]
fn a_snapshot_that_several_contents_would_delete_goes_with_the_last() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        scene.request(bed, "nightly").await?;
        let original = bed.taken(SNAPSHOT_CONTENT, "nightly").await?;
        let handle = original.text("/status/snapshotHandle");
        for (name, policy) in [("trial", "Delete"), ("moved", "Delete"), ("borrowed", "Retain")] {
            let policy = json!({"spec": {"deletionPolicy": policy}});
            bed.create(bed.imported_content(name, handle).with(policy)).await?;
            bed.taken(SNAPSHOT_CONTENT, name).await?;
        }
        for name in ["trial", "nightly"] {
            bed.discard(SNAPSHOT_CONTENT, name).await?;
            bed.gone(SNAPSHOT_CONTENT, name).await?;
            assert_eq!(scene.handles().await?, [handle], "after {name}");
        }
        // Backup tools leave imports with Retain behind, and still expect their backups to expire.
        scene.delete_last(bed, "moved").await
    })
}

#[test]
fn an_import_keeps_the_snapshot_even_before_its_look_up_succeeds() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        scene.request(bed, "nightly").await?;
        let original = bed.taken(SNAPSHOT_CONTENT, "nightly").await?;
        let handle = original.text("/status/snapshotHandle");
        let throttle = Fault::on(Method::ListSnapshots).fail(Code::ResourceExhausted, "slow down");
        scene.driver.inject(throttle).await?;
        bed.create(bed.imported_content("moved", handle)).await?;
        failed(bed, "moved", "slow down").await?;
        bed.discard(SNAPSHOT_CONTENT, "nightly").await?;
        bed.gone(SNAPSHOT_CONTENT, "nightly").await?;
        assert_eq!(scene.handles().await?, [handle]);

        scene.driver.clear_all().await?;
        bed.taken(SNAPSHOT_CONTENT, "moved").await?;
        scene.delete_last(bed, "moved").await
    })
}

#[test]
fn a_snapshot_that_is_left_to_a_content_with_no_secret_is_reported() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        bed.create(bed.secret("account", &[("key", "a-1234")])).await?;
        let secret = json!({"metadata": {"annotations": {
            "snapshot.storage.kubernetes.io/deletion-secret-name": "account",
            "snapshot.storage.kubernetes.io/deletion-secret-namespace": bed.namespace,
        }}});
        bed.create(bed.dynamic_content("nightly", "gold", &scene.volume).with(secret)).await?;
        let original = bed.taken(SNAPSHOT_CONTENT, "nightly").await?;
        let handle = original.text("/status/snapshotHandle");
        bed.create(bed.imported_content("moved", handle)).await?;
        bed.taken(SNAPSHOT_CONTENT, "moved").await?;
        bed.discard(SNAPSHOT_CONTENT, "nightly").await?;
        bed.gone(SNAPSHOT_CONTENT, "nightly").await?;
        scene.delete_last(bed, "moved").await?;
        let deletes = scene.driver.calls_of(Method::DeleteSnapshot).await?;
        assert!(deletes.iter().all(|call| call.request["secrets"] == json!({})), "{deletes:#?}");
        bed.event_saying(&bed.name("nightly"), "PossibleLeak", handle).await.map(drop)
    })
}

#[test]
fn a_content_that_is_deleted_during_its_first_call_takes_its_snapshot_along() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).args(["--timeout=1s"]).start().await?;
        let hang = scene.driver.inject(creates().hang()).await?;
        let unprotected = json!({"metadata": {"finalizers": null}});
        bed.create(bed.dynamic_content("brief", "gold", &scene.volume).with(unprotected)).await?;
        scene.called(Method::CreateSnapshot, 1).await?;
        // The snapshot controller writes all annotations from its cache, which lacks the mark.
        bed.patch(SNAPSHOT_CONTENT, "brief", json!({"metadata": {"annotations": null}})).await?;
        bed.discard(SNAPSHOT_CONTENT, "brief").await?;
        bed.event_saying(&bed.name("brief"), "SnapshotDeleteError", "Aborted").await?;
        scene.driver.clear(hang).await?;
        bed.gone(SNAPSHOT_CONTENT, "brief").await?;
        assert_eq!(
            (scene.handles().await?.len(), scene.count(Method::DeleteSnapshot).await?),
            (0, 1)
        );
        Ok(())
    })
}

#[test]
fn a_faulty_class_or_a_refusal_never_holds_up_a_deletion() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler =
            bed.sidecar(Sidecar::Snapshotter).args(["--retry-interval-start=1h"]).start().await?;
        let typo = json!({"csi.storage.k8s.io/snapshoter-secret-name": "x"});
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "typo", typo)).await?;
        scene.driver.inject(creates().fail(Code::InvalidArgument, "no such tier").times(1)).await?;
        for (class, text) in
            [("typo", "is unknown"), ("absent", "does not exist"), ("gold", "no such tier")]
        {
            bed.create(bed.dynamic_content(class, class, &scene.volume)).await?;
            assert_eq!(failed(bed, class, text).await?.annotation(CREATING), None);
            bed.event_saying(&bed.name(class), "SnapshotCreationFailed", text).await?;
            scene.delete_last(bed, class).await?;
        }
        assert_eq!(scene.count(Method::CreateSnapshot).await?, 1);

        // This is what the Go snapshotter leaves of such a content.
        let marked = json!({"metadata": {"annotations": {CREATING: "yes"}}});
        bed.create(bed.dynamic_content("inherited", "typo", &scene.volume).with(marked)).await?;
        scene.delete_last(bed, "inherited").await?;

        bed.create(bed.dynamic_content("early", "late", &scene.volume)).await?;
        failed(bed, "early", "does not exist").await?;
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "late", json!({}))).await?;
        bed.taken(SNAPSHOT_CONTENT, "early").await?;
        bed.patch(SNAPSHOT_CLASS, "late", json!({"driver": "another.example.com"})).await?;
        scene.delete_last(bed, "early").await
    })
}

#[test]
fn an_import_that_was_never_looked_up_is_kept_and_reported() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        scene.driver.add_snapshot("old", GIB).await?;
        scene.driver.inject(Fault::on(Method::ListSnapshots).fail(Code::Internal, "down")).await?;
        bed.create(bed.imported_content("one", "old")).await?;
        failed(bed, "one", "down").await?;
        bed.discard(SNAPSHOT_CONTENT, "one").await?;
        bed.gone(SNAPSHOT_CONTENT, "one").await?;
        assert_eq!(scene.handles().await?, ["old"]);
        bed.event_saying(&bed.name("one"), "PossibleLeak", "never looked up").await.map(drop)
    })
}

#[test]
fn a_reply_with_no_id_or_with_another_leaks_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        let lie = scene.driver.inject(creates().no_id()).await?;
        scene.request(bed, "nameless").await?;
        failed(bed, "nameless", "lacks a snapshot ID").await?;
        bed.discard(SNAPSHOT_CONTENT, "nameless").await?;
        scene.driver.clear(lie).await?;
        bed.gone(SNAPSHOT_CONTENT, "nameless").await?;
        assert_eq!(scene.handles().await?, [""; 0]);

        scene.driver.inject(creates().forgetful()).await?;
        scene.request(bed, "twice").await?;
        let content = bed.taken(SNAPSHOT_CONTENT, "twice").await?;
        let [first, _] = &scene.handles().await?[..] else { bail!("not two snapshots") };
        assert_eq!(content.text("/status/snapshotHandle"), first);
        scene.delete_last(bed, "twice").await
    })
}

#[test]
fn a_failing_deletion_keeps_the_content_until_the_policy_is_retain() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = snapshotter(bed).start().await?;
        scene
            .driver
            .inject(Fault::on(Method::DeleteSnapshot).fail(Code::FailedPrecondition, "in use"))
            .await?;
        scene.request(bed, "busy").await?;
        bed.taken(SNAPSHOT_CONTENT, "busy").await?;
        bed.discard(SNAPSHOT_CONTENT, "busy").await?;
        scene.called(Method::DeleteSnapshot, 3).await?;
        bed.event_saying(&bed.name("busy"), "SnapshotDeleteError", "in use").await?;
        bed.patch(SNAPSHOT_CONTENT, "busy", json!({"spec": {"deletionPolicy": "Retain"}})).await?;
        bed.gone(SNAPSHOT_CONTENT, "busy").await?;
        assert_eq!(scene.handles().await?.len(), 1);
        Ok(())
    })
}

#[test]
fn a_list_that_fails_half_way_loses_no_snapshot_and_misses_no_work() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        // With a laxer schema, kube-apiserver stores a content that Chandler cannot read.
        let crd = "volumesnapshotcontents.snapshot.storage.k8s.io";
        let mut versions = bed.get(CRD, crd).await?["spec"]["versions"].take();
        versions[0]["schema"]["openAPIV3Schema"] =
            json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        bed.patch(CRD, crd, json!({"spec": {"versions": versions}})).await?;
        let scene = Scene::new(bed).await?;
        let chandler = snapshotter(bed).start().await?;
        let take = async |name| {
            let content = bed.taken(SNAPSHOT_CONTENT, name).await?;
            anyhow::Ok(content.text("/status/snapshotHandle").to_owned())
        };
        scene.request(bed, "a").await?;
        scene.request(bed, "y").await?;
        take("a").await?;
        let mut kept = vec![take("y").await?];

        let unreadable = bed.dynamic_content("m", "gold", "none").with(json!({
            "metadata": {"finalizers": null},
            "spec": {"driver": "other.example.com", "volumeSnapshotClassName": 7},
        }));
        eventually("the laxer schema", async || bed.create(unreadable.clone()).await).await?;
        chandler.logged(&format!("the object {} is malformed", bed.name("m"))).await?;
        scene.request(bed, "b").await?;
        scene.request(bed, "z").await?;
        bed.discard(SNAPSHOT_CONTENT, "a").await?;
        // The contents before the unreadable one are still served.
        kept.push(take("b").await?);
        bed.gone(SNAPSHOT_CONTENT, "a").await?;

        // A second one is named once the first is out of the way.
        let second = unreadable.with(json!({"metadata": {"name": bed.name("n")}}));
        bed.create(second).await?;
        bed.delete(SNAPSHOT_CONTENT, "m").await?;
        chandler.logged(&format!("the object {} is malformed", bed.name("n"))).await?;
        bed.delete(SNAPSHOT_CONTENT, "n").await?;
        kept.push(take("z").await?);
        let mut handles = scene.handles().await?;
        handles.sort();
        kept.sort();
        assert_eq!(handles, kept);
        assert_eq!(scene.count(Method::CreateSnapshot).await?, 4);
        assert_eq!(scene.count(Method::DeleteSnapshot).await?, 1);
        Ok(())
    })
}
