//! Takes a request through routing, authentication, authorization and the limits.

mod mounted;
mod reports;
mod resource;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use http::request::Parts;
use http::{Method, Request};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::mounted::Mount;
pub(crate) use self::reports::{REPORTERS, ReportTaker};
use crate::auth::{Access, Authenticator, Authorizer, Caller};
use crate::body::Delivery;
use crate::connection::ConnectionInfo;
use crate::documents::Documents;
use crate::forward::{Forwarder, Origin};
use crate::health::{self, Check, Checks, Probe};
use crate::limiter::{FairLimiter, Permit};
use crate::limits::Limits;
use crate::metrics::{Metrics, RequestLabels};
use crate::request::{Handshake, Query, ResourcePath, Verb};
use crate::status::ApiError;
use crate::store::UntypedStore;
use crate::tls::Keyring;
use crate::upload::Uploads;

/// Everything that requests share.
pub(crate) struct Handler {
    pub group: String,
    pub api_version: String,
    pub limits: Limits,
    pub metrics: Metrics,
    pub stores: Vec<Arc<UntypedStore>>,
    pub mounts: Vec<Mount>,
    pub reports: Option<ReportTaker>,
    pub documents: Documents,
    pub authenticator: Authenticator,
    pub authorizer: Authorizer,
    pub forwarder: Forwarder,
    pub keyring: Arc<Keyring>,
    pub requests: FairLimiter,
    pub watchers: FairLimiter,
    pub reporters: FairLimiter,
    pub uploads: Uploads,
    pub liveness: Checks,
    pub readiness: Checks,
    /// Cancelled when shutdown begins: we turn unready, and go on serving.
    pub draining: CancellationToken,
    /// Cancelled a moment later: watches and connections end.
    pub stop: CancellationToken,
    /// The watches that have taken their connection over.
    pub websockets: TaskTracker,
}

enum Route<'a> {
    Health(Probe, Option<&'a str>),
    Document,
    Resource(ResourcePath, Verb, Query),
    Mounted(&'a Mount),
    Unknown,
}

/// A request whose sender is known.
struct Call<'a> {
    request: &'a Parts,
    caller: Caller,
    origin: Origin,
    connection: Arc<ConnectionInfo>,
}

impl Handler {
    pub async fn handle(
        &self,
        request: Request<Incoming>,
        connection: Arc<ConnectionInfo>,
    ) -> Response {
        let started = Instant::now();
        let (request, body) = request.into_parts();
        let route = self.route(&request);
        let labels = self.labels(&route, &request.method);
        let is_watch = matches!(route, Route::Resource(_, Verb::Watch, _));
        let outcome =
            timeout(self.limits.request_time, self.dispatch(route, &request, body, connection));
        let response = match outcome.await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) if is_watch => error.for_watch().into_response(),
            Ok(Err(error)) => error.into_response(),
            Err(_) => ApiError::timeout("the request took too long").into_response(),
        };
        let code = response.status().as_u16();
        self.metrics.answered(labels, code, started.elapsed());
        tracing::trace!(method = %request.method, path = request.uri.path(), code, "API request");
        response
    }

    fn route<'a>(&'a self, request: &'a Parts) -> Route<'a> {
        let path = request.uri.path();
        if let Some(resource) = ResourcePath::parse(&self.api_version, path) {
            let query = Query::parse(request.uri.query().unwrap_or_default());
            let verb = resource.verb(&request.method, &query);
            Route::Resource(resource, verb, query)
        } else if self.documents.has(path) {
            Route::Document
        } else if let Some((probe, check)) = Probe::parse(path) {
            Route::Health(probe, check)
        } else {
            self.mounts
                .iter()
                .find(|mount| mount.covers(path))
                .map_or(Route::Unknown, Route::Mounted)
        }
    }

    fn labels(&self, route: &Route, method: &Method) -> RequestLabels {
        let verb = match (route, method) {
            (Route::Resource(_, verb, _), _) => verb.as_str(),
            (_, &Method::GET | &Method::HEAD) => "get",
            (_, &Method::POST) => "post",
            _ => "other",
        };
        let resource = match route {
            Route::Resource(path, ..) if reports::is_report(path) => "reports",
            Route::Resource(path, ..) => self.store(path).map_or("other", |s| s.kind.plural),
            Route::Health(..) => "health",
            Route::Document => "discovery",
            Route::Mounted(mount) => mount.prefix,
            Route::Unknown => "other",
        };
        RequestLabels { verb, resource }
    }

    async fn dispatch(
        &self,
        route: Route<'_>,
        request: &Parts,
        body: Incoming,
        connection: Arc<ConnectionInfo>,
    ) -> Result<Response, ApiError> {
        if let Route::Health(probe, None) = route {
            return Ok(health::summary(
                &self.checks(probe),
                request.uri.query().unwrap_or_default(),
            ));
        }
        let caller = match connection.is_replica {
            true => Caller::Replica,
            false => {
                self.authenticator
                    .identify(&connection.peer, &connection.chain, &request.headers)
                    .await?
            }
        };
        let origin = match caller.user() {
            Some(user) => Origin { flow: user.flow(), node: user.node().map(str::to_owned) },
            None => Origin::forwarded(&request.headers),
        };
        let call = Call { request, caller, origin, connection };
        match route {
            Route::Resource(path, verb, _) if reports::is_report(&path) => {
                self.serve_report(call, &path, verb, body).await
            }
            Route::Resource(path, verb, query) => {
                let response = self.serve_resource(call, &path, verb, &query).await?;
                match (verb, Handshake::of(&request.headers)) {
                    (Verb::Watch, Some(handshake)) => {
                        self.upgrade(request, handshake, response).await
                    }
                    _ => Ok(response),
                }
            }
            Route::Mounted(mount) => self.serve_mounted(call, mount, body).await,
            Route::Document => {
                // Skip the review, so that discovery never waits for kube-apiserver. The default
                // `system:discovery` role admits every authenticated user anyway.
                if !call.caller.user().is_some_and(|user| user.is_authenticated()) {
                    self.authorize_path(&call).await?;
                }
                self.documents.respond(request)
            }
            Route::Health(probe, Some(check)) => {
                self.authorize_path(&call).await?;
                health::single(self.checks(probe), check)
            }
            Route::Health(_, None) | Route::Unknown => {
                self.authorize_path(&call).await?;
                Err(ApiError::no_such_path())
            }
        }
    }

    fn checks(&self, probe: Probe) -> Vec<Check> {
        let mut checks = vec![("ping", Ok(()))];
        if probe == Probe::Live {
            checks.extend((self.liveness)());
            return checks;
        }
        let serving =
            if self.draining.is_cancelled() { Err("shutting down".into()) } else { Ok(()) };
        checks.extend([("authentication", self.authenticator.readiness()), ("serving", serving)]);
        checks.extend((self.readiness)());
        checks
    }

    async fn authorize(&self, call: &Call<'_>, access: Access<'_>) -> Result<(), ApiError> {
        match call.caller.user() {
            Some(user) => self.authorizer.authorize(user, access).await,
            None => Ok(()),
        }
    }

    async fn authorize_path(&self, call: &Call<'_>) -> Result<(), ApiError> {
        let (method, path) = (&call.request.method, call.request.uri.path());
        self.authorize(call, Access::Path { method, path }).await
    }

    /// The leader to forward a call to. A call is forwarded only once, which prevents loops.
    fn leader_for(&self, call: &Call<'_>) -> Option<String> {
        if call.connection.is_replica {
            return None;
        }
        let leader = self.forwarder.leader()?;
        self.metrics.forwarded.inc();
        Some(leader)
    }

    fn delivery(
        &self,
        call: Call<'_>,
        permit: Permit,
        total_time: Duration,
    ) -> Delivery<impl Send + use<>> {
        // A stalled reply closes its connection, unless other users share that connection.
        let on_stall = match call.caller {
            Caller::Direct(_) => call.connection.abort.clone(),
            Caller::Proxied(_) | Caller::Replica => CancellationToken::new(),
        };
        let stall_time = self.limits.stall_time;
        Delivery { stall_time, total_time, on_stall, guard: (permit, call.connection) }
    }
}
