//! Every backend volume ends with a PV or is deleted.

use chandler_e2e::prelude::*;
use futures::future::try_join_all;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// A driver, and a Chandler that retries quickly.
pub struct Scene<'a> {
    pub bed: &'a Bed,
    pub driver: RunningDriver,
    pub chandler: Replica,
}

impl<'a> Scene<'a> {
    /// It has the class `fast` and the node `n1`.
    pub async fn new(bed: &'a Bed) -> Result<Self> {
        Self::launching(bed, bed.chandler()).await
    }

    pub async fn launching(bed: &'a Bed, launch: Launch<'_>) -> Result<Self> {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let driver = bed.driver().await?;
        let retries = ["--retry-interval-start=100ms", "--retry-interval-max=1s", "--timeout=2s"];
        Ok(Self { bed, driver, chandler: launch.args(retries).start().await? })
    }

    /// Submits a claim whose volume the driver makes while it holds back every reply.
    pub async fn create_unanswered(&self, claim: Value) -> Result<String> {
        self.driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        let name = format!("pvc-{}", self.bed.create(claim).await?.uid());
        wait("the volume", async || Ok(self.driver.volume(&name).await?.is_some())).await?;
        Ok(name)
    }

    /// Leaves an open entry and a volume, with Chandler dead and the claim gone.
    pub async fn orphan(&self, class: &str) -> Result<String> {
        let volume = self.create_unanswered(self.bed.claim("orphan", class, "1Gi")).await?;
        self.chandler.kill();
        self.delete_claim("orphan").await?;
        self.driver.clear_all().await?;
        Ok(volume)
    }

    /// Makes the one entry of the journal two hours old. Chandler must be dead.
    pub async fn age_journal(&self) -> Result<()> {
        let journal = self.bed.list(JOURNAL).await?.remove(0);
        let mut entries = journal["spec"]["entries"].clone();
        assert!(entries[0]["opened"].is_string());
        entries[0]["opened"] =
            format!("{:.0}", Timestamp::now() - SignedDuration::from_hours(2)).into();
        let aged = json!({"spec": {"entries": entries}});
        self.bed.patch(JOURNAL, journal.name(), aged).await.map(drop)
    }

    pub async fn delete_claim(&self, name: &str) -> Result<()> {
        self.bed.delete(CLAIM, name).await?;
        self.bed.gone(CLAIM, name).await
    }

    /// Waits until the journal is empty, and the backend and the PVs have exactly these names.
    pub async fn rests_with(&self, expected: &[&str]) -> Result<()> {
        eventually("everything to settle", async || {
            let journaled = self.bed.journaled().await?;
            ensure!(journaled.is_empty(), "the journal has {journaled:?}");
            let pvs = self.bed.list(VOLUME).await?;
            let pvs = Vec::from_iter(pvs.iter().map(Object::name));
            let volumes = self.driver.volumes().await?;
            let volumes = Vec::from_iter(volumes.iter().map(|volume| volume.name.as_str()));
            ensure!(pvs == expected && volumes == expected, "PVs {pvs:?}, volumes {volumes:?}");
            Ok(())
        })
        .await
    }

    /// Waits for a VolumeOperation of this type and reason. Chandler must serve the API.
    pub async fn operation(&self, kind: &str, reason: &str) -> Result<Value> {
        self.bed.register_api(self.chandler.secure_port).await?;
        eventually(&format!("a {kind} that says {reason}"), async || {
            let rows = self.bed.rows("volumeoperations").await?;
            let is_it =
                |row: &&Value| row["spec"]["type"] == kind && row["status"]["reason"] == reason;
            rows.iter().find(is_it).cloned().with_context(|| format!("the rows are {rows:?}"))
        })
        .await
    }

    async fn assert_one_request(&self) -> Result<()> {
        let calls = self.driver.calls_of(Method::CreateVolume).await?;
        assert!(calls.len() > 1, "the request was not replayed");
        calls.iter().for_each(|call| assert_eq!(call.request, calls[0].request));
        Ok(())
    }
}

fn secret_class(bed: &Bed) -> Value {
    bed.class("secret").with(json!({"parameters": {
        "csi.storage.k8s.io/provisioner-secret-name": "credentials",
        "csi.storage.k8s.io/provisioner-secret-namespace": bed.namespace,
    }}))
}

#[test]
fn a_claim_deleted_while_we_are_dead_leaves_no_volume_even_without_its_class() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let volume = scene.orphan("fast").await?;
        assert_eq!(bed.journaled().await?, [volume]);
        bed.delete(CLASS, "fast").await?;
        bed.add_node("n2", "b").await?;
        scene.chandler.restart().await?;
        scene.rests_with(&[]).await?;
        scene.assert_one_request().await
    })
}

#[test]
fn no_create_starts_until_its_entry_is_stored() -> Result<()> {
    let options = ClusterOptions::default();
    Bed::private(options, async |bed| {
        let scene = Scene::new(bed).await?;
        scene.chandler.ready().await?;
        // A validation that nothing passes makes kube-apiserver refuse every journal object.
        let name = "provisionjournals.chandler.dev";
        let definition = bed.get(CRD, name).await?;
        let mut versions = definition["spec"]["versions"].clone();
        versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["maxProperties"] = 0.into();
        bed.patch(CRD, name, json!({"spec": {"versions": versions}})).await?;
        let probe =
            JOURNAL.named("probe").with(json!({"spec": {"formatVersion": 1, "driver": "x"}}));
        let dry_run = format!("{}?dryRun=All", bed.path(JOURNAL));
        let post = async || bed.request(http::Method::POST, &dry_run, Some(probe.clone())).await;
        wait("the validation", async || Ok(post().await.is_err())).await?;

        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.event_saying("data", "ProvisioningFailed", "provisionjournals").await?;
        assert!(scene.driver.calls_of(Method::CreateVolume).await?.is_empty());
        bed.patch(CRD, name, json!({"spec": definition["spec"]})).await?;
        scene.rests_with(&[bed.bound("data").await?.name()]).await
    })
}

#[test]
fn claims_deleted_in_mid_create_leave_nothing_when_calls_time_out_yet_complete() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        scene.chandler.ready().await?;
        let slow = Fault::on(Method::CreateVolume).delay_up_to(Duration::from_secs(3));
        scene.driver.inject(slow).await?;
        let (bed, mut rng) = (&*bed, fastrand::Rng::with_seed(1));
        let lives = (0..60).map(|n| (format!("claim-{n}"), Duration::from_millis(rng.u64(..2000))));
        try_join_all(lives.map(async |(name, life)| {
            bed.create(bed.claim(&name, "fast", "1Mi")).await?;
            tokio::time::sleep(life).await;
            bed.delete(CLAIM, &name).await
        }))
        .await?;
        wait("the claims to go", async || Ok(bed.list(CLAIM).await?.is_empty())).await?;
        scene.rests_with(&[]).await?;
        assert!(!scene.driver.calls_of(Method::DeleteVolume).await?.is_empty());
        Ok(())
    })
}

#[test]
fn an_open_entry_holds_its_snapshot_until_the_volume_is_settled() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        scene.driver.add_snapshot("snap-1", GIB).await?;
        bed.add_snapshot("backup", "snap-1", "1Gi").await?;
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "backup"});
        let claim = bed.claim("data", "fast", "1Gi").with(json!({"spec": {"dataSource": source}}));
        scene.create_unanswered(claim).await?;
        scene.delete_claim("data").await?;
        bed.delete(SNAPSHOT, "backup").await?;
        scene.chandler.restart().await?;
        scene.chandler.ready().await?;
        scene.operation("Cleanup", "SourceInUse").await?;
        assert!(bed.find(SNAPSHOT, "backup").await?.is_some());

        scene.driver.clear_all().await?;
        scene.rests_with(&[]).await?;
        bed.gone(SNAPSHOT, "backup").await?;
        scene.assert_one_request().await
    })
}

#[test]
fn a_final_error_ends_an_entry_only_if_no_attempt_was_uncertain() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        let (driver, create) = (&scene.driver, || Fault::on(Method::CreateVolume));
        driver.inject(create().fail(Code::NotFound, "no such source")).await?;
        bed.create(bed.claim("certain", "fast", "1Gi")).await?;
        bed.event("certain", "ProvisioningFailed").await?;
        scene.delete_claim("certain").await?;
        scene.rests_with(&[]).await?;

        driver.clear_all().await?;
        driver.inject(create().lose_reply(Code::Unavailable).times(1)).await?;
        driver.inject(create().fail(Code::NotFound, "no such source")).await?;
        let volume =
            format!("pvc-{}", bed.create(bed.claim("doubtful", "fast", "1Gi")).await?.uid());
        bed.event_saying("doubtful", "ProvisioningFailed", "NotFound").await?;
        scene.delete_claim("doubtful").await?;
        assert_eq!(scene.operation("Cleanup", "DriverError").await?["spec"]["volumeName"], volume);
        assert_eq!(bed.journaled().await?, [volume]);
        driver.clear_all().await?;
        scene.rests_with(&[]).await
    })
}

#[test]
fn a_claim_bound_elsewhere_in_mid_create_leaves_no_volume() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        scene.create_unanswered(bed.claim("data", "fast", "1Gi")).await?;
        let existing = scene.driver.add_volume(&bed.name("disk"), GIB, bed.zone("a")).await?;
        let class = json!({"spec": {"storageClassName": bed.name("fast")}});
        bed.create(bed.volume("disk", &existing.id, "1Gi").with(class)).await?;
        assert_eq!(bed.bound("data").await?.name(), existing.name);
        scene.driver.clear_all().await?;
        scene.rests_with(&[&existing.name]).await
    })
}

fn on_node(bed: &Bed, node: &str) -> Value {
    json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": bed.name(node)}}})
}

/// Leaves a volume in zone `a` unanswered, and adds the node `n2` in zone `b`.
async fn unanswered_on_n1(scene: &Scene<'_>) -> Result<String> {
    let bed = scene.bed;
    bed.add_node("n2", "b").await?;
    bed.create(bed.late_class("late")).await?;
    let claim = bed.claim("data", "late", "1Gi").with(on_node(bed, "n1"));
    let volume = scene.create_unanswered(claim).await?;
    Ok(volume)
}

#[test]
fn a_claim_rescheduled_in_mid_create_gets_a_new_volume_and_leaves_no_old_one() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().args(["--strict-topology"])).await?;
        scene.chandler.ready().await?;
        let volume = unanswered_on_n1(&scene).await?;
        bed.patch(CLAIM, "data", on_node(bed, "n2")).await?;
        // The old request is given up, and the new one then runs into its volume.
        bed.event_saying("data", "PossibleLeak", &bed.name("n1")).await?;
        scene.driver.clear_all().await?;

        let pv = bed.bound("data").await?;
        scene.rests_with(&[&volume]).await?;
        let made = scene.driver.volume(&volume).await?.context("the volume is gone")?;
        assert_eq!(pv["spec"]["csi"]["volumeHandle"], made.id);
        assert_eq!(made.segment, bed.zone("b"));
        Ok(())
    })
}

#[test]
fn a_claim_rescheduled_while_we_are_dead_gets_the_volume_that_it_may_have_used() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().args(["--strict-topology"])).await?;
        let volume = unanswered_on_n1(&scene).await?;
        scene.chandler.kill();
        bed.patch(CLAIM, "data", on_node(bed, "n2")).await?;
        scene.driver.clear_all().await?;
        scene.chandler.restart().await?;

        bed.bound("data").await?;
        scene.rests_with(&[&volume]).await?;
        assert!(scene.driver.calls_of(Method::DeleteVolume).await?.is_empty());
        bed.event_saying("data", "VolumeUnreachable", &bed.name("n2")).await.map(drop)
    })
}

#[test]
fn a_volume_whose_pv_cannot_be_saved_survives_a_restart() -> Result<()> {
    Bed::test(async |bed| {
        let rights = Rights::documented().without_verb("persistentvolumes", "create");
        let scene = Scene::launching(bed, bed.chandler().rights(rights)).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.event_saying("data", "ProvisioningFailed", "create persistentvolumes").await?;
        scene.chandler.kill();
        scene.delete_claim("data").await?;
        assert_eq!(scene.driver.volumes().await?.len(), 1);
        bed.account(&scene.chandler.hostname, &Rights::documented()).await?;
        scene.chandler.restart().await?;
        scene.rests_with(&[]).await
    })
}

#[test]
fn watches_that_lag_behind_a_whole_life_cycle_leave_no_volume() -> Result<()> {
    Bed::test(async |bed| {
        let proxy = bed.proxy().await?;
        let scene = Scene::launching(bed, bed.chandler().through(&proxy)).await?;
        bed.create(bed.claim("early", "fast", "1Gi")).await?;
        let early = bed.bound("early").await?;
        scene.create_unanswered(bed.claim("late", "fast", "1Gi")).await?;
        proxy.stall();
        scene.driver.clear_all().await?;
        for name in ["early", "late"] {
            scene.delete_claim(name).await?;
        }
        bed.until(VOLUME, early.name(), |pv| pv["status"]["phase"] == "Released").await?;
        proxy.resume();
        scene.rests_with(&[]).await
    })
}

#[test]
fn a_secret_is_journaled_by_name_read_afresh_and_shown_nowhere() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api().args(["-v=9"])).await?;
        bed.register_api(scene.chandler.secure_port).await?;
        bed.create(bed.secret("credentials", &[("password", "marker-one")])).await?;
        bed.create(secret_class(bed)).await?;
        let echo = Fault::on(Method::CreateVolume).fail(Code::Unavailable, "bad login marker-one");
        scene.driver.inject(echo).await?;
        bed.create(bed.claim("data", "secret", "1Gi")).await?;
        bed.event_saying("data", "ProvisioningFailed", "bad login ***").await?;
        let mut shown =
            json!([bed.list(JOURNAL).await?, bed.rows("provisions").await?]).to_string();
        assert!(shown.contains("credentials") && shown.contains("bad login"), "{shown}");

        scene.driver.clear_all().await?;
        bed.bound("data").await?;
        bed.delete(CLASS, "secret").await?;
        bed.patch(SECRET, "credentials", json!({"stringData": {"password": "marker-two"}})).await?;
        scene.delete_claim("data").await?;
        scene.rests_with(&[]).await?;
        let deletes = scene.driver.calls_of(Method::DeleteVolume).await?;
        assert_eq!(deletes[0].request["secrets"], json!({"password": "marker-two"}));

        shown += &json!(bed.list(EVENT).await?).to_string();
        shown += &(scene.chandler.log() + &scene.chandler.metrics().await?.text);
        assert!(!shown.contains("marker-") && !shown.contains("bWFya2Vy"), "{shown}");
        Ok(())
    })
}

#[test]
fn an_entry_whose_secret_is_gone_stays_visible_until_it_is_restored_or_abandoned() -> Result<()> {
    for abandoned in [false, true] {
        Bed::test(async |bed| {
            let scene = Scene::launching(bed, bed.chandler().api()).await?;
            let secret = bed.secret("credentials", &[("password", "x")]);
            bed.create(secret.clone()).await?;
            bed.create(secret_class(bed)).await?;
            let volume = scene.orphan("secret").await?;
            bed.delete(SECRET, "credentials").await?;
            scene.chandler.restart().await?;
            assert_eq!(
                scene.operation("Cleanup", "SecretMissing").await?["spec"]["volumeName"],
                volume
            );
            wait("the metric", async || {
                Ok(scene.chandler.metrics().await?.sum("chandler_journal_entries", &[]) == 1.)
            })
            .await?;
            if !abandoned {
                bed.create(secret).await?;
                return scene.rests_with(&[]).await;
            }
            let note = json!({"metadata": {"annotations": {"chandler.dev/abandon": volume}}});
            bed.patch(JOURNAL, bed.list(JOURNAL).await?[0].name(), note).await?;
            wait("the entry to go", async || Ok(bed.journaled().await?.is_empty())).await?;
            assert!(scene.driver.volume(&volume).await?.is_some());
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_journal_of_a_later_version_or_another_driver_is_left_alone() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::launching(bed, bed.chandler().api()).await?;
        let volume = scene.orphan("fast").await?;
        let ours = bed.list(JOURNAL).await?.remove(0);
        let later = bed.patch(JOURNAL, ours.name(), json!({"spec": {"formatVersion": 99}})).await?;
        let copy =
            json!({"metadata": {"labels": ours["metadata"]["labels"]}, "spec": ours["spec"]});
        let foreign =
            JOURNAL.named("foreign").with(copy).with(json!({"spec": {"driver": "other"}}));
        let foreign = bed.create(foreign).await?;
        scene.chandler.restart().await?;

        scene.operation("Cleanup", "UnreadableJournal").await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.bound("data").await?;
        for journal in [later, foreign] {
            assert_eq!(bed.get(JOURNAL, journal.name()).await?, journal);
        }
        assert_eq!(bed.find(VOLUME, &volume).await?, None);
        assert!(scene.driver.volume(&volume).await?.is_some());
        Ok(())
    })
}

#[test]
fn without_the_right_to_the_journal_chandler_works_and_says_so() -> Result<()> {
    Bed::test(async |bed| {
        let rights = Rights::documented().without("provisionjournals");
        let scene = Scene::launching(bed, bed.chandler().rights(rights)).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.bound("data").await?;
        scene.chandler.logged("provisionjournals").await?;
        wait("the metric", async || {
            Ok(scene.chandler.metrics().await?.values("chandler_journal_available", &[]) == [0.])
        })
        .await?;
        // What is in memory still counts.
        scene.create_unanswered(bed.claim("doubtful", "fast", "1Gi")).await?;
        for name in ["data", "doubtful"] {
            scene.delete_claim(name).await?;
        }
        scene.driver.clear_all().await?;
        scene.rests_with(&[]).await
    })
}
