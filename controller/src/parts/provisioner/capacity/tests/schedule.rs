use super::*;
use crate::model::capacity::polling::schedule::{Poll, Priority, Schedule};
use crate::model::capacity::segments::SegmentId;

fn account_key(number: u64) -> AccountKey {
    AccountKey::new(&"fast".into(), SegmentId(number))
}

fn start_all(schedule: &mut Schedule, now: Instant) -> Vec<Poll> {
    std::iter::from_fn(|| schedule.start(now)).collect()
}

#[test]
fn failing_polls_leave_half_of_the_places_to_the_others() {
    let (mut schedule, now) = (Schedule::new(4), Instant::now());
    (0..5).for_each(|number| schedule.add(&account_key(number), now));
    let first = start_all(&mut schedule, now);
    assert_eq!(first.len(), 4);
    first.into_iter().for_each(|poll| schedule.finish(poll, Priority::Retry, now));

    let second = start_all(&mut schedule, now);
    assert_eq!(Vec::from_iter(second.iter().map(|poll| poll.account_key.segment.0)), [4, 0, 1]);
    assert_eq!(schedule.next_due(), None);
}

#[test]
fn confirming_a_refusal_waits_for_a_poll_that_begins_afterwards() {
    use tokio::sync::oneshot::error::TryRecvError::{Closed, Empty};
    let (mut schedule, now) = (Schedule::new(4), Instant::now());
    schedule.add(&account_key(0), now);
    let earlier = schedule.start(now).unwrap();
    let mut confirmed = schedule.confirm(&account_key(0), now);
    assert!(schedule.start(now + seconds(1)).is_none());
    schedule.finish(earlier, Priority::Routine, now + seconds(60));
    assert_eq!(confirmed.try_recv(), Err(Empty));

    let later = schedule.start(now + seconds(1)).unwrap();
    schedule.finish(later, Priority::Routine, now + seconds(60));
    assert_eq!(confirmed.try_recv(), Err(Closed));
    assert_eq!(schedule.next_due(), Some(now + seconds(60)));
}

#[test]
fn an_answer_for_a_replaced_class_is_dropped() {
    let mut fixture = Fixture::with_room([1, 1, 1]);
    let (poll, _) = fixture.tracker().start_poll(Instant::now()).unwrap();
    let account_key = poll.account_key.clone();
    fixture.put::<Class>(late_class("fast", json!({ "metadata": { "uid": "new" } })));
    let tracker = fixture.tracker();
    tracker.finish_poll(poll, Ok(Report { available: 7, maximum: None }), Now::read());
    assert_eq!(tracker.ledger.account(&account_key).unwrap().report, None);
    assert_eq!(start_all(&mut tracker.schedule, Instant::now()).len(), 3);
}

#[test]
fn many_requests_for_a_sweep_share_one() {
    let (mut schedule, now) = (Schedule::new(4), Instant::now());
    schedule.add(&account_key(0), now);
    let mut polls = 0;
    for tenths in 0..20 {
        let now = now + Duration::from_millis(100 * tenths);
        schedule.sweep(&"fast".into(), now);
        schedule.begin_sweeps(now, |_| vec![account_key(0)]);
        for poll in start_all(&mut schedule, now) {
            polls += 1;
            schedule.finish(poll, Priority::Routine, now + seconds(60));
        }
    }
    assert_eq!(polls, 2);
}
