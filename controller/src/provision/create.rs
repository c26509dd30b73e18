//! Takes an open journal entry to its end: a PV, a certain refusal, or a discarded volume.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tonic::Code;
use tracing::{info, warn};

use super::discard::discard;
use super::hand_back::hand_back;
use super::volume;
use crate::cache::{Claim, ReclaimPolicy, Record, Volume};
use crate::cluster::{ObjectKey, Refusal};
use crate::driver::DriverError;
use crate::engine::{Job, Outcome};
use crate::events::EventReason;
use crate::journal::{self, Entry, EntryId, Progress, Slot, Urgency};
use crate::queue::Failure;

/// A call that takes longer than this, or fails, gets a `Provisioning` event.
const SLOW_CALL: Duration = Duration::from_millis(500);
/// An invalid request is not sent again for this long, unless its class is replaced.
const INVALID_PAUSE: Duration = Duration::from_mins(5);
/// A driver must find an existing volume before it looks for room, so ResourceExhausted says that
/// there is none. But it is also how a driver throttles, so it has to be said this often in a row.
const EXHAUSTED_PROOF: u8 = 3;
const EXHAUSTED_PAUSE: Duration = Duration::from_secs(2);
/// In this much time, a claim can have been served and used without us.
const TRUSTED_AGE: SignedDuration = SignedDuration::from_hours(1);

/// How an entry's claim stands to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It still waits for this very volume.
    Waiting,
    /// It is unbound, but its selected node has changed.
    Rescheduled,
    /// It is deleted, or bound.
    Gone,
}

impl Standing {
    pub fn of(claim: Option<&Claim>, entry: &Entry) -> Self {
        match claim.filter(|claim| claim.meta.id == entry.claim && claim.volume.is_none()) {
            Some(claim) if claim.selected_node == entry.selected_node => Self::Waiting,
            Some(_) => Self::Rescheduled,
            None => Self::Gone,
        }
    }

    fn cached(job: &Job, entry: &Entry) -> Self {
        job.with(|state| {
            Self::of(state.cache.claims.get(&entry.claim.key).map(AsRef::as_ref), entry)
        })
    }

    async fn live(job: &Job, entry: &Entry) -> Result<Self, Failure> {
        Ok(Self::of(job.fetch::<Claim>(&entry.claim.key).await?.as_ref(), entry))
    }
}

/// What a failed call says about an entry.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// No volume was made.
    Refused,
    StillOpen(Progress),
}

pub(super) fn judge(before: &Progress, error: &DriverError) -> Verdict {
    let exhausted = match before {
        _ if error.is_uncertain() => 0,
        Progress::Unsent => return Verdict::Refused,
        Progress::Uncertain { exhausted } if error.code == Code::ResourceExhausted => exhausted + 1,
        // Drivers check the request and its source first, so these say nothing about the volume.
        _ => 0,
    };
    if exhausted >= EXHAUSTED_PROOF {
        Verdict::Refused
    } else {
        Verdict::StillOpen(Progress::Uncertain { exhausted })
    }
}

/// Why a volume whose claim is gone may hold data, if it may.
pub(super) fn suspicion(
    opened: Timestamp,
    now: Timestamp,
    foreign_holder_until: Option<Timestamp>,
) -> Option<&'static str> {
    if foreign_holder_until.is_some_and(|until| until >= opened) {
        Some("a Go sidecar held the Lease after the volume was requested")
    } else if now.duration_since(opened) > TRUSTED_AGE {
        Some("the volume was requested more than an hour before it was recovered")
    } else {
        None
    }
}

/// One attempt at one entry.
struct Attempt<'a> {
    job: &'a Job,
    id: &'a EntryId,
    entry: Arc<Entry>,
    inherited: bool,
}

pub(super) async fn first_attempt(
    job: &Job,
    id: &EntryId,
    secrets: BTreeMap<String, String>,
) -> Outcome {
    let (attempt, progress) = Attempt::new(job, id)?;
    let volume = attempt.call(&progress, secrets).await?;
    let standing = match Standing::cached(job, &attempt.entry) {
        Standing::Waiting => Standing::Waiting,
        _ => Standing::live(job, &attempt.entry).await?,
    };
    attempt.conclude(volume, standing, false).await
}

pub(super) async fn resume(job: &Job, id: &EntryId) -> Outcome {
    let (attempt, progress) = Attempt::new(job, id)?;
    attempt.resume(progress).await.map_err(|failure| {
        let is_open =
            job.with(|state| state.journal.open_entry_of(&attempt.entry.claim.uid).is_some());
        if !is_open || failure.is_stale() || Standing::cached(job, &attempt.entry) != Standing::Gone
        {
            return failure;
        }
        failure.and(&format!(
            "to give up, see to the backend's volume yourself and run: {}",
            journal::how_to_abandon(job.settings(), id)
        ))
    })
}

impl<'a> Attempt<'a> {
    fn new(job: &'a Job, id: &'a EntryId) -> Result<(Self, Progress), Failure> {
        let Slot { entry, progress, inherited, .. } =
            job.with(|state| state.journal.get(id).cloned()).ok_or_else(Failure::stale)?;
        Ok((Self { job, id, entry, inherited }, progress))
    }

    fn set_progress(&self, progress: Progress) {
        self.job.with(|state| state.journal.set_progress(self.id, progress));
    }

    fn suspicion(&self) -> Option<&'static str> {
        suspicion(self.entry.opened.0, crate::clock::now(), self.job.term.foreign_holder_until)
    }

    async fn resume(&self, progress: Progress) -> Outcome {
        let (job, entry) = (self.job, &self.entry);
        if let Some(handle) = &entry.discard {
            if self.suspicion().is_none() || Standing::live(job, entry).await? != Standing::Gone {
                return discard(job, self.id, entry, handle).await;
            }
            job.with(|state| state.journal.set_discard(self.id, None));
        }
        let (volume, may_have_pv) = match progress {
            Progress::Made { volume, may_have_pv } => (volume, may_have_pv),
            _ if self.has_its_pv().await? => return Ok(()),
            Progress::Unsent if Standing::live(job, entry).await? != Standing::Waiting => {
                return self.close_now().await;
            }
            _ => (
                self.call(&progress, job.secret("provisioner", entry.secret()).await?).await?,
                false,
            ),
        };
        self.conclude(volume, Standing::live(job, entry).await?, may_have_pv).await
    }

    /// Closes the entry if its PV exists. In per-node mode, another node's PV of that name is not it.
    async fn has_its_pv(&self) -> Result<bool, Failure> {
        let volume = self.job.fetch::<Volume>(&ObjectKey::cluster(&self.id.volume)).await?;
        let Some(volume) = volume.filter(|volume| volume.is_wanted(self.job.settings())) else {
            return Ok(false);
        };
        self.job.expect_arrival::<Volume>(&volume.meta);
        journal::close(self.job, self.id, Urgency::Soon);
        Ok(true)
    }

    async fn close_now(&self) -> Outcome {
        journal::close(self.job, self.id, Urgency::Now);
        journal::sync(self.job, self.id).await
    }

    /// Sends the request, once it is durable.
    async fn call(
        &self,
        before: &Progress,
        secrets: BTreeMap<String, String>,
    ) -> Result<Arc<chandler_csi::Volume>, Failure> {
        let (job, entry) = (self.job, &self.entry);
        journal::sync(job, self.id).await?;
        // Set beforehand, so that it also holds if this attempt is cut short.
        self.set_progress(Progress::Uncertain { exhausted: 0 });
        let announce = || {
            if Standing::cached(job, entry) == Standing::Waiting {
                let message = format!("Asking the driver for volume {}", entry.volume_name);
                job.context.events.write(EventReason::Provisioning.on_claim(&entry.claim, message));
            }
        };
        let mut call =
            pin!(job.call(|driver, timeout| driver.create_volume(entry.to_csi(secrets), timeout)));
        let result = match tokio::time::timeout(SLOW_CALL, &mut call).await {
            Ok(result) => result.inspect_err(|_| announce()),
            Err(_) => {
                announce();
                call.await
            }
        };
        match result.map(|reply| reply.volume.filter(|volume| !volume.volume_id.is_empty())) {
            Ok(Some(volume)) => {
                let volume = Arc::new(volume);
                self.set_progress(Progress::Made { volume: volume.clone(), may_have_pv: false });
                Ok(volume)
            }
            Ok(None) => Err(Failure::new(
                Reason::BadDriverReply,
                "the reply to CreateVolume has no volume_id",
            )),
            Err(error) => Err(self.failed(before, error).await),
        }
    }

    async fn failed(&self, before: &Progress, error: DriverError) -> Failure {
        let (verdict, code, is_final) = (judge(before, &error), error.code, !error.is_uncertain());
        let failure = Failure::from(error);
        let failure = if code == Code::InvalidArgument {
            failure.retry_after(INVALID_PAUSE)
        } else {
            failure
        };
        if let Verdict::StillOpen(progress) = verdict {
            self.set_progress(progress);
            let failure = if code == Code::ResourceExhausted {
                failure.retry_after(EXHAUSTED_PAUSE)
            } else {
                failure
            };
            return if is_final {
                failure.and(
                    "an earlier attempt may have made the volume, so the same request is repeated",
                )
            } else {
                failure
            };
        }
        // If this fails the writer keeps trying, and no new request is made before it succeeds.
        let _ = self.close_now().await;
        match &self.entry.selected_node {
            Some(node)
                if code == Code::ResourceExhausted && self.job.settings().uses_topology() =>
            {
                hand_back(self.job, &self.entry.claim, node, failure).await
            }
            _ => failure,
        }
    }

    /// Gives a volume that the driver has made its PV, or discards it.
    async fn conclude(
        &self,
        volume: Arc<chandler_csi::Volume>,
        standing: Standing,
        may_have_pv: bool,
    ) -> Outcome {
        let (job, entry) = (self.job, &self.entry);
        let handle = volume.volume_id.as_str().into();
        let owner = job.with(|state| {
            let owners = state.cache.indexes.volumes_by_handle.get(&handle);
            owners.map(|pv| pv.meta.name()).find(|name| **name != entry.volume_name).cloned()
        });
        if let Some(owner) = owner {
            self.close_now().await?;
            return Err(Failure::new(
                Reason::BadDriverReply,
                format!("the reply's volume_id is that of PersistentVolume {owner}"),
            ));
        }
        // Only a volume that no claim can ever have been bound to is sure to be empty.
        let is_unused = !may_have_pv && (standing != Standing::Gone || !self.inherited);
        let fault = volume::fault(entry, &volume);
        if is_unused && (fault.is_some() || standing == Standing::Rescheduled) {
            discard(job, self.id, entry, &handle).await.map_err(|failure| match &fault {
                Some(fault) if !failure.is_stale() => failure.and(fault),
                _ => failure,
            })?;
            return fault.map_or(Ok(()), |fault| Err(Failure::new(Reason::BadDriverReply, fault)));
        }

        let kept_because = self.suspicion().filter(|_| standing == Standing::Gone);
        self.set_progress(Progress::Made { volume: volume.clone(), may_have_pv: true });
        match job
            .create::<Volume>(&volume::object(job.settings(), entry, &volume, kept_because))
            .await
        {
            Ok(()) => {}
            Err(error) if error.refusal == Refusal::AlreadyExists => {
                let existing = job
                    .fetch::<Volume>(&ObjectKey::cluster(&entry.volume_name))
                    .await?
                    .ok_or_else(Failure::stale)?;
                if existing.is_wanted(job.settings()) {
                    job.expect_arrival::<Volume>(&existing.meta);
                }
                if existing.csi.is_none_or(|csi| csi.handle != handle) {
                    return discard(job, self.id, entry, &handle).await;
                }
            }
            Err(error) if error.refusal == Refusal::Unknown => {
                job.with(|state| state.journal.expect_late_pvs([entry.volume_name.clone()]));
                return Err(error.into());
            }
            Err(error) => {
                self.set_progress(Progress::Made { volume, may_have_pv });
                if is_unused
                    && standing == Standing::Gone
                    && kept_because.is_none()
                    && entry.volume.reclaim_policy == ReclaimPolicy::Delete
                {
                    return discard(job, self.id, entry, &handle).await;
                }
                return Err(error.into());
            }
        }
        journal::close(job, self.id, Urgency::Soon);
        match kept_because {
            Some(why) => {
                warn!(volume = %entry.volume_name, "recovered a volume with policy Retain: {why}")
            }
            None => info!(volume = %entry.volume_name, "provisioned"),
        }
        if standing != Standing::Gone {
            let message = format!("Provisioned volume {}", entry.volume_name);
            job.context
                .events
                .write(EventReason::ProvisioningSucceeded.on_claim(&entry.claim, message));
        }
        Ok(())
    }
}
