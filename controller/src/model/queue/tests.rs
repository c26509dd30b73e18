use std::num::NonZeroUsize;

use proptest::prelude::*;

use super::*;

fn queue(workers: usize) -> Queue {
    Queue::new(&crate::testing::settings(|config, _| {
        config.attacher.common.workers = NonZeroUsize::new(workers).unwrap();
        config.attacher.common.retry =
            Retry { start: Duration::from_secs(1), max: Duration::from_secs(4) };
    }))
}

fn key(name: impl ToString) -> Key {
    Key::Attachment(name.to_string().into())
}

fn ready(intent: u64, class: &str, namespace: &str) -> Planned {
    Planned::Ready(Readiness {
        intent,
        flow: Flow { class: class.into(), namespace: namespace.into() },
        delay: None,
    })
}

fn start(queue: &mut Queue, now: Now) -> Option<Key> {
    queue.start(Lane::Attach, now).map(|(key, _)| key)
}

fn failure() -> Result<(), Failure> {
    Err(Failure::new(Reason::DriverError, "no"))
}

#[test]
fn back_off_doubles_up_to_its_limit_and_an_unchanged_plan_keeps_it() {
    let (mut queue, mut now) = (queue(1), Now::read());
    queue.submit(&key("a"), ready(1, "", ""), vec![], now);
    for seconds in [1, 2, 4, 4] {
        assert_eq!(start(&mut queue, now), Some(key("a")));
        queue.finish(&key("a"), failure(), now);
        queue.submit(&key("a"), ready(1, "", ""), vec![], now);
        assert_eq!(start(&mut queue, now), None);
        now = now.plus(Duration::from_secs(seconds));
        assert_eq!(queue.next_timer(), Some(now.instant));
        assert_eq!(queue.expire(now), Some(key("a")));
    }
}

#[test]
fn a_new_intent_ends_the_back_off() {
    let (mut queue, now) = (queue(1), Now::read());
    queue.submit(&key("a"), ready(1, "", ""), vec![], now);
    start(&mut queue, now);
    queue.finish(&key("a"), failure(), now);
    assert_eq!(queue.get(&key("a")).unwrap().phase(), Phase::Backoff);
    queue.submit(&key("a"), ready(2, "", ""), vec![], now);
    assert_eq!((start(&mut queue, now), queue.next_timer()), (Some(key("a")), None));
}

#[test]
fn a_step_that_never_takes_effect_is_slowed_down() {
    let (mut queue, now) = (queue(1), Now::read());
    queue.submit(&key("a"), ready(1, "", ""), vec![], now);
    let mut runs = 0;
    while runs < 100 && start(&mut queue, now).is_some() {
        runs += 1;
        queue.finish(&key("a"), Ok(()), now);
        queue.submit(&key("a"), ready(1, "", ""), vec![], now);
    }
    assert_eq!(runs, MAX_FRUITLESS);
    assert!(queue.next_timer().is_some());
}

#[test]
fn a_hung_class_leaves_workers_for_a_healthy_one() {
    let (mut queue, now) = (queue(100), Now::read());
    for n in 0..300 {
        queue.submit(&key(n), ready(1, "hung", ""), vec![], now);
    }
    assert_eq!(std::iter::from_fn(|| start(&mut queue, now)).count(), 90);
    queue.submit(&key("healthy"), ready(1, "healthy", ""), vec![], now);
    assert_eq!(start(&mut queue, now), Some(key("healthy")));
}

#[test]
fn namespaces_take_turns_and_positions_follow() {
    let (mut queue, now) = (queue(10), Now::read());
    for (name, namespace) in [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")] {
        queue.submit(&key(name), ready(1, "", namespace), vec![], now);
    }
    let Stage::Queued(ticket) = &queue.get(&key("a3")).unwrap().stage else { panic!("not queued") };
    let position = ticket.position();
    assert_eq!(position.get(), Some(3));
    let order: Vec<_> = std::iter::from_fn(|| start(&mut queue, now)).take(3).collect();
    assert_eq!(order, [key("a1"), key("b1"), key("a2")]);
    assert_eq!(position.get(), Some(1));
}

#[test]
fn only_the_last_plans_topics_wake_a_key() {
    let (mut queue, now) = (queue(1), Now::read());
    let wait = || {
        Planned::Wait(Wait {
            phase: Phase::Blocked,
            problem: Problem::new(Reason::VolumeMissing, ""),
            until: None,
        })
    };
    queue.submit(&key("a"), wait(), vec![Topic::Driver], now);
    queue.submit(&key("a"), wait(), vec![Topic::Topology], now);
    assert_eq!(
        (queue.readers(&Topic::Driver), queue.readers(&Topic::Topology)),
        (vec![], vec![key("a")])
    );
    queue.submit(&key("a"), Planned::Idle, vec![Topic::Topology], now);
    assert_eq!(queue.readers(&Topic::Topology), []);
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn no_key_runs_twice_and_no_key_or_worker_is_lost(events in prop::collection::vec((0u8..7, 0u8..6, 0u64..3), 0..120)) {
        let (mut queue, mut now) = (queue(3), Now::read());
        let (mut running, mut wanted) = (BTreeSet::new(), BTreeSet::new());
        for (event, name, variant) in events {
            let (key, class) = (key(name), variant.to_string());
            match event {
                0 | 1 if !queue.is_busy(&key) => {
                    queue.submit(&key, ready(variant, &class, ""), vec![], now);
                    wanted.insert(key);
                }
                2 if !queue.is_busy(&key) => {
                    queue.submit(&key, Planned::Idle, vec![], now);
                    wanted.remove(&key);
                }
                3 | 4 => prop_assert!(start(&mut queue, now).is_none_or(|key| running.insert(key))),
                5 if running.remove(&key) => {
                    queue.settle(&key);
                    queue.finish(&key, if variant == 0 { Ok(()) } else { failure() }, now);
                    queue.submit(&key, ready(variant, &class, ""), vec![], now);
                }
                _ => {
                    now = now.plus(Duration::from_secs(1));
                    queue.expire(now);
                }
            }
            prop_assert!(running.len() <= 3);
        }
        now = now.plus(Duration::from_secs(10));
        while queue.expire(now).is_some() {}
        while let Some(key) = running.pop_first().or_else(|| start(&mut queue, now)) {
            queue.finish(&key, Ok(()), now);
            queue.submit(&key, Planned::Idle, vec![], now);
            prop_assert!(wanted.remove(&key));
        }
        prop_assert!(wanted.is_empty() && queue.iter().next().is_none() && queue.next_timer().is_none());
    }
}

#[test]
fn the_drivers_return_does_not_end_the_back_off_of_the_call_that_lost_it() {
    let (mut queue, now) = (Queue::new(&crate::testing::settings(|_, _| {})), Now::read());
    let ready = || Planned::Ready(Readiness::default());
    let lost = crate::clients::driver::DriverError {
        code: tonic::Code::Unavailable,
        message: String::new(),
    };
    queue.submit(&key("a"), ready(), Vec::new(), now);
    queue.start(key("a").lane(), now).unwrap();
    queue.finish(&key("a"), Err(lost.into()), now);
    let due = queue.next_timer();
    let problem = Problem::new(Reason::DriverUnavailable, "");
    let wait = Wait { phase: Phase::Blocked, problem, until: None };
    queue.submit(&key("a"), Planned::Wait(wait), Vec::new(), now);
    queue.submit(&key("a"), ready(), Vec::new(), now);
    assert_eq!((queue.next_timer(), queue.get(&key("a")).unwrap().phase()), (due, Phase::Backoff));
}
