use std::time::Duration;

use chandler_crds::{Phase, Reason};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::base::clock;
use crate::base::names::{CONTENT_FINALIZER, GROUP_CONTENT_FINALIZER, OTHER_SNAPSHOTS};
use crate::cache::content::Member;
use crate::cache::{GroupClass, GroupContent, SingleClass, SingleContent};
use crate::clients::cluster::{Event, GROUPS_V1BETA1};
use crate::model::snapshotter::LastCreate;
use crate::testing::{DRIVER, Fixture, assert_starts, merged, settings, summary, terminating};

const CREATING: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
const RELEASED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
const MEMBER: &str = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle";

fn fixture(lists: bool) -> Fixture {
    let mut settings = settings(|_, _| {});
    settings.snapshot_capabilities.list = lists;
    let mut fixture = Fixture::with_settings(settings);
    let classes = [
        ("gold", DRIVER, json!({ "tier": "1", "csi.storage.k8s.io/snapshotter-secret-name": "s" })),
        ("typo", DRIVER, json!({ "tier": "2", "csi.storage.k8s.io/snapshoter-secret-name": "s" })),
        ("foreign", "other", json!({ "tier": "3" })),
    ];
    for (name, driver, parameters) in classes {
        let class =
            json!({ "metadata": { "name": name }, "driver": driver, "parameters": parameters });
        fixture.put::<SingleClass>(class);
    }
    fixture
}

fn content(changes: &[&Value]) -> Value {
    let content = json!({
        "metadata": { "name": "c", "uid": "1", "finalizers": [CONTENT_FINALIZER] },
        "spec": {
            "driver": DRIVER,
            "deletionPolicy": "Delete",
            "source": { "volumeHandle": "vol-1" },
            "volumeSnapshotClassName": "gold",
            "volumeSnapshotRef": { "namespace": "ns", "name": "nightly", "uid": "7" },
        },
    });
    changes.iter().fold(content, |content, change| merged(content, (*change).clone()))
}

fn group(status: Value) -> Value {
    json!({
        "metadata": { "name": "g", "uid": "2", "finalizers": [GROUP_CONTENT_FINALIZER] },
        "spec": { "driver": DRIVER, "source": { "volumeHandles": ["vol-1"] } },
        "status": status,
    })
}

fn annotated(key: &str, value: &str) -> Value {
    json!({ "metadata": { "annotations": { key: value } } })
}

fn of_class(name: &str) -> Value {
    json!({ "spec": { "volumeSnapshotClassName": name } })
}

fn planned(fixture: &Fixture) -> String {
    summary(plan(&fixture.view(), ContentKind::Single, &"c".into()), |step| match step.action {
        Action::Create(it) => format!("create {} {:?}", it.name, it.parameters),
        Action::Settle(it) => format!("settle {} {:?}", it.name, it.parameters),
        Action::LookUp(target, _) => format!("look up {}", target.handle),
        Action::Report(problem) => format!("report {}: {}", problem.reason, problem.message),
        Action::Delete(Deletion { stored, others, .. }) => {
            let others: Vec<_> = others.into_iter().map(|other| other.handle).collect();
            format!("delete {:?} and {others:?}", stored.map(|stored| stored.handle))
        }
        other => format!("{other:?}"),
    })
}

#[test]
fn each_state_of_a_content_has_its_step() {
    let creating = &annotated(CREATING, "yes");
    let deleted = &terminating(json!({}));
    let due = &terminating(annotated(RELEASED, "yes"));
    let uploading = &json!({ "status": { "snapshotHandle": "s1", "readyToUse": false } });
    let ready = &json!({ "status": { "snapshotHandle": "s1", "readyToUse": true } });
    let existing =
        &json!({ "spec": { "source": { "volumeHandle": null, "snapshotHandle": "s2" } } });
    let unbound = &json!({ "spec": { "volumeSnapshotRef": { "uid": null } } });
    let retained = &json!({ "spec": { "deletionPolicy": "Retain" } });
    let member = &annotated(MEMBER, "g1");
    let other = &annotated(OTHER_SNAPSHOTS, r#"[{"handle":"s3"}]"#);
    let (typo, missing, foreign) = (&of_class("typo"), &of_class("none"), &of_class("foreign"));
    let let_go = &json!({ "metadata": { "finalizers": ["another"] } });
    let just_deleted = &json!({ "metadata": { "deletionTimestamp": clock::now() } });
    let anothers = &json!({ "spec": { "driver": "other" } });
    let cases: &[(&[&Value], &str)] = &[
        (&[], r#"create snapshot-7 {"tier": "1"}"#),
        (&[anothers], "idle"),
        (&[uploading, creating], "create"),
        (&[ready], "idle"),
        (&[ready, creating], "Unmark"),
        (&[typo], "report InvalidSnapshot: class typo: parameter csi.storage.k8s.io/snapshoter"),
        (&[missing], "report SnapshotClassMissing"),
        (&[foreign], "report InvalidSnapshot: VolumeSnapshotClass foreign has the driver other"),
        (&[unbound], "report InvalidSnapshot"),
        (&[uploading, missing], "look up s1"),
        (&[uploading, other], "look up s1"),
        (&[existing], "look up s2"),
        (&[existing, missing], "report SnapshotClassMissing"),
        (&[member], "AwaitingGroup"),
        (&[member, uploading], "look up s1"),
        (&[deleted], "create"),
        (&[ready, just_deleted], "AwaitingRelease"),
        (&[ready, deleted], "AwaitRelease"),
        (&[due], "delete None and []"),
        (&[due, typo], "delete None and []"),
        (&[due, creating], r#"settle snapshot-7 {"tier": "1"}"#),
        (&[due, creating, typo], r#"settle snapshot-7 {"tier": "2"}"#),
        (&[due, creating, missing], "settle snapshot-7 {}"),
        (&[due, creating, uploading], "settle"),
        (&[due, creating, retained], "delete None and []"),
        (&[due, creating, ready], r#"delete Some("s1") and []"#),
        (&[due, ready, foreign], r#"delete Some("s1") and []"#),
        (&[due, ready, other], r#"delete Some("s1") and ["s3"]"#),
        (&[due, ready, retained, other], "delete None and []"),
        (&[due, ready, member], "delete None and []"),
        (&[due, ready, let_go], "idle"),
        (&[due, existing], "delete None and []"),
        (&[due, existing, other], "delete None and []"),
        (&[deleted, existing, unbound, ready], r#"delete Some("s1") and []"#),
    ];
    for (changes, expected) in cases {
        let mut fixture = fixture(true);
        fixture.put::<SingleContent>(content(changes));
        assert_starts(&planned(&fixture), expected);
    }
}

#[test]
fn what_this_leader_knows_of_a_create_beats_the_annotation() {
    let due = terminating(annotated(RELEASED, "yes"));
    let cases = [
        (LastCreate::Unanswered, json!({}), "settle"),
        (LastCreate::Refused, annotated(CREATING, "yes"), "delete None"),
        (LastCreate::Answered(Arc::default()), json!({}), "Store"),
    ];
    for (last, annotation, expected) in cases {
        let mut fixture = fixture(true);
        fixture.put::<SingleContent>(content(&[&due, &annotation]));
        fixture.state.snapshotter.last_creates.insert("1".into(), last);
        assert_starts(&planned(&fixture), expected);
        fixture.delete::<SingleContent>(content(&[]));
        assert!(fixture.state.snapshotter.last_creates.is_empty());
    }
}

#[test]
fn a_reported_fault_waits_for_the_class() {
    let (mut fixture, key) = (fixture(true), Key::Snapshot(ContentKind::Single, "c".into()));
    let message = "Failed to create snapshot: VolumeSnapshotClass late does not exist";
    let reported = json!({ "status": { "error": { "message": message } } });
    fixture.put::<SingleContent>(content(&[&of_class("late"), &reported]));
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::SnapshotClassMissing)));
    fixture.put::<SingleClass>(json!({ "metadata": { "name": "late" }, "driver": DRIVER }));
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
}

#[test]
fn a_member_that_cannot_be_looked_up_waits_for_its_group() {
    let (mut fixture, key) = (fixture(false), Key::Snapshot(ContentKind::Single, "c".into()));
    let status = |ready| json!({ "volumeGroupSnapshotHandle": "g1", "readyToUse": ready });
    fixture.put::<GroupContent>(group(status(false)));
    let handle = json!({ "status": { "snapshotHandle": "s1" } });
    fixture.put::<SingleContent>(content(&[&json!({ "status": status(false) }), &handle]));
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::AwaitingGroup)));
    fixture.put::<GroupContent>(group(status(true)));
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
}

#[test]
fn a_groups_create_is_not_repeated_before_its_class_is_known() {
    let (mut fixture, kind) = (fixture(true), ContentKind::Group);
    let marks = [kind.creating_annotation(), kind.released_annotation()];
    let due = marks.iter().fold(group(json!({})), |it, key| merged(it, annotated(key, "yes")));
    let spec = json!({ "spec": {
        "deletionPolicy": "Delete",
        "volumeGroupSnapshotClassName": "gold",
        "volumeGroupSnapshotRef": { "namespace": "ns", "name": "all", "uid": "8" },
    } });
    fixture.state.cache.group_classes.coverage = Coverage::Filling;
    fixture.put::<GroupContent>(terminating(merged(due, spec)));
    let key = Key::Snapshot(kind, "g".into());
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::UpdatingCluster)));
    fixture.ingest::<GroupClass>(Event::Following);
    assert_eq!(fixture.standing(&key), Some((Phase::Queued, Reason::AwaitingWorker)));
}

#[test]
fn the_look_up_secret_takes_one_token_and_both_halves() {
    let mut fixture = fixture(true);
    let content: SingleContent = fixture.record(content(&[]));
    let cases = [
        (json!("s-${volumesnapshotcontent.name}"), json!("ns"), "Ok(Some(\"ns/s-c\"))"),
        (json!(null), json!(null), "Ok(None)"),
        (json!("s"), json!(null), "is set without"),
        (json!(""), json!("ns"), "a valid name;"),
        (json!("s"), json!("${volumesnapshot.namespace}"), "a valid namespace"),
    ];
    for (name, namespace, expected) in cases {
        let parameters = json!({ "parameters": {
            "csi.storage.k8s.io/snapshotter-list-secret-name": name,
            "csi.storage.k8s.io/snapshotter-list-secret-namespace": namespace,
        } });
        let class: SingleClass = fixture.record(merged(json!({}), parameters));
        let secret = class.0.look_up_secret(&content.0).map(|it| it.map(|key| key.to_string()));
        assert!(format!("{secret:?}").contains(expected), "{secret:?}");
    }
}

#[test]
fn an_answer_writes_only_what_has_changed() {
    let time = Timestamp::from_second(2).unwrap();
    let answer = Answer { handle: "s1".into(), size: Some(5), ..Answer::default() };
    let stored = json!({ "snapshotHandle": "s1", "readyToUse": false, "creationTime": 2_000_000_000, "restoreSize": 5 });
    let cases = [
        (json!(null), stored.clone()),
        (stored.clone(), json!({})),
        (merged(stored, json!({ "error": {} })), json!({ "error": null })),
    ];
    for (status, expected) in cases {
        let record: SingleContent = fixture(true).record(content(&[&json!({ "status": status })]));
        assert_eq!(json!(status::answered(&record.0, &answer, "v1", time)), expected);
    }
}

#[test]
fn a_groups_members_are_kept_current_in_the_form_of_the_served_version() {
    let pair = json!({ "volumeHandle": "vol-1", "snapshotHandle": "s1" });
    let info = |ready| merged(pair.clone(), json!({ "readyToUse": ready }));
    let members = vec![serde_json::from_value::<Member>(info(true)).unwrap()];
    let answer = Answer { handle: "g1".into(), members, ..Answer::default() };
    let (new, old) = ("volumeSnapshotInfoList", "volumeSnapshotHandlePairList");
    let cases = [
        ("v1", json!({ new: [info(false)] }), json!({ new: [info(true)] })),
        ("v1", json!({ new: [info(true)] }), json!({})),
        (GROUPS_V1BETA1, json!({}), json!({ old: [pair] })),
        (GROUPS_V1BETA1, json!({ old: [pair] }), json!({})),
    ];
    for (version, list, expected) in cases {
        let rest =
            json!({ "volumeGroupSnapshotHandle": "g1", "readyToUse": false, "creationTime": "t" });
        let record: GroupContent = fixture(true).record(group(merged(rest, list)));
        assert_eq!(json!(status::answered(&record.0, &answer, version, clock::now())), expected);
    }
}

#[test]
fn only_many_long_uploads_are_polled_less_often() {
    let (young, old) = (Duration::from_mins(9), Duration::from_hours(5));
    let cases =
        [(young, 1000, 4), (old, 1, 4), (old, 8, 4), (old, 100, 50), (old, usize::MAX, 300)];
    for (age, uploads, seconds) in cases {
        assert_eq!(create::poll_gap(Duration::from_secs(4), age, uploads).as_secs(), seconds);
    }
}

#[test]
fn a_list_that_ignores_the_filter_is_searched() {
    let cases: [(&[&str], _); 4] = [
        (&[], None),
        (&["alias"], Some("alias")),
        (&["s1", "s2"], Some("s1")),
        (&["a", "b"], None),
    ];
    for (ids, expected) in cases {
        let snapshot =
            |id: &&str| chandler_csi::Snapshot { snapshot_id: (*id).into(), ..Default::default() };
        let picked = calls::pick(ids.iter().map(snapshot).collect(), "s1");
        assert_eq!(picked.as_ref().map(|it| it.snapshot_id.as_str()), expected);
    }
}
