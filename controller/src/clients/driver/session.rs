//! Makes a connection and learns who is at its other end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::text::sanitize;
use chandler_csi as csi;
use csi::{ControllerRpc, NodeRpc, PluginService};
use futures::future::BoxFuture;
use prost::Message;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::transport::{Link, Transport};
use super::{Capabilities, ConnectError, DriverError, DriverMetrics, SnapshotCapabilities};
use crate::base::config::Retry;

/// A socket costs nothing to dial, and a restarted driver should not be kept waiting. The
/// longest gap is far below a lease duration, after which a leader with no driver yields.
pub const REDIAL: Retry = Retry { start: Duration::from_millis(25), max: Duration::from_secs(1) };
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
/// The label of calls made before GetPluginInfo has answered.
const UNKNOWN_DRIVER: SmolStr = SmolStr::new_static("unknown-driver");

/// Calls over one connection.
#[derive(Clone)]
pub struct Caller {
    link: Arc<dyn Link>,
    metrics: DriverMetrics,
    pub name: SmolStr,
    /// Whether the metrics count its calls as being about in-tree volumes.
    pub is_migrated: bool,
}

impl Caller {
    pub async fn call<R: Message + Default>(
        &self,
        method: &'static str,
        request: &impl Message,
        secrets: &[&str],
        timeout: Duration,
    ) -> Result<R, DriverError> {
        let started = Instant::now();
        let late = || Status::deadline_exceeded("context deadline exceeded");
        let call = self.link.call(method, request.encode_to_vec().into(), timeout);
        let reply = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(bytes)) => R::decode(bytes)
                .map_err(|error| Status::unavailable(format!("unreadable reply: {error}"))),
            // Servers cancel the call or reset the stream at the deadline that we sent them.
            Ok(Err(status))
                if matches!(status.code(), Code::Cancelled | Code::Unavailable)
                    && started.elapsed() >= timeout =>
            {
                Err(late())
            }
            Ok(Err(status)) => Err(status),
            Err(_) => Err(late()),
        };
        let code = reply.as_ref().map_or_else(Status::code, |_| Code::Ok);
        self.metrics.observe(&self.name, method, self.is_migrated, code, started.elapsed());
        tracing::debug!(method, ?code, took = ?started.elapsed(), "called the driver");
        reply.map_err(|status| DriverError::new(&status, secrets))
    }
}

/// A connection to a driver that is ready.
pub struct Session {
    pub caller: Caller,
    pub capabilities: Capabilities,
    pub snapshot_capabilities: SnapshotCapabilities,
    pub lost: BoxFuture<'static, ()>,
}

/// Why there is no session yet.
enum Setback {
    /// Waiting can cure it.
    NotUp(String),
    /// The address is wrong, or what answers there is no CSI driver.
    Unusable(String),
}

/// What to do about a driver that is [`Setback::Unusable`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Give up: the process has just started, so the flag is probably wrong.
    FirstTime,
    /// Wait: this address has worked before.
    Reconnecting,
}

pub struct Connector {
    pub transport: Transport,
    pub timeout: Duration,
    pub metrics: DriverMetrics,
}

impl Connector {
    pub async fn wait_for_driver(&self, patience: Patience) -> Result<Session, ConnectError> {
        let address = &self.transport.address;
        let (mut failures, mut remind_at) = (0u32, Instant::now());
        loop {
            match self.open().await {
                Ok(session) => return Ok(session),
                Err(Setback::Unusable(cause)) if patience == Patience::FirstTime => {
                    return Err(ConnectError::Unusable { address: address.clone(), cause });
                }
                Err(Setback::NotUp(cause) | Setback::Unusable(cause)) => {
                    if remind_at <= Instant::now() {
                        tracing::info!(address, cause, "waiting for the CSI driver");
                        remind_at = Instant::now() + REMINDER_INTERVAL;
                    }
                }
            }
            failures = failures.saturating_add(1);
            sleep(REDIAL.gap(failures)).await;
        }
    }

    async fn open(&self) -> Result<Session, Setback> {
        let (link, lost) = (self.transport.dial)().await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => Setback::Unusable(error.to_string()),
            _ => Setback::NotUp(error.to_string()),
        })?;
        let mut caller = Caller {
            link,
            metrics: self.metrics.clone(),
            name: UNKNOWN_DRIVER,
            is_migrated: false,
        };
        let probe: csi::ProbeResponse = self.ask(&caller, "/csi.v1.Identity/Probe").await?;
        if probe.ready == Some(false) {
            return Err(Setback::NotUp("its probe says that it is not ready".to_owned()));
        }
        let info: csi::GetPluginInfoResponse =
            self.ask(&caller, "/csi.v1.Identity/GetPluginInfo").await?;
        if !is_driver_name(&info.name) {
            let name = sanitize(&info.name, 100);
            return Err(Setback::Unusable(format!("{name:?} is not a valid driver name")));
        }
        caller.name = info.name.into();
        let (capabilities, snapshot_capabilities) = self.capabilities(&caller).await?;
        Ok(Session { caller, capabilities, snapshot_capabilities, lost })
    }

    /// Makes a call whose request has no fields.
    async fn ask<R: Message + Default>(
        &self,
        caller: &Caller,
        method: &'static str,
    ) -> Result<R, Setback> {
        caller.call(method, &(), &[], self.timeout).await.map_err(|error| match error.code {
            Code::Unimplemented => Setback::Unusable(format!("{method}: {error}")),
            _ => Setback::NotUp(format!("{method}: {error}")),
        })
    }

    async fn capabilities(
        &self,
        caller: &Caller,
    ) -> Result<(Capabilities, SnapshotCapabilities), Setback> {
        let plugin: csi::GetPluginCapabilitiesResponse =
            self.ask(caller, "/csi.v1.Identity/GetPluginCapabilities").await?;
        let offers_number = |wanted: i32| {
            let mut all = plugin.capabilities.iter().filter_map(|entry| entry.r#type.as_ref());
            all.any(|csi::plugin_capability::Type::Service(service)| service.r#type == wanted)
        };
        let offers = |wanted: PluginService| offers_number(wanted.into());
        if !offers(PluginService::ControllerService) {
            return Ok(Default::default());
        }
        let controller: csi::ControllerGetCapabilitiesResponse =
            self.ask(caller, "/csi.v1.Controller/ControllerGetCapabilities").await?;
        let has_number = |wanted: i32| {
            let mut all = controller.capabilities.iter().filter_map(|entry| entry.r#type.as_ref());
            all.any(|csi::controller_service_capability::Type::Rpc(rpc)| rpc.r#type == wanted)
        };
        let has = |wanted: ControllerRpc| has_number(wanted.into());
        let snapshots = SnapshotCapabilities {
            list: has_number(csi::LIST_SNAPSHOTS),
            groups: offers_number(csi::GROUP_CONTROLLER_SERVICE),
        };
        let capabilities = Capabilities {
            create_delete: has(ControllerRpc::CreateDeleteVolume),
            topology: offers(PluginService::VolumeAccessibilityConstraints),
            publish: has(ControllerRpc::PublishUnpublishVolume),
            publish_readonly: has(ControllerRpc::PublishReadonly),
            list_published_nodes: has(ControllerRpc::ListVolumes)
                && has(ControllerRpc::ListVolumesPublishedNodes),
            clone: has(ControllerRpc::CloneVolume),
            snapshot: has(ControllerRpc::CreateDeleteSnapshot),
            controller_expand: has(ControllerRpc::ExpandVolume),
            node_expand: !has(ControllerRpc::ExpandVolume) && self.node_expands(caller).await?,
            modify: has(ControllerRpc::ModifyVolume),
            capacity: has(ControllerRpc::GetCapacity),
            single_node_multi_writer: has(ControllerRpc::SingleNodeMultiWriter),
        };
        Ok((capabilities, snapshots))
    }

    /// A controller's socket need not serve the Node service, so a refusal means no.
    async fn node_expands(&self, caller: &Caller) -> Result<bool, Setback> {
        let method = "/csi.v1.Node/NodeGetCapabilities";
        match caller.call::<csi::NodeGetCapabilitiesResponse>(method, &(), &[], self.timeout).await
        {
            Ok(node) => Ok(node.capabilities.iter().filter_map(|entry| entry.r#type.as_ref()).any(
                |csi::node_service_capability::Type::Rpc(rpc)| {
                    rpc.r#type() == NodeRpc::ExpandVolume
                },
            )),
            Err(error) if error.is_uncertain() => Err(Setback::NotUp(format!("{method}: {error}"))),
            Err(_) => Ok(false),
        }
    }
}

/// The name ends up in labels, URLs and metrics. This is laxer than the specification, as Go is.
fn is_driver_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c))
}
