//! Follows an object to its pods, claims, volumes and attachments, and notes what is unreadable.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use chandler_crds::{Provision, Scope, Served, SnapshotOperation, VolumeOperation};
use futures::future::join_all;
use futures::join;
use kube::api::ListParams;
use kube::core::Selector;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use serde::de::DeserializeOwned;

use crate::objects::{
    Attachment, Claim, ClaimPhase, CsiSource, Driver, Event, Meta, Pod, Snapshot, StatefulSet,
    Volume,
};
use crate::reader::{Reader, Unreadable, is_inferred};
use crate::subject::{Kind, Subject};

/// Each pod and claim costs a few requests, and nobody reads a longer story.
const MAX_PODS: usize = 20;
const MAX_CLAIMS: usize = 60;

const STORAGE: &str = "/apis/storage.k8s.io/v1";

#[derive(Clone, Debug, Default)]
pub enum Found<T> {
    Present(T),
    Absent,
    #[default]
    Unreadable,
}

impl<T> Found<T> {
    pub fn present(&self) -> Option<&T> {
        if let Self::Present(object) = self { Some(object) } else { None }
    }
}

/// An object, and its events from old to new.
#[derive(Clone, Debug, Default)]
pub struct WithEvents<T> {
    pub object: T,
    pub events: Vec<Event>,
}

#[derive(Debug, Default)]
pub struct Facts {
    pub set: Option<WithEvents<StatefulSet>>,
    pub pods: Vec<WithEvents<Pod>>,
    pub claims: Vec<ClaimFacts>,
    pub snapshots: Vec<SnapshotFacts>,
    pub omitted_pods: usize,
    pub omitted_claims: usize,
    /// Whether the cluster is known to serve no Chandler API.
    pub lacks_api: bool,
    /// The resources that could not be read, by cause.
    pub unread: BTreeMap<Unreadable, BTreeSet<&'static str>>,
}

#[derive(Debug, Default)]
pub struct ClaimFacts {
    pub name: String,
    pub claim: Found<Claim>,
    pub events: Vec<Event>,
    pub provision: Option<Provision>,
    pub operations: Vec<VolumeOperation>,
    /// Whether the driver is known to attach nothing.
    pub skips_attach: bool,
    /// By the nodes of the claim's pods. A node is left out if its attachment has no known name.
    pub attachments: BTreeMap<String, Found<Attachment>>,
}

#[derive(Debug, Default)]
pub struct SnapshotFacts {
    pub snapshot: Snapshot,
    pub operations: Vec<SnapshotOperation>,
}

/// Fails only if the subject itself cannot be read.
pub async fn gather(reader: &Reader, subject: &Subject) -> Result<Facts> {
    let namespace = &subject.namespace;
    let mut search = Search { reader, namespace, groups: Vec::new(), unread: Mutex::default() };
    let groups = search.noting("the list of APIs", reader.groups().await);
    let mut facts =
        Facts { lacks_api: groups.as_ref().is_some_and(Vec::is_empty), ..Facts::default() };
    search.groups = groups.unwrap_or_default();

    let (mut pods, mut claims) = (Vec::new(), Vec::new());
    match subject.kind {
        Kind::Pod => pods.push(search.subject(subject).await?),
        Kind::StatefulSet => {
            let set: StatefulSet = search.subject(subject).await?;
            pods = search.pods_of_set(&set).await?;
            facts.set =
                Some(WithEvents { events: search.events(&set.metadata).await, object: set });
        }
        Kind::PersistentVolumeClaim => {
            pods = search.pods_of_claim(&search.subject(subject).await?).await;
            claims.push(subject.name.clone());
        }
        Kind::VolumeSnapshot => {
            let snapshot: Snapshot = search.subject(subject).await?;
            // Once it is taken, a snapshot no longer needs its claim.
            if snapshot.status.creation_time.is_none() && !snapshot.status.ready_to_use {
                claims.extend(snapshot.spec.source.persistent_volume_claim_name.clone());
            }
            facts.snapshots.push(search.snapshot(snapshot).await);
        }
    }

    // Pods that wait come first, and web-2 before web-10.
    pods.sort_by_cached_key(|pod| {
        (pod.has_mounted(), pod.metadata.name.len(), pod.metadata.name.clone())
    });
    facts.omitted_pods = pods.drain(pods.len().min(MAX_PODS)..).count();
    if matches!(subject.kind, Kind::Pod | Kind::StatefulSet) {
        let mut seen = BTreeSet::new();
        claims.extend(pods.iter().flat_map(Pod::claims).filter(|name| seen.insert(name.clone())));
    }
    facts.omitted_claims = claims.drain(claims.len().min(MAX_CLAIMS)..).count();

    facts.claims = join_all(claims.iter().map(|name| search.claim(name, &pods))).await;
    let events = join_all(pods.iter().map(|pod| search.events(&pod.metadata))).await;
    facts.pods = pods
        .into_iter()
        .zip(events)
        .map(|(object, events)| WithEvents { object, events })
        .collect();
    if subject.kind != Kind::VolumeSnapshot {
        facts.snapshots = search.sources(&facts.claims).await;
    }
    facts.unread = search.unread.into_inner();
    Ok(facts)
}

struct Search<'a> {
    reader: &'a Reader,
    namespace: &'a str,
    groups: Vec<String>,
    unread: Mutex<BTreeMap<Unreadable, BTreeSet<&'static str>>>,
}

impl Search<'_> {
    async fn subject<T: DeserializeOwned>(&self, subject: &Subject) -> Result<T> {
        let Subject { kind, namespace, name } = subject;
        let found = self.reader.get(&kind.path(namespace), name).await;
        let found = found.map_err(|cause| {
            anyhow!("cannot read {subject} in the namespace {namespace}: {cause}")
        })?;
        found.with_context(|| format!("there is no {subject} in the namespace {namespace}"))
    }

    async fn pods_of_set(&self, set: &StatefulSet) -> Result<Vec<Pod>> {
        let selector = Selector::try_from(set.spec.selector.clone())?;
        let is_owned = |pod: &Pod| {
            pod.metadata.owner_references.iter().any(|owner| owner.uid == set.metadata.uid)
        };
        let path = Kind::Pod.path(self.namespace);
        let pods =
            self.reader.list(&path, ListParams::default().labels_from(&selector), is_owned).await;
        pods.map_err(|cause| anyhow!("cannot read the StatefulSet's pods: {cause}"))
    }

    async fn pods_of_claim(&self, claim: &Claim) -> Vec<Pod> {
        let name = &claim.metadata.name;
        // The row names the pods, which saves listing all of the namespace's.
        if claim.status.phase == ClaimPhase::Pending
            && let Some(row) = self.provision(name).await
        {
            let pods = join_all(
                row.status.waiting_pods.iter().map(|pod| self.in_namespace(Kind::Pod, pod)),
            )
            .await;
            return pods.iter().filter_map(Found::present).cloned().collect();
        }
        let is_user = |pod: &Pod| pod.uses(name) && !pod.has_ended();
        let pods =
            self.reader.list(&Kind::Pod.path(self.namespace), ListParams::default(), is_user).await;
        self.noting("pods", pods).unwrap_or_default()
    }

    async fn claim(&self, name: &str, pods: &[Pod]) -> ClaimFacts {
        let found: Found<Claim> = self.in_namespace(Kind::PersistentVolumeClaim, name).await;
        let mut facts =
            ClaimFacts { name: name.to_owned(), claim: found.clone(), ..ClaimFacts::default() };
        let Found::Present(claim) = found else { return facts };
        if claim.status.phase == ClaimPhase::Pending {
            (facts.events, facts.provision) =
                join!(self.events(&claim.metadata), self.provision(name));
            return facts;
        }
        let fields = format!("spec.claim.namespace={},spec.claim.name={name}", self.namespace);
        (facts.events, facts.operations) = join!(self.events(&claim.metadata), self.rows(&fields));
        // An earlier claim of the same name may have left a volume behind.
        facts
            .operations
            .retain(|row| row.spec.volume_name.as_ref() == Some(&claim.spec.volume_name));

        let users = pods.iter().filter(|pod| pod.uses(name));
        let nodes: BTreeSet<_> = users.filter_map(|pod| pod.spec.node_name.clone()).collect();
        let volume: Found<Volume> =
            self.get("/api/v1", "persistentvolumes", &claim.spec.volume_name).await;
        let Some(source) = volume.present().and_then(|volume| volume.spec.csi.as_ref()) else {
            return facts;
        };
        let driver: Found<Driver> = self.get(STORAGE, "csidrivers", &source.driver).await;
        facts.skips_attach =
            driver.present().is_some_and(|it| it.spec.attach_required == Some(false));
        if !facts.skips_attach {
            for node in nodes {
                let attachment =
                    self.get(STORAGE, "volumeattachments", &attachment_name(source, &node)).await;
                facts.attachments.insert(node, attachment);
            }
        }
        facts
    }

    /// The snapshots that unbound claims are to be restored from.
    async fn sources(&self, claims: &[ClaimFacts]) -> Vec<SnapshotFacts> {
        let names: BTreeSet<_> = claims
            .iter()
            .filter_map(|facts| facts.claim.present())
            .filter(|claim| claim.status.phase == ClaimPhase::Pending)
            .filter_map(|claim| claim.spec.data_source.as_ref())
            .filter(|source| source.kind == "VolumeSnapshot")
            .map(|source| source.name.clone())
            .collect();
        let mut snapshots = Vec::new();
        for name in names {
            if let Found::Present(snapshot) = self.in_namespace(Kind::VolumeSnapshot, &name).await {
                snapshots.push(self.snapshot(snapshot).await);
            }
        }
        snapshots
    }

    async fn snapshot(&self, snapshot: Snapshot) -> SnapshotFacts {
        let fields = format!(
            "spec.snapshotKind=VolumeSnapshot,spec.snapshotName={}",
            snapshot.metadata.name
        );
        SnapshotFacts { operations: self.rows(&fields).await, snapshot }
    }

    async fn provision(&self, claim: &str) -> Option<Provision> {
        self.rows(&format!("metadata.name={claim}")).await.into_iter().min_by_key(is_inferred)
    }

    async fn rows<T: Served + DeserializeOwned>(&self, fields: &str) -> Vec<T> {
        let namespace = (T::SCOPE == Scope::Namespaced).then_some(self.namespace);
        let lists =
            join_all(self.groups.iter().map(|group| self.reader.rows(group, namespace, fields)))
                .await;
        lists.into_iter().filter_map(|rows| self.noting(T::PLURAL, rows)).flatten().collect()
    }

    async fn events(&self, object: &Meta) -> Vec<Event> {
        let path = format!("/api/v1/namespaces/{}/events", self.namespace);
        let params = ListParams::default().fields(&format!("involvedObject.uid={}", object.uid));
        let mut events = self
            .noting("events", self.reader.list(&path, params, |_| true).await)
            .unwrap_or_default();
        events.sort_by_key(Event::order);
        events
    }

    async fn in_namespace<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Found<T> {
        self.found(kind.plural(), self.reader.get(&kind.path(self.namespace), name).await)
    }

    async fn get<T: DeserializeOwned>(
        &self,
        root: &str,
        plural: &'static str,
        name: &str,
    ) -> Found<T> {
        self.found(plural, self.reader.get(&format!("{root}/{plural}"), name).await)
    }

    fn found<T>(&self, plural: &'static str, reply: Result<Option<T>, Unreadable>) -> Found<T> {
        match self.noting(plural, reply) {
            Some(Some(object)) => Found::Present(object),
            Some(None) => Found::Absent,
            None => Found::Unreadable,
        }
    }

    fn noting<T>(&self, plural: &'static str, reply: Result<T, Unreadable>) -> Option<T> {
        reply.map_err(|cause| self.unread.lock().entry(cause).or_default().insert(plural)).ok()
    }
}

/// The name that kube-controller-manager gives a VolumeAttachment. Nothing else finds one without
/// listing all of the cluster's.
fn attachment_name(source: &CsiSource, node: &str) -> String {
    let hash =
        digest(&SHA256, format!("{}{}{node}", source.volume_handle, source.driver).as_bytes());
    let digits: Vec<_> = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("csi-{}", digits.concat())
}
