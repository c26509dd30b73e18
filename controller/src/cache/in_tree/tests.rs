use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::topology::{BETA, GA};
use super::*;
use crate::base::in_tree::InTreePlugin::{self, *};
use crate::base::names::{AZURE_RESOURCE_GROUP, PROVISIONED_BY};
use crate::cache::settings::LocalNode;
use crate::cache::{AccessMode, Class, Owner, Record, Volume};
use crate::testing::*;

const DISK_URI: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d2";

fn zone_key(plugin: InTreePlugin) -> &'static str {
    plugin.rules().zone_key.unwrap_or("rack")
}

fn record<R: Record>(plugin: InTreePlugin, object: Value) -> R {
    let settings = migrated_settings(plugin);
    let record = R::fold(protobuf::read(R::RESOURCE, &object), &settings);
    assert!(record == R::fold(serde_json::from_value(object).unwrap(), &settings));
    record
}

/// A class's parameters and allowed places, with Z for the driver's zone key; or its fault.
fn translated_class(
    plugin: InTreePlugin,
    parameters: Value,
    allowed: Option<(&str, &str)>,
) -> Value {
    let terms = allowed
        .map(|(key, value)| json!([{"matchLabelExpressions": [{"key": key, "values": [value]}]}]));
    let fields = json!({"provisioner": plugin.provisioner(), "parameters": parameters, "allowedTopologies": terms});
    let class: Class = record(plugin, class(fields));
    let spec = match class.spec {
        Ok(spec) => spec,
        Err(fault) => return json!(fault),
    };
    let pairs = spec.allowed.iter().flat_map(|segment| segment.pairs());
    let places =
        pairs.map(|(key, value)| format!("{}={value}", key.replace(zone_key(plugin), "Z")));
    json!([class.raw_parameters, places.collect::<Vec<_>>()])
}

#[test]
fn a_class_gets_its_drivers_parameters_and_zone_key() {
    let fs = "csi.storage.k8s.io/fstype";
    let cases = [
        (
            AwsEbs,
            json!({"fsType": "xfs", "iopsPerGB": "8"}),
            None,
            json!([{fs: "xfs", "iopsPerGB": "8", "allowautoiopspergbincrease": "true"}, []]),
        ),
        (AwsEbs, json!({"type": "gp2", "Zone": "a,b"}), None, json!([{"type": "gp2"}, ["Z=a,b"]])),
        (AwsEbs, json!({}), Some((BETA.zone, "a")), json!([{}, ["Z=a"]])),
        (
            AwsEbs,
            json!({}),
            Some((GA.region, "r")),
            json!([{}, ["topology.kubernetes.io/region=r"]]),
        ),
        (GcePd, json!({"zones": "a-b-c, a-b-d"}), None, json!([{}, ["Z= a-b-d", "Z=a-b-c"]])),
        (
            GcePd,
            json!({"zone": "a", "zones": "b", "FSTYPE": "xfs"}),
            None,
            json!([{fs: "xfs"}, ["Z=b"]]),
        ),
        (
            GcePd,
            json!({"zone": "a"}),
            Some((GA.zone, "a")),
            json!("allowedTopologies and the parameter zone or zones exclude each other"),
        ),
        (
            AzureDisk,
            json!({"fsType": "xfs", "Zone": "2"}),
            None,
            json!([{"fsType": "xfs"}, ["Z="]]),
        ),
        (AzureDisk, json!({}), Some((GA.zone, "westus-2")), json!([{}, ["Z=westus-2"]])),
        (
            AzureFile,
            json!({"fsType": "x", "zone": "a"}),
            Some((GA.zone, "b")),
            json!([{"fsType": "x", "zone": "a"}, ["topology.kubernetes.io/zone=b"]]),
        ),
        (
            Cinder,
            json!({"zone": "z1", "fstype": "xfs"}),
            Some((GA.zone, "z2")),
            json!([{"zone": "z1", fs: "xfs"}, ["Z=z2"]]),
        ),
        (
            Vsphere,
            json!({"DataStore": "d7", "tier": "gold", "storagePolicyName": "p", fs: "xfs"}),
            Some((GA.zone, "z")),
            json!([{"datastore-migrationparam": "d7", "storagepolicyname": "p", "csimigration": "true"}, ["Z=z"]]),
        ),
        (
            Portworx,
            json!({"repl": "2", "fstype": "xfs"}),
            None,
            json!([{"repl": "2", "fstype": "xfs"}, []]),
        ),
    ];
    for (plugin, parameters, allowed, expected) in cases {
        assert_eq!(translated_class(plugin, parameters, allowed), expected, "{plugin:?}");
    }
}

#[test]
fn portworxs_one_secret_serves_six_uses() {
    let parameters = json!({"openstorage.io/auth-secret-name": "s", "openstorage.io/auth-secret-namespace": "n"});
    let translated = translated_class(Portworx, parameters, None);
    let parameters = translated[0].as_object().unwrap();
    assert_eq!(parameters.len(), 12);
    assert_eq!(parameters["csi.storage.k8s.io/provisioner-secret-name"], "s");
    assert_eq!(parameters["csi.storage.k8s.io/node-expand-secret-namespace"], "n");
}

#[test]
fn a_class_that_names_the_driver_is_not_translated() {
    let fields = json!({"provisioner": Vsphere.rules().driver, "parameters": {"tier": "gold"}});
    let spec = record::<Class>(Vsphere, class(fields)).spec.unwrap();
    assert_eq!(
        (json!(spec.parameters.for_driver), spec.is_in_tree),
        (json!({"tier": "gold"}), false)
    );
}

/// The handle, attributes, file system and read-only flag of a PV; or why it has none.
fn forward(plugin: InTreePlugin, source: Value, change: Value) -> Value {
    let volume: Volume = record(plugin, merged(in_tree_volume(plugin, source), change));
    let Some(csi) = volume.csi else { return json!(format!("{:?}", volume.translation)) };
    let attributes = BTreeMap::from_iter(csi.traits.attributes.iter().cloned());
    json!([csi.handle, attributes, csi.traits.fs_type, csi.traits.read_only])
}

#[test]
fn an_in_tree_source_gives_the_handle_and_attributes_that_its_driver_expects() {
    let none = || json!({});
    let labelled = |labels| json!({"metadata": {"labels": labels}});
    let ebs = |id: &str| json!([id, {"partition": "0"}, "", false]);
    let gce = |place: &str| json!([format!("projects/UNSPECIFIED/{place}/disks/d1"), {"partition": ""}, "", false]);
    let d1 = || json!({"pdName": "d1"});
    let share = || json!({"shareName": "docs", "secretName": "azure-storage-account-acme-secret"});
    let cases = [
        (AwsEbs, json!({"volumeID": "aws://eu-north-1b/vol-7c"}), none(), ebs("vol-7c")),
        (AwsEbs, json!({"volumeID": "aws:///vol-7c/"}), none(), ebs("vol-7c")),
        (AwsEbs, json!({"volumeID": "disk-7c"}), none(), ebs("disk-7c")),
        (
            AwsEbs,
            json!({"volumeID": "v", "partition": 2, "fsType": "xfs", "readOnly": true}),
            none(),
            json!(["v", {"partition": "2"}, "xfs", true]),
        ),
        (
            AwsEbs,
            json!({"volumeID": "aws://eu-north-1b/disk-7c"}),
            none(),
            json!("Failed(EbsVolumeId)"),
        ),
        (AwsEbs, json!({"volumeID": "aws://vol-7c"}), none(), json!("Failed(EbsVolumeId)")),
        (AwsEbs, json!({"volumeID": "aws://z/vol-7c/1"}), none(), json!("Failed(EbsVolumeId)")),
        (GcePd, d1(), none(), gce("zones/UNSPECIFIED")),
        (GcePd, d1(), labelled(json!({GA.zone: "a-b-c", BETA.zone: "a-b-d"})), gce("zones/a-b-d")),
        (GcePd, d1(), labelled(json!({GA.zone: "a-b-c", BETA.zone: ""})), gce("zones/a-b-c")),
        (GcePd, d1(), labelled(json!({GA.zone: "a-b-c__a-b-d"})), gce("regions/a-b")),
        (GcePd, d1(), labelled(json!({GA.zone: "a-b-c__a-x-c"})), json!("Failed(GceZones)")),
        (
            AzureDisk,
            json!({"diskURI": "u", "kind": "managed", "cachingMode": "None", "fsType": ""}),
            none(),
            json!(["u", {"kind": "Managed", "cachingmode": "None", "fstype": ""}, "", false]),
        ),
        (
            AzureDisk,
            json!({"diskURI": "u", "kind": "Shared"}),
            none(),
            json!("Failed(UnmanagedDisk)"),
        ),
        (
            AzureFile,
            share(),
            none(),
            json!(["#acme#docs#pvc-1#ns", {"sharename": "docs"}, "", false]),
        ),
        (
            AzureFile,
            json!({"shareName": "docs", "secretName": "key", "secretNamespace": "keys", "readOnly": true}),
            json!({"metadata": {"annotations": {AZURE_RESOURCE_GROUP: "rg"}}}),
            json!(["rg#key#docs#pvc-1#keys", {"sharename": "docs"}, "", true]),
        ),
        (
            AzureFile,
            share(),
            json!({"spec": {"claimRef": null}}),
            json!("Failed(NoSecretNamespace)"),
        ),
        (Cinder, json!({"volumeID": "c", "readOnly": true}), none(), json!(["c", {}, "", true])),
        (
            Portworx,
            json!({"volumeID": "p", "readOnly": true, "fsType": "xfs"}),
            none(),
            json!(["p", {}, "xfs", false]),
        ),
        (
            Vsphere,
            json!({"volumePath": "[d] a.vmdk", "storagePolicyName": "gold"}),
            none(),
            json!(["[d] a.vmdk", {"storagepolicyname": "gold"}, "", false]),
        ),
    ];
    for (plugin, source, change, expected) in cases {
        assert_eq!(forward(plugin, source.clone(), change), expected, "{source}");
    }
}

#[test]
fn a_gce_disk_is_shared_only_for_reading() {
    use AccessMode::*;
    let cases = [
        (vec![ReadWriteMany], ReadWriteOnce),
        (vec![ReadOnlyMany], ReadOnlyMany),
        (vec![ReadOnlyMany, ReadWriteOnce], ReadWriteOnce),
        (vec![ReadWriteOncePod], ReadWriteOnce),
    ];
    for (stored, expected) in cases {
        let object = merged(
            in_tree_volume(GcePd, json!({"pdName": "d"})),
            json!({"spec": {"accessModes": stored}}),
        );
        assert_eq!(*record::<Volume>(GcePd, object).csi.unwrap().traits.access_modes, [expected]);
    }
}

#[test]
fn nothing_is_kept_of_another_plugins_source() {
    let volume: Volume = record(Cinder, in_tree_volume(AwsEbs, json!({"volumeID": "vol-1"})));
    assert_eq!(
        (volume.owner, volume.translation, volume.csi),
        (Owner::Other, Translation::Unneeded, None)
    );
    assert_eq!(size_of::<Translation>(), 1);
}

fn back(plugin: InTreePlugin, spec: Value) -> Result<Value, &'static str> {
    let volume = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
    translate_back(plugin, volume).map(|volume| json!(volume))
}

#[test]
fn a_reply_gives_the_in_tree_source_or_names_its_fault() {
    let csi =
        |handle: &str, attributes| json!({"volumeHandle": handle, "volumeAttributes": attributes});
    let bare = |handle| csi(handle, json!({}));
    let typed = |handle| merged(bare(handle), json!({"fsType": "xfs", "readOnly": true}));
    let azure = |more| {
        merged(
            json!({"diskName": "d2", "diskURI": DISK_URI, "kind": "Managed", "fsType": ""}),
            more,
        )
    };
    let share = |name, secret, namespace| json!({"shareName": name, "secretName": secret, "secretNamespace": namespace});
    let staged = json!({"nodeStageSecretRef": {"name": "stage", "namespace": "keys"}});
    let same = json!({"volumeID": "v", "fsType": "xfs", "readOnly": true});
    let lower_case = DISK_URI.replace("resourceGroups", "resourcegroups");
    let cases = [
        (AwsEbs, typed("v"), Ok(same.clone())),
        (Cinder, typed("v"), Ok(same.clone())),
        (Portworx, typed("v"), Ok(same)),
        (AwsEbs, csi("v", json!({"partition": "3"})), Ok(json!({"volumeID": "v", "partition": 3}))),
        (AwsEbs, csi("v", json!({"partition": ""})), Err("partition")),
        (
            GcePd,
            csi("projects/p/zones/z/disks/d1", json!({"partition": ""})),
            Ok(json!({"pdName": "d1"})),
        ),
        (GcePd, bare("d1"), Err("volume_id")),
        (AzureDisk, bare(DISK_URI), Ok(azure(json!({})))),
        (
            AzureDisk,
            csi(DISK_URI, json!({"cachingMode": "None", "FSType": "xfs"})),
            Ok(azure(json!({"cachingMode": "None", "fsType": "xfs"}))),
        ),
        (AzureDisk, bare("https://a/vhds/d2"), Ok(azure(json!({"diskURI": "https://a/vhds/d2"})))),
        (AzureDisk, bare(&lower_case), Err("volume_id")),
        (
            AzureFile,
            bare("rg1#acme#docs"),
            Ok(share("docs", "azure-storage-account-acme-secret", "default")),
        ),
        (
            AzureFile,
            csi("x", json!({"shareName": "s", "secretName": "k", "secretNamespace": "n"})),
            Ok(share("s", "k", "n")),
        ),
        (
            AzureFile,
            merged(csi("#a#docs#", json!({"secretname": "k"})), staged),
            Ok(share("docs", "stage", "keys")),
        ),
        (AzureFile, bare("acme#docs"), Err("volume_id")),
        (
            Vsphere,
            csi("9f2", json!({"initialvolumefilepath": "[d7] a.vmdk"})),
            Ok(json!({"volumePath": "[d7] a.vmdk"})),
        ),
        (Vsphere, bare("9f2"), Err("initialvolumefilepath")),
    ];
    for (plugin, csi, expected) in cases {
        match (back(plugin, json!({"csi": csi})), expected) {
            (Ok(volume), Ok(source)) => {
                assert_eq!(volume["spec"], json!({plugin.source_field(): source}));
                assert_eq!(volume["metadata"]["annotations"][PROVISIONED_BY], plugin.provisioner());
            }
            (Err(fault), Err(field)) => assert!(fault.contains(field), "{fault}"),
            (other, _) => panic!("{csi} gave {other:?}"),
        }
    }
    let volume = back(AzureFile, json!({"csi": bare("rg1#acme#docs")})).unwrap();
    assert_eq!(volume["metadata"]["annotations"][AZURE_RESOURCE_GROUP], "rg1");
}

/// Terms are separated by `|`, and their `key=value` pairs by spaces.
fn affinity(plugin: InTreePlugin, terms: &str) -> Value {
    let expression = |pair: &str| {
        let (key, value) = pair.split_once('=').unwrap();
        json!({"key": full_key(plugin, key), "operator": "In", "values": [value]})
    };
    let term = |term: &str| json!({"matchExpressions": term.split(' ').map(expression).collect::<Vec<_>>()});
    json!({"required": {"nodeSelectorTerms": terms.split('|').map(term).collect::<Vec<_>>()}})
}

fn full_key(plugin: InTreePlugin, short: &str) -> &str {
    match short {
        "Z" => zone_key(plugin),
        "R" => "topology.csi.vmware.com/region",
        "zone" => GA.zone,
        "region" => GA.region,
        "beta-zone" => BETA.zone,
        "beta-region" => BETA.region,
        other => other,
    }
}

#[test]
fn a_new_pvs_place_is_stored_under_kubernetes_keys() {
    let cases = [
        (
            AwsEbs,
            "Z=eu-north-1b",
            Some(("zone=eu-north-1b region=eu-north-1", "zone=eu-north-1b region=eu-north-1")),
        ),
        (
            AwsEbs,
            "Z=us-gov-west-1c",
            Some((
                "zone=us-gov-west-1c region=us-gov-west-1",
                "zone=us-gov-west-1c region=us-gov-west-1",
            )),
        ),
        (
            AwsEbs,
            "Z=us-east-1-bos-1a",
            Some((
                "zone=us-east-1-bos-1a region=us-east-1",
                "zone=us-east-1-bos-1a region=us-east-1",
            )),
        ),
        (
            AwsEbs,
            "Z=a-b-1c beta-zone=a-b-1c",
            Some((
                "beta-zone=a-b-1c beta-zone=a-b-1c beta-region=a-b-1",
                "beta-zone=a-b-1c beta-region=a-b-1",
            )),
        ),
        (AwsEbs, "Z=rack4 region=r", Some(("zone=rack4 region=r", "zone=rack4 region=r"))),
        (AwsEbs, "Z=rack4", None),
        (AwsEbs, "Z=a-b-é", None),
        (AwsEbs, "rack=4", None),
        (
            GcePd,
            "Z=a-b-d|Z=a-b-c",
            Some(("zone=a-b-d region=a-b|zone=a-b-c region=a-b", "zone=a-b-c__a-b-d region=a-b")),
        ),
        (
            AwsEbs,
            "Z=a-b-1c|Z=a-x-1c",
            Some(("zone=a-b-1c region=a-b-1|zone=a-x-1c region=a-x-1", "zone=a-b-1c__a-x-1c")),
        ),
        (GcePd, "Z=a-b-c|Z=a-x-c", None),
        (GcePd, "Z=a-b", None),
        (Cinder, "Z=z1", Some(("zone=z1", "zone=z1"))),
        (
            Vsphere,
            "Z=z2 R=r|Z=z1 R=r",
            Some(("zone=z2 region=r|zone=z1 region=r", "zone=z1 region=r")),
        ),
        (AzureDisk, "Z=westus-1", Some(("Z=westus-1", ""))),
        (Portworx, "rack=4", Some(("rack=4", ""))),
    ];
    for (plugin, reported, expected) in cases {
        let csi =
            json!({"volumeHandle": DISK_URI, "volumeAttributes": {"initialvolumefilepath": "p"}});
        let volume = back(plugin, json!({"csi": csi, "nodeAffinity": affinity(plugin, reported)}));
        let stored = volume
            .ok()
            .map(|it| (it["spec"]["nodeAffinity"].clone(), it["metadata"]["labels"].clone()));
        let expected = expected.map(|(terms, labels)| {
            let pairs = labels.split(' ').filter_map(|pair| pair.split_once('='));
            let labels: BTreeMap<_, _> =
                pairs.map(|(key, value)| (full_key(plugin, key), value)).collect();
            (affinity(plugin, terms), json!((!labels.is_empty()).then_some(labels)))
        });
        assert_eq!(stored, expected, "{plugin:?} {reported}");
    }
}

#[test]
fn a_per_node_instance_keeps_only_the_in_tree_pvs_of_its_zone() {
    let mut settings = migrated_settings(GcePd);
    let segment = [(zone_key(GcePd), "a-b-c")].into_iter().collect();
    settings.node = Some(LocalNode { name: "n".into(), id: "n".into(), segment });
    let placed = |terms| json!({"spec": {"nodeAffinity": affinity(GcePd, terms)}});
    let labelled = |zones| json!({"metadata": {"labels": {BETA.zone: zones}}});
    let cases = [
        (placed("zone=a-b-c region=a-b"), true),
        (placed("beta-zone=a-b-c"), true),
        (placed("zone=a-b-d region=a-b"), false),
        (labelled("a-b-d__a-b-c"), true),
        (labelled("a-b-d"), false),
        (json!({}), true),
    ];
    for (change, is_kept) in cases {
        let object = merged(in_tree_volume(GcePd, json!({"pdName": "d"})), change.clone());
        let volume = Volume::fold(serde_json::from_value(object).unwrap(), &settings);
        assert_eq!(volume.is_wanted(&settings), is_kept, "{change}");
    }
}

fn disk(project_and_place: &str) -> String {
    format!("projects/{}/disks/d", project_and_place.replace('?', "UNSPECIFIED"))
}

#[test]
fn a_nodes_id_completes_a_gce_handle() {
    let node = "projects/p/zones/a-b-c/instances/n";
    let cases = [
        ("?/zones/?", node, Some("p/zones/a-b-c")),
        ("?/zones/a-b-d", node, Some("p/zones/a-b-d")),
        ("?/regions/?", node, Some("p/regions/a-b")),
        ("q/zones/?", "n", Some("q/zones/?")),
        ("?/racks/r", node, None),
        ("?/zones/?", "n", None),
    ];
    for (open, node, expected) in cases {
        let completed = handle::completed(GcePd, &disk(open).into(), node);
        assert_eq!(completed, expected.map(|it| disk(it).into()), "{open}");
    }
    assert_eq!(handle::completed(Cinder, &"c".into(), "n"), Some("c".into()));
}

#[test]
fn handles_that_differ_only_in_what_one_leaves_open_may_be_one_disk() {
    let cases =
        [("?/zones/z", true), ("?/zones/?", true), ("?/zones/y", false), ("q/zones/z", false)];
    for (other, expected) in cases {
        assert_eq!(handle::may_be_same(&disk("p/zones/z"), &disk(other)), expected, "{other}");
    }
    assert!(!handle::may_be_same(&disk("?/zones/?"), "d"));
    assert!(!handle::may_be_same("projects/p/zones/z/disks/d/1", "projects/p/zones/z/disks/d/2"));
}

proptest! {
    #![proptest_config(seeded())]

    /// Otherwise a PV could be written that can never be attached or deleted.
    #[test]
    fn whatever_is_translated_back_can_be_translated_forward(
        plugin in prop::sample::select(&InTreePlugin::ALL[..]),
        handle in "(projects/p/zones/z/disks/|/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/|g#a#|aws://)?[a-zé/#-]{1,8}",
        zones in "Z=[aé_]{1,3}(-[1é_]{1,2}){0,6}(\\|Z=a-[12]-1)?",
    ) {
        let csi = json!({"volumeHandle": handle, "volumeAttributes": {"initialvolumefilepath": "p"}});
        if let Ok(stored) = back(plugin, json!({"csi": csi, "nodeAffinity": affinity(plugin, &zones)})) {
            prop_assert_eq!(record::<Volume>(plugin, stored).translation, Translation::Unmarked);
        }
    }
}
