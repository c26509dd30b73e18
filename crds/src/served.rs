//! What the API server needs to know about a kind.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use crate::format_age;

/// A kind that is served from memory.
///
/// A row serializes without `apiVersion` and `kind`: the group is chosen at run time, so the
/// server adds both, and it owns `metadata.resourceVersion`. Equal rows cause no watch event.
pub trait Served: Clone + PartialEq + Serialize + JsonSchema + Send + Sync + 'static {
    /// The kind, such as `Provision`. In lower case it is the singular resource name.
    const KIND: &'static str;
    /// The plural resource name.
    const PLURAL: &'static str;
    /// Short names for kubectl.
    const SHORT_NAMES: &'static [&'static str];
    /// Whether rows live in namespaces.
    const SCOPE: Scope;
    /// The Table columns, name first.
    const COLUMNS: &'static [Column];
    /// The fields that a selector may name besides `metadata.name` and `metadata.namespace`.
    const FIELDS: &'static [&'static str];

    /// The row's metadata.
    fn metadata(&self) -> &ObjectMeta;
    /// The row's metadata, for the server to stamp.
    fn metadata_mut(&mut self) -> &mut ObjectMeta;
    /// The value of one of [`Self::FIELDS`]; `None` when the row leaves it unset.
    fn field(&self, path: &str) -> Option<Cow<'_, str>>;
    /// One cell for each of [`Self::COLUMNS`], as they read at `now`.
    fn cells(&self, now: Timestamp) -> Vec<Cell>;
}

/// Where a kind's rows live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scope {
    /// In no namespace.
    Cluster,
    /// Each in one namespace.
    Namespaced,
}

/// One column of a kind's Table.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// The heading.
    pub name: &'static str,
    /// What its cells hold.
    pub cell_type: ColumnType,
    /// What the column means.
    pub description: &'static str,
    /// Whether it shows only with `-o wide`.
    pub wide: bool,
}

/// What a column's cells hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    /// The row's name.
    Name,
    /// Text.
    Text,
    /// A count.
    Integer,
}

impl Column {
    /// The first column of every Table.
    pub const NAME: Self = Self::new("Name", ColumnType::Name, "The name of the row.");
    /// The time since the row's creation.
    pub const AGE: Self = Self::text("Age", "How long ago the row appeared.");
    /// Where the row came from.
    pub(crate) const SOURCE: Self = Self::text("Source", "Where the row came from.").wide();
    /// The row's driver.
    pub(crate) const DRIVER: Self = Self::text("Driver", "The CSI driver.").wide();

    /// A column of text.
    pub const fn text(name: &'static str, description: &'static str) -> Self {
        Self::new(name, ColumnType::Text, description)
    }

    /// A column of counts.
    pub const fn integer(name: &'static str, description: &'static str) -> Self {
        Self::new(name, ColumnType::Integer, description)
    }

    /// The same column, shown only with `-o wide`.
    pub const fn wide(self) -> Self {
        Self { wide: true, ..self }
    }

    const fn new(name: &'static str, cell_type: ColumnType, description: &'static str) -> Self {
        Self { name, cell_type, description, wide: false }
    }
}

/// One cell of a Table row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Cell {
    /// Text, printed as it is.
    Text(String),
    /// A count.
    Integer(u64),
}

impl Cell {
    /// Text, or kubectl's `<none>`.
    pub(crate) fn optional(text: Option<impl Into<String>>) -> Self {
        Self::Text(text.map_or_else(|| "<none>".to_owned(), Into::into))
    }

    /// Text cut to `width` characters, so that one long value cannot widen the whole table.
    pub(crate) fn clipped(text: Option<&str>, width: usize) -> Self {
        Self::optional(text.map(|text| crate::text::clip(text, width)))
    }

    /// A node's name. A long one loses its domain first, which all nodes tend to share.
    pub(crate) fn node(name: Option<&str>, width: usize) -> Self {
        let host = name.map(|name| match name.split_once('.') {
            Some((host, _)) if name.len() > width && host.parse::<u8>().is_err() => host,
            _ => name,
        });
        Self::clipped(host, width)
    }

    pub(crate) fn name(metadata: &ObjectMeta) -> Self {
        Self::optional(metadata.name.as_deref())
    }

    pub(crate) fn source(metadata: &ObjectMeta) -> Self {
        let source =
            metadata.annotations.as_ref().and_then(|all| all.get(crate::SOURCE_ANNOTATION));
        source.map_or("controller", String::as_str).into()
    }

    pub(crate) fn age(metadata: &ObjectMeta, now: Timestamp) -> Self {
        let created = metadata.creation_timestamp.as_ref();
        Self::optional(created.map(|created| format_age(now.duration_since(created.0))))
    }

    pub(crate) fn size(
        size: Option<&k8s_openapi::apimachinery::pkg::api::resource::Quantity>,
    ) -> Self {
        let bytes = size.and_then(|size| crate::quantity::parse(&size.0).ok());
        Self::optional(bytes.map(crate::format_size))
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// Implements the two metadata accessors of [`Served`] for a type with a `metadata` field.
macro_rules! metadata_accessors {
    () => {
        fn metadata(&self) -> &ObjectMeta {
            &self.metadata
        }

        fn metadata_mut(&mut self) -> &mut ObjectMeta {
            &mut self.metadata
        }
    };
}
pub(crate) use metadata_accessors;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_node_name_loses_its_domain_unless_it_is_an_address() {
        let cases = [
            ("a.example", "a.example"),
            ("ip-10-0-1-34.ec2.internal", "ip-10-0-1-34"),
            ("192.168.100.123", "192.1..0.123"),
        ];
        for (name, cell) in cases {
            assert_eq!(Cell::node(Some(name), 12), cell.into());
        }
    }
}
