//! The snapshots that the snapshotter takes: their backend, and what must hold of them.
//!
//! A content, its snapshot object's UID and its volume all have the same name here. A second content
//! that imports the snapshot has that name and [`COPY`].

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
use crate::cache::ContentKind;

pub const COPY: &str = "-copy";

#[derive(Default)]
pub struct Snapshots {
    /// Whether the replicas run the snapshotter. It must be set before they start.
    pub are_on: bool,
    /// Whether the driver has ListSnapshots.
    pub can_list: bool,
    /// How long every upload takes, if that is not left to chance.
    pub upload_time: Option<Duration>,
    /// The backend's snapshots and groups, by name.
    pub taken: BTreeMap<String, Taken>,
    pub ever_taken: u32,
    /// Those whose volume is gone, so that every further create is refused.
    pub without_volume: BTreeSet<String>,
    pub wishes: Wishes,
    /// Those of which a restored cluster knows nothing.
    forgotten: BTreeSet<String>,
    /// Those that a restored content names, and that may be gone.
    outdated: BTreeSet<String>,
    /// Those whose content nobody will release.
    pub orphans: BTreeSet<String>,
    pub reported: BTreeSet<String>,
    failures: BTreeMap<String, u32>,
}

/// What users have said, by the names of contents. A restore takes it back with the cluster.
#[derive(Clone, Default)]
pub struct Wishes {
    /// Those that a user has asked to delete.
    pub unwanted: BTreeSet<String>,
    /// Those that have the policy Retain.
    pub retained: BTreeSet<String>,
    /// The imports that have been ready.
    pub imported: BTreeSet<String>,
}

pub struct Taken {
    pub id: String,
    pub ready_at: Instant,
}

impl Wishes {
    fn allow_deleting(&self, name: &str) -> bool {
        let copy = format!("{name}{COPY}");
        let is_wanted = |name: &str| !self.unwanted.contains(name) && !self.retained.contains(name);
        let is_still_wanted = is_wanted(name) || self.imported.contains(&copy) && is_wanted(&copy);
        !is_still_wanted && (self.unwanted.contains(name) || self.unwanted.contains(&copy))
    }
}

impl Taken {
    fn describe(&self) -> csi::Snapshot {
        let (snapshot_id, ready_to_use) = (self.id.clone(), self.ready_at <= Instant::now());
        csi::Snapshot { snapshot_id, ready_to_use, ..Default::default() }
    }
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
            let upload = self.upload_time.unwrap_or(up_to(Duration::from_secs(pick(&[0, 0, 30]))));
            Taken { id: format!("id-{}", self.ever_taken), ready_at: Instant::now() + upload }
        });
        Ok(taken.describe())
    }

    fn find(&self, id: &str) -> Option<csi::Snapshot> {
        self.taken.values().find(|taken| taken.id == id).map(Taken::describe)
    }

    pub fn list(&self, request: Bytes) -> Vec<u8> {
        let request: csi::ListSnapshotsRequest = decode(request);
        let entry = |snapshot| csi::list_snapshots_response::Entry { snapshot: Some(snapshot) };
        let entries = Vec::from_iter(self.find(&request.snapshot_id).map(entry));
        csi::ListSnapshotsResponse { entries }.encode_to_vec()
    }
}

fn group_of(member: csi::Snapshot) -> csi::VolumeGroupSnapshot {
    csi::VolumeGroupSnapshot {
        group_snapshot_id: member.snapshot_id.clone(),
        ready_to_use: member.ready_to_use,
        snapshots: vec![member],
        creation_time: None,
    }
}

/// The name of a content's snapshot.
fn origin(content: &Object) -> &str {
    content.name().trim_end_matches(COPY)
}

fn stored_handle(content: &Object) -> Option<&str> {
    let status = &content.value["status"];
    status["snapshotHandle"].as_str().or(status["volumeGroupSnapshotHandle"].as_str())
}

fn is_marked(content: &Object) -> bool {
    let kinds = [ContentKind::Single, ContentKind::Group];
    kinds.iter().any(|kind| !content.annotation(kind.creating_annotation()).is_empty())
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
                let group_snapshot = Some(group_of(member));
                Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot }.encode_to_vec())
            }
            "GetVolumeGroupSnapshot" => {
                let group_snapshot = self.snapshots.find(&decode::<String>(request)).map(group_of);
                Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot }.encode_to_vec())
            }
            "DeleteSnapshot" | "DeleteVolumeGroupSnapshot" => {
                let id: String = decode(request);
                let found = self.snapshots.taken.extract_if(.., |_, taken| taken.id == id).next();
                if let Some((name, _)) = found
                    && !self.snapshots.wishes.allow_deleting(&name)
                {
                    self.violate(Invariant::NoLostData, format!("{name} is wanted, yet deleted"));
                }
                Ok(Vec::new())
            }
            _ => panic!("the driver does not offer {method}"),
        }
    }

    pub fn check_snapshots(&mut self) {
        let Snapshots { taken, wishes, reported, forgotten, .. } = &self.snapshots;
        let has_content = |name: &str| {
            [CONTENTS, GROUP_CONTENTS].iter().any(|kind| self.store.get(kind, name).is_some())
        };
        let tells_of = |name: &str| {
            has_content(name) || wishes.retained.contains(name) || reported.contains(name)
        };
        let is_known = |name: &str| {
            tells_of(name) || tells_of(&format!("{name}{COPY}")) || forgotten.contains(name)
        };
        if let Some(name) = taken.keys().find(|name| !is_known(name)).cloned() {
            self.violate(Invariant::NoLeak, format!("snapshot {name} has no content or report"));
        }
    }

    /// Notes the harm that a restore has done, for which the controller is not to blame.
    pub fn write_off_snapshots(&mut self, at_backup: Wishes) {
        let contents = [self.store.all(CONTENTS), self.store.all(GROUP_CONTENTS)].concat();
        let Snapshots { taken, wishes, forgotten, outdated, .. } = &mut self.snapshots;
        *wishes = at_backup;
        forgotten.extend(taken.keys().cloned());
        for content in &contents {
            let (name, handle) = (origin(content), stored_handle(content));
            if handle.is_some() || is_marked(content) {
                forgotten.remove(name);
            }
            let is_new_import = name != content.name() && !wishes.imported.contains(content.name());
            if is_new_import || handle.is_some() && !taken.contains_key(name) {
                outdated.insert(name.to_owned());
            }
        }
    }

    pub fn note_snapshot_report(&mut self, name: &str) {
        let Snapshots { reported, failures, orphans, .. } = &mut self.snapshots;
        reported.insert(name.to_owned());
        let has_failed = failures.get(name).is_some_and(|count| *count >= 3);
        if !orphans.contains(name) && !has_failed && self.restores == 0 {
            self.violate(Invariant::NoFalseAlarm, format!("{name} is reported for no cause"));
        }
    }

    /// What a user waits for, and can get.
    pub fn content_fault(&self, content: &Object) -> Option<&'static str> {
        let name = origin(content);
        // The contents of other stories have no source, and are not the snapshotter's.
        if content.is_terminating() || content.value["spec"]["source"].is_null() {
            return None;
        }
        if self.snapshots.outdated.contains(name) {
            return None;
        }
        let taken = self.snapshots.taken.get(name);
        if content.value["status"]["readyToUse"] == true {
            let is_true = taken.is_some_and(|taken| stored_handle(content) == Some(&taken.id));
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
