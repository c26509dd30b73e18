//! The storage behind every replica's driver, which is as strict as real ones.
//!
//! A `DeadlineExceeded` from here stands for a call that gets no answer.

use std::collections::BTreeSet;

use chandler_csi as csi;
use tonic::Status;

use super::weather::happens;
use super::world::ZONE_KEY;

pub const GIB: i64 = 1 << 30;
/// A class parameter: the volume must be in the first preferred zone, and dies with its node.
pub const LOCAL: &str = "local";
/// A class parameter: the volume is made on a server whose answers never arrive.
pub const WRONG_SERVER: &str = "wrong-server";
/// Anything larger is refused for good. GetCapacity does not tell.
pub const LARGEST_VOLUME: i64 = 4 * GIB;

/// The two kinds of pool.
pub const ONE_DISK: &[i64] = &[6 * GIB];
pub const TWO_DISKS: &[i64] = &[4 * GIB, 3 * GIB];

#[derive(Default)]
pub struct Volume {
    pub id: String,
    pub name: String,
    pub bytes: i64,
    pub zone: String,
    disk: usize,
    pub is_local: bool,
    source: Option<csi::VolumeContentSource>,
    /// The node IDs that it is published to.
    pub nodes: BTreeSet<String>,
    /// On a dead node or the wrong server. It cannot be deleted, and its name is free elsewhere.
    pub is_unreachable: bool,
    /// How many volumes were made before it.
    pub serial: u32,
    /// Whether it may hold data: a claim has been bound to it, be it before a restore.
    pub was_bound: bool,
    /// A restore took away what the cluster knew of it.
    pub is_orphan: bool,
    /// A claim of another cluster is bound to it.
    pub is_in_use_elsewhere: bool,
}

/// A node that never returns.
#[derive(Clone, Copy)]
pub struct DeadNode {
    pub name: &'static str,
    /// Whether the driver has noticed. Until then, creates there get no answer.
    pub is_noticed: bool,
}

#[derive(Default)]
pub struct Backend {
    pub volumes: Vec<Volume>,
    pub snapshots: BTreeSet<String>,
    /// The node IDs that exist, each with its node. The last of a node's is its newest.
    pub machines: Vec<(String, &'static str)>,
    /// The IDs of replaced machines, which another node may get.
    pub free_ids: Vec<String>,
    pub full_zone: Option<&'static str>,
    /// The sizes of each zone's disks, if zones are finite. The driver reports and uses the
    /// roomiest, so with one disk it reports the total.
    pub disks: Option<&'static [i64]>,
    pub dead_node: Option<DeadNode>,
    /// Whether a volume's ID is its name, so that one ID can name one volume after another.
    pub ids_are_names: bool,
    /// Whether it makes no new volumes for now.
    pub is_refusing: bool,
    pub created: u32,
    pub create_calls: u32,
    /// The names for which a call has met a fault that never ends.
    pub troubled: BTreeSet<String>,
    /// The method and the volume of each call that is running.
    pub running: BTreeSet<(&'static str, String)>,
}

impl Backend {
    pub fn volume(&self, id: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.id == id)
    }

    pub fn by_id(&mut self, id: &str) -> Result<&mut Volume, Status> {
        let volume = self.volumes.iter_mut().find(|volume| volume.id == id);
        volume.ok_or_else(|| Status::not_found("no such volume"))
    }

    /// The volume that a create of this name would find.
    pub fn named(&self, name: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.name == name && !volume.is_unreachable)
    }

    /// The node that has an ID.
    pub fn find_machine(&self, id: &str) -> Result<&'static str, Status> {
        let machine = self.machines.iter().find(|(known, _)| known == id);
        machine.map(|(_, node)| *node).ok_or_else(|| Status::not_found("no such node"))
    }

    /// Ends a node's machine, and with it what was published there. Returns its IDs.
    pub fn remove_machine(&mut self, node: &str) -> Vec<String> {
        let gone = self.machines.extract_if(.., |(_, owner)| *owner == node);
        let ids = Vec::from_iter(gone.map(|(id, _)| id));
        self.volumes.iter_mut().for_each(|volume| volume.nodes.retain(|id| !ids.contains(id)));
        ids
    }

    pub fn kill_node(&mut self, name: &'static str) {
        self.dead_node = Some(DeadNode { name, is_noticed: false });
        self.remove_machine(name);
        for volume in &mut self.volumes {
            volume.is_unreachable |= volume.is_local && volume.zone == name;
        }
    }

    pub fn is_dead(&self, node: &str) -> bool {
        self.dead_node.is_some_and(|dead| dead.name == node)
    }

    /// The bytes that are free on each disk of a zone.
    fn free_by_disk(&self, zone: &str) -> Vec<i64> {
        if self.full_zone == Some(zone) || self.is_dead(zone) {
            return vec![0];
        }
        let mut free = self.disks.unwrap_or(&[i64::MAX]).to_vec();
        for volume in self.volumes.iter().filter(|v| v.zone == zone && !v.is_unreachable) {
            free[volume.disk] -= volume.bytes;
        }
        free
    }

    /// What GetCapacity answers.
    pub fn room(&self, zone: &str) -> i64 {
        roomiest(&self.free_by_disk(zone)).0.max(0)
    }

    /// Whether volumes of these sizes can all be made in a zone, the largest first.
    pub fn can_hold(&self, zone: &str, mut sizes: Vec<i64>) -> bool {
        let mut free = self.free_by_disk(zone);
        sizes.sort_unstable();
        for bytes in sizes.into_iter().rev() {
            let (most, disk) = roomiest(&free);
            if most < bytes {
                return false;
            }
            free[disk] -= bytes;
        }
        true
    }

    /// Checks the request and its source before it looks for the volume, as Ceph and TopoLVM do.
    pub fn create(&mut self, request: csi::CreateVolumeRequest) -> Result<csi::Volume, Status> {
        use csi::volume_content_source::Type;
        let (name, source) = (request.name, request.volume_content_source);
        self.create_calls += 1;
        let bytes = request.capacity_range.unwrap().required_bytes;
        if bytes > LARGEST_VOLUME {
            // With no answer to the first call, the refusals that follow prove nothing.
            return Err(match self.troubled.insert(name) {
                true => Status::deadline_exceeded("no answer"),
                false => Status::out_of_range("too large"),
            });
        }
        match source.as_ref().and_then(|source| source.r#type.as_ref()) {
            Some(Type::Volume(source)) => drop(self.by_id(&source.volume_id)?),
            Some(Type::Snapshot(source)) if !self.snapshots.contains(&source.snapshot_id) => {
                return Err(Status::not_found("no such snapshot"));
            }
            _ => {}
        }
        let preferred = request.accessibility_requirements.unwrap().preferred;
        let is_local = request.parameters.contains_key(LOCAL);
        let choices = if is_local { 1 } else { preferred.len() };
        let zones = Vec::from_iter(preferred[..choices].iter().map(|t| &t.segments[ZONE_KEY]));
        let wanted = Volume { is_local, source, ..Volume::new(&name, zones[0], bytes) };

        let dead_node = self.dead_node.filter(|dead| is_local && dead.name == zones[0]);
        if dead_node.is_some() || request.parameters.contains_key(WRONG_SERVER) {
            let is_first = self.troubled.insert(name.clone());
            if dead_node.is_some_and(|dead| dead.is_noticed) {
                return Err(Status::not_found("no such node"));
            }
            if is_first && self.volumes.iter().all(|volume| volume.name != name) && happens(50) {
                self.add(Volume { is_unreachable: true, ..wanted });
            }
            return Err(Status::deadline_exceeded("no answer"));
        }
        if let Some(existing) = self.named(&name) {
            if !zones.contains(&&existing.zone) || existing.source != wanted.source {
                return Err(Status::already_exists("the volume differs from the request"));
            }
            return Ok(existing.describe());
        }
        if self.is_refusing {
            return Err(Status::internal("not now"));
        }
        let zone = zones.into_iter().find(|zone| self.room(zone) >= bytes);
        let zone = zone.ok_or_else(|| Status::resource_exhausted("no room"))?.clone();
        let (_, disk) = roomiest(&self.free_by_disk(&zone));
        Ok(self.add(Volume { zone, disk, ..wanted }).describe())
    }

    /// Gives a volume its ID.
    pub fn add(&mut self, volume: Volume) -> &mut Volume {
        let serial = self.created;
        self.created += 1;
        let id = match self.ids_are_names && self.volume(&volume.name).is_none() {
            true => volume.name.clone(),
            false => format!("vol-{serial}"),
        };
        self.volumes.push(Volume { id, serial, ..volume });
        self.volumes.last_mut().unwrap()
    }

    pub fn delete(&mut self, id: &str) -> Result<(), Status> {
        let Some(volume) = self.volume(id) else { return Ok(()) };
        if !volume.nodes.is_empty() {
            return Err(Status::failed_precondition("the volume is attached"));
        }
        if volume.is_unreachable {
            self.troubled.insert(volume.name.clone());
            return Err(Status::deadline_exceeded("no answer"));
        }
        self.volumes.retain(|volume| volume.id != id);
        Ok(())
    }

    pub fn list(&self) -> csi::ListVolumesResponse {
        use csi::list_volumes_response::{Entry, VolumeStatus};
        let entries = self.volumes.iter().map(|volume| Entry {
            volume: Some(volume.describe()),
            status: Some(VolumeStatus { published_node_ids: Vec::from_iter(volume.nodes.clone()) }),
        });
        csi::ListVolumesResponse { entries: entries.collect(), next_token: String::new() }
    }
}

/// The most that is free on one disk, and that disk.
fn roomiest(free: &[i64]) -> (i64, usize) {
    free.iter().copied().zip(0..).max().unwrap()
}

impl Volume {
    pub fn new(name: &str, zone: &str, bytes: i64) -> Self {
        Self { name: name.to_owned(), zone: zone.to_owned(), bytes, ..Self::default() }
    }

    fn describe(&self) -> csi::Volume {
        let segments = [(ZONE_KEY.to_owned(), self.zone.clone())].into();
        csi::Volume {
            capacity_bytes: self.bytes,
            volume_id: self.id.clone(),
            content_source: self.source.clone(),
            accessible_topology: vec![csi::Topology { segments }],
            ..Default::default()
        }
    }
}
