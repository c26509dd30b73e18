//! One row, encoded once and shared by every list and watcher.

use std::any::Any;
use std::io::Write;
use std::ops::Range;

use chandler_crds::{Cell, Live, Portable, Served};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Selectable, Version};

/// A row's namespace and name, by which rows sort. A cluster-scoped kind has an empty namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self { namespace: namespace.unwrap_or_default().to_owned(), name: name.to_owned() }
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
/// The JSON lacks the resource version, which is spliced in as it is written: a `DELETED` event
/// carries old content under a new version, and needs no second encoding this way.
pub(crate) struct Row {
    pub selectable: Selectable,
    content: Content,
    json: Box<[u8]>,
    metadata: Range<usize>,
}

impl Row {
    pub fn encode<T: Served>(api_version: &str, row: T) -> Result<Self, serde_json::Error> {
        let (json, selectable) = (to_json(api_version, &row)?, Selectable::of(&row));
        Self::assemble(json, selectable, Content::Kept(Box::new(row)))
    }

    pub fn encode_portable<T: Portable>(
        api_version: &str,
        row: &T,
    ) -> Result<Self, serde_json::Error> {
        let content = Content::Decoded {
            figure: Mutex::new(row.figure()),
            cells: |row, now| row.decode::<T>().map(|row| row.cells(now)).unwrap_or_default(),
        };
        Self::assemble(to_json(api_version, row)?, Selectable::of(row), content)
    }

    fn assemble(
        json: Box<[u8]>,
        selectable: Selectable,
        content: Content,
    ) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        if selectable.name().is_empty() {
            return Err(serde::de::Error::missing_field("metadata.name"));
        }
        let found = serde_json::from_slice::<Object>(&json)?.metadata.get();
        let start = found.as_ptr().addr() - json.as_ptr().addr();
        let metadata = start..start + found.len();
        Ok(Self { selectable, content, json, metadata })
    }

    pub fn decode<T: Portable>(&self) -> Option<T> {
        let mut row: T = serde_json::from_slice(&self.json).ok()?;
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
                if self.json == newer.json =>
            {
                *figure.lock() = newer_figure.lock().clone();
                true
            }
            _ => false,
        }
    }

    pub fn key(&self) -> Key {
        Key::new(Some(self.selectable.namespace()), self.selectable.name())
    }

    pub fn table_cells(&self, now: Timestamp) -> Vec<Cell> {
        match &self.content {
            Content::Kept(row) => row.table_cells(now),
            Content::Decoded { cells, .. } => cells(self, now),
        }
    }

    pub fn write_object(&self, version: Version, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.json[..self.metadata.start]);
        self.write_metadata(version, out);
        out.extend_from_slice(&self.json[self.metadata.end..]);
    }

    pub fn write_metadata(&self, version: Version, out: &mut Vec<u8>) {
        // Writing to a Vec cannot fail. The comma is safe because every row has a name.
        let _ = write!(out, r#"{{"resourceVersion":"{version}","#);
        out.extend_from_slice(&self.json[self.metadata.start + 1..self.metadata.end]);
    }
}

fn to_json<T: Served>(api_version: &str, content: &T) -> Result<Box<[u8]>, serde_json::Error> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Typed<'a, T> {
        kind: &'a str,
        api_version: &'a str,
        #[serde(flatten)]
        content: &'a T,
    }
    // The copy has no spare capacity.
    Ok(serde_json::to_vec(&Typed { kind: T::KIND, api_version, content })?.as_slice().into())
}
