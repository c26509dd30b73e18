//! Opens connections to kube-apiserver: TCP, then any proxy's tunnel, then TLS.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderValue, Uri};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::client::ConfigExt;
use percent_encoding::percent_decode_str;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, kx_group};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

/// For the name lookup, the tunnel and the handshakes together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The gap between TCP's probes of an idle connection. Over HTTP/1.1 they stand in for pings,
/// though they reach only as far as the first proxy.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 2;

/// A connection to the server or through its proxy, which may have TLS of its own.
type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Offers HTTP/2 and HTTP/1.1 over TLS, and speaks HTTP/1.1 to a plain `http://` server.
#[derive(Clone)]
pub(super) struct Connector(HttpsConnector<BoxCloneSyncService<Uri, Socket, BoxError>>);

impl Connector {
    pub fn new(config: &Config) -> Result<Self> {
        prefer_x25519();
        let mut tls = config.rustls_client_config()?;
        let name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
            Some(name) => {
                let name = name.clone().try_into().map_err(|_| anyhow!("bad tls-server-name"))?;
                Arc::new(FixedServerNameResolver::new(name))
            }
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let route = match &config.proxy_url {
            // As in client-go, an https:// proxy is verified with the cluster's settings.
            Some(proxy) => {
                let to_proxy = HttpsConnector::new(tcp(), tls.clone(), false, name.clone());
                BoxCloneSyncService::new(tunnel(proxy, to_proxy)?.map_err(BoxError::from))
            }
            None => {
                BoxCloneSyncService::new(tcp().map_response(Socket::Http).map_err(BoxError::from))
            }
        };
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(HttpsConnector::new(route, tls, false, name)))
    }
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<Socket>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let connecting = timeout(CONNECT_TIMEOUT, self.0.call(server));
        async { connecting.await.map_err(io::Error::from)? }.boxed()
    }
}

/// Has every client of this process offer X25519 first, unless another TLS client was built before.
///
/// Each watch has a handshake of its own. rustls would offer P-384 first, which costs both sides
/// many times as much. kube takes this order from the process's default.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but it is what kube links")]
pub fn prefer_x25519() {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    // This fails only if there is a default already.
    CryptoProvider { kx_groups, ..ring::default_provider() }.install_default().ok();
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PROBE_INTERVAL));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    // No probe is sent while data waits to be acknowledged.
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(PROBE_INTERVAL * (PROBES + 1)));
    tcp
}

fn tunnel<C>(proxy: &Uri, connector: C) -> Result<Tunnel<C>> {
    // The URL may hold a password, so the error does not quote it.
    ensure!(
        matches!(proxy.scheme_str(), Some("http" | "https")),
        "the proxy's URL must start with http:// or https://"
    );
    let tunnel = Tunnel::new(proxy.clone(), connector);
    let Some((user, _)) = proxy.authority().and_then(|part| part.as_str().rsplit_once('@')) else {
        return Ok(tunnel);
    };
    let user: Vec<u8> = percent_decode_str(user).collect();
    Ok(tunnel.with_auth(HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(user)))?))
}

#[cfg(test)]
mod tests {
    use rustls::NamedGroup;

    use super::*;

    #[test]
    fn a_handshake_offers_x25519_first_and_can_fall_back() {
        let mut config = Config::new(Uri::from_static("https://127.0.0.1"));
        config.root_cert = Some(Vec::new());
        Connector::new(&config).unwrap();
        let tls = config.rustls_client_config().unwrap();
        assert_eq!(
            Vec::from_iter(tls.crypto_provider().kx_groups.iter().map(|group| group.name())),
            [NamedGroup::X25519, NamedGroup::secp256r1, NamedGroup::secp384r1]
        );
    }
}
