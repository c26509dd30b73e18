//! `chandler why`.

use std::process::Command;

use chandler_crds::Reason;
use chandler_e2e::process::{Process, output};

use super::*;

fn why(bed: &Bed, kubeconfig: &Path, object: &str) -> Result<Command> {
    let mut command = bed.tool(kubeconfig)?;
    command.args(["why", object, "-n", &bed.namespace, "--api-group", &bed.api_group]);
    Ok(command)
}

/// Waits until the story has each of `wanted`, and returns it.
async fn tells(bed: &Bed, kubeconfig: &Path, object: &str, wanted: &[&str]) -> Result<String> {
    eventually(&format!("the story of {object} to have {wanted:?}"), async || {
        let story = output(why(bed, kubeconfig, object)?).await?;
        ensure!(wanted.iter().all(|text| story.contains(text)), "it is\n{story}");
        Ok(story)
    })
    .await
}

#[test]
fn a_pod_is_followed_from_a_full_pool_to_its_attachment() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.pool_on_each_node([10 * GIB]).await?;
        let flags = [&QUICK[..], &chandler_e2e::burst::PUBLISH].concat();
        let live = Live::beside(driver, bed, &flags).await?;
        bed.create(bed.late_class("fast")).await?;
        bed.create(bed.pod("web", &["data"])).await?;
        tells(bed, admin(bed), "pod/web", &["is stuck at Create of pvc/data: ClaimMissing."])
            .await?;

        bed.create(bed.claim("data", "fast", "50Gi")).await?;
        let advice = format!("Next: {}", Reason::NoCapacity.advice());
        let full = ["pod/web is stuck at Provision of pvc/data: NoCapacity.", "10Gi", &advice];
        let story = tells(bed, admin(bed), "pod/web", &full).await?;
        assert!(!story.contains("Note:") && !story.contains('\x1b'), "{story}");

        let mut json = why(bed, admin(bed), "pvc")?;
        json.args(["data", "-o", "json"]);
        let json: Value = serde_json::from_str(&output(json).await?)?;
        assert_eq!([&json["kind"], &json["state"]], ["PersistentVolumeClaim", "Stuck"]);
        assert_eq!(json["objects"][0]["steps"][0]["reason"], "NoCapacity");
        assert_eq!(json["objects"][1]["name"], "web");

        let mut watch = why(bed, admin(bed), "pod/web")?;
        watch.arg("--watch");
        let watch = Process::spawn(watch, &bed.dir.join("why.log"))?;
        watch.logged("NoCapacity").await?;
        let fault =
            Fault::on(Method::ControllerPublishVolume).fail(Code::Internal, "no \x1b[2Jport");
        let fault = live.driver.inject(fault).await?;
        live.driver.set_pool(Pool::new(bed.zone("n0"), 100 * GIB)).await?;
        watch.logged("pod/web is stuck at Attach of pvc/data: DriverError.").await?;
        assert!(watch.log().contains("[2Jport") && !watch.log().contains('\x1b'));

        live.driver.clear(fault).await?;
        watch.logged(&format!("The node {} has the volume.", bed.name("n0"))).await?;
        bed.patch_status(POD, "web", json!({"status": {"phase": "Running"}})).await?;
        watch.logged("pod/web waits for no storage.").await?;
        bed.delete(POD, "web").await?;
        watch.logged("Still watching, but there is no pod/web").await
    })
}

#[test]
fn a_tenant_with_view_learns_why_an_attach_or_an_expansion_is_stuck() -> Result<()> {
    Bed::test(async |bed| {
        let live = Live::start(bed, &QUICK).await?;
        let tenant = tenant(bed).await?.kubeconfig;
        let fault = Fault::on(Method::ControllerPublishVolume).fail(Code::Internal, "no port");
        let fault = live.driver.inject(fault).await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        tells(bed, &tenant, "pvc/data", &["stuck at Provision: ClassMissing."]).await?;

        bed.create(bed.class("fast")).await?;
        bed.create(bed.pod("web", &["data"])).await?;
        let unread = "You may not read persistentvolumes, volumeoperations.";
        tells(
            bed,
            &tenant,
            "pod/web",
            &["stuck at Attach of pvc/data: DriverError.", "no port", unread],
        )
        .await?;

        live.driver.clear(fault).await?;
        tells(bed, &tenant, "pod/web", &["has the volume", "pod/web is waiting at Mount."]).await?;
        live.driver
            .inject(Fault::on(Method::ControllerExpandVolume).fail(Code::Internal, "too hot"))
            .await?;
        bed.resize("data", "2Gi").await?;
        tells(bed, &tenant, "pvc/data", &["pvc/data is stuck at Expand", "too hot"]).await?;

        let mut elsewhere = bed.tool(&tenant)?;
        elsewhere.args(["why", "pod/web", "-n", "kube-system"]);
        let refusal =
            "chandler: cannot read pod/web in the namespace kube-system: you lack the right\n";
        assert_eq!(outcome(elsewhere).await?, (Some(1), refusal.to_owned()));
        Ok(())
    })
}

#[test]
fn a_stateful_set_is_followed_to_its_pods_and_a_snapshot_to_its_row() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let launch = bed.chandler().rights(Rights::documented().snapshotter()).api();
        let chandler = launch.args(["--controllers=provisioner,snapshotter"]).start().await?;
        bed.register_api(chandler.secure_port).await?;
        let volume = driver.add_volume("data", GIB, bed.zone("a")).await?.id;
        bed.create(bed.dynamic_content("backup", "absent", &volume)).await?;
        let unready = json!({"status": {"readyToUse": false}});
        bed.create_with_status(bed.snapshot("backup").with(unready)).await?;
        tells(
            bed,
            admin(bed),
            "vs/backup",
            &["volumesnapshot/backup is stuck at Take: SnapshotClassMissing."],
        )
        .await?;

        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let labels = json!({"app": "db"});
        let pod = bed.pod("db", &["data"]).with(json!({"spec": {"volumes": null}}));
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "backup"});
        let claim = bed.claim("data", "fast", "1Gi").with(json!({"spec": {"dataSource": source}}));
        bed.create(STATEFUL_SET.named("db").with(json!({"spec": {
            "replicas": 3,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
            "volumeClaimTemplates": [claim],
        }})))
        .await?;
        let cause =
            "statefulset/db is stuck at Take of volumesnapshot/backup: SnapshotClassMissing.";
        tells(
            bed,
            admin(bed),
            "sts/db",
            &[cause, "1 of 3 pods exist", "\npod/db-0", "\npvc/data-db-0"],
        )
        .await
        .map(drop)
    })
}

#[test]
fn the_tools_say_how_to_get_an_api_and_find_one_in_any_group() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        bed.create(bed.claim("data", "absent", "1Gi")).await?;
        let story = async || {
            let mut command = bed.tool(admin(bed))?;
            command.args(["why", "pvc/data", "-n", &bed.namespace]);
            output(command).await
        };
        wait("the binder's event", async || Ok(story().await?.contains("ProvisioningFailed")))
            .await?;
        assert!(story().await?.contains("--set hub=true"));
        let mut command = bed.tool(admin(bed))?;
        command.arg("ui");
        let (page, browser) =
            (bed.page_from(command).await?, chandler_e2e::browser::Browser::start().await?);
        browser.open(&page.url).await?;
        browser.shows("#notices", "--set hub=true").await?;

        let _live = Live::start(bed, &[]).await?;
        browser.shows("#claims", "ClassMissing").await?;
        let story = story().await?;
        assert!(story.contains("ClassMissing") && !story.contains("Note:"), "{story}");

        bed.cluster.api_server.kill();
        browser.shows("#notices", "The cluster is out of reach").await?;
        bed.cluster.restart_api_server().await?;
        browser.shows("#link", "Live").await.map(drop)
    })
}
