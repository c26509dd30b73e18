//! A driver's controller workload, and the containers in it that Chandler replaces.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use chandler_controller::config::Part;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::manifest::{self, items, text};
use crate::flags::Program;

pub(super) const KINDS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

pub(super) struct Workload {
    pub kind: String,
    pub name: String,
    pub namespace: String,
    pub service_account: String,
    /// The sidecars, in the order of [`Part::ALL`], or Chandler itself.
    pub containers: Vec<(Program, Container)>,
    /// The whole object.
    pub object: Value,
}

/// The fields of a container that a swap carries over.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Container {
    pub name: String,
    pub image: String,
    #[serde(skip_serializing)]
    pub command: Vec<String>,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Value>,
    pub volume_mounts: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub liveness_probe: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_context: Option<Value>,
}

impl Workload {
    /// The one workload among `objects` that has sidecars and matches `[KIND/]NAME`.
    pub fn pick(objects: &[Value], wanted: Option<&str>, namespace: &str) -> Result<Self> {
        let matches = |object: &&Value| {
            let kind = text(object, "/kind");
            KINDS.contains(&kind) && wanted.is_none_or(|wanted| is_named(object, kind, wanted))
        };
        let mut found = Vec::new();
        for object in objects.iter().filter(matches) {
            found.extend(Some(Self::read(object, namespace)?).filter(|w| !w.containers.is_empty()));
        }
        if found.len() > 1 {
            let names: Vec<_> = found.iter().map(Self::to_string).collect();
            bail!("name one of these: {}", names.join(", "));
        }
        found.pop().with_context(|| {
            let what = wanted.map(|wanted| format!(" named {wanted}")).unwrap_or_default();
            let programs = "a CSI provisioner, attacher or resizer, or Chandler beside a driver";
            format!("found no workload{what} with {programs}")
        })
    }

    fn read(object: &Value, namespace: &str) -> Result<Self> {
        let (kind, name) = (text(object, "/kind"), manifest::name(object));
        let pod = &object["spec"]["template"]["spec"];
        let mut containers = Vec::new();
        for container in items(pod, "/containers") {
            let Some(program) = identify(container) else { continue };
            let mut fields = container.as_object().cloned().unwrap_or_default();
            // Templates leave `env:` and the like with nothing under them.
            fields.retain(|_, value| !value.is_null());
            let read = serde_json::from_value(fields.into());
            let shown = text(container, "/name");
            containers.push((program, read.with_context(|| format!("{name}, container {shown}"))?));
        }
        containers.sort_by_key(|(program, _)| program.parts());
        let accounts = [text(pod, "/serviceAccountName"), text(pod, "/serviceAccount")];
        let account = accounts.into_iter().find(|account| !account.is_empty());
        Ok(Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            namespace: manifest::namespace(object, namespace).to_owned(),
            service_account: account.unwrap_or("default").to_owned(),
            containers,
            object: object.clone(),
        })
    }

    /// The user name of the pods.
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.service_account)
    }

    /// The groups of that user.
    pub fn groups(&self) -> [String; 3] {
        let accounts = "system:serviceaccounts";
        [accounts.into(), format!("{accounts}:{}", self.namespace), "system:authenticated".into()]
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.to_ascii_lowercase(), self.name)
    }
}

fn is_named(object: &Value, kind: &str, wanted: &str) -> bool {
    let (prefix, name) = wanted.split_once('/').unwrap_or(("", wanted));
    let prefix = match prefix.split('.').next().unwrap_or_default() {
        "sts" => "statefulset",
        "ds" => "daemonset",
        prefix => prefix,
    };
    let plural = format!("{}s", kind.to_ascii_lowercase());
    manifest::name(object) == name && plural.starts_with(&prefix.to_ascii_lowercase())
}

/// Which program a container runs. Its command decides, since one image may hold every program;
/// failing that, its image or its name does.
fn identify(container: &Value) -> Option<Program> {
    // A hub has no driver, so there is nothing to swap.
    if [text(container, "/command/1"), text(container, "/args/0")].contains(&"hub") {
        return None;
    }
    let named = |path: &str| {
        let name = path.rsplit('/').next()?.split([':', '@']).next()?;
        let is = |part: &Part| {
            ["csi", "external", "chandler"].iter().any(|by| name.contains(&format!("{by}-{part}")))
        };
        let sidecar = Part::ALL.into_iter().find(is).map(Program::Sidecar);
        sidecar.or((name == "chandler").then_some(Program::Chandler))
    };
    match text(container, "/command/0") {
        "" => named(text(container, "/image")).or_else(|| {
            let program = Program::from_path(text(container, "/name"));
            (container["name"] == program.to_string()).then_some(program)
        }),
        command => named(command),
    }
}

impl Container {
    /// The arguments, with each `$(NAME)` in `variables` expanded as the kubelet would.
    pub fn arguments(&self, variables: &BTreeMap<String, String>) -> Vec<String> {
        let expand = |arg: &String| {
            let replace = |arg: String, (name, value): (&String, &String)| {
                arg.replace(&format!("$({name})"), value)
            };
            variables.iter().fold(arg.clone(), replace)
        };
        self.command.iter().skip(1).chain(&self.args).map(expand).collect()
    }

    /// The variables whose values the manifest spells out.
    pub fn literal_variables(&self) -> BTreeMap<String, String> {
        let literal = |variable: &Value| {
            Some((text(variable, "/name").to_owned(), variable["value"].as_str()?.to_owned()))
        };
        self.env.iter().filter_map(literal).collect()
    }

    /// The volume that holds `path`, and the path within it.
    pub fn locate(&self, path: &Path) -> Option<(&str, PathBuf)> {
        let within = self.volume_mounts.iter().filter_map(|mount| {
            let rest = path.strip_prefix(text(mount, "/mountPath")).ok()?;
            Some((text(mount, "/name"), Path::new(text(mount, "/subPath")).join(rest)))
        });
        within.min_by_key(|(_, rest)| rest.components().count())
    }
}
