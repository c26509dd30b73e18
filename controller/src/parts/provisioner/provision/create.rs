//! Sends an open journal entry's request, and repeats it until it is settled or given up.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use tonic::Code;

use super::fate::Pv;
use super::give_up::{Difference, LAST_TRY, Wanted};
use super::hand_back::hand_back;
use super::request::{self, Prepared};
use super::{Draft, trial};
use crate::cache::{Claim, Record, Volume};
use crate::clients::cluster::ObjectKey;
use crate::clients::driver::DriverError;
use crate::engine::Job;
use crate::engine::events::EventReason;
use crate::model::capacity::placement::trials::NoRoom;
use crate::model::journal::{Entry, EntryId, Origin, Progress, TrackedEntry, Urgency};
use crate::model::queue::{Failure, Outcome};
use crate::parts::provisioner::{capacity, journal};

/// A call that takes longer than this, or fails, gets a `Provisioning` event.
const SLOW_CALL: Duration = Duration::from_millis(500);
/// An invalid request is not sent again for this long, unless its class is replaced.
const INVALID_PAUSE: Duration = Duration::from_mins(5);
/// A driver must find an existing volume before it looks for room, so ResourceExhausted says that
/// there is none. But it is also how a driver throttles, so it has to be said this often in a row.
const EXHAUSTED_PROOF: u8 = 3;
const EXHAUSTED_PAUSE: Duration = Duration::from_secs(2);
/// How long room stays promised to a request that gets no answer.
const PROMISE_LIMIT: Duration = Duration::from_mins(1);

/// What has become of an entry's claim.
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
pub(super) enum AfterFailure {
    /// No volume was made.
    Refused,
    StillOpen(Progress),
}

pub(super) fn judge(before: &Progress, error: &DriverError) -> AfterFailure {
    let exhausted = match before {
        _ if error.is_uncertain() => 0,
        Progress::Unsent => return AfterFailure::Refused,
        Progress::Uncertain { exhausted } if error.code == Code::ResourceExhausted => exhausted + 1,
        // Drivers check the request and its source first, so these say nothing about the volume.
        _ => 0,
    };
    if exhausted >= EXHAUSTED_PROOF {
        AfterFailure::Refused
    } else {
        AfterFailure::StillOpen(Progress::Uncertain { exhausted })
    }
}

/// One attempt at one entry.
pub(super) struct Attempt<'a> {
    pub job: &'a Job,
    pub id: &'a EntryId,
    pub entry: Arc<Entry>,
    pub origin: Origin,
    pub has_volume: bool,
    /// For the repeat of the request.
    timeout: Duration,
}

/// Opens a claim's entry and makes its first attempt.
pub(super) async fn begin(job: &Job, draft: &Draft) -> Outcome {
    let Prepared { entry, secrets, no_release } = request::prepare(job, draft).await?;
    if job.with(|state| trial::needs_stand_in(state, &entry.claim.uid))? {
        // The claim is no nearer to its volume, so this does not count as a success.
        return trial::open_stand_in(job, entry).and(Err(Failure::stale()));
    }
    let same = job.with(|state| {
        let mut given_up = state.provisioner.journal.given_up_for(&entry.volume_name, &entry.claim);
        let (id, _) = given_up
            .find(|(_, old)| Difference::between(&old.entry, &entry) == Difference::None)?;
        let id = id.clone();
        drop(given_up);
        journal::reopen(state, &id);
        Some(id)
    });
    if same.is_some() {
        // The claim has come back to an earlier request, which the next plan resumes.
        return Ok(());
    }
    let id = journal::open(job, entry, draft.claim.meta.created())?;
    drop(no_release);
    let (attempt, progress) = Attempt::new(job, &id)?;
    let volume = attempt.call(&progress, secrets).await?;
    let standing = match Standing::cached(job, &attempt.entry) {
        Standing::Waiting => Standing::Waiting,
        _ => Standing::live(job, &attempt.entry).await?,
    };
    attempt.conclude(volume, standing, Pv::Unwritten).await
}

pub(super) async fn resume(job: &Job, id: &EntryId, wanted: Wanted) -> Outcome {
    let difference = compare(job, id, wanted).await?;
    let (mut attempt, progress) = Attempt::new(job, id)?;
    if difference.is_urgent() && !attempt.has_volume {
        attempt.timeout = attempt.timeout.min(LAST_TRY);
    }
    let Err(failure) = attempt.resume(progress, difference).await else { return Ok(()) };
    let entry = &attempt.entry;
    let is_open = job.with(|state| {
        state
            .provisioner
            .journal
            .open_entry_of(&entry.claim.uid)
            .is_some_and(|(open, _)| open == id)
    });
    if !is_open || failure.is_stale() {
        return Err(failure);
    }
    let age =
        crate::base::clock::now().duration_since(entry.opened.0).try_into().unwrap_or_default();
    // The PV is built from the old request, so a policy that refuses it may take the new one.
    let is_pv_refused = job.failures > 0
        && job.with(|state| {
            let progress = state.provisioner.journal.get(id).map(|tracked| &tracked.progress);
            matches!(progress, Some(Progress::Made { may_have_pv: false, .. }))
                && failure.problem.reason == Reason::ClusterError
        });
    if difference.gives_up(&failure, age, job.failures + 1)
        || (is_pv_refused && difference == Difference::Request)
    {
        job.with(|state| journal::give_up(state, id, &failure.problem.message));
        return Ok(());
    }
    let is_gone = Standing::cached(job, entry) == Standing::Gone;
    let is_final = failure.driver.as_ref().is_some_and(|error| !error.is_uncertain());
    if is_final || is_gone || age >= PROMISE_LIMIT {
        job.with(|state| capacity::end_promise(state, entry));
    }
    if !is_gone {
        return Err(failure);
    }
    Err(failure.and(&format!(
        "this is given up an hour after the first request, or when an administrator runs: {}",
        journal::how_to_abandon(job.settings(), id)
    )))
}

/// How the claim's present request differs from its entry's. What only the PV takes from the
/// class is brought up to date, above all the reclaim policy.
async fn compare(job: &Job, id: &EntryId, wanted: Wanted) -> Result<Difference, Failure> {
    let draft = match wanted {
        Wanted::Request(draft) => draft,
        Wanted::AnotherNode => {
            // A new leader's cache can be older than the entry.
            let (attempt, _) = Attempt::new(job, id)?;
            return match Standing::live(job, &attempt.entry).await? {
                Standing::Rescheduled => Ok(Difference::Request),
                Standing::Waiting | Standing::Gone => Err(Failure::stale()),
            };
        }
        Wanted::NodeIsGone => return Ok(Difference::Request),
        Wanted::AnotherNodeUnlessItRecovers => return Ok(Difference::Minor),
        Wanted::Unknown => return Ok(Difference::None),
        Wanted::Nothing => return Ok(Difference::ClaimIsGone),
    };
    let new = match request::prepare(job, &draft).await {
        Ok(prepared) => prepared.entry,
        // Without an answer from the cluster, an inherited request might be repeated wrongly.
        Err(failure) if failure.is_stale() || failure.problem.reason == Reason::ClusterError => {
            return Err(failure);
        }
        Err(_) => return Ok(Difference::None),
    };
    job.with(|state| {
        let old = &state.provisioner.journal.get(id).ok_or_else(Failure::stale)?.entry;
        let difference = Difference::between(old, &new);
        state.provisioner.journal.edit(id, |entry| entry.follow_class(new));
        Ok(difference)
    })
}

impl<'a> Attempt<'a> {
    fn new(job: &'a Job, id: &'a EntryId) -> Result<(Self, Progress), Failure> {
        let TrackedEntry { entry, progress, origin, has_volume, .. } = job
            .with(|state| state.provisioner.journal.get(id).cloned())
            .ok_or_else(Failure::stale)?;
        let timeout = job.settings().config.provisioner.common.timeout;
        Ok((Self { job, id, entry, origin, has_volume, timeout }, progress))
    }

    pub fn set_progress(&self, progress: Progress) {
        self.job.with(|state| state.provisioner.journal.set_progress(self.id, progress));
    }

    fn is_awaited_stand_in(&self) -> bool {
        self.job.with(|state| trial::awaits_stand_in(state, &self.entry.claim.uid))
    }

    async fn resume(&self, progress: Progress, difference: Difference) -> Outcome {
        let (job, entry) = (self.job, &self.entry);
        if let Some(handle) = &entry.discard {
            if !self.origin.is_inherited() {
                return self.discard(handle, difference.is_urgent() && !self.has_volume).await;
            }
            // After a restore of etcd, that handle may name a volume that has been used since.
            job.with(|state| state.provisioner.journal.edit(self.id, |entry| entry.discard = None));
        }
        let (volume, pv) = match progress {
            Progress::Made { volume, may_have_pv: true } => (volume, Pv::MayExist),
            Progress::Made { volume, may_have_pv: false } => (volume, Pv::Unwritten),
            _ if self.has_its_pv().await? => return Ok(()),
            Progress::Unsent
                if !self.is_awaited_stand_in()
                    && (difference.is_urgent()
                        || Standing::live(job, entry).await? != Standing::Waiting) =>
            {
                return self.close_now().await;
            }
            _ if difference.forbids_repeat(self.origin, self.has_volume) => {
                let why = "an earlier leader made it, and the claim asks for something else now";
                job.with(|state| journal::give_up(state, self.id, why));
                return Ok(());
            }
            _ => {
                let secrets = job.secret("provisioner", entry.secret()).await?;
                (self.call(&progress, secrets).await?, Pv::Unwritten)
            }
        };
        self.conclude(volume, Standing::live(job, entry).await?, pv).await
    }

    /// Ends this entry in favour of one of the claim's that was given up and has the volume.
    /// Returns whether there is one. If there are several, they take turns.
    pub fn reopen_given_up(&self, is_it: impl Fn(&Entry) -> bool) -> bool {
        let earlier = self.job.with(|state| {
            let given_up =
                state.provisioner.journal.given_up_for(&self.id.volume, &self.entry.claim);
            let matching = given_up.filter(|(_, tracked)| is_it(&tracked.entry));
            let first = matching
                .min_by_key(|(_, tracked)| tracked.entry.given_up.as_ref().map(|time| time.0));
            first.map(|(id, _)| id.clone())
        });
        let Some(earlier) = earlier else { return false };
        journal::close(self.job, self.id, Urgency::Now);
        self.job.with(|state| {
            journal::reopen(state, &earlier);
            state.provisioner.journal.set_has_volume(&earlier);
        });
        true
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

    pub async fn close_now(&self) -> Outcome {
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
        let mut call = pin!(job.call_with_timeout(self.timeout, async |driver, timeout| {
            driver
                .migrated(entry.volume.in_tree)
                .create_volume(entry.to_csi(secrets), timeout)
                .await
        }));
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
        if code == Code::AlreadyExists && !self.has_volume && self.reopen_given_up(|_| true) {
            return failure.and("an earlier request made the volume, and is settled first");
        }
        let failure = if code == Code::InvalidArgument {
            failure.retry_after(INVALID_PAUSE)
        } else {
            failure
        };
        if let AfterFailure::StillOpen(progress) = verdict {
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
        let next = self.job.with(|state| trial::note_refusal(state, &self.entry.claim.uid, code));
        // If this fails the writer keeps trying, and no new request is made before it succeeds.
        let _ = self.close_now().await;
        match &self.entry.selected_node {
            _ if next == NoRoom::AskAgain => failure.retry_after(EXHAUSTED_PAUSE),
            // Admission hands the pod back, once its other volumes are deleted.
            _ if next == NoRoom::Noted => {
                failure.because(Reason::NoCapacity).retry_after(Duration::ZERO)
            }
            Some(node)
                if code == Code::ResourceExhausted && self.job.settings().uses_topology() =>
            {
                hand_back(self.job, &self.entry.claim, node, failure, None).await
            }
            _ if code == Code::ResourceExhausted => {
                let (class, bytes) =
                    (&self.entry.volume.storage_class_name, self.entry.request.required_bytes);
                match self.job.with(|state| capacity::lack_of_room(state, class, bytes)) {
                    Some(figures) => failure.because(Reason::NoCapacity).and(&figures),
                    None => failure,
                }
            }
            _ => failure,
        }
    }
}
