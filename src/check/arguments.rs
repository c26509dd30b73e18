//! Runs a container's arguments through the real parser.

use anyhow::{Context, Result, bail};
use chandler_controller::Part;
use chandler_controller::config::PartConfig;

use super::manifest::text;
use super::workload::Container;
use crate::flags::scan::{self, Given};
use crate::flags::{self, Environment, ProgramName, Request, Settings, Tuning};

/// What a container's arguments come to.
pub(super) struct Parsed {
    pub settings: Settings,
    pub tuning: Tuning,
}

impl Parsed {
    pub fn of(program: ProgramName, container: &Container, namespace: &str) -> Result<Self> {
        let mut variables = container.literal_variables();
        let mut env =
            Environment { account_namespace: Some(namespace.into()), ..Default::default() };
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
        let given =
            scan::scan(program, &container.arguments(&variables)).with_context(blame)?.flags;
        let known = given.iter().filter(|given| !given.value.contains("$("));
        let args: Vec<_> = known.map(Given::to_string).collect();
        env.variables = variables;
        match flags::parse_tuned(program, &args, &env).with_context(blame)? {
            (Request::Run(settings), Some(tuning)) => Ok(Self { settings: *settings, tuning }),
            _ => bail!("{} only prints and exits", blame()),
        }
    }

    /// The parts that run, each with the settings that all parts have.
    pub fn parts(&self) -> impl Iterator<Item = (Part, &PartConfig)> {
        let config = &self.settings.controller;
        let snapshotter = self.tuning.snapshotter.iter().map(|it| (Part::Snapshotter, &it.common));
        config.parts.iter().map(|&part| (Part::from(part), config.part(part))).chain(snapshotter)
    }

    pub fn is_per_node(&self) -> bool {
        self.settings.controller.node_deployment.is_some()
    }
}
