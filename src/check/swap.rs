//! What Chandler's container in a workload is, or would be, and the patch that puts it there.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::arguments::Parsed;
use super::merge::{ApiChoice, merge};
use super::workload::{Container, Extra, Role, Workload};
use super::{images, liveness, ports};
use crate::flags::{Endpoint, Note, ProgramName, Settings, Sharing};

/// The pod label that the Kustomize component's Service selects.
const SERVICE_LABEL: &str = "chandler.dev/api-service";

/// What the user chooses about the new container.
pub(super) struct Choices<'a> {
    pub image: &'a str,
    pub api: ApiChoice<'a>,
    pub extras: &'a [Extra],
}

/// How Chandler comes to run in the workload.
pub(super) enum Route {
    /// It does already.
    Running,
    /// One container takes over from those with these names.
    Merge(Vec<String>),
    /// A sidecar gets another image, and these further arguments.
    Image(Vec<String>),
}

/// Chandler's container, as it is or as it would be.
pub(super) struct Swap {
    pub container: Container,
    pub route: Route,
    pub parsed: Parsed,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Swap {
    pub fn plan(workload: &Workload, choices: &Choices<'_>) -> Result<Self> {
        let running = workload.containers.iter().find(|(role, _)| *role == Role::Chandler);
        let is_replaced = |(role, _): &&(Role, Container)| match role.extra() {
            Some(extra) => choices.extras.contains(&extra),
            None => running.is_none(),
        };
        let replaced: Vec<_> = workload.containers.iter().filter(is_replaced).collect();
        let sources: Vec<_> = running.into_iter().chain(replaced.iter().copied()).collect();
        ensure!(
            sources.iter().any(|(role, _)| *role != Role::LivenessProbe),
            "{workload} has only a snapshotter to replace: give --merge=snapshotter"
        );
        let mut notes = notes_on_extras(workload, choices.extras);
        let (container, route) = match running {
            Some((_, container)) if replaced.is_empty() => (container.clone(), Route::Running),
            _ => {
                ensure!(
                    running.is_none() || matches!(choices.api, ApiChoice::Unchanged),
                    "{workload} runs Chandler already, and --merge keeps its place in the API: \
                     leave out --report and --api-service"
                );
                let merged = merge(workload, &sources, choices.api, &mut notes)?;
                let names = replaced.iter().map(|(_, old)| old.name.clone()).collect();
                (Container { image: choices.image.into(), ..merged }, Route::Merge(names))
            }
        };
        let mut swap = Self::new(workload, ProgramName::Chandler, container, route, notes)?;
        if !replaced.is_empty() && swap.container.readiness_probe.is_none() {
            swap.container.readiness_probe = readiness_probe(&swap.parsed.settings);
        }
        if swap.container.readiness_probe.is_none() {
            let note = "with no readiness probe, a rollout goes on even if Chandler cannot serve";
            swap.notes.push(format!("{note}; probe /readyz on --http-endpoint"));
        }
        let own: Vec<_> = sources.iter().map(|(_, own)| own.name.as_str()).collect();
        swap.warnings = ports::clashes(workload, &swap.parsed, &own);
        if replaced.iter().any(|(role, _)| *role == Role::LivenessProbe) {
            swap.warnings.push(liveness::CATCH.to_owned());
        }
        Ok(swap)
    }

    /// The swap of a workload's only container by its image.
    pub fn of_image(workload: &Workload, api: ApiChoice<'_>) -> Result<Self> {
        let (part, sidecar) =
            images::lone_sidecar(workload).context("it has several containers")?;
        ensure!(
            !workload.name.is_empty(),
            "the {} of {} has no metadata.name",
            workload.kind,
            sidecar.name
        );
        let mut container = sidecar.clone();
        let mut added = api.args();
        added.retain(|arg| !container.args.contains(arg));
        container.args.extend(added.iter().cloned());
        Self::new(workload, ProgramName::Sidecar(part), container, Route::Image(added), Vec::new())
    }

    fn new(
        workload: &Workload,
        program: ProgramName,
        container: Container,
        route: Route,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let parsed = Parsed::of(program, &container, &workload.namespace)?;
        let own = parsed.settings.notes.iter();
        notes.extend(own.map(|(Note::Info(note) | Note::Warning(note))| note.clone()));
        if parsed.parts().any(|(_, part)| part.rate_limit.is_some()) {
            notes.push("--kube-api-qps is honoured; without it, bursts finish sooner".to_owned());
        }
        Ok(Self { container, route, parsed, notes, warnings: Vec::new() })
    }

    /// The group to which the container reports.
    pub fn reports_to(&self) -> Option<&str> {
        match &self.parsed.tuning.sharing {
            Sharing::Report { group } => Some(group),
            Sharing::Alone | Sharing::ClusterWide | Sharing::Hub => None,
        }
    }

    /// The form of the Kustomize component that grants what the container's part in the API needs.
    pub fn component(&self) -> Option<&'static str> {
        match self.reports_to() {
            Some(_) if self.parsed.is_per_node() => Some("deploy/kustomize/node-report"),
            Some(_) => Some("deploy/kustomize/report"),
            None => self.parsed.settings.api.as_ref().map(|_| "deploy/kustomize"),
        }
    }

    /// A strategic merge patch, for `kubectl patch` and Kustomize alike.
    pub fn patch(&self, workload: &Workload) -> Result<Value> {
        let Route::Merge(replaced) = &self.route else { bail!("{workload} runs Chandler already") };
        ensure!(!workload.name.is_empty(), "the {} has no metadata.name", workload.kind);
        let removals = replaced.iter().map(|name| json!({"name": name, "$patch": "delete"}));
        let containers: Vec<_> = [json!(self.container)].into_iter().chain(removals).collect();
        let mut template = json!({"spec": {"containers": containers}});
        if let Some(api) = &self.parsed.settings.api {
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

/// Names the containers that `--merge` would replace, and those that it was given in vain.
fn notes_on_extras(workload: &Workload, asked: &[Extra]) -> Vec<String> {
    let mut notes = Vec::new();
    for extra in Extra::ALL {
        let found = workload.containers.iter().find(|(role, _)| role.extra() == Some(extra));
        match (found, asked.contains(&extra)) {
            (Some((_, kept)), false) => {
                notes.push(format!("{} stays; --merge={extra} would replace it", kept.name));
            }
            (None, true) => notes.push(format!("there is no {extra} container to merge")),
            _ => {}
        }
    }
    notes
}
