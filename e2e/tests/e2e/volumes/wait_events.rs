//! A claim's events say why it waits, to a tenant who can read nothing else.

use chandler_crds::Reason;
use chandler_e2e::burst::PUBLISH;
use chandler_e2e::prelude::*;
use futures::future::try_join_all;

use super::rig::*;

/// Longer than a new reason takes to become an event.
const PAST_PATIENCE: Duration = Duration::from_secs(7);

fn is_about_a_wait(event: &Value) -> bool {
    Reason::ALL.iter().any(|reason| event["reason"] == reason.as_str())
}

async fn waits_of(bed: &Bed, claim: &str) -> Result<Vec<Value>> {
    Ok(bed.events(claim).await?.into_iter().filter(is_about_a_wait).collect())
}

/// Waits for the event of a reason, and checks that it ends in the advice.
async fn told(bed: &Bed, claim: &str, reason: Reason, text: &str) -> Result<Value> {
    let event = bed.event_saying(claim, reason.as_str(), text).await?;
    ensure!(event.text("/message").ends_with(&format!(". {}", reason.advice())), "{event}");
    Ok(event)
}

/// Checks that no event about a wait is added to the claim, or rewritten.
async fn stay_as_they_are(bed: &Bed, claim: &str, events: &[Value]) -> Result<()> {
    let is_so = async || Ok(waits_of(bed, claim).await? == events);
    stays(PAST_PATIENCE, "the events are as they were", is_so).await
}

/// What `kubectl describe pvc` prints for a user who has `view` in the namespace.
async fn described(bed: &Bed, claim: &str) -> Result<String> {
    let binding = ROLE_BINDING.named("viewer").with(json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "User", "name": "viewer"}],
    }));
    bed.apply(binding).await?;
    eventually("the role", async || bed.kubectl(["describe", "pvc", claim, "--as=viewer"]).await)
        .await
}

fn lack_of_room_is_told_once(has_api: bool) -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.csi_driver()).await?;
        bed.create(bed.late_class("late")).await?;
        let flags = [PUBLISH[0], PUBLISH[1], "--capacity-poll-interval=500ms"];
        let launch = match has_api {
            true => bed.chandler().api(),
            false => bed.chandler().rights(Rights::stock(&Sidecar::ALL)),
        };
        let rig = Rig::start(bed, launch.args(flags), |_| {}).await?;
        bed.published(1).await?;
        bed.create(bed.claim("data", "late", "2Ti")).await?;
        bed.create(bed.pod("web", &["data"])).await?;

        let event = told(bed, "data", Reason::NoCapacity, "100Gi").await?;
        let message = event.text("/message");
        assert!(message.contains("2Ti") && event["type"] == "Warning", "{event}");
        let description = described(bed, "data").await?;
        assert_eq!(description.matches(message).count(), 1, "{description}");
        if has_api {
            bed.register_api(rig.chandler.secure_port).await?;
            let rows = eventually("the rows", async || bed.rows("provisions").await).await?;
            assert_fields(&rows[0]["status"], json!({"reason": "NoCapacity", "message": message}));
        }

        let before = waits_of(bed, "data").await?;
        rig.driver.set_pool(Pool::new(bed.zone("a"), 300 * GIB)).await?;
        wait("the new figure", async || {
            Ok(bed.list(CAPACITY).await?.iter().any(|object| object["capacity"] == "300Gi"))
        })
        .await?;
        stay_as_they_are(bed, "data", &before).await?;

        rig.driver.set_pool(Pool::new(bed.zone("a"), 4096 * GIB)).await?;
        let volume = bed.bound("data").await?;
        let done = bed.event_saying("data", "ProvisioningSucceeded", "s waiting for room").await?;
        let start = format!("Provisioned volume {} after 1 try and ", volume.name());
        assert!(done.text("/message").starts_with(&start), "{done}");
        Ok(())
    })
}

#[test]
fn describe_has_the_figures_under_the_stock_rights_and_they_are_not_rewritten() -> Result<()> {
    lack_of_room_is_told_once(false)
}

#[test]
fn with_the_api_on_the_event_is_the_rows_message() -> Result<()> {
    lack_of_room_is_told_once(true)
}

#[test]
fn a_new_reason_gets_its_event_and_the_end_counts_the_tries() -> Result<()> {
    Rig::test(&[], async |rig| {
        let fault = Fault::on(Method::CreateVolume).fail(Code::Internal, "disk on fire");
        rig.driver.inject(fault).await?;
        rig.create(rig.claim("data", "later", "1Gi")).await?;
        told(rig, "data", Reason::ClassMissing, &rig.name("later")).await?;
        rig.create(rig.class("later")).await?;
        told(rig, "data", Reason::DriverError, "disk on fire").await?;
        rig.driver.clear_all().await?;

        rig.bound("data").await?;
        let tries = format!(" after {} tries and ", rig.count(Method::CreateVolume).await?);
        let done = rig.event("data", "ProvisioningSucceeded").await?;
        for text in [&tries, "s blocked", "s between tries"] {
            assert!(done.text("/message").contains(text), "{text:?} is not in {done}");
        }
        Ok(())
    })
}

#[test]
fn one_event_outlasts_its_time_to_live_its_deletion_and_a_restart() -> Result<()> {
    let api_server_args = vec!["--event-ttl=20s".to_owned()];
    Bed::private(ClusterOptions { api_server_args, ..Default::default() }, async |bed| {
        let mut rig = Rig::start(bed, launch(bed, &["--event-refresh=3s"]), |_| {}).await?;
        bed.create(bed.claim("data", "absent", "1Gi")).await?;
        let first = told(bed, "data", Reason::ClassMissing, "").await?;
        let about = json!({"involvedObject": {"namespace": bed.namespace}});
        bed.create(EVENT.named("younger").with(about)).await?;
        bed.gone(EVENT, "younger").await?;
        let renewed = bed.get(EVENT, first.name()).await?;
        assert_eq!(renewed.uid(), first.uid());
        assert!(renewed.text("/lastTimestamp") > first.text("/lastTimestamp"), "{renewed}");

        bed.delete(EVENT, first.name()).await?;
        let second = told(bed, "data", Reason::ClassMissing, "").await?;
        assert_ne!(second.uid(), first.uid());

        rig.relaunch(&[]).await?;
        wait("the next leader to renew it", async || {
            let requests = bed.cluster.requests(&rig.chandler.user)?;
            Ok(requests.iter().any(|it| it.verb == "patch" && it.name == first.name()))
        })
        .await?;
        let events = waits_of(bed, "data").await?;
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.name())), [first.name()]);
        Ok(())
    })
}

#[test]
fn an_attach_that_keeps_failing_is_one_event_on_the_claim() -> Result<()> {
    Rig::test(&[], async |rig| {
        let publish = Method::ControllerPublishVolume;
        rig.driver.inject(Fault::on(publish).fail(Code::Internal, "no free slot")).await?;
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        rig.create(rig.attachment("va", volume.name(), "n1")).await?;

        let event = told(rig, "data", Reason::DriverError, "no free slot").await?;
        let start = format!("The attach to node {} has not finished. The driver", rig.name("n1"));
        assert!(event.text("/message").starts_with(&start), "{event}");
        assert!(event.text("/source/component").starts_with("external-attacher "), "{event}");
        assert!(described(rig, "data").await?.contains(event.text("/message")));
        let calls = rig.count(publish).await?;
        stay_as_they_are(rig, "data", &[event]).await?;
        assert!(rig.count(publish).await? > calls);
        Ok(())
    })
}

#[test]
fn an_attacher_that_may_not_write_events_says_so_and_goes_on() -> Result<()> {
    Bed::test(async |bed| {
        let rig = Rig::start(bed, bed.sidecar(Sidecar::Attacher), |_| {}).await?;
        let fault = Fault::on(Method::ControllerPublishVolume).fail(Code::Internal, "no");
        rig.driver.inject(fault).await?;
        let owner = json!({"claimRef": {"namespace": bed.namespace, "name": "data"}});
        let volume = rig.add_static("disk", spec(owner)).await?;
        let attachment = bed.create(bed.attachment("va", volume.name(), "n1")).await?;
        wait("the refusal", async || Ok(rig.chandler.log().contains("an event was lost"))).await?;
        rig.driver.clear_all().await?;
        bed.until(ATTACHMENT, attachment.name(), is_attached).await.map(drop)
    })
}

#[test]
fn an_expansion_that_waits_for_a_pod_names_it() -> Result<()> {
    let offline = |driver: &mut DriverConfig| driver.offline_expansion = true;
    Rig::test_with(&NO_TIMERS, offline, async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        rig.create(rig.pod("app", &["data"])).await?;
        rig.attached(volume.name()).await?;
        rig.patch_status(POD, "app", json!({"status": {"phase": "Running"}})).await?;
        rig.resize("data", "2Gi").await?;
        let event = told(rig, "data", Reason::VolumeInUse, "pod app uses it").await?;
        assert!(event.text("/source/component").starts_with("external-resizer "), "{event}");
        Ok(())
    })
}

#[test]
fn a_burst_that_goes_well_causes_no_event_about_a_wait_however_long_its_queue() -> Result<()> {
    const CLAIMS: usize = 40;
    Rig::test(&["--worker-threads=1"], async |rig| {
        for method in [Method::CreateVolume, Method::ControllerPublishVolume] {
            rig.driver.inject(Fault::on(method).delay(Duration::from_millis(250))).await?;
        }
        let claim = |index| rig.claim(&format!("c{index}"), "plain", "1Mi");
        let volumes = try_join_all((0..CLAIMS).map(|index| rig.provision(claim(index)))).await?;
        try_join_all(volumes.iter().map(|volume| rig.attach(volume))).await?;
        let done = async || {
            let mut events = rig.list(EVENT).await?;
            events.retain(|event| event["reason"] == "ProvisioningSucceeded");
            anyhow::Ok(events)
        };
        wait("every claim's event", async || Ok(done().await?.len() == CLAIMS)).await?;
        // It writes what is still waiting before it ends.
        assert!(rig.chandler.stop().await?.success());

        assert!(done().await?.iter().any(|it| it.text("/message").contains("s in the queue")));
        let mut events = rig.list(EVENT).await?;
        events.retain(is_about_a_wait);
        assert_eq!(events, [] as [Value; 0]);
        Ok(())
    })
}
