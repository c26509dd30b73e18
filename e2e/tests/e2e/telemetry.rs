//! What dashboards, alerts and probes rely on: the sidecars' events, metrics and health paths.

use chandler_e2e::prelude::*;

use crate::life_cycle::{grow, provision_and_attach, release, whole_life};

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
fn metrics_have_the_sidecars_names_labels_and_buckets() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        fail_once(&driver).await?;
        let capacity = ["--enable-capacity", "--capacity-ownerref-level=-1"];
        let launch = bed.chandler().args(capacity).args(["--leader-election", QUICK_RETRY]);
        let chandler = launch.start().await?;
        whole_life(bed, &driver).await?;

        let (class, driver) = (bed.name("late"), &bed.driver_name);
        let call = format!("driver_name={driver},method_name=/csi.v1.Controller/CreateVolume");
        let provision = "controller_persistentvolumeclaim_provision";
        let delete = "controller_persistentvolume_delete";
        let mut exact = vec![
            format!("csi_sidecar_operations_seconds_count {call},grpc_status_code=Internal 1"),
            format!("csi_sidecar_operations_seconds_count {call},grpc_status_code=OK 1"),
            format!("{provision}_total class={class},source= 1"),
            format!("{provision}_failed_total class={class},source= 1"),
            format!("{provision}_duration_seconds_count class={class},source= 1"),
            format!("{delete}_total class={class} 1"),
            format!("{delete}_failed_total class={class} 1"),
            format!("{delete}_duration_seconds_count class={class} 1"),
            "csistoragecapacities_desired_goal  1".to_owned(),
            "csistoragecapacities_desired_current  1".to_owned(),
            "csistoragecapacities_obsolete  0".to_owned(),
            "leader_election_master_status  3".to_owned(),
        ];
        let queues = ["claims", "volumes", "csi-attacher-va", &format!("{driver}-pvc")];
        exact.extend(queues.map(|queue| format!("workqueue_depth name={queue} 0")));
        let metrics = eventually("the metrics to settle", async || {
            let metrics = chandler.metrics().await?;
            for line in &exact {
                let [name, labels, value] = line.split(' ').collect::<Vec<_>>()[..] else {
                    bail!("{line} is not a name, labels and a value")
                };
                let labels: Vec<_> = labels.split(',').filter_map(|l| l.split_once('=')).collect();
                let found = metrics.values(name, &labels);
                let sum: f64 = found.iter().sum();
                ensure!(!found.is_empty() && sum == value.parse::<f64>()?, "{line}: got {found:?}");
            }
            Ok(metrics)
        });
        let metrics = metrics.await?;

        let per_queue = "adds_total retries_total queue_duration_seconds_count \
            work_duration_seconds_count unfinished_work_seconds longest_running_processor_seconds";
        for name in per_queue.split(' ').map(|suffix| format!("workqueue_{suffix}")) {
            assert!(metrics.has(&name, &[("name", "claims")]), "{name}");
        }
        for name in ["process_cpu_seconds_total", "process_resident_memory_bytes"] {
            assert!(metrics.has(name, &[]), "{name}");
        }
        for bound in ["0.1", "0.25", "0.5", "2.5", "+Inf"] {
            assert!(metrics.has("csi_sidecar_operations_seconds_bucket", &[("le", bound)]));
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
        leader.logged("became leader").await?;
        let standby = launch.start().await?;
        standby.logged("waiting for the Lease").await?;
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
