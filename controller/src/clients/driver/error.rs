//! How a driver call fails, in words that are safe to log and to publish.

use chandler_crds::text::sanitize;
use tonic::Code;

/// With its prefix, a message still fits an event and a VolumeAttachment's error: 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 768;
const REDACTED: &str = "***";

/// A failed call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rpc error: code = {} desc = {message}", self.code_name())]
pub struct DriverError {
    /// The driver's code; `DeadlineExceeded` for our timeout, `Unavailable` if no status came.
    pub code: Code,
    /// Bounded, printable and free of the request's secrets.
    pub message: String,
}

impl DriverError {
    pub(super) fn new(status: &tonic::Status, secrets: &[&str]) -> Self {
        let message = sanitize(&redact(status.message(), secrets), MAX_MESSAGE_BYTES);
        Self { code: status.code(), message }
    }

    /// The code as Go spells it.
    pub fn code_name(&self) -> &'static str {
        code_name(self.code)
    }

    /// Whether the call may have had its effect, or may still have it.
    pub fn is_uncertain(&self) -> bool {
        matches!(
            self.code,
            Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted
        )
    }
}

pub(super) fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "Canceled",
        Code::Unknown => "Unknown",
        Code::InvalidArgument => "InvalidArgument",
        Code::DeadlineExceeded => "DeadlineExceeded",
        Code::NotFound => "NotFound",
        Code::AlreadyExists => "AlreadyExists",
        Code::PermissionDenied => "PermissionDenied",
        Code::ResourceExhausted => "ResourceExhausted",
        Code::FailedPrecondition => "FailedPrecondition",
        Code::Aborted => "Aborted",
        Code::OutOfRange => "OutOfRange",
        Code::Unimplemented => "Unimplemented",
        Code::Internal => "Internal",
        Code::Unavailable => "Unavailable",
        Code::DataLoss => "DataLoss",
        Code::Unauthenticated => "Unauthenticated",
    }
}

/// Hides each line of each secret, as it is and as a quoted string would spell it.
///
/// Every match is found before any is replaced, so one secret cannot break up another. The
/// result ends once it is longer than a message may be.
fn redact(text: &str, secrets: &[&str]) -> String {
    let mut hidden = vec![false; text.len()];
    let lines = secrets.iter().flat_map(|secret| secret.lines()).map(str::trim);
    for line in lines.filter(|line| !line.is_empty()) {
        for spelling in [line, &line.replace('\\', r"\\").replace('"', r#"\""#)] {
            for (start, found) in text.match_indices(spelling) {
                hidden[start..start + found.len()].fill(true);
            }
        }
    }
    let mut clean = String::new();
    for (at, c) in text.char_indices() {
        if clean.len() > MAX_MESSAGE_BYTES {
            break;
        } else if !hidden[at] {
            clean.push(c);
        } else if at == 0 || !hidden[at - 1] {
            clean.push_str(REDACTED);
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tonic::Status;

    use super::*;

    #[test]
    fn an_error_reads_as_gos_does() {
        let error = DriverError::new(&Status::cancelled("line one\nline two"), &[]);
        assert_eq!(error.to_string(), "rpc error: code = Canceled desc = line one line two");
    }

    #[test]
    fn secrets_are_hidden_when_trimmed_quoted_or_overlapping() {
        assert_eq!(redact("login hunter2 failed", &["hunter2\n", ""]), "login *** failed");
        assert_eq!(redact(r#"key "a\"b""#, &[r#"a"b"#]), r#"key "***""#);
        assert_eq!(redact("<admin-password>", &["admin", "admin-password"]), "<***>");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn shortening_an_error_leaves_no_part_of_a_secret(padding in 0usize..900, secret in "[A-Zé]{1,40}") {
            let status = Status::internal(format!("{}{secret} end", "x".repeat(padding)));
            let error = DriverError::new(&status, &[&secret]);
            prop_assert!(error.message.len() <= MAX_MESSAGE_BYTES);
            prop_assert!(!error.message.contains(|c| secret.contains(c)));
        }
    }
}
