//! From a claim to a volume, and from a released volume to nothing.

use chandler_csi::AccessMode::*;
use chandler_e2e::prelude::*;

use super::rig::*;

#[test]
fn a_class_and_its_secret_templates_reach_the_request_and_the_volume() -> Result<()> {
    Rig::test(&["--extra-create-metadata", "--default-fstype=ext4"], async |rig| {
        let namespace = &rig.namespace;
        rig.create(rig.secret("blue-data", &[("key", "first")])).await?;
        let class = rig.class("rich").with(json!({"mountOptions": ["noatime"], "parameters": {
            "tier": "gold",
            "csi.storage.k8s.io/fstype": "xfs",
            "csi.storage.k8s.io/secret-name": "${pvc.annotations['team']}-${pvc.name}",
            "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}",
            "csi.storage.k8s.io/node-stage-secret-name": "${pv.name}",
            "csi.storage.k8s.io/node-stage-secret-namespace": "stage",
            "csiNodePublishSecretName": "old",
            "csiNodePublishSecretNamespace": "spelling",
        }}));
        rig.create(class).await?;
        let modes = spec(json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}));
        let claim = rig.claim("data", "rich", "2Gi").with(modes).with(annotated("team", "blue"));
        let volume = rig.provision(claim).await?;
        let name = volume_name(&rig.get(CLAIM, "data").await?);

        let capabilities =
            [SingleNodeWriter, MultiNodeReaderOnly].map(|mode| mount("xfs", &["noatime"], mode));
        let request = json!({
            "capacity_range": {"required_bytes": 2 * GIB, "limit_bytes": 0},
            "volume_capabilities": capabilities,
            "secrets": {"key": "first"},
            "parameters": {
                "tier": "gold",
                "csiNodePublishSecretName": "old",
                "csiNodePublishSecretNamespace": "spelling",
                "csi.storage.k8s.io/pvc/name": "data",
                "csi.storage.k8s.io/pvc/namespace": namespace,
                "csi.storage.k8s.io/pv/name": name,
            },
        });
        assert_fields(&rig.request(Method::CreateVolume, &name, 1).await?, request);

        let default = json!({"name": "blue-data", "namespace": namespace});
        let source = json!({
            "driver": rig.driver_name,
            "volumeHandle": rig.backend(&volume).await?.id,
            "fsType": "xfs",
            "readOnly": null,
            "controllerPublishSecretRef": default,
            "controllerExpandSecretRef": default,
            "nodeExpandSecretRef": default,
            "nodeStageSecretRef": {"name": name, "namespace": "stage"},
            "nodePublishSecretRef": {"name": "old", "namespace": "spelling"},
        });
        assert_fields(&volume["spec"]["csi"], source);
        assert_eq!(volume.text("/spec/csi/volumeAttributes/name"), name);
        let in_zone = json!({"key": rig.topology_key, "operator": "In", "values": ["a"]});
        let fields = json!({
            "accessModes": ["ReadWriteOnce", "ReadOnlyMany"],
            "capacity": {"storage": "2Gi"},
            "mountOptions": ["noatime"],
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}},
        });
        assert_fields(&volume["spec"], fields);
        let annotations = json!({
            "pv.kubernetes.io/provisioned-by": rig.driver_name,
            "volume.kubernetes.io/provisioner-deletion-secret-name": "blue-data",
            "volume.kubernetes.io/provisioner-deletion-secret-namespace": namespace,
            "volume.kubernetes.io/controller-modify-secret-name": "blue-data",
        });
        assert_fields(&volume["metadata"]["annotations"], annotations);
        assert!(volume.finalizers().contains(&PROVISIONER_FINALIZER));
        rig.event_saying("data", "ProvisioningSucceeded", &name).await?;

        rig.delete(CLASS, "rich").await?;
        rig.delete(CLAIM, "data").await?;
        rig.gone(VOLUME, &name).await?;
        assert_eq!(rig.request(Method::DeleteVolume, &name, 1).await?["secrets"]["key"], "first");
        assert_eq!(rig.driver.volumes().await?, []);
        Ok(())
    })
}

#[test]
fn modes_and_names_follow_the_flags_and_the_drivers_capabilities() -> Result<()> {
    let flags = [
        "--volume-name-prefix=disk",
        "--volume-name-uuid-length=12",
        "--default-fstype=ext4",
        "--controller-publish-readonly",
    ];
    Rig::test_with(
        &flags,
        |driver| driver.disabled.clear(),
        async |rig| {
            let mode = SingleNodeSingleWriter as i32;
            let block = json!({"access_type": {"block": {}}, "access_mode": {"mode": mode}});
            for (access, volume_mode, capability) in [
                ("ReadWriteOncePod", "Block", block),
                ("ReadWriteOnce", "Filesystem", mount("ext4", &[], SingleNodeMultiWriter)),
                ("ReadOnlyMany", "Filesystem", mount("ext4", &[], MultiNodeReaderOnly)),
                ("ReadWriteMany", "Filesystem", mount("ext4", &[], MultiNodeMultiWriter)),
            ] {
                let modes = spec(json!({"accessModes": [access], "volumeMode": volume_mode}));
                let claim = rig.claim(&access.to_lowercase(), "plain", "1Gi").with(modes);
                let volume = rig.provision(claim).await?;
                let name =
                    format!("disk-{}", &volume.text("/spec/claimRef/uid").replace('-', "")[..12]);
                assert_eq!(volume.name(), name);
                let request = rig.request(Method::CreateVolume, &name, 1).await?;
                assert_eq!(request["volume_capabilities"], json!([capability]));
                let source = json!({
                    "fsType": (volume_mode != "Block").then_some("ext4"),
                    "readOnly": (access == "ReadOnlyMany").then_some(true),
                });
                assert_fields(&volume["spec"]["csi"], source);
            }
            rig.no_more(Method::CreateVolume, 4).await
        },
    )
}

#[test]
fn the_reclaim_policy_decides_for_dynamic_and_static_volumes_alike() -> Result<()> {
    Rig::test(&[], async |rig| {
        let protected = |volume: &Value| volume.finalizers().contains(&PROVISIONER_FINALIZER);
        let delete = json!({"persistentVolumeReclaimPolicy": "Delete"});
        rig.create(rig.class("kept").with(json!({"reclaimPolicy": "Retain"}))).await?;
        let kept = rig.provision(rig.claim("kept", "kept", "1Gi")).await?;
        rig.until(VOLUME, kept.name(), |volume| !protected(volume)).await?;
        rig.delete(CLAIM, "kept").await?;
        rig.until(VOLUME, kept.name(), |volume| volume["status"]["phase"] == "Released").await?;
        // Chandler's work on a later PV shows that it has seen this one's release.
        let later = rig.provision(rig.claim("later", "kept", "1Gi")).await?;
        rig.until(VOLUME, later.name(), |volume| !protected(volume)).await?;
        rig.no_more(Method::DeleteVolume, 0).await?;
        rig.patch(VOLUME, kept.name(), spec(delete.clone())).await?;
        rig.gone(VOLUME, kept.name()).await?;

        let by_hand = delete.with(json!({"storageClassName": rig.name("by-hand")}));
        let volume = rig.add_static("static", spec(by_hand)).await?;
        rig.provision(rig.claim("static", "by-hand", "1Gi")).await?;
        rig.until(VOLUME, volume.name(), protected).await?;
        // Deleting the PersistentVolume first must not leak what is behind it.
        rig.delete(VOLUME, volume.name()).await?;
        rig.delete(CLAIM, "static").await?;
        rig.gone(VOLUME, volume.name()).await?;
        assert_eq!(rig.driver.volumes().await?, [rig.backend(&later).await?]);
        Ok(())
    })
}

#[test]
fn failed_calls_are_reported_and_repeated_and_other_claims_are_left_alone() -> Result<()> {
    Rig::test(&[], async |rig| {
        rig.create(rig.class("foreign").with(json!({"provisioner": "other.example.com"}))).await?;
        rig.create(rig.late_class("late")).await?;
        for class in ["foreign", "late"] {
            rig.create(rig.claim(class, class, "1Gi")).await?;
        }
        let create = || Fault::on(Method::CreateVolume).times(1);
        rig.driver.inject(create().fail(Code::Internal, "disk on fire")).await?;
        rig.driver.inject(create().lose_reply(Code::Unavailable)).await?;
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        let text = "rpc error: code = Internal desc = disk on fire";
        rig.event_saying("data", "ProvisioningFailed", text).await?;
        assert_eq!(rig.driver.volumes().await?.len(), 1);

        let fault = Fault::on(Method::DeleteVolume).fail(Code::NotFound, "which volume?");
        let fault = rig.driver.inject(fault).await?;
        rig.delete(CLAIM, "data").await?;
        rig.event_saying(volume.name(), "VolumeFailedDelete", "which volume?").await?;
        rig.request(Method::DeleteVolume, volume.name(), 2).await?;
        assert!(rig.get(VOLUME, volume.name()).await?["metadata"]["deletionTimestamp"].is_null());
        rig.driver.clear(fault).await?;
        rig.gone(VOLUME, volume.name()).await?;
        assert_eq!(rig.count(Method::CreateVolume).await?, 3);
        Ok(())
    })
}

#[test]
fn a_claim_goes_back_to_the_scheduler_from_a_node_that_cannot_serve_it() -> Result<()> {
    Rig::test(&[], async |rig| {
        rig.create(rig.late_class("late")).await?;
        rig.driver.set_pool(Pool::new(rig.zone("b"), 0)).await?;
        rig.add_node("full", "b").await?;
        rig.create(rig.node("unregistered", "a")).await?;
        rig.create(rig.node("driverless", "a")).await?;
        rig.create(rig.csi_node("driverless").with(spec(json!({"drivers": []})))).await?;
        let no_zone = json!({"metadata": {"labels": {&rig.topology_key: null}}});
        rig.create(rig.node("unlabelled", "a").with(no_zone)).await?;
        rig.create(rig.csi_node("unlabelled")).await?;

        let nodes = ["full", "unregistered", "driverless", "unlabelled", "deleted"];
        for node in nodes {
            rig.create(rig.claim_on(node, "late", node)).await?;
        }
        for claim in nodes {
            rig.until(CLAIM, claim, |claim| claim.annotation(SELECTED_NODE).is_none()).await?;
            rig.patch(CLAIM, claim, annotated(SELECTED_NODE, rig.name("n1"))).await?;
            assert_eq!(rig.backend(&rig.bound(claim).await?).await?.segment, rig.zone("a"));
        }
        Ok(())
    })
}
