//! Pods, of which only the claims and the nodes matter.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use smol_str::{SmolStr, format_smolstr};

use super::intern::Intern;
use super::meta::{WireMeta, non_empty, wire};
use super::scheduling::{NodeRules, NodeSelector, Toleration};
use super::settings::Settings;
use super::{Meta, Record};
use crate::clients::cluster::{ObjectKey, Resource};

/// A pod that uses claims. The cache holds only Pending ones.
#[derive(Debug, PartialEq)]
pub struct Pod {
    pub meta: Meta,
    /// `spec.nodeName`.
    pub node: Option<SmolStr>,
    /// Empty once it has a node.
    pub rules: NodeRules,
    /// Each claim once, generic ephemeral volumes included.
    claim_names: Box<[SmolStr]>,
}

impl Pod {
    pub fn claims(&self) -> impl Iterator<Item = ObjectKey> {
        self.claim_names
            .iter()
            .map(|name| ObjectKey::new(self.meta.key().namespace.clone(), name.clone()))
    }

    pub fn claim_count(&self) -> usize {
        self.claim_names.len()
    }

    /// The pod's entries in an index of pod names by claim.
    pub fn index_pairs(&self) -> Vec<(ObjectKey, SmolStr)> {
        self.claims().map(|claim| (claim, self.meta.name().clone())).collect()
    }
}

impl Record for Pod {
    const RESOURCE: Resource = Resource::PODS;
    type Wire = WirePod;

    fn fold(mut wire: WirePod, settings: &Settings) -> Self {
        let node = non_empty(wire.spec.node_name.take()).interned();
        let rules = NodeRules {
            labels: wire.spec.node_selector.take().unwrap_or_default(),
            affinity: wire.spec.affinity.take().and_then(|all| all.node_affinity?.required),
            tolerations: wire.spec.tolerations.take().unwrap_or_default(),
        };
        Self {
            meta: wire.metadata.fold(settings),
            rules: if node.is_none() { rules } else { NodeRules::default() },
            node,
            claim_names: wire.claim_names().collect(),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn is_wanted(&self, _: &Settings) -> bool {
        !self.claim_names.is_empty()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WirePod<L = BTreeMap<SmolStr, SmolStr>, A = WireAffinity, T = Vec<Toleration>>
where
    L: Default,
    A: Default,
    T: Default,
{
    metadata: WireMeta,
    spec: WireSpec<L, A, T>,
}
wire!(WirePod);

/// A pod without its rules on nodes, whose lists nothing bounds in a request to the extender.
pub type WirePodClaims = WirePod<IgnoredAny, IgnoredAny, IgnoredAny>;

impl<L: Default, A: Default, T: Default> WirePod<L, A, T> {
    pub fn into_claims(self) -> Vec<ObjectKey> {
        let namespace = self.metadata.namespace.clone();
        self.claim_names().map(|name| ObjectKey::new(namespace.clone(), name)).collect()
    }

    fn claim_names(self) -> impl Iterator<Item = SmolStr> {
        let claim_name =
            |volume: WireVolume| match (volume.persistent_volume_claim, volume.ephemeral) {
                (Some(claim), _) => Some(claim.claim_name),
                (None, Some(_)) => Some(format_smolstr!("{}-{}", self.metadata.name, volume.name)),
                (None, None) => None,
            };
        self.spec.volumes.into_iter().filter_map(claim_name).collect::<BTreeSet<_>>().into_iter()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec<L: Default, A: Default, T: Default> {
    node_name: Option<SmolStr>,
    volumes: Vec<WireVolume>,
    node_selector: Option<L>,
    affinity: Option<A>,
    tolerations: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WireAffinity {
    node_affinity: Option<WireNodeAffinity>,
}

#[derive(Deserialize)]
struct WireNodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireVolume {
    name: SmolStr,
    persistent_volume_claim: Option<WireClaimSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireClaimSource {
    claim_name: SmolStr,
}
