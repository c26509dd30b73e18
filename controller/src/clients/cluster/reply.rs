//! Reads the body of a reply, in protobuf or in JSON.

use std::fmt;

use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{ObjectKey, protobuf};

/// One page of a list.
#[derive(Deserialize)]
pub struct ListPage<T> {
    pub metadata: PageMeta,
    pub items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    pub resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub next: String,
}

/// Why a page could not be read to its end.
#[derive(Debug)]
pub struct BadPage {
    pub why: String,
    /// The item at fault, unless the page itself is.
    pub item: Option<ObjectKey>,
}

pub fn decode<'a, S: DeserializeSeed<'a>>(body: &'a [u8], seed: S) -> Result<S::Value, String> {
    if body.starts_with(protobuf::MAGIC) {
        return protobuf::object_with(body, seed).map_err(|error| error.to_string());
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let value = seed.deserialize(&mut json).and_then(|value| json.end().map(|()| value));
    // serde's own message quotes the value that it choked on, which may be a secret's.
    value.map_err(|error| format!("{:?} error at column {}", error.classify(), error.column()))
}

/// Hands over the items of a page one by one. A page of wire types would take over a megabyte.
pub fn each_item<T: DeserializeOwned>(page: &[u8], take: &mut dyn FnMut(T)) -> Result<(), BadPage> {
    let mut taken = 0;
    let mut count_and_take = |item| {
        taken += 1;
        take(item);
    };
    let result = decode(page, Items(&mut count_and_take));
    result.map_err(|why| BadPage { why, item: key_of_item(page, taken) })
}

fn key_of_item(page: &[u8], index: usize) -> Option<ObjectKey> {
    #[derive(Deserialize)]
    struct Named {
        metadata: ObjectKey,
    }
    let mut keys = Vec::new();
    decode(page, Items(&mut |item: Named| keys.push(item.metadata))).ok()?;
    keys.into_iter().nth(index)
}

/// Visits a page, and then the list of items in it.
struct Items<'a, T>(&'a mut dyn FnMut(T));

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum PageField {
    Items,
    #[serde(other)]
    Other,
}

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for Items<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Items<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a page or its items")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut page: A) -> Result<(), A::Error> {
        while let Some(field) = page.next_key()? {
            match field {
                PageField::Items => page.next_value_seed(Items(&mut *self.0))?,
                PageField::Other => drop(page.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item);
        }
        Ok(())
    }

    /// Go writes an empty list as null.
    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_yields_its_items_up_to_the_first_that_is_unreadable() {
        let cases: [(&str, &[u8], bool); 6] = [
            (r#"{"items":[1,2],"metadata":{"items":[3]}}"#, &[1, 2], true),
            (r#"{"metadata":{},"items":null}"#, &[], true),
            (r#"{"metadata":{}}"#, &[], true),
            (r#"{"items":[1,"secret",2]}"#, &[1], false),
            (r#"{"items":[1,2"#, &[1, 2], false),
            (r#"{"items":[1]} x"#, &[1], false),
        ];
        for (page, expected, is_whole) in cases {
            let mut items = Vec::<u8>::new();
            let result = each_item(page.as_bytes(), &mut |item| items.push(item));
            assert_eq!((&items[..], result.is_ok()), (expected, is_whole), "{page}");
            assert!(!format!("{result:?}").contains("secret"));
        }
    }
}
