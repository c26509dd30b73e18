//! Objects are plain JSON, so that a test reads like the manifest it stands for.

use serde_json::Value;

/// Shorthands for a Kubernetes object held as JSON.
pub trait Object: Sized {
    /// The object with a JSON merge patch applied; `null` removes a field.
    #[must_use]
    fn with(self, patch: Value) -> Self;

    /// The string at a JSON pointer, or an empty one.
    fn text(&self, pointer: &str) -> &str;

    /// The items of the list at a JSON pointer, or none.
    fn items(&self, pointer: &str) -> &[Value];

    /// An annotation's value.
    fn annotation(&self, key: &str) -> Option<&str>;

    /// `metadata.name`.
    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    /// `metadata.uid`.
    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    /// `metadata.finalizers`.
    fn finalizers(&self) -> Vec<&str> {
        self.items("/metadata/finalizers").iter().filter_map(Value::as_str).collect()
    }

    /// The condition of this type in `status.conditions`.
    fn condition(&self, kind: &str) -> Option<&Value> {
        self.items("/status/conditions").iter().find(|condition| condition["type"] == kind)
    }
}

impl Object for Value {
    fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self, &patch);
        self
    }

    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }
}
