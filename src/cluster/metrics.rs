//! The metrics of requests to kube-apiserver, under client-go's names.

use std::time::Instant;

use http::{Request, StatusCode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

const BUCKETS: [f64; 12] = [0.005, 0.025, 0.1, 0.25, 0.5, 1., 2., 4., 8., 15., 30., 60.];

#[derive(Clone)]
pub(crate) struct RequestMetrics {
    requests: Family<[(&'static str, String); 3], Counter>,
    durations: Family<[(&'static str, String); 2], Histogram>,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        let durations = Family::new_with_constructor((|| Histogram::new(BUCKETS)) as fn() -> _);
        Self { requests: Family::default(), durations }
    }
}

impl RequestMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "rest_client_requests",
            "Requests to kube-apiserver, by status code, host and method",
            metrics.requests.clone(),
        );
        registry.register(
            "rest_client_request_duration_seconds",
            "How long kube-apiserver took to answer requests other than watches, by host and verb",
            metrics.durations.clone(),
        );
        metrics
    }

    pub(super) fn start<B>(&self, request: &Request<B>, is_watch: bool) -> Measurement<'_> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        // Whatever is in front of an @ may be a password.
        let host = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let started = (!is_watch).then(Instant::now);
        Measurement {
            metrics: self,
            host,
            method: request.method().to_string(),
            started,
            code: None,
        }
    }
}

/// One request. It is counted when dropped, so that one whose sender gave up counts as an error.
pub(super) struct Measurement<'a> {
    metrics: &'a RequestMetrics,
    host: String,
    method: String,
    started: Option<Instant>,
    code: Option<StatusCode>,
}

impl Measurement<'_> {
    pub fn answered(&mut self, code: StatusCode) {
        self.code = Some(code);
    }
}

impl Drop for Measurement<'_> {
    fn drop(&mut self) {
        let code = self.code.as_ref().map_or("<error>", StatusCode::as_str).to_owned();
        let (host, method) = (&self.host, &self.method);
        let labels = [("code", code), ("host", host.clone()), ("method", method.clone())];
        self.metrics.requests.get_or_create(&labels).inc();
        if let Some(started) = self.started {
            let labels = [("host", host.clone()), ("verb", method.clone())];
            self.metrics.durations.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
        }
    }
}
