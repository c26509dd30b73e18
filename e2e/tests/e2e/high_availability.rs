//! Leases, failover, shutdown, and the API while replicas come and go.

use std::time::SystemTime;

use chandler_e2e::pair::{Member, Pair, SHORT_LEASE, caller_of};
use chandler_e2e::prelude::*;
use chandler_e2e::rest::status_code;
use k8s_openapi::jiff::Timestamp;

/// A lease that cannot run out during a test: whoever takes over was handed the Lease.
const LONG_LEASE: [&str; 4] = [
    "--leader-election",
    "--leader-election-lease-duration=1h",
    "--leader-election-renew-deadline=50m",
    "--leader-election-retry-period=10m",
];

async fn prepare(bed: &Bed) -> Result<()> {
    bed.add_node("n1", "a").await?;
    bed.create(bed.class("fast")).await.map(drop)
}

async fn pair(bed: &Bed, launch: Launch<'_>) -> Result<Pair> {
    prepare(bed).await?;
    Pair::start(bed, launch).await
}

/// Provisions a claim, and returns the replica that made its volume.
async fn provision(bed: &Bed, driver: &RunningDriver, claim: &str) -> Result<String> {
    bed.create(bed.claim(claim, "fast", "1Gi")).await?;
    let volume = bed.bound(claim).await?;
    let calls = driver.calls_of(Method::CreateVolume).await?;
    let call = calls.into_iter().rfind(|call| call.volume == volume.name());
    Ok(call.context("no call made the volume")?.endpoint)
}

/// A Lease as a Go sidecar holds it.
fn foreign_lease(bed: &Bed, sidecar: Sidecar) -> Value {
    LEASE.named(&bed.lease_name(sidecar)).with(json!({"spec": {
        "holderIdentity": "go-sidecar",
        "leaseDurationSeconds": 3600,
        "renewTime": format!("{:.6}", Timestamp::now()),
    }}))
}

async fn free_lease(bed: &Bed, sidecar: Sidecar) -> Result<()> {
    let freed = json!({"spec": {"holderIdentity": "", "leaseDurationSeconds": 1}});
    bed.patch(LEASE, &bed.lease_name(sidecar), freed).await.map(drop)
}

#[test]
fn one_replica_makes_every_call_and_sigterm_hands_over_without_waiting() -> Result<()> {
    Bed::test(async |bed| {
        let launch = bed.chandler().rights(Rights::stock(&Sidecar::ALL)).args(LONG_LEASE);
        let pair = pair(bed, launch.args(["--leader-election-labels=team:storage"])).await?;
        let (leader, standby) = pair.roles(bed).await?;
        provision(bed, &pair.driver, "first").await?;
        bed.create(bed.pod("app", &["first"])).await?;
        bed.attached(bed.bound("first").await?.name()).await?;
        bed.resize("first", "2Gi").await?;
        bed.until(CLAIM, "first", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await?;
        for call in pair.driver.calls().await?.iter().filter(|call| caller_of(call).is_some()) {
            assert_eq!(call.endpoint, leader.hostname, "{:?}", call.method);
        }
        let name = bed.lease_name(Sidecar::Provisioner);
        assert_eq!(bed.get(LEASE, &name).await?["metadata"]["labels"]["team"], "storage");
        bed.event_saying(&name, "LeaderElection", &leader.hostname).await?;
        assert_eq!(leader.metrics().await?.values("leader_election_master_status", &[]), [1.; 3]);
        assert_eq!(standby.metrics().await?.values("leader_election_master_status", &[]), [0.; 3]);

        assert!(leader.stop().await?.success());
        assert_eq!(provision(bed, &pair.driver, "second").await?, standby.hostname);
        bed.led_by(standby).await?;
        assert!(standby.stop().await?.success());
        let lease = bed.get(LEASE, &name).await?;
        assert_eq!(lease["spec"]["holderIdentity"], "");
        assert_eq!(lease.annotation("chandler.dev/unclean"), None);
        Ok(())
    })
}

#[test]
fn a_standby_that_may_not_watch_leases_polls_them() -> Result<()> {
    Bed::test(async |bed| {
        let rights = Rights::documented().without_verb("leases", "watch");
        let pair = pair(bed, bed.chandler().rights(rights).args(LONG_LEASE)).await?;
        let (leader, standby) = pair.roles(bed).await?;
        standby.logged("watch leases").await?;
        leader.stop().await?;
        bed.led_by(standby).await
    })
}

#[test]
fn a_missing_right_on_leases_is_named_and_waited_for() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let rights = Rights::documented().without_verb("leases", "create");
        let chandler = bed.chandler().rights(rights).args(SHORT_LEASE).start().await?;
        chandler.logged("create leases.coordination.k8s.io").await?;
        bed.account(&chandler.hostname, &Rights::documented()).await?;
        bed.led_by(&chandler).await
    })
}

#[test]
fn a_killed_leaders_create_is_finished_by_the_standby() -> Result<()> {
    Bed::test(async |bed| {
        let pair = pair(bed, bed.chandler().args(SHORT_LEASE)).await?;
        let (leader, standby) = pair.roles(bed).await?;
        let held = pair.driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        wait("the volume", async || Ok(pair.driver.volumes().await?.len() == 1)).await?;
        leader.kill();
        pair.driver.clear(held).await?;

        let volume = bed.bound("data").await?;
        bed.led_by(standby).await?;
        let ids = Vec::from_iter(pair.driver.volumes().await?.into_iter().map(|made| made.id));
        assert_eq!(ids, [volume.text("/spec/csi/volumeHandle")]);
        Ok(())
    })
}

/// Takes the leader away while it retries a create ten times a second, and then brings it back.
async fn never_two_actors(
    bed: &Bed,
    take_away: fn(&Member) -> Result<()>,
    bring_back: fn(&Member) -> Result<()>,
) -> Result<()> {
    let retries = ["--retry-interval-start=100ms", "--retry-interval-max=100ms", "--timeout=2s"];
    let pair = pair(bed, bed.chandler().args(SHORT_LEASE).args(retries)).await?;
    let driver = &pair.driver;
    let (leader, standby) = pair.roles(bed).await?;
    driver.inject(Fault::on(Method::CreateVolume).fail(Code::Unavailable, "busy")).await?;
    bed.create(bed.claim("busy", "fast", "1Gi")).await?;
    wait("retries", async || Ok(driver.calls_of(Method::CreateVolume).await?.len() > 2)).await?;

    take_away(leader)?;
    bed.led_by(standby).await?;
    let lease = bed.get(LEASE, &bed.lease_name(Sidecar::Provisioner)).await?;
    let taken_over = SystemTime::from(lease.text("/spec/acquireTime").parse::<Timestamp>()?);
    bring_back(leader)?;
    // The old leader runs again and knows that it is one, and has had the time for many retries.
    wait("the old leader to stand by", async || {
        Ok(leader.metrics().await?.values("leader_election_master_status", &[]) == [0.; 3])
    })
    .await?;
    let creates = async || driver.calls_of(Method::CreateVolume).await;
    let so_far = creates().await?.len();
    wait("more retries", async || Ok(creates().await?.len() >= so_far + 15)).await?;
    for call in creates().await? {
        assert_eq!(call.endpoint == leader.hostname, call.started < taken_over, "{call:?}");
    }
    assert_eq!(leader.get("/healthz/leader-election").await?.0, 200);

    driver.clear_all().await?;
    standby.stop().await?;
    assert_eq!(provision(bed, driver, "again").await?, leader.hostname);
    Ok(())
}

#[test]
fn a_leader_cut_off_from_the_api_stops_in_time_stays_alive_and_leads_again() -> Result<()> {
    let stall = |leader: &Member| {
        leader.proxy.stall();
        Ok(())
    };
    let resume = |leader: &Member| {
        leader.proxy.resume();
        Ok(())
    };
    Bed::test(async |bed| never_two_actors(bed, stall, resume).await)
}

#[test]
fn a_leader_resumed_after_sigstop_makes_no_call_on_its_old_lease() -> Result<()> {
    Bed::test(async |bed| {
        never_two_actors(bed, |l| l.signal(Signal::STOP), |l| l.signal(Signal::CONT)).await
    })
}

#[test]
fn a_leader_whose_driver_stays_away_yields_to_the_standby() -> Result<()> {
    Bed::test(async |bed| {
        let pair = pair(bed, bed.chandler().args(SHORT_LEASE)).await?;
        let (leader, standby) = pair.roles(bed).await?;
        pair.driver.stop_serving(&leader.hostname).await?;
        bed.led_by(standby).await?;
        assert_eq!(provision(bed, &pair.driver, "data").await?, standby.hostname);
        assert_ne!(leader.get("/readyz").await?.0, 200);
        pair.driver.resume_serving(&leader.hostname).await?;
        leader.ready().await
    })
}

#[test]
fn a_restarted_driver_is_reconnected_but_a_changed_one_ends_the_process() -> Result<()> {
    Bed::test(async |bed| {
        prepare(bed).await?;
        let (driver, chandler) = (bed.driver().await?, bed.chandler().start().await?);
        chandler.ready().await?;
        driver.process.kill();
        let connected =
            async || Ok(chandler.metrics().await?.sum("chandler_driver_connected", &[]));
        wait("the loss to be noticed", async || connected().await.map(|n| n == 0.)).await?;
        driver.restart().await?;
        provision(bed, &driver, "data").await?;
        assert_eq!(connected().await?, 1.);

        drop(driver);
        let _other = bed.driver_with(|config| config.name = "other.example".to_owned()).await?;
        assert!(!chandler.exited().await?.success());
        assert!(chandler.log().contains("came back as other.example"));
        Ok(())
    })
}

#[test]
fn each_part_waits_for_the_lease_that_a_go_sidecar_holds() -> Result<()> {
    Bed::test(async |bed| {
        prepare(bed).await?;
        for sidecar in [Sidecar::Provisioner, Sidecar::Attacher] {
            bed.create(foreign_lease(bed, sidecar)).await?;
        }
        let driver = bed.driver().await?;
        // Both are there before Chandler starts, so once it is ready it has seen them.
        let disk = driver.add_volume("disk", GIB, bed.zone("a")).await?;
        let disk = bed.create(bed.volume("disk", &disk.id, "1Gi")).await?;
        bed.create(bed.attachment("disk", disk.name(), "n1")).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let chandler = bed.chandler().args(LONG_LEASE).start().await?;
        chandler.ready().await?;
        chandler.logged("waiting for the Lease").await?;
        let stays_without = async |method| {
            let is_uncalled = async || Ok(driver.calls_of(method).await?.is_empty());
            stays(Duration::from_secs(2), "the driver is not called", is_uncalled).await
        };
        stays_without(Method::CreateVolume).await?;
        assert_eq!(bed.find(LEASE, &bed.lease_name(Sidecar::Resizer)).await?, None);

        free_lease(bed, Sidecar::Provisioner).await?;
        bed.bound("data").await?;
        stays_without(Method::ControllerPublishVolume).await?;
        free_lease(bed, Sidecar::Attacher).await?;
        bed.attached(disk.name()).await.map(drop)
    })
}

#[test]
fn shutdown_journals_a_call_that_it_cannot_finish_and_warns_its_successor() -> Result<()> {
    Bed::test(async |bed| {
        prepare(bed).await?;
        let driver = bed.driver().await?;
        let chandler = bed.chandler().args(LONG_LEASE).args(["--timeout=1m"]).start().await?;
        driver.inject(Fault::on(Method::CreateVolume).hold_reply()).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        wait("the volume", async || Ok(driver.volumes().await?.len() == 1)).await?;

        assert!(chandler.stop().await?.success());
        assert_eq!(bed.journaled().await?.len(), 1);
        let lease = bed.get(LEASE, &bed.lease_name(Sidecar::Provisioner)).await?;
        assert_eq!(lease["spec"]["holderIdentity"], "");
        assert_eq!(lease.annotation("chandler.dev/unclean"), Some("true"));
        driver.clear_all().await?;
        chandler.restart().await?;
        bed.bound("data").await.map(drop)
    })
}

#[test]
fn only_the_detach_whose_publish_the_old_leader_left_running_waits() -> Result<()> {
    Bed::test(async |bed| {
        let pair = pair(bed, bed.chandler().args(LONG_LEASE).args(["--timeout=10m"])).await?;
        let (driver, (leader, _)) = (&pair.driver, pair.roles(bed).await?);
        let attach = async |claim| {
            let volume = bed.bound(claim).await?;
            bed.create(bed.attachment(claim, volume.name(), "n1")).await.map(|_| volume)
        };
        for claim in ["idle", "busy"] {
            provision(bed, driver, claim).await?;
        }
        bed.attached(attach("idle").await?.name()).await?;
        let publish = Method::ControllerPublishVolume;
        let hang = driver.inject(Fault::on(publish).hang()).await?;
        attach("busy").await?;
        wait("the publish", async || Ok(driver.calls_of(publish).await?.len() == 2)).await?;

        leader.signal(Signal::TERM)?;
        leader.exited().await?;
        // In this order, the second one's end shows that the new leader has seen the first.
        bed.delete(ATTACHMENT, &bed.name("busy")).await?;
        bed.delete(ATTACHMENT, &bed.name("idle")).await?;
        bed.gone(ATTACHMENT, &bed.name("idle")).await?;
        let one_detach =
            async || Ok(driver.calls_of(Method::ControllerUnpublishVolume).await?.len() == 1);
        stays(Duration::from_secs(2), "the other detach waits", one_detach).await?;
        driver.clear(hang).await?;
        wait("the late publish", async || Ok(driver.attachments().await?.len() == 1)).await?;
        bed.gone(ATTACHMENT, &bed.name("busy")).await?;
        assert_eq!(driver.attachments().await?, []);
        Ok(())
    })
}

/// The rows of the claim that waits for its consumer, and the list's resourceVersion.
async fn list_waiting(bed: &Bed) -> Result<(usize, u128)> {
    let path = format!("/apis/{}/v1alpha1/namespaces/{}/provisions", bed.api_group, bed.namespace);
    let list: Value = serde_json::from_str(&bed.get_text(&path).await?)?;
    let waiting = list.items("/items").iter().filter(|row| row.name() == "waiting").count();
    Ok((waiting, list.text("/metadata/resourceVersion").parse()?))
}

/// Waits for a list that is answered, and returns its resourceVersion. It must be complete.
async fn next_list(bed: &Bed) -> Result<u128> {
    // While nobody leads, or the replica that has the request dies, the answer is "try again".
    let answer = eventually("a list", async || match list_waiting(bed).await {
        Err(error) if matches!(status_code(&error), None | Some(503)) => Err(error),
        answer => Ok(answer),
    });
    let (rows, version) = answer.await??;
    ensure!(rows == 1, "a list lacks the waiting claim");
    Ok(version)
}

/// The API is available, namespaces can be deleted, and the rows are complete.
async fn api_works(bed: &Bed, namespace: &str) -> Result<u128> {
    let namespace = bed.add_namespace(namespace).await?;
    bed.delete(NAMESPACE, &namespace).await?;
    bed.gone(NAMESPACE, &namespace).await?;
    next_list(bed).await
}

#[test]
fn the_api_outlives_a_rolling_restart_a_killed_leader_and_a_dead_driver() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let pair = pair(bed, bed.chandler().api().args(SHORT_LEASE)).await?;
        let ports = pair.members.each_ref().map(|member| member.secure_port);
        let service = Proxy::to(&ports).await?;
        bed.register_api(service.port).await?;
        bed.create(bed.late_class("late")).await?;
        bed.create(bed.claim("waiting", "late", "1Gi")).await?;
        wait("the row", async || Ok(list_waiting(bed).await?.0 == 1)).await?;
        let available = async || {
            let service = bed.get(API_SERVICE, &bed.api_service()).await?;
            service.condition("Available").cloned().context("no condition")
        };
        let since_the_start = available().await?;

        let faults = async {
            let first = next_list(bed).await?;
            for member in &pair.members {
                member.stop().await?;
                next_list(bed).await?;
                member.restart().await?;
                member.ready().await?;
            }
            let (leader, standby) = pair.roles(bed).await?;
            leader.restart().await?;
            leader.ready().await?;
            pair.driver.stop_serving(&leader.hostname).await?;
            let last = api_works(bed, "after-the-kill").await?;
            ensure!(last > first, "resource versions went back from {first} to {last}");
            bed.led_by(standby).await?;
            next_list(bed).await?;
            pair.driver.process.kill();
            let namespace = bed.add_namespace("with-no-driver").await?;
            bed.delete(NAMESPACE, &namespace).await?;
            bed.gone(NAMESPACE, &namespace).await
        };
        let never_falsely_empty = stays(Duration::MAX, "no list lacks the row", async || {
            next_list(bed).await.map(|_| true)
        });
        tokio::select! {
            result = faults => result?,
            result = never_falsely_empty => result?,
        }
        assert_eq!(available().await?, since_the_start);
        Ok(())
    })
}

#[test]
fn with_every_replica_down_uninstalling_the_api_lets_namespaces_go_again() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        prepare(bed).await?;
        let (driver, chandler) = (bed.driver().await?, bed.chandler().api().start().await?);
        bed.register_api(chandler.secure_port).await?;
        chandler.kill();
        bed.delete(API_SERVICE, &bed.api_service()).await?;
        let namespace = bed.add_namespace("doomed").await?;
        bed.delete(NAMESPACE, &namespace).await?;
        bed.gone(NAMESPACE, &namespace).await?;
        chandler.restart().await?;
        provision(bed, &driver, "without-the-api").await.map(drop)
    })
}
