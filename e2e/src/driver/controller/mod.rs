//! The Identity and Controller calls.

mod attach;
mod identity;
mod provision;
mod resize;
mod snapshot;

use chandler_csi::{self as csi, AccessMode, VolumeCapability, volume_content_source};
use tonic::Status;

pub(super) use self::{attach::detach, provision::allocate};
use super::{Capability, Source, Volume, dispatch::Context};

impl Context<'_> {
    /// Checks a volume capability and returns its access mode.
    fn access_mode(&self, capability: Option<&VolumeCapability>) -> Result<AccessMode, Status> {
        let mode = capability
            .filter(|capability| capability.access_type.is_some())
            .and_then(|capability| Some(capability.access_mode?.mode()))
            .filter(|&mode| mode != AccessMode::Unknown)
            .ok_or_else(|| Status::invalid_argument("an access type and mode are required"))?;
        let finer = [AccessMode::SingleNodeSingleWriter, AccessMode::SingleNodeMultiWriter];
        self.may_use(Capability::SingleNodeMultiWriter, finer.contains(&mode))?;
        Ok(mode)
    }

    /// Checks a capacity range and returns the size that it asks for.
    fn size(&self, range: Option<csi::CapacityRange>) -> Result<i64, Status> {
        match (range.unwrap_or_default().required_bytes, self.config.maximum_volume_size) {
            (..=0, _) => Err(Status::invalid_argument("required_bytes must be positive")),
            (bytes, Some(maximum)) if bytes > maximum => {
                Err(Status::out_of_range(format!("no volume may exceed {maximum} bytes")))
            }
            (bytes, _) => Ok(bytes),
        }
    }

    fn describe(&self, volume: &Volume) -> csi::Volume {
        let located = self.config.has(Capability::Topology) && !volume.segment.is_empty();
        let topology = located.then(|| csi::Topology { segments: volume.segment.clone() });
        let zone = volume.segment.values().next().map_or("", String::as_str);
        let fill = |form: &str| form.replace("{id}", &volume.id).replace("{zone}", zone);
        let more = self.config.volume_context.iter().map(|(key, form)| (key.clone(), fill(form)));
        csi::Volume {
            capacity_bytes: volume.bytes,
            volume_id: fill(&self.config.handle),
            volume_context: more.chain([("name".to_owned(), volume.name.clone())]).collect(),
            content_source: volume.source.clone().map(content_source),
            accessible_topology: topology.into_iter().collect(),
        }
    }
}

fn content_source(source: Source) -> csi::VolumeContentSource {
    use volume_content_source::{SnapshotSource, Type, VolumeSource};
    let source = match source {
        Source::Snapshot(snapshot_id) => Type::Snapshot(SnapshotSource { snapshot_id }),
        Source::Volume(volume_id) => Type::Volume(VolumeSource { volume_id }),
    };
    csi::VolumeContentSource { r#type: Some(source) }
}

fn no_room(wanted: i64, free: i64) -> Status {
    Status::resource_exhausted(format!("{wanted} bytes are needed and the pool has {free} free"))
}
