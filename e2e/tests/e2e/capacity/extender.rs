//! The scheduler extender, called by hand and by the real kube-scheduler.

use super::*;
use crate::api::direct::{Credential, Direct};

const FILTER: &str = "/extender/filter";

async fn caller(bed: &Bed, chandler: &Replica) -> Result<Direct> {
    let identity = Credential::Certificate(bed.extender_caller().await?);
    Direct::new(bed, chandler.secure_port, identity).await
}

/// Nodes of 6Gi, 10Gi and 20Gi, and the claims `a` and `b` of 4Gi.
async fn three_nodes(bed: &Bed) -> Result<RunningDriver> {
    let driver = bed.pool_on_each_node([6 * GIB, 10 * GIB, 20 * GIB]).await?;
    bed.create(bed.late_class("local")).await?;
    bed.create_all(["a", "b"].map(|name| bed.claim(name, "local", "4Gi"))).await?;
    Ok(driver)
}

#[test]
fn filter_sums_a_pods_claims_and_prioritize_spreads() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = three_nodes(bed).await?;
        let chandler = serving(bed, publisher(bed)).await?;
        bed.published(3).await?;
        let scheduler = caller(bed, &chandler).await?;
        let ask = async |path: &str, claims: &[&str], mut request: Value| {
            let namespace = json!({"metadata": {"namespace": bed.namespace}});
            request["Pod"] = bed.pod("web", claims).with(namespace);
            anyhow::Ok(scheduler.send("POST", path, &request.to_string()).await?.json())
        };
        let names = ["n0", "n1", "n2", "stranger"].map(|name| bed.name(name));
        let by_name = json!({"NodeNames": names, "Nodes": null});

        let reply = ask(FILTER, &["a", "b"], by_name.clone()).await?;
        assert_eq!(reply["NodeNames"], json!(names[1..3]));
        let reasons = &reply["FailedAndUnresolvableNodes"];
        assert!(reasons[&names[0]].to_string().contains("2 claims need 8Gi"), "{reply}");
        assert!(reasons[&names[3]].to_string().contains("did not run CSI driver"), "{reply}");
        for claims in [&[][..], &["another-drivers"]] {
            assert_eq!(ask(FILTER, claims, by_name.clone()).await?["NodeNames"], json!(names));
        }

        let nodes = ["n0", "n1"].map(|name| bed.node(name, name));
        let whole = json!({"Nodes": {"items": nodes}, "NodeNames": null});
        assert_eq!(ask(FILTER, &["a", "b"], whole).await?["Nodes"]["items"], json!(nodes[1..]));

        let scores = ask("/extender/prioritize", &["a", "b"], by_name).await?;
        let wanted = names.iter().zip([0, 1, 10, 0]).map(|(h, s)| json!({"Host": h, "Score": s}));
        assert_eq!(scores, wanted.collect::<Value>());
        Ok(())
    })
}

#[test]
fn bad_requests_and_strangers_get_a_4xx() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let chandler = serving(bed, bed.chandler()).await?;
        let scheduler = caller(bed, &chandler).await?;
        let good = r#"{"Pod": {}, "NodeNames": ["n"]}"#;
        let many_nodes = json!({"Pod": {}, "NodeNames": vec!["n"; 50_001]}).to_string();
        let bodies = [
            ("", 400),
            ("[]", 400),
            (&good[..20], 400),
            (r#"{"Pod": null, "NodeNames": []}"#, 400),
            (r#"{"Pod": {}}"#, 400),
            (r#"{"Pod": {"spec": {"volumes": 7}}, "NodeNames": []}"#, 400),
            (r#"{"Pod": {}, "Nodes": {"items": [7]}}"#, 400),
            (&"[".repeat(100_000), 400),
            (&many_nodes, 413),
            (good, 200),
        ];
        for path in [FILTER, "/extender/prioritize"] {
            for (body, code) in bodies {
                let reply = scheduler.send("POST", path, body).await?;
                assert_eq!(reply.code, code, "{path} {body:.60}: {}", reply.text);
            }
        }
        assert_eq!(scheduler.send("POST", "/extender/bind", good).await?.code, 404);

        let nobody = bed.cluster.pki.client.issue_client("nobody", &[])?;
        for credential in [Credential::None, Credential::Certificate(nobody)] {
            let stranger = Direct::new(bed, chandler.secure_port, credential).await?;
            assert_eq!(stranger.send("POST", FILTER, good).await?.code, 403);
        }
        Ok(())
    })
}

/// The most memory that a process has held so far, in MiB.
fn peak_memory(chandler: &Replica) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", chandler.pid()))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? >> 10)
}

#[test]
fn large_bodies_at_once_share_one_budget_of_memory() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let chandler = serving(bed, bed.chandler()).await?;
        let scheduler = caller(bed, &chandler).await?;
        let before = peak_memory(&chandler)?;

        // The first byte is wrong, so that no time goes into parsing.
        let body = "x".repeat(29 << 20);
        let posts = (0..16).map(|_| scheduler.send("POST", FILTER, &body));
        let replies = futures::future::join_all(posts).await;
        // A refusal may close the connection before the client has finished sending.
        let codes: Vec<_> = replies.iter().flatten().map(|reply| reply.code).collect();
        ensure!(codes.contains(&400) && codes.iter().all(|c| matches!(c, 400 | 429)), "{codes:?}");
        let grown = peak_memory(&chandler)? - before;
        ensure!(grown < 200, "the process grew by {grown} MiB");
        Ok(())
    })
}

#[test]
fn a_list_over_its_limit_is_refused_without_being_held() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let chandler = serving(bed, bed.chandler()).await?;
        let scheduler = caller(bed, &chandler).await?;
        let before = peak_memory(&chandler)?;

        let with_pod = |pod: &str| format!(r#"{{"NodeNames": [], "Pod": {pod}}}"#);
        let cases = [
            (r#"{"Pod": {}, "NodeNames": [LIST]}"#.to_owned(), r#""""#, "nodes"),
            (r#"{"Pod": {}, "Nodes": {"items": [LIST]}}"#.to_owned(), "{}", "nodes"),
            (with_pod(r#"{"spec": {"volumes": [LIST]}}"#), "{}", "volumes"),
            (with_pod(r#"{"metadata": {"finalizers": [LIST]}}"#), r#""""#, "finalizers"),
            (with_pod(r#"{"metadata": {"name": "LIST"}}"#), "x", "name"),
        ];
        for (shape, item, what) in cases {
            let body = shape.replace("LIST", &(format!("{item},").repeat(2_000_000) + item));
            let reply = scheduler.send("POST", FILTER, &body).await?;
            ensure!(reply.code == 413 && reply.text.contains(what), "{shape}: {}", reply.text);
            let grown = peak_memory(&chandler)? - before;
            ensure!(grown < 40, "{shape}: the process grew by {grown} MiB");
        }
        Ok(())
    })
}

/// With no CSIDriver there is no admission, and the scheduler itself ignores capacity.
#[test]
fn the_scheduler_follows_the_extender_and_goes_on_without_it() -> Result<()> {
    Bed::test(async |bed| {
        let driver = three_nodes(bed).await?;
        bed.delete(CSI_DRIVER, &bed.driver_name).await?;
        let chandler = serving(bed, bed.chandler().args(["--extender-scoring=pack"])).await?;
        for zone in ["n0", "n1", "n2"] {
            row(bed, "local", zone, json!({"status": {"state": "Fresh"}})).await?;
        }
        let scheduler = bed.scheduler_calling(&chandler).await?;
        let ours = json!({"spec": {"schedulerName": scheduler.name}});

        bed.create(bed.pod("web", &["a", "b"]).with(ours.clone())).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n1"));
        bed.create(bed.claim("huge", "local", "1Ti")).await?;
        waits_because(bed, "huge", "NoPod", "").await?;
        bed.create(bed.pod("greedy", &["huge"]).with(ours.clone())).await?;
        bed.event_saying("greedy", "FailedScheduling", "a claim needs 1Ti").await?;
        assert_eq!(refusals(&driver).await?, 0);

        drop(chandler);
        bed.create(bed.pod("stateless", &[]).with(ours)).await?;
        placed(bed, "stateless").await.map(drop)
    })
}

/// Starts Chandler and a scheduler that calls it. Returns them, with what gives it a pod.
async fn with_scheduler(
    bed: &Bed,
    launch: Launch<'_>,
    nodes: usize,
) -> Result<(impl Sized + use<>, Value)> {
    let chandler = serving(bed, launch).await?;
    bed.published(nodes).await?;
    let scheduler = bed.scheduler_calling(&chandler).await?;
    let ours = json!({"spec": {"schedulerName": scheduler.name}});
    Ok(((chandler, scheduler), ours))
}

#[test]
fn a_claim_that_an_available_volume_suits_needs_no_room() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.pool_on_each_node([2 * GIB, 2 * GIB]).await?;
        bed.create(bed.late_class("local")).await?;
        let zone = json!({"key": bed.topology_key, "operator": "In", "values": ["n1"]});
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}});
        let spec = json!({"storageClassName": bed.name("local"), "nodeAffinity": affinity});
        let volume =
            bed.create(bed.volume("spare", "old", "10Gi").with(json!({"spec": spec}))).await?;
        bed.until(VOLUME, volume.name(), |volume| volume["status"]["phase"] == "Available").await?;
        bed.create_all([
            bed.claim("a", "local", "10Gi"),
            bed.claim("b", "local", "1Gi").with(block()),
        ])
        .await?;
        let (_running, ours) = with_scheduler(bed, publisher(bed), 2).await?;

        let devices = json!({"name": "main", "image": "none"});
        let pod = bed.pod("web", &["a", "b"]).with(json!({"spec": {"containers": [devices]}}));
        bed.create(pod.with(ours)).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n1"));
        assert_eq!(bed.bound("a").await?.name(), volume.name());
        Ok(())
    })
}

/// Keeps a claim from a spare volume that has a file system.
fn block() -> Value {
    json!({"spec": {"volumeMode": "Block"}})
}

#[test]
fn packing_outweighs_the_schedulers_own_scoring() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.pool_on_each_node([4 * GIB, 8 * GIB, 400 * GIB]).await?;
        bed.create_all([bed.late_class("local"), bed.claim("a", "local", "4Gi")]).await?;
        let launch = publisher(bed).args(["--extender-scoring=pack"]);
        let (_running, ours) = with_scheduler(bed, launch, 3).await?;
        bed.create(bed.pod("web", &["a"]).with(ours)).await?;
        assert_eq!(placed(bed, "web").await?, bed.name("n0"));
        Ok(())
    })
}

#[test]
fn the_sums_alone_never_rule_out_every_node() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([0]).await?;
        driver.set_pool(Pool::of_disks(bed.zone("n0"), &[10 * GIB, 10 * GIB])).await?;
        bed.create(bed.late_class("local")).await?;
        bed.create_all(["a", "b"].map(|name| bed.claim(name, "local", "6Gi"))).await?;
        let (_running, ours) = with_scheduler(bed, publisher(bed), 1).await?;
        bed.create(bed.pod("web", &["a", "b"]).with(ours)).await?;
        placed(bed, "web").await.map(drop)
    })
}
