//! `kubectl get provisions` tells why a claim is Pending.

use chandler_crds::Phase::{Backoff, Blocked, Provisioning, Queued, WaitingForConsumer};
use chandler_crds::Reason;
use chandler_e2e::prelude::*;

use super::live::{Live, cells, pending, says, table};

/// As long as a StatefulSet's claim names commonly get.
const LONG_NAME: &str = "data-postgresql-ha-0";

#[test]
fn a_late_claim_waits_for_a_pod_and_then_for_the_scheduler() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.late_class("late")).await?;
        let _live = Live::start(bed, &[]).await?;
        bed.create(bed.claim("data", "late", "1Gi")).await?;
        pending(bed, "data", WaitingForConsumer, Reason::NoPod).await?;

        let unschedulable = json!({"spec": {"nodeSelector": {"disk": "none"}}});
        bed.create(bed.pod("web", &["data"]).with(unschedulable)).await?;
        let row = pending(bed, "data", WaitingForConsumer, Reason::AwaitingScheduler).await?;
        assert_eq!(row["status"]["waitingPods"], json!(["web"]));

        bed.create(bed.pod("db", &["data"])).await?;
        bed.bound("data").await?;
        wait("the row to go", async || Ok(bed.rows("provisions").await?.is_empty())).await
    })
}

#[test]
fn no_room_a_failing_poll_and_no_segment_are_told_apart() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.csi_driver()).await?;
        bed.add_node("n1", "a").await?;
        let nowhere =
            json!([{"matchLabelExpressions": [{"key": bed.topology_key, "values": ["z"]}]}]);
        bed.create(bed.late_class("full")).await?;
        bed.create(bed.late_class("mute").with(json!({"parameters": {"mute": "yes"}}))).await?;
        bed.create(bed.late_class("lost").with(json!({"allowedTopologies": nowhere}))).await?;
        let driver = bed.driver().await?;
        let fault = Fault::on(Method::GetCapacity).parameter("mute", "yes");
        driver.inject(fault.fail(Code::Internal, "the array is offline")).await?;
        let _live =
            Live::beside(driver, bed, &["--enable-capacity", "--capacity-ownerref-level=-1"])
                .await?;
        for (name, size) in [("full", "2Ti"), ("mute", "1Gi"), ("lost", "1Gi")] {
            bed.create(bed.claim(name, name, size)).await?;
            bed.create(bed.pod(name, &[name])).await?;
        }

        says(&pending(bed, "full", WaitingForConsumer, Reason::NoCapacity).await?, "100Gi")?;
        pending(bed, "mute", WaitingForConsumer, Reason::CapacityUnknown).await?;
        pending(bed, "lost", WaitingForConsumer, Reason::NoSegment).await?;
        for name in ["provisions", "capacity", "pools", "segments", "workqueues"] {
            table(bed, name).await?;
        }
        Ok(())
    })
}

#[test]
fn each_missing_object_is_told_apart_and_its_arrival_ends_the_wait() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let parameters = json!({
            "csi.storage.k8s.io/provisioner-secret-name": "login",
            "csi.storage.k8s.io/provisioner-secret-namespace": bed.namespace,
        });
        bed.create(bed.class("locked").with(json!({"parameters": parameters}))).await?;
        let _live = Live::start(bed, &["--retry-interval-max=2s"]).await?;
        let source = json!({"spec": {"dataSource": {"kind": CLAIM.kind, "name": "original"}}});
        bed.create(bed.claim("classless", "absent", "1Gi")).await?;
        bed.create(bed.claim("locked", "locked", "1Gi")).await?;
        bed.create(bed.claim("copy", "fast", "1Gi").with(source)).await?;

        says(
            &pending(bed, "classless", Blocked, Reason::ClassMissing).await?,
            &bed.name("absent"),
        )?;
        let locked = pending(bed, "locked", Blocked, Reason::SecretMissing).await?;
        ensure!(!locked.to_string().contains("login"), "a secret may be in another namespace");
        says(&pending(bed, "copy", Blocked, Reason::SourceMissing).await?, "original")?;

        bed.create(bed.class("absent")).await?;
        bed.create(bed.secret("login", &[("password", "open")])).await?;
        bed.create(bed.claim("original", "fast", "1Gi")).await?;
        wait("the rows to go", async || Ok(bed.rows("provisions").await?.is_empty())).await
    })
}

#[test]
fn a_missing_attributes_class_is_named() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let _live = Live::start(bed, &[]).await?;
        let gold = json!({"spec": {"volumeAttributesClassName": bed.name("gold")}});
        bed.create(bed.claim("data", "fast", "1Gi").with(gold)).await?;
        // A cluster without the kind drops the field, and the claim is an ordinary one.
        if bed.cluster.attributes_class_version().is_some() {
            says(
                &pending(bed, "data", Blocked, Reason::AttributesMissing).await?,
                &bed.name("gold"),
            )?;
            bed.create(bed.attributes_class("gold", json!({"iops": "9000"}))).await?;
        }
        bed.bound("data").await.map(drop)
    })
}

#[test]
fn a_selected_node_that_lacks_the_driver_is_named() -> Result<()> {
    Bed::test(async |bed| {
        let node =
            bed.create(bed.node("ip-10-100-120-134.eu-central-1.compute.internal", "a")).await?;
        bed.create(bed.csi_node(node.name()).with(json!({"spec": {"drivers": []}}))).await?;
        bed.create(bed.late_class("replicated-fast-storage")).await?;
        let _live = Live::start(bed, &[]).await?;
        let selected = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": node.name()}}});
        bed.create(bed.claim("idle", "replicated-fast-storage", "1000Gi")).await?;
        bed.create(bed.claim(LONG_NAME, "replicated-fast-storage", "1Gi").with(selected)).await?;

        says(&pending(bed, LONG_NAME, Blocked, Reason::NodeLacksDriver).await?, node.name())?;
        table(bed, "provisions").await.map(drop)
    })
}

#[test]
fn a_running_call_shows_its_time_and_those_behind_it_their_places() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let live = Live::start(bed, &["--worker-threads=1", "--timeout=5m"]).await?;
        live.driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        let (running, waiting) =
            ((Provisioning, Reason::CallingDriver), (Queued, Reason::AwaitingWorker));
        for (name, (phase, reason)) in [("first", running), ("second", waiting), ("third", waiting)]
        {
            bed.create(bed.claim(name, "fast", "1Gi")).await?;
            pending(bed, name, phase, reason).await?;
        }

        let next =
            async |name| anyhow::Ok(cells(&table(bed, "provisions").await?, name)?[6].to_owned());
        assert_eq!([next("second").await?, next("third").await?], ["#1", "#2"]);
        let running_for = next("first").await?;
        ensure!(running_for.starts_with("for "), running_for);
        wait("the time to move", async || Ok(next("first").await? != running_for)).await?;
        let counted =
            |queue: &Value| queue["status"]["queued"] == 2 && queue["status"]["inFlight"] == 1;
        wait("the queue's counts", async || Ok(bed.rows("workqueues").await?.iter().any(counted)))
            .await
    })
}

#[test]
fn a_failed_call_shows_the_drivers_error_as_plain_text_and_the_next_try() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let live = Live::start(bed, &["--retry-interval-start=2m"]).await?;
        let fault =
            Fault::on(Method::CreateVolume).fail(Code::Internal, "the array\n\x1b[2Jis offline");
        live.driver.inject(fault).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;

        let row = pending(bed, "data", Backoff, Reason::DriverError).await?;
        says(&row, "is offline")?;
        ensure!(!row.text("/status/message").contains(char::is_control), "{row}");
        assert_eq!(row["status"]["lastError"]["code"], "Internal");
        ensure!(row.text("/status/nextRetryTime") > row.text("/status/lastError/time"), "{row}");
        let table = table(bed, "provisions").await?;
        let cells = cells(&table, "data")?;
        ensure!(cells[5] == "1" && cells[6].starts_with("in "), "{table}");
        Ok(())
    })
}

#[test]
fn a_pod_that_names_its_node_is_told_that_no_scheduler_will_come() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.late_class("late")).await?;
        let _live = Live::start(bed, &[]).await?;
        bed.create(bed.claim("data", "late", "1Gi")).await?;
        let pinned = json!({"spec": {"nodeName": bed.name("n1")}});
        bed.create(bed.pod("web", &["data"]).with(pinned)).await?;
        let row = pending(bed, "data", WaitingForConsumer, Reason::PodBypassesScheduler).await?;
        says(&row, "nodeSelector")
    })
}

#[test]
fn a_full_pool_is_named_with_its_figures_under_immediate_binding() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let _live = Live::start(bed, &[]).await?;
        bed.create(bed.claim("data", "fast", "2Ti")).await?;
        let row = pending(bed, "data", Backoff, Reason::NoCapacity).await?;
        says(&row, "needs 2Ti")?;
        says(&row, "is 100Gi")
    })
}

#[test]
fn a_topology_key_that_no_node_has_registered_is_named() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        let racks =
            json!([{"matchLabelExpressions": [{"key": "example.com/rack", "values": ["1"]}]}]);
        bed.create(bed.late_class("racked").with(json!({"allowedTopologies": racks}))).await?;
        let _live = Live::start(bed, &[]).await?;
        bed.create(bed.claim("data", "racked", "1Gi")).await?;
        bed.create(bed.pod("web", &["data"])).await?;
        says(
            &pending(bed, "data", WaitingForConsumer, Reason::NoSegment).await?,
            "example.com/rack",
        )
    })
}

#[test]
fn a_reply_that_fits_no_pv_is_blamed_on_the_driver() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        let live = Live::start(bed, &[]).await?;
        let create = |class| Fault::on(Method::CreateVolume).parameter("kind", class);
        for (class, fault, field) in [
            ("huge", create("huge").huge_context(), "volume_context"),
            ("odd", create("odd").invalid_topology(), "spec.nodeAffinity"),
        ] {
            live.driver.inject(fault).await?;
            bed.create(bed.class(class).with(json!({"parameters": {"kind": class}}))).await?;
            bed.create(bed.claim(class, class, "1Gi")).await?;
            says(&pending(bed, class, Backoff, Reason::BadDriverReply).await?, field)?;
        }
        live.driver.clear_all().await?;
        bed.bound("huge").await?;
        bed.bound("odd").await.map(drop)
    })
}

#[test]
fn a_volume_that_its_selected_node_cannot_reach_gets_a_warning() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.late_class("late")).await?;
        let live = Live::start(bed, &[]).await?;
        live.driver.inject(Fault::on(Method::CreateVolume).other_zone()).await?;
        bed.create(bed.claim("data", "late", "1Gi")).await?;
        bed.create(bed.pod("web", &["data"])).await?;
        bed.event_saying("data", "VolumeUnreachable", "a-other").await.map(drop)
    })
}
