//! The Go sidecars' leader metrics. Their `name` label is empty; ours is the Lease's name.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type MetricLabels = [(&'static str, String); 1];

#[derive(Debug, Default)]
pub struct ElectionMetrics {
    leading: Family<MetricLabels, Gauge>,
    slow_renewals: Family<MetricLabels, Counter>,
}

impl ElectionMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "leader_election_master_status",
            "Whether this replica holds the Lease",
            metrics.leading.clone(),
        );
        registry.register(
            "leader_election_slowpath",
            "Requests by the leader to renew the Lease that had to be repeated",
            metrics.slow_renewals.clone(),
        );
        metrics
    }

    pub fn set_leading(&self, lease: &str, leading: bool) {
        self.leading.get_or_create(&[("name", lease.to_owned())]).set(leading.into());
    }

    pub fn count_slow_renewal(&self, lease: &str) {
        self.slow_renewals.get_or_create(&[("name", lease.to_owned())]).inc();
    }
}
