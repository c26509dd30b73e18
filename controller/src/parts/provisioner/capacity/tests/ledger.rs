use proptest::prelude::*;

use super::*;
use crate::model::capacity::accounting::account::{Account, SETTLING_TIME};
use crate::model::capacity::accounting::ledger::{Ledger, Promise, PromiseId};
use crate::model::capacity::segments::SegmentId;

const POOL_SIZE: i64 = 40;
/// They share one pool, and are polled apart.
const CLASSES: [&str; 2] = ["ext4", "xfs"];

#[derive(Clone, Debug)]
enum Step {
    /// A create begins, if the class's account says that it fits. The backend will report the
    /// volume this long after making it.
    Admit {
        class: usize,
        bytes: i64,
        lag: Duration,
    },
    /// These pick a volume by its index.
    Allocate(usize),
    Reply(usize),
    Refuse(usize),
    Delete(usize),
    /// A class's poll is sent, then read by the backend, then answered.
    AdvancePoll(usize),
    FailPoll(usize),
    Wait(Duration),
}

fn step() -> impl Strategy<Value = Step> {
    let time = || (0..=SETTLING_TIME.as_millis() as u64).prop_map(Duration::from_millis);
    prop_oneof![
        4 => (0..2usize, 1..12i64, prop_oneof![Just(Duration::ZERO), time()])
            .prop_map(|(class, bytes, lag)| Step::Admit { class, bytes, lag }),
        3 => any::<usize>().prop_map(Step::Allocate),
        4 => any::<usize>().prop_map(Step::Reply),
        1 => any::<usize>().prop_map(Step::Refuse),
        1 => any::<usize>().prop_map(Step::Delete),
        12 => (0..2usize).prop_map(Step::AdvancePoll),
        1 => (0..2usize).prop_map(Step::FailPoll),
        2 => time().prop_map(|time| Step::Wait(time / 2)),
    ]
}

struct Volume {
    id: PromiseId,
    bytes: i64,
    lag: Duration,
    allocated: Option<Instant>,
    is_answered: bool,
}

/// A ledger beside the backend that it describes.
struct World {
    ledger: Ledger,
    now: Instant,
    volumes: Vec<Volume>,
    admitted: usize,
    /// By class: when the poll under way was sent, and what it has read.
    polls: [Option<(Instant, Option<i64>)>; 2],
}

fn account_key(class: usize) -> AccountKey {
    AccountKey::new(&CLASSES[class].into(), SegmentId(0))
}

impl World {
    fn new() -> Self {
        let mut ledger = Ledger::default();
        for account_key in [0, 1].map(account_key) {
            ledger.set_pool(&account_key.class, "pool".into());
            ledger.open_account(&account_key);
        }
        Self { ledger, now: Instant::now(), volumes: Vec::new(), admitted: 0, polls: [None; 2] }
    }

    fn free(&self, class: usize) -> Option<i64> {
        self.ledger.account(&account_key(class)).and_then(Account::free)
    }

    /// What is left once every admitted volume is made.
    fn truth(&self) -> i64 {
        POOL_SIZE - self.volumes.iter().map(|volume| volume.bytes).sum::<i64>()
    }

    fn pick(&self, index: usize, wanted: impl Fn(&Volume) -> bool) -> Option<usize> {
        let all: Vec<_> = (0..self.volumes.len()).filter(|&i| wanted(&self.volumes[i])).collect();
        all.get(index.checked_rem(all.len())?).copied()
    }

    fn take(&mut self, step: Step) -> Option<()> {
        let now = self.now;
        match step {
            Step::Admit { class, bytes, lag } => {
                self.free(class).filter(|free| *free >= bytes)?;
                self.admitted += 1;
                let id = PromiseId::Create(self.admitted.to_string().as_str().into());
                let AccountKey { class, segment } = account_key(class);
                self.ledger.promise(id.clone(), Promise { class, segments: vec![segment], bytes });
                self.volumes.push(Volume { id, bytes, lag, allocated: None, is_answered: false });
            }
            Step::Allocate(index) => {
                let index = self.pick(index, |volume| volume.allocated.is_none())?;
                self.volumes[index].allocated = Some(now);
            }
            Step::Reply(index) => {
                let index = self.pick(index, |volume| !volume.is_answered)?;
                let volume = &mut self.volumes[index];
                (volume.allocated, volume.is_answered) = (volume.allocated.or(Some(now)), true);
                self.ledger.settle(&volume.id, now);
            }
            Step::Refuse(index) => {
                let index = self.pick(index, |volume| volume.allocated.is_none())?;
                self.ledger.withdraw(&self.volumes.remove(index).id);
            }
            Step::Delete(index) => {
                self.volumes.remove(self.pick(index, |volume| volume.is_answered)?);
            }
            Step::AdvancePoll(class) => self.advance_poll(class),
            Step::FailPoll(class) => {
                self.polls[class].take()?;
                self.ledger.edit(&account_key(class), |a| {
                    a.record_failure(offline(), crate::base::clock::now())
                });
            }
            Step::Wait(time) => self.now += time,
        }
        Some(())
    }

    fn advance_poll(&mut self, class: usize) {
        let shows =
            |volume: &&Volume| volume.allocated.is_some_and(|at| at + volume.lag <= self.now);
        let used: i64 = self.volumes.iter().filter(shows).map(|volume| volume.bytes).sum();
        self.polls[class] = match self.polls[class] {
            None => Some((self.now, None)),
            Some((began, None)) => Some((began, Some(POOL_SIZE - used))),
            Some((began, Some(available))) => {
                let report = Report { available, maximum: None };
                self.ledger.edit(&account_key(class), |a| {
                    a.record(report, began, crate::base::clock::now())
                });
                None
            }
        };
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::testing::seeded() })]
    #[test]
    fn the_ledger_never_promises_more_than_there_is_and_ends_up_exact(steps in prop::collection::vec(step(), 0..150)) {
        let mut world = World::new();
        for step in steps {
            world.now += Duration::from_millis(1);
            world.take(step);
            prop_assert!(world.truth() >= 0);
            for class in 0..2 {
                prop_assert!(world.free(class) <= Some(world.truth()), "{:?} > {}", world.free(class), world.truth());
            }
        }
        while world.take(Step::Reply(0)).is_some() {}
        world.now += SETTLING_TIME;
        for (class, name) in CLASSES.into_iter().enumerate() {
            (0..6).for_each(|_| world.advance_poll(class));
            prop_assert_eq!(world.free(class), Some(world.truth()));
            prop_assert_eq!(world.ledger.class(name).unwrap().reserved, 0);
        }
    }
}

#[test]
fn a_promise_ends_with_a_later_poll_that_shows_it_or_with_the_settling_time() {
    let start = Instant::now();
    // A call for 4 of 10 ends at second 1. Each case has polls as (begun at, available).
    let cases: [(&[(u64, i64)], i64); 7] = [
        (&[(2, 6)], 0),
        (&[(0, 6)], 4),
        (&[(0, 6), (2, 6)], 0),
        (&[(2, 10), (5, 10)], 4),
        (&[(2, 10), (6, 10)], 0),
        (&[(2, 8)], 4),
        (&[(2, 20), (3, 16)], 0),
    ];
    for (polls, reserved) in cases {
        let mut account = Account::default();
        let record = |account: &mut Account, (began, available)| {
            let report = Report { available, maximum: None };
            account.record(report, start + seconds(began), crate::base::clock::now());
        };
        record(&mut account, (0, 10));
        account.settle(4, start + seconds(1));
        polls.iter().for_each(|&poll| record(&mut account, poll));
        assert_eq!(account.reserved(), reserved, "{polls:?}");
    }
}

#[test]
fn a_drivers_maximum_does_not_hide_a_full_pool() {
    // Available and maximum, then what is shown for thick and for thin volumes.
    let cases = [
        (10, None, [None, None]),
        (10, Some(4), [Some(4), Some(4)]),
        (3, Some(4), [Some(3), Some(4)]),
        (0, Some(4), [Some(0), Some(0)]),
    ];
    for (available, maximum, shown) in cases {
        let mut account = Account::default();
        account.record(Report { available, maximum }, Instant::now(), crate::base::clock::now());
        assert_eq!([false, true].map(|are_thin| account.maximum(are_thin)), shown);
    }
}

#[test]
fn figures_at_the_end_of_the_range_do_not_overflow() {
    let (mut account, now) = (Account::default(), Instant::now());
    account.record(Report { available: i64::MAX, maximum: None }, now, crate::base::clock::now());
    for _ in 0..3 {
        account.settle(i64::MAX, now);
    }
    account.record_failure(offline(), crate::base::clock::now());
    assert_eq!((account.free(), account.reserved()), (Some(0), i64::MAX));
    account.record(Report { available: 0, maximum: None }, now, crate::base::clock::now());
    assert_eq!(account.reserved(), 0);
}
