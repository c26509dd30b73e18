//! Accepts connections, and serves HTTP/2 or HTTP/1.1 over TLS on each.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::AlertDescription::{BadCertificate, UnknownCA};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::ClientChain;
use crate::error_reporter::ErrorReporter;
use crate::handler::{Handler, REPORTERS};
use crate::limiter::{FairLimiter, Flow};
use crate::limits::Limits;
use crate::metrics::Limit;

/// How long a connection may take to finish its replies once its graceful shutdown has begun.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// The most concurrent streams on a connection. A Go client that needs more opens another.
const STREAMS: usize = 250;
const PING_PERIOD: Duration = Duration::from_secs(30);
const SEND_BUFFER: usize = 32 << 10;
/// The HTTP/2 window of one stream. It bounds what is buffered for a body that is not being read
/// yet.
const STREAM_WINDOW: u32 = 64 << 10;
/// The largest that HTTP/2 allows.
const MAX_WINDOW: u32 = (1 << 31) - 1;

/// What a request knows of its connection. Each request in flight holds one reference.
pub(crate) struct ConnectionInfo {
    pub chain: ClientChain,
    /// The flow of its source address.
    pub peer: Flow,
    pub is_replica: bool,
    /// Closes the connection at once.
    pub abort: CancellationToken,
    used: AtomicBool,
}

/// Raises the process's soft limit on open files to its hard limit, as Go programs do. A container
/// may start with 1,024, and clients must not take the descriptors that volumes need.
pub(crate) fn raise_file_limit(limits: &Limits) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // A failure shows in the check below.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let sockets = limits.connections.saturating_add(limits.watchers);
    if let Some(limit) = getrlimit(Resource::Nofile).current
        && limit <= sockets as u64
    {
        tracing::warn!(
            limit,
            sockets,
            "API server: raise the limit on open files, or clients can use it up"
        );
    }
}

/// Serves until the handler is told to stop, and then until the connections have ended.
pub(crate) async fn accept(listener: TcpListener, acceptor: TlsAcceptor, handler: Arc<Handler>) {
    let (capacity, metrics) = (handler.limits.connections, &handler.metrics);
    let limiter =
        FairLimiter::new(Limit::Connections, capacity, metrics.connections.clone(), metrics);
    let (connections, errors) = (TaskTracker::new(), ErrorReporter::default());
    while let Some(accepted) = handler.stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, address)) => {
                // A client in our own pod, such as a proxy, may carry the traffic of many clients.
                let is_local = socket.local_addr().is_ok_and(|own| own.ip() == address.ip());
                let peer = if is_local { Flow::Exempt } else { Flow::Address(address.ip()) };
                let Ok(permit) = limiter.take(&peer) else { continue };
                let (acceptor, handler) = (acceptor.clone(), handler.clone());
                connections.spawn(async move {
                    if let Err(error) = serve(socket, peer, acceptor, handler).await {
                        tracing::debug!(%error, "API connection failed");
                    }
                    // A WebSocket goes on, and counts only as its user's watch. kube-apiserver
                    // opens a connection for each, so one user could use up that address's share.
                    drop(permit);
                });
            }
            Err(error) => {
                // Out of file descriptors, most likely: to retry at once would spin.
                errors.report(&format!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
    handler.websockets.close();
    handler.websockets.wait().await;
}

async fn serve(
    socket: TcpStream,
    peer: Flow,
    acceptor: TlsAcceptor,
    handler: Arc<Handler>,
) -> Result<(), axum::BoxError> {
    socket.set_nodelay(true)?;
    let handshake = timeout(handler.limits.handshake_time, acceptor.accept(socket));
    let Some(stream) = handler.stop.run_until_cancelled(handshake).await else { return Ok(()) };
    let stream = stream?.inspect_err(explain_handshake)?;
    let (_, session) = stream.get_ref();
    let chain = session.peer_certificates().unwrap_or_default();
    let info = Arc::new(ConnectionInfo {
        is_replica: chain.first().is_some_and(|leaf| handler.keyring.is_replica(leaf)),
        chain: ClientChain::new(chain.to_vec()),
        peer,
        abort: CancellationToken::new(),
        used: AtomicBool::new(false),
    });
    let builder = protocol(&handler.limits, &info);
    let service = service_fn(|request| {
        info.used.store(true, Ordering::Relaxed);
        let (handler, info) = (handler.clone(), info.clone());
        // Unboxed, this future would stay in memory for as long as its reply streams.
        Box::pin(async move { Ok::<_, Infallible>(handler.handle(request, info).await) })
    });
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        outcome = &mut connection => return outcome,
        () = info.abort.cancelled() => return Err("the client does not read".into()),
        () = handler.stop.cancelled() => {}
        () = idle(&info, handler.limits.idle_time) => {}
    }
    connection.as_mut().graceful_shutdown();
    timeout(CLOSE_TIMEOUT, connection).await?
}

/// Logs each handshake error that an administrator must fix. Anyone can cause these, so each is
/// logged only once.
fn explain_handshake(error: &io::Error) {
    static THEIRS: Once = Once::new();
    static OURS: Once = Once::new();
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(fault)) => THEIRS.call_once(|| {
            tracing::warn!(%fault, "API server: cannot use a client's certificate; X.509 version 3 is required");
        }),
        Some(rustls::Error::AlertReceived(BadCertificate | UnknownCA)) => OURS.call_once(|| {
            tracing::warn!(
                "API server: a client refused our certificate; if the API is unavailable, check \
                 the APIService's caBundle and the certificate's name"
            );
        }),
        _ => {}
    }
}

/// Ends after a whole `period` in which no request began, if none is in flight.
async fn idle(info: &Arc<ConnectionInfo>, period: Duration) {
    loop {
        sleep(period).await;
        if !info.used.swap(false, Ordering::Relaxed) && Arc::strong_count(info) == 1 {
            return;
        }
    }
}

fn protocol(limits: &Limits, info: &ConnectionInfo) -> auto::Builder<TokioExecutor> {
    // A standby sends everything over one connection.
    let all = limits.watchers + limits.requests + REPORTERS;
    let streams = if info.is_replica { all } else { STREAMS };
    // Bodies that wait for memory must not use up the connection's window, or they would block the
    // bodies that are being read.
    let uploads = u32::try_from(limits.requests).unwrap_or(u32::MAX).saturating_add(1);
    let window = STREAM_WINDOW.saturating_mul(uploads).min(MAX_WINDOW);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.idle_time)
        // hyper panics below 8 KiB.
        .max_buf_size(limits.header_bytes.max(8192))
        .max_headers(1024);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(u32::try_from(streams).ok())
        .max_header_list_size(limits.header_bytes.try_into().unwrap_or(u32::MAX))
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(window)
        .max_send_buf_size(SEND_BUFFER)
        .keep_alive_interval(PING_PERIOD)
        .keep_alive_timeout(PING_PERIOD);
    builder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_low_soft_limit_on_open_files_is_raised() {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: Some(512), maximum }).unwrap();
        raise_file_limit(&Limits::default());
        assert_eq!(getrlimit(Resource::Nofile).current, maximum);
    }
}
