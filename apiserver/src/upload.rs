//! Reads request bodies, within one budget of memory for all of them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::limits::Limits;
use crate::metrics::{Limit, Metrics};
use crate::status::ApiError;

/// The budget, in bodies of the largest size: one for each of the API's threads.
const LARGEST_BODIES: usize = 2;
/// A body up to this size needs no reservation, so it never waits behind large or slow ones. The
/// limit on requests in flight bounds their total. The names of 5,000 nodes fit in one.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// Shorter than a standby waits for the leader's reply.
const WAIT_TIME: Duration = Duration::from_secs(4);

/// The memory for request bodies.
pub(crate) struct Uploads {
    max_bytes: usize,
    send_time: Duration,
    /// One permit for each KiB.
    budget: Arc<Semaphore>,
    too_large: Counter,
    over_budget: Counter,
}

/// A body's part of the budget, given back when dropped.
pub(crate) struct Reservation {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Uploads {
    pub fn new(limits: &Limits, metrics: &Metrics) -> Self {
        let permits = (kibibytes(limits.body_bytes) as usize).saturating_mul(LARGEST_BODIES);
        Self {
            max_bytes: limits.body_bytes,
            send_time: limits.stall_time,
            budget: Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS))),
            too_large: metrics.rejections(Limit::Body),
            over_budget: metrics.rejections(Limit::BodyMemory),
        }
    }

    /// Reserves memory for the whole body first, so that half-read bodies cannot deadlock.
    pub async fn read(&self, body: Incoming) -> Result<(Bytes, Reservation), ApiError> {
        let stated = body.size_hint().exact().map(|size| size.try_into().unwrap_or(usize::MAX));
        let size = stated.unwrap_or(self.max_bytes);
        if size > self.max_bytes {
            return Err(self.refuse_size());
        }
        let reservation = self.reserve(size).await?;
        match timeout(self.send_time, self.collect(body, stated.unwrap_or(0))).await {
            Ok(whole) => Ok((whole?, reservation)),
            Err(_) => Err(ApiError::timeout("the request's body came too slowly")),
        }
    }

    async fn reserve(&self, size: usize) -> Result<Reservation, ApiError> {
        if size <= SMALL_BODY_BYTES {
            return Ok(Reservation { _permit: None });
        }
        let turn = self.budget.clone().acquire_many_owned(kibibytes(size));
        let Ok(Ok(permit)) = timeout(WAIT_TIME, turn).await else {
            self.over_budget.inc();
            return Err(ApiError::too_many_requests("too many large requests are under way"));
        };
        Ok(Reservation { _permit: Some(permit) })
    }

    async fn collect(&self, mut body: Incoming, expected: usize) -> Result<Bytes, ApiError> {
        let unreadable = |error| ApiError::bad_request(format!("unreadable body: {error}"));
        let mut whole = Vec::with_capacity(expected);
        while let Some(frame) = body.frame().await {
            let Ok(chunk) = frame.map_err(unreadable)?.into_data() else { continue };
            if whole.len() + chunk.len() > self.max_bytes {
                return Err(self.refuse_size());
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.into())
    }

    fn refuse_size(&self) -> ApiError {
        self.too_large.inc();
        ApiError::body_too_large(self.max_bytes)
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1024).try_into().unwrap_or(u32::MAX)
}
