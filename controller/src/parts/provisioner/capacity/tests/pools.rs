use std::collections::BTreeSet;

use chandler_crds::{PoolState, StoragePool};

use super::*;
use crate::cache::{CsiNode, Node, Volume};
use crate::testing::volume;

const REFRESH: Duration = Duration::from_mins(30);

/// A PV whose affinity has one term for each of `zones`.
fn volume_in(name: &str, namespace: &str, size: i64, zones: &[&str]) -> Value {
    let zone = json!({ "key": "zone", "operator": "In", "values": zones });
    volume(json!({
        "metadata": { "name": name },
        "spec": {
            "capacity": { "storage": format!("{size}Gi") },
            "claimRef": { "namespace": namespace, "name": name },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [zone] }] } },
        },
    }))
}

fn node(zone: &str) -> Value {
    json!({ "metadata": { "name": format!("node-{zone}") } })
}

struct Update {
    rows: Vec<StoragePool>,
    removed: Vec<String>,
}

impl Fixture {
    fn update_pools(&mut self, now: Now) -> Update {
        self.upkeep(now.instant);
        let tracker = self.state.provisioner.capacity.as_mut().unwrap();
        let mut rows = Vec::new();
        let changes = tracker.update_pools(&self.state.cache, now, |row| rows.push(row));
        Update { rows, removed: changes.removed }
    }

    /// The one changed row of a zone.
    fn pool_row(&mut self, zone: &str, now: Now) -> StoragePool {
        let mut rows = self.update_pools(now).rows;
        rows.retain(|row| row.spec.labels["zone"] == zone);
        assert_eq!(rows.len(), 1, "{rows:?}");
        rows.remove(0)
    }

    fn warned(&mut self, now: Now) -> Vec<String> {
        self.update_pools(now);
        let tracker = self.state.provisioner.capacity.as_mut().unwrap();
        let volumes = tracker.pools.vacancies.take_warnings(&self.state.cache, REFRESH, now);
        volumes.iter().map(|volume| volume.meta.name().to_string()).collect()
    }
}

#[test]
fn a_volume_outdates_only_its_own_pool_among_five_thousand() {
    let mut fixture = Fixture::with_room([10, 10, 10]);
    (0..5000).for_each(|zone| fixture.add_node(&zone.to_string()));
    assert_eq!(fixture.update_pools(Now::read()).rows.len(), 5003);
    fixture.put::<Volume>(volume_in("data", "ns", 30, &["a"]));
    let [row] = &fixture.update_pools(Now::read()).rows[..] else { panic!("not one row") };
    assert_eq!(row.status.percent_full, Some(75));
}

#[test]
fn a_row_names_the_three_largest_users_and_follows_the_classes() {
    let mut fixture = Fixture::with_room([10, 10, 10]);
    for (name, namespace, size) in
        [("v1", "w", 1), ("v2", "x", 2), ("v3", "y", 3), ("v4", "z", 4), ("v5", "w", 5)]
    {
        fixture.put::<Volume>(volume_in(name, namespace, size, &["a"]));
    }
    let row = fixture.pool_row("a", Now::read());
    let top = Vec::from_iter(row.status.top_namespaces.iter().map(|top| top.namespace.as_str()));
    assert_eq!((top, row.status.used.0.as_str()), (vec!["w", "z", "y"], "15Gi"));

    // The second class has no report yet, and the first speaks for the pool.
    fixture.put::<Class>(late_class("xfs", json!({})));
    let shared = fixture.pool_row("a", Now::read());
    assert_eq!(shared.spec.storage_class_names, ["fast", "xfs"]);
    assert_eq!((shared.metadata, shared.status), (row.metadata, row.status));

    fixture.delete::<Class>(late_class("fast", json!({})));
    let changes = fixture.update_pools(Now::read());
    assert_eq!((changes.removed.len(), changes.rows.len()), (3, 3));
}

#[test]
fn a_volume_that_names_only_some_keys_counts_in_each_segment_that_meets_them() {
    let mut fixture = Fixture::with_room([10, 10, 10]);
    let labels = json!({ "metadata": { "labels": { "zone": "d", "rack": "1" } } });
    let drivers = json!([{ "name": DRIVER, "topologyKeys": ["rack", "zone"] }]);
    fixture.put::<Volume>(volume_in("data", "ns", 1, &["d"]));
    assert_eq!(fixture.pool_row("d", Now::read()).status.state, PoolState::NoNode);
    fixture.put::<Node>(merged(node("d"), labels));
    fixture.put::<CsiNode>(merged(node("d"), json!({ "spec": { "drivers": drivers } })));
    let changes = fixture.update_pools(Now::read());
    assert_eq!((changes.removed.len(), changes.rows[0].status.volume_count), (1, 1));
    fixture.delete::<Node>(node("d"));
    assert_eq!(fixture.pool_row("d", Now::read()).status.state, PoolState::NoNode);
}

#[test]
fn a_filling_pool_gets_a_forecast_after_an_hour_and_loses_it_at_rest() {
    let (mut fixture, start) = (Fixture::with_room([100, 10, 10]), Now::read());
    let mut after = |half_hours: u32, free: i64| {
        let now = start.plus(Duration::from_mins(30) * half_hours);
        fixture.report("fast", "a", free, None);
        fixture.tracker().pools.outdate_unsampled(now.time);
        let forecast = fixture.pool_row("a", now).status.forecast?;
        Some((forecast.full_time.0.as_second() - start.time.as_second(), forecast.window_seconds))
    };
    assert_eq!([after(0, 100), after(1, 90)], [None, None]);
    assert_eq!(after(2, 80), Some((5 * 3600, 3600)));
    assert_eq!(after(3, 80), None);
}

#[test]
fn no_warning_comes_while_a_node_or_its_driver_registers_again() {
    let (mut fixture, start) = (Fixture::with_room([10, 10, 10]), Now::read());
    fixture.put::<Volume>(volume_in("on-a", "ns", 1, &["a"]));
    fixture.put::<Volume>(volume_in("on-b", "ns", 1, &["b"]));
    fixture.delete::<CsiNode>(node("a")).delete::<Node>(node("b"));
    assert_eq!(fixture.pool_row("a", start).status.state, PoolState::Unknown);
    assert!(fixture.warned(start.plus(seconds(119))).is_empty());
    fixture.add_node("b");
    assert!(fixture.warned(start.plus(seconds(1000))).is_empty());
    fixture.delete::<Node>(node("a"));
    assert!(fixture.warned(start.plus(seconds(1001))).is_empty());
    assert_eq!(fixture.warned(start.plus(seconds(1121))), ["on-a"]);
}

#[test]
fn a_volume_in_two_zones_is_unreachable_only_when_both_are_lost() {
    let (mut fixture, start) = (Fixture::with_room([10, 10, 10]), Now::read());
    fixture.put::<Volume>(volume_in("data", "ns", 1, &["a", "b"]));
    fixture.delete::<Node>(node("a"));
    assert_eq!(fixture.pool_row("a", start).status.unreachable_volumes, []);
    assert!(fixture.warned(start.plus(seconds(200))).is_empty());
    fixture.delete::<Node>(node("b"));
    let row = fixture.pool_row("a", start.plus(seconds(300)));
    assert_eq!(row.status.unreachable_volumes.len(), 1);
    assert_eq!(fixture.warned(start.plus(seconds(500))), ["data"]);
}

#[test]
fn five_hundred_lost_nodes_give_ten_warnings_a_round_and_each_comes_again() {
    let (mut fixture, start) = (Fixture::with_room([10, 10, 10]), Now::read());
    for zone in (0..500).map(|zone| zone.to_string()) {
        fixture.add_node(&zone);
        fixture.put::<Volume>(volume_in(&zone, "ns", 1, &[&zone]));
        fixture.delete::<Node>(node(&zone));
    }
    assert!(fixture.warned(start).is_empty());
    for now in [start.plus(seconds(120)), start.plus(seconds(120) + REFRESH)] {
        let rounds = Vec::from_iter((0..50).map(|_| fixture.warned(now)));
        assert!(rounds.iter().all(|round| round.len() == 10));
        assert_eq!(BTreeSet::from_iter(rounds.concat()).len(), 500);
        assert!(fixture.warned(now).is_empty());
    }
}
