//! What is fixed once the driver and the cluster have been asked.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use smol_str::SmolStr;

use super::ContentKind;
use super::topology::Segment;
use crate::base::config::{Config, PartConfig, SnapshotterConfig};
use crate::base::in_tree::InTreePlugin;
use crate::base::part::Part;
use crate::clients::cluster::{GroupVersion, Resource, Uid};
use crate::clients::driver::{Capabilities, SnapshotCapabilities};

/// Half of the hour for which kube-apiserver keeps an event by default.
pub const DEFAULT_EVENT_REFRESH: Duration = Duration::from_secs(30 * 60);

/// The configuration, joined with what start-up found out.
#[derive(Debug)]
pub struct Settings {
    pub config: Config,
    pub snapshotter: SnapshotterConfig,
    /// The driver's name.
    pub driver: SmolStr,
    pub capabilities: Capabilities,
    pub snapshot_capabilities: SnapshotCapabilities,
    /// The configured parts that this driver can use.
    pub parts: Vec<Part>,
    /// The cluster's version of VolumeAttributesClass; `None` while the feature is off.
    pub attributes_classes: Option<Resource>,
    /// The one thing that may change later on.
    pub group_version: Arc<GroupVersion>,
    /// Set in per-node mode.
    pub node: Option<LocalNode>,
    /// The in-tree plugin that Kubernetes migrates to this driver, if there is one.
    pub in_tree: Option<InTreePlugin>,
    /// The finalizer that the attacher puts on attachments and volumes.
    pub attacher_finalizer: String,
    /// Marks the volumes that this run of the process provisions.
    pub identity: String,
    /// The owner of the native capacity objects.
    pub capacity_owner: Option<OwnerReference>,
    pub started: k8s_openapi::jiff::Timestamp,
    /// How often a warning event is written again while its reason holds.
    pub event_refresh: Duration,
    /// The deadline of ControllerExpandVolume.
    pub resize_timeout: Duration,
    /// The deadline of ControllerModifyVolume.
    pub modify_timeout: Duration,
    /// How many pools may have metrics of their own.
    pub pool_metrics: u16,
}

/// The node that a per-node instance serves.
#[derive(Clone, Debug)]
pub struct LocalNode {
    pub name: SmolStr,
    /// The driver's ID for it.
    pub id: SmolStr,
    pub segment: Segment,
}

impl Settings {
    pub fn new(
        config: Config,
        driver: SmolStr,
        capabilities: Capabilities,
        attributes_classes: Option<Resource>,
        node: Option<LocalNode>,
    ) -> Self {
        let resizes =
            capabilities.controller_expand || capabilities.node_expand || capabilities.modify;
        let usable = |part: &Part| match part {
            Part::Provisioner => capabilities.create_delete,
            Part::Attacher => true,
            Part::Resizer => resizes,
            Part::Snapshotter => capabilities.snapshot,
        };
        let started = crate::base::clock::now();
        let node_suffix = node.as_ref().map(|node| format!("-{}", node.name)).unwrap_or_default();
        Self {
            parts: config.parts.iter().copied().map(Part::from).filter(usable).collect(),
            snapshotter: SnapshotterConfig::default(),
            snapshot_capabilities: SnapshotCapabilities::default(),
            group_version: Arc::default(),
            in_tree: InTreePlugin::migrated_to(&driver),
            attacher_finalizer: format!(
                "external-attacher/{}",
                crate::clients::election::sanitize_name(&driver)
            ),
            identity: format!(
                "{}-{}-{driver}{node_suffix}",
                started.as_millisecond(),
                fastrand::u16(..10_000)
            ),
            capacity_owner: None,
            started,
            event_refresh: DEFAULT_EVENT_REFRESH,
            resize_timeout: config.resizer.common.timeout,
            modify_timeout: config.resizer.common.timeout,
            pool_metrics: 0,
            config,
            driver,
            capabilities,
            attributes_classes,
            node,
        }
    }

    /// Has the snapshotter run too, if the driver takes snapshots.
    pub fn add_snapshotter(&mut self, config: SnapshotterConfig, driver: SnapshotCapabilities) {
        (self.snapshotter, self.snapshot_capabilities) = (config, driver);
        self.parts.extend(self.capabilities.snapshot.then_some(Part::Snapshotter));
    }

    /// The settings that `part` has in common with the others.
    pub fn part(&self, part: Part) -> &PartConfig {
        part.in_config().map_or(&self.snapshotter.common, |part| self.config.part(part))
    }

    /// Whether the flags and the driver allow group snapshots. No group is labelled with a node.
    pub fn takes_groups(&self) -> bool {
        self.snapshotter.groups && self.snapshot_capabilities.groups && self.node.is_none()
    }

    pub fn runs(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// Whether the cluster has VolumeAttributesClasses, and the driver can apply them.
    pub fn uses_attributes_classes(&self) -> bool {
        self.attributes_classes.is_some() && self.capabilities.modify
    }

    /// Whether requests carry topology and PVs get node affinity.
    pub fn uses_topology(&self) -> bool {
        self.capabilities.topology && self.config.gates.topology
    }

    /// The name of a claim's volume, both in the backend and as a PV.
    pub fn volume_name(&self, claim: &Uid) -> SmolStr {
        let config = &self.config.provisioner;
        generated_name(&config.volume_name_prefix, config.volume_name_uuid_length, claim)
    }

    /// The name under which the backend keeps the snapshot of this VolumeSnapshot or group.
    pub fn snapshot_name(&self, kind: ContentKind, owner: &Uid) -> SmolStr {
        let config = &self.snapshotter;
        match kind {
            ContentKind::Single => {
                generated_name(&config.name_prefix, config.name_uuid_length, owner)
            }
            ContentKind::Group => {
                generated_name(&config.group_name_prefix, config.group_name_uuid_length, owner)
            }
        }
    }

    /// Whether the flags and the driver allow admission. The CSIDriver has the last word.
    pub fn admits_pods(&self) -> bool {
        self.runs(Part::Provisioner) && self.config.capacity.admission && self.capabilities.capacity
    }
}

fn generated_name(prefix: &str, uuid_length: Option<usize>, uid: &Uid) -> SmolStr {
    match uuid_length {
        None => smol_str::format_smolstr!("{prefix}-{uid}"),
        Some(length) => {
            let digits: String =
                uid.to_string().chars().filter(|&c| c != '-').take(length).collect();
            smol_str::format_smolstr!("{prefix}-{digits}")
        }
    }
}
