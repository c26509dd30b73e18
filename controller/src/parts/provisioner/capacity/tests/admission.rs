use chandler_crds::Reason;

use super::*;
use crate::cache::Volume;
use crate::clients::cluster::{ObjectId, ObjectKey};
use crate::model::capacity::placement::holds::Placement;
use crate::model::capacity::placement::steering::POD_LIMIT;
use crate::model::queue::Key;
use crate::parts::provisioner::capacity::placement::admission::{Admission, judge};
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
        judge(&self.state, claim, &format!("node-{zone}").into())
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
            Admission::Refuse(placement, problem) => {
                self.tracker().steer(&placement, now);
                problem.message
            }
        }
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
        "a claim needs 4Gi of class fast, and node node-a has 2Gi free"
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
    assert_starts(&fixture.select("x", "a", Instant::now()), "for pod web");
    assert_eq!(fixture.published("a"), (6 * GIB, None));
    assert!(fixture.waits("y").1.ends_with("free where the pod's other volumes are is 6Gi"));
}

/// For each second of an hour, whether steering is on while namespaces ask for it in turn.
fn steering_over_an_hour(namespaces: u64) -> Vec<bool> {
    let (mut fixture, start) = (Fixture::with_pair([6, 16, 16]), Instant::now());
    let Admission::Refuse(refused, _) = fixture.admission("x", "a") else { panic!("it fits") };
    let second = |second| {
        let now = start + seconds(second);
        fixture.upkeep(now);
        let namespace = second / 10 % namespaces;
        let pod = Some(ObjectKey::new(format!("ns{namespace}"), format!("pod{second}")));
        fixture.tracker().steer(&Placement { pod, demand: refused.demand.clone(), ..refused }, now);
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
