//! Single requests to kube-apiserver.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use kube::client::Body;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Notify, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};

use super::error::Status;
use super::throttle::{Bucket, Gate};
use super::{ApiError, ErrorKind, ObjectId, ObjectKey, Resource, Version, protobuf};
use crate::base::config::RateLimit;
use crate::clients::election::Term;

/// The query parameter of every write. kube-apiserver counts it from the request's arrival, whereas
/// its own limit of 34 s begins only after up to 15 s in a queue of priority and fairness.
const WRITE_TIMEOUT: &str = "timeout=34s";
/// This outlasts [`WRITE_TIMEOUT`], so that kube-apiserver gives up on a write before we do.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// How often one request is sent again after a 429.
const THROTTLED_RETRIES: u32 = 10;
const PAGE_SIZE: &str = "500";
const JSON: &str = "application/json";
const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf,application/json";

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

/// A partial write.
pub enum Patch {
    /// A JSON merge patch: the only kind that custom resources take.
    Merge(Value),
    /// A strategic merge patch, which edits finalizers and conditions one by one.
    Strategic(Value),
    /// A patch of the `status` subresource: strategic, but for a custom resource.
    Status(Value),
    /// A server-side apply: the only way to add a finalizer to a custom resource with no guard.
    /// Whatever one apply sets and the next leaves out is removed.
    Apply(Value),
}

impl Patch {
    /// Makes the patch fail with a conflict unless the object is still at `version`.
    pub fn guarded_by(self, version: &Version) -> Self {
        self.with_metadata("resourceVersion", version.as_str().into())
    }

    pub fn with_metadata(mut self, field: &str, value: Value) -> Self {
        let (Self::Merge(body) | Self::Strategic(body) | Self::Status(body) | Self::Apply(body)) =
            &mut self;
        body["metadata"][field] = value;
        self
    }
}

/// Which objects a list or a watch covers.
#[derive(Clone, Debug)]
pub struct Query {
    pub resource: Resource,
    /// Empty for all namespaces.
    pub namespace: smol_str::SmolStr,
    pub labels: Option<String>,
    pub fields: Option<String>,
    pub metadata_only: bool,
}

/// One page of a list.
#[derive(Deserialize)]
pub struct ListPage<T> {
    pub metadata: PageMeta,
    pub items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    pub resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub next: String,
}

pub(super) struct Request {
    verb: &'static str,
    resource: Resource,
    method: Method,
    path: String,
    accept: Cow<'static, str>,
    body: Option<(&'static str, Bytes)>,
}

impl Query {
    pub fn all(resource: Resource) -> Self {
        Self {
            resource,
            namespace: Default::default(),
            labels: None,
            fields: None,
            metadata_only: false,
        }
    }

    /// A request for a list or a watch.
    pub(super) fn request(&self, verb: &'static str, parameters: &[(&str, &str)]) -> Request {
        let selectors = [("labelSelector", &self.labels), ("fieldSelector", &self.fields)];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()))
            .extend_pairs(
                selectors.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))),
            )
            .finish();
        let path = format!("{}?{query}", self.resource.collection_path(&self.namespace));
        let accept = self.accept(verb == "list").into();
        Request { accept, ..Request::new(verb, Method::GET, self.resource, path) }
    }

    /// Protobuf comes first. Any server may answer in JSON.
    fn accept(&self, is_list: bool) -> String {
        let form = match (self.metadata_only, is_list) {
            (true, true) => ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
            (true, false) => ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
            (false, _) => "",
        };
        let json = if self.metadata_only { format!("{JSON}{form},{JSON}") } else { JSON.into() };
        if !has_protobuf(self.resource) {
            return json;
        }
        format!("{}{form},{json}", protobuf::MEDIA_TYPE)
    }
}

fn has_protobuf(resource: Resource) -> bool {
    !resource.is_custom && protobuf::Message::named(resource.kind).is_some()
}

impl Request {
    fn new(verb: &'static str, method: Method, resource: Resource, path: String) -> Self {
        // What a get returns may be written back, so it needs every field. A write's reply is only read.
        let is_only_read = method != Method::GET && has_protobuf(resource);
        let accept = if is_only_read { PROTOBUF_OR_JSON } else { JSON };
        Self { verb, resource, method, path, accept: accept.into(), body: None }
    }

    fn with_body(
        self,
        content_type: &'static str,
        body: &impl Serialize,
    ) -> Result<Self, ApiError> {
        let body = serde_json::to_vec(body)
            .map_err(|error| self.error(ErrorKind::Rejected, &error.to_string()))?;
        Ok(Self { body: Some((content_type, body.into())), ..self })
    }

    fn to_http(&self) -> Result<http::Request<Body>, ApiError> {
        let uri = match self.method {
            Method::GET => self.path.clone(),
            _ if self.path.contains('?') => format!("{}&{WRITE_TIMEOUT}", self.path),
            _ => format!("{}?{WRITE_TIMEOUT}", self.path),
        };
        let builder = http::Request::builder()
            .method(&self.method)
            .uri(uri)
            .header(header::ACCEPT, &*self.accept);
        let request = match &self.body {
            Some((content_type, body)) => {
                builder.header(header::CONTENT_TYPE, *content_type).body(body.clone().into())
            }
            None => builder.body(Body::empty()),
        };
        request.map_err(|error| self.error(ErrorKind::Rejected, &error.to_string()))
    }

    pub(super) fn error(&self, kind: ErrorKind, message: &str) -> ApiError {
        ApiError::new(kind, self.verb, self.resource, message)
    }

    fn timed_out(&self) -> ApiError {
        self.error(ErrorKind::Unknown, "kube-apiserver did not answer in time")
    }

    pub(super) fn transport_error(&self, error: &dyn std::error::Error) -> ApiError {
        ApiError::from_transport(self.verb, self.resource, error)
    }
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
        self.call(query.request("list", &[("limit", PAGE_SIZE), ("continue", after)])).await
    }

    /// The present version of a resource.
    pub async fn current_version(&self, query: &Query) -> Result<Version, ApiError> {
        let page: ListPage<serde::de::IgnoredAny> =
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
        absent_if_not_found(
            self.call::<serde::de::IgnoredAny>(request.with_body(JSON, &options)?).await,
        )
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
        let Some(deadline) = self.deadline else { return self.exchange(&request).await };
        timeout_at(deadline, self.exchange(&request))
            .await
            .unwrap_or_else(|_| Err(request.timed_out()))
    }

    async fn exchange<T: DeserializeOwned>(&self, request: &Request) -> Result<T, ApiError> {
        if let Some(bucket) = &self.bucket {
            bucket.take().await;
        }
        let (response, _slot) = self.send(request, self.traffic == Traffic::Operations).await?;
        let body = read(request, response).await?;
        decode(&body)
            .map_err(|why| request.error(ErrorKind::Unknown, &format!("unreadable reply ({why})")))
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
            let status = decode::<Status>(&body)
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

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    if body.starts_with(protobuf::MAGIC) {
        return protobuf::object(body).map_err(|error| error.to_string());
    }
    // serde's own message quotes the value that it choked on, which may be a secret's.
    serde_json::from_slice(body)
        .map_err(|error| format!("{:?} error at column {}", error.classify(), error.column()))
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
