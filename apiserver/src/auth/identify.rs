//! Authentication: the front proxy's headers, then a client certificate, then a bearer token.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::{HeaderMap, header};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::runtime::watcher::{self, watch_object};
use parking_lot::{Mutex, RwLock};
use rustls::pki_types::{CertificateDer, UnixTime};
use tokio::time::{Instant, sleep};

use super::User;
use super::review::Reviewer;
use super::trust::{Proof, Trust};
use crate::error_reporter::{ErrorReporter, describe};
use crate::limiter::Flow;
use crate::request::Handshake;
use crate::status::ApiError;

const CONFIG_MAP: &str = "extension-apiserver-authentication";
const CONFIG_MAP_PATH: &str = "configmaps kube-system/extension-apiserver-authentication";
/// How long a connection's verified certificate is trusted before it is checked for expiry again.
const PROOF_TTL: Duration = Duration::from_secs(10);
const WATCH_RETRY: Duration = Duration::from_secs(2);

/// The certificates that a connection's client presented, and the result of their last check.
pub(crate) struct ClientChain {
    certificates: Vec<CertificateDer<'static>>,
    examined: Mutex<Option<(Arc<Trust>, Instant, Proof)>>,
}

impl ClientChain {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        Self { certificates, examined: Mutex::default() }
    }

    /// Verifies the chain again when the CAs have changed, so that this reaches open connections
    /// too.
    fn proof(&self, trust: &Arc<Trust>) -> Proof {
        let mut examined = self.examined.lock();
        examined.take_if(|(by, at, _)| !Arc::ptr_eq(by, trust) || at.elapsed() >= PROOF_TTL);
        let (.., proof) = examined.get_or_insert_with(|| {
            (trust.clone(), Instant::now(), trust.examine(&self.certificates, UnixTime::now()))
        });
        proof.clone()
    }
}

/// Who sent a request.
pub(crate) enum Caller {
    /// A user, through kube-apiserver.
    Proxied(User),
    /// A user, on a connection of their own.
    Direct(User),
    /// Another replica, which has checked its own caller.
    Replica,
}

impl Caller {
    pub fn user(&self) -> Option<&User> {
        match self {
            Self::Proxied(user) | Self::Direct(user) => Some(user),
            Self::Replica => None,
        }
    }
}

pub(crate) struct Authenticator {
    client: kube::Client,
    trust: RwLock<Option<Arc<Trust>>>,
    tokens: Reviewer<TokenReview, Option<User>>,
    errors: ErrorReporter,
}

impl Authenticator {
    pub fn new(client: kube::Client) -> Self {
        let tokens = Reviewer::new(client.clone());
        Self { client, trust: RwLock::default(), tokens, errors: ErrorReporter::default() }
    }

    pub async fn identify(
        &self,
        peer: &Flow,
        chain: &ClientChain,
        headers: &HeaderMap,
    ) -> Result<Caller, ApiError> {
        let trust = self.trust.read().clone();
        let trust =
            trust.ok_or_else(|| ApiError::unavailable("the cluster's CAs are not loaded yet"))?;
        // kube-apiserver resolves these itself. To ignore them would answer as the wrong user.
        if headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
            return Err(ApiError::forbidden("impersonation works only through kube-apiserver"));
        }
        let proof = chain.proof(&trust);
        if proof.is_proxy
            && let Some(user) = trust.proxied_user(headers)
        {
            return Ok(Caller::Proxied(user.authenticated()));
        }
        let handshake = Handshake::of(headers);
        if let Some(user) = &proof.user
            && !handshake.as_ref().is_some_and(Handshake::is_cross_origin)
        {
            return Ok(Caller::Direct(user.clone().authenticated()));
        }
        let token = match (bearer_token(headers), handshake) {
            (Some(token), _) => Some(token.to_owned()),
            (None, Some(handshake)) => handshake.token()?,
            (None, None) => None,
        };
        let user = match token {
            Some(token) => self.review_token(peer, &token).await?,
            None if proof.user.is_some() => {
                return Err(ApiError::forbidden(
                    "a WebSocket from another origin needs a token, not a client certificate",
                ));
            }
            None => chain.certificates.is_empty().then(User::anonymous),
        };
        user.map(|user| Caller::Direct(user.authenticated())).ok_or_else(ApiError::unauthorized)
    }

    async fn review_token(&self, peer: &Flow, token: &str) -> Result<Option<User>, ApiError> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
        self.tokens.ask(peer, &TokenReview { spec, ..Default::default() }, reviewed_user).await
    }

    /// Watches the ConfigMap for ever. While it is missing or invalid, the last valid one stays in
    /// use.
    pub async fn follow_cluster(&self) {
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), "kube-system");
        let mut versions = pin!(watch_object(api, CONFIG_MAP));
        while let Some(version) = versions.next().await {
            match version {
                Ok(Some(config_map)) => self.load(config_map),
                Ok(None) => self.errors.report(&format!("waiting for {CONFIG_MAP_PATH}")),
                Err(error) => {
                    match error {
                        watcher::Error::InitialListFailed(error) => self.report("list", &error),
                        watcher::Error::WatchStartFailed(error) => self.report("watch", &error),
                        other => {
                            tracing::debug!(error = %other, "watch of {CONFIG_MAP_PATH} ended")
                        }
                    }
                    sleep(WATCH_RETRY).await;
                }
            }
        }
    }

    /// Whether callers can be identified.
    pub fn readiness(&self) -> Result<(), String> {
        match *self.trust.read() {
            Some(_) => Ok(()),
            None => {
                Err(self.errors.current().unwrap_or_else(|| format!("reading {CONFIG_MAP_PATH}")))
            }
        }
    }

    pub fn age_out(&self) {
        self.tokens.age_out();
    }

    fn load(&self, config_map: ConfigMap) {
        match Trust::parse(&config_map.data.unwrap_or_default()) {
            Ok(trust) => {
                if trust.knows_a_proxy() {
                    self.errors.clear();
                } else {
                    self.errors.report(
                        "kube-apiserver has no --requestheader-client-ca-file, so it cannot proxy to us",
                    );
                }
                *self.trust.write() = Some(Arc::new(trust));
            }
            Err(fault) => self.errors.report(&format!("ignoring {CONFIG_MAP_PATH}: {fault}")),
        }
    }

    fn report(&self, verb: &str, error: &kube::Error) {
        self.errors.report(&describe(verb, CONFIG_MAP_PATH, error));
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let mut words = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_ascii_whitespace();
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and_then(|_| words.next())
}

fn reviewed_user(review: TokenReview) -> Option<User> {
    let user = review.status.filter(|status| status.authenticated == Some(true))?.user?;
    Some(User {
        name: user.username?,
        uid: user.uid,
        groups: user.groups.unwrap_or_default(),
        extra: user.extra.unwrap_or_default(),
    })
}
