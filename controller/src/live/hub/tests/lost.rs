//! The pools of per-node drivers that have lost their node.

use std::time::Duration;

use chandler_crds::StoragePool;
use serde_json::json;

use super::super::cluster::{Node, Volume};
use super::*;

/// A Bound PV on a node, signed by the provisioner `signer`.
fn volume(name: &str, node: &str, signer: &str) -> Value {
    let on_node = json!({"key": "node", "operator": "In", "values": [node]});
    json!({
        "metadata": {"name": name},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": "ns", "name": name, "uid": name},
            "csi": {
                "driver": DRIVER,
                "volumeAttributes": {"storage.kubernetes.io/csiProvisionerIdentity": format!("17-4-{signer}")},
            },
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
        "status": {"phase": "Bound"},
    })
}

fn local(name: &str, node: &str) -> Value {
    volume(name, node, &format!("{DRIVER}-{node}"))
}

fn node(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"node": name}}})
}

/// The nodes of the lost pools after a sweep.
fn lost(server: &mut Server) -> Vec<Value> {
    server.merger.sweep(Instant::now());
    server.rows::<StoragePool>().iter().map(|row| row["spec"]["labels"]["node"].clone()).collect()
}

#[test]
fn a_site_is_lost_only_while_it_has_per_node_volumes_and_is_known_to_have_no_node() {
    let mut server = Server::new();
    server.list::<Volume>([local("a", "n0"), local("b", "n1"), volume("central", "n2", DRIVER)]);
    assert!(lost(&mut server).is_empty(), "the nodes are yet to be read");
    server.list::<Node>([node("n1")]);
    assert_eq!(lost(&mut server), ["n0"]);
    server.list::<Node>([node("n0")]);
    assert_eq!(lost(&mut server), ["n1"]);
    server.merger.observe::<Node>(Event::Denied);
    assert!(lost(&mut server).is_empty());
    server.list::<Node>([]);
    assert_eq!(lost(&mut server).len(), 2);
    server.list::<Volume>([local("a", "n0")]);
    assert_eq!(lost(&mut server), ["n0"]);
}

#[test]
fn every_bound_claim_is_warned_after_the_delay_ten_a_second_and_then_again() {
    let (mut server, start) = (Server::new(), Instant::now());
    let mut released = local("released", "n0");
    released["status"]["phase"] = json!("Released");
    server.list::<Volume>((0..25).map(|n| local(&format!("v{n}"), "n0")).chain([released]));
    server.list::<Node>([]);
    let mut warned_at = |second, driver: &str| {
        server.merger.sweep(start + Duration::from_secs(second));
        let Merger { lost, cluster, .. } = &mut server.merger;
        // Two instances are greeted in each second.
        [0, 1].map(|_| lost.take_warnings(cluster, &driver.into()).len()).iter().sum::<usize>()
    };
    assert_eq!([0, 119].map(|second| warned_at(second, DRIVER)), [0, 0]);
    assert_eq!(warned_at(120, "other.example.com"), 0);
    assert_eq!([121, 122, 123, 124].map(|second| warned_at(second, DRIVER)), [10, 10, 5, 0]);
    assert_eq!([1919, 1920].map(|second| warned_at(second, DRIVER)), [0, 10]);
}
