//! Creating and deleting volumes, and the room that is left.

use std::{collections::BTreeMap, fs, io, time::SystemTime};

use chandler_csi::{
    CreateVolumeRequest, CreateVolumeResponse, DeleteVolumeRequest, DeleteVolumeResponse,
    GetCapacityRequest, GetCapacityResponse, Topology, volume_capability::AccessType,
    volume_content_source::Type,
};
use tonic::Status;

use super::{no_room, snapshot::copy_data};
use crate::driver::{
    Capability, Config, Method, POOL_PARAMETER, Segment, Source, Volume, VolumeIds,
    backend::{Backend, Change, Usage, is_subset},
    dispatch::{Context, Rpc, about_volume, required},
    fault::{Lie, Subject},
};

impl Rpc for CreateVolumeRequest {
    const METHOD: Method = Method::CreateVolume;
    const NEEDS: Option<Capability> = Some(Capability::CreateDelete);
    type Reply = CreateVolumeResponse;

    fn subject(&self, _backend: &Backend) -> Subject {
        let mut parameters = self.parameters.clone();
        parameters.extend(self.mutable_parameters.clone());
        let segment = first_choice(self).cloned().unwrap_or_default();
        Subject { volume: self.name.clone(), parameters, segment, ..Subject::default() }
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        // The source is checked first, so a retry can fail with NotFound though the volume exists.
        let wanted = validate(self, &context)?;
        let volume = match context.backend.volume_named(&self.name) {
            Some(existing) if satisfies(existing, &wanted, self) => existing.clone(),
            Some(_) => {
                return Err(Status::already_exists(format!("{} has other settings", self.name)));
            }
            None => match context.backend.volumes().get(&wanted.id) {
                Some(existing) => existing.clone(),
                None => create(wanted, first_choice(self), &mut context)?,
            },
        };
        let mut volume = context.describe(&volume);
        match context.lie {
            Some(Lie::NoId) => volume.volume_id.clear(),
            Some(Lie::HugeContext) => {
                volume.volume_context.insert("notes".to_owned(), "x".repeat(2_000_000));
            }
            Some(Lie::InvalidTopology) => {
                volume.accessible_topology =
                    vec![Topology { segments: [("no label!".to_owned(), "a".to_owned())].into() }];
            }
            Some(Lie::OtherZone) => {
                let values = volume
                    .accessible_topology
                    .iter_mut()
                    .flat_map(|place| place.segments.values_mut());
                values.for_each(|value| value.push_str("-other"));
            }
            Some(Lie::NoSource) => volume.content_source = None,
            _ => volume.capacity_bytes = context.reported_size(volume.capacity_bytes),
        }
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }
}

/// The volume that the request asks for, as yet with no number and no place.
fn validate(request: &CreateVolumeRequest, context: &Context<'_>) -> Result<Volume, Status> {
    required("name", &request.name)?;
    context.may_use(Capability::Topology, request.accessibility_requirements.is_some())?;
    context.may_use(Capability::Modify, !request.mutable_parameters.is_empty())?;
    let Some(first) = request.volume_capabilities.first() else {
        return Err(Status::invalid_argument("volume_capabilities is required"));
    };
    for capability in &request.volume_capabilities {
        context.access_mode(Some(capability))?;
    }
    let bytes = context.size(request.capacity_range)?;
    let source = request.volume_content_source.as_ref().and_then(|source| source.r#type.as_ref());
    Ok(Volume {
        id: derived_id(request, context.config.volume_ids)?,
        name: request.name.clone(),
        bytes,
        block: matches!(first.access_type, Some(AccessType::Block(_))),
        pool: pool_name(&request.parameters).to_owned(),
        parameters: request.parameters.clone(),
        mutable_parameters: request.mutable_parameters.clone(),
        source: source.map(|source| validate_source(source, bytes, context)).transpose()?,
        ..Volume::default()
    })
}

/// The ID that follows from the request; empty where volumes are numbered.
fn derived_id(request: &CreateVolumeRequest, ids: VolumeIds) -> Result<String, Status> {
    let claim = request.parameters.get("csi.storage.k8s.io/pvc/name");
    match (ids, claim) {
        (VolumeIds::Numbered, _) => Ok(String::new()),
        (VolumeIds::Fixed, _) => Ok("the-only-id".to_owned()),
        (_, None) => Err(Status::invalid_argument("the claim's name is required")),
        (VolumeIds::FromClaimName, Some(claim)) => Ok(format!("folder-{claim}")),
        (VolumeIds::FromEncodedClaimName, Some(claim)) => {
            Ok(claim.bytes().map(|byte| format!("{byte:03}")).collect())
        }
    }
}

fn validate_source(source: &Type, bytes: i64, context: &Context<'_>) -> Result<Source, Status> {
    let (capability, source) = match source {
        Type::Snapshot(from) => (Capability::Snapshot, Source::Snapshot(from.snapshot_id.clone())),
        Type::Volume(from) => (Capability::Clone, Source::Volume(from.volume_id.clone())),
    };
    context.may_use(capability, true)?;
    match context.backend.size_of(&source) {
        None => Err(Status::not_found(format!("no source {source:?}"))),
        Some(size) if size > bytes => {
            Err(Status::out_of_range(format!("the source has {size} bytes")))
        }
        Some(_) => Ok(source),
    }
}

fn satisfies(existing: &Volume, wanted: &Volume, request: &CreateVolumeRequest) -> bool {
    let reaches = |term: &Topology| is_subset(&existing.segment, &term.segments);
    let requirements = request.accessibility_requirements.as_ref();
    existing.bytes >= wanted.bytes
        && existing.block == wanted.block
        && existing.parameters == wanted.parameters
        && existing.source == wanted.source
        && requirements.is_none_or(|r| r.requisite.is_empty() || r.requisite.iter().any(reaches))
}

/// Like most real drivers, this one tries no second choice.
fn first_choice(request: &CreateVolumeRequest) -> Option<&Segment> {
    let requirements = request.accessibility_requirements.as_ref()?;
    requirements.preferred.first().or(requirements.requisite.first()).map(|term| &term.segments)
}

fn pool_name(parameters: &BTreeMap<String, String>) -> &str {
    parameters.get(POOL_PARAMETER).map_or("", String::as_str)
}

/// The pools that a call may draw on. With no segment, those are the node's or else all.
fn pools<'a>(context: &'a Context<'_>, name: &str, segment: Option<&Segment>) -> Vec<&'a Usage> {
    let own = context.endpoint.node.as_ref().map(|node| &node.segment);
    match segment.or(own).filter(|segment| !segment.is_empty()) {
        Some(segment) => context.backend.pool_reaching(name, segment).into_iter().collect(),
        None => context.backend.pools(name).collect(),
    }
}

fn create(
    wanted: Volume,
    segment: Option<&Segment>,
    context: &mut Context<'_>,
) -> Result<Volume, Status> {
    let roomiest = pools(context, &wanted.pool, segment).into_iter().max_by_key(|pool| pool.free());
    let segment = match roomiest {
        Some(usage) if usage.free() >= wanted.bytes => usage.pool.segment.clone(),
        _ => return Err(no_room(wanted.bytes, roomiest.map_or(0, Usage::free))),
    };
    let disk = roomiest.and_then(Usage::roomiest_disk).map_or(0, |(_, disk)| disk);
    let volume = context.backend.number(Volume { segment, disk, ..wanted });
    if let Some(source) = &volume.source {
        let from = match source {
            Source::Snapshot(id) => context.config.snapshot_path(id),
            Source::Volume(id) => context.config.volume_path(id),
        };
        // The data of a folder is of no use to a block volume, nor the other way round.
        if from.is_dir() != volume.block {
            copy_data(&from, &context.config.volume_path(&volume.id))?;
        }
    }
    allocate(context.config, &volume)?;
    context.backend.commit(Change::PutVolume(volume.clone()))?;
    Ok(volume)
}

/// Makes or grows the volume's folder or sparse file.
pub(in crate::driver) fn allocate(config: &Config, volume: &Volume) -> io::Result<()> {
    let path = config.volume_path(&volume.id);
    match (config.files, volume.block) {
        (false, _) => Ok(()),
        (true, false) => fs::create_dir_all(path),
        (true, true) => {
            let file = fs::File::options().append(true).create(true).open(path)?;
            file.set_len(volume.bytes.unsigned_abs())
        }
    }
}

impl Rpc for DeleteVolumeRequest {
    const METHOD: Method = Method::DeleteVolume;
    const NEEDS: Option<Capability> = Some(Capability::CreateDelete);
    type Reply = DeleteVolumeResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_volume(backend, &self.volume_id)
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        required("volume_id", &self.volume_id)?;
        let Ok(volume) = context.volume(&self.volume_id) else {
            return Ok(DeleteVolumeResponse {});
        };
        if let Some(node) = volume.nodes.first() {
            return Err(Status::failed_precondition(format!("still attached to {node}")));
        }
        let path = context.config.volume_path(&volume.id);
        context.backend.commit(Change::RemoveVolume(volume.id))?;
        match (context.config.files, volume.block) {
            (false, _) => {}
            (true, false) => fs::remove_dir_all(path)?,
            (true, true) => fs::remove_file(path)?,
        }
        Ok(DeleteVolumeResponse {})
    }
}

impl Rpc for GetCapacityRequest {
    const METHOD: Method = Method::GetCapacity;
    const NEEDS: Option<Capability> = Some(Capability::Capacity);
    type Reply = GetCapacityResponse;

    fn subject(&self, _backend: &Backend) -> Subject {
        let segment = self.accessible_topology.clone().unwrap_or_default().segments;
        Subject { parameters: self.parameters.clone(), segment, ..Subject::default() }
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let segment = self.accessible_topology.as_ref().map(|topology| &topology.segments);
        let as_of = SystemTime::now() - context.config.report_lag;
        let pools = pools(&context, pool_name(&self.parameters), segment);
        let free = pools.iter().map(|pool| pool.free_at(as_of)).fold(0, i64::saturating_add);
        Ok(GetCapacityResponse {
            available_capacity: context.reported_size(free),
            maximum_volume_size: context.config.maximum_volume_size,
        })
    }
}
