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

use std::convert::Infallible;
use std::sync::Arc;

pub use expand::{ExpandStep, plan_expand};
pub use modify::{ModifyStep, plan_modify};

use crate::cache::in_tree::Translation;
use crate::cache::{
    Change, Claim, ClaimPhase, CsiVolume, Delta, Kind, Owner, Volume, WITHOUT_ATTACHMENTS,
    WITHOUT_ATTRIBUTES_CLASSES,
};
use crate::clients::cluster::{Need, ObjectKey};
use crate::clients::driver::DriverError;
use crate::engine::events::EventReason;
use crate::engine::{Context, Halt, State, View};
use crate::model::queue::{Key, Problem};
use crate::model::resizer::{LastCalls, ResizerMemory};

pub fn watches(state: &State) -> Vec<(Kind, Need)> {
    let settings = &state.settings;
    let mut watches = vec![(Kind::Claim, Need::Required), (Kind::Volume, Need::Required)];
    if settings.capabilities.publish {
        watches.push((Kind::Attachment, Need::Optional(WITHOUT_ATTACHMENTS)));
    }
    if settings.uses_attributes_classes() {
        watches.push((Kind::AttributesClass, Need::Optional(WITHOUT_ATTRIBUTES_CLASSES)));
    }
    watches
}

pub fn observe(state: &mut State, change: &Change) {
    if let Change::Claim(Delta { old: Some(old), new }) = change
        && new.as_ref().is_none_or(|new| new.meta.id != old.meta.id)
    {
        state
            .resizer
            .note_calls(&state.cache, old.meta.key(), |calls| *calls = LastCalls::default());
    }
}

pub fn keys_for(change: &Change, keys: &mut Vec<Key>) {
    if let Change::Claim(delta) = change {
        keys.extend(delta.sides().flat_map(claim_keys));
    }
    if let Change::Volume(delta) = change {
        keys.extend(delta.sides().flat_map(volume_keys));
    }
}

pub fn all_keys(state: &State) -> impl Iterator<Item = Key> {
    // Only a bound claim is expanded or modified, so the PVs would add nothing.
    state.cache.claims.iter().flat_map(|claim| claim_keys(claim))
}

pub async fn upkeep(context: &Context) -> Infallible {
    in_use::run_pod_watches(context).await
}

pub fn end_term(state: &mut State) {
    state.resizer = ResizerMemory::default();
}

fn claim_keys(claim: &Claim) -> impl Iterator<Item = Key> {
    claim.volume.iter().flat_map(|_| keys_of(claim.meta.key()))
}

fn volume_keys(volume: &Volume) -> impl Iterator<Item = Key> {
    volume.claim.iter().flat_map(|claim| keys_of(&claim.key))
}

fn keys_of(claim: &ObjectKey) -> [Key; 2] {
    [Key::Expand(claim.clone()), Key::Modify(claim.clone())]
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
    if let Translation::Failed(why) = volume.translation {
        return Err(refuse(claim, reason, Problem::new(why.reason(), format!("the volume {why}"))));
    }
    volume.csi.as_ref().ok_or(Halt::Idle)
}

/// Blocks, and tells the claim why.
fn refuse(claim: &Claim, reason: EventReason, problem: Problem) -> Halt {
    Halt::announced(problem, |message| reason.on_claim(&claim.meta.id, message))
}

/// Whether the call certainly had no effect. Unlike in provisioning, ResourceExhausted leaves doubt.
fn is_final(error: &DriverError) -> bool {
    !error.is_uncertain() && error.code != tonic::Code::ResourceExhausted
}
