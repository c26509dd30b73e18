//! What a test driver is set up with.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// The driver's name, unless [`Config::name`] is changed.
pub const DRIVER_NAME: &str = "test.csi.chandler.dev";
/// The topology key that [`zone`] uses.
pub const ZONE_KEY: &str = "topology.test.csi.chandler.dev/zone";
/// The class parameter that chooses among [named](Pool::named) pools.
pub const POOL_PARAMETER: &str = "pool";
/// One gibibyte.
pub const GIB: i64 = 1 << 30;

/// A topology segment. The empty one is reachable from everywhere.
pub type Segment = BTreeMap<String, String>;

/// The segment of one zone.
pub fn zone(name: &str) -> Segment {
    [(ZONE_KEY.to_owned(), name.to_owned())].into()
}

/// Something that a driver may lack. A call that needs a disabled one is refused.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
pub enum Capability {
    /// The whole Controller service.
    Controller,
    /// Accessibility constraints.
    Topology,
    /// Creating and deleting volumes.
    CreateDelete,
    /// Attaching and detaching.
    Publish,
    /// Attaching read-only.
    PublishReadonly,
    /// Listing volumes with their published nodes.
    ListVolumes,
    /// Reporting capacity.
    Capacity,
    /// Taking, deleting and restoring snapshots.
    Snapshot,
    /// Looking snapshots up.
    ListSnapshots,
    /// The GroupController service.
    GroupSnapshot,
    /// Cloning volumes.
    Clone,
    /// Expansion by the controller.
    Expand,
    /// Expansion on the node.
    NodeExpand,
    /// Mutable parameters.
    Modify,
    /// The two finer single-node access modes.
    SingleNodeMultiWriter,
}

/// A finite amount of storage in one segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    /// What a class's [`POOL_PARAMETER`] must be; empty for classes that have none.
    pub name: String,
    /// Where its volumes can be reached.
    pub segment: Segment,
    /// Its size.
    pub bytes: i64,
    /// The sizes of its disks, if a volume must fit on one. The roomiest is reported and used.
    #[serde(default)]
    pub disks: Vec<i64>,
}

impl Pool {
    /// The default pool of a segment.
    pub fn new(segment: Segment, bytes: i64) -> Self {
        Self { name: String::new(), segment, bytes, disks: Vec::new() }
    }

    /// The same, made of separate disks, as with several LVM drivers. It is reported with no lag.
    pub fn of_disks(segment: Segment, disks: &[i64]) -> Self {
        Self { disks: disks.to_vec(), ..Self::new(segment, disks.iter().sum()) }
    }

    /// Reserves the pool for classes that name it.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }
}

/// How the driver chooses a new volume's ID. A create that arrives at an ID in use gets that volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeIds {
    /// `vol-` and the volume's serial number.
    Numbered,
    /// From the claim's name, as with a folder for each claim. Needs `--extra-create-metadata`.
    FromClaimName,
    /// The same, in a form that does not show the name.
    FromEncodedClaimName,
    /// The same for every volume, which is a bug in a driver.
    Fixed,
}

/// One CSI socket: what a single replica of a driver would serve.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// Recorded with each call.
    pub name: String,
    /// Where it listens, if not at `<dir>/<name>.sock`.
    pub socket: Option<PathBuf>,
    /// The node that it runs on, if it serves one.
    pub node: Option<NodeInfo>,
}

/// The answer to `NodeGetInfo`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The driver's name for the node.
    pub id: String,
    /// Where the node is.
    pub segment: Segment,
}

impl Endpoint {
    /// A controller's socket.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), socket: None, node: None }
    }

    /// A socket on a node, named after the node's ID.
    pub fn on_node(id: &str, segment: Segment) -> Self {
        Self { node: Some(NodeInfo { id: id.to_owned(), segment }), ..Self::new(id) }
    }
}

/// How the driver makes itself known to a kubelet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    /// The kubelet's `plugins_registry` folder.
    pub dir: PathBuf,
    /// The CSI socket's path as the kubelet sees it.
    pub csi_socket: String,
}

/// The settings of one driver process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The answer to `GetPluginInfo`.
    pub name: String,
    /// Holds the state, the volumes and the sockets. Processes that share it share a backend.
    pub dir: PathBuf,
    /// The control socket is `<dir>/<control>.sock`.
    pub control: String,
    /// The CSI sockets.
    pub endpoints: Vec<Endpoint>,
    /// Pools to add at start. One that exists keeps its size.
    pub pools: Vec<Pool>,
    /// What the driver cannot do.
    pub disabled: BTreeSet<Capability>,
    /// How volumes get their IDs.
    pub volume_ids: VolumeIds,
    /// The handle that a volume is reported under, with `{id}` and `{zone}` filled in. Calls find a
    /// numbered volume by any handle that has its ID in it.
    pub handle: String,
    /// More `volume_context`, filled in likewise.
    pub volume_context: BTreeMap<String, String>,
    /// Whether an expansion leaves a step for the kubelet.
    pub node_expansion: bool,
    /// Whether an attached volume refuses to grow.
    pub offline_expansion: bool,
    /// Whether Controller calls are served one at a time, in order of arrival.
    pub serial: bool,
    /// The largest volume, both reported and enforced.
    pub maximum_volume_size: Option<i64>,
    /// How long a change takes to show in `GetCapacity`.
    pub report_lag: Duration,
    /// The most entries in a page of `ListVolumes`, whatever the caller asks for.
    pub page_size: Option<usize>,
    /// Whether each volume is a folder or sparse file. Benchmarks turn it off.
    pub files: bool,
    /// Whether calls are recorded. Benchmarks turn it off.
    pub record: bool,
    /// Set to register with a kubelet.
    pub registration: Option<Registration>,
}

impl Config {
    /// A typical block storage controller with one endpoint, `csi`, and no pools yet.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            name: DRIVER_NAME.to_owned(),
            dir: dir.into(),
            control: "control".to_owned(),
            endpoints: vec![Endpoint::new("csi")],
            pools: Vec::new(),
            disabled: [Capability::NodeExpand, Capability::SingleNodeMultiWriter].into(),
            volume_ids: VolumeIds::Numbered,
            handle: "{id}".to_owned(),
            volume_context: BTreeMap::new(),
            node_expansion: false,
            offline_expansion: false,
            serial: false,
            maximum_volume_size: None,
            report_lag: Duration::ZERO,
            page_size: None,
            files: true,
            record: true,
            registration: None,
        }
    }

    /// Switches capabilities off.
    pub fn without(mut self, capabilities: impl IntoIterator<Item = Capability>) -> Self {
        self.disabled.extend(capabilities);
        self
    }

    /// The path of the socket with this name.
    pub fn socket(&self, name: &str) -> PathBuf {
        let endpoint = self.endpoints.iter().find(|endpoint| endpoint.name == name);
        endpoint
            .and_then(|endpoint| endpoint.socket.clone())
            .unwrap_or_else(|| self.dir.join(format!("{name}.sock")))
    }

    /// The folder or file that holds a volume's data.
    pub fn volume_path(&self, id: &str) -> PathBuf {
        self.dir.join("volumes").join(id)
    }

    /// The same for a snapshot.
    pub fn snapshot_path(&self, id: &str) -> PathBuf {
        self.dir.join("snapshots").join(id)
    }

    pub(super) fn has(&self, capability: Capability) -> bool {
        !self.disabled.contains(&capability)
    }
}
