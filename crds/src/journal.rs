//! The `ProvisionJournal` kind: CreateVolume requests that may have made a volume with no PV.
//!
//! The schema fixes only the envelope. An entry's fields are opaque to kube-apiserver, so an
//! older CRD never prunes what a newer Chandler wrote; `formatVersion` says how to read them.

pub use envelope::{ProvisionJournal, ProvisionJournalSpec};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// The format that this version writes, and the only one it reads.
pub const FORMAT_VERSION: u32 = 1;

/// An annotation on a journal object: the volume names, comma-separated, whose entries an
/// operator gives up on.
pub const ABANDON_ANNOTATION: &str = "chandler.dev/abandon";

/// The CustomResourceDefinitions that Chandler uses.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    vec![ProvisionJournal::crd()]
}

mod envelope {
    use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
    use serde::{Deserialize, Serialize};

    /// The open requests of one batch, and who may replay them.
    #[derive(kube::CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "chandler.dev", version = "v1alpha1", kind = "ProvisionJournal", namespaced)]
    #[kube(
        doc = "ProvisionJournal holds CreateVolume requests that have no PersistentVolume yet. Chandler replays them after a crash; deleting one by hand can leak volumes."
    )]
    #[kube(printcolumn = r#"{"name":"Driver","type":"string","jsonPath":".spec.driver"}"#)]
    #[kube(printcolumn = r#"{"name":"Node","type":"string","jsonPath":".spec.node"}"#)]
    #[kube(
        printcolumn = r#"{"name":"First Volume","type":"string","jsonPath":".spec.entries[0].volumeName"}"#
    )]
    #[kube(
        printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
    )]
    #[serde(rename_all = "camelCase")]
    pub struct ProvisionJournalSpec {
        /// How to read the entries. A version of Chandler that does not know it leaves the object alone.
        pub format_version: u32,
        /// The CSI driver that may replay the entries.
        pub driver: String,
        /// In per-node mode, the node that may replay the entries.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub node: Option<String>,
        /// The requests. Each names its secret and never holds a secret's values.
        #[serde(default)]
        #[schemars(schema_with = "opaque_objects")]
        pub entries: Vec<serde_json::Value>,
        /// The lists of topology terms that entries refer to by index.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        #[schemars(schema_with = "opaque_objects")]
        pub topologies: Vec<serde_json::Value>,
    }

    fn opaque_objects(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "array",
            "items": { "type": "object", "x-kubernetes-preserve-unknown-fields": true },
        })
    }
}
