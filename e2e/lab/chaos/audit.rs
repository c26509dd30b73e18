//! Checks the invariants from outside, during the run and after it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;

use chandler_e2e::driver::Call;
use chandler_e2e::pair::caller_of;
use chandler_e2e::prelude::*;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Run;

const INTERVAL: Duration = Duration::from_millis(500);
const SETTLING_TIME: Duration = Duration::from_mins(3);

/// One holder's time with a Lease.
struct Tenure {
    holder: String,
    since: SystemTime,
}

#[derive(Default)]
pub struct Audit {
    /// The handles of the volumes that are bound or retained.
    protected: Mutex<BTreeSet<String>>,
    /// By Lease, and then by its count of transitions.
    tenures: Mutex<BTreeMap<String, BTreeMap<u64, Tenure>>>,
    violations: Mutex<BTreeSet<String>>,
    inspections: AtomicU32,
}

fn handle(volume: &Value) -> &str {
    volume.text("/spec/csi/volumeHandle")
}

impl Audit {
    pub fn protect(&self, volume: &Value) {
        self.protected.lock().insert(handle(volume).to_owned());
    }

    pub fn release(&self, volume: &Value) {
        self.protected.lock().remove(handle(volume));
    }

    pub fn violated(&self, what: String) {
        if self.violations.lock().insert(what.clone()) {
            eprintln!("{:.3} violation: {what}", Timestamp::now());
        }
    }

    pub async fn keep_watch(&self, run: &Run<'_>) -> Infallible {
        loop {
            // An inspection fails while kube-apiserver is away. The report says how many ended.
            if self.note_holders(run.bed).await.is_ok() && self.inspect(run).await.is_ok() {
                self.inspections.fetch_add(1, Ordering::Relaxed);
            }
            sleep(INTERVAL).await;
        }
    }

    async fn note_holders(&self, bed: &Bed) -> Result<()> {
        for lease in bed.list(LEASE).await? {
            let holder = lease.text("/spec/holderIdentity").to_owned();
            if !holder.is_empty() {
                let since = lease.text("/spec/acquireTime").parse::<Timestamp>()?.into();
                let number = lease["spec"]["leaseTransitions"].as_u64().unwrap_or_default();
                let mut tenures = self.tenures.lock();
                let tenures = tenures.entry(lease.name().to_owned()).or_default();
                tenures.insert(number, Tenure { holder, since });
            }
        }
        Ok(())
    }

    /// The backend is read before and after the cluster, and only what is in both is judged. The
    /// journal is read before the PVs, since an entry ends only after its PV exists.
    async fn inspect(&self, run: &Run<'_>) -> Result<()> {
        let (bed, driver) = (run.bed, &run.pair.driver);
        let protected = self.protected.lock().clone();
        let before = driver.volumes().await?;
        let journaled = bed.journaled().await?;
        let (pvs, attachments) = (bed.list(VOLUME).await?, bed.list(ATTACHMENT).await?);
        let after = driver.volumes().await?;
        let still_protected = self.protected.lock().clone();

        for id in protected.intersection(&still_protected) {
            if !after.iter().any(|volume| volume.id == *id) {
                self.violated(format!("{id} was deleted while bound or retained"));
            }
        }
        for volume in &after {
            let Some(earlier) = before.iter().find(|other| other.id == volume.id) else { continue };
            if !journaled.contains(&volume.name)
                && !pvs.iter().any(|pv| handle(pv) == volume.id)
                && !still_protected.contains(&volume.id)
            {
                self.violated(format!("{} has no PV and no journal entry", volume.name));
            }
            for node in volume.nodes.intersection(&earlier.nodes) {
                if !attachments.iter().any(|attachment| {
                    attachment.text("/spec/source/persistentVolumeName") == volume.name
                        && attachment.text("/spec/nodeName") == node
                }) {
                    self.violated(format!("{} is on {node} with no attachment", volume.name));
                }
            }
        }
        Ok(())
    }

    /// Waits until only the retained volumes are left.
    pub async fn settle(&self, run: &Run<'_>) {
        let at_rest = async || {
            for kind in [CLAIM, ATTACHMENT, VOLUME] {
                let left = run.bed.list(kind).await?;
                // Whether anyone asked for the deletion tells who is at fault.
                let describe = |object: &Value| match object.text("/metadata/deletionTimestamp") {
                    "" => format!("{}, which nobody has deleted", object.name()),
                    time => format!("{}, deleted at {time}", object.name()),
                };
                let names = Vec::from_iter(left.iter().map(describe));
                ensure!(names.is_empty(), "{} are left: {names:?}", kind.plural);
            }
            let journaled = run.bed.journaled().await?;
            ensure!(journaled.is_empty(), "journal entries are left: {journaled:?}");
            let volumes = run.pair.driver.volumes().await?;
            let ids = BTreeSet::from_iter(volumes.into_iter().map(|volume| volume.id));
            let odd = Vec::from_iter(ids.symmetric_difference(&self.protected.lock()).cloned());
            ensure!(odd.is_empty(), "leaked or lost: {odd:?}");
            Ok(())
        };
        if let Err(error) = eventually_within(SETTLING_TIME, "everything to settle", at_rest).await
        {
            self.violated(format!("{error:#}"));
        }
    }

    /// Checks each call against the Lease's history, and gives the verdict.
    pub fn conclude(&self, bed: &Bed, calls: &[Call]) -> Result<()> {
        let (mut checked, mut unknown) = (0, 0);
        for call in calls {
            let Some(sidecar) = caller_of(call) else { continue };
            let Some(holder) = self.holder_at(&bed.lease_name(sidecar), call.started) else {
                unknown += 1;
                continue;
            };
            checked += 1;
            if holder != call.endpoint {
                let Call { endpoint, method, volume, .. } = call;
                self.violated(format!("{endpoint} called {method:?} on {volume} under {holder}"));
            }
        }
        let inspections = self.inspections.load(Ordering::Relaxed);
        println!("Audit: {inspections} inspections; {checked} calls checked against the Lease");
        println!("Calls made under a holder that the audit missed: {unknown}");
        let violations = self.violations.lock();
        println!("Violations: {}", violations.len());
        ensure!(inspections > 0 && checked > unknown, "the audit saw too little to judge");
        ensure!(violations.is_empty(), "{}", Vec::from_iter(violations.clone()).join("\n"));
        Ok(())
    }

    /// `None` if a tenure that was too short to be seen may cover that time.
    fn holder_at(&self, lease: &str, time: SystemTime) -> Option<String> {
        let tenures = self.tenures.lock();
        let tenures = tenures.get(lease)?;
        let (number, tenure) = tenures.iter().rfind(|(_, tenure)| tenure.since <= time)?;
        let next = tenures.range(number + 1..).next();
        next.is_none_or(|(next, _)| *next == number + 1).then(|| tenure.holder.clone())
    }
}
