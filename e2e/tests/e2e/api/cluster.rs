//! The API and the cluster as a whole. A test that looks at all of its discovery, or changes how
//! it authenticates, has a cluster of its own.

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::cluster::pki::Authority;
use chandler_e2e::prelude::*;

use super::direct::{Credential, Direct, provisions};
use super::live::{Live, cells};

#[test]
fn the_cluster_lists_us_merges_our_openapi_and_still_deletes_namespaces() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        bed.create(bed.late_class("late")).await?;
        let live = Live::start(bed, &[]).await?;
        let group_version = format!("{}/v1alpha1", bed.api_group);

        let listed = bed.kubectl(["api-resources", "-o", "wide", "--categories=chandler"]).await?;
        assert_eq!(listed.lines().count(), 9, "{listed}");
        let row = [
            "provisions",
            "prov",
            &group_version,
            "true",
            "Provision",
            "get,list,watch",
            "chandler",
        ];
        assert_eq!(cells(&listed, "provisions")?, row);
        for name in ["capacity", "prov", "volop", "snapop", "segments", "workqueue", "chandler"] {
            bed.kubectl(["get", name, "-A"]).await?;
        }
        let bare = bed.kubectl(["explain", "csistoragecapacities"]).await?;
        ensure!(bare.contains("GROUP:      storage.k8s.io"), "{bare}");

        // This form loads the merged v2 document as protobuf, through the strict parsers.
        let version = format!("--api-version={group_version}");
        let explain =
            ["explain", "--output=plaintext-openapiv2", &version, "provisions.status.phase"];
        let explanation =
            eventually("the merged OpenAPI", async || bed.kubectl(explain).await).await?;
        ensure!(explanation.contains("Where the operation stands."), "{explanation}");
        let merged: Value = serde_json::from_str(&bed.get_text("/openapi/v2").await?)?;
        let mut names = merged["definitions"].as_object().context("no definitions")?.keys();
        assert_eq!(names.find(|name| name.ends_with("_v2")), None, "the merge met a clash");

        live.driver.process.kill();
        let doomed = bed.add_namespace("doomed").await?;
        bed.in_namespace(&doomed).create(bed.claim("data", "late", "1Gi")).await?;
        bed.delete(NAMESPACE, &doomed).await?;
        bed.gone(NAMESPACE, &doomed).await
    })
}

#[test]
fn the_server_waits_for_kube_apiserver_and_follows_its_cas() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let live = Live::start(bed, &[]).await?;
        let (port, path) = (live.chandler.secure_port, provisions(bed));
        let admin = Direct::admin(bed, port).await?;
        bed.cluster.api_server.kill();
        live.chandler.restart().await?;
        live.chandler.logged("waiting for kube-apiserver to list configmaps").await?;
        ensure!(admin.get("/readyz").await?.text.contains("[-]authentication failed"));
        assert_eq!(admin.code(&path).await?, 503);
        bed.cluster.restart_api_server().await?;
        wait("the rows", async || Ok(admin.code(&path).await? == 200)).await?;

        let added = Authority::new("added", &bed.dir)?;
        let identity = added.issue_client("newcomer", &["system:masters"])?;
        let newcomer = Direct::new(bed, port, Credential::Certificate(identity)).await?;
        assert_eq!(newcomer.code(&path).await?, 401);
        let known = &bed.cluster.pki.client;
        std::fs::write(&known.path, known.pem() + &added.pem())?;
        wait("the new CA", async || Ok(newcomer.code(&path).await? == 200)).await?;
        assert_eq!(admin.code(&path).await?, 200);
        Ok(())
    })
}

#[test]
fn a_bad_certificate_file_stops_the_start_with_one_line() -> Result<()> {
    Bed::test(async |bed| {
        let other = bed.cluster.pki.serving.issue_server(&["other"])?.write(&bed.dir, "other")?;
        let cases = [
            ("--tls-cert-file=absent.crt", "absent.crt: No such file"),
            ("--tls-cert-file=other.key", "no valid PEM certificate"),
            ("--tls-private-key-file=other.crt", "no valid PEM private key"),
            (&format!("--tls-private-key-file={}", other.1.display()), "the key does not match"),
        ];
        for (flag, cause) in cases {
            let chandler = bed.chandler().api().args([flag]).start().await?;
            ensure!(!chandler.exited().await?.success());
            let log = chandler.log();
            ensure!(log.lines().last().is_some_and(|line| line.contains(cause)), "{log}");
        }
        Ok(())
    })
}

#[test]
fn a_driver_that_reports_no_capacity_leaves_every_resource_readable() -> Result<()> {
    Bed::test(async |bed| {
        bed.add_node("n1", "a").await?;
        bed.create(bed.late_class("late")).await?;
        let driver =
            bed.driver_with(|config| config.disabled.extend([Capability::Capacity])).await?;
        let _live = Live::beside(driver, bed, &[]).await?;
        for (plural, count) in
            [("topologysegments", 1), ("csistoragecapacities", 0), ("volumeoperations", 0)]
        {
            wait(plural, async || Ok(bed.rows(plural).await?.len() == count)).await?;
        }
        Ok(())
    })
}

#[test]
fn a_wrong_ca_bundle_is_explained_in_the_log() -> Result<()> {
    Bed::test(async |bed| {
        let live = Live::start(bed, &[]).await?;
        let wrong = BASE64_STANDARD.encode(bed.cluster.pki.client.pem());
        bed.patch(API_SERVICE, &bed.api_service(), json!({"spec": {"caBundle": wrong}})).await?;
        wait("the proxy to refuse us", async || Ok(bed.rows("provisions").await.is_err())).await?;
        live.chandler.logged("check the APIService's caBundle").await
    })
}

#[test]
fn with_no_certificate_files_the_binary_makes_its_own() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        bed.create(SECRET.named("chandler-tls")).await?;
        let rights = Rights::documented().with_local("", "secrets", "get update");
        let rights = rights.with("apiregistration.k8s.io", "apiservices", "get patch");
        let no_files = ["--tls-cert-file=", "--tls-private-key-file="];
        let chandler = bed.chandler().api().rights(rights).args(no_files).start().await?;
        bed.register_api_with(chandler.secure_port, None).await?;
        let secret = bed.get(SECRET, "chandler-tls").await?;

        chandler.restart().await?;
        eventually("the rows", async || bed.rows("provisions").await).await?;
        assert_eq!(bed.get(SECRET, "chandler-tls").await?, secret);
        Ok(())
    })
}
