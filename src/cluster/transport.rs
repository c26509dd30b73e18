//! Picks the connection for each request, and has pings find the connections that have died.
//!
//! Leases share one connection and all other requests another, so that no burst delays a renewal.
//! Each watch has its own: hyper opens no second connection when the server's limit on streams is
//! reached, and watches that used them all up would hold up everything else for minutes.

use std::error::Error;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use tower::BoxError;

use super::RequestMetrics;
use super::connector::Connector;

/// A connection is pinged after `idle` without a frame, and closed after `timeout` more.
#[derive(Clone, Copy)]
struct Pings {
    idle: Duration,
    timeout: Duration,
}

const PINGS: Pings = Pings { idle: Duration::from_secs(5), timeout: Duration::from_secs(10) };
/// By default a Lease renewal has 5 s. A dead connection must be found in time to try a new one.
const LEASE_PINGS: Pings = Pings { idle: Duration::from_secs(1), timeout: Duration::from_secs(3) };
/// How long an unused connection stays in the pool. This is shorter than a request's timeout, so
/// that over HTTP/1.1 the retry of a request that timed out cannot pick another dead connection.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// How often a request is sent while the server turns it away unread.
const MAX_SENDS: u32 = 5;

pub(super) struct Transport {
    connector: Connector,
    leases: Client<Connector, Body>,
    others: Client<Connector, Body>,
    metrics: RequestMetrics,
}

impl Transport {
    pub fn new(connector: Connector, metrics: RequestMetrics) -> Self {
        let (leases, others) = (pool(&connector, LEASE_PINGS), pool(&connector, PINGS));
        Self { connector, leases, others, metrics }
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (head, body) = request.into_parts();
        for _ in 1..MAX_SENDS {
            let Some(copy) = body.try_clone() else { break };
            match self.send_once(Request::from_parts(head.clone(), copy)).await {
                Err(error) if was_not_processed(&*error) => {}
                result => return result,
            }
        }
        self.send_once(Request::from_parts(head, body)).await
    }

    async fn send_once(&self, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|parameter| parameter == "watch=true");
        let mut measurement = self.metrics.start(&request, is_watch);
        let response = if is_watch {
            pool(&self.connector, PINGS).request(request)
        } else if request.uri().path().contains("/apis/coordination.k8s.io/") {
            self.leases.request(request)
        } else {
            self.others.request(request)
        };
        let response = response.await?;
        measurement.answered(response.status());
        Ok(response)
    }
}

/// One HTTP/2 connection, or as many of HTTP/1.1 as there are requests.
fn pool(connector: &Connector, pings: Pings) -> Client<Connector, Body> {
    Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(MAX_IDLE)
        // Until the server has said how many it takes. It would refuse those over its limit.
        .http2_initial_max_send_streams(1)
        .http2_keep_alive_interval(pings.idle)
        .http2_keep_alive_timeout(pings.timeout)
        .http2_keep_alive_while_idle(true)
        .build(connector.clone())
}

/// Whether the server has not read the request. That happens to requests that are in flight when
/// it sends GOAWAY, as it does to spread its load and when it shuts down.
fn was_not_processed(error: &(dyn Error + 'static)) -> bool {
    let causes = || std::iter::successors(Some(error), |&error| error.source());
    let was_never_sent =
        causes().filter_map(|error| error.downcast_ref()).any(hyper::Error::is_canceled);
    was_never_sent
        || causes()
            .filter_map(|error| error.downcast_ref::<h2::Error>())
            .filter(|error| error.is_remote())
            .any(|error| match error.reason() {
                Some(h2::Reason::NO_ERROR) => error.is_go_away(),
                reason => reason == Some(h2::Reason::REFUSED_STREAM),
            })
}
