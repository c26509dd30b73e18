//! Finds out which claims an earlier provisioner may have worked on.

use std::time::Duration;

use tracing::warn;

use crate::clients::cluster::{Api, ApiError, Query, Resource, Version};
use crate::engine::Context;
use crate::model::provisioner::TermStart;

const RETRY: Duration = Duration::from_millis(500);

/// Waits for kube-apiserver.
pub async fn read_term_start(context: &Context, api: &Api) -> TermStart {
    let mut has_warned = false;
    loop {
        match claims_version(context, api).await {
            Ok(claims_version) => {
                return TermStart { claims_version, time: crate::base::clock::now() };
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                warn!("waiting for kube-apiserver: {error}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}

pub async fn claims_version(context: &Context, api: &Api) -> Result<Version, ApiError> {
    // Any list has the version, and our own namespace has few claims or none.
    let namespace = context.settings.config.namespace.as_str().into();
    api.current_version(&Query { namespace, ..Query::all(Resource::CLAIMS) }).await
}
