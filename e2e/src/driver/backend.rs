//! The storage system behind the driver: pools, volumes and snapshots, as a log of changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    path::Path,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{Pool, Segment, log::Log};

/// A volume as the backend knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// The handle; see [`VolumeIds`](super::VolumeIds).
    pub id: String,
    /// A number that is never reused. It tells a volume from one made again under its name and ID.
    pub serial: u64,
    /// The name that it was created under.
    pub name: String,
    /// Its size.
    pub bytes: i64,
    /// Whether it is a raw block device.
    pub block: bool,
    /// Its pool's name.
    pub pool: String,
    /// Its pool's segment.
    pub segment: Segment,
    /// Which of its pool's disks it is on.
    #[serde(default)]
    pub disk: usize,
    /// The parameters that it was created with.
    pub parameters: BTreeMap<String, String>,
    /// The mutable parameters now in force.
    pub mutable_parameters: BTreeMap<String, String>,
    /// What it was made from.
    pub source: Option<Source>,
    /// The nodes that it is attached to.
    pub nodes: BTreeSet<String>,
    /// Those of them that may only read.
    pub read_only_nodes: BTreeSet<String>,
}

/// A snapshot as the backend knows it. All but the ID and the size are empty for one that a test added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The handle.
    pub id: String,
    /// The name that it, or its group, was created under.
    pub name: String,
    /// The ID of its volume.
    pub volume: String,
    /// Its size.
    pub bytes: i64,
    /// The ID of its group, if it has one.
    pub group: String,
    /// When it was taken, in seconds since the Unix epoch.
    pub taken: i64,
}

/// Where a volume's content came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// The snapshot with this ID.
    Snapshot(String),
    /// The volume with this ID.
    Volume(String),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    PutPool(Pool),
    PutVolume(Volume),
    RemoveVolume(String),
    PutSnapshot(Snapshot),
    RemoveSnapshot(String),
}

/// A pool and how full it has been.
pub(super) struct Usage {
    pub pool: Pool,
    /// The bytes in use after each change, oldest first.
    history: Vec<(SystemTime, i64)>,
    used_by_disk: BTreeMap<usize, i64>,
}

impl Usage {
    pub fn free(&self) -> i64 {
        self.free_after(&self.history)
    }

    pub fn free_at(&self, time: SystemTime) -> i64 {
        self.free_after(&self.history[..self.history.partition_point(|&(at, _)| at <= time)])
    }

    /// The bytes that are free on the roomiest disk, and its number, if the pool has disks.
    pub fn roomiest_disk(&self) -> Option<(i64, usize)> {
        let used = |disk| self.used_by_disk.get(&disk).copied().unwrap_or(0);
        self.pool.disks.iter().enumerate().map(|(disk, size)| (size - used(disk), disk)).max()
    }

    fn free_after(&self, history: &[(SystemTime, i64)]) -> i64 {
        self.roomiest_disk().map_or(self.pool.bytes - used(history), |(free, _)| free).max(0)
    }
}

fn used(history: &[(SystemTime, i64)]) -> i64 {
    history.last().map_or(0, |&(_, used)| used)
}

/// One process's copy of the backend, which follows the shared log.
pub(super) struct Backend {
    log: Log<(SystemTime, Change)>,
    /// By name, then by segment.
    pools: BTreeMap<String, BTreeMap<Segment, Usage>>,
    volumes: BTreeMap<String, Volume>,
    ids_by_name: HashMap<String, String>,
    snapshots: BTreeMap<String, Snapshot>,
    ever_taken: u64,
    ever_created: u64,
}

impl Backend {
    pub fn new(dir: &Path) -> Self {
        Self {
            log: Log::new(dir.join("backend.jsonl")),
            pools: BTreeMap::new(),
            volumes: BTreeMap::new(),
            ids_by_name: HashMap::new(),
            snapshots: BTreeMap::new(),
            ever_taken: 0,
            ever_created: 0,
        }
    }

    /// Catches up with what other processes have done.
    pub fn refresh(&mut self) -> io::Result<&Self> {
        for (time, change) in self.log.read_new()? {
            self.apply(time, change);
        }
        Ok(self)
    }

    /// Runs `edit` on the latest state, which no other process changes meanwhile.
    pub fn transact<T, E: From<io::Error>>(
        &mut self,
        edit: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let _lock = self.log.lock()?;
        self.refresh()?;
        edit(self)
    }

    pub fn commit(&mut self, change: Change) -> io::Result<()> {
        self.log.append(&(SystemTime::now(), change))?;
        self.refresh().map(drop)
    }

    /// Gives a new volume its serial number, and an ID from that unless it has one.
    pub fn number(&self, volume: Volume) -> Volume {
        let serial = self.ever_created + 1;
        let id = if volume.id.is_empty() { format!("vol-{serial}") } else { volume.id };
        Volume { id, serial, ..volume }
    }

    /// By ID.
    pub fn volumes(&self) -> &BTreeMap<String, Volume> {
        &self.volumes
    }

    pub fn volume_named(&self, name: &str) -> Option<&Volume> {
        self.volumes.get(self.ids_by_name.get(name)?)
    }

    /// By ID.
    pub fn snapshots(&self) -> &BTreeMap<String, Snapshot> {
        &self.snapshots
    }

    /// A number that no snapshot has had.
    pub fn next_snapshot(&self) -> u64 {
        self.ever_taken + 1
    }

    pub fn size_of(&self, source: &Source) -> Option<i64> {
        match source {
            Source::Snapshot(id) => self.snapshots.get(id).map(|snapshot| snapshot.bytes),
            Source::Volume(id) => self.volumes.get(id).map(|volume| volume.bytes),
        }
    }

    pub fn pools(&self, name: &str) -> impl Iterator<Item = &Usage> {
        self.pools.get(name).into_iter().flat_map(BTreeMap::values)
    }

    pub fn pool(&self, name: &str, segment: &Segment) -> Option<&Usage> {
        self.pools.get(name)?.get(segment)
    }

    /// The pool of this name that can be reached from `segment`.
    pub fn pool_reaching(&self, name: &str, segment: &Segment) -> Option<&Usage> {
        self.pool(name, segment)
            .or_else(|| self.pools(name).find(|usage| is_subset(&usage.pool.segment, segment)))
    }

    fn apply(&mut self, time: SystemTime, change: Change) {
        match change {
            Change::PutPool(pool) => {
                let pools = self.pools.entry(pool.name.clone()).or_default();
                let old = pools.remove(&pool.segment).map(|old| (old.history, old.used_by_disk));
                let (history, used_by_disk) = old.unwrap_or_default();
                let usage = Usage { pool, history, used_by_disk };
                pools.insert(usage.pool.segment.clone(), usage);
            }
            Change::PutVolume(volume) => {
                let old_bytes = self.volumes.get(&volume.id).map(|old| old.bytes);
                if old_bytes.is_none() {
                    self.ever_created += 1;
                    self.ids_by_name.insert(volume.name.clone(), volume.id.clone());
                }
                self.charge(time, &volume, volume.bytes - old_bytes.unwrap_or(0));
                self.volumes.insert(volume.id.clone(), volume);
            }
            Change::RemoveVolume(id) => {
                if let Some(volume) = self.volumes.remove(&id) {
                    self.ids_by_name.remove(&volume.name);
                    self.charge(time, &volume, -volume.bytes);
                }
            }
            Change::PutSnapshot(snapshot) => {
                self.ever_taken += 1;
                self.snapshots.insert(snapshot.id.clone(), snapshot);
            }
            Change::RemoveSnapshot(id) => drop(self.snapshots.remove(&id)),
        }
    }

    fn charge(&mut self, time: SystemTime, volume: &Volume, bytes: i64) {
        let pools = self.pools.get_mut(&volume.pool);
        if let Some(usage) = pools.and_then(|pools| pools.get_mut(&volume.segment)) {
            usage.history.push((time, used(&usage.history) + bytes));
            *usage.used_by_disk.entry(volume.disk).or_default() += bytes;
        }
    }
}

pub(super) fn is_subset(part: &BTreeMap<String, String>, whole: &BTreeMap<String, String>) -> bool {
    part.iter().all(|(key, value)| whole.get(key) == Some(value))
}
