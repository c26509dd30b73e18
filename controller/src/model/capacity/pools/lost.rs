//! Follows the volumes that are in no segment, and says which of them no node can reach.
//!
//! A term of a PV's node affinity is *vacant* while no segment meets it. It is *lost* only if no
//! Node has its labels either: a driver that merely registers again leaves them on the Node.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use crate::cache::topology::Segment;
use crate::cache::{Cache, Volume};
use crate::model::capacity::accounting::usage::Usage;
use crate::model::queue::Now;

/// Time for a deleted Node to register again and get its topology labels back.
pub const WARNING_DELAY: Duration = Duration::from_mins(2);
/// How many warnings one round gives, so that a lost rack crowds out no other event.
pub const WARNINGS_PER_ROUND: usize = 10;

/// What the claim of an unreachable volume is told.
pub fn warning(volume: &str, labels: &Segment) -> String {
    format!(
        "volume {volume} cannot be reached: no node has the labels {labels}. The volume is kept. \
         Ask an administrator to bring such a node back, or, if the data is gone, delete this claim and its pods"
    )
}

#[derive(Debug, Default)]
pub struct Vacancies {
    by_term: BTreeMap<Segment, Vacancy>,
    /// These ask for one pass over a table, which serves all terms at once.
    needs_volumes: bool,
    needs_nodes: bool,
    /// The volumes whose warning is due. They take turns by name, starting after `last_warned`.
    due: BTreeSet<SmolStr>,
    last_warned: SmolStr,
}

#[derive(Debug, Default)]
struct Vacancy {
    volumes: BTreeSet<SmolStr>,
    loss: Option<Loss>,
}

#[derive(Clone, Copy, Debug)]
struct Loss {
    first_warning: Instant,
    next_warning: Instant,
}

impl Vacancies {
    pub fn terms(&self) -> impl Iterator<Item = &Segment> {
        self.by_term.keys()
    }

    pub fn contains(&self, term: &Segment) -> bool {
        self.by_term.contains_key(term)
    }

    pub fn is_lost(&self, term: &Segment) -> bool {
        self.loss(term).is_some()
    }

    pub fn needs_survey(&self) -> bool {
        self.needs_nodes
    }

    pub fn open(&mut self, term: Segment) {
        self.by_term.entry(term).or_default();
        (self.needs_volumes, self.needs_nodes) = (true, true);
    }

    /// Returns whether the term was vacant.
    pub fn close(&mut self, term: &Segment) -> bool {
        let closed = self.by_term.remove(term);
        // Its volumes may be listed as unreachable under another of their terms.
        self.needs_nodes |= closed.as_ref().is_some_and(|vacancy| !vacancy.volumes.is_empty());
        closed.is_some()
    }

    /// Counts a PV in (`sign` 1) or out (-1).
    pub fn count(&mut self, volume: &Volume, sign: i32) {
        for term in volume.affinity.iter() {
            let Some(vacancy) = self.by_term.get_mut(term) else { continue };
            if sign > 0 {
                vacancy.volumes.insert(volume.meta.name().clone());
            } else {
                vacancy.volumes.remove(volume.meta.name());
            }
        }
    }

    /// Notes that a Node has gained or lost these labels.
    pub fn labels_changed(&mut self, usage: &Usage, labels: &Segment) {
        self.needs_nodes |= !self.by_term.is_empty()
            && usage.terms_met_by(labels).iter().any(|term| self.contains(term));
    }

    /// Finds the volumes of the new terms, and which terms no Node meets.
    pub fn survey(&mut self, cache: &Cache, usage: &Usage, refresh: Duration, now: Now) {
        self.needs_nodes = false;
        if self.by_term.is_empty() {
            return;
        }
        if std::mem::take(&mut self.needs_volumes) {
            cache.volumes.iter().for_each(|volume| self.count(volume, 1));
        }
        let met: BTreeSet<_> =
            cache.nodes.iter().flat_map(|node| usage.terms_met_by(&node.labels)).collect();
        let first_warning = now.plus(WARNING_DELAY.min(refresh)).instant;
        let new = Loss { first_warning, next_warning: first_warning };
        for (term, vacancy) in &mut self.by_term {
            vacancy.loss = (!met.contains(term)).then(|| vacancy.loss.unwrap_or(new));
        }
    }

    /// The volumes of a term that have no other term with a node, by name.
    pub fn unreachable<'a>(
        &'a self,
        cache: &'a Cache,
        term: &Segment,
    ) -> impl Iterator<Item = &'a Arc<Volume>> + use<'a> {
        let names = self.by_term.get(term).into_iter().flat_map(|vacancy| &vacancy.volumes);
        names
            .filter_map(|name| cache.volumes.named(name))
            .filter(|volume| volume.affinity.iter().all(|term| self.is_lost(term)))
    }

    /// The volumes to warn of in this round. Each comes up again after `refresh`.
    pub fn take_warnings(
        &mut self,
        cache: &Cache,
        refresh: Duration,
        now: Now,
    ) -> Vec<Arc<Volume>> {
        for Vacancy { volumes, loss } in self.by_term.values_mut() {
            if let Some(loss) = loss.as_mut().filter(|loss| loss.next_warning <= now.instant) {
                loss.next_warning = now.plus(refresh).instant;
                self.due.extend(volumes.iter().cloned());
            }
        }
        let mut warned = Vec::new();
        while warned.len() < WARNINGS_PER_ROUND
            && let Some(name) = self.next_in_turn()
        {
            let is_overdue =
                |term| self.loss(term).is_some_and(|loss| loss.first_warning <= now.instant);
            let volume = cache.volumes.named(&name).filter(|volume| !volume.affinity.is_empty());
            warned.extend(volume.filter(|volume| volume.affinity.iter().all(is_overdue)).cloned());
        }
        warned
    }

    /// When the next round has something to do.
    pub fn next_round(&self, now: Instant) -> Option<Instant> {
        if !self.due.is_empty() {
            return Some(now);
        }
        self.by_term.values().filter_map(|vacancy| Some(vacancy.loss?.next_warning)).min()
    }

    fn next_in_turn(&mut self) -> Option<SmolStr> {
        let later = self.due.range::<SmolStr, _>((Excluded(&self.last_warned), Unbounded)).next();
        self.last_warned = later.or(self.due.first())?.clone();
        self.due.take(&self.last_warned)
    }

    fn loss(&self, term: &Segment) -> Option<Loss> {
        self.by_term.get(term)?.loss
    }
}
