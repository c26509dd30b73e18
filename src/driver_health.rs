//! Serves the `/healthz` of the livenessprobe sidecar, at which the driver's own probe points.
//!
//! A failure here gets the driver restarted, so the answer depends on nothing but the driver: this
//! has its own thread and connections, and knows neither the controller nor kube-apiserver.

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
use tokio::sync::Semaphore;
use tracing::warn;

/// The port is open to anyone, and each probe takes file descriptors that the controller needs too.
/// Further requests wait for their turn.
const MAX_PROBES: usize = 16;

struct Prober {
    transport: Transport,
    timeout: Duration,
    turns: Semaphore,
}

/// Serves on `listener` until the process ends.
pub(crate) fn spawn(listener: TcpListener, socket: &Path, timeout: Duration) -> io::Result<()> {
    let prober =
        Prober { transport: Transport::unix(socket), timeout, turns: Semaphore::new(MAX_PROBES) };
    let router = Router::new().route("/healthz", any(answer)).with_state(Arc::new(prober));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).enable_all().build()?;
    let listener = {
        let _in_runtime = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let thread = thread::Builder::new().name("driver-health".to_owned());
    thread.spawn(move || runtime.block_on(axum::serve(listener, router).into_future())).map(drop)
}

async fn answer(State(prober): State<Arc<Prober>>) -> (StatusCode, String) {
    let _turn = prober.turns.acquire().await;
    match driver::probe(&prober.transport, prober.timeout).await {
        Ok(()) => (StatusCode::OK, "ok".to_owned()),
        Err(error) => {
            let body = error.to_string();
            // On another thread, since a log that nobody reads blocks its writer.
            tokio::task::spawn_blocking(move || warn!("the driver failed its probe: {error}"));
            (StatusCode::INTERNAL_SERVER_ERROR, body)
        }
    }
}
