//! What the API shows of reports and promises.

use super::*;

#[test]
fn a_hung_poll_turns_only_its_own_row_stale() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB; 20]).await?;
        bed.create(bed.late_class("local")).await?;
        let _chandler = serving(bed, publisher(bed).args([QUICK_POLLS, "--timeout=5s"])).await?;
        bed.published(20).await?;
        let hang = Fault::on(Method::GetCapacity).segment(bed.zone("n7")).hang();
        let hang = driver.inject(hang).await?;

        let stale = json!({"state": "Stale", "lastError": {"code": "DeadlineExceeded"}});
        let stale = row(bed, "local", "n7", json!({"capacity": "10Gi", "status": stale})).await?;
        assert!(stale["status"]["staleSince"].is_string(), "{stale}");
        for zone in (0..20).map(|n| format!("n{n}")) {
            driver.set_pool(Pool::new(bed.zone(&zone), 11 * GIB)).await?;
        }
        for zone in (0..20).filter(|n| *n != 7).map(|n| format!("n{n}")) {
            let fresh = json!({"capacity": "11Gi", "status": {"state": "Fresh"}});
            row(bed, "local", &zone, fresh).await?;
        }
        object(bed, "local", "n7", json!({"capacity": "10Gi"})).await?;

        driver.clear(hang).await?;
        let status = json!({"state": "Fresh", "lastError": null, "staleSince": null});
        row(bed, "local", "n7", json!({"capacity": "11Gi", "status": status})).await.map(drop)
    })
}

#[test]
fn a_poll_that_changes_nothing_changes_no_row_and_writes_no_object() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([GIB; 2]).await?;
        let failing = Fault::on(Method::GetCapacity).segment(bed.zone("n1"));
        driver.inject(failing.fail(Code::Internal, "down")).await?;
        bed.create(bed.late_class("local")).await?;
        let chandler = serving(bed, publisher(bed).args([QUICK_POLLS])).await?;
        row(bed, "local", "n1", json!({"status": {"lastError": {"message": "down"}}})).await?;
        bed.published(1).await?;

        let before = bed.rows("csistoragecapacities").await?;
        more_polls(&driver, 12).await?;
        assert_eq!(bed.rows("csistoragecapacities").await?, before);
        assert_eq!(chandler.metrics().await?.sum("chandler_capacity_writes_total", &[]), 1.0);
        Ok(())
    })
}

#[test]
fn a_create_in_flight_is_reserved_in_its_whole_pool_and_after_a_restart() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB; 2]).await?;
        let class = |name, parameters: Value, pool: Option<&str>| {
            let annotations = json!({"chandler.dev/capacity-pool": pool});
            let fields =
                json!({"metadata": {"annotations": annotations}, "parameters": parameters});
            bed.late_class(name).with(fields)
        };
        bed.create_all([
            class("ext4", json!({}), None),
            class("xfs", json!({"csi.storage.k8s.io/fstype": "xfs"}), Some("disks")),
            class("striped", json!({"stripes": "2"}), Some("disks")),
            class("other", json!({"tier": "cold"}), None),
        ])
        .await?;
        let hang = driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        let chandler = serving(bed, publisher(bed).args(["--timeout=5m"])).await?;
        bed.published(8).await?;
        bed.create(claim_on(bed, "data", "ext4", "4Gi", "n0")).await?;
        wait("the call", async || Ok(!driver.calls_of(Method::CreateVolume).await?.is_empty()))
            .await?;

        let reserved =
            json!({"capacity": "6Gi", "status": {"reported": "10Gi", "reserved": "4Gi"}});
        for class in ["ext4", "xfs", "striped"] {
            row(bed, class, "n0", reserved.clone()).await?;
            object(bed, class, "n0", json!({"capacity": "6Gi"})).await?;
        }
        row(bed, "other", "n0", json!({"capacity": "10Gi"})).await?;
        row(bed, "ext4", "n1", json!({"capacity": "10Gi"})).await?;
        chandler.restart().await?;
        row(bed, "xfs", "n0", reserved).await?;

        driver.clear(hang).await?;
        bed.bound("data").await?;
        row(bed, "xfs", "n0", json!({"status": {"reported": "6Gi", "reserved": "0"}})).await?;
        Ok(())
    })
}

#[test]
fn a_volume_is_followed_through_its_life_with_no_routine_poll() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB]).await?;
        bed.create(bed.class("fast")).await?;
        let _chandler = serving(bed, bed.chandler().args(["--capacity-poll-interval=1h"])).await?;
        let shows = async |reported: &str, reserved: &str| {
            let status = json!({"reported": reported, "reserved": reserved, "nodeCount": 1});
            row(bed, "fast", "n0", json!({"status": status})).await.map(drop)
        };
        let holds = async |count: u32, bytes: &str| {
            let status = json!({"nodeCount": 1, "volumeCount": count, "volumeBytes": bytes, "pendingClaims": 0});
            eventually("the segment's counts", async || {
                let rows = bed.rows("topologysegments").await?;
                ensure!(rows.len() == 1 && rows[0]["status"] == status, "{rows:?}");
                Ok(())
            })
            .await
        };
        shows("10Gi", "0").await?;
        bed.create(bed.claim("data", "fast", "2Gi")).await?;
        bed.bound("data").await?;
        shows("8Gi", "0").await?;

        let hang = driver.inject(Fault::on(Method::ControllerExpandVolume).hang()).await?;
        bed.resize("data", "5Gi").await?;
        shows("8Gi", "3Gi").await?;
        driver.clear(hang).await?;
        shows("5Gi", "0").await?;
        holds(1, "5Gi").await?;

        bed.delete(CLAIM, "data").await?;
        shows("10Gi", "0").await?;
        holds(0, "0").await?;
        assert!(bed.list(CAPACITY).await?.is_empty());
        Ok(())
    })
}

#[test]
fn a_provision_tells_full_failing_capped_and_unreachable_classes_apart() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver_with(|config| {
            config.pools.push(Pool::new(bed.zone("a"), 0).named("full"));
            config.maximum_volume_size = Some(2 * GIB);
        });
        let driver = driver.await?;
        let failing = Fault::on(Method::GetCapacity).parameter("pool", "failing");
        driver.inject(failing.fail(Code::Internal, "array offline")).await?;
        bed.add_node("n0", "a").await?;
        let elsewhere =
            json!([{"matchLabelExpressions": [{"key": bed.topology_key, "values": ["z"]}]}]);
        let cases = [
            ("full", json!({"parameters": {"pool": "full"}}), "NoCapacity", "in any segment is 0"),
            (
                "failing",
                json!({"parameters": {"pool": "failing"}}),
                "CapacityUnknown",
                "array offline",
            ),
            ("capped", json!({}), "NoCapacity", "the largest volume that the driver makes is 2Gi"),
            ("nowhere", json!({"allowedTopologies": elsewhere}), "NoSegment", "allowedTopologies"),
        ];
        bed.create(bed.csi_driver()).await?;
        let _chandler = serving(bed, publisher(bed)).await?;
        for (name, fields, reason, text) in cases {
            bed.create(bed.late_class(name).with(fields)).await?;
            bed.create(bed.claim(name, name, "4Gi")).await?;
            waits_because(bed, name, "NoPod", "").await?;
            bed.create(bed.pod(name, &[name])).await?;
            waits_because(bed, name, reason, text).await?;
        }
        object(bed, "full", "a", json!({"capacity": "0", "maximumVolumeSize": "0"})).await?;
        object(bed, "capped", "a", json!({"capacity": "100Gi", "maximumVolumeSize": "2Gi"}))
            .await?;
        row(bed, "failing", "a", json!({"capacity": null, "status": {"state": "Unknown"}})).await?;
        assert_eq!(bed.rows("csistoragecapacities").await?.len(), 3);
        assert_eq!(bed.list(CAPACITY).await?.len(), 2);
        Ok(())
    })
}
