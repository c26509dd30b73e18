//! The classes and PVs of the seven in-tree plugins, served through their CSI drivers.

use std::sync::{Mutex, PoisonError};

use chandler_e2e::in_tree::*;
use chandler_e2e::prelude::*;

use crate::life_cycle::{grow, release};

/// Runs a test under a real driver's name, which one test at a time can have on the shared cluster.
fn test(plugin: &'static Plugin, body: impl AsyncFnOnce(&mut Bed) -> Result<()>) -> Result<()> {
    const ALL: [Plugin; 7] = [EBS, AZURE_DISK, AZURE_FILE, CINDER, GCE, PORTWORX, VSPHERE];
    static TURNS: [Mutex<()>; 7] = [const { Mutex::new(()) }; 7];
    let index = ALL.iter().position(|known| known.name == plugin.name).context("no such plugin")?;
    let _turn = TURNS[index].lock().unwrap_or_else(PoisonError::into_inner);
    let body = async |bed: &mut Bed| {
        bed.migrate_from(plugin);
        body(bed).await
    };
    Bed::test(async |bed| {
        if plugin.name != PORTWORX.name || bed.cluster.minor() > 30 {
            return body(bed).await;
        }
        // Kubernetes 1.30 migrates Portworx only when told to.
        let gate = vec!["--feature-gates=CSIMigrationPortworx=true".to_owned()];
        let options = ClusterOptions { controller_manager_args: gate, ..Default::default() };
        Bed::run(Cluster::start(options).await?, body).await
    })
}

async fn handles(driver: &RunningDriver, method: Method) -> Result<Vec<String>> {
    let calls = driver.calls_of(method).await?;
    let mut handles: Vec<_> =
        calls.iter().map(|call| call.request.text("/volume_id").to_owned()).collect();
    handles.dedup();
    Ok(handles)
}

async fn backend_empties(driver: &RunningDriver) -> Result<()> {
    wait("the backend to be empty", async || Ok(driver.volumes().await?.is_empty())).await
}

/// Takes a pod's claim through its life, with Kubernetes' own controllers on the other side.
/// `{pv}` in `handle` stands for the PV's name.
fn whole_life(plugin: &'static Plugin, source: Value, handle: &str) -> Result<()> {
    test(plugin, async |bed| {
        let driver = bed.driver().await?;
        let chandler = bed.chandler().args(["--leader-election"]).start().await?;
        bed.add_node("n1", "b").await?;
        let late = json!({"volumeBindingMode": "WaitForFirstConsumer"});
        bed.create(plugin.class(bed, "old").with(late)).await?;
        bed.create(bed.claim("data", "old", "1Gi")).await?;
        bed.create(bed.pod("app", &["data"])).await?;
        let volume = bed.bound("data").await?;
        assert_eq!(
            (&volume["spec"][plugin.field], &volume["spec"]["csi"]),
            (&source, &Value::Null)
        );
        assert_eq!(
            volume["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"],
            plugin.provisioner()
        );
        bed.attached(volume.name()).await?;
        bed.until(POD, "app", |pod| pod["spec"]["nodeName"].is_string()).await?;
        grow(bed).await?;
        assert_eq!(driver.volume(volume.name()).await?.map(|grown| grown.bytes), Some(2 * GIB));
        release(bed, &volume).await?;
        assert_eq!(driver.volumes().await?, []);

        use Method::*;
        let (metrics, handle) = (chandler.metrics().await?, handle.replace("{pv}", volume.name()));
        let is_counted = |method: Method, migrated| {
            let name = format!("/csi.v1.Controller/{method:?}");
            metrics.has(
                "csi_sidecar_operations_seconds_count",
                &[("method_name", &name), ("migrated", migrated)],
            )
        };
        for method in [
            ControllerPublishVolume,
            ControllerExpandVolume,
            ControllerUnpublishVolume,
            DeleteVolume,
        ] {
            assert_eq!(handles(&driver, method).await?, [handle.as_str()], "{method:?}");
            assert!(is_counted(method, "true") && !is_counted(method, "false"), "{method:?}");
        }
        assert!(is_counted(CreateVolume, "true") && is_counted(ControllerGetCapabilities, "false"));
        Ok(())
    })
}

#[test]
fn an_ebs_volume_lives_its_whole_life() -> Result<()> {
    whole_life(&EBS, json!({"volumeID": "vol-1"}), "vol-1")
}

#[test]
fn an_azure_disk_lives_its_whole_life() -> Result<()> {
    let uri = AZURE_DISK.handle.replace("{id}", "vol-1");
    let source = json!({
        "diskName": "vol-1", "diskURI": uri, "kind": "Managed", "cachingMode": "ReadWrite", "fsType": "", "readOnly": false,
    });
    whole_life(&AZURE_DISK, source, &uri)
}

#[test]
fn an_azure_file_share_lives_its_whole_life() -> Result<()> {
    let secret = "azure-storage-account-account-secret";
    let source = json!({"shareName": "vol-1", "secretName": secret, "secretNamespace": "default"});
    whole_life(&AZURE_FILE, source, "group#account#vol-1#{pv}#default")
}

#[test]
fn a_cinder_volume_lives_its_whole_life() -> Result<()> {
    whole_life(&CINDER, json!({"volumeID": "vol-1"}), "vol-1")
}

#[test]
fn a_gce_disk_lives_its_whole_life() -> Result<()> {
    whole_life(
        &GCE,
        json!({"pdName": "vol-1"}),
        "projects/UNSPECIFIED/zones/eu-north-1b/disks/vol-1",
    )
}

#[test]
fn a_portworx_volume_lives_its_whole_life() -> Result<()> {
    whole_life(&PORTWORX, json!({"volumeID": "vol-1"}), "vol-1")
}

#[test]
fn a_vsphere_volume_lives_its_whole_life() -> Result<()> {
    whole_life(&VSPHERE, json!({"volumePath": "[store] vol-1.vmdk"}), "[store] vol-1.vmdk")
}

#[test]
fn an_untranslatable_reply_leaks_nothing_and_loses_nothing() -> Result<()> {
    test(&AZURE_DISK, async |bed| {
        let driver = bed.driver_with(|config| config.handle = "{id}".to_owned()).await?;
        let chandler = bed.chandler().start().await?;
        chandler.ready().await?;
        bed.add_node("n1", "a").await?;
        bed.create(AZURE_DISK.class(bed, "old")).await?;
        bed.create(bed.claim("empty", "old", "1Gi")).await?;
        bed.event_saying("empty", "ProvisioningFailed", "is not the URI of a disk").await?;
        assert_eq!(handles(&driver, Method::DeleteVolume).await?[0], "vol-1");
        assert!(bed.list(VOLUME).await?.is_empty());
        bed.delete(CLAIM, "empty").await?;
        wait("the journal to empty", async || Ok(bed.list(JOURNAL).await?.is_empty())).await?;
        backend_empties(&driver).await?;

        // Under Retain nothing proves that the volume is empty.
        bed.create(AZURE_DISK.class(bed, "kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let claim = bed.create(bed.claim("kept", "kept", "1Gi")).await?;
        bed.event_saying("kept", "ProvisioningFailed", "the volume is kept").await?;
        bed.delete(CLAIM, "kept").await?;
        let name = format!("pvc-{}", claim.uid());
        let volume = bed.until(VOLUME, &name, |pv| pv["status"]["phase"] == "Released").await?;
        let kept = driver.volume(&name).await?.context("the volume is gone")?;
        assert_eq!(volume["spec"]["csi"]["volumeHandle"], kept.id);
        bed.patch(VOLUME, &name, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}))
            .await?;
        backend_empties(&driver).await
    })
}

#[test]
fn a_successor_writes_in_tree_pvs_from_the_journal_alone() -> Result<()> {
    test(&VSPHERE, async |bed| {
        let driver = bed.driver().await?;
        let fault = driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        let first = bed.chandler().start().await?;
        bed.add_node("n1", "a").await?;
        let class = bed.create(VSPHERE.class(bed, "old")).await?;
        for claim in ["stays", "goes"] {
            bed.create(bed.claim(claim, "old", "1Gi")).await?;
        }
        wait("both volumes", async || Ok(driver.volumes().await?.len() == 2)).await?;
        first.kill();
        bed.delete(CLAIM, "goes").await?;
        bed.gone(CLAIM, "goes").await?;
        bed.delete(CLASS, class.name()).await?;
        driver.clear(fault).await?;

        let _second = bed.chandler().start().await?;
        let volume = bed.bound("stays").await?;
        wait("one volume", async || Ok(driver.volumes().await?.len() == 1)).await?;
        let left = driver.volume(volume.name()).await?.context("the wrong volume is left")?;
        assert_eq!(
            volume["spec"]["vsphereVolume"]["volumePath"],
            format!("[store] {}.vmdk", left.id)
        );
        Ok(())
    })
}

#[test]
fn a_disk_is_not_deleted_while_a_csi_pv_names_it_by_its_full_handle() -> Result<()> {
    test(&GCE, async |bed| {
        let driver = bed.driver().await?;
        let _chandler = bed.chandler().start().await?;
        bed.add_node("n1", "a").await?;
        bed.create(GCE.class(bed, "old")).await?;
        bed.create(bed.claim("data", "old", "1Gi")).await?;
        let old = bed.bound("data").await?;
        let twin = bed
            .create(bed.volume("new", "projects/p/zones/eu-north-1a/disks/vol-1", "1Gi"))
            .await?;
        bed.delete(CLAIM, "data").await?;
        bed.event_saying(old.name(), "VolumeFailedDelete", twin.name()).await?;
        assert_eq!(driver.volumes().await?.len(), 1);
        bed.delete(VOLUME, twin.name()).await?;
        backend_empties(&driver).await
    })
}

#[test]
fn a_disk_is_deleted_though_another_zone_has_one_of_its_name() -> Result<()> {
    test(&GCE, async |bed| {
        let driver = bed.driver().await?;
        let _chandler = bed.chandler().start().await?;
        bed.add_node("n1", "a").await?;
        bed.create(GCE.class(bed, "old")).await?;
        bed.create(bed.claim("data", "old", "1Gi")).await?;
        let source = bed.bound("data").await?["spec"][GCE.field].clone();
        let label = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "eu-north-1b"}}});
        bed.create(GCE.volume(bed, "in-tree", source).with(label)).await?;
        bed.create(bed.volume("csi", "projects/p/zones/eu-north-1c/disks/vol-1", "1Gi")).await?;
        // The cache has those two once it has a later PV.
        bed.create(bed.claim("later", "old", "1Gi")).await?;
        bed.bound("later").await?;
        for claim in ["data", "later"] {
            bed.delete(CLAIM, claim).await?;
        }
        backend_empties(&driver).await
    })
}

#[test]
fn an_old_pv_that_names_its_class_in_an_annotation_is_deleted_with_its_secret() -> Result<()> {
    test(&PORTWORX, async |bed| {
        let driver = bed.driver().await?;
        let id = driver.add_volume("old", GIB, bed.zone("a")).await?.id;
        bed.create(bed.secret("token", &[("auth-token", "t-1")])).await?;
        let parameters = json!({"parameters": {
            "openstorage.io/auth-secret-name": "token",
            "openstorage.io/auth-secret-namespace": bed.namespace,
        }});
        let class = bed.create(PORTWORX.class(bed, "old").with(parameters)).await?;
        let released = PORTWORX.volume(bed, "old", json!({"volumeID": id})).with(json!({
            "metadata": {"annotations": {
                "pv.kubernetes.io/provisioned-by": PORTWORX.provisioner(),
                "volume.beta.kubernetes.io/storage-class": class.name(),
            }},
            "spec": {
                "storageClassName": null,
                "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {"namespace": bed.namespace, "name": "gone", "uid": "1"},
            },
        }));
        bed.create(released).await?;
        let _chandler = bed.chandler().start().await?;
        backend_empties(&driver).await?;
        let calls = driver.calls_of(Method::DeleteVolume).await?;
        assert_eq!(calls[0].request["secrets"], json!({"auth-token": "t-1"}));
        Ok(())
    })
}

#[test]
fn a_static_gce_disk_is_found_in_the_drivers_list_and_let_go_after_its_detach() -> Result<()> {
    test(&GCE, async |bed| {
        let driver = bed.driver().await?;
        let node_id = "projects/p/zones/eu-north-1a/instances/n1";
        let mut csi_node = bed.csi_node("n1");
        csi_node["spec"]["drivers"][0]["nodeID"] = json!(node_id);
        bed.create(bed.node("n1", "a")).await?;
        bed.create(csi_node).await?;
        let disk = driver.add_volume("disk", GIB, bed.zone("a")).await?.id;
        let volume = bed.create(GCE.volume(bed, "disk", json!({"pdName": disk}))).await?;
        let chandler =
            bed.chandler().args(["--leader-election", "--reconcile-sync=100ms"]).start().await?;
        chandler.ready().await?;
        let attachment = bed.create(bed.attachment("disk", volume.name(), "n1")).await?;
        bed.attached(volume.name()).await?;
        let count = async |method| anyhow::Ok(driver.calls_of(method).await?.len());
        let sweeps = count(Method::ListVolumes).await? + 3;
        wait("sweeps", async || Ok(count(Method::ListVolumes).await? >= sweeps)).await?;
        assert_eq!(count(Method::ControllerPublishVolume).await?, 1);
        driver.drop_attachment(&disk, node_id).await?;
        wait("the repair", async || Ok(driver.attachments().await?.len() == 1)).await?;

        let is_held =
            |pv: &Value| pv["metadata"]["finalizers"].to_string().contains("external-attacher");
        assert!(is_held(&bed.get(VOLUME, volume.name()).await?));
        bed.delete(ATTACHMENT, attachment.name()).await?;
        bed.until(VOLUME, volume.name(), |pv| !is_held(pv)).await?;
        assert_eq!(driver.attachments().await?, []);
        Ok(())
    })
}

#[test]
fn what_has_no_translation_is_refused_before_any_call() -> Result<()> {
    test(&EBS, async |bed| {
        let driver = bed.driver().await?;
        let _chandler = bed.chandler().start().await?;
        bed.add_node("n1", "a").await?;
        let volume =
            bed.create(EBS.volume(bed, "odd", json!({"volumeID": "aws://z/disk-1"}))).await?;
        let attachment = bed.create(bed.attachment("odd", volume.name(), "n1")).await?;
        let says_why =
            |it: &Value| it.text("/status/attachError/message").contains("aws://ZONE/vol-ID");
        bed.until(ATTACHMENT, attachment.name(), says_why).await?;

        bed.create(EBS.class(bed, "old")).await?;
        let source = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": "other"}}});
        bed.create(bed.claim("copy", "old", "1Gi").with(source)).await?;
        bed.event_saying("copy", "ProvisioningFailed", "cannot have a data source").await?;
        for method in [Method::CreateVolume, Method::ControllerPublishVolume] {
            assert!(driver.calls_of(method).await?.is_empty(), "{method:?}");
        }
        Ok(())
    })
}

#[test]
fn the_flag_to_ignore_in_tree_volumes_keeps_them_untouched_until_it_is_removed() -> Result<()> {
    test(&CINDER, async |bed| {
        let driver = bed.driver().await?;
        let mut old = Vec::new();
        for name in ["released", "wanted"] {
            let id = driver.add_volume(name, GIB, bed.zone("b")).await?.id;
            old.push(CINDER.volume(bed, name, json!({"volumeID": id})));
        }
        let released = old.remove(0).with(json!({
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": CINDER.provisioner()}},
            "spec": {
                "persistentVolumeReclaimPolicy": "Delete",
                "claimRef": {"namespace": bed.namespace, "name": "gone", "uid": "1"},
            },
        }));
        let (released, wanted) = (bed.create(released).await?, bed.create(old.remove(0)).await?);
        bed.until(VOLUME, released.name(), |pv| pv["status"]["phase"] == "Released").await?;
        bed.create(CINDER.class(bed, "old")).await?;
        bed.create(bed.claim("legacy", "old", "1Gi")).await?;
        bed.create(bed.attachment("legacy", wanted.name(), "n1")).await?;

        let chandler = bed.chandler().args(["--ignore-in-tree-volumes"]).api().start().await?;
        bed.register_api(chandler.secure_port).await?;
        crate::life_cycle::whole_life(bed, &driver).await?;
        bed.event_saying("legacy", "ProvisioningFailed", "--ignore-in-tree-volumes").await?;
        for (resource, count) in [("provisions", 1), ("volumeoperations", 2)] {
            wait(&format!("blocked rows in {resource}"), async || {
                let blocked = |row: &&Value| {
                    row["status"]["phase"] == "Blocked" && row["status"]["reason"] == "InTreeVolume"
                };
                Ok(bed.rows(resource).await?.iter().filter(blocked).count() == count)
            })
            .await?;
        }
        assert_eq!((driver.volumes().await?.len(), driver.attachments().await?.len()), (2, 0));

        chandler.stop().await?;
        let _chandler = bed.chandler().start().await?;
        bed.bound("legacy").await?;
        bed.attached(wanted.name()).await?;
        bed.gone(VOLUME, released.name()).await
    })
}
