//! Carries out the attacher's steps.

use std::time::Duration;

use chandler_crds::text::sanitize;
use chandler_csi::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value, json};
use tonic::Code;
use tracing::{info, warn};

use super::{Attach, Step, Unpublish};
use crate::base::names;
use crate::cache::{Attachment, Finalizer, Owner, Publication, Volume};
use crate::clients::cluster::{ApiError, Patch};
use crate::engine::events::EventReason;
use crate::engine::{FinalizerEdit, Job};
use crate::model::queue::{Failure, Outcome};

/// A machine that a node no longer is may never answer. So a call about it gets this long, and
/// after this many failed attempts it no longer holds up the detach.
const SUPERSEDED_TIMEOUT: Duration = Duration::from_secs(5);
const SUPERSEDED_ATTEMPTS: u32 = 3;

impl Step {
    pub async fn run(self, job: &Job) -> Outcome {
        match self {
            Self::MarkAttached(attachment) => {
                Ok(set_status(job, &attachment, json!({ "attached": true })).await?)
            }
            Self::Attach(attach) => recorded(job, &attach.attachment, attach.run(job).await).await,
            Self::Detach(attachment, calls) => {
                recorded(job, &attachment, detach(job, &attachment, &calls).await).await
            }
            Self::Report(attachment, problem) => {
                Ok(set_error(job, &attachment, &problem.into()).await?)
            }
            Self::Release(volume) => Ok(job
                .edit_finalizer::<Volume>(FinalizerEdit::remove(&volume.meta, Finalizer::Attacher))
                .await?),
        }
    }
}

/// Puts a failure on the attachment, and ends a forced run that succeeded.
async fn recorded(job: &Job, attachment: &Attachment, outcome: Outcome) -> Outcome {
    match &outcome {
        Ok(()) => drop(job.with(|state| state.attacher.forced.remove(attachment.meta.name()))),
        Err(failure) if failure.is_stale() => {}
        Err(failure) => set_error(job, attachment, failure)
            .await
            .unwrap_or_else(|error| warn!("the error was not recorded: {error}")),
    }
    outcome
}

impl Attach {
    async fn run(&self, job: &Job) -> Outcome {
        let Self { attachment, csi, publication, .. } = self;
        if let Some(volume) =
            self.volume.as_ref().filter(|volume| !volume.meta.has(Finalizer::Attacher))
        {
            job.edit_finalizer::<Volume>(FinalizerEdit::add(&volume.meta, Finalizer::Attacher))
                .await?;
        }
        let secrets = job.secret("controller-publish", publication.secret_ref.as_deref()).await?;
        let live = self.record(job).await?;
        let request = ControllerPublishVolumeRequest {
            volume_id: publication.volume_handle.to_string(),
            node_id: publication.node_id.to_string(),
            volume_capability: Some(self.capability.clone()),
            readonly: csi.traits.read_only && job.settings().capabilities.publish_readonly,
            secrets,
            volume_context: csi
                .traits
                .attributes
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
        };
        let is_migrated = is_in_tree(job, attachment);
        let call = job.call(async |driver, timeout| {
            driver.migrated(is_migrated).publish(request, timeout).await
        });
        let reply = call.await?;
        let mut metadata: Map<_, _> =
            reply.publish_context.into_iter().map(|(key, value)| (key, value.into())).collect();
        if live.has_metadata {
            // An earlier publish may have left keys that this one lacks. With nothing to replace,
            // kube-apiserver would drop the whole map along with the directive.
            metadata.insert("$patch".to_owned(), "replace".into());
        }
        set_status(
            job,
            attachment,
            json!({ "attached": true, "attachmentMetadata": metadata, "attachError": null }),
        )
        .await?;
        info!(node = %attachment.node, "attached");
        Ok(())
    }

    /// Makes sure that the attachment exists, is not being deleted, and will see this publish undone.
    /// Returns it as kube-apiserver has it.
    async fn record(&self, job: &Job) -> Result<Attachment, Failure> {
        let Self { attachment, publication, .. } = self;
        let is_recorded = |attachment: &Attachment| {
            attachment.meta.has(Finalizer::Attacher)
                && attachment.published.contains(publication)
                && attachment.node_id.as_ref() == Some(&publication.node_id)
        };
        if is_recorded(attachment) {
            let live = job.fetch::<Attachment>(attachment.meta.key()).await?;
            let wanted = live.filter(|live| {
                live.meta.id == attachment.meta.id && !live.meta.terminating && is_recorded(live)
            });
            return wanted.ok_or_else(Failure::stale);
        }
        // The node ID that is about to be overwritten may be all that the Go attacher recorded.
        let earlier = attachment
            .node_id
            .clone()
            .map(|node_id| Publication { node_id, ..publication.clone() });
        let mut published = attachment.published.to_vec();
        for entry in earlier.iter().chain([publication]) {
            if !published.contains(entry) {
                published.push(entry.clone());
            }
        }
        let metadata = json!({
            "finalizers": [Finalizer::Attacher.name(job.settings())],
            "annotations": { names::NODE_ID: publication.node_id, names::PUBLISHED: json!(published).to_string() },
        });
        let patch = Patch::Strategic(json!({ "metadata": metadata }));
        Ok(job.patch_guarded(&attachment.meta, patch).await?)
    }
}

async fn detach(job: &Job, known: &Attachment, calls: &[Unpublish]) -> Outcome {
    // An attachment's name is reused for the same volume and node, so the cache may be showing
    // the predecessor of one that a pod is using.
    let live = job.fetch::<Attachment>(known.meta.key()).await?;
    let live = live
        .filter(|live| live.meta.id == known.meta.id && live.published == known.published)
        .ok_or_else(Failure::stale)?;
    let mut failures = Vec::new();
    for call in calls {
        if let Err(failure) = call.run(job, is_in_tree(job, &live)).await {
            failures.push((call, failure));
        }
    }
    let is_last_attempt = job.failures + 1 >= SUPERSEDED_ATTEMPTS;
    let holds_up = |(call, failure): &&(&Unpublish, Failure)| {
        !call.is_superseded || !is_last_attempt || failure.driver.is_none()
    };
    if let Some((_, failure)) = failures.iter().find(holds_up) {
        return Err(failure.clone());
    }
    for (call, failure) in &failures {
        call.report_given_up(job, &live, failure);
    }
    if live.meta.outlasts(Finalizer::Attacher) {
        set_status(
            job,
            &live,
            json!({ "attached": false, "attachmentMetadata": null, "detachError": null }),
        )
        .await?;
    }
    job.edit_finalizer::<Attachment>(FinalizerEdit::remove(&live.meta, Finalizer::Attacher))
        .await?;
    info!(node = %live.node, "detached");
    Ok(())
}

fn is_in_tree(job: &Job, attachment: &Attachment) -> bool {
    job.with(|state| {
        let volume = attachment.volume_name().and_then(|name| state.cache.volumes.named(name));
        volume.is_some_and(|volume| volume.owner == Owner::InTree)
    })
}

impl Unpublish {
    async fn run(&self, job: &Job, is_migrated: bool) -> Outcome {
        let Publication { volume_handle, node_id, secret_ref } = &self.publication;
        let request = ControllerUnpublishVolumeRequest {
            volume_id: volume_handle.to_string(),
            node_id: node_id.to_string(),
            secrets: job.secret_or_none("controller-publish", secret_ref.as_deref()).await?,
        };
        let mut timeout = job.settings().config.attacher.common.timeout;
        if self.is_superseded {
            timeout = timeout.min(SUPERSEDED_TIMEOUT);
        }
        let call = job.call_with_timeout(timeout, async |driver, timeout| {
            driver.migrated(is_migrated).unpublish(request, timeout).await
        });
        match call.await {
            Ok(_) => Ok(()),
            Err(error) if self.is_superseded && error.code == Code::NotFound => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn report_given_up(&self, job: &Job, attachment: &Attachment, failure: &Failure) {
        let message = format!(
            "The volume may still be published to {}, as an earlier attach to node {} recorded: {failure}",
            sanitize(&self.publication.node_id, 256),
            attachment.node
        );
        warn!("{message}");
        job.context.metrics.journal.given_up.inc();
        let volume = attachment.volume_name().and_then(|name| {
            job.with(|state| state.cache.volumes.named(name).map(|volume| volume.meta.id.clone()))
        });
        if let Some(volume) = volume {
            job.context.events.write(EventReason::PossibleLeak.on_volume(&volume, message));
        }
    }
}

async fn set_error(job: &Job, attachment: &Attachment, failure: &Failure) -> Result<(), ApiError> {
    let mut error =
        json!({ "time": Time(crate::base::clock::now()), "message": failure.problem.message });
    if attachment.meta.terminating {
        return set_status(job, attachment, json!({ "detachError": error })).await;
    }
    if job.settings().config.gates.attach_error_code {
        error["errorCode"] = json!(failure.code().map(i32::from));
    }
    set_status(job, attachment, json!({ "attachError": error })).await
}

async fn set_status(job: &Job, attachment: &Attachment, status: Value) -> Result<(), ApiError> {
    job.patch_status::<Attachment>(&attachment.meta, json!({ "status": status }), None)
        .await
        .map(drop)
}
