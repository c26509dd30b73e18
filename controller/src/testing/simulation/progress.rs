//! What the controller still owes, given what stays broken.
//!
//! Whether something can be done is judged from the cluster and the backend alone, and never from
//! the controller's own state. What the Go sidecars could not do either is not owed.

use super::backend::{LARGEST_VOLUME, Volume, WRONG_SERVER};
use super::invariants::is_attached;
use super::kubernetes::LATE;
use super::scheduler::{is_unbound, request};
use super::store::{
    ATTACHMENTS, CLAIMS, CLASSES, CONTENTS, GROUP_CONTENTS, JOURNALS, Object, SNAPSHOTS, VOLUMES,
};
use super::world::{
    NODES, World, entries, entry_name, handle, is_given_up, is_retained, volume_name,
};
use crate::base::names::SELECTED_NODE;

/// Says what is wrong with an object, if anything.
type Check = fn(&World, &Object) -> Option<&'static str>;

impl World {
    /// What users wait for, and can get.
    pub fn unserved(&self) -> Vec<String> {
        let mut all = self.faults(CLAIMS, Self::claim_fault);
        all.extend(self.faults(ATTACHMENTS, Self::attachment_fault));
        all.extend(self.faults(CONTENTS, Self::content_fault));
        all.extend(self.faults(GROUP_CONTENTS, Self::content_fault));
        all
    }

    /// Something that is still left to do, be it for a user or to clean up.
    pub fn unsettled(&self) -> Option<String> {
        let first = |resource: &str, check: Check| self.faults(resource, check).pop();
        (self.unserved().pop())
            .or_else(|| first(CLAIMS, Self::source_fault))
            .or_else(|| first(SNAPSHOTS, Self::source_fault))
            .or_else(|| first(CONTENTS, Self::stuck_content))
            .or_else(|| first(GROUP_CONTENTS, Self::stuck_content))
            .or_else(|| first(VOLUMES, Self::volume_fault))
            .or_else(|| first(JOURNALS, Self::journal_fault))
            .or_else(|| self.unaccounted_volume().map(|name| format!("{name} has no PV")))
    }

    fn faults(&self, resource: &str, check: Check) -> Vec<String> {
        let describe = |object: &Object| {
            check(self, object).map(|fault| format!("{resource}/{} {fault}", object.name()))
        };
        self.store.all(resource).iter().filter_map(|object| describe(object)).collect()
    }

    /// The backend's volume behind a PV.
    pub fn volume_behind(&self, pv: &str) -> Option<&Volume> {
        self.backend.volume(handle(self.store.get(VOLUMES, pv)?.as_ref()))
    }

    /// The same, unless the PV is being deleted.
    fn usable_volume(&self, pv: &str) -> Option<&Volume> {
        self.store.get(VOLUMES, pv).filter(|pv| !pv.is_terminating())?;
        self.volume_behind(pv)
    }

    fn claim_fault(&self, claim: &Object) -> Option<&'static str> {
        if claim.is_terminating() {
            None
        } else if is_unbound(claim) {
            self.can_be_made(claim).then_some("is not bound")
        } else if claim.bytes("/status/capacity/storage") < Some(request(claim)) {
            self.volume_behind(claim.text("/spec/volumeName")).map(|_| "is not expanded")
        } else {
            None
        }
    }

    fn can_be_made(&self, claim: &Object) -> bool {
        let class = self.store.get(CLASSES, claim.text("/spec/storageClassName"));
        class.is_some_and(|class| class.value["parameters"].get(WRONG_SERVER).is_none())
            && request(claim) <= LARGEST_VOLUME
            && self.has_its_source(claim)
            && !self.is_blocked_by_orphan(claim)
            && NODES.into_iter().any(|node| self.fits(claim, node))
    }

    fn has_its_source(&self, claim: &Object) -> bool {
        let name = claim.text("/spec/dataSource/name");
        let live = |resource| self.store.get(resource, name).filter(|o| !o.is_terminating());
        match claim.text("/spec/dataSource/kind") {
            "" => true,
            "VolumeSnapshot" => {
                live(SNAPSHOTS).is_some_and(|source| self.backend.snapshots.contains(source.uid()))
            }
            _ => live(CLAIMS).is_some_and(|source| {
                self.usable_volume(source.text("/spec/volumeName")).is_some()
            }),
        }
    }

    /// The claim's name is taken by a volume elsewhere, of which nothing in the cluster knows.
    fn is_blocked_by_orphan(&self, claim: &Object) -> bool {
        self.backend.named(&volume_name(claim)).is_some_and(|volume| {
            let is_elsewhere = volume.is_local && volume.zone != claim.annotation(SELECTED_NODE);
            volume.is_orphan && (is_elsewhere || self.backend.is_dead(&volume.zone))
        })
    }

    /// Whether a node has room for the claim and for the others of its pod.
    fn fits(&self, claim: &Object, node: &str) -> bool {
        if claim.text("/spec/storageClassName") != LATE {
            return self.backend.room(node) >= request(claim);
        }
        let claims = self.claims_placed_with(claim);
        let unbound = claims.iter().filter(|claim| is_unbound(claim));
        claims.iter().all(|claim| self.reaches(claim, node) && !self.is_blocked_by_orphan(claim))
            && self.backend.can_hold(node, unbound.map(|claim| request(claim)).collect())
    }

    fn attachment_fault(&self, attachment: &Object) -> Option<&'static str> {
        let node = attachment.text("/spec/nodeName");
        if self.backend.is_dead(node) {
            return None;
        }
        if attachment.is_terminating() {
            return Some("is not detached");
        }
        let volume = self.usable_volume(attachment.text("/spec/source/persistentVolumeName"))?;
        let mut nodes = volume.nodes.iter().filter_map(|id| self.backend.find_machine(id).ok());
        (!is_attached(attachment) || !nodes.any(|known| known == node)).then_some("is not attached")
    }

    /// Only a claim that still waits for its copy may keep a source from going.
    fn source_fault(&self, source: &Object) -> Option<&'static str> {
        let is_needed =
            self.store.all(CLAIMS).iter().any(|claim| {
                is_unbound(claim) && claim.text("/spec/dataSource/name") == source.name()
            });
        (source.is_terminating() && !is_needed).then_some("is stuck on a finalizer")
    }

    fn volume_fault(&self, pv: &Object) -> Option<&'static str> {
        let volume = self.backend.volume(handle(pv));
        let is_in_use =
            pv.text("/status/phase") == "Bound" || !self.attachments_of(pv.name()).is_empty();
        if volume.is_none() && !self.deleted_before_restore.contains(handle(pv)) {
            Some("has no backend volume")
        } else if is_in_use {
            None
        } else if is_retained(pv) {
            pv.is_terminating().then_some("is stuck on a finalizer")
        } else if volume.is_some_and(|volume| volume.is_unreachable) {
            None
        } else {
            Some("is neither bound nor deleted")
        }
    }

    fn journal_fault(&self, journal: &Object) -> Option<&'static str> {
        entries(journal)
            .any(|entry| !is_given_up(entry) && !self.may_never_settle(entry_name(entry)))
            .then_some("has an open entry")
    }
}
