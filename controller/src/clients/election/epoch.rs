//! Finds an epoch for parts, or an API, that run without an election.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::api::LeaseApi;
use super::lease::{Lease, sanitize_name};
use crate::base::clock;
use crate::base::config::Config;
use crate::clients::cluster::{Api, ApiError, Query, Resource, Version};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_GAP: Duration = Duration::from_secs(1);

/// A number that comes from a current resourceVersion.
///
/// The API's resource versions derive from it and must grow across restarts. An idle cluster's
/// does not move by itself, so a replica that serves the API moves it with a write.
pub async fn next(api: &Api, config: &Config, subject: &str) -> u64 {
    loop {
        // Each round tries the Lease first, since another resource's versions need not compare
        // with those that the last run took from it.
        if config.api_address.is_some() {
            match by_writing(api, config, subject).await {
                Ok(version) => return version.truncated(),
                Err(error) => tracing::info!(%error, "cannot write the epoch Lease; using a list"),
            }
        }
        // Every part may list PVs, but for the snapshotter.
        let resource =
            if config.parts.is_empty() { Resource::SNAPSHOT_CONTENTS } else { Resource::VOLUMES };
        let bounded = api.for_election().until(Instant::now() + REQUEST_TIMEOUT);
        match bounded.current_version(&Query::all(resource)).await {
            Ok(version) => return version.truncated(),
            Err(error) => tracing::warn!(%error, "cannot read the cluster's version; retrying"),
        }
        sleep(RETRY_GAP).await;
    }
}

async fn by_writing(api: &Api, config: &Config, subject: &str) -> Result<Version, ApiError> {
    let name = format!("chandler-epoch-{}", sanitize_name(subject).to_lowercase());
    let api = LeaseApi::new(api, &config.namespace, name);
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let lease = api.read(deadline).await?.unwrap_or_else(|| Lease::blank(&api.name));
    Ok(api.write(&lease.released(true, clock::now()), deadline).await?.version())
}
