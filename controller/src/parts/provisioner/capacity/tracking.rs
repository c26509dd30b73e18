//! Tells the tracker of terms, of changes in the cache, and of journal entries.

use tokio::time::Instant;
use tracing::debug;

use crate::base::part::Part;
use crate::cache::topology::Segment;
use crate::cache::{Change, Delta, Owner};
use crate::engine::State;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::ledger::{AccountKey, PromiseId};
use crate::model::capacity::publishing::rows;
use crate::model::journal::{Entry, Progress, TrackedEntry};
use crate::model::queue::Now;

/// Builds the tracker from the cache and the journal, when the provisioner's term begins.
pub fn begin(state: &mut State) {
    let (settings, has_rows) = (state.settings.clone(), state.rows.sinks.is_some());
    if !has_rows && !super::is_polled(state) {
        return;
    }
    let (cache, now) = (&state.cache, Instant::now());
    let mut tracker = Tracker::new(settings.clone(), has_rows, now);
    let nodes = cache.csi_nodes.iter().map(|node| node.meta.name());
    for node in nodes.chain(settings.node.as_ref().map(|local| &local.name)) {
        tracker.place_node(cache, node, None);
    }
    for class in cache.classes.iter().filter(|class| class.owner == Owner::Us) {
        tracker.put_class(class, now);
    }
    cache.volumes.iter().for_each(|volume| tracker.count_volume(volume, 1));
    cache.claims.iter().for_each(|claim| tracker.count_claim(claim, 1));
    let epoch = state.lead(Part::Provisioner).map(|lead| lead.epoch);
    match state.rows.pools.as_deref().zip(epoch) {
        Some((sink, epoch)) => {
            state.rows.open(sink, epoch, |put| _ = tracker.update_pools(cache, Now::read(), put));
        }
        None => _ = tracker.update_pools(cache, Now::read(), drop),
    }
    state.provisioner.capacity = Some(tracker);
    let entries: Vec<_> =
        state.provisioner.journal.open_entries().map(|tracked| tracked.entry.clone()).collect();
    entries.iter().for_each(|entry| entry_opened(state, entry));
    if let (Some(tracker), Some(sinks), Some(epoch)) =
        (&state.provisioner.capacity, &state.rows.sinks, epoch)
    {
        state
            .rows
            .open(&*sinks.capacities, epoch, |put| rows::all_capacities(tracker).for_each(put));
        state.rows.open(&*sinks.segments, epoch, |put| rows::all_segments(tracker).for_each(put));
    }
}

/// Forgets the tracker, when the provisioner's term ends.
pub fn end(state: &mut State) {
    state.provisioner.capacity = None;
    state.metrics.capacity.clear();
    state.metrics.pools.clear();
    if let Some(sinks) = &state.rows.sinks {
        sinks.capacities.close();
        sinks.segments.close();
    }
    if let Some(pools) = &state.rows.pools {
        pools.close();
    }
}

/// Takes in a change that the cache has made.
pub fn observe(state: &mut State, change: &Change) {
    super::placement::follow::observe(state, change);
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    let (cache, sinks, now) = (&state.cache, state.rows.sinks.as_ref(), Instant::now());
    if let Change::Pod(delta) = change {
        tracker.pools.pod_changed(cache, delta);
        tracker.wake_pools();
    }
    match change {
        Change::Node(delta) => {
            tracker.pools.node_changed(delta);
            delta
                .sides()
                .take(1)
                .for_each(|node| tracker.place_node(cache, node.meta.name(), sinks));
        }
        Change::CsiNode(delta) => {
            delta
                .sides()
                .take(1)
                .for_each(|node| tracker.place_node(cache, node.meta.name(), sinks));
        }
        Change::Class(delta) => tracker.class_changed(delta, sinks, now),
        Change::Volume(delta) => tracker.volume_changed(delta, now),
        Change::Claim(delta) => {
            delta.old.iter().for_each(|claim| tracker.count_claim(claim, -1));
            delta.new.iter().for_each(|claim| tracker.count_claim(claim, 1));
            tracker.review_hold(delta, &state.provisioner.journal, now);
        }
        Change::Pod(Delta { old: Some(pod), new: None }) => {
            tracker.stop_steering(pod.meta.key(), now)
        }
        Change::CsiDriver(delta) => {
            let storage_capacity = delta.new.as_ref().is_some_and(|driver| driver.storage_capacity);
            debug!(storage_capacity, "the CSIDriver has changed, and admission follows it");
        }
        _ => return,
    }
    tracker.wake();
}

/// Ends the back-off of the polls that failed while the driver was away.
pub fn driver_returned(state: &mut State) {
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    for (class, accounts) in tracker.ledger.classes() {
        for &segment in &accounts.failing {
            tracker.schedule.add(&AccountKey::new(class, segment), Instant::now());
        }
    }
    tracker.wake();
}

/// Promises room to the CreateVolume of a new or inherited entry.
pub fn entry_opened(state: &mut State, entry: &Entry) {
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    let segments = tracker.expected_segments(entry);
    tracker.promise_entry(entry, segments);
    tracker.wake();
}

/// Ends that promise, at once if no volume was made and otherwise when a report shows it.
pub fn entry_closed(state: &mut State, tracked: &TrackedEntry) {
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    let (entry, now) = (&tracked.entry, Instant::now());
    let id = PromiseId::Create(entry.claim.uid.clone());
    let mut is_placed = false;
    if let Progress::Made { volume, .. } = &tracked.progress {
        let terms = volume.accessible_topology.iter().map(|term| term.segments.iter().collect());
        let segments = tracker.segments.matching(&terms.collect::<Vec<Segment>>());
        is_placed = !segments.is_empty();
        if is_placed {
            tracker.promise_entry(entry, segments);
        }
    }
    if tracked.origin.is_inherited() || matches!(tracked.progress, Progress::Made { .. }) {
        tracker.forget_hold(&entry.claim.uid);
        tracker.settle(&id, now);
    } else if tracker.holds.contains(&entry.claim.uid) {
        tracker.holds.note_refusal(&entry.claim.uid);
    } else {
        tracker.ledger.withdraw(&id);
    }
    // A refusal says that the figures may be wrong, and a volume without topology may be anywhere.
    if !is_placed {
        let class = &entry.volume.storage_class_name;
        for account_key in tracker.ledger.keys_sharing(class, &tracker.expected_segments(entry)) {
            tracker.schedule.hurry(&account_key, now);
        }
        tracker.sweep_pool(class, now);
    }
    tracker.wake();
}

/// Ends the promise of an entry that stays unsettled. If it has a volume, the reports show that.
pub fn end_promise(state: &mut State, entry: &Entry) {
    let Some(tracker) = &mut state.provisioner.capacity else { return };
    tracker.forget_hold(&entry.claim.uid);
    for account_key in tracker.ledger.withdraw(&PromiseId::Create(entry.claim.uid.clone())) {
        tracker.schedule.hurry(&account_key, Instant::now());
    }
    tracker.wake();
}
