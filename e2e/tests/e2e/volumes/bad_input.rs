//! Faulty classes, claims and driver replies are named in an event and hold up nobody else.

use chandler_e2e::prelude::*;

use super::rig::*;

#[test]
fn a_faulty_class_or_claim_is_named_and_never_reaches_the_driver() -> Result<()> {
    Rig::test(&["--worker-threads=1"], async |rig| {
        let secret = |name: &str| {
            json!({
                "csi.storage.k8s.io/provisioner-secret-name": name,
                "csi.storage.k8s.io/provisioner-secret-namespace": rig.namespace,
            })
        };
        let half = json!({"csi.storage.k8s.io/node-stage-secret-name": "login"});
        let twice = json!({"fsType": "xfs", "csi.storage.k8s.io/fstype": "ext4"});
        let classes = [
            ("reserved", json!({"csi.storage.k8s.io/colour": "red"}), "csi.storage.k8s.io/colour"),
            ("half", half, "node-stage-secret-namespace"),
            ("twice", twice, "csi.storage.k8s.io/fstype"),
            ("token", secret("${pvc.colour}"), "pvc.colour"),
            ("absent", secret("no-such-secret"), "provisioner secret does not exist"),
        ];
        for (name, parameters, field) in classes {
            rig.add_class(name, parameters).await?;
            rig.create(rig.claim(name, name, "1Gi")).await?;
            rig.event_saying(name, "ProvisioningFailed", field).await?;
        }
        let selector = spec(json!({"selector": {"matchLabels": {"tier": "gold"}}}));
        for (claim, field) in [
            (rig.claim("picky", "plain", "1Gi").with(selector), "spec.selector"),
            (rig.claim("vast", "plain", "100E"), "spec.resources.requests.storage"),
        ] {
            rig.event_saying(rig.create(claim).await?.name(), "ProvisioningFailed", field).await?;
        }

        let sizes = [
            ("1.5Gi", 3 * GIB / 2),
            ("1500M", 1_500_000_000),
            ("12e8", 1_200_000_000),
            ("100m", 1),
        ];
        for (index, (size, bytes)) in sizes.into_iter().enumerate() {
            let volume = rig.provision(rig.claim(&format!("good{index}"), "plain", size)).await?;
            assert_eq!(rig.backend(&volume).await?.bytes, bytes, "{size}");
        }
        assert_eq!(rig.count(Method::CreateVolume).await?, sizes.len());

        rig.resize("good0", "100E").await?;
        rig.event_saying("good0", "VolumeResizeFailed", "spec.resources.requests.storage").await?;
        assert_eq!(rig.count(Method::ControllerExpandVolume).await?, 0);
        Ok(())
    })
}

#[test]
fn a_false_reply_makes_no_volume_and_its_loop_ends_with_the_claim() -> Result<()> {
    Rig::test(&["--worker-threads=1"], async |rig| {
        rig.driver.add_snapshot("snap-1", GIB).await?;
        rig.add_snapshot("snap", "snap-1", "1Gi").await?;
        let create = |lie| Fault::on(Method::CreateVolume).parameter("lie", lie);
        let nameless = rig.driver.inject(create("nameless").no_id()).await?;
        rig.driver.inject(create("small").wrong_size(GIB / 2)).await?;
        rig.driver.inject(create("negative").wrong_size(-1)).await?;
        rig.driver.inject(create("empty").no_source()).await?;
        rig.driver.inject(create("unknown").wrong_size(0)).await?;
        for (lie, field) in [
            ("nameless", "volume_id"),
            ("small", "capacity_bytes"),
            ("negative", "capacity_bytes"),
            ("empty", "content_source"),
        ] {
            rig.add_class(lie, json!({"lie": lie})).await?;
            rig.create(rig.claim(lie, lie, "1Gi").with(from_source(SNAPSHOT, "snap"))).await?;
            rig.event_saying(lie, "ProvisioningFailed", field).await?;
        }
        // A size of zero is no lie: it means that the driver cannot tell.
        rig.add_class("unknown", json!({"lie": "unknown"})).await?;
        let volume = rig.provision(rig.claim("unknown", "unknown", "1Gi")).await?;
        assert_eq!(volume["spec"]["capacity"]["storage"], "1Gi");
        assert_eq!(rig.list(VOLUME).await?.len(), 1);

        // A volume that has no ID can be neither used nor deleted until the driver names it.
        rig.driver.clear(nameless).await?;
        rig.bound("nameless").await?;
        for claim in ["small", "negative", "empty"] {
            rig.remove(CLAIM, claim).await?;
        }
        // Serving a later claim shows that Chandler has seen those go.
        rig.provision(rig.claim("later", "unknown", "1Gi")).await?;
        eventually("the calls to end", async || {
            rig.no_more(Method::CreateVolume, rig.count(Method::CreateVolume).await?).await
        })
        .await?;
        assert_eq!(rig.driver.volumes().await?.len(), 3);
        Ok(())
    })
}
