//! Routes each gRPC method to [`Service::call`].

use chandler_csi::{
    controller_server::{Controller, ControllerServer},
    group_controller_server::{GroupController, GroupControllerServer},
    identity_server::{Identity, IdentityServer},
    node_server::{Node, NodeServer},
    *,
};
use tonic::{Request, Response, Status, service::Routes};

use super::dispatch::{Rpc, Service};

pub(super) fn routes(service: Service) -> Routes {
    Routes::new(IdentityServer::new(service.clone()))
        .add_service(ControllerServer::new(service.clone()))
        .add_service(GroupControllerServer::new(service.clone()))
        .add_service(NodeServer::new(service))
        .prepare()
}

macro_rules! dispatch {
    ($($service:ident { $($method:ident: $request:ident,)* })*) => {$(
        #[tonic::async_trait]
        impl $service for Service {$(
            async fn $method(
                &self,
                request: Request<$request>,
            ) -> Result<Response<<$request as Rpc>::Reply>, Status> {
                self.call(request).await
            }
        )*}
    )*};
}

dispatch! {
    Identity {
        get_plugin_info: GetPluginInfoRequest,
        get_plugin_capabilities: GetPluginCapabilitiesRequest,
        probe: ProbeRequest,
    }
    Controller {
        controller_get_capabilities: ControllerGetCapabilitiesRequest,
        create_volume: CreateVolumeRequest,
        delete_volume: DeleteVolumeRequest,
        controller_publish_volume: ControllerPublishVolumeRequest,
        controller_unpublish_volume: ControllerUnpublishVolumeRequest,
        controller_expand_volume: ControllerExpandVolumeRequest,
        controller_modify_volume: ControllerModifyVolumeRequest,
        list_volumes: ListVolumesRequest,
        get_capacity: GetCapacityRequest,
        create_snapshot: CreateSnapshotRequest,
        delete_snapshot: DeleteSnapshotRequest,
        list_snapshots: ListSnapshotsRequest,
    }
    GroupController {
        group_controller_get_capabilities: GroupControllerGetCapabilitiesRequest,
        create_volume_group_snapshot: CreateVolumeGroupSnapshotRequest,
        delete_volume_group_snapshot: DeleteVolumeGroupSnapshotRequest,
        get_volume_group_snapshot: GetVolumeGroupSnapshotRequest,
    }
    Node {
        node_get_capabilities: NodeGetCapabilitiesRequest,
        node_get_info: NodeGetInfoRequest,
        node_publish_volume: NodePublishVolumeRequest,
        node_unpublish_volume: NodeUnpublishVolumeRequest,
        node_expand_volume: NodeExpandVolumeRequest,
    }
}
