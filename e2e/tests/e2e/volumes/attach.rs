//! VolumeAttachments, and the finalizers that go with them.

use chandler_csi::AccessMode::*;
use chandler_e2e::prelude::*;
use futures::future::try_join_all;

use super::rig::*;

const PUBLISH: Method = Method::ControllerPublishVolume;
const UNPUBLISH: Method = Method::ControllerUnpublishVolume;

fn is_protected(rig: &Rig<'_>, object: &Value) -> bool {
    let finalizer = format!("external-attacher/{}", rig.driver_name.replace('.', "-"));
    object.finalizers().contains(&finalizer.as_str())
}

/// Creates the secret `login`, and returns the patch that makes a PersistentVolume attach with it.
async fn with_secret(rig: &Rig<'_>) -> Result<Value> {
    rig.create(rig.secret("login", &[("key", "value")])).await?;
    let secret = json!({"name": "login", "namespace": rig.namespace});
    Ok(spec(json!({"csi": {"controllerPublishSecretRef": secret}})))
}

#[test]
fn both_finalizers_come_before_the_call_and_each_goes_in_its_turn() -> Result<()> {
    Rig::test(&["--default-fstype=ext4", "--timeout=5m"], async |rig| {
        let settings = with_secret(rig).await?.with(spec(json!({
            "accessModes": ["ReadOnlyMany"],
            "mountOptions": ["ro"],
            "csi": {"readOnly": true, "volumeAttributes": {"tier": "gold"}},
        })));
        let volume = rig.add_static("disk", settings).await?;
        let (name, node) = (volume.name(), rig.name("n1"));
        let hang = rig.driver.inject(Fault::on(PUBLISH).hang()).await?;
        rig.create(rig.attachment(name, name, "n1")).await?;
        let target = json!({"volume_id": "vol-1", "node_id": node, "secrets": {"key": "value"}});
        let request = target.clone().with(json!({
            "readonly": true,
            "volume_capability": mount("ext4", &["ro"], MultiNodeReaderOnly),
            "volume_context": {"tier": "gold"},
        }));
        assert_eq!(rig.request(PUBLISH, name, 1).await?, request);
        let pending = rig.get(ATTACHMENT, name).await?;
        assert!(is_protected(rig, &pending) && is_protected(rig, &rig.get(VOLUME, name).await?));
        assert_eq!(pending.annotation("csi.alpha.kubernetes.io/node-id"), Some(&*node));
        assert!(!is_attached(&pending));

        rig.driver.clear(hang).await?;
        let status = json!({"attached": true, "attachmentMetadata": {"device": "/dev/test/vol-1"}});
        assert_eq!(rig.attached(name).await?["status"], status);

        let refusal = rig.driver.inject(Fault::on(UNPUBLISH).fail(Code::NotFound, "no")).await?;
        rig.delete(VOLUME, name).await?;
        rig.delete(ATTACHMENT, name).await?;
        let error = "rpc error: code = NotFound desc = no";
        rig.until(ATTACHMENT, name, |it| it.text("/status/detachError/message").contains(error))
            .await?;
        assert_eq!(rig.request(UNPUBLISH, name, 2).await?, target);
        assert!(is_protected(rig, &rig.get(VOLUME, name).await?));
        rig.driver.clear(refusal).await?;
        rig.gone(ATTACHMENT, name).await?;
        rig.gone(VOLUME, name).await?;
        assert_eq!(rig.driver.attachments().await?, []);
        Ok(())
    })
}

#[test]
fn an_inline_volume_is_attached_and_read_only_needs_the_capability() -> Result<()> {
    let driver = |config: &mut DriverConfig| config.disabled.extend([Capability::PublishReadonly]);
    Rig::test_with(&[], driver, async |rig| {
        let id = rig.driver.add_volume("inline", GIB, rig.zone("a")).await?.id;
        let csi = json!({"driver": rig.driver_name, "volumeHandle": id, "readOnly": true});
        let inline = json!({"accessModes": ["ReadWriteOnce"], "csi": csi});
        let source = json!({"source": {"persistentVolumeName": null, "inlineVolumeSpec": inline}});
        let attachment = rig.create(rig.attachment("inline", "", "n1").with(spec(source))).await?;
        rig.until(ATTACHMENT, attachment.name(), is_attached).await?;
        assert_eq!(rig.request(PUBLISH, "inline", 1).await?["readonly"], false);
        assert_eq!(rig.driver.attachments().await?, [(id, rig.name("n1"))]);
        rig.remove(ATTACHMENT, attachment.name()).await?;
        assert_eq!(rig.driver.attachments().await?, []);
        Ok(())
    })
}

#[test]
fn a_driver_that_cannot_publish_gets_only_its_own_attachments_marked() -> Result<()> {
    for missing in [Capability::Publish, Capability::Controller] {
        Rig::test_with(
            &[],
            |driver| driver.disabled.extend([missing]),
            async |rig| {
                let volume = rig.add_static("disk", json!({})).await?;
                let foreign = spec(json!({"attacher": "other.example.com"}));
                let foreign =
                    rig.create(rig.attachment("x", volume.name(), "n1").with(foreign)).await?;
                let attachment = rig.attach(&volume).await?;
                assert_fields(
                    &attachment["metadata"],
                    json!({"finalizers": null, "annotations": null}),
                );
                rig.no_more(PUBLISH, 0).await?;
                assert!(!is_protected(rig, &rig.get(VOLUME, volume.name()).await?));
                assert_eq!(rig.get(ATTACHMENT, foreign.name()).await?, foreign);
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn a_failing_attach_backs_off_although_each_error_is_written_to_it() -> Result<()> {
    Rig::test(&["--retry-interval-start=200ms", "--retry-interval-max=800ms"], async |rig| {
        let fault = Fault::on(PUBLISH).fail(Code::ResourceExhausted, "attempt {n}");
        let fault = rig.driver.inject(fault).await?;
        let volume = rig.add_static("disk", json!({})).await?;
        let name = volume.name();
        rig.create(rig.attachment(name, name, "n1")).await?;
        // Without the cap, the eleventh call would come after more than three minutes.
        rig.request(PUBLISH, name, 11).await?;
        let error = rig.get(ATTACHMENT, name).await?;
        let error = error.text("/status/attachError/message");
        assert!(error.contains("rpc error: code = ResourceExhausted desc = attempt 1"), "{error}");
        let calls = rig.calls(PUBLISH, name).await?;
        for (pair, least) in calls.windows(2).zip([200, 400, 800, 800]) {
            let gap = pair[1].started.duration_since(pair[0].started)?;
            assert!(gap >= Duration::from_millis(least), "{gap:?} is under {least} ms");
        }
        rig.driver.clear(fault).await?;
        assert_eq!(rig.attached(name).await?["status"]["attachError"], Value::Null);
        Ok(())
    })
}

#[test]
fn a_sweep_republishes_only_the_attachment_that_the_backend_dropped() -> Result<()> {
    Rig::test(&["--reconcile-sync=100ms", "--max-entries=2"], async |rig| {
        rig.driver.inject(Fault::on(Method::ListVolumes).delay(Duration::from_millis(60))).await?;
        for name in ["a", "b", "c", "d", "e"] {
            rig.attach(&rig.add_static(name, json!({})).await?).await?;
        }
        // A sweep has three pages, so these calls hold two whole ones.
        let publishes_after_sweeps = async || {
            let pages = rig.count(Method::ListVolumes).await? + 9;
            wait("sweeps", async || Ok(rig.count(Method::ListVolumes).await? >= pages)).await?;
            rig.count(PUBLISH).await
        };
        assert_eq!(publishes_after_sweeps().await?, 5);
        let last = rig.name("e");
        let outdated = [json!({"device": null, "lun": "7"}), Value::Null];
        for (repairs, metadata) in (1..).zip(outdated) {
            let status = json!({"status": {"attachmentMetadata": metadata}});
            rig.patch_status(ATTACHMENT, &last, status).await?;
            rig.driver.drop_attachment("vol-5", &rig.name("n1")).await?;
            let fresh = json!({"device": "/dev/test/vol-5"});
            rig.until(ATTACHMENT, &last, |it| it["status"]["attachmentMetadata"] == fresh).await?;
            assert_eq!(publishes_after_sweeps().await?, 5 + repairs);
        }
        assert_eq!(rig.driver.attachments().await?.len(), 5);

        let pages = rig.driver.calls_of(Method::ListVolumes).await?;
        assert!(pages.iter().any(|page| page.request["starting_token"] == "vol-5"));
        for pair in pages.windows(2) {
            let ended = pair[0].outcome.as_ref().map(|outcome| outcome.ended);
            assert!(ended.is_some_and(|ended| ended <= pair[1].started), "sweeps overlap");
        }
        Ok(())
    })
}

#[test]
fn a_detach_needs_neither_the_volume_nor_its_secret_nor_the_nodes_old_id() -> Result<()> {
    Rig::test(&[], async |rig| {
        let volume = rig.add_static("disk", with_secret(rig).await?).await?;
        rig.attach(&volume).await?;
        rig.delete(SECRET, "login").await?;
        rig.delete(VOLUME, volume.name()).await?;
        rig.patch(VOLUME, volume.name(), json!({"metadata": {"finalizers": null}})).await?;
        rig.delete(CSI_NODE, "n1").await?;
        let mut reborn = rig.csi_node("n1");
        reborn["spec"]["drivers"][0]["nodeID"] = json!("new-id");
        rig.create(reborn).await?;

        rig.remove(ATTACHMENT, volume.name()).await?;
        assert_eq!(rig.driver.attachments().await?, []);
        Ok(())
    })
}

#[test]
fn a_third_writers_finalizers_are_neither_dropped_nor_put_back() -> Result<()> {
    const HOLD: &str = "example.com/hold";
    const BRIEF: &str = "example.com/brief";
    Rig::test(&[], async |rig| {
        let rig = &*rig;
        // Adds or removes a finalizer the careful way, so that only Chandler could lose a change.
        let set = async |volume: &str, finalizer: &str, wanted: bool| {
            eventually("a write without a conflict", async || {
                let stored = rig.get(VOLUME, volume).await?;
                let mut finalizers = stored.finalizers();
                assert_ne!(finalizers.contains(&finalizer), wanted, "{stored}");
                finalizers.retain(|other| *other != finalizer);
                finalizers.extend(wanted.then_some(finalizer));
                let version = stored.text("/metadata/resourceVersion");
                let metadata = json!({"finalizers": finalizers, "resourceVersion": version});
                rig.patch(VOLUME, volume, json!({"metadata": metadata})).await
            })
            .await
        };
        let life = async |index| {
            let claim = format!("data{index}");
            let volume = rig.provision(rig.claim(&claim, "plain", "1Gi")).await?;
            let name = volume.name();
            let add = async { set(name, HOLD, true).await.and(set(name, BRIEF, true).await) };
            let (attachment, _) = tokio::try_join!(rig.attach(&volume), add)?;
            tokio::try_join!(rig.delete(CLAIM, &claim), rig.delete(ATTACHMENT, attachment.name()))?;
            rig.request(Method::DeleteVolume, name, 1).await?;
            set(name, BRIEF, false).await?;
            rig.until(VOLUME, name, |volume| volume.finalizers() == [HOLD]).await?;
            set(name, HOLD, false).await?;
            rig.gone(VOLUME, name).await
        };
        try_join_all((0..20).map(life)).await?;
        assert_eq!(rig.driver.volumes().await?, []);
        Ok(())
    })
}
