//! Takes a snapshot or looks it up, and follows it until it is ready.

use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use serde_json::json;
use tonic::Code;
use tracing::{info, warn};

use super::attempt::Attempt;
use super::calls::{self, Secrets};
use super::{Request, can_look_up, plan, status};
use crate::base::clock;
use crate::base::names::OTHER_SNAPSHOTS;
use crate::cache::content::Target;
use crate::clients::cluster::{ObjectKey, Patch};
use crate::clients::driver::DriverError;
use crate::model::queue::{Failure, Now, Outcome};
use crate::model::snapshotter::{Answer, LastCreate, Upload};

/// Past this age, uploads share a budget of one poll in each [`SHARED_GAP`].
const LONG_UPLOAD: Duration = Duration::from_mins(10);
const SHARED_GAP: Duration = Duration::from_millis(500);
/// That of the Go snapshotter.
const LONGEST_GAP: Duration = Duration::from_mins(5);
/// How many further snapshots of one name a content records.
const MAX_OTHERS: usize = 32;

/// The time until the next poll of a snapshot of this age, among this many long uploads.
pub(super) fn poll_gap(interval: Duration, age: Duration, uploads: usize) -> Duration {
    if age < LONG_UPLOAD {
        return interval;
    }
    let share = SHARED_GAP.saturating_mul(uploads.try_into().unwrap_or(u32::MAX));
    share.min(LONGEST_GAP).max(interval)
}

/// Whether a failed create may have made a snapshot, or may still make one. A backend can throttle
/// the driver while that waits for the snapshot it has started.
pub(super) fn may_have_effect(error: &DriverError) -> bool {
    error.is_uncertain() || error.code == Code::ResourceExhausted
}

/// Whether the driver has said that this very call made nothing.
fn is_refusal(failure: &Failure) -> bool {
    failure.driver.as_ref().is_some_and(|error| !may_have_effect(error))
}

impl Attempt<'_> {
    pub async fn create(&mut self, request: &Request) -> Outcome {
        let kept = self.take_kept_secrets();
        let is_poll = kept.is_some();
        let secrets = match kept {
            Some(secrets) => secrets,
            None => self.job.secret("snapshotter", self.content.secret.as_ref()).await?,
        };
        let was_in_doubt = self.remember(|memory, _| plan::is_in_doubt(memory, &self.content));
        if !was_in_doubt {
            // A removal of the mark that got no answer must not land after the next call.
            self.unmark().await?;
        }
        if !is_poll || !self.content.is_creating {
            self.prepare_to_call().await?;
        }
        match self.call_create(request, secrets.clone()).await {
            Ok(answer) => self.store(&answer, Some(secrets)).await,
            // Drivers check the request first, so a refusal says nothing about an earlier call.
            Err(failure)
                if is_refusal(&failure)
                    && !was_in_doubt
                    && self.content.status.handle.is_none() =>
            {
                self.remember(|memory, uid| {
                    memory.last_creates.insert(uid.clone(), LastCreate::Refused)
                });
                if self.unmark().await.is_ok() {
                    self.remember(|memory, uid| memory.last_creates.remove(uid));
                }
                Err(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    pub async fn look_up(&mut self, target: &Target, secret: Option<&ObjectKey>) -> Outcome {
        let kind = self.content.kind;
        let secrets = match self.take_kept_secrets() {
            Some(secrets) => secrets,
            None if !can_look_up(kind, self.job.settings()) => Secrets::new(),
            None => self.job.secret("snapshotter-list", secret).await?,
        };
        let answer = calls::look_up(self.job, kind, target, secrets.clone()).await?;
        self.store(&answer, Some(secrets)).await
    }

    /// A create from an outdated record could bring back a snapshot that has been deleted. So the
    /// record is checked, by the write of the mark if that is due.
    pub async fn prepare_to_call(&mut self) -> Outcome {
        let before = self.content.clone();
        let has_called = self.remember(|memory, uid| {
            memory.last_creates.contains_key(uid) || memory.uploads.contains_key(uid)
        });
        if has_called && before.is_creating && before.meta.has(before.kind.finalizer()) {
            return self.read_live().await.map(drop);
        }
        self.mark().await?;
        if self.content.status == before.status { Ok(()) } else { Err(Failure::stale()) }
    }

    pub async fn call_create(
        &self,
        request: &Request,
        secrets: Secrets,
    ) -> Result<Arc<Answer>, Failure> {
        let note =
            |last| self.remember(|memory, uid| memory.last_creates.insert(uid.clone(), last));
        note(LastCreate::Unanswered);
        let answer = Arc::new(calls::create(self.job, self.content.kind, request, secrets).await?);
        note(LastCreate::Answered(answer.clone()));
        Ok(answer)
    }

    /// Writes an answer to the content, and sets the time of the next poll. `secrets` are for that.
    pub async fn store(&mut self, answer: &Answer, secrets: Option<Secrets>) -> Outcome {
        let kind = self.content.kind;
        let is_other = self.content.status.handle.as_ref().is_some_and(|it| *it != answer.handle);
        if is_other {
            self.note_other(answer.target()).await?;
        }
        // Such an answer is about another snapshot. It is taken only if there is no better.
        let is_ignored = is_other && can_look_up(kind, self.job.settings());
        let fields =
            status::answered(&self.content, answer, self.resource().api_version, clock::now());
        if !is_ignored && !fields.is_empty() {
            self.patch_guarded(Patch::Status(json!({ "status": fields }))).await?;
            info!(ready = answer.is_ready, "stored the {}", kind.noun());
        }
        // The mark stays during an upload: a poll is a create too, and must not outlast a deletion.
        let is_over = answer.is_ready || is_ignored || self.content.is_due_for_deletion();
        if is_over {
            self.unmark().await?;
        }
        self.remember(|memory, uid| memory.forget(uid));
        if is_over {
            return Ok(());
        }
        if is_other {
            let message = "the driver returns another snapshot ID for the same name";
            return Err(Failure::new(Reason::BadDriverReply, message));
        }
        let interval = self.job.settings().snapshotter.poll_interval;
        let age = clock::now().duration_since(self.content.meta.created());
        let age = age.try_into().unwrap_or_default();
        self.remember(|memory, uid| {
            if age >= LONG_UPLOAD {
                memory.long_uploads.insert(uid.clone());
            }
            let gap = poll_gap(interval, age, memory.long_uploads.len());
            let next_poll = Now::read().plus(gap).instant;
            memory.uploads.insert(uid.clone(), Upload { next_poll, secrets });
        });
        Ok(())
    }

    /// Two IDs may be two names of one snapshot, so neither is deleted before the content is.
    async fn note_other(&mut self, other: Target) -> Outcome {
        let mut others = self.content.others.to_vec();
        if others.iter().any(|known| known.handle == other.handle) {
            return Ok(());
        }
        warn!(handle = %other.handle, "the driver has returned another ID for the same name");
        if others.len() >= MAX_OTHERS {
            return self.report_leak(&format!("{} is not recorded", other.handle)).await;
        }
        others.push(other);
        Ok(self.annotate(OTHER_SNAPSHOTS, json!(json!(others).to_string())).await?)
    }

    /// The secrets of the last poll. They are read again after any failure.
    fn take_kept_secrets(&self) -> Option<Secrets> {
        self.remember(|memory, uid| memory.uploads.get_mut(uid)?.secrets.take())
    }
}
