use chandler_crds::{Phase, Reason};
use serde_json::{Value, json};

use super::*;
use crate::base::in_tree::InTreePlugin;
use crate::cache::Pod;
use crate::clients::cluster::Event;
use crate::model::queue::Key;
use crate::testing::*;

fn expansion(fixture: &Fixture) -> String {
    summary(plan_expand(&fixture.view(), &claim_id().key), |step| match step {
        ExpandStep::Expand(expansion) => format!("to {}", expansion.target / GIB),
        ExpandStep::ForgetOldSize(_) => "forget".to_owned(),
    })
}

/// A claim of 1Gi that now asks for 5Gi, on a PV of `size` GiB.
fn growing(fixture: &mut Fixture, size: i64, status: Value) -> &mut Fixture {
    fixture.put::<Volume>(volume(
        json!({ "spec": { "capacity": { "storage": format!("{size}Gi") } } }),
    ));
    fixture.put::<Claim>(bound_claim(
        json!({ "spec": { "resources": { "requests": { "storage": "5Gi" } } }, "status": status }),
    ))
}

fn allocated(size: i64, status: Option<&str>) -> Value {
    json!({ "allocatedResources": { "storage": format!("{size}Gi") }, "allocatedResourceStatuses": { "storage": status } })
}

fn awaiting_node() -> Value {
    json!({ "conditions": [{ "type": "FileSystemResizePending", "status": "True" }] })
}

#[test]
fn the_target_follows_the_status_and_the_pvs_size() {
    let cases = [
        (1, json!({}), "to 5"),
        (1, allocated(3, None), "to 5"),
        (6, allocated(6, None), "to 6"),
        (5, allocated(1, None), "to 5"),
        (5, json!({}), "to 5"),
        (5, awaiting_node(), "idle"),
        (1, allocated(3, Some("ControllerResizeInProgress")), "to 3"),
        (6, allocated(6, Some("ControllerResizeInProgress")), "to 6"),
        (1, allocated(9, Some("ControllerResizeInfeasible")), "to 5"),
        (6, allocated(9, Some("ControllerResizeInfeasible")), "to 9"),
        (1, allocated(3, Some("NodeResizePending")), "to 3"),
        (3, allocated(3, Some("NodeResizeInProgress")), "idle"),
        (5, allocated(5, Some("NodeResizePending")), "idle"),
        (3, allocated(3, Some("NodeResizeInfeasible")), "to 3"),
        (6, allocated(6, Some("NodeResizeInfeasible")), "to 6"),
        (5, json!({ "capacity": { "storage": "5Gi" } }), "idle"),
    ];
    for (size, status, expected) in cases {
        assert_eq!(
            expansion(growing(&mut Fixture::default(), size, status.clone())),
            expected,
            "{size} {status}"
        );
    }
}

#[test]
fn the_target_is_the_request_after_a_final_error_or_without_the_recovery_feature() {
    let mut fixture = Fixture::default();
    growing(&mut fixture, 1, allocated(9, Some("ControllerResizeInProgress")));
    fixture
        .state
        .resizer
        .note_calls(&fixture.state.cache, &claim_id().key, |calls| calls.expansion_failed = true);
    assert_eq!(expansion(&fixture), "to 5");

    let mut node_only =
        Fixture::new(|_, driver| (driver.controller_expand, driver.node_expand) = (false, true));
    assert_eq!(
        expansion(growing(&mut node_only, 6, allocated(6, Some("NodeResizeInfeasible")))),
        "to 5"
    );

    let mut legacy = Fixture::new(|config, _| config.gates.recover_expansion_failure = false);
    assert_eq!(
        expansion(growing(&mut legacy, 1, allocated(3, Some("ControllerResizeInProgress")))),
        "to 5"
    );
    assert_eq!(expansion(growing(&mut legacy, 5, awaiting_node())), "idle");
}

#[test]
fn only_our_volume_of_this_very_claim_is_expanded() {
    for change in [json!({ "csi": { "driver": "other" } }), json!({ "claimRef": { "uid": "9" } })] {
        assert_eq!(
            expansion(
                growing(&mut Fixture::default(), 1, json!({}))
                    .put::<Volume>(volume(json!({ "spec": change })))
            ),
            "idle"
        );
    }
}

#[test]
fn the_old_size_is_forgotten_once_the_claim_has_caught_up() {
    let noted = |size| {
        volume(
            json!({ "metadata": { "annotations": { crate::base::names::PRE_RESIZE_CAPACITY: "1Gi" } }, "spec": { "capacity": { "storage": size } } }),
        )
    };
    let mut fixture = Fixture::default();
    assert_eq!(
        expansion(fixture.put::<Claim>(bound_claim(json!({}))).put::<Volume>(noted("2Gi"))),
        "idle"
    );
    assert_eq!(expansion(fixture.put::<Volume>(noted("1Gi"))), "forget");
}

#[test]
fn an_expansion_refused_as_in_use_is_woken_by_the_end_of_its_pod() {
    let (mut fixture, key) = (Fixture::default(), Key::Expand(claim_id().key));
    let volumes =
        json!([{ "name": "v", "persistentVolumeClaim": { "claimName": claim_id().key.name } }]);
    let pod = json!({ "metadata": { "namespace": "ns", "name": "web-0" }, "spec": { "nodeName": "n1", "volumes": volumes } });
    let state = &mut growing(&mut fixture, 1, json!({})).state;
    state.resizer.note_calls(&state.cache, &claim_id().key, |calls| calls.in_use = true);
    let (started, ended) = (fixture.wire::<Pod>(pod.clone()), fixture.wire::<Pod>(pod));
    in_use::ingest(&mut fixture.state, &"ns".into(), Event::Put(started));
    // A list that never ends would never tell of the pod's end.
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
    in_use::ingest(&mut fixture.state, &"ns".into(), Event::Following);
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::VolumeInUse)));
    in_use::ingest(&mut fixture.state, &"ns".into(), Event::Deleted(ended));
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
}

#[test]
fn a_modification_that_may_be_under_way_is_finished_before_another_begins() {
    let state = |status| json!({ "modifyVolumeStatus": { "status": status, "targetVolumeAttributesClassName": "silver" } });
    let modifying = json!({ "conditions": [{ "type": "ModifyingVolume", "status": "True" }] });
    let cases = [
        ("", json!({}), false, "idle"),
        ("gold", json!({ "currentVolumeAttributesClassName": "gold" }), false, "idle"),
        ("gold", json!({}), false, "gold"),
        ("gold", state("Pending"), false, "gold"),
        ("gold", state("Infeasible"), true, "gold"),
        ("gold", state("InProgress"), false, "silver"),
        ("gold", state("InProgress"), true, "gold"),
        ("", state("InProgress"), true, "silver"),
        ("", merged(state("Infeasible"), modifying), true, "cancel"),
        ("", state("Infeasible"), true, "idle"),
    ];
    for (wanted, status, has_failed, expected) in cases {
        let mut fixture = Fixture::default();
        fixture.put::<Volume>(volume(json!({}))).put::<Claim>(bound_claim(
            json!({ "spec": { "volumeAttributesClassName": wanted }, "status": status }),
        ));
        fixture.state.resizer.note_calls(&fixture.state.cache, &claim_id().key, |calls| {
            calls.modification_failed = has_failed
        });
        let planned = summary(plan_modify(&fixture.view(), &claim_id().key), |step| match step {
            ModifyStep::Modify(modification) => modification.class.into(),
            ModifyStep::Cancel(_) => "cancel".to_owned(),
        });
        assert_eq!(planned, expected, "{wanted} {status} {has_failed}");
    }
}

#[test]
fn an_in_tree_volume_grows_once_its_claim_names_the_driver_as_its_resizer() {
    let plugin = InTreePlugin::Cinder;
    let mut fixture = Fixture::with_settings(migrated_settings(plugin));
    fixture.put::<Volume>(in_tree_volume(plugin, json!({ "volumeID": "v" })));
    for (resizer, expected) in
        [(plugin.provisioner(), "NotHandedOver"), (plugin.rules().driver, "to 5")]
    {
        fixture.put::<Claim>(bound_claim(json!({
            "metadata": { "annotations": { "volume.kubernetes.io/storage-resizer": resizer } },
            "spec": { "resources": { "requests": { "storage": "5Gi" } } },
        })));
        assert_starts(&expansion(&fixture), expected);
    }
}
