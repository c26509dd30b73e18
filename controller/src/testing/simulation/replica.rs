//! Runs the real controller as a process that can be killed, stopped, cut off and restarted.

use std::convert::Infallible;
use std::fmt;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::driver::Connection;
use super::invariants::Invariant;
use super::server;
use super::store::{ATTACHMENTS, CLAIMS, CONTENTS, GROUP_CONTENTS, JOURNALS, VOLUMES};
use super::weather::{happens, pick, up_to};
use super::world::{NAMESPACE, Shared};
use crate::base::config::{Config, ElectionConfig, Part, PublishConfig, Retry, SnapshotterConfig};
use crate::clients::driver::{Dialed, Transport};
use crate::runtime::Controller;

const CALL_TIMEOUT: Duration = Duration::from_secs(4);
/// Also the gap between polls of the backend's capacity and attachments.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(8);
/// Twice the lease duration, so that an outage can end on either side of a takeover.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);

/// A crash at one write or driver call, counted over the whole run.
#[derive(Clone, Copy, Debug)]
pub struct CrashPoint {
    pub writes_before: u32,
    pub fate: Fate,
}

/// What becomes of the write at which its sender is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Lost,
    Done,
    /// It takes effect as late as it can, perhaps under the next leader.
    Late,
}

impl Fate {
    pub const ALL: [Self; 3] = [Self::Lost, Self::Done, Self::Late];
}

/// One run of a replica's binary.
pub struct Process {
    pub world: Shared,
    pub id: u32,
    replica: &'static str,
    killed: CancellationToken,
    pub terminated: CancellationToken,
    cut_off_until: Mutex<Instant>,
    /// A resource whose watch delivers nothing until then.
    pub lag: Mutex<Option<(&'static str, Instant)>>,
    driver: Mutex<DriverContainer>,
}

struct DriverContainer {
    up_at: Instant,
    died: CancellationToken,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.replica, self.id)
    }
}

/// Restarts the replica whenever it ends, as the kubelet does.
pub async fn keep_running(world: Shared, replica: &'static str) -> Infallible {
    loop {
        let process = Process::start(&world, replica);
        world.lock().replicas.insert(replica, Arc::downgrade(&process));
        tokio::select! {
        biased;
        () = process.killed.cancelled() => {}
        () = process.run() => {}
        }
        process.killed.cancel();
        sleep(up_to(Duration::from_secs(3))).await;
    }
}

impl Process {
    fn start(world: &Shared, replica: &'static str) -> Arc<Self> {
        let id = {
            let mut world = world.lock();
            world.processes += 1;
            world.processes
        };
        let now = Instant::now();
        Arc::new(Self {
            world: world.clone(),
            id,
            replica,
            killed: CancellationToken::new(),
            terminated: CancellationToken::new(),
            cut_off_until: now.into(),
            lag: Mutex::default(),
            driver: DriverContainer { up_at: now, died: CancellationToken::new() }.into(),
        })
    }

    pub fn is_dead(&self) -> bool {
        self.killed.is_cancelled()
    }

    /// Waits until messages pass between this process and kube-apiserver.
    pub async fn reachable(&self) {
        let until = *self.cut_off_until.lock();
        if Instant::now() < until {
            sleep_until(until).await;
        }
        if self.is_dead() {
            std::future::pending().await
        }
    }

    /// Performs a write, at which the process may be killed. `patience` is how late it can land.
    pub async fn may_crash_at<T>(
        &self,
        patience: Duration,
        write: impl FnOnce() -> T,
    ) -> Option<T> {
        let Some(fate) = self.crash_now() else { return Some(write()) };
        self.kill();
        if fate == Fate::Late {
            self.world.delay(patience - up_to(patience / 4)).await;
        }
        (fate != Fate::Lost).then(write)
    }

    fn crash_now(&self) -> Option<Fate> {
        let mut world = self.world.lock();
        match &mut world.crash_point {
            _ if self.is_dead() => None,
            Some(CrashPoint { writes_before: 0, .. }) => Some(world.crash_point.take()?.fate),
            Some(point) => {
                point.writes_before -= 1;
                None
            }
            None => happens(world.weather.crash).then(|| pick(&Fate::ALL)),
        }
    }

    pub fn kill(&self) {
        self.log("SIGKILL");
        self.killed.cancel();
        let mut world = self.world.lock();
        world.crashes += 1;
        world.disturb(Duration::ZERO);
        world.crashed.notify_waiters();
    }

    /// Waits while this process's watch of `resource` lags.
    pub async fn caught_up(&self, resource: &str) {
        let lag = self.lag.lock().filter(|(lagging, _)| *lagging == resource);
        if let Some((_, until)) = lag {
            sleep_until(until).await;
        }
    }

    async fn run(self: &Arc<Self>) {
        self.log("started");
        let process = self.clone();
        let transport =
            Transport::new("memory".to_owned(), move || std::future::ready(process.dial()).boxed());
        let (client, registry) = (server::client(self), &mut Registry::default());
        let config = self.config();
        let snapshotter =
            SnapshotterConfig { common: config.resizer.common.clone(), ..Default::default() };
        let mut controller =
            Controller::new(config, client, None, registry).with_transport(transport);
        if self.world.lock().snapshots.are_on {
            controller = controller.with_snapshotter(snapshotter);
        }
        let mut running = pin!(controller.run(self.terminated.clone()));
        let result = loop {
            tokio::select! {
                biased;
                result = &mut running => break result,
                () = sleep(up_to(Duration::from_secs(10))) => self.maybe_suffer().await,
            }
        };
        match result {
            Ok(()) if self.terminated.is_cancelled() => self.log("exited"),
            _ => self.world.lock().violate(Invariant::StaysUp, format!("{self} ended: {result:?}")),
        }
    }

    /// The controller's own future is not polled while this runs.
    async fn maybe_suffer(&self) {
        if !happens(self.world.lock().weather.outage) {
            return;
        }
        let length = up_to(LONGEST_OUTAGE);
        let until = Instant::now() + length;
        let outage = pick(&Outage::ALL);
        self.log(format_args!("{outage:?}, {length:?}"));
        if !matches!(outage, Outage::Killed | Outage::Terminated) {
            self.world.lock().disturb(length);
        }
        match outage {
            Outage::Killed => self.kill(),
            Outage::Terminated => self.terminated.cancel(),
            Outage::WatchLags => {
                let resource = match self.world.lock().snapshots.are_on {
                    true => pick(&[CONTENTS, GROUP_CONTENTS]),
                    false => pick(&[CLAIMS, CLAIMS, VOLUMES, VOLUMES, ATTACHMENTS, JOURNALS]),
                };
                *self.lag.lock() = Some((resource, until));
            }
            Outage::CutOff => *self.cut_off_until.lock() = until,
            Outage::Stopped => {
                let _busy = self.world.busy();
                sleep(length).await;
            }
            Outage::DriverDown => {
                let restarted = DriverContainer { up_at: until, died: CancellationToken::new() };
                std::mem::replace(&mut *self.driver.lock(), restarted).died.cancel();
            }
        }
    }

    fn dial(self: &Arc<Self>) -> io::Result<Dialed> {
        let driver = self.driver.lock();
        if Instant::now() < driver.up_at {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let connection = Connection { process: self.clone(), lost: driver.died.clone() };
        Ok((Arc::new(connection), driver.died.clone().cancelled_owned().boxed()))
    }

    fn config(&self) -> Config {
        let (hostname, namespace) = (self.replica.to_owned(), NAMESPACE.to_owned());
        let mut config = Config { hostname, namespace, ..Config::default() };
        for part in Part::ALL {
            let part = config.part_mut(part);
            part.timeout = CALL_TIMEOUT;
            part.retry = Retry { start: Duration::from_millis(500), max: LONGEST_BACK_OFF };
            part.election = Some(ElectionConfig::default());
        }
        config.attacher.reconcile_interval = LONGEST_BACK_OFF;
        config.capacity.poll_interval = LONGEST_BACK_OFF;
        config.capacity.publish = self.world.lock().backend.disks.map(|_| PublishConfig {
            namespace: NAMESPACE.to_owned(),
            owner: None,
            immediate_binding: false,
            rate_limit: None,
        });
        config
    }

    fn log(&self, what: impl fmt::Display) {
        self.world.lock().log(format_args!("{self}: {what}"));
    }
}

#[derive(Clone, Copy, Debug)]
enum Outage {
    Killed,
    Terminated,
    WatchLags,
    /// As by SIGSTOP: the controller is not polled, and its clock runs on.
    Stopped,
    /// From kube-apiserver.
    CutOff,
    DriverDown,
}

impl Outage {
    const ALL: [Self; 6] = [
        Self::Killed,
        Self::Terminated,
        Self::WatchLags,
        Self::Stopped,
        Self::CutOff,
        Self::DriverDown,
    ];
}
