//! Reads what kube-scheduler posts to the extender.
//!
//! Three bytes of JSON can make a list item of dozens, so no list is held beyond its limit.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use super::ExtenderError;
use crate::cache::WirePodClaims;
use crate::clients::cluster::ObjectKey;

/// A request is answered under the controller's lock, so its size has bounds.
const MAX_NODES: usize = 50_000;
const MAX_CLAIMS: usize = 1_000;
/// For a pod's volumes of all kinds, and for its finalizers.
const MAX_POD_ITEMS: usize = 10_000;
/// Kubernetes' own limit. The name of each ephemeral claim repeats the pod's.
const MAX_NAME_BYTES: usize = 253;

/// The scheduler's `ExtenderArgs`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Arguments<'a> {
    #[serde(borrow)]
    pod: &'a RawValue,
    #[serde(borrow)]
    nodes: Option<NodeList<'a>>,
    node_names: Option<PerNode<SmolStr>>,
}

#[derive(Deserialize)]
struct NodeList<'a> {
    #[serde(borrow)]
    items: Option<PerNode<&'a RawValue>>,
}

/// An object's name, and the lengths of its lists: a `Vec<IgnoredAny>` takes no memory.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    metadata: MetadataOutline,
    spec: SpecOutline,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataOutline {
    name: SmolStr,
    finalizers: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SpecOutline {
    volumes: Vec<IgnoredAny>,
}

/// The nodes' names, and the nodes themselves if the scheduler sent them whole.
type Nodes<'a> = (Vec<SmolStr>, Option<Vec<&'a RawValue>>);

impl<'a> Arguments<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, ExtenderError> {
        serde_json::from_slice(body).map_err(malformed)
    }

    /// The claims of the pod.
    pub fn claims(&self) -> Result<Vec<ObjectKey>, ExtenderError> {
        let Outline { metadata, spec } = read(self.pod)?;
        at_most(MAX_NAME_BYTES, metadata.name.len(), "bytes in the pod's name")?;
        at_most(MAX_POD_ITEMS, metadata.finalizers.len(), "finalizers")?;
        at_most(MAX_POD_ITEMS, spec.volumes.len(), "volumes")?;
        let claims = read::<WirePodClaims>(self.pod)?.into_claims();
        at_most(MAX_CLAIMS, claims.len(), "claims")?;
        Ok(claims)
    }

    pub fn into_nodes(self) -> Result<Nodes<'a>, ExtenderError> {
        match (self.node_names, self.nodes) {
            (Some(names), _) => Ok((names.into_items()?, None)),
            (None, Some(NodeList { items })) => {
                let nodes = items.map(PerNode::into_items).transpose()?.unwrap_or_default();
                let names = nodes.iter().map(|node| Ok(read::<Outline>(node)?.metadata.name));
                Ok((names.collect::<Result<_, ExtenderError>>()?, Some(nodes)))
            }
            (None, None) => {
                Err(ExtenderError::Malformed("it has neither NodeNames nor Nodes".to_owned()))
            }
        }
    }
}

fn read<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Result<T, ExtenderError> {
    serde_json::from_str(json.get()).map_err(malformed)
}

fn malformed(error: serde_json::Error) -> ExtenderError {
    ExtenderError::Malformed(chandler_crds::text::sanitize(&error.to_string(), 200))
}

fn at_most(limit: usize, count: usize, what: &'static str) -> Result<(), ExtenderError> {
    if count > limit { Err(ExtenderError::TooLarge(limit, what)) } else { Ok(()) }
}

/// A list with one item for each node. Once it is over the limit, the rest is skipped.
struct PerNode<T>(Vec<T>);

impl<T> PerNode<T> {
    fn into_items(self) -> Result<Vec<T>, ExtenderError> {
        at_most(MAX_NODES, self.0.len(), "nodes")?;
        Ok(self.0)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for PerNode<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(PerNodeVisitor(PhantomData))
    }
}

struct PerNodeVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for PerNodeVisitor<T> {
    type Value = PerNode<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
            if items.len() > MAX_NODES {
                IgnoredAny.visit_seq(list)?;
                break;
            }
        }
        Ok(PerNode(items))
    }
}
