//! Merges the rows of all instances into the stores.

use std::collections::BTreeSet;
use std::time::Duration;

use chandler_crds::{
    CapacityState, ControllerSpec, ControllerState, LastError, OperationStatus, Packer, Phase,
    PoolState, Reason, StorageController,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::ApiScope;
use super::cluster::Cluster;
use super::instances::{Admission, Batch, Edit, Instance, InstanceId, Instances, SILENCE_LIMIT};
use super::lost::LostSites;
use super::native::NodeCounts;
use super::offers::{Offer, Offers, Source};
use super::provisions::Outdated;
use super::refusal::Refusal;
use crate::base::clock;
use crate::base::part::Part;
use crate::clients::cluster::{ObjectKey, Resource};
use crate::live::kind::{Kind, Row, RowKey, Stores};
use crate::model::row_metadata::cluster_metadata;

/// All that the hub holds. The Provisions are made in `provisions`, the rows of native capacity
/// objects in `native`, and those of pools without a node in `lost`.
pub struct Merger {
    pub scope: ApiScope,
    pub stores: Stores,
    pub instances: Instances,
    pub cluster: Cluster,
    pub offers: Offers,
    pub node_counts: NodeCounts,
    pub outdated: Outdated,
    pub lost: LostSites,
    /// The driver of the controller in this process, once it has answered.
    pub own_driver: Option<SmolStr>,
    /// Why that controller leads no provisioner, while it does not.
    pub own_absence: Option<String>,
    /// The drivers whose CSIDriver has been deleted.
    pub removed_drivers: BTreeSet<SmolStr>,
    /// For the Provisions of reporters.
    pub packer: Packer,
    /// What the local controller's StorageController shows. Each of its reports repeats that.
    own_spec: Option<ControllerSpec>,
}

impl Merger {
    pub fn new(scope: ApiScope, stores: Stores, event_refresh: Duration) -> Self {
        Self {
            scope,
            stores,
            instances: Instances::default(),
            cluster: Cluster::default(),
            offers: Offers::default(),
            node_counts: NodeCounts::default(),
            outdated: Outdated::default(),
            lost: LostSites::new(event_refresh),
            own_driver: None,
            own_absence: None,
            removed_drivers: BTreeSet::new(),
            packer: Packer::default(),
            own_spec: None,
        }
    }

    /// Applies all of a report, or none of it.
    pub fn apply(&mut self, id: &InstanceId, batch: Batch, now: Instant) -> Result<(), Refusal> {
        let Admission::Replacing(rivals) = self.instances.admit(id, &batch)? else { return Ok(()) };
        let Batch { head, edits } = batch;
        let mut instance =
            self.instances.take(id).unwrap_or_else(|| Instance::new(now, clock::now()));
        for rival in &rivals {
            self.hand_over(rival, id, &mut instance);
        }
        if instance.silent_from.take().is_some() {
            instance.since = clock::now();
        }
        if head.begins_list {
            (instance.list_start, instance.is_list_complete) = (head.sequence, false);
            self.outdated.everything();
        }
        (instance.heard, instance.seen, instance.epoch) = (now, now, head.epoch);
        (instance.sequence, instance.omits_rows) = (head.sequence, head.omits_rows);
        let is_repeated =
            id.is_local() && !head.begins_list && self.own_spec.as_ref() == Some(&head.controller);
        if !is_repeated {
            self.put_controller(id, &mut instance, head.controller);
        }

        let mut claims = Vec::new();
        for (key, edit) in edits {
            self.edit(id, &mut instance, key, edit, &mut claims);
        }
        if head.ends_list {
            instance.is_list_complete = true;
            let left_out =
                instance.rows.iter().filter(|(_, report)| **report < instance.list_start);
            for key in left_out.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                self.edit(id, &mut instance, key, Edit::Remove, &mut claims);
            }
        }
        self.instances.insert(id.clone(), instance);
        claims.iter().for_each(|claim| self.refresh_claim(claim, Some(id)));
        Ok(())
    }

    /// Forgets an instance and its rows.
    pub fn remove(&mut self, id: &InstanceId) {
        self.instances.end_watch(id);
        let Some(mut instance) = self.instances.take(id) else { return };
        self.stores.controllers.remove(None, &instance.name);
        let mut claims = Vec::new();
        for key in instance.rows.keys().cloned().collect::<Vec<_>>() {
            self.edit(id, &mut instance, key, Edit::Remove, &mut claims);
        }
        claims.iter().for_each(|claim| self.refresh_claim(claim, None));
        self.outdated.everything();
    }

    /// To be called once a second.
    pub fn sweep(&mut self, now: Instant) {
        for id in self.instances.sweep(now) {
            self.silence(&id, now);
        }
        self.sweep_lost_sites(now);
        let lacks_node = |id: &InstanceId| {
            let is_missing = |node| self.cluster.nodes.named(node).is_none();
            self.cluster.knows(Resource::NODES) && id.node.as_ref().is_some_and(is_missing)
        };
        let is_gone = |(id, instance): &(&InstanceId, &Instance)| {
            instance.silent_from.is_some_and(|from| {
                now >= from + SILENCE_LIMIT
                    || lacks_node(id)
                    || self.removed_drivers.contains(&id.driver)
            })
        };
        let gone: Vec<_> =
            self.instances.iter().filter(is_gone).map(|(id, _)| id.clone()).collect();
        gone.iter().for_each(|id| self.remove(id));
        let instances = &self.instances;
        self.removed_drivers.retain(|driver| instances.of_driver(driver).next().is_some());
    }

    /// A successor's rows have the same names, so they stay until its list is complete and watchers
    /// see no deletion.
    fn hand_over(&mut self, rival: &InstanceId, id: &InstanceId, successor: &mut Instance) {
        if id.is_local() {
            return self.remove(rival);
        }
        self.instances.end_watch(rival);
        let Some(Instance { name, rows, provisions, .. }) = self.instances.take(rival) else {
            return;
        };
        if successor.name.is_empty() {
            successor.name = name;
        } else {
            self.stores.controllers.remove(None, &name);
        }
        for key in rows.into_keys() {
            successor.rows.entry(key).or_insert(0);
        }
        for (key, provision) in provisions {
            successor.provisions.entry(key).or_insert(provision);
        }
    }

    fn put_controller(&mut self, id: &InstanceId, instance: &mut Instance, spec: ControllerSpec) {
        let has = |capability: &str| spec.capabilities.iter().any(|own| own == capability);
        let is_useful = |part: &Part| match part {
            _ if spec.awaited_parts.iter().any(|awaited| awaited == part.as_str()) => true,
            Part::Provisioner => has("CREATE_DELETE_VOLUME"),
            Part::Attacher => has("PUBLISH_UNPUBLISH_VOLUME"),
            Part::Resizer => has("EXPAND_VOLUME") || has("MODIFY_VOLUME"),
            // It is opt-in, so one that is not awaited is not missing.
            Part::Snapshotter => false,
        };
        instance.useful_parts = Part::ALL.into_iter().filter(is_useful).collect();
        instance.parts = spec.parts.iter().map(SmolStr::from).collect();

        // No two instances of a driver and node share a part, and a successor keeps the name.
        let (node, first_part) =
            (id.node.as_deref(), spec.parts.first().map_or("", String::as_str));
        let identity = ["controller", node.unwrap_or_default(), first_part];
        let mut row = StorageController::default();
        row.metadata =
            cluster_metadata(&id.driver, node.unwrap_or(&id.driver), &identity, instance.since);
        let name = SmolStr::from(row.metadata.name.as_deref().unwrap_or_default());
        if name != instance.name {
            self.stores.controllers.remove(None, &std::mem::replace(&mut instance.name, name));
        }
        if id.is_local() {
            self.own_spec = Some(spec.clone());
        }
        row.spec = spec;
        row.status.since = Some(Time(instance.since));
        row.status.serving = id.is_local();
        self.stores.controllers.put(row);
    }

    /// Adds to `claims` the one whose Provision is to be chosen again.
    fn edit(
        &mut self,
        id: &InstanceId,
        instance: &mut Instance,
        key: RowKey,
        edit: Edit,
        claims: &mut Vec<ObjectKey>,
    ) {
        let is_held = match &edit {
            Edit::Put(..) => instance.rows.insert(key.clone(), instance.sequence).is_some(),
            Edit::Move(_) => instance.rows.contains_key(&key),
            Edit::Remove => instance.rows.remove(&key).is_some(),
        };
        if !is_held && !matches!(edit, Edit::Put(..)) {
            return;
        }
        let (kind, key) = (key.kind, key.object());
        if kind == Kind::Provision {
            let is_outdated = self.edit_provision(instance, &key, edit);
            return claims.extend(is_outdated.then_some(key));
        }
        if kind == Kind::SnapshotOperation {
            return self.edit_snapshot(id, &key, edit);
        }
        let served = served_metadata(id, &key.name);
        let name = SmolStr::from(served.name.as_deref().unwrap_or_default());
        match edit {
            Edit::Put(row, figure, Some(json)) => {
                self.note_offer(id, &name, &row);
                self.stores.put_packed(row, json, figure);
            }
            Edit::Put(mut row, figure, None) => {
                if !id.is_local() {
                    let metadata = row.metadata_mut();
                    (metadata.name, metadata.uid) = (served.name, served.uid);
                }
                row.set_figure(&figure);
                self.put(id, &name, row);
            }
            Edit::Move(figure) => {
                if let Some(mut row) = self.stores.get(kind, &name) {
                    row.set_figure(&figure);
                    self.stores.put(row);
                }
            }
            Edit::Remove => {
                self.stores.remove(kind, &name);
                if kind == Kind::CSIStorageCapacity {
                    self.set_offer(&name, None);
                }
            }
        }
    }

    fn put(&mut self, id: &InstanceId, name: &SmolStr, row: Row) {
        self.note_offer(id, name, &row);
        self.stores.put(row);
    }

    fn note_offer(&mut self, id: &InstanceId, name: &SmolStr, row: &Row) {
        if let Row::Capacity(row) = row
            && self.scope == ApiScope::Cluster
        {
            let source = match &id.node {
                _ if id.is_local() => Source::Local,
                Some(node) => Source::Node(node.clone()),
                None => Source::Central,
            };
            self.set_offer(name, Some(Offer::of(row, source)));
        }
    }

    /// Keeps the index, the claims that read it, and the native rows that it hides in step.
    pub fn set_offer(&mut self, name: &SmolStr, offer: Option<Offer>) {
        let old = self.offers.get(name).cloned();
        if old == offer {
            return;
        }
        let sides: Vec<_> = old.into_iter().chain(offer.clone()).collect();
        let read = |offers: &Offers, side: &Offer| {
            (offers.outlook(&side.class), offers.is_reported(&side.class, &side.labels))
        };
        let before: Vec<_> = sides.iter().map(|side| read(&self.offers, side)).collect();
        self.offers.set(name, offer);
        for (side, (outlook, was_reported)) in sides.iter().zip(before) {
            let now = read(&self.offers, side);
            if now.0 != outlook {
                self.outdated.class(&side.class);
            }
            if now.1 != was_reported {
                self.refresh_natives_in(&side.labels);
            }
        }
    }

    fn silence(&mut self, id: &InstanceId, now: Instant) {
        let Some(mut instance) = self.instances.take(id) else { return };
        self.instances.end_watch(id);
        (instance.silent_from, instance.since) = (Some(now), clock::now());
        if let Some(mut row) = self.stores.controllers.get(None, &instance.name) {
            (row.status.state, row.status.since) =
                (ControllerState::Silent, Some(Time(instance.since)));
            self.stores.controllers.put(row);
        }
        for key in instance.rows.keys().filter(|key| key.kind != Kind::Provision) {
            let (kind, key) = (key.kind, key.object());
            if kind == Kind::SnapshotOperation {
                self.silence_snapshot(id, &key, instance.since);
                continue;
            }
            let name = served_metadata(id, &key.name).name.unwrap_or_default().into();
            if let Some(mut row) = self.stores.get(kind, SmolStr::as_str(&name)) {
                mark_silent(&mut row, id, instance.since);
                self.put(id, &name, row);
            }
        }
        let claims: Vec<_> = instance.provisions.keys().cloned().collect();
        self.instances.insert(id.clone(), instance);
        claims.iter().for_each(|claim| self.refresh_claim(claim, Some(id)));
        self.outdated.everything();
    }
}

/// The name and UID under which a cluster-scoped row is served. A reporter does not choose them, so
/// it cannot replace another's row, and per-node instances may all use the same names.
fn served_metadata(id: &InstanceId, name: &str) -> ObjectMeta {
    if id.is_local() {
        return ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
    }
    let hint = name.rsplit_once('-').map_or(name, |(hint, _)| hint);
    let identity = ["reported", id.node.as_deref().unwrap_or_default(), name];
    cluster_metadata(&id.driver, hint, &identity, Timestamp::UNIX_EPOCH)
}

fn mark_silent(row: &mut Row, id: &InstanceId, since: Timestamp) {
    let message = format!("the instance of {id} no longer reports");
    match row {
        Row::Operation(row) => mark_operation_silent(&mut row.status, id, since),
        Row::Capacity(row) => {
            let status = &mut row.status;
            if status.state == CapacityState::Fresh {
                (status.state, status.stale_since) = (CapacityState::Stale, Some(Time(since)));
            }
            let code = Reason::ControllerSilent.to_string();
            status.last_error = Some(LastError { code, message, time: Time(since) });
        }
        Row::Pool(row) if row.status.state == PoolState::Fresh => {
            let status = &mut row.status;
            (status.state, status.forecast) = (PoolState::Stale, None);
            status.message = Some(format!("The instance of {id} no longer reports."));
        }
        _ => {}
    }
}

pub fn mark_operation_silent(status: &mut OperationStatus, id: &InstanceId, since: Timestamp) {
    let (last, reason) = (status.reason, Reason::ControllerSilent);
    status.message = format!(
        "The instance of {id} no longer reports; its last reason was {last}. {}",
        reason.advice()
    );
    (status.phase, status.reason) = (Phase::Blocked, reason);
    (status.since, status.next_retry_time) = (Time(since), None);
}
