//! Serves the `/healthz` of the livenessprobe sidecar, at which the driver's own probe points.
//!
//! A failure here gets the driver restarted, so the answer depends on nothing but the driver: this
//! has its own thread and connections, and knows neither the controller nor kube-apiserver.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::any;
use chandler_controller::driver::{self, Transport};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::warn;

/// The port is open to anyone, and each probe takes file descriptors that the controller needs too.
/// Further requests wait for their turn.
const MAX_PROBES: usize = 16;
/// One more ends the oldest. To refuse it would let idle clients keep the kubelet out.
const MAX_CONNECTIONS: usize = 64;
/// How long a client has to send its request.
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// How many lines may wait for the log. Further ones are dropped.
const MAX_WARNINGS: usize = 16;

struct Prober {
    transport: Transport,
    timeout: Duration,
    turns: Semaphore,
    warnings: Arc<Semaphore>,
}

/// Serves on `listener` until the process ends.
pub(crate) fn spawn(listener: TcpListener, socket: &Path, timeout: Duration) -> io::Result<()> {
    let prober = Prober {
        transport: Transport::unix(socket),
        timeout,
        turns: Semaphore::new(MAX_PROBES),
        warnings: Arc::new(Semaphore::new(MAX_WARNINGS)),
    };
    let router = Router::new().route("/healthz", any(answer)).with_state(Arc::new(prober));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).enable_all().build()?;
    let listener = {
        let _in_runtime = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let thread = thread::Builder::new().name("driver-health".to_owned());
    thread.spawn(move || runtime.block_on(serve(listener, router))).map(drop)
}

async fn serve(listener: tokio::net::TcpListener, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIME).keep_alive(false);
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file descriptors, most likely: to retry at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            oldest.await.ok();
        }
        let service = TowerToHyperService::new(router.clone());
        connections.push_back(tokio::spawn(http.serve_connection(TokioIo::new(socket), service)));
    }
}

async fn answer(State(prober): State<Arc<Prober>>) -> (StatusCode, String) {
    let _turn = prober.turns.acquire().await;
    match driver::probe(&prober.transport, prober.timeout).await {
        Ok(()) => (StatusCode::OK, "ok".to_owned()),
        Err(error) => {
            let body = error.to_string();
            // On another thread, since a log that nobody reads blocks its writer.
            if let Ok(place) = prober.warnings.clone().try_acquire_owned() {
                tokio::task::spawn_blocking(move || {
                    warn!("the driver failed its probe: {error}");
                    drop(place);
                });
            }
            (StatusCode::INTERNAL_SERVER_ERROR, body)
        }
    }
}
