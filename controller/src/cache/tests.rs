use futures::FutureExt;
use serde_json::json;

use super::*;
use crate::clients::cluster::Event;
use crate::testing::*;

#[test]
fn a_relist_yields_the_deletions_that_were_missed_and_keeps_the_indexes_right() {
    let named = |name: &str| attachment(json!({ "metadata": { "name": name } }));
    let mut fixture = Fixture::default();
    fixture.put::<Attachment>(named("kept")).put::<Attachment>(named("missed"));
    fixture.ingest::<Attachment>(Event::Listing);
    fixture.put::<Attachment>(named("kept")).put::<Attachment>(named("new"));
    let indexed = |fixture: &Fixture| {
        fixture
            .view()
            .attachments(&"pvc-1".into())
            .map(|found| found.meta.name().to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(indexed(&fixture), ["kept", "missed", "new"]);
    fixture.ingest::<Attachment>(Event::Listed);
    assert_eq!(indexed(&fixture), ["kept", "new"]);
}

#[test]
fn a_writer_is_woken_by_its_version_or_by_the_deletion() {
    let (mut fixture, key) = (Fixture::default(), claim_id().key);
    fixture.put::<Claim>(claim(json!({}))).ingest::<Claim>(Event::Following);
    let claims = &mut fixture.state.cache.claims;
    let version = claims.get(&key).unwrap().meta.version.clone();
    assert!(claims.when_seen(&key, Awaited::Version(version.clone())).is_none());
    let mut next = claims.when_seen(&key, Awaited::LaterThan(version)).unwrap();
    let mut later =
        claims.when_seen(&key, Awaited::Version("9".repeat(30).as_str().into())).unwrap();
    fixture.put::<Claim>(claim(json!({})));
    assert!((&mut next).now_or_never().is_some() && (&mut later).now_or_never().is_none());
    fixture.delete::<Claim>(claim(json!({})));
    assert!(later.now_or_never().is_some());
}

#[test]
fn a_pod_is_indexed_by_each_of_its_claims_once_and_a_pod_with_none_is_not_kept() {
    let claimed = json!({ "persistentVolumeClaim": { "claimName": "data" } });
    let pod = |name: &str, volumes| json!({ "metadata": { "namespace": "ns", "name": name }, "spec": { "volumes": volumes } });
    let mut fixture = Fixture::default();
    fixture
        .put::<Pod>(pod("web", json!([claimed, claimed, { "name": "scratch", "ephemeral": {} }])))
        .put::<Pod>(pod("other", json!([{ "emptyDir": {} }])));
    let claims: Vec<_> = fixture
        .state
        .cache
        .pods
        .iter()
        .map(|pod| pod.claims().map(|claim| claim.to_string()).collect::<Vec<_>>())
        .collect();
    assert_eq!(claims, [["ns/data", "ns/web-scratch"]]);
}

#[test]
fn a_change_between_versions_beyond_64_bits_is_seen() {
    let mut fixture = Fixture::default();
    for (version, size) in [("18446744073709551616", 1), ("18446744073709551617", 2)] {
        let spec = json!({ "resources": { "requests": { "storage": size.to_string() } } });
        let object = claim(json!({ "metadata": { "resourceVersion": version }, "spec": spec }));
        fixture.ingest::<Claim>(Event::Put(serde_json::from_value(object).unwrap()));
        let cached = fixture.state.cache.claims.get(&claim_id().key).unwrap();
        assert_eq!((cached.meta.version.as_str(), cached.request), (version, Ok(size)));
    }
}

#[test]
fn a_version_that_is_given_out_again_after_a_restore_is_a_change() {
    let mut fixture = Fixture::default();
    for size in [1, 2] {
        let spec = json!({ "resources": { "requests": { "storage": size.to_string() } } });
        let object = claim(json!({ "metadata": { "resourceVersion": "7" }, "spec": spec }));
        fixture.ingest::<Claim>(Event::Put(serde_json::from_value(object).unwrap()));
        assert_eq!(fixture.state.cache.claims.get(&claim_id().key).unwrap().request, Ok(size));
    }
}

#[test]
fn the_empty_fields_that_go_writes_in_protobuf_do_not_doom_a_volume() {
    let bare =
        json!({ "spec": { "persistentVolumeReclaimPolicy": null }, "status": { "phase": null } });
    let wire = protobuf::read(Volume::RESOURCE, &volume(bare));
    let volume = Volume::fold(wire, &crate::testing::settings(|_, _| {}));
    assert_eq!(
        (volume.policy, volume.phase, volume.meta.terminating),
        (ReclaimPolicy::Retain, VolumePhase::Pending, false)
    );
}

#[test]
fn the_records_of_one_volume_share_its_long_names() {
    let [name, handle] = ["pvc", "vol"].map(|prefix| format!("{prefix}-{}", "0".repeat(36)));
    let published = json!([{ "volumeHandle": handle, "nodeID": "n" }]).to_string();
    for position in 0..3 {
        let mut fixture = Fixture::default();
        let put_claim = |fixture: &mut Fixture| {
            fixture.put::<Claim>(bound_claim(json!({ "spec": { "volumeName": name } })));
        };
        let put_volume = |fixture: &mut Fixture| {
            let spec = json!({ "csi": { "volumeHandle": handle } });
            fixture.put::<Volume>(volume(json!({ "metadata": { "name": name }, "spec": spec })));
        };
        let put_attachment = |fixture: &mut Fixture| {
            fixture.put::<Attachment>(attachment(json!({
                "metadata": { "annotations": { "chandler.dev/published": published } },
                "spec": { "source": { "persistentVolumeName": name } },
            })));
        };
        let mut steps: Vec<&dyn Fn(&mut Fixture)> = vec![&put_claim, &put_attachment];
        steps.insert(position, &put_volume);
        steps.iter().for_each(|step| step(&mut fixture));

        let cache = &fixture.state.cache;
        let volume = cache.volumes.iter().next().unwrap();
        let attachment = cache.attachments.iter().next().unwrap();
        let of_claim = cache.claims.iter().next().unwrap().volume.as_ref().unwrap();
        let of_attachment = attachment.volume_name().unwrap();
        let handles =
            [&volume.csi.as_ref().unwrap().handle, &attachment.published[0].volume_handle];
        assert_eq!([volume.meta.name(), of_claim, of_attachment], [&name; 3]);
        assert_eq!(
            (handles, handles[0].as_ptr()),
            ([&handle.as_str().into(); 2], handles[1].as_ptr())
        );
        assert_eq!(volume.meta.name().as_ptr(), of_claim.as_ptr());
        // A PV that comes last finds two copies, and can share only one.
        assert_eq!(volume.meta.name().as_ptr() == of_attachment.as_ptr(), position < 2);
    }
}
