//! The CSIStorageCapacity and TopologySegment rows of the API.

use chandler_crds::quantity::from_bytes;
use chandler_crds::{
    CSIStorageCapacity, CapacityStatus, LastError, SegmentSpec, SegmentStatus, Sinks,
    TopologySegment,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;

use super::Tracker;
use super::ledger::Slot;
use super::segments::SegmentId;
use crate::rows::cluster_metadata;
use crate::settings::Settings;
use crate::topology::Segment;

pub fn open(tracker: &Tracker, sinks: &Sinks, epoch: u64) {
    let slots = tracker.ledger.books().flat_map(|(class, _)| tracker.ledger.slots_of(class));
    sinks.capacities.open(epoch, slots.filter_map(|slot| capacity(tracker, &slot)).collect());
    let segments = tracker.segments.iter().filter_map(|(id, _)| segment(tracker, id));
    sinks.segments.open(epoch, segments.collect());
}

pub fn capacity(tracker: &Tracker, slot: &Slot) -> Option<CSIStorageCapacity> {
    let (settings, account) = (&tracker.settings, tracker.ledger.account(slot)?);
    let (class, members) = (tracker.classes.get(&slot.class)?, tracker.segments.get(slot.segment)?);
    let (labels, trouble) = (&members.labels, account.trouble.as_ref());
    Some(CSIStorageCapacity {
        metadata: capacity_metadata(settings, &slot.class, labels, class.meta.created()),
        storage_class_name: slot.class.to_string(),
        node_topology: selector(labels),
        capacity: account.free().map(from_bytes),
        maximum_volume_size: account.maximum(!settings.config.capacity.admission).map(from_bytes),
        status: CapacityStatus {
            driver: settings.driver.to_string(),
            reported: account.report.map(|report| from_bytes(report.available)),
            reserved: from_bytes(account.reserved()),
            node_count: members.nodes,
            state: account.state(),
            stale_since: trouble.map(|trouble| Time(trouble.since)),
            last_error: trouble.map(|trouble| LastError {
                code: trouble.error.code_name().to_owned(),
                message: trouble.error.message.clone(),
                time: Time(trouble.error_time),
            }),
            polled: account.polled(),
        },
    })
}

pub fn segment(tracker: &Tracker, id: SegmentId) -> Option<TopologySegment> {
    let (settings, members) = (&tracker.settings, tracker.segments.get(id)?);
    let volumes = tracker.segments.volumes(&members.labels);
    let mut metadata = segment_metadata(settings, &members.labels);
    metadata.labels.get_or_insert_default().extend(members.labels.to_map());
    Some(TopologySegment {
        metadata,
        spec: SegmentSpec { driver: settings.driver.to_string(), labels: members.labels.to_map() },
        status: SegmentStatus {
            node_count: members.nodes,
            volume_count: volumes.count,
            volume_bytes: from_bytes(volumes.bytes.try_into().unwrap_or(i64::MAX)),
            pending_claims: members.pending_claims,
        },
    })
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
    let (hint, labels) = (format!("{class}-{}", hint(labels)), labels.to_string());
    cluster_metadata(&settings.driver, &hint, &["capacity", class, &labels], created)
}

fn segment_metadata(settings: &Settings, labels: &Segment) -> ObjectMeta {
    let identity = ["segment", &labels.to_string()];
    cluster_metadata(&settings.driver, &hint(labels), &identity, settings.started)
}

fn hint(labels: &Segment) -> String {
    let values: Vec<_> = labels.pairs().iter().map(|(_, value)| value.as_str()).collect();
    if values.is_empty() { "all".to_owned() } else { values.join("-") }
}
