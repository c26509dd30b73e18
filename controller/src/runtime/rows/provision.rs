//! The Provision of an unbound claim.

use chandler_crds::{DataSource, Phase, Provision, ProvisionSpec, ProvisionStatus, quantity, text};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::clients::cluster::ObjectKey;
use crate::engine::State;
use crate::model::queue::Key;
use crate::model::row_metadata::metadata;

const MAX_PODS: usize = 10;
/// The longest valid name. Annotations and data sources can hold anything.
pub(super) const MAX_NAME: usize = 253;

pub(super) fn row(state: &State, key: &ObjectKey) -> Option<Provision> {
    let claim = state.cache.claims.get(key).filter(|claim| claim.volume.is_none())?;
    let item = state.queue.get(&Key::Provision(claim.meta.id.clone()))?;
    let (settings, uid) = (&state.settings, &claim.meta.id.uid);
    let mut operation = super::status(item);
    if operation.phase == Phase::InProgress {
        operation.phase = Phase::Provisioning;
    }
    let name = |name: &str| text::sanitize(name, MAX_NAME);
    Some(Provision {
        metadata: ObjectMeta {
            namespace: Some(key.namespace.to_string()),
            name: Some(key.name.to_string()),
            ..metadata(&settings.driver, &["provision", &uid.to_string()], claim.meta.created())
        },
        spec: ProvisionSpec {
            driver: settings.driver.to_string(),
            storage_class_name: claim.class.as_deref().map(name).unwrap_or_default(),
            size: claim.request.ok().map(quantity::from_bytes),
            selected_node: claim.selected_node.as_deref().map(name),
            volume_name: settings.volume_name(uid).into(),
            data_source: claim.source.as_ref().map(|source| DataSource {
                api_group: Some(name(source.kind.group())).filter(|group| !group.is_empty()),
                kind: name(source.kind.name()),
                name: name(&source.key.name),
            }),
        },
        status: ProvisionStatus {
            operation,
            waiting_pods: state
                .cache
                .indexes
                .pods_by_claim
                .get(key)
                .take(MAX_PODS)
                .map(ToString::to_string)
                .collect(),
        },
    })
}
