//! One attempt at one content, and its reads and writes of that content.

use std::sync::Arc;

use chandler_crds::Reason;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tracing::debug;

use super::{Action, Step, plan, status};
use crate::base::clock;
use crate::cache::{Content, ContentKind, GroupContent, SingleContent};
use crate::clients::cluster::{ApiError, ObjectKey, Patch, Resource, Uid};
use crate::engine::Job;
use crate::model::queue::{Failure, Outcome, Problem};
use crate::model::snapshotter::SnapshotterMemory;

pub(super) struct Attempt<'a> {
    pub job: &'a Job,
    /// As the plan saw it, and then as each write has left it.
    pub content: Arc<Content>,
}

impl Step {
    pub async fn run(self, job: &Job) -> Outcome {
        let mut attempt = Attempt { job, content: self.content };
        if self.is_overdue && attempt.is_orphan().await? {
            return attempt.abandon().await;
        }
        let is_deletion = attempt.content.is_due_for_deletion();
        let outcome = match self.action {
            Action::Create(request) => attempt.create(&request).await,
            Action::LookUp(target, secret) => attempt.look_up(&target, secret.as_ref()).await,
            Action::Store(answer) => attempt.store(&answer, None).await,
            Action::Unmark => attempt.unmark().await,
            Action::Report(problem) => return Ok(attempt.write_error(&problem).await?),
            Action::AwaitRelease => {
                let message = plan::unreleased(&attempt.content);
                let failure = Failure::new(Reason::AwaitingRelease, message);
                attempt.warn_of_deletion(&failure);
                return Err(failure);
            }
            Action::Settle(request) => attempt.settle(&request).await,
            Action::Delete(deletion) => attempt.delete(&deletion).await,
        };
        match &outcome {
            Err(failure) if failure.is_stale() => {}
            Err(failure) if is_deletion => attempt.warn_of_deletion(failure),
            Err(failure) => {
                if let Err(error) = attempt.write_error(&failure.problem).await {
                    debug!("the error is not recorded: {error}");
                }
            }
            Ok(()) => {}
        }
        outcome
    }
}

impl Attempt<'_> {
    pub fn resource(&self) -> Resource {
        self.content.kind.resource(self.job.settings())
    }

    /// Changes what is remembered of the content. Nothing is kept for one that has gone.
    pub fn remember<T>(&self, change: impl FnOnce(&mut SnapshotterMemory, &Uid) -> T) -> T {
        let Content { kind, meta, .. } = &*self.content;
        self.job.with(|state| {
            let result = change(&mut state.snapshotter, &meta.id.uid);
            if state.cache.content(*kind, meta.name()).is_none_or(|known| known.meta.id != meta.id)
            {
                state.snapshotter.forget(&meta.id.uid);
            }
            result
        })
    }

    /// Fails unless kube-apiserver has the content just as it is known here. Returns it whole.
    pub async fn read_live(&self) -> Result<Value, Failure> {
        let live = self.fetch(self.content.meta.key()).await?;
        let (_, raw) = live.filter(|(live, _)| *live == self.content).ok_or_else(Failure::stale)?;
        Ok(raw)
    }

    /// Reads a content of the same kind live, as a record and whole.
    pub async fn fetch(&self, key: &ObjectKey) -> Result<Option<(Arc<Content>, Value)>, Failure> {
        Ok(match self.content.kind {
            ContentKind::Single => {
                self.job.fetch_raw::<SingleContent>(key).await?.map(|(live, raw)| (live.0, raw))
            }
            ContentKind::Group => {
                self.job.fetch_raw::<GroupContent>(key).await?.map(|(live, raw)| (live.0, raw))
            }
        })
    }

    pub async fn patch(&mut self, patch: Patch) -> Result<(), ApiError> {
        let (job, meta) = (self.job, &self.content.meta);
        self.content = match self.content.kind {
            ContentKind::Single => job.patch::<SingleContent>(meta, patch).await?.0,
            ContentKind::Group => job.patch::<GroupContent>(meta, patch).await?.0,
        };
        Ok(())
    }

    pub async fn patch_guarded(&mut self, patch: Patch) -> Result<(), ApiError> {
        let patch = patch.guarded_by(&self.content.meta.version);
        self.patch(patch).await
    }

    /// Sets one annotation, or removes it for a null.
    pub async fn annotate(&mut self, key: &str, value: Value) -> Result<(), ApiError> {
        let patch = json!({ "metadata": { "annotations": { key: value } } });
        self.patch_guarded(Patch::Merge(patch)).await
    }

    /// Notes, before a create, that a snapshot may come of it. The finalizer comes with that if it
    /// is missing, or the content could vanish during the call.
    pub async fn mark(&mut self) -> Result<(), ApiError> {
        let (kind, meta) = (self.content.kind, &self.content.meta);
        if meta.has(kind.finalizer()) {
            // An earlier leader's removal of its mark may still be on its way, and only a change of
            // the content makes that fail. No reader looks at the value.
            let value = match self.content.is_creating {
                true => format!("yes, again at {}", clock::now()),
                false => "yes".to_owned(),
            };
            return self.annotate(kind.creating_annotation(), json!(value)).await;
        }
        let resource = self.resource();
        let patch = Patch::Apply(json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {
                "name": meta.name(),
                "finalizers": [kind.finalizer().name(self.job.settings())],
                "annotations": { kind.creating_annotation(): "yes" },
            },
        }));
        // The snapshot controller adds the same finalizer to a new content at this very moment, and
        // would often trip a guard. Only an older content can have an earlier leader's mark.
        if meta.created() > self.job.with(|state| state.snapshotter.began) {
            self.patch(patch).await
        } else {
            self.patch_guarded(patch).await
        }
    }

    pub async fn unmark(&mut self) -> Outcome {
        if self.content.is_creating {
            self.annotate(self.content.kind.creating_annotation(), Value::Null).await?;
        }
        Ok(())
    }

    /// The snapshot controller copies the error to the snapshot. The same one is written once.
    async fn write_error(&mut self, problem: &Problem) -> Result<(), ApiError> {
        if self.content.is_ready() || status::shows_error(&self.content, problem) {
            return Ok(());
        }
        let (reason, message) = status::error(&self.content, problem);
        self.job.context.events.write(reason.on(self.resource(), &self.content.meta.id, &message));
        let error = json!({ "time": Time(clock::now()), "message": message });
        let patch = json!({ "status": { "readyToUse": false, "error": error } });
        self.patch_guarded(Patch::Status(patch)).await
    }
}
