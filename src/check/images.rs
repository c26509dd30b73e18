//! The image-only route, for a driver that gives each sidecar a workload of its own. There is
//! nothing to merge in such a pod.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use chandler_controller::Part;
use serde_json::Value;

use super::manifest::{items, text};
use super::report::Report;
use super::workload::{Container, Role, Workload};

/// The workloads of such a driver, in the order of their parts. There are none unless all that
/// `wanted` matches belong to one such driver.
pub(super) fn workloads(
    objects: &[Value],
    wanted: Option<&str>,
    namespace: &str,
) -> Result<Vec<Workload>> {
    let matches = Workload::candidates(objects, wanted, namespace)?;
    let Some(place) = matches.first().and_then(socket_place) else { return Ok(Vec::new()) };
    let is_sibling = |workload: &Workload| socket_place(workload).as_ref() == Some(&place);
    if !matches.iter().all(is_sibling) {
        return Ok(Vec::new());
    }
    let mut siblings = Workload::all(objects, None, namespace)?;
    siblings.retain(is_sibling);
    siblings.sort_by_key(|workload| lone_sidecar(workload).map(|(part, _)| part));
    Ok(if siblings.len() > 1 { siblings } else { Vec::new() })
}

/// The sidecar of a pod that has no other container.
pub(super) fn lone_sidecar(workload: &Workload) -> Option<(Part, &Container)> {
    match (items(workload.pod(), "/containers"), workload.containers.as_slice()) {
        ([_], [(Role::Sidecar(part), container)]) => Some((*part, container)),
        _ => None,
    }
}

/// A lone sidecar reaches its driver through a folder of the node, so those that share a namespace
/// and such folders serve one driver.
fn socket_place(workload: &Workload) -> Option<(&str, BTreeSet<&Path>)> {
    lone_sidecar(workload)?;
    let paths = items(workload.pod(), "/volumes").iter().map(|it| text(it, "/hostPath/path"));
    let folders: BTreeSet<_> = paths.filter(|path| !path.is_empty()).map(Path::new).collect();
    (!folders.is_empty()).then_some((workload.namespace.as_str(), folders))
}

pub(super) fn introduce(report: &mut Report) {
    report.heading("Each sidecar has a workload of its own, so change only their images.");
    report.line("If an operator made these workloads, set the images in its settings instead,");
    report.line("or it may put the old ones back.");
}

/// Says how to swap one sidecar's image. `added` are the arguments that it must also be given.
pub(super) fn describe(workload: &Workload, added: &[String], report: &mut Report) {
    let Some((part, container)) = lone_sidecar(workload) else { return };
    let (name, image) = (&container.name, format!("chandler-{part}"));
    if container.image.contains(&image) {
        report.heading(format_args!("{name} has the image {image} already."));
    } else {
        let (namespace, version) = (&workload.namespace, env!("CARGO_PKG_VERSION"));
        report.heading(format_args!("The image {image} takes the arguments of {name}:"));
        report.line(format_args!(
            "kubectl -n {namespace} set image {workload} {name}=REGISTRY/{image}:{version}"
        ));
    }
    let entry_point = format!("/csi-{part}");
    if let Some(command) = container.command.first().filter(|command| **command != entry_point) {
        report.problem(format_args!("the image has no {command}; change it to {entry_point}"));
    }
    if !added.is_empty() {
        report.line(format_args!("Add to its arguments: {}", added.join(" ")));
    }
}
