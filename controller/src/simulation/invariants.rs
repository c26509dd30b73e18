//! What must hold after every write and every driver call, and what must hold in the end.

use std::collections::BTreeSet;

use serde_json::Value;
use tokio::time::Instant;

use super::replica::Process;
use super::store::{ATTACHMENTS, CLAIMS, JOURNALS, Object, SNAPSHOTS, VOLUMES};
use super::world::{DRIVER, Holder, World, handle, is_retained, journaled};
use crate::config::{ElectionConfig, Part};
use crate::election::lease_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// No backend volume without a PV or an open journal entry.
    NoLeak,
    /// A bound or Retain volume is never deleted, and no claim is bound to a deleted one.
    NoLostData,
    /// No attachment without its VolumeAttachment.
    NoStrayAttachment,
    /// No driver call starts without the Lease.
    OneActor,
    /// Once the faults stop, everything settles.
    Settles,
    /// The controller neither panics nor exits.
    StaysUp,
}

#[derive(Debug)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

impl World {
    pub fn violate(&mut self, invariant: Invariant, detail: String) {
        self.log(format_args!("VIOLATION of {invariant:?}: {detail}"));
        self.violation.get_or_insert(Violation { invariant, detail });
    }

    pub fn check_safety(&mut self) {
        if self.violation.is_some() {
            return;
        }
        // Without the journal a volume is unaccounted for as a matter of course, for a moment.
        if self.has_journal
            && let Some(name) = self.unaccounted_volume()
        {
            self.violate(Invariant::NoLeak, format!("{name} has no PV and no journal entry"));
        }
        if let Some(detail) = self.stray_attachment() {
            self.violate(Invariant::NoStrayAttachment, detail);
        }
    }

    pub fn unaccounted_volume(&self) -> Option<String> {
        let journals = self.store.all(JOURNALS);
        let mut volumes = self.backend.volumes.iter();
        let unaccounted = volumes.find(|(name, volume)| {
            self.store.get(VOLUMES, name).is_none_or(|pv| handle(&pv) != volume.id)
                && !self.retained.contains(&volume.id)
                && !journals.iter().flat_map(|j| journaled(j)).any(|entry| entry == *name)
        });
        unaccounted.map(|(name, _)| name.clone())
    }

    fn stray_attachment(&self) -> Option<String> {
        self.backend.volumes.iter().find_map(|(name, volume)| {
            let stray = volume.nodes.iter().find(|id| {
                self.store.get(ATTACHMENTS, &attachment_name(name, node_of(id))).is_none()
            });
            stray.map(|id| format!("{name} is published to {id} with no VolumeAttachment"))
        })
    }

    /// Called as DeleteVolume is about to take effect.
    pub fn check_deletion(&mut self, id: &str) {
        let in_use = |pv: &Object| is_retained(pv) || pv.text("/status/phase") == "Bound";
        if self.retained.contains(id)
            || self.store.all(VOLUMES).iter().any(|pv| handle(pv) == id && in_use(pv))
        {
            self.violate(Invariant::NoLostData, format!("{id} is bound or retained, yet deleted"));
        }
    }

    /// Called as a claim is about to be bound.
    pub fn check_binding(&mut self, pv: &Object) {
        if self.backend.volumes.get(pv.name()).is_none_or(|volume| volume.id != handle(pv)) {
            let detail = format!("{} is bound, but {} is gone", pv.name(), handle(pv));
            self.violate(Invariant::NoLostData, detail);
        }
    }

    pub fn note_live_read(&mut self, pv: &Object) {
        if pv.text("/status/phase") == "Released" && !is_retained(pv) {
            self.condemned.insert(pv.uid().to_owned());
        }
    }

    pub fn note_lease(&mut self, process: &Process, lease: &Object) {
        let name = lease.name().to_owned();
        if lease.text("/spec/holderIdentity").is_empty() {
            self.holders.remove(&name);
            return self.log(format_args!("{process}: released {name}"));
        }
        let holder = Holder { process: process.id, renewed: Instant::now() };
        if self.holders.insert(name.clone(), holder).is_none_or(|old| old.process != process.id) {
            self.log(format_args!("{process}: took {name}"));
        }
    }

    /// Called as a driver call starts.
    pub fn check_lease(&mut self, process: &Process, part: Part, method: &str) {
        let duration = ElectionConfig::default().lease_duration;
        let holder = self.holders.get(&lease_name(part, DRIVER));
        if !holder.is_some_and(|h| h.process == process.id && h.renewed.elapsed() < duration) {
            self.violate(Invariant::OneActor, format!("{process} calls {method} with no Lease"));
        }
    }

    /// Something that is still left to do.
    pub fn unsettled(&self) -> Option<String> {
        let first = |resource: &str, fault: &dyn Fn(&Object) -> Option<&'static str>| {
            self.store.all(resource).iter().find_map(|object| {
                let fault =
                    if object.is_terminating() { self.lingers(object) } else { fault(object) };
                Some(format!("{resource}/{} {}", object.name(), fault?))
            })
        };
        first(CLAIMS, &|claim| self.claim_fault(claim))
            .or_else(|| first(VOLUMES, &|pv| self.volume_fault(pv)))
            .or_else(|| first(ATTACHMENTS, &|attachment| self.attachment_fault(attachment)))
            .or_else(|| first(SNAPSHOTS, &|_| None))
            .or_else(|| first(JOURNALS, &|j| journaled(j).next().map(|_| "has an open entry")))
            .or_else(|| self.unaccounted_volume().map(|name| format!("{name} has no PV")))
    }

    /// Only a PV that is still bound may stay terminating.
    fn lingers(&self, object: &Object) -> Option<&'static str> {
        let bound = !handle(object).is_empty() && object.text("/status/phase") == "Bound";
        (!bound).then_some("is stuck on a finalizer")
    }

    fn claim_fault(&self, claim: &Object) -> Option<&'static str> {
        let bytes = |pointer| chandler_crds::quantity::parse(claim.text(pointer)).ok();
        if claim.text("/status/phase") != "Bound" {
            Some("is not bound")
        } else if bytes("/status/capacity/storage") < bytes("/spec/resources/requests/storage") {
            Some("is not expanded")
        } else {
            None
        }
    }

    fn volume_fault(&self, pv: &Object) -> Option<&'static str> {
        if self.backend.volumes.get(pv.name()).is_none_or(|volume| volume.id != handle(pv)) {
            Some("has no backend volume")
        } else if pv.text("/status/phase") != "Bound" && !is_retained(pv) {
            Some("is neither bound nor deleted")
        } else {
            None
        }
    }

    fn attachment_fault(&self, attachment: &Object) -> Option<&'static str> {
        let pv = attachment.text("/spec/source/persistentVolumeName");
        if self.store.get(VOLUMES, pv).is_none_or(|pv| pv.is_terminating()) {
            return None;
        }
        let nodes = self.backend.volumes.get(pv).into_iter().flat_map(|volume| &volume.nodes);
        let published = BTreeSet::from_iter(nodes.map(|id| node_of(id)));
        let attached = attachment.value["status"]["attached"] == Value::Bool(true);
        (!attached || !published.contains(attachment.text("/spec/nodeName")))
            .then_some("is not attached")
    }
}

pub fn attachment_name(volume: &str, node: &str) -> String {
    format!("{volume}-on-{node}")
}

/// A node's ID is its name and a number, which changes when the machine is replaced.
fn node_of(id: &str) -> &str {
    id.split_once('#').unwrap().0
}
