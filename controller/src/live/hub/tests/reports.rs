use std::time::Duration;

use chandler_crds::{StorageController, WorkQueue};
use proptest::prelude::*;

use super::super::instances::SILENCE_LIMIT;
use super::*;
use crate::live::Outbox;
use crate::live::reporter::withhold;
use crate::live::tests::{drain, leading, queue};
use crate::testing::seeded;

#[derive(Clone, Debug)]
enum Step {
    Put(u8, u8),
    Remove(u8),
    /// Enough large rows that a list takes several reports.
    Fill,
    Send,
    Lose(usize),
    Deliver(usize),
    /// Delivers a report and keeps it in flight.
    Repeat(usize),
    RestartServer,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..6u8, 0..3u8).prop_map(|(row, text)| Step::Put(row, text)),
        6 => (0..6u8).prop_map(Step::Remove),
        1 => Just(Step::Fill),
        18 => Just(Step::Send),
        3 => (0..3usize).prop_map(Step::Lose),
        9 => Just(Step::Deliver(0)),
        3 => (0..9usize).prop_map(Step::Deliver),
        3 => (0..9usize).prop_map(Step::Repeat),
        1 => Just(Step::RestartServer),
    ]
}

/// As a reporter does, lists again after a refusal.
fn deliver(server: &mut Server, outbox: &Outbox, report: &Report) {
    if let Err(refusal) = server.take("p", report) {
        assert_eq!(refusal.0.code, 409, "{refusal:?}");
        outbox.begin_list();
    }
}

fn settle(server: &mut Server, outbox: &Outbox) {
    outbox.heartbeat();
    while let Some(report) = outbox.take() {
        deliver(server, outbox, &report);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..seeded() })]

    #[test]
    fn lost_repeated_and_reordered_reports_converge(steps in prop::collection::vec(step(), 0..60)) {
        let (mut server, outbox) = (Server::new(), leading(Some("a"), 1));
        let (sink, mut in_flight, mut truth) = (outbox.sinks().queues, Vec::new(), BTreeMap::new());
        for step in steps {
            match step {
                Step::Put(row, text) => {
                    sink.put(queue(&format!("q{row}"), &format!("{row}: {text}")));
                    truth.insert(row, format!("{row}: {text}"));
                }
                Step::Remove(row) => {
                    sink.remove(None, &format!("q{row}"));
                    truth.remove(&row);
                }
                Step::Fill => for row in 10..140 {
                    sink.put(queue(&format!("q{row}"), &"x".repeat(2000)));
                    truth.insert(row, "x".repeat(2000));
                },
                Step::Send => in_flight.extend(outbox.take()),
                Step::Lose(_) | Step::Deliver(_) | Step::Repeat(_) if in_flight.is_empty() => {}
                Step::Lose(index) => drop(in_flight.remove(index % in_flight.len())),
                Step::Deliver(index) => deliver(&mut server, &outbox, &in_flight.remove(index % in_flight.len())),
                Step::Repeat(index) => deliver(&mut server, &outbox, &in_flight[index % in_flight.len()]),
                Step::RestartServer => server = Server::new(),
            }
        }
        settle(&mut server, &outbox);
        // What is still under way comes too late to matter.
        in_flight.iter().for_each(|report| deliver(&mut server, &outbox, report));
        let mut texts: Vec<_> = server.rows::<WorkQueue>().iter().map(|row| row["spec"]["queue"].as_str().unwrap().to_owned()).collect();
        texts.sort();
        prop_assert_eq!(texts, Vec::from_iter(truth.into_values()));
    }

    #[test]
    fn no_bytes_make_the_reader_panic(at in 0..400usize, byte: u8) {
        let outbox = leading(None, 1);
        outbox.sinks().queues.put(queue("q", "text"));
        let mut body = serde_json::to_vec(&outbox.take().unwrap()).unwrap();
        let at = at % body.len();
        body[at] = byte;
        if let Err(refusal) = vetting::read(&sender("p", None), &body) {
            prop_assert!((400..500).contains(&refusal.0.code));
        }
    }
}

#[test]
fn a_successor_takes_the_rows_over_and_its_predecessor_is_refused() {
    let (mut server, old, new) = (Server::new(), leading(None, 1), leading(None, 2));
    old.sinks().queues.open(1, vec![queue("kept", "old"), queue("gone", "old")]);
    new.sinks().queues.put(queue("kept", "new"));
    drain(&old).iter().for_each(|report| server.take("old", report).unwrap());
    let names = |server: &Server| {
        Vec::from_iter(server.rows::<WorkQueue>().iter().map(|row| row["metadata"]["name"].clone()))
    };
    let before = names(&server);

    let _watch = server.merger.instances.watch(sender("new", None), Instant::now());
    drain(&new).iter().for_each(|report| server.take("new", report).unwrap());
    assert_eq!(names(&server), before[1..]);
    assert_eq!(server.rows::<StorageController>().len(), 1);
    old.begin_list();
    assert_eq!(server.take("old", &old.take().unwrap()).unwrap_err().0.code, 409);
    assert_eq!(server.rows::<WorkQueue>()[0]["spec"]["queue"], "new");
}

#[test]
fn an_instance_without_a_watch_turns_silent_and_is_dropped_after_an_hour() {
    let (mut server, outbox, start) = (Server::new(), leading(None, 1), Instant::now());
    outbox.sinks().queues.put(queue("q", ""));
    settle(&mut server, &outbox);
    let mut state_at = |seconds: u64| {
        server.merger.sweep(start + Duration::from_secs(seconds));
        let state =
            server.rows::<StorageController>().pop().map(|row| row["status"]["state"].clone());
        (state.unwrap_or_default(), server.rows::<WorkQueue>().len())
    };
    assert_eq!(state_at(1), ("Reporting".into(), 1));
    assert_eq!(state_at(600), ("Silent".into(), 1));
    assert_eq!(state_at(600 + SILENCE_LIMIT.as_secs()), (Value::Null, 0));
}

#[test]
fn a_refused_row_is_withheld_and_keeps_no_other_out() {
    let (mut server, outbox, mut foreign) = (Server::new(), leading(None, 1), queue("foreign", ""));
    foreign.spec.driver = "other".to_owned();
    outbox.sinks().queues.open(1, vec![foreign, queue("own", "")]);
    let mut report = outbox.take().unwrap();
    let refusal = server.take("p", &report).unwrap_err();
    assert_eq!((refusal.0.code, server.shown.0.lock().len()), (403, 0));
    assert!(withhold(&mut report, &refusal.0));
    server.take("p", &report).unwrap();
    assert_eq!(server.rows::<WorkQueue>().len(), 1);
}

#[test]
fn too_many_rows_or_reports_are_refused() {
    let (mut server, outbox) = (Server::new(), leading(Some("a"), 1));
    settle(&mut server, &outbox);
    // A reporter that never tells of its removals.
    let codes = (0..5).map(|round| {
        let rows = (0..500).map(|index| queue(&format!("q{round}-{index}"), ""));
        outbox.sinks().queues.open(1, rows.collect());
        let mut reports = drain(&outbox);
        reports.iter_mut().for_each(|report| report.changes.retain(|change| change.row.is_some()));
        reports
            .iter()
            .try_for_each(|report| server.take("p", report))
            .map_err(|refusal| refusal.0.code)
    });
    assert_eq!(Vec::from_iter(codes), [Ok(()), Ok(()), Ok(()), Ok(()), Err(413)]);

    let (id, instances) = (sender("p", Some("a")), &mut server.merger.instances);
    (0..100).for_each(|_| instances.count_request(&id).unwrap());
    assert_eq!(instances.count_request(&id).unwrap_err().0.code, 429);
    instances.count_request(&sender("p", Some("b"))).unwrap();
    instances.sweep(Instant::now());
    instances.count_request(&id).unwrap();
}
