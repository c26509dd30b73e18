//! Snapshots and group snapshots, which are copies of their volumes' data.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use chandler_csi::{self as csi, list_snapshots_response::Entry};
use k8s_openapi::jiff::Timestamp;
use rustix::fs::{SeekFrom as Hole, seek};
use tonic::Status;

use crate::driver::{
    Capability, Method, Snapshot,
    backend::{Backend, Change},
    dispatch::{Context, Rpc, required},
    fault::{Lie, Subject},
};

impl Rpc for csi::CreateSnapshotRequest {
    const METHOD: Method = Method::CreateSnapshot;
    const NEEDS: Option<Capability> = Some(Capability::Snapshot);
    type Reply = csi::CreateSnapshotResponse;

    fn subject(&self, _: &Backend) -> Subject {
        about_request(&self.name, &self.parameters)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        let taken =
            context.take(&self.name, std::slice::from_ref(&self.source_volume_id), false)?;
        let shown = taken.first().filter(|_| context.lie != Some(Lie::NoId));
        Ok(Self::Reply { snapshot: shown.map(|snapshot| context.describe_snapshot(snapshot)) })
    }
}

impl Rpc for csi::DeleteSnapshotRequest {
    const METHOD: Method = Method::DeleteSnapshot;
    const NEEDS: Option<Capability> = Some(Capability::Snapshot);
    type Reply = csi::DeleteSnapshotResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_id(backend, &self.snapshot_id)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        required("snapshot_id", &self.snapshot_id)?;
        match context.backend.snapshots().get(&self.snapshot_id) {
            Some(snapshot) if !snapshot.group.is_empty() => {
                return Err(Status::invalid_argument("the snapshot is part of a group"));
            }
            Some(_) => context.discard(&self.snapshot_id)?,
            None => {}
        }
        Ok(csi::DeleteSnapshotResponse {})
    }
}

impl Rpc for csi::ListSnapshotsRequest {
    const METHOD: Method = Method::ListSnapshots;
    const NEEDS: Option<Capability> = Some(Capability::ListSnapshots);
    type Reply = csi::ListSnapshotsResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_id(backend, &self.snapshot_id)
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        required("snapshot_id", &self.snapshot_id)?;
        let found = context.backend.snapshots().get(&self.snapshot_id);
        let entry = found.map(|found| Entry { snapshot: Some(context.describe_snapshot(found)) });
        Ok(csi::ListSnapshotsResponse { entries: entry.into_iter().collect() })
    }
}

impl Rpc for csi::GroupControllerGetCapabilitiesRequest {
    const METHOD: Method = Method::GroupControllerGetCapabilities;
    const NEEDS: Option<Capability> = Some(Capability::GroupSnapshot);
    type Reply = csi::GroupControllerGetCapabilitiesResponse;

    fn serve(&self, _: Context<'_>) -> Result<Self::Reply, Status> {
        let rpc = Some(csi::group_capability::Call { r#type: 1 });
        Ok(Self::Reply { capabilities: vec![csi::GroupCapability { rpc }] })
    }
}

impl Rpc for csi::CreateVolumeGroupSnapshotRequest {
    const METHOD: Method = Method::CreateVolumeGroupSnapshot;
    const NEEDS: Option<Capability> = Some(Capability::GroupSnapshot);
    type Reply = csi::CreateVolumeGroupSnapshotResponse;

    fn subject(&self, _: &Backend) -> Subject {
        about_request(&self.name, &self.parameters)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        let members = context.take(&self.name, &self.source_volume_ids, true)?;
        Ok(Self::Reply { group_snapshot: Some(context.describe_group(&members)?) })
    }
}

impl Rpc for csi::DeleteVolumeGroupSnapshotRequest {
    const METHOD: Method = Method::DeleteVolumeGroupSnapshot;
    const NEEDS: Option<Capability> = Some(Capability::GroupSnapshot);
    type Reply = csi::DeleteVolumeGroupSnapshotResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_id(backend, &self.group_snapshot_id)
    }

    fn serve(&self, mut context: Context<'_>) -> Result<Self::Reply, Status> {
        for member in context.members(&self.group_snapshot_id, &self.snapshot_ids)? {
            context.discard(&member.id)?;
        }
        Ok(Self::Reply {})
    }
}

impl Rpc for csi::GetVolumeGroupSnapshotRequest {
    const METHOD: Method = Method::GetVolumeGroupSnapshot;
    const NEEDS: Option<Capability> = Some(Capability::GroupSnapshot);
    type Reply = csi::GetVolumeGroupSnapshotResponse;

    fn subject(&self, backend: &Backend) -> Subject {
        about_id(backend, &self.group_snapshot_id)
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status> {
        let members = context.members(&self.group_snapshot_id, &self.snapshot_ids)?;
        Ok(Self::Reply { group_snapshot: Some(context.describe_group(&members)?) })
    }
}

impl Context<'_> {
    /// The snapshots of this name, which are taken now if there are none.
    fn take(
        &mut self,
        name: &str,
        ids: &[String],
        as_group: bool,
    ) -> Result<Vec<Snapshot>, Status> {
        required("name", name)?;
        // The volumes are checked first, so a retry can fail with NotFound though the snapshot exists.
        let volumes = ids.iter().map(|id| self.volume(id)).collect::<Result<Vec<_>, _>>()?;
        let named = self.backend.snapshots().values().filter(|snapshot| snapshot.name == name);
        let mut taken: Vec<_> = named.cloned().collect();
        if taken.iter().any(|snapshot| !ids.contains(&snapshot.volume)) {
            return Err(Status::already_exists(format!("{name} is of another volume")));
        }
        if !taken.is_empty() && self.lie != Some(Lie::Forgetful) {
            return Ok(taken);
        }
        taken.clear();
        let group = as_group.then(|| format!("group-{}", self.backend.next_snapshot()));
        for volume in volumes {
            let snapshot = Snapshot {
                id: format!("snapshot-{}", self.backend.next_snapshot()),
                name: name.to_owned(),
                volume: volume.id,
                bytes: volume.bytes,
                group: group.clone().unwrap_or_default(),
                taken: Timestamp::now().as_second(),
            };
            let from = self.config.volume_path(&snapshot.volume);
            copy_data(&from, &self.config.snapshot_path(&snapshot.id))?;
            self.backend.commit(Change::PutSnapshot(snapshot.clone()))?;
            taken.push(snapshot);
        }
        Ok(taken)
    }

    /// A group's snapshots, which must be those that the request lists.
    fn members(&self, group: &str, listed: &[String]) -> Result<Vec<Snapshot>, Status> {
        required("group_snapshot_id", group)?;
        let members = self.backend.snapshots().values().filter(|snapshot| snapshot.group == group);
        let members: Vec<_> = members.cloned().collect();
        if members.iter().any(|member| !listed.contains(&member.id)) {
            return Err(Status::invalid_argument(
                "snapshot_ids does not list the group's snapshots",
            ));
        }
        Ok(members)
    }

    fn discard(&mut self, id: &str) -> io::Result<()> {
        self.backend.commit(Change::RemoveSnapshot(id.to_owned()))?;
        match self.config.snapshot_path(id) {
            path if path.is_dir() => fs::remove_dir_all(path),
            path if path.exists() => fs::remove_file(path),
            _ => Ok(()),
        }
    }

    fn describe_snapshot(&self, snapshot: &Snapshot) -> csi::Snapshot {
        csi::Snapshot {
            size_bytes: snapshot.bytes,
            snapshot_id: snapshot.id.clone(),
            source_volume_id: snapshot.volume.clone(),
            creation_time: Some(csi::UnixTime { seconds: snapshot.taken, nanos: 0 }),
            ready_to_use: !matches!(self.lie, Some(Lie::NotReady | Lie::Forgetful)),
            group_snapshot_id: snapshot.group.clone(),
        }
    }

    fn describe_group(&self, members: &[Snapshot]) -> Result<csi::VolumeGroupSnapshot, Status> {
        let snapshots: Vec<_> = members.iter().map(|it| self.describe_snapshot(it)).collect();
        let first = snapshots.first().ok_or_else(|| Status::not_found("no such group"))?.clone();
        Ok(csi::VolumeGroupSnapshot {
            group_snapshot_id: first.group_snapshot_id,
            creation_time: first.creation_time,
            ready_to_use: first.ready_to_use,
            snapshots,
        })
    }
}

fn about_request(name: &str, parameters: &BTreeMap<String, String>) -> Subject {
    Subject { volume: name.to_owned(), parameters: parameters.clone(), ..Subject::default() }
}

/// The subject of a call that names a snapshot or a group by its ID.
fn about_id(backend: &Backend, id: &str) -> Subject {
    let found = backend.snapshots().values().find(|it| it.id == id || it.group == id);
    let name = found.map(|found| found.name.as_str()).filter(|name| !name.is_empty());
    Subject { volume: name.unwrap_or(id).to_owned(), ..Subject::default() }
}

/// Copies a folder or a sparse file, if there is one.
pub(super) fn copy_data(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_data(&from.join(&name), &to.join(&name))?;
        }
    } else if from.is_file() {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        let (mut source, mut copy) = (fs::File::open(from)?, fs::File::create(to)?);
        copy.set_len(source.metadata()?.len())?;
        let mut end = 0;
        // The search fails once only a hole is left.
        while let Ok(start) = seek(&source, Hole::Data(end)) {
            end = seek(&source, Hole::Hole(start))?;
            source.seek(SeekFrom::Start(start))?;
            copy.seek(SeekFrom::Start(start))?;
            io::copy(&mut Read::by_ref(&mut source).take(end - start), &mut copy)?;
        }
    }
    Ok(())
}
