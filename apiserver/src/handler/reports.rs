//! Requests from instances that report their rows.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use chandler_crds::report::{CENTRAL, PER_NODE, ReportCall, WATCH_NAMESPACE};
use chandler_crds::{Served, StorageController};
use futures::StreamExt;
use futures::stream::BoxStream;
use hyper::body::Incoming;
use kube::core::Status;

use super::{Call, Handler};
use crate::auth::{Access, Caller};
use crate::request::{ResourcePath, Verb};
use crate::status::{ApiError, json_response};

/// The most watches of reporters. One namespace's accounts get a quarter, as of every limit.
pub(crate) const REPORTERS: usize = 80_000;

/// Answers a reporter with the lines of a reply, or with a refusal.
pub(crate) type ReportTaker =
    Box<dyn Fn(ReportCall) -> Result<BoxStream<'static, Bytes>, Box<Status>> + Send + Sync>;

pub(super) fn is_report(path: &ResourcePath) -> bool {
    path.resource == StorageController::PLURAL
        && path.namespace.as_deref() == path.legacy_watch.then_some(WATCH_NAMESPACE)
        && matches!(path.subresource.as_deref(), Some(CENTRAL | PER_NODE))
}

impl Handler {
    pub(super) async fn serve_report(
        &self,
        call: Call<'_>,
        path: &ResourcePath,
        verb: Verb,
        body: Incoming,
    ) -> Result<Response, ApiError> {
        // kube-apiserver has authorized what it proxies. A review from here would wait for a seat
        // behind the very reports that wait for it, and stall a mass return.
        if !matches!(call.caller, Caller::Proxied(_)) {
            let access = Access::Resource { verb, group: &self.group, path, selection: None };
            self.authorize(&call, access).await?;
        }
        let take = self.reports.as_ref().ok_or_else(ApiError::no_such_path)?;
        let (permit, upload) = match verb {
            Verb::Watch => (self.reporters.take(&call.origin.flow)?, None),
            // Under the watch prefix, kube-apiserver authorizes even a POST as a watch.
            Verb::Create if !path.legacy_watch => {
                (self.requests.take(&call.origin.flow)?, Some(self.uploads.read(body).await?))
            }
            _ => return Err(ApiError::method_not_allowed("a report takes only create and watch")),
        };
        let body = upload.as_ref().map(|(body, _reservation)| body);
        if let Some(leader) = self.leader_for(&call) {
            return match body {
                Some(body) => self.relay(call, &leader, body.clone(), permit).await,
                None => self.relay_watch(call, leader, permit).await,
            };
        }

        let mut report = ReportCall::default();
        report.driver = path.name.as_deref().unwrap_or_default();
        report.is_per_node = path.subresource.as_deref() == Some(PER_NODE);
        report.caller_node = call.origin.node.as_deref();
        report.query = call.request.uri.query().unwrap_or_default();
        report.body = body.map(|body| &**body);
        let lines = take(report).map_err(ApiError::from)?;
        // A few bytes a minute cannot pile up, so these replies do without a task that times them.
        let held = (permit, call.connection);
        let lines = lines.take_until(self.stop.clone().cancelled_owned()).map(move |line| {
            let _held = &held;
            Ok::<_, Infallible>(line)
        });
        Ok(json_response(Body::from_stream(lines)))
    }
}
