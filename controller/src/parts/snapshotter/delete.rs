//! Deletes a content's snapshot, and lets the content go.

use std::sync::Arc;
use std::time::Duration;

use chandler_crds::text::sanitize;
use serde_json::{Value, json};
use smol_str::SmolStr;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::attempt::Attempt;
use super::calls::{self, Secrets};
use super::{Deletion, Request, create, status};
use crate::base::clock;
use crate::cache::content::Target;
use crate::cache::{Content, ContentKind, GroupContent, MetadataOnly, SingleContent};
use crate::clients::cluster::{ErrorKind, NewEvent, Patch};
use crate::clients::driver::DriverError;
use crate::engine::FinalizerEdit;
use crate::engine::events::{EventReason, snapshotter_component};
use crate::model::queue::{Failure, Outcome};
use crate::model::snapshotter::{Hold, Obstacle};

/// How long failing calls hold a content that the Go snapshotter would let go.
const SHORT_HOLD: Duration = Duration::from_mins(1);
/// How long a create that gets no answer holds it. There the Go snapshotter waits for ever.
const LONG_HOLD: Duration = Duration::from_hours(1);
/// How often a call is tried at the least, since an outage may use up the time.
const MIN_ATTEMPTS: u32 = 3;
/// The longest back-off within a short hold.
const HOLD_GAP: Duration = Duration::from_secs(10);

impl Attempt<'_> {
    /// Learns the handle, and that no earlier create is still running.
    pub async fn settle(&mut self, request: &Request) -> Outcome {
        let secrets = self.deletion_secrets().await?;
        self.prepare_to_call().await?;
        let started = Instant::now();
        let failure = match self.call_create(request, secrets).await {
            Ok(answer) => return self.store(&answer, None).await,
            Err(failure) => failure,
        };
        if self.content.status.handle.is_none() {
            self.hold(Obstacle::DriverCall, failure, started, LONG_HOLD)?;
            let (name, volumes) = (&request.name, request.volumes.join(", "));
            let what =
                format!("the request for {name} of {volumes} was given up with no clear answer");
            self.report_leak(&what).await?;
            return self.let_go(None).await;
        }
        if failure.driver.as_ref().is_some_and(create::may_have_effect) {
            self.hold(Obstacle::DriverCall, failure, started, SHORT_HOLD)?;
        }
        self.remember(|memory, uid| memory.forget(uid));
        self.unmark().await
    }

    pub async fn delete(&mut self, deletion: &Deletion) -> Outcome {
        if let Some(stored) = &deletion.stored
            && let Some(heir) = self.heir(stored).await?
        {
            return self.leave_to(&heir).await;
        }
        let (job, kind, started) = (self.job, self.content.kind, Instant::now());
        let mut others = Vec::new();
        for other in &deletion.others {
            if !self.is_part_of_group(other, deletion).await? && !self.is_anothers(other) {
                others.push(other);
            }
        }
        let has_calls = deletion.stored.is_some() || !others.is_empty();
        let secrets = if has_calls { self.deletion_secrets().await? } else { Secrets::new() };
        // The last thing before the call: an administrator's rescue must beat a stale cache.
        let live = self.read_live().await?;
        if let Some(stored) = &deletion.stored {
            calls::delete(job, kind, stored, secrets.clone()).await?;
            info!("deleted");
        }
        let (mut left, mut last_failure) = (Vec::new(), None);
        for other in others {
            if let Err(failure) = calls::delete(job, kind, other, secrets.clone()).await {
                left.push(other.handle.as_str());
                last_failure = Some(failure);
            }
        }
        if let Some(failure) = last_failure {
            self.hold(Obstacle::DriverCall, failure, started, SHORT_HOLD)?;
            self.report_leak(&format!("the driver does not delete {}", left.join(", "))).await?;
        }
        if let Some(what) = self.doubt_after(deletion, &secrets) {
            self.report_leak(&what).await?;
        }
        self.let_go(Some(live)).await?;
        // Another's finalizer keeps the content, which must not offer a snapshot that is gone.
        if deletion.stored.is_some()
            && self.content.meta.outlasts(kind.finalizer())
            && let Err(error) =
                self.patch(Patch::Status(json!({ "status": status::deleted(kind) }))).await
        {
            debug!("the status is not cleared: {error}");
        }
        Ok(())
    }

    /// Another content that has this snapshot, and will delete it when its own time comes. It is
    /// read live, or two contents could each leave the snapshot to the other. An import counts even
    /// before its look-up: if that never succeeds, its own deletion reports the snapshot.
    async fn heir(&self, target: &Target) -> Result<Option<Arc<Content>>, Failure> {
        let will_delete = |twin: &Content| {
            twin.deletes
                && !twin.is_member
                && twin.meta.has(twin.kind.finalizer())
                && !twin.is_due_for_deletion()
        };
        for twin in self.twins(target).iter().filter(|twin| will_delete(twin)) {
            if let Some((live, _)) = self.fetch(twin.meta.key()).await?
                && will_delete(&live)
                && live.target().is_some_and(|it| it.handle == target.handle)
            {
                return Ok(Some(live));
            }
        }
        Ok(None)
    }

    async fn leave_to(&self, heir: &Content) -> Outcome {
        let loses_secret = self.content.secret.is_some() && heir.secret.is_none();
        let (live, heir) = (self.read_live().await?, heir.meta.name());
        // The driver may then look in another account, and a miss counts as success.
        if let Some(Target { handle, .. }) = self.content.target().filter(|_| loses_secret) {
            let what = format!("{handle} is left to content {heir}, which has no deletion secret");
            self.report_leak(&what).await?;
        }
        // They may be further names of the snapshot that stays.
        let others = Vec::from_iter(self.content.others.iter().map(|it| it.handle.as_str()));
        if !others.is_empty() {
            let what = format!("content {heir} may share {}", others.join(", "));
            self.report_leak(&what).await?;
        }
        info!(%heir, "left the {} to another content that has it", self.content.kind.noun());
        self.let_go(Some(live)).await
    }

    /// Why a snapshot that the policy says to delete may still be there, if it may.
    fn doubt_after(&self, deletion: &Deletion, secrets: &Secrets) -> Option<String> {
        let content = &self.content;
        if !content.deletes || content.is_member {
            return None;
        }
        let Some(stored) = &deletion.stored else {
            let kept = self.list_kept(content.target().map(|it| it.handle))?;
            return Some(format!("it was never looked up, so Chandler does not delete {kept}"));
        };
        // The driver may have looked in another account, and a miss counts as success.
        let lacked_secret = secrets.is_empty() && content.secret.is_some();
        lacked_secret.then(|| format!("{} was deleted without its secret", stored.handle))
    }

    /// Whether the content's snapshot object is known to be gone, so that nobody will release it.
    pub async fn is_orphan(&self) -> Result<bool, Failure> {
        let owner = &self.content.owner;
        let resource = self.content.kind.owner_resource(self.job.settings());
        match self.job.api.get::<MetadataOnly>(resource, &owner.key).await {
            Ok(found) => Ok(found.is_none_or(|found| found.metadata.uid != owner.uid)),
            // The stock role has no right on these.
            Err(error) if error.is_denied() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Lets an orphan go, and keeps its snapshot: a content that was restored from another
    /// cluster's backup looks just the same.
    pub async fn abandon(&self) -> Outcome {
        let (live, content) = (self.read_live().await?, &self.content);
        let name = self.job.settings().snapshot_name(content.kind, &content.owner.uid);
        let first = content.target().map(|it| it.handle).or(content.is_creating.then_some(name));
        let kept = self.list_kept(first);
        if let Some(kept) = kept.filter(|_| content.deletes && !content.is_member) {
            let what =
                format!("its content was never released, so Chandler does not delete {kept}");
            self.report_leak(&what).await?;
        }
        self.let_go(Some(live)).await
    }

    /// Lists `first` and the further IDs that no other content wants. A content from a backup may
    /// have only the latter, because its status is not restored.
    fn list_kept(&self, first: Option<SmolStr>) -> Option<String> {
        let others = self.content.others.iter().filter(|other| !self.is_anothers(other));
        let kept = first.as_deref().into_iter().chain(others.map(|other| other.handle.as_str()));
        let kept = Vec::from_iter(kept);
        (!kept.is_empty()).then(|| kept.join(", "))
    }

    /// The event is all that will remain of the content, so it is written before that goes. If
    /// events keep failing, the log has to do.
    pub async fn report_leak(&self, what: &str) -> Outcome {
        let (noun, owner) = (self.content.kind.noun(), &self.content.owner.key);
        let message = format!("The backend may keep a {noun} of {owner}: {what}");
        // The log has room for every further ID, and an event may not.
        warn!("{}", sanitize(&message, 8192));
        let (message, started) = (sanitize(&message, 1024), Instant::now());
        let event = NewEvent {
            resource: self.resource(),
            object: &self.content.meta.id,
            is_warning: true,
            reason: &format!("{:?}", EventReason::PossibleLeak),
            message: &message,
            component: &snapshotter_component(&self.job.settings().driver),
            time: clock::now(),
        };
        match self.job.api.create_event(event).await {
            Err(error) if error.kind == ErrorKind::Unknown => {
                self.hold(Obstacle::Report, error.into(), started, SHORT_HOLD)?;
            }
            Err(error) => debug!("an event was lost: {error}"),
            Ok(_) => {}
        }
        self.job.context.metrics.journal.given_up.inc();
        Ok(())
    }

    pub fn warn_of_deletion(&self, failure: &Failure) {
        let reason = match self.content.kind {
            ContentKind::Single => EventReason::SnapshotDeleteError,
            ContentKind::Group => EventReason::GroupSnapshotDeleteError,
        };
        let message = format!("Failed to delete {}: {failure}", self.content.kind.noun());
        self.job.context.events.write(reason.on(self.resource(), &self.content.meta.id, message));
    }

    /// Passes the failure on until it has held the content for `limit`, or refusals have for
    /// [`SHORT_HOLD`].
    fn hold(
        &self,
        obstacle: Obstacle,
        failure: Failure,
        started: Instant,
        limit: Duration,
    ) -> Outcome {
        let is_final = is_final(&failure);
        let hold = self.remember(|memory, uid| {
            let first = Hold { failing_since: started, failures: 0, refused_since: None };
            let hold = memory.holds.entry((uid.clone(), obstacle)).or_insert(first);
            hold.failures = hold.failures.saturating_add(1);
            hold.refused_since = hold.refused_since.or(is_final.then_some(started));
            *hold
        });
        let (since, limit) = match hold.refused_since {
            Some(since) if is_final && limit > SHORT_HOLD => (since, SHORT_HOLD),
            _ => (hold.failing_since, limit),
        };
        let left = limit.saturating_sub(since.elapsed());
        if left.is_zero() && hold.failures >= MIN_ATTEMPTS {
            return Ok(());
        }
        let retry = self.job.settings().snapshotter.common.retry;
        let gap = retry.gap(self.job.failures.saturating_add(1));
        let gap = if limit == SHORT_HOLD { gap.min(HOLD_GAP) } else { gap };
        let end = format!(
            "it is given up after {MIN_ATTEMPTS} attempts and another {} s",
            left.as_secs()
        );
        Err(failure.and(&end).retry_after(gap))
    }

    async fn let_go(&self, live: Option<Value>) -> Outcome {
        let (job, content) = (self.job, &self.content);
        let mut removal = FinalizerEdit::remove(&content.meta, content.kind.finalizer()).guarded();
        if let Some(live) = live {
            removal = removal.on_fetched(live);
        }
        match content.kind {
            ContentKind::Single => job.edit_finalizer::<SingleContent>(removal).await?,
            ContentKind::Group => job.edit_finalizer::<GroupContent>(removal).await?,
        }
        Ok(())
    }

    async fn deletion_secrets(&self) -> Result<Secrets, Failure> {
        let secret = self.content.secret.as_ref().filter(|secret| !secret.namespace.is_empty());
        self.job.secret_or_none("snapshotter", secret).await
    }

    /// Such a snapshot must not be deleted by itself. A look-up that fails tells nothing.
    async fn is_part_of_group(
        &self,
        target: &Target,
        deletion: &Deletion,
    ) -> Result<bool, Failure> {
        if self.content.kind == ContentKind::Group {
            return Ok(false);
        }
        let secret = deletion.look_up_secret.as_ref();
        let secrets = self.job.secret_or_none("snapshotter-list", secret).await?;
        let found = calls::look_up(self.job, ContentKind::Single, target, secrets).await;
        Ok(found.is_ok_and(|answer| answer.group.is_some()))
    }

    /// Whether another content still wants the snapshot.
    fn is_anothers(&self, target: &Target) -> bool {
        self.twins(target).iter().any(|twin| !(twin.deletes && twin.is_due_for_deletion()))
    }

    /// The cached contents that have or name the snapshot, perhaps this one among them.
    fn twins(&self, target: &Target) -> Vec<Arc<Content>> {
        let kind = self.content.kind;
        self.job.with(|state| {
            let names = state.cache.indexes.contents_by_handle.get(&(kind, target.handle.clone()));
            names.filter_map(|name| state.cache.content(kind, name).cloned()).collect()
        })
    }
}

/// Whether the call is over. A reply that cannot be used says that too.
fn is_final(failure: &Failure) -> bool {
    !failure.driver.as_ref().is_some_and(DriverError::is_uncertain)
}
