//! The CSIStorageCapacity and TopologySegment rows of the API.

use chandler_crds::quantity::from_bytes;
use chandler_crds::{
    CSIStorageCapacity, CapacityStatus, LastError, SegmentSpec, SegmentStatus, Sinks,
    TopologySegment,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;

use crate::cache::settings::Settings;
use crate::cache::topology::Segment;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::segments::{Members, SegmentId};
use crate::model::row_metadata::cluster_metadata;

pub fn all_capacities(tracker: &Tracker) -> impl Iterator<Item = CSIStorageCapacity> {
    let account_keys =
        tracker.ledger.classes().flat_map(|(class, _)| tracker.ledger.keys_of(class));
    account_keys.filter_map(|account_key| capacity(tracker, &account_key))
}

pub fn all_segments(tracker: &Tracker) -> impl Iterator<Item = TopologySegment> {
    let segments = tracker.segments.iter().filter_map(|(id, _)| segment(tracker, id));
    let vacant = tracker.pools.vacancies.terms().filter_map(|term| vacant_segment(tracker, term));
    segments.chain(vacant)
}

pub fn capacity(tracker: &Tracker, account_key: &AccountKey) -> Option<CSIStorageCapacity> {
    let (settings, account) = (&tracker.settings, tracker.ledger.account(account_key)?);
    let (class, members) =
        (tracker.classes.get(&account_key.class)?, tracker.segments.get(account_key.segment)?);
    let (labels, poll_failures) = (&members.labels, account.poll_failures.as_ref());
    Some(CSIStorageCapacity {
        metadata: capacity_metadata(settings, &account_key.class, labels, class.meta.created()),
        storage_class_name: account_key.class.to_string(),
        node_topology: selector(labels),
        capacity: account.free().map(from_bytes),
        maximum_volume_size: account.maximum(!settings.config.capacity.admission).map(from_bytes),
        status: CapacityStatus {
            driver: settings.driver.to_string(),
            reported: account.report.map(|report| from_bytes(report.available)),
            reserved: from_bytes(account.reserved()),
            node_count: members.nodes,
            state: account.state(),
            stale_since: poll_failures.map(|poll_failures| Time(poll_failures.since)),
            last_error: poll_failures.map(|poll_failures| LastError {
                code: poll_failures.error.code_name().to_owned(),
                message: poll_failures.error.message.clone(),
                time: Time(poll_failures.error_time),
            }),
            polled: account.polled(),
        },
    })
}

pub fn segment(tracker: &Tracker, id: SegmentId) -> Option<TopologySegment> {
    Some(segment_row(tracker, tracker.segments.get(id)?))
}

/// A segment that has volumes keeps its row when its last node goes.
pub fn vacant_segment(tracker: &Tracker, term: &Segment) -> Option<TopologySegment> {
    let members = Members { labels: term.clone(), nodes: 0, pending_claims: 0 };
    tracker.pools.vacancies.contains(term).then(|| segment_row(tracker, &members))
}

fn segment_row(tracker: &Tracker, members: &Members) -> TopologySegment {
    let (settings, volumes) = (&tracker.settings, tracker.segments.volumes(&members.labels));
    TopologySegment {
        metadata: segment_metadata(settings, &members.labels),
        spec: SegmentSpec { driver: settings.driver.to_string(), labels: members.labels.to_map() },
        status: SegmentStatus {
            node_count: members.nodes,
            volume_count: volumes.count,
            volume_bytes: from_bytes(volumes.bytes.try_into().unwrap_or(i64::MAX)),
            pending_claims: members.pending_claims,
        },
    }
}

pub fn remove_capacity(settings: &Settings, sinks: &Sinks, class: &str, labels: &Segment) {
    let name = capacity_metadata(settings, class, labels, settings.started).name;
    sinks.capacities.remove(None, &name.unwrap_or_default());
}

pub fn remove_segment(settings: &Settings, sinks: &Sinks, labels: &Segment) {
    sinks.segments.remove(None, &segment_metadata(settings, labels).name.unwrap_or_default());
}

pub fn selector(labels: &Segment) -> LabelSelector {
    let match_labels = (!labels.is_empty()).then(|| labels.to_map());
    LabelSelector { match_labels, match_expressions: None }
}

fn capacity_metadata(
    settings: &Settings,
    class: &str,
    labels: &Segment,
    created: Timestamp,
) -> ObjectMeta {
    let hint = format!("{class}-{}", hint(labels));
    let identity = ["capacity", class, &labels.to_string()];
    labelled(cluster_metadata(&settings.driver, &hint, &identity, created), labels)
}

fn segment_metadata(settings: &Settings, labels: &Segment) -> ObjectMeta {
    let identity = ["segment", &labels.to_string()];
    labelled(cluster_metadata(&settings.driver, &hint(labels), &identity, settings.started), labels)
}

pub fn pool_metadata(
    driver: &str,
    first_class: &str,
    labels: &Segment,
    created: Timestamp,
) -> ObjectMeta {
    let hint = format!("{first_class}-{}", hint(labels));
    let identity = ["pool", first_class, &labels.to_string()];
    labelled(cluster_metadata(driver, &hint, &identity, created), labels)
}

/// Adds the topology labels, so that a label selector finds the row.
fn labelled(mut metadata: ObjectMeta, labels: &Segment) -> ObjectMeta {
    metadata.labels.get_or_insert_default().extend(labels.to_map());
    metadata
}

fn hint(labels: &Segment) -> String {
    let values: Vec<_> = labels.pairs().iter().map(|(_, value)| value.as_str()).collect();
    if values.is_empty() { "all".to_owned() } else { values.join("-") }
}
