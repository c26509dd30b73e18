//! Why the hub does not take a report. A refused report changes nothing.

use kube::core::Status;
use kube::core::response::StatusDetails;

use crate::live::kind::RowKey;

#[derive(Debug)]
pub struct Refusal(pub Box<Status>);

impl Refusal {
    fn new(code: u16, reason: &str, message: impl AsRef<str>) -> Self {
        Self(Status::failure(message.as_ref(), reason).with_code(code).boxed())
    }

    pub fn malformed(message: impl AsRef<str>) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub fn forbidden(message: impl AsRef<str>) -> Self {
        Self::new(403, "Forbidden", message)
    }

    pub fn conflict(message: impl AsRef<str>) -> Self {
        Self::new(409, "Conflict", message)
    }

    pub fn too_large(limit: usize, what: &str) -> Self {
        Self::new(413, "RequestEntityTooLarge", format!("the limit is {limit} {what}"))
    }

    pub fn too_many(limit: usize, what: &str) -> Self {
        Self::new(429, "TooManyRequests", format!("the limit is {limit} {what}"))
    }

    pub fn not_serving() -> Self {
        Self::new(503, "ServiceUnavailable", "no replica serves the API at the moment")
    }

    /// Names the row at fault, which a reporter then leaves out.
    pub fn about(mut self, key: &RowKey) -> Self {
        let (kind, key) = (key.kind, key.object());
        self.0.message = format!("{} {key}: {}", kind.name(), self.0.message);
        self.0.details = Some(StatusDetails {
            kind: kind.name().to_owned(),
            name: chandler_crds::text::sanitize(&key.to_string(), 512),
            group: String::new(),
            uid: String::new(),
            causes: Vec::new(),
            retry_after_seconds: 0,
        });
        self
    }
}
