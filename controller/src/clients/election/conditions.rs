//! What decides whether a Lease is wanted.

use futures::FutureExt;
use futures::future::select_all;
use tokio::sync::watch;

use super::candidate::Wish;
use super::{Eligibility, Term};

pub enum Conditions {
    Part {
        own: watch::Receiver<Eligibility>,
        /// The parts that come before this one, in order.
        earlier: Vec<EarlierPart>,
    },
    Api {
        /// The terms of this replica's elected parts.
        terms: Vec<watch::Receiver<Option<Term>>>,
        /// The address of another replica that leads them.
        leader: watch::Receiver<Option<String>>,
    },
}

#[derive(Clone)]
pub struct EarlierPart {
    pub eligibility: watch::Receiver<Eligibility>,
    pub term: watch::Receiver<Option<Term>>,
}

impl Conditions {
    /// Every input is read, so that `changed` waits for news of each.
    pub fn wish(&mut self, lease_exists: bool) -> Wish {
        match self {
            Self::Part { own, earlier } => part_wish(*own.borrow_and_update(), earlier),
            Self::Api { terms, leader } => {
                let led = terms.iter_mut().filter_map(|term| term.borrow_and_update().clone());
                match (led.count(), leader.borrow_and_update().is_some()) {
                    // The rows and the ledger are here.
                    (1.., _) => Wish::Seize,
                    // A leader of an earlier release serves without this Lease.
                    (0, true) if !lease_exists => Wish::Yield,
                    (0, _) => Wish::Lead,
                }
            }
        }
    }

    /// Whether this Lease's holder is the replica to which API requests go.
    pub fn is_first(&self) -> bool {
        match self {
            Self::Part { earlier, .. } => earlier.is_empty(),
            Self::Api { .. } => true,
        }
    }

    pub async fn changed(&mut self) {
        let mut changes = Vec::new();
        match self {
            Self::Part { own, earlier } => {
                changes.push(next_value(own).boxed());
                for EarlierPart { eligibility, term } in earlier {
                    changes.extend([next_value(eligibility).boxed(), next_value(term).boxed()]);
                }
            }
            Self::Api { terms, leader } => {
                changes.push(next_value(leader).boxed());
                changes.extend(terms.iter_mut().map(|term| next_value(term).boxed()));
            }
        }
        select_all(changes).await;
    }
}

/// A Lease is held only along with that of the first part that this replica may run.
fn part_wish(own: Eligibility, earlier: &mut [EarlierPart]) -> Wish {
    let mut leads_first = None;
    for earlier in earlier {
        let is_denied = *earlier.eligibility.borrow_and_update() == Eligibility::Denied;
        let is_led = earlier.term.borrow_and_update().is_some();
        if !is_denied {
            leads_first.get_or_insert(is_led);
        }
    }
    match (own, leads_first) {
        (_, Some(false)) => Wish::Yield,
        (Eligibility::Eligible, _) => Wish::Lead,
        (Eligibility::NotYet | Eligibility::Denied, _) => Wish::Pause,
    }
}

/// Waits for ever once the sender is gone.
pub(super) async fn next_value<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}
