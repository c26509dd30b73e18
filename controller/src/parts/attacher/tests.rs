use std::time::Duration;

use chandler_crds::{Phase, Reason};
use serde_json::{Value, json};

use super::*;
use crate::base::in_tree::InTreePlugin;
use crate::base::names::{NODE_ID, PUBLISHED};
use crate::base::part::Part;
use crate::engine::{Lead, Takeover};
use crate::model::queue::Key;
use crate::testing::*;

fn planned(fixture: &Fixture) -> String {
    let target = |publication: &Publication| {
        format!("{}@{}", publication.volume_handle, publication.node_id)
    };
    summary(plan(&fixture.view(), &"va".into()), |step| match step {
        Step::MarkAttached(_) => "mark".to_owned(),
        Step::Attach(attach) => format!("attach {}", target(&attach.publication)),
        Step::Detach(_, calls) => {
            let call = |call: &Unpublish| match call.is_superseded {
                true => format!("({})", target(&call.publication)),
                false => target(&call.publication),
            };
            format!("detach {}.", calls.iter().map(call).collect::<Vec<_>>().join(" "))
        }
        Step::Report(_, problem) => format!("report {}", problem.reason),
        Step::Release(_) => "release".to_owned(),
    })
}

fn leaving(annotations: Value) -> Value {
    terminating(
        json!({ "metadata": { "finalizers": [ATTACHER_FINALIZER], "annotations": annotations } }),
    )
}

fn record(node_ids: &[&str]) -> String {
    node_ids
        .iter()
        .map(|id| json!({ "volumeHandle": "vol-0", "nodeID": id }))
        .collect::<Value>()
        .to_string()
}

#[test]
fn an_attachment_is_attached_reported_or_left_alone() {
    let inline = json!({ "accessModes": ["ReadWriteOnce"], "csi": { "driver": DRIVER, "volumeHandle": "inline" } });
    let cases = [
        (json!({}), json!({}), "attach vol-1@id-a"),
        (json!({ "spec": { "attacher": "other" } }), json!({}), "idle"),
        (json!({ "status": { "attached": true } }), json!({}), "idle"),
        (terminating(json!({})), json!({}), "idle"),
        (
            json!({ "spec": { "source": { "persistentVolumeName": null, "inlineVolumeSpec": inline } } }),
            json!({}),
            "attach inline@id-a",
        ),
        (
            json!({ "spec": { "source": { "inlineVolumeSpec": inline } } }),
            json!({}),
            "report InvalidVolume",
        ),
        (json!({ "spec": { "nodeName": "unknown" } }), json!({}), "report NodeLacksDriver"),
        (json!({}), terminating(json!({})), "report VolumeMissing"),
        (
            json!({}),
            json!({ "spec": { "accessModes": ["ReadWriteOnce", "ReadOnlyMany"] } }),
            "report InvalidVolume",
        ),
    ];
    for (attachment_change, volume_change, expected) in cases {
        assert_starts(
            &planned(
                Fixture::default()
                    .put::<Volume>(volume(volume_change))
                    .put::<Attachment>(attachment(attachment_change)),
            ),
            expected,
        );
    }
    assert_eq!(
        planned(
            Fixture::new(|_, driver| driver.publish = false)
                .put::<Attachment>(attachment(json!({})))
        ),
        "mark"
    );
}

#[test]
fn a_detach_undoes_everything_that_may_have_been_published() {
    let cases = [
        (
            json!({ PUBLISHED: record(&["id-a", "old", "older"]), NODE_ID: "id-a" }),
            "detach vol-0@id-a (vol-0@older) (vol-0@old).",
        ),
        (
            json!({ PUBLISHED: record(&["ours"]), NODE_ID: "by-go" }),
            "detach vol-0@id-a (vol-0@by-go) (vol-0@ours).",
        ),
        (json!({ NODE_ID: "old" }), "detach vol-1@id-a (vol-1@old)."),
        (json!({ NODE_ID: "id-a" }), "detach vol-1@id-a."),
        (json!({ PUBLISHED: record(&[""]), NODE_ID: "" }), "detach vol-1@id-a."),
        (json!({ PUBLISHED: "not JSON" }), "detach vol-1@id-a."),
    ];
    for (annotations, expected) in cases {
        assert_eq!(
            planned(
                Fixture::default()
                    .put::<Volume>(volume(json!({})))
                    .put::<Attachment>(attachment(leaving(annotations)))
            ),
            expected
        );
    }
}

#[test]
fn a_detach_needs_neither_pv_nor_node_but_never_an_empty_node_id() {
    let nowhere = |annotations| {
        attachment(merged(leaving(annotations), json!({ "spec": { "nodeName": "gone" } })))
    };
    let mut fixture = Fixture::default();
    assert_eq!(
        planned(fixture.put::<Attachment>(nowhere(json!({ PUBLISHED: record(&["id"]) })))),
        "detach vol-0@id."
    );
    assert_eq!(
        planned(fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(nowhere(json!({})))),
        "report NodeLacksDriver"
    );
}

#[test]
fn a_reported_problem_blocks_until_the_awaited_object_arrives() {
    let (mut fixture, key) = (Fixture::default(), Key::Attachment("va".into()));
    let error =
        json!({ "attachError": { "message": "node node-d has no CSINode entry for the driver" } });
    fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(attachment(
        json!({ "spec": { "nodeName": "node-d" }, "status": error }),
    ));
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::NodeLacksDriver)));
    fixture.add_node("d");
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
}

#[test]
fn a_node_id_that_a_live_attachment_records_is_not_unpublished() {
    let heir = attachment(json!({
        "metadata": { "name": "heir", "annotations": { NODE_ID: "shared" } },
        "spec": { "nodeName": "node-b" },
    }));
    let mut fixture = Fixture::default();
    fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(heir.clone());
    fixture
        .put::<Attachment>(attachment(leaving(json!({ PUBLISHED: record(&["shared", "id-a"]) }))));
    assert_eq!(planned(&fixture), "detach vol-0@id-a.");
    assert_eq!(
        planned(fixture.put::<Attachment>(terminating(heir))),
        "detach vol-0@id-a (vol-0@shared)."
    );
}

/// Takes over from a leader that vanished with `va` in this state, under a ten-minute timeout.
fn taken_over(change: Value) -> Fixture {
    let mut fixture = Fixture::default();
    let begun = attachment(json!({ "metadata": { "finalizers": [ATTACHER_FINALIZER] } }));
    fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(merged(begun, change));
    let takeover = Some(Takeover::new(Duration::from_mins(10)));
    fixture.begin_term(Part::Attacher, Lead { epoch: 2, takeover });
    fixture.state.caught_up(Part::Attacher);
    fixture
}

#[tokio::test(start_paused = true)]
async fn after_an_unclean_takeover_only_what_a_running_call_could_undo_waits() {
    let attached = || json!({ "status": { "attached": true } });
    let deleted = || attachment(merged(leaving(json!({})), attached()));
    let again = || attachment(json!({ "metadata": { "uid": "4" } }));
    let cases = [
        (attached(), deleted(), "detach", "detach"),
        (json!({}), attachment(json!({})), "attach", "attach"),
        (json!({}), deleted(), "AwaitingTakeover", "detach"),
        (terminating(attached()), deleted(), "detach", "detach"),
        (terminating(attached()), again(), "AwaitingTakeover", "attach"),
    ];
    for (left_behind, change, at_first, later) in cases {
        let mut fixture = taken_over(left_behind);
        assert_starts(&planned(fixture.put::<Attachment>(change)), at_first);
        tokio::time::advance(Duration::from_secs(20)).await;
        assert_starts(&planned(&fixture), later);
    }
}

#[tokio::test(start_paused = true)]
async fn a_publish_waits_for_a_delayed_detach_but_not_for_ever() {
    let mut fixture = taken_over(merged(
        leaving(json!({})),
        json!({ "metadata": { "name": "old" }, "spec": { "nodeName": "node-b" } }),
    ));
    assert_starts(&planned(fixture.put::<Attachment>(attachment(json!({})))), "AwaitingDetach");
    tokio::time::advance(Duration::from_secs(29)).await;
    assert_starts(&planned(&fixture), "AwaitingDetach");
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_starts(&planned(&fixture), "attach");
}

#[test]
fn a_pv_keeps_the_finalizer_until_it_is_deleted_and_no_driver_has_it_attached() {
    let (mut fixture, key) = (Fixture::default(), Key::ReleaseVolume("pvc-1".into()));
    let (held, foreign) = (
        volume(json!({ "metadata": { "finalizers": [ATTACHER_FINALIZER] } })),
        attachment(json!({ "spec": { "attacher": "other" } })),
    );
    assert!(fixture.put::<Volume>(held.clone()).standing(&key).is_none());
    assert!(
        fixture
            .put::<Attachment>(foreign.clone())
            .put::<Volume>(terminating(held))
            .standing(&key)
            .is_none()
    );
    assert!(fixture.delete::<Attachment>(foreign).standing(&key).is_some());
}

/// The calls that detach an in-tree PV, after one publish to `id-a`.
fn in_tree_detach(plugin: InTreePlugin, volume: Value, published: Value) -> Vec<Unpublish> {
    let settings = migrated_settings(plugin);
    let published = json!([merged(published, json!({ "nodeID": "id-a" }))]).to_string();
    let change = json!({
        "metadata": {
            "finalizers": [settings.attacher_finalizer],
            "annotations": { PUBLISHED: published, NODE_ID: "id-a" },
        },
        "spec": { "attacher": plugin.rules().driver },
    });
    let mut fixture = Fixture::with_settings(settings);
    fixture.put::<Volume>(volume).put::<Attachment>(terminating(attachment(change)));
    match plan(&fixture.view(), &"va".into()).map(|work| work.step) {
        Ok(Step::Detach(_, calls)) => calls,
        _ => panic!("{}", planned(&fixture)),
    }
}

#[test]
fn a_detach_follows_a_corrected_zone_label_but_not_another_disk() {
    let plugin = InTreePlugin::GcePd;
    let handle = |zone| format!("projects/UNSPECIFIED/zones/{zone}/disks/d");
    let cases = [
        ("d", "a-b-c", vec![(handle("a-b-c"), false)]),
        ("d", "a-b-d", vec![(handle("a-b-d"), false), (handle("a-b-c"), true)]),
        ("other", "a-b-d", vec![(handle("a-b-c"), false)]),
    ];
    for (disk, zone, expected) in cases {
        let labels = json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": zone } } });
        let volume = merged(in_tree_volume(plugin, json!({ "pdName": disk })), labels);
        let calls = in_tree_detach(plugin, volume, json!({ "volumeHandle": handle("a-b-c") }));
        let calls: Vec<_> = calls
            .iter()
            .map(|call| (call.publication.volume_handle.to_string(), call.is_superseded))
            .collect();
        assert_eq!(calls, expected);
    }
}

#[test]
fn a_detach_follows_a_replaced_portworx_secret() {
    let plugin = InTreePlugin::Portworx;
    let annotations = json!({
        "openstorage.io/auth-secret-namespace": "ns",
        "openstorage.io/auth-secret-name": "new",
    });
    let volume = merged(
        in_tree_volume(plugin, json!({ "volumeID": "v" })),
        json!({ "metadata": { "annotations": annotations } }),
    );
    let old = json!({ "volumeHandle": "v", "secretRef": { "namespace": "ns", "name": "old" } });
    let calls: Vec<_> = in_tree_detach(plugin, volume, old)
        .into_iter()
        .map(|call| (call.publication.secret_ref.unwrap().to_string(), call.is_superseded))
        .collect();
    assert_eq!(calls, [("ns/new".to_owned(), false), ("ns/old".to_owned(), true)]);
}
