//! The snapshots that the snapshotter takes: their backend, and what must hold of them.
//!
//! A content, its snapshot object's UID and its volume all have the same name here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use chandler_csi as csi;
use prost::Message;
use tokio::time::Instant;
use tonic::Status;

use super::driver::decode;
use super::invariants::Invariant;
use super::store::{CONTENTS, GROUP_CONTENTS, Object};
use super::weather::{pick, up_to};
use super::world::World;

#[derive(Default)]
pub struct Snapshots {
    /// Whether the replicas run the snapshotter. It must be set before they start.
    pub are_on: bool,
    /// The backend's snapshots and groups, by name.
    pub taken: BTreeMap<String, Taken>,
    pub ever_taken: u32,
    /// Those whose volume is gone, so that every further create is refused.
    pub without_volume: BTreeSet<String>,
    /// Those that a user has asked to delete.
    pub unwanted: BTreeSet<String>,
    /// Those whose content has the policy Retain.
    pub retained: BTreeSet<String>,
    /// Those whose content nobody will release.
    pub orphans: BTreeSet<String>,
    pub reported: BTreeSet<String>,
    failures: BTreeMap<String, u32>,
}

pub struct Taken {
    id: String,
    ready_at: Instant,
}

impl Snapshots {
    /// `subject` is the first field of the request.
    pub fn note_failure(&mut self, subject: &str) {
        *self.failures.entry(name_in(subject).to_owned()).or_default() += 1;
    }

    /// Checks the volume before it looks for the snapshot, as real drivers do.
    fn create(&mut self, name: &str) -> Result<csi::Snapshot, Status> {
        if self.without_volume.contains(name) {
            return Err(Status::not_found("no such volume"));
        }
        let taken = self.taken.entry(name.to_owned()).or_insert_with(|| {
            self.ever_taken += 1;
            let upload = up_to(Duration::from_secs(pick(&[0, 0, 30])));
            Taken { id: format!("id-{}", self.ever_taken), ready_at: Instant::now() + upload }
        });
        let (snapshot_id, ready_to_use) = (taken.id.clone(), taken.ready_at <= Instant::now());
        Ok(csi::Snapshot { snapshot_id, ready_to_use, ..Default::default() })
    }
}

fn name_in(request_name: &str) -> &str {
    request_name.split_once("snapshot-").map_or(request_name, |(_, name)| name)
}

impl World {
    pub fn serve_snapshot_call(&mut self, method: &str, request: Bytes) -> Result<Vec<u8>, Status> {
        match method {
            "CreateSnapshot" => {
                let request: csi::CreateSnapshotRequest = decode(request);
                let snapshot = Some(self.snapshots.create(name_in(&request.name))?);
                Ok(csi::CreateSnapshotResponse { snapshot }.encode_to_vec())
            }
            "CreateVolumeGroupSnapshot" => {
                let request: csi::CreateVolumeGroupSnapshotRequest = decode(request);
                let member = self.snapshots.create(name_in(&request.name))?;
                let group_snapshot = Some(csi::VolumeGroupSnapshot {
                    group_snapshot_id: member.snapshot_id.clone(),
                    ready_to_use: member.ready_to_use,
                    snapshots: vec![member],
                    creation_time: None,
                });
                Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot }.encode_to_vec())
            }
            "DeleteSnapshot" | "DeleteVolumeGroupSnapshot" => {
                let id: String = decode(request);
                let found = self.snapshots.taken.extract_if(.., |_, taken| taken.id == id).next();
                if let Some((name, _)) = found
                    && !self.snapshots.unwanted.contains(&name)
                {
                    self.violate(Invariant::NoLostData, format!("{name} is wanted, yet deleted"));
                }
                Ok(Vec::new())
            }
            _ => panic!("the driver does not offer {method}"),
        }
    }

    pub fn check_snapshots(&mut self) {
        let Snapshots { taken, retained, reported, .. } = &self.snapshots;
        let has_content = |name: &str| {
            [CONTENTS, GROUP_CONTENTS].iter().any(|kind| self.store.get(kind, name).is_some())
        };
        let is_known =
            |name: &String| has_content(name) || retained.contains(name) || reported.contains(name);
        if let Some(name) = taken.keys().find(|name| !is_known(name)).cloned() {
            self.violate(Invariant::NoLeak, format!("snapshot {name} has no content or report"));
        }
    }

    pub fn note_snapshot_report(&mut self, name: &str) {
        let Snapshots { reported, failures, orphans, .. } = &mut self.snapshots;
        reported.insert(name.to_owned());
        if !orphans.contains(name) && failures.get(name).is_none_or(|count| *count < 3) {
            self.violate(Invariant::NoFalseAlarm, format!("{name} is reported for no cause"));
        }
    }

    /// What a user waits for, and can get.
    pub fn content_fault(&self, content: &Object) -> Option<&'static str> {
        let (name, status) = (content.name(), &content.value["status"]);
        // The contents of other stories have no source, and are not the snapshotter's.
        if content.is_terminating() || content.value["spec"]["source"].is_null() {
            return None;
        }
        let taken = self.snapshots.taken.get(name);
        if status["readyToUse"] == true {
            let handles = [&status["snapshotHandle"], &status["volumeGroupSnapshotHandle"]];
            let is_true = taken.is_some_and(|taken| handles.iter().any(|it| **it == taken.id));
            return (!is_true).then_some("is ready, and has no snapshot");
        }
        // The wait for a finished upload is counted anew, since it has another text.
        let is_uploading = taken.is_some_and(|taken| Instant::now() < taken.ready_at);
        let fault = if is_uploading { "is uploading" } else { "is not ready" };
        (!self.snapshots.without_volume.contains(name)).then_some(fault)
    }

    pub fn stuck_content(&self, content: &Object) -> Option<&'static str> {
        content.is_terminating().then_some("is stuck on a finalizer")
    }
}
