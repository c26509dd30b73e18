//! Growing a volume.

use chandler_csi::AccessMode::SingleNodeWriter;
use chandler_e2e::prelude::*;
use chandler_e2e::rest::status_code;

use super::rig::*;

const EXPAND: Method = Method::ControllerExpandVolume;
const PRE_RESIZE: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";
const STATE: &str = "/status/allocatedResourceStatuses/storage";
const SIZE: &str = "/status/capacity/storage";

/// Before 1.32, kube-apiserver drops the allocated size and its state, and no request may shrink.
fn has_recovery(rig: &Rig<'_>) -> bool {
    rig.cluster.minor() >= 32
}

/// What a field of expansion recovery should read on this cluster.
fn if_kept(rig: &Rig<'_>, value: &'static str) -> &'static str {
    if has_recovery(rig) { value } else { "" }
}

async fn grown(rig: &Rig<'_>, size: &str) -> Result<Value> {
    rig.until(CLAIM, "data", |claim| claim.text(SIZE) == size).await
}

async fn volume_size(rig: &Rig<'_>, volume: &Value) -> Result<String> {
    Ok(rig.get(VOLUME, volume.name()).await?.text("/spec/capacity/storage").to_owned())
}

async fn finish_as_kubelet(rig: &Rig<'_>, size: &str) -> Result<Value> {
    let status = json!({"capacity": {"storage": size}, "conditions": null, "allocatedResourceStatuses": null});
    rig.patch_status(CLAIM, "data", json!({"status": status})).await
}

#[test]
fn an_expansion_ends_clean_and_keeps_what_another_writer_added_meanwhile() -> Result<()> {
    Rig::test(&["--timeout=5m"], async |rig| {
        rig.create(rig.secret("login", &[("key", "value")])).await?;
        let parameters = json!({
            "csi.storage.k8s.io/fstype": "xfs",
            "csi.storage.k8s.io/controller-expand-secret-name": "login",
            "csi.storage.k8s.io/controller-expand-secret-namespace": rig.namespace,
        });
        rig.add_class("secret", parameters).await?;
        let volume = rig.provision(rig.claim("data", "secret", "1Gi")).await?;
        let hold = rig.driver.inject(Fault::on(EXPAND).hold_reply()).await?;
        rig.resize("data", "2Gi").await?;
        let request = json!({
            "volume_id": "vol-1",
            "capacity_range": {"required_bytes": 2 * GIB, "limit_bytes": 0},
            "secrets": {"key": "value"},
            "volume_capability": mount("xfs", &[], SingleNodeWriter),
        });
        assert_eq!(rig.request(EXPAND, volume.name(), 1).await?, request);
        let claim = rig.get(CLAIM, "data").await?;
        assert_eq!(claim.text(STATE), if_kept(rig, "ControllerResizeInProgress"));

        let resizing = claim.condition("Resizing").context("the claim is not Resizing")?;
        let foreign = json!({"type": "Audited", "status": "True"});
        let conditions = json!({"status": {"conditions": [resizing, foreign]}});
        rig.patch_status(CLAIM, "data", conditions).await?;
        rig.driver.clear(hold).await?;
        let claim = grown(rig, "2Gi").await?;
        assert_eq!(claim.items("/status/conditions").len(), 1, "{claim}");
        assert!(claim.condition("Audited").is_some());
        assert_eq!(claim.text(STATE), "");
        assert_eq!(claim.text("/status/allocatedResources/storage"), if_kept(rig, "2Gi"));
        assert_eq!(
            claim.annotation("volume.kubernetes.io/node-expansion-not-required"),
            Some("true")
        );
        assert_eq!(volume_size(rig, &volume).await?, "2Gi");
        rig.event("data", "Resizing").await?;
        rig.event("data", "VolumeResizeSuccessful").await.map(drop)
    })
}

#[test]
fn the_last_step_is_left_to_the_kubelet_when_the_driver_says_so() -> Result<()> {
    const LEGACY: &str = "--feature-gates=RecoverVolumeExpansionFailure=false";
    for (flags, node_only) in [(&[][..], false), (&[], true), (&[LEGACY], false)] {
        let driver = |config: &mut DriverConfig| {
            config.node_expansion = true;
            config.disabled = node_only.then_some(Capability::Expand).into_iter().collect();
        };
        Rig::test_with(flags, driver, async |rig| {
            let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
            rig.resize("data", "2Gi").await?;
            let pending = |claim: &Value| claim.condition("FileSystemResizePending").is_some();
            let claim = rig.until(CLAIM, "data", pending).await?;
            let state = if flags.is_empty() { if_kept(rig, "NodeResizePending") } else { "" };
            assert_eq!((claim.text(SIZE), claim.text(STATE)), ("1Gi", state));
            assert_eq!(volume_size(rig, &volume).await?, "2Gi");
            assert_eq!(rig.get(VOLUME, volume.name()).await?.annotation(PRE_RESIZE), Some("1Gi"));
            rig.event("data", "FileSystemResizeRequired").await?;
            rig.no_more(EXPAND, usize::from(!node_only)).await?;

            finish_as_kubelet(rig, "2Gi").await?;
            rig.until(VOLUME, volume.name(), |it| it.annotation(PRE_RESIZE).is_none())
                .await
                .map(drop)
        })?;
    }
    Ok(())
}

#[test]
fn a_node_step_that_the_kubelet_has_already_taken_is_not_asked_for_again() -> Result<()> {
    Rig::test_with(
        &["--timeout=5m"],
        |driver| driver.node_expansion = true,
        async |rig| {
            let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
            let hold = rig.driver.inject(Fault::on(EXPAND).hold_reply()).await?;
            rig.resize("data", "2Gi").await?;
            rig.request(EXPAND, volume.name(), 1).await?;
            // A kubelet that goes by the PersistentVolume's size can come between Chandler's two writes.
            let done = finish_as_kubelet(rig, "2Gi").await?;
            rig.driver.clear(hold).await?;
            rig.until(VOLUME, volume.name(), |volume| {
                volume["spec"]["capacity"]["storage"] == "2Gi"
                    && volume.annotation(PRE_RESIZE).is_none()
            })
            .await?;
            assert_eq!(rig.get(CLAIM, "data").await?["status"], done["status"]);
            Ok(())
        },
    )
}

#[test]
fn a_false_size_or_a_timeout_is_never_recorded_as_success() -> Result<()> {
    Rig::test(&["--resizer-timeout=1s"], async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "10Gi")).await?;
        let mut faults = Vec::new();
        for fault in [
            Fault::on(EXPAND).wrong_size(0),
            Fault::on(EXPAND).wrong_size(15 * GIB),
            Fault::on(EXPAND).hold_reply(),
        ] {
            faults.push(rig.driver.inject(fault).await?);
        }
        let start = rig.resize("data", "20Gi").await?;
        for (fault, cause) in faults.into_iter().zip([
            "capacity_bytes 0",
            "capacity_bytes 16106127360",
            "DeadlineExceeded",
        ]) {
            rig.event_saying("data", "VolumeResizeFailed", cause).await?;
            assert_eq!(volume_size(rig, &volume).await?, "10Gi");
            assert_eq!(rig.get(CLAIM, "data").await?.text(SIZE), "10Gi");
            rig.driver.clear(fault).await?;
        }
        grown(rig, "20Gi").await?;
        let history = history(rig, &start).await?;
        assert!(history.iter().all(|claim| ["10Gi", "20Gi"].contains(&claim.text(SIZE))));
        assert!(history.iter().any(|claim| claim.condition("ControllerResizeError").is_some()));
        Ok(())
    })
}

#[test]
fn a_volume_that_must_be_idle_grows_as_soon_as_it_is() -> Result<()> {
    Rig::test_with(
        &NO_TIMERS,
        |driver| driver.offline_expansion = true,
        async |rig| {
            let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
            rig.create(rig.pod("app", &["data"])).await?;
            rig.attached(volume.name()).await?;
            rig.patch_status(POD, "app", json!({"status": {"phase": "Running"}})).await?;
            rig.resize("data", "2Gi").await?;
            rig.event_saying("data", "VolumeResizeFailed", "an attached volume cannot grow")
                .await?;
            rig.no_more(EXPAND, 1).await?;
            // kube-controller-manager then removes the VolumeAttachment.
            rig.patch_status(POD, "app", json!({"status": {"phase": "Succeeded"}})).await?;
            grown(rig, "2Gi").await.map(drop)
        },
    )
}

#[test]
fn the_in_use_guard_spares_the_driver_unless_it_is_switched_off() -> Result<()> {
    Rig::test(&[], async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        rig.create(rig.pod("app", &["data"])).await?;
        rig.attached(volume.name()).await?;
        rig.driver.inject(Fault::on(EXPAND).fail(Code::FailedPrecondition, "in use")).await?;
        rig.resize("data", "2Gi").await?;
        rig.event_saying("data", "VolumeResizeFailed", "pod app uses it").await?;
        let calls = rig.count(EXPAND).await?;
        rig.no_more(EXPAND, calls).await?;
        rig.relaunch(&["--handle-volume-inuse-error=false"]).await?;
        rig.request(EXPAND, volume.name(), calls + 5).await.map(drop)
    })
}

#[test]
fn an_infeasible_size_is_retried_slowly_and_a_lower_request_recovers() -> Result<()> {
    Rig::test(&["--retry-interval-max=1h"], async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        rig.resize("data", "10Pi").await?;
        let failed = |claim: &Value| claim.condition("ControllerResizeError").is_some();
        let claim = rig.until(CLAIM, "data", failed).await?;
        assert_eq!(claim.text(STATE), if_kept(rig, "ControllerResizeInfeasible"));
        let slow = async || Ok(rig.count(EXPAND).await? <= 2);
        stays(A_WHILE, "there was at most one prompt retry", slow).await?;

        let lowered = rig.resize("data", "2Gi").await;
        if !has_recovery(rig) {
            assert_eq!(lowered.err().as_ref().and_then(status_code), Some(422));
            return Ok(());
        }
        lowered?;
        let claim = grown(rig, "2Gi").await?;
        assert_fields(
            &claim["status"],
            json!({"conditions": null, "allocatedResourceStatuses": null}),
        );
        assert_eq!(rig.backend(&volume).await?.bytes, 2 * GIB);
        Ok(())
    })
}

#[test]
fn a_crash_between_the_two_writes_invents_no_node_step() -> Result<()> {
    Rig::test(&["--timeout=5m"], async |rig| {
        let volume = rig.provision(rig.claim("data", "plain", "1Gi")).await?;
        let hold = rig.driver.inject(Fault::on(EXPAND).hold_reply()).await?;
        let start = rig.resize("data", "2Gi").await?;
        rig.request(EXPAND, volume.name(), 1).await?;
        // Without this right, Chandler gets exactly as far as the PersistentVolume.
        let rights = stock_rights().without("persistentvolumeclaims/status");
        rig.account(&rig.chandler.hostname, &rights).await?;
        rig.driver.clear(hold).await?;
        wait("the first write", async || Ok(volume_size(rig, &volume).await? == "2Gi")).await?;
        rig.chandler.kill();
        assert_eq!(rig.resize("data", "3Gi").await?.text(SIZE), "1Gi");

        rig.relaunch(&[]).await?;
        grown(rig, "3Gi").await?;
        assert_eq!(volume_size(rig, &volume).await?, "3Gi");
        for claim in history(rig, &start).await? {
            assert!(claim.condition("FileSystemResizePending").is_none(), "{claim}");
            assert!(!claim.text(STATE).starts_with("Node"), "{claim}");
        }
        Ok(())
    })
}
