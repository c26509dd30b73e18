//! Runs one part for as long as this replica holds its Lease, term after term.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::cluster::Api;
use crate::config::Part;
use crate::election::{Election, Term};
use crate::engine::{self, Context, Drained, Lead, Takeover};
use crate::{attach, capacity, journal, provision, resize};

/// How long shutdown waits for the journal. What is left is replayed, which is only slower.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

/// Returns after `shutdown`, once the part has drained.
pub async fn lead(
    context: &Arc<Context>,
    election: &Election,
    part: Part,
    shutdown: &CancellationToken,
) {
    let api = context.api_of(part);
    let mut terms = election.term(part);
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
            context.with(|state| state.end_term(part));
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
    let takeover = term.unclean.then(|| Takeover::new(context.settings.config.part(part).timeout));
    let mut journal = (part == Part::Provisioner).then(|| journal::Writer::new(context, api));
    if let Some(journal) = &mut journal {
        let read = async {
            tokio::join!(biased; provision::TermStart::read(context, api), journal.load())
        };
        let Some((start, ())) = shutdown.run_until_cancelled(read).await else {
            return if term.unclean { Drained::WithCallsRunning } else { Drained::Fully };
        };
        context.with(|state| state.term_start = Some(start));
    }
    context.with(|state| state.begin_term(part, Lead { epoch: term.epoch, takeover }));
    info!(%part, "started");
    let upkeep = async {
        match (&mut journal, part) {
            (Some(journal), _) => {
                tokio::join!(biased; journal.run(), capacity::run(context, term)).0
            }
            (None, Part::Attacher) => attach::run_reconciliation(context, term).await,
            (None, _) => resize::run_pod_watches(context).await,
        }
    };
    let drained = tokio::select! {
        biased;
        drained = engine::work(context, part, term, api, shutdown) => drained,
        never = upkeep => match never {},
        never = take_over(context, part, term) => match never {},
    };
    if let Some(journal) = &mut journal {
        let _ = timeout(FLUSH_TIMEOUT, journal.flush()).await;
    }
    // A predecessor's calls that we have not waited out are passed on like our own.
    if takeover.and_then(Takeover::calls_left).is_some() {
        Drained::WithCallsRunning
    } else {
        drained
    }
}

/// A standby's watches may lag behind what a predecessor wrote just before it vanished.
async fn take_over(context: &Context, part: Part, term: &Term) -> Infallible {
    if term.unclean {
        engine::catch_up(context).await;
        context.with(|state| state.caught_up(part));
    }
    pending().await
}
