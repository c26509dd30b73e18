//! The OpenAPI documents: paths and operations around the schemas.

use chandler_crds::VERSION;
use serde_json::{Map, Value, json};

use super::schema::{Dialect, GROUP_VERSION_KIND, Schemas, group_version_kind, list_name};
use crate::kind::Kind;

/// The name, type and meaning of each query parameter of a list.
const LIST_PARAMETERS: &[(&str, &str, &str)] = &[
    ("allowWatchBookmarks", "boolean", "Lets a watch send BOOKMARK events."),
    ("continue", "string", "The token from the previous page of this list."),
    ("fieldSelector", "string", "Keeps the rows whose fields match."),
    ("labelSelector", "string", "Keeps the rows whose labels match."),
    ("limit", "integer", "The most rows on one page."),
    ("resourceVersion", "string", "The version to list at, or to watch from."),
    ("resourceVersionMatch", "string", "How resourceVersion applies: Exact or NotOlderThan."),
    ("sendInitialEvents", "boolean", "Starts a watch with the present rows and a bookmark."),
    ("timeoutSeconds", "integer", "Ends a watch after this time."),
    ("watch", "boolean", "Streams changes in place of a list."),
];

pub(super) fn document(group: &str, kinds: &[&Kind], dialect: Dialect) -> Value {
    let schemas = Schemas::new(group, kinds, dialect);
    let mut paths = Map::new();
    for kind in kinds {
        let scopes: &[bool] = if kind.is_namespaced() { &[true, false] } else { &[false] };
        for &in_namespace in scopes {
            let operation = Operation { kind, in_namespace, schemas: &schemas, dialect };
            paths.insert(operation.collection_path(), operation.list());
            if in_namespace == kind.is_namespaced() {
                paths.insert(operation.collection_path() + "/{name}", operation.get());
            }
        }
    }
    // `json!` would copy them.
    let (mut document, definitions) = (json!({}), schemas.definitions().into());
    match dialect {
        Dialect::V2 => {
            document["swagger"] = "2.0".into();
            document["definitions"] = definitions;
        }
        Dialect::V3 => {
            document["openapi"] = "3.0.0".into();
            document["components"]["schemas"] = definitions;
        }
    }
    document["info"] = json!({"title": group, "version": VERSION});
    document["paths"] = paths.into();
    document
}

struct Operation<'a> {
    kind: &'a Kind,
    in_namespace: bool,
    schemas: &'a Schemas,
    dialect: Dialect,
}

impl Operation<'_> {
    fn collection_path(&self) -> String {
        let namespace = if self.in_namespace { "/namespaces/{namespace}" } else { "" };
        format!("/apis/{}{namespace}/{}", self.kind.api_version, self.kind.plural)
    }

    fn list(&self) -> Value {
        let parameters = LIST_PARAMETERS.iter().map(|p| self.parameter("query", *p)).collect();
        let description = format!("list or watch objects of kind {}", self.kind.name);
        self.path_item(("list", "list"), &description, &list_name(self.kind), parameters)
    }

    fn get(&self) -> Value {
        let name = self.parameter("path", ("name", "string", "The name of the row."));
        let description = format!("read the specified {}", self.kind.name);
        self.path_item(("get", "read"), &description, self.kind.name, vec![name])
    }

    fn path_item(
        &self,
        (action, id_verb): (&str, &str),
        description: &str,
        reply: &str,
        mut parameters: Vec<Value>,
    ) -> Value {
        if self.in_namespace {
            parameters.push(self.parameter("path", ("namespace", "string", "The namespace.")));
        }
        let schema = self.schemas.reference(reply);
        let mut operation = match self.dialect {
            Dialect::V2 => {
                json!({"produces": ["application/json"], "responses": {"200": {"schema": schema}}})
            }
            Dialect::V3 => {
                json!({"responses": {"200": {"content": {"application/json": {"schema": schema}}}}})
            }
        };
        operation["responses"]["200"]["description"] = "OK".into();
        operation["description"] = description.into();
        operation["operationId"] = self.id(id_verb).into();
        operation["x-kubernetes-action"] = action.into();
        operation[GROUP_VERSION_KIND] = group_version_kind(&self.kind.group, self.kind.name);
        json!({"get": operation, "parameters": parameters})
    }

    /// Such as `listLiveChandlerDevV1alpha1NamespacedProvision`: unique in the merged document.
    fn id(&self, verb: &str) -> String {
        let words = self.kind.api_version.split(['.', '-', '/']).flat_map(|word| {
            word.char_indices().map(|(at, c)| if at == 0 { c.to_ascii_uppercase() } else { c })
        });
        let (before, after) = match (self.in_namespace, self.kind.is_namespaced()) {
            (true, _) => ("Namespaced", ""),
            (false, true) => ("", "ForAllNamespaces"),
            (false, false) => ("", ""),
        };
        format!("{verb}{}{before}{}{after}", String::from_iter(words), self.kind.name)
    }

    fn parameter(
        &self,
        location: &str,
        (name, value_type, description): (&str, &str, &str),
    ) -> Value {
        let mut parameter = json!({
            "name": name, "in": location, "description": description, "required": location == "path",
        });
        match self.dialect {
            Dialect::V2 => parameter["type"] = value_type.into(),
            Dialect::V3 => parameter["schema"] = json!({"type": value_type}),
        }
        parameter
    }
}

#[cfg(test)]
mod tests {
    use chandler_crds::{
        CSIStorageCapacity, Provision, SnapshotOperation, StoragePool, TopologySegment,
        VolumeOperation, WorkQueue,
    };

    use super::*;

    fn of_all_kinds(dialect: Dialect) -> Value {
        let kinds = [
            Kind::of::<CSIStorageCapacity>,
            Kind::of::<Provision>,
            Kind::of::<SnapshotOperation>,
            Kind::of::<StoragePool>,
            Kind::of::<TopologySegment>,
            Kind::of::<VolumeOperation>,
            Kind::of::<WorkQueue>,
        ];
        document("live.example", &kinds.map(|of| of("live.example")).each_ref(), dialect)
    }

    fn objects(value: &Value) -> Vec<&Map<String, Value>> {
        match value {
            Value::Object(map) => map.values().flat_map(objects).chain([map]).collect(),
            Value::Array(items) => items.iter().flat_map(objects).collect(),
            _ => Vec::new(),
        }
    }

    #[test]
    fn every_field_has_a_description_and_a_type_and_every_reference_resolves() {
        for document in [Dialect::V2, Dialect::V3].map(of_all_kinds) {
            for object in objects(&document) {
                if let Some(Value::String(target)) = object.get("$ref") {
                    assert!(document.pointer(&target[1..]).is_some(), "{target} dangles");
                }
                let fields = object.get("properties").and_then(Value::as_object);
                for (name, field) in fields.into_iter().flatten() {
                    assert!(field["description"].as_str() > Some(""), "{name}: {field}");
                    let typed = field["type"].is_string() || field["$ref"].is_string();
                    assert!(typed || field["allOf"][0]["$ref"].is_string(), "{name}: {field}");
                }
            }
        }
    }

    #[test]
    fn v2_is_strict_and_defines_only_names_of_its_own() {
        let document = of_all_kinds(Dialect::V2);
        for keyword in ["nullable", "allOf", "anyOf", "oneOf", "const"] {
            assert!(objects(&document).iter().all(|o| !o.contains_key(keyword)), "{keyword}");
        }
        for name in document["definitions"].as_object().unwrap().keys() {
            assert!(name.starts_with("example.live.v1alpha1."), "{name}");
        }
    }

    #[test]
    fn an_enum_is_inlined_and_describes_each_value() {
        let document = of_all_kinds(Dialect::V3);
        let status = &document["components"]["schemas"]["example.live.v1alpha1.CapacityStatus"];
        let state = &status["properties"]["state"];
        assert_eq!(state["enum"], json!(["Fresh", "Stale", "Unknown"]));
        assert!(state["description"].as_str().unwrap().contains("`\"Fresh\"` The last poll"));
    }
}
