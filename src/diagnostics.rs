//! Metrics and health over plain HTTP, as on the sidecars' `--http-endpoint`.

use std::convert::Infallible;
use std::future::pending;
use std::net::TcpListener;
use std::sync::Arc;
use std::{io, thread};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use chandler_controller::{Handle, Hub};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;

/// Named checks, each with the reason for which it fails.
pub type Checks = Vec<(&'static str, Result<(), String>)>;

/// What the probes ask.
#[derive(Clone)]
pub(crate) enum Subject {
    Controller(Handle),
    /// A hub with no controller beside it.
    Hub(Hub),
}

impl Subject {
    pub(crate) fn liveness(&self) -> Checks {
        match self {
            Self::Controller(handle) => liveness(handle),
            // A hub that stops working ends the process.
            Self::Hub(_) => Vec::new(),
        }
    }

    pub(crate) fn readiness(&self) -> Checks {
        match self {
            Self::Controller(handle) => handle.readiness(),
            Self::Hub(hub) => vec![("caches", hub.readiness())],
        }
    }

    async fn watch_over(&self) -> Infallible {
        match self {
            Self::Controller(handle) => handle.run_watchdog().await,
            Self::Hub(_) => pending().await,
        }
    }
}

/// Serves `router` and runs the watchdog, until the process ends. They get a thread of their own,
/// so that they can report a controller whose thread is stuck.
pub(crate) fn spawn(
    listeners: Vec<TcpListener>,
    router: &Router,
    subject: Subject,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for listener in listeners {
        let _in_runtime = runtime.enter();
        let listener = tokio::net::TcpListener::from_std(listener)?;
        runtime.spawn(axum::serve(listener, router.clone()).into_future());
    }
    let health = thread::Builder::new().name("health".to_owned());
    health.spawn(move || runtime.block_on(subject.watch_over())).map(drop)
}

/// The routes. None of them waits for the controller.
pub fn router(metrics_path: String, registry: Arc<Registry>, handle: Handle) -> Router {
    routes(metrics_path, registry, &Subject::Controller(handle))
}

pub(crate) fn routes(metrics_path: String, registry: Arc<Registry>, subject: &Subject) -> Router {
    let probe = |checks: fn(&Subject) -> Checks| {
        let subject = subject.clone();
        get(move || async move { report(&checks(&subject)) })
    };
    Router::new()
        .route("/healthz", probe(Subject::liveness))
        .route("/healthz/leader-election", probe(Subject::liveness))
        .route("/livez", probe(Subject::liveness))
        .route("/readyz", probe(Subject::readiness))
        // The path comes from the user, and a route would read `{` or `:` in it as a pattern.
        .fallback(get(move |uri: Uri| async move {
            match uri.path() == metrics_path {
                true => metrics(&registry),
                false => StatusCode::NOT_FOUND.into_response(),
            }
        }))
}

/// The checks whose failure a restart would cure.
pub fn liveness(handle: &Handle) -> Checks {
    handle.liveness()
}

/// The registry in the classic text format, in which the sidecars' names are exact.
pub fn metrics(registry: &Registry) -> Response {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, registry) {
        Ok(()) => {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
        }
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

fn report(checks: &Checks) -> (StatusCode, String) {
    if checks.iter().all(|(_, outcome)| outcome.is_ok()) {
        return (StatusCode::OK, "ok".to_owned());
    }
    let lines = checks.iter().map(|(name, outcome)| match outcome {
        Ok(()) => format!("[+]{name} ok\n"),
        Err(reason) => format!("[-]{name} failed: {reason}\n"),
    });
    (StatusCode::INTERNAL_SERVER_ERROR, lines.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failed_check_fails_the_probe_and_is_named() {
        assert_eq!(report(&vec![("caches", Ok(()))]), (StatusCode::OK, "ok".to_owned()));
        let (status, body) = report(&vec![("caches", Ok(())), ("driver", Err("down".to_owned()))]);
        assert_eq!(status, StatusCode::INTERNAL_SERVER_ERROR);
        assert_eq!(body, "[+]caches ok\n[-]driver failed: down\n");
    }
}
