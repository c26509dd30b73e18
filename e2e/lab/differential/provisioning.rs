//! Plays about making volumes. Steps run one at a time, so that both runs number volumes alike.

use chandler_e2e::prelude::*;

use super::stage::Stage;

pub async fn parameters(s: &Stage<'_>) -> Result<()> {
    let classes = [
        ("plain", json!({})),
        ("typed", json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs", "type": "ssd"}})),
        ("old-fstype", json!({"parameters": {"fsType": "ext3"}})),
        ("mounted", json!({"mountOptions": ["noatime", "discard"]})),
        ("retained", json!({"reclaimPolicy": "Retain"})),
    ];
    for (name, fields) in classes {
        s.create(s.class(name).with(fields)).await?;
        s.provision(s.claim(name, name, "1Gi")).await?;
    }
    for (index, size) in ["1.5Gi", "1500M", "12e8", "100m", "1023", "1024"].into_iter().enumerate()
    {
        s.provision(s.claim(&format!("size-{index}"), "plain", size)).await?;
    }
    let annotated = json!({
        "metadata": {"annotations": {"volume.beta.kubernetes.io/storage-class": s.name("typed")}},
        "spec": {"storageClassName": null},
    });
    s.provision(s.claim("annotated", "typed", "1Gi").with(annotated)).await?;
    for (name, size) in [("rounded-up", 3 * GIB), ("unsized", 0)] {
        let fault = s.driver.inject(Fault::on(Method::CreateVolume).wrong_size(size)).await?;
        s.provision(s.claim(name, "plain", "1Gi")).await?;
        s.driver.clear(fault).await?;
    }
    Ok(())
}

pub async fn modes(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any").with(json!({"mountOptions": ["noatime"]}))).await?;
    let specs = [
        ("rwo", json!({"accessModes": ["ReadWriteOnce"]})),
        ("rwop", json!({"accessModes": ["ReadWriteOncePod"]})),
        ("rox", json!({"accessModes": ["ReadOnlyMany"]})),
        ("rwx", json!({"accessModes": ["ReadWriteMany"]})),
        ("mixed", json!({"accessModes": ["ReadWriteMany", "ReadOnlyMany", "ReadWriteOnce"]})),
        ("block", json!({"volumeMode": "Block"})),
    ];
    for (name, spec) in specs {
        let volume = s.provision(s.claim(name, "any", "1Gi").with(json!({"spec": spec}))).await?;
        s.attach(name, &volume, "a1").await?;
        s.resize(name, "2Gi").await?;
        s.until(CLAIM, name, |claim| claim["status"]["capacity"]["storage"] == "2Gi").await?;
    }
    Ok(())
}

pub async fn secrets(s: &Stage<'_>) -> Result<()> {
    let kinds = "provisioner controller-publish node-stage node-publish controller-expand \
        node-expand controller-modify";
    let mut each = json!({});
    for kind in kinds.split(' ') {
        s.create(s.secret(&format!("each-{kind}"), &[("for", kind)])).await?;
        each[format!("csi.storage.k8s.io/{kind}-secret-name")] =
            json!(format!("${{pvc.name}}-{kind}"));
        each[format!("csi.storage.k8s.io/{kind}-secret-namespace")] = json!("${pvc.namespace}");
    }
    let fallback = json!({
        "csi.storage.k8s.io/secret-name": "${pvc.annotations['team']}",
        "csi.storage.k8s.io/secret-namespace": s.namespace,
        "csi.storage.k8s.io/node-stage-secret-name": "${pv.name}",
        "csi.storage.k8s.io/node-stage-secret-namespace": "${pv.name}",
    });
    let old = json!({
        "csiProvisionerSecretName": "shared",
        "csiProvisionerSecretNamespace": s.namespace,
        "csiControllerPublishSecretName": "shared",
        "csiControllerPublishSecretNamespace": s.namespace,
    });
    s.create(s.secret("shared", &[("user", "someone"), ("key", "anything")])).await?;
    s.create(s.attributes_class("gold", json!({"tier": "gold"}))).await?;
    for (name, parameters) in [("each", each), ("fallback", fallback), ("old", old)] {
        s.create(s.class(name).with(json!({"parameters": parameters}))).await?;
        let team = json!({"metadata": {"annotations": {"team": "shared"}}});
        let volume = s.provision(s.claim(name, name, "1Gi").with(team)).await?;
        s.attach(name, &volume, "a1").await?;
        s.resize(name, "2Gi").await?;
        s.until(CLAIM, name, |claim| claim["status"]["capacity"]["storage"] == "2Gi").await?;
        super::volumes::move_to(s, name, "gold").await?;
    }
    Ok(())
}

fn from_snapshot(name: &str) -> Value {
    json!({"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT.kind, "name": name})
}

pub async fn sources(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    s.create(s.class("other")).await?;
    s.provision(s.claim("source", "any", "1Gi")).await?;
    let clone = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": "source"}}});
    s.provision(s.claim("clone", "other", "2Gi").with(clone)).await?;

    s.driver.add_snapshot("snap-1", GIB).await?;
    s.add_snapshot("nightly", "snap-1", "1Gi").await?;
    let restore = json!({"spec": {"dataSource": from_snapshot("nightly")}});
    s.provision(s.claim("restored", "any", "1Gi").with(restore.clone())).await?;
    s.checkpoint("after one restore").await?;

    let consent = json!({
        "metadata": {"annotations": {"snapshot.storage.kubernetes.io/allow-volume-mode-change": "true"}},
        "spec": {"sourceVolumeMode": "Filesystem"},
    });
    s.patch(SNAPSHOT_CONTENT, "nightly", consent).await?;
    let block = restore.with(json!({"spec": {"volumeMode": "Block"}}));
    s.provision(s.claim("converted", "any", "1Gi").with(block)).await?;

    let populator = json!({"apiGroup": "example.com", "kind": "Image", "name": "base"});
    s.create(
        s.claim("populated", "any", "1Gi").with(json!({"spec": {"dataSourceRef": populator}})),
    )
    .await?;
    s.event("populated", "Provisioning").await.map(drop)
}

pub async fn foreign_sources(s: &Stage<'_>) -> Result<()> {
    s.create(s.class("any")).await?;
    let away = s.add_namespace("away").await?;
    s.in_namespace(&away).create(s.claim("source", "any", "1Gi")).await?;
    s.in_namespace(&away).bound("source").await?;
    s.in_namespace(&away).create(s.reference_grant("claims", &s.namespace, CLAIM)).await?;
    let source = json!({"kind": CLAIM.kind, "name": "source", "namespace": away});
    let claim = s.claim("clone", "any", "1Gi").with(json!({"spec": {"dataSourceRef": source}}));
    let clone = s.provision(claim).await?;
    let made = s.driver.volume(clone.name()).await?.context("the driver lacks the clone")?;
    ensure!(made.source.is_some(), "the clone has no source");
    Ok(())
}

/// Claims that neither implementation may make a volume for.
pub async fn refusals(s: &Stage<'_>) -> Result<()> {
    let classes = [
        ("reserved", json!({"csi.storage.k8s.io/unknown": "x"})),
        ("half-pair", json!({"csi.storage.k8s.io/provisioner-secret-name": "x"})),
        ("two-fstypes", json!({"csi.storage.k8s.io/fstype": "xfs", "fstype": "ext4"})),
    ];
    for (name, parameters) in classes {
        s.create(s.class(name).with(json!({"parameters": parameters}))).await?;
        s.create(s.claim(name, name, "1Gi")).await?;
        s.event(name, "ProvisioningFailed").await?;
    }
    s.create(s.class("any")).await?;
    s.driver.add_snapshot("snap-1", 2 * GIB).await?;
    s.add_snapshot("large", "snap-1", "2Gi").await?;
    let specs = [
        ("selector", json!({"selector": {"matchLabels": {"a": "b"}}})),
        ("too-small", json!({"dataSource": from_snapshot("large")})),
        ("too-large", json!({"resources": {"requests": {"storage": "1Ti"}}})),
    ];
    for (name, spec) in specs {
        s.create(s.claim(name, "any", "1Gi").with(json!({"spec": spec}))).await?;
        s.event(name, "ProvisioningFailed").await?;
    }
    Ok(())
}

/// Every row of the table of requisite and preferred topologies that one setting of flags reaches.
pub async fn topology(s: &Stage<'_>) -> Result<()> {
    let allowed = json!({"allowedTopologies": [
        {"matchLabelExpressions": [{"key": s.topology_key, "values": ["c", "b"]}]},
    ]});
    for (limit, fields) in [("any", json!({})), ("some", allowed)] {
        s.create(s.class(limit).with(fields.clone())).await?;
        for claim in ["data-web-0", "data-web-1", "logs-web-1", "data-web-4294967295", "x-y"] {
            s.provision(s.claim(&format!("{limit}-{claim}"), limit, "1Gi")).await?;
        }
        let late = format!("late-{limit}");
        s.create(s.late_class(&late).with(fields)).await?;
        for node in ["b2", "c1"] {
            let annotations = json!({"volume.kubernetes.io/selected-node": s.name(node)});
            let claim = s.claim(&format!("{late}-{node}"), &late, "1Gi");
            s.provision(claim.with(json!({"metadata": {"annotations": annotations}}))).await?;
        }
    }
    let annotations = json!({"volume.kubernetes.io/selected-node": s.name("a1")});
    let claim = s.claim("rescheduled", "late-any", "1Ti");
    s.create(claim.with(json!({"metadata": {"annotations": annotations}}))).await?;
    let handed_back =
        |claim: &Value| claim.annotation("volume.kubernetes.io/selected-node").is_none();
    s.until(CLAIM, "rescheduled", handed_back).await.map(drop)
}
