//! The trials under way. A trial makes all of a pod's volumes before any of them gets a PV.
//!
//! It lives in memory only. Each of its requests is an ordinary journal entry, so without it, as
//! after a crash or past its time, every volume simply gets its PV.

use std::collections::BTreeMap;
use std::time::Duration;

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
    /// that may have been bound before a restore, and so might get back a volume with data.
    StandIns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating,
    /// The driver had no room for one of the volumes, and the others are being deleted.
    Failed,
    /// One of the claims has left the node, and the volumes that were made are being deleted.
    Withdrawn,
    /// All stand-ins were made, and are being deleted.
    Passed,
}

#[derive(Debug)]
pub struct Member {
    pub claim: ObjectId,
    pub bytes: i64,
    /// The claim, which does not exist, that its stand-in was requested for.
    pub stand_in: Option<ObjectId>,
    pub is_made: bool,
}

#[derive(Debug)]
pub struct Trial {
    pub pod: ObjectId,
    pub volumes: Volumes,
    pub stage: Stage,
    pub members: Vec<Member>,
    /// What the claims need and what the node has, for rows.
    pub figures: String,
    shape: Shape,
    segment: SegmentId,
    /// What was free for each class of the shape before the trial.
    free: Vec<i64>,
    until: Instant,
}

impl Member {
    pub fn ids(&self) -> impl Iterator<Item = &ObjectId> {
        [&self.claim].into_iter().chain(&self.stand_in)
    }
}

impl Trial {
    pub fn time_left(&self) -> Option<Duration> {
        clock::time_until(self.until)
    }

    /// The member that is this claim, or has it as its stand-in.
    pub fn member(&self, claim: &Uid) -> Option<&Member> {
        self.members.iter().find(|member| member.ids().any(|id| id.uid == *claim))
    }

    /// Its claims and their stand-ins.
    pub fn ids(&self) -> impl Iterator<Item = &ObjectId> {
        self.members.iter().flat_map(Member::ids)
    }

    fn enter(&mut self, stage: Stage, now: Instant) {
        (self.stage, self.until) = (stage, now + STAGE_LIMIT);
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

    /// The claim's trial, while it makes volumes. It counts as moved.
    fn advance(&mut self, claim: &Uid) -> Option<&mut Trial> {
        self.of(claim).filter(|trial| trial.stage == Stage::Creating)?;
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

    /// Notes that the driver has made the volume of this claim or stand-in.
    pub fn made(&mut self, claim: &Uid, now: Instant) {
        let Some(trial) = self.advance(claim) else { return };
        for member in &mut trial.members {
            let is_it = member.ids().any(|id| id.uid == *claim);
            member.is_made |= is_it;
        }
        if trial.members.iter().all(|member| member.is_made) {
            match trial.volumes {
                Volumes::Own => drop(self.remove(claim)),
                Volumes::StandIns => trial.enter(Stage::Passed, now),
            }
        }
    }

    /// Ends a trial that can no longer tell anything. Its claims go on one by one.
    pub fn call_off(&mut self, claim: &Uid) {
        if self.advance(claim).is_some() {
            self.remove(claim);
        }
    }

    /// Undoes the trial of a claim that has left its node. A PV for another would pin their pod.
    pub fn withdraw(&mut self, claim: &Uid, now: Instant) {
        if let Some(trial) = self.advance(claim) {
            trial.enter(Stage::Withdrawn, now);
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
            bytes: need.bytes,
            stand_in: None,
            is_made: false,
        };
        let trial = Trial {
            pod: pod.meta.id.clone(),
            volumes,
            stage: Stage::Creating,
            members: demand.needs.iter().map(member).collect(),
            figures,
            shape: demand.shape.clone(),
            segment: *segment,
            free: self.free_for(&demand.shape, *segment),
            until: now + STAGE_LIMIT,
        };
        self.trials.insert(trial);
    }

    /// Notes that the driver had no room for the volume of this claim or stand-in.
    pub fn fail_trial(&mut self, claim: &Uid, now: Instant) {
        let Some(trial) = self.trials.advance(claim) else { return };
        trial.enter(Stage::Failed, now);
        let failed =
            FailedTrial { pod: trial.pod.clone(), free: trial.free.clone(), at: clock::now() };
        self.refusals.note_failure(&trial.shape, trial.segment, failed);
    }

    /// Ends a trial. The claims of one that failed or was withdrawn are then judged afresh.
    /// After stand-ins that all fitted, the claims' own volumes are made in the same order.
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
            trial.members.iter_mut().for_each(|own| (own.stand_in, own.is_made) = (None, false));
            trial.volumes = Volumes::Own;
            trial.enter(Stage::Creating, now);
            self.trials.insert(trial);
        }
    }
}
