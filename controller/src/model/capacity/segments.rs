//! The segments of the nodes that the driver runs on, and what each one holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use smol_str::SmolStr;

use crate::cache::topology::Segment;

/// Stands for a segment while it has nodes. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId(pub u64);

#[derive(Debug)]
pub struct Members {
    pub labels: Segment,
    pub nodes: u32,
    pub pending_claims: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Volumes {
    pub count: u32,
    pub bytes: i128,
}

impl Volumes {
    /// Counts a PV in (`sign` 1) or out (-1).
    pub fn add(&mut self, bytes: i64, sign: i32) {
        self.count = self.count.saturating_add_signed(sign);
        self.bytes += i128::from(bytes) * i128::from(sign);
    }
}

/// What a node's move did to the set of segments.
#[derive(Debug, Default)]
pub struct Move {
    pub added: Option<SegmentId>,
    pub removed: Option<(SegmentId, Segment)>,
}

#[derive(Debug, Default)]
pub struct Segments {
    members: BTreeMap<SegmentId, Members>,
    ids: BTreeMap<Segment, SegmentId>,
    /// Hashed, since the extender looks up every node for every pod. It is never iterated.
    nodes: HashMap<SmolStr, SegmentId>,
    /// The one segment of a driver without topology, or of a per-node instance.
    only: Option<SegmentId>,
    next_id: u64,
    /// By affinity term and by node name: both can come before their segment, or outlast it.
    volumes: BTreeMap<Segment, Volumes>,
    pending_claims: BTreeMap<SmolStr, u32>,
    /// The segments whose counts have changed.
    pub changed: BTreeSet<SegmentId>,
}

impl Segments {
    /// With `only`, that segment exists for good and every node is taken to be in it.
    pub fn new(only: Option<Segment>) -> Self {
        let mut segments = Self::default();
        segments.only = only.map(|labels| segments.add(labels));
        segments
    }

    pub fn get(&self, id: SegmentId) -> Option<&Members> {
        self.members.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SegmentId, &Members)> {
        self.members.iter().map(|(&id, members)| (id, members))
    }

    pub fn id(&self, labels: &Segment) -> Option<SegmentId> {
        self.ids.get(labels).copied()
    }

    pub fn of_node(&self, node: &str) -> Option<SegmentId> {
        self.only.or_else(|| self.nodes.get(node).copied())
    }

    /// The segments that a volume with these topology terms lives in, as far as they tell; sorted.
    pub fn matching(&self, terms: &[Segment]) -> Vec<SegmentId> {
        let mut found = BTreeSet::from_iter(self.only);
        for term in terms {
            match self.id(term) {
                Some(id) => drop(found.insert(id)),
                None => found.extend(
                    self.ids.iter().filter(|(own, _)| term.is_subset_of(own)).map(|(_, &id)| id),
                ),
            }
        }
        found.into_iter().collect()
    }

    pub fn volumes(&self, labels: &Segment) -> Volumes {
        self.volumes.get(labels).copied().unwrap_or_default()
    }

    /// Puts a node in the segment with these labels, or in none.
    pub fn place(&mut self, node: &SmolStr, labels: Option<Segment>) -> Move {
        let mut moved = Move::default();
        let new = labels.map(|labels| {
            self.id(&labels).unwrap_or_else(|| *moved.added.insert(self.add(labels)))
        });
        let old = match new {
            Some(id) => self.nodes.insert(node.clone(), id),
            None => self.nodes.remove(node),
        };
        if old == new {
            return moved;
        }
        let claims = self.pending_claims.get(node).copied().unwrap_or(0);
        if let Some(members) = new.and_then(|id| self.replan(id)) {
            members.nodes += 1;
            members.pending_claims += claims;
        }
        if let Some(members) = old.and_then(|id| self.replan(id)) {
            members.nodes -= 1;
            members.pending_claims -= claims;
            if members.nodes == 0 && old != self.only {
                moved.removed = old.and_then(|id| self.remove(id));
            }
        }
        moved
    }

    /// Counts a PV in (`sign` 1) or out (-1). One with no affinity is in the empty segment.
    pub fn count_volume(&mut self, affinity: &[Segment], bytes: i64, sign: i32) {
        let everywhere = affinity.is_empty().then(Segment::default);
        for term in affinity.iter().chain(&everywhere) {
            let volumes = self.volumes.entry(term.clone()).or_default();
            volumes.add(bytes, sign);
            if volumes.count == 0 {
                self.volumes.remove(term);
            }
            self.changed.extend(self.id(term));
        }
    }

    /// Counts an unbound claim with this selected node in (`sign` 1) or out (-1).
    pub fn count_claim(&mut self, node: &SmolStr, sign: i32) {
        let count = self.pending_claims.entry(node.clone()).or_default();
        *count = count.saturating_add_signed(sign);
        if *count == 0 {
            self.pending_claims.remove(node);
        }
        if let Some(members) = self.nodes.get(node).copied().and_then(|id| self.replan(id)) {
            members.pending_claims = members.pending_claims.saturating_add_signed(sign);
        }
    }

    fn replan(&mut self, id: SegmentId) -> Option<&mut Members> {
        self.changed.insert(id);
        self.members.get_mut(&id)
    }

    fn add(&mut self, labels: Segment) -> SegmentId {
        let id = SegmentId(self.next_id);
        self.next_id += 1;
        self.ids.insert(labels.clone(), id);
        self.members.insert(id, Members { labels, nodes: 0, pending_claims: 0 });
        self.changed.insert(id);
        id
    }

    fn remove(&mut self, id: SegmentId) -> Option<(SegmentId, Segment)> {
        let labels = self.members.remove(&id)?.labels;
        self.ids.remove(&labels);
        Some((id, labels))
    }
}
