//! One attempt at one operation, and the I/O that it may do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::{Context, State};
use crate::cache::settings::Settings;
use crate::cache::{Awaited, Cached, Meta, MetadataOnly, Record};
use crate::clients::cluster::{Api, ApiError, ObjectKey, Patch, Resource, Version};
use crate::clients::driver::{Driver, DriverError};
use crate::clients::election::Term;
use crate::model::queue::{Failure, Item, Key, Now};

/// How long an operation waits for the watch to show its writes. Past that the watch is stalled,
/// and the guards on each write keep a plan made from the old record harmless.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Job {
    pub context: Arc<Context>,
    /// Under the part's rate limit, and only for as long as `term` lasts.
    pub api: Api,
    pub term: Term,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// How many attempts with the present intent have failed.
    pub failures: u32,
    pub key: Key,
    writes: Mutex<Vec<UnseenWrite>>,
}

/// A write that the cache has yet to show.
struct UnseenWrite {
    seen: oneshot::Receiver<()>,
    key: ObjectKey,
    forget: fn(&mut State, &ObjectKey),
}

impl Job {
    pub fn new(context: Arc<Context>, api: Api, term: Term, key: Key, item: &Item) -> Self {
        let (attempt, failures) = (item.attempts, item.failures);
        Self { context, api, term, attempt, failures, key, writes: Mutex::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.context.settings
    }

    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        self.context.with(action)
    }

    /// Calls the driver under the part's timeout, unless the Lease has run out.
    pub async fn call<'a, T, F>(
        &'a self,
        call: impl FnOnce(&'a Driver, Duration) -> F,
    ) -> Result<T, DriverError>
    where
        F: Future<Output = Result<T, DriverError>>,
    {
        self.call_with_timeout(self.settings().part(self.key.part()).timeout, call).await
    }

    /// The same under another timeout.
    pub async fn call_with_timeout<'a, T, F>(
        &'a self,
        timeout: Duration,
        call: impl FnOnce(&'a Driver, Duration) -> F,
    ) -> Result<T, DriverError>
    where
        F: Future<Output = Result<T, DriverError>>,
    {
        self.set_calling_driver(true);
        let result = match self.term.is_valid() {
            true => call(&self.context.driver, timeout).await,
            false => Err(DriverError {
                code: tonic::Code::Cancelled,
                message: "the Lease has run out".to_owned(),
            }),
        };
        self.set_calling_driver(false);
        result
    }

    fn set_calling_driver(&self, calling: bool) {
        self.with(|state| {
            state.queue.set_calling_driver(&self.key, calling, Now::read());
            state.mark_row_dirty(&self.key);
        });
    }

    /// Reads an object live.
    pub async fn fetch<R: Record>(&self, key: &ObjectKey) -> Result<Option<R>, ApiError> {
        Ok(self
            .api
            .get(R::resource(self.settings()), key)
            .await?
            .map(|wire| R::fold(wire, self.settings())))
    }

    /// Reads an object live, both as a record and as the raw JSON that [`Self::update`] takes.
    pub async fn fetch_raw<R: Record>(
        &self,
        key: &ObjectKey,
    ) -> Result<Option<(R, Value)>, Failure> {
        let Some(raw) = self.api.get::<Value>(R::resource(self.settings()), key).await? else {
            return Ok(None);
        };
        let unreadable = |error| {
            Failure::new(Reason::ClusterError, format!("unreadable {}: {error}", R::RESOURCE.kind))
        };
        Ok(Some((R::fold(R::Wire::deserialize(&raw).map_err(unreadable)?, self.settings()), raw)))
    }

    /// Creates a cluster-scoped object.
    pub async fn create<R: Cached>(&self, object: &impl Serialize) -> Result<(), ApiError> {
        let reply: MetadataOnly = self.api.create(R::RESOURCE, "", object).await?;
        self.expect_arrival::<R>(&reply.metadata.fold(self.settings()));
        Ok(())
    }

    /// Replaces an object with an edited copy of what [`Self::fetch_raw`] gave.
    pub async fn update<R: Cached>(&self, known: &Meta, object: &Value) -> Result<(), ApiError> {
        let reply: MetadataOnly = self.api.update(R::RESOURCE, known.key(), object).await?;
        let version = reply.metadata.version();
        // A write that ends in the object's deletion answers with the version before it.
        let is_last = version == known.version;
        self.expect::<R>(
            known.key(),
            if is_last { Awaited::LaterThan(version) } else { Awaited::Version(version) },
        );
        Ok(())
    }

    /// Patches this incarnation of an object, whatever its version. Returns the result.
    pub async fn patch<R: Cached>(&self, known: &Meta, patch: Patch) -> Result<R, ApiError> {
        let patch = patch.with_metadata("uid", json!(known.id.uid));
        let record = R::fold(
            self.api.patch(R::resource(self.settings()), known.key(), &patch).await?,
            self.settings(),
        );
        self.expect::<R>(known.key(), Awaited::Version(record.meta().version.clone()));
        Ok(record)
    }

    /// Patches an object's status, built-in or custom. With `guard`, the object must still be at
    /// that version.
    pub async fn patch_status<R: Cached>(
        &self,
        known: &Meta,
        body: Value,
        guard: Option<&Version>,
    ) -> Result<R, ApiError> {
        let patch = Patch::Status(body);
        match guard {
            Some(version) => self.patch(known, patch.guarded_by(version)).await,
            None => self.patch(known, patch).await,
        }
    }

    /// Patches an object only if it is still as the decision saw it.
    pub async fn patch_guarded<R: Cached>(
        &self,
        known: &Meta,
        patch: Patch,
    ) -> Result<R, ApiError> {
        self.patch(known, patch.guarded_by(&known.version)).await
    }

    /// Holds the operation back, once it ends, until the cache shows a cached object as `awaited`.
    /// So no plan is older than its operation's own writes.
    pub(super) fn expect<R: Cached>(&self, key: &ObjectKey, awaited: Awaited) {
        if self.with(|state| R::table(&mut state.cache).get(key).is_some()) {
            self.wait_for::<R>(key, awaited);
        }
    }

    /// The same for an object that the cache may not have yet.
    pub fn expect_arrival<R: Cached>(&self, object: &Meta) {
        self.wait_for::<R>(object.key(), Awaited::Version(object.version.clone()));
    }

    fn wait_for<R: Cached>(&self, key: &ObjectKey, awaited: Awaited) {
        if let Some(seen) = self.with(|state| R::table(&mut state.cache).when_seen(key, awaited)) {
            let forget =
                |state: &mut State, key: &ObjectKey| R::table(&mut state.cache).forget_waiters(key);
            self.writes.lock().push(UnseenWrite { seen, key: key.clone(), forget });
        }
    }

    /// Waits until the cache shows the attempt's writes.
    pub async fn settle(&self) {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let writes = std::mem::take(&mut *self.writes.lock());
        for UnseenWrite { seen, key, forget } in writes {
            if timeout_at(deadline, seen).await.is_err() {
                self.with(|state| forget(state, &key));
            }
        }
    }

    /// Reads a secret's data; `role` names it in errors. They reach a claim's owner, so the
    /// secret's own name goes only to the log.
    pub async fn secret(
        &self,
        role: &str,
        key: Option<&ObjectKey>,
    ) -> Result<BTreeMap<String, String>, Failure> {
        #[derive(Deserialize)]
        struct Secret {
            data: Option<BTreeMap<String, k8s_openapi::ByteString>>,
        }
        let Some(key) = key else { return Ok(BTreeMap::new()) };
        let unreadable = |why: &str| {
            warn!(secret = %key, "the {role} secret {why}");
            Failure::new(Reason::SecretMissing, format!("the {role} secret {why}"))
        };
        let data = match self.api.get::<Secret>(Resource::SECRETS, key).await {
            Ok(Some(secret)) => secret.data.unwrap_or_default(),
            Ok(None) => return Err(unreadable("does not exist")),
            Err(error) if error.is_denied() => {
                return Err(unreadable(&format!("cannot be read: {}", error.redacted())));
            }
            Err(error) => return Err(error.into()),
        };
        let as_text =
            |(name, value): (String, k8s_openapi::ByteString)| match String::from_utf8(value.0) {
                Ok(text) => Ok((name, text)),
                Err(_) => Err(unreadable(&format!("has a value that is not UTF-8, under {name}"))),
            };
        data.into_iter().map(as_text).collect()
    }

    /// The same for a call that undoes something: if the secret is gone, the driver may still
    /// manage without it, and nothing else would ever finish the operation.
    pub async fn secret_or_none(
        &self,
        role: &str,
        key: Option<&ObjectKey>,
    ) -> Result<BTreeMap<String, String>, Failure> {
        match self.secret(role, key).await {
            Err(failure) if failure.problem.reason == Reason::SecretMissing => Ok(BTreeMap::new()),
            result => result,
        }
    }
}
