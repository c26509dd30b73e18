//! Expanding and modifying volumes.

use chandler_csi::{
    ControllerExpandVolumeRequest, ControllerExpandVolumeResponse, ControllerModifyVolumeRequest,
    ControllerModifyVolumeResponse,
};
use tonic::Status;

use super::{allocate, no_room};
use crate::driver::{
    Capability, Method, Volume,
    backend::{Backend, Change},
    dispatch::{Context, Rpc, about_volume},
    fault::Subject,
};

impl Rpc for ControllerExpandVolumeRequest {
    const METHOD: Method = Method::ControllerExpandVolume;
    const NEEDS: Option<Capability> = Some(Capability::Expand);
    type Reply = ControllerExpandVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_volume(backend, &self.volume_id)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        let wanted = context.size(self.capacity_range)?;
        let volume = context.volume(&self.volume_id)?;
        if context.config.offline_expansion && !volume.nodes.is_empty() && wanted > volume.bytes {
            return Err(Status::failed_precondition("an attached volume cannot grow"));
        }
        let bytes = context.grow(volume, wanted)?;
        Ok(ControllerExpandVolumeResponse {
            capacity_bytes: context.reported_size(bytes),
            node_expansion_required: context.config.node_expansion,
        })
    }
}

impl Context<'_> {
    /// Brings a volume to at least `bytes`, and returns its size.
    pub(in crate::driver) fn grow(&mut self, volume: Volume, bytes: i64) -> Result<i64, Status> {
        if bytes <= volume.bytes {
            return Ok(volume.bytes);
        }
        let usage = self.backend.pool(&volume.pool, &volume.segment);
        let (total, free) = usage.map_or((0, 0), |usage| (usage.pool.bytes, usage.free()));
        if bytes > total {
            return Err(Status::out_of_range(format!("the whole pool has only {total} bytes")));
        }
        if bytes - volume.bytes > free {
            return Err(no_room(bytes - volume.bytes, free));
        }
        let volume = Volume { bytes, ..volume };
        allocate(self.config, &volume)?;
        self.backend.commit(Change::PutVolume(volume))?;
        Ok(bytes)
    }
}

impl Rpc for ControllerModifyVolumeRequest {
    const METHOD: Method = Method::ControllerModifyVolume;
    const NEEDS: Option<Capability> = Some(Capability::Modify);
    type Reply = ControllerModifyVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        let mut subject = about_volume(backend, &self.volume_id);
        subject.parameters.extend(self.mutable_parameters.clone());
        subject
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let mut volume = context.volume(&self.volume_id)?;
        volume.mutable_parameters.extend(self.mutable_parameters.clone());
        context.backend.commit(Change::PutVolume(volume))?;
        Ok(ControllerModifyVolumeResponse {})
    }
}
