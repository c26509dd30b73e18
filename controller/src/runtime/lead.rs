//! Runs one part for as long as this replica holds its Lease, term after term.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::info;

use super::parts::{self, Upkeep};
use super::worker::{self, Drained};
use super::{rows, watches};
use crate::base::part::Part;
use crate::clients::cluster::Api;
use crate::clients::election::{Election, Term};
use crate::engine::{Context, Halt, Lead, State, Takeover, View};
use crate::model::queue::Key;

/// Returns after `shutdown`, once the part has drained.
pub async fn lead(
    context: &Arc<Context>,
    election: &Election,
    part: Part,
    shutdown: &CancellationToken,
) {
    let api = context.api_of(part);
    let mut terms = election.term_of(part);
    while !shutdown.is_cancelled() {
        let term = terms.borrow_and_update().clone();
        let serve = async {
            match &term {
                Some(term) => serve_term(context, part, term, &api.during(term), shutdown).await,
                None => {
                    shutdown.cancelled().await;
                    Drained::Fully
                }
            }
        };
        // Losing the term drops every operation of the part at once.
        tokio::select! {
            biased;
            Ok(_) = terms.wait_for(|current| *current != term) => {}
            drained = serve => if drained == Drained::WithCallsRunning {
                election.mark_unclean();
            },
        }
        if term.is_some() {
            context.with(|state| end_term(state, part));
        }
    }
}

async fn serve_term(
    context: &Arc<Context>,
    part: Part,
    term: &Term,
    api: &Api,
    shutdown: &CancellationToken,
) -> Drained {
    let takeover = term.unclean.then(|| Takeover::new(context.settings.part(part).timeout));
    let Some(mut upkeep) = shutdown.run_until_cancelled(Upkeep::prepare(context, part, api)).await
    else {
        return if term.unclean { Drained::WithCallsRunning } else { Drained::Fully };
    };
    context.with(|state| begin_term(state, part, Lead { epoch: term.epoch, takeover }));
    info!(%part, "started");
    let drained = tokio::select! {
        biased;
        drained = worker::work(context, part, term, api, shutdown) => drained,
        never = upkeep.run(context, term) => match never {},
        never = take_over(context, part, term) => match never {},
    };
    upkeep.finish().await;
    // A predecessor's calls that we have not waited out are passed on like our own.
    if takeover.and_then(Takeover::calls_left).is_some() {
        Drained::WithCallsRunning
    } else {
        drained
    }
}

/// Starts to lead a part: plans everything that the cache knows of, and shows the rows.
pub fn begin_term(state: &mut State, part: Part, lead: Lead) {
    state.start_leading(part, lead);
    parts::begin_term(state, part);
    // Nearly all are idle, and only the others are worth a place in a list.
    let is_due = |key: &Key| !matches!(parts::plan(&View::new(state), key), Err(Halt::Idle));
    let due: Vec<_> = parts::all_keys(state, part).filter(is_due).collect();
    for key in &due {
        state.replan(key);
    }
    rows::open(state);
    state.signals.summary.notify_one();
}

fn end_term(state: &mut State, part: Part) {
    // First, so that whoever takes the rows knows why they go.
    rows::controller::show(state, Some(part));
    state.stop_leading(part);
    parts::end_term(state, part);
    rows::open(state);
}

/// A standby's watches may lag behind what a predecessor wrote just before it vanished.
async fn take_over(context: &Context, part: Part, term: &Term) -> Infallible {
    if term.unclean {
        watches::catch_up(context).await;
        context.with(|state| state.caught_up(part));
    }
    pending().await
}
