//! Looks for whatever else may listen on the API's port.

use serde_json::Value;

use super::arguments::Parsed;
use super::manifest::{items, text};
use super::workload::Workload;

const REMEDY: &str = "choose another with --secure-port, or use --report, which opens none";

/// One warning for each possible clash. `own` are the containers that Chandler is, or replaces.
pub(super) fn clashes(workload: &Workload, parsed: &Parsed, own: &[&str]) -> Vec<String> {
    let Parsed { settings, tuning } = parsed;
    let Some(port) = settings.api.as_ref().map(|api| api.port) else { return Vec::new() };
    let pod = workload.pod();
    let mut causes = Vec::new();
    if settings.http_endpoints.iter().any(|endpoint| endpoint.port == port) {
        causes.push("--http-endpoint has it too".to_owned());
    }
    if tuning.health_endpoint.as_ref().is_some_and(|endpoint| endpoint.port == port) {
        causes.push("the driver's liveness probe has it too".to_owned());
    }
    // An init container that is restarted runs beside the others.
    let beside = items(pod, "/initContainers").iter().filter(|c| c["restartPolicy"] == "Always");
    for container in items(pod, "/containers").iter().chain(beside) {
        let name = text(container, "/name");
        if !own.contains(&name) && mentions(container, port) {
            causes.push(format!("the container {name} names it too"));
        }
    }
    if pod["hostNetwork"] == true {
        causes.push("the pod is on the host's network, where any other program may have it".into());
    }
    let warning = |cause| format!("the API's port {port} may be taken: {cause}; {REMEDY}");
    causes.into_iter().map(warning).collect()
}

/// Drivers often declare no port, and give it only in an argument or a variable.
fn mentions(container: &Value, port: u16) -> bool {
    let is_declared = |item: &Value| item["containerPort"] == port && item["protocol"] != "UDP";
    let variables = items(container, "/env").iter().map(|variable| &variable["value"]);
    let words = items(container, "/command").iter().chain(items(container, "/args"));
    let mut last_parts =
        words.chain(variables).filter_map(|word| word.as_str()?.rsplit([':', '=']).next());
    items(container, "/ports").iter().any(is_declared) || last_parts.any(|p| p.parse() == Ok(port))
}
