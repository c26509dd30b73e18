//! A hub with no Chandler beside any driver.

use super::*;

#[test]
fn a_hub_alone_explains_every_pending_claim_and_writes_only_its_lease() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let hub = serving(bed, bed.hub().args(["--leader-election"])).await?;
        bed.add_node("n", "a").await?;
        let claim = |name: &str, class: Value| {
            bed.claim(name, "", "1Gi").with(json!({"spec": {"storageClassName": class}}))
        };
        for object in [
            bed.csi_driver(),
            bed.late_class("late"),
            bed.class("now"),
            bed.class("absent").with(json!({"provisioner": "absent.example.com"})),
            bed.class("manual").with(json!({"provisioner": "kubernetes.io/no-provisioner"})),
            native_capacity(bed, "late", "a", "5Gi"),
            claim("classless", Value::Null),
            claim("static", json!("")),
            bed.claim("manual", "manual", "1Gi"),
            bed.claim("typo", "typo", "1Gi"),
            bed.claim("absent", "absent", "1Gi"),
            bed.claim("unused", "late", "1Gi"),
            bed.claim("large", "late", "6Gi"),
            bed.pod("web", &["large"]),
            bed.claim("failing", "now", "1Gi"),
        ] {
            bed.create(object).await?;
        }
        for (name, phase, reason, text) in [
            ("classless", Phase::Blocked, Reason::NoClass, "default"),
            ("static", Phase::Blocked, Reason::NoMatchingVolume, "asks for no class"),
            ("manual", Phase::Blocked, Reason::NoMatchingVolume, "makes no volumes"),
            ("typo", Phase::Blocked, Reason::ClassMissing, "typo does not exist"),
            ("absent", Phase::Blocked, Reason::DriverNotInstalled, "absent.example.com"),
            ("unused", Phase::WaitingForConsumer, Reason::NoPod, "pod"),
            ("large", Phase::WaitingForConsumer, Reason::NoCapacity, "any segment is 5Gi"),
            ("failing", Phase::Blocked, Reason::NotServed, &bed.driver_name),
        ] {
            let row = pending(bed, name, phase, reason).await?;
            says(&row, text)?;
            assert_eq!(source(&row), "cluster");
        }

        let failing = bed.get(CLAIM, "failing").await?;
        bed.create(EVENT.named("failing.1").with(json!({
            "involvedObject": {"kind": CLAIM.kind, "namespace": bed.namespace, "name": "failing", "uid": failing.uid()},
            "type": "Warning",
            "reason": "ProvisioningFailed",
            "message": "the quota\u{1b}[31m is\nused up",
        })))
        .await?;
        let row = pending(bed, "failing", Phase::Backoff, Reason::ProvisionerError).await?;
        says(&row, "used up")?;
        assert!(!row.text("/status/message").contains(char::is_control), "{row}");

        let rows = counted(bed, "csistoragecapacities", 1, |_| true).await?;
        assert_eq!(source(&rows[0]), format!("csistoragecapacity/{}/late-a", bed.namespace));
        assert_eq!(
            (&rows[0]["capacity"], &rows[0]["status"]["nodeCount"]),
            (&json!("5Gi"), &json!(1))
        );

        // The rows follow the cluster.
        bed.patch(CAPACITY, "late-a", json!({"capacity": "9Gi"})).await?;
        pending(bed, "large", Phase::Blocked, Reason::NotServed).await?;
        bed.create(bed.volume("by-hand", "h", "2Gi")).await?;

        counted(bed, "provisions", 7, |_| true).await?;

        let requests = bed.cluster.requests(&hub.user)?;
        let writes =
            requests.iter().filter(|request| !["get", "list", "watch"].contains(&&*request.verb));
        let mut written: Vec<_> = writes.map(|request| &*request.resource).collect();
        written.retain(|resource| !resource.ends_with("reviews"));
        written.dedup();
        assert_eq!(written, ["leases"]);
        assert!(
            !requests.iter().any(|request| request.resource == "secrets" || request.code == 403)
        );
        Ok(())
    })
}

#[test]
fn a_hub_that_lacks_a_right_still_answers_and_names_it() -> Result<()> {
    Bed::test(async |bed| {
        let hub = serving(bed, bed.hub().rights(Rights::hub().without("pods"))).await?;
        bed.create(bed.csi_driver().with(json!({"spec": {"storageCapacity": false}}))).await?;
        bed.create(bed.late_class("late")).await?;
        bed.create(bed.claim("data", "late", "1Gi")).await?;
        pending(bed, "data", Phase::WaitingForConsumer, Reason::AwaitingScheduler).await?;
        warned(bed, "provisions", "may not watch: pods").await?;
        assert!(hub.get("/readyz").await?.1.contains("pods"));
        Ok(())
    })
}
