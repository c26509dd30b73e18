//! Checks the snapshot or claim that a volume is copied from, and keeps it from being deleted.

use chandler_crds::{Reason, format_size};
use serde::Deserialize;
use smol_str::SmolStr;

use super::Draft;
use crate::cache::{
    Claim, ClaimPhase, Finalizer, Owner, Snapshot, SnapshotContent, Source, SourceKind, Volume,
    VolumePhase,
};
use crate::clients::cluster::{ApiError, ErrorKind, ObjectKey, Query, Resource};
use crate::engine::{FinalizerEdit, Job};
use crate::model::journal::Content;
use crate::model::queue::{Failure, Problem};

/// Returns the driver's ID of the source, which then has our finalizer.
pub(super) async fn protect(job: &Job, draft: &Draft, source: &Source) -> Result<Content, Failure> {
    let namespace = &draft.claim.meta.key().namespace;
    if source.key.namespace != *namespace {
        let grants: Vec<WireGrant> = job
            .api
            .list(&Query {
                namespace: source.key.namespace.clone(),
                ..Query::all(Resource::GRANTS)
            })
            .await
            .map_err(not_stale)?;
        if !grants.iter().any(|grant| grant.spec.allows(namespace, source)) {
            return Err(Failure::new(
                Reason::SourceNotGranted,
                format!("no ReferenceGrant lets this namespace use {source}"),
            ));
        }
    }
    match source.kind {
        SourceKind::Claim => protect_claim(job, draft, source).await,
        _ => protect_snapshot(job, draft, source).await,
    }
}

/// A list that is not found means a missing CRD, which a fresher cache will not fix.
fn not_stale(error: ApiError) -> Failure {
    Failure::new(Reason::ClusterError, error.redacted())
}

fn missing(source: &Source) -> Failure {
    Failure::new(Reason::SourceMissing, format!("{source} does not exist"))
}

async fn protect_claim(job: &Job, draft: &Draft, source: &Source) -> Result<Content, Failure> {
    let (original, raw) =
        job.fetch_raw::<Claim>(&source.key).await?.ok_or_else(|| missing(source))?;
    let volume = match &original.volume {
        Some(name) => job.fetch::<Volume>(&ObjectKey::cluster(name)).await?,
        None => None,
    };
    let handle = check_clone(draft, source, &original, volume.as_ref())?;
    let protection = FinalizerEdit::add(&original.meta, Finalizer::CloneSource);
    job.edit_finalizer::<Claim>(protection.on_fetched(raw)).await?;
    Ok(Content::Volume(handle))
}

async fn protect_snapshot(job: &Job, draft: &Draft, source: &Source) -> Result<Content, Failure> {
    let (snapshot, raw) =
        job.fetch_raw::<Snapshot>(&source.key).await?.ok_or_else(|| missing(source))?;
    let content = match &snapshot.content {
        Some(name) => job.fetch::<SnapshotContent>(&ObjectKey::cluster(name)).await?,
        None => None,
    };
    let guards_mode = job.settings().config.provisioner.prevent_volume_mode_conversion;
    let handle = check_restore(draft, source, &snapshot, content.as_ref(), guards_mode)?;
    // Noted first, in case the write lands and its reply is lost.
    job.with(|state| state.provisioner.protected_snapshots.insert(source.key.clone()));
    let protection = FinalizerEdit::add(&snapshot.meta, Finalizer::SnapshotSource);
    match job.edit_finalizer::<Snapshot>(protection.on_fetched(raw)).await {
        // Many roles grant only `get` on snapshots, and a restore works without the finalizer.
        Err(error) if error.kind == ErrorKind::Forbidden => {
            tracing::debug!("the snapshot is not protected: {error}")
        }
        result => result?,
    }
    Ok(Content::Snapshot(handle))
}

pub(super) fn check_clone(
    draft: &Draft,
    source: &Source,
    original: &Claim,
    volume: Option<&Volume>,
) -> Result<SmolStr, Problem> {
    let invalid = |why: &str| Err(Problem::new(Reason::SourceInvalid, format!("{source} {why}")));
    if original.meta.terminating {
        return invalid("is being deleted");
    }
    let is_bound = |volume: &&Volume| {
        original.phase == ClaimPhase::Bound && volume.phase == VolumePhase::Bound
    };
    let Some(volume) = volume.filter(is_bound) else {
        return Err(Problem::new(Reason::SourceNotReady, format!("{source} is not bound")));
    };
    let original_bytes = original.request.unwrap_or(i64::MAX);
    match &volume.csi {
        _ if draft.bytes < original_bytes => invalid(&format!(
            "asks for {}, which is more than this claim does",
            format_size(original_bytes)
        )),
        _ if !volume.is_claimed_by(&original.meta.id) => {
            invalid("names a volume that is bound to another claim")
        }
        _ if volume.owner == Owner::InTree => {
            invalid("has an in-tree volume, which cannot be cloned")
        }
        None => invalid("is not a volume of this driver"),
        Some(csi) if csi.traits.mode != draft.claim.volume_mode => {
            invalid(&format!("has the volumeMode {:?}", csi.traits.mode))
        }
        Some(csi) => Ok(csi.handle.clone()),
    }
}

pub(super) fn check_restore(
    draft: &Draft,
    source: &Source,
    snapshot: &Snapshot,
    content: Option<&SnapshotContent>,
    guards_mode: bool,
) -> Result<SmolStr, Problem> {
    let invalid = |why: &str| Err(Problem::new(Reason::SourceInvalid, format!("{source} {why}")));
    if snapshot.meta.terminating && !snapshot.meta.has(Finalizer::SnapshotSource) {
        return invalid("is being deleted");
    }
    let (true, Some(content @ SnapshotContent { handle: Some(handle), .. })) =
        (snapshot.is_ready, content)
    else {
        return Err(Problem::new(Reason::SourceNotReady, format!("{source} is not ready to use")));
    };
    let other_mode = content.source_mode.filter(|&mode| {
        guards_mode && mode != draft.claim.volume_mode && !content.allows_mode_change
    });
    if content.snapshot.as_ref() != Some(&snapshot.meta.id) {
        invalid("names a VolumeSnapshotContent that is bound to another snapshot")
    } else if !content.is_ours {
        invalid("was taken by another driver")
    } else if let Some(size) = snapshot.restore_size.filter(|&size| size > draft.bytes) {
        invalid(&format!(
            "has a restoreSize of {}, which is more than this claim asks for",
            format_size(size)
        ))
    } else if let Some(mode) = other_mode {
        invalid(&format!(
            "has the volumeMode {mode:?}, and its content lacks snapshot.storage.kubernetes.io/allow-volume-mode-change"
        ))
    } else {
        Ok(handle.clone())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireGrant {
    spec: GrantSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GrantSpec {
    from: Vec<GrantParty>,
    to: Vec<GrantParty>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GrantParty {
    group: SmolStr,
    kind: SmolStr,
    namespace: SmolStr,
    name: SmolStr,
}

impl GrantSpec {
    pub(super) fn allows(&self, claim_namespace: &str, source: &Source) -> bool {
        let is = |party: &GrantParty, kind: &SourceKind| {
            party.group == kind.group() && party.kind == kind.name()
        };
        self.from
            .iter()
            .any(|from| is(from, &SourceKind::Claim) && from.namespace == claim_namespace)
            && self.to.iter().any(|to| {
                is(to, &source.kind) && (to.name.is_empty() || to.name == source.key.name)
            })
    }
}
