//! The trials under way. A trial makes all of a pod's volumes before any of them gets a PV.
//!
//! It lives in memory only. Each of its requests is an ordinary journal entry, so without it, as
//! after a crash or past its time, every volume simply gets its PV.
//!
//! ```text
//! own volumes:  Creating -> Failed, or all get their PVs
//! stand-ins:    Creating -> Checking -> Failed
//!                   |           |
//!                   +-----------+-----> Passed -> Keeping
//! ```

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::demand::{ClaimDemand, Shape};
use super::holds::Placement;
use super::refusals::FailedTrial;
use crate::base::clock;
use crate::clients::cluster::{ObjectId, Uid};
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::SETTLING_TIME;
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::capacity::segments::SegmentId;
use crate::model::journal::Book;

/// How long the volumes may take to be made, and then as long again to be deleted.
const STAGE_LIMIT: Duration = Duration::from_secs(30);

/// Which volumes a trial makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volumes {
    /// The claims' own, which they keep if all are made.
    Own,
    /// Volumes of the same sizes under new names, which are deleted either way. They serve claims
    /// for which the driver might return a volume with data.
    StandIns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating,
    /// The driver had no room for a stand-in, perhaps because the claims' own volumes exist. It is
    /// asked for those that are no smaller: while the other stand-ins stay, it can make none anew.
    Checking,
    /// The driver had no room for one of the volumes, and the others are being deleted.
    Failed,
    /// One of the claims has left the node, and the volumes that were made are being deleted.
    Withdrawn,
    /// All stand-ins were made, or a claim had its volume already. They are being deleted.
    Passed,
    /// The claims' own volumes are made in the stand-ins' order, and each gets its PV at once.
    Keeping,
}

/// What follows when the driver has no room for a trial's volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoom {
    /// The same code also means that the driver throttles, so it is asked once more.
    AskAgain,
    /// The trial sees to the claim.
    Noted,
    /// It is a refusal like any other.
    Ordinary,
}

#[derive(Debug)]
struct Member {
    claim: ObjectId,
    pool: Option<SmolStr>,
    bytes: i64,
    /// The claim, which does not exist, that its stand-in was requested for.
    stand_in: Option<ObjectId>,
    /// Whether the driver has yet to answer for it in this stage.
    is_due: bool,
    was_refused: bool,
}

#[derive(Debug)]
pub struct Trial {
    pub stage: Stage,
    /// What the claims need and what the node has, for rows.
    pub figures: String,
    pod: ObjectId,
    volumes: Volumes,
    /// The largest first, since a small volume could take the only disk that a large one fits on.
    members: Vec<Member>,
    shape: Shape,
    segment: SegmentId,
    /// What was free for each class of the shape before the trial.
    free: Vec<i64>,
    until: Instant,
}

impl Member {
    fn ids(&self) -> impl Iterator<Item = &ObjectId> {
        [&self.claim].into_iter().chain(&self.stand_in)
    }

    fn is(&self, claim: &Uid) -> bool {
        self.ids().any(|id| id.uid == *claim)
    }
}

impl Trial {
    pub fn time_left(&self) -> Option<Duration> {
        clock::time_until(self.until)
    }

    /// Its claims and their stand-ins.
    pub fn ids(&self) -> impl Iterator<Item = &ObjectId> {
        self.members.iter().flat_map(Member::ids)
    }

    pub fn is_deleting(&self) -> bool {
        matches!(self.stage, Stage::Failed | Stage::Withdrawn | Stage::Passed)
    }

    /// Whether the claim is to make its request now. They go one at a time, so that a driver that
    /// limits its calls refuses none.
    pub fn is_turn_of(&self, claim: &Uid) -> bool {
        let next = self.members.iter().find(|member| member.is_due);
        next.filter(|member| member.claim.uid == *claim).is_some_and(|own| match self.stage {
            Stage::Creating => own.stand_in.is_none(),
            Stage::Checking | Stage::Keeping => true,
            Stage::Failed | Stage::Withdrawn | Stage::Passed => false,
        })
    }

    pub fn is_making_stand_ins(&self) -> bool {
        (self.volumes, self.stage) == (Volumes::StandIns, Stage::Creating)
    }

    pub fn is_stand_in(&self, claim: &Uid) -> bool {
        self.members.iter().flat_map(|member| &member.stand_in).any(|id| id.uid == *claim)
    }

    /// Whether the trial decides what becomes of the volume of this claim or stand-in.
    pub fn may_delete(&self, claim: &Uid) -> bool {
        self.volumes == Volumes::Own || self.is_stand_in(claim)
    }

    /// Whether that volume is made, and waits for the others.
    pub fn holds_back(&self, claim: &Uid) -> bool {
        let is_made = || self.members.iter().any(|member| member.is(claim) && !member.is_due);
        self.may_delete(claim)
            && (self.stage == Stage::Checking || (self.stage == Stage::Creating && is_made()))
    }

    fn enter(&mut self, stage: Stage, now: Instant) {
        (self.stage, self.until) = (stage, now + STAGE_LIMIT);
    }

    fn pass(&mut self, now: Instant) {
        self.members.iter_mut().for_each(|member| member.is_due = true);
        self.enter(Stage::Passed, now);
    }

    /// Ends the turn of a claim or a stand-in. Returns whether it was the last.
    fn finish(&mut self, claim: &Uid) -> bool {
        self.members.iter_mut().filter(|member| member.is(claim)).for_each(|m| m.is_due = false);
        !self.members.iter().any(|member| member.is_due)
    }

    /// Goes on to the claims' own volumes that cannot be made anew, as this stand-in could not.
    fn check(&mut self, stand_in: &Uid) {
        let Some(refused) = self.members.iter().find(|member| member.is(stand_in)) else { return };
        let (pool, bytes) = (refused.pool.clone(), refused.bytes);
        for member in &mut self.members {
            member.is_due = member.pool == pool && member.bytes >= bytes;
        }
        self.stage = Stage::Checking;
    }

    /// Notes a refusal, and returns whether the claim has had none before.
    fn is_first_refusal(&mut self, claim: &Uid) -> bool {
        let own = self.members.iter_mut().find(|member| member.is(claim));
        own.is_some_and(|own| !std::mem::replace(&mut own.was_refused, true))
    }
}

#[derive(Debug, Default)]
pub struct Trials {
    by_number: BTreeMap<u64, Trial>,
    /// By the UID of each claim and stand-in.
    numbers: BTreeMap<Uid, u64>,
    started: u64,
    /// The claims and stand-ins whose trial has moved on, and whose plans are yet to hear of it.
    pub moved: Vec<Uid>,
}

impl Trials {
    /// A trial whose time is up counts as ended.
    pub fn of(&self, claim: &Uid) -> Option<&Trial> {
        self.by_number.get(self.numbers.get(claim)?).filter(|trial| trial.time_left().is_some())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Trial> {
        self.by_number.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    /// The claim's trial, which counts as moved.
    fn advance(&mut self, claim: &Uid) -> Option<&mut Trial> {
        self.of(claim)?;
        let trial = self.by_number.get_mut(self.numbers.get(claim)?)?;
        self.moved.extend(trial.ids().map(|id| id.uid.clone()));
        Some(trial)
    }

    pub fn add_stand_in(&mut self, claim: &Uid, stand_in: ObjectId) {
        let Some(&number) = self.numbers.get(claim) else { return };
        let members = self.by_number.get_mut(&number).into_iter().flat_map(|t| &mut t.members);
        for member in members.filter(|member| member.claim.uid == *claim) {
            self.numbers.insert(stand_in.uid.clone(), number);
            member.stand_in = Some(stand_in.clone());
        }
    }

    /// Notes that the driver has made the volume of this claim or stand-in, and that it waits.
    pub fn made(&mut self, claim: &Uid, now: Instant) {
        let Some(trial) = self.advance(claim) else { return };
        if trial.stage == Stage::Creating && trial.finish(claim) {
            match trial.volumes {
                Volumes::Own => drop(self.remove(claim)),
                Volumes::StandIns => trial.pass(now),
            }
        }
    }

    /// Notes that the volume of this claim or stand-in gets its PV.
    pub fn kept(&mut self, claim: &Uid, now: Instant) {
        let Some(trial) = self.advance(claim) else { return };
        if trial.stage == Stage::Checking && !trial.is_stand_in(claim) {
            trial.pass(now);
        }
        self.drop_out(claim);
    }

    /// Notes that a claim or a stand-in takes no further part. A trial that has told nothing yet
    /// ends, and its claims go on one by one.
    pub fn drop_out(&mut self, claim: &Uid) {
        let Some(trial) = self.advance(claim) else { return };
        let is_over = match trial.stage {
            Stage::Creating | Stage::Checking => true,
            Stage::Keeping => trial.finish(claim),
            Stage::Passed if !trial.is_stand_in(claim) => {
                trial.finish(claim);
                false
            }
            Stage::Passed | Stage::Failed | Stage::Withdrawn => false,
        };
        if is_over {
            self.remove(claim);
        }
    }

    /// Undoes the trial of a claim that has left its node. A PV for another would pin their pod.
    pub fn withdraw(&mut self, claim: &Uid, now: Instant) {
        let Some(trial) = self.advance(claim) else { return };
        match trial.stage {
            Stage::Creating | Stage::Checking => trial.enter(Stage::Withdrawn, now),
            Stage::Passed => trial.stage = Stage::Withdrawn,
            Stage::Keeping => self.drop_out(claim),
            Stage::Failed | Stage::Withdrawn => {}
        }
    }

    fn insert(&mut self, trial: Trial) {
        self.started += 1;
        for id in trial.ids() {
            self.remove(&id.uid);
            self.numbers.insert(id.uid.clone(), self.started);
        }
        self.by_number.insert(self.started, trial);
    }

    fn remove(&mut self, claim: &Uid) -> Option<Trial> {
        let trial = self.by_number.remove(self.numbers.get(claim)?)?;
        for id in trial.ids() {
            self.numbers.remove(&id.uid);
            self.moved.push(id.uid.clone());
        }
        Some(trial)
    }
}

impl Tracker {
    /// Must come before the placement is admitted, which changes what is free.
    pub fn start_trial(
        &mut self,
        Placement { pod, demand, segment }: &Placement,
        volumes: Volumes,
        figures: String,
        now: Instant,
    ) {
        let Some(pod) = pod else { return };
        let member = |need: &ClaimDemand| Member {
            claim: need.claim.meta.id.clone(),
            pool: self.ledger.class(&need.class).map(|accounts| accounts.pool.clone()),
            bytes: need.bytes,
            stand_in: None,
            is_due: true,
            was_refused: false,
        };
        let mut members: Vec<_> = demand.needs.iter().map(member).collect();
        members.sort_by_key(|member| Reverse(member.bytes));
        let trial = Trial {
            stage: Stage::Creating,
            figures,
            pod: pod.meta.id.clone(),
            volumes,
            members,
            shape: demand.shape.clone(),
            segment: *segment,
            free: self.free_for(&demand.shape, *segment),
            until: now + STAGE_LIMIT,
        };
        self.trials.insert(trial);
    }

    /// Notes that the driver had no room for the volume of this claim or stand-in.
    pub fn note_no_room(&mut self, claim: &Uid, now: Instant) -> NoRoom {
        let Some(trial) = self.trials.advance(claim) else { return NoRoom::Ordinary };
        let stage = trial.stage;
        let has_failed = match stage {
            Stage::Creating if trial.volumes == Volumes::StandIns => {
                trial.check(claim);
                false
            }
            Stage::Creating | Stage::Keeping if trial.is_first_refusal(claim) => {
                return NoRoom::AskAgain;
            }
            Stage::Keeping => {
                self.trials.drop_out(claim);
                return NoRoom::Ordinary;
            }
            Stage::Creating => true,
            Stage::Checking => trial.finish(claim),
            Stage::Failed | Stage::Withdrawn | Stage::Passed => false,
        };
        if has_failed {
            trial.enter(Stage::Failed, now);
            let failed =
                FailedTrial { pod: trial.pod.clone(), free: trial.free.clone(), at: clock::now() };
            self.refusals.note_failure(&trial.shape, trial.segment, failed);
        }
        NoRoom::Noted
    }

    /// Ends a trial. The claims of one that failed or was withdrawn are then judged afresh.
    /// One that has passed goes on with the claims' own volumes.
    pub fn end_trial(&mut self, claim: &Uid, journal: &Book, now: Instant) {
        let Some(mut trial) = self.trials.remove(claim) else { return };
        if matches!(trial.stage, Stage::Failed | Stage::Withdrawn) {
            trial.members.iter().for_each(|member| self.reset_hold(&member.claim.uid, journal));
        }
        // A driver may report the deleted volumes late.
        for class_demand in &trial.shape.0 {
            let account_key = AccountKey::new(&class_demand.class, trial.segment);
            self.schedule.hurry(&account_key, now);
            self.schedule.recheck(&account_key, now + SETTLING_TIME);
            self.moved.insert(account_key.class);
        }
        if trial.stage == Stage::Passed {
            trial.members.retain(|member| member.is_due);
            for member in &mut trial.members {
                member.stand_in = None;
                self.refusals.note_pass(&member.claim.uid, trial.segment, now);
            }
            if !trial.members.is_empty() {
                trial.enter(Stage::Keeping, now);
                self.trials.insert(trial);
            }
        }
    }
}
