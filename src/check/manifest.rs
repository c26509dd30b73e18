//! Reads Kubernetes objects from YAML or JSON, as kubectl, Helm and Kustomize write them.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// The kinds of workload.
pub(super) const KINDS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

/// The objects in a file, or on standard input for `-`.
pub(super) fn read(path: &Path) -> Result<Vec<Value>> {
    let bytes = || {
        if path != "-" {
            return std::fs::read(path);
        }
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    };
    let objects = bytes().map_err(Into::into).and_then(|bytes| parse(&bytes));
    objects.with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    // kubectl lets a repeated key pass, and a chart's CRDs can outgrow the default budget.
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        budget: None,
        with_snippet: false,
    };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&decode(bytes)?, options)
        .map_err(|error| anyhow!("{error}"))?;
    let mut objects = Vec::new();
    for (index, mut document) in documents.into_iter().enumerate() {
        match (document.get_mut("items").map(Value::take), document.get("kind")) {
            (Some(Value::Array(items)), _) => objects.extend(items),
            (_, Some(_)) => objects.push(document),
            _ if document.is_null() => {}
            _ => bail!("document {} has no kind, so it is not a Kubernetes object", index + 1),
        }
    }
    objects.iter().try_for_each(check_kind)?;
    Ok(objects)
}

/// An object with a mistyped kind would be passed over in silence, and so be missing from the check.
fn check_kind(object: &Value) -> Result<()> {
    const OTHERS: [&str; 5] =
        ["Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding", "CSIDriver"];
    let kind = text(object, "/kind");
    let is_word = kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let is_miscased = |known: &&str| *known != kind && known.eq_ignore_ascii_case(kind);
    ensure!(
        is_word && !KINDS.iter().chain(&OTHERS).any(is_miscased),
        "the kind {kind:?} of {:?} is misspelt",
        name(object)
    );
    Ok(())
}

/// PowerShell's `>` writes UTF-16. Stray bytes of other encodings can only be in comments.
fn decode(bytes: &[u8]) -> Result<String> {
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match bytes {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => return Ok(String::from_utf8_lossy(bytes).into_owned()),
    };
    let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
    Ok(String::from_utf16(&units)?)
}

/// The string at a JSON pointer, or an empty one.
pub(super) fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The items of the list at a JSON pointer, or none.
pub(super) fn items<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub(super) fn name(object: &Value) -> &str {
    text(object, "/metadata/name")
}

/// An object's namespace, or `default` where the manifest leaves it to kubectl.
pub(super) fn namespace<'a>(object: &'a Value, default: &'a str) -> &'a str {
    Some(text(object, "/metadata/namespace")).filter(|own| !own.is_empty()).unwrap_or(default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_lists_and_utf_16_give_the_same_objects() {
        let yaml = "# empty\n---\nkind: A\n---\n---\nkind: X\nkind: B\n";
        let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let list = br#"{"kind": "List", "items": [{"kind": "A"}, {"kind": "B"}]}"#.to_vec();
        for bytes in [yaml.into(), format!("\u{feff}{yaml}").into(), utf16, list] {
            let objects = parse(&bytes).unwrap();
            assert_eq!(objects.iter().map(|o| text(o, "/kind")).collect::<Vec<_>>(), ["A", "B"]);
        }
    }

    #[test]
    fn a_mistyped_kind_is_refused() {
        for kind in ["deployment", "Deployment.", "Ｄeployment", "Clusterrole"] {
            let error = parse(format!("kind: {kind}").as_bytes()).unwrap_err().to_string();
            assert!(error.contains(kind) && error.contains("misspelt"), "{error}");
        }
    }

    #[test]
    fn a_values_file_is_not_taken_for_a_manifest() {
        assert!(parse(b"replicas: 2").unwrap_err().to_string().contains("no kind"));
    }
}
