//! Snapshots that go well.

use std::fs;

use super::*;

#[test]
fn a_restore_has_the_data_of_its_snapshot_and_a_clone_the_present_data() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let _chandler = all_parts(bed).start().await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("now")).await?;
        let provision = async |name: &str, source: Value| {
            let claim = bed.claim(name, "now", "1Gi").with(json!({"spec": {"dataSource": source}}));
            bed.create(claim).await?;
            anyhow::Ok(bed.bound(name).await?.text("/spec/csi/volumeHandle").to_owned())
        };
        let file = |volume: &str| scene.driver.config.volume_path(volume).join("file");
        let volume = provision("live", Value::Null).await?;
        fs::write(file(&volume), "before")?;

        let size = json!({"status": {"restoreSize": "1Gi"}});
        let snapshot = bed.create_with_status(bed.snapshot("nightly").with(size)).await?;
        let bound = json!({"spec": {"volumeSnapshotRef": {"uid": snapshot.uid()}}});
        bed.create(bed.dynamic_content("nightly", "gold", &volume).with(bound)).await?;
        let content = bed.taken(SNAPSHOT_CONTENT, "nightly").await?;
        let [taken] = &scene.driver.snapshots().await?[..] else { bail!("not one snapshot") };
        assert_eq!(taken.name, format!("snapshot-{}", snapshot.uid()));
        let time = taken.taken * 1_000_000_000;
        let status = json!({"snapshotHandle": taken.id, "readyToUse": true, "restoreSize": GIB, "creationTime": time});
        assert_eq!(content["status"], status);

        fs::write(file(&volume), "after")?;
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT.kind, "name": "nightly"});
        assert_eq!(fs::read_to_string(file(&provision("restored", source).await?))?, "before");
        let source = json!({"kind": CLAIM.kind, "name": "live"});
        assert_eq!(fs::read_to_string(file(&provision("clone", source).await?))?, "after");
        scene.delete_last(bed, "nightly").await
    })
}

#[test]
fn a_snapshot_takes_three_requests_even_while_others_add_finalizers() -> Result<()> {
    const COUNT: usize = 40;
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = bed.sidecar(Sidecar::Snapshotter).start().await?;
        scene.request(bed, "first").await?;
        bed.taken(SNAPSHOT_CONTENT, "first").await?;
        // Creation times are whole seconds, and these contents must be younger than the term.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let finalizers = |list: Value| json!({"metadata": {"finalizers": list}});
        let both = ["example.com/other", FINALIZER];
        for name in (0..COUNT).map(|n| format!("s{n}")) {
            let content = bed.dynamic_content(&name, "gold", &scene.volume);
            bed.create(content.with(finalizers(json!([both[0]])))).await?;
            // As the snapshot controller does, but it is late for every other one.
            if name.ends_with(['0', '2', '4', '6', '8']) {
                bed.patch(SNAPSHOT_CONTENT, &name, finalizers(json!(both))).await?;
            }
        }
        for name in (0..COUNT).map(|n| format!("s{n}")) {
            assert_eq!(bed.taken(SNAPSHOT_CONTENT, &name).await?.finalizers(), both);
        }
        let mut requests = bed.cluster.requests(&chandler.user)?;
        requests.retain(|request| !request.name.is_empty());
        assert!((3 * COUNT..=3 * (COUNT + 1)).contains(&requests.len()), "{requests:#?}");
        assert_eq!(scene.count(Method::CreateSnapshot).await?, COUNT + 1);

        // The other finalizer keeps the content, which then names no snapshot.
        bed.discard(SNAPSHOT_CONTENT, "s1").await?;
        let left = bed.until(SNAPSHOT_CONTENT, "s1", |it| it["status"] == json!({})).await?;
        assert_eq!((left.finalizers(), scene.handles().await?.len()), (vec![both[0]], COUNT));
        Ok(())
    })
}

#[test]
fn the_calls_carry_the_names_the_parameters_and_the_secrets() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let flags = [
            "--extra-create-metadata",
            "--snapshot-name-prefix=snap",
            "--snapshot-name-uuid-length=5",
        ];
        let chandler = snapshotter(bed).args(flags).start().await?;
        let parameters = json!({
            "tier": "cold",
            "csi.storage.k8s.io/snapshotter-list-secret-name": "${volumesnapshotcontent.name}",
            "csi.storage.k8s.io/snapshotter-list-secret-namespace": bed.namespace,
        });
        bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "cold", parameters)).await?;
        let secret = json!({"metadata": {"annotations": {
            "snapshot.storage.kubernetes.io/deletion-secret-name": "writer",
            "snapshot.storage.kubernetes.io/deletion-secret-namespace": bed.namespace,
        }}});
        for name in ["one", "two"] {
            bed.create(bed.dynamic_content(name, "cold", &scene.volume).with(secret.clone()))
                .await?;
        }
        let waiting = failed(bed, "one", "the snapshotter secret does not exist").await?;
        assert_eq!(waiting.annotation(CREATING), None);
        bed.create(bed.secret("writer", &[("key", "w-1234")])).await?;
        let handle =
            bed.taken(SNAPSHOT_CONTENT, "one").await?.text("/status/snapshotHandle").to_owned();
        bed.taken(SNAPSHOT_CONTENT, "two").await?;
        let calls = scene.driver.calls_of(Method::CreateSnapshot).await?;
        let expected = json!({
            "name": "snap-uidon",
            "source_volume_id": scene.volume,
            "secrets": {"key": "w-1234"},
            "parameters": {
                "tier": "cold",
                "csi.storage.k8s.io/volumesnapshot/name": "one",
                "csi.storage.k8s.io/volumesnapshot/namespace": bed.namespace,
                "csi.storage.k8s.io/volumesnapshotcontent/name": bed.name("one"),
            },
        });
        assert!(calls.iter().any(|call| call.request == expected), "{calls:#?}");

        bed.create(bed.secret(&bed.name("copy"), &[("key", "r-1234")])).await?;
        let spec = json!({"volumeSnapshotClassName": bed.name("cold"), "deletionPolicy": "Retain"});
        bed.create(bed.imported_content("copy", &handle).with(json!({"spec": spec}))).await?;
        assert_eq!(bed.taken(SNAPSHOT_CONTENT, "copy").await?["status"]["restoreSize"], GIB);
        let listed = &scene.driver.calls_of(Method::ListSnapshots).await?[0].request;
        assert_eq!(*listed, json!({"snapshot_id": handle, "secrets": {"key": "r-1234"}}));

        // A secret that is gone does not keep a snapshot from going.
        bed.discard(SNAPSHOT_CONTENT, "one").await?;
        bed.gone(SNAPSHOT_CONTENT, "one").await?;
        bed.delete(SECRET, "writer").await?;
        scene.delete_last(bed, "two").await?;
        let deletes = scene.driver.calls_of(Method::DeleteSnapshot).await?;
        let secrets: Vec<_> = deletes.iter().map(|call| &call.request["secrets"]).collect();
        assert_eq!(secrets, [&json!({"key": "w-1234"}), &json!({})]);
        assert!(!chandler.log().contains("-1234"));
        Ok(())
    })
}

#[test]
fn an_upload_is_polled_at_no_cost_to_kube_apiserver_and_its_error_clears() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        // A back-off would not get through this test in time.
        let flags = ["--snapshot-poll-interval=200ms", "--retry-interval-start=2s"];
        let chandler = bed.sidecar(Sidecar::Snapshotter).args(flags).start().await?;
        let upload = scene.driver.inject(creates().not_ready()).await?;
        scene.request(bed, "big").await?;
        assert_eq!(uploading(bed, "big").await?["status"]["readyToUse"], false);
        scene.called(Method::CreateSnapshot, 15).await?;
        let requests = bed.cluster.requests(&chandler.user)?;
        assert_eq!(requests.iter().filter(|request| !request.name.is_empty()).count(), 2);

        let error = scene.driver.inject(creates().fail(Code::Internal, "hiccup")).await?;
        scene.driver.clear(upload).await?;
        failed(bed, "big", "hiccup").await?;
        bed.event_saying(&bed.name("big"), "SnapshotContentCheckandUpdateFailed", "hiccup").await?;
        let upload = scene.driver.inject(creates().not_ready()).await?;
        scene.driver.clear(error).await?;
        assert_eq!(uploading(bed, "big").await?["status"]["readyToUse"], false);
        scene.driver.clear(upload).await?;
        assert_eq!(bed.taken(SNAPSHOT_CONTENT, "big").await?["status"]["error"], Value::Null);
        scene.delete_last(bed, "big").await
    })
}

#[test]
fn a_deleted_content_waits_for_its_release_and_retain_deletes_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let chandler = snapshotter(bed).start().await?;
        let names: Vec<_> = (0..200).map(|n| format!("s{n}")).collect();
        for name in &names {
            scene.request(bed, name).await?;
        }
        let mut retained = Vec::new();
        for (n, name) in names.iter().enumerate() {
            let content = bed.taken(SNAPSHOT_CONTENT, name).await?;
            if n % 10 == 0 {
                bed.patch(SNAPSHOT_CONTENT, name, json!({"spec": {"deletionPolicy": "Retain"}}))
                    .await?;
                retained.push(content.text("/status/snapshotHandle").to_owned());
            }
            bed.delete(SNAPSHOT_CONTENT, name).await?;
        }
        wait("all to be blocked", async || {
            let labels = [("queue", "snapshot"), ("phase", "Blocked")];
            Ok(chandler.metrics().await?.sum("chandler_operations", &labels) == 200.0)
        })
        .await?;
        assert_eq!(scene.count(Method::DeleteSnapshot).await?, 0);
        for name in &names {
            bed.release(SNAPSHOT_CONTENT, name).await?;
        }
        wait("all to go", async || Ok(bed.list(SNAPSHOT_CONTENT).await?.is_empty())).await?;
        retained.sort();
        assert_eq!(scene.handles().await?, retained);
        Ok(())
    })
}
