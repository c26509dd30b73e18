//! Turns the JSON Schemas of schemars into the narrow dialect that Kubernetes clients read.
//!
//! Our v2 document is merged into the cluster's, which strict parsers read: one `anyOf`, `const`
//! or `nullable` from us would break them for every group. And `kubectl explain` follows neither
//! `anyOf` nor `oneOf`. So only keywords that are known to be safe are carried over.

use chandler_crds::VERSION;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::kind::Kind;

pub(super) const GROUP_VERSION_KIND: &str = "x-kubernetes-group-version-kind";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Swagger 2.0.
    V2,
    /// OpenAPI 3.0.
    V3,
}

/// The schemas of a group's kinds, and of every type that they refer to.
pub(super) struct Schemas {
    dialect: Dialect,
    /// The group reversed, and the version: `dev.chandler.live.v1alpha1`.
    prefix: String,
    /// The schemas as schemars generated them, under the names that it chose.
    raw: Map<String, Value>,
}

impl Schemas {
    pub fn new(group: &str, kinds: &[&Kind], dialect: Dialect) -> Self {
        let mut generator = SchemaSettings::draft07().for_serialize().into_generator();
        let mut raw = Map::new();
        for kind in kinds {
            let object = (kind.schema)(&mut generator).to_value();
            let mut metadata = generator.subschema_for::<ListMeta>().to_value();
            metadata["description"] = "Standard list metadata.".into();
            let items = json!({"$ref": kind.name});
            let list = json!({
                "description": format!("{0}List is a list of {0} objects.", kind.name),
                "type": "object",
                "required": ["items"],
                "properties": {
                    "metadata": metadata,
                    "items": {"description": "The rows.", "type": "array", "items": items},
                },
            });
            for (name, schema) in [(kind.name.to_owned(), object), (list_name(kind), list)] {
                raw.insert(name.clone(), with_type_fields(schema, group, &name));
            }
        }
        for (name, mut part) in generator.take_definitions(false) {
            // `kubectl explain` prints a field's description and then its type's, which for our
            // own types say the same.
            let is_own_type = !name.contains('.');
            if is_own_type && let Some(part) = part.as_object_mut() {
                part.remove("description");
            }
            raw.insert(name, part);
        }
        let prefix = group.rsplit('.').chain([VERSION]).collect::<Vec<_>>().join(".");
        Self { dialect, prefix, raw }
    }

    /// Every named schema. Enums are left out, because they are inlined where they are used.
    pub fn definitions(&self) -> Map<String, Value> {
        let named = self.raw.iter().filter(|(_, schema)| !is_enum(schema));
        named.map(|(name, schema)| (self.public_name(name), self.convert(schema))).collect()
    }

    pub fn reference(&self, name: &str) -> Value {
        let section = match self.dialect {
            Dialect::V2 => "definitions",
            Dialect::V3 => "components/schemas",
        };
        json!({"$ref": format!("#/{section}/{}", self.public_name(name))})
    }

    /// In v2 even ObjectMeta takes our prefix: the cluster's document has its own under the
    /// standard name, which differs from ours in any other release.
    fn public_name(&self, name: &str) -> String {
        match (name.rsplit_once('.'), self.dialect) {
            (Some(_), Dialect::V3) => name.to_owned(),
            (Some((_, short)), Dialect::V2) => format!("{}.meta.{short}", self.prefix),
            (None, _) => format!("{}.{name}", self.prefix),
        }
    }

    fn convert(&self, schema: &Value) -> Value {
        let description = schema["description"].as_str().map(unwrap_lines);
        let mut alternatives = schema["anyOf"].as_array().into_iter().flatten();
        let schema = alternatives.find(|schema| schema["type"] != "null").unwrap_or(schema);
        let target = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next());
        let mut converted = match target.and_then(|name| self.raw.get_key_value(name)) {
            Some((_, target)) if is_enum(target) => return enumeration(target, description),
            // OpenAPI 3.0 ignores whatever stands beside a reference.
            Some((name, _)) if self.dialect == Dialect::V3 && description.is_some() => {
                json!({"allOf": [self.reference(name)]})
            }
            Some((name, _)) => self.reference(name),
            None => self.convert_inline(schema),
        };
        if let Some(description) = description {
            converted["description"] = description.into();
        }
        converted
    }

    fn convert_inline(&self, schema: &Value) -> Value {
        let mut converted = Map::new();
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let value = match (keyword.as_str(), value) {
                ("type", Value::Array(types)) => json!(types.iter().find(|name| *name != "null")),
                ("format", Value::String(format)) if format.starts_with("uint") => "int64".into(),
                ("type" | "format" | "required" | GROUP_VERSION_KIND, _) => value.clone(),
                ("items" | "additionalProperties", Value::Object(_)) => self.convert(value),
                ("properties", Value::Object(fields)) => {
                    fields.iter().map(|(name, field)| (name, self.convert(field))).collect()
                }
                // Quantities, which we always write as strings.
                ("x-kubernetes-int-or-string", _) => return json!({"type": "string"}),
                _ => continue,
            };
            converted.insert(keyword.clone(), value);
        }
        converted.into()
    }
}

pub(super) fn list_name(kind: &Kind) -> String {
    format!("{}List", kind.name)
}

pub(super) fn group_version_kind(group: &str, kind: &str) -> Value {
    json!({"group": group, "version": VERSION, "kind": kind})
}

fn with_type_fields(mut schema: Value, group: &str, kind: &str) -> Value {
    let text = |description: String| json!({"type": "string", "description": description});
    schema["properties"]["apiVersion"] = text(format!("Always {group}/{VERSION}."));
    schema["properties"]["kind"] = text(format!("Always {kind}."));
    schema[GROUP_VERSION_KIND] = json!([group_version_kind(group, kind)]);
    schema
}

fn is_enum(schema: &Value) -> bool {
    schema["oneOf"].is_array() || schema["enum"].is_array()
}

/// An enum as a string schema. As in built-in types, the description explains each value.
fn enumeration(schema: &Value, description: Option<String>) -> Value {
    let mut values = schema["enum"].as_array().cloned().unwrap_or_default();
    let mut description = description.unwrap_or_default() + "\n\nPossible enum values:";
    for variant in schema["oneOf"].as_array().into_iter().flatten() {
        values.extend(variant["enum"].as_array().into_iter().flatten().cloned());
        if let Some(value) = variant.get("const") {
            let meaning = unwrap_lines(variant["description"].as_str().unwrap_or_default());
            description += &format!("\n - `{value}` {meaning}");
            values.push(value.clone());
        }
    }
    json!({"type": "string", "enum": values, "description": description})
}

/// Joins the lines of a wrapped doc comment, and keeps its paragraphs.
fn unwrap_lines(text: &str) -> String {
    let paragraphs: Vec<_> = text.split("\n\n").map(|lines| lines.replace('\n', " ")).collect();
    paragraphs.join("\n\n")
}
