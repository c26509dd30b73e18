//! Faults between Chandler and kube-apiserver, and the ways of connecting to it.

use std::collections::BTreeSet;
use std::fs;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::keeper;
use chandler_e2e::prelude::*;
use chandler_e2e::process::{Process, free_port};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::life_cycle::whole_life;

/// Moves etcd's revision on by `count`.
async fn add_revisions(bed: &Bed, count: usize) -> Result<()> {
    let object = CONFIG_MAP.named("").with(json!({"metadata": {"generateName": "filler-"}}));
    let writes = stream::repeat(object).take(count).map(|object| bed.create(object));
    writes.buffer_unordered(16).try_for_each(async |_| Ok(())).await
}

/// A driver with a node to make volumes for.
async fn driver_with_node(bed: &Bed) -> Result<RunningDriver> {
    bed.add_node("n1", "a").await?;
    bed.driver().await
}

/// Makes a class and a claim on it, both of this name.
async fn add_class_and_claim(bed: &Bed, name: &str) -> Result<()> {
    bed.create(bed.class(name)).await?;
    bed.create(bed.claim(name, name, "1Gi")).await.map(drop)
}

fn version(object: &Value) -> Result<u64> {
    Ok(object.text("/metadata/resourceVersion").parse()?)
}

#[test]
fn after_etcd_goes_back_every_kind_is_listed_again_and_the_election_carries_on() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let _driver = driver_with_node(bed).await?;
        let chandler = bed.chandler().args(["--leader-election"]).start().await?;
        bed.led_by(&chandler).await?;
        let standby = bed.chandler().args(["--leader-election"]).start().await?;
        standby.ready().await?;
        let snapshot = bed.cluster.save_etcd().await?;
        add_revisions(bed, 1500).await?;
        add_class_and_claim(bed, "lost").await?;
        bed.bound("lost").await?;

        bed.cluster.restore_etcd(&snapshot).await?;
        add_class_and_claim(bed, "new").await?;
        bed.bound("new").await?;
        chandler.logged("the resource version went back").await?;

        chandler.stop().await?;
        bed.led_by(&standby).await?;
        add_class_and_claim(bed, "later").await?;
        bed.bound("later").await.map(drop)
    })
}

#[test]
fn a_restore_is_not_missed_when_the_revision_has_passed_ours_again() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let (_driver, proxy) = (driver_with_node(bed).await?, bed.proxy().await?);
        let chandler = bed.chandler().through(&proxy).start().await?;
        chandler.ready().await?;
        let snapshot = bed.cluster.save_etcd().await?;
        add_revisions(bed, 100).await?;
        add_class_and_claim(bed, "lost").await?;
        let lost = bed.bound("lost").await?;

        proxy.stall();
        bed.cluster.restore_etcd(&snapshot).await?;
        add_class_and_claim(bed, "new").await?;
        assert!(version(&bed.get(CLAIM, "new").await?)? < version(&lost)?);
        add_revisions(bed, 200).await?;
        proxy.cut();
        proxy.resume();
        bed.bound("new").await.map(drop)
    })
}

#[test]
fn an_attachment_that_a_restore_brings_back_on_a_later_page_keeps_its_volume() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let driver = driver_with_node(bed).await?;
        // Another driver's attachments fill the first page.
        let foreign = json!({"spec": {"attacher": "other.example.com"}});
        let fillers =
            (0..510).map(|n| bed.attachment(&format!("a{n}"), "none", "n1").with(foreign.clone()));
        let writes = stream::iter(fillers).map(|object| bed.create(object));
        writes.buffer_unordered(16).try_for_each(async |_| Ok(())).await?;
        let chandler = bed.chandler().start().await?;
        add_class_and_claim(bed, "kept").await?;
        let volume = bed.bound("kept").await?.name().to_owned();
        let last = bed.create(bed.attachment("z", &volume, "n1").with(foreign)).await?;
        let snapshot = bed.cluster.save_etcd().await?;
        bed.delete(ATTACHMENT, last.name()).await?;

        bed.cluster.restore_etcd(&snapshot).await?;
        add_class_and_claim(bed, "new").await?;
        let new = bed.bound("new").await?;
        // This sorts after it, so once this is attached, the list has got that far.
        let later = bed.create(bed.attachment("zz", new.name(), "n1")).await?;
        bed.until(ATTACHMENT, later.name(), |it| it["status"]["attached"] == true).await?;
        bed.delete(CLAIM, "kept").await?;
        bed.until(VOLUME, &volume, |pv| pv["status"]["phase"] == "Released").await?;
        stays(Duration::from_secs(2), "the attached volume is kept", async || {
            Ok(driver.calls_of(Method::DeleteVolume).await?.is_empty())
        })
        .await?;

        bed.delete(ATTACHMENT, last.name()).await?;
        bed.gone(VOLUME, &volume).await?;
        assert!(driver.volume(&volume).await?.is_none());
        chandler.ensure_running()
    })
}

#[test]
fn a_refused_event_is_dropped_and_pauses_nothing() -> Result<()> {
    let folder = keeper::scratch("admission-")?;
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "EventRateLimit", "configuration": {
            "apiVersion": "eventratelimit.admission.k8s.io/v1alpha1",
            "kind": "Configuration",
            "limits": [{"type": "Namespace", "qps": 1, "burst": 1}],
        }}],
    });
    let file = folder.path().join("admission.json");
    fs::write(&file, config.to_string())?;
    let api_server_args = vec![
        "--enable-admission-plugins=EventRateLimit".to_owned(),
        format!("--admission-control-config-file={}", file.display()),
    ];
    Bed::private(ClusterOptions { api_server_args, ..Default::default() }, async |bed| {
        let _driver = driver_with_node(bed).await?;
        let chandler = bed.chandler().start().await?;
        let noisy = bed.in_namespace(&bed.add_namespace("noisy").await?);
        bed.create(bed.class("plain")).await?;
        let claims = (0..20).map(|n| bed.claim(&format!("noisy-{n}"), "plain", "1Gi"));
        try_join_all(claims.map(|claim| noisy.create(claim))).await?;

        let events = || {
            let mut requests = bed.cluster.requests(&chandler.user)?;
            requests.retain(|request| request.resource == EVENT.plural && request.verb == "create");
            anyhow::Ok(requests)
        };
        let refusals = async || Ok(events()?.iter().filter(|sent| sent.code == 429).count() >= 10);
        wait("ten events to be refused", refusals).await?;
        bed.create(bed.claim("healthy", "plain", "1Gi")).await?;
        bed.bound("healthy").await?;
        // A pause is always followed by the same request.
        let events = events()?;
        let names: BTreeSet<_> = events.iter().map(|sent| &sent.name).collect();
        assert_eq!(names.len(), events.len(), "an event was sent again: {events:?}");
        Ok(())
    })
}

#[test]
fn connections_that_go_silent_are_replaced_and_the_log_says_so() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, proxy) = (driver_with_node(bed).await?, bed.proxy().await?);
        let chandler = bed.chandler().args(["--leader-election"]).through(&proxy).start().await?;
        add_class_and_claim(bed, "before").await?;
        bed.bound("before").await?;

        proxy.silence();
        let silenced = Instant::now();
        add_class_and_claim(bed, "after").await?;
        bed.bound("after").await?;
        // The pings take 15 s. The rest is for a busy machine.
        let took = silenced.elapsed();
        eprintln!("bound after {took:?}");
        assert!(took < Duration::from_secs(35), "it took {took:?}");
        chandler.logged("waiting for kube-apiserver").await?;
        bed.led_by(&chandler).await
    })
}

#[test]
fn a_burst_gets_through_a_server_that_allows_few_streams_and_sends_goaways() -> Result<()> {
    let flags = ["--http2-max-streams-per-connection=4", "--goaway-chance=0.02"];
    let api_server_args = flags.map(str::to_owned).into();
    Bed::private(ClusterOptions { api_server_args, ..Default::default() }, async |bed| {
        let _driver = driver_with_node(bed).await?;
        bed.create(bed.class("plain")).await?;
        let names: Vec<_> = (0..60).map(|n| format!("data-{n}")).collect();
        try_join_all(names.iter().map(|name| bed.create(bed.claim(name, "plain", "1Gi")))).await?;
        let chandler = bed.chandler().args(["--leader-election"]).start().await?;
        for name in &names {
            bed.bound(name).await?;
        }
        let log = chandler.log();
        assert!(!log.contains("cannot create"), "{log}");
        Ok(())
    })
}

#[test]
fn every_write_tells_kube_apiserver_when_to_give_up() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let chandler = bed.chandler().args(["--leader-election"]).start().await?;
        whole_life(bed, &driver).await?;
        let mut writes = bed.cluster.requests(&chandler.user)?;
        writes.retain(|request| !["get", "list", "watch"].contains(&request.verb.as_str()));
        let verbs: BTreeSet<_> = writes.iter().map(|write| write.verb.as_str()).collect();
        assert!(verbs.is_superset(&["create", "patch"].into()), "{verbs:?}");
        for write in &writes {
            assert!(write.uri.ends_with("?timeout=34s"), "{write:?}");
        }
        Ok(())
    })
}

#[test]
fn requests_are_measured_under_client_gos_names() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = driver_with_node(bed).await?;
        let chandler = bed.chandler().start().await?;
        add_class_and_claim(bed, "data").await?;
        bed.bound("data").await?;
        let metrics = chandler.metrics().await?;
        let host = ("host", &*format!("127.0.0.1:{}", bed.cluster.port));
        for (code, method) in [("200", "GET"), ("201", "POST")] {
            let labels = [("code", code), host, ("method", method)];
            assert!(metrics.sum("rest_client_requests_total", &labels) >= 1.0, "{labels:?}");
            let labels = [host, ("verb", method), ("le", "0.005")];
            assert!(metrics.has("rest_client_request_duration_seconds_bucket", &labels));
        }
        Ok(())
    })
}

/// Checks that kubectl can read PVs with these files, and that Chandler gets ready with them.
async fn ensure_both_connect(bed: &Bed, case: &str, files: &[Option<Value>]) -> Result<()> {
    let mut paths = Vec::new();
    for (n, file) in files.iter().enumerate() {
        paths.push(bed.dir.join(format!("{case}-{n}.json")).display().to_string());
        if let Some(file) = file {
            fs::write(&paths[n], file.to_string())?;
        }
    }
    let mut kubectl = bed.kubectl_command()?;
    kubectl.env("KUBECONFIG", paths.join(":")).args(["get", "--raw=/api/v1/persistentvolumes"]);
    chandler_e2e::process::output(kubectl).await?;
    let launch = bed.chandler().hostname(case).args(["--kubeconfig="]);
    launch.env("KUBECONFIG", paths.join(":")).start().await?.ready().await
}

fn kubeconfig_with(bed: &Bed, user: Value) -> Value {
    let mut config = bed.cluster.kubeconfig_for(bed.cluster.port, "", &bed.namespace);
    config["users"][0]["user"] = user;
    config
}

#[test]
fn credentials_that_kubectl_takes_work() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let token = bed.account("user", &Rights::documented()).await?.token;
        fs::write(bed.dir.join("token"), format!("{token}\n"))?;
        let api_version = "client.authentication.k8s.io/v1";
        let reply = json!({"apiVersion": api_version, "kind": "ExecCredential", "status": {"token": token}});
        let exec = json!({
            "apiVersion": api_version,
            "interactiveMode": "Never",
            "command": "/bin/echo",
            "args": [reply.to_string()],
        });
        let identity = bed.cluster.pki.client.issue_client("admin", &["system:masters"])?;
        let wrapped = |pem: &str| {
            let text = BASE64_STANDARD.encode(pem);
            format!("{}\n{}\n", &text[..64], &text[64..])
        };
        let certificate = json!({
            "client-certificate-data": wrapped(&identity.certificate),
            "client-key-data": wrapped(&identity.key),
        });
        let empty = json!({"tokenFile": "", "client-certificate": "", "client-key-data": "", "username": "", "password": ""});
        let users = [
            ("newline", json!({"tokenFile": "token"})),
            ("empty-token", json!({"tokenFile": "token", "token": ""})),
            ("stale-token", json!({"tokenFile": "token", "token": "stale"})),
            ("lost-file", json!({"tokenFile": "absent", "token": token})),
            ("empty-fields", empty.with(json!({"token": token}))),
            ("plugin", json!({"token": "", "exec": exec})),
            ("certificate", certificate),
        ];
        for (case, user) in users {
            ensure_both_connect(bed, case, &[Some(kubeconfig_with(bed, user))]).await?;
        }
        Ok(())
    })
}

#[test]
fn lists_of_kubeconfigs_that_kubectl_takes_work() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let token = bed.account("user", &Rights::documented()).await?.token;
        let good = Some(kubeconfig_with(bed, json!({"token": token})));
        let blank = Some(json!({"apiVersion": "v1", "kind": "Config", "current-context": ""}));
        ensure_both_connect(bed, "missing-file", &[None, good.clone(), None]).await?;
        ensure_both_connect(bed, "empty-context", &[blank, good]).await
    })
}

#[test]
fn a_plain_http_server_is_spoken_to_in_http_1() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let port = free_port()?;
        let mut command = bed.kubectl_command()?;
        command.args(["proxy", &format!("--port={port}")]);
        let _proxy = Process::spawn(command, &bed.dir.join("kubectl-proxy.log"))?;
        let master = format!("--master=http://127.0.0.1:{port}");
        let _chandler = bed.chandler().args(["--leader-election", &master]).start().await?;
        whole_life(bed, &driver).await
    })
}
