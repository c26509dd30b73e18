//! Notices when kube-apiserver keeps failing a request that this replica cannot work without:
//! one for a Lease, or the list or watch of a required resource.
//!
//! It only looks at the replies to requests that are sent anyway. An outage of kube-apiserver
//! never counts, as it says nothing about this replica.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, StatusCode};
use kube::client::Body;
use tokio::time::Instant;

use super::Health;
use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::clients::cluster::Resource;

/// How long a refusal must last. A kube-apiserver that starts may refuse until it has its roles.
const REFUSED_FOR: Duration = Duration::from_secs(10);
/// How long a server error must last, and how often other requests must succeed in between.
const BROKEN_FOR: Duration = Duration::from_secs(60);
const BROKEN_TIMES: u32 = 10;
/// A failed request that is not sent again for this long is no longer needed.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A request that is repeated until it succeeds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Vital {
    verb: &'static str,
    /// The resource, and the object's name if the request has one.
    target: String,
}

/// An unbroken run of the same failed reply.
#[derive(Debug)]
struct FailedRun {
    status: StatusCode,
    first: Instant,
    last: Instant,
    /// How often it came again after some other request had succeeded.
    singled_out: u32,
}

#[derive(Debug, Default)]
pub(super) struct Failures {
    failing: BTreeMap<Vital, FailedRun>,
    last_success: Option<Instant>,
}

/// A client that sends through `client`, and tells `health` of the replies.
pub fn observed(client: kube::Client, health: &Arc<Health>, settings: &Settings) -> kube::Client {
    let watches_attachments = settings.runs(Part::Attacher) && settings.capabilities.publish;
    let (namespace, health) = (client.default_namespace().to_owned(), health.clone());
    let service = tower::service_fn(move |request: Request<Body>| {
        let (client, health) = (client.clone(), health.clone());
        async move {
            let vital = Vital::of(&request, watches_attachments);
            let response = client.send(request).await?;
            health.failures.lock().note(vital, response.status());
            Ok::<_, kube::Error>(response)
        }
    });
    kube::Client::new(service, namespace)
}

impl Vital {
    fn of<B>(request: &Request<B>, needs_attachments: bool) -> Option<Self> {
        const REQUIRED: [Resource; 5] = [
            Resource::CLAIMS,
            Resource::CLASSES,
            Resource::CSI_NODES,
            Resource::NODES,
            Resource::VOLUMES,
        ];
        let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
        let is_watch = query.split('&').any(|parameter| parameter == "watch=true");
        if let Some(rest) = path.strip_prefix("/apis/coordination.k8s.io/v1/namespaces/") {
            let verb = match *request.method() {
                // A Lease that cannot be watched is polled.
                Method::GET if is_watch => return None,
                Method::GET => "get",
                Method::POST => "create",
                _ => "update",
            };
            let (_namespace, target) = rest.split_once('/')?;
            return Some(Self { verb, target: target.to_owned() });
        }
        if request.method() != Method::GET {
            return None;
        }
        let plural = path.strip_prefix("/api/v1/");
        let plural = plural.or_else(|| path.strip_prefix("/apis/storage.k8s.io/v1/"))?;
        let is_required = REQUIRED.iter().any(|resource| resource.plural == plural)
            || needs_attachments && plural == Resource::ATTACHMENTS.plural;
        let verb = if is_watch { "watch" } else { "list" };
        is_required.then(|| Self { verb, target: plural.to_owned() })
    }

    /// Whether a reply is part of ordinary work: a Lease that is yet to be made or that another
    /// has written, a watch that has expired, or a request to slow down.
    fn expects(&self, status: StatusCode) -> bool {
        match status {
            StatusCode::NOT_FOUND => self.verb == "get",
            StatusCode::CONFLICT | StatusCode::GONE | StatusCode::TOO_MANY_REQUESTS => true,
            _ => status.is_success(),
        }
    }
}

impl Failures {
    fn note(&mut self, request: Option<Vital>, status: StatusCode) {
        let now = Instant::now();
        if status.is_success() {
            self.last_success = Some(now);
        }
        let Some(request) = request else { return };
        let earlier = self.failing.remove(&request);
        if request.expects(status) {
            return;
        }
        let mut failure = earlier
            .filter(|earlier| earlier.status == status && earlier.is_current())
            .unwrap_or(FailedRun { status, first: now, last: now, singled_out: 0 });
        failure.singled_out += u32::from(self.last_success > Some(failure.last));
        failure.last = now;
        self.failing.insert(request, failure);
    }

    pub fn check(&self) -> Result<(), String> {
        let describe = |(Vital { verb, target }, failure): (&Vital, &FailedRun)| {
            format!("cannot {verb} {target}: kube-apiserver answers {}", failure.status)
        };
        let lasting = self.failing.iter().filter(|(_, failure)| failure.is_lasting());
        let causes: Vec<_> = lasting.map(describe).collect();
        if causes.is_empty() { Ok(()) } else { Err(causes.join("; ")) }
    }
}

impl FailedRun {
    fn is_current(&self) -> bool {
        self.last.elapsed() < FORGET_AFTER
    }

    fn is_lasting(&self) -> bool {
        let length = self.last - self.first;
        let is_long = if self.status.is_client_error() {
            length >= REFUSED_FOR
        } else {
            length >= BROKEN_FOR && self.singled_out >= BROKEN_TIMES
        };
        is_long && self.is_current()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/ns/leases";
    const VOLUMES: &str = "/api/v1/persistentvolumes?watch=true";

    /// Repeats a GET each second, with another request in between that gets `others`.
    async fn repeat(failures: &mut Failures, uri: &str, status: u16, others: u16, times: u32) {
        let request = Request::get(uri).body(()).unwrap();
        for _ in 0..times {
            advance(Duration::from_secs(1)).await;
            failures.note(None, others.try_into().unwrap());
            failures.note(Vital::of(&request, false), status.try_into().unwrap());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_lasting_failure_of_a_vital_request_counts_and_an_outage_never_does() {
        let (lease, lease_watch) = (format!("{LEASES}/lock"), format!("{LEASES}?&watch=true"));
        let cases = [
            (VOLUMES, 403, 200, 5, true),
            (VOLUMES, 403, 200, 15, false),
            (VOLUMES, 401, 401, 15, false),
            (VOLUMES, 429, 200, 600, true),
            (VOLUMES, 500, 200, 30, true),
            (VOLUMES, 500, 200, 90, false),
            (VOLUMES, 500, 500, 600, true),
            (&lease, 403, 200, 15, false),
            (&lease, 404, 200, 600, true),
            (&lease_watch, 403, 200, 600, true),
            ("/api/v1/pods?watch=true", 403, 200, 600, true),
            ("/apis/storage.k8s.io/v1/volumeattachments", 403, 200, 600, true),
        ];
        for (uri, status, others, times, is_ready) in cases {
            let mut failures = Failures::default();
            repeat(&mut failures, uri, status, others, times).await;
            assert_eq!(failures.check().is_ok(), is_ready, "{uri} {status} {others} {times}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_ends_with_a_success_or_when_the_request_is_no_longer_sent() {
        let mut failures = Failures::default();
        repeat(&mut failures, VOLUMES, 403, 200, 15).await;
        repeat(&mut failures, VOLUMES, 200, 200, 1).await;
        assert_eq!(failures.check(), Ok(()));
        repeat(&mut failures, VOLUMES, 403, 200, 15).await;
        advance(FORGET_AFTER).await;
        assert_eq!(failures.check(), Ok(()));
    }
}
