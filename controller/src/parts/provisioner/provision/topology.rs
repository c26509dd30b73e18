//! Which places a CreateVolume request offers the driver.

use std::sync::Arc;

use chandler_crds::Reason;
use smol_str::SmolStr;

use crate::cache::topology::{Keys, NodeProblem, Requirement, Segment, first_choice};
use crate::engine::View;
use crate::model::queue::Problem;

/// What to offer for a claim; `None` leaves the place to the driver.
/// `allowed` is the class's sorted `allowedTopologies`, empty if it has none.
pub(super) fn requirement(
    view: &View,
    claim_name: &str,
    selected_node: Option<&SmolStr>,
    allowed: &Arc<[Segment]>,
) -> Result<Option<Requirement>, Problem> {
    match selected_node {
        _ if !view.settings.uses_topology() => Ok(None),
        Some(node) => near_node(view, node, allowed).map(Some),
        None => spread(view, claim_name, allowed),
    }
}

fn near_node(
    view: &View,
    node: &SmolStr,
    allowed: &Arc<[Segment]>,
) -> Result<Requirement, Problem> {
    let own = node_segment(view, node)?;
    let alone = || Arc::from([own.clone()]);
    let segments = match (allowed.is_empty(), &view.settings.node) {
        (false, _) => allowed.clone(),
        (true, Some(_)) => alone(),
        (true, None) => view.topology().segments(&own.keys().cloned().collect::<Keys>()),
    };
    let first = match allowed.is_empty() {
        true => segments.binary_search(&own).ok(),
        false => segments.iter().position(|segment| segment.is_subset_of(&own)),
    };
    let first = first.ok_or_else(|| not_allowed(view, node, &own, allowed))?;
    Ok(if view.settings.config.provisioner.strict_topology {
        Requirement { segments: alone(), first: 0 }
    } else {
        Requirement { segments, first }
    })
}

fn spread(
    view: &View,
    claim_name: &str,
    allowed: &Arc<[Segment]>,
) -> Result<Option<Requirement>, Problem> {
    let segments = if !allowed.is_empty() {
        allowed.clone()
    } else if view.settings.config.provisioner.immediate_topology {
        view.topology().all_segments()
    } else {
        return Ok(None);
    };
    if segments.is_empty() {
        return Err(Problem::new(
            Reason::NoSegment,
            "no node has the driver registered, with its topology labels",
        ));
    }
    Ok(Some(Requirement { first: first_choice(claim_name, segments.len()), segments }))
}

/// Why none of a class's `allowed` segments takes in a node whose segment is `own`.
fn not_allowed(view: &View, node: &SmolStr, own: &Segment, allowed: &[Segment]) -> Problem {
    // The scheduler compares all of a node's labels, so it may pick a node for a key that the
    // driver does not know. Such a node differs from the segment in no registered key.
    let agrees = |segment: &&Segment| {
        segment.pairs().iter().all(|(key, value)| own.get(key).is_none_or(|own| own == value))
    };
    let unknown = |segment: &Segment| {
        if let Some(key) = view.topology().unregistered_key(std::slice::from_ref(segment)) {
            return Some((key.clone(), "any node"));
        }
        segment.keys().find(|key| own.get(key).is_none()).map(|key| (key.clone(), "that node"))
    };
    let message = match allowed.iter().find(agrees).and_then(unknown) {
        Some((key, place)) => format!(
            "node {node} has the topology {own}, but the class's allowedTopologies use the key \
             {key}, which the driver has not registered on {place}"
        ),
        None => format!("node {node} ({own}) is outside the class's allowedTopologies"),
    };
    Problem::new(Reason::NoSegment, message)
}

/// A node's segment: the keys of its CSINode, with the values of its labels.
fn node_segment(view: &View, node: &SmolStr) -> Result<Segment, NodeProblem> {
    if let Some(local) = view.settings.node.as_ref().filter(|local| local.name == *node) {
        return if local.segment.is_empty() {
            Err(NodeProblem::NoKeys(node.clone()))
        } else {
            Ok(local.segment.clone())
        };
    }
    let registration =
        view.registration(node).ok_or_else(|| NodeProblem::NotRegistered(node.clone()))?;
    if registration.keys.is_empty() {
        return Err(NodeProblem::NoKeys(node.clone()));
    }
    let labels = &view.node(node).ok_or_else(|| NodeProblem::Missing(node.clone()))?.labels;
    labels
        .project(&registration.keys)
        .map_err(|key| NodeProblem::NoLabel(node.clone(), key.clone()))
}
