//! What dashboards, alerts and probes rely on: the sidecars' events, metrics and health paths.

use chandler_e2e::prelude::*;

use crate::life_cycle::{grow, provision_and_attach, release};

const QUICK_RETRY: &str = "--retry-interval-start=100ms";

/// Makes the first create, expansion and deletion fail.
async fn fail_once(driver: &RunningDriver) -> Result<()> {
    for method in [Method::CreateVolume, Method::ControllerExpandVolume, Method::DeleteVolume] {
        driver.inject(Fault::on(method).fail(Code::Internal, "disk on fire").times(1)).await?;
    }
    Ok(())
}

#[test]
fn events_have_the_sidecars_reasons_types_and_sources() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        fail_once(&driver).await?;
        let chandler = bed.chandler().args(["--leader-election", QUICK_RETRY]).start().await?;
        let volume = provision_and_attach(bed).await?;
        grow(bed).await?;
        release(bed, &volume).await?;

        let provisioner = format!("{}_{}_", bed.driver_name, chandler.hostname);
        let resizer = format!("external-resizer {}", bed.driver_name);
        let lease = bed.driver_name.replace('.', "-");
        let expected = [
            ("data", "Provisioning", "Normal", &provisioner),
            ("data", "ProvisioningFailed", "Warning", &provisioner),
            ("data", "ProvisioningSucceeded", "Normal", &provisioner),
            ("data", "Resizing", "Normal", &resizer),
            ("data", "VolumeResizeFailed", "Warning", &resizer),
            ("data", "VolumeResizeSuccessful", "Normal", &resizer),
            (volume.name(), "VolumeFailedDelete", "Warning", &provisioner),
            (&lease, "LeaderElection", "Normal", &format!("{}/", bed.driver_name)),
        ];
        for (object, reason, kind, source) in expected {
            let event = bed.event(object, reason).await?;
            assert_eq!(event["type"], kind, "{event}");
            assert!(event.text("/source/component").starts_with(source), "{source}: {event}");
            let quotes_driver = "rpc error: code = Internal desc = disk on fire";
            assert_eq!(
                event.text("/message").contains(quotes_driver),
                kind == "Warning",
                "{event}"
            );
        }
        Ok(())
    })
}

#[test]
fn leader_and_standby_are_both_healthy_and_the_metrics_path_can_move() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let launch = bed.chandler().args(["--leader-election", "--metrics-path=/stats"]);
        let leader = launch.clone().start().await?;
        leader.logged("Became leader").await?;
        let standby = launch.start().await?;
        standby.logged("Waiting for the Lease").await?;
        for replica in [leader, standby] {
            replica.ready().await?;
            for path in ["/healthz/leader-election", "/healthz", "/livez", "/readyz"] {
                assert_eq!(replica.get(path).await?, (200, "ok".to_owned()), "{path}");
            }
            assert!(replica.get("/stats").await?.1.contains("csi_sidecar_operations_seconds"));
            assert_eq!(replica.get("/metrics").await?.0, 404);
        }
        Ok(())
    })
}

#[test]
fn every_line_of_a_json_log_is_an_object_and_a_failure_names_its_claim() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        fail_once(&driver).await?;
        let flags = ["--logging-format=json", "-v=5", QUICK_RETRY];
        let chandler = bed.chandler().args(flags).start().await?;
        provision_and_attach(bed).await?;
        chandler.stop().await?;
        let log = chandler.log();
        for line in log.lines() {
            assert!(serde_json::from_str::<Value>(line).is_ok_and(|v| v.is_object()), "{line}");
        }
        let claim = format!("{}/data", bed.namespace);
        assert!(log.lines().any(|line| line.contains("disk on fire") && line.contains(&claim)));
        Ok(())
    })
}
