//! What the driver says about itself.

use chandler_csi::*;
use tonic::Status;

use crate::driver::{
    Capability, Method,
    dispatch::{Context, Rpc},
    fault::Lie,
};

impl Rpc for GetPluginInfoRequest {
    const METHOD: Method = Method::GetPluginInfo;
    type Reply = GetPluginInfoResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let vendor_version = env!("CARGO_PKG_VERSION").to_owned();
        Ok(GetPluginInfoResponse { name: context.config.name.clone(), vendor_version })
    }
}

impl Rpc for ProbeRequest {
    const METHOD: Method = Method::Probe;
    type Reply = ProbeResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        Ok(ProbeResponse { ready: Some(context.lie != Some(Lie::NotReady)) })
    }
}

impl Rpc for GetPluginCapabilitiesRequest {
    const METHOD: Method = Method::GetPluginCapabilities;
    type Reply = GetPluginCapabilitiesResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        use plugin_capability::{Service, Type};
        let services = context.enabled([
            (Capability::Controller, PluginService::ControllerService),
            (Capability::Topology, PluginService::VolumeAccessibilityConstraints),
        ]);
        let services = services
            .chain(context.enabled([(Capability::GroupSnapshot, GROUP_CONTROLLER_SERVICE)]));
        let wrap = |r#type| PluginCapability { r#type: Some(Type::Service(Service { r#type })) };
        Ok(GetPluginCapabilitiesResponse { capabilities: services.map(wrap).collect() })
    }
}

impl Rpc for ControllerGetCapabilitiesRequest {
    const METHOD: Method = Method::ControllerGetCapabilities;
    const NEEDS: Option<Capability> = Some(Capability::Controller);
    type Reply = ControllerGetCapabilitiesResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        use controller_service_capability::{Rpc, Type};
        let rpcs = context.enabled([
            (Capability::CreateDelete, ControllerRpc::CreateDeleteVolume),
            (Capability::Publish, ControllerRpc::PublishUnpublishVolume),
            (Capability::PublishReadonly, ControllerRpc::PublishReadonly),
            (Capability::ListVolumes, ControllerRpc::ListVolumes),
            (Capability::ListVolumes, ControllerRpc::ListVolumesPublishedNodes),
            (Capability::Capacity, ControllerRpc::GetCapacity),
            (Capability::Snapshot, ControllerRpc::CreateDeleteSnapshot),
            (Capability::Clone, ControllerRpc::CloneVolume),
            (Capability::Expand, ControllerRpc::ExpandVolume),
            (Capability::Modify, ControllerRpc::ModifyVolume),
            (Capability::SingleNodeMultiWriter, ControllerRpc::SingleNodeMultiWriter),
        ]);
        let rpcs = rpcs.chain(context.enabled([(Capability::ListSnapshots, LIST_SNAPSHOTS)]));
        let wrap = |r#type| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type })) };
        Ok(ControllerGetCapabilitiesResponse { capabilities: rpcs.map(wrap).collect() })
    }
}
