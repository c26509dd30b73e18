//! Turns a workload's sidecar containers into one Chandler container.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use chandler_controller::config::Part;
use serde_json::{Value, json};

use super::manifest::text;
use super::ports;
use super::workload::{Container, Workload};
use crate::flags::flag::{Effect, Kind};
use crate::flags::scan::{self, Given};
use crate::flags::{self, Endpoint, Environment, Note, Program, Request, Settings, Sharing};

/// The pod label that the Kustomize component's Service selects.
const SERVICE_LABEL: &str = "chandler.dev/api-service";

/// What the user chooses about the new container.
pub(super) struct Choices<'a> {
    pub image: &'a str,
    pub api: ApiChoice<'a>,
    pub group: &'a str,
}

/// How the new container's rows reach the API.
#[derive(Clone, Copy)]
pub(super) enum ApiChoice<'a> {
    /// As the sidecars' own flags say, which for the Go sidecars is not at all.
    Unchanged,
    Serve {
        service: &'a str,
        port: u16,
        is_cluster_wide: bool,
    },
    Report,
}

/// Chandler's container, as it is or as it would be.
pub(super) struct Swap {
    pub container: Container,
    /// The containers that it replaces; none after a swap.
    pub replaced: Vec<String>,
    /// The settings that its arguments parse to.
    pub settings: Settings,
    pub sharing: Sharing,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Swap {
    pub fn plan(workload: &Workload, choices: &Choices<'_>) -> Result<Self> {
        let mut notes = Vec::new();
        let containers = &workload.containers;
        let running = containers.iter().find(|(program, _)| *program == Program::Chandler);
        let (mut container, replaced) = match running {
            Some((_, container)) => (container.clone(), Vec::new()),
            None => {
                check_sidecars(workload, choices)?;
                let names = containers.iter().map(|(_, old)| old.name.clone()).collect();
                (merge(workload, choices, &mut notes)?, names)
            }
        };
        let (settings, sharing) = settings(Program::Chandler, &container, &workload.namespace)?;
        notes.extend(settings.notes.iter().map(|(Note::Info(n) | Note::Warning(n))| n.clone()));
        if !replaced.is_empty() {
            container.readiness_probe = readiness_probe(&settings);
        }
        if container.readiness_probe.is_none() {
            let note = "with no readiness probe, a rollout goes on even if Chandler cannot serve";
            notes.push(format!("{note}; probe /readyz on --http-endpoint"));
        }
        let config = &settings.controller;
        if config.parts.iter().any(|part| config.part(*part).rate_limit.is_some()) {
            notes.push("--kube-api-qps is honoured; without it, bursts finish sooner".to_owned());
        }
        let own: Vec<_> = containers.iter().map(|(_, own)| own.name.as_str()).collect();
        let warnings = ports::clashes(workload, &settings, &own);
        Ok(Self { container, replaced, settings, sharing, notes, warnings })
    }

    /// The group to which the container reports.
    pub fn reports_to(&self) -> Option<&str> {
        match &self.sharing {
            Sharing::Report { group } => Some(group),
            Sharing::Alone | Sharing::ClusterWide | Sharing::Hub => None,
        }
    }

    pub fn is_per_node(&self) -> bool {
        self.settings.controller.node_deployment.is_some()
    }

    /// The form of the Kustomize component that grants what the container's part in the API needs.
    pub fn component(&self) -> Option<&'static str> {
        match self.reports_to() {
            Some(_) if self.is_per_node() => Some("deploy/kustomize/node-report"),
            Some(_) => Some("deploy/kustomize/report"),
            None => self.settings.api.as_ref().map(|_| "deploy/kustomize"),
        }
    }

    /// A strategic merge patch, for `kubectl patch` and Kustomize alike.
    pub fn patch(&self, workload: &Workload) -> Result<Value> {
        ensure!(!self.replaced.is_empty(), "{workload} runs Chandler already");
        ensure!(!workload.name.is_empty(), "the {} has no metadata.name", workload.kind);
        let removals = self.replaced.iter().map(|name| json!({"name": name, "$patch": "delete"}));
        let containers: Vec<_> = [json!(self.container)].into_iter().chain(removals).collect();
        let mut template = json!({"spec": {"containers": containers}});
        if let Some(api) = &self.settings.api {
            template["metadata"] = json!({"labels": {SERVICE_LABEL: api.service}});
        }
        let mut metadata = json!({"name": workload.name});
        if let Some(namespace) = workload.object.pointer("/metadata/namespace") {
            metadata["namespace"] = namespace.clone();
        }
        let (kind, spec) = (&workload.kind, json!({"template": template}));
        Ok(json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}))
    }
}

/// A readiness probe on a port that the kubelet can reach, so that a rollout keeps the old pods
/// until Chandler is ready.
fn readiness_probe(settings: &Settings) -> Option<Value> {
    let (port, scheme) = match &settings.api {
        Some(api) => (api.port, "HTTPS"),
        None => {
            let is_open = |endpoint: &&Endpoint| {
                matches!(endpoint.host.as_deref(), None | Some("0.0.0.0" | "::"))
            };
            (settings.http_endpoints.iter().find(is_open)?.port, "HTTP")
        }
    };
    let request = json!({"path": "/readyz", "port": port, "scheme": scheme});
    Some(json!({"httpGet": request, "periodSeconds": 5, "timeoutSeconds": 5}))
}

/// Runs a container's arguments through the real parser.
fn settings(
    program: Program,
    container: &Container,
    namespace: &str,
) -> Result<(Settings, Sharing)> {
    let mut variables = container.literal_variables();
    let mut env = Environment { account_namespace: Some(namespace.into()), ..Default::default() };
    for variable in &container.env {
        // These values are known only in the running pod, so use a placeholder of the right form.
        let stand_in = match text(variable, "/valueFrom/fieldRef/fieldPath") {
            "metadata.namespace" => namespace,
            "status.podIP" | "status.hostIP" => "192.0.2.1",
            "" => continue,
            _ => "name",
        };
        variables.insert(text(variable, "/name").to_owned(), stand_in.to_owned());
    }
    let blame = || format!("container {}", container.name);
    let given = scan::scan(program, &container.arguments(&variables)).with_context(blame)?.flags;
    let known = given.iter().filter(|given| !given.value.contains("$("));
    let args: Vec<_> = known.map(Given::to_string).collect();
    env.variables = variables;
    match flags::parse_tuned(program, &args, &env).with_context(blame)? {
        (Request::Run(settings), Some(tuning)) => Ok((*settings, tuning.sharing)),
        _ => bail!("{} only prints and exits", blame()),
    }
}

/// Refuses sidecars that one container of the chosen form cannot replace.
fn check_sidecars(workload: &Workload, choices: &Choices<'_>) -> Result<()> {
    let (mut sockets, mut parts) = (BTreeSet::new(), BTreeSet::new());
    for (program, container) in &workload.containers {
        let config = settings(*program, container, &workload.namespace)?.0.controller;
        if config.node_deployment.is_some() && matches!(choices.api, ApiChoice::Serve { .. }) {
            bail!(
                "{workload} provisions on each node, so it cannot serve the API: \
                 give --report in place of --api-service, and install a hub"
            );
        }
        // One process has one socket, though the sidecars may have mounted it at different paths.
        let path = config.csi_socket;
        sockets.insert(container.locate(&path).unwrap_or(("", path)));
        ensure!(parts.insert(program.parts()), "{workload} has more than one {program}");
    }
    ensure!(sockets.len() == 1, "the sidecars of {workload} use different sockets");
    Ok(())
}

fn merge(workload: &Workload, choices: &Choices<'_>, notes: &mut Vec<String>) -> Result<Container> {
    let mut new =
        Container { name: "chandler".into(), image: choices.image.into(), ..Default::default() };
    let mut sidecars = Vec::new();
    for (program, old) in &workload.containers {
        let mut scanned = scan::scan(*program, &old.arguments(&old.literal_variables()))?;
        // Sidecars whose images were swapped may report already.
        if !matches!(choices.api, ApiChoice::Unchanged) {
            scanned.flags.retain(|given| !["report", "api-group"].contains(&given.flag.name));
        }
        sidecars.extend(program.parts().into_iter().map(|part| (part, scanned.flags.clone())));
        add_new(&mut new.env, &old.env, "name");
        add_new(&mut new.volume_mounts, &old.volume_mounts, "mountPath");
        add_ports(&mut new.ports, &old.ports);
        let more = old.env_from.iter().filter(|source| !new.env_from.contains(source));
        new.env_from.extend(more.cloned().collect::<Vec<_>>());
        new.liveness_probe = new.liveness_probe.or_else(|| old.liveness_probe.clone());
        new.resources = new.resources.or_else(|| old.resources.clone());
        new.security_context = new.security_context.or_else(|| old.security_context.clone());
    }
    new.args = merge_flags(&sidecars, notes);
    let group = format!("--api-group={}", choices.group);
    match choices.api {
        ApiChoice::Unchanged => {}
        ApiChoice::Report => new.args.extend(["--report".to_owned(), group]),
        ApiChoice::Serve { service, port, is_cluster_wide } => {
            new.args.extend([
                format!("--secure-port={port}"),
                format!("--api-service={service}"),
                group,
                "--unregister-with-namespace".to_owned(),
            ]);
            new.args.extend(is_cluster_wide.then(|| "--cluster-wide".to_owned()));
            new.ports.push(json!({"name": "chandler-api", "containerPort": port}));
            let ip =
                json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
            add_new(&mut new.env, &[ip], "name");
        }
    }
    Ok(new)
}

fn add_new(all: &mut Vec<Value>, more: &[Value], key: &str) {
    for item in more {
        if all.iter().all(|known| known[key] != item[key]) {
            all.push(item.clone());
        }
    }
}

/// Containers may share a port's name, but the ports of one container may not.
fn add_ports(all: &mut Vec<Value>, more: &[Value]) {
    for mut port in more.iter().cloned() {
        let taken = all.iter().any(|known| known["name"] == port["name"]);
        if taken && let Some(fields) = port.as_object_mut() {
            fields.remove("name");
        }
        add_new(all, &[port], "containerPort");
    }
}

/// Gives a flag once where the sidecars agree, and in its per-part forms where they do not.
fn merge_flags(sidecars: &[(Part, Vec<Given>)], notes: &mut Vec<String>) -> Vec<String> {
    let mut args = Vec::new();
    // Left to itself, a per-node instance would run only the provisioner.
    let is_per_node =
        sidecars.iter().flat_map(|(_, flags)| flags).any(|it| it.flag.name == "node-deployment");
    if sidecars.len() < Part::ALL.len() || is_per_node {
        let parts: Vec<_> = sidecars.iter().map(|(part, _)| part.as_str()).collect();
        args.push(format!("--controllers={}", parts.join(",")));
    }
    for (section, flag) in scan::known(Program::Chandler) {
        let is_list = matches!(flag.kind, Kind::List(_));
        let mut values: Vec<Given> = Vec::new();
        for (part, flags) in sidecars {
            let given = flags.iter().filter(|given| given.flag.name == flag.name);
            let skipped = if is_list { 0 } else { given.clone().count().saturating_sub(1) };
            values.extend(
                given.skip(skipped).map(|g| Given { part: Some((*part).into()), ..g.clone() }),
            );
        }
        let Some(first) = values.first().map(shared) else { continue };
        let agree = values.iter().all(|given| given.value == first.value);
        let parts = sidecars.iter().map(|(part, _)| chandler_controller::Part::from(*part));
        let mut takers = parts.filter(|part| section.parts.contains(part));
        let all_give = takers.all(|part| values.iter().any(|g| g.part == Some(part)));
        match flag.effect {
            Effect::None => notes.push(format!("{first} is left out. {}", flag.help)),
            Effect::EachPart(_) if agree && all_give => args.push(first.to_string()),
            Effect::EachPart(_) => args.extend(values.iter().map(Given::to_string)),
            Effect::Process(_) if is_list => {
                args.extend(values.iter().map(|given| shared(given).to_string()));
            }
            Effect::Process(_) => {
                if !agree && flag.name != "csi-address" {
                    notes.push(format!("the sidecars differ on --{}; {first} is kept", flag.name));
                }
                args.push(first.to_string());
            }
        }
    }
    args.dedup();
    args
}

fn shared(given: &Given) -> Given {
    Given { part: None, ..given.clone() }
}
