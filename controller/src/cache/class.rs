//! StorageClasses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use smol_str::SmolStr;

use super::in_tree;
use super::meta::{WireMeta, non_empty, wire};
use super::settings::Settings;
use super::topology::{Segment, cross_product};
use super::{Meta, Owner, Parameters, RESERVED_PREFIX, ReclaimPolicy, Record};
use crate::clients::cluster::Resource;

/// A class of any provisioner.
#[derive(Debug, PartialEq)]
pub struct Class {
    pub meta: Meta,
    pub owner: Owner,
    pub binding: Binding,
    /// The parameters as they were written, or as translated if the class is in-tree.
    pub raw_parameters: BTreeMap<String, String>,
    /// Names the storage that it shares with classes of other parameters.
    pub pool: Option<SmolStr>,
    /// What a node that does not exist yet will have free, as it was written.
    pub template_capacity: Option<SmolStr>,
    /// What provisioning needs, checked once; the error names the faulty field.
    pub spec: Result<Arc<ClassSpec>, String>,
}

#[derive(Debug, PartialEq)]
pub struct ClassSpec {
    pub parameters: Parameters,
    pub policy: ReclaimPolicy,
    pub mount_options: Vec<SmolStr>,
    /// `allowedTopologies`, flattened and sorted. Empty allows everything.
    pub allowed: Arc<[Segment]>,
    /// Whether its PVs are stored in in-tree form.
    pub is_in_tree: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Binding {
    WaitForFirstConsumer,
    #[default]
    #[serde(other)]
    Immediate,
}

impl Class {
    /// The parameters that can choose the storage: all but the sidecars' own.
    pub fn backend_parameters(&self) -> impl Iterator<Item = (&String, &String)> {
        self.raw_parameters.iter().filter(|(key, _)| !key.starts_with(RESERVED_PREFIX))
    }
}

impl ClassSpec {
    /// Whether volumes of the class may live in `segment`.
    pub fn allows(&self, segment: &Segment) -> bool {
        self.allowed.is_empty() || self.allowed.iter().any(|allowed| allowed.is_subset_of(segment))
    }
}

impl Record for Class {
    const RESOURCE: Resource = Resource::CLASSES;
    type Wire = WireClass;

    fn fold(mut wire: WireClass, settings: &Settings) -> Self {
        let owner = Owner::of(&wire.provisioner, settings);
        let plugin = settings.in_tree.filter(|_| owner == Owner::InTree);
        let translated = plugin.map_or(Ok(()), |plugin| {
            in_tree::translate_class(plugin, &mut wire.parameters, &mut wire.allowed_topologies)
        });
        let default_fs_type = &settings.config.provisioner.default_fstype;
        let spec = translated
            .and_then(|()| Parameters::parse(&wire.parameters, default_fs_type))
            .and_then(|parameters| {
                let allowed = flatten(&wire.allowed_topologies)
                    .ok_or("allowedTopologies has too many combinations")?;
                let policy = wire.reclaim_policy.unwrap_or(ReclaimPolicy::Delete);
                Ok(Arc::new(ClassSpec {
                    parameters,
                    policy,
                    mount_options: wire.mount_options,
                    allowed,
                    is_in_tree: plugin.is_some(),
                }))
            });
        Self {
            meta: wire.metadata.fold(settings),
            owner,
            binding: wire.volume_binding_mode,
            raw_parameters: wire.parameters,
            pool: non_empty(wire.metadata.annotations.capacity_pool),
            template_capacity: wire.metadata.annotations.template_capacity,
            spec,
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

fn flatten(terms: &[WireTerm]) -> Option<Arc<[Segment]>> {
    let mut segments = BTreeSet::new();
    for term in terms.iter().filter(|term| !term.match_label_expressions.is_empty()) {
        segments.extend(cross_product(
            term.match_label_expressions.iter().map(|e| (&e.key, e.values.as_slice())),
        )?);
    }
    Some(segments.into_iter().collect())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireClass {
    metadata: WireMeta,
    provisioner: SmolStr,
    parameters: BTreeMap<String, String>,
    reclaim_policy: Option<ReclaimPolicy>,
    mount_options: Vec<SmolStr>,
    volume_binding_mode: Binding,
    allowed_topologies: Vec<WireTerm>,
}
wire!(WireClass);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireTerm {
    pub match_label_expressions: Vec<WireExpression>,
}

#[derive(Deserialize)]
pub(super) struct WireExpression {
    pub key: SmolStr,
    pub values: Vec<SmolStr>,
}
