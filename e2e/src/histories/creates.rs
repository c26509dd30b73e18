//! A create goes wrong, and the fault never ends.

use futures::future::try_join_all;

use super::Outcome;
use super::stage::{ELECTION, Stage};
use crate::burst::PUBLISH;
use crate::driver::Call;
use crate::prelude::*;

const SHORT_TIMEOUT: &str = "--timeout=2s";

fn create() -> Fault {
    Fault::on(Method::CreateVolume)
}

/// The driver gives up just after its caller has.
fn timing_out(fault: Fault) -> Fault {
    fault.delay(Duration::from_millis(2100)).fail(Code::DeadlineExceeded, "no answer")
}

fn class_on(stage: &Stage<'_>, server: &str) -> Value {
    stage.class("nfs").with(json!({"parameters": {"server": server}}))
}

async fn failures(stage: &Stage<'_>, code: Code, count: usize) -> Result<()> {
    let has_failed = |call: &Call| call.code() == Some(code);
    wait(&format!("{count} creates to end with {code:?}"), async || {
        Ok(stage.count(Method::CreateVolume, has_failed).await? >= count)
    })
    .await
}

/// Waits for the claim `data`, which must bind under its usual volume name. Chandler must report
/// the request that it gave up, with `place`, and delete nothing because of it.
async fn binds_after_giving_up(
    stage: &Stage<'_>,
    replicas: &[Replica],
    volume: &str,
    place: &str,
) -> Result<Outcome> {
    let Some(pv) = stage.serve(stage.bound("data")).await? else { return stage.outcome().await };
    ensure!(pv.name() == volume, "the claim is bound to {}", pv.name());
    stage.write_to(&pv).await?;
    // If the old request were still repeated, it would now find the claim's volume.
    stage.driver.clear_all().await?;
    stage
        .promise("a warning of the possible leak", async || {
            let events = stage.events("data").await?;
            let event = events.iter().find(|event| event["reason"] == "PossibleLeak");
            let event = event.context("there is no event")?;
            let message = event.text("/message");
            ensure!(event["type"] == "Warning", "its type is {}", event["type"]);
            ensure!(message.contains(volume) && message.contains(place), "it says {message}");
            Ok(())
        })
        .await;
    stage.promise_leak_rows(stage, replicas, &[volume]).await?;
    stage.outcome().await
}

/// The driver gives many claims one volume ID, and its replies arrive together.
pub async fn one_id_for_all(stage: &Stage<'_>) -> Result<Outcome> {
    stage.add_node("n1", "a").await?;
    stage.create(stage.class("fast")).await?;
    let hold = stage.driver.inject(create().hold_reply()).await?;
    let _replicas = stage.start(&["--timeout=5m"], &[]).await?;
    let claims: Vec<_> = (0..stage.pick(8..=12)).map(|n| format!("c{n}")).collect();
    stage.create_all(claims.iter().map(|name| stage.claim(name, "fast", "1Gi"))).await?;
    let calls = async || stage.count(Method::CreateVolume, |_| true).await;
    wait("every call", async || Ok(calls().await? >= claims.len())).await?;
    stage.driver.clear(hold).await?;

    let each_is_bound_or_refused = wait("an answer for each claim", async || {
        let mut bound = 0;
        for claim in &claims {
            if stage.is_bound(claim).await? {
                bound += 1;
            } else {
                let events = stage.events(claim).await?;
                let is_refused = events.iter().any(|event| event["reason"] == "ProvisioningFailed");
                ensure!(is_refused, "{claim} has none");
            }
        }
        Ok(bound > 0)
    });
    stage.serve(each_is_bound_or_refused).await?;
    if let [first, others @ ..] = &stage.list(VOLUME).await?[..] {
        stage.write_to(first).await?;
        for other in others {
            stage.note_loss(format!("{} shares it", other.text("/spec/claimRef/name")));
        }
    }
    if stage.count(Method::DeleteVolume, |_| true).await? > 0 {
        stage.note_loss("the shared volume was deleted".to_owned());
    }
    stage.outcome().await
}

/// A class names a server that never answers, and is made again with the right one.
pub async fn class_corrected(stage: &Stage<'_>) -> Result<Outcome> {
    let [zone, ..] = stage.zones();
    stage.add_node("n1", zone).await?;
    stage.create(class_on(stage, "mistyped")).await?;
    stage.driver.inject(timing_out(create().parameter("server", "mistyped"))).await?;
    let replicas = stage.start(&[SHORT_TIMEOUT], &[]).await?;
    let volume = stage.submit(stage.claim("data", "nfs", &stage.some_size())).await?;
    failures(stage, Code::DeadlineExceeded, stage.pick(1..=2)).await?;

    stage.delete(CLASS, "nfs").await?;
    stage.create(class_on(stage, "right")).await?;
    binds_after_giving_up(stage, &replicas, &volume, &stage.name("nfs")).await
}

/// A class is replaced while its server, which has made the volume, loses every reply. The new
/// request gets AlreadyExists, and then the old server answers again.
pub async fn class_replaced_over_a_volume(stage: &Stage<'_>) -> Result<Outcome> {
    stage.add_node("n1", "a").await?;
    stage.create(class_on(stage, "old")).await?;
    let loss = create().parameter("server", "old").lose_reply(Code::Unavailable);
    let loss = stage.driver.inject(loss).await?;
    let _replicas = stage.start(&[], &[]).await?;
    stage.submit(stage.claim("data", "nfs", &stage.some_size())).await?;
    failures(stage, Code::Unavailable, stage.pick(1..=2)).await?;

    stage.delete(CLASS, "nfs").await?;
    stage.create(class_on(stage, "new")).await?;
    let work = async {
        failures(stage, Code::AlreadyExists, 1).await?;
        stage.driver.clear(loss).await?;
        stage.bound("data").await
    };
    if let Some(pv) = stage.serve(work).await? {
        stage.write_to(&pv).await?;
    }
    stage.outcome().await
}

/// A create times out, the node that the scheduler selected is deleted, and from then on the
/// driver says NotFound for its zone.
pub async fn selected_node_deleted(stage: &Stage<'_>) -> Result<Outcome> {
    let [doomed, spare, _] = stage.zones();
    stage.add_node("doomed", doomed).await?;
    stage.create(stage.late_class("late")).await?;
    let replicas = stage.start(&[SHORT_TIMEOUT], &["--strict-topology"]).await?;
    time_out_once_then_not_found(stage, doomed).await?;
    let volume = stage.submit(stage.claim("data", "late", &stage.some_size())).await?;
    stage.create(stage.pod("app", &["data"])).await?;
    failures(stage, Code::DeadlineExceeded, 1).await?;

    stage.delete(NODE, "doomed").await?;
    stage.delete(CSI_NODE, "doomed").await?;
    stage.add_node("spare", spare).await?;
    binds_after_giving_up(stage, &replicas, &volume, &stage.name("doomed")).await
}

/// The same, but the node stays and the claim is given another.
pub async fn selected_node_changed(stage: &Stage<'_>) -> Result<Outcome> {
    let [dead, spare, _] = stage.zones();
    stage.add_node("dead", dead).await?;
    stage.add_node("spare", spare).await?;
    stage.create(stage.late_class("late")).await?;
    let replicas = stage.start(&[SHORT_TIMEOUT], &["--strict-topology"]).await?;
    time_out_once_then_not_found(stage, dead).await?;
    let claim = stage.claim("data", "late", &stage.some_size()).with(stage.selecting("dead"));
    let volume = stage.submit(claim).await?;
    failures(stage, Code::NotFound, stage.pick(1..=2)).await?;

    stage.patch(CLAIM, "data", stage.selecting("spare")).await?;
    binds_after_giving_up(stage, &replicas, &volume, &stage.name("dead")).await
}

async fn time_out_once_then_not_found(stage: &Stage<'_>, zone: &str) -> Result<()> {
    let there = || create().segment(stage.zone(zone));
    stage.driver.inject(timing_out(there()).times(1)).await?;
    stage.driver.inject(there().fail(Code::NotFound, "no such node")).await.map(drop)
}

/// A claim asks for far more than there is. One call times out, the rest get OutOfRange, and the
/// claim is deleted. Then a pod needs a small volume from the same pool.
pub async fn impossible_size(stage: &Stage<'_>) -> Result<Outcome> {
    let [zone, ..] = stage.zones();
    stage.add_node("n1", zone).await?;
    stage.create_all([stage.csi_driver(), stage.class("now"), stage.late_class("late")]).await?;
    let _replicas = stage.start(&[SHORT_TIMEOUT], &PUBLISH).await?;
    stage.published(1).await?;
    let first = stage.driver.inject(create().hang().fail(Code::DeadlineExceeded, "slow")).await?;
    let size = format!("{}Ti", stage.pick(100..=200));
    let huge = stage.submit(stage.claim("huge", "now", &size)).await?;
    stage.event_saying("huge", "ProvisioningFailed", "DeadlineExceeded").await?;
    stage.driver.inject(create().volume(&huge).fail(Code::OutOfRange, "too large")).await?;
    stage.driver.clear(first).await?;
    failures(stage, Code::OutOfRange, stage.pick(1..=2)).await?;
    stage.delete(CLAIM, "huge").await?;
    stage.gone(CLAIM, "huge").await?;

    stage.create(stage.claim("data", "late", "1Gi")).await?;
    stage.create(stage.pod("app", &["data"])).await?;
    stage.serve(stage.bound("data")).await?;
    stage.outcome().await
}

/// A Go sidecar's unanswered creates have taken most of each node's room when its successor starts.
pub async fn predecessor_took_the_room(stage: &Stage<'_>) -> Result<Outcome> {
    stage.create_all([stage.csi_driver(), stage.late_class("late")]).await?;
    let zones = stage.zones();
    for zone in zones {
        let gib = stage.pick(6..=9);
        stage.add_node(zone, zone).await?;
        stage.driver.set_pool(Pool::new(stage.zone(zone), 10 * GIB)).await?;
        let claim = stage.claim(zone, "late", &format!("{gib}Gi")).with(stage.selecting(zone));
        let volume = stage.submit(claim).await?;
        stage.create(stage.unscheduled_pod(zone, zone)).await?;
        stage.driver.add_volume(&volume, i64::try_from(gib)? * GIB, stage.zone(zone)).await?;
    }
    stage.leave_leases_as_go().await?;

    // One worker and a slow first call: the other claims' turn comes when the free room is known.
    stage.driver.inject(create().delay(Duration::from_secs(2)).times(1)).await?;
    let flags = [&PUBLISH[..], &["--worker-threads=1"]].concat();
    let _replicas = stage.start(&ELECTION, &flags).await?;
    stage.serve(try_join_all(zones.map(|claim| stage.bound(claim)))).await?;
    stage.outcome().await
}
