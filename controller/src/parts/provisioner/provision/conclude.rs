//! Gathers the facts about a volume that the driver has returned, and carries out its fate.

use std::sync::Arc;

use chandler_crds::Reason;
use k8s_openapi::jiff::Timestamp;
use smol_str::SmolStr;
use tokio::time::Instant;
use tracing::{info, warn};

use super::create::Attempt;
use super::fate::{self, Facts, Fate, HandleUse, History, Pv, Suspicion};
use super::volume::{self, Fault};
use super::{Standing, trial};
use crate::cache::topology::Segment;
use crate::cache::{ReclaimPolicy, Record, Volume, VolumePhase, names_claim};
use crate::clients::cluster::{ErrorKind, ObjectId, ObjectKey};
use crate::engine::State;
use crate::engine::events::EventReason;
use crate::model::journal::{Entry, Origin, Progress, TRUSTED_AGE, Urgency};
use crate::model::queue::{Failure, Key, Outcome};
use crate::parts::provisioner::journal;

/// Why a volume whose claim is gone may hold data, if it may.
pub(super) fn suspicion(
    origin: Origin,
    opened: Timestamp,
    foreign_holder_until: Option<Timestamp>,
    has_namesake: bool,
) -> Option<Suspicion> {
    if foreign_holder_until.is_some_and(|until| until >= opened) {
        Some(Suspicion::GoSidecar)
    } else if crate::base::clock::time_left(opened, TRUSTED_AGE).is_none() {
        Some(Suspicion::Age)
    } else if !origin.is_here() {
        Some(Suspicion::UnknownOrigin)
    } else if has_namesake && origin.is_inherited() {
        Some(Suspicion::Namesake)
    } else {
        None
    }
}

/// How a write of the PV ended.
enum PvWrite {
    Done,
    /// It did not happen, and this is now known.
    Failed(Pv, Failure),
}

impl Attempt<'_> {
    pub(super) async fn conclude(
        &self,
        volume: Arc<chandler_csi::Volume>,
        standing: Standing,
        mut pv: Pv,
    ) -> Outcome {
        let (job, entry) = (self.job, &self.entry);
        let handle = SmolStr::from(&volume.volume_id);
        if pv == Pv::Unwritten && self.reopen_given_up(|old| old.discard.as_ref() == Some(&handle))
        {
            return Err(Failure::new(
                Reason::DriverError,
                "the volume is one whose deletion has to be finished first",
            ));
        }
        let cached_handle = volume::cached_handle(job.settings(), entry, &volume);
        let fault = Fault::of(job.settings(), entry, &volume);
        let mut failure =
            fault.map(|fault| Failure::new(Reason::BadDriverReply, fault.describe(entry, &volume)));
        // A second round follows a PV that could not be written, and never writes one.
        loop {
            let (fate, rival) = job.with(|state| {
                let (use_of_handle, rival) = use_of_handle(state, entry, [&handle, &cached_handle]);
                let fate = fate::decide(self.facts(state, &volume, standing, use_of_handle, pv));
                // Under the same lock, as replies for several claims can arrive together.
                if matches!(fate, Fate::Write | Fate::Retain(_) | Fate::Discard | Fate::Await) {
                    let timeout = state.settings.config.provisioner.common.timeout;
                    state.provisioner.journal.reserve_handle(
                        &cached_handle,
                        &entry.volume_name,
                        timeout,
                    );
                }
                trial::note_fate(state, &entry.claim.uid, fate);
                (fate, rival.unwrap_or_default())
            });
            let kept_because = match fate {
                Fate::Write => None,
                Fate::Retain(suspicion) => Some(suspicion.as_str()),
                Fate::Discard => {
                    let is_urgent = standing == Standing::Rescheduled && !self.has_volume;
                    return match (self.discard(&handle, is_urgent).await, fault.and(failure)) {
                        (Err(failure), Some(fault)) if !failure.is_stale() => {
                            Err(failure.and(&fault.problem.message))
                        }
                        (Ok(()), Some(fault)) => Err(fault),
                        (outcome, _) => outcome,
                    };
                }
                // The next plan waits for the trial, or finds it over.
                Fate::Await => return Err(Failure::stale()),
                Fate::Keep => return Err(self.keep(&volume, pv, failure)),
                Fate::Disown => {
                    self.close_now().await?;
                    let message =
                        format!("the reply's volume_id is that of PersistentVolume {rival}");
                    return Err(Failure::new(Reason::BadDriverReply, message));
                }
                Fate::GiveUp => {
                    let why = "the claim's PersistentVolume has another volume";
                    job.with(|state| journal::give_up(state, self.id, why));
                    return Ok(());
                }
            };
            match self.write_pv(&volume, pv, kept_because).await? {
                PvWrite::Done => {
                    journal::close(job, self.id, Urgency::Soon);
                    self.announce(&volume, standing, kept_because);
                    return Ok(());
                }
                PvWrite::Failed(known, why) => (pv, failure) = (known, Some(why)),
            }
        }
    }

    fn facts(
        &self,
        state: &State,
        volume: &chandler_csi::Volume,
        standing: Standing,
        handle: HandleUse,
        pv: Pv,
    ) -> Facts {
        let entry = &self.entry;
        let history = match self.origin {
            Origin::ThisTerm { claim_created }
                if state.provisioner.has_watched_since(claim_created) =>
            {
                History::Whole
            }
            Origin::ThisTerm { .. } => History::OwnEntry,
            Origin::EarlierTerm | Origin::Unknown | Origin::OtherCluster => History::Inherited,
        };
        let has_namesake = names_claim(&entry.request.parameters)
            && state
                .cache
                .claims
                .get(&entry.claim.key)
                .is_some_and(|claim| claim.meta.id != entry.claim);
        let suspicion = suspicion(
            self.origin,
            entry.opened.0,
            self.job.term.foreign_holder_until,
            has_namesake,
        );
        // No claim ever had a stand-in's name.
        let trial = state.provisioner.trial(&entry.claim.uid);
        let is_named_after_claim = names_claim(&entry.request.parameters)
            && volume.volume_id.contains(entry.claim.key.name.as_str())
            && !trial.is_some_and(|trial| trial.is_stand_in(&entry.claim.uid));
        Facts {
            standing,
            policy: entry.volume.reclaim_policy,
            history,
            handle,
            is_named_after_claim,
            fault: Fault::of(&state.settings, entry, volume),
            is_in_reach: is_in_reach(state, entry, volume) == Some(true),
            pv,
            suspicion,
            trial: trial::standing(state, &entry.claim.uid),
        }
    }

    fn keep(&self, volume: &chandler_csi::Volume, pv: Pv, failure: Option<Failure>) -> Failure {
        let failure = failure.unwrap_or_else(Failure::stale);
        if pv == Pv::MayExist || failure.problem.reason != Reason::BadDriverReply {
            return failure;
        }
        // The driver is asked again, as its reply may have been mended by then.
        self.set_progress(Progress::Uncertain { exhausted: 0 });
        let handle = volume::cached_handle(self.job.settings(), &self.entry, volume);
        self.job.with(|state| {
            state.provisioner.journal.release_handle(&handle, &self.entry.volume_name)
        });
        failure.and("the volume is kept, since it may hold data")
    }

    async fn write_pv(
        &self,
        volume: &Arc<chandler_csi::Volume>,
        before: Pv,
        kept_because: Option<&str>,
    ) -> Result<PvWrite, Failure> {
        let (job, entry) = (self.job, &self.entry);
        self.set_progress(Progress::Made { volume: volume.clone(), may_have_pv: true });
        let object = volume::object(job.settings(), entry, volume, kept_because);
        let Err(error) = job.create::<Volume>(&object).await else { return Ok(PvWrite::Done) };
        match error.kind {
            ErrorKind::AlreadyExists => {
                let existing = job.fetch::<Volume>(&ObjectKey::cluster(&entry.volume_name)).await?;
                let existing = existing.ok_or_else(Failure::stale)?;
                let is_local = existing.is_wanted(job.settings());
                if is_local {
                    job.expect_arrival::<Volume>(&existing.meta);
                }
                if existing.has_handle(&volume::cached_handle(job.settings(), entry, volume)) {
                    return Ok(PvWrite::Done);
                }
                let pv = if is_local { Pv::OtherHandle } else { Pv::OnAnotherNode };
                Ok(PvWrite::Failed(pv, error.into()))
            }
            ErrorKind::Unknown => {
                job.with(|state| {
                    state.provisioner.journal.expect_late_pvs([entry.volume_name.clone()])
                });
                Err(volume::refusal(error))
            }
            _ if before == Pv::MayExist => Err(volume::refusal(error)),
            _ => {
                self.set_progress(Progress::Made { volume: volume.clone(), may_have_pv: false });
                Ok(PvWrite::Failed(Pv::Refused, volume::refusal(error)))
            }
        }
    }

    fn announce(
        &self,
        volume: &chandler_csi::Volume,
        standing: Standing,
        kept_because: Option<&str>,
    ) {
        let (entry, events) = (&self.entry, &self.job.context.events);
        let name = &entry.volume_name;
        match kept_because {
            Some(why) => warn!(volume = %name, "recovered a volume with policy Retain: {why}"),
            None => info!(volume = %name, "provisioned"),
        }
        if standing == Standing::Gone {
            return;
        }
        let story = self.job.with(|state| story(state, &entry.claim)).unwrap_or_default();
        events.write(
            EventReason::ProvisioningSucceeded
                .on_claim(&entry.claim, format!("Provisioned volume {name}{story}")),
        );
        if let Some(message) = self.job.with(|state| out_of_reach(state, entry, volume)) {
            warn!(volume = %name, "{message}");
            events.write(EventReason::VolumeUnreachable.on_claim(&entry.claim, message));
        }
    }
}

/// The end of the sentence that announces a volume, if its claim failed or waited long.
fn story(state: &State, claim: &ObjectId) -> Option<String> {
    let item = state.queue.get(&Key::Provision(claim.clone()))?;
    let created = state.cache.claims.get(&claim.key)?.meta.created();
    let unseen = item.created.duration_since(created).try_into().unwrap_or_default();
    Some(format!(" {}", item.timeline.story(unseen, Instant::now())?))
}

/// Who else has a volume, by either of its handles, with the name of one such PV.
fn use_of_handle(
    state: &State,
    entry: &Entry,
    handles: [&SmolStr; 2],
) -> (HandleUse, Option<SmolStr>) {
    let is_other = |name: &&SmolStr| **name != entry.volume_name;
    let mut owners =
        handles.iter().filter_map(|handle| state.provisioner.journal.handle_owner(handle));
    if let Some(name) = owners.find(is_other) {
        return (HandleUse::Taken, Some(name.clone()));
    }
    let mut found = (HandleUse::Free, None);
    let pvs = handles.iter().flat_map(|handle| state.cache.indexes.volumes_with_handle(handle));
    for pv in pvs.filter(|pv| is_other(&pv.meta.name())) {
        // The binder may not have released the PV of an earlier claim of this name yet.
        let is_left = pv.phase == VolumePhase::Released
            || pv
                .claim
                .as_ref()
                .is_some_and(|claim| claim.key == entry.claim.key && *claim != entry.claim);
        if !is_left || pv.policy != ReclaimPolicy::Retain {
            return (HandleUse::Taken, Some(pv.meta.name().clone()));
        }
        found = (HandleUse::Retained, Some(pv.meta.name().clone()));
    }
    found
}

/// Whether the claim's selected node can reach the volume; `None` if the node is not known.
fn is_in_reach(state: &State, entry: &Entry, volume: &chandler_csi::Volume) -> Option<bool> {
    if volume.accessible_topology.is_empty() {
        return Some(true);
    }
    let node = state.cache.claims.get(&entry.claim.key)?.selected_node.as_ref()?;
    let labels = &state.cache.nodes.named(node)?.labels;
    Some(places(volume).any(|place| place.is_subset_of(labels)))
}

fn places(volume: &chandler_csi::Volume) -> impl Iterator<Item = Segment> {
    volume.accessible_topology.iter().map(|place| place.segments.iter().collect())
}

/// A warning if it cannot.
fn out_of_reach(state: &State, entry: &Entry, volume: &chandler_csi::Volume) -> Option<String> {
    if is_in_reach(state, entry, volume)? {
        return None;
    }
    let node = state.cache.claims.get(&entry.claim.key)?.selected_node.as_ref()?;
    let message = format!(
        "Volume {} was made in {}, and cannot be reached from node {node}, which was selected for it. \
         If the pod cannot run there either, delete the claim and create it again",
        entry.volume_name,
        places(volume).next()?
    );
    Some(chandler_crds::text::sanitize(&message, 900))
}
