//! The command line of `test-driver`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use chandler_crds::quantity;

use super::{Capability, Config, DRIVER_NAME, Endpoint, NodeInfo, Pool, Registration, Segment};

/// A CSI driver for testing Chandler. Its volumes are folders and sparse files.
#[derive(Debug, clap::Parser)]
#[command(name = "test-driver")]
pub struct Flags {
    /// A JSON file with all settings, in place of the other flags.
    #[arg(long, conflicts_with = "dir")]
    config: Option<PathBuf>,
    /// Holds the state and the volumes. Processes that share it share a backend.
    #[arg(long, required_unless_present = "config")]
    dir: Option<PathBuf>,
    /// The driver's name.
    #[arg(long, default_value = DRIVER_NAME)]
    name: String,
    /// The socket to serve; by default INSTANCE.sock in the folder.
    #[arg(long)]
    csi_address: Option<PathBuf>,
    /// Names this process in the record of calls, and its socket control-INSTANCE.sock.
    #[arg(long, env = "HOSTNAME", default_value = "csi")]
    instance: String,
    /// A pool, as SIZE or SIZE@KEY=VALUE,... Repeat it for more.
    #[arg(long = "pool", value_parser = parse_pool)]
    pools: Vec<Pool>,
    /// Capabilities to switch off.
    #[arg(long, value_delimiter = ',')]
    disable: Vec<Capability>,
    /// Leave the last step of an expansion to the kubelet.
    #[arg(long)]
    node_expansion: bool,
    /// Serve the Node calls for this node.
    #[arg(long)]
    node_id: Option<String>,
    /// The node's topology, as KEY=VALUE,...
    #[arg(long, requires = "node_id", value_parser = parse_segment)]
    segment: Option<Segment>,
    /// Register with a kubelet through this, its plugins_registry folder.
    #[arg(long, requires_all = ["node_id", "kubelet_csi_address"])]
    registration_dir: Option<PathBuf>,
    /// The CSI socket's path as the kubelet sees it.
    #[arg(long, requires = "registration_dir")]
    kubelet_csi_address: Option<String>,
}

impl Flags {
    /// The settings that the flags describe.
    pub fn into_config(self) -> Result<Config> {
        if let Some(path) = &self.config {
            let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
            return read().with_context(|| format!("read {}", path.display()));
        }
        let node =
            self.node_id.map(|id| NodeInfo { id, segment: self.segment.unwrap_or_default() });
        let registration = self.registration_dir.zip(self.kubelet_csi_address);
        let mut config = Config {
            name: self.name,
            control: format!("control-{}", self.instance),
            endpoints: vec![Endpoint { name: self.instance, socket: self.csi_address, node }],
            pools: self.pools,
            node_expansion: self.node_expansion,
            registration: registration.map(|(dir, csi_socket)| Registration { dir, csi_socket }),
            ..Config::new(self.dir.context("--dir is required")?)
        };
        if self.node_expansion {
            config.disabled.remove(&Capability::NodeExpand);
        }
        Ok(config.without(self.disable))
    }
}

fn parse_pool(text: &str) -> Result<Pool> {
    let (size, segment) = text.split_once('@').unwrap_or((text, ""));
    Ok(Pool::new(parse_segment(segment)?, quantity::parse(size)?))
}

fn parse_segment(text: &str) -> Result<Segment> {
    text.split_terminator(',')
        .map(|pair| {
            let (key, value) = pair.split_once('=').context("expected KEY=VALUE")?;
            Ok((key.to_owned(), value.to_owned()))
        })
        .collect()
}
