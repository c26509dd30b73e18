//! Asks the driver and the cluster what they can do.

use std::time::Duration;

use tracing::{info, warn};

use super::controller::Error;
use crate::base::config::{Config, SnapshotterConfig};
use crate::base::part::{self, Part};
use crate::cache::settings::{LocalNode, Settings};
use crate::clients::cluster::{Api, Resource};
use crate::clients::driver::{Driver, DriverMetrics, Transport};
use crate::parts::provisioner::find_owner;

const RETRY: Duration = Duration::from_millis(500);

/// Waits for both to be up.
pub async fn discover(
    config: Config,
    snapshotter: Option<&SnapshotterConfig>,
    transport: Transport,
    metrics: DriverMetrics,
    api: &Api,
) -> Result<(Settings, Driver), Error> {
    let timeout = part::configured(&config, snapshotter)
        .map(|(_, common)| common.timeout)
        .max()
        .unwrap_or(config.provisioner.common.timeout);
    let driver = Driver::connect(transport, timeout, metrics).await?;
    let node = match &config.node_deployment {
        // The snapshotter needs only the name, and the socket may not serve the Node service.
        Some(deployment) if config.parts.is_empty() => Some(LocalNode {
            name: deployment.node_name.as_str().into(),
            id: Default::default(),
            segment: Default::default(),
        }),
        Some(deployment) => {
            let info = driver.node_info(timeout).await.map_err(Error::NodeInfo)?;
            let segment = info
                .accessible_topology
                .into_iter()
                .flat_map(|topology| topology.segments)
                .collect();
            Some(LocalNode {
                name: deployment.node_name.as_str().into(),
                id: info.node_id.into(),
                segment,
            })
        }
        None => None,
    };
    let attributes_classes = attributes_classes(&config, api).await;
    let mut settings = Settings::new(
        config,
        driver.name().clone(),
        driver.capabilities(),
        attributes_classes,
        node,
    );
    if let Some(snapshotter) = snapshotter {
        settings.add_snapshotter(snapshotter.clone(), driver.snapshot_capabilities());
    }
    let parts = part::configured(&settings.config, snapshotter).map(|(part, _)| part);
    for part in parts.filter(|&part| !settings.runs(part)) {
        info!("the {part} stays off: the driver has no capability that it could use");
    }
    if settings.parts.is_empty() {
        return Err(Error::NothingToDo(settings.config.parts));
    }
    if settings.runs(Part::Attacher) && !settings.capabilities.publish {
        info!("the driver does not publish volumes, so attachments are only marked as attached");
    }
    if settings.in_tree.is_some() && settings.config.ignore_in_tree_volumes {
        warn!(
            "in-tree classes and PVs are left alone; remove --ignore-in-tree-volumes to serve them"
        );
    }
    if settings.runs(Part::Snapshotter) && settings.snapshotter.groups && !settings.takes_groups() {
        let why = match settings.node {
            Some(_) => "no group belongs to one node",
            None => "the driver has no GroupController service",
        };
        info!("group snapshots stay off: {why}");
    }
    if settings.runs(Part::Provisioner) {
        settings.capacity_owner = find_owner(&settings.config, api).await?;
    }
    Ok((settings, driver))
}

async fn attributes_classes(config: &Config, api: &Api) -> Option<Resource> {
    let gate = config.gates.volume_attributes_class;
    if gate == Some(false) {
        return None;
    }
    let mut has_warned = false;
    loop {
        match api.served(&[Resource::ATTRIBUTES_CLASSES, Resource::ATTRIBUTES_CLASSES_BETA]).await {
            Ok(None) if gate == Some(true) => {
                warn!(
                    "the feature gate VolumeAttributesClass has no effect: the cluster does not serve that kind"
                );
                return None;
            }
            Ok(version) => return version,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                warn!("waiting for kube-apiserver: {error}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}
