//! The CSI driver, as the parts see it: one name, fixed capabilities, and calls with deadlines.
//!
//! `transport` moves bytes, `reply` reads them, `session` makes a connection and asks who
//! answers, and [`Driver`] outlives any one connection.

mod error;
mod metrics;
mod probe;
mod reply;
mod session;
mod snapshots;
mod transport;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chandler_csi as csi;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use prost::Message;
use smol_str::SmolStr;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

pub use self::error::DriverError;
pub use self::metrics::DriverMetrics;
pub use self::probe::{ProbeError, probe};
use self::session::{Caller, Connector, Patience, REDIAL};
pub(crate) use self::snapshots::SnapshotCapabilities;
pub use self::transport::{Dialed, Link, Transport};

/// A connection that is lost sooner than this has died young.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// What the driver can do. One with no controller service can do none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// CreateVolume and DeleteVolume.
    pub create_delete: bool,
    /// Volumes are reachable from some nodes only.
    pub topology: bool,
    /// ControllerPublishVolume and ControllerUnpublishVolume.
    pub publish: bool,
    /// Publishing read-only.
    pub publish_readonly: bool,
    /// ListVolumes, with the nodes that each volume is published to.
    pub list_published_nodes: bool,
    /// Creating a volume from another.
    pub clone: bool,
    /// Creating a volume from a snapshot.
    pub snapshot: bool,
    /// ControllerExpandVolume.
    pub controller_expand: bool,
    /// NodeExpandVolume. Only a driver without `controller_expand` is asked.
    pub node_expand: bool,
    /// ControllerModifyVolume.
    pub modify: bool,
    /// GetCapacity.
    pub capacity: bool,
    /// The access modes that tell ReadWriteOnce from ReadWriteOncePod.
    pub single_node_multi_writer: bool,
}

/// Why there is no use in waiting for the driver.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The address can never be a socket, or what answers there is no CSI driver.
    #[error("cannot use {address} as the CSI driver's socket: {cause}")]
    Unusable {
        /// The socket's path.
        address: String,
        /// What is wrong with it.
        cause: String,
    },
    /// Another driver answered after a reconnection.
    #[error("the CSI driver {before} came back as {after}")]
    Renamed {
        /// The name at the start.
        before: SmolStr,
        /// The name now.
        after: SmolStr,
    },
    /// Which parts run, and what they watch, was settled by the old capabilities.
    #[error("the CSI driver {0} came back with other capabilities, which takes a restart")]
    CapabilitiesChanged(SmolStr),
}

/// A handle on the driver.
#[derive(Clone)]
pub struct Driver {
    shared: Arc<Shared>,
    is_migrated: bool,
}

struct Shared {
    name: SmolStr,
    capabilities: Capabilities,
    snapshot_capabilities: SnapshotCapabilities,
    connector: Connector,
    /// The latest connection. Once it is lost, calls on it fail at once as `Unavailable`.
    caller: Mutex<Caller>,
    lost: tokio::sync::Mutex<BoxFuture<'static, ()>>,
    available: watch::Sender<bool>,
}

macro_rules! calls {
    ($($name:ident = $method:literal ($request:ident) -> $reply:ident;)*) => {$(
        #[doc = concat!("Calls ", $method, ".")]
        pub async fn $name(
            &self,
            request: csi::$request,
            timeout: Duration,
        ) -> Result<csi::$reply, DriverError> {
            let method = concat!("/csi.v1.Controller/", $method);
            self.call(method, &request, timeout).await
        }
    )*};
}

impl Driver {
    /// Waits, without limit, until the driver is ready. `timeout` bounds each start-up call.
    pub async fn connect(
        transport: Transport,
        timeout: Duration,
        metrics: DriverMetrics,
    ) -> Result<Self, ConnectError> {
        let connector = Connector { transport, timeout, metrics };
        let session = connector.wait_for_driver(Patience::FirstTime).await?;
        let shared = Arc::new(Shared {
            name: session.caller.name.clone(),
            capabilities: session.capabilities,
            snapshot_capabilities: session.snapshot_capabilities,
            connector,
            caller: Mutex::new(session.caller),
            lost: session.lost.into(),
            available: watch::Sender::default(),
        });
        let driver = Self { shared, is_migrated: false };
        driver.set_available(true);
        Ok(driver)
    }

    /// A handle whose calls have this value in the metrics' label `migrated`.
    pub(crate) fn migrated(&self, is_migrated: bool) -> Self {
        Self { shared: self.shared.clone(), is_migrated }
    }

    /// The name from GetPluginInfo.
    pub fn name(&self) -> &SmolStr {
        &self.shared.name
    }

    /// What the driver can do.
    pub fn capabilities(&self) -> Capabilities {
        self.shared.capabilities
    }

    /// Whether the driver is connected and ready. Only [`Self::monitor`] changes it.
    pub fn available(&self) -> watch::Receiver<bool> {
        self.shared.available.subscribe()
    }

    /// Replaces each lost connection, for as long as the same driver comes back. Run it once.
    pub async fn monitor(&self) -> Result<Infallible, ConnectError> {
        let mut lost = self.shared.lost.lock().await;
        let mut died_young = 0u32;
        loop {
            let connected = Instant::now();
            lost.as_mut().await;
            self.set_available(false);
            let is_young = connected.elapsed() < SETTLING_TIME;
            died_young = if is_young { died_young.saturating_add(1) } else { 0 };
            // One early loss may be a restart. A run of them would be a hot loop.
            if died_young > 1 {
                sleep(REDIAL.gap(died_young - 1)).await;
            }
            let session = self.shared.connector.wait_for_driver(Patience::Reconnecting).await?;
            if session.caller.name != self.shared.name {
                let (before, after) = (self.shared.name.clone(), session.caller.name);
                return Err(ConnectError::Renamed { before, after });
            }
            if session.capabilities != self.shared.capabilities {
                return Err(ConnectError::CapabilitiesChanged(self.shared.name.clone()));
            }
            *lost = session.lost;
            *self.shared.caller.lock() = session.caller;
            self.set_available(true);
        }
    }

    calls! {
        create_volume = "CreateVolume" (CreateVolumeRequest) -> CreateVolumeResponse;
        delete_volume = "DeleteVolume" (DeleteVolumeRequest) -> DeleteVolumeResponse;
        publish = "ControllerPublishVolume" (ControllerPublishVolumeRequest)
            -> ControllerPublishVolumeResponse;
        unpublish = "ControllerUnpublishVolume" (ControllerUnpublishVolumeRequest)
            -> ControllerUnpublishVolumeResponse;
        expand = "ControllerExpandVolume" (ControllerExpandVolumeRequest)
            -> ControllerExpandVolumeResponse;
        modify = "ControllerModifyVolume" (ControllerModifyVolumeRequest)
            -> ControllerModifyVolumeResponse;
        list_volumes = "ListVolumes" (ListVolumesRequest) -> ListVolumesResponse;
        get_capacity = "GetCapacity" (GetCapacityRequest) -> GetCapacityResponse;
    }

    /// Calls NodeGetInfo.
    pub async fn node_info(
        &self,
        timeout: Duration,
    ) -> Result<csi::NodeGetInfoResponse, DriverError> {
        self.call("/csi.v1.Node/NodeGetInfo", &csi::NodeGetInfoRequest {}, timeout).await
    }

    async fn call<R: Message + Default>(
        &self,
        method: &'static str,
        request: &(impl Message + csi::SecretValues),
        timeout: Duration,
    ) -> Result<R, DriverError> {
        let secrets = request.secret_values();
        let mut caller = self.shared.caller.lock().clone();
        caller.is_migrated = self.is_migrated;
        caller.call(method, request, &secrets, timeout).await
    }

    fn set_available(&self, available: bool) {
        let driver = self.shared.name.as_str();
        if available {
            tracing::info!(driver, "connected to the CSI driver");
        } else {
            tracing::warn!(driver, "lost the connection to the CSI driver");
        }
        self.shared.connector.metrics.connected.set(available.into());
        self.shared.available.send_replace(available);
    }
}
