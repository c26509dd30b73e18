mod apart;
mod extras;
mod roles;

use clap::Parser;
use serde_json::json;

use super::*;

const SAMPLE: &str = include_str!("../sample.yaml");

fn check(manifest: &str, args: &str) -> Result<Outcome> {
    let options = Options::parse_from(["check"].into_iter().chain(args.split_whitespace()));
    check_manifests(&options, &manifest::parse(manifest.as_bytes())?)
}

fn containers(args: &str) -> Value {
    containers_of(SAMPLE, args)
}

fn containers_of(manifest: &str, args: &str) -> Value {
    let patch: Value = serde_saphyr::from_str(&check(manifest, args).unwrap().text).unwrap();
    patch["spec"]["template"]["spec"]["containers"].clone()
}

#[test]
fn flags_are_shared_where_the_sidecars_agree_and_per_part_where_they_do_not() {
    let expected = json!([
        "--controllers=provisioner,resizer",
        "--csi-address=unix:///csi/csi.sock",
        "--feature-gates=Topology=true",
        "--provisioner-timeout=1m",
        "--resizer-timeout=2m",
        "--leader-election",
        "--workers=20",
        "--provisioner-http-endpoint=$(POD_IP):9000",
        "--resizer-http-endpoint=:9001",
    ]);
    assert_eq!(containers("--patch=new")[0]["args"], expected);
}

#[test]
fn the_patch_removes_the_sidecars_and_keeps_their_ports() {
    let containers = containers("--patch=new --api-service=disk-api");
    assert_eq!(containers[1], json!({"name": "provisioner", "$patch": "delete"}));
    assert_eq!(containers[2], json!({"name": "resizer", "$patch": "delete"}));
    let ports = json!([
        {"name": "metrics", "containerPort": 9000},
        {"containerPort": 9001},
        {"name": "chandler-api", "containerPort": 8443},
    ]);
    assert_eq!(containers[0]["ports"], ports);
}

#[test]
fn the_patch_probes_readiness_on_a_port_that_the_kubelet_can_reach() {
    let probe = |args| containers(args)[0]["readinessProbe"]["httpGet"].clone();
    assert_eq!(probe("--patch=new"), json!({"path": "/readyz", "port": 9001, "scheme": "HTTP"}));
    let secure = json!({"path": "/readyz", "port": 8443, "scheme": "HTTPS"});
    assert_eq!(probe("--patch=new --api-service=disk-api"), secure);
}

/// The sample as a per-node driver.
fn per_node() -> String {
    let node = "- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}";
    let sample = SAMPLE.replace("--leader-election=true", "--node-deployment");
    sample.replace("- name: ADDRESS", &format!("{node}\n            - name: ADDRESS"))
}

#[test]
fn the_reporting_form_adds_two_flags_and_no_port() {
    let mut expected = containers("--patch=new");
    let flags = [json!("--report"), json!("--api-group=x.example.test")];
    expected[0]["args"].as_array_mut().unwrap().extend(flags);
    assert_eq!(containers("--patch=new --report --api-group=x.example.test"), expected);
}

#[test]
fn a_patch_names_its_component_and_a_per_node_driver_can_only_report() {
    let first_line = |manifest: &str, args| {
        check(manifest, args).unwrap().text.lines().next().unwrap().to_owned()
    };
    assert!(first_line(SAMPLE, "--patch=new --api-service=a").ends_with("deploy/kustomize."));
    assert!(first_line(SAMPLE, "--patch=new --report").ends_with("/report."));
    assert!(first_line(&per_node(), "--patch=new --report").ends_with("/node-report."));
    let refusal = check(&per_node(), "--patch=new --api-service=a").unwrap_err().to_string();
    assert!(refusal.contains("give --report"), "{refusal}");
}

#[test]
fn a_per_node_pod_with_all_three_sidecars_keeps_all_three_parts() {
    let attacher = "- {name: attacher, image: csi-attacher, args: [--csi-address=/csi/csi.sock], \
        volumeMounts: [{name: socket, mountPath: /csi}]}\n        - name: resizer";
    let manifest = per_node().replace("- name: resizer", attacher);
    let text = check(&manifest, "--patch=new --report").unwrap().text;
    assert!(text.contains("--controllers=provisioner,attacher,resizer"), "{text}");
}

#[test]
fn the_api_is_for_the_whole_cluster_only_on_request() {
    let report = |args| check(SAMPLE, args).unwrap().text;
    let (own, whole) = (report("--api-service=a"), report("--api-service=a --cluster-wide"));
    for line in ["  --cluster-wide\n", "It cannot list, watch csistoragecapacities"] {
        assert!(whole.contains(line) && !own.contains(line), "{own}{whole}");
    }
}

#[test]
fn a_per_node_account_needs_nodereport_and_must_not_have_report() {
    let rule = "rules:\n  - {apiGroups: [live.chandler.dev], resources: [storagecontrollers/report], \
        resourceNames: [disk.example.test], verbs: [create, watch]}";
    let report = |manifest: &str| check(manifest, "--report").unwrap().text;
    assert!(report(SAMPLE).contains("cannot create, watch storagecontrollers/report"));
    assert!(!report(&SAMPLE.replacen("rules:", rule, 1)).contains("storagecontrollers"));
    let text = report(&per_node().replacen("rules:", rule, 1));
    assert!(text.contains("cannot create, watch storagecontrollers/nodereport"), "{text}");
    assert!(text.contains("WARNING: it can create storagecontrollers/report"), "{text}");
}

#[test]
fn sidecars_that_report_already_take_the_chosen_form() {
    let reporting = SAMPLE.replace("--timeout=1m", "--report");
    let count = |args| check(&reporting, args).unwrap().text.matches("- --report").count();
    assert_eq!(["--patch=new", "--patch=new --report"].map(count), [1, 1]);
    assert_eq!(count("--patch=new --api-service=a"), 0);
}

#[test]
fn a_port_that_may_be_taken_draws_a_warning() {
    let driver = |field: &str| SAMPLE.replace("disk-driver:1", &format!("d\n          {field}"));
    let on_host = SAMPLE.replace("serviceAccountName:", "hostNetwork: true\n      serviceAccount:");
    let cases = [
        (driver("ports: [{containerPort: 8443}]"), "", Some("the container driver")),
        (driver("args: ['--webhook=:8443']"), "", Some("the container driver")),
        (driver("args: ['--webhook=:8443']"), "--secure-port=9443", None),
        (driver("args: ['--webhook=:18443']"), "", None),
        (SAMPLE.to_owned(), "--secure-port=9001", Some("--http-endpoint")),
        (on_host.clone(), "", Some("host's network")),
    ];
    for (manifest, args, cause) in cases {
        let text = check(&manifest, &format!("--api-service=a {args}")).unwrap().text;
        let warning = text.lines().find(|line| line.contains("WARNING"));
        assert_eq!(warning.is_some(), cause.is_some(), "{text}");
        assert!(warning.unwrap_or_default().contains(cause.unwrap_or_default()), "{text}");
    }
    assert!(!check(&on_host, "--report").unwrap().text.contains("WARNING"));
    let chosen = &containers("--patch=new --api-service=a --secure-port=9443")[0];
    assert_eq!(chosen["ports"][2], json!({"name": "chandler-api", "containerPort": 9443}));
    assert_eq!(chosen["readinessProbe"]["httpGet"]["port"], 9443);
}

#[test]
fn options_of_different_forms_exclude_each_other() {
    for args in [
        "--report --api-service=a",
        "--report --secure-port=9443",
        "--secure-port=9443",
        "--cluster-wide",
        "--report --cluster-wide",
        "--api-service=a --secure-port=0",
        "--api-group=x.example.test",
        "--report --wait-for-journal=1m",
        "--merge=snapshotter --wait-for-journal=1m",
    ] {
        assert!(Options::try_parse_from(format!("check {args}").split(' ')).is_err(), "{args}");
    }
}

#[test]
fn a_workload_with_no_name_gets_no_patch() {
    let nameless = SAMPLE.replace("name: disk-controller, ", "");
    assert!(check(&nameless, "--patch=new").unwrap_err().to_string().contains("metadata.name"));
}

#[test]
fn a_hub_beside_a_driver_is_passed_over() {
    let hub = "{kind: Deployment, metadata: {name: hub}, \
        spec: {template: {spec: {containers: [{name: chandler, args: [hub]}]}}}}";
    let text = check(&format!("{SAMPLE}---\n{hub}"), "").unwrap().text;
    assert!(text.starts_with("deployment/disk-controller"), "{text}");
}

#[test]
fn a_missing_right_is_a_problem_only_if_it_is_required() {
    let Outcome { text, passed } = check(SAMPLE, "").unwrap();
    assert!(!passed && text.ends_with("\n1 problem found.\n"), "{text}");
    assert!(text.contains("PROBLEM: it cannot update leases.coordination.k8s.io in storage"));
    assert!(text.contains("provisionjournals.chandler.dev in storage: a crash can leak"));
    assert!(text.contains("get namespaces storage in storage: after a crash"), "{text}");
    assert!(text.contains("for the driver disk.example.test"));
    assert!(text.contains("--resync-period=1h is left out"));
    assert!(check(&SAMPLE.replace("watch, create]", "create, update]"), "").unwrap().passed);
}

#[test]
fn a_per_node_instance_only_lists_pods_and_nodes() {
    let (sample, _) = SAMPLE.split_once("        - name: resizer").unwrap();
    let provisioner = "        - {name: provisioner, image: csi-provisioner, args: [--node-deployment], \
                       env: [{name: NODE_NAME, value: n1}]}\n";
    let roles = SAMPLE.split_once("\n---\n").unwrap().1;
    let manifest = format!("{sample}{provisioner}---\n{roles}");
    let text = check(&manifest, "").unwrap().text;
    assert!(text.contains("list pods: a pod's claims are not admitted together"), "{text}");
    assert!(!text.contains("csinodes") && !text.contains("watch nodes"), "{text}");
}

#[test]
fn a_role_in_another_namespace_grants_nothing() {
    let moved =
        SAMPLE.replace("-leader-election,", "-leader-election, -leader-election-namespace=x,");
    let text = check(&moved, "").unwrap().text;
    assert!(text.contains("cannot get, create, update leases.coordination.k8s.io in x"), "{text}");
}

#[test]
fn a_workload_that_cannot_be_swapped_is_refused_with_the_cause() {
    let two = format!("{SAMPLE}---\n{}", SAMPLE.replace("disk-controller", "other"));
    let cases = [
        (SAMPLE.replace("-workers=20", "-wrokers=20"), "", "container resizer: unknown flag"),
        (SAMPLE.replace("disk/csi.sock", "disk/other.sock"), "", "different sockets"),
        (SAMPLE.to_owned(), "sts/disk-controller", "found no workload named"),
        (two.clone(), "", "deployment/disk-controller, deployment/other"),
    ];
    for (manifest, args, cause) in cases {
        let error = format!("{:#}", check(&manifest, args).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    assert!(check(&two, "deploy/other").is_ok());
}
