//! The Helm chart, the Kustomize component and `chandler check`, against kube-apiserver.
//! `make test-node` runs the pods that they describe.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::bed::http_get;
use chandler_e2e::deploy::{self, Helm};
use chandler_e2e::driver::Endpoint;
use chandler_e2e::prelude::*;
use chandler_e2e::process::free_port;

const SAMPLE: &str = include_str!("../../../src/check/sample.yaml");

fn values(bed: &Bed) -> Value {
    json!({
        "image": {"repository": "example.test/chandler"},
        "driver": {"name": bed.driver_name, "container": {"image": "example.test/driver"}},
        "api": {"group": bed.api_group},
    })
}

fn hub_values(bed: &Bed) -> Value {
    values(bed).with(json!({"hub": true, "driver": null}))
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
    let registration: Vec<_> = objects.extract_if(.., |it| it["kind"] == "APIService").collect();
    for (items, dry_run) in [(objects, "--dry-run=none"), (registration, "--dry-run=server")] {
        if items.is_empty() {
            continue;
        }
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
        ensure!(report.contains("None is missing") && !report.contains("WARNING"), "{report}");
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

/// The rights in these roles, but for those on named objects and on the API's own group.
fn unnamed_rights(bed: &Bed, roles: &[Value]) -> Rights {
    let mut rights = Rights::default();
    for role in roles {
        for rule in role.items("/rules") {
            let group = rule.text("/apiGroups/0");
            if !rule["resourceNames"].is_null() || group == bed.api_group {
                continue;
            }
            let (resources, verbs) = (words(rule, "/resources"), words(rule, "/verbs"));
            let add = if role["kind"] == "Role" { Rights::with_local } else { Rights::with };
            rights = add(rights, group, &resources.join(" "), &verbs.join(" "));
        }
    }
    rights
}

fn words<'a>(object: &'a Value, list: &str) -> Vec<&'a str> {
    object.items(list).iter().filter_map(Value::as_str).collect()
}

#[test]
fn the_chart_grants_the_documented_rights_and_no_others_but_on_named_objects() -> Result<()> {
    Bed::test(async |bed| {
        let helm = Helm::new(bed, "rights", &bed.namespace);
        let all =
            values(bed).with(json!({"capacity": {"enabled": true}, "rbac": {"secrets": true}}));
        let cluster_wide = all.clone().with(json!({"api": {"clusterWide": true}}));
        let snapshots = all.clone().with(json!({"driver": {"snapshots": true}}));
        let parts = "--controllers=provisioner,attacher,resizer,snapshotter";
        assert!(helm.template(&snapshots).await?.contains(parts));
        // The chart ties a hub's other verbs on Leases to their names.
        let lease_verbs = ["get", "list", "watch", "update"].into_iter();
        let hub = lease_verbs.fold(Rights::hub(), |all, verb| all.without_verb("leases", verb));
        for (values, documented) in [
            (all, Rights::documented()),
            (cluster_wide, Rights::documented().cluster_wide()),
            (snapshots, Rights::documented().snapshotter()),
            (hub_values(bed), hub),
        ] {
            let granted = unnamed_rights(bed, &objects(&helm.template(&values).await?)?);
            assert_eq!(granted, documented, "{values}");
        }

        let least = helm.template(&values(bed).with(json!({"api": {"enabled": false}}))).await?;
        for word in ["secrets", "kind: APIService", "tokenreviews", "--secure-port"] {
            assert!(!least.contains(word), "with the API off the chart still has {word}");
        }
        Ok(())
    })
}

#[test]
fn under_the_charts_flags_and_rights_a_snapshot_is_taken_and_the_drivers_probe_answered()
-> Result<()> {
    for per_node in [false, true] {
        Bed::test(async |bed| {
            let values = values(bed).with(json!({
                "driver": {"snapshots": true, "healthPort": free_port()?, "perNode": per_node},
                "api": {"enabled": false},
            }));
            let yaml = Helm::new(bed, "all", &bed.namespace).template(&values).await?;
            let objects = objects(&yaml)?;
            let workload = find(&objects, if per_node { "DaemonSet" } else { "Deployment" });
            let containers = workload.items("/spec/template/spec/containers");

            let node = Endpoint::on_node("n1", bed.zone("a"));
            let driver = bed.driver_with(|config| config.endpoints[0].node = node.node).await?;
            let mut args = words(&containers[0], "/args");
            // The bed has its own socket and metrics port.
            args.retain(|arg| !arg.starts_with("--csi-address") && !arg.starts_with("--http-"));
            let launch = bed.chandler().rights(unnamed_rights(bed, &objects)).args(args);
            let chandler = launch.env("NODE_NAME", bed.name("n1")).start().await?;

            let volume = driver.add_volume("data", GIB, bed.zone("a")).await?.id;
            bed.create(bed.snapshot_class(SNAPSHOT_CLASS, "gold", json!({}))).await?;
            let mut content = bed.dynamic_content("nightly", "gold", &volume);
            if per_node {
                let label = "snapshot.storage.kubernetes.io/managed-by";
                content = content.with(json!({"metadata": {"labels": {label: bed.name("n1")}}}));
            }
            bed.create(content).await?;
            bed.taken(SNAPSHOT_CONTENT, "nightly").await?;

            chandler.ready().await?;
            let probe = &containers[1]["livenessProbe"]["httpGet"];
            let port = serde_json::from_value(probe["port"].clone())?;
            assert_eq!(http_get(port, probe.text("/path")).await?, (200, "ok".to_owned()));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_chart_gives_a_liveness_probe_only_to_a_driver_that_asks_and_has_none() -> Result<()> {
    Bed::test(async |bed| {
        let helm = Helm::new(bed, "probe", &bed.namespace);
        let own = json!({"exec": {"command": ["/check"]}});
        let probes = async |driver: Value| {
            let other = json!({"name": "other", "image": "example.test/other"});
            let values = values(bed).with(json!({"driver": driver, "extraContainers": [other]}));
            let objects = objects(&helm.template(&values).await?)?;
            let containers =
                &find(&objects, "Deployment")["spec"]["template"]["spec"]["containers"];
            let probes = [1, 2].map(|n| containers[n]["livenessProbe"].clone());
            apply(bed, objects).await?;
            anyhow::Ok(probes)
        };
        assert_eq!(probes(json!({})).await?, [Value::Null, Value::Null]);
        let [given, other] = probes(json!({"healthPort": 9808})).await?;
        assert_eq!((&given["httpGet"]["port"], other), (&json!(9808), Value::Null));
        let kept = probes(json!({"healthPort": 9808, "container": {"livenessProbe": own}})).await?;
        assert_eq!(kept, [own, Value::Null]);
        Ok(())
    })
}

#[test]
fn a_driver_serves_the_whole_cluster_only_on_request() -> Result<()> {
    Bed::test(async |bed| {
        let helm = Helm::new(bed, "wide", &bed.namespace);
        assert!(!helm.template(&values(bed)).await?.contains("--cluster-wide"));
        let wide = json!({"api": {"clusterWide": true}, "rbac": {"secrets": true}});
        let yaml = helm.template(&values(bed).with(wide)).await?;
        assert!(yaml.contains("--cluster-wide"));
        apply(bed, objects(&yaml)?).await?;
        nothing_is_missing(bed, "wide").await
    })
}

#[test]
fn the_roles_for_readers_cover_every_served_resource() -> Result<()> {
    Bed::test(async |bed| {
        let hub = bed.hub().start().await?;
        bed.register_api(hub.secure_port).await?;
        let path = format!("/apis/{}/v1alpha1", bed.api_group);
        let discovery = async || bed.request(http::Method::GET, &path, None).await;
        let discovery = eventually("discovery", discovery).await?;
        let served = discovery.items("/resources").iter().map(|resource| resource.text("/name"));
        let served: BTreeSet<_> = served.filter(|name| !name.contains('/')).collect();

        let chart = Helm::new(bed, "hub", &bed.namespace).template(&hub_values(bed)).await?;
        let component = std::fs::read_to_string(deploy::path("kustomize/rbac.yaml"))?;
        for yaml in [chart, component] {
            let roles = objects(&yaml)?;
            let view = roles.iter().find(|role| role.name().ends_with(":view"));
            let readable = words(view.context("no role for readers")?, "/rules/0/resources");
            assert_eq!(BTreeSet::from_iter(readable), served);
        }
        Ok(())
    })
}

#[test]
fn a_reporting_release_serves_nothing_and_may_report_only_as_what_it_is() -> Result<()> {
    Bed::test(async |bed| {
        let forms = [
            ("central", json!({"api": {"report": true}}), "Deployment", "report"),
            ("local", json!({"driver": {"perNode": true}}), "DaemonSet", "nodereport"),
        ];
        for (release, form, kind, subresource) in forms {
            let all = json!({"capacity": {"enabled": true}, "rbac": {"secrets": true}});
            let values = values(bed).with(all).with(form);
            let yaml = Helm::new(bed, release, &bed.namespace).template(&values).await?;
            for word in ["kind: APIService", "kind: Secret", "tokenreviews", "--secure-port"] {
                assert!(!yaml.contains(word), "{release} has {word}");
            }
            apply(bed, objects(&yaml)?).await?;
            nothing_is_missing(bed, &format!("{kind}/{release}")).await?;
            may_report_only(bed, release, subresource).await?;
        }
        Ok(())
    })
}

/// Checks that an account may send reports to this subresource for its own driver, and no others.
async fn may_report_only(bed: &Bed, account: &str, allowed: &str) -> Result<()> {
    let user = format!("system:serviceaccount:{}:{account}", bed.namespace);
    for subresource in ["report", "nodereport"] {
        for driver in [&bed.driver_name, "other.example.test"] {
            let attributes = json!({
                "verb": "create",
                "group": bed.api_group,
                "resource": "storagecontrollers",
                "subresource": subresource,
                "name": driver,
            });
            let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            let reply = bed.request(http::Method::POST, path, Some(review)).await?;
            let expected = subresource == allowed && driver == bed.driver_name;
            assert_eq!(reply["status"]["allowed"], expected, "{account}: {attributes}");
        }
    }
    Ok(())
}

/// What kube-apiserver says that an account of the bed may do in `namespace`, one verb a line.
async fn effective_rights(bed: &Bed, account: &str, namespace: &str) -> Result<BTreeSet<String>> {
    let file = bed.dir.join("review.json");
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    });
    std::fs::write(&file, review.to_string())?;
    let user = format!("--as=system:serviceaccount:{}:{account}", bed.namespace);
    let file = format!("--filename={}", file.display());
    let reply = bed.kubectl(["create", &user, &file, "--validate=false", "--output=json"]).await?;
    let mut rights = BTreeSet::new();
    for rule in serde_json::from_str::<Value>(&reply)?.items("/status/resourceRules") {
        let names = words(rule, "/resourceNames").join(",");
        for resource in words(rule, "/resources") {
            let line = |verb| format!("{verb} {resource} {names}").trim_end().to_owned();
            rights.extend(words(rule, "/verbs").into_iter().map(line));
        }
    }
    Ok(rights)
}

#[test]
fn a_hub_may_write_only_its_own_objects_and_read_no_other_secret() -> Result<()> {
    Bed::test(async |bed| {
        let yaml = Helm::new(bed, "hub", &bed.namespace).template(&hub_values(bed)).await?;
        apply(bed, objects(&yaml)?).await?;
        let risks = async |namespace: &str| {
            let everyone = effective_rights(bed, "nobody", namespace).await?;
            let mut rights = &effective_rights(bed, "hub", namespace).await? - &everyone;
            let reads = ["get ", "list ", "watch "];
            rights.retain(|it| it.contains("secrets") || !reads.iter().any(|v| it.starts_with(v)));
            anyhow::Ok(rights)
        };
        let anywhere = BTreeSet::from([
            "create tokenreviews".to_owned(),
            "create subjectaccessreviews".to_owned(),
            format!("patch apiservices {}", bed.api_service()),
            format!("delete apiservices {}", bed.api_service()),
        ]);
        let group = bed.api_group.replace('.', "-");
        let at_home = BTreeSet::from([
            "create leases".to_owned(),
            format!("update leases chandler-api-{group},chandler-epoch-{group}"),
            "get secrets hub-tls".to_owned(),
            "update secrets hub-tls".to_owned(),
        ]);
        eventually("the hub's rights", async || {
            let rights = risks(&bed.namespace).await?;
            ensure!(rights == &anywhere | &at_home, "it has {rights:?}");
            Ok(())
        })
        .await?;
        assert_eq!(risks("kube-system").await?, anywhere);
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
        (json!({"extraArgs": ["--report"]}), "api.report"),
        (json!({"driver": null}), "hub=true"),
        (json!({"hub": true}), "takes no driver."),
        (json!({"hub": true, "driver": null, "api": {"report": true}}), "takes no api.report"),
        (json!({"hub": true, "driver": null, "rbac": {"secrets": true}}), "rbac.secrets"),
        (json!({"hub": true, "driver": null, "api": {"enabled": false}}), "api.enabled"),
        (json!({"hub": true, "driver": null, "resources": {"limits": {"cpu": 1}}}), "hubResources"),
        (json!({"api": {"report": true, "enabled": false}}), "api.report"),
        (json!({"api": {"report": true, "clusterWide": true}}), "api.clusterWide"),
        (json!({"api": {"report": true, "tls": {"mode": "certManager"}}}), "api.tls"),
        (json!({"driver": {"hostSocketDir": "/run/csi"}}), "driver.perNode"),
        (json!({"driver": {"healthPort": 8080}}), "driver.healthPort"),
        (json!({"driver": {"healthPort": 8443}}), "driver.healthPort"),
        (json!({"driver": {"healthPort": 1}, "extraArgs": ["--health-port=2"]}), "healthPort"),
        (
            json!({"hub": true, "driver": {"name": "", "container": {"image": null}, "healthPort": 1}}),
            "healthPort",
        ),
        (json!({"extraArgs": ["--controllers=provisioner,snapshotter"]}), "driver.snapshots"),
        (
            json!({"driver": {"snapshots": true}, "extraArgs": ["--controllers=attacher"]}),
            "driver.snapshots",
        ),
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

/// Creates the Deployment in `sample`, whose account has the sidecars' rights.
async fn stock_driver(bed: &Bed, sample: &str) -> Result<Value> {
    bed.account("disk", &Rights::stock(&Sidecar::ALL).with_opt_ins()).await?;
    let mut deployment = objects(sample)?.swap_remove(0);
    deployment["metadata"]["namespace"] = bed.namespace.clone().into();
    bed.create(deployment.clone()).await?;
    Ok(deployment)
}

/// Runs Kustomize, which must fill in every placeholder.
async fn build(bed: &Bed, deployment: &Value, patch: &str) -> Result<Vec<Value>> {
    let built = deploy::kustomize(bed, &deployment.to_string(), patch, "disk").await?;
    for placeholder in ["SERVICE", "ACCOUNT", ": NAMESPACE", "GROUP", "DRIVER", "chandler-settings"]
    {
        assert!(!built.contains(placeholder), "{placeholder} is left in {built}");
    }
    objects(&built)
}

/// Applies what the component adds and the patch, after which no right may be missing.
async fn swap_in(bed: &Bed, mut built: Vec<Value>, patch: &str) -> Result<()> {
    built.retain(|object| !["Deployment", CRD.kind].contains(&object.text("/kind")));
    apply(bed, built).await?;
    bed.kubectl(["patch", "deployment", "disk-controller", "--patch", patch]).await?;
    nothing_is_missing(bed, "deploy/disk-controller").await
}

#[test]
fn the_patch_and_the_component_turn_stock_sidecars_into_chandler() -> Result<()> {
    Bed::test(async |bed| {
        let deployment = stock_driver(bed, SAMPLE).await?;
        let api = ["--api-service=chandler", "--cluster-wide", "--api-group", &bed.api_group];

        let before =
            deploy::check(bed, &[&api[..], &["--driver=disk.example.test"]].concat()).await;
        let before = format!("{:#}", before.err().context("the API needs more than stock rights")?);
        assert!(before.contains("PROBLEM: it cannot create tokenreviews"), "{before}");
        assert!(before.contains("provisionjournals.chandler.dev in"), "{before}");

        let patch =
            deploy::check(bed, &[&api[..], &["--patch=example.test/chandler"]].concat()).await?;
        let built = build(bed, &deployment, &patch).await?;
        let pod = &find(&built, "Deployment")["spec"]["template"];
        let names = pod.items("/spec/containers").iter().map(|container| container.text("/name"));
        assert_eq!(names.collect::<Vec<_>>(), ["chandler", "driver"]);
        let label = "chandler.dev/api-service";
        assert_eq!(pod["metadata"]["labels"][label], "chandler");
        assert_eq!(find(&built, "Service")["spec"]["selector"], json!({label: "chandler"}));

        swap_in(bed, built, &patch).await
    })
}

#[test]
fn the_reporting_forms_of_the_component_add_rights_and_nothing_that_serves() -> Result<()> {
    let per_node = SAMPLE
        .replace("--leader-election=true", "--node-deployment")
        .replace("- name: ADDRESS", "- {name: NODE_NAME, value: n1}\n            - name: ADDRESS");
    for (sample, subresource) in [(SAMPLE, "report"), (&per_node, "nodereport")] {
        Bed::test(async |bed| {
            let deployment = stock_driver(bed, sample).await?;
            let flags =
                ["--report", "--api-group", &bed.api_group, "--patch=example.test/chandler"];
            let patch = deploy::check(bed, &flags).await?;
            let built = build(bed, &deployment, &patch).await?;
            let serves =
                |it: &Value| ["Service", "Secret", "APIService"].contains(&it.text("/kind"));
            assert!(!built.iter().any(serves));
            assert_eq!(find(&built, CRD.kind).name(), "provisionjournals.chandler.dev");
            swap_in(bed, built, &patch).await?;
            may_report_only(bed, "disk", subresource).await
        })?;
    }
    Ok(())
}

#[test]
fn the_patch_can_also_replace_the_snapshotter_and_the_liveness_probe() -> Result<()> {
    let extras = ["csi-snapshotter", "livenessprobe"].map(|name| {
        format!(
            "- {{name: {name}, image: example.test/{name}, args: [--csi-address=/csi/csi.sock], \
             volumeMounts: [{{name: socket, mountPath: /csi}}]}}\n        "
        )
    });
    let sample = SAMPLE.replace("- name: resizer", &(extras.concat() + "- name: resizer"));
    Bed::test(async |bed| {
        let deployment = stock_driver(bed, &sample).await?;
        let sidecars = [Sidecar::Provisioner, Sidecar::Resizer, Sidecar::Snapshotter];
        bed.account("disk", &Rights::stock(&sidecars).with_opt_ins()).await?;
        let image = "--patch=example.test/chandler";
        let patch = deploy::check(bed, &["--report", "--api-group", &bed.api_group, image]).await?;
        swap_in(bed, build(bed, &deployment, &patch).await?, &patch).await?;
        let containers = async || {
            let deployment = bed.get(DEPLOYMENT, "disk-controller").await?;
            anyhow::Ok(deployment.items("/spec/template/spec/containers").to_vec())
        };
        assert_eq!(containers().await?.len(), 4);

        let patch = deploy::check(bed, &["--merge=snapshotter,liveness-probe", image]).await?;
        bed.kubectl(["patch", "deployment", "disk-controller", "--patch", &patch]).await?;
        let containers = containers().await?;
        let names = containers.iter().map(|container| container.text("/name"));
        assert_eq!(names.collect::<Vec<_>>(), ["chandler", "driver"]);
        let args = words(&containers[0], "/args");
        for arg in
            ["--controllers=provisioner,resizer,snapshotter", "--health-port=9808", "--report"]
        {
            assert!(args.contains(&arg), "no {arg} in {args:?}");
        }
        nothing_is_missing(bed, "disk-controller").await
    })
}

#[test]
fn the_commands_for_a_driver_with_a_deployment_for_each_sidecar_swap_its_images() -> Result<()> {
    Bed::test(async |bed| {
        let sidecars = [Sidecar::Provisioner, Sidecar::Attacher, Sidecar::Snapshotter];
        bed.account("disk", &Rights::stock(&sidecars)).await?;
        for name in sidecars.map(Sidecar::program) {
            let pod = json!({
                "serviceAccountName": "disk",
                "containers": [{"name": name, "image": name, "args": ["--leader-election"]}],
                "volumes": [{"name": "socket", "hostPath": {"path": "/plugins/disk"}}],
            });
            let labels = json!({"app": name});
            let template = json!({"metadata": {"labels": labels}, "spec": pod});
            let spec =
                json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
            bed.create(DEPLOYMENT.named(name).with(json!({"spec": spec}))).await?;
        }
        let report = deploy::check(bed, &["--driver", &bed.driver_name]).await?;
        for command in report.lines().filter_map(|line| line.strip_prefix("  kubectl ")) {
            let command = command.replace("REGISTRY", "example.test");
            bed.kubectl(command.split(' ').collect::<Vec<_>>()).await?;
        }
        let report = deploy::check(bed, &["--driver", &bed.driver_name]).await?;
        assert_eq!(report.matches(" already.").count(), 3, "{report}");
        Ok(())
    })
}

#[test]
fn rights_are_unknown_to_a_user_who_may_not_ask_about_them() -> Result<()> {
    Bed::test(async |bed| {
        stock_driver(bed, SAMPLE).await?;
        let rights = Rights::default()
            .with_local("apps", "deployments statefulsets daemonsets", "list")
            .with_local("chandler.dev", "provisionjournals", "list");
        let reader = bed.account("reader", &rights).await?;
        let kubeconfig = format!("--kubeconfig={}", reader.kubeconfig.display());
        let report = deploy::check(bed, &[&kubeconfig, "--driver", &bed.driver_name]).await?;
        assert!(report.contains("UNKNOWN: cannot ask about the account's rights"), "{report}");
        assert!(report.contains("No open entries") && !report.contains("It cannot"), "{report}");
        Ok(())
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
        let report = deploy::check(bed, &["--driver", DRIVER]).await?;
        for expected in
            ["PVs, which Chandler serves", volume.name(), class.name(), "pvc-ours in ours"]
        {
            assert!(report.contains(expected), "no {expected} in {report}");
        }
        assert!(!report.contains("pvc-theirs"), "{report}");

        assert!(failure(&["--wait-for-journal=0"]).await?.contains("PROBLEM: open entries"));
        let waiting = deploy::check(bed, &["--driver", DRIVER, "--wait-for-journal=1m"]);
        tokio::try_join!(waiting, bed.delete(JOURNAL, "ours")).map(drop)
    })
}
