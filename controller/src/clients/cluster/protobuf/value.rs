//! Presents protobuf values to serde as their JSON would look.

use std::borrow::Cow;

use k8s_openapi::jiff::Timestamp;
use serde::de::value::{BorrowedStrDeserializer, CowStrDeserializer};
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::raw::{Raw, Reader};
use super::{MAGIC, Malformed, Message, Shape, Type};

/// What kube-apiserver may send in the place of any kind, so that type and message need not match.
const STAND_INS: [&str; 2] = ["Status", "PartialObjectMetadata"];

/// One field's value. For a list or a map, `raw` has all its items.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    shape: Shape,
    of: Type,
    raw: Raw<'a>,
}

impl<'a> Value<'a> {
    fn single(of: Type, raw: Raw<'a>) -> Self {
        Self { shape: Shape::Optional, of, raw }
    }

    pub fn message(name: &str, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let message = Message::named(name).ok_or(Malformed("the object is of an unknown kind"))?;
        Ok(Self::single(Type::Message(message), Raw::Bytes(bytes)))
    }

    /// An envelope has the object's version and kind in field 1, the object in field 2, and in
    /// field 3 a compression that Kubernetes does not use.
    pub fn enveloped(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let envelope = bytes.strip_prefix(MAGIC).ok_or(Malformed("there is no envelope"))?;
        let envelope = Raw::Bytes(envelope);
        if !envelope.find_or_empty(3)?.is_empty() {
            return Err(Malformed("the object is compressed"));
        }
        let kind = envelope.find_or_empty(1)?.find_or_empty(2)?.text()?;
        let object = envelope.find(2)?.ok_or(Malformed("the envelope is empty"))?;
        Self::message(&kind, object.bytes()?)
    }
}

impl<'a> Deserializer<'a> for Value<'a> {
    type Error = Malformed;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Malformed> {
        let Self { shape, of, raw } = self;
        let text = match (shape, of) {
            (Shape::Repeated, _) => return visitor.visit_seq(Items { of, rest: raw.fields()? }),
            (Shape::Map, _) => return visitor.visit_map(Entries { of, rest: raw.fields()?, raw }),
            (_, Type::Message(message)) => return visitor.visit_map(Fields::new(message, raw)?),
            (_, Type::Embedded) => return embedded(raw)?.deserialize_any(visitor),
            (_, Type::Bool) => return visitor.visit_bool(raw.number()? != 0),
            (_, Type::Int) => return visitor.visit_i32(raw.number()? as i32),
            (_, Type::Text) => raw.text()?,
            (_, Type::Quantity) => raw.find_or_empty(1)?.text()?,
            (_, Type::Time) => time(raw)?.to_string().into(),
        };
        match text {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_string(text),
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Malformed> {
        let value = if let Type::Embedded = self.of { embedded(self.raw)? } else { self };
        if let Type::Message(message) = value.of {
            // A field that the schema lacks would always be read as absent.
            debug_assert!(
                STAND_INS.contains(&message.name)
                    || STAND_INS.contains(&name)
                    || fields.iter().all(|field| message.has(field)),
                "{name} reads {fields:?}, and {} in kubernetes.proto lacks one of them",
                message.name
            );
        }
        // Through `deserialize_any`, each struct would get code for every other form of value too.
        let Value { shape, of, raw } = value;
        match (shape, of) {
            (Shape::Map, _) => visitor.visit_map(Entries { of, rest: raw.fields()?, raw }),
            (Shape::Repeated, _) => Err(Malformed("a list stands for a message")),
            (_, Type::Message(message)) => visitor.visit_map(Fields::new(message, raw)?),
            _ => Err(Malformed("a scalar stands for a message")),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Malformed> {
        visitor.visit_enum(CowStrDeserializer::new(self.raw.text()?))
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Malformed> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Malformed> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Malformed> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier
    }
}

fn embedded(raw: Raw<'_>) -> Result<Value<'_>, Malformed> {
    Value::enveloped(raw.find_or_empty(1)?.bytes()?)
}

/// A user can write any time into an event, so one that is out of range becomes the nearest.
fn time(raw: Raw<'_>) -> Result<Timestamp, Malformed> {
    let part = |number| raw.find(number)?.map_or(Ok(0), Raw::number);
    let (seconds, nanos) = (part(1)? as i64, part(2)? as i32);
    let seconds = seconds.clamp(Timestamp::MIN.as_second(), Timestamp::MAX.as_second());
    Ok(Timestamp::new(seconds, nanos.clamp(0, 999_999_999)).unwrap_or_default())
}

/// The fields of a message, by name.
struct Fields<'a> {
    message: &'static Message,
    rest: Reader<'a>,
    /// Where to go on once an inline message has been read.
    outer: Option<(&'static Message, Reader<'a>)>,
    /// The value of the field that was last named.
    value: Value<'a>,
}

impl<'a> Fields<'a> {
    fn new(message: &'static Message, raw: Raw<'a>) -> Result<Self, Malformed> {
        let value = Value::single(Type::Message(message), raw);
        Ok(Self { message, rest: raw.fields()?, outer: None, value })
    }

    /// Moves to the next field that JSON would show, and returns its name.
    fn advance(&mut self) -> Result<Option<&'static str>, Malformed> {
        loop {
            let before = self.rest;
            let Some((number, mut raw)) = self.rest.next()? else {
                let Some(outer) = self.outer.take() else { return Ok(None) };
                (self.message, self.rest) = outer;
                continue;
            };
            let Some(field) = self.message.fields.iter().find(|field| field.number == number)
            else {
                continue;
            };
            match (field.shape, field.of) {
                (Shape::Plain, _) if raw.is_empty() => continue,
                (Shape::Inline, Type::Message(inner)) => {
                    self.outer = Some((self.message, self.rest));
                    (self.message, self.rest) = (inner, raw.fields()?);
                    continue;
                }
                (Shape::Repeated | Shape::Map, _) => {
                    self.rest = before;
                    raw = self.rest.take_run(number)?;
                }
                _ => {}
            }
            self.value = Value { shape: field.shape, of: field.of, raw };
            return Ok(Some(field.name));
        }
    }
}

impl<'a> MapAccess<'a> for Fields<'a> {
    type Error = Malformed;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Malformed> {
        self.advance()?.map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Malformed> {
        seed.deserialize(self.value)
    }
}

/// The items of a list.
struct Items<'a> {
    of: Type,
    rest: Reader<'a>,
}

impl<'a> SeqAccess<'a> for Items<'a> {
    type Error = Malformed;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Malformed> {
        self.rest.next()?.map(|(_, raw)| seed.deserialize(Value::single(self.of, raw))).transpose()
    }
}

/// The entries of a map. Each is a message with its key in field 1 and its value in field 2.
struct Entries<'a> {
    of: Type,
    rest: Reader<'a>,
    /// The entry whose key was last read.
    raw: Raw<'a>,
}

impl<'a> MapAccess<'a> for Entries<'a> {
    type Error = Malformed;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Malformed> {
        let Some((_, entry)) = self.rest.next()? else { return Ok(None) };
        self.raw = entry;
        seed.deserialize(Value::single(Type::Text, entry.find_or_empty(1)?)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Malformed> {
        seed.deserialize(Value::single(self.of, self.raw.find_or_empty(2)?))
    }
}
