//! Requests for the routes that the server's owner has mounted.

use std::io;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use http::Request;
use http_body::Body as _;
use hyper::body::Incoming;
use tower::ServiceExt;

use super::{Call, Handler};
use crate::status::ApiError;
use crate::upload::Reservation;

/// A longer reply is streamed in chunks of this size.
const CHUNK_BYTES: usize = 64 << 10;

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
        let permit = self.requests.take(&call.origin.flow)?;
        let (body, reservation) = self.uploads.read(body).await?;
        if mount.forwarded
            && let Some(leader) = self.leader_for(&call)
        {
            return self.relay(call, &leader, body, permit).await;
        }
        let request = Request::from_parts(call.request.clone(), Body::from(body));
        let Ok(response) = mount.router.clone().oneshot(request).await;
        if response.body().size_hint().lower() <= CHUNK_BYTES as u64 {
            return Ok(response);
        }
        let delivery = self.delivery(call, permit, self.limits.request_time);
        Ok(response.map(|reply| delivery.stream(chunks(reply, reservation))))
    }
}

/// A reply can be as large as its request, so it keeps the request's memory reservation. The chunks
/// are copies: a slice in the HTTP layer's buffer would keep the whole reply in memory after its
/// client is disconnected.
fn chunks(reply: Body, reservation: Reservation) -> impl Stream<Item = io::Result<Bytes>> {
    let split = move |whole: Bytes| {
        let _held = &reservation;
        stream::iter((0..whole.len()).step_by(CHUNK_BYTES).map(move |start| {
            let end = whole.len().min(start + CHUNK_BYTES);
            Ok(Bytes::copy_from_slice(&whole[start..end]))
        }))
    };
    reply.into_data_stream().map_err(io::Error::other).map_ok(split).try_flatten()
}
