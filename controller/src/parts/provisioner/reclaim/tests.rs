use chandler_crds::Phase;
use serde_json::{Value, json};

use super::*;
use crate::base::in_tree::InTreePlugin;
use crate::base::names::{
    DELETION_SECRET_NAME, DELETION_SECRET_NAMESPACE, PROVISIONED_BY, RECOVERED,
};
use crate::cache::{Attachment, Class};
use crate::model::queue::Key;
use crate::testing::*;

fn planned(fixture: &Fixture) -> String {
    summary(plan(&fixture.view(), &"pvc-1".into()), |step| match step {
        Step::AddFinalizer(_) => "hold".to_owned(),
        Step::RemoveFinalizer(_) => "let go".to_owned(),
        Step::Delete { secret, .. } => format!(
            "delete with {}",
            secret.map_or("nothing".to_owned(), |secret| secret.to_string())
        ),
    })
}

fn released(change: Value) -> Value {
    merged(volume(json!({ "status": { "phase": "Released" } })), change)
}

fn annotated(annotations: Value) -> Value {
    json!({ "metadata": { "annotations": annotations } })
}

#[test]
fn only_a_released_volume_with_policy_delete_is_deleted() {
    let bare = || json!({ "metadata": { "finalizers": [] } });
    let retained = || json!({ "spec": { "persistentVolumeReclaimPolicy": "Retain" } });
    let cases = [
        (volume(json!({})), "idle"),
        (terminating(volume(json!({}))), "idle"),
        (volume(bare()), "hold"),
        (released(bare()), "hold"),
        (terminating(released(bare())), "idle"),
        (released(json!({})), "delete"),
        (terminating(released(json!({}))), "delete"),
        (released(retained()), "let go"),
        (released(json!({ "spec": { "persistentVolumeReclaimPolicy": "Recycle" } })), "let go"),
        (released(merged(retained(), bare())), "idle"),
        (
            released(merged(merged(retained(), bare()), annotated(json!({ RECOVERED: "why" })))),
            "RetainedVolume",
        ),
        (released(json!({ "spec": { "claimRef": null } })), "idle"),
        (released(json!({ "spec": { "claimRef": { "uid": null } } })), "idle"),
        (released(annotated(json!({ PROVISIONED_BY: "other" }))), "idle"),
        (released(json!({ "spec": { "csi": { "driver": "other" } } })), "idle"),
        (terminating(volume(json!({ "status": { "phase": "Available" } }))), "InvalidVolume"),
    ];
    for (volume, expected) in cases {
        assert_starts(&planned(Fixture::default().put::<Volume>(volume)), expected);
    }
}

#[test]
fn the_pvs_annotations_choose_the_secret_and_else_its_class_does() {
    let secret = |namespace, name| {
        annotated(json!({ DELETION_SECRET_NAMESPACE: namespace, DELETION_SECRET_NAME: name }))
    };
    let parameters = json!({ "csi.storage.k8s.io/secret-name": "${pvc.name}", "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}" });
    let cases = [
        (secret("a", "b"), "a/b"),
        (secret("", ""), "nothing"),
        (json!({}), "ns/data-web-0"),
        (json!({ "spec": { "storageClassName": "gone" } }), "nothing"),
    ];
    for (change, expected) in cases {
        let mut fixture = Fixture::default();
        fixture
            .put::<Class>(class(json!({ "parameters": parameters })))
            .put::<Volume>(released(change));
        assert_eq!(planned(&fixture), format!("delete with {expected}"));
    }
}

#[test]
fn a_deletion_waits_for_the_detach_and_for_any_other_pv_of_the_same_volume() {
    let (mut fixture, key) = (Fixture::default(), Key::Reclaim("pvc-1".into()));
    let twin = volume(json!({ "metadata": { "name": "imported" } }));
    fixture
        .put::<Attachment>(attachment(json!({})))
        .put::<Volume>(twin.clone())
        .put::<Volume>(released(json!({})));
    assert_eq!(fixture.standing(&key), Some((Phase::Blocked, Reason::StillAttached)));
    assert_eq!(
        fixture.delete::<Attachment>(attachment(json!({}))).standing(&key),
        Some((Phase::Blocked, Reason::InvalidVolume))
    );
    assert_eq!(
        fixture.delete::<Volume>(twin).standing(&key),
        Some((Phase::Queued, Reason::AwaitingWorker))
    );
}

#[test]
fn an_in_tree_volume_is_deleted_only_if_it_was_provisioned_or_is_marked_as_migrated() {
    let plugin = InTreePlugin::AwsEbs;
    let provisioned = || json!({ PROVISIONED_BY: plugin.provisioner() });
    let cases = [
        ("vol-1", json!({}), "idle"),
        ("vol-1", json!({ PROVISIONED_BY: "someone.else" }), "idle"),
        ("vol-1", provisioned(), "delete"),
        ("vol-1", json!({ "pv.kubernetes.io/migrated-to": plugin.rules().driver }), "delete"),
        ("aws://zone/disk", provisioned(), "InvalidVolume: the volume has a volumeID"),
    ];
    for (id, annotations, expected) in cases {
        let volume =
            merged(in_tree_volume(plugin, json!({ "volumeID": id })), annotated(annotations));
        let mut fixture = Fixture::with_settings(migrated_settings(plugin));
        fixture.put::<Volume>(merged(volume, json!({ "status": { "phase": "Released" } })));
        assert_starts(&planned(&fixture), expected);
    }
}

/// A released PV that the plugin provisioned.
fn released_in_tree(plugin: InTreePlugin, source: Value) -> Value {
    let provisioned = annotated(json!({ PROVISIONED_BY: plugin.provisioner() }));
    let volume = merged(in_tree_volume(plugin, source), provisioned);
    merged(volume, json!({ "status": { "phase": "Released" } }))
}

#[test]
fn an_ignored_in_tree_pv_still_keeps_its_volume_from_being_deleted() {
    let plugin = InTreePlugin::AwsEbs;
    let mut settings = migrated_settings(plugin);
    settings.config.ignore_in_tree_volumes = true;
    let in_use = in_tree_volume(plugin, json!({ "volumeID": "aws://zone/vol-1" }));
    let mut fixture = Fixture::with_settings(settings);
    fixture
        .put::<Volume>(merged(in_use, json!({ "metadata": { "name": "old" } })))
        .put::<Volume>(released(json!({ "spec": { "csi": { "driver": plugin.rules().driver } } })));
    assert_starts(
        &planned(&fixture),
        "InvalidVolume: its volumeHandle is also that of PersistentVolume old",
    );
}

#[test]
fn a_deletion_is_planned_again_if_a_label_has_changed_the_handle() {
    let plugin = InTreePlugin::GcePd;
    let mut fixture = Fixture::with_settings(migrated_settings(plugin));
    let [known, same, moved] = ["a-b-c", "a-b-c", "a-b-d"].map(|zone| {
        let labels = json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": zone } } });
        fixture.record::<Volume>(merged(released_in_tree(plugin, json!({ "pdName": "d" })), labels))
    });
    assert!(is_as_planned(&known, &same));
    assert!(!is_as_planned(&known, &moved));
}

#[test]
fn a_released_pv_that_cannot_be_translated_gets_no_finalizer() {
    let plugin = InTreePlugin::AzureDisk;
    let disk = json!({ "diskName": "d", "diskURI": "https://a/vhds/d", "kind": "Shared" });
    let bare = merged(released_in_tree(plugin, disk), json!({ "metadata": { "finalizers": [] } }));
    let mut fixture = Fixture::with_settings(migrated_settings(plugin));
    assert_starts(&planned(fixture.put::<Volume>(bare)), "InvalidVolume: the volume has an azure");
}
