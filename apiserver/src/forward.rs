//! Forwards a standby's requests to the leader.
//!
//! The leader's address comes from a Lease, which proves nothing. So both sides prove that they
//! hold the serving key, and a forwarded request carries no credential of its caller. It does name
//! the caller's flow, or one user could use up the leader's limits through the standbys.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, future};
use http::request::Parts;
use http::{HeaderMap, Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use crate::error_reporter::ErrorReporter;
use crate::limiter::Flow;
use crate::status::ApiError;
use crate::tls::{Keyring, TlsIdentity, peer_config};

/// How long the leader may take to begin its reply. It answers from memory.
const REPLY_TIME: Duration = Duration::from_secs(5);
const PING_PERIOD: Duration = Duration::from_secs(5);
/// The HTTP/2 window of one stream. It bounds what we buffer for a client that does not read.
const STREAM_WINDOW: u32 = 64 << 10;
/// More than all streams together can use, so that unread ones cannot block the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// Names the caller's flow. It is trusted only from another replica.
const TENANT_HEADER: &str = "x-chandler-tenant";
/// Names the node that the caller's credential names. It too is trusted only from another replica.
const NODE_HEADER: &str = "x-chandler-node";

/// What the leader learns of a forwarded request's caller.
#[derive(Debug, PartialEq)]
pub(crate) struct Origin {
    pub flow: Flow,
    pub node: Option<String>,
}

impl Origin {
    /// As a standby has passed it on.
    pub fn forwarded(headers: &HeaderMap) -> Self {
        let text = |name| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into_owned());
        Self {
            flow: text(TENANT_HEADER).map_or(Flow::Exempt, Flow::Tenant),
            node: text(NODE_HEADER),
        }
    }
}

type Sender = SendRequest<Full<Bytes>>;

pub(crate) struct Forwarder {
    leader: watch::Receiver<Option<String>>,
    keyring: Arc<Keyring>,
    /// The one connection, and the address that it goes to.
    connection: Mutex<Option<(String, Sender)>>,
    errors: ErrorReporter,
}

impl Forwarder {
    pub fn new(leader: watch::Receiver<Option<String>>, keyring: Arc<Keyring>) -> Self {
        Self { leader, keyring, connection: Mutex::default(), errors: ErrorReporter::default() }
    }

    /// The address of the other replica that leads.
    pub fn leader(&self) -> Option<String> {
        self.leader.borrow().clone()
    }

    pub async fn send(
        &self,
        address: &str,
        request: &Parts,
        origin: &Origin,
        body: Bytes,
    ) -> Result<Response<Incoming>, ApiError> {
        let exchange = async {
            let request = outgoing(request, origin, body).map_err(io::Error::other)?;
            self.sender(address).await?.send_request(request).await.map_err(io::Error::other)
        };
        let outcome = tokio::select! {
            outcome = timeout(REPLY_TIME, exchange) => outcome,
            () = self.leader_changed(address.to_owned()) => {
                return Err(ApiError::unavailable("the leading replica is changing"));
            }
        };
        match outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(response) => {
                self.errors.clear();
                Ok(response)
            }
            Err(error) => {
                self.errors.report(&format!("cannot reach the leader at {address}: {error}"));
                Err(ApiError::unavailable("the leading replica does not answer"))
            }
        }
    }

    /// The events of a forwarded watch. It ends cleanly, and between two events, when the leader
    /// changes or fails, or on `stop`.
    pub fn events(
        &self,
        address: String,
        body: Incoming,
        stop: CancellationToken,
    ) -> impl Stream<Item = Bytes> + use<> {
        let leader_changed = self.leader_changed(address);
        let end = async move { stop.run_until_cancelled(leader_changed).await };
        let chunks = chunks(body).take_until(end).scan((), |(), chunk| future::ready(chunk.ok()));
        let mut partial = BytesMut::new();
        chunks.filter_map(move |chunk| future::ready(whole_lines(&mut partial, chunk)))
    }

    /// Ends when `address` no longer leads.
    fn leader_changed(&self, address: String) -> impl Future<Output = ()> + use<> {
        let mut leader = self.leader.clone();
        async move {
            // An error means that the election has stopped, which ends the wait too.
            let _ = leader.wait_for(|leader| leader.as_ref() != Some(&address)).await;
        }
    }

    async fn sender(&self, address: &str) -> io::Result<Sender> {
        let mut connection = self.connection.lock().await;
        if let Some((to, sender)) = &*connection
            && to == address
            && !sender.is_closed()
        {
            return Ok(sender.clone());
        }
        // During a certificate renewal, the leader may still have only our previous certificate.
        let mut outcome = Err(io::Error::other("we have no certificate yet"));
        for identity in self.keyring.identities() {
            outcome = connect(address, &identity).await;
            if outcome.is_ok() {
                break;
            }
        }
        *connection = outcome.as_ref().ok().map(|sender| (address.to_owned(), sender.clone()));
        outcome
    }
}

pub(crate) fn chunks(body: Incoming) -> impl Stream<Item = io::Result<Bytes>> {
    body.into_data_stream().map_err(io::Error::other)
}

async fn connect(address: &str, identity: &TlsIdentity) -> io::Result<Sender> {
    let connector = TlsConnector::from(Arc::new(peer_config(identity).map_err(io::Error::other)?));
    let name = ServerName::try_from(identity.peer_name.clone()).map_err(io::Error::other)?;
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let stream = connector.connect(name, socket).await.map_err(|error| {
        io::Error::other(format!("it does not prove that it has our serving certificate: {error}"))
    })?;
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(PING_PERIOD)
        .keep_alive_timeout(REPLY_TIME)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

/// The request with only the headers that shape its reply, and its origin.
fn outgoing(request: &Parts, origin: &Origin, body: Bytes) -> http::Result<Request<Full<Bytes>>> {
    let target = request.uri.path_and_query().map_or("/", |target| target.as_str());
    let mut builder =
        Request::builder().method(&request.method).uri(format!("https://leader{target}"));
    for name in [header::ACCEPT, header::CONTENT_TYPE] {
        for value in request.headers.get_all(&name) {
            builder = builder.header(&name, value);
        }
    }
    if let Flow::Tenant(tenant) = &origin.flow {
        builder = builder.header(TENANT_HEADER, tenant);
    }
    if let Some(node) = &origin.node {
        builder = builder.header(NODE_HEADER, node);
    }
    builder.body(Full::new(body))
}

/// The lines that `chunk` completes. What follows the last of them stays in `partial`.
fn whole_lines(partial: &mut BytesMut, chunk: Bytes) -> Option<Bytes> {
    if partial.is_empty() && chunk.ends_with(b"\n") {
        return Some(chunk);
    }
    partial.extend_from_slice(&chunk);
    let end = partial.iter().rposition(|byte| *byte == b'\n')?;
    Some(partial.split_to(end + 1).freeze())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_request_carries_no_credential() {
        let request = Request::get("/apis/g/v/rows?watch=1")
            .header("authorization", "Bearer secret")
            .header("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.c2VjcmV0, a")
            .header("cookie", "session=secret")
            .header("x-remote-user", "someone")
            .header(TENANT_HEADER, "another")
            .header(NODE_HEADER, "another")
            .header("accept", "application/json");
        let request = request.body(()).unwrap().into_parts().0;
        let known = Origin { flow: Flow::Tenant("a".into()), node: Some("n1".into()) };
        let forwarded = outgoing(&request, &known, Bytes::new()).unwrap();
        assert_eq!(Origin::forwarded(forwarded.headers()), known);
        let forwarded =
            outgoing(&request, &Origin { flow: Flow::Exempt, node: None }, Bytes::new()).unwrap();
        assert_eq!(forwarded.uri().path_and_query().unwrap(), "/apis/g/v/rows?watch=1");
        assert_eq!(forwarded.headers().keys().collect::<Vec<_>>(), [header::ACCEPT]);
    }

    #[test]
    fn a_partial_event_is_buffered_until_its_line_is_complete() {
        let mut partial = BytesMut::new();
        let sent =
            ["a\n", "b", "c\nd", "e\n", "f"].map(|chunk| whole_lines(&mut partial, chunk.into()));
        assert_eq!(
            sent,
            [Some("a\n".into()), None, Some("bc\n".into()), Some("de\n".into()), None]
        );
    }
}
