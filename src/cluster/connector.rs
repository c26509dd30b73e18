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
