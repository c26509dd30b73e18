//! Attaching, detaching, and listing what is attached.

use std::io;

use chandler_csi::{
    AccessMode, ControllerPublishVolumeRequest, ControllerPublishVolumeResponse,
    ControllerUnpublishVolumeRequest, ControllerUnpublishVolumeResponse, ListVolumesRequest,
    ListVolumesResponse,
    list_volumes_response::{Entry, VolumeStatus},
};
use tonic::Status;

use crate::driver::{
    Capability, Method, Volume,
    backend::{Backend, Change},
    dispatch::{Context, Rpc, about_volume, required},
    fault::Subject,
};

impl Rpc for ControllerPublishVolumeRequest {
    const METHOD: Method = Method::ControllerPublishVolume;
    const NEEDS: Option<Capability> = Some(Capability::Publish);
    type Reply = ControllerPublishVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        Subject { node: self.node_id.clone(), ..about_volume(backend, &self.volume_id) }
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        use AccessMode::{MultiNodeMultiWriter, MultiNodeReaderOnly, MultiNodeSingleWriter};
        required("node_id", &self.node_id)?;
        context.may_use(Capability::PublishReadonly, self.readonly)?;
        let shared = matches!(
            context.access_mode(self.volume_capability.as_ref())?,
            MultiNodeReaderOnly | MultiNodeSingleWriter | MultiNodeMultiWriter
        );
        let mut volume = context.volume(&self.volume_id)?;
        let device = format!("/dev/test/{}", volume.id);

        if volume.nodes.contains(&self.node_id) {
            if volume.read_only_nodes.contains(&self.node_id) != self.readonly {
                return Err(Status::already_exists("attached with another readonly setting"));
            }
        } else if !shared && let Some(other) = volume.nodes.first() {
            return Err(Status::failed_precondition(format!("already attached to {other}")));
        } else {
            volume.nodes.insert(self.node_id.clone());
            volume.read_only_nodes.extend(self.readonly.then(|| self.node_id.clone()));
            context.backend.commit(Change::PutVolume(volume))?;
        }
        Ok(ControllerPublishVolumeResponse { publish_context: [("device".into(), device)].into() })
    }
}

impl Rpc for ControllerUnpublishVolumeRequest {
    const METHOD: Method = Method::ControllerUnpublishVolume;
    const NEEDS: Option<Capability> = Some(Capability::Publish);
    type Reply = ControllerUnpublishVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        Subject { node: self.node_id.clone(), ..about_volume(backend, &self.volume_id) }
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        required("volume_id", &self.volume_id)?;
        if let Ok(volume) = context.volume(&self.volume_id) {
            detach(context.backend, volume, &self.node_id)?;
        }
        Ok(ControllerUnpublishVolumeResponse {})
    }
}

/// As the specification demands, an empty `node` means every node.
pub(in crate::driver) fn detach(
    backend: &mut Backend,
    mut volume: Volume,
    node: &str,
) -> io::Result<()> {
    for nodes in [&mut volume.nodes, &mut volume.read_only_nodes] {
        nodes.retain(|other| !node.is_empty() && other != node);
    }
    backend.commit(Change::PutVolume(volume))
}

impl Rpc for ListVolumesRequest {
    const METHOD: Method = Method::ListVolumes;
    const NEEDS: Option<Capability> = Some(Capability::ListVolumes);
    type Reply = ListVolumesResponse;

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let asked = match usize::try_from(self.max_entries) {
            Ok(0) => usize::MAX,
            Ok(entries) => entries,
            Err(_) => return Err(Status::invalid_argument("max_entries is negative")),
        };
        let entry = |(_, volume): (_, &Volume)| Entry {
            volume: Some(context.describe(volume)),
            status: Some(VolumeStatus { published_node_ids: Vec::from_iter(volume.nodes.clone()) }),
        };
        let mut rest = context.backend.volumes().range(self.starting_token.clone()..);
        let page = rest.by_ref().take(asked.min(context.config.page_size.unwrap_or(usize::MAX)));
        let entries = page.map(entry).collect();
        let next_token = rest.next().map(|(id, _)| id.clone()).unwrap_or_default();
        Ok(ListVolumesResponse { entries, next_token })
    }
}
