//! Says why a WaitForFirstConsumer claim has no selected node.

use chandler_crds::{Phase, Reason};
use smol_str::SmolStr;

use crate::cache::{Claim, Class, Coverage};
use crate::capacity::{self, Demand, MAX_CLAIMS, MAX_PODS};
use crate::cluster::ObjectKey;
use crate::engine::{Halt, View};
use crate::queue::{Problem, Topic};

pub(super) fn explain(view: &View, claim: &Claim, class: &Class) -> Halt {
    let key = claim.meta.key();
    let mut first_obstacle = None;
    for pod in view.pending_pods(key).take(MAX_PODS) {
        // One pod that can be placed is enough to get the claim its node.
        let Some(obstacle) = obstacle_for(view, class, key, pod) else {
            let message = format!("pod {pod} uses the claim and has no node yet");
            return waiting(Problem::new(Reason::AwaitingScheduler, message));
        };
        first_obstacle.get_or_insert(obstacle);
    }
    waiting(first_obstacle.unwrap_or_else(|| match view.state.cache.pods.coverage {
        Coverage::Following => Problem::new(Reason::NoPod, "no pod uses the claim yet"),
        _ => {
            let alone = Demand::of(view.state, std::iter::once(key.clone()));
            capacity::obstacle(view, class, &alone).unwrap_or_else(|| {
                let message = "no pod that uses the claim has been given a node";
                Problem::new(Reason::AwaitingScheduler, message)
            })
        }
    }))
}

fn obstacle_for(view: &View, class: &Class, claim: &ObjectKey, name: &SmolStr) -> Option<Problem> {
    let pod = view.state.cache.pods.get(&ObjectKey::new(claim.namespace.clone(), name.clone()))?;
    if let Some(node) = &pod.node {
        let message = format!(
            "pod {name} has spec.nodeName {node}, so it never meets the scheduler, which alone selects a claim's node"
        );
        return Some(Problem::new(Reason::PodBypassesScheduler, message));
    }
    let together =
        if pod.claim_count() <= MAX_CLAIMS { pod.claims().collect() } else { vec![claim.clone()] };
    together.iter().for_each(|claim| view.depend_on(Topic::Claim(claim.clone())));
    let Problem { reason, message } =
        capacity::obstacle(view, class, &Demand::of(view.state, together.into_iter()))?;
    Some(Problem::new(reason, format!("for pod {name}, {message}")))
}

fn waiting(problem: Problem) -> Halt {
    Halt::wait(Phase::WaitingForConsumer, problem)
}
