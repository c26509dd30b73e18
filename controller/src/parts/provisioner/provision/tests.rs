use chandler_crds::{Phase, Reason};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tonic::Code;

use super::conclude::suspicion;
use super::create::{AfterFailure, judge};
use super::fate::Suspicion;
use super::source::{GrantSpec, check_clone, check_restore};
use super::*;
use crate::base::config::Config;
use crate::base::in_tree::InTreePlugin;
use crate::base::names::{CLONE_FINALIZER, SELECTED_NODE, SNAPSHOT_FINALIZER};
use crate::cache::{Class, CsiNode, Node, Snapshot, SnapshotContent, SourceKind, Volume};
use crate::clients::cluster::ObjectKey;
use crate::clients::driver::DriverError;
use crate::model::journal::{Origin, Progress};
use crate::model::queue::Key;
use crate::testing::*;

fn planned(fixture: &Fixture) -> String {
    summary(plan(&fixture.view(), &claim_id()), |step| match step {
        Step::Create(Draft { topology: None, .. }) => "create anywhere".to_owned(),
        Step::Create(Draft { topology: Some(topology), .. }) => {
            format!(
                "create in {}.",
                topology
                    .preferred()
                    .map(|segment| segment.get("zone").unwrap().as_str())
                    .collect::<String>()
            )
        }
        Step::HandBack { at_once, problem, .. } => {
            format!("hand back {}: {}", if at_once { "now" } else { "later" }, problem.message)
        }
        other => format!("{other:?}"),
    })
}

fn on_node(node: &str) -> Value {
    json!({ "metadata": { "annotations": { SELECTED_NODE: node } } })
}

fn allowing(zones: &[&str]) -> Value {
    json!({ "allowedTopologies": [{ "matchLabelExpressions": [{ "key": "zone", "values": zones }] }] })
}

fn from(kind: &str, group: Option<&str>) -> Value {
    json!({ "spec": { "dataSource": { "apiGroup": group, "kind": kind, "name": "origin" } } })
}

#[test]
fn only_our_unbound_claims_are_provisioned_and_a_fault_names_its_field() {
    let late = json!({ "volumeBindingMode": "WaitForFirstConsumer" });
    let annotated = |annotations: Value| json!({ "metadata": { "annotations": annotations } });
    let provisioner =
        |name: Value| annotated(json!({ "volume.kubernetes.io/storage-provisioner": name }));
    let beta_provisioner =
        annotated(json!({ "volume.beta.kubernetes.io/storage-provisioner": DRIVER }));
    let size = |size: &str| json!({ "spec": { "resources": { "requests": { "storage": size } } } });
    let foreign_source = json!({ "spec": { "dataSourceRef": { "kind": "PersistentVolumeClaim", "name": "x", "namespace": "other" } } });
    let cases = [
        (json!({}), json!({}), "create"),
        (json!({}), terminating(json!({})), "create"),
        (json!({}), json!({ "spec": { "volumeName": "x" } }), "idle"),
        (json!({}), json!({ "spec": { "storageClassName": "" } }), "idle"),
        (json!({ "provisioner": "other" }), json!({}), "idle"),
        (json!({}), provisioner(Value::Null), "NotHandedOver"),
        (json!({}), merged(claim(provisioner(Value::Null)), beta_provisioner), "create"),
        (
            json!({}),
            annotated(json!({ "volume.beta.kubernetes.io/storage-class": "absent" })),
            "ClassMissing: class absent",
        ),
        (late.clone(), json!({}), "AwaitingScheduler"),
        (late.clone(), on_node("node-b"), "create in bca."),
        (
            late,
            annotated(json!({ "volume.alpha.kubernetes.io/selected-node": "node-c" })),
            "create in cab.",
        ),
        (json!({}), json!({ "spec": { "selector": {} } }), "InvalidClaim: spec.selector"),
        (json!({}), size("1e19"), "InvalidClaim: spec.resources.requests.storage does not fit"),
        (
            json!({}),
            size("9223372036854775807"),
            "InvalidClaim: spec.resources.requests.storage does not fit",
        ),
        (
            json!({ "parameters": { "csi.storage.k8s.io/x": "y" } }),
            json!({}),
            "InvalidClass: class fast: parameter csi.storage.k8s.io/x",
        ),
        (json!({}), from("Backup", Some("example.com")), "AwaitingPopulator"),
        (json!({}), foreign_source, "InvalidClaim: spec.dataSourceRef.namespace"),
    ];
    for (class_change, claim_change, expected) in cases {
        assert_starts(
            &planned(
                Fixture::default()
                    .put::<Class>(class(class_change))
                    .put::<Claim>(claim(claim_change)),
            ),
            expected,
        );
    }
}

#[test]
fn a_claim_that_needs_what_the_driver_lacks_is_refused() {
    let gold = json!({ "spec": { "volumeAttributesClassName": "gold" } });
    for change in [
        from("PersistentVolumeClaim", None),
        from("VolumeSnapshot", Some("snapshot.storage.k8s.io")),
        gold,
    ] {
        let mut fixture = Fixture::new(|_, driver| {
            (driver.clone, driver.snapshot, driver.modify) = (false, false, false)
        });
        assert_starts(&planned(fixture.put::<Claim>(claim(change))), "Unsupported");
    }
}

#[test]
fn topology_follows_the_selected_node_the_class_and_the_flags() {
    type Flags = fn(&mut Config);
    let (plain, strict, no_immediate): (Flags, Flags, Flags) = (
        |_| {},
        |config| config.provisioner.strict_topology = true,
        |config| config.provisioner.immediate_topology = false,
    );
    let cases = [
        (strict, json!({}), on_node("node-b"), "create in b."),
        (strict, allowing(&["a", "b"]), on_node("node-b"), "create in b."),
        (
            strict,
            allowing(&["a"]),
            on_node("node-b"),
            "hand back later: node node-b (zone=b) is outside",
        ),
        (plain, allowing(&["d", "b", "a"]), on_node("node-b"), "create in bda."),
        (plain, allowing(&["a"]), on_node("node-b"), "hand back later"),
        (plain, json!({}), on_node("node-c"), "create in cab."),
        (plain, json!({}), on_node("unknown"), "hand back now"),
        (plain, allowing(&["c", "b"]), json!({}), "create in cb."),
        (no_immediate, allowing(&["c"]), json!({}), "create in c."),
        (plain, json!({}), json!({}), "create in abc."),
        (no_immediate, json!({}), json!({}), "create anywhere"),
        (
            |config| config.gates.topology = false,
            allowing(&["a"]),
            on_node("node-b"),
            "create anywhere",
        ),
    ];
    for (flags, class_change, claim_change, expected) in cases {
        let mut fixture = Fixture::new(|config, _| flags(config));
        assert_starts(
            &planned(fixture.put::<Class>(class(class_change)).put::<Claim>(claim(claim_change))),
            expected,
        );
    }
}

#[test]
fn a_node_without_the_driver_or_its_label_gets_time_before_the_claim_is_handed_back() {
    let mut fixture = Fixture::default();
    fixture
        .put::<Claim>(claim(on_node("node-a")))
        .put::<Node>(json!({ "metadata": { "name": "node-a" } }));
    assert_starts(
        &planned(&fixture),
        "hand back later: node node-a lacks the driver's topology label zone",
    );
    fixture
        .put::<CsiNode>(json!({ "metadata": { "name": "node-a" }, "spec": { "drivers": null } }));
    assert_starts(&planned(&fixture), "hand back later: node node-a has no CSINode entry");
}

#[test]
fn a_claim_is_woken_by_its_class_and_waits_for_the_binder_once_its_pv_exists() {
    let (mut fixture, key) = (Fixture::default(), Key::Provision(claim_id()));
    fixture.delete::<Class>(class(json!({}))).put::<Claim>(claim(json!({})));
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::ClassMissing)));
    assert_eq!(
        fixture.put::<Class>(class(json!({}))).standing(&key),
        Some((Phase::Queued, Reason::AwaitingWorker))
    );
    assert_eq!(
        fixture.put::<Volume>(volume(json!({}))).standing(&key),
        Some((Phase::Provisioned, Reason::AwaitingBinder))
    );
    assert_eq!(fixture.put::<Claim>(bound_claim(json!({}))).standing(&key), None);
}

#[test]
fn only_a_certain_refusal_ends_an_entry() {
    let uncertain = |exhausted| Progress::Uncertain { exhausted };
    let open = |exhausted| AfterFailure::StillOpen(uncertain(exhausted));
    let cases = [
        (Progress::Unsent, Code::NotFound, AfterFailure::Refused),
        (Progress::Unsent, Code::ResourceExhausted, AfterFailure::Refused),
        (Progress::Unsent, Code::DeadlineExceeded, open(0)),
        (Progress::Unsent, Code::Aborted, open(0)),
        (uncertain(0), Code::NotFound, open(0)),
        (uncertain(2), Code::InvalidArgument, open(0)),
        (uncertain(2), Code::Unavailable, open(0)),
        (uncertain(0), Code::ResourceExhausted, open(1)),
        (uncertain(2), Code::ResourceExhausted, AfterFailure::Refused),
    ];
    for (before, code, expected) in cases {
        assert_eq!(
            judge(&before, &DriverError { code, message: String::new() }),
            expected,
            "{before:?} {code:?}"
        );
    }
}

#[test]
fn a_volume_that_something_else_may_have_served_is_suspect() {
    let ago = |minutes| crate::base::clock::now() - SignedDuration::from_mins(minutes);
    let (own, earlier) =
        (Origin::ThisTerm { claim_created: Timestamp::UNIX_EPOCH }, Origin::EarlierTerm);
    assert_eq!(suspicion(earlier, ago(59), None, false), None);
    assert_eq!(suspicion(earlier, ago(10), Some(ago(11)), false), None);
    assert_eq!(suspicion(own, ago(1), None, true), None);
    assert_eq!(suspicion(earlier, ago(10), Some(ago(9)), false), Some(Suspicion::GoSidecar));
    assert_eq!(suspicion(own, ago(61), None, false), Some(Suspicion::Age));
    assert_eq!(suspicion(Origin::Unknown, ago(1), None, false), Some(Suspicion::UnknownOrigin));
    assert_eq!(suspicion(earlier, ago(1), None, true), Some(Suspicion::Namesake));
}

fn draft_from(fixture: &mut Fixture, source: Value) -> (Draft, Source) {
    let Ok(crate::engine::Work { step: Step::Create(draft), .. }) =
        plan(&fixture.put::<Claim>(claim(source)).view(), &claim_id())
    else {
        panic!("the claim is not ready")
    };
    let source = draft.claim.source.as_deref().unwrap().clone();
    (draft, source)
}

fn verdict(result: Result<SmolStr, Problem>) -> String {
    result.map_or_else(|problem| problem.message, Into::into)
}

#[test]
fn a_clone_needs_a_bound_source_of_this_driver_that_it_can_hold() {
    let cases = [
        (json!({}), json!({}), "vol-1"),
        (terminating(json!({})), json!({}), "is being deleted"),
        (json!({ "status": { "phase": "Pending" } }), json!({}), "is not bound"),
        (json!({ "spec": { "storageClassName": "" } }), json!({}), "vol-1"),
        (
            json!({ "spec": { "resources": { "requests": { "storage": "2Gi" } } } }),
            json!({}),
            "asks for 2Gi",
        ),
        (json!({}), json!({ "spec": { "claimRef": { "uid": "9" } } }), "another claim"),
        (
            json!({}),
            json!({ "spec": { "csi": { "driver": "other" } } }),
            "not a volume of this driver",
        ),
        (json!({}), json!({ "spec": { "volumeMode": "Block" } }), "volumeMode Block"),
    ];
    for (claim_change, volume_change, expected) in cases {
        let mut fixture = Fixture::default();
        let (draft, source) = draft_from(&mut fixture, from("PersistentVolumeClaim", None));
        let (original, volume) =
            (fixture.record(bound_claim(claim_change)), fixture.record(volume(volume_change)));
        let verdict = verdict(check_clone(&draft, &source, &original, Some(&volume)));
        assert!(verdict.contains(expected), "{verdict}");
    }
}

fn snapshot(change: Value) -> Value {
    let status = json!({ "readyToUse": true, "boundVolumeSnapshotContentName": "content", "restoreSize": "1Gi" });
    merged(
        json!({ "metadata": { "namespace": "ns", "name": "origin", "uid": "5" }, "status": status }),
        change,
    )
}

#[test]
fn a_restore_needs_a_ready_snapshot_whose_content_is_bound_to_it() {
    let block = json!({ "spec": { "sourceVolumeMode": "Block" } });
    let consent = json!({ "metadata": { "annotations": { "snapshot.storage.kubernetes.io/allow-volume-mode-change": "T" } } });
    let cases = [
        (json!({}), json!({}), "snap-1"),
        (json!({ "status": { "readyToUse": false } }), json!({}), "not ready"),
        (json!({}), json!({ "status": null }), "not ready"),
        (terminating(json!({})), json!({}), "is being deleted"),
        (
            terminating(json!({ "metadata": { "finalizers": [SNAPSHOT_FINALIZER] } })),
            json!({}),
            "snap-1",
        ),
        (json!({ "status": { "restoreSize": 2 * GIB } }), json!({}), "restoreSize of 2Gi"),
        (json!({}), json!({ "spec": { "volumeSnapshotRef": { "uid": "9" } } }), "another snapshot"),
        (json!({}), json!({ "spec": { "driver": "other" } }), "another driver"),
        (json!({}), block.clone(), "allow-volume-mode-change"),
        (json!({}), merged(block, consent), "snap-1"),
    ];
    for (snapshot_change, content_change, expected) in cases {
        let mut fixture = Fixture::default();
        let (draft, source) =
            draft_from(&mut fixture, from("VolumeSnapshot", Some("snapshot.storage.k8s.io")));
        let spec =
            json!({ "driver": DRIVER, "volumeSnapshotRef": snapshot(json!({}))["metadata"] });
        let content: SnapshotContent = fixture.record(merged(
            json!({ "spec": spec, "status": { "snapshotHandle": "snap-1" } }),
            content_change,
        ));
        let verdict = verdict(check_restore(
            &draft,
            &source,
            &fixture.record(snapshot(snapshot_change)),
            Some(&content),
            true,
        ));
        assert!(verdict.contains(expected), "{verdict}");
    }
}

#[test]
fn a_grant_must_name_both_the_claims_namespace_and_the_source() {
    let source = Source { kind: SourceKind::Snapshot, key: ObjectKey::new("other", "origin") };
    let allows = |from: Value, to: Value| {
        let from = merged(
            json!({ "group": "", "kind": "PersistentVolumeClaim", "namespace": "ns" }),
            from,
        );
        let to =
            merged(json!({ "group": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot" }), to);
        serde_json::from_value::<GrantSpec>(json!({ "from": [from], "to": [to] }))
            .unwrap()
            .allows("ns", &source)
    };
    assert!(allows(json!({}), json!({})) && allows(json!({}), json!({ "name": "origin" })));
    assert!(
        !allows(json!({ "namespace": "x" }), json!({}))
            && !allows(json!({ "kind": "Pod" }), json!({}))
    );
    assert!(
        !allows(json!({}), json!({ "name": "x" })) && !allows(json!({}), json!({ "group": "" }))
    );
}

#[test]
fn a_source_is_released_when_no_unbound_claim_copies_it() {
    let release =
        |kind| Key::ReleaseSource(Box::new(Source { kind, key: ObjectKey::new("ns", "origin") }));
    let (mut fixture, restore) =
        (Fixture::default(), from("VolumeSnapshot", Some("snapshot.storage.k8s.io")));
    fixture
        .put::<Claim>(claim(restore.clone()))
        .put::<Snapshot>(snapshot(json!({ "metadata": { "finalizers": [SNAPSHOT_FINALIZER] } })));
    assert!(fixture.standing(&release(SourceKind::Snapshot)).is_none());
    assert!(
        fixture
            .put::<Claim>(bound_claim(restore))
            .standing(&release(SourceKind::Snapshot))
            .is_some()
    );

    let original =
        bound_claim(json!({ "metadata": { "name": "origin", "finalizers": [CLONE_FINALIZER] } }));
    assert!(fixture.put::<Claim>(original.clone()).standing(&release(SourceKind::Claim)).is_none());
    fixture
        .put::<Claim>(claim(from("PersistentVolumeClaim", None)))
        .put::<Claim>(terminating(original));
    assert_eq!(
        fixture.standing(&release(SourceKind::Claim)),
        Some((Phase::Blocked, Reason::StillCopying))
    );
    assert_eq!(
        fixture.delete::<Claim>(claim(json!({}))).standing(&release(SourceKind::Claim)),
        Some((Phase::Queued, Reason::AwaitingWorker))
    );
}

#[test]
fn a_claim_of_an_in_tree_class_is_served_once_migrated_if_an_in_tree_pv_can_hold_it() {
    use InTreePlugin::{Cinder, Portworx};
    let copy = || json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": "other" } });
    let cases = [
        (Cinder, false, json!({}), "NotHandedOver"),
        (Cinder, true, json!({}), "create"),
        (Cinder, true, json!({ "volumeAttributesClassName": "gold" }), "InTreeVolume"),
        (Cinder, true, copy(), "InTreeVolume"),
        (Portworx, true, copy(), "create"),
    ];
    for (plugin, is_migrated, spec, expected) in cases {
        let mut settings = migrated_settings(plugin);
        settings.capabilities.topology = false;
        let annotations = json!({
            "volume.kubernetes.io/storage-provisioner": plugin.provisioner(),
            "pv.kubernetes.io/migrated-to": is_migrated.then_some(&settings.driver),
        });
        let mut fixture = Fixture::with_settings(settings);
        fixture.put::<Class>(class(json!({ "provisioner": plugin.provisioner() })));
        fixture.put::<Claim>(claim(
            json!({ "metadata": { "annotations": annotations }, "spec": spec }),
        ));
        assert_starts(&planned(&fixture), expected);
    }
}
