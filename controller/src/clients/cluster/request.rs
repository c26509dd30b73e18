//! Builds requests: their paths, headers and bodies.

use std::borrow::Cow;
use std::marker::PhantomData;

use bytes::Bytes;
use http::{Method, header};
use kube::client::Body;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{ApiError, ErrorKind, Resource, Version, protobuf, reply};

/// The query parameter of every write. kube-apiserver counts it from the request's arrival, whereas
/// its own limit of 34 s begins only after up to 15 s in a queue of priority and fairness.
const WRITE_TIMEOUT: &str = "timeout=34s";
const PAGE_SIZE: &str = "500";
pub const JSON: &str = "application/json";
const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf,application/json";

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

/// One request, which can be sent any number of times.
pub(super) struct Request {
    pub verb: &'static str,
    pub resource: Resource,
    pub method: Method,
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

    /// A request for one page of a consistent list. `after` is the previous page's `next`, or empty.
    pub(super) fn page(&self, after: &str) -> Request {
        self.request("list", &[("limit", PAGE_SIZE), ("continue", after)])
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
    pub fn new(verb: &'static str, method: Method, resource: Resource, path: String) -> Self {
        // What a get returns may be written back, so it needs every field. A write's reply is only read.
        let is_only_read = method != Method::GET && has_protobuf(resource);
        let accept = if is_only_read { PROTOBUF_OR_JSON } else { JSON };
        Self { verb, resource, method, path, accept: accept.into(), body: None }
    }

    pub fn with_body(
        self,
        content_type: &'static str,
        body: &impl Serialize,
    ) -> Result<Self, ApiError> {
        let body = serde_json::to_vec(body)
            .map_err(|error| self.error(ErrorKind::Rejected, &error.to_string()))?;
        Ok(Self { body: Some((content_type, body.into())), ..self })
    }

    pub fn to_http(&self) -> Result<http::Request<Body>, ApiError> {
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

    pub fn error(&self, kind: ErrorKind, message: &str) -> ApiError {
        ApiError::new(kind, self.verb, self.resource, message)
    }

    /// Reads the body of a successful reply.
    pub fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, ApiError> {
        reply::decode(body, PhantomData).map_err(|why| self.unreadable(&why))
    }

    pub fn unreadable(&self, why: &str) -> ApiError {
        self.error(ErrorKind::Unknown, &format!("unreadable reply ({why})"))
    }

    pub fn timed_out(&self) -> ApiError {
        self.error(ErrorKind::Unknown, "kube-apiserver did not answer in time")
    }

    pub fn transport_error(&self, error: &dyn std::error::Error) -> ApiError {
        ApiError::from_transport(self.verb, self.resource, error)
    }
}
