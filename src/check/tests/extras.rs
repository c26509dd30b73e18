//! `--merge`: the snapshotter and the liveness probe.

use super::*;

const SNAPSHOTTER: &str = "{name: snap, image: example.test/csi-snapshotter:v8, \
    args: [--csi-address=/s/csi.sock, --leader-election, --snapshot-name-prefix=s], \
    volumeMounts: [{name: socket, mountPath: /s}]}";
const PROBE: &str = "{name: probe, image: example.test/livenessprobe:v2, \
    args: [--csi-address=/p/csi.sock, --v=5], resources: {limits: {memory: 9Mi}}, \
    volumeMounts: [{name: socket, mountPath: /p}]}";
const BOTH: &str = "--merge=snapshotter,liveness-probe";

/// Puts more containers in a manifest's pod, ahead of its sidecars.
fn with(manifest: &str, more: &[&str]) -> String {
    let more: String = more.iter().map(|container| format!("- {container}\n        ")).collect();
    manifest.replace("- name: resizer", &format!("{more}- name: resizer"))
}

/// A manifest with one pod of these containers.
fn pod(containers: &[&str]) -> String {
    let spec = format!("{{template: {{spec: {{containers: [{}]}}}}}}", containers.join(", "));
    format!("{{kind: Deployment, metadata: {{name: only}}, spec: {spec}}}")
}

fn new_args(manifest: &str, args: &str) -> Vec<String> {
    let containers = containers_of(manifest, &format!("--patch=new {args}"));
    serde_json::from_value(containers[0]["args"].clone()).unwrap()
}

#[test]
fn unless_asked_for_they_stay_and_change_nothing_in_the_patch() {
    let manifest = with(SAMPLE, &[SNAPSHOTTER, PROBE]);
    assert_eq!(containers_of(&manifest, "--patch=new"), containers("--patch=new"));
    let text = check(&manifest, "").unwrap().text;
    assert!(text.contains("snap stays; --merge=snapshotter would replace it"), "{text}");
    assert!(text.contains("probe stays; --merge=liveness-probe would replace it"), "{text}");
    assert!(!text.contains("volumesnapshotclasses") && !text.contains("WARNING"), "{text}");
}

#[test]
fn each_is_removed_only_if_it_is_named() {
    let removed = |merge: &str| {
        let patched = containers_of(&with(SAMPLE, &[PROBE, SNAPSHOTTER]), merge);
        let extras = &patched.as_array().unwrap()[3..];
        extras.iter().map(|it| it["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(removed("--patch=new --merge=snapshotter"), "snap");
    assert_eq!(removed("--patch=new --merge=liveness-probe"), "probe");
    assert_eq!(removed("--patch=new --merge=liveness-probe --merge=snapshotter"), "snap probe");
}

#[test]
fn asking_for_what_the_pod_lacks_adds_nothing() {
    assert_eq!(containers(&format!("--patch=new {BOTH}")), containers("--patch=new"));
    let text = check(SAMPLE, BOTH).unwrap().text;
    assert!(text.contains("there is no snapshotter container to merge"), "{text}");
}

#[test]
fn a_merged_snapshotter_keeps_its_own_flags_and_gets_no_others() {
    let manifest = with(SAMPLE, &[SNAPSHOTTER]).replace("-timeout=2m", "-timeout=1m");
    let expected = [
        "--controllers=provisioner,resizer,snapshotter",
        "--csi-address=unix:///csi/csi.sock",
        "--feature-gates=Topology=true",
        "--provisioner-timeout=1m",
        "--resizer-timeout=1m",
        "--leader-election",
        "--workers=20",
        "--snapshot-name-prefix=s",
        "--provisioner-http-endpoint=$(POD_IP):9000",
        "--resizer-http-endpoint=:9001",
    ];
    assert_eq!(new_args(&manifest, "--merge=snapshotter"), expected);
}

#[test]
fn a_merged_snapshotter_needs_its_rights_and_those_on_groups_only_if_it_takes_groups() {
    let report = |sidecar: &str| check(&with(SAMPLE, &[sidecar]), BOTH).unwrap().text;
    let text = report(SNAPSHOTTER);
    assert!(text.contains("PROBLEM: it cannot patch volumesnapshotcontents/status"), "{text}");
    assert!(text.contains("It cannot list, watch volumegroupsnapshotclasses"), "{text}");
    let gate = "--feature-gates=CSIVolumeGroupSnapshot=false";
    let text = report(&SNAPSHOTTER.replace("--snapshot-name-prefix=s", gate));
    assert!(!text.contains("volumegroup"), "{text}");
}

#[test]
fn the_snapshotter_joins_a_per_node_provisioner_only_if_it_is_per_node_too() {
    let error = check(&with(&per_node(), &[SNAPSHOTTER]), BOTH).unwrap_err().to_string();
    assert!(error.contains("differ on --node-deployment"), "{error}");
    let local = SNAPSHOTTER
        .replace("--leader-election", "--node-deployment")
        .replace("args:", "env: [{name: NODE_NAME, value: n1}], args:");
    let args = new_args(&with(&per_node(), &[&local]), BOTH);
    assert_eq!(args[0], "--controllers=provisioner,resizer,snapshotter");
    assert!(check(&with(SAMPLE, &[&local]), BOTH).is_err());
}

#[test]
fn the_probe_keeps_its_address_and_its_timeout() {
    let cases = [
        ("--v=5", "--health-port=9808"),
        ("-health-port, '9909'", "--health-port=9909"),
        ("'--http-endpoint=localhost:2960'", "--health-endpoint=localhost:2960"),
        ("--http-endpoint=, --probe-timeout=60s", "--health-port=9808 --probe-timeout=60s"),
        ("'--metrics-address=:3305'", "--health-port=9808"),
    ];
    let unmerged = new_args(SAMPLE, "").join(" ");
    for (given, added) in cases {
        let args = new_args(&with(SAMPLE, &[&PROBE.replace("--v=5", given)]), BOTH);
        assert_eq!(args.join(" "), format!("{unmerged} {added}"));
    }
}

#[test]
fn the_probe_hands_over_its_health_port_but_neither_its_metrics_port_nor_its_limits() {
    let ports =
        "ports: [{containerPort: 9808}, {containerPort: 3305}], args: ['--metrics-address=:3305',";
    let manifest = with(SAMPLE, &[&PROBE.replace("args: [", ports)]);
    let manifest = manifest.replace("limits: {cpu: 1}", "");
    let new = &containers_of(&manifest, &format!("--patch=new {BOTH}"))[0];
    assert_eq!(new["ports"].as_array().unwrap()[2..], [json!({"containerPort": 9808})]);
    assert_eq!(new["resources"], Value::Null);
    let text = check(&manifest, BOTH).unwrap().text;
    assert!(text.contains("the metrics of probe at :3305 are no longer served"), "{text}");
    assert!(text.contains("WARNING: while Chandler is down"), "{text}");
    let text =
        check(&manifest, &format!("{BOTH} --api-service=a --secure-port=9808")).unwrap().text;
    assert!(text.contains("the driver's liveness probe has it too"), "{text}");
}

#[test]
fn a_sidecar_of_another_socket_is_not_merged() {
    for sidecar in [SNAPSHOTTER, PROBE] {
        let manifest = with(SAMPLE, &[&sidecar.replace("csi.sock", "other.sock")]);
        assert!(check(&manifest, BOTH).unwrap_err().to_string().contains("different sockets"));
        assert!(check(&manifest, "").is_ok());
    }
}

#[test]
fn a_workload_with_only_these_sidecars_is_not_taken_for_the_controller() {
    for other in [pod(&[PROBE]), pod(&[SNAPSHOTTER, PROBE])] {
        let text = check(&format!("{SAMPLE}---\n{other}"), BOTH).unwrap().text;
        assert!(text.starts_with("deployment/disk-controller"), "{text}");
    }
    let alone = pod(&[SNAPSHOTTER, PROBE]);
    let error = check(&alone, "--merge=liveness-probe").unwrap_err().to_string();
    assert!(error.contains("give --merge=snapshotter"), "{error}");
    assert_eq!(new_args(&alone, BOTH)[0], "--controllers=snapshotter");
}

const RUNNING: &str = "{name: main, image: example.test/chandler:0, \
    command: [/chandler, --csi-address=/csi/csi.sock], \
    args: [--attacher-timeout=9m, --timeout=5s, --leader-election, --feature-gates=Topology=true, --report], \
    volumeMounts: [{name: socket, mountPath: /csi}]}";

#[test]
fn they_can_join_a_chandler_that_runs_already() {
    let manifest = pod(&[SNAPSHOTTER, PROBE, RUNNING]);
    let patched = containers_of(&manifest, &format!("--patch=new {BOTH}"));
    let names = patched.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    assert_eq!(names.collect::<Vec<_>>(), ["main", "snap", "probe"]);
    assert_eq!(
        [&patched[0]["image"], &patched[0]["command"]],
        [&json!("new"), &json!(["/chandler"])]
    );
    let expected = json!([
        "--controllers=provisioner,attacher,resizer,snapshotter",
        "--csi-address=/csi/csi.sock",
        "--feature-gates=Topology=true",
        "--provisioner-timeout=5s",
        "--attacher-timeout=9m",
        "--resizer-timeout=5s",
        "--leader-election",
        "--snapshot-name-prefix=s",
        "--report",
        "--health-port=9808",
    ]);
    assert_eq!(patched[0]["args"], expected);
}

#[test]
fn a_running_chandler_is_not_given_a_job_twice_or_another_place_in_the_api() {
    let running = |flag| RUNNING.replace("--report", flag);
    let cases = [
        (pod(&[&running("--controllers=snapshotter"), SNAPSHOTTER]), "", "one csi-snapshotter"),
        (pod(&[&running("--health-port=1"), PROBE]), "", "one livenessprobe"),
        (pod(&[RUNNING, PROBE]), "--api-service=a", "keeps its place in the API"),
        (pod(&[RUNNING]), "--patch=new", "runs Chandler already"),
    ];
    for (manifest, args, cause) in cases {
        let error = check(&manifest, &format!("{BOTH} {args}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn every_part_of_a_running_chandler_has_its_rights_checked() {
    let binding = "{kind: ClusterRoleBinding, roleRef: {kind: ClusterRole, name: none}, \
        subjects: [{kind: ServiceAccount, name: default, namespace: default}]}\n---\n\
        {kind: ClusterRole, metadata: {name: none}}";
    for part in chandler_controller::Part::ALL {
        let chandler = pod(&[&format!("{{name: chandler, args: [--controllers={part}]}}")]);
        let Outcome { text, passed } = check(&format!("{chandler}\n---\n{binding}"), "").unwrap();
        assert!(!passed, "{part} needs no right: {text}");
    }
}
