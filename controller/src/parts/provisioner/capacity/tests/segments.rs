use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::cache::topology::Segment;
use crate::cache::{CsiNode, Node};

/// The second makes segments that partly match those of the first.
const KEYS: [&[&str]; 3] = [&["zone"], &["rack", "zone"], &[]];

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn any_order_of_events_gives_the_accounts_that_a_scan_would(events in prop::collection::vec((0u8..4, any::<bool>(), prop::option::of(0usize..3)), 0..40)) {
        let mut fixture = Fixture::with_room([1, 1, 1]);
        let (mut labels, mut keys) = (BTreeMap::new(), BTreeMap::new());
        for zone in ["a", "b", "c"] {
            fixture.delete::<Node>(json!({ "metadata": { "name": format!("node-{zone}") } }));
        }
        for (node, is_registration, choice) in events {
            let named = json!({ "metadata": { "name": format!("n{node}") } });
            match (is_registration, choice) {
                (true, Some(choice)) => {
                    keys.insert(node, KEYS[choice]);
                    let drivers = json!([{ "name": DRIVER, "topologyKeys": KEYS[choice] }]);
                    fixture.put::<CsiNode>(merged(named, json!({ "spec": { "drivers": drivers } })));
                }
                (true, None) => {
                    keys.remove(&node);
                    fixture.delete::<CsiNode>(named);
                }
                (false, Some(choice)) => {
                    let own = [json!({ "zone": "a" }), json!({ "zone": "a", "rack": "1" }), json!({ "zone": "b", "rack": "1" })];
                    labels.insert(node, own[choice].clone());
                    fixture.put::<Node>(merged(named, json!({ "metadata": { "labels": own[choice] } })));
                }
                (false, None) => {
                    labels.remove(&node);
                    fixture.delete::<Node>(named);
                }
            }
            let segment_of = |(node, labels): (&u8, &Value)| -> Option<Segment> {
                keys.get(node)?.iter().map(|&key| Some((key, labels[key].as_str()?))).collect()
            };
            let mut scanned = BTreeMap::new();
            for segment in labels.iter().filter_map(segment_of) {
                *scanned.entry(segment).or_insert(0) += 1;
            }
            let tracker = fixture.tracker();
            let account_keys = tracker.ledger.keys_of(&"fast".into());
            let members = account_keys.iter().map(|account_key| tracker.segments.get(account_key.segment).unwrap());
            prop_assert_eq!(tracker.segments.iter().count(), scanned.len());
            prop_assert_eq!(BTreeMap::from_iter(members.map(|m| (m.labels.clone(), m.nodes))), scanned);
        }
    }
}

#[test]
fn pools_follow_the_parameters_and_the_annotation_as_classes_come_and_go() {
    let mut fixture = Fixture::with_room([1, 1, 1]);
    let class = |name, parameters: Value, pool: Option<&str>| {
        let metadata = json!({ "annotations": { "chandler.dev/capacity-pool": pool } });
        late_class(name, json!({ "metadata": metadata, "parameters": parameters }))
    };
    let pool = |fixture: &mut Fixture| {
        Vec::from_iter(fixture.tracker().ledger.pool_of("fast").map(|class| class.as_str()))
            .join(" ")
    };
    fixture.put::<Class>(class("cold", json!({ "tier": "cold" }), None));
    fixture.put::<Class>(class("striped", json!({ "stripes": "2" }), Some("disks")));
    assert_eq!(pool(&mut fixture), "fast");
    let link = class("xfs", json!({ "csi.storage.k8s.io/fstype": "xfs" }), Some("disks"));
    fixture.put::<Class>(link.clone());
    assert_eq!(pool(&mut fixture), "fast striped xfs");
    fixture.delete::<Class>(link);
    assert_eq!(pool(&mut fixture), "fast");
}
