//! Deletes a volume that was made for an entry and will never get a PV.

use std::time::Duration;

use chandler_crds::Reason;
use chandler_csi::DeleteVolumeRequest;
use smol_str::SmolStr;
use tracing::info;

use crate::cache::Volume;
use crate::cluster::ObjectKey;
use crate::config::Part;
use crate::engine::{Job, Outcome};
use crate::journal::{self, Entry, EntryId, Urgency};
use crate::queue::Failure;

pub(super) async fn discard(job: &Job, id: &EntryId, entry: &Entry, handle: &SmolStr) -> Outcome {
    if entry.discard.is_none() {
        // A PV that arrived after the deletion would bind the claim to a volume that is gone.
        journal::no_pv_in_flight(job, &entry.volume_name)?;
    }
    if job.with(|state| {
        state.journal.get(id).is_some_and(|slot| slot.inherited)
            && !state.may_undo(Part::Provisioner)
    }) {
        let failure = Failure::new(
            Reason::AwaitingTakeover,
            "the previous leader may still be calling the driver about the volume",
        );
        return Err(failure.retry_after(Duration::from_secs(1)));
    }
    // Durable first: a successor must finish this deletion, and not write a PV in the middle of it.
    job.with(|state| state.journal.set_discard(id, Some(handle.clone())));
    journal::sync(job, id).await?;
    let secrets = job.secret_or_none("provisioner", entry.secret()).await?;
    let namesake = job.fetch::<Volume>(&ObjectKey::cluster(&entry.volume_name)).await?;
    let has_pv = namesake.and_then(|volume| volume.csi).is_some_and(|csi| csi.handle == *handle)
        || job.with(|state| state.cache.indexes.volumes_by_handle.get(handle).next().is_some());
    if !has_pv {
        let request = DeleteVolumeRequest { volume_id: handle.to_string(), secrets };
        job.call(|driver, timeout| driver.delete_volume(request, timeout)).await?;
        info!(volume = %entry.volume_name, "discarded a volume that no claim can use");
    }
    journal::close(job, id, Urgency::Now);
    journal::sync(job, id).await
}
