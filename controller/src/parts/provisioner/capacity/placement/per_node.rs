//! What a per-node instance reads when it needs it, in place of watching every pod and node.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};
use std::time::Duration;

use chandler_crds::DRIVER_LABEL;
use smol_str::SmolStr;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::admission::MAX_PODS;
use super::elsewhere::Elsewhere;
use crate::cache::topology::Segment;
use crate::cache::{Avoid, Claim, Figures, Node, NodeRules, Pod, Published, Record, Refusal};
use crate::clients::cluster::{Api, ApiError, Query, Resource};
use crate::engine::{Job, State};
use crate::model::capacity::placement::demand::{ClassDemand, Shape};
use crate::model::capacity::placement::holds::Placement;
use crate::parts::provisioner::capacity::publishing::publish::MANAGED_BY_LABEL;
use crate::parts::provisioner::capacity::publishing::templates;

/// How long one search may take, and how many pages of 500 objects it reads.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAGES: usize = 4;
/// For how many segments one search reads the nodes.
const MAX_CANDIDATES: usize = 16;
/// How many failed trials a claim's annotation lists.
const MAX_FAILURES: usize = 32;

/// The pages of a list.
struct Pages<'a> {
    job: &'a Job,
    api: Api,
    query: Query,
    /// `None` after the last page.
    next: Option<String>,
    count: usize,
}

impl<'a> Pages<'a> {
    fn new(job: &'a Job, query: Query, deadline: Instant) -> Self {
        Self { job, api: job.api.until(deadline), query, next: Some(String::new()), count: 0 }
    }

    async fn next<R: Record>(&mut self) -> Result<Option<Vec<R>>, ApiError> {
        let Some(after) = self.next.take().filter(|_| self.count < MAX_PAGES) else {
            return Ok(None);
        };
        let page = self.api.page::<R::Wire>(&self.query, &after).await?;
        self.count += 1;
        self.next = Some(page.metadata.next).filter(|next| !next.is_empty());
        let items = page.items.into_iter().flatten();
        Ok(Some(items.map(|wire| R::fold(wire, self.job.settings())).collect()))
    }
}

/// The pods that use the claim and have no node yet. If they cannot be listed there are none, and
/// the claim is admitted alone.
pub async fn pods_using(job: &Job, claim: &Claim) -> Vec<Arc<Pod>> {
    static DENIED: Once = Once::new();
    list_pods(job, claim).await.unwrap_or_else(|error| {
        if error.is_denied() {
            DENIED.call_once(|| warn!("a pod's claims are not admitted together: {error}"));
        } else {
            debug!("the claim is admitted without its pod: {error}");
        }
        Vec::new()
    })
}

async fn list_pods(job: &Job, claim: &Claim) -> Result<Vec<Arc<Pod>>, ApiError> {
    let key = claim.meta.key();
    let query = Query {
        namespace: key.namespace.clone(),
        fields: Some("status.phase=Pending,spec.nodeName=".to_owned()),
        ..Query::all(Resource::PODS)
    };
    let mut pages = Pages::new(job, query, Instant::now() + SEARCH_TIMEOUT);
    while let Some(mut pods) = pages.next::<Pod>().await? {
        pods.retain(|pod| pod.claims().any(|own| own == *key));
        if !pods.is_empty() {
            return Ok(pods.into_iter().take(MAX_PODS).map(Arc::new).collect());
        }
    }
    Ok(Vec::new())
}

/// Asks the capacity objects that the other instances publish.
pub async fn elsewhere(job: &Job, claim: &Claim, placement: &Placement) -> Elsewhere {
    let settings = job.settings();
    let is_anchored = job.context.with_tracker(|t| placement.demand.anchored_to(t).is_some());
    let (Some(pod), Some(local), Some(publish), Some(false)) =
        (&placement.pod, &settings.node, &settings.config.capacity.publish, is_anchored)
    else {
        return Elsewhere::Nothing;
    };
    // A template stands for a node that does not exist.
    let labels =
        format!("{DRIVER_LABEL}={},{MANAGED_BY_LABEL}!={}", settings.driver, templates::MANAGER);
    let query = Query {
        namespace: publish.namespace.as_str().into(),
        labels: Some(labels),
        ..Query::all(Resource::CAPACITIES)
    };
    let mut search = Search {
        job,
        shape: &placement.demand.shape,
        rules: &pod.rules,
        deadline: Instant::now() + SEARCH_TIMEOUT,
        published: BTreeMap::new(),
    };
    let failed_in = claim.refusal.as_ref().map_or(&[][..], |refusal| &refusal.failed_in);
    search.run(query, &local.segment, failed_in).await.unwrap_or_else(|error| {
        debug!("the other nodes' capacity is not known: {error}");
        Elsewhere::Unsettled
    })
}

struct Search<'a> {
    job: &'a Job,
    shape: &'a Shape,
    rules: &'a NodeRules,
    deadline: Instant,
    /// By segment and class.
    published: BTreeMap<Segment, BTreeMap<SmolStr, Figures>>,
}

impl Search<'_> {
    async fn run(
        &mut self,
        query: Query,
        own: &Segment,
        failed_in: &[String],
    ) -> Result<Elsewhere, ApiError> {
        let mut pages = Pages::new(self.job, query, self.deadline);
        let sum = |class_demand: &ClassDemand| class_demand.total;
        while let Some(objects) = pages.next::<Published>().await? {
            for Published { class, topology, figures, .. } in objects {
                if let Some(segment) = topology.filter(|segment| segment != own) {
                    self.published.entry(segment).or_default().insert(class, figures.unsteered());
                }
            }
            if self.segments_with(sum).len() >= MAX_CANDIDATES {
                break;
            }
        }
        if self.has_usable_node(self.segments_with(sum)).await? {
            return Ok(Elsewhere::Room(Vec::new()));
        }
        let mut untried = self.segments_with(|class_demand| class_demand.largest);
        untried.retain(|segment| !failed_in.contains(&segment.to_string()));
        let is_found = self.has_usable_node(untried).await?;
        Ok(if is_found { Elsewhere::Untried } else { Elsewhere::Nothing })
    }

    /// The segments that have this much free for each class, and whose labels do not rule them out.
    fn segments_with(&self, bytes: fn(&ClassDemand) -> i64) -> Vec<&Segment> {
        let has_room = |classes: &BTreeMap<SmolStr, Figures>| {
            self.shape.0.iter().all(|class_demand| {
                classes.get(&class_demand.class).is_some_and(|figures| {
                    figures.capacity >= Some(bytes(class_demand))
                        && figures.maximum.is_none_or(|most| most >= class_demand.largest)
                })
            })
        };
        let agrees = |segment: &Segment| {
            self.rules.labels.iter().all(|(key, value)| segment.get(key).is_none_or(|v| v == value))
        };
        let found = self.published.iter().filter(|(own, classes)| agrees(own) && has_room(classes));
        found.map(|(segment, _)| segment).collect()
    }

    /// Without the right to list nodes, every node counts as usable.
    async fn has_usable_node(&self, mut segments: Vec<&Segment>) -> Result<bool, ApiError> {
        static DENIED: Once = Once::new();
        // So that each search can find what the last one missed.
        fastrand::shuffle(&mut segments);
        for segment in segments.into_iter().take(MAX_CANDIDATES) {
            let query = Query { labels: Some(segment.to_string()), ..Query::all(Resource::NODES) };
            let nodes = match Pages::new(self.job, query, self.deadline).next::<Node>().await {
                Err(error) if error.is_denied() => {
                    DENIED.call_once(|| warn!("steering ignores cordons and selectors: {error}"));
                    return Ok(true);
                }
                nodes => nodes?.unwrap_or_default(),
            };
            if nodes.iter().any(|node| self.rules.allow(node)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// What the other instances are told of a refused pod; `None` in central mode.
pub fn refusal(
    state: &State,
    claim: &Claim,
    Placement { pod, demand, segment }: &Placement,
    avoid: Option<Avoid>,
) -> Option<Refusal> {
    let (local, tracker) = state.settings.node.as_ref().zip(state.provisioner.capacity.as_ref())?;
    let pod = pod.as_ref().filter(|_| demand.shape.has_sum())?.meta.key();
    let own = local.segment.to_string();
    let mut failed_in = claim.refusal.as_ref().map(|old| old.failed_in.clone()).unwrap_or_default();
    failed_in.retain(|other| *other != own);
    failed_in.extend(tracker.has_failed(&pod.namespace, &demand.shape, *segment).then_some(own));
    failed_in.drain(..failed_in.len().saturating_sub(MAX_FAILURES));
    let claims =
        demand.needs.iter().take(Refusal::MAX_CLAIMS).map(|need| (need.class.clone(), need.bytes));
    let in_doubt = demand.shape.is_in_doubt(&tracker.ledger, *segment);
    Some(Refusal { pod: pod.name.clone(), claims: claims.collect(), in_doubt, failed_in, avoid })
}
