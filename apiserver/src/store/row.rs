//! One row, encoded once and shared by every list and watcher.

use std::any::Any;
use std::io::Write;
use std::ops::Range;

use chandler_crds::{Cell, Live, Packed, Portable, Served};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Selectable, Version};
use crate::kind::Kind;

/// A row's namespace and name, by which rows sort. A cluster-scoped kind has an empty namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key {
    pub namespace: Box<str>,
    pub name: Box<str>,
}

impl Key {
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self { namespace: namespace.unwrap_or_default().into(), name: name.into() }
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace.as_deref(), metadata.name.as_deref().unwrap_or_default())
    }
}

/// The part of [`Served`] that a Table needs, as a trait object.
trait Tabular: Any + Send + Sync {
    fn table_cells(&self, now: Timestamp) -> Vec<Cell>;
}

impl<T: Served> Tabular for T {
    fn table_cells(&self, now: Timestamp) -> Vec<Cell> {
        self.cells(now)
    }
}

/// Where a row's Table cells come from.
enum Content {
    Kept(Box<dyn Tabular>),
    /// The row is decoded again for each Table, since keeping it would take three times the memory.
    Decoded {
        figure: Mutex<Live<i64>>,
        cells: fn(&Row, Timestamp) -> Vec<Cell>,
    },
}

/// A row's JSON, and what selectors and Tables read.
///
/// The JSON lacks the kind, the API version and the resource version, which are spliced in as it is
/// written: a `DELETED` event carries old content under a new version, and needs no second encoding.
pub(crate) struct Row {
    pub selectable: Selectable,
    content: Content,
    json: Packed,
    /// Where in the JSON the value of `metadata` is.
    metadata: Range<u32>,
}

impl Row {
    pub fn kept<T: Served>(
        row: T,
        selectable: Selectable,
        json: Packed,
    ) -> Result<Self, serde_json::Error> {
        Self::assemble(json, selectable, Content::Kept(Box::new(row)))
    }

    pub fn portable<T: Portable>(
        selectable: Selectable,
        json: Packed,
        figure: Live<i64>,
    ) -> Result<Self, serde_json::Error> {
        let content = Content::Decoded {
            figure: Mutex::new(figure),
            cells: |row, now| row.decode::<T>().map(|row| row.cells(now)).unwrap_or_default(),
        };
        Self::assemble(json, selectable, content)
    }

    fn assemble(
        json: Packed,
        selectable: Selectable,
        content: Content,
    ) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        if selectable.key.name.is_empty() {
            return Err(serde::de::Error::missing_field("metadata.name"));
        }
        let text = json.unpack();
        let found = serde_json::from_slice::<Object>(&text)?.metadata.get();
        let start = found.as_ptr().addr() - text.as_ptr().addr();
        let place = |at: usize| u32::try_from(at).map_err(serde::de::Error::custom);
        let metadata = place(start)?..place(start + found.len())?;
        Ok(Self { selectable, content, json, metadata })
    }

    pub fn decode<T: Portable>(&self) -> Option<T> {
        let mut row: T = serde_json::from_slice(&self.json.unpack()).ok()?;
        if let Content::Decoded { figure, .. } = &self.content {
            row.set_figure(&figure.lock());
        }
        Some(row)
    }

    pub fn holds<T: Served>(&self, row: &T) -> bool {
        match &self.content {
            Content::Kept(kept) => (&**kept as &dyn Any).downcast_ref() == Some(row),
            Content::Decoded { .. } => false,
        }
    }

    /// Takes the moving figure of `newer` if nothing else differs, and tells whether it did.
    pub fn absorb(&self, newer: &Self) -> bool {
        match (&self.content, &newer.content) {
            (Content::Decoded { figure, .. }, Content::Decoded { figure: newer_figure, .. })
                if self.json.unpack() == newer.json.unpack() =>
            {
                *figure.lock() = newer_figure.lock().clone();
                true
            }
            _ => false,
        }
    }

    pub fn key(&self) -> &Key {
        &self.selectable.key
    }

    pub fn table_cells(&self, now: Timestamp) -> Vec<Cell> {
        match &self.content {
            Content::Kept(row) => row.table_cells(now),
            Content::Decoded { cells, .. } => cells(self, now),
        }
    }

    pub fn write_object(&self, kind: &Kind, version: Version, out: &mut Vec<u8>) {
        let json = self.json.unpack();
        // Kinds and API versions hold nothing that JSON must escape.
        for part in [r#"{"kind":""#, kind.name, r#"","apiVersion":""#, &kind.api_version, r#"","#] {
            out.extend_from_slice(part.as_bytes());
        }
        let (before, rest) = json.split_at(self.metadata.start as usize);
        out.extend_from_slice(&before[1..]);
        write_versioned(rest, version, out);
    }

    pub fn write_metadata(&self, version: Version, out: &mut Vec<u8>) {
        let Range { start, end } = self.metadata;
        write_versioned(&self.json.unpack()[start as usize..end as usize], version, out);
    }
}

/// Writes JSON that begins with a row's metadata, and adds the version to that.
fn write_versioned(json: &[u8], version: Version, out: &mut Vec<u8>) {
    // Writing to a Vec cannot fail. The comma is safe because every row has a name.
    let _ = write!(out, r#"{{"resourceVersion":"{version}","#);
    out.extend_from_slice(&json[1..]);
}
