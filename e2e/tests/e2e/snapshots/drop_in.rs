//! The snapshotter in the Go sidecar's place: when it runs, its Lease, and per-node mode.

use chandler_e2e::cluster::definitions;
use chandler_e2e::driver::Endpoint;
use chandler_e2e::pair::SHORT_LEASE;
use k8s_openapi::jiff::Timestamp;

use super::*;

#[test]
fn it_stays_off_unless_it_is_named_and_the_driver_takes_snapshots() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        scene.request(bed, "ignored").await?;
        let unnamed = bed.chandler().rights(Rights::documented().snapshotter()).start().await?;
        unnamed.ready().await?;
        stays(
            A_WHILE,
            "nobody calls",
            async || Ok(scene.count(Method::CreateSnapshot).await? == 0),
        )
        .await?;
        let requests = bed.cluster.requests(&unnamed.user)?;
        // The provisioner gets the content of any snapshot that another test is restoring.
        let mut of_contents = requests.iter().filter(|it| it.resource == SNAPSHOT_CONTENT.plural);
        assert!(of_contents.all(|request| request.verb == "get"));
        drop((unnamed, scene));

        let _driver =
            bed.driver_with(|config| config.disabled.extend([Capability::Snapshot])).await?;
        let named = all_parts(bed).start().await?;
        named.ready().await?;
        named.logged("the snapshotter stays off").await?;
        let alone = snapshotter(bed).start().await?;
        assert!(!alone.exited().await?.success());
        alone.logged("no capability that the snapshotter could use").await
    })
}

#[test]
fn crds_that_appear_later_are_picked_up_in_the_version_that_is_served() -> Result<()> {
    Bed::private(ClusterOptions { snapshots: false, ..Default::default() }, async |bed| {
        let driver = bed.driver().await?;
        let chandler = all_parts(bed).args(["--leader-election"]).start().await?;
        bed.led_by(&chandler).await?;
        chandler.ready().await?;
        let lines = |text: &str| chandler.log().lines().filter(|line| line.contains(text)).count();
        assert_eq!((lines("the snapshotter is off"), lines("group snapshots")), (1, 0));
        let lease = bed.find(LEASE, &bed.lease_name(Sidecar::Snapshotter)).await?;
        assert_eq!(lease, None);

        definitions::add(bed, SNAPSHOT_CLASS).await?;
        definitions::add(bed, SNAPSHOT_CONTENT).await?;
        let scene = Scene::with(bed, driver).await?;
        scene.request(bed, "single").await?;
        bed.taken(SNAPSHOT_CONTENT, "single").await?;
        chandler.logged("group snapshots are off").await?;

        let api_version = "groupsnapshot.storage.k8s.io/v1beta1";
        let [class, content] =
            [GROUP_CLASS, GROUP_CONTENT].map(|kind| Kind { api_version, ..kind });
        let group = bed.group_content("old", "gold", std::slice::from_ref(&scene.volume));
        for (kind, object) in
            [(class, bed.snapshot_class(class, "gold", json!({}))), (content, group)]
        {
            definitions::add(bed, kind).await?;
            let object = object.with(json!({"apiVersion": api_version}));
            bed.request(http::Method::POST, &bed.path(kind), Some(object)).await?;
        }
        let pairs = json!([{"volumeHandle": scene.volume, "snapshotHandle": "snapshot-2"}]);
        assert_eq!(
            bed.taken(content, "old").await?["status"]["volumeSnapshotHandlePairList"],
            pairs
        );
        bed.discard(content, "old").await?;
        bed.gone(content, "old").await?;
        assert_eq!(lines("group snapshots are off"), 1);
        scene.delete_last(bed, "single").await
    })
}

#[test]
fn it_waits_for_the_go_sidecars_lease_and_hands_an_upload_over() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        let lease = bed.lease_name(Sidecar::Snapshotter);
        let renewed = format!("{:.6}", Timestamp::now());
        let held =
            json!({"holderIdentity": "go", "leaseDurationSeconds": 3600, "renewTime": renewed});
        bed.create(LEASE.named(&lease).with(json!({"spec": held}))).await?;
        let upload = scene.driver.inject(creates().not_ready()).await?;
        scene.request(bed, "big").await?;
        let first = snapshotter(bed).args(SHORT_LEASE).start().await?;
        first.ready().await?;
        stays(A_WHILE, "it waits", async || Ok(scene.count(Method::CreateSnapshot).await? == 0))
            .await?;
        bed.patch(LEASE, &lease, json!({"spec": {"holderIdentity": ""}})).await?;
        uploading(bed, "big").await?;

        let second = all_parts(bed).args(SHORT_LEASE).start().await?;
        second.ready().await?;
        assert!(first.stop().await?.success());
        bed.until(LEASE, &lease, |it| it.text("/spec/holderIdentity") == second.hostname).await?;
        scene.driver.clear(upload).await?;
        bed.taken(SNAPSHOT_CONTENT, "big").await?;
        assert!(
            second
                .metrics()
                .await?
                .has("workqueue_adds_total", &[("name", "csi-snapshotter-content")])
        );
        scene.delete_last(bed, "big").await
    })
}

#[test]
fn each_node_takes_only_the_contents_with_its_label() -> Result<()> {
    Bed::test(async |bed| {
        let nodes = ["left", "right"];
        let driver = bed.driver_with(|config| config.endpoints = nodes.map(Endpoint::new).into());
        let scene = Scene::with(bed, driver.await?).await?;
        scene.request(bed, "unlabelled").await?;
        let mut instances = Vec::new();
        for node in nodes {
            let launch = snapshotter(bed).args(["--node-deployment"]).env("NODE_NAME", node);
            instances.push(launch.socket(scene.driver.config.socket(node)).start().await?);
            let label = json!({"metadata": {"labels": {"snapshot.storage.kubernetes.io/managed-by": node}}});
            bed.create(bed.dynamic_content(node, "gold", &scene.volume).with(label)).await?;
            bed.taken(SNAPSHOT_CONTENT, node).await?;
        }
        let calls = scene.driver.calls_of(Method::CreateSnapshot).await?;
        let calls: Vec<_> = calls.iter().map(|call| (&*call.endpoint, &*call.volume)).collect();
        assert_eq!(calls, [("left", "snapshot-uid-left"), ("right", "snapshot-uid-right")]);
        Ok(())
    })
}
