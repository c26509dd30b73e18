//! Expands volumes and applies VolumeAttributesClasses.
//!
//! Both are state machines that are kept in the claim's status, which the kubelet shares. They
//! have separate keys and may overlap: some drivers merge the two into one backend change.

mod expand;
mod in_use;
mod modify;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use chandler_crds::Reason;
pub use expand::{ExpandStep, plan_expand};
pub use in_use::run_pod_watches;
pub use modify::{ModifyStep, plan_modify};
use smol_str::SmolStr;

use crate::cache::{Claim, ClaimPhase, CsiVolume, Owner, Volume};
use crate::cluster::ObjectKey;
use crate::driver::DriverError;
use crate::engine::{Halt, State, View};
use crate::events::EventReason;
use crate::queue::Problem;

/// What the claim's status does not record.
#[derive(Debug, Default)]
pub struct Memory {
    marks: BTreeMap<ObjectKey, Marks>,
    /// The live pods of each namespace that has a claim marked as in use.
    pods: BTreeMap<SmolStr, in_use::LivePods>,
}

/// How a claim's last calls ended. Without marks, as after a restart, a call may still be running.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Marks {
    expansion_failed: bool,
    in_use: bool,
    modification_failed: bool,
}

impl Memory {
    fn marks(&self, claim: &ObjectKey) -> Marks {
        self.marks.get(claim).copied().unwrap_or_default()
    }
}

impl State {
    fn set_resize_marks(&mut self, claim: &ObjectKey, change: impl FnOnce(&mut Marks)) {
        let before = self.resize.marks.remove(claim).unwrap_or_default();
        let mut marks = before;
        change(&mut marks);
        if marks != Marks::default() && self.cache.claims.get(claim).is_some() {
            self.resize.marks.insert(claim.clone(), marks);
        }
        if marks.in_use != before.in_use {
            self.signals.in_use.notify_one();
        }
    }

    pub fn forget_resize_marks(&mut self, claim: &ObjectKey) {
        self.set_resize_marks(claim, |marks| *marks = Marks::default());
    }
}

/// A bound claim and its volume, which is this driver's or its in-tree plugin's.
fn bound_pair<'a>(
    view: &View<'a>,
    key: &ObjectKey,
) -> Result<(&'a Arc<Claim>, &'a Arc<Volume>), Halt> {
    let claim =
        view.claim(key).filter(|claim| claim.phase == ClaimPhase::Bound).ok_or(Halt::Idle)?;
    let volume = claim.volume.as_ref().and_then(|name| view.volume(name));
    Ok((
        claim,
        volume
            .filter(|volume| volume.owner != Owner::Other && volume.is_claimed_by(&claim.meta.id))
            .ok_or(Halt::Idle)?,
    ))
}

fn csi_source<'a>(
    claim: &Claim,
    volume: &'a Volume,
    reason: EventReason,
) -> Result<&'a CsiVolume, Halt> {
    volume.csi.as_ref().ok_or_else(|| {
        refuse(claim, reason, Problem::new(Reason::InTreeVolume, "the volume is in in-tree form"))
    })
}

/// Blocks, and tells the claim why.
fn refuse(claim: &Claim, reason: EventReason, problem: Problem) -> Halt {
    Halt::announced(problem, |message| reason.on_claim(&claim.meta.id, message))
}

/// Whether the call certainly had no effect. Unlike in provisioning, ResourceExhausted leaves doubt.
fn is_final(error: &DriverError) -> bool {
    !error.is_uncertain() && error.code != tonic::Code::ResourceExhausted
}
