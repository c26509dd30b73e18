//! Why a request to kube-apiserver failed.

use std::fmt;

use chandler_crds::text::sanitize;
use serde::Deserialize;

use super::Resource;

/// A failed request, which names its verb and resource as RBAC does.
#[derive(Clone, Debug, thiserror::Error)]
pub struct ApiError {
    pub kind: ErrorKind,
    verb: &'static str,
    resource: Resource,
    message: String,
}

/// The kinds of failure that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    AlreadyExists,
    /// The object is not the one, or not the version, that the write was meant for.
    Conflict,
    Forbidden,
    /// A resource version or continue token is too old.
    Expired,
    /// The object breaks a rule of its kind.
    Invalid,
    /// Any other request that the server certainly did not carry out.
    Rejected,
    /// No clear answer: a write may or may not have happened.
    Unknown,
}

/// The parts of a `Status` reply that matter here.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    pub kind: String,
    pub code: u16,
    pub reason: String,
    pub message: String,
}

impl ApiError {
    pub(super) fn new(
        kind: ErrorKind,
        verb: &'static str,
        resource: Resource,
        message: &str,
    ) -> Self {
        Self { kind, verb, resource, message: sanitize(message, 600) }
    }

    pub(super) fn from_status(verb: &'static str, resource: Resource, status: &Status) -> Self {
        let kind = match status.code {
            403 => ErrorKind::Forbidden,
            404 => ErrorKind::NotFound,
            409 if status.reason == "AlreadyExists" => ErrorKind::AlreadyExists,
            409 => ErrorKind::Conflict,
            410 => ErrorKind::Expired,
            // This is how a patch fails when its UID is that of an earlier object of the same name.
            422 if status.message.contains("metadata.uid") => ErrorKind::Conflict,
            422 => ErrorKind::Invalid,
            400..500 => ErrorKind::Rejected,
            504 if status.message.contains("Too large resource version") => ErrorKind::Expired,
            _ => ErrorKind::Unknown,
        };
        Self::new(kind, verb, resource, &status.message)
    }

    /// For an object that a read before its update did not find.
    pub fn gone(resource: Resource) -> Self {
        Self::new(ErrorKind::NotFound, "update", resource, "the object is gone")
    }

    /// A failure below HTTP, with its whole chain of causes on one line.
    pub(super) fn from_transport(
        verb: &'static str,
        resource: Resource,
        error: &dyn std::error::Error,
    ) -> Self {
        let mut message = error.to_string();
        for cause in
            std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string)
        {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(ErrorKind::Unknown, verb, resource, &message)
    }

    /// The error for a claim's owner. RBAC's own text names objects of other namespaces.
    pub fn redacted(&self) -> String {
        if self.lacks_right() {
            return format!(
                "cannot {} {}: the driver's service account lacks this right",
                self.verb, self.resource
            );
        }
        self.to_string()
    }

    /// Whether RBAC refused. Admission also answers 403, for a namespace that is being deleted, say.
    pub fn lacks_right(&self) -> bool {
        self.kind == ErrorKind::Forbidden && self.message.contains("in API group")
    }

    /// Whether another writer came first.
    pub fn is_race(&self) -> bool {
        matches!(self.kind, ErrorKind::Conflict | ErrorKind::AlreadyExists)
    }

    /// Whether the resource is closed to us: not installed, or not granted.
    pub fn is_denied(&self) -> bool {
        matches!(self.kind, ErrorKind::Forbidden | ErrorKind::NotFound)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {} {}: {}", self.verb, self.resource, self.message)
    }
}
