//! What a trial means for the requests of its claims. Admission starts it, and `fate` decides
//! what becomes of each volume.

use chandler_crds::Reason;
use smol_str::format_smolstr;
use tokio::time::Instant;

use super::fate::{Fate, InTrial};
use crate::cache::{name_parameters, names_claim};
use crate::clients::cluster::{ObjectId, ObjectKey, Uid};
use crate::engine::{Halt, Job, State, View};
use crate::model::capacity::placement::trials::{Stage, Trial, Volumes};
use crate::model::journal::Entry;
use crate::model::queue::{Failure, Key};
use crate::parts::provisioner::capacity::with_trials;
use crate::parts::provisioner::journal;

/// Holds back the first request of a claim whose trial has no use for one.
pub(super) fn before_request(view: &View, claim: &Uid) -> Result<(), Halt> {
    match view.trial(claim) {
        Some(trial) if !takes_request(trial, claim) => Err(wait_for(trial)),
        _ => Ok(()),
    }
}

/// Holds back the PV of a volume that is made, until the rest of its trial's are.
pub(super) fn before_pv(view: &View, claim: &Uid) -> Result<(), Halt> {
    let trial = view.trial(claim).filter(|trial| trial.stage == Stage::Creating);
    match trial.filter(|trial| trial.member(claim).is_some_and(|member| member.is_made)) {
        Some(trial) => Err(wait_for(trial)),
        None => Ok(()),
    }
}

/// Larger volumes go first, since a small one could take the only disk that they fit on.
fn takes_request(trial: &Trial, claim: &Uid) -> bool {
    let Some(own) = trial.member(claim) else { return false };
    trial.stage == Stage::Creating
        && own.stand_in.is_none()
        && trial.members.iter().all(|other| other.is_made || other.bytes <= own.bytes)
}

fn wait_for(trial: &Trial) -> Halt {
    let doing = match trial.stage {
        Stage::Creating => "the driver is asked for all of them before any gets a PV",
        Stage::Failed => "the driver had no room for all of them, and those made are being deleted",
        Stage::Withdrawn => "one of them has left the node, and the volumes made are being deleted",
        Stage::Passed => "the driver had room for volumes of those sizes, which are being deleted",
    };
    let message = format!("{}; {doing}", trial.figures);
    Halt::blocked_for(trial.time_left().unwrap_or_default(), Reason::AwaitingTrial, message)
}

/// Whether a stand-in is to be requested in place of the claim's own volume.
pub(super) fn needs_stand_in(state: &State, claim: &Uid) -> Result<bool, Failure> {
    match state.provisioner.trial(claim) {
        Some(trial) if takes_request(trial, claim) => Ok(trial.volumes == Volumes::StandIns),
        Some(_) => Err(Failure::stale()),
        None => Ok(false),
    }
}

/// Opens an entry for an empty volume like that of `entry`, for a claim that does not exist.
/// So whatever becomes of the trial, the journal sees to it that the volume is deleted.
pub(super) fn open_stand_in(job: &Job, mut entry: Entry) -> Result<(), Failure> {
    let uid = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid();
    // Some drivers derive the volume from the claim's name, so that is new as well.
    let key = ObjectKey::new(entry.claim.key.namespace.clone(), format_smolstr!("trial-{uid}"));
    let stand_in = ObjectId { key, uid: Uid::Uuid(uid) };
    let claim = std::mem::replace(&mut entry.claim, stand_in.clone());
    entry.volume_name = job.settings().volume_name(&stand_in.uid);
    (entry.source, entry.request.content) = (None, None);
    if names_claim(&entry.request.parameters) {
        entry.request.parameters.extend(name_parameters(&stand_in.key, &entry.volume_name));
    }
    journal::open(job, entry, crate::base::clock::now())?;
    job.with(|state| {
        with_trials(state, |tracker| tracker.trials.add_stand_in(&claim.uid, stand_in.clone()));
        state.replan(&Key::Provision(stand_in));
    });
    Ok(())
}

/// Whether this is a stand-in whose volume its trial still waits for.
pub(super) fn awaits_stand_in(state: &State, claim: &Uid) -> bool {
    state.provisioner.trial(claim).is_some_and(|trial| {
        trial.stage == Stage::Creating
            && trial.member(claim).is_some_and(|own| own.claim.uid != *claim)
    })
}

/// What its trial wants of the volume of a claim or a stand-in.
pub(super) fn standing(state: &State, claim: &Uid) -> InTrial {
    match state.provisioner.trial(claim).map(|trial| trial.stage) {
        // A crash would leak a volume that waits with no stored entry.
        Some(Stage::Creating) if state.provisioner.journal.is_available() => InTrial::Undecided,
        Some(Stage::Failed | Stage::Withdrawn | Stage::Passed) => InTrial::Unwanted,
        Some(Stage::Creating) | None => InTrial::No,
    }
}

/// Tells the trial of a volume's fate. One that cannot wait for the others ends the trial.
pub(super) fn note_fate(state: &mut State, claim: &Uid, fate: Fate) {
    with_trials(state, |tracker| match fate {
        Fate::Await => tracker.trials.made(claim, Instant::now()),
        _ => tracker.trials.call_off(claim),
    });
}

/// Tells the trial that the driver has no room for a volume. Returns whether there is a trial.
pub(super) fn note_no_room(state: &mut State, claim: &Uid) -> bool {
    with_trials(state, |tracker| tracker.fail_trial(claim, Instant::now()));
    state.provisioner.trial(claim).is_some()
}
