//! Turns several containers into one of Chandler.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use chandler_controller::Part;
use serde_json::{Value, json};

use super::arguments::Parsed;
use super::liveness;
use super::workload::{Container, Role, Workload};
use crate::flags::ProgramName;
use crate::flags::flag::{Effect, Kind};
use crate::flags::scan::{self, Given};

/// The parts that Chandler runs unless `--controllers` names others.
const DEFAULT_PARTS: [Part; 3] = [Part::Provisioner, Part::Attacher, Part::Resizer];

/// How the new container's rows reach the API.
#[derive(Clone, Copy)]
pub(super) enum ApiChoice<'a> {
    /// As the sidecars' own flags say, which for the Go sidecars is not at all.
    Unchanged,
    Serve {
        service: &'a str,
        group: &'a str,
        port: u16,
        is_cluster_wide: bool,
    },
    Report {
        group: &'a str,
    },
}

impl ApiChoice<'_> {
    pub fn args(self) -> Vec<String> {
        match self {
            Self::Unchanged => Vec::new(),
            Self::Report { group } => vec!["--report".to_owned(), format!("--api-group={group}")],
            Self::Serve { service, group, port, is_cluster_wide } => {
                let mut args = vec![
                    format!("--secure-port={port}"),
                    format!("--api-service={service}"),
                    format!("--api-group={group}"),
                    "--unregister-with-namespace".to_owned(),
                ];
                args.extend(is_cluster_wide.then(|| "--cluster-wide".to_owned()));
                args
            }
        }
    }
}

/// One container, with no image yet, that does the work of `sources`. Those are in the order of
/// their roles, so a Chandler that runs already is the first.
pub(super) fn merge(
    workload: &Workload,
    sources: &[&(Role, Container)],
    api: ApiChoice<'_>,
    notes: &mut Vec<String>,
) -> Result<Container> {
    check_sources(workload, sources, api)?;
    let (mut new, is_running) = match sources.first() {
        Some((Role::Chandler, running)) => (running.clone(), true),
        _ => (Container { name: "chandler".into(), ..Default::default() }, false),
    };
    // Any arguments in it move to `args`.
    new.command.truncate(1);
    let (mut parts, mut probe_args) = (Vec::new(), Vec::new());
    for (role, old) in sources {
        add_new(&mut new.env, &old.env, "name");
        let more = old.env_from.iter().filter(|source| !new.env_from.contains(source));
        new.env_from.extend(more.cloned().collect::<Vec<_>>());
        // Its limits are for a far smaller job, so nothing else of this container is kept.
        if *role == Role::LivenessProbe {
            let probe = liveness::translate(old, notes)?;
            add_ports(&mut new.ports, &probe.ports);
            probe_args = probe.args;
            continue;
        }
        let mut flags = scan::scan(role.program(), &old.arguments(&old.literal_variables()))?.flags;
        // Sidecars whose images were swapped may report already.
        if !matches!(api, ApiChoice::Unchanged) {
            flags.retain(|given| !["report", "api-group"].contains(&given.flag.name));
        }
        match role {
            Role::Sidecar(part) => parts.push((*part, flags)),
            _ => {
                parts.extend(by_part(flags, &Parsed::of(role.program(), old, &workload.namespace)?))
            }
        }
        add_new(&mut new.volume_mounts, &old.volume_mounts, "mountPath");
        add_ports(&mut new.ports, &old.ports);
        if !is_running {
            new.liveness_probe = new.liveness_probe.or_else(|| old.liveness_probe.clone());
            new.resources = new.resources.or_else(|| old.resources.clone());
            new.security_context = new.security_context.or_else(|| old.security_context.clone());
        }
    }
    new.args = [merge_flags(&parts, notes), probe_args, api.args()].concat();
    if let ApiChoice::Serve { port, .. } = api {
        new.ports.push(json!({"name": "chandler-api", "containerPort": port}));
        let ip =
            json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
        add_new(&mut new.env, &[ip], "name");
    }
    Ok(new)
}

/// Refuses containers that one container of the chosen form cannot replace.
fn check_sources(
    workload: &Workload,
    sources: &[&(Role, Container)],
    api: ApiChoice<'_>,
) -> Result<()> {
    let (mut sockets, mut roles, mut modes) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (role, container) in sources {
        let parsed = Parsed::of(role.program(), container, &workload.namespace)?;
        if parsed.is_per_node() && matches!(api, ApiChoice::Serve { .. }) {
            bail!(
                "{workload} provisions on each node, so it cannot serve the API: \
                 give --report in place of --api-service, and install a hub"
            );
        }
        let mut jobs = Vec::new();
        if *role == Role::LivenessProbe || parsed.tuning.health_endpoint.is_some() {
            jobs.push(Role::LivenessProbe);
        }
        if *role != Role::LivenessProbe {
            jobs.extend(parsed.parts().map(|(part, _)| Role::Sidecar(part)));
        }
        for job in jobs {
            ensure!(roles.insert(job), "{workload} has more than one {job}");
            if matches!(job, Role::Sidecar(Part::Provisioner | Part::Snapshotter)) {
                modes.insert(parsed.is_per_node());
            }
        }
        // One process has one socket, though the sidecars may have mounted it at different paths.
        let path = parsed.settings.controller.csi_socket;
        sockets.insert(container.locate(&path).unwrap_or(("", path)));
    }
    ensure!(sockets.len() == 1, "the sidecars of {workload} use different sockets");
    ensure!(
        modes.len() < 2,
        "the provisioner and the snapshotter of {workload} differ on --node-deployment, \
         which one process cannot: leave the snapshotter out of --merge"
    );
    Ok(())
}

/// Deals a running Chandler's flags to its parts, as if each were a sidecar. Left as they are, the
/// general ones would also apply to a part that joins.
fn by_part(mut flags: Vec<Given>, running: &Parsed) -> Vec<(Part, Vec<Given>)> {
    flags.retain(|given| given.flag.name != "controllers");
    // A per-part form wins in any order, and in a sidecar's arguments the last one does.
    flags.sort_by_key(|given| given.part.is_some());
    let parts = || running.parts().map(|(part, _)| part);
    let belongs = |given: &Given, part: Part| {
        let mut takers = parts().filter(|taker| given.section.parts.contains(taker));
        match given.flag.effect {
            Effect::EachPart(_) => {
                takers.any(|taker| taker == part) && given.part.is_none_or(|only| only == part)
            }
            Effect::Process(_) | Effect::None => takers.next() == Some(part),
        }
    };
    let own = |part| flags.iter().filter(|given| belongs(given, part)).cloned().collect();
    parts().map(|part| (part, own(part))).collect()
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
    let parts = || sidecars.iter().map(|(part, _)| *part);
    if !parts().eq(DEFAULT_PARTS) || is_per_node {
        let names: Vec<_> = parts().map(Part::as_str).collect();
        args.push(format!("--controllers={}", names.join(",")));
    }
    for (section, flag) in scan::known(ProgramName::Chandler) {
        let is_list = matches!(flag.kind, Kind::List(_));
        let mut values: Vec<Given> = Vec::new();
        for (part, flags) in sidecars {
            let given = flags.iter().filter(|given| given.flag.name == flag.name);
            let skipped = if is_list { 0 } else { given.clone().count().saturating_sub(1) };
            values.extend(given.skip(skipped).map(|g| Given { part: Some(*part), ..g.clone() }));
        }
        let Some(first) = values.first().map(shared) else { continue };
        let agree = values.iter().all(|given| given.value == first.value);
        let mut takers = parts().filter(|part| section.parts.contains(part));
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
