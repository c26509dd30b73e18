//! The sections for waiting claims and for stuck operations.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use askama::Template;
use chandler_crds::{
    OperationStatus, OperationType, Provision, Reason, SnapshotOperation, VolumeOperation,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::address::Pager;
use super::page::{Scene, size};
use crate::reader::is_inferred;
use crate::story::{Action, State, Step};
use crate::subject::{Kind, Subject};

/// How many claims of each reason the overview shows, and how many a page of one reason has.
const PREVIEW: usize = 3;
const PAGE: usize = 50;
const OPERATIONS_PAGE: usize = 8;

#[derive(Template)]
#[template(path = "claims.html")]
pub struct Claims {
    pub total: usize,
    pub stuck: usize,
    pub excuse: Option<String>,
    groups: Vec<Group>,
    /// Set while one reason is shown in full.
    back: Option<String>,
    is_filtered: bool,
}

struct Group {
    reason: Reason,
    state: State,
    count: usize,
    rows: Vec<Row>,
    more: Option<String>,
    pager: Option<Pager>,
}

struct Row {
    subject: Subject,
    link: String,
    class: String,
    size: String,
    age: String,
    message: String,
}

impl Claims {
    pub fn of(scene: &Scene<'_>) -> Self {
        let Scene { mirror, address, now } = *scene;
        let mut by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for row in waiting_claims(scene) {
            by_reason.entry(shown_reason(&row.status.operation)).or_default().push(row);
        }
        let (mut total, mut stuck, mut groups) = (0, 0, Vec::new());
        for (reason, mut rows) in by_reason {
            let states = rows.iter().map(|row| State::of_row(&row.status.operation, now));
            let state = states.clone().max().unwrap_or(State::Waiting);
            total += rows.len();
            stuck += states.filter(|&state| state == State::Stuck).count();

            rows.sort_by_key(|row| row.metadata.creation_timestamp.as_ref());
            let mut group = Group {
                reason,
                state,
                count: rows.len(),
                rows: Vec::new(),
                more: None,
                pager: None,
            };
            if address.reason == reason.as_str() {
                let pager = Pager::new(address, "claims", |it| &mut it.claims, PAGE, rows.len());
                group.rows = pager.page(&rows).iter().map(|row| Row::of(row, scene)).collect();
                group.pager = Some(pager);
                groups.push(group);
            } else if address.reason.is_empty() {
                group.rows = rows.iter().take(PREVIEW).map(|row| Row::of(row, scene)).collect();
                group.more = (rows.len() > PREVIEW).then(|| address.reason_link(Some(reason)));
                groups.push(group);
            }
        }
        groups.sort_by_key(|group| Reverse((group.state, group.count)));
        Self {
            total,
            stuck,
            excuse: mirror.excuse(|feeds| &feeds.provisions, "provisions"),
            groups,
            back: (!address.reason.is_empty()).then(|| address.reason_link(None)),
            is_filtered: address.is_filtered(),
        }
    }
}

/// One row for each claim that the filter admits, though several groups may have one.
fn waiting_claims<'a>(
    &Scene { mirror, address, .. }: &Scene<'a>,
) -> impl Iterator<Item = &'a Provision> {
    let mut claims = BTreeMap::new();
    for row in mirror.rows(|feeds| &feeds.provisions) {
        let known = claims.entry((&row.metadata.namespace, &row.metadata.name)).or_insert(row);
        if !is_inferred(row) {
            *known = row;
        }
    }
    claims.into_values().filter(move |row| {
        address.has_driver(&row.spec.driver)
            && address.has_class(&row.spec.storage_class_name)
            && address.has_namespace(namespace(&row.metadata))
    })
}

fn shown_reason(status: &OperationStatus) -> Reason {
    Step::failure_being_retried(status).map_or(status.reason, |(reason, _)| reason)
}

impl Row {
    fn of(row: &Provision, scene: &Scene<'_>) -> Self {
        let name = row.metadata.name.as_deref().unwrap_or_default();
        let subject = subject(Kind::PersistentVolumeClaim, namespace(&row.metadata), name);
        Self {
            link: scene.address.story_link(&subject),
            subject,
            class: row.spec.storage_class_name.clone(),
            size: size(row.spec.size.as_ref()),
            age: scene.age(row.metadata.creation_timestamp.as_ref()),
            message: Step::from_row(Action::Provision, &row.status.operation, scene.now).message,
        }
    }
}

#[derive(Template)]
#[template(path = "operations.html")]
pub struct Operations {
    pub stuck: usize,
    /// Set if volumes' operations cannot be read. A tenant still sees those of their snapshots.
    pub excuse: Option<String>,
    pub running: usize,
    rows: Vec<OperationRow>,
    pager: Pager,
}

struct OperationRow {
    id: String,
    what: String,
    target: String,
    link: Option<String>,
    node: Option<String>,
    age: String,
    step: Step,
}

#[derive(Clone, Copy)]
enum Operation<'a> {
    Volume(&'a VolumeOperation),
    Snapshot(&'a SnapshotOperation),
}

impl Operations {
    pub fn of(scene: &Scene<'_>) -> Self {
        let Scene { mirror, address, now } = *scene;
        let volumes = mirror.rows(|feeds| &feeds.operations).filter(|row| {
            let namespace = row.spec.claim.as_ref().map_or("", |claim| &claim.namespace);
            address.has_driver(&row.spec.driver) && address.has_namespace(namespace)
        });
        let snapshots = mirror.rows(|feeds| &feeds.snapshots).filter(|row| {
            address.has_driver(&row.spec.driver) && address.has_namespace(namespace(&row.metadata))
        });
        let all = volumes.map(Operation::Volume).chain(snapshots.map(Operation::Snapshot));
        let (mut stuck, running): (Vec<_>, Vec<_>) =
            all.partition(|it| State::of_row(it.parts().1, now) == State::Stuck);
        stuck.sort_by_key(|it| it.parts().0.creation_timestamp.as_ref());
        let pager = Pager::new(
            address,
            "operations",
            |it| &mut it.operations,
            OPERATIONS_PAGE,
            stuck.len(),
        );
        Self {
            stuck: stuck.len(),
            excuse: mirror.excuse(|feeds| &feeds.operations, "volumeoperations"),
            running: running.len(),
            rows: pager.page(&stuck).iter().map(|it| it.row(scene)).collect(),
            pager,
        }
    }
}

impl<'a> Operation<'a> {
    fn parts(self) -> (&'a ObjectMeta, &'a OperationStatus) {
        match self {
            Self::Volume(row) => (&row.metadata, &row.status),
            Self::Snapshot(row) => (&row.metadata, &row.status),
        }
    }

    fn row(self, scene: &Scene<'_>) -> OperationRow {
        let (metadata, status) = self.parts();
        let (what, node, name, subject) = match self {
            Self::Volume(VolumeOperation { spec, .. }) => {
                // The claim of a volume that is being deleted is gone, and has no story.
                let has_claim =
                    !matches!(spec.operation_type, OperationType::Delete | OperationType::Cleanup);
                let claim = spec.claim.as_ref().filter(|_| has_claim);
                let claim = claim.map(|claim| {
                    subject(Kind::PersistentVolumeClaim, &claim.namespace, &claim.name)
                });
                (
                    spec.operation_type.as_str().to_owned(),
                    spec.node_name.clone(),
                    spec.volume_name.as_ref(),
                    claim,
                )
            }
            Self::Snapshot(SnapshotOperation { spec, .. }) => {
                let kind = Kind::parse(&spec.snapshot_kind);
                let snapshot =
                    kind.map(|kind| subject(kind, namespace(metadata), &spec.snapshot_name));
                (
                    format!("{} snapshot", spec.operation_type.as_str()),
                    None,
                    Some(&spec.snapshot_name),
                    snapshot,
                )
            }
        };
        let own_name = metadata.name.clone().unwrap_or_default();
        OperationRow {
            id: format!("{}/{own_name}", namespace(metadata)),
            what,
            target: match &subject {
                Some(subject) => format!("{}/{}", subject.namespace, subject.name),
                None => name.cloned().unwrap_or(own_name),
            },
            link: subject.map(|subject| scene.address.story_link(&subject)),
            node,
            age: scene.age(metadata.creation_timestamp.as_ref()),
            step: Step::from_row(Action::Attach, status, scene.now),
        }
    }
}

fn subject(kind: Kind, namespace: &str, name: &str) -> Subject {
    Subject { kind, namespace: namespace.to_owned(), name: name.to_owned() }
}

fn namespace(metadata: &ObjectMeta) -> &str {
    metadata.namespace.as_deref().unwrap_or_default()
}
