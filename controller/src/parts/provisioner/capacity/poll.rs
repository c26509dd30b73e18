//! Calls GetCapacity as the schedule says.

use std::convert::Infallible;
use std::future::pending;

use chandler_csi::GetCapacityRequest;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use crate::clients::election::Term;
use crate::engine::Context;
use crate::model::capacity::TrackerWakeups;
use crate::model::capacity::accounting::account::Report;
use crate::model::capacity::polling::schedule::Poll;
use crate::model::queue::Now;

pub async fn run(context: &Context, term: &Term, wakeups: &TrackerWakeups) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        let next = context.with_tracker(|tracker| {
            let now = Instant::now();
            tracker.schedule.begin_sweeps(now, |class| tracker.ledger.keys_of(class));
            while let Some((poll, request)) = tracker.start_poll(now) {
                running.push(ask(context, term, poll, request));
            }
            tracker.schedule.next_due()
        });
        let next = next.flatten();
        tokio::select! {
            biased;
            Some(()) = running.next() => {}
            () = wakeups.polls.notified() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    }
}

async fn ask(context: &Context, term: &Term, poll: Poll, request: GetCapacityRequest) {
    if !term.is_valid() {
        return pending().await;
    }
    let timeout = context.settings.config.provisioner.common.timeout;
    let answer = context.driver.get_capacity(request, timeout).await.map(Report::from);
    context.with_tracker(|tracker| tracker.finish_poll(poll, answer, Now::read()));
}
