//! The server's metrics. Every label value comes from a fixed set, never from a request's text.

use std::time::Duration;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// The labels that say what a request was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub(crate) struct RequestLabels {
    pub verb: &'static str,
    pub resource: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ResponseLabels {
    verb: &'static str,
    resource: &'static str,
    code: u16,
}

/// A limit that turned a client away.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Connections,
    Requests,
    Watchers,
    Body,
    BodyMemory,
}

impl Limit {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Requests => "requests",
            Self::Watchers => "watchers",
            Self::Body => "body",
            Self::BodyMemory => "body_memory",
        }
    }
}

pub(crate) struct Metrics {
    requests: Family<ResponseLabels, Counter>,
    durations: Family<RequestLabels, Histogram>,
    rejected: Family<[(&'static str, &'static str); 1], Counter>,
    pub forwarded: Counter,
    pub watchers: Gauge,
    pub connections: Gauge,
    pub certificate_expiry: Gauge,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 8))
            }),
            rejected: Family::default(),
            forwarded: Counter::default(),
            watchers: Gauge::default(),
            connections: Gauge::default(),
            certificate_expiry: Gauge::default(),
        };
        for limit in
            [Limit::Connections, Limit::Requests, Limit::Watchers, Limit::Body, Limit::BodyMemory]
        {
            metrics.rejections(limit);
        }
        let registry = registry.sub_registry_with_prefix("chandler_api");
        registry.register("requests", "API requests answered", metrics.requests.clone());
        registry.register(
            "request_duration_seconds",
            "Time until an API reply began",
            metrics.durations.clone(),
        );
        registry.register("rejected", "Clients turned away by a limit", metrics.rejected.clone());
        registry.register(
            "forwarded_requests",
            "Requests passed on to the leader",
            metrics.forwarded.clone(),
        );
        registry.register("watchers", "Open watches", metrics.watchers.clone());
        registry.register("connections", "Open connections", metrics.connections.clone());
        registry.register(
            "certificate_expiry_timestamp_seconds",
            "When the serving certificate expires, or 0 while there is none",
            metrics.certificate_expiry.clone(),
        );
        metrics
    }

    pub fn answered(&self, labels: RequestLabels, code: u16, took: Duration) {
        let RequestLabels { verb, resource } = labels;
        self.requests.get_or_create(&ResponseLabels { verb, resource, code }).inc();
        self.durations.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub fn rejections(&self, limit: Limit) -> Counter {
        self.rejected.get_or_create_owned(&[("limit", limit.as_str())])
    }
}
