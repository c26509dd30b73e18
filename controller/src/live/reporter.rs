//! Sends an outbox's rows to whoever serves the API group.
//!
//! A session holds a watch on the report subresource, lists every row, and then posts the changes.
//! Any failure ends it, and the next one lists again. The watch comes first because priority and
//! fairness gives it no seat: a server that hangs cannot use up those that provisioning needs.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use chandler_crds::report::{CENTRAL, PER_NODE, WATCH_NAMESPACE};
use chandler_crds::text::sanitize;
use chandler_crds::{ControllerSpec, Served, StorageController, VERSION};
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use kube::core::Status;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, info, warn};

use super::Outbox;
use super::report::{
    Change, GREETING_PERIOD, Greeting, HEARTBEAT, Report, Unreachable, return_window,
};
use crate::engine::events::EventReason;
use crate::runtime::Handle;

/// The least time between two reports.
const GAP: Duration = Duration::from_millis(50);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the places in a queue are looked at, while there are any.
const QUEUE_PERIOD: Duration = Duration::from_secs(1);
/// How often one report is sent again after a 429.
const THROTTLED_RETRIES: u32 = 5;
const MAX_REPLY_BYTES: usize = 16 << 10;
const MAX_GREETING_BYTES: usize = 256 << 10;
/// An outage that is longer than this is no failover.
const LONG_OUTAGE: Duration = Duration::from_mins(2);
/// So many requests in a row with no answer count as such an outage.
const SWAMPED: u64 = 2;
/// How many others a per-node instance allows for until a server has told it.
const ASSUMED_NODES: u32 = 2_500;
/// What each member of a crowd adds to the time over which it spreads its requests.
const CROWD_PACE: Duration = Duration::from_millis(12);

/// Reports one instance's rows through kube-apiserver.
pub struct Reporter {
    outbox: Outbox,
    group: String,
    /// Tells this process from another with the same driver and node.
    process: String,
    /// How many reporters the server last had; 0 before any has said.
    crowd: AtomicU32,
    is_connected: Gauge,
    controller: Option<Handle>,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{} {}", .0.code, sanitize(&.0.message, 512))]
    Refused(Box<Status>),
    #[error("there was no answer within {} s", REQUEST_TIMEOUT.as_secs())]
    Unanswered,
    #[error("{0}")]
    Broken(String),
}

impl Reporter {
    /// Registers the metric and does nothing else yet.
    pub fn new(outbox: Outbox, group: &str, registry: &mut Registry) -> Self {
        let is_connected = Gauge::default();
        let help = "Whether the API's server has this instance's rows; 0 on a standby";
        registry.register("chandler_report_connected", help, is_connected.clone());
        let process = format!("{:016x}", fastrand::u64(..));
        let (group, crowd) = (group.to_owned(), AtomicU32::new(0));
        Self { outbox, group, process, crowd, is_connected, controller: None }
    }

    /// Names the controller that writes the events which the server asks for.
    #[must_use]
    pub fn with_controller(self, controller: Option<Handle>) -> Self {
        Self { controller, ..self }
    }

    /// Reports whenever the instance leads something. The client must not retry by itself.
    pub async fn run(&self, client: kube::Client) -> Infallible {
        let (mut failures, mut failing_since, mut logged) = (0, Instant::now(), None);
        let mut unanswered = 0u64;
        loop {
            let Some(lead) = self.outbox.lead() else {
                self.outbox.changed().await;
                continue;
            };
            let outcome = self.session(&client, &lead).await;
            self.outbox.pause();
            if self.is_connected.set(0) == 1 {
                (failures, failing_since, logged) = (0, Instant::now(), None);
            }
            let Err(failure) = outcome else { continue };
            let code = if let Failure::Refused(status) = &failure { status.code } else { 0 };
            if logged.replace(code) != Some(code) {
                let group = &self.group;
                warn!(group, "cannot report, which does not affect volumes; retrying: {failure}");
            }
            // A crowd that has swamped kube-apiserver would keep it so at the pace of a failover.
            unanswered = if matches!(failure, Failure::Unanswered) { unanswered + 1 } else { 0 };
            let outage = if unanswered >= SWAMPED { LONG_OUTAGE } else { failing_since.elapsed() };
            sleep(retry_gap(self.crowd(&lead), failures, outage, fastrand::f64())).await;
            failures = failures.saturating_add(1);
        }
    }

    fn crowd(&self, lead: &ControllerSpec) -> u32 {
        match self.crowd.load(Ordering::Relaxed) {
            0 if lead.node_name.is_some() => ASSUMED_NODES,
            known => known,
        }
    }

    /// Ends well when the instance stops leading.
    async fn session(&self, client: &kube::Client, lead: &ControllerSpec) -> Result<(), Failure> {
        let root = format!("/apis/{}/{VERSION}", self.group);
        let subresource = if lead.node_name.is_some() { PER_NODE } else { CENTRAL };
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("process", &self.process)
            .extend_pairs(lead.node_name.iter().map(|node| ("node", node)))
            .finish();
        let target = format!("{}/{}/{subresource}?{query}", StorageController::PLURAL, lead.driver);
        // Only under this prefix does kube-apiserver take a request with a name for a watch.
        let watch = format!("{root}/watch/namespaces/{WATCH_NAMESPACE}/{target}&watch=true");
        let watch = Request::get(watch).body(Body::empty());
        let greetings = send(client, watch).await?.into_body();
        self.outbox.begin_list();
        let path = format!("{root}/{target}");
        let heartbeat = Instant::now() + first_heartbeat(self.crowd(lead), fastrand::f64());
        tokio::select! {
            biased;
            failure = self.listen(greetings) => Err(failure),
            outcome = self.post_changes(client, &path, heartbeat) => outcome,
        }
    }

    async fn listen(&self, mut greetings: Body) -> Failure {
        let (patience, mut partial) = (GREETING_PERIOD.mul_f64(2.5), Vec::new());
        loop {
            let frame = match timeout(patience, greetings.frame()).await {
                Ok(Some(Ok(frame))) => frame,
                Ok(_) => return Failure::Broken("the server has ended the watch".to_owned()),
                Err(_) => return Failure::Broken("the server has gone silent".to_owned()),
            };
            let chunk = frame.data_ref().map_or(&[][..], |chunk| chunk);
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                partial.extend_from_slice(piece);
                if partial.len() > MAX_GREETING_BYTES {
                    return Failure::Broken("the server has sent too long a line".to_owned());
                }
                if piece.ends_with(b"\n")
                    && let Ok(greeting) = serde_json::from_slice(&std::mem::take(&mut partial))
                {
                    self.heed(greeting);
                }
            }
        }
    }

    fn heed(&self, Greeting { reporters, unreachable }: Greeting) {
        // A new server has few at first, and the others are still out there.
        let remembered = self.crowd.load(Ordering::Relaxed) / 10 * 9;
        self.crowd.store(reporters.max(remembered), Ordering::Relaxed);
        let Some(context) = self.controller.as_ref().and_then(|handle| handle.context.get()) else {
            return;
        };
        for Unreachable { claim, message } in unreachable {
            let message = sanitize(&message, 1024);
            context.events.write(EventReason::VolumeUnreachable.on_claim(&claim, message));
        }
    }

    async fn post_changes(
        &self,
        client: &kube::Client,
        path: &str,
        mut heartbeat: Instant,
    ) -> Result<(), Failure> {
        let mut sample = Instant::now();
        while self.outbox.lead().is_some() {
            let now = Instant::now();
            if now >= heartbeat {
                self.outbox.heartbeat();
                heartbeat = now + HEARTBEAT;
            }
            if now >= sample && self.outbox.has_queued() {
                self.outbox.sample_queues();
                sample = now + QUEUE_PERIOD;
            }
            if let Some(report) = self.outbox.take() {
                let ends_list = report.ends_list;
                // Boxed, so that an idle reporter holds no room for a request.
                Box::pin(post(client, path, report)).await?;
                if ends_list && self.is_connected.set(1) == 0 {
                    info!(group = self.group, "reporting");
                }
                sleep_until(now + GAP).await;
                continue;
            }
            let due = if self.outbox.has_queued() { sample.min(heartbeat) } else { heartbeat };
            tokio::select! {
                () = self.outbox.changed() => {}
                () = sleep_until(due) => {}
            }
        }
        Ok(())
    }
}

/// A refused report has changed nothing, so it is sent again under the same number.
async fn post(client: &kube::Client, path: &str, mut report: Report) -> Result<(), Failure> {
    let mut throttled = 0;
    loop {
        let body = serde_json::to_vec(&report).map_err(broken)?;
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        let status = match send(client, request.body(body.into())).await {
            Ok(reply) => return read(reply).await.map(drop),
            Err(Failure::Refused(status)) => status,
            Err(failure) => return Err(failure),
        };
        if status.code == StatusCode::TOO_MANY_REQUESTS && throttled < THROTTLED_RETRIES {
            throttled += 1;
            sleep(Duration::from_millis(fastrand::u64(500..1500))).await;
        } else if withhold(&mut report, &status) {
            debug!("the server does not take a row: {}", sanitize(&status.message, 512));
            sleep(GAP).await;
        } else {
            return Err(Failure::Refused(status));
        }
    }
}

/// Turns the row that a refusal names into a removal, so that one row cannot keep out the others.
pub(super) fn withhold(report: &mut Report, refusal: &Status) -> bool {
    let Some(details) = &refusal.details else { return false };
    let is_named = |change: &&mut Change| {
        change.row.is_some()
            && change.kind.name() == details.kind
            && change.key().object().to_string() == details.name
    };
    // A row that changed during a list is in the report twice.
    let named = report.changes.iter_mut().chain(&mut report.snapshot_changes).filter(is_named);
    named.map(|change| *change = Change::removal(&change.key())).count() > 0
}

async fn send(
    client: &kube::Client,
    request: http::Result<Request<Body>>,
) -> Result<Response<Body>, Failure> {
    let sent = timeout(REQUEST_TIMEOUT, client.send(request.map_err(broken)?));
    let reply = sent.await.map_err(|_| Failure::Unanswered)?.map_err(broken)?;
    let code = reply.status();
    if code.is_success() {
        return Ok(reply);
    }
    let body = read(reply).await?;
    let mut status: Status = serde_json::from_slice(&body)
        .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(&body).trim(), ""));
    status.code = code.as_u16();
    if code == StatusCode::NOT_FOUND {
        status.message += " (neither chandler hub nor --cluster-wide serves this group)";
    }
    Err(Failure::Refused(status.boxed()))
}

async fn read(reply: Response<Body>) -> Result<bytes::Bytes, Failure> {
    let whole = Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect();
    Ok(timeout(REQUEST_TIMEOUT, whole).await.map_err(broken)?.map_err(broken)?.to_bytes())
}

fn broken(error: impl std::fmt::Display) -> Failure {
    Failure::Broken(sanitize(&error.to_string(), 512))
}

/// The wait before the next session. `chance` is random, from 0 to 1.
///
/// A crowd spreads itself over its window. In a long outage it sends about a hundred requests a
/// second in all, so a large one comes back more slowly then.
fn retry_gap(crowd: u32, failures: u32, outage: Duration, chance: f64) -> Duration {
    let window = return_window(crowd);
    if failures == 0 && outage < LONG_OUTAGE {
        return window.mul_f64(chance);
    }
    let longest = if outage < LONG_OUTAGE {
        (Duration::from_millis(500) * failures.min(5)).max(window)
    } else {
        (CROWD_PACE * crowd).clamp(Duration::from_secs(10), Duration::from_mins(1))
    };
    longest.mul_f64(0.5 + chance / 2.0)
}

/// The wait before a session's first heartbeat. `chance` is random, from 0 to 1.
///
/// A crowd returns to a new server within seconds. Without this it would repeat that rush at
/// every heartbeat, and hold up the reports that have something to say.
fn first_heartbeat(crowd: u32, chance: f64) -> Duration {
    HEARTBEAT.saturating_sub((CROWD_PACE * crowd).min(HEARTBEAT).mul_f64(chance))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_spreads_its_heartbeats_and_none_is_late() {
        let range = |crowd| [1.0, 0.0].map(|chance| first_heartbeat(crowd, chance).as_millis());
        assert_eq!(range(0), [65_000, 65_000]);
        assert_eq!(range(100), [63_800, 65_000]);
        assert_eq!(range(5_000), [5_000, 65_000]);
        assert_eq!(range(u32::MAX), [0, 65_000]);
    }

    #[test]
    fn a_crowd_spreads_itself_and_is_back_soon_after_a_failover() {
        let range = |crowd, failures, outage| {
            [0.0, 1.0].map(|chance| {
                retry_gap(crowd, failures, Duration::from_secs(outage), chance).as_millis()
            })
        };
        assert_eq!(range(3, 0, 0), [0, 500]);
        assert_eq!(range(3, 40, 60), [1_250, 2_500]);
        assert_eq!(range(3, 400, 600), [5_000, 10_000]);
        assert_eq!(range(5_000, 0, 0), [0, 8_000]);
        assert_eq!(range(5_000, 3, 20), [4_000, 8_000]);
        assert_eq!(range(5_000, 0, 120), [30_000, 60_000]);
        assert_eq!(range(u32::MAX, u32::MAX, 600), [30_000, 60_000]);
    }
}
