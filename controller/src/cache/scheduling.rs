//! The scheduler's rules on which nodes a pod or a volume may use.

use std::collections::BTreeMap;

use serde::Deserialize;
use smol_str::SmolStr;

use super::Node;
use super::topology::{Labels, Segment, cross_product};

/// A key and its value.
pub type Label = (SmolStr, SmolStr);

/// What a pod demands of a node's labels and taints. Resources and other pods are left out.
#[derive(Debug, Default, PartialEq)]
pub struct NodeRules {
    pub labels: BTreeMap<SmolStr, SmolStr>,
    pub affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
}

impl NodeRules {
    pub fn allow(&self, node: &Node) -> bool {
        let is_tolerated = |taint| self.tolerations.iter().any(|own| own.tolerates(taint));
        self.labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.affinity.as_ref().is_none_or(|own| own.admits(node.meta.name(), &node.labels))
            && node.taints.iter().all(is_tolerated)
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    key: SmolStr,
    value: SmolStr,
    effect: SmolStr,
}

impl Taint {
    /// What `spec.unschedulable` amounts to.
    pub(super) fn cordon() -> Self {
        let key = "node.kubernetes.io/unschedulable".into();
        Self { key, value: SmolStr::default(), effect: "NoSchedule".into() }
    }

    pub(super) fn keeps_pods_off(&self) -> bool {
        self.effect != "PreferNoSchedule"
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: SmolStr,
    operator: SmolStr,
    value: SmolStr,
    effect: SmolStr,
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

/// A node must match one of its terms.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

impl NodeSelector {
    pub fn admits(&self, name: &SmolStr, labels: &Labels) -> bool {
        self.node_selector_terms.iter().any(|term| term.admits(name, labels))
    }

    /// The segments that its `In` expressions name.
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.node_selector_terms.iter().flat_map(|term| {
            let listed = term.listed().map(|e| (&e.key, e.values.as_slice()));
            let segments = cross_product(listed).unwrap_or_default();
            segments.into_iter().filter(|segment| !segment.is_empty())
        })
    }

    /// Labels of which every node that it admits has one; `None` if there is no such list.
    pub(super) fn telling_labels(&self) -> Option<Vec<Label>> {
        let mut labels = Vec::new();
        for term in &self.node_selector_terms {
            let Expression { key, values, .. } = term.listed().next()?;
            labels.extend(values.iter().map(|value| (key.clone(), value.clone())));
        }
        Some(labels)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Expression>,
    /// The only field is `metadata.name`.
    match_fields: Vec<Expression>,
}

impl Term {
    fn listed(&self) -> impl Iterator<Item = &Expression> {
        self.match_expressions.iter().filter(|expression| expression.operator == Operator::In)
    }

    fn admits(&self, name: &SmolStr, labels: &Labels) -> bool {
        let is_empty = self.match_expressions.is_empty() && self.match_fields.is_empty();
        !is_empty
            && self.match_expressions.iter().all(|e| e.holds_for(labels.get(&e.key)))
            && self.match_fields.iter().all(|e| e.holds_for(Some(name)))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Expression {
    key: SmolStr,
    operator: Operator,
    #[serde(default)]
    values: Vec<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    #[serde(other)]
    Unrecognised,
}

impl Expression {
    fn holds_for(&self, value: Option<&SmolStr>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&SmolStr>| text?.parse::<i64>().ok();
        let numbers = || number(value).zip(number(self.values.first()));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers().is_some_and(|(own, bound)| own > bound),
            Operator::Lt => numbers().is_some_and(|(own, bound)| own < bound),
            Operator::Unrecognised => false,
        }
    }
}
