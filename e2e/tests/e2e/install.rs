//! The Helm chart, the Kustomize component and `chandler check`, against kube-apiserver.
//! `make test-node` runs the pods that they describe.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::deploy::{self, Helm};
use chandler_e2e::prelude::*;

const SAMPLE: &str = include_str!("../../../src/check/sample.yaml");

fn values(bed: &Bed) -> Value {
    json!({
        "image": {"repository": "example.test/chandler"},
        "driver": {"name": bed.driver_name, "container": {"image": "example.test/driver"}},
        "api": {"group": bed.api_group},
    })
}

fn objects(yaml: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(yaml)?)
}

fn find<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or(&Value::Null)
}

/// Creates all but the APIService, which without a backend would disturb other tests, and has
/// kube-apiserver validate that one.
async fn apply(bed: &Bed, mut objects: Vec<Value>) -> Result<()> {
    let registration = objects.extract_if(.., |object| object["kind"] == "APIService").collect();
    for (items, dry_run) in [(objects, "--dry-run=none"), (registration, "--dry-run=server")] {
        let file = bed.dir.join("objects.json");
        std::fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        )?;
        bed.kubectl(["apply", "--validate=strict", dry_run, "-f", &file.display().to_string()])
            .await?;
    }
    Ok(())
}

async fn nothing_is_missing(bed: &Bed, workload: &str) -> Result<()> {
    eventually("the roles to take effect", async || {
        let report = deploy::check(bed, &[workload, "--driver", &bed.driver_name]).await?;
        ensure!(report.contains("None is missing"), "{report}");
        Ok(())
    })
    .await
}

#[test]
fn in_each_tls_mode_the_chart_is_valid_and_grants_what_its_flags_need() -> Result<()> {
    Bed::test(async |bed| {
        let ca = bed.cluster.pki.serving.pem();
        let modes = [
            ("managed", json!({"mode": "managed"})),
            ("issued", json!({"mode": "certManager"})),
            ("own", json!({"mode": "secret", "secretName": "mine", "caBundle": ca})),
        ];
        for (release, tls) in modes {
            let values = values(bed).with(json!({
                "api": {"tls": tls, "extenderUsers": ["system:kube-scheduler"]},
                "capacity": {"enabled": true},
                "rbac": {"secrets": true},
                "metrics": {"serviceMonitor": {"enabled": true, "labels": {"team": "storage"}}},
                "extraContainers": [{"name": "snapshotter", "image": "example.test/snapshotter"}],
            }));
            let yaml = Helm::new(bed, release, &bed.namespace).template(&values).await?;
            assert!(!yaml.contains("insecureSkipTLSVerify"));
            let mut objects = objects(&yaml)?;
            let registration = find(&objects, "APIService");
            let bundle = (release == "own").then(|| BASE64_STANDARD.encode(&ca));
            assert_eq!(registration["spec"]["caBundle"], json!(bundle));
            let injected = registration.annotation("cert-manager.io/inject-ca-from");
            let issued = objects.iter().find(|object| object["kind"] == "Certificate");
            assert_eq!(
                injected,
                issued.map(|c| format!("{}/{}", bed.namespace, c.name())).as_deref()
            );
            assert_eq!(find(&objects, "ServiceMonitor")["metadata"]["labels"]["team"], "storage");
            // This cluster has neither cert-manager nor the Prometheus operator.
            let foreign = ["Certificate", "Issuer", "ServiceMonitor"];
            objects.retain(|object| !foreign.contains(&object.text("/kind")));
            apply(bed, objects).await?;
            nothing_is_missing(bed, release).await?;
        }
        Ok(())
    })
}

#[test]
fn the_chart_grants_the_documented_rights_and_no_others_but_on_named_objects() -> Result<()> {
    fn grants(objects: &[Value], group: &str) -> BTreeSet<String> {
        let mut grants = BTreeSet::new();
        for (role, rule) in
            objects.iter().flat_map(|o| o.items("/rules").iter().map(move |r| (o, r)))
        {
            if rule["resourceNames"].is_null() && rule["apiGroups"][0] != group {
                for (resource, verb) in (rule.items("/resources").iter()).flat_map(|resource| {
                    rule.items("/verbs").iter().map(move |verb| (resource, verb))
                }) {
                    grants.insert(format!(
                        "{} {} {resource} {verb}",
                        role["kind"], rule["apiGroups"]
                    ));
                }
            }
        }
        grants
    }
    Bed::test(async |bed| {
        let helm = Helm::new(bed, "rights", &bed.namespace);
        let all =
            values(bed).with(json!({"capacity": {"enabled": true}, "rbac": {"secrets": true}}));
        let documented = objects(chandler_deploy::ROLES)?;
        let granted = grants(&objects(&helm.template(&all).await?)?, &bed.api_group);
        assert_eq!(granted, grants(&documented, &bed.api_group));

        let least = helm.template(&values(bed).with(json!({"api": {"enabled": false}}))).await?;
        for word in ["secrets", "kind: APIService", "tokenreviews", "--secure-port"] {
            assert!(!least.contains(word), "with the API off the chart still has {word}");
        }
        Ok(())
    })
}

#[test]
fn a_bad_chart_value_is_refused_by_its_name() -> Result<()> {
    let cases = [
        (json!({"image": {"repository": ""}}), "repository"),
        (json!({"image": {"tag": 1.10}}), "tag"),
        (json!({"driver": {"container": {"image": null}}}), "container"),
        (json!({"driver": {"socket": "csi.sock"}}), "socket"),
        (json!({"replicas": "two"}), "replicas"),
        (json!({"replicaCount": 3}), "replicaCount"),
        (json!({"log": {"format": "xml"}}), "format"),
        (json!({"api": {"port": 8080}}), "api.port"),
        (json!({"api": {"group": "storage.k8s.io"}}), "api.group"),
        (json!({"api": {"tls": {"mode": "secret", "secretName": "s"}}}), "api.tls.caBundle"),
        (json!({"extraArgs": ["--csi-address=/x"]}), "driver.socket"),
    ];
    Bed::test(async |bed| {
        let helm = Helm::new(bed, "bad", &bed.namespace);
        for (bad, name) in cases {
            let error = helm.template(&values(bed).with(bad.clone())).await.err();
            let error = format!("{:#}", error.with_context(|| format!("{bad} was accepted"))?);
            let said = error.split_once("Error").context("Helm gave no error")?.1;
            assert!(said.contains(name), "{bad}: {said}");
        }
        Ok(())
    })
}

#[test]
fn the_patch_and_the_component_turn_stock_sidecars_into_chandler() -> Result<()> {
    Bed::test(async |bed| {
        bed.account("disk", &Rights::stock(&Sidecar::ALL).with_opt_ins()).await?;
        let mut deployment = objects(SAMPLE)?.swap_remove(0);
        deployment["metadata"]["namespace"] = bed.namespace.clone().into();
        bed.create(deployment.clone()).await?;
        let api = ["--api-service=chandler", "--api-group", &bed.api_group];

        let before =
            deploy::check(bed, &[&api[..], &["--driver=disk.example.test"]].concat()).await;
        let before = format!("{:#}", before.err().context("the API needs more than stock rights")?);
        assert!(before.contains("PROBLEM: it cannot create tokenreviews"), "{before}");
        assert!(before.contains("provisionjournals.chandler.dev in"), "{before}");

        let patch =
            deploy::check(bed, &[&api[..], &["--patch=example.test/chandler"]].concat()).await?;
        let built = deploy::kustomize(bed, &deployment.to_string(), &patch, "disk").await?;
        for placeholder in ["SERVICE", "ACCOUNT", ": NAMESPACE", "GROUP", "chandler-settings"] {
            assert!(!built.contains(placeholder), "{placeholder} is left in {built}");
        }
        let mut built = objects(&built)?;
        let pod = &find(&built, "Deployment")["spec"]["template"];
        let names = pod.items("/spec/containers").iter().map(|container| container.text("/name"));
        assert_eq!(names.collect::<Vec<_>>(), ["chandler", "driver"]);
        let label = "chandler.dev/api-service";
        assert_eq!(pod["metadata"]["labels"][label], "chandler");
        assert_eq!(find(&built, "Service")["spec"]["selector"], json!({label: "chandler"}));

        built.retain(|object| !["Deployment", CRD.kind].contains(&object.text("/kind")));
        apply(bed, built).await?;
        bed.kubectl(["patch", "deployment", "disk-controller", "--patch", &patch]).await?;
        nothing_is_missing(bed, "deploy/disk-controller").await
    })
}

#[test]
fn check_lists_in_tree_objects_and_open_journal_entries() -> Result<()> {
    const DRIVER: &str = "pxd.portworx.com";
    Bed::test(async |bed| {
        bed.account("disk", &Rights::documented()).await?;
        let deployment = objects(SAMPLE)?.swap_remove(0);
        bed.create(deployment.with(json!({"metadata": {"namespace": null}}))).await?;
        let source = json!({"spec": {"csi": null, "portworxVolume": {"volumeID": "1"}}});
        let volume = bed.create(bed.volume("legacy", "", "1Gi").with(source)).await?;
        let plugin = json!({"provisioner": "kubernetes.io/portworx-volume"});
        let class = bed.create(bed.class("legacy").with(plugin)).await?;
        for (name, driver) in [("ours", DRIVER), ("theirs", "other.example.test")] {
            let entries = json!([{"volumeName": format!("pvc-{name}")}]);
            let spec = json!({"formatVersion": 1, "driver": driver, "entries": entries});
            bed.create(JOURNAL.named(name).with(json!({"spec": spec}))).await?;
        }
        let failure = async |args: &[&str]| {
            let error = deploy::check(bed, &[&["--driver", DRIVER], args].concat()).await.err();
            anyhow::Ok(format!("{:#}", error.context("the check passed")?))
        };
        let report = failure(&[]).await?;
        for expected in ["PROBLEM: in-tree PVs", volume.name(), class.name(), "pvc-ours in ours"] {
            assert!(report.contains(expected), "no {expected} in {report}");
        }
        assert!(!report.contains("pvc-theirs"), "{report}");

        assert!(failure(&["--wait-for-journal=0"]).await?.contains("PROBLEM: open entries"));
        let waiting = deploy::check(bed, &["--driver", DRIVER, "--wait-for-journal=1m"]);
        tokio::try_join!(waiting, bed.delete(JOURNAL, "ours")).map(drop)
    })
}
