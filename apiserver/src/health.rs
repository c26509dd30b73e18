//! `/livez`, `/readyz` and `/healthz`, in kube-apiserver's format.

use axum::response::{IntoResponse, Response};
use http::StatusCode;

use crate::status::ApiError;

/// A named check, and why it fails if it does.
pub type Check = (&'static str, Result<(), String>);

/// Runs the checks that the server's owner supplies.
pub(crate) type Checks = Box<dyn Fn() -> Vec<Check> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    Live,
    Ready,
}

impl Probe {
    /// The probe that `path` names, and the one check if it names that too.
    pub fn parse(path: &str) -> Option<(Self, Option<&str>)> {
        let path = path.strip_prefix('/')?;
        let (probe, check) = path.split_once('/').map_or((path, None), |(a, b)| (a, Some(b)));
        match probe {
            "livez" | "healthz" => Some((Self::Live, check)),
            "readyz" => Some((Self::Ready, check)),
            _ => None,
        }
    }
}

/// All checks together. Anyone may ask, so the reasons are withheld.
pub(crate) fn summary(checks: &[Check], query: &str) -> Response {
    let parameters: Vec<_> = form_urlencoded::parse(query.as_bytes()).collect();
    let mut healthy = true;
    let mut report = String::new();
    for (name, outcome) in checks {
        report += &if parameters.iter().any(|(key, value)| key == "exclude" && value == name) {
            format!("[+]{name} excluded: ok\n")
        } else if outcome.is_ok() {
            format!("[+]{name} ok\n")
        } else {
            healthy = false;
            format!("[-]{name} failed: reason withheld\n")
        };
    }
    if !healthy {
        (StatusCode::INTERNAL_SERVER_ERROR, report + "check failed\n").into_response()
    } else if parameters.iter().any(|(key, _)| key == "verbose") {
        (report + "check passed\n").into_response()
    } else {
        "ok".into_response()
    }
}

/// One check with its reason, for an authorized caller.
pub(crate) fn single(checks: Vec<Check>, wanted: &str) -> Result<Response, ApiError> {
    match checks.into_iter().find(|(name, _)| *name == wanted) {
        Some((_, Ok(()))) => Ok("ok".into_response()),
        Some((_, Err(reason))) => Ok((StatusCode::INTERNAL_SERVER_ERROR, reason).into_response()),
        None => Err(ApiError::no_such_path()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn text(response: Response) -> (u16, String) {
        let code = response.status().as_u16();
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        (code, String::from_utf8(body.into()).unwrap())
    }

    #[tokio::test]
    async fn the_summary_names_a_failed_check_and_only_its_own_path_gives_the_reason() {
        let checks = vec![("ping", Ok(())), ("driver", Err("no socket".to_owned()))];
        let failed = "[+]ping ok\n[-]driver failed: reason withheld\ncheck failed\n";
        assert_eq!(text(summary(&checks, "")).await, (500, failed.into()));
        assert_eq!(text(summary(&checks, "exclude=driver")).await, (200, "ok".into()));
        assert_eq!(text(single(checks, "driver").unwrap()).await, (500, "no socket".into()));
    }
}
