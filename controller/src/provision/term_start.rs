//! Tells the claims that an earlier provisioner may have worked on from those that are new.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::de::IgnoredAny;
use tracing::warn;

use crate::cache::Claim;
use crate::cluster::{Api, ApiError, Query, Resource, Version};
use crate::engine::{Context, State};

const RETRY: Duration = Duration::from_millis(500);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

/// The moment at which this replica began to lead the provisioner.
#[derive(Clone, Debug)]
pub struct TermStart {
    /// The version of the claims. That of a Lease would not do: versions of different resources
    /// cannot be compared.
    pub claims_version: Version,
    pub time: Timestamp,
}

impl TermStart {
    /// Waits for kube-apiserver.
    pub async fn read(context: &Context, api: &Api) -> Self {
        let mut has_warned = false;
        loop {
            match Self::try_read(context, api).await {
                Ok(start) => return start,
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    warn!("waiting for kube-apiserver: {error}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    pub async fn try_read(context: &Context, api: &Api) -> Result<Self, ApiError> {
        // Any list has the version, and our own namespace has few claims or none.
        let query = Query {
            namespace: context.settings.config.namespace.as_str().into(),
            metadata_only: true,
            ..Query::all(Resource::CLAIMS)
        };
        let version = api.page::<IgnoredAny>(&query, "").await?.metadata.resource_version;
        Ok(Self { claims_version: version.as_str().into(), time: crate::clock::now() })
    }
}

impl State {
    /// Whether this record of a claim is from before the term.
    pub fn predates_term(&self, claim: &Claim) -> bool {
        // After a restore of etcd, new claims get old versions.
        self.term_start.as_ref().is_some_and(|start| {
            !start.claims_version.is_before(&claim.meta.version)
                && claim.meta.created().duration_since(start.time) <= CLOCK_SKEW
        })
    }
}
