//! Asks the driver and the cluster what they can do.

use std::time::Duration;

use tracing::{info, warn};

use super::controller::Error;
use crate::base::config::{Config, Part};
use crate::cache::settings::{LocalNode, Settings};
use crate::clients::cluster::{Api, Resource};
use crate::clients::driver::{Driver, DriverMetrics, Transport};
use crate::parts::provisioner::find_owner;

const RETRY: Duration = Duration::from_millis(500);

/// Waits for both to be up.
pub async fn discover(
    config: Config,
    transport: Transport,
    metrics: DriverMetrics,
    api: &Api,
) -> Result<(Settings, Driver), Error> {
    let timeout = config
        .parts
        .iter()
        .map(|&part| config.part(part).timeout)
        .max()
        .unwrap_or(config.provisioner.common.timeout);
    let driver = Driver::connect(transport, timeout, metrics).await?;
    let node = match &config.node_deployment {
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
    for part in settings.config.parts.iter().filter(|&&part| !settings.runs(part)) {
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
