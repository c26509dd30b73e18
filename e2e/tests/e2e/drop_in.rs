//! What a driver's manifests rely on: binary names, flags, feature gates and Lease names.

use std::time::SystemTime;

use chandler_e2e::prelude::*;

use crate::life_cycle::{grow, provision_and_attach, whole_life};

const LONG_ENOUGH_TO_ACT: Duration = Duration::from_secs(1);

/// The Leases that the Go provisioner, attacher and resizer take for the bed's driver.
fn lease_names(bed: &Bed) -> [String; 3] {
    let driver = bed.driver_name.replace('.', "-");
    ["", "external-attacher-leader-", "external-resizer-"].map(|prefix| format!("{prefix}{driver}"))
}

async fn held_by(bed: &Bed, lease: &str, holder: &str) -> Result<Value> {
    bed.until(LEASE, lease, |lease| lease["spec"]["holderIdentity"] == holder).await
}

#[test]
fn each_sidecar_name_runs_only_its_part_with_its_flags_rights_and_lease() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let flags = [
            "--leader-election=true -v=5 --timeout 1m30s --worker-threads=4 --enable-pprof \
             --feature-gates=Topology=true --extra-create-metadata --default-fstype=ext4",
            "-leader-election -v 5 -timeout=1m30s -resync=10m --max-grpc-log-length=200",
            "-leader-election --v=5 -workers=3 --handle-volume-inuse-error=false -automaxprocs",
        ];
        let mut sidecars = Vec::new();
        for (sidecar, flags) in Sidecar::ALL.into_iter().zip(flags) {
            let launch = bed.sidecar(sidecar).rights(Rights::stock(&[sidecar]));
            sidecars.push(launch.args(flags.split_whitespace()).start().await?);
        }
        whole_life(bed, &driver).await?;

        let methods = ["CreateVolume", "ControllerPublishVolume", "ControllerExpandVolume"];
        for ((sidecar, lease), own) in sidecars.iter().zip(lease_names(bed)).zip(methods) {
            held_by(bed, &lease, &sidecar.hostname).await?;
            let metrics = sidecar.metrics().await?;
            for method in methods {
                let label = [("method_name", &*format!("/csi.v1.Controller/{method}"))];
                let called = metrics.sum("csi_sidecar_operations_seconds_count", &label) > 0.0;
                assert_eq!(called, method == own, "{} and {method}", sidecar.hostname);
            }
        }
        Ok(())
    })
}

#[test]
fn a_sidecar_name_refuses_the_flags_of_another() -> Result<()> {
    Bed::test(async |bed| {
        let attacher = bed.sidecar(Sidecar::Attacher).args(["--strict-topology"]).start().await?;
        assert!(!attacher.exited().await?.success());
        attacher.logged("strict-topology").await
    })
}

#[test]
fn leases_have_the_sidecars_names_and_the_flags_settings() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let elsewhere = bed.add_namespace("locks").await?;
        let rights =
            Rights::documented().with("coordination.k8s.io", "leases", "get create update");
        let flags = [
            "--leader-election",
            "--leader-election-labels=team:storage",
            "--attacher-leader-election-lease-duration=40s",
            &format!("--resizer-leader-election-namespace={elsewhere}"),
        ];
        let launch = bed.chandler().rights(rights).env("HOSTNAME", "host.example.");
        let _chandler = launch.args(flags).start().await?;
        let places = [(&bed.namespace, 15), (&bed.namespace, 40), (&elsewhere, 15)];
        for (name, (namespace, seconds)) in lease_names(bed).iter().zip(places) {
            let held = |lease: &Value| lease["spec"]["holderIdentity"] == "host-example-X";
            let lease = bed.in_namespace(namespace).until(LEASE, name, held).await?;
            assert_eq!(lease["spec"]["leaseDurationSeconds"], seconds);
            assert_eq!(lease["metadata"]["labels"]["team"], "storage");
        }
        Ok(())
    })
}

#[test]
fn leases_are_released_on_exit_unless_the_gate_is_off() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        for release in [true, false] {
            let gate = format!("--feature-gates=ReleaseLeaderElectionOnExit={release}");
            let chandler = bed.chandler().args(["--leader-election", &gate]).start().await?;
            for lease in lease_names(bed) {
                held_by(bed, &lease, &chandler.hostname).await?;
            }
            assert!(chandler.stop().await?.success());
            for lease in lease_names(bed) {
                let holder = if release { "" } else { &chandler.hostname };
                assert_eq!(bed.get(LEASE, &lease).await?["spec"]["holderIdentity"], holder);
            }
        }
        Ok(())
    })
}

#[test]
fn a_part_that_controllers_leaves_out_does_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let flags = ["--leader-election", "--controllers=provisioner,attacher"];
        let _chandler = bed.chandler().args(flags).start().await?;
        provision_and_attach(bed).await?;
        bed.resize("data", "2Gi").await?;
        // Claims come by one watch, so serving a later one shows that the new size has been seen.
        bed.create(bed.class("now")).await?;
        bed.create(bed.claim("later", "now", "1Gi")).await?;
        bed.bound("later").await?;
        let idle = async || Ok(driver.calls_of(Method::ControllerExpandVolume).await?.is_empty());
        stays(LONG_ENOUGH_TO_ACT, "nothing is expanded", idle).await?;
        assert_eq!(bed.find(LEASE, &lease_names(bed)[2]).await?, None);
        Ok(())
    })
}

#[test]
fn a_per_part_flag_beats_the_shared_one_for_that_part_alone() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        for method in [Method::CreateVolume, Method::ControllerPublishVolume] {
            driver.inject(Fault::on(method).delay(Duration::from_secs(2)).times(1)).await?;
        }
        let flags = ["--attacher-timeout=1s", "--timeout=1m", "--provisioner-default-fstype=xfs"];
        let chandler = bed.chandler().args(flags).start().await?;
        let volume = provision_and_attach(bed).await?;
        assert_eq!(volume["spec"]["csi"]["fsType"], "xfs");
        let metrics = chandler.metrics().await?;
        let timed_out = |method: &str| {
            let method = format!("/csi.v1.Controller/{method}");
            let labels = [("method_name", &*method), ("grpc_status_code", "DeadlineExceeded")];
            metrics.has("csi_sidecar_operations_seconds_count", &labels)
        };
        assert!(timed_out("ControllerPublishVolume") && !timed_out("CreateVolume"));
        Ok(())
    })
}

#[test]
fn an_explicit_qps_limit_spaces_out_requests() -> Result<()> {
    const CLAIMS: usize = 6;
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("any")).await?;
        let chandler =
            bed.chandler().args(["--kube-api-qps=2", "--kube-api-burst=1"]).start().await?;
        chandler.ready().await?;
        let start = SystemTime::now();
        for index in 0..CLAIMS {
            bed.create(bed.claim(&format!("c{index}"), "any", "1Gi")).await?;
        }
        wait("all PVs", async || Ok(bed.list(VOLUME).await?.len() == CLAIMS)).await?;
        // A lower bound, which a slow machine cannot break: the PVs alone take five gaps.
        assert!(start.elapsed()? >= Duration::from_millis(2500));
        Ok(())
    })
}

#[test]
fn repeated_gates_merge_and_what_has_no_meaning_here_gets_one_log_line() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| config.node_expansion = true).await?;
        let flags = [
            "--feature-gates=Topology=false,HonorPVReclaimPolicy=true",
            "--feature-gates=AnnotateFsResize=false,RecoverVolumeExpansionFailure=false",
            "--automaxprocs",
        ];
        let chandler = bed.chandler().args(flags).start().await?;
        let volume = provision_and_attach(bed).await?;
        let create = &driver.calls_of(Method::CreateVolume).await?[0].request;
        assert_eq!(create["accessibility_requirements"], Value::Null);
        assert_eq!(volume["spec"]["nodeAffinity"], Value::Null);

        bed.resize("data", "2Gi").await?;
        let pending = |claim: &Value| claim.condition("FileSystemResizePending").is_some();
        let claim = bed.until(CLAIM, "data", pending).await?;
        assert_eq!(claim["status"]["allocatedResources"], Value::Null);
        let volume = bed.get(VOLUME, volume.name()).await?;
        assert_eq!(volume.annotation("volume.alpha.kubernetes.io/pre-resize-capacity"), None);

        for word in ["HonorPVReclaimPolicy", "automaxprocs"] {
            assert_eq!(chandler.log().lines().filter(|line| line.contains(word)).count(), 1);
        }
        Ok(())
    })
}

#[test]
fn the_attach_error_has_no_code_when_its_gate_is_off() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let full = Fault::on(Method::ControllerPublishVolume).fail(Code::ResourceExhausted, "full");
        driver.inject(full).await?;
        let gate = "--feature-gates=MutableCSINodeAllocatableCount=false";
        let _chandler = bed.chandler().args([gate]).start().await?;
        bed.add_node("n1", "a").await?;
        let handle = driver.add_volume("disk", GIB, bed.zone("a")).await?.id;
        let volume = bed.create(bed.volume("disk", &handle, "1Gi")).await?;
        let attachment = bed.create(bed.attachment("va", volume.name(), "n1")).await?;
        let failed = |attachment: &Value| attachment["status"]["attachError"].is_object();
        let error =
            &bed.until(ATTACHMENT, attachment.name(), failed).await?["status"]["attachError"];
        assert!(error.text("/message").contains("rpc error: code = ResourceExhausted desc = full"));
        assert_eq!(error["errorCode"], Value::Null);
        Ok(())
    })
}

#[test]
fn attributes_classes_are_not_read_when_their_gate_is_off() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let gate = "--feature-gates=VolumeAttributesClass=false";
        let chandler = bed.chandler().args([gate]).start().await?;
        provision_and_attach(bed).await?;
        grow(bed).await?;
        let requests = bed.cluster.requests(&chandler.user)?;
        assert!(requests.iter().any(|request| request.resource == CLASS.plural));
        assert!(requests.iter().all(|request| request.resource != ATTRIBUTES_CLASS.plural));
        Ok(())
    })
}
