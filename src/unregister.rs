//! Deletes the APIService when Chandler's own namespace is being deleted.
//!
//! An APIService with no backend keeps every namespace from finishing its deletion, this one
//! included, and it cannot be owned by anything in a namespace. The namespace controller waits five
//! seconds before it removes the pods and their account, so the deletion must fit in that time.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{DeleteParams, Preconditions};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tracing::{info, warn};

use crate::flags::ApiSettings;

const RETRY: Duration = Duration::from_secs(1);

/// Waits for `namespace` to start terminating, then deletes the APIService that points into it.
pub async fn with_namespace(client: Client, namespace: String, api: ApiSettings) {
    let namespaces = Api::<PartialObjectMeta<Namespace>>::all(client.clone());
    let only = watcher::Config::default().fields(&format!("metadata.name={namespace}"));
    let mut changes = pin!(watcher(namespaces, only).default_backoff().applied_objects());
    let mut warned = false;
    while let Some(change) = changes.next().await {
        match change {
            Ok(found) if found.metadata.deletion_timestamp.is_some() => break,
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                if status.code == 403 && !std::mem::replace(&mut warned, true) =>
            {
                warn!(namespace, "--unregister-with-namespace cannot list and watch namespaces");
            }
            _ => {}
        }
    }
    while let Err(error) = delete(&client, &namespace, &api).await {
        warn!(apiservice = api.registration(), %error, "cannot delete the APIService");
        tokio::time::sleep(RETRY).await;
    }
}

async fn delete(client: &Client, namespace: &str, api: &ApiSettings) -> kube::Result<()> {
    let (services, name) = (Api::<APIService>::all(client.clone()), api.registration());
    let Some(found) = services.get_opt(&name).await? else { return Ok(()) };
    let backend = found.spec.and_then(|spec| spec.service).unwrap_or_default();
    // A newer installation in another namespace may have taken the group over.
    if backend.namespace.as_deref() != Some(namespace) {
        return Ok(());
    }
    let unchanged = Preconditions { resource_version: found.metadata.resource_version, uid: None };
    services.delete(&name, &DeleteParams::default().preconditions(unchanged)).await?;
    info!(apiservice = name, namespace, "deleted the APIService, as its namespace is going");
    Ok(())
}
