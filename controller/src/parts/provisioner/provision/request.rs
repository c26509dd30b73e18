//! Completes a draft with live reads, into a journal entry.

use std::collections::BTreeMap;

use chandler_crds::Reason;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde::Deserialize;
use smol_str::ToSmolStr;
use tokio::sync::RwLockReadGuard;

use super::{Draft, source};
use crate::cache::settings::Settings;
use crate::cache::{AccessMode, Claim, SecretKind, Tokens, name_parameters};
use crate::engine::Job;
use crate::model::journal::{Entry, StoredRequest, VolumeTemplate};
use crate::model::queue::Failure;

type Strings = BTreeMap<String, String>;

/// An entry that is ready to be opened.
pub(super) struct Prepared<'a> {
    pub entry: Entry,
    /// The values of its secret.
    pub secrets: Strings,
    /// Keeps its source's finalizer on until the entry is open.
    pub no_release: Option<RwLockReadGuard<'a, ()>>,
}

pub(super) async fn prepare<'a>(job: &'a Job, draft: &Draft) -> Result<Prepared<'a>, Failure> {
    let (settings, claim, class) = (job.settings(), &draft.claim, &draft.class);
    let volume_name = settings.volume_name(&claim.meta.id.uid);
    // An earlier attempt, or an earlier leader, may have served a claim whose record is too old to show it.
    let is_read_live = job.attempt > 1
        || job.with(|state| state.provisioner.predates_term(claim))
        || class.parameters.secrets.read_annotations();
    let annotations =
        if is_read_live { live_annotations(job, claim).await? } else { Strings::new() };
    let tokens =
        Tokens { volume: &volume_name, claim: claim.meta.key(), annotations: &annotations };
    let secret_refs = class.parameters.secrets.resolve_all(&tokens);
    let secret_refs = secret_refs.map_err(|fault| {
        Failure::new(Reason::InvalidClass, format!("class {}: {fault}", draft.class_name))
    })?;
    let secrets = job.secret("provisioner", secret_refs.get(&SecretKind::Provisioner)).await?;
    let attributes_class_name = match settings.attributes_classes {
        Some(_) => claim.changes().wanted_attributes.clone(),
        None => None,
    };
    let mutable_parameters = match &attributes_class_name {
        Some(name) => crate::engine::attributes::parameters(job, name).await?,
        None => Strings::new(),
    };
    let (content, no_release) = match claim.source.as_deref() {
        Some(source) => {
            let no_release = job.context.sources.read().await;
            (Some(source::protect(job, draft, source).await?), Some(no_release))
        }
        None => (None, None),
    };
    let entry = Entry {
        opened: MicroTime(crate::base::clock::now()),
        claim: claim.meta.id.clone(),
        selected_node: claim.selected_node.clone(),
        source: claim.source.as_deref().cloned(),
        request: StoredRequest {
            required_bytes: draft.bytes,
            access_modes: draft.access_modes.clone(),
            volume_mode: claim.volume_mode,
            fs_type: class.parameters.fs_type.clone(),
            mount_flags: class.mount_options.clone(),
            parameters: parameters(settings, draft),
            mutable_parameters,
            content,
        },
        volume: VolumeTemplate {
            storage_class_name: draft.class_name.clone(),
            reclaim_policy: class.policy,
            access_modes: claim.access_modes.to_vec(),
            claim_resource_version: claim.meta.version.to_smolstr(),
            read_only: settings.config.provisioner.controller_publish_readonly
                && *claim.access_modes == [AccessMode::ReadOnlyMany],
            attributes_class_name,
            in_tree: class.is_in_tree,
            secret_refs,
        },
        discard: None,
        given_up: None,
        topology: draft.topology.clone(),
        volume_name,
    };
    Ok(Prepared { entry, secrets, no_release })
}

/// The `parameters` of the request.
pub(super) fn parameters(settings: &Settings, draft: &Draft) -> Strings {
    let mut parameters = draft.class.parameters.for_driver.clone();
    if settings.config.provisioner.extra_create_metadata {
        parameters.extend(name_parameters(
            draft.claim.meta.key(),
            &settings.volume_name(&draft.claim.meta.id.uid),
        ));
    }
    parameters
}

/// The claim's annotations, provided that it still waits for the same volume.
async fn live_annotations(job: &Job, known: &Claim) -> Result<Strings, Failure> {
    let (live, raw) = job.fetch_raw::<Claim>(known.meta.key()).await?.ok_or_else(Failure::stale)?;
    if live.meta.id != known.meta.id
        || live.volume.is_some()
        || live.selected_node != known.selected_node
    {
        return Err(Failure::stale());
    }
    Ok(Strings::deserialize(&raw["metadata"]["annotations"]).unwrap_or_default())
}
