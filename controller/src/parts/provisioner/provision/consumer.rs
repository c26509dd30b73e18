//! Says why a WaitForFirstConsumer claim has no selected node.

use chandler_crds::{Phase, Reason};

use crate::cache::{Claim, Class, Coverage, Kind, Pod};
use crate::clients::cluster::ObjectKey;
use crate::engine::{Halt, View};
use crate::model::queue::Problem;
use crate::parts::provisioner::capacity::{self, MAX_CLAIMS, MAX_PODS};

pub(super) fn explain(view: &View, claim: &Claim, class: &Class) -> Halt {
    let key = claim.meta.key();
    let mut first_obstacle = None;
    for pod in view.pending_pods(key).take(MAX_PODS) {
        // One pod that can be placed is enough to get the claim its node.
        let Some(obstacle) = obstacle_for(view, class, key, pod) else {
            let message = format!("pod {} uses the claim and has no node yet", pod.meta.name());
            return waiting(Problem::new(Reason::AwaitingScheduler, message));
        };
        first_obstacle.get_or_insert(obstacle);
    }
    waiting(first_obstacle.unwrap_or_else(|| match view.coverage(Kind::Pod) {
        Coverage::Following => Problem::new(Reason::NoPod, "no pod uses the claim yet"),
        _ => {
            let alone = view.demand(vec![key.clone()]);
            capacity::obstacle(view, class, &alone).unwrap_or_else(|| {
                let message = "no pod that uses the claim has been given a node";
                Problem::new(Reason::AwaitingScheduler, message)
            })
        }
    }))
}

fn obstacle_for(view: &View, class: &Class, claim: &ObjectKey, pod: &Pod) -> Option<Problem> {
    let name = pod.meta.name();
    if let Some(node) = &pod.node {
        let message = format!(
            "pod {name} has spec.nodeName {node}, so it never meets the scheduler, which alone selects a claim's node"
        );
        return Some(Problem::new(Reason::PodBypassesScheduler, message));
    }
    let together =
        if pod.claim_count() <= MAX_CLAIMS { pod.claims().collect() } else { vec![claim.clone()] };
    let Problem { reason, message } = capacity::obstacle(view, class, &view.demand(together))?;
    Some(Problem::new(reason, format!("for pod {name}, {message}")))
}

fn waiting(problem: Problem) -> Halt {
    Halt::wait(Phase::WaitingForConsumer, problem)
}
