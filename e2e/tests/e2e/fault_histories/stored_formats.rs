//! What release 2d0119a stored opens whole and settles.
//!
//! `samples/` has what that release wrote in the cluster of [`Scene::new`], after one publish and
//! during four creates. The fields that kube-apiserver assigns were taken out, and `${bed}`, `${now}`
//! and `${uid:CLAIM}` stand for what differs between runs.
//! The samples never change: a later format gets files of its own.

use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;
use k8s_openapi::jiff::Timestamp;

const JOURNALS: &str = include_str!("../../samples/2d0119a/journals.json");
const ATTACHMENTS: &str = include_str!("../../samples/2d0119a/attachments.json");
const HELD_LEASES: &str = include_str!("../../samples/2d0119a/leases-held.json");
const FREED_LEASES: &str = include_str!("../../samples/2d0119a/leases-freed-unclean.json");

/// The cluster around the samples.
struct Scene<'a> {
    bed: &'a Bed,
    driver: RunningDriver,
    claims: Vec<Value>,
}

impl<'a> Scene<'a> {
    async fn new(bed: &'a Bed) -> Result<Self> {
        let driver = bed.driver().await?;
        bed.add_node("n1", "a").await?;
        bed.add_node("n2", "b").await?;
        bed.create(bed.secret("login", &[("key", "value")])).await?;
        driver.add_snapshot("snap-1", GIB).await?;
        bed.add_snapshot("backup", "snap-1", "1Gi").await?;
        bed.create(bed.late_class("plain")).await?;
        bed.create(bed.late_class("rich").with(json!({
            "reclaimPolicy": "Retain",
            "mountOptions": ["noatime"],
            "parameters": {
                "tier": "gold",
                "csi.storage.k8s.io/fstype": "xfs",
                "csi.storage.k8s.io/provisioner-secret-name": "login",
                "csi.storage.k8s.io/provisioner-secret-namespace": bed.namespace,
                "csi.storage.k8s.io/node-stage-secret-name": "login",
                "csi.storage.k8s.io/node-stage-secret-namespace": bed.namespace,
            },
        })))
        .await?;

        let disk = driver.add_volume(&bed.name("disk"), GIB, bed.zone("a")).await?;
        let secret = json!({"name": "login", "namespace": bed.namespace});
        let secret = json!({"spec": {"csi": {"controllerPublishSecretRef": secret}}});
        bed.create(bed.volume("disk", &disk.id, "1Gi").with(secret)).await?;

        let backup =
            json!({"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT.kind, "name": "backup"});
        let mut claims = Vec::new();
        for (name, class, node, spec) in [
            ("waiting", "rich", "n2", json!({})),
            ("restored", "plain", "n1", json!({"dataSource": backup})),
            ("deleted", "plain", "n1", json!({})),
            ("discarded", "plain", "n1", json!({})),
        ] {
            let node = json!({"volume.kubernetes.io/selected-node": bed.name(node)});
            let patch = json!({"metadata": {"annotations": node}, "spec": spec});
            claims.push(bed.create(bed.claim(name, class, "1Gi").with(patch)).await?);
        }
        Ok(Self { bed, driver, claims })
    }

    fn volume_name(&self, claim: &str) -> Result<String> {
        let claim = self.claims.iter().find(|it| it.name() == claim).context("no such claim")?;
        Ok(format!("pvc-{}", claim.uid()))
    }

    /// Creates the objects of a sample file, under this bed's names.
    async fn load(&self, sample: &str) -> Result<()> {
        let mut text = sample.replace("${bed}", &self.bed.namespace);
        text = text.replace("${now}", &format!("{:.6}", Timestamp::now()));
        for claim in &self.claims {
            text = text.replace(&format!("${{uid:{}}}", claim.name()), claim.uid());
        }
        self.bed.create_all(serde_json::from_str::<Vec<Value>>(&text)?).await
    }
}

async fn settles_after(bed: &Bed, leases: &str) -> Result<()> {
    let scene = Scene::new(bed).await?;
    let driver = &scene.driver;
    // The sample's `discard` is the handle of the first of these.
    driver.add_volume(&scene.volume_name("discarded")?, GIB, bed.zone("a")).await?;
    let orphan = driver.add_volume(&scene.volume_name("deleted")?, GIB, bed.zone("a")).await?;
    for sample in [JOURNALS, ATTACHMENTS, leases] {
        scene.load(sample).await?;
    }
    assert_eq!(bed.journaled().await?.len(), scene.claims.len());
    // Only the annotation can now tell what to unpublish, and only the entry what "deleted" asked for.
    bed.delete(ATTACHMENT, &bed.name("disk")).await?;
    bed.delete(CSI_NODE, "n1").await?;
    let mut reborn = bed.csi_node("n1");
    reborn["spec"]["drivers"][0]["nodeID"] = "new-id".into();
    bed.create(reborn).await?;
    bed.delete(CLAIM, "deleted").await?;
    bed.gone(CLAIM, "deleted").await?;
    let chandler = bed.chandler().args(SHORT_LEASE).args(["--timeout=3s"]).start().await?;
    bed.led_by(&chandler).await?;

    let pv = bed.bound("waiting").await?;
    let made = driver.volume(pv.name()).await?.context("the PV has no volume")?;
    assert_eq!((made.segment, &*made.parameters["tier"]), (bed.zone("b"), "gold"));
    assert_eq!(pv["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    assert_eq!(pv["spec"]["mountOptions"], json!(["noatime"]));
    assert_eq!(pv["spec"]["csi"]["fsType"], "xfs");
    assert_eq!(pv["spec"]["csi"]["nodeStageSecretRef"]["name"], "login");
    let restored = driver.volume(bed.bound("restored").await?.name()).await?;
    assert!(restored.is_some_and(|volume| volume.source.is_some()));
    assert!(driver.volume(bed.bound("discarded").await?.name()).await?.is_some());

    // The entry does not say which cluster wrote it, so its volume may be in use elsewhere.
    wait("the journal to empty", async || Ok(bed.list(JOURNAL).await?.is_empty())).await?;
    let pv = bed.get(VOLUME, &orphan.name).await?;
    assert_eq!(pv["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    bed.until(VOLUME, &orphan.name, |pv| pv["status"]["phase"] == "Released").await?;
    assert_eq!(driver.volume(&orphan.name).await?, Some(orphan));

    bed.gone(ATTACHMENT, &bed.name("disk")).await?;
    let calls = driver.calls_of(Method::ControllerUnpublishVolume).await?;
    let recorded =
        json!({"volume_id": "vol-1", "node_id": bed.name("n1"), "secrets": {"key": "value"}});
    assert!(calls.iter().any(|call| call.request == recorded), "{calls:?}");
    assert_eq!(chandler_e2e::histories::volumes_without_pv(driver, &[bed]).await?, [""; 0]);
    Ok(())
}

#[test]
fn what_the_last_release_left_when_it_was_killed_settles() -> Result<()> {
    Bed::test(async |bed| settles_after(bed, HELD_LEASES).await)
}

#[test]
fn what_the_last_release_left_when_it_was_stopped_settles() -> Result<()> {
    Bed::test(async |bed| settles_after(bed, FREED_LEASES).await)
}
