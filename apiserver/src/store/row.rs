//! One row, encoded once and shared by every list and watcher.

use std::any::Any;
use std::borrow::Cow;
use std::io::Write;
use std::ops::Range;

use chandler_crds::{Cell, Served};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Version;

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

/// The part of [`Served`] that readers need, as a trait object.
pub(crate) trait Content: Any + Send + Sync {
    fn meta(&self) -> &ObjectMeta;
    fn selectable(&self, path: &str) -> Option<Cow<'_, str>>;
    fn table_cells(&self, now: Timestamp) -> Vec<Cell>;
}

impl<T: Served> Content for T {
    fn meta(&self) -> &ObjectMeta {
        self.metadata()
    }

    fn selectable(&self, path: &str) -> Option<Cow<'_, str>> {
        match path {
            "metadata.name" => self.metadata().name.as_deref().map(Cow::Borrowed),
            "metadata.namespace" => self.metadata().namespace.as_deref().map(Cow::Borrowed),
            _ => self.field(path),
        }
    }

    fn table_cells(&self, now: Timestamp) -> Vec<Cell> {
        self.cells(now)
    }
}

/// A row's content and its JSON.
///
/// The JSON lacks the resource version, which is spliced in as it is written: a `DELETED` event
/// carries old content under a new version, and needs no second encoding this way.
pub(crate) struct Row {
    pub content: Box<dyn Content>,
    json: Box<[u8]>,
    metadata: Range<usize>,
}

impl Row {
    pub fn encode<T: Served>(api_version: &str, content: T) -> Result<Self, serde_json::Error> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Typed<'a, T> {
            kind: &'a str,
            api_version: &'a str,
            #[serde(flatten)]
            content: &'a T,
        }
        let json = serde_json::to_vec(&Typed { kind: T::KIND, api_version, content: &content })?;
        Self::locate_metadata(Box::new(content), json.as_slice().into())
    }

    fn locate_metadata(
        content: Box<dyn Content>,
        json: Box<[u8]>,
    ) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        if content.meta().name.is_none() {
            return Err(serde::de::Error::missing_field("metadata.name"));
        }
        let found = serde_json::from_slice::<Object>(&json)?.metadata.get();
        let start = found.as_ptr().addr() - json.as_ptr().addr();
        let metadata = start..start + found.len();
        Ok(Self { content, json, metadata })
    }

    pub fn holds<T: Served>(&self, content: &T) -> bool {
        (&*self.content as &dyn Any).downcast_ref() == Some(content)
    }

    pub fn key(&self) -> Key {
        Key::of(self.content.meta())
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
