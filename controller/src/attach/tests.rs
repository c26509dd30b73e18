use chandler_crds::{Phase, Reason};
use serde_json::{Value, json};

use super::*;
use crate::config::Part;
use crate::engine::Lead;
use crate::names::{NODE_ID, PUBLISHED};
use crate::queue::Key;
use crate::testing::*;

fn planned(fixture: &Fixture) -> String {
    let target = |publication: &Publication| {
        format!("{}@{}", publication.volume_handle, publication.node_id)
    };
    summary(plan(&fixture.view(), &"va".into()), |step| match step {
        Step::MarkAttached(_) => "mark".to_owned(),
        Step::Attach(attach) => format!("attach {}", target(&attach.publication)),
        Step::Detach(_, publications) => {
            format!("detach {}.", publications.iter().map(target).collect::<Vec<_>>().join(" "))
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
            json!({ PUBLISHED: record(&["old", "new"]), NODE_ID: "new" }),
            "detach vol-0@old vol-0@new.",
        ),
        (
            json!({ PUBLISHED: record(&["ours"]), NODE_ID: "by-go" }),
            "detach vol-0@ours vol-0@by-go.",
        ),
        (json!({ NODE_ID: "old" }), "detach vol-1@old vol-1@id-a."),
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
fn after_an_unclean_takeover_only_a_detach_waits() {
    let (mut fixture, key) = (Fixture::default(), Key::Attachment("va".into()));
    fixture.state.begin_term(Part::Attacher, Lead { epoch: 2, may_undo: false });
    assert_starts(
        &planned(fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(attachment(json!({})))),
        "attach",
    );
    assert_eq!(
        fixture.put::<Attachment>(attachment(leaving(json!({})))).standing(&key),
        Some((Phase::Blocked, Reason::AwaitingTakeover))
    );
    fixture.state.finish_takeover(Part::Attacher);
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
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
