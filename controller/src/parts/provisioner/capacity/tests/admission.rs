use chandler_crds::Reason;

use super::*;
use crate::cache::{Node, Volume};
use crate::clients::cluster::{ObjectId, ObjectKey};
use crate::model::capacity::placement::steering::{Detour, POD_LIMIT};
use crate::model::capacity::placement::trials::Stage;
use crate::model::queue::Key;
use crate::parts::provisioner::capacity::placement::admission::{Admission, cached_pods, judge};
use crate::parts::provisioner::capacity::placement::admit::settle;
use crate::testing::{assert_starts, volume};

impl Fixture {
    /// Has the pod `web`, whose claims `x` and `y` need 4Gi each.
    fn with_pair(gibibytes: [i64; 3]) -> Self {
        let mut fixture = Self::with_room(gibibytes);
        fixture.claim("x", "fast", 4, None);
        fixture.claim("y", "fast", 4, None);
        fixture.pod("web", &["x", "y"]);
        fixture
    }

    fn admission(&self, claim: &str, zone: &str) -> Admission {
        let claim = self.state.cache.claims.get(&ObjectKey::new("ns", claim)).unwrap();
        judge(&self.state, claim, &format!("node-{zone}").into(), &cached_pods(&self.state, claim))
    }

    /// Selects a node for a 4Gi claim, and acts on the verdict.
    fn select(&mut self, claim: &str, zone: &str, now: Instant) -> String {
        self.claim(claim, "fast", 4, Some(zone));
        match self.admission(claim, zone) {
            Admission::Proceed => "proceed".to_owned(),
            Admission::Admit(placement) => {
                self.tracker().admit(&placement, &format!("node-{zone}").into(), now);
                let names =
                    placement.demand.needs.iter().map(|need| need.claim.meta.name().as_str());
                format!("admit {}", Vec::from_iter(names).join(" "))
            }
            Admission::Short(placement, problem) => {
                let node = format!("node-{zone}").into();
                match settle(&mut self.state, (placement, problem), &node, None, now) {
                    Some(refused) => refused.problem.message,
                    None if self.tracker().trials.is_empty() => "left to the driver".to_owned(),
                    None => "trial".to_owned(),
                }
            }
        }
    }

    /// Has the driver refuse the stand-in of `x`, and then the claims' own volumes.
    fn fail_trial(&mut self, now: Instant) {
        for claim in ["x", "x", "y"] {
            self.tracker().note_no_room(&claim.into(), now);
        }
        assert_eq!(self.tracker().trials.of(&"x".into()).unwrap().stage, Stage::Failed);
        self.upkeep(now);
    }

    /// The `capacity` and `maximumVolumeSize` that are published for `fast`.
    fn published(&mut self, zone: &str) -> (i64, Option<i64>) {
        let account_key = self.account_key("fast", zone);
        let figures = self.tracker().figures(&account_key).unwrap();
        (figures.capacity.unwrap(), figures.maximum)
    }

    fn waits(&mut self, claim: &str) -> (Reason, String) {
        self.upkeep(Instant::now());
        let id = ObjectId { key: ObjectKey::new("ns", claim), uid: claim.into() };
        let (reason, message) = self.state.queue.get(&Key::Provision(id)).unwrap().reason();
        (reason, message.unwrap().to_owned())
    }
}

#[test]
fn a_pods_claims_are_admitted_together_or_not_at_all() {
    type Case = (fn(&mut Fixture), &'static str);
    let cases: [Case; 10] = [
        (
            |_| {},
            "for pod web, 2 claims need 8Gi of class fast together, and node node-a has 6Gi free",
        ),
        (|f| f.report("fast", "a", 8, None), "admit x y"),
        (
            |f| f.report("fast", "a", 8, Some(3)),
            "for pod web, 2 claims need 8Gi of class fast together, and node node-a takes no volume over 3Gi",
        ),
        (|f| f.fail_poll("fast", "a"), "admit x y"),
        (|f| f.pod("web", &["x", "x"]), "admit x"),
        (|f| f.claim("y", "another-drivers", 4, None), "admit x"),
        (|f| f.pod("lighter", &["x"]), "admit x"),
        (|f| f.claim("y", "fast", 4, Some("b")), "admit x"),
        (
            |f| {
                f.delete::<CsiDriver>(json!({ "metadata": { "name": DRIVER } }));
            },
            "proceed",
        ),
        (|f| f.ingest::<Pod>(Event::Denied), "proceed"),
    ];
    for (change, expected) in cases {
        let mut fixture = Fixture::with_pair([6, 16, 16]);
        change(&mut fixture);
        assert_eq!(fixture.select("x", "a", Instant::now()), expected);
    }
}

#[test]
fn claims_of_two_classes_are_summed_only_if_they_share_a_pool() {
    for (parameters, expected) in
        [(json!({}), "for pod web, 2 claims"), (json!({ "tier": "cold" }), "admit x y")]
    {
        let mut fixture = Fixture::with_pair([6, 16, 16]);
        fixture.put::<Class>(late_class("second", json!({ "parameters": parameters })));
        fixture.report("second", "a", 6, None);
        fixture.report("second", "b", 16, None);
        fixture.claim("y", "second", 4, None);
        assert_starts(&fixture.select("x", "a", Instant::now()), expected);
    }
}

#[test]
fn admitted_claims_keep_their_room_until_they_leave_the_node() {
    let (mut fixture, now) = (Fixture::with_pair([10, 16, 16]), Instant::now());
    assert_eq!(fixture.select("x", "a", now), "admit x y");
    assert_eq!(
        fixture.select("rival", "a", now),
        "a claim needs 4Gi of class fast, and node node-a has 2Gi free (10Gi reported, less 8Gi reserved)"
    );
    assert_eq!(fixture.select("y", "a", now), "proceed");
    fixture.upkeep(now + seconds(60));
    assert_eq!(fixture.published("a"), (2 * GIB, None));
    fixture.claim("y", "fast", 4, None);
    assert_eq!(fixture.published("a"), (6 * GIB, None));
}

#[test]
fn an_admitted_claim_that_must_pass_the_scheduler_again_is_not_locked_out() {
    let (mut fixture, now) = (Fixture::with_pair([8, 16, 16]), Instant::now());
    assert_eq!(fixture.select("x", "a", now), "admit x y");
    assert_eq!(fixture.published("a"), (0, None));
    fixture.upkeep(now + seconds(1));
    assert_eq!(fixture.published("a"), (0, Some(4 * GIB)));
    fixture.upkeep(now + seconds(30));
    assert_eq!(fixture.published("a"), (4 * GIB, None));
}

#[test]
fn steering_lowers_the_maximum_only_where_each_claim_fits_and_their_sum_does_not() {
    type Ending = fn(&mut Fixture, Instant);
    let endings: [Ending; 4] = [
        |f, now| assert_eq!(f.select("x", "c", now), "admit x y"),
        |f, _| {
            f.delete::<Pod>(pod("web", &["x", "y"]));
        },
        |f, now| f.upkeep(now + POD_LIMIT),
        |f, now| {
            f.report("fast", "c", 7, None);
            f.upkeep(now);
        },
    ];
    for end in endings {
        let (mut fixture, now) = (Fixture::with_pair([6, 3, 16]), Instant::now());
        assert_starts(&fixture.select("x", "a", now), "for pod web");
        fixture.upkeep(now);
        let maxima = ["a", "b", "c"].map(|zone| fixture.published(zone).1);
        assert_eq!(maxima, [Some(4 * GIB - 1), None, None]);
        end(&mut fixture, now);
        assert_eq!(fixture.published("a"), (6 * GIB, None));
    }
}

#[test]
fn a_pod_is_not_steered_to_room_that_its_other_volume_cannot_reach() {
    let mut fixture = Fixture::with_pair([6, 16, 16]);
    let zone_a =
        json!([{ "matchExpressions": [{ "key": "zone", "operator": "In", "values": ["a"] }] }]);
    let affinity = json!({ "required": { "nodeSelectorTerms": zone_a } });
    fixture.put::<Volume>(volume(json!({ "spec": { "nodeAffinity": affinity } })));
    fixture.put::<Claim>(crate::testing::bound_claim(json!({})));
    fixture.pod("web", &["x", "y", "data-web-0"]);
    assert!(fixture.waits("y").1.ends_with("free where the pod's other volumes are is 6Gi"));
    assert_eq!(fixture.select("x", "a", Instant::now()), "trial");
}

/// For each second of an hour, whether steering is on while namespaces ask for it in turn.
fn steering_over_an_hour(namespaces: u64) -> Vec<bool> {
    let (mut fixture, start) = (Fixture::with_pair([6, 16, 16]), Instant::now());
    let Admission::Short(refused, _) = fixture.admission("x", "a") else { panic!("it fits") };
    let second = |second| {
        let now = start + seconds(second);
        fixture.upkeep(now);
        let namespace = second / 10 % namespaces;
        let pod = ObjectKey::new(format!("ns{namespace}"), format!("pod{second}"));
        let detour = Detour { shape: refused.demand.shape.clone(), only: None };
        fixture.tracker().steer(&pod, detour, Vec::new(), now);
        fixture.published("a").1.is_some()
    };
    (0..3600).map(second).collect()
}

#[test]
fn steering_pauses_long_and_often_even_while_pods_keep_being_refused() {
    for (namespaces, most) in [(1, 3600 / 5 + 40), (8, 3600 / 2 + 60)] {
        let seconds = steering_over_an_hour(namespaces);
        let steered = seconds.iter().filter(|&&is_on| is_on).count();
        assert!((most / 2..=most).contains(&steered), "{namespaces}: {steered}");
        let has_pause = |window: &[bool]| window.windows(15).any(|run| !run.contains(&true));
        assert!(seconds.windows(90).all(has_pause), "{namespaces}");
    }
}

#[test]
fn a_waiting_claim_follows_the_ledger() {
    let mut fixture = Fixture::with_pair([6, 7, 3]);
    let full = "for pod web, 2 claims need 8Gi of class fast together, and the most that is free in any segment is 7Gi";
    assert_eq!(fixture.waits("x"), (Reason::NoCapacity, full.to_owned()));
    fixture.fail_poll("fast", "c");
    assert_eq!(fixture.waits("x").0, Reason::CapacityUnknown);
    fixture.report("fast", "c", 8, None);
    assert_eq!(fixture.waits("x").0, Reason::AwaitingScheduler);
    fixture.claim("y", "fast", 5, None);
    assert_eq!(fixture.waits("x").0, Reason::NoCapacity);
    let elsewhere = json!([{ "matchLabelExpressions": [{ "key": "zone", "values": ["z"] }] }]);
    fixture.put::<Class>(late_class("fast", json!({ "allowedTopologies": elsewhere })));
    assert_eq!(fixture.waits("x").0, Reason::NoSegment);
}

#[test]
fn a_hold_that_has_run_out_is_not_renewed_on_the_same_node() {
    let (mut fixture, now) = (Fixture::with_pair([10, 10, 10]), Instant::now());
    fixture.claim("y", "fast", 4, Some("a"));
    assert_eq!(fixture.select("x", "a", now), "admit x y");
    let later = now + Duration::from_mins(10);
    fixture.upkeep(later);
    assert_eq!(fixture.select("x", "a", later), "proceed");
    assert_eq!(fixture.published("a").0, 10 * GIB);
    fixture.claim("y", "fast", 4, None);
    assert_eq!(fixture.select("x", "b", later), "admit x y");
}

#[test]
fn a_claim_that_the_driver_refuses_soon_gives_its_room_to_others() {
    let (mut fixture, now) = (Fixture::with_pair([10, 10, 10]), Instant::now());
    fixture.claim("y", "fast", 4, Some("a"));
    assert_eq!(fixture.select("x", "a", now), "admit x y");
    fixture.tracker().holds.note_refusal(&"x".into());
    fixture.upkeep(now + seconds(19));
    assert_eq!(fixture.published("a").0, 2 * GIB);
    fixture.upkeep(now + seconds(20));
    assert_eq!(fixture.published("a").0, 6 * GIB);
}

#[test]
fn only_a_node_that_the_pod_may_use_is_a_reason_to_refuse_it() {
    let taint = |effect| json!({ "taints": [{ "key": "gpu", "value": "yes", "effect": effect }] });
    let tolerates = |toleration| json!({ "tolerations": [toleration] });
    let requires = |field: &str, key, operator, value| {
        let term = json!({ field: [{ "key": key, "operator": operator, "values": [value] }] });
        let required = json!({ "nodeSelectorTerms": [term] });
        let affinity = json!({ "requiredDuringSchedulingIgnoredDuringExecution": required });
        json!({ "affinity": { "nodeAffinity": affinity } })
    };
    let (cordon, none) = (json!({ "unschedulable": true }), json!({}));
    let cases = [
        (none.clone(), none.clone(), true),
        (cordon.clone(), none.clone(), false),
        (cordon, tolerates(json!({ "operator": "Exists" })), true),
        (taint("NoSchedule"), none.clone(), false),
        (taint("PreferNoSchedule"), none.clone(), true),
        (taint("NoExecute"), tolerates(json!({ "key": "gpu", "value": "yes" })), true),
        (taint("NoExecute"), tolerates(json!({ "key": "gpu", "value": "no" })), false),
        (
            taint("NoExecute"),
            tolerates(json!({ "operator": "Exists", "effect": "NoSchedule" })),
            false,
        ),
        (none.clone(), json!({ "nodeSelector": { "zone": "a" } }), false),
        (none.clone(), requires("matchExpressions", "zone", "NotIn", "c"), false),
        (none.clone(), requires("matchExpressions", "cores", "Gt", "4"), true),
        (none.clone(), requires("matchExpressions", "cores", "Lt", "4"), false),
        (none, requires("matchFields", "metadata.name", "In", "node-a"), false),
    ];
    for (node, rules, may_use) in cases {
        let mut fixture = Fixture::with_pair([6, 3, 16]);
        let metadata = json!({ "name": "node-c", "labels": { "zone": "c", "cores": "8" } });
        fixture.put::<Node>(json!({ "metadata": metadata, "spec": node }));
        fixture.put::<Pod>(merged(pod("web", &["x", "y"]), json!({ "spec": rules })));
        let outcome = fixture.select("x", "a", Instant::now());
        assert_eq!(outcome != "trial", may_use, "{node} {rules}: {outcome}");
    }
}

#[test]
fn a_pod_that_never_gets_to_the_better_node_is_tried_where_it_is() {
    let (mut fixture, now) = (Fixture::with_pair([6, 16, 16]), Instant::now());
    assert_starts(&fixture.select("x", "a", now), "for pod web");
    assert_starts(&fixture.select("x", "a", now + POD_LIMIT - seconds(1)), "for pod web");
    assert_eq!(fixture.select("x", "a", now + POD_LIMIT), "trial");
}

#[test]
fn a_failed_trial_stands_until_the_figures_or_the_pod_change() {
    let deleted_volume = |f: &mut Fixture| {
        let zone_a = json!({ "key": "zone", "operator": "In", "values": ["a"] });
        let required = json!({ "nodeSelectorTerms": [{ "matchExpressions": [zone_a] }] });
        let pv = volume(json!({ "spec": { "nodeAffinity": { "required": required } } }));
        f.put::<Volume>(pv.clone()).delete::<Volume>(pv);
    };
    let new_pod = |f: &mut Fixture| {
        f.put::<Pod>(merged(pod("web", &["x", "y"]), json!({ "metadata": { "uid": "new" } })));
    };
    type Case = (fn(&mut Fixture), bool);
    let cases: [Case; 6] = [
        (|_| {}, false),
        (|f| f.report("fast", "a", 5, None), false),
        (|f| f.report("fast", "a", 7, None), true),
        (|f| f.claim("y", "fast", 5, None), true),
        (deleted_volume, true),
        (new_pod, true),
    ];
    for (change, is_tried_again) in cases {
        let (mut fixture, now) = (Fixture::with_pair([6, 7, 3]), Instant::now());
        assert_eq!(fixture.select("x", "a", now), "trial");
        fixture.fail_trial(now);
        assert!(fixture.select("x", "a", now).ends_with("the driver had no room for all of them"));
        let maxima = ["a", "b"].map(|zone| fixture.published(zone).1);
        assert_eq!(maxima, [Some(4 * GIB - 1), None]);
        change(&mut fixture);
        assert_eq!(fixture.select("x", "a", now) == "trial", is_tried_again);
    }
}

#[test]
fn a_failed_trial_does_not_stand_for_other_sizes_with_the_same_sum() {
    let (mut fixture, now) = (Fixture::with_pair([6, 3, 3]), Instant::now());
    fixture.claim("y", "fast", 3, None);
    fixture.claim("z", "fast", 1, None);
    fixture.pod("web", &["x", "y", "z"]);
    assert_eq!(fixture.select("x", "a", now), "trial");
    fixture.fail_trial(now);
    for (name, size) in [("p", 4), ("q", 2), ("r", 2)] {
        fixture.claim(name, "fast", size, None);
    }
    fixture.pod("other", &["p", "q", "r"]);
    assert_eq!(fixture.select("p", "a", now), "trial");
}

#[test]
fn a_claim_that_an_available_volume_suits_needs_no_room() {
    let in_zone = |zone| {
        let term =
            json!({ "matchExpressions": [{ "key": "zone", "operator": "In", "values": [zone] }] });
        json!({ "nodeAffinity": { "required": { "nodeSelectorTerms": [term] } } })
    };
    let cases = [
        (json!({}), "admit x"),
        (in_zone("a"), "admit x"),
        (json!({ "csi": { "driver": "another" } }), "admit x"),
        (json!({ "claimRef": { "namespace": "ns", "name": "y" } }), "admit x"),
        (in_zone("b"), "for pod web"),
        (json!({ "claimRef": { "namespace": "ns", "name": "other" } }), "for pod web"),
        (json!({ "capacity": { "storage": "3Gi" } }), "for pod web"),
        (json!({ "storageClassName": "other" }), "for pod web"),
        (json!({ "volumeMode": "Block" }), "for pod web"),
        (json!({ "accessModes": ["ReadOnlyMany"] }), "for pod web"),
    ];
    for (spec, expected) in cases {
        let mut fixture = Fixture::with_pair([6, 16, 16]);
        let offer = json!({ "claimRef": null, "capacity": { "storage": "4Gi" } });
        let offer = volume(json!({ "spec": offer, "status": { "phase": "Available" } }));
        fixture.put::<Volume>(merged(offer, json!({ "spec": spec })));
        assert_starts(&fixture.select("x", "a", Instant::now()), expected);
    }
}

#[test]
fn a_pod_that_loses_a_race_for_the_better_node_is_steered_afresh() {
    let (mut fixture, now) = (Fixture::with_pair([6, 3, 16]), Instant::now());
    for (zone, elapsed) in [("a", seconds(0)), ("b", seconds(5)), ("a", POD_LIMIT)] {
        assert_starts(&fixture.select("x", zone, now + elapsed), "for pod web");
    }
}
