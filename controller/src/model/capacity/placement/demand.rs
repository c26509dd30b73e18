//! What a pod's claims still need, and whether a segment has it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chandler_crds::{CapacityState, format_size};
use smol_str::SmolStr;

use crate::cache::topology::Labels;
use crate::cache::{Binding, Cache, Claim, SourceKind, Volume};
use crate::clients::cluster::ObjectKey;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Account;
use crate::model::capacity::accounting::ledger::Ledger;
use crate::model::capacity::segments::SegmentId;
use crate::model::provisioner::ProvisionerMemory;

/// How many Available PVs of a class are looked at for one node. The extender does that for every
/// node, under the lock.
const MAX_OFFERS: usize = 256;

/// A claim that has neither a volume nor a promise of room for one.
#[derive(Clone, Debug)]
pub struct ClaimDemand {
    pub claim: Arc<Claim>,
    pub class: SmolStr,
    pub bytes: i64,
}

/// What some claims ask of one class's account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassDemand {
    /// The largest claim of this class.
    pub largest: i64,
    pub class: SmolStr,
    /// The sum and the number of the claims of every class in its pool.
    pub total: i64,
    pub claims: usize,
    /// The claims of this class, the smallest first. Equal sums need not fit on the same disks.
    sizes: Arc<[i64]>,
}

/// A demand's sizes by class, the largest claim first. A StatefulSet's pods have equal shapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape(pub Vec<ClassDemand>);

/// The claims of this driver that must find room in one segment for a pod to run.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub needs: Vec<ClaimDemand>,
    pub shape: Shape,
    /// The pod's volumes that exist, and tie it to some segments.
    anchors: Vec<Arc<Volume>>,
}

/// Whether one class's demand fits in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It fits, and this much is left.
    Leaves(i64),
    /// The account is not fresh.
    Unknown,
    /// The class has no account in the segment.
    NotOffered,
    AboveMaximum(i64),
    /// Only this much is free.
    Short(i64),
}

impl Fit {
    pub fn is_refusal(self) -> bool {
        !matches!(self, Self::Leaves(_) | Self::Unknown)
    }
}

impl ClassDemand {
    pub fn fit(&self, ledger: &Ledger, segment: SegmentId) -> Fit {
        let account =
            ledger.class(&self.class).and_then(|accounts| accounts.by_segment.get(&segment));
        let Some(account) = account else { return Fit::NotOffered };
        match (account.report.and_then(|report| report.maximum), account.free()) {
            _ if account.state() != CapacityState::Fresh => Fit::Unknown,
            (_, Some(free)) if free < self.total => Fit::Short(free),
            (Some(maximum), _) if maximum < self.largest => Fit::AboveMaximum(maximum),
            (_, free) => Fit::Leaves(free.unwrap_or(0) - self.total),
        }
    }

    /// Such as "2 claims need 8Gi of class fast together".
    pub fn describe(&self) -> String {
        let (size, class) = (format_size(self.total), &self.class);
        match self.claims {
            1 => format!("a claim needs {size} of class {class}"),
            claims => format!("{claims} claims need {size} of class {class} together"),
        }
    }
}

impl Shape {
    /// The shape of claims of these classes and sizes.
    pub fn of<'a>(ledger: &Ledger, claims: impl Iterator<Item = (&'a SmolStr, i64)>) -> Self {
        let pool = |class: &str| ledger.class(class).map(|accounts| &accounts.pool);
        let (mut sizes, mut sums) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (class, bytes) in claims {
            sizes.entry(class).or_default().push(bytes);
            let (total, claims): &mut (i64, usize) = sums.entry(pool(class)).or_default();
            (*total, *claims) = (total.saturating_add(bytes), *claims + 1);
        }
        let class_demand = |(class, mut sizes): (&SmolStr, Vec<i64>)| {
            sizes.sort_unstable();
            let largest = sizes.last().copied().unwrap_or_default();
            let (total, claims) = sums.get(&pool(class)).copied().unwrap_or_default();
            ClassDemand { largest, class: class.clone(), total, claims, sizes: sizes.into() }
        };
        let mut class_demands: Vec<_> = sizes.into_iter().map(class_demand).collect();
        class_demands.sort_unstable_by(|a, b| b.cmp(a));
        Self(class_demands)
    }

    /// Whether several claims draw on one pool, which the scheduler does not add up.
    pub fn has_sum(&self) -> bool {
        self.0.iter().any(|class_demand| class_demand.claims > 1)
    }

    /// Whether each claim fits alone and only their sum is too much. The figures cannot decide
    /// that case, since a driver may report its roomiest disk and have others.
    pub fn is_in_doubt(&self, ledger: &Ledger, segment: SegmentId) -> bool {
        let fits_alone = |class_demand: &ClassDemand| {
            let alone = ClassDemand { total: class_demand.largest, ..class_demand.clone() };
            !alone.fit(ledger, segment).is_refusal()
        };
        self.fits(ledger, segment).any(|(_, fit)| fit.is_refusal()) && self.0.iter().all(fits_alone)
    }

    /// The accounts that it draws on in a segment.
    pub fn accounts<'a>(
        &'a self,
        ledger: &'a Ledger,
        segment: SegmentId,
    ) -> impl Iterator<Item = Option<&'a Account>> {
        self.0.iter().map(move |own| Some(&**ledger.class(&own.class)?.by_segment.get(&segment)?))
    }

    pub fn fits<'a>(
        &'a self,
        ledger: &'a Ledger,
        segment: SegmentId,
    ) -> impl Iterator<Item = (&'a ClassDemand, Fit)> {
        self.0.iter().map(move |class_demand| (class_demand, class_demand.fit(ledger, segment)))
    }

    /// What is left in the tightest account, if every class's demand is known to fit.
    pub fn leaves(&self, ledger: &Ledger, segment: SegmentId) -> Option<i64> {
        self.fits(ledger, segment).try_fold(i64::MAX, |least, (_, fit)| match fit {
            Fit::Leaves(left) => Some(least.min(left)),
            _ => None,
        })
    }
}

impl Demand {
    /// The demand of these claims, which must be distinct.
    pub fn of(
        cache: &Cache,
        memory: &ProvisionerMemory,
        claims: impl Iterator<Item = ObjectKey>,
    ) -> Self {
        let mut demand = Self::default();
        let Some(tracker) = &memory.capacity else { return demand };
        let is_given_up = |name: &SmolStr, claim: &Claim| {
            memory.journal.open_entry_of(&claim.meta.id.uid).is_none()
                && memory.journal.given_up_for(name, &claim.meta.id).next().is_some()
        };
        for claim in claims.filter_map(|key| cache.claims.get(&key)) {
            let uid = &claim.meta.id.uid;
            let name = claim.volume.clone().unwrap_or_else(|| tracker.settings.volume_name(uid));
            match cache.volumes.named(&name) {
                Some(volume) if volume.affinity.is_empty() => {}
                Some(volume) => demand.anchors.push(volume.clone()),
                None if memory.journal.is_busy_with(&name) && !is_given_up(&name, claim) => {}
                None if tracker.holds.contains(uid) || tracker.holds.has_expired(uid) => {}
                None => demand.needs.extend(need(tracker, claim)),
            }
        }
        demand.shape = shape(&tracker.ledger, &demand.needs);
        demand
    }

    /// The demand on one node: without the claims that the scheduler binds to Available PVs there.
    pub fn on_node(&self, cache: &Cache, tracker: &Tracker, node: &SmolStr) -> Cow<'_, Self> {
        if !self.needs.iter().any(|need| cache.indexes.offers_by_class.contains(&need.class)) {
            return Cow::Borrowed(self);
        }
        let labels = match &tracker.settings.node {
            Some(local) => local.segment.clone(),
            None => cache.nodes.named(node).map_or_else(Labels::default, |own| own.labels.clone()),
        };
        let empty = Default::default();
        let offers = |own: &ClassDemand| {
            let keys = labels
                .pairs()
                .iter()
                .chain([&empty])
                .map(|label| (own.class.clone(), label.clone()));
            keys.flat_map(|key| cache.indexes.offers_by_label.get(&key))
                .take(MAX_OFFERS)
                .collect::<Vec<_>>()
        };
        let names = self.shape.0.iter().flat_map(offers);
        let volumes = names.filter_map(|name| cache.volumes.named(name));
        let in_reach = volumes.filter(|volume| volume.is_on_offer_at(node, &labels));
        Cow::Owned(self.without_matches(&tracker.ledger, &in_reach.collect::<Vec<_>>()))
    }

    /// The least that it can be on any node.
    pub fn at_best(&self, cache: &Cache, ledger: &Ledger) -> Self {
        let classes = self.shape.0.iter().map(|class_demand| &class_demand.class);
        let names =
            classes.flat_map(|class| cache.indexes.offers_by_class.get(class).take(MAX_OFFERS));
        let volumes = names.filter_map(|name| cache.volumes.named(name));
        self.without_matches(ledger, &volumes.collect::<Vec<_>>())
    }

    /// As the scheduler does, gives the smallest claim first the smallest PV that suits it.
    fn without_matches(&self, ledger: &Ledger, offers: &[&Arc<Volume>]) -> Self {
        let (mut needs, mut taken) = (self.needs.clone(), BTreeSet::new());
        needs.sort_by_key(|need| need.bytes);
        needs.retain(|ClaimDemand { claim, .. }| {
            let suitable = offers.iter().filter(|volume| {
                volume.is_on_offer_to(claim) && !taken.contains(volume.meta.name())
            });
            let best = suitable.min_by_key(|volume| (volume.claim.is_none(), volume.capacity));
            // The scheduler looks for no PV once it has selected a node.
            let best = best.filter(|_| claim.selected_node.is_none());
            taken.extend(best.map(|volume| volume.meta.name()));
            best.is_none()
        });
        Self { shape: shape(ledger, &needs), needs, anchors: self.anchors.clone() }
    }

    /// The segments that the pod's existing volumes tie it to; `None` if there are none.
    pub fn anchored_to(&self, tracker: &Tracker) -> Option<Vec<SegmentId>> {
        let each = self.anchors.iter().map(|volume| tracker.segments.matching(&volume.affinity));
        each.reduce(|all, next| {
            all.into_iter().filter(|id| next.binary_search(id).is_ok()).collect()
        })
    }

    /// Whether some segment is known to have room. It looks at the roomiest first.
    pub fn fits_somewhere(&self, tracker: &Tracker) -> bool {
        let fits = |segment| self.shape.leaves(&tracker.ledger, segment).is_some();
        if let Some(segments) = self.anchored_to(tracker) {
            return segments.into_iter().any(fits);
        }
        let Some(class_demand) = self.shape.0.first() else { return true };
        let fresh = tracker
            .ledger
            .class(&class_demand.class)
            .into_iter()
            .flat_map(|accounts| &accounts.fresh);
        fresh
            .rev()
            .take_while(|(free, _)| *free >= class_demand.total)
            .any(|&(_, segment)| fits(segment))
    }
}

fn need(tracker: &Tracker, claim: &Arc<Claim>) -> Option<ClaimDemand> {
    let class = claim.class.as_ref().filter(|class| tracker.ledger.class(class).is_some())?;
    // A populator makes a claim of its own for the volume.
    let is_populated =
        claim.source.as_ref().is_some_and(|source| matches!(source.kind, SourceKind::Other { .. }));
    let waits_for_first_consumer =
        tracker.classes.get(class)?.binding == Binding::WaitForFirstConsumer;
    // Only an existing volume can match a selector.
    if !waits_for_first_consumer || is_populated || claim.has_selector || claim.volume.is_some() {
        return None;
    }
    let bytes = claim.request.ok()?;
    Some(ClaimDemand { claim: claim.clone(), class: class.clone(), bytes })
}

fn shape(ledger: &Ledger, needs: &[ClaimDemand]) -> Shape {
    Shape::of(ledger, needs.iter().map(|need| (&need.class, need.bytes)))
}
