//! The controller's reports of possible leaks, each of which must have a cause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::invariants::Invariant;
use super::store::{CLAIMS, JOURNALS, Object, SNAPSHOTS};
use super::world::{World, entries, entry_name, is_given_up, volume_name};
use crate::base::clock;
use crate::base::names::SELECTED_NODE;

/// How long the controller keeps a source for a request whose claim is gone.
const SOURCE_HOLD: Duration = Duration::from_mins(1);

/// Volumes are known by their names here.
#[derive(Default)]
pub struct Reports {
    /// The volumes that an event or a stored entry has reported.
    pub all: BTreeSet<String>,
    /// Those that an event has reported.
    pub announced: BTreeSet<String>,
    /// Those whose entries were copied in from another cluster.
    pub copied: BTreeSet<String>,
    /// Those that have come to need another request than at first.
    pub changed: BTreeSet<String>,
    /// How many unpublishes were reported as given up.
    pub unpublishes: u32,
    /// The IDs that a node has had and has lost.
    pub former_ids: BTreeSet<String>,
    first_nodes: BTreeMap<String, String>,
    /// The journal objects that have been stored.
    journals: BTreeSet<String>,
}

impl Reports {
    pub fn note_claim(&mut self, claim: &Object) {
        let (name, node) = (volume_name(claim), claim.annotation(SELECTED_NODE));
        match self.first_nodes.get(&name) {
            Some(first) if first != node => drop(self.changed.insert(name)),
            None if !node.is_empty() => drop(self.first_nodes.insert(name, node.to_owned())),
            _ => {}
        }
    }
}

impl World {
    pub fn note_event(&mut self, event: &Value) {
        if event["reason"] != "PossibleLeak" || event["type"] != "Warning" {
            return;
        }
        let message = event["message"].as_str().unwrap();
        self.log(format_args!("event: {message}"));
        if event["involvedObject"]["kind"].as_str().is_some_and(|kind| kind.ends_with("Content")) {
            return self.note_snapshot_report(event["involvedObject"]["name"].as_str().unwrap());
        }
        if event["involvedObject"]["kind"] == "PersistentVolume" {
            return self
                .unpublish_by_hand(event["involvedObject"]["name"].as_str().unwrap(), message);
        }
        let mut words = message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let name = words.find(|word| word.starts_with("pvc-")).expect("a report names its volume");
        self.reports.announced.insert(name.to_owned());
        self.note_report(name);
    }

    /// A detach may give up on a node's former ID, if it says so. An administrator sees to it.
    fn unpublish_by_hand(&mut self, pv: &str, message: &str) {
        let id = message.split([' ', ',']).find(|word| word.starts_with("id-"));
        let id = id.expect("a report names its node ID");
        self.reports.unpublishes += 1;
        if !self.reports.former_ids.contains(id) {
            self.violate(Invariant::NoFalseAlarm, format!("{id} is reported, and is no former ID"));
        }
        for volume in self.backend.volumes.iter_mut().filter(|volume| volume.name == pv) {
            volume.nodes.remove(id);
        }
    }

    /// An entry that was given up has a Cleanup row, also if a crash loses its event.
    pub fn note_journal(&mut self, journal: &Object) {
        for entry in entries(journal).filter(|entry| is_given_up(entry)) {
            self.note_report(entry_name(entry));
        }
        // A dead leader's object can arrive after its successor has let the source go. Its request
        // was never sent, but a later leader cannot know that, and repeats it in vain.
        if self.reports.journals.insert(journal.name().to_owned()) {
            for entry in entries(journal) {
                let Some(source) = entry["source"]["name"].as_str() else { continue };
                if [CLAIMS, SNAPSHOTS].iter().all(|kind| self.store.get(kind, source).is_none()) {
                    self.backend.troubled.insert(entry_name(entry).to_owned());
                }
            }
        }
    }

    /// A request may lose its source once it has had [`SOURCE_HOLD`], and then fails for ever.
    pub fn note_source_gone(&mut self, source: &Object) {
        for journal in self.store.all(JOURNALS) {
            for entry in entries(&journal).filter(|entry| entry["source"]["name"] == source.name())
            {
                let opened: Timestamp = entry["opened"].as_str().unwrap().parse().unwrap();
                if opened + SOURCE_HOLD <= clock::now() {
                    self.backend.troubled.insert(entry_name(entry).to_owned());
                }
            }
        }
    }

    fn note_report(&mut self, name: &str) {
        let is_new = self.reports.all.insert(name.to_owned());
        if is_new && !self.may_never_settle(name) && !self.reports.changed.contains(name) {
            self.violate(Invariant::NoFalseAlarm, format!("{name} is reported for no cause"));
        }
    }

    /// Whether something that lasts may keep the driver from ever answering a stored request.
    pub fn may_never_settle(&self, name: &str) -> bool {
        self.restores > 0
            || self.backend.troubled.contains(name)
            || self.reports.copied.contains(name)
    }
}
