//! Each play, under each setting of the flags and the driver that bears on it.

use chandler_e2e::driver::Config;
use chandler_e2e::in_tree::{AZURE_DISK, AZURE_FILE, CINDER, EBS, GCE, PORTWORX, VSPHERE};
use chandler_e2e::prelude::Sidecar::{Attacher, Provisioner, Resizer, Snapshotter};
use chandler_e2e::prelude::*;

use super::stage::Scenario;
use super::{in_tree, provisioning, snapshots, volumes};

macro_rules! scenario {
    ($name:literal, $play:path $(, $field:ident: $value:expr)*) => {
        Scenario {
            $($field: $value,)*
            ..Scenario { name: $name, flags: &[], plugin: None, driver: |_| {}, play: |s| Box::pin($play(s)) }
        }
    };
}

const EVERY_OPTION: &[(Sidecar, &str)] = &[
    (Provisioner, "--extra-create-metadata"),
    (Provisioner, "--controller-publish-readonly"),
    (Provisioner, "--volume-name-prefix=disk"),
    (Provisioner, "--volume-name-uuid-length=12"),
    (Provisioner, "--default-fstype=btrfs"),
    (Attacher, "--default-fstype=btrfs"),
    (Resizer, "--extra-modify-metadata"),
];
const SNAPSHOTS: &[(Sidecar, &str)] =
    &[(Snapshotter, "--feature-gates=CSIVolumeGroupSnapshot=true")];
const SNAPSHOT_OPTIONS: &[(Sidecar, &str)] = &[
    SNAPSHOTS[0],
    (Snapshotter, "--extra-create-metadata"),
    (Snapshotter, "--snapshot-name-prefix=snap"),
    (Snapshotter, "--snapshot-name-uuid-length=6"),
    (Snapshotter, "--groupsnapshot-name-prefix=set"),
    (Snapshotter, "--groupsnapshot-name-uuid-length=5"),
];
const RECONCILE: &[(Sidecar, &str)] = &[(Attacher, "--reconcile-sync=1s")];
const STRICT: &[(Sidecar, &str)] = &[(Provisioner, "--strict-topology")];
const NOT_IMMEDIATE: &[(Sidecar, &str)] = &[(Provisioner, "--immediate-topology=false")];
const CROSS_NAMESPACE: &[(Sidecar, &str)] =
    &[(Provisioner, "--feature-gates=CrossNamespaceVolumeDataSource=true")];
const NO_RECOVERY: &[(Sidecar, &str)] =
    &[(Resizer, "--feature-gates=RecoverVolumeExpansionFailure=false")];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!("parameters", provisioning::parameters),
        scenario!("parameters-with-options", provisioning::parameters, flags: EVERY_OPTION),
        scenario!("modes", provisioning::modes),
        scenario!("modes-with-options", provisioning::modes, flags: EVERY_OPTION, driver: finer_modes),
        scenario!("secrets", provisioning::secrets),
        scenario!("sources", provisioning::sources),
        scenario!("sources-across-namespaces", provisioning::foreign_sources, flags: CROSS_NAMESPACE),
        scenario!("refusals", provisioning::refusals),
        scenario!("topology", provisioning::topology),
        scenario!("topology-strict", provisioning::topology, flags: STRICT),
        scenario!("topology-not-immediate", provisioning::topology, flags: NOT_IMMEDIATE),
        scenario!("topology-unsupported", provisioning::parameters, driver: no_topology),
        scenario!("attach", volumes::attach),
        scenario!("attach-with-options", volumes::attach, flags: EVERY_OPTION, driver: no_readonly),
        scenario!("attach-trivially", volumes::attach, driver: no_publish),
        scenario!("expand", volumes::expand),
        scenario!("expand-with-node-step", volumes::expand, driver: node_step),
        scenario!("expand-on-node-only", volumes::expand, driver: node_only),
        scenario!("expand-without-recovery", volumes::expand, flags: NO_RECOVERY, driver: node_step),
        scenario!("expand-after-failure", volumes::recover_expansion),
        scenario!("modify", volumes::modify),
        scenario!("modify-with-options", volumes::modify, flags: EVERY_OPTION),
        scenario!("in-tree-ebs", in_tree::ebs, plugin: Some(&EBS), flags: RECONCILE),
        scenario!("in-tree-azure-disk", in_tree::azure_disk, plugin: Some(&AZURE_DISK), flags: RECONCILE),
        scenario!("in-tree-azure-file", in_tree::azure_file, plugin: Some(&AZURE_FILE), flags: RECONCILE),
        scenario!("in-tree-cinder", in_tree::cinder, plugin: Some(&CINDER), flags: RECONCILE),
        scenario!("in-tree-gce", in_tree::gce, plugin: Some(&GCE), flags: RECONCILE),
        scenario!("in-tree-portworx", in_tree::portworx, plugin: Some(&PORTWORX), flags: RECONCILE),
        scenario!("in-tree-vsphere", in_tree::vsphere, plugin: Some(&VSPHERE), flags: RECONCILE),
        scenario!("snapshots", snapshots::single, flags: SNAPSHOTS),
        scenario!("snapshots-with-options", snapshots::single, flags: SNAPSHOT_OPTIONS, driver: no_list),
        scenario!("snapshots-of-groups", snapshots::group, flags: SNAPSHOTS),
        scenario!("snapshots-of-groups-with-options", snapshots::group, flags: SNAPSHOT_OPTIONS),
    ]
}

fn finer_modes(config: &mut Config) {
    config.disabled.remove(&Capability::SingleNodeMultiWriter);
}

fn no_topology(config: &mut Config) {
    config.disabled.insert(Capability::Topology);
    config.pools = vec![Pool::new([].into(), 100 * GIB)];
}

fn no_readonly(config: &mut Config) {
    config.disabled.insert(Capability::PublishReadonly);
}

fn no_publish(config: &mut Config) {
    config.disabled.extend([Capability::Publish, Capability::ListVolumes]);
}

fn no_list(config: &mut Config) {
    config.disabled.insert(Capability::ListSnapshots);
}

fn node_step(config: &mut Config) {
    config.node_expansion = true;
}

fn node_only(config: &mut Config) {
    config.disabled.remove(&Capability::NodeExpand);
    config.disabled.insert(Capability::Expand);
}
