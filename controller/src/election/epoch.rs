//! Finds an epoch for parts that run without an election.

use std::time::Duration;

use kube::core::Request;
use kube::core::params::ListParams;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::api::{LeaseApi, RequestError, resource_version, send};
use super::lease::{Lease, sanitize_name};
use crate::clock;
use crate::cluster::Version;
use crate::config::Config;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_GAP: Duration = Duration::from_secs(1);

/// A number that comes from a current resourceVersion.
///
/// The API's resource versions derive from it and must grow across restarts. An idle cluster's
/// does not move by itself, so a replica that serves the API moves it with a write.
pub async fn next(client: &kube::Client, config: &Config, driver: &str) -> u64 {
    loop {
        // Each round tries the Lease first, since another resource's versions need not compare
        // with those that the last run took from it.
        if config.api_address.is_some() {
            match by_writing(client, config, driver).await {
                Ok(version) => return version.truncated(),
                Err(error) => tracing::info!(%error, "cannot write the epoch Lease; using a list"),
            }
        }
        // Every part may list PVs.
        let request =
            Request::new("/api/v1/persistentvolumes").list(&ListParams::default().limit(1));
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        match send::<Value>(client, ("list", "persistentvolumes"), request, deadline).await {
            Ok(list) => return resource_version(&list).truncated(),
            Err(error) => tracing::warn!(%error, "cannot read the cluster's version; retrying"),
        }
        sleep(RETRY_GAP).await;
    }
}

async fn by_writing(
    client: &kube::Client,
    config: &Config,
    driver: &str,
) -> Result<Version, RequestError> {
    let name = format!("chandler-epoch-{}", sanitize_name(driver).to_lowercase());
    let api = LeaseApi::new(client.clone(), &config.namespace, name);
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let lease = api.read(deadline).await?.unwrap_or_else(|| Lease::blank(&api.name));
    Ok(api.write(&lease.released(true, clock::now()), deadline).await?.version())
}
