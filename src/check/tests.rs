use clap::Parser;
use serde_json::json;

use super::*;

const SAMPLE: &str = include_str!("sample.yaml");

fn check(manifest: &str, args: &str) -> Result<Outcome> {
    let options = Options::parse_from(["check"].into_iter().chain(args.split_whitespace()));
    check_manifests(&options, &manifest::parse(manifest.as_bytes())?)
}

fn containers(args: &str) -> Value {
    let patch: Value = serde_saphyr::from_str(&check(SAMPLE, args).unwrap().text).unwrap();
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
