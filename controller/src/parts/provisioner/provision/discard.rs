//! Deletes a volume that was made for an entry and will never get a PV.

use std::time::Duration;

use chandler_crds::Reason;
use chandler_csi::DeleteVolumeRequest;
use smol_str::SmolStr;
use tracing::info;

use super::create::Attempt;
use crate::cache::{Owner, Record, Volume};
use crate::clients::cluster::ObjectKey;
use crate::clients::driver::DriverError;
use crate::model::journal::{Progress, Urgency};
use crate::model::queue::{Failure, Outcome};
use crate::parts::provisioner::journal;

/// How long the call may take while the claim waits for it.
const URGENT_TIMEOUT: Duration = Duration::from_secs(20);

impl Attempt<'_> {
    pub(super) async fn discard(&self, handle: &SmolStr, is_urgent: bool) -> Outcome {
        let (job, id, entry) = (self.job, self.id, &self.entry);
        // A PV that arrived after the deletion would bind the claim to a volume that is gone.
        if entry.discard.is_none()
            && let Some(left) = job.with(|state| state.provisioner.journal.late_pv(&id.volume))
        {
            return Err(Failure::new(Reason::AwaitingTakeover, journal::LATE_PV).retry_after(left));
        }
        // Durable first: a successor must not write a PV in the middle of this deletion.
        job.with(|state| {
            state.provisioner.journal.edit(id, |entry| entry.discard = Some(handle.clone()));
            // No other claim may get this handle for as long as the deletion is unsettled.
            state.provisioner.journal.reserve_handle(handle, &id.volume, Duration::MAX);
        });
        journal::sync(job, id).await?;
        let secrets = job.secret_or_none("provisioner", entry.secret()).await?;
        let namesake = job.fetch::<Volume>(&ObjectKey::cluster(&entry.volume_name)).await?;
        // The handle of an in-tree PV need not resemble the reply's.
        let is_this_volume = |pv: Volume| {
            pv.has_handle(handle) || (pv.owner == Owner::InTree && pv.is_wanted(job.settings()))
        };
        let has_pv = namesake.is_some_and(is_this_volume)
            || job.with(|state| state.cache.indexes.volumes_with_handle(handle).next().is_some());
        if !has_pv {
            let request = DeleteVolumeRequest { volume_id: handle.to_string(), secrets };
            let mut timeout = job.settings().config.provisioner.common.timeout;
            if is_urgent {
                timeout = timeout.min(URGENT_TIMEOUT);
            }
            let call = job.call_with_timeout(timeout, async |driver, timeout| {
                driver.migrated(entry.volume.in_tree).delete_volume(request, timeout).await
            });
            call.await.inspect_err(|error| self.deletion_failed(handle, error))?;
            info!(volume = %entry.volume_name, "discarded a volume that no claim can use");
        }
        job.with(|state| state.provisioner.journal.release_handle(handle, &id.volume));
        if job.with(|state| state.provisioner.trial(&entry.claim.uid).is_some()) {
            // Its room is free again, and must not count against the pod's next admission.
            self.set_progress(Progress::Unsent);
        }
        journal::close(job, id, Urgency::Now);
        journal::sync(job, id).await
    }

    /// Once no deletion can be running, the discard ends and the request is repeated.
    fn deletion_failed(&self, handle: &SmolStr, error: &DriverError) {
        let timeout = self.job.settings().config.provisioner.common.timeout;
        self.job.with(|state| {
            let journal = &mut state.provisioner.journal;
            if error.is_uncertain() {
                journal.expect_late_delete(self.id, timeout);
            } else if journal.late_delete(self.id).is_none() {
                journal.edit(self.id, |entry| entry.discard = None);
                journal.release_handle(handle, &self.id.volume);
                journal.set_progress(self.id, Progress::Uncertain { exhausted: 0 });
            }
        });
    }
}
