//! How the hub's thread ends.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use kube::client::Body;
use prometheus_client::registry::Registry;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{ApiScope, DEFAULT_EVENT_REFRESH, Shown};
use crate::base::config::Config;
use crate::live::hub::Hub;

/// Waits in real time until the loop is running, or has ended.
async fn until_loop(hub: &Hub, is_running: bool) {
    let deadline = std::time::Instant::now() + Duration::from_mins(1);
    while (hub.0.role.receiver_count() > 0) != is_running {
        assert!(std::time::Instant::now() < deadline, "the loop never came to {is_running}");
        tokio::task::yield_now().await;
    }
}

#[test]
fn a_turn_that_never_ends_does_not_hold_up_the_shutdown() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (stores, registry) = (&mut Shown::default(), &mut Registry::default());
    let hub = Hub::new(
        ApiScope::Driver,
        Config::default(),
        DEFAULT_EVENT_REFRESH,
        None,
        stores,
        registry,
    );

    let stuck = hub.0.merger.lock();
    let (outcome, ()) = runtime.block_on(async {
        let silent = tower::service_fn(|_| pending::<Result<http::Response<Body>, Infallible>>());
        let shutdown = CancellationToken::new();
        let run = hub.run(kube::Client::new(silent, "default"), "example.com", shutdown.clone());
        tokio::join!(timeout(Duration::from_secs(30), run), async {
            until_loop(&hub, true).await;
            shutdown.cancel();
        })
    });
    drop(stuck);
    runtime.block_on(until_loop(&hub, false));
    assert!(outcome.is_ok(), "the shutdown waited for the loop");
}
