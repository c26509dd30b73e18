//! A driver with one Deployment for each sidecar.

use super::*;

/// `driver` names the folder of the socket, and starts the Deployment's name.
fn deployment(driver: &str, part: &str) -> String {
    let container = json!({
        "name": part,
        "image": format!("example.test/csi-{part}:v1"),
        "args": ["--csi-address=/csi/csi.sock", "--leader-election"],
        "volumeMounts": [{"name": "socket", "mountPath": "/csi"}],
    });
    let volume = json!({"name": "socket", "hostPath": {"path": format!("/plugins/{driver}")}});
    let pod = json!({"serviceAccountName": "disk", "containers": [container], "volumes": [volume]});
    let metadata = json!({"name": format!("{driver}-{part}"), "namespace": "storage"});
    let spec = json!({"template": {"spec": pod}});
    format!("---\n{}\n", json!({"kind": "Deployment", "metadata": metadata, "spec": spec}))
}

fn driver(name: &str) -> String {
    ["snapshotter", "resizer", "attacher", "provisioner"]
        .map(|part| deployment(name, part))
        .concat()
}

fn commands(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.strip_prefix("  kubectl -n storage set image ")).collect()
}

#[test]
fn it_gets_a_command_for_each_image_whichever_workload_is_named() {
    let expected = ["provisioner", "attacher", "resizer", "snapshotter"].map(|part| {
        let version = env!("CARGO_PKG_VERSION");
        format!("deployment/a-{part} {part}=REGISTRY/chandler-{part}:{version}")
    });
    for args in ["", "a-attacher", "deploy/a-snapshotter", "--merge=snapshotter"] {
        assert_eq!(commands(&check(&driver("a"), args).unwrap().text), expected, "{args}");
    }
}

#[test]
fn two_such_drivers_are_told_apart_by_their_sockets() {
    let both = driver("a") + &driver("b");
    assert!(check(&both, "").unwrap_err().to_string().contains("name one of these"));
    let text = check(&both, "b-resizer").unwrap().text;
    assert!(commands(&text).len() == 4 && !text.contains("deployment/a-"), "{text}");
}

#[test]
fn each_workload_needs_only_the_rights_of_its_own_part() {
    let roles =
        SAMPLE.split_once("\n---\n").unwrap().1.replace("watch, create]", "create, update]");
    let sound = roles + &deployment("a", "provisioner") + &deployment("a", "resizer");
    assert!(check(&sound, "").unwrap().passed);
    let text = check(&(sound + &deployment("a", "attacher")), "").unwrap().text;
    assert_eq!(
        text.matches("PROBLEM: it cannot patch volumeattachments/status").count(),
        1,
        "{text}"
    );
}

#[test]
fn what_the_new_image_would_not_run_is_reported() {
    let attacher = r#""name":"attacher""#;
    let with = |field: &str| driver("a").replace(attacher, &format!("{attacher},{field}"));
    assert!(check(&with(r#""command":["/csi-attacher"]"#), "").unwrap().passed);
    let text = check(&with(r#""command":["/bin/csi-attacher"]"#), "").unwrap().text;
    assert!(text.contains("PROBLEM: the image has no /bin/csi-attacher"), "{text}");
    let error = check(&with(r#""command":["/csi-attacher","--workers=1"]"#), "").unwrap_err();
    assert!(
        format!("{error:#}").contains("container attacher: unknown flag --workers"),
        "{error:#}"
    );
}

#[test]
fn a_workload_with_no_name_gets_no_command() {
    let error = check(&driver("a").replace("a-resizer", ""), "").unwrap_err().to_string();
    assert!(error.contains("of resizer has no metadata.name"), "{error}");
}

#[test]
fn an_image_that_is_swapped_already_gets_no_command() {
    let manifest = driver("a").replace("csi-attacher:v1", "chandler-attacher:0");
    let text = check(&manifest, "--report").unwrap().text;
    assert!(commands(&text).len() == 3 && text.contains("chandler-attacher already"), "{text}");
    assert_eq!(text.matches("Add to its arguments: --report --api-group=").count(), 4, "{text}");
}

#[test]
fn a_patch_is_written_only_for_a_workload_that_is_named() {
    let error = check(&driver("a"), "--patch=new").unwrap_err().to_string();
    assert!(error.contains("nothing to merge"), "{error}");
    let patched = containers_of(&driver("a"), "a-attacher --patch=new");
    assert_eq!(patched[0]["args"][0], "--controllers=attacher");
}
