//! Stories from facts that the end-to-end tests cannot arrange, having no kubelet and no clock.

use anyhow::Result;
use chandler_crds::Reason;
use serde_json::{Value, from_value, json};

use super::*;
use crate::facts::{ClaimFacts, Found, WithEvents};

const START: &str = "2026-01-01T00:00:00Z";

/// A pod on the node n1 with the bound claim `data`, as a tenant sees them.
fn placed(claim_events: Value, pod_events: Value) -> Result<Facts> {
    let pod = json!({
        "metadata": {"name": "web", "creationTimestamp": START},
        "spec": {"nodeName": "n1", "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]},
    });
    let claim = json!({
        "metadata": {"name": "data", "creationTimestamp": START},
        "spec": {"volumeName": "pv", "resources": {"requests": {"storage": "1Gi"}}},
        "status": {"phase": "Bound", "capacity": {"storage": "1Gi"}},
    });
    let claim = Found::Present(from_value(claim)?);
    Ok(Facts {
        pods: vec![WithEvents { object: from_value(pod)?, events: from_value(pod_events)? }],
        claims: vec![ClaimFacts {
            name: "data".into(),
            claim,
            events: from_value(claim_events)?,
            ..Default::default()
        }],
        ..Facts::default()
    })
}

fn with_claim(mut facts: Facts, change: impl FnOnce(&mut crate::objects::Claim)) -> Facts {
    if let Found::Present(claim) = &mut facts.claims[0].claim {
        change(claim);
    }
    facts
}

fn event(kind: &str, reason: &str, message: &str) -> Value {
    json!({"metadata": {"creationTimestamp": START}, "type": kind, "reason": reason, "message": message, "lastTimestamp": START})
}

fn summary(facts: &Facts, seconds: i64) -> Result<String> {
    let now = START.parse::<Timestamp>()? + k8s_openapi::jiff::SignedDuration::from_secs(seconds);
    let story = tell(&Subject::parse("pod/web", "shop")?, facts, now);
    Ok(story.summary.replace("pod/web ", ""))
}

#[test]
fn a_tenants_events_tell_how_an_attach_or_a_mount_stands() -> Result<()> {
    let failing = |node| {
        event("Warning", "DriverError", &format!("The attach to node {node} has not finished."))
    };
    let attached = event("Normal", "SuccessfulAttachVolume", r#"succeeded for volume "pv""#);
    let other_attached = event("Normal", "SuccessfulAttachVolume", r#"succeeded for volume "pv2""#);
    let twice = event("Warning", "FailedAttachVolume", r#"Multi-Attach error for volume "pv""#);
    let provisioned = event("Normal", "ProvisioningSucceeded", "");
    let unmountable = event("Warning", "FailedMount", "bad superblock");
    let unknown = "may be waiting at Attach of pvc/data.";
    for (on_claim, on_pod, wanted) in [
        (
            json!([failing("n1")]),
            json!([other_attached]),
            "is stuck at Attach of pvc/data: DriverError.",
        ),
        (json!([failing("n1")]), json!([attached]), "is waiting at Mount."),
        (json!([failing("n10")]), json!([]), unknown),
        (json!([failing("n1"), provisioned]), json!([]), unknown),
        (
            json!([]),
            json!([attached, twice]),
            "is stuck at Attach of pvc/data: FailedAttachVolume.",
        ),
        (json!([]), json!([attached, unmountable]), "is stuck at Mount: FailedMount."),
        // A driver that attaches nothing leaves no event of it.
        (json!([]), json!([unmountable]), "is stuck at Mount: FailedMount."),
    ] {
        assert_eq!(summary(&placed(on_claim, on_pod)?, 10)?, wanted);
    }
    Ok(())
}

#[test]
fn a_pod_that_fails_to_pull_its_image_waits_for_no_storage() -> Result<()> {
    let mut facts = placed(json!([]), json!([event("Warning", "FailedMount", "long ago")]))?;
    let waiting = |reason| from_value(json!([{"state": {"waiting": {"reason": reason}}}]));
    facts.pods[0].object.status.container_statuses = waiting("ContainerCreating")?;
    assert_eq!(summary(&facts, 10)?, "is stuck at Mount: FailedMount.");
    facts.pods[0].object.status.container_statuses = waiting("ImagePullBackOff")?;
    assert_eq!(summary(&facts, 10)?, "waits for no storage.");
    Ok(())
}

#[test]
fn the_scheduler_is_blamed_only_if_no_claim_is_at_fault() -> Result<()> {
    let verdict = json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]);
    for (reason, seconds, wanted) in [
        ("NoCapacity", 10, "is stuck at Provision of pvc/data: NoCapacity."),
        ("AwaitingScheduler", 10, "is stuck at Schedule: Unschedulable."),
        ("NoPod", 10, "is stuck at Schedule: Unschedulable."),
        ("ExternalProvisioning", 10, "is waiting at Provision of pvc/data: ExternalProvisioning."),
        ("ExternalProvisioning", 121, "is stuck at Provision of pvc/data: ExternalProvisioning."),
    ] {
        let facts = placed(json!([event("Normal", reason, "")]), json!([]))?;
        let mut facts = with_claim(facts, |claim| claim.status = Default::default());
        facts.pods[0].object.spec.node_name = None;
        facts.pods[0].object.status.conditions = from_value(verdict.clone())?;
        assert_eq!(summary(&facts, seconds)?, wanted);
    }
    Ok(())
}

#[test]
fn a_lost_or_deleted_claim_is_stuck() -> Result<()> {
    let lost = with_claim(placed(json!([]), json!([]))?, |claim| {
        claim.status.phase = crate::objects::ClaimPhase::Lost
    });
    assert_eq!(summary(&lost, 10)?, "is stuck at Bind of pvc/data: ClaimLost.");
    let deleted = with_claim(placed(json!([]), json!([]))?, |claim| {
        claim.metadata.deletion_timestamp = claim.metadata.creation_timestamp.clone();
    });
    assert_eq!(summary(&deleted, 10)?, "is stuck at Delete of pvc/data: ClaimInUse.");
    Ok(())
}

#[test]
fn an_operation_that_keeps_failing_stays_stuck_while_it_is_tried_again() -> Result<()> {
    let mut row = json!({"phase": "InProgress", "reason": "CallingDriver", "message": "", "since": START, "attempts": 3});
    let step = |row: &Value| {
        anyhow::Ok(Step::from_row(Action::Attach, &from_value(row.clone())?, START.parse()?))
    };
    assert_eq!(step(&row)?.state, State::Running);
    row["lastError"] = json!({"code": "Internal", "message": "no\nport", "time": START});
    let step = step(&row)?;
    assert_eq!(
        (step.state, step.advice.as_deref()),
        (State::Stuck, Some(Reason::DriverError.advice()))
    );
    assert!(step.message.ends_with("no port"), "{step:?}");
    Ok(())
}
