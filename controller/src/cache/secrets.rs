//! The secrets that a class names, and the `${...}` templates in their names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::parameters::RESERVED_PREFIX;
use crate::clients::cluster::ObjectKey;

/// Which call a secret is for. The spellings are those of the class's keys and of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SecretKind {
    Provisioner,
    ControllerPublish,
    NodeStage,
    NodePublish,
    ControllerExpand,
    NodeExpand,
    ControllerModify,
}

/// Each kind, the stem of its keys, and the stem of its old keys if it has any.
const KINDS: [(SecretKind, &str, Option<&str>); 7] = [
    (SecretKind::Provisioner, "provisioner-secret", Some("csiProvisionerSecret")),
    (
        SecretKind::ControllerPublish,
        "controller-publish-secret",
        Some("csiControllerPublishSecret"),
    ),
    (SecretKind::NodeStage, "node-stage-secret", Some("csiNodeStageSecret")),
    (SecretKind::NodePublish, "node-publish-secret", Some("csiNodePublishSecret")),
    (SecretKind::ControllerExpand, "controller-expand-secret", None),
    (SecretKind::NodeExpand, "node-expand-secret", None),
    (SecretKind::ControllerModify, "controller-modify-secret", None),
];
/// The stem of the pair that stands in for every kind without one of its own.
const DEFAULT_STEM: &str = "secret";

/// A class's secret references, parsed.
#[derive(Debug, Default, PartialEq)]
pub struct Secrets(BTreeMap<SecretKind, Reference>);

/// What the templates can refer to.
pub struct Tokens<'a> {
    pub volume: &'a str,
    pub claim: &'a ObjectKey,
    pub annotations: &'a BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Reference {
    namespace: Template,
    name: Template,
}

#[derive(Clone, Debug, PartialEq)]
struct Template {
    /// The parameter that it came from, for errors.
    key: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    VolumeName,
    ClaimNamespace,
    ClaimName,
    Annotation(String),
}

impl Secrets {
    pub fn is_key(key: &str) -> bool {
        let rest = key.strip_prefix(RESERVED_PREFIX);
        let stem = rest.and_then(|rest| {
            rest.strip_suffix("-name").or_else(|| rest.strip_suffix("-namespace"))
        });
        stem.is_some_and(|stem| {
            stem == DEFAULT_STEM || KINDS.iter().any(|(_, known, _)| *known == stem)
        })
    }

    pub fn parse(parameters: &BTreeMap<String, String>) -> Result<Self, String> {
        let default = Reference::parse(parameters, DEFAULT_STEM, None)?;
        let mut references = BTreeMap::new();
        for (kind, stem, old_stem) in KINDS {
            references.extend(
                Reference::parse(parameters, stem, old_stem)?
                    .or_else(|| default.clone())
                    .map(|found| (kind, found)),
            );
        }
        Ok(Self(references))
    }

    /// Whether resolving takes the claim's annotations, which the cache does not keep.
    pub fn read_annotations(&self) -> bool {
        self.0
            .values()
            .flat_map(|reference| &reference.name.pieces)
            .any(|piece| matches!(piece, Piece::Annotation(_)))
    }

    /// The provisioner's secret. No fault in any other key of the class keeps it from being found.
    pub fn for_deletion(
        parameters: &BTreeMap<String, String>,
        tokens: &Tokens,
    ) -> Result<Option<ObjectKey>, String> {
        let (_, stem, old_stem) = KINDS[SecretKind::Provisioner as usize];
        let reference = match Reference::parse(parameters, stem, old_stem)? {
            Some(own) => Some(own),
            None => Reference::parse(parameters, DEFAULT_STEM, None)?,
        };
        reference.map(|reference| reference.resolve(tokens)).transpose()
    }

    pub fn resolve_all(&self, tokens: &Tokens) -> Result<BTreeMap<SecretKind, ObjectKey>, String> {
        self.0.iter().map(|(&kind, reference)| Ok((kind, reference.resolve(tokens)?))).collect()
    }
}

impl Reference {
    fn parse(
        parameters: &BTreeMap<String, String>,
        stem: &str,
        old_stem: Option<&str>,
    ) -> Result<Option<Self>, String> {
        let half = |suffix: &str, old_suffix: &str| {
            let key = format!("{RESERVED_PREFIX}{stem}-{suffix}");
            let old =
                old_stem.and_then(|stem| parameters.get_key_value(&format!("{stem}{old_suffix}")));
            match (parameters.get_key_value(&key), old) {
                (Some(_), Some((old_key, _))) => {
                    Err(format!("parameters {key} and {old_key} are two spellings of one key"))
                }
                (new, old) => Ok((
                    new.or(old).map(|(key, text)| Template::parse(key, text)).transpose()?,
                    key,
                )),
            }
        };
        match (half("namespace", "Namespace")?, half("name", "Name")?) {
            ((None, _), (None, _)) => Ok(None),
            ((Some(namespace), _), (Some(name), _)) => {
                // A claim's owner must not get to choose the namespace that a secret is read from.
                if namespace
                    .pieces
                    .iter()
                    .any(|piece| matches!(piece, Piece::ClaimName | Piece::Annotation(_)))
                {
                    return Err(format!(
                        "parameter {} may use only ${{pv.name}} and ${{pvc.namespace}}",
                        namespace.key
                    ));
                }
                Ok(Some(Self { namespace, name }))
            }
            ((Some(set), _), (None, missing)) | ((None, missing), (Some(set), _)) => {
                Err(format!("parameter {} is set without {missing}", set.key))
            }
        }
    }

    fn resolve(&self, tokens: &Tokens) -> Result<ObjectKey, String> {
        let (namespace, name) = (self.namespace.resolve(tokens)?, self.name.resolve(tokens)?);
        if !is_namespace(&namespace) {
            return Err(format!(
                "parameter {} does not give a valid namespace",
                self.namespace.key
            ));
        }
        if !is_secret_name(&name) {
            return Err(format!("parameter {} does not give a valid secret name", self.name.key));
        }
        Ok(ObjectKey::new(namespace, name))
    }
}

impl Template {
    fn parse(key: &str, text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err(format!("parameter {key} is empty"));
        }
        let (mut pieces, mut rest) = (Vec::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            let (token, after) = after
                .split_once('}')
                .ok_or_else(|| format!("parameter {key} has a ${{ that is not closed"))?;
            let annotation = token
                .strip_prefix("pvc.annotations['")
                .and_then(|quoted| quoted.strip_suffix("']"));
            let piece = match (token, annotation) {
                ("pv.name", _) => Piece::VolumeName,
                ("pvc.namespace", _) => Piece::ClaimNamespace,
                ("pvc.name", _) => Piece::ClaimName,
                (_, Some(annotation)) => Piece::Annotation(annotation.to_owned()),
                _ => return Err(format!("parameter {key} has the unknown token ${{{token}}}")),
            };
            pieces.extend([Piece::Text(before.to_owned()), piece]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.to_owned()));
        Ok(Self { key: key.to_owned(), pieces })
    }

    fn resolve(&self, tokens: &Tokens) -> Result<String, String> {
        let missing = |name| format!("parameter {} needs the claim's annotation {name}", self.key);
        let pieces = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text.as_str()),
            Piece::VolumeName => Ok(tokens.volume),
            Piece::ClaimNamespace => Ok(tokens.claim.namespace.as_str()),
            Piece::ClaimName => Ok(tokens.claim.name.as_str()),
            Piece::Annotation(name) => {
                tokens.annotations.get(name).map(String::as_str).ok_or_else(|| missing(name))
            }
        });
        pieces.collect()
    }
}

pub(super) fn is_namespace(text: &str) -> bool {
    text.len() <= 63 && is_dns_label(text)
}

pub(super) fn is_secret_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty()
        && text.bytes().all(is_allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn resolve(pairs: &[(&str, &str)]) -> Result<BTreeMap<SecretKind, ObjectKey>, String> {
        let key = |key: &str| {
            if key.starts_with("csi") { key.to_owned() } else { format!("{RESERVED_PREFIX}{key}") }
        };
        let parameters = pairs.iter().map(|&(name, value)| (key(name), value.to_owned())).collect();
        let annotations = [("team/key".to_owned(), "blue".to_owned())].into();
        Secrets::parse(&parameters)?.resolve_all(&Tokens {
            volume: "pvc-1",
            claim: &ObjectKey::new("ns", "data"),
            annotations: &annotations,
        })
    }

    #[test]
    fn a_secrets_own_keys_override_the_default_keys_and_templates_are_filled_in() {
        let secrets = resolve(&[
            ("secret-name", "${pvc.name}.${pvc.annotations['team/key']}"),
            ("secret-namespace", "${pvc.namespace}"),
            ("csiNodeStageSecretName", "for-${pv.name}"),
            ("node-stage-secret-namespace", "system"),
        ])
        .unwrap();
        assert_eq!(secrets.len(), KINDS.len());
        assert_eq!(secrets[&SecretKind::ControllerModify], ObjectKey::new("ns", "data.blue"));
        assert_eq!(secrets[&SecretKind::NodeStage], ObjectKey::new("system", "for-pvc-1"));
    }

    #[test]
    fn a_fault_names_its_parameter() {
        let pair = |name, namespace| {
            vec![("provisioner-secret-name", name), ("provisioner-secret-namespace", namespace)]
        };
        let cases = [
            (
                vec![("provisioner-secret-name", "a")],
                "without csi.storage.k8s.io/provisioner-secret-namespace",
            ),
            ([pair("a", "b"), vec![("csiProvisionerSecretName", "a")]].concat(), "two spellings"),
            (pair("", "b"), "provisioner-secret-name is empty"),
            (pair("${pvc.uid}", "b"), "unknown token ${pvc.uid}"),
            (pair("${pvc.name", "b"), "not closed"),
            (pair("a", "${pvc.name}"), "may use only"),
            (pair("${pvc.annotations['other']}", "b"), "annotation other"),
            (pair("Upper", "b"), "valid secret name"),
            (pair("a", "b.c"), "valid namespace"),
        ];
        for (pairs, complaint) in cases {
            let error = resolve(&pairs).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn any_template_gives_an_addressable_secret_or_an_error(name in r"(\$\{|\}|pv\.name|pvc\.name|[a-z./%é-]){0,8}") {
            let secrets = resolve(&[("secret-name", &name), ("secret-namespace", "ns")]).unwrap_or_default();
            prop_assert!(secrets.values().all(ObjectKey::is_addressable));
        }
    }
}
