//! The metrics of driver calls, under the Go sidecars' names.

use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tonic::Code;

use super::error::code_name;
use crate::base::in_tree::InTreePlugin;

const BUCKETS: [f64; 13] = [0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 25., 50., 120., 300., 600.];

/// What is measured about the driver.
#[derive(Clone, Debug)]
pub struct DriverMetrics {
    operations: Family<Vec<(&'static str, String)>, Histogram>,
    pub(super) connected: Gauge,
}

impl DriverMetrics {
    /// Adds the metrics to `registry`.
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            operations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            connected: Gauge::default(),
        };
        registry.register(
            "csi_sidecar_operations_seconds",
            "How long calls to the CSI driver took, by method and gRPC code",
            metrics.operations.clone(),
        );
        registry.register(
            "chandler_driver_connected",
            "Whether the CSI driver is connected and has passed its probe",
            metrics.connected.clone(),
        );
        metrics
    }

    pub(super) fn observe(
        &self,
        driver: &str,
        method: &str,
        is_migrated: bool,
        code: Code,
        took: Duration,
    ) {
        let mut labels = vec![
            ("driver_name", driver.to_owned()),
            ("grpc_status_code", code_name(code).to_owned()),
            ("method_name", method.to_owned()),
        ];
        // The Go snapshotter has no such label.
        if InTreePlugin::migrated_to(driver).is_some() && !method.contains("Snapshot") {
            labels.push(("migrated", is_migrated.to_string()));
        }
        self.operations.get_or_create(&labels).observe(took.as_secs_f64());
    }
}
