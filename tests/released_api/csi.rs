//! `chandler-csi`: its re-exports, and the messages that Chandler sends and receives.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;

use chandler_csi::*;

all_fields! {
    Volume {
        capacity_bytes: i64,
        volume_id: String,
        volume_context: BTreeMap<String, String>,
        content_source: Option<VolumeContentSource>,
        accessible_topology: Vec<Topology>,
    }
}
all_fields! { CapacityRange { required_bytes: i64, limit_bytes: i64 } }
all_fields! {
    VolumeCapability {
        access_type: Option<volume_capability::AccessType>,
        access_mode: Option<volume_capability::AccessMode>,
    }
}
all_variants! {
    volume_capability::AccessType {
        Block(volume_capability::BlockVolume),
        Mount(volume_capability::MountVolume),
    }
}
all_fields! { volume_capability::BlockVolume {} }
all_fields! { volume_capability::MountVolume { fs_type: String, mount_flags: Vec<String> } }
all_fields! { volume_capability::AccessMode { mode: i32 } }
all_fields! { VolumeContentSource { r#type: Option<volume_content_source::Type> } }
all_variants! {
    volume_content_source::Type {
        Snapshot(volume_content_source::SnapshotSource),
        Volume(volume_content_source::VolumeSource),
    }
}
all_fields! { volume_content_source::SnapshotSource { snapshot_id: String } }
all_fields! { volume_content_source::VolumeSource { volume_id: String } }
all_fields! { Topology { segments: BTreeMap<String, String> } }
all_fields! { TopologyRequirement { requisite: Vec<Topology>, preferred: Vec<Topology> } }
all_fields! { GetPluginInfoRequest {} }
all_fields! { GetPluginInfoResponse { name: String, vendor_version: String } }
all_fields! { ProbeRequest {} }
all_fields! { ProbeResponse { ready: Option<bool> } }
all_fields! { GetPluginCapabilitiesRequest {} }
all_fields! { GetPluginCapabilitiesResponse { capabilities: Vec<PluginCapability> } }
all_fields! { PluginCapability { r#type: Option<plugin_capability::Type> } }
all_variants! { plugin_capability::Type { Service(plugin_capability::Service) } }
all_fields! { plugin_capability::Service { r#type: i32 } }
all_fields! { ControllerGetCapabilitiesRequest {} }
all_fields! { ControllerGetCapabilitiesResponse { capabilities: Vec<ControllerServiceCapability> } }
all_fields! { ControllerServiceCapability { r#type: Option<controller_service_capability::Type> } }
all_variants! { controller_service_capability::Type { Rpc(controller_service_capability::Rpc) } }
all_fields! { controller_service_capability::Rpc { r#type: i32 } }
all_fields! { NodeGetCapabilitiesRequest {} }
all_fields! { NodeGetCapabilitiesResponse { capabilities: Vec<NodeServiceCapability> } }
all_fields! { NodeServiceCapability { r#type: Option<node_service_capability::Type> } }
all_variants! { node_service_capability::Type { Rpc(node_service_capability::Rpc) } }
all_fields! { node_service_capability::Rpc { r#type: i32 } }
all_fields! { NodeGetInfoRequest {} }
all_fields! { NodeGetInfoResponse { node_id: String, accessible_topology: Option<Topology> } }
all_fields! {
    CreateVolumeRequest {
        name: String,
        capacity_range: Option<CapacityRange>,
        volume_capabilities: Vec<VolumeCapability>,
        parameters: BTreeMap<String, String>,
        secrets: BTreeMap<String, String>,
        volume_content_source: Option<VolumeContentSource>,
        accessibility_requirements: Option<TopologyRequirement>,
        mutable_parameters: BTreeMap<String, String>,
    }
}
all_fields! { CreateVolumeResponse { volume: Option<Volume> } }
all_fields! { DeleteVolumeRequest { volume_id: String, secrets: BTreeMap<String, String> } }
all_fields! { DeleteVolumeResponse {} }
all_fields! {
    GetCapacityRequest {
        volume_capabilities: Vec<VolumeCapability>,
        parameters: BTreeMap<String, String>,
        accessible_topology: Option<Topology>,
    }
}
all_fields! { GetCapacityResponse { available_capacity: i64, maximum_volume_size: Option<i64> } }
all_fields! {
    ControllerPublishVolumeRequest {
        volume_id: String,
        node_id: String,
        volume_capability: Option<VolumeCapability>,
        readonly: bool,
        secrets: BTreeMap<String, String>,
        volume_context: BTreeMap<String, String>,
    }
}
all_fields! { ControllerPublishVolumeResponse { publish_context: BTreeMap<String, String> } }
all_fields! {
    ControllerUnpublishVolumeRequest {
        volume_id: String,
        node_id: String,
        secrets: BTreeMap<String, String>,
    }
}
all_fields! { ControllerUnpublishVolumeResponse {} }
all_fields! { ListVolumesRequest { max_entries: i32, starting_token: String } }
all_fields! {
    ListVolumesResponse {
        entries: Vec<list_volumes_response::Entry>,
        next_token: String,
    }
}
all_fields! {
    list_volumes_response::Entry {
        volume: Option<Volume>,
        status: Option<list_volumes_response::VolumeStatus>,
    }
}
all_fields! { list_volumes_response::VolumeStatus { published_node_ids: Vec<String> } }
all_fields! {
    ControllerExpandVolumeRequest {
        volume_id: String,
        capacity_range: Option<CapacityRange>,
        secrets: BTreeMap<String, String>,
        volume_capability: Option<VolumeCapability>,
    }
}
all_fields! {
    ControllerExpandVolumeResponse {
        capacity_bytes: i64,
        node_expansion_required: bool,
    }
}
all_fields! {
    ControllerModifyVolumeRequest {
        volume_id: String,
        secrets: BTreeMap<String, String>,
        mutable_parameters: BTreeMap<String, String>,
    }
}
all_fields! { ControllerModifyVolumeResponse {} }
all_variants! {
    AccessMode {
        Unknown,
        SingleNodeWriter,
        SingleNodeReaderOnly,
        MultiNodeReaderOnly,
        MultiNodeSingleWriter,
        MultiNodeMultiWriter,
        SingleNodeSingleWriter,
        SingleNodeMultiWriter,
    }
}
const _: fn(AccessMode) -> volume_capability::access_mode::Mode = |same| same;
all_variants! { PluginService { Unknown, ControllerService, VolumeAccessibilityConstraints } }
const _: fn(PluginService) -> plugin_capability::service::Type = |same| same;
all_variants! {
    ControllerRpc {
        Unknown,
        CreateDeleteVolume,
        PublishUnpublishVolume,
        ListVolumes,
        GetCapacity,
        CreateDeleteSnapshot,
        CloneVolume,
        PublishReadonly,
        ExpandVolume,
        ListVolumesPublishedNodes,
        SingleNodeMultiWriter,
        ModifyVolume,
    }
}
const _: fn(ControllerRpc) -> controller_service_capability::rpc::Type = |same| same;
all_variants! { NodeRpc { Unknown, ExpandVolume, SingleNodeMultiWriter } }
const _: fn(NodeRpc) -> node_service_capability::rpc::Type = |same| same;

implements! {
    Volume, CapacityRange, VolumeCapability, VolumeContentSource, Topology, TopologyRequirement,
    GetPluginInfoRequest, GetPluginInfoResponse, ProbeRequest, ProbeResponse,
    GetPluginCapabilitiesRequest, GetPluginCapabilitiesResponse, PluginCapability,
    ControllerGetCapabilitiesRequest, ControllerGetCapabilitiesResponse,
    ControllerServiceCapability, NodeGetCapabilitiesRequest, NodeGetCapabilitiesResponse,
    NodeServiceCapability, NodeGetInfoRequest, NodeGetInfoResponse, CreateVolumeRequest,
    CreateVolumeResponse, DeleteVolumeRequest, DeleteVolumeResponse, GetCapacityRequest,
    GetCapacityResponse, ControllerPublishVolumeRequest, ControllerPublishVolumeResponse,
    ControllerUnpublishVolumeRequest, ControllerUnpublishVolumeResponse, ListVolumesRequest,
    ListVolumesResponse, ControllerExpandVolumeRequest, ControllerExpandVolumeResponse,
    ControllerModifyVolumeRequest, ControllerModifyVolumeResponse:
        Clone + Debug + Default + PartialEq + prost::Message
}
implements! {
    AccessMode, PluginService, ControllerRpc, NodeRpc:
        Copy + Debug + Default + Ord + Hash + Into<i32> + TryFrom<i32>
}
