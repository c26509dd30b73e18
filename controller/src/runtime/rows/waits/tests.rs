use chandler_crds::Reason;
use serde_json::{Value, json};
use tokio::time::advance;

use super::*;
use crate::base::config::RateLimit;
use crate::cache::settings::{DEFAULT_EVENT_REFRESH, LocalNode};
use crate::cache::{Attachment, Claim, Volume};
use crate::model::queue::{Failure, Lane, Outcome, Topic};
use crate::testing::*;

const NONE: [&str; 0] = [];

/// The events of the next seconds.
async fn during(fixture: &mut Fixture, seconds: u64) -> Vec<String> {
    for _ in 0..seconds {
        advance(INTERVAL).await;
        announce(&mut fixture.state, Now::read());
    }
    fixture.state.events.drain()
}

fn of_class(class: &str) -> Value {
    claim(json!({ "spec": { "storageClassName": class } }))
}

fn numbered(number: usize, claim: Value) -> Value {
    let name = format!("claim-{number:03}");
    merged(claim, json!({ "metadata": { "name": name, "uid": name } }))
}

/// Starts the lane's next operation, as a worker does.
fn start(fixture: &mut Fixture, lane: Lane) -> Key {
    while let Some(key) = fixture.state.queue.expire(Now::read()) {
        fixture.state.replan(&key);
    }
    let (key, _) = fixture.state.queue.start(lane, Now::read()).unwrap();
    fixture.state.queue.set_calling_driver(&key, true, Now::read());
    key
}

fn finish(fixture: &mut Fixture, key: &Key, outcome: Outcome) {
    fixture.state.queue.finish(key, outcome, Now::read());
    fixture.state.replan(key);
}

fn refusal(message: &str) -> Outcome {
    Err(Failure::new(Reason::DriverError, message).retry_after(INTERVAL))
}

fn set_driver(fixture: &mut Fixture, is_up: bool) {
    fixture.state.driver_up = is_up;
    fixture.state.notify(&Topic::Driver);
}

#[tokio::test(start_paused = true)]
async fn a_reason_is_written_once_and_renewed_with_the_latest_words() {
    let mut fixture = Fixture::default();
    let expected = |class: &str| {
        let advice = Reason::ClassMissing.advice();
        [format!("Warning ClassMissing data-web-0: Class {class} does not exist. {advice}")]
    };
    fixture.put::<Claim>(of_class("one"));
    assert_eq!(during(&mut fixture, 4).await, NONE);
    assert_eq!(during(&mut fixture, 1).await, expected("one"));
    assert_eq!(announce(&mut fixture.state, Now::read()), Some(DEFAULT_EVENT_REFRESH));

    fixture.put::<Claim>(of_class("two"));
    assert_eq!(during(&mut fixture, DEFAULT_EVENT_REFRESH.as_secs() - 1).await, NONE);
    assert_eq!(during(&mut fixture, 1).await, expected("two"));

    fixture.delete::<Claim>(of_class("two"));
    assert_eq!(announce(&mut fixture.state, Now::read()), None);
}

#[tokio::test(start_paused = true)]
async fn another_reason_is_written_only_if_it_lasts() {
    let mut fixture = Fixture::default();
    set_driver(&mut fixture, false);
    fixture.put::<Claim>(of_class("absent"));
    assert_eq!(during(&mut fixture, 5).await.len(), 1);

    fixture.put::<Claim>(of_class("fast"));
    assert_eq!(during(&mut fixture, 4).await, NONE);
    fixture.put::<Claim>(of_class("absent"));
    assert_eq!(during(&mut fixture, 60).await, NONE);

    for (class, reason) in [("fast", "DriverUnavailable"), ("absent", "ClassMissing")] {
        fixture.put::<Claim>(of_class(class));
        let [event] = &during(&mut fixture, 60).await[..] else { panic!("not one event") };
        assert_starts(event, &format!("Warning {reason} "));
    }
}

#[tokio::test(start_paused = true)]
async fn an_attach_that_keeps_failing_is_one_event_that_names_the_node() {
    let mut fixture = Fixture::default();
    fixture.put::<Volume>(volume(json!({}))).put::<Attachment>(attachment(json!({})));
    let mut events = Vec::new();
    for attempt in 1..30 {
        let key = start(&mut fixture, Lane::Attach);
        events.extend(during(&mut fixture, 2).await);
        finish(&mut fixture, &key, refusal(&format!("refusal {attempt}")));
        events.extend(during(&mut fixture, 1).await);
    }
    let sentences = "The attach to node node-a has not finished. Refusal 2.";
    let advice = Reason::DriverError.advice();
    assert_eq!(events, [format!("Warning DriverError data-web-0: {sentences} {advice}")]);
}

#[tokio::test(start_paused = true)]
async fn the_queue_keeps_the_tries_and_the_times() {
    let mut fixture = Fixture::default();
    fixture.put::<Claim>(claim(json!({})));
    during(&mut fixture, 7).await;
    let key = start(&mut fixture, Lane::Provision);
    during(&mut fixture, 3).await;
    finish(&mut fixture, &key, refusal("no"));
    during(&mut fixture, 1).await;
    start(&mut fixture, Lane::Provision);
    during(&mut fixture, 2).await;
    let timeline = &fixture.state.queue.get(&key).unwrap().timeline;
    assert_eq!(
        timeline.story(Duration::ZERO, Now::read().instant).unwrap(),
        "after 2 tries and 13s: 7s in the queue, 5s in driver calls, 1s between tries"
    );
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_causes_no_event_until_it_stands_still() {
    let mut fixture = Fixture::default();
    for number in 0..12 {
        fixture.put::<Claim>(numbered(number, claim(json!({}))));
    }
    for number in 0..10 {
        let key = start(&mut fixture, Lane::Provision);
        assert_eq!(during(&mut fixture, 15).await, NONE);
        fixture.put::<Claim>(numbered(number, bound_claim(json!({}))));
        finish(&mut fixture, &key, Ok(()));
    }
    start(&mut fixture, Lane::Provision);
    let events = during(&mut fixture, 600).await;
    let [calling, queued] = &events[..] else { panic!("{events:?}") };
    assert_starts(calling, "Normal CallingDriver claim-010: A driver call is running. Wait");
    assert_starts(queued, "Normal AwaitingWorker claim-011: ");
}

#[tokio::test(start_paused = true)]
async fn a_fault_that_holds_up_many_claims_reaches_them_all_by_and_by() {
    let mut fixture = Fixture::default();
    for number in 0..150 {
        fixture.put::<Claim>(numbered(number, of_class("absent")));
    }
    assert_eq!(during(&mut fixture, 5).await.len(), MAX_AT_ONCE);
    // Nothing is written meanwhile, so the rest are held back.
    assert_eq!(during(&mut fixture, 60).await.len(), 100);
    assert_eq!(during(&mut fixture, 60).await.len(), 30);
}

#[tokio::test(start_paused = true)]
async fn waits_of_either_type_never_pile_up_ahead_of_the_go_sidecars_events() {
    for (class, start) in [("absent", "Warning ClassMissing"), ("fast", "Normal AwaitingWorker")] {
        let mut fixture = Fixture::default();
        for number in 0..150 {
            fixture.put::<Claim>(numbered(number, of_class(class)));
        }
        for _ in 0..60 {
            advance(INTERVAL).await;
            announce(&mut fixture.state, Now::read());
        }
        let done = EventReason::ProvisioningSucceeded.on_claim(&claim_id(), "done");
        fixture.state.events.write(done);
        let events = fixture.state.events.drain();
        assert_starts(&events[0], "Normal ProvisioningSucceeded");
        assert_starts(&events[1], start);
        assert_eq!(events.len(), 101);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expansion_is_told_and_a_detach_is_not() {
    let mut fixture = Fixture::default();
    set_driver(&mut fixture, false);
    let larger = json!({ "spec": { "resources": { "requests": { "storage": "2Gi" } } } });
    let held = attachment(json!({ "metadata": { "finalizers": [ATTACHER_FINALIZER] } }));
    fixture.put::<Volume>(volume(json!({}))).put::<Claim>(bound_claim(larger));
    fixture.put::<Attachment>(terminating(held));
    assert_eq!(
        fixture.standing(&Key::Attachment("va".into())).unwrap().1,
        Reason::DriverUnavailable
    );
    let [event] = &during(&mut fixture, 60).await[..] else { panic!("not one event") };
    assert_starts(event, "Warning DriverUnavailable data-web-0: The driver does not answer");
}

#[tokio::test(start_paused = true)]
async fn a_per_node_instance_speaks_only_for_its_own_nodes_claims() {
    let mut settings = settings(|_, _| {});
    settings.node =
        Some(LocalNode { name: "node-a".into(), id: "id-a".into(), segment: Default::default() });
    let mut fixture = Fixture::with_settings(settings);
    fixture.put::<Claim>(of_class("absent"));
    assert_eq!(fixture.standing(&Key::Provision(claim_id())).unwrap().1, Reason::ClassMissing);
    assert_eq!(during(&mut fixture, 60).await, NONE);

    let selected = json!({ "volume.kubernetes.io/selected-node": "node-a" });
    let selected = json!({ "metadata": { "annotations": selected } });
    fixture.put::<Claim>(merged(of_class("absent"), selected));
    assert_eq!(during(&mut fixture, 60).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn events_take_a_quarter_of_a_rate_limit_and_faults_go_first() {
    let limited = |qps| {
        Fixture::new(|config, _| {
            config.provisioner.common.rate_limit = Some(RateLimit { qps, burst: 10 })
        })
    };
    assert_eq!(pace(&limited(1.0).state.settings), (1, 4 * INTERVAL));
    assert_eq!(pace(&limited(5000.0).state.settings), (MAX_AT_ONCE, INTERVAL));

    let mut fixture = limited(8.0);
    for (number, class) in ["fast", "fast", "fast", "absent"].into_iter().enumerate() {
        fixture.put::<Claim>(numbered(number, of_class(class)));
    }
    advance(60 * INTERVAL).await;
    let events = during(&mut fixture, 1).await;
    let [first, second] = &events[..] else { panic!("{events:?}") };
    assert_starts(first, "Warning ClassMissing claim-003");
    assert_starts(second, "Normal AwaitingWorker claim-000");
}
