//! Reads Kubernetes' protobuf into any type that reads its JSON.
//!
//! This is a serde format: it gives each field the name, and the value, that it has in JSON. So a
//! kind has one wire type, which also reads the replies to gets and writes, and nothing is built
//! for a field that the type skips.

mod raw;
mod schema;
#[cfg(test)]
mod tests;
mod value;

use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::DeserializeSeed;

pub use self::schema::{Field, Message, Shape, Type};
use self::value::Value;

/// The media type.
pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
/// What every envelope begins with.
pub const MAGIC: &[u8] = b"k8s\0";

/// Why bytes could not be read. It never quotes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(&'static str);

impl serde::de::Error for Malformed {
    fn custom<T: std::fmt::Display>(_: T) -> Self {
        Self("a field is missing, repeated or of another type")
    }
}

/// Reads an object, a list or a `Status` in its envelope.
pub fn object<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Malformed> {
    object_with(bytes, PhantomData)
}

/// The same, for a reader that has state of its own.
pub(super) fn object_with<'a, S: DeserializeSeed<'a>>(
    bytes: &'a [u8],
    seed: S,
) -> Result<S::Value, Malformed> {
    seed.deserialize(Value::enveloped(bytes)?)
}

/// Reads one frame of a watch, without its length. Only the object in it has an envelope.
pub fn event<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> Result<T, Malformed> {
    T::deserialize(Value::message("WatchEvent", frame)?)
}
