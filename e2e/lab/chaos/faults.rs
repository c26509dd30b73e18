//! The faults. One on a process or the network runs beside one on the driver's calls.

use chandler_e2e::pair::Member;
use chandler_e2e::prelude::*;
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::churn::insist;
use super::{CALL_TIMEOUT, Run};

#[derive(Clone, Copy, Debug)]
enum Outage {
    Sigkill,
    Sigterm,
    Sigstop,
    TrafficStalled,
    ConnectionsCut,
    DriverRestarted,
    SocketGone,
    /// This also expires watches: the new process has no history to resume them from.
    ApiServerRestarted,
    Throttled,
}

const OUTAGES: [Outage; 10] = [
    Outage::Sigkill,
    Outage::Sigkill,
    Outage::Sigterm,
    Outage::Sigstop,
    Outage::TrafficStalled,
    Outage::ConnectionsCut,
    Outage::DriverRestarted,
    Outage::SocketGone,
    Outage::ApiServerRestarted,
    Outage::Throttled,
];

const METHODS: [Method; 7] = [
    Method::CreateVolume,
    Method::CreateVolume,
    Method::CreateVolume,
    Method::DeleteVolume,
    Method::ControllerPublishVolume,
    Method::ControllerUnpublishVolume,
    Method::ControllerExpandVolume,
];

/// Strikes until the run ends, and leaves everything healthy.
pub async fn strike(run: &Run<'_>, mut rng: Rng) -> Result<()> {
    let mut deck = Vec::new();
    while Instant::now() < run.ends {
        // Dealt from a deck, so that even a short run meets most kinds.
        let Some(outage) = deck.pop() else {
            deck.extend(OUTAGES);
            rng.shuffle(&mut deck);
            continue;
        };
        let (name, fault) = driver_fault(&mut rng);
        run.pair.driver.inject(fault).await?;
        run.faults.count(name);
        sleep(Duration::from_millis(rng.u64(1000..5000))).await;

        let (leader, standby) = run.pair.roles(run.bed).await?;
        let victim = if rng.u8(..5) == 0 { standby } else { leader };
        // On either side of the lease duration.
        let length = Duration::from_millis(rng.u64(..9000));
        cause(run, outage, victim, length).await?;
        run.faults.count(format!("{outage:?}"));
        run.pair.driver.clear_all().await?;
        for member in &run.pair.members {
            member.ready().await?;
        }
    }
    Ok(())
}

fn driver_fault(rng: &mut Rng) -> (&'static str, Fault) {
    let method = METHODS[rng.usize(..METHODS.len())];
    let fault = Fault::on(method).one_in(2);
    // The driver holds off a repeated create, but nothing orders an unpublish after a publish.
    let longest = if method == Method::CreateVolume { CALL_TIMEOUT * 2 } else { CALL_TIMEOUT / 2 };
    match rng.u8(..4) {
        0 => ("DriverFails", fault.fail(Code::Internal, "injected")),
        1 => ("DriverLosesReplies", fault.lose_reply(Code::Unavailable)),
        2 => ("DriverHoldsReplies", fault.hold_reply()),
        _ => ("DriverIsSlow", fault.delay_up_to(longest)),
    }
}

async fn cause(run: &Run<'_>, outage: Outage, victim: &Member, length: Duration) -> Result<()> {
    let driver = &run.pair.driver;
    match outage {
        Outage::Sigkill => victim.restart().await?,
        Outage::Sigterm => {
            let status = victim.stop().await?;
            ensure!(status.success(), "{} ended with {status} on SIGTERM", victim.hostname);
            victim.restart().await?;
        }
        Outage::Sigstop => {
            victim.signal(Signal::STOP)?;
            sleep(length).await;
            victim.signal(Signal::CONT)?;
        }
        Outage::TrafficStalled => {
            victim.proxy.stall();
            sleep(length).await;
            victim.proxy.resume();
        }
        Outage::ConnectionsCut => victim.proxy.cut(),
        Outage::DriverRestarted => driver.restart().await?,
        Outage::SocketGone => {
            driver.stop_serving(&victim.hostname).await?;
            sleep(length).await;
            driver.resume_serving(&victim.hostname).await?;
        }
        Outage::ApiServerRestarted => run.bed.cluster.restart_api_server().await?,
        Outage::Throttled => throttle(run.bed, victim, length).await?,
    }
    Ok(())
}

/// Has API Priority and Fairness reject whatever `victim` sends while another request of its runs.
async fn throttle(bed: &Bed, victim: &Member, length: Duration) -> Result<()> {
    let name = bed.name("throttled");
    let limited = json!({
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    });
    let level = json!({"spec": {"type": "Limited", "limited": limited}});
    let all = ["*"];
    let schema = json!({"spec": {
        "priorityLevelConfiguration": {"name": name},
        "matchingPrecedence": 50,
        "rules": [{
            "subjects": [{"kind": "User", "user": {"name": victim.user}}],
            "resourceRules": [{
                "verbs": all, "apiGroups": all, "resources": all, "namespaces": all,
                "clusterScope": true,
            }],
        }],
    }});
    for object in [PRIORITY_LEVEL.named(&name).with(level), FLOW_SCHEMA.named(&name).with(schema)] {
        insist(409, async || bed.create(object.clone()).await.map(drop)).await?;
    }
    // All its watches then come back at once.
    sleep(length / 2).await;
    victim.proxy.cut();
    sleep(length / 2).await;
    insist(404, async || bed.delete(FLOW_SCHEMA, &name).await).await
}
