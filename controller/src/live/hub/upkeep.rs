//! The hub's loop: takes the local controller's rows, keeps the hub's own rows current, and opens
//! and closes the stores.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;
use std::{io, thread};

use chandler_crds::{ControllerSpec, StorageController};
use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::runtime;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::gate::{Gate, HEAD_START, Supply};
use super::instances::{Batch, Edit, InstanceId};
use super::merger::Merger;
use super::{ApiScope, Hub, watches};
use crate::base::clock;
use crate::base::part::Part;
use crate::clients::cluster::Api;
use crate::clients::election::Role;
use crate::live::Outbox;
use crate::live::kind::{Kind, Row};
use crate::live::report::{HeldRow, Report};
use crate::model::row_metadata::cluster_metadata;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// Changes of the cluster within this time are taken together.
const COALESCE: Duration = Duration::from_millis(20);
/// How many rows are made each time that the lock is taken.
const CHUNK: usize = 200;

/// What the loop keeps from one turn to the next.
#[derive(Default)]
struct Upkeep {
    /// Empty unless this replica serves.
    gates: BTreeMap<Kind, Gate>,
    /// The local controller, while it leads something.
    local: Option<InstanceId>,
    /// The name of the row that stands for a server that leads nothing.
    server_row: Option<String>,
    swept: Option<Instant>,
}

/// Runs the loop until `stop`. The returned token is cancelled once it has ended, also by a panic.
///
/// It has a thread, so that no long list delays a renewal of the API's Lease. A task would also
/// move between the runtime's threads, and the allocator would keep room for rows on each.
pub fn spawn(hub: Hub, api: Api, stop: CancellationToken) -> io::Result<CancellationToken> {
    let (runtime, ended) = (runtime::Handle::current(), CancellationToken::new());
    let guard = ended.clone().drop_guard();
    thread::Builder::new().name("hub".to_owned()).spawn(move || {
        let _guard = guard;
        runtime.block_on(async {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                never = run(&hub, &api) => match never {},
            }
        });
    })?;
    Ok(ended)
}

async fn run(hub: &Hub, api: &Api) -> Infallible {
    let (mut upkeep, mut roles) = (Upkeep::default(), hub.0.role.subscribe());
    let (mut watching, mut is_watching) = (pending().boxed(), false);
    loop {
        let role = roles.borrow_and_update().clone();
        let (needs_cluster, has_more) = {
            let (merger, now) = (&mut *hub.0.merger.lock(), Instant::now());
            let has_more = upkeep.turn(hub, merger, &role, now);
            let needs_cluster = upkeep.needs_cluster(merger, now);
            if is_watching && !needs_cluster {
                merger.forget_cluster();
            }
            (needs_cluster, has_more)
        };
        if std::mem::replace(&mut is_watching, needs_cluster) != needs_cluster {
            watching =
                if needs_cluster { watches::run(hub, api).boxed() } else { pending().boxed() };
        }
        let local_change = async {
            match &hub.0.local {
                Some((_, outbox)) => outbox.changed().await,
                None => pending().await,
            }
        };
        let cluster_change = async {
            hub.0.outdated.notified().await;
            sleep(COALESCE).await;
        };
        tokio::select! {
            biased;
            never = &mut watching => match never {},
            () = tokio::task::yield_now(), if has_more => {}
            _ = roles.changed() => {}
            () = local_change => {}
            () = cluster_change => {}
            () = sleep_until(upkeep.swept.unwrap_or_else(Instant::now) + SWEEP_PERIOD) => {}
        }
    }
}

impl Upkeep {
    /// Returns whether there is more to do at once.
    fn turn(&mut self, hub: &Hub, merger: &mut Merger, role: &Role, now: Instant) -> bool {
        // The controller names a part as lost before it takes the part's rows away. So by reading
        // the lead last, a store is closed before any such removal reaches it.
        let outbox = hub.0.local.as_ref().map(|(_, outbox)| outbox);
        let report = outbox.and_then(|outbox| outbox.take());
        let lead = outbox.and_then(|outbox| outbox.lead());
        let was_open: Vec<_> = self.gates.values().map(|gate| gate.is_open).collect();
        self.follow_role(merger, role, now);
        self.move_gates(hub, merger, lead.as_ref(), now);
        for (kind, _) in self.gates.iter().filter(|(_, gate)| !gate.is_open) {
            merger.stores.hide(*kind);
        }

        self.follow_local(hub, merger, lead.as_ref(), report, now);
        self.move_gates(hub, merger, lead.as_ref(), now);
        let is_sweep_due = self.swept.is_none_or(|swept| now >= swept + SWEEP_PERIOD);
        if is_sweep_due {
            self.swept = Some(now);
            merger.sweep(now);
            hub.0.metrics.count(merger, role);
        }
        let have_gates_moved = !self.gates.values().map(|gate| gate.is_open).eq(was_open);
        if is_sweep_due || have_gates_moved {
            merger.expand_outdated();
            for &kind in self.gates.keys() {
                merger.stores.warn(kind, &merger.warnings(kind));
            }
        }
        merger.refresh_outdated(if have_gates_moved { usize::MAX } else { CHUNK });
        if let Role::Serving(epoch) = role {
            for (kind, _) in self.gates.iter().filter(|(_, gate)| gate.is_open) {
                merger.stores.show(*kind, *epoch);
            }
        }
        outbox.is_some_and(Outbox::has_more) || merger.outdated.has_claims()
    }

    fn follow_role(&mut self, merger: &mut Merger, role: &Role, now: Instant) {
        match (matches!(role, Role::Serving(_)), self.gates.is_empty()) {
            (true, true) => self.gates.extend(Kind::ALL.iter().map(|kind| (*kind, Gate::new(now)))),
            (false, false) => {
                self.gates.clear();
                Kind::ALL.iter().for_each(|kind| merger.stores.hide(*kind));
                merger.instances.end_all_watches();
                let reporters =
                    merger.instances.iter().map(|(id, _)| id).filter(|id| !id.is_local());
                for id in reporters.cloned().collect::<Vec<_>>() {
                    merger.remove(&id);
                }
            }
            _ => {}
        }
    }

    fn move_gates(
        &mut self,
        hub: &Hub,
        merger: &Merger,
        lead: Option<&ControllerSpec>,
        now: Instant,
    ) {
        let instance = self.local.as_ref().and_then(|id| merger.instances.get(id));
        // The list must be of the parts that are led now.
        let is_complete = instance.zip(lead).is_some_and(|(instance, lead)| {
            instance.is_list_complete && instance.parts.iter().eq(&lead.parts)
        });
        for (kind, gate) in &mut self.gates {
            let is_led = lead.is_some_and(|lead| match kind {
                Kind::StorageController => true,
                _ if kind.is_provisioners() => leads_provisioner(lead),
                _ => lead.awaited_parts.is_empty(),
            });
            let supply = match (is_led, is_complete) {
                (false, _) => Supply::Lacking,
                (true, false) => Supply::Arriving,
                (true, true) => Supply::Complete,
            };
            match merger.scope {
                ApiScope::Driver => gate.follow_own(supply, now),
                ApiScope::Cluster => {
                    let is_filled =
                        !merger.cluster.coverage.is_empty() && !merger.cluster.is_filling();
                    let has_own_rows = is_filled && (hub.0.local.is_none() || is_complete);
                    gate.follow_all(has_own_rows, merger.instances.last_arrival, now);
                }
            }
        }
    }

    fn follow_local(
        &mut self,
        hub: &Hub,
        merger: &mut Merger,
        lead: Option<&ControllerSpec>,
        report: Option<Report>,
        now: Instant,
    ) {
        if let Some(report) = report {
            let driver = report.controller.driver.as_str().into();
            let id = self.local.insert(InstanceId { driver, node: None, process: None });
            if let Err(refusal) = merger.apply(id, local_batch(report), now) {
                tracing::error!("cannot serve this instance's rows: {}", refusal.0.message);
            }
        }
        if lead.is_none()
            && let Some(id) = self.local.take()
        {
            merger.remove(&id);
        }
        if let Some((handle, _)) = &hub.0.local {
            let own = (
                handle.driver(),
                (!lead.is_some_and(leads_provisioner))
                    .then(|| handle.why_no_provisioner(&hub.0.config)),
            );
            if (&own.0, &own.1) != (&merger.own_driver, &merger.own_absence) {
                (merger.own_driver, merger.own_absence) = own;
                merger.outdated.everything();
            }
        }
        match (&self.server_row, self.local.is_none() && !self.gates.is_empty()) {
            (None, true) => {
                let row = server_row(&hub.0.config.hostname);
                self.server_row = row.metadata.name.clone();
                merger.stores.controllers.put(row);
            }
            (Some(name), false) => {
                merger.stores.controllers.remove(None, name);
                self.server_row = None;
            }
            _ => {}
        }
    }

    /// A cluster-wide standby watches too, so that it can answer soon after a failover.
    fn needs_cluster(&self, merger: &Merger, now: Instant) -> bool {
        let has_waited = |gate: &Gate| now >= gate.waiting_since + HEAD_START;
        merger.scope == ApiScope::Cluster
            || (merger.own_absence.is_some()
                && self.gates.get(&Kind::Provision).is_some_and(has_waited))
    }
}

fn leads_provisioner(lead: &ControllerSpec) -> bool {
    lead.parts.iter().any(|part| part == Part::Provisioner.as_str())
}

/// The local controller's rows need no vetting, and keep their moving figures.
fn local_batch(mut report: Report) -> Batch {
    let put = |kind, HeldRow { json, figure }| {
        let row = Row::decode(kind, str::from_utf8(&json.unpack()).ok()?).ok()?;
        Some(Edit::Put(row, figure, Some(json)))
    };
    let edits = std::mem::take(&mut report.local_changes).into_iter().map(|(key, row)| {
        let edit = row.and_then(|row| put(key.kind, row));
        (key, edit.unwrap_or(Edit::Remove))
    });
    Batch { edits: edits.collect(), head: report }
}

fn server_row(hostname: &str) -> StorageController {
    let (mut row, now) = (StorageController::default(), clock::now());
    row.metadata = cluster_metadata("", "api", &["server"], now);
    row.metadata.labels = None;
    row.spec.hostname = chandler_crds::text::sanitize(hostname, 253);
    env!("CARGO_PKG_VERSION").clone_into(&mut row.spec.version);
    (row.status.since, row.status.serving) = (Some(Time(now)), true);
    row
}
