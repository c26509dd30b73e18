//! A served kind with its Rust type erased, so that the server is compiled once for all kinds.

use chandler_crds::{Column, Scope, Served, VERSION};
use schemars::{Schema, SchemaGenerator};

/// What discovery, OpenAPI and the encoders know about a kind.
pub(crate) struct Kind {
    pub group: String,
    pub api_version: String,
    pub name: &'static str,
    pub plural: &'static str,
    pub short_names: &'static [&'static str],
    pub scope: Scope,
    pub columns: &'static [Column],
    pub fields: &'static [&'static str],
    pub schema: fn(&mut SchemaGenerator) -> Schema,
}

impl Kind {
    pub fn of<T: Served>(group: &str) -> Self {
        Self {
            group: group.to_owned(),
            api_version: format!("{group}/{VERSION}"),
            name: T::KIND,
            plural: T::PLURAL,
            short_names: T::SHORT_NAMES,
            scope: T::SCOPE,
            columns: T::COLUMNS,
            fields: T::FIELDS,
            schema: T::json_schema,
        }
    }

    pub fn is_namespaced(&self) -> bool {
        self.scope == Scope::Namespaced
    }
}
