//! Says why a WaitForFirstConsumer claim has no selected node.

use chandler_crds::{Phase, Reason};

use crate::cache::{Claim, Class, Coverage};
use crate::engine::{Halt, View};
use crate::queue::Problem;

pub(super) fn explain(view: &View, claim: &Claim, _class: &Class) -> Halt {
    let problem = match view.pending_pods(claim.meta.key()).next() {
        Some(pod) => Problem::new(
            Reason::AwaitingScheduler,
            format!("pod {pod} uses the claim and has no node yet"),
        ),
        None if view.state.cache.pods.coverage == Coverage::Following => {
            Problem::new(Reason::NoPod, "no pod uses the claim yet")
        }
        None => Problem::new(
            Reason::AwaitingScheduler,
            "no pod that uses the claim has been given a node",
        ),
    };
    Halt::wait(Phase::WaitingForConsumer, problem)
}
