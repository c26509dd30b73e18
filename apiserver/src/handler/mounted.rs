//! Requests for the routes that the server's owner has mounted.

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::Request;
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use tower::ServiceExt;

use super::{Call, Handler};
use crate::metrics::Limit;
use crate::status::ApiError;

/// A router, and the paths that it answers.
pub(crate) struct Mount {
    pub prefix: &'static str,
    pub router: Router,
    /// Whether a standby sends its requests to the leader.
    pub forwarded: bool,
}

impl Mount {
    pub fn covers(&self, path: &str) -> bool {
        path.strip_prefix(self.prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl Handler {
    pub(super) async fn serve_mounted(
        &self,
        call: Call<'_>,
        mount: &Mount,
        body: Incoming,
    ) -> Result<Response, ApiError> {
        self.authorize_path(&call).await?;
        let place = self.requests.take()?;
        let body = self.read_body(body).await?;
        if mount.forwarded
            && let Some(leader) = self.leader_for(&call)
        {
            return self.relay(call, &leader, body, place).await;
        }
        let request = Request::from_parts(call.request.clone(), Body::from(body));
        let Ok(response) = mount.router.clone().oneshot(request).await;
        Ok(response)
    }

    async fn read_body(&self, body: Incoming) -> Result<Bytes, ApiError> {
        let limit = self.limits.body_bytes;
        if body.size_hint().lower() <= limit as u64 {
            match Limited::new(body, limit).collect().await {
                Ok(whole) => return Ok(whole.to_bytes()),
                Err(error) if error.is::<LengthLimitError>() => {}
                Err(error) => {
                    return Err(ApiError::bad_request(format!("unreadable body: {error}")));
                }
            }
        }
        self.metrics.rejections(Limit::Body).inc();
        Err(ApiError::body_too_large(limit))
    }
}
