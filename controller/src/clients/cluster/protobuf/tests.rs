//! The end-to-end test `protobuf` checks the schema itself, against kube-apiserver.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::*;
use crate::clients::cluster::{Resource, reply};
use crate::testing::protobuf::{BUILT_IN, delimited, encode, envelope, frame, number, read};
use crate::testing::seeded;

/// Any value, as JSON shows it.
fn any_value(of: Type, rng: &mut fastrand::Rng) -> Value {
    match of {
        Type::Bool => rng.bool().into(),
        Type::Int => rng.choice([0, 1, -1, i32::MAX, i32::MIN]).into(),
        Type::Time => rng.choice(["1970-01-01T00:00:00Z", "2026-03-04T05:06:07.000008Z"]).into(),
        Type::Message(message) => Value::Object(any_fields(message, rng)),
        _ => "aé\n\0".repeat(rng.choice([0, 1, 40]).unwrap()).into(),
    }
}

fn any_fields(message: &Message, rng: &mut fastrand::Rng) -> serde_json::Map<String, Value> {
    let mut fields = serde_json::Map::new();
    for field in message.fields {
        let count = rng.usize(0..3);
        let mut values = (0..count).map(|_| any_value(field.of, rng));
        let value = match field.shape {
            _ if count == 0 => continue,
            Shape::Repeated => values.collect(),
            Shape::Map => ["", "k"].into_iter().zip(values).collect(),
            _ => values.next().unwrap(),
        };
        match (field.shape, value) {
            (Shape::Inline, Value::Object(inner)) => fields.extend(inner),
            (Shape::Plain, value) if value == "" || value == 0 || value == false => {}
            (_, value) => drop(fields.insert(field.name.to_owned(), value)),
        }
    }
    fields
}

/// A list of any kind, and its encoding.
fn any_list() -> impl Strategy<Value = (Value, Vec<u8>)> {
    (select(BUILT_IN.to_vec()), any::<u64>()).prop_map(|(resource, seed)| {
        let kind = format!("{}List", resource.kind);
        let of = Type::Message(Message::named(&kind).unwrap());
        let list = any_value(of, &mut fastrand::Rng::with_seed(seed));
        let bytes = encode(&kind, &list);
        (list, bytes)
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_list_reads_as_its_json((list, bytes) in any_list()) {
        prop_assert_eq!(object::<Value>(&bytes), Ok(list));
    }

    /// A shorter list would pass for deletions.
    #[test]
    fn a_list_that_is_cut_short_is_whole_or_an_error((list, bytes) in any_list()) {
        for end in 0..bytes.len() {
            prop_assert!(object::<Value>(&bytes[..end]).ok().is_none_or(|read| read == list));
        }
    }

    #[test]
    fn a_page_hands_over_all_its_items_or_none_if_it_is_cut_short((list, bytes) in any_list()) {
        let all = list["items"].as_array().cloned().unwrap_or_default();
        for end in 0..=bytes.len() {
            let mut items = Vec::<Value>::new();
            match reply::each_item(&bytes[..end], &mut |item| items.push(item)) {
                Ok(()) => prop_assert_eq!(&items, &all),
                Err(_) => prop_assert!(items.is_empty() && end < bytes.len()),
            }
        }
    }

    #[test]
    fn a_damaged_byte_causes_no_panic((_, mut bytes) in any_list(), at: Index, byte: u8) {
        *at.get_mut(&mut bytes) = byte;
        let has_magic = bytes.starts_with(MAGIC);
        prop_assert!(object::<Value>(&bytes).is_err() || has_magic);
        prop_assert!(event::<Value>(&bytes).is_err() || !has_magic);
    }
}

#[test]
fn an_event_has_whatever_kind_its_envelope_names() {
    let bookmark = json!({ "metadata": { "resourceVersion": "7" } });
    let expired = json!({ "code": 410, "reason": "Expired" });
    for (change, kind, object) in [("BOOKMARK", "Node", bookmark), ("ERROR", "Status", expired)] {
        let read = event::<Value>(&frame(change, kind, &object)[4..]);
        assert_eq!(read, Ok(json!({ "type": change, "object": object })));
    }
    assert!(object::<Value>(&envelope("Secret", &[])).is_err());
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMeta {
    name: String,
    deletion_timestamp: Option<String>,
    finalizers: Vec<String>,
}

fn metadata(fields: &[u8]) -> Result<ObjectMeta, Malformed> {
    #[derive(Deserialize)]
    struct Object {
        metadata: ObjectMeta,
    }
    let bytes = envelope("PartialObjectMetadata", &delimited(1, fields));
    object(&bytes).map(|Object { metadata }| metadata)
}

#[test]
fn text_that_is_not_utf8_and_a_time_out_of_range_leave_an_object_readable() {
    let fields = [delimited(1, b"a\xe2\x82b\xff"), delimited(9, &number(1, i64::MAX as u64))];
    let read = metadata(&fields.concat()).unwrap();
    assert_eq!(read.name, "a\u{fffd}\u{fffd}b\u{fffd}");
    assert!(read.deletion_timestamp.unwrap().starts_with("9999-"));
}

#[test]
fn a_list_in_two_runs_or_a_field_of_another_wire_type_is_an_error() {
    let finalizer = delimited(14, b"a");
    assert_eq!(metadata(&finalizer.repeat(2)).unwrap().finalizers, ["a", "a"]);
    assert!(metadata(&[&finalizer[..], &delimited(1, b"name"), &finalizer].concat()).is_err());
    assert!(metadata(&number(14, 1)).is_err());
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = "kubernetes.proto lacks one of them")]
fn a_wire_type_with_a_field_that_the_schema_lacks_fails_its_tests() {
    let _: k8s_openapi::api::storage::v1::StorageClass = read(Resource::CLASSES, &json!({}));
}
