//! A driver's controller workload, and the containers in it that Chandler replaces.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use chandler_controller::Part;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::manifest::{self, KINDS, items, text};
use crate::flags::ProgramName;

const PROBE_NAMES: [&str; 2] = ["livenessprobe", "liveness-probe"];

pub(super) struct Workload {
    pub kind: String,
    pub name: String,
    pub namespace: String,
    pub service_account: String,
    /// The containers that have a role, in the order of their roles.
    pub containers: Vec<(Role, Container)>,
    /// The whole object.
    pub object: Value,
}

/// What a container is, if Chandler can do its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Chandler,
    Sidecar(Part),
    LivenessProbe,
}

/// A sidecar that is replaced only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Extra {
    Snapshotter,
    LivenessProbe,
}

impl Role {
    pub fn extra(self) -> Option<Extra> {
        match self {
            Self::Sidecar(Part::Snapshotter) => Some(Extra::Snapshotter),
            Self::LivenessProbe => Some(Extra::LivenessProbe),
            Self::Chandler | Self::Sidecar(_) => None,
        }
    }

    /// The name under which the binary takes this container's flags.
    pub fn program(self) -> ProgramName {
        match self {
            Self::Sidecar(part) => ProgramName::Sidecar(part),
            Self::Chandler | Self::LivenessProbe => ProgramName::Chandler,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LivenessProbe => f.write_str("livenessprobe"),
            Self::Chandler | Self::Sidecar(_) => self.program().fmt(f),
        }
    }
}

impl Extra {
    pub const ALL: [Self; 2] = [Self::Snapshotter, Self::LivenessProbe];
}

impl fmt::Display for Extra {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Snapshotter => "snapshotter",
            Self::LivenessProbe => "liveness-probe",
        })
    }
}

/// The fields of a container that a swap carries over.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Container {
    pub name: String,
    pub image: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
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
        let mut found = Self::candidates(objects, wanted, namespace)?;
        if found.len() > 1 {
            let names: Vec<_> = found.iter().map(Self::to_string).collect();
            bail!("name one of these: {}", names.join(", "));
        }
        found.pop().with_context(|| {
            let what = wanted.map(|wanted| format!(" named {wanted}")).unwrap_or_default();
            let programs =
                "a CSI provisioner, attacher, resizer or snapshotter, or Chandler beside a driver";
            format!("found no workload{what} with {programs}")
        })
    }

    /// The workloads that `wanted` may mean. One with only a snapshotter gives way to any other.
    pub fn candidates(
        objects: &[Value],
        wanted: Option<&str>,
        namespace: &str,
    ) -> Result<Vec<Self>> {
        let mut found = Self::all(objects, wanted, namespace)?;
        let is_controller =
            |it: &Self| it.containers.iter().any(|(role, _)| role.extra().is_none());
        if found.iter().any(is_controller) {
            found.retain(is_controller);
        }
        Ok(found)
    }

    /// The workloads that match `[KIND/]NAME` and run a part. A node plugin's probe is no part.
    pub fn all(objects: &[Value], wanted: Option<&str>, namespace: &str) -> Result<Vec<Self>> {
        let matches = |object: &&Value| {
            let kind = text(object, "/kind");
            let mut roles =
                items(object, "/spec/template/spec/containers").iter().filter_map(identify);
            KINDS.contains(&kind)
                && wanted.is_none_or(|wanted| is_named(object, kind, wanted))
                && roles.any(|role| role != Role::LivenessProbe)
        };
        objects.iter().filter(matches).map(|object| Self::read(object, namespace)).collect()
    }

    fn read(object: &Value, namespace: &str) -> Result<Self> {
        let (kind, name) = (text(object, "/kind"), manifest::name(object));
        let pod = &object["spec"]["template"]["spec"];
        let mut containers = Vec::new();
        for container in items(pod, "/containers") {
            let Some(role) = identify(container) else { continue };
            let mut fields = container.as_object().cloned().unwrap_or_default();
            // Templates leave `env:` and the like with nothing under them.
            fields.retain(|_, value| !value.is_null());
            let read = serde_json::from_value(fields.into());
            let shown = text(container, "/name");
            containers.push((role, read.with_context(|| format!("{name}, container {shown}"))?));
        }
        containers.sort_by_key(|(role, _)| *role);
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

    /// The spec of its pods.
    pub fn pod(&self) -> &Value {
        &self.object["spec"]["template"]["spec"]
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
fn identify(container: &Value) -> Option<Role> {
    // A hub has no driver, so there is nothing to swap.
    if [text(container, "/command/1"), text(container, "/args/0")].contains(&"hub") {
        return None;
    }
    let named = |path: &str| {
        let name = path.rsplit('/').next()?.split([':', '@']).next()?;
        let is = |part: &Part| {
            ["csi", "external", "chandler"].iter().any(|by| name.contains(&format!("{by}-{part}")))
        };
        match Part::ALL.into_iter().find(is) {
            Some(part) => Some(Role::Sidecar(part)),
            None if PROBE_NAMES.iter().any(|probe| name.contains(probe)) => {
                Some(Role::LivenessProbe)
            }
            None => (name == "chandler").then_some(Role::Chandler),
        }
    };
    let by_own_name = || match text(container, "/name") {
        "chandler" => Some(Role::Chandler),
        name if PROBE_NAMES.contains(&name) => Some(Role::LivenessProbe),
        name => Part::ALL.map(Role::Sidecar).into_iter().find(|role| role.to_string() == name),
    };
    match text(container, "/command/0") {
        "" => named(text(container, "/image")).or_else(by_own_name),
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
