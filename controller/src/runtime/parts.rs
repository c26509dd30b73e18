//! The one place that lists the parts. No `match` here has a `_` arm, so a new part or key does
//! not compile until each says what to do with it.

use std::convert::Infallible;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::base::part::Part;
use crate::cache::{Change, Kind};
use crate::clients::cluster::{Api, Need};
use crate::clients::election::Term;
use crate::engine::{Context, Halt, Job, Plan, State, View};
use crate::model::queue::{Key, Outcome, Readiness};
use crate::parts::provisioner::{self, journal, provision, reclaim};
use crate::parts::{attacher, resizer, snapshotter};

/// The kinds that a part reads, and whether it can do without them.
pub fn watches(state: &State, part: Part) -> Vec<(Kind, Need)> {
    match part {
        Part::Provisioner => provisioner::watches(state),
        Part::Attacher => attacher::watches(state),
        Part::Resizer => resizer::watches(state),
        Part::Snapshotter => snapshotter::watches(state),
    }
}

/// Whether a part does without its Lease for now, which is no fault of this replica.
pub fn is_off(state: &State, part: Part) -> bool {
    match part {
        Part::Provisioner | Part::Attacher | Part::Resizer => false,
        Part::Snapshotter => snapshotter::is_off(state),
    }
}

/// The parts that run and are not off.
pub fn active(state: &State) -> impl Iterator<Item = Part> {
    state.settings.parts.iter().copied().filter(|&part| !is_off(state, part))
}

/// Brings a part's memory in line with a change that the cache has made.
pub fn observe(state: &mut State, part: Part, change: &Change) {
    match part {
        Part::Provisioner => provisioner::observe(state, change),
        Part::Attacher => attacher::observe(state, change),
        Part::Resizer => resizer::observe(state, change),
        Part::Snapshotter => snapshotter::observe(state, change),
    }
}

/// Adds the operations that a change can start. An idle one has read no topic that could wake it.
pub fn keys_for(state: &State, part: Part, change: &Change, keys: &mut Vec<Key>) {
    match part {
        Part::Provisioner => provisioner::keys_for(state, change, keys),
        Part::Attacher => attacher::keys_for(change, keys),
        Part::Resizer => resizer::keys_for(change, keys),
        Part::Snapshotter => snapshotter::keys_for(change, keys),
    }
}

/// Every operation that a part could have, to be planned when its term begins.
pub fn all_keys(state: &State, part: Part) -> Box<dyn Iterator<Item = Key> + '_> {
    match part {
        Part::Provisioner => Box::new(provisioner::all_keys(state)),
        Part::Attacher => Box::new(attacher::all_keys(state)),
        Part::Resizer => Box::new(resizer::all_keys(state)),
        Part::Snapshotter => Box::new(snapshotter::all_keys(state)),
    }
}

pub fn begin_term(state: &mut State, part: Part) {
    match part {
        Part::Provisioner => provisioner::begin_term(state),
        Part::Attacher => attacher::begin_term(state),
        Part::Resizer => {}
        Part::Snapshotter => snapshotter::begin_term(state),
    }
}

/// Forgets what only a leader may know.
pub fn end_term(state: &mut State, part: Part) {
    match part {
        Part::Provisioner => provisioner::end_term(state),
        Part::Attacher => attacher::end_term(state),
        Part::Resizer => resizer::end_term(state),
        Part::Snapshotter => snapshotter::end_term(state),
    }
}

/// What a part does during its term, beside its operations.
pub enum Upkeep<'a> {
    Provisioner(Box<provisioner::Upkeep<'a>>),
    Attacher,
    Resizer,
    Snapshotter,
}

impl<'a> Upkeep<'a> {
    /// Reads what the part must know before it plans anything.
    pub async fn prepare(context: &'a Context, part: Part, api: &Api) -> Self {
        match part {
            Part::Provisioner => {
                Self::Provisioner(Box::new(provisioner::Upkeep::prepare(context, api).await))
            }
            Part::Attacher => Self::Attacher,
            Part::Resizer => Self::Resizer,
            Part::Snapshotter => Self::Snapshotter,
        }
    }

    pub async fn run(&mut self, context: &Context, term: &Term) -> Infallible {
        match self {
            Self::Provisioner(upkeep) => upkeep.run(context, term).await,
            Self::Attacher => attacher::upkeep(context, term).await,
            Self::Resizer => resizer::upkeep(context).await,
            Self::Snapshotter => std::future::pending().await,
        }
    }

    /// Runs at shutdown, once the operations have drained.
    pub async fn finish(self) {
        match self {
            Self::Provisioner(upkeep) => upkeep.finish().await,
            Self::Attacher | Self::Resizer | Self::Snapshotter => {}
        }
    }
}

/// The engine's [`Planner`](crate::engine::Planner).
pub fn planner(view: &View, key: &Key) -> Result<Readiness, Halt> {
    plan(view, key).map(|work| work.readiness)
}

/// A step of any operation.
pub enum Step {
    Provision(provision::Step),
    Reclaim(reclaim::Step),
    ReleaseSource(provision::ReleaseSource),
    DropReport(provision::DropReport),
    Attach(attacher::Step),
    Expand(resizer::ExpandStep),
    Modify(resizer::ModifyStep),
    Snapshot(snapshotter::Step),
}

pub fn plan(view: &View, key: &Key) -> Plan<Step> {
    Ok(match key {
        Key::Provision(claim) => provision::plan(view, claim)?.map(Step::Provision),
        Key::Reclaim(volume) => reclaim::plan(view, volume)?.map(Step::Reclaim),
        Key::ReleaseSource(source) => {
            provision::plan_release(view, source)?.map(Step::ReleaseSource)
        }
        Key::Journal(object) => return Err(journal::report_unreadable(view, object)),
        Key::PossibleLeak(id) => provision::plan_report(view, id)?.map(Step::DropReport),
        Key::Attachment(attachment) => attacher::plan(view, attachment)?.map(Step::Attach),
        Key::ReleaseVolume(volume) => attacher::plan_release(view, volume)?.map(Step::Attach),
        Key::Expand(claim) => resizer::plan_expand(view, claim)?.map(Step::Expand),
        Key::Modify(claim) => resizer::plan_modify(view, claim)?.map(Step::Modify),
        Key::Snapshot(kind, name) => snapshotter::plan(view, *kind, name)?.map(Step::Snapshot),
    })
}

impl Step {
    pub fn run(self, job: &Job) -> BoxFuture<'_, Outcome> {
        match self {
            Self::Provision(step) => step.run(job).boxed(),
            Self::Reclaim(step) => step.run(job).boxed(),
            Self::ReleaseSource(step) => step.run(job).boxed(),
            Self::DropReport(step) => step.run(job).boxed(),
            Self::Attach(step) => step.run(job).boxed(),
            Self::Expand(step) => step.run(job).boxed(),
            Self::Modify(step) => step.run(job).boxed(),
            Self::Snapshot(step) => step.run(job).boxed(),
        }
    }
}
