//! Finds the owner of the native objects, by following controller references from our pod.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use tracing::warn;

use crate::base::config::Config;
use crate::clients::cluster::{Api, ObjectKey, Resource};

const RETRY: Duration = Duration::from_secs(1);
/// The kinds that a chain can pass through. Its last link is never read, and may be of any kind.
const KINDS: [Resource; 7] = [
    Resource::PODS,
    Resource::new("v1", "ReplicationController", "replicationcontrollers"),
    Resource::new("apps/v1", "ReplicaSet", "replicasets"),
    Resource::new("apps/v1", "Deployment", "deployments"),
    Resource::new("apps/v1", "StatefulSet", "statefulsets"),
    Resource::new("apps/v1", "DaemonSet", "daemonsets"),
    Resource::new("batch/v1", "Job", "jobs"),
];

/// Why the CSIStorageCapacity objects can have no owner.
#[derive(Debug, thiserror::Error)]
#[error("--capacity-ownerref-level finds no owner for the CSIStorageCapacity objects: {0}")]
pub struct OwnerError(String);

/// `None` if the objects are to have no owner. It waits out a kube-apiserver that is down.
pub async fn find_owner(config: &Config, api: &Api) -> Result<Option<OwnerReference>, OwnerError> {
    let Some(publish) = &config.capacity.publish else { return Ok(None) };
    let Some(chain) = &publish.owner else { return Ok(None) };
    let mut link = OwnerReference {
        api_version: Resource::PODS.api_version.to_owned(),
        kind: Resource::PODS.kind.to_owned(),
        name: chain.pod_name.clone(),
        ..OwnerReference::default()
    };
    if chain.level == 0 {
        link.uid = read(api, &publish.namespace, &link).await?.uid.unwrap_or_default();
    }
    for _ in 0..chain.level {
        let owners = read(api, &publish.namespace, &link).await?.owner_references;
        let controller = owners.into_iter().flatten().find(|owner| owner.controller == Some(true));
        link = controller
            .ok_or_else(|| OwnerError(format!("{} {} has no controller", link.kind, link.name)))?;
    }
    Ok(Some(OwnerReference { controller: Some(true), block_owner_deletion: None, ..link }))
}

async fn read(api: &Api, namespace: &str, link: &OwnerReference) -> Result<ObjectMeta, OwnerError> {
    #[derive(Deserialize)]
    struct Object {
        metadata: ObjectMeta,
    }
    let (key, kind) = (ObjectKey::new(namespace, &link.name), &link.kind);
    let resource = KINDS.into_iter().find(|r| r.kind == kind && r.api_version == link.api_version);
    let resource =
        resource.ok_or_else(|| OwnerError(format!("the owner of a {kind} cannot be looked up")))?;
    let mut has_warned = false;
    loop {
        match api.get::<Object>(resource, &key).await {
            Ok(Some(object)) => return Ok(object.metadata),
            Ok(None) => return Err(OwnerError(format!("{kind} {key} does not exist"))),
            Err(error) if error.is_denied() => {
                return Err(OwnerError(error.to_string()));
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                warn!("waiting for kube-apiserver: {error}");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}
