//! Errors as Kubernetes `Status` objects, worded as kube-apiserver words them: clients match on it.

use axum::body::Body;
use axum::response::Response;
use chandler_crds::text::sanitize;
use http::{HeaderValue, StatusCode, header};
use kube::core::Status;
use kube::core::response::{StatusCause, StatusDetails};
use serde_json::json;

use crate::store::Version;

/// A refusal, ready to be sent as a reply or as a watch's last event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ApiError(Box<Status>);

impl From<Box<Status>> for ApiError {
    fn from(mut status: Box<Status>) -> Self {
        status.message = sanitize(&status.message, 2048);
        if matches!(status.code, 429 | 503) { Self(status).retry_soon() } else { Self(status) }
    }
}

impl ApiError {
    fn new(code: u16, reason: &str, message: &str) -> Self {
        Self(Status::failure(&sanitize(message, 2048), reason).with_code(code).boxed())
    }

    pub fn bad_request(message: impl AsRef<str>) -> Self {
        Self::new(400, "BadRequest", message.as_ref())
    }

    pub fn unauthorized() -> Self {
        Self::new(401, "Unauthorized", "Unauthorized")
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(403, "Forbidden", message)
    }

    pub fn no_such_path() -> Self {
        Self::new(404, "NotFound", "the server could not find the requested resource")
    }

    pub fn not_found(group: &str, resource: &str, name: &str) -> Self {
        Self::new(404, "NotFound", &format!("{resource}.{group} {name:?} not found"))
            .about(group, resource, name)
    }

    pub fn method_not_allowed(message: &str) -> Self {
        Self::new(405, "MethodNotAllowed", message)
    }

    pub fn not_acceptable() -> Self {
        let message = "only the following media types are accepted: application/json";
        Self::new(406, "NotAcceptable", message)
    }

    pub fn expired(message: &str) -> Self {
        Self::new(410, "Expired", message)
    }

    pub fn too_old(asked: Version, oldest: Version) -> Self {
        Self::expired(&format!("too old resource version: {asked} ({oldest})"))
    }

    pub fn body_too_large(limit: usize) -> Self {
        Self::new(413, "RequestEntityTooLarge", &format!("the body is over {limit} bytes"))
    }

    /// List options that contradict each other.
    pub fn invalid_options(field: &str, fault: &str) -> Self {
        let message = format!("ListOptions.meta.k8s.io \"\" is invalid: {field}: {fault}");
        Self::new(422, "Invalid", &message).about("meta.k8s.io", "ListOptions", "").caused_by(
            "FieldValueForbidden",
            fault,
            field,
        )
    }

    pub fn too_many_requests(message: &str) -> Self {
        Self::new(429, "TooManyRequests", message).retry_soon()
    }

    pub fn internal(message: &str) -> Self {
        Self::new(500, "InternalError", &format!("Internal error occurred: {message}"))
    }

    pub fn unavailable(message: &str) -> Self {
        Self::new(503, "ServiceUnavailable", message).retry_soon()
    }

    pub fn timeout(message: &str) -> Self {
        Self::new(504, "Timeout", &format!("Timeout: {message}")).retry_soon()
    }

    pub fn too_new(asked: Version, current: Version) -> Self {
        Self::timeout(&format!("Too large resource version: {asked}, current: {current}"))
            .caused_by("ResourceVersionTooLarge", "Too large resource version", "")
    }

    /// Names the object that the error is about.
    pub fn about(mut self, group: &str, resource: &str, name: &str) -> Self {
        let details = self.details();
        (details.group, details.kind, details.name) = (group.into(), resource.into(), name.into());
        self
    }

    /// The form for a watch. After a 503 a reflector lists again; after a 429 it only waits.
    pub fn for_watch(self) -> Self {
        if self.code() == 503 { Self::too_many_requests(&self.0.message) } else { self }
    }

    pub fn code(&self) -> u16 {
        self.0.code
    }

    pub fn to_json(&self) -> String {
        let mut status = json!(self.0);
        status["kind"] = "Status".into();
        status["apiVersion"] = "v1".into();
        status["metadata"] = json!({});
        status.to_string()
    }

    pub fn into_response(self) -> Response {
        let mut response = json_response(self.to_json());
        *response.status_mut() =
            StatusCode::from_u16(self.code()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let retry = self.0.details.map(|details| details.retry_after_seconds);
        if let Some(seconds @ 1..) = retry {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        response
    }

    fn retry_soon(mut self) -> Self {
        self.details().retry_after_seconds = 1;
        self
    }

    fn caused_by(mut self, reason: &str, message: &str, field: &str) -> Self {
        let (reason, message, field) = (reason.into(), message.into(), field.into());
        self.details().causes.push(StatusCause { reason, message, field });
        self
    }

    fn details(&mut self) -> &mut StatusDetails {
        self.0.details.get_or_insert_with(|| StatusDetails {
            name: String::new(),
            group: String::new(),
            kind: String::new(),
            uid: String::new(),
            causes: Vec::new(),
            retry_after_seconds: 0,
        })
    }
}

/// A 200 with a JSON body.
pub(crate) fn json_response(body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}
