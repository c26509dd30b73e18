//! `kubectl get pools`, the pools' metrics, and pools that have lost their nodes.

use super::*;

const UNREACHABLE: &str = "VolumeUnreachable";

/// Waits until the one pool of a zone has the status fields of `wanted`, and returns it.
async fn pool(bed: &Bed, zone: &str, wanted: Value) -> Result<Value> {
    only_one(&format!("the pool in {zone}"), json!({"status": wanted}), async || {
        let mut rows = bed.rows("storagepools").await?;
        rows.retain(|row| row["spec"]["labels"] == json!(bed.zone(zone)));
        Ok(rows)
    })
    .await
}

#[test]
fn kubectl_sorts_pools_by_fullness_and_finds_them_by_label() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([20 * GIB; 3]).await?;
        bed.create_all(["ext4", "xfs"].map(|name| bed.late_class(name))).await?;
        let flags = [QUICK_POLLS, "--pool-metrics=2", "--capacity-admission=false"];
        let chandler = serving(bed, bed.chandler().args(flags)).await?;
        let other = bed.add_namespace("other").await?;
        bed.in_namespace(&other).create(claim_on(bed, "large", "xfs", "15Gi", "n0")).await?;
        bed.create(claim_on(bed, "small", "ext4", "5Gi", "n0")).await?;
        bed.create(claim_on(bed, "tiny", "ext4", "1Gi", "n2")).await?;
        bed.create(claim_on(bed, "medium", "ext4", "8Gi", "n1")).await?;

        let users = json!([
            {"namespace": other, "used": "15Gi"},
            {"namespace": bed.namespace, "used": "5Gi"},
        ]);
        let full = json!({"free": "0", "used": "20Gi", "percentFull": 100, "topNamespaces": users});
        let full = pool(bed, "n0", full).await?;
        assert_eq!(full["spec"]["storageClassNames"], json!([bed.name("ext4"), bed.name("xfs")]));
        pool(bed, "n1", json!({"free": "12Gi", "total": "20Gi", "percentFull": 40})).await?;
        pool(bed, "n2", json!({"free": "19Gi", "used": "1Gi", "forecast": null})).await?;
        // The driver has no storage there, so the row has no share to be sorted by.
        bed.add_node("n3", "n3").await?;
        pool(bed, "n3", json!({"state": "Fresh", "total": "0", "percentFull": null})).await?;

        let get = async |name: &str, flag: &str| {
            let args = ["get", &format!("{name}.{}", bed.api_group), "--no-headers", flag];
            eventually("discovery", async || bed.kubectl(args).await).await
        };
        let table = get("pools", "--sort-by=.status.percentFull").await?;
        let shares = table.lines().filter_map(|line| line.split_whitespace().nth(5));
        assert_eq!(shares.collect::<Vec<_>>(), ["-", "5%", "40%", "100%"], "{table}");
        assert!(table.lines().all(|line| line.len() <= 120), "{table}");
        let selector = format!("--selector={}=n1", bed.topology_key);
        assert_eq!(get("pools", &selector).await?.lines().count(), 1);
        assert_eq!(get("capacity", &selector).await?.lines().count(), 2);

        let before = bed.rows("storagepools").await?;
        more_polls(&driver, 30).await?;
        assert_eq!(bed.rows("storagepools").await?, before);
        let (metrics, class) = (chandler.metrics().await?, bed.name("xfs"));
        let of_class = |name| metrics.values(name, &[("class", &class)]);
        assert_eq!(of_class("chandler_pool_least_free_bytes"), [0.0]);
        assert_eq!(of_class("chandler_pool_fullest_ratio"), [1.0]);
        assert_eq!(of_class("chandler_pool_soonest_full_seconds"), [365.0 * 86_400.0]);
        let used = [20 * GIB, 8 * GIB].map(|bytes| bytes as f64);
        assert_eq!(metrics.values("chandler_pool_used_bytes", &[]), used);
        Ok(())
    })
}

#[test]
fn a_deleted_nodes_volume_stays_visible_and_its_claim_is_warned_again() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB; 3]).await?;
        bed.create(bed.late_class("local")).await?;
        let chandler = serving(bed, bed.chandler().args(["--event-refresh=2s"])).await?;
        bed.create(claim_on(bed, "lost", "local", "2Gi", "n0")).await?;
        bed.create(claim_on(bed, "safe", "local", "2Gi", "n1")).await?;
        let (volume, _) = (bed.bound("lost").await?, bed.bound("safe").await?);

        bed.delete(CSI_NODE, "n1").await?;
        bed.delete(NODE, "n2").await?;
        bed.delete(NODE, "n0").await?;
        let event = bed.event_saying("lost", UNREACHABLE, "cannot be reached").await?;
        bed.create(bed.pod("web", &["lost"])).await?;
        let volumes = json!([{
            "volumeName": volume.name(),
            "claim": {"namespace": bed.namespace, "name": "lost"},
            "pendingPods": ["web"],
        }]);
        let lost = json!({"state": "NoNode", "used": "2Gi", "unreachableVolumes": volumes});
        pool(bed, "n0", lost.clone()).await?;
        pool(bed, "n1", json!({"state": "Unknown", "nodeCount": 0})).await?;
        let segments = bed.rows("topologysegments").await?;
        let counts = segments
            .iter()
            .map(|row| &row["status"])
            .map(|status| (status["nodeCount"].as_u64(), status["volumeCount"].as_u64()));
        assert_eq!(counts.collect::<Vec<_>>(), [(Some(0), Some(1)); 2]);
        assert_eq!(chandler.metrics().await?.sum("chandler_lost_segments", &[]), 1.0);

        // This is what kube-apiserver does to an event after an hour.
        bed.delete(EVENT, event.name()).await?;
        assert_ne!(bed.event("lost", UNREACHABLE).await?.uid(), event.uid());
        chandler.restart().await?;
        pool(bed, "n0", lost).await?;

        bed.create(bed.node("n0", "n0")).await?;
        bed.apply(bed.csi_node("n0")).await?;
        pool(bed, "n0", json!({"state": "Fresh", "free": "8Gi", "unreachableVolumes": null}))
            .await?;
        assert!(bed.events("safe").await?.iter().all(|event| event["reason"] != UNREACHABLE));
        assert!(driver.calls_of(Method::DeleteVolume).await?.is_empty());
        Ok(())
    })
}
