//! Single requests to kube-apiserver.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use kube::client::Body;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::{Notify, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};

use super::error::Status;
use super::reply::{self, ListPage};
use super::request::{JSON, Request};
use super::throttle::{Bucket, Gate};
use super::{ApiError, ErrorKind, ObjectId, ObjectKey, Patch, Query, Resource, Version, protobuf};
use crate::base::config::RateLimit;
use crate::clients::election::Term;

/// This outlasts the timeout that every write carries, so that kube-apiserver gives up on a write before we do.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// How often one request is sent again after a 429.
const THROTTLED_RETRIES: u32 = 10;

/// A handle on kube-apiserver. Its clones share one bound on requests in flight.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    gate: Arc<Gate>,
    bucket: Option<Arc<Bucket>>,
    term: Option<Term>,
    traffic: Traffic,
    /// When a request fails at the latest, with all its retries.
    deadline: Option<Instant>,
    /// Tells every watch that one of them has seen its resource's version go back.
    pub(super) went_back: Arc<Notify>,
}

/// What a handle's requests have to share with the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Traffic {
    /// Each takes a slot, and waits out a pause that a 429 has caused.
    Operations,
    /// They take no slot, but wait out a pause.
    Background,
    /// They wait for nothing, so that no backlog delays a renewal.
    Election,
}

impl Api {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            gate: Arc::new(Gate::new()),
            bucket: None,
            term: None,
            traffic: Traffic::Operations,
            deadline: None,
            went_back: Arc::default(),
        }
    }

    /// A handle with a fixed rate of its own, if one is given.
    pub fn limited(&self, limit: Option<RateLimit>) -> Self {
        Self { bucket: limit.map(|limit| Arc::new(Bucket::new(limit))), ..self.clone() }
    }

    /// A handle that sends nothing once `term` has run out.
    pub fn during(&self, term: &Term) -> Self {
        Self { term: Some(term.clone()), ..self.clone() }
    }

    /// A handle that takes no slot from operations. Its user bounds its own requests.
    pub fn background(&self) -> Self {
        match self.traffic {
            Traffic::Operations => Self { traffic: Traffic::Background, ..self.clone() },
            Traffic::Background | Traffic::Election => self.clone(),
        }
    }

    /// The election's lane. It has no limit and no retries: the election paces itself.
    pub fn for_election(&self) -> Self {
        Self { traffic: Traffic::Election, bucket: None, ..self.clone() }
    }

    /// A handle whose requests fail unless they are answered by `deadline`.
    pub fn until(&self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// How long no operation has sent a request.
    pub fn idle_for(&self) -> Duration {
        self.gate.idle_for()
    }

    /// Reads the latest version of an object; `None` if there is none.
    pub async fn get<T: DeserializeOwned>(
        &self,
        resource: Resource,
        key: &ObjectKey,
    ) -> Result<Option<T>, ApiError> {
        if !key.is_addressable() {
            return Ok(None);
        }
        absent_if_not_found(
            self.call(Request::new("get", Method::GET, resource, resource.object_path(key))).await,
        )
    }

    /// Reads one page of a consistent list. `after` is the previous page's `next`, or empty.
    /// A built-in object has only the fields of `kubernetes.proto`, so it must not be written back.
    pub async fn page<T: DeserializeOwned>(
        &self,
        query: &Query,
        after: &str,
    ) -> Result<ListPage<T>, ApiError> {
        self.call(query.page(after)).await
    }

    /// The present version of a resource.
    pub async fn current_version(&self, query: &Query) -> Result<Version, ApiError> {
        let page: ListPage<IgnoredAny> =
            self.call(query.request("list", &[("limit", "1")])).await?;
        Ok(page.metadata.resource_version.as_str().into())
    }

    /// Reads a whole list.
    pub async fn list<T: DeserializeOwned>(&self, query: &Query) -> Result<Vec<T>, ApiError> {
        let (mut items, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.page(query, &after).await?;
            items.extend(page.items.into_iter().flatten());
            after = page.metadata.next;
            if after.is_empty() {
                return Ok(items);
            }
        }
    }

    pub async fn create<T: DeserializeOwned>(
        &self,
        resource: Resource,
        namespace: &str,
        object: &impl Serialize,
    ) -> Result<T, ApiError> {
        let request =
            Request::new("create", Method::POST, resource, resource.collection_path(namespace));
        self.call(request.with_body(JSON, object)?).await
    }

    /// Replaces an object. It takes raw JSON, as fetched: a typed copy would drop newer fields.
    pub async fn update<T: DeserializeOwned>(
        &self,
        resource: Resource,
        key: &ObjectKey,
        object: &Value,
    ) -> Result<T, ApiError> {
        let request = Request::new("update", Method::PUT, resource, resource.object_path(key));
        self.call(request.with_body(JSON, object)?).await
    }

    pub async fn patch<T: DeserializeOwned>(
        &self,
        resource: Resource,
        key: &ObjectKey,
        patch: &Patch,
    ) -> Result<T, ApiError> {
        const MERGE: &str = "application/merge-patch+json";
        const STRATEGIC: &str = "application/strategic-merge-patch+json";
        const APPLY: &str = "application/apply-patch+yaml";
        let (verb, suffix, content_type, body) = match patch {
            Patch::Apply(body) => ("patch", "?fieldManager=chandler&force=true", APPLY, body),
            Patch::Merge(body) => ("patch", "", MERGE, body),
            Patch::Strategic(body) => ("patch", "", STRATEGIC, body),
            Patch::Status(body) if resource.is_custom => {
                ("patch the status of", "/status", MERGE, body)
            }
            Patch::Status(body) => ("patch the status of", "/status", STRATEGIC, body),
        };
        let request =
            Request::new(verb, Method::PATCH, resource, resource.object_path(key) + suffix);
        self.call(request.with_body(content_type, body)?).await
    }

    /// Deletes this incarnation of an object. One that is gone already counts as deleted.
    /// With `guard`, the object must still be at that version.
    pub async fn delete(
        &self,
        resource: Resource,
        id: &ObjectId,
        guard: Option<&Version>,
    ) -> Result<(), ApiError> {
        let preconditions = json!({ "uid": id.uid, "resourceVersion": guard.map(Version::as_str) });
        let options =
            json!({ "apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions });
        let request =
            Request::new("delete", Method::DELETE, resource, resource.object_path(&id.key));
        absent_if_not_found(self.call::<IgnoredAny>(request.with_body(JSON, &options)?).await)
            .map(drop)
    }

    /// The first of `versions` that discovery lists.
    pub async fn served(&self, versions: &[Resource]) -> Result<Option<Resource>, ApiError> {
        use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
        for &version in versions {
            let request = Request::new("discover", Method::GET, version, version.version_path());
            let list: Option<APIResourceList> = absent_if_not_found(self.call(request).await)?;
            if list.is_some_and(|list| {
                list.resources.iter().any(|served| served.name == version.plural)
            }) {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, ApiError> {
        request.decode(&self.fetch(&request).await?)
    }

    /// The body of a successful reply.
    pub(super) async fn fetch(&self, request: &Request) -> Result<Bytes, ApiError> {
        let Some(deadline) = self.deadline else { return self.exchange(request).await };
        timeout_at(deadline, self.exchange(request))
            .await
            .unwrap_or_else(|_| Err(request.timed_out()))
    }

    async fn exchange(&self, request: &Request) -> Result<Bytes, ApiError> {
        if let Some(bucket) = &self.bucket {
            bucket.take().await;
        }
        let (response, _slot) = self.send(request, self.traffic == Traffic::Operations).await?;
        read(request, response).await
    }

    /// Starts a watch, which takes no slot.
    pub(super) async fn open(&self, request: &Request) -> Result<Response<Body>, ApiError> {
        Ok(self.send(request, false).await?.0)
    }

    /// Sends a request, again while a 429 calls for that, and returns a successful response.
    async fn send(
        &self,
        request: &Request,
        takes_slot: bool,
    ) -> Result<(Response<Body>, Option<SemaphorePermit<'_>>), ApiError> {
        let mut retries = 0;
        loop {
            let slot = if takes_slot { self.gate.enter().await } else { None };
            if self.traffic != Traffic::Election {
                self.gate.unpaused().await;
            }
            if self.term.as_ref().is_some_and(|term| !term.is_valid()) {
                return Err(request.error(ErrorKind::Rejected, "the Lease has run out"));
            }
            let response = within_deadline(request, self.client.send(request.to_http()?)).await?;
            let (code, pause) = (response.status(), retry_after(&response));
            if code.is_success() {
                return Ok((response, slot));
            }
            let body = read(request, response).await?;
            // Only kube-apiserver answers in protobuf, where the kind is on the envelope.
            let status = reply::decode(&body, PhantomData::<Status>)
                .ok()
                .filter(|status| status.kind == "Status" || body.starts_with(protobuf::MAGIC));
            let may_retry = code == StatusCode::TOO_MANY_REQUESTS
                && retries < THROTTLED_RETRIES
                && self.traffic != Traffic::Election;
            match may_retry.then(|| Throttled::judge(request, takes_slot, status.is_some())) {
                Some(Throttled::PauseAll) => self.gate.refused(slot, pause),
                Some(Throttled::WaitAlone) => {
                    drop(slot);
                    sleep(pause).await;
                }
                Some(Throttled::GiveUp) | None => {
                    let status = status.unwrap_or_else(|| Status {
                        message: format!("{code}: {}", String::from_utf8_lossy(&body).trim()),
                        ..Status::default()
                    });
                    let status = Status { code: code.as_u16(), ..status };
                    return Err(ApiError::from_status(request.verb, request.resource, &status));
                }
            }
            retries += 1;
        }
    }
}

/// What follows a 429.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Throttled {
    /// The request fails.
    GiveUp,
    /// The request waits and is sent again.
    WaitAlone,
    /// Every request waits, and fewer are sent at once afterwards.
    PauseAll,
}

impl Throttled {
    /// Priority and fairness refuses in plain text, before it reads the request. A `Status` comes
    /// from later on, and is about one object, tenant or resource: from an admission plugin or
    /// webhook for a write, and from a watch cache that is still filling for a read.
    fn judge(request: &Request, is_operation: bool, has_status: bool) -> Self {
        if request.resource == Resource::EVENTS || (has_status && request.method != Method::GET) {
            Self::GiveUp
        } else if is_operation && !has_status {
            Self::PauseAll
        } else {
            Self::WaitAlone
        }
    }
}

async fn read(request: &Request, response: Response<Body>) -> Result<Bytes, ApiError> {
    within_deadline(request, response.into_body().collect_bytes()).await
}

async fn within_deadline<T>(
    request: &Request,
    step: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    match tokio::time::timeout(REQUEST_TIMEOUT, step).await {
        Ok(result) => result.map_err(|error| request.transport_error(&error)),
        Err(_) => Err(request.timed_out()),
    }
}

fn retry_after(response: &Response<Body>) -> Duration {
    let seconds = response
        .headers()
        .get(header::RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    Duration::from_secs(seconds.unwrap_or(1u64).clamp(1, 60))
}

fn absent_if_not_found<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
