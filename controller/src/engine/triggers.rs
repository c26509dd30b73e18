//! Which operations a change can start, and which topics it changes.
//!
//! An unfinished operation is woken through the topics that its plan read. An idle one has no
//! topics, so each change names the keys that it can bring to life.

use super::plan::plan;
use super::{Halt, State, View};
use crate::cache::{Change, Claim, Delta, Finalizer, Snapshot, Source, SourceKind, Volume};
use crate::cluster::ObjectKey;
use crate::config::Part;
use crate::journal;
use crate::queue::{Key, Topic};

/// The keys to plan and the topics to notify for one change.
#[derive(Default)]
struct Effects {
    keys: Vec<Key>,
    topics: Vec<Topic>,
}

impl State {
    pub(super) fn observe(&mut self, change: &Change) {
        crate::capacity::observe(self, change);
        journal::observe(self, change);
        match change {
            Change::Snapshot(delta) => self.note_protection(delta),
            Change::Attachment(Delta { new: Some(new), .. }) => {
                crate::attach::note_doubt(self, new)
            }
            Change::Claim(Delta { old: Some(old), new })
                if new.as_ref().is_none_or(|new| new.meta.id != old.meta.id) =>
            {
                self.forget_resize_marks(old.meta.key());
            }
            Change::Attachment(Delta { old: Some(old), new: None }) => {
                self.forced_attachments.remove(old.meta.name());
            }
            _ => {}
        }
        let Effects { mut keys, mut topics } = self.effects(change);
        topics.sort_unstable();
        topics.dedup();
        keys.extend(topics.iter().flat_map(|topic| self.queue.readers(topic)));
        keys.sort_unstable();
        keys.dedup();
        for key in &keys {
            self.touch(key);
        }
    }

    fn effects(&self, change: &Change) -> Effects {
        let mut effects = Effects::default();
        let Effects { keys, topics } = &mut effects;
        match change {
            Change::Claim(delta) => delta.sides().for_each(|claim| {
                keys.extend(claim_keys(claim));
                topics.push(Topic::Claim(claim.meta.key().clone()));
            }),
            Change::Volume(delta) => delta.sides().for_each(|volume| {
                keys.extend(volume_keys(volume));
                topics.push(Topic::Volume(volume.meta.name().clone()));
                topics.extend(volume.csi.as_ref().map(|csi| Topic::Handle(csi.handle.clone())));
            }),
            Change::Attachment(delta) => delta.sides().for_each(|attachment| {
                keys.push(Key::Attachment(attachment.meta.name().clone()));
                keys.extend(attachment.volume_name().cloned().map(Key::ReleaseVolume));
                topics.extend(attachment.volume_name().cloned().map(Topic::Attachments));
            }),
            Change::Class(delta) => delta.sides().for_each(|class| {
                keys.extend(
                    self.cache
                        .indexes
                        .claims_by_class
                        .get(class.meta.name())
                        .cloned()
                        .map(Key::Provision),
                );
                topics.push(Topic::Class(class.meta.name().clone()));
            }),
            Change::Snapshot(delta) => delta.sides().for_each(|snapshot| {
                keys.push(release(SourceKind::Snapshot, snapshot.meta.key()));
                topics.push(Topic::Snapshot(snapshot.meta.key().clone()));
            }),
            // A node's status changes every few minutes, and its labels almost never.
            Change::Node(Delta { old: Some(old), new: Some(new) }) if old.labels == new.labels => {}
            Change::Node(delta) => {
                topics.extend(delta.sides().map(|node| Topic::Node(node.meta.name().clone())))
            }
            Change::CsiNode(delta) => {
                topics.extend(delta.sides().map(|node| Topic::Node(node.meta.name().clone())))
            }
            Change::AttributesClass(delta) => topics.extend(
                delta.sides().map(|class| Topic::AttributesClass(class.meta.name().clone())),
            ),
            Change::Grant(delta) => topics.extend(
                delta.sides().map(|grant| Topic::Grants(grant.meta.key().namespace.clone())),
            ),
            Change::CsiDriver(_) => {}
            Change::Pod(delta) => {
                topics.extend(delta.sides().flat_map(|pod| pod.claims()).map(Topic::Pods))
            }
            Change::JournalObject(delta) => {
                keys.extend(delta.sides().map(|object| Key::Journal(object.meta.name().clone())));
                topics.extend(
                    delta.sides().flat_map(|object| &object.abandoned).cloned().map(Topic::Journal),
                );
            }
        }
        effects
    }

    fn note_protection(&mut self, delta: &Delta<Snapshot>) {
        let sweeps = self.settings.config.provisioner.snapshot_sweep_interval.is_some();
        match (&delta.old, &delta.new) {
            (_, Some(new)) if new.meta.has(Finalizer::SnapshotSource) => {
                self.protected_snapshots.extend(sweeps.then(|| new.meta.key().clone()));
            }
            (Some(old), _) if old.meta.has(Finalizer::SnapshotSource) => {
                self.protected_snapshots.remove(old.meta.key());
            }
            _ => {}
        }
    }

    /// Plans every operation of a part that the cache or the journal could call for.
    pub(super) fn touch_everything(&mut self, part: Part) {
        let cache = &self.cache;
        let keys = (self.journal.keys())
            .chain(self.protected_snapshots.iter().map(|key| release(SourceKind::Snapshot, key)))
            .chain(cache.claims.iter().flat_map(|claim| claim_keys(claim)))
            .chain(cache.volumes.iter().flat_map(|volume| volume_keys(volume)))
            .chain(
                cache
                    .attachments
                    .iter()
                    .map(|attachment| Key::Attachment(attachment.meta.name().clone())),
            );
        // Nearly all are idle, and only the others are worth a place in a list.
        let is_due = |key: &Key| {
            key.part() == part && !matches!(plan(&View::new(self), key), Err(Halt::Idle))
        };
        let due: Vec<_> = keys.filter(is_due).collect();
        for key in &due {
            self.touch(key);
        }
    }
}

fn claim_keys(claim: &Claim) -> impl Iterator<Item = Key> {
    let (key, is_bound) = (claim.meta.key(), claim.volume.is_some());
    let keys = [
        (!is_bound).then(|| Key::Provision(claim.meta.id.clone())),
        claim.source.clone().filter(|_| !is_bound).map(Key::ReleaseSource),
        claim.meta.has(Finalizer::CloneSource).then(|| release(SourceKind::Claim, key)),
        is_bound.then(|| Key::Expand(key.clone())),
        is_bound.then(|| Key::Modify(key.clone())),
    ];
    keys.into_iter().flatten()
}

fn volume_keys(volume: &Volume) -> impl Iterator<Item = Key> {
    let name = volume.meta.name();
    let of_claim = volume
        .claim
        .iter()
        .flat_map(|claim| [Key::Expand(claim.key.clone()), Key::Modify(claim.key.clone())]);
    [Key::Reclaim(name.clone()), Key::ReleaseVolume(name.clone())].into_iter().chain(of_claim)
}

fn release(kind: SourceKind, key: &ObjectKey) -> Key {
    Key::ReleaseSource(Box::new(Source { kind, key: key.clone() }))
}
