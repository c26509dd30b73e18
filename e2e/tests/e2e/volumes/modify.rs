//! VolumeAttributesClasses.

use chandler_e2e::prelude::*;

use super::rig::*;

const MODIFY: Method = Method::ControllerModifyVolume;
const CURRENT: &str = "/status/currentVolumeAttributesClassName";
const STATE: &str = "/status/modifyVolumeStatus/status";

/// Runs `body` on the bound claim `data`, given its PersistentVolume's name. On a cluster that has
/// no VolumeAttributesClasses, checks that the feature is off and does no harm instead.
fn test(flags: &[&str], body: impl AsyncFnOnce(&mut Rig, &str) -> Result<()>) -> Result<()> {
    Rig::test(flags, async |rig| {
        let served = rig.cluster.attributes_class_version().is_some();
        for tier in ["silver", "gold", "lead"].into_iter().filter(|_| served) {
            rig.create(rig.attributes_class(tier, json!({"tier": tier}))).await?;
        }
        let claim = rig.claim("data", "plain", "1Gi").with(wanting(rig, "silver"));
        let volume = rig.provision(claim).await?;
        let request = rig.request(Method::CreateVolume, volume.name(), 1).await?;
        assert_eq!(request.text("/mutable_parameters/tier"), if served { "silver" } else { "" });
        if served {
            assert_eq!(volume["spec"]["volumeAttributesClassName"], rig.name("silver"));
            return body(rig, volume.name()).await;
        }
        want(rig, "gold").await?;
        // Serving a later claim shows that Chandler has seen this one's change.
        rig.provision(rig.claim("later", "plain", "1Gi")).await?;
        rig.no_more(MODIFY, 0).await?;
        let requests = rig.cluster.requests(&rig.chandler.user)?;
        assert!(requests.iter().all(|request| request.resource != ATTRIBUTES_CLASS.plural));
        Ok(())
    })
}

fn wanting(rig: &Rig<'_>, class: &str) -> Value {
    spec(json!({"volumeAttributesClassName": rig.name(class)}))
}

async fn want(rig: &Rig<'_>, class: &str) -> Result<Value> {
    rig.patch(CLAIM, "data", wanting(rig, class)).await
}

async fn settles_on(rig: &Rig<'_>, volume: &str, class: &str) -> Result<()> {
    let claim = rig.until(CLAIM, "data", |claim| claim.text(CURRENT) == rig.name(class)).await?;
    assert_fields(&claim["status"], json!({"modifyVolumeStatus": null, "conditions": null}));
    let volume = rig.get(VOLUME, volume).await?;
    assert_eq!(volume["spec"]["volumeAttributesClassName"], rig.name(class));
    assert_eq!(rig.backend(&volume).await?.mutable_parameters["tier"], class);
    Ok(())
}

#[test]
fn a_modification_and_an_expansion_overlap_and_neither_loses_the_others_status() -> Result<()> {
    test(&["--extra-modify-metadata", "--timeout=5m"], async |rig, volume| {
        for method in [MODIFY, Method::ControllerExpandVolume] {
            rig.driver.inject(Fault::on(method).hold_reply()).await?;
        }
        want(rig, "gold").await?;
        rig.resize("data", "2Gi").await?;
        let parameters = json!({
            "tier": "gold",
            "csi.storage.k8s.io/pvc/name": "data",
            "csi.storage.k8s.io/pvc/namespace": rig.namespace,
            "csi.storage.k8s.io/pv/name": volume,
        });
        assert_eq!(rig.request(MODIFY, volume, 1).await?["mutable_parameters"], parameters);
        rig.request(Method::ControllerExpandVolume, volume, 1).await?;
        let claim = rig.get(CLAIM, "data").await?;
        assert_eq!(claim.text(STATE), "InProgress");
        assert!(claim.condition("ModifyingVolume").and(claim.condition("Resizing")).is_some());

        rig.driver.clear_all().await?;
        rig.until(CLAIM, "data", |claim| claim["status"]["capacity"]["storage"] == "2Gi").await?;
        settles_on(rig, volume, "gold").await?;
        rig.event("data", "VolumeModify").await?;
        rig.event("data", "VolumeModifySuccessful").await.map(drop)
    })
}

#[test]
fn neither_a_refused_class_nor_a_missing_one_waits_for_a_timer() -> Result<()> {
    test(&NO_TIMERS, async |rig, volume| {
        let refusal = Fault::on(MODIFY).parameter("tier", "lead");
        rig.driver.inject(refusal.fail(Code::InvalidArgument, "too heavy")).await?;
        want(rig, "lead").await?;
        let claim = rig.until(CLAIM, "data", |claim| claim.text(STATE) == "Infeasible").await?;
        let error = claim.condition("ModifyVolumeError").context("the claim shows no error")?;
        assert_fields(error, json!({"reason": "InvalidArgument", "message": "too heavy"}));
        rig.event_saying("data", "VolumeModifyFailed", "too heavy").await?;

        want(rig, "future").await?;
        rig.until(CLAIM, "data", |claim| claim.text(STATE) == "Pending").await?;
        rig.no_more(MODIFY, 1).await?;
        rig.create(rig.attributes_class("future", json!({"tier": "future"}))).await?;
        settles_on(rig, volume, "future").await
    })
}

#[test]
fn an_uncertain_modification_is_finished_before_the_next_even_after_a_restart() -> Result<()> {
    test(&[], async |rig, volume| {
        let lost = Fault::on(MODIFY).parameter("tier", "gold").lose_reply(Code::Unavailable);
        let lost = rig.driver.inject(lost).await?;
        want(rig, "gold").await?;
        rig.request(MODIFY, volume, 1).await?;
        want(rig, "lead").await?;
        rig.relaunch(&[]).await?;
        let next = rig.count(MODIFY).await? + 2;
        assert_eq!(rig.request(MODIFY, volume, next).await?["mutable_parameters"]["tier"], "gold");
        rig.driver.clear(lost).await?;
        settles_on(rig, volume, "lead").await
    })
}

#[test]
fn a_modification_carries_its_secret_and_a_refused_one_can_be_withdrawn() -> Result<()> {
    test(&[], async |rig, _| {
        rig.create(rig.secret("login", &[("key", "value")])).await?;
        let parameters = json!({
            "csi.storage.k8s.io/controller-modify-secret-name": "login",
            "csi.storage.k8s.io/controller-modify-secret-namespace": rig.namespace,
        });
        rig.add_class("secret", parameters).await?;
        let volume = rig.provision(rig.claim("bare", "secret", "1Gi")).await?;
        rig.driver.inject(Fault::on(MODIFY).fail(Code::InvalidArgument, "no")).await?;
        rig.patch(CLAIM, "bare", wanting(rig, "gold")).await?;
        assert_eq!(rig.request(MODIFY, volume.name(), 1).await?["secrets"]["key"], "value");
        rig.until(CLAIM, "bare", |claim| claim.text(STATE) == "Infeasible").await?;

        let none = spec(json!({"volumeAttributesClassName": null}));
        let withdrawn = rig.patch(CLAIM, "bare", none).await;
        assert_eq!(withdrawn.is_ok(), rig.cluster.minor() >= 34, "{withdrawn:?}");
        if withdrawn.is_ok() {
            rig.event("bare", "VolumeModifyCanceled").await?;
            rig.until(CLAIM, "bare", |claim| claim.condition("ModifyingVolume").is_none()).await?;
        }
        Ok(())
    })
}
