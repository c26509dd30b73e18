//! Everything that the controller holds in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chandler_crds::Sinks;
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::sync::Notify;
use tracing::debug;

use super::{Halt, Takeover, View, plan};
use crate::cache::{Cache, Cached, Coverage};
use crate::cluster::{Event, ObjectKey, Resource};
use crate::config::Part;
use crate::events::Events;
use crate::metrics::Metrics;
use crate::queue::{Key, Now, Queue, Stage, Topic, Verdict, Wait};
use crate::rows::Rows;
use crate::settings::Settings;
use crate::{attach, capacity, journal, provision, resize};

pub struct State {
    pub settings: Arc<Settings>,
    pub cache: Cache,
    pub queue: Queue,
    pub journal: journal::Book,
    pub rows: Rows,
    /// Set while this replica leads the provisioner and something has a use for capacity.
    pub capacity: Option<capacity::Tracker>,
    /// The snapshots that have our finalizer, as far as the watch or our own writes tell.
    pub protected_snapshots: BTreeSet<ObjectKey>,
    /// The attachments that the backend disagrees with.
    pub forced_attachments: BTreeSet<SmolStr>,
    /// What a predecessor may still be asking of the driver, by the attachment's name.
    pub attachments_in_doubt: BTreeMap<SmolStr, attach::Call>,
    /// Set while this replica leads the provisioner.
    pub term_start: Option<provision::TermStart>,
    /// A claim created since then has been watched all its life, so no restore has unbound it.
    pub claims_watched_since: Timestamp,
    pub resize: resize::Memory,
    pub driver_up: bool,
    /// Counts the requests to list the cluster again.
    pub(super) catch_ups: u64,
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

/// Wakes the controller's tasks. Only `feeds` and `catch_up` have several waiters. A `watch` channel
/// would wake those in random order, which no seed of the simulation could repeat.
#[derive(Debug, Default)]
pub struct Signals {
    /// By `Part as usize`: an operation may be ready to start.
    pub work: [Notify; Part::ALL.len()],
    pub timers: Notify,
    pub rows: Notify,
    pub summary: Notify,
    pub journal: Notify,
    pub in_use: Notify,
    /// A watch has filled its table or been denied, or the number of in-tree PVs has changed.
    pub feeds: Notify,
    /// The watches are to list the cluster again.
    pub catch_up: Notify,
}

impl State {
    pub fn new(
        settings: Arc<Settings>,
        sinks: Option<Sinks>,
        events: Events,
        metrics: Metrics,
    ) -> Self {
        Self {
            cache: Cache::default(),
            queue: Queue::new(&settings.config),
            journal: journal::Book::default(),
            rows: Rows::new(sinks),
            capacity: None,
            protected_snapshots: BTreeSet::new(),
            forced_attachments: BTreeSet::new(),
            attachments_in_doubt: BTreeMap::new(),
            term_start: None,
            claims_watched_since: settings.started,
            resize: resize::Memory::default(),
            driver_up: true,
            catch_ups: 0,
            signals: Arc::default(),
            leads: BTreeMap::new(),
            settings,
            events,
            metrics,
        }
    }

    /// Takes in what a watch reports.
    pub fn ingest<R: Cached>(&mut self, event: Event<R::Wire>) {
        if R::RESOURCE == Resource::CLAIMS
            && matches!(event, Event::Listing)
            && self.cache.claims.coverage == Coverage::Following
        {
            self.claims_watched_since = crate::clock::now();
        }
        let changes: Vec<_> = R::table(&mut self.cache)
            .apply(event, &self.settings)
            .into_iter()
            .map(R::change)
            .collect();
        let (topology, in_tree) =
            (self.cache.indexes.topology_version, self.cache.indexes.in_tree_volumes);
        // The end of a relist brings many changes, and no plan may see half of them indexed.
        for change in &changes {
            self.cache.reindex(change);
        }
        for change in &changes {
            self.observe(change);
        }
        if self.cache.indexes.topology_version != topology {
            self.notify(&Topic::Topology);
        }
        if self.cache.indexes.in_tree_volumes != in_tree {
            self.signals.feeds.notify_waiters();
        }
    }

    /// Plans again whatever has read `topic`.
    pub fn notify(&mut self, topic: &Topic) {
        for key in self.queue.readers(topic) {
            self.touch(&key);
        }
    }

    /// Plans one operation and hands the result to the queue.
    pub fn touch(&mut self, key: &Key) {
        if !self.leads.contains_key(&key.part()) {
            return;
        }
        if self.queue.is_busy(key) {
            return self.mark(key);
        }
        let view = View::new(self);
        let plan = plan::plan(&view, key);
        let topics = view.into_topics();
        let stage = self.queue.get(key).map(|item| &item.stage);
        let verdict = match plan {
            Err(Halt::Idle) if stage.is_none() => return,
            Err(Halt::Idle) => Verdict::Idle,
            Err(Halt::Wait { phase, problem, notice, until }) => {
                if !matches!(stage, Some(Stage::Waiting(known)) if known.problem == problem) {
                    debug!(object = %key, reason = %problem.reason, "{}", problem.message);
                    notice.into_iter().for_each(|notice| self.events.write(*notice));
                }
                Verdict::Wait(Wait { phase, problem, until: until.map(|until| *until) })
            }
            Ok(work) => {
                self.signals.work[key.part() as usize].notify_one();
                Verdict::Ready(work.readiness)
            }
        };
        let timer = self.queue.next_timer();
        self.queue.submit(key, verdict, topics, Now::read());
        if self.queue.next_timer() != timer {
            self.signals.timers.notify_one();
        }
        self.mark(key);
    }

    /// Notes that an operation's row, and its queue's counts, may have changed.
    pub fn mark(&mut self, key: &Key) {
        if self.rows.mark(key) {
            self.signals.rows.notify_one();
        }
        self.signals.summary.notify_one();
    }

    pub fn lead(&self, part: Part) -> Option<Lead> {
        self.leads.get(&part).copied()
    }

    pub fn takeover(&self, part: Part) -> Option<Takeover> {
        self.lead(part)?.takeover
    }

    /// Starts to lead a part: plans everything that the cache knows of, and shows the rows.
    pub fn begin_term(&mut self, part: Part, lead: Lead) {
        self.leads.insert(part, lead);
        match part {
            Part::Provisioner => capacity::begin(self),
            Part::Attacher => attach::begin_term(self),
            Part::Resizer => {}
        }
        self.touch_everything(part);
        crate::rows::open(self);
        self.signals.summary.notify_one();
    }

    /// Notes that the cache has everything that the part's predecessor wrote.
    pub fn caught_up(&mut self, part: Part) {
        if let Some(Lead { takeover: Some(takeover), .. }) = self.leads.get_mut(&part) {
            takeover.is_caught_up = true;
        }
        self.notify(&Topic::Takeover);
    }

    /// Forgets what only a leader may know. The part's tasks must have been dropped.
    pub fn end_term(&mut self, part: Part) {
        self.leads.remove(&part);
        self.queue.clear(part);
        self.rows.close(part);
        match part {
            Part::Provisioner => {
                self.journal = journal::Book::default();
                self.term_start = None;
                capacity::end(self);
            }
            Part::Attacher => {
                self.forced_attachments.clear();
                self.attachments_in_doubt.clear();
            }
            Part::Resizer => self.resize = resize::Memory::default(),
        }
        self.signals.summary.notify_one();
    }
}
