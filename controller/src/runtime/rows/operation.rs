//! The VolumeOperation of a queued key.

use chandler_crds::{
    ClaimReference, OperationType, Phase, Reason, VolumeOperation, VolumeOperationSpec, text,
};
use smol_str::SmolStr;

use super::provision::MAX_NAME;
use crate::cache::SourceKind;
use crate::clients::cluster::ObjectKey;
use crate::engine::State;
use crate::model::queue::Key;
use crate::model::row_metadata::cluster_metadata;
use crate::parts::provisioner::provision::Standing;

/// What an operation works on.
pub(super) struct Subject<'a> {
    pub operation_type: OperationType,
    volume: Option<&'a SmolStr>,
    claim: Option<&'a ObjectKey>,
    node: Option<&'a SmolStr>,
}

/// `None` for a key that has no row: a claim that still waits, or the upkeep of a finalizer that
/// holds up nothing.
pub(super) fn subject<'a>(state: &'a State, key: &'a Key) -> Option<Subject<'a>> {
    let cache = &state.cache;
    let on_volume = |operation_type, volume: Option<&'a SmolStr>| {
        let claim = volume.and_then(|name| Some(&cache.volumes.named(name)?.claim.as_ref()?.key));
        Subject { operation_type, volume, claim, node: None }
    };
    let on_claim = |operation_type, claim| {
        Some(on_volume(operation_type, cache.claims.get(claim)?.volume.as_ref()))
    };
    match key {
        Key::Provision(claim) => {
            let entry = &state.provisioner.journal.open_entry_of(&claim.uid)?.1.entry;
            let is_left = Standing::of(cache.claims.get(&claim.key).map(AsRef::as_ref), entry)
                != Standing::Waiting;
            is_left.then(|| Subject {
                claim: Some(&claim.key),
                ..on_volume(OperationType::Cleanup, Some(&entry.volume_name))
            })
        }
        Key::Reclaim(name) if cache.volumes.named(name)?.is_due_for_deletion() => {
            Some(on_volume(OperationType::Delete, Some(name)))
        }
        Key::Reclaim(name) => match state.queue.get(key)?.reason().0 {
            Reason::RetainedVolume | Reason::InTreeVolume => {
                Some(on_volume(OperationType::Cleanup, Some(name)))
            }
            _ if cache.volumes.named(name)?.meta.terminating => {
                Some(on_volume(OperationType::Delete, Some(name)))
            }
            _ => None,
        },
        Key::Journal(_) => Some(on_volume(OperationType::Cleanup, None)),
        Key::PossibleLeak(id) => {
            let entry = &state.provisioner.journal.get(id)?.entry;
            Some(Subject {
                claim: Some(&entry.claim.key),
                node: entry.selected_node.as_ref(),
                ..on_volume(OperationType::Cleanup, Some(&entry.volume_name))
            })
        }
        Key::ReleaseSource(source) => {
            if state.queue.get(key)?.phase() == Phase::Queued || state.queue.is_busy(key) {
                return None;
            }
            let claim = (source.kind == SourceKind::Claim).then_some(&source.key);
            Some(Subject { claim, ..on_volume(OperationType::Cleanup, None) })
        }
        Key::Attachment(name) => {
            let attachment = cache.attachments.named(name)?;
            let operation_type = if attachment.meta.terminating {
                OperationType::Detach
            } else {
                OperationType::Attach
            };
            Some(Subject {
                node: Some(&attachment.node),
                ..on_volume(operation_type, attachment.volume_name())
            })
        }
        Key::Expand(claim) => on_claim(OperationType::Expand, claim),
        Key::Modify(claim) => on_claim(OperationType::Modify, claim),
        Key::ReleaseVolume(_) | Key::Snapshot(..) => None,
    }
}

pub(super) fn row(state: &State, key: &Key) -> Option<VolumeOperation> {
    let item = state.queue.get(key)?;
    let Subject { operation_type, volume, claim, node } = subject(state, key)?;
    let (driver, type_name) = (&state.settings.driver, operation_type.as_str());
    let hint = claim.map(|claim| &claim.name).or(volume).map_or("", SmolStr::as_str);
    let incarnation =
        if let Key::Provision(claim) = key { claim.uid.to_string() } else { String::new() };
    let name = |name: &SmolStr| text::sanitize(name, MAX_NAME);
    Some(VolumeOperation {
        metadata: cluster_metadata(
            driver,
            &format!("{type_name}-{hint}"),
            &[type_name, &key.to_string(), &incarnation],
            item.created,
        ),
        spec: VolumeOperationSpec {
            driver: driver.to_string(),
            operation_type,
            volume_name: volume.map(name),
            claim: claim.map(|claim| ClaimReference {
                namespace: name(&claim.namespace),
                name: name(&claim.name),
            }),
            node_name: node.map(name),
        },
        status: super::status(item),
    })
}
