use proptest::prelude::*;

use super::*;

const LEASE: Duration = Duration::from_secs(15);
const OTHER: Holder = Holder::Other { duration: LEASE, renewed: None };

fn seconds(n: u64) -> Duration {
    Duration::from_secs(n)
}

fn v(version: u64) -> Version {
    version.to_string().as_str().into()
}

fn other(version: u64) -> Option<LeaseRecord> {
    Some(LeaseRecord { version: v(version), holder: OTHER })
}

fn standby(record: Option<LeaseRecord>) -> (Candidate, Instant) {
    let start = Instant::now();
    let mut candidate = Candidate::new(ElectionConfig::default(), start);
    candidate.observe(start, record);
    (candidate, start)
}

fn leader() -> (Candidate, Instant) {
    let (mut candidate, start) = standby(None);
    assert_eq!(candidate.step(start, Wish::Lead), Step::Hold);
    candidate.held(start, start, v(1));
    (candidate, start)
}

#[test]
fn a_silent_holder_is_replaced_after_exactly_its_lease_duration() {
    let (mut candidate, start) = standby(other(1));
    candidate.observe(start + seconds(12), other(1));
    assert_eq!(candidate.step(start + seconds(12), Wish::Lead), Step::Wait(start + LEASE));
    assert_eq!(candidate.step(start + LEASE, Wish::Lead), Step::Hold);
    candidate.held(start + LEASE, start + LEASE, v(2));
    assert!(candidate.tenure().unwrap().unclean);
}

#[test]
fn a_seizer_waits_for_no_holder_but_does_not_seize_again_at_once() {
    let (mut candidate, start) = standby(other(1));
    assert_eq!(candidate.step(start, Wish::Seize), Step::Hold);
    candidate.held(start, start, v(2));
    candidate.observe(start + seconds(1), other(3));
    assert_ne!(candidate.step(start + seconds(1), Wish::Seize), Step::Hold);
    candidate.observe(start + seconds(14), other(4));
    assert_eq!(candidate.step(start + LEASE, Wish::Seize), Step::Hold);
}

#[test]
fn a_released_lease_is_taken_at_once_and_says_how_it_was_left() {
    for clean in [true, false] {
        let (mut candidate, start) = standby(other(1));
        candidate
            .observe(start, Some(LeaseRecord { version: v(2), holder: Holder::Nobody { clean } }));
        assert_eq!(candidate.step(start, Wish::Lead), Step::Hold);
        candidate.held(start, start, v(3));
        assert_eq!(candidate.tenure().map(|t| (t.epoch, t.unclean)), Some((3, !clean)));
    }
}

#[test]
fn deleting_the_lease_does_not_let_a_standby_in_early() {
    let (mut candidate, start) = standby(other(1));
    candidate.observe(start + seconds(10), None);
    assert_eq!(candidate.step(start + seconds(10), Wish::Lead), Step::Wait(start + LEASE));
}

#[test]
fn a_leader_puts_a_deleted_lease_back_and_keeps_its_term() {
    let (mut candidate, start) = leader();
    candidate.observe(start, None);
    assert_eq!(candidate.step(start, Wish::Lead), Step::Hold);
    candidate.held(start, start, v(9));
    assert_eq!(candidate.tenure().unwrap().epoch, 1);
}

#[test]
fn a_renewal_confirmed_after_the_deadline_starts_a_new_unclean_term() {
    let (mut candidate, start) = leader();
    candidate.held(start + seconds(5), start + seconds(11), v(2));
    assert_eq!(candidate.tenure().map(|t| (t.epoch, t.unclean)), Some((2, true)));
}

#[test]
fn a_leader_yields_only_after_pausing_for_a_lease_duration() {
    let (mut candidate, start) = leader();
    candidate.step(start, Wish::Pause);
    for (version, at) in [(2, start + seconds(5)), (3, start + seconds(10))] {
        assert_eq!(candidate.step(at, Wish::Pause), Step::Hold);
        candidate.held(at, at, v(version));
    }
    assert_eq!(candidate.step(start + LEASE, Wish::Pause), Step::Release);
    assert_eq!(candidate.tenure(), None);
}

#[test]
fn a_paused_standby_leaves_a_free_lease_alone() {
    let (mut candidate, start) = standby(None);
    assert!(matches!(candidate.step(start, Wish::Pause), Step::Wait(_)));
}

#[test]
fn a_holder_that_renews_at_versions_beyond_64_bits_keeps_the_lease() {
    let renewal =
        |n: u64| LeaseRecord { version: format!("1{n:040}").as_str().into(), holder: OTHER };
    let (mut candidate, start) = standby(Some(renewal(1)));
    assert!(candidate.is_news(&renewal(2)) && !candidate.is_news(&renewal(0)));
    candidate.observe(start + seconds(12), Some(renewal(2)));
    assert!(matches!(candidate.step(start + LEASE, Wish::Lead), Step::Wait(_)));
    candidate.held(start + LEASE * 2, start + LEASE * 2, renewal(7).version);
    assert_eq!(candidate.tenure().unwrap().epoch, 7);
}

#[test]
fn a_restored_lease_does_not_let_a_standby_in_early() {
    for holder in [Holder::Nobody { clean: true }, Holder::Us] {
        let (mut candidate, start) = standby(other(100));
        candidate.observe(start + seconds(10), Some(LeaseRecord { version: v(5), holder }));
        assert_eq!(candidate.step(start + seconds(10), Wish::Lead), Step::Wait(start + LEASE));
        candidate.held(start + LEASE, start + LEASE, v(6));
        assert!(candidate.tenure().unwrap().unclean);
    }
}

#[test]
fn a_renewal_at_a_version_that_was_seen_before_a_restore_keeps_the_lease() {
    let (mut candidate, start) = standby(other(100));
    let holder = Holder::Other { duration: LEASE, renewed: Some(Timestamp::UNIX_EPOCH) };
    candidate.observe(start + LEASE, Some(LeaseRecord { version: v(100), holder }));
    assert!(matches!(candidate.step(start + LEASE, Wish::Lead), Step::Wait(_)));
}

#[test]
fn a_leader_whose_lease_is_restored_starts_an_unclean_term_with_a_greater_epoch() {
    let (mut candidate, start) = standby(None);
    candidate.held(start, start, v(100));
    candidate.observe(start, Some(LeaseRecord { version: v(5), holder: Holder::Us }));
    assert_eq!((candidate.step(start, Wish::Lead), candidate.tenure()), (Step::Hold, None));
    candidate.held(start, start, v(6));
    assert_eq!(candidate.tenure().map(|t| (t.epoch, t.unclean)), Some((101, true)));
}

/// The stored Lease: its version, and the index of its holder.
type Stored = (u64, Option<usize>);

/// A request and its reply each take any time to arrive.
#[derive(Clone, Copy)]
enum Flight {
    Idle,
    Sent { step: Step, at: Instant, based_on: Option<u64> },
    Answered { step: Step, at: Instant, reply: Result<Option<Stored>, ()> },
}

#[derive(Clone, Debug)]
enum Move {
    Pass(u64),
    Advance(usize, Wish),
    LoseReply(usize),
    Watch(usize, prop::sample::Index),
}

struct Race {
    now: Instant,
    history: Vec<Stored>,
    replicas: Vec<(Candidate, Flight)>,
}

fn view((version, holder): Stored, replica: usize) -> LeaseRecord {
    let holder = match holder {
        None => Holder::Nobody { clean: false },
        Some(holder) if holder == replica => Holder::Us,
        Some(_) => OTHER,
    };
    LeaseRecord { version: v(version), holder }
}

impl Race {
    fn new() -> Self {
        let now = Instant::now();
        let replica = |_| (Candidate::new(ElectionConfig::default(), now), Flight::Idle);
        Self { now, history: Vec::new(), replicas: (0..3).map(replica).collect() }
    }

    fn advance(&mut self, replica: usize, wish: Wish) {
        let (candidate, flight) = &mut self.replicas[replica];
        *flight = match *flight {
            Flight::Idle => match candidate.step(self.now, wish) {
                Step::Wait(until) => return assert!(until > self.now, "a wait must not spin"),
                step => Flight::Sent {
                    step,
                    at: self.now,
                    based_on: candidate.seen.as_ref().map(|r| r.version.truncated()),
                },
            },
            Flight::Sent { step, at, based_on } => {
                let current = self.history.last().map(|stored| stored.0);
                let accepted = step == Step::Read || based_on == current;
                if accepted && step != Step::Read {
                    let holder = (step == Step::Hold).then_some(replica);
                    self.history.push((current.unwrap_or(0) + 1, holder));
                }
                let reply = accepted.then(|| self.history.last().copied()).ok_or(());
                Flight::Answered { step, at, reply }
            }
            Flight::Answered { step, at, reply } => {
                match (step, reply) {
                    (Step::Hold, Ok(Some((version, _)))) => {
                        candidate.held(at, self.now, v(version))
                    }
                    (_, Ok(stored)) => {
                        candidate.observe(self.now, stored.map(|s| view(s, replica)))
                    }
                    (_, Err(())) => candidate.failed(self.now),
                }
                Flight::Idle
            }
        };
    }

    fn play(&mut self, next: Move) {
        match next {
            Move::Pass(millis) => self.now += Duration::from_millis(millis),
            Move::Advance(replica, wish) => self.advance(replica, wish),
            Move::LoseReply(replica) => {
                if let Flight::Answered { reply, .. } = &mut self.replicas[replica].1 {
                    *reply = Err(());
                }
            }
            Move::Watch(replica, index) => {
                if let ((candidate, Flight::Idle), [_, ..]) =
                    (&mut self.replicas[replica], self.history.as_slice())
                {
                    let record = view(*index.get(&self.history), replica);
                    if candidate.is_news(&record) {
                        candidate.observe(self.now, Some(record));
                    }
                }
            }
        }
    }

    fn acting(&self) -> Vec<Tenure> {
        let tenures = self.replicas.iter().filter_map(|(candidate, _)| candidate.tenure());
        tenures.filter(|tenure| self.now < tenure.deadline).collect()
    }
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let wish = prop_oneof![8 => Just(Wish::Lead), 1 => Just(Wish::Pause), 1 => Just(Wish::Yield)];
    let one = prop_oneof![
        3 => (0..6000u64).prop_map(Move::Pass),
        12 => (0..3usize, wish).prop_map(|(replica, wish)| Move::Advance(replica, wish)),
        1 => (0..3usize).prop_map(Move::LoseReply),
        2 => (0..3usize, any::<prop::sample::Index>()).prop_map(|(r, i)| Move::Watch(r, i)),
    ];
    prop::collection::vec(one, 0..300)
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn terms_never_overlap_epochs_grow_and_a_leader_emerges(moves in moves()) {
        let mut race = Race::new();
        let mut epoch = 0;
        for next in moves {
            race.play(next);
            let acting = race.acting();
            prop_assert!(acting.len() <= 1, "two leaders: {acting:?}");
            if let Some(tenure) = acting.first() {
                prop_assert!(tenure.epoch >= epoch);
                epoch = tenure.epoch;
            }
        }
        for _ in 0..200 {
            race.play(Move::Pass(100));
            (0..3).for_each(|replica| race.advance(replica, Wish::Lead));
        }
        prop_assert_eq!(race.acting().len(), 1);
    }
}
