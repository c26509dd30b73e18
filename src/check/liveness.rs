//! Moves the work of the livenessprobe sidecar into Chandler's container.

use anyhow::Result;
use serde_json::Value;

use super::workload::Container;
use crate::flags::scan::{self, Given};
use crate::flags::{ProgramName, value};

/// The sidecar's own default. Chandler has none, since its probe is off unless it is given a port.
const DEFAULT_PORT: &str = "9808";

pub(super) const CATCH: &str = "while Chandler is down, nothing answers the driver's liveness \
    probe, and the kubelet may restart a healthy driver; give that probe a failureThreshold that \
    outlasts a restart of Chandler";

/// What Chandler's container takes over from the sidecar.
pub(super) struct Probe {
    pub args: Vec<String>,
    pub ports: Vec<Value>,
}

/// The sidecar's flags for its socket and its log are dropped: Chandler has the other sidecars'.
pub(super) fn translate(sidecar: &Container, notes: &mut Vec<String>) -> Result<Probe> {
    let arguments = sidecar.arguments(&sidecar.literal_variables());
    let flags = scan::scan(ProgramName::Chandler, &arguments)?.flags;
    let last = |name: &str| {
        let given: &Given = flags.iter().rfind(|given| given.flag.name == name)?;
        Some(given.value.as_str()).filter(|value| !value.is_empty())
    };
    let mut args = vec![match last("http-endpoint") {
        Some(endpoint) => format!("--health-endpoint={endpoint}"),
        None => format!("--health-port={}", last("health-port").unwrap_or(DEFAULT_PORT)),
    }];
    args.extend(last("probe-timeout").map(|timeout| format!("--probe-timeout={timeout}")));
    if let Some(address) = last("metrics-address").or(last("http-endpoint")) {
        notes.push(format!("the metrics of {} at {address} are no longer served", sidecar.name));
    }
    let mut ports = sidecar.ports.clone();
    if let Some(Ok(closed)) = last("metrics-address").map(value::endpoint) {
        ports.retain(|port| port["containerPort"] != closed.port);
    }
    Ok(Probe { args, ports })
}
