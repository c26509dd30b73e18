//! What must hold after every write and every driver call. See `progress` for the end of a run.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;

use super::backend::Volume;
use super::replica::Process;
use super::store::{ATTACHMENTS, JOURNALS, Object, VOLUMES};
use super::world::{DRIVER, Holder, World, entries, entry_name, handle, is_retained, recorded_ids};
use crate::base::config::ElectionConfig;
use crate::base::part::Part;
use crate::clients::election::lease_name;

/// How many volumes one leader may discard in a zone while no PV goes: each of a run's pods may
/// have a trial, and another once a promise has ended.
const MAX_DISCARDS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    /// No backend volume without a PV, a journal entry or a report, unless a restore orphaned it.
    /// No snapshot without a content or a report, unless it was retained.
    NoLeak,
    /// No report of a possible leak without a lasting fault, a restore or a change of request.
    NoFalseAlarm,
    /// A bound or Retain volume is never deleted, and no claim is bound to a deleted one.
    /// A snapshot is deleted only once its content is released and deleted, under the policy Delete,
    /// and no other content with that policy still has it.
    NoLostData,
    /// A volume that was ever bound is deleted only through its own PV's reclaim policy.
    OnlyReclaimDeletes,
    /// A pod that does not fit causes no endless round of creates and deletes.
    FewTrials,
    /// A pod gets all of its PVs or none. A fault can end a trial early, so only calm runs check it.
    WholePods,
    /// No attachment without its VolumeAttachment.
    NoStrayAttachment,
    /// A volume is not unpublished from a node whose VolumeAttachment says that it is attached.
    NoLostAttachment,
    /// No driver call starts without the Lease.
    OneActor,
    /// Every claim and attachment that can be served is served in time, whatever stays broken.
    Served,
    /// Once the passing faults stop, everything that can be cleaned up is.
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
            self.violate(Invariant::NoLeak, format!("{name} has no PV, entry or report"));
        }
        if let Some(detail) = self.stray_attachment() {
            self.violate(Invariant::NoStrayAttachment, detail);
        }
        self.check_snapshots();
    }

    pub fn unaccounted_volume(&self) -> Option<String> {
        let unaccounted = self.backend.volumes.iter().find(|volume| !self.accounts_for(volume));
        unaccounted.map(|volume| format!("{} ({})", volume.name, volume.id))
    }

    fn accounts_for(&self, volume: &Volume) -> bool {
        self.pv_of(volume).is_some()
            || volume.is_orphan
            || volume.is_in_use_elsewhere
            || self.retained.contains(&volume.id)
            || self.reports.all.contains(&volume.name)
            || self.has_entry(&volume.name)
    }

    pub fn has_entry(&self, name: &str) -> bool {
        let journals = self.store.all(JOURNALS);
        journals.iter().flat_map(|journal| entries(journal)).any(|entry| entry_name(entry) == name)
    }

    pub fn pv_of(&self, volume: &Volume) -> Option<Arc<Object>> {
        self.store.get(VOLUMES, &volume.name).filter(|pv| handle(pv) == volume.id)
    }

    pub fn attachments_of(&self, pv: &str) -> Vec<Arc<Object>> {
        let mut attachments = self.store.all(ATTACHMENTS);
        attachments.retain(|attachment| attachment.text("/spec/source/persistentVolumeName") == pv);
        attachments
    }

    /// The node IDs that a volume is published to, and that no VolumeAttachment will unpublish.
    pub fn stray_ids(&self, volume: &Volume) -> Vec<String> {
        let is_recorded = |id: &String| {
            let attachments = self.attachments_of(&volume.name);
            attachments.iter().any(|attachment| recorded_ids(attachment).contains(id))
        };
        volume.nodes.iter().filter(|id| !is_recorded(id)).cloned().collect()
    }

    fn stray_attachment(&self) -> Option<String> {
        self.backend.volumes.iter().find_map(|volume| {
            let id = self.stray_ids(volume).pop()?;
            Some(format!("{} is published to {id} with no VolumeAttachment", volume.name))
        })
    }

    /// Called as DeleteVolume is about to take effect.
    pub fn check_deletion(&mut self, id: &str) {
        let Some(volume) = self.backend.volume(id) else { return };
        let pv = self.pv_of(volume);
        let is_in = |phase| pv.as_ref().is_some_and(|pv| pv.text("/status/phase") == phase);
        if self.retained.contains(id) || is_in("Bound") || pv.as_deref().is_some_and(is_retained) {
            self.violate(Invariant::NoLostData, format!("{id} is bound or retained, yet deleted"));
        } else if volume.was_bound && !is_in("Released") {
            let detail = format!("{id} was once bound, and is deleted with no released PV");
            self.violate(Invariant::OnlyReclaimDeletes, detail);
        } else if volume.is_in_use_elsewhere {
            let detail = format!("{id} is deleted, though its own PV is in another cluster");
            self.violate(Invariant::OnlyReclaimDeletes, detail);
        } else if pv.is_some() {
            self.discards.clear();
        } else {
            let zone = volume.zone.clone();
            let count = self.discards.entry(zone.clone()).or_default();
            *count += 1;
            if *count > MAX_DISCARDS {
                self.violate(Invariant::FewTrials, format!("{zone} has one discard after another"));
            }
        }
    }

    /// Called as a claim is about to be bound.
    pub fn check_binding(&mut self, pv: &Object) {
        if let Ok(volume) = self.backend.by_id(handle(pv)) {
            (volume.was_bound, volume.is_orphan) = (true, false);
        } else if !self.deleted_before_restore.contains(handle(pv)) {
            let detail = format!("{} is bound, but {} is gone", pv.name(), handle(pv));
            self.violate(Invariant::NoLostData, detail);
        }
    }

    /// Called as ControllerUnpublishVolume starts.
    pub fn check_unpublish(&mut self, id: &str, node_id: &String) {
        let volume = self.backend.volume(id).filter(|volume| volume.nodes.contains(node_id));
        let Some((volume, node)) = volume.zip(self.backend.find_machine(node_id).ok()) else {
            return;
        };
        let victim = self.store.get(ATTACHMENTS, &attachment_name(&volume.name, node));
        if let Some(victim) = victim.filter(|victim| {
            !victim.is_terminating()
                && is_attached(victim)
                && recorded_ids(victim).contains(node_id)
        }) {
            let detail = format!("{} is attached, yet {node_id} is unpublished", victim.name());
            self.violate(Invariant::NoLostAttachment, detail);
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
            self.discards.clear();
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
}

pub fn attachment_name(volume: &str, node: &str) -> String {
    format!("{volume}-on-{node}")
}

pub fn is_attached(attachment: &Object) -> bool {
    attachment.value["status"]["attached"] == Value::Bool(true)
}
