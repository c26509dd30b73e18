//! The messages of `proto/kubernetes.proto`, as tables that `build.rs` writes.

include!(concat!(env!("OUT_DIR"), "/kubernetes.rs"));

/// A message, with only the fields that are read.
#[non_exhaustive]
pub struct Message {
    /// For a whole object or list, its kind.
    pub name: &'static str,
    /// Its fields.
    pub fields: &'static [Field],
}

/// One field of a message.
#[non_exhaustive]
pub struct Field {
    /// Its name in JSON.
    pub name: &'static str,
    /// Its number in protobuf.
    pub number: u32,
    /// How many values it has.
    pub shape: Shape,
    /// The type of each.
    pub of: Type,
}

/// How many values a field has.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// One, which counts as absent if it is empty or zero.
    Plain,
    /// One, which counts whenever it is on the wire.
    Optional,
    /// A list.
    Repeated,
    /// A map with text for keys.
    Map,
    /// One message, whose fields count as those of the message around it.
    Inline,
}

/// The type of one value.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Type {
    /// A string.
    Text,
    /// A boolean.
    Bool,
    /// An `int32`.
    Int,
    /// A `Time` or a `MicroTime`.
    Time,
    /// A `Quantity`.
    Quantity,
    /// An object in an envelope of its own.
    Embedded,
    /// Another message.
    Message(&'static Message),
}

impl Message {
    /// The message of this name.
    pub fn named(name: &str) -> Option<&'static Self> {
        MESSAGES.iter().copied().find(|message| message.name == name)
    }

    /// Whether it has the field, itself or inline.
    pub(super) fn has(&self, name: &str) -> bool {
        self.fields.iter().any(|field| match (field.shape, field.of) {
            (Shape::Inline, Type::Message(inner)) => inner.has(name),
            _ => field.name == name,
        })
    }
}
