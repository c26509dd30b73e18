//! The driver calls, in the same form for a snapshot and for a group.

use std::collections::BTreeMap;

use chandler_crds::Reason;
use chandler_csi as csi;
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;

use super::Request;
use crate::cache::ContentKind;
use crate::cache::content::{Member, Target};
use crate::engine::Job;
use crate::model::queue::{Failure, Outcome};
use crate::model::snapshotter::Answer;

pub(super) type Secrets = BTreeMap<String, String>;

pub(super) async fn create(
    job: &Job,
    kind: ContentKind,
    request: &Request,
    secrets: Secrets,
) -> Result<Answer, Failure> {
    let (name, parameters) = (request.name.to_string(), request.parameters.clone());
    let mut source_volume_ids = texts(&request.volumes);
    let answer = match kind {
        ContentKind::Single => {
            let source_volume_id = source_volume_ids.pop().unwrap_or_default();
            let request =
                csi::CreateSnapshotRequest { source_volume_id, name, secrets, parameters };
            let reply =
                job.call(|driver, timeout| driver.create_snapshot(request, timeout)).await?;
            Answer { group: None, ..of_snapshot(reply.snapshot.unwrap_or_default()) }
        }
        ContentKind::Group => {
            let request = csi::CreateVolumeGroupSnapshotRequest {
                name,
                source_volume_ids,
                secrets,
                parameters,
            };
            let reply = job.call(|driver, timeout| driver.create_group(request, timeout)).await?;
            of_group(reply.group_snapshot.unwrap_or_default())
        }
    };
    if answer.handle.is_empty() || answer.members.iter().any(|it| it.snapshot_handle.is_empty()) {
        return Err(Failure::new(Reason::BadDriverReply, "the driver's reply lacks a snapshot ID"));
    }
    Ok(answer)
}

/// A driver that cannot be asked is taken to have the snapshot ready.
pub(super) async fn look_up(
    job: &Job,
    kind: ContentKind,
    target: &Target,
    secrets: Secrets,
) -> Result<Answer, Failure> {
    let (handle, id) = (target.handle.clone(), target.handle.to_string());
    let found = match kind {
        _ if !super::can_look_up(kind, job.settings()) => {
            Some(Answer { is_ready: true, ..Answer::default() })
        }
        ContentKind::Single => {
            let request = csi::ListSnapshotsRequest { snapshot_id: id, secrets };
            let reply = job.call(|driver, timeout| driver.list_snapshots(request, timeout)).await?;
            let listed = reply.entries.into_iter().filter_map(|entry| entry.snapshot);
            pick(listed.collect(), &handle).map(of_snapshot)
        }
        ContentKind::Group => {
            let request = csi::GetVolumeGroupSnapshotRequest {
                group_snapshot_id: id,
                snapshot_ids: texts(&target.members),
                secrets,
            };
            let reply = job.call(|driver, timeout| driver.get_group(request, timeout)).await?;
            reply.group_snapshot.map(of_group)
        }
    };
    let missing =
        || Failure::new(Reason::SnapshotMissing, format!("the driver has no such {}", kind.noun()));
    Ok(Answer { handle, ..found.ok_or_else(missing)? })
}

pub(super) async fn delete(
    job: &Job,
    kind: ContentKind,
    target: &Target,
    secrets: Secrets,
) -> Outcome {
    let id = target.handle.to_string();
    match kind {
        ContentKind::Single => {
            let request = csi::DeleteSnapshotRequest { snapshot_id: id, secrets };
            job.call(|driver, timeout| driver.delete_snapshot(request, timeout)).await?;
        }
        ContentKind::Group => {
            let request = csi::DeleteVolumeGroupSnapshotRequest {
                group_snapshot_id: id,
                snapshot_ids: texts(&target.members),
                secrets,
            };
            job.call(|driver, timeout| driver.delete_group(request, timeout)).await?;
        }
    }
    Ok(())
}

/// Some drivers ignore the filter, and some spell the ID in another way than they were asked.
pub(super) fn pick(mut listed: Vec<csi::Snapshot>, handle: &str) -> Option<csi::Snapshot> {
    if listed.len() > 1 {
        listed.retain(|snapshot| snapshot.snapshot_id == handle);
    }
    listed.pop()
}

fn of_snapshot(snapshot: csi::Snapshot) -> Answer {
    Answer {
        handle: snapshot.snapshot_id.into(),
        is_ready: snapshot.ready_to_use,
        time: timestamp(snapshot.creation_time),
        size: Some(snapshot.size_bytes).filter(|size| *size > 0),
        group: Some(SmolStr::from(snapshot.group_snapshot_id)).filter(|id| !id.is_empty()),
        members: Vec::new(),
    }
}

fn of_group(group: csi::VolumeGroupSnapshot) -> Answer {
    let member = |snapshot: csi::Snapshot| {
        let volume_handle = snapshot.source_volume_id.as_str().into();
        let Answer { handle, is_ready, time, size, .. } = of_snapshot(snapshot);
        Member {
            volume_handle,
            snapshot_handle: handle,
            creation_time: time.and_then(|time| time.as_nanosecond().try_into().ok()),
            ready_to_use: Some(is_ready),
            restore_size: size,
        }
    };
    Answer {
        handle: group.group_snapshot_id.into(),
        is_ready: group.ready_to_use,
        time: timestamp(group.creation_time),
        members: group.snapshots.into_iter().map(member).collect(),
        ..Answer::default()
    }
}

/// `None` too for a time that the status could not hold.
fn timestamp(time: Option<csi::UnixTime>) -> Option<Timestamp> {
    let csi::UnixTime { seconds, nanos } = time?;
    let nanoseconds = seconds.checked_mul(1_000_000_000)?.checked_add(nanos.into())?;
    Timestamp::from_nanosecond(nanoseconds.into()).ok()
}

fn texts(handles: &[SmolStr]) -> Vec<String> {
    handles.iter().map(SmolStr::to_string).collect()
}
