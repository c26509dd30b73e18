//! What the snapshotter knows beyond the contents themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::time::Instant;

use crate::cache::content::{Member, Target};
use crate::clients::cluster::Uid;

/// The maps are by the content's UID. A ready content is in none of them.
#[derive(Default)]
pub struct SnapshotterMemory {
    /// When this term began.
    pub began: Timestamp,
    pub last_creates: BTreeMap<Uid, LastCreate>,
    pub uploads: BTreeMap<Uid, Upload>,
    /// The uploads that are old enough to share a budget of polls.
    pub long_uploads: BTreeSet<Uid>,
    pub holds: BTreeMap<(Uid, Obstacle), Hold>,
}

/// How a content's last create ended, for as long as the content may not show it. Its annotation
/// can be lost too: the snapshot controller writes all annotations from its own cache.
#[derive(Clone, Debug)]
pub enum LastCreate {
    /// It, or one before it, may have made a snapshot.
    Unanswered,
    /// No snapshot was made.
    Refused,
    Answered(Arc<Answer>),
}

/// What the driver says of a snapshot or a group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub handle: SmolStr,
    pub is_ready: bool,
    pub time: Option<Timestamp>,
    pub size: Option<i64>,
    /// The group that a snapshot is part of. Only a look-up tells.
    pub group: Option<SmolStr>,
    /// A group's snapshots. Only a create tells.
    pub members: Vec<Member>,
}

/// A snapshot that exists and is not ready.
pub struct Upload {
    pub next_poll: Instant,
    /// What the last call carried, so that a poll asks nothing of kube-apiserver.
    pub secrets: Option<BTreeMap<String, String>>,
}

/// What can hold up a content's deletion. Each has a time limit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    DriverCall,
    /// The event that reports a possible leak.
    Report,
}

/// Since when an [`Obstacle`] has failed.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub failing_since: Instant,
    pub failures: u32,
    /// When the first final error came.
    pub refused_since: Option<Instant>,
}

impl SnapshotterMemory {
    pub fn forget(&mut self, content: &Uid) {
        self.last_creates.remove(content);
        self.uploads.remove(content);
        self.long_uploads.remove(content);
        for obstacle in [Obstacle::DriverCall, Obstacle::Report] {
            self.holds.remove(&(content.clone(), obstacle));
        }
    }
}

impl Answer {
    pub fn target(&self) -> Target {
        let members = self.members.iter().map(|member| member.snapshot_handle.clone());
        Target { handle: self.handle.clone(), members: members.collect() }
    }
}
