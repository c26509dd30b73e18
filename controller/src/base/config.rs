//! What the command line decides. Each `Default` is the matching Go sidecar's default.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

/// One of the three parts that run by default. [`crate::Part`] has the snapshotter too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// Creates and deletes volumes, and tracks capacity.
    Provisioner,
    /// Publishes volumes to nodes.
    Attacher,
    /// Expands and modifies volumes.
    Resizer,
}

impl Part {
    /// Every part, in the order in which their Leases are taken.
    pub const ALL: [Self; 3] = [Self::Provisioner, Self::Attacher, Self::Resizer];

    /// The name that `--controllers` takes.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provisioner => "provisioner",
            Self::Attacher => "attacher",
            Self::Resizer => "resizer",
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Everything that the controller can be told.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The driver's Unix socket.
    pub csi_socket: PathBuf,
    /// The machine's hostname, which names this replica in Leases and events.
    pub hostname: String,
    /// The pod's namespace, where the journal lives.
    pub namespace: String,
    /// The parts to run, in the order of [`Part::ALL`].
    pub parts: Vec<Part>,
    /// The provisioner's settings.
    pub provisioner: ProvisionerConfig,
    /// The attacher's settings.
    pub attacher: AttacherConfig,
    /// The resizer's settings.
    pub resizer: ResizerConfig,
    /// Capacity tracking, which belongs to the provisioner.
    pub capacity: CapacityConfig,
    /// The feature gates.
    pub gates: Gates,
    /// Set in per-node mode.
    pub node_deployment: Option<NodeDeployment>,
    /// Whether the classes and PVs of the in-tree plugin that this driver replaces are left alone.
    pub ignore_in_tree_volumes: bool,
    /// Where other replicas reach this one's API, as `host:port`. The leader puts it on its Lease.
    pub api_address: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            csi_socket: "/run/csi/socket".into(),
            hostname: "localhost".to_owned(),
            namespace: "default".to_owned(),
            parts: Part::ALL.to_vec(),
            provisioner: ProvisionerConfig::default(),
            attacher: AttacherConfig::default(),
            resizer: ResizerConfig::default(),
            capacity: CapacityConfig::default(),
            gates: Gates::default(),
            node_deployment: None,
            ignore_in_tree_volumes: false,
            api_address: None,
        }
    }
}

impl Config {
    /// The settings that `part` has in common with the others.
    pub fn part(&self, part: Part) -> &PartConfig {
        match part {
            Part::Provisioner => &self.provisioner.common,
            Part::Attacher => &self.attacher.common,
            Part::Resizer => &self.resizer.common,
        }
    }

    /// The same, to change.
    pub fn part_mut(&mut self, part: Part) -> &mut PartConfig {
        match part {
            Part::Provisioner => &mut self.provisioner.common,
            Part::Attacher => &mut self.attacher.common,
            Part::Resizer => &mut self.resizer.common,
        }
    }
}

/// The settings that every part has.
#[derive(Clone, Debug, PartialEq)]
pub struct PartConfig {
    /// The deadline of one driver call.
    pub timeout: Duration,
    /// How many operations of one type may run at once.
    pub workers: NonZeroUsize,
    /// The gaps between attempts.
    pub retry: Retry,
    /// A fixed limit on requests to kube-apiserver. `None` bounds only the requests in flight.
    pub rate_limit: Option<RateLimit>,
    /// Set when the part runs only while it holds its Lease.
    pub election: Option<ElectionConfig>,
}

impl PartConfig {
    fn new(timeout_seconds: u64, workers: usize) -> Self {
        Self {
            timeout: Duration::from_secs(timeout_seconds),
            workers: NonZeroUsize::new(workers).unwrap_or(NonZeroUsize::MIN),
            retry: Retry::default(),
            rate_limit: None,
            election: None,
        }
    }
}

/// A back-off that doubles from `start` up to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    /// The gap after the first failure.
    pub start: Duration,
    /// The longest gap.
    pub max: Duration,
}

impl Retry {
    /// The gap after `failures` failures in a row, counted from 1.
    pub fn gap(self, failures: u32) -> Duration {
        let factor = 2u32.saturating_pow(failures.saturating_sub(1));
        self.start.saturating_mul(factor).min(self.max)
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self { start: Duration::from_secs(1), max: Duration::from_mins(5) }
    }
}

/// A token bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimit {
    /// Requests a second, above zero.
    pub qps: f64,
    /// How many requests may go at once after a pause.
    pub burst: u32,
}

/// How a part's Lease is held.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ElectionConfig {
    /// The Lease's namespace.
    pub namespace: String,
    /// How long others wait after the last renewal that they saw.
    pub lease_duration: Duration,
    /// How long the leader goes on without a renewal.
    pub renew_deadline: Duration,
    /// The gap between renewals.
    pub retry_period: Duration,
    /// Labels that the holder merges into the Lease.
    pub labels: BTreeMap<String, String>,
    /// Whether to free the Lease on exit.
    pub release_on_exit: bool,
}

impl Default for ElectionConfig {
    fn default() -> Self {
        Self {
            namespace: "default".to_owned(),
            lease_duration: Duration::from_secs(15),
            renew_deadline: Duration::from_secs(10),
            retry_period: Duration::from_secs(5),
            labels: BTreeMap::new(),
            release_on_exit: true,
        }
    }
}

/// The provisioner's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct ProvisionerConfig {
    /// What every part has.
    pub common: PartConfig,
    /// The file system of a class that names none.
    pub default_fstype: String,
    /// What volume names start with.
    pub volume_name_prefix: String,
    /// How many hex digits of the claim's UID a volume name takes; `None` takes the UID whole.
    pub volume_name_uuid_length: Option<usize>,
    /// Whether CreateVolume is told the names of the claim and the PV.
    pub extra_create_metadata: bool,
    /// Whether a selected node's topology is the only one offered.
    pub strict_topology: bool,
    /// Whether the cluster's topology is offered when neither a node nor the class limits it.
    pub immediate_topology: bool,
    /// Whether a PV whose only mode is ReadOnlyMany is marked read-only.
    pub controller_publish_readonly: bool,
    /// Whether a restore into another volume mode needs the snapshot's consent.
    pub prevent_volume_mode_conversion: bool,
    /// How many source finalizers may be removed at once.
    pub cloning_protection_threads: NonZeroUsize,
    /// The gap between sweeps for stale snapshot finalizers where snapshots cannot be watched.
    pub snapshot_sweep_interval: Option<Duration>,
}

impl Default for ProvisionerConfig {
    fn default() -> Self {
        Self {
            common: PartConfig::new(10, 100),
            default_fstype: String::new(),
            volume_name_prefix: "pvc".to_owned(),
            volume_name_uuid_length: None,
            extra_create_metadata: false,
            strict_topology: false,
            immediate_topology: true,
            controller_publish_readonly: false,
            prevent_volume_mode_conversion: true,
            cloning_protection_threads: NonZeroUsize::MIN,
            snapshot_sweep_interval: Some(Duration::from_mins(5)),
        }
    }
}

/// The attacher's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct AttacherConfig {
    /// What every part has.
    pub common: PartConfig,
    /// The file system of a PV that names none.
    pub default_fstype: String,
    /// The gap between passes over ListVolumes.
    pub reconcile_interval: Duration,
    /// The page size of ListVolumes; 0 leaves it to the driver.
    pub max_entries: i32,
}

impl Default for AttacherConfig {
    fn default() -> Self {
        Self {
            common: PartConfig::new(15, 10),
            default_fstype: String::new(),
            reconcile_interval: Duration::from_mins(1),
            max_entries: 0,
        }
    }
}

/// The resizer's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct ResizerConfig {
    /// What every part has.
    pub common: PartConfig,
    /// Whether an expansion refused as in use waits for the claim's pods to end.
    pub handle_volume_inuse_error: bool,
    /// Whether ControllerModifyVolume is told the names of the claim and the PV.
    pub extra_modify_metadata: bool,
}

impl Default for ResizerConfig {
    fn default() -> Self {
        Self {
            common: PartConfig::new(10, 10),
            handle_volume_inuse_error: true,
            extra_modify_metadata: false,
        }
    }
}

/// The snapshotter's settings, for [`crate::Controller::with_snapshotter`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SnapshotterConfig {
    /// What every part has.
    pub common: PartConfig,
    /// What the names of snapshots start with.
    pub name_prefix: String,
    /// How many hex digits of the VolumeSnapshot's UID a name takes; `None` takes the UID whole.
    pub name_uuid_length: Option<usize>,
    /// Whether group snapshots are served, where the driver and the cluster have them.
    pub groups: bool,
    /// What the names of group snapshots start with.
    pub group_name_prefix: String,
    /// As `name_uuid_length`, for group snapshots.
    pub group_name_uuid_length: Option<usize>,
    /// Whether a create is told the names of the snapshot and its content.
    pub extra_create_metadata: bool,
    /// The gap between questions about a snapshot that is not ready yet.
    pub poll_interval: Duration,
}

impl Default for SnapshotterConfig {
    fn default() -> Self {
        Self {
            common: PartConfig::new(60, 10),
            name_prefix: "snapshot".to_owned(),
            name_uuid_length: None,
            groups: true,
            group_name_prefix: "groupsnapshot".to_owned(),
            group_name_uuid_length: None,
            extra_create_metadata: false,
            poll_interval: Duration::from_secs(4),
        }
    }
}

/// How capacity is tracked.
#[derive(Clone, Debug, PartialEq)]
pub struct CapacityConfig {
    /// Set when native CSIStorageCapacity objects are published.
    pub publish: Option<PublishConfig>,
    /// The gap between polls of one class and segment.
    pub poll_interval: Duration,
    /// How many polls may run at once; `None` lets Chandler choose.
    pub threads: Option<NonZeroUsize>,
    /// Whether a pod's claims are admitted together or not at all.
    pub admission: bool,
    /// How the scheduler extender ranks nodes.
    pub scoring: Scoring,
}

impl Default for CapacityConfig {
    fn default() -> Self {
        Self {
            publish: None,
            poll_interval: Duration::from_mins(1),
            threads: None,
            admission: true,
            scoring: Scoring::Spread,
        }
    }
}

/// How native CSIStorageCapacity objects are published.
#[derive(Clone, Debug, PartialEq)]
pub struct PublishConfig {
    /// The objects' namespace.
    pub namespace: String,
    /// Who owns the objects, if anyone.
    pub owner: Option<OwnerChain>,
    /// Whether classes with Immediate binding are published too.
    pub immediate_binding: bool,
    /// A fixed limit on these requests.
    pub rate_limit: Option<RateLimit>,
}

/// Finds an owner by following controller references from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnerChain {
    /// The pod to start from.
    pub pod_name: String,
    /// How many references to follow; 0 is the pod itself.
    pub level: u32,
}

/// How the scheduler extender ranks the nodes that have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Prefers the nodes with the most room.
    Spread,
    /// Prefers the nodes with the least room.
    Pack,
}

/// The feature gates that change what the parts do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gates {
    /// `Topology`.
    pub topology: bool,
    /// `VolumeAttributesClass`. Unset, it is on wherever the cluster serves that kind.
    pub volume_attributes_class: Option<bool>,
    /// `MutableCSINodeAllocatableCount`: attach errors carry their gRPC code.
    pub attach_error_code: bool,
    /// `RecoverVolumeExpansionFailure`.
    pub recover_expansion_failure: bool,
    /// `AnnotateFsResize`.
    pub annotate_fs_resize: bool,
    /// `CrossNamespaceVolumeDataSource`.
    pub cross_namespace_sources: bool,
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            topology: true,
            volume_attributes_class: None,
            attach_error_code: true,
            recover_expansion_failure: true,
            annotate_fs_resize: true,
            cross_namespace_sources: false,
        }
    }
}

/// Per-node mode: one instance on each node, for that node's volumes only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeDeployment {
    /// The node that this instance runs on.
    pub node_name: String,
    /// Whether instances compete for claims with Immediate binding.
    pub immediate_binding: bool,
    /// The delays before an instance tries to take such a claim.
    pub delay: Retry,
}
