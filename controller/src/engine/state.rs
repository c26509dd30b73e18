//! Everything that the controller holds in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use chandler_crds::Sinks;
use tokio::sync::Notify;
use tracing::debug;

use super::events::Events;
use super::metrics::Metrics;
use super::{Halt, Planner, Rows, Takeover, View};
use crate::base::part::Part;
use crate::cache::Cache;
use crate::cache::settings::Settings;
use crate::clients::cluster::ObjectKey;
use crate::model::attacher::AttacherMemory;
use crate::model::capacity::placement::demand::Demand;
use crate::model::provisioner::ProvisionerMemory;
use crate::model::queue::{Key, Now, Planned, Queue, Stage, Topic, Wait};
use crate::model::resizer::ResizerMemory;
use crate::model::snapshotter::SnapshotterMemory;

pub struct State {
    pub settings: Arc<Settings>,
    pub cache: Cache,
    pub queue: Queue,
    pub rows: Rows,
    pub provisioner: ProvisionerMemory,
    pub attacher: AttacherMemory,
    pub resizer: ResizerMemory,
    pub snapshotter: SnapshotterMemory,
    pub(super) planner: Planner,
    pub driver_up: bool,
    /// Counts the requests to list the cluster again.
    pub catch_ups: u64,
    pub signals: Arc<Signals>,
    pub events: Events,
    pub metrics: Metrics,
    /// Only a part that this replica leads has operations.
    leads: BTreeMap<Part, Lead>,
}

/// A part's present term of leadership.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    pub epoch: u64,
    /// Set if the predecessor may have left calls running.
    pub takeover: Option<Takeover>,
}

/// Wakes the controller's tasks. Only `watches` and `catch_up` have several waiters. A `watch` channel
/// would wake those in random order, which no seed of the simulation could repeat.
#[derive(Debug, Default)]
pub struct Signals {
    /// By `Part as usize`: an operation may be ready to start.
    pub work: [Notify; Part::ALL.len()],
    pub timers: Notify,
    pub rows: Notify,
    pub summary: Notify,
    /// An operation may wait for another reason.
    pub waits: Notify,
    /// A watch has filled its table or been denied.
    pub watches: Notify,
    /// The watches are to list the cluster again.
    pub catch_up: Notify,
}

impl State {
    pub fn new(
        settings: Arc<Settings>,
        sinks: Option<Sinks>,
        events: Events,
        metrics: Metrics,
        planner: Planner,
    ) -> Self {
        Self {
            cache: Cache::default(),
            queue: Queue::new(&settings),
            rows: Rows::new(sinks),
            provisioner: ProvisionerMemory::new(settings.started),
            attacher: AttacherMemory::default(),
            resizer: ResizerMemory::default(),
            snapshotter: SnapshotterMemory::default(),
            planner,
            driver_up: true,
            catch_ups: 0,
            signals: Arc::default(),
            leads: BTreeMap::new(),
            settings,
            events,
            metrics,
        }
    }

    /// The room that these distinct claims still need.
    pub fn demand(&self, claims: impl Iterator<Item = ObjectKey>) -> Demand {
        Demand::of(&self.cache, &self.provisioner, claims)
    }

    /// Plans again whatever has read `topic`.
    pub fn notify(&mut self, topic: &Topic) {
        for key in self.queue.readers(topic) {
            self.replan(&key);
        }
    }

    /// Plans one operation and hands the result to the queue.
    pub fn replan(&mut self, key: &Key) {
        if !self.leads.contains_key(&key.part()) {
            return;
        }
        if self.queue.is_busy(key) {
            return self.mark_row_dirty(key);
        }
        let view = View::new(self);
        let plan = (self.planner)(&view, key);
        let topics = view.into_topics();
        let stage = self.queue.get(key).map(|item| &item.stage);
        let planned = match plan {
            Err(Halt::Idle) if stage.is_none() => return,
            Err(Halt::Idle) => Planned::Idle,
            Err(Halt::Wait { phase, problem, notice, until }) => {
                if !matches!(stage, Some(Stage::Waiting(known)) if known.problem == problem) {
                    debug!(object = %key, reason = %problem.reason, "{}", problem.message);
                    notice.into_iter().for_each(|notice| self.events.write(*notice));
                }
                Planned::Wait(Wait { phase, problem, until: until.map(|until| *until) })
            }
            Ok(readiness) => {
                self.signals.work[key.part() as usize].notify_one();
                Planned::Ready(readiness)
            }
        };
        let timer = self.queue.next_timer();
        self.queue.submit(key, planned, topics, Now::read());
        if self.queue.next_timer() != timer {
            self.signals.timers.notify_one();
        }
        self.mark_row_dirty(key);
    }

    /// Notes that an operation's row, its event and its queue's counts may have changed.
    pub fn mark_row_dirty(&mut self, key: &Key) {
        if self.rows.mark_dirty(key, self.queue.is_busy(key)) {
            self.signals.rows.notify_one();
        }
        self.signals.waits.notify_one();
        self.signals.summary.notify_one();
    }

    pub fn lead(&self, part: Part) -> Option<Lead> {
        self.leads.get(&part).copied()
    }

    pub fn takeover(&self, part: Part) -> Option<Takeover> {
        self.lead(part)?.takeover
    }

    /// From now on the part's operations are planned.
    pub fn start_leading(&mut self, part: Part, lead: Lead) {
        self.leads.insert(part, lead);
    }

    /// Notes that the cache has everything that the part's predecessor wrote.
    pub fn caught_up(&mut self, part: Part) {
        if let Some(Lead { takeover: Some(takeover), .. }) = self.leads.get_mut(&part) {
            takeover.is_caught_up = true;
        }
        self.notify(&Topic::Takeover);
    }

    /// Forgets the part's operations and closes its rows. Its tasks must have been dropped.
    pub fn stop_leading(&mut self, part: Part) {
        self.leads.remove(&part);
        self.queue.clear(part);
        self.rows.close(part);
        self.signals.summary.notify_one();
    }
}
