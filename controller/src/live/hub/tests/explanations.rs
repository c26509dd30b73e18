use chandler_crds::{Provision, Reason};
use serde_json::json;

use super::super::cluster::{
    Claim, ClaimWarning, Class, CsiDriver, CsiNode, NativeCapacity, Pod, Volume,
};
use super::*;
use crate::live::tests::{drain, leading};
use crate::testing::{claim, claim_id, class, merged, volume};

/// A cluster in which the driver is installed, and has one claim.
#[derive(Clone)]
struct World {
    claim: Value,
    classes: Vec<Value>,
    drivers: Vec<Value>,
    volumes: Vec<Value>,
    pods: Vec<Value>,
    capacities: Vec<Value>,
    warnings: Vec<Value>,
    /// The node of each instance that reports.
    instances: Vec<Option<&'static str>>,
}

impl World {
    fn reason(self) -> Reason {
        let mut server = Server::new();
        for node in self.instances {
            drain(&leading(node, 1)).iter().for_each(|report| server.take("p", report).unwrap());
        }
        server.list::<Claim>([self.claim]);
        server.list::<Class>(self.classes);
        server.list::<CsiDriver>(self.drivers);
        server.list::<CsiNode>([]);
        server.list::<Volume>(self.volumes);
        server.list::<Pod>(self.pods);
        server.list::<NativeCapacity>(self.capacities);
        server.list::<ClaimWarning>(self.warnings);
        serde_json::from_value(server.rows::<Provision>()[0]["status"]["reason"].clone()).unwrap()
    }
}

#[test]
fn each_obstacle_gives_its_reason() {
    let driver = |has_capacity| {
        vec![json!({"metadata": {"name": DRIVER}, "spec": {"storageCapacity": has_capacity}})]
    };
    let spec = |spec| claim(json!({ "spec": spec }));
    let selected =
        claim(json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "a"}}}));
    let free = |spec| vec![volume(json!({"spec": spec, "status": {"phase": "Available"}}))];
    let unreserved = |key: &str, value: Value| free(json!({"claimRef": null, key: value}));
    let pod = |node: Option<&str>| {
        let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data-web-0"}}]);
        vec![
            json!({"metadata": {"namespace": "ns", "name": "web"}, "spec": {"nodeName": node, "volumes": volumes}}),
        ]
    };
    let room = |size: &str| {
        vec![
            json!({"metadata": {"name": "c"}, "storageClassName": "fast", "nodeTopology": {}, "capacity": size}),
        ]
    };
    let warning = |change| {
        vec![merged(
            json!({"metadata": {"namespace": "ns", "name": "e"}, "involvedObject": claim_id()}),
            change,
        )]
    };
    let default_class = class(
        json!({"metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}}),
    );

    let now = World {
        claim: claim(json!({})),
        classes: vec![class(json!({}))],
        drivers: driver(false),
        volumes: Vec::new(),
        pods: Vec::new(),
        capacities: Vec::new(),
        warnings: Vec::new(),
        instances: Vec::new(),
    };
    let late = World {
        classes: vec![class(json!({"volumeBindingMode": "WaitForFirstConsumer"}))],
        pods: pod(None),
        ..now.clone()
    };
    let manual = World {
        classes: vec![class(json!({"provisioner": "kubernetes.io/no-provisioner"}))],
        ..now.clone()
    };
    let classless = World { claim: spec(json!({"storageClassName": null})), ..now.clone() };
    let full = World { capacities: room("1Mi"), ..late.clone() };
    let cases = [
        (now.clone(), Reason::NotServed),
        (World { classes: Vec::new(), ..now.clone() }, Reason::ClassMissing),
        (classless.clone(), Reason::NoClass),
        (World { classes: vec![default_class], ..classless }, Reason::NotHandedOver),
        (
            World { claim: spec(json!({"storageClassName": ""})), ..now.clone() },
            Reason::NoMatchingVolume,
        ),
        (
            World { claim: spec(json!({"volumeName": "absent"})), ..now.clone() },
            Reason::NoMatchingVolume,
        ),
        (World { volumes: free(json!({})), ..now.clone() }, Reason::AwaitingBinder),
        (
            World { volumes: unreserved("volumeMode", json!("Filesystem")), ..manual.clone() },
            Reason::AwaitingBinder,
        ),
        (
            World { volumes: unreserved("volumeMode", json!("Block")), ..manual.clone() },
            Reason::NoMatchingVolume,
        ),
        (
            World { volumes: unreserved("capacity", json!({"storage": "1Mi"})), ..manual },
            Reason::NoMatchingVolume,
        ),
        (World { drivers: Vec::new(), ..now.clone() }, Reason::DriverNotInstalled),
        (
            World {
                classes: vec![class(json!({"provisioner": "example.com/path"}))],
                ..now.clone()
            },
            Reason::NotServed,
        ),
        (World { warnings: warning(json!({})), ..now.clone() }, Reason::ProvisionerError),
        (
            World {
                warnings: warning(json!({"involvedObject": {"uid": "earlier"}})),
                ..now.clone()
            },
            Reason::NotServed,
        ),
        (
            World { warnings: warning(json!({"metadata": {"namespace": "other"}})), ..now.clone() },
            Reason::NotServed,
        ),
        (
            World {
                warnings: warning(json!({"source": {"component": "persistentvolume-controller"}})),
                ..now.clone()
            },
            Reason::NotServed,
        ),
        (
            World {
                claim: spec(
                    json!({"dataSourceRef": {"apiGroup": "x.io", "kind": "Seed", "name": "s"}}),
                ),
                ..now.clone()
            },
            Reason::AwaitingPopulator,
        ),
        (World { pods: Vec::new(), ..late.clone() }, Reason::NoPod),
        (World { pods: pod(Some("a")), ..late.clone() }, Reason::PodBypassesScheduler),
        (World { capacities: room("1Gi"), ..late.clone() }, Reason::AwaitingScheduler),
        (World { drivers: driver(true), ..late.clone() }, Reason::CapacityUnknown),
        (full.clone(), Reason::NoCapacity),
        (
            World { volumes: unreserved("volumeMode", json!("Filesystem")), ..full },
            Reason::AwaitingScheduler,
        ),
        (World { instances: vec![None], ..now.clone() }, Reason::AwaitingReport),
        (World { instances: vec![Some("a")], ..now }, Reason::AwaitingNode),
        (
            World { claim: selected.clone(), instances: vec![Some("a")], ..late.clone() },
            Reason::AwaitingReport,
        ),
        (World { claim: selected, instances: vec![Some("b")], ..late }, Reason::NotServed),
    ];
    for (index, (world, reason)) in cases.into_iter().enumerate() {
        assert_eq!(world.reason(), reason, "case {index}");
    }
}
