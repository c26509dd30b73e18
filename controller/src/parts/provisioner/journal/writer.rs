//! Reads the journal's objects into the book, and writes the book's changes back.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use chandler_crds::DRIVER_LABEL;
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use smol_str::SmolStr;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, info, warn};

use super::refusals::Refusals;
use super::{NODE_LABEL, give_up, node_label, object_key, query};
use crate::base::names;
use crate::base::part::Part;
use crate::cache::{MetadataOnly, SourceKind, WireMeta};
use crate::clients::cluster::{Api, ApiError, ErrorKind, ObjectKey, Patch, Resource, Uid};
use crate::engine::{Context, State};
use crate::model::journal::{Entry, Origin, PageWrite, Stored, Urgency, Written, format};
use crate::model::queue::Topic;
use crate::parts::provisioner::provision::claims_version;

/// A copy of a journal object is of no use in any cluster.
const NO_BACKUP_LABEL: &str = "velero.io/exclude-from-backup";
const NAMESPACES: Resource = Resource::new("v1", "Namespace", "namespaces");
/// How often a journal that was given up is tried again.
const DENIAL_RETRY: Duration = Duration::from_secs(30);
/// With this many objects that cannot be changed or deleted, no more are made.
const MAX_UNWRITABLE: usize = 16;
const LOAD_RETRY: Duration = Duration::from_millis(500);

/// The only task that touches the journal's objects, one round of writes at a time.
pub struct Writer<'a> {
    context: &'a Context,
    api: Api,
    /// Differs for each term.
    id: String,
    has_worked: bool,
    refusals: Refusals,
    /// The UID of our namespace, if we may read it.
    cluster: Option<Uid>,
    /// The objects that were there when this term first read the journal.
    inheritance: Option<BTreeSet<SmolStr>>,
}

#[derive(Deserialize)]
struct Object {
    metadata: WireMeta,
    #[serde(default)]
    spec: Value,
}

impl<'a> Writer<'a> {
    pub fn new(context: &'a Context, api: &Api) -> Self {
        let has_worked = context
            .with(|state| state.cache.journals.coverage == crate::cache::Coverage::Following);
        // Every create waits for these writes, so they do not queue behind other requests.
        Self {
            context,
            api: api.background(),
            id: format!("{:016x}", fastrand::u64(..)),
            has_worked,
            refusals: Refusals::default(),
            cluster: None,
            inheritance: None,
        }
    }

    /// Reads the objects that the book lacks. A new leader does this before anything else.
    pub async fn load(&mut self) {
        let mut has_warned = false;
        loop {
            self.context.with(|state| state.provisioner.journal.has_strangers = false);
            let (sent, whole) = (Instant::now(), SmolStr::default());
            match self.read().await {
                Ok(objects) => {
                    self.refusals.end(&whole);
                    return self.adopt(objects);
                }
                Err(error) if self.is_lasting(&whole, sent, &error).await => {
                    return self.turn_off(&error);
                }
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    warn!("waiting to read the journal: {error}")
                }
                Err(_) => {}
            }
            sleep(LOAD_RETRY).await;
        }
    }

    async fn read(&mut self) -> Result<Vec<Object>, ApiError> {
        let settings = &self.context.settings;
        let objects = self.api.list(&query(settings)).await?;
        if self.inheritance.is_none() {
            let key = ObjectKey::cluster(&settings.config.namespace.as_str().into());
            match self.api.get::<MetadataOnly>(NAMESPACES, &key).await {
                Ok(namespace) => self.cluster = namespace.map(|namespace| namespace.metadata.uid),
                Err(error) if error.is_denied() => warn!(
                    "journal objects cannot be told from copies, so a crash can leave retained volumes: {error}"
                ),
                Err(error) => return Err(error),
            }
        }
        Ok(objects)
    }

    fn adopt(&mut self, objects: Vec<Object>) {
        let settings = &self.context.settings;
        let node = settings.node.as_ref().map(|node| node.name.as_str());
        let names = || objects.iter().map(|object| object.metadata.name.clone()).collect();
        let inheritance = self.inheritance.get_or_insert_with(names);
        let is_elected = settings.config.provisioner.common.election.is_some();
        self.context.with(|state| {
            for Object { metadata, spec } in objects {
                let (object, driver) = (&metadata.name, settings.driver.as_str());
                if spec["driver"] != driver || spec["node"].as_str() != node || state.provisioner.journal.knows(object) {
                    continue;
                }
                let entries = match format::decode(&spec) {
                    Ok(entries) => entries,
                    Err(why) => {
                        error!(%object, "a journal object is left alone: {why}");
                        inheritance.insert(object.clone());
                        state.provisioner.journal.unreadable.insert(metadata.name, why);
                        continue;
                    }
                };
                let (stamp, created) = (metadata.annotations.cluster.as_ref(), metadata.fold(settings).created());
                let origin = Origin::of_object(self.cluster.as_ref(), stamp, created, &entries);
                if origin != Origin::OtherCluster && is_elected && !inheritance.contains(object) {
                    // Stored after its writer's term was over, so none of its requests was sent, or
                    // restored. A replay could only harm a volume that the claim has got since.
                    info!(%object, "dropping a journal object that an earlier leader wrote too late");
                    inherit(state, &metadata, Vec::new(), origin);
                } else {
                    // PVs may have come and gone in this term with no regard for these entries.
                    let is_mid_term = origin == Origin::EarlierTerm && state.lead(Part::Provisioner).is_some();
                    info!(%object, entries = entries.len(), "replaying the journal");
                    inherit(state, &metadata, entries, if is_mid_term { Origin::Unknown } else { origin });
                }
            }
            for key in state.provisioner.journal.keys().collect::<Vec<_>>() {
                state.replan(&key);
            }
        });
    }

    pub async fn run(&mut self) -> Infallible {
        let changed = self.context.with(|state| state.provisioner.journal_changed.clone());
        loop {
            if self.context.with(|state| state.provisioner.journal.has_strangers) {
                self.load().await;
            }
            self.write_due(Instant::now()).await;
            let due = self.context.with(|state| state.provisioner.journal.next_due());
            tokio::select! {
                biased;
                () = changed.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    /// Writes everything that is pending, so that a successor replays nothing that is finished.
    pub async fn flush(&mut self) {
        self.write_due(Instant::now() + Duration::from_mins(1)).await;
    }

    async fn write_due(&mut self, now: Instant) {
        let (writes, denied_since) = self.context.with(|state| {
            (state.provisioner.journal.begin_writes(now), state.provisioner.journal.denied_since)
        });
        let is_off = denied_since.is_some_and(|since| since.elapsed() < DENIAL_RETRY);
        let sent = Instant::now();
        let results = join_all(writes.iter().map(|write| self.write(write, is_off))).await;
        for (write, result) in writes.into_iter().zip(results) {
            let (stored, result) = match result {
                Ok(stored) => {
                    self.refusals.end(&write.page);
                    if stored != Stored::No {
                        self.works();
                    }
                    (stored, Written::Done)
                }
                Err((stored, error)) => {
                    self.context.metrics.journal.write_failures.inc();
                    let is_lasting = self.is_lasting(&write.page, sent, &error).await;
                    // One object that cannot be changed is no reason to write no others.
                    if is_lasting
                        && (!write.was_stored || self.refusals.objects() >= MAX_UNWRITABLE)
                    {
                        self.turn_off(&error);
                    }
                    if !is_lasting {
                        warn!(object = %write.page, "the journal cannot be written: {error}");
                        (stored, Written::Failed(error))
                    } else if stored == Stored::No {
                        self.refusals.end(&write.page);
                        (stored, Written::Done)
                    } else {
                        // An object that is stored would be replayed, so it is tried again.
                        (stored, Written::Refused)
                    }
                }
            };
            self.context.with(|state| {
                for volume in state.provisioner.journal.written(write, stored, result) {
                    state.notify(&Topic::Journal(volume));
                }
                state.signals.summary.notify_one();
            });
        }
    }

    /// Returns what is stored afterwards, also when it fails.
    async fn write(&self, write: &PageWrite, is_off: bool) -> Result<Stored, (Stored, ApiError)> {
        let settings = &self.context.settings;
        let key = object_key(settings, &write.page);
        let at = |object: MetadataOnly| {
            Stored::At(object.metadata.fold(settings).id, object.metadata.version())
        };
        let unknown = |error| (Stored::Unknown, error);
        let stored = match &write.stored {
            Stored::Unknown => self
                .api
                .get(Resource::JOURNALS, &key)
                .await
                .map_err(unknown)?
                .map_or(Stored::No, at),
            known => known.clone(),
        };
        if stored == Stored::No && (is_off || write.entries.is_empty()) {
            return Ok(Stored::No);
        }
        self.context.metrics.journal.writes.inc();
        let spec = || format::encode(write.entries.iter().map(AsRef::as_ref), settings);
        match stored {
            Stored::At(id, version) if write.entries.is_empty() => self
                .api
                .delete(Resource::JOURNALS, &id, Some(&version))
                .await
                .map(|()| Stored::No)
                .map_err(unknown),
            // The guard keeps a deposed leader's late write from bringing closed entries back.
            Stored::At(_, version) => {
                let patch = Patch::Merge(json!({ "spec": spec() }))
                    .with_metadata("annotations", json!({ names::WRITER: self.id }))
                    .guarded_by(&version);
                self.api.patch(Resource::JOURNALS, &key, &patch).await.map(at).map_err(unknown)
            }
            Stored::No | Stored::Unknown => {
                let mut labels = json!({ DRIVER_LABEL: settings.driver, NO_BACKUP_LABEL: "true" });
                if let Some(node) = node_label(settings) {
                    labels[NODE_LABEL] = node.into();
                }
                let Resource { api_version, kind, .. } = Resource::JOURNALS;
                let mut object = json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": key.name, "labels": labels }, "spec": spec() });
                if write.is_from_here
                    && let Some(cluster) = &self.cluster
                {
                    object["metadata"]["annotations"] = json!({ names::CLUSTER: cluster });
                }
                self.api.create(Resource::JOURNALS, &key.namespace, &object).await.map(at).map_err(
                    |error| match error.kind {
                        ErrorKind::Unknown | ErrorKind::AlreadyExists | ErrorKind::Conflict => {
                            unknown(error)
                        }
                        _ => (Stored::No, error),
                    },
                )
            }
        }
    }

    fn works(&mut self) {
        self.has_worked = true;
        if self.context.with(|state| state.provisioner.journal.denied_since.take()).is_some() {
            info!("the journal is available again");
        }
    }

    /// Whether to stop waiting for the object after this error. A missing right, a policy that
    /// rejects the object and a webhook that is down all come to the same.
    async fn is_lasting(&mut self, object: &SmolStr, sent: Instant, error: &ApiError) -> bool {
        if !self.has_worked && error.is_denied() {
            return true;
        }
        // An outage of kube-apiserver is no reason: the Go sidecars would not get on either.
        if claims_version(self.context, &self.api).await.is_err() {
            self.refusals.end(object);
            return false;
        }
        self.refusals.count(object, sent)
            || !self.context.with(|state| state.provisioner.journal.is_available())
    }

    fn turn_off(&self, error: &ApiError) {
        let since = self
            .context
            .with(|state| state.provisioner.journal.denied_since.replace(Instant::now()));
        if since.is_none() {
            warn!("running without the journal, so a crash can leak volumes: {error}");
        }
    }
}

fn inherit(state: &mut State, metadata: &WireMeta, entries: Vec<Entry>, origin: Origin) {
    let object = metadata.fold(&state.settings).id;
    for id in state.provisioner.journal.inherit(object, metadata.version(), entries, origin) {
        let Some(entry) = state.provisioner.journal.get(&id).map(|tracked| tracked.entry.clone())
        else {
            continue;
        };
        if let Some(handle) = &entry.discard {
            let timeout = state.settings.config.provisioner.common.timeout;
            state.provisioner.journal.expect_late_delete(&id, timeout);
            state.provisioner.journal.reserve_handle(handle, &id.volume, timeout);
        }
        if entry.given_up.is_some() {
            continue;
        }
        if origin == Origin::OtherCluster {
            give_up(state, &id, "it was made in another cluster, which may be using the volume");
            continue;
        }
        if let Some(source) =
            entry.source.as_ref().filter(|source| source.kind == SourceKind::Snapshot)
        {
            state.provisioner.protected_snapshots.insert(source.key.clone());
        }
        for outdated in state.provisioner.journal.outdated_entries(&entry.claim.uid) {
            if state.provisioner.journal.is_repeated(&outdated) {
                state.provisioner.journal.close(&outdated, Urgency::Now);
            } else {
                give_up(state, &outdated, "a later request took its place");
            }
        }
        if let Some(open) = state
            .provisioner
            .journal
            .open_entry_of(&entry.claim.uid)
            .map(|(_, tracked)| tracked.entry.clone())
        {
            crate::parts::provisioner::capacity::entry_opened(state, &open);
        }
    }
}
