//! What a history acts on, and the notes from which its outcome is made.

use std::cell::RefCell;
use std::ops::{Deref, RangeInclusive};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::Outcome;
use crate::bed::Cast;
use crate::driver::{Call, Driver, Volume};
use crate::prelude::*;

/// Work that is not done in this time counts as not served.
const PATIENCE: Duration = Duration::from_secs(40);
/// How long a report or a clean-up may trail the work.
const AFTERMATH: Duration = Duration::from_secs(15);

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// Flags for a lease that runs out soon, yet does not end a Go sidecar on a busy machine.
pub const ELECTION: [&str; 4] = [
    "--leader-election",
    "--leader-election-lease-duration=8s",
    "--leader-election-renew-deadline=6s",
    "--leader-election-retry-period=1s",
];

/// A bed with its driver running. It derefs to the bed.
pub struct Stage<'a> {
    bed: &'a Bed,
    pub cast: Cast<'a>,
    pub driver: RunningDriver,
    rng: RefCell<fastrand::Rng>,
    /// The volumes that hold data.
    written: RefCell<Vec<Volume>>,
    outcome: RefCell<Outcome>,
}

impl Deref for Stage<'_> {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        self.bed
    }
}

impl<'a> Stage<'a> {
    pub fn new(bed: &'a Bed, cast: Cast<'a>, driver: RunningDriver, seed: u64) -> Self {
        let rng = RefCell::new(fastrand::Rng::with_seed(seed));
        Self { bed, cast, driver, rng, written: RefCell::default(), outcome: RefCell::default() }
    }

    pub fn pick(&self, range: RangeInclusive<usize>) -> usize {
        self.rng.borrow_mut().usize(range)
    }

    /// A size that fits in any pool many times.
    pub fn some_size(&self) -> String {
        format!("{}Mi", self.pick(1..=2048))
    }

    /// The zones a, b and c in some order. Each has a pool.
    pub fn zones(&self) -> [&'static str; 3] {
        let mut zones = ["a", "b", "c"];
        self.rng.borrow_mut().shuffle(&mut zones);
        zones
    }

    /// Starts the cast, and waits until it has met the driver.
    pub async fn start(&self, common: &[&str], provisioner: &[&str]) -> Result<Vec<Replica>> {
        self.start_in(self.bed, "csi", common, provisioner).await
    }

    /// The same in any bed, and on any of the driver's endpoints.
    pub async fn start_in(
        &self,
        bed: &Bed,
        endpoint: &str,
        common: &[&str],
        provisioner: &[&str],
    ) -> Result<Vec<Replica>> {
        let greetings = async || self.count(Method::GetPluginInfo, |_| true).await;
        let flags: Vec<_> = provisioner.iter().map(|&flag| (Sidecar::Provisioner, flag)).collect();
        let mut replicas = Vec::new();
        for launch in self.cast.launches(bed, common, &flags) {
            let launch = match self.cast {
                Cast::Chandler => launch.rights(Rights::documented()).api(),
                Cast::Go(_) => launch,
            };
            let before = greetings().await?;
            let replica = launch.socket(self.driver.config.socket(endpoint)).start().await?;
            let has_called = async || {
                ensure!(greetings().await? > before, "no call has come");
                Ok(())
            };
            replica.until("to call the driver", has_called).await?;
            replicas.push(replica);
        }
        Ok(replicas)
    }

    /// Writes the three Leases as Go sidecars leave them when they are killed.
    pub async fn leave_leases_as_go(&self) -> Result<()> {
        let spec = json!({"spec": {
            "holderIdentity": "go-sidecar",
            "leaseDurationSeconds": 8,
            "renewTime": format!("{:.6}", Timestamp::now()),
        }});
        for sidecar in Sidecar::ALL {
            self.apply(LEASE.named(&self.lease_name(sidecar)).with(spec.clone())).await?;
        }
        Ok(())
    }

    /// The patch by which the scheduler gives a claim its node.
    pub fn selecting(&self, node: &str) -> Value {
        json!({"metadata": {"annotations": {SELECTED_NODE: self.name(node)}}})
    }

    /// A pod that no scheduler looks at.
    pub fn unscheduled_pod(&self, name: &str, claim: &str) -> Value {
        self.pod(name, &[claim]).with(json!({"spec": {"schedulerName": "nobody"}}))
    }

    /// Creates a claim, and returns the name that its volume gets.
    pub async fn submit(&self, claim: Value) -> Result<String> {
        Ok(format!("pvc-{}", self.create(claim).await?.uid()))
    }

    /// Makes a 1Gi volume by hand, with a PV that `patch` changes.
    pub async fn add_static(&self, name: &str, patch: Value) -> Result<Value> {
        let volume = self.driver.add_volume(&self.name(name), GIB, self.zone("a")).await?;
        self.create(self.volume(name, &volume.id, "1Gi").with(patch)).await
    }

    /// How many calls of `method` meet `condition`.
    pub async fn count(&self, method: Method, condition: impl Fn(&Call) -> bool) -> Result<usize> {
        Ok(self.driver.calls_of(method).await?.into_iter().filter(condition).count())
    }

    /// Waits until the driver has made the volume of this name.
    pub async fn made(&self, volume: &str) -> Result<()> {
        wait("the volume", async || Ok(self.driver.volume(volume).await?.is_some())).await
    }

    pub async fn is_bound(&self, claim: &str) -> Result<bool> {
        Ok(self.get(CLAIM, claim).await?["status"]["phase"] == "Bound")
    }

    /// What the backend has under a PV's handle.
    pub async fn behind(&self, pv: &Value) -> Result<Option<Volume>> {
        let mut volumes = self.driver.volumes().await?.into_iter();
        Ok(volumes.find(|volume| volume.id == pv.text("/spec/csi/volumeHandle")))
    }

    /// Notes that a PV's volume holds data. It is lost unless that very volume is there at the end.
    pub async fn write_to(&self, pv: &Value) -> Result<Volume> {
        let volume = self.behind(pv).await?.context("the PV has no volume")?;
        self.written.borrow_mut().push(volume.clone());
        Ok(volume)
    }

    /// Notes a loss that leaves the volume in place.
    pub fn note_loss(&self, what: String) {
        self.outcome.borrow_mut().lost.push(what);
    }

    /// Times the work that the history is about, and returns its result if it ends in time.
    pub async fn serve<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let start = Instant::now();
        let Ok(result) = tokio::time::timeout(PATIENCE, work).await else { return Ok(None) };
        self.outcome.borrow_mut().served = Some(start.elapsed());
        result.map(Some)
    }

    /// Checks something that only Chandler promises. It may take a moment to come true.
    pub async fn promise(&self, what: &str, check: impl AsyncFnMut() -> Result<()>) {
        if let Cast::Chandler = self.cast
            && let Err(error) = eventually_within(AFTERMATH, what, check).await
        {
            self.outcome.borrow_mut().broken.push(format!("{error:#}"));
        }
    }

    /// Checks that Chandler counts these volumes as possible leaks, and shows a row for each.
    pub async fn promise_leak_rows(
        &self,
        bed: &Bed,
        replicas: &[Replica],
        volumes: &[&str],
    ) -> Result<()> {
        let (Cast::Chandler, [chandler]) = (self.cast, replicas) else { return Ok(()) };
        bed.register_api(chandler.secure_port).await?;
        self.promise("a possible leak to be counted and shown", async || {
            let counted = chandler.metrics().await?.sum("chandler_possible_leaks_total", &[]);
            ensure!(counted >= volumes.len() as f64, "the counter is {counted}");
            let rows = bed.rows("volumeoperations").await?;
            for volume in volumes {
                let is_shown = rows.iter().any(|row| {
                    row["spec"]["type"] == "Cleanup"
                        && row["spec"]["volumeName"] == *volume
                        && row["status"]["reason"] == "PossibleLeak"
                        && row["status"]["nextRetryTime"].is_string()
                });
                ensure!(is_shown, "the rows are {}", json!(rows));
            }
            Ok(())
        })
        .await;
        Ok(())
    }

    /// Ends the history. The cast must still be running, since it may have cleaning up to do.
    pub async fn outcome(&self) -> Result<Outcome> {
        self.outcome_across(&[self.bed]).await
    }

    /// The same where several clusters share the backend.
    pub async fn outcome_across(&self, beds: &[&Bed]) -> Result<Outcome> {
        let mut outcome = self.outcome.take();
        let deadline = Instant::now() + AFTERMATH;
        loop {
            outcome.leaked = volumes_without_pv(&self.driver, beds).await?;
            outcome.leaked.extend(publications_without_attachment(&self.driver, self).await?);
            if outcome.leaked.is_empty() || Instant::now() > deadline {
                break;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let left = self.driver.volumes().await?;
        for written in self.written.take() {
            if !left.iter().any(|volume| volume.serial == written.serial) {
                outcome.lost.push(format!("{} was deleted with its data", written.name));
            }
        }
        Ok(outcome)
    }
}

/// Describes each volume of the backend that no PV in these beds has as its handle.
pub async fn volumes_without_pv(driver: &Driver, beds: &[&Bed]) -> Result<Vec<String>> {
    let mut volumes = driver.volumes().await?;
    for bed in beds {
        for pv in bed.list(VOLUME).await? {
            volumes.retain(|volume| volume.id != pv.text("/spec/csi/volumeHandle"));
        }
    }
    Ok(volumes.iter().map(|volume| format!("{} has no PV", volume.name)).collect())
}

/// Describes each attachment in the backend that no VolumeAttachment accounts for.
pub async fn publications_without_attachment(driver: &Driver, bed: &Bed) -> Result<Vec<String>> {
    let (volumes, attachments) = (driver.volumes().await?, bed.list(ATTACHMENT).await?);
    let (pvs, mut strays) = (bed.list(VOLUME).await?, Vec::new());
    for volume in &volumes {
        // A driver may give a new PV a volume that it made for an earlier one.
        let own = pvs.iter().filter(|pv| pv.text("/spec/csi/volumeHandle") == volume.id);
        let names: Vec<_> = own.map(Object::name).chain([volume.name.as_str()]).collect();
        for node in &volume.nodes {
            let is_known = attachments.iter().any(|attachment| {
                names.contains(&attachment.text("/spec/source/persistentVolumeName"))
                    && attachment.annotation("csi.alpha.kubernetes.io/node-id") == Some(node)
            });
            if !is_known {
                strays.push(format!("{} is left attached to {node}", volume.name));
            }
        }
    }
    Ok(strays)
}
