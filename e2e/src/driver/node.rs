//! The Node calls. Publishing bind-mounts the volume's folder, which takes root.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use chandler_csi::*;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tonic::Status;

use super::{
    Capability, Method, NodeInfo,
    backend::Backend,
    dispatch::{Context, Rpc, about_volume, required},
    fault::Subject,
};

impl Context<'_> {
    fn node(&self) -> Result<&NodeInfo, Status> {
        self.endpoint.node.as_ref().ok_or_else(|| Status::unimplemented("not running on a node"))
    }

    fn is_mounted(&self, volume_id: &str, target: &str) -> bool {
        let inode = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let target = inode(Path::new(target));
        target.is_some() && target == inode(&self.config.volume_path(volume_id))
    }
}

impl Rpc for NodeGetCapabilitiesRequest {
    const METHOD: Method = Method::NodeGetCapabilities;
    type Reply = NodeGetCapabilitiesResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        use node_service_capability::{Rpc, Type};
        let rpcs = context.enabled([
            (Capability::NodeExpand, NodeRpc::ExpandVolume),
            (Capability::SingleNodeMultiWriter, NodeRpc::SingleNodeMultiWriter),
        ]);
        let wrap = |r#type| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type })) };
        Ok(NodeGetCapabilitiesResponse { capabilities: rpcs.map(wrap).collect() })
    }
}

impl Rpc for NodeGetInfoRequest {
    const METHOD: Method = Method::NodeGetInfo;
    type Reply = NodeGetInfoResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let NodeInfo { id, segment } = context.node()?.clone();
        let located = context.config.has(Capability::Topology) && !segment.is_empty();
        let accessible_topology = located.then_some(Topology { segments: segment });
        Ok(NodeGetInfoResponse { node_id: id, accessible_topology })
    }
}

impl Rpc for NodePublishVolumeRequest {
    const METHOD: Method = Method::NodePublishVolume;
    type Reply = NodePublishVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_volume(backend, &self.volume_id)
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        required("target_path", &self.target_path)?;
        let (node, volume) = (context.node()?, context.volume(&self.volume_id)?);
        if volume.block {
            return Err(Status::invalid_argument("block volumes cannot be published on a node"));
        }
        let attached = volume.nodes.contains(&node.id) && !self.publish_context.is_empty();
        if context.config.has(Capability::Publish) && !attached {
            return Err(Status::failed_precondition(format!("not attached to {}", node.id)));
        }
        if !context.is_mounted(&volume.id, &self.target_path) {
            bind(&context.config.volume_path(&volume.id), &self.target_path, self.readonly)?;
        }
        Ok(NodePublishVolumeResponse {})
    }
}

fn bind(source: &Path, target: &str, readonly: bool) -> io::Result<()> {
    fs::create_dir_all(target)?;
    mount_bind(source, target)?;
    if readonly {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

impl Rpc for NodeUnpublishVolumeRequest {
    const METHOD: Method = Method::NodeUnpublishVolume;
    type Reply = NodeUnpublishVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_volume(backend, &self.volume_id)
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        required("target_path", &self.target_path)?;
        if context.is_mounted(&self.volume_id, &self.target_path) {
            unmount(&self.target_path, UnmountFlags::empty()).map_err(io::Error::from)?;
        }
        if fs::exists(&self.target_path)? {
            fs::remove_dir(&self.target_path)?;
        }
        Ok(NodeUnpublishVolumeResponse {})
    }
}

impl Rpc for NodeExpandVolumeRequest {
    const METHOD: Method = Method::NodeExpandVolume;
    type Reply = NodeExpandVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_volume(backend, &self.volume_id)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        context.may_use(Capability::NodeExpand, true)?;
        let volume = context.volume(&self.volume_id)?;
        if !context.is_mounted(&volume.id, &self.volume_path) {
            return Err(Status::not_found(format!("not mounted at {}", self.volume_path)));
        }
        let wanted = self.capacity_range.unwrap_or_default().required_bytes;
        if context.config.has(Capability::Expand) && wanted > volume.bytes {
            return Err(Status::out_of_range("the controller has not grown the volume that far"));
        }
        Ok(NodeExpandVolumeResponse { capacity_bytes: context.grow(volume, wanted)? })
    }
}
