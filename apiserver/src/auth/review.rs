//! Sends TokenReviews and SubjectAccessReviews to kube-apiserver, and caches the answers briefly.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use kube::api::PostParams;
use kube::{Api, Resource};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::error_reporter::{ErrorReporter, describe};
use crate::limiter::{FairLimiter, Flow};
use crate::status::ApiError;
use crate::tls::sha256_hex;

/// How long a revoked right or token can go on working; the same as in kube-apiserver.
const ANSWER_TTL: Duration = Duration::from_secs(10);
const MAX_ANSWERS: usize = 8192;
const REVIEW_TIME: Duration = Duration::from_secs(10);
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_millis(750), Duration::from_secs(2)];
/// Each review in flight takes a connection to kube-apiserver.
const MAX_IN_FLIGHT: usize = 16;
/// Anyone can send a token, so the reviews that wait for their turn are bounded too.
const MAX_PENDING: usize = 512;

type CachedAnswer<V> = (Instant, Arc<OnceCell<V>>);

/// Sends reviews of kind `K`, and caches the verdict `V` that is drawn from each.
pub(super) struct Reviewer<K, V> {
    api: Api<K>,
    /// Keyed by a hash of the review, so that no token is kept in memory.
    answers: Mutex<HashMap<String, CachedAnswer<V>>>,
    pending: FairLimiter,
    in_flight: Semaphore,
    errors: ErrorReporter,
}

impl<K, V> Reviewer<K, V>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    V: Clone,
{
    pub fn new(client: kube::Client) -> Self {
        Self {
            api: Api::all(client),
            answers: Mutex::default(),
            pending: FairLimiter::unmetered("requests wait to be checked", MAX_PENDING),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            errors: ErrorReporter::default(),
        }
    }

    /// Identical concurrent calls share one review. A failure is not cached.
    pub async fn ask(&self, flow: &Flow, question: &K, verdict: fn(K) -> V) -> Result<V, ApiError> {
        let key = serde_json::to_vec(question).map_err(|e| ApiError::internal(&e.to_string()))?;
        let slot = self.slot(sha256_hex(&key));
        if let Some(answer) = slot.get() {
            return Ok(answer.clone());
        }
        let _pending = self.pending.take(flow)?;
        let answer = slot.get_or_try_init(async || self.send(question).await.map(verdict));
        let fault = match timeout(REVIEW_TIME, answer).await {
            Ok(Ok(answer)) => return Ok(answer.clone()),
            Ok(Err(error)) => describe("create", &Self::resource(), &error),
            Err(_) => format!("kube-apiserver does not answer {}", Self::resource()),
        };
        self.errors.report(&fault);
        Err(ApiError::internal(&fault))
    }

    pub fn age_out(&self) {
        let mut answers = self.answers.lock();
        answers.retain(|_, (asked, _)| asked.elapsed() < ANSWER_TTL);
        answers.shrink_to_fit();
    }

    fn slot(&self, key: String) -> Arc<OnceCell<V>> {
        let mut answers = self.answers.lock();
        if let Some((asked, slot)) = answers.get(&key)
            && asked.elapsed() < ANSWER_TTL
        {
            return slot.clone();
        }
        let slot = Arc::<OnceCell<V>>::default();
        if answers.len() < MAX_ANSWERS {
            answers.insert(key, (Instant::now(), slot.clone()));
        }
        slot
    }

    async fn send(&self, question: &K) -> Result<K, kube::Error> {
        let _turn = self.in_flight.acquire().await;
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let outcome = self.api.create(&PostParams::default(), question).await;
            match (&outcome, delays.next()) {
                (Ok(_), _) => self.errors.clear(),
                (Err(kube::Error::Api(status)), _) if status.code < 429 => {}
                (Err(_), None) => {}
                (Err(_), Some(delay)) => {
                    sleep(delay).await;
                    continue;
                }
            }
            return outcome;
        }
    }

    fn resource() -> String {
        format!("{}.{}", K::plural(&()), K::group(&()))
    }
}
