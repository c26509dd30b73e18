//! Makes a volume for each claim, deletes it when its policy says so, and tracks capacity.

mod capacity;
pub mod journal;
pub mod provision;
pub mod reclaim;

use std::convert::Infallible;
use std::time::Duration;

pub use capacity::{
    ExtenderError, ExtenderRequest, FilterReply, HostScore, OwnerError, driver_returned,
    find_owner, rank,
};

use crate::cache::{
    Change, Claim, Delta, Finalizer, Kind, Snapshot, Source, SourceKind, Volume,
    WITHOUT_ATTACHMENTS, WITHOUT_ATTRIBUTES_CLASSES,
};
use crate::clients::cluster::{Api, Need, ObjectKey};
use crate::clients::election::Term;
use crate::engine::{Context, State};
use crate::model::journal::Book;
use crate::model::queue::Key;

/// How long shutdown waits for the journal. What is left is replayed, which is only slower.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

pub fn watches(state: &State) -> Vec<(Kind, Need)> {
    let settings = &state.settings;
    let (config, driver, is_central) =
        (&settings.config, settings.capabilities, settings.node.is_none());
    let mut required = vec![Kind::Claim, Kind::Volume, Kind::Class];
    if is_central && settings.uses_topology() {
        required.extend([Kind::CsiNode, Kind::Node]);
    }
    let mut optional = vec![(Kind::JournalObject, "the journal's objects are not watched")];
    if driver.publish {
        optional.push((Kind::Attachment, WITHOUT_ATTACHMENTS));
    }
    if settings.uses_attributes_classes() {
        optional.push((Kind::AttributesClass, WITHOUT_ATTRIBUTES_CLASSES));
    }
    if is_central {
        optional.push((
            Kind::Pod,
            "waiting pods are not shown, and a pod's claims are not admitted together",
        ));
    }
    if config.capacity.admission && capacity::is_polled(state) {
        optional.push((Kind::CsiDriver, "capacity admission is off"));
    }
    if driver.snapshot {
        optional.push((Kind::Snapshot, "a missing snapshot is looked for with back-off"));
    }
    if config.gates.cross_namespace_sources {
        optional.push((Kind::Grant, "a missing ReferenceGrant is looked for with back-off"));
    }
    let optional = optional.into_iter().map(|(kind, without)| (kind, Need::Optional(without)));
    required.into_iter().map(|kind| (kind, Need::Required)).chain(optional).collect()
}

pub fn observe(state: &mut State, change: &Change) {
    capacity::observe(state, change);
    journal::observe(state, change);
    if let Change::Snapshot(delta) = change {
        note_protection(state, delta);
    }
}

pub fn keys_for(state: &State, change: &Change, keys: &mut Vec<Key>) {
    match change {
        Change::Claim(delta) => keys.extend(delta.sides().flat_map(claim_keys)),
        Change::Volume(delta) => keys.extend(delta.sides().map(volume_key)),
        Change::Class(delta) => {
            let claims = delta
                .sides()
                .flat_map(|class| state.cache.indexes.claims_by_class.get(class.meta.name()));
            keys.extend(claims.cloned().map(Key::Provision));
        }
        Change::Snapshot(delta) => {
            keys.extend(
                delta
                    .sides()
                    .map(|snapshot| release_key(SourceKind::Snapshot, snapshot.meta.key())),
            );
        }
        Change::JournalObject(delta) => {
            keys.extend(delta.sides().map(|object| Key::Journal(object.meta.name().clone())));
        }
        Change::Attachment(_)
        | Change::AttributesClass(_)
        | Change::CsiDriver(_)
        | Change::CsiNode(_)
        | Change::Grant(_)
        | Change::GroupClass(_)
        | Change::GroupContent(_)
        | Change::Node(_)
        | Change::Pod(_)
        | Change::SingleClass(_)
        | Change::SingleContent(_) => {}
    }
}

pub fn all_keys(state: &State) -> impl Iterator<Item = Key> {
    let (memory, cache) = (&state.provisioner, &state.cache);
    let snapshots =
        memory.protected_snapshots.iter().map(|key| release_key(SourceKind::Snapshot, key));
    let claims = cache.claims.iter().flat_map(|claim| claim_keys(claim));
    let volumes = cache.volumes.iter().map(|volume| volume_key(volume));
    memory.journal.keys().chain(snapshots).chain(claims).chain(volumes)
}

pub fn begin_term(state: &mut State) {
    capacity::begin(state);
}

pub fn end_term(state: &mut State) {
    state.provisioner.journal = Book::default();
    state.provisioner.term_start = None;
    capacity::end(state);
}

/// Writes the journal, and polls and publishes capacity.
pub struct Upkeep<'a> {
    journal: journal::Writer<'a>,
}

impl<'a> Upkeep<'a> {
    pub async fn prepare(context: &'a Context, api: &Api) -> Self {
        let mut journal = journal::Writer::new(context, api);
        let (start, ()) =
            tokio::join!(biased; provision::read_term_start(context, api), journal.load());
        context.with(|state| state.provisioner.term_start = Some(start));
        Self { journal }
    }

    pub async fn run(&mut self, context: &Context, term: &Term) -> Infallible {
        tokio::join!(biased; self.journal.run(), capacity::run(context, term)).0
    }

    pub async fn finish(mut self) {
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, self.journal.flush()).await;
    }
}

fn claim_keys(claim: &Claim) -> impl Iterator<Item = Key> {
    let mut keys = Vec::new();
    if claim.volume.is_none() {
        keys.push(Key::Provision(claim.meta.id.clone()));
        keys.extend(claim.source.clone().map(Key::ReleaseSource));
    }
    if claim.meta.has(Finalizer::CloneSource) {
        keys.push(release_key(SourceKind::Claim, claim.meta.key()));
    }
    keys.into_iter()
}

fn volume_key(volume: &Volume) -> Key {
    Key::Reclaim(volume.meta.name().clone())
}

fn release_key(kind: SourceKind, key: &ObjectKey) -> Key {
    Key::ReleaseSource(Box::new(Source { kind, key: key.clone() }))
}

fn note_protection(state: &mut State, delta: &Delta<Snapshot>) {
    let sweeps = state.settings.config.provisioner.snapshot_sweep_interval.is_some();
    let protected = &mut state.provisioner.protected_snapshots;
    match (&delta.old, &delta.new) {
        (_, Some(new)) if new.meta.has(Finalizer::SnapshotSource) => {
            protected.extend(sweeps.then(|| new.meta.key().clone()));
        }
        (Some(old), _) if old.meta.has(Finalizer::SnapshotSource) => {
            protected.remove(old.meta.key());
        }
        _ => {}
    }
}
