//! Writes rows as objects, Tables or PartialObjectMetadata, around their shared JSON.

use std::sync::Arc;

use chandler_crds::{Column, ColumnType};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::request::IncludeObject;
use crate::request::accept::Shape;
use crate::store::{Row, UntypedStore, Version};

const METADATA_KIND: &str = "PartialObjectMetadata";

pub(super) struct Encoder {
    store: Arc<UntypedStore>,
    shape: Shape,
    include: IncludeObject,
}

impl Encoder {
    /// What follows the last item of a list.
    pub const LIST_END: &[u8] = b"]}";

    pub fn new(store: Arc<UntypedStore>, shape: Shape, include: IncludeObject) -> Self {
        Self { store, shape, include }
    }

    /// Whether it writes whole objects, whose bytes depend on neither the reader nor the time.
    pub fn is_plain(&self) -> bool {
        matches!(self.shape, Shape::Object)
    }

    /// A list, up to its first item.
    pub fn list_start(&self, metadata: &ListMeta, with_columns: bool, out: &mut Vec<u8>) {
        let kind = &self.store.kind;
        match self.shape {
            Shape::Object => open_object(&format!("{}List", kind.name), &kind.api_version, out),
            Shape::Metadata(version) => open_object("PartialObjectMetadataList", version, out),
            Shape::Table(version) => open_object("Table", version, out),
        }
        write_json(metadata, out);
        if let Shape::Table(_) = self.shape {
            let columns = if with_columns { kind.columns } else { &[] };
            out.extend_from_slice(br#","columnDefinitions":"#);
            write_json(&columns.iter().map(column_definition).collect::<Vec<_>>(), out);
            out.extend_from_slice(br#","rows":["#);
        } else {
            out.extend_from_slice(br#","items":["#);
        }
    }

    /// One item of a list. Table cells are as they read at `now`.
    pub fn item(&self, row: &Row, version: Version, now: Timestamp, out: &mut Vec<u8>) {
        match self.shape {
            Shape::Object => row.write_object(&self.store.kind, version, out),
            Shape::Metadata(api_version) => write_partial(row, version, api_version, out),
            Shape::Table(api_version) => {
                out.extend_from_slice(br#"{"cells":"#);
                write_json(&row.table_cells(now), out);
                out.extend_from_slice(br#","object":"#);
                match self.include {
                    IncludeObject::None => out.extend_from_slice(b"null"),
                    IncludeObject::Metadata => write_partial(row, version, api_version, out),
                    IncludeObject::Object => row.write_object(&self.store.kind, version, out),
                }
                out.push(b'}');
            }
        }
    }

    /// A row by itself, for a get or an event. As a Table it is a list of one.
    pub fn single(&self, row: &Row, version: Version, with_columns: bool, out: &mut Vec<u8>) {
        if let Shape::Table(_) = self.shape {
            self.list_start(&list_metadata(version), with_columns, out);
            self.item(row, version, Timestamp::now(), out);
            out.extend_from_slice(Self::LIST_END);
        } else {
            // Only Table cells depend on the time.
            self.item(row, version, Timestamp::UNIX_EPOCH, out);
        }
    }

    /// The object of a `BOOKMARK` event.
    pub fn bookmark(&self, version: Version, ends_initial_events: bool, out: &mut Vec<u8>) {
        let mut metadata = json!(list_metadata(version));
        if ends_initial_events {
            metadata["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        let object = |kind: &str, api_version: &str| json!({"kind": kind, "apiVersion": api_version, "metadata": metadata});
        match self.shape {
            Shape::Object => {
                write_json(&object(self.store.kind.name, &self.store.kind.api_version), out);
            }
            Shape::Metadata(api_version) => write_json(&object(METADATA_KIND, api_version), out),
            Shape::Table(api_version) => {
                // A Table's own metadata has no annotations, so a row without cells carries them.
                self.list_start(&list_metadata(version), false, out);
                write_json(
                    &json!({"cells": [], "object": object(METADATA_KIND, api_version)}),
                    out,
                );
                out.extend_from_slice(Self::LIST_END);
            }
        }
    }
}

pub(super) fn list_metadata(version: Version) -> ListMeta {
    ListMeta { resource_version: Some(version.to_string()), ..ListMeta::default() }
}

/// An object up to its metadata. Kinds and API versions hold nothing that JSON must escape.
fn open_object(kind: &str, api_version: &str, out: &mut Vec<u8>) {
    for part in [r#"{"kind":""#, kind, r#"","apiVersion":""#, api_version, r#"","metadata":"#] {
        out.extend_from_slice(part.as_bytes());
    }
}

fn write_partial(row: &Row, version: Version, api_version: &str, out: &mut Vec<u8>) {
    open_object(METADATA_KIND, api_version, out);
    row.write_metadata(version, out);
    out.push(b'}');
}

fn write_json(value: &impl Serialize, out: &mut Vec<u8>) {
    // Strings, numbers and string-keyed maps cannot fail to reach a Vec.
    let _ = serde_json::to_writer(out, value);
}

fn column_definition(column: &Column) -> Value {
    let (cell_type, format) = match column.cell_type {
        ColumnType::Name => ("string", "name"),
        ColumnType::Text => ("string", ""),
        ColumnType::Integer => ("integer", ""),
    };
    json!({
        "name": column.name,
        "type": cell_type,
        "format": format,
        "description": column.description,
        "priority": i32::from(column.wide),
    })
}
