//! Deletes a volume that was made for an entry and will never get a PV.

use std::time::Duration;

use chandler_crds::Reason;
use chandler_csi::DeleteVolumeRequest;
use smol_str::SmolStr;
use tracing::info;

use crate::cache::Volume;
use crate::clients::cluster::ObjectKey;
use crate::engine::Job;
use crate::model::journal::{Entry, EntryId, Urgency};
use crate::model::queue::{Failure, Outcome};
use crate::parts::provisioner::journal;

pub(super) async fn discard(
    job: &Job,
    id: &EntryId,
    entry: &Entry,
    handle: &SmolStr,
    timeout: Duration,
) -> Outcome {
    // A PV that arrived after the deletion would bind the claim to a volume that is gone.
    if entry.discard.is_none()
        && let Some(left) = job.with(|state| state.provisioner.journal.late_pv(&id.volume))
    {
        return Err(Failure::new(Reason::AwaitingTakeover, journal::LATE_PV).retry_after(left));
    }
    // Durable first: a successor must not write a PV in the middle of this deletion.
    job.with(|state| {
        state.provisioner.journal.edit(id, |entry| entry.discard = Some(handle.clone()))
    });
    journal::sync(job, id).await?;
    let secrets = job.secret_or_none("provisioner", entry.secret()).await?;
    let namesake = job.fetch::<Volume>(&ObjectKey::cluster(&entry.volume_name)).await?;
    let has_pv = namesake.and_then(|volume| volume.csi).is_some_and(|csi| csi.handle == *handle)
        || job.with(|state| state.cache.indexes.volumes_by_handle.get(handle).next().is_some());
    if !has_pv {
        let request = DeleteVolumeRequest { volume_id: handle.to_string(), secrets };
        job.call_with_timeout(timeout, |driver, timeout| driver.delete_volume(request, timeout))
            .await?;
        info!(volume = %entry.volume_name, "discarded a volume that no claim can use");
    }
    job.with(|state| state.provisioner.journal.release_handle(handle, &id.volume));
    journal::close(job, id, Urgency::Now);
    journal::sync(job, id).await
}
