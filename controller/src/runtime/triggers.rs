//! Takes what a watch reports into the cache, and plans the operations that it concerns.
//!
//! An unfinished operation is woken through the topics that its plan read. An idle one has no
//! topics, so each part names the keys that a change can start.

use super::parts;
use crate::base::part::Part;
use crate::cache::in_tree::handle;
use crate::cache::{Cached, Change, ContentKind, Coverage, Delta, Kind};
use crate::clients::cluster::Event;
use crate::engine::State;
use crate::model::queue::Topic;

pub fn ingest<R: Cached>(state: &mut State, event: Event<R::Wire>) {
    let coverage = state.cache.coverage(R::KIND);
    if R::KIND == Kind::Claim && coverage == Coverage::Following && matches!(event, Event::Listing)
    {
        state.provisioner.claims_watched_since = crate::base::clock::now();
    }
    let mut event = event.map(|wire| R::fold(wire, &state.settings));
    if let Event::Put(record) = &mut event {
        record.share_names(&state.cache);
    }
    let deltas = R::table(&mut state.cache).apply_folded(event, &state.settings);
    let changes: Vec<_> = deltas.into_iter().map(R::change).collect();
    take_in(state, &changes);
    if state.cache.coverage(R::KIND) != coverage {
        state.notify(&Topic::Coverage(R::KIND));
    }
}

fn take_in(state: &mut State, changes: &[Change]) {
    let topology = state.cache.indexes.topology_version;
    // The end of a relist brings many changes, and no plan may see half of them indexed.
    for change in changes {
        state.cache.reindex(change);
    }
    for change in changes {
        react(state, change);
    }
    if state.cache.indexes.topology_version != topology {
        state.notify(&Topic::Topology);
    }
}

fn react(state: &mut State, change: &Change) {
    let mut keys = Vec::new();
    for part in Part::ALL {
        parts::observe(state, part, change);
        parts::keys_for(state, part, change, &mut keys);
    }
    let mut topics = topics_of(change);
    topics.sort_unstable();
    topics.dedup();
    keys.extend(topics.iter().flat_map(|topic| state.queue.readers(topic)));
    keys.sort_unstable();
    keys.dedup();
    for key in &keys {
        state.replan(key);
    }
}

fn topics_of(change: &Change) -> Vec<Topic> {
    let mut topics = Vec::new();
    match change {
        Change::Claim(delta) => {
            for claim in delta.sides() {
                topics.push(Topic::Claim(claim.meta.key().clone()));
                topics.extend(claim.source.clone().map(Topic::Source));
            }
        }
        Change::Volume(delta) => {
            for volume in delta.sides() {
                topics.push(Topic::Volume(volume.meta.name().clone()));
                let key = volume.csi.as_ref().map(|csi| handle::key(&csi.handle));
                topics.extend(key.map(|key| Topic::Handle(key.into())));
            }
        }
        Change::Attachment(delta) => {
            for attachment in delta.sides() {
                topics.push(Topic::Attachment(attachment.meta.name().clone()));
                topics.extend(attachment.volume_name().cloned().map(Topic::Attachments));
            }
        }
        Change::Class(delta) => {
            topics.extend(delta.sides().map(|class| Topic::Class(class.meta.name().clone())))
        }
        Change::Snapshot(delta) => topics
            .extend(delta.sides().map(|snapshot| Topic::Snapshot(snapshot.meta.key().clone()))),
        // A node's status changes every few minutes, and its labels almost never.
        Change::Node(Delta { old: Some(old), new: Some(new) }) if old.labels == new.labels => {}
        Change::Node(delta) => {
            topics.extend(delta.sides().map(|node| Topic::Node(node.meta.name().clone())))
        }
        Change::CsiNode(delta) => {
            topics.extend(delta.sides().map(|node| Topic::Node(node.meta.name().clone())))
        }
        Change::AttributesClass(delta) => topics
            .extend(delta.sides().map(|class| Topic::AttributesClass(class.meta.name().clone()))),
        Change::Grant(delta) => topics
            .extend(delta.sides().map(|grant| Topic::Grants(grant.meta.key().namespace.clone()))),
        Change::SingleContent(delta) => topics.extend(
            delta.sides().map(|it| Topic::Content(ContentKind::Single, it.0.meta.name().clone())),
        ),
        Change::GroupContent(delta) => {
            for content in delta.sides().map(|record| &record.0) {
                topics.push(Topic::Content(ContentKind::Group, content.meta.name().clone()));
                topics.extend(content.target().map(|target| Topic::Group(target.handle)));
            }
        }
        Change::SingleClass(delta) => topics.extend(
            delta
                .sides()
                .map(|it| Topic::SnapshotClass(ContentKind::Single, it.0.meta.name().clone())),
        ),
        Change::GroupClass(delta) => topics.extend(
            delta
                .sides()
                .map(|it| Topic::SnapshotClass(ContentKind::Group, it.0.meta.name().clone())),
        ),
        Change::CsiDriver(_) => {}
        Change::Pod(delta) => {
            topics.extend(delta.sides().flat_map(|pod| pod.claims()).map(Topic::Pods))
        }
        Change::JournalObject(delta) => topics
            .extend(delta.sides().map(|object| Topic::JournalObject(object.meta.name().clone()))),
    }
    topics
}
