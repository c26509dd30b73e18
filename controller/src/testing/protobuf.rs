//! Writes JSON objects in protobuf as kube-apiserver would, so that tests take the real path.

use k8s_openapi::jiff::Timestamp;
use prost::encoding::{WireType, encode_key, encode_varint};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::clients::cluster::Resource;
use crate::clients::cluster::protobuf::{self, MAGIC, Message, Shape, Type};

/// The kinds that are listed and watched in protobuf.
pub const BUILT_IN: [Resource; 11] = [
    Resource::ATTACHMENTS,
    Resource::ATTRIBUTES_CLASSES,
    Resource::CAPACITIES,
    Resource::CLAIMS,
    Resource::CLASSES,
    Resource::CSI_DRIVERS,
    Resource::CSI_NODES,
    Resource::EVENTS,
    Resource::NODES,
    Resource::PODS,
    Resource::VOLUMES,
];

/// An object as its watch would deliver it, which must be in a form that JSON allows too.
pub fn read<T: DeserializeOwned>(resource: Resource, object: &Value) -> T {
    let from_json = T::deserialize(object).unwrap();
    if !BUILT_IN.contains(&resource) {
        return from_json;
    }
    protobuf::object(&encode(resource.kind, object)).unwrap()
}

/// An object or a list in its envelope.
pub fn encode(kind: &str, object: &Value) -> Vec<u8> {
    envelope(kind, &fields(Message::named(kind).unwrap(), object))
}

/// One event of a watch, after its length.
pub fn frame(change: &str, kind: &str, object: &Value) -> Vec<u8> {
    let object = delimited(2, &delimited(1, &encode(kind, object)));
    let event = [delimited(1, change.as_bytes()), object].concat();
    [&(event.len() as u32).to_be_bytes()[..], &event].concat()
}

pub fn envelope(kind: &str, object: &[u8]) -> Vec<u8> {
    let kind = delimited(1, &delimited(2, kind.as_bytes()));
    [MAGIC, &kind, &delimited(2, object), &delimited(3, b""), &delimited(4, b"")].concat()
}

pub fn delimited(field: u32, bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut out);
    encode_varint(bytes.len() as u64, &mut out);
    out.extend_from_slice(bytes);
    out
}

pub fn number(field: u32, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    encode_key(field, WireType::Varint, &mut out);
    encode_varint(value, &mut out);
    out
}

fn fields(message: &Message, object: &Value) -> Vec<u8> {
    // It begins with a field that the schema does not know.
    let mut out = number(99, 1);
    for field in message.fields {
        let one = |value| single(field.number, field.of, value);
        match (field.shape, &object[field.name]) {
            (Shape::Inline, _) => out.extend(one(object)),
            (Shape::Plain, value) => out.extend(one(value)),
            (_, Value::Null) => {}
            (Shape::Optional, value) => out.extend(one(value)),
            (Shape::Repeated, items) => out.extend(items.as_array().unwrap().iter().flat_map(one)),
            (Shape::Map, entries) => {
                for (key, value) in entries.as_object().unwrap() {
                    let entry = [delimited(1, key.as_bytes()), single(2, field.of, value)];
                    out.extend(delimited(field.number, &entry.concat()));
                }
            }
        }
    }
    out
}

/// Null is written as the type's empty value.
fn single(field: u32, of: Type, value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap_or_default();
    match of {
        Type::Text => delimited(field, text.as_bytes()),
        Type::Bool => number(field, (value == true).into()),
        Type::Int => number(field, value.as_i64().unwrap_or(0) as u64),
        Type::Quantity => delimited(field, &delimited(1, text.as_bytes())),
        Type::Time if value.is_null() => delimited(field, b""),
        Type::Time => {
            let time: Timestamp = text.parse().unwrap();
            let (seconds, nanos) = (time.as_second() as u64, time.subsec_nanosecond() as u64);
            delimited(field, &[number(1, seconds), number(2, nanos)].concat())
        }
        Type::Message(message) => delimited(field, &fields(message, value)),
        Type::Embedded => panic!("only an event embeds an object"),
    }
}
