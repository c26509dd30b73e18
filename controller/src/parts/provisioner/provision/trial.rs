//! What a trial means for the requests of its claims. Admission starts it, and `fate` decides
//! what becomes of each volume.

use chandler_crds::Reason;
use smol_str::format_smolstr;
use tokio::time::Instant;
use tonic::Code;

use super::fate::{Fate, InTrial};
use crate::cache::{name_parameters, names_claim};
use crate::clients::cluster::{ObjectId, ObjectKey, Uid};
use crate::engine::{Halt, Job, State, View};
use crate::model::capacity::placement::trials::{NoRoom, Stage, Trial};
use crate::model::journal::Entry;
use crate::model::queue::{Failure, Key};
use crate::parts::provisioner::capacity::with_trials;
use crate::parts::provisioner::journal;

/// Holds back the first request of a claim whose trial has no use for one.
pub(super) fn before_request(view: &View, claim: &Uid) -> Result<(), Halt> {
    match view.trial(claim) {
        Some(trial) if !trial.is_turn_of(claim) => Err(wait_for(trial)),
        _ => Ok(()),
    }
}

/// Holds back the PV of a volume that is made, until the rest of its trial's are.
pub(super) fn before_pv(view: &View, claim: &Uid) -> Result<(), Halt> {
    match view.trial(claim) {
        Some(trial) if trial.holds_back(claim) => Err(wait_for(trial)),
        _ => Ok(()),
    }
}

fn wait_for(trial: &Trial) -> Halt {
    let doing = match trial.stage {
        Stage::Creating => "the driver is asked for all of them before any gets a PV",
        Stage::Checking => "the driver had no room for new volumes, and is asked if they exist",
        Stage::Failed => "the driver had no room for all of them, and those made are being deleted",
        Stage::Withdrawn => "one of them has left the node, and the volumes made are being deleted",
        Stage::Passed => "they can be made, once the empty volumes of the trial are deleted",
        Stage::Keeping => "they passed a trial, and are made one at a time",
    };
    let message = format!("{}; {doing}", trial.figures);
    Halt::blocked_for(trial.time_left().unwrap_or_default(), Reason::AwaitingTrial, message)
}

/// Whether a stand-in is to be requested in place of the claim's own volume.
pub(super) fn needs_stand_in(state: &State, claim: &Uid) -> Result<bool, Failure> {
    match state.provisioner.trial(claim) {
        Some(trial) if trial.is_turn_of(claim) => Ok(trial.is_making_stand_ins()),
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
    let trial = state.provisioner.trial(claim);
    trial.is_some_and(|trial| trial.is_making_stand_ins() && trial.is_stand_in(claim))
}

/// What its trial wants of the volume of a claim or a stand-in.
pub(super) fn standing(state: &State, claim: &Uid) -> InTrial {
    match state.provisioner.trial(claim).filter(|trial| trial.may_delete(claim)) {
        Some(trial) if trial.is_deleting() => InTrial::Unwanted,
        // A crash would leak a volume that waits with no stored entry.
        Some(_) if state.provisioner.journal.is_available() => InTrial::Undecided,
        _ => InTrial::No,
    }
}

/// Tells the trial of a volume's fate.
pub(super) fn note_fate(state: &mut State, claim: &Uid, fate: Fate) {
    with_trials(state, |tracker| match fate {
        Fate::Await => tracker.trials.made(claim, Instant::now()),
        Fate::Write => tracker.trials.kept(claim, Instant::now()),
        _ => tracker.trials.drop_out(claim),
    });
}

/// Tells the trial that the driver has refused a volume with this code.
pub(super) fn note_refusal(state: &mut State, claim: &Uid, code: Code) -> NoRoom {
    let (is_stand_in, mut next) = (awaits_stand_in(state, claim), NoRoom::Ordinary);
    with_trials(state, |tracker| {
        if code == Code::ResourceExhausted {
            next = tracker.note_no_room(claim, Instant::now());
        } else if is_stand_in {
            // Some drivers look the claim up, and so never make a stand-in.
            tracker.trials.drop_out(claim);
        }
    });
    next
}
