//! The hub's metrics.

use chandler_crds::ControllerState;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::merger::Merger;
use crate::clients::election::Role;

#[derive(Default)]
pub struct HubMetrics {
    serving: Gauge,
    reporters: Family<[(&'static str, &'static str); 1], Gauge>,
}

impl HubMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let help = "Whether this replica is the one that serves the API";
        registry.register("chandler_api_serving", help, metrics.serving.clone());
        let help = "Other instances whose rows this replica serves";
        registry.register("chandler_api_reporters", help, metrics.reporters.clone());
        metrics
    }

    pub fn count(&self, merger: &Merger, role: &Role) {
        self.serving.set(matches!(role, Role::Serving(_)).into());
        for (state, is_silent) in
            [(ControllerState::Reporting, false), (ControllerState::Silent, true)]
        {
            let others = merger.instances.iter().filter(|(id, _)| !id.is_local());
            let count =
                others.filter(|(_, instance)| instance.silent_from.is_some() == is_silent).count();
            self.reporters.get_or_create(&[("state", state.as_str())]).set(count as i64);
        }
    }
}
