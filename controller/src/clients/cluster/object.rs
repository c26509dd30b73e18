//! Names and identities of API objects.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

/// An object's namespace and name. The namespace is empty in the cluster scope.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectKey {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

impl ObjectKey {
    pub fn new(namespace: impl Into<SmolStr>, name: impl Into<SmolStr>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn cluster(name: &SmolStr) -> Self {
        Self { namespace: SmolStr::default(), name: name.clone() }
    }

    /// Whether the name can be that of an object. Asking for another would reach a different path.
    pub fn is_addressable(&self) -> bool {
        let valid = |part: &str| !matches!(part, "." | "..") && !part.contains(['/', '%']);
        !self.name.is_empty() && valid(&self.name) && valid(&self.namespace)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// One incarnation of an object: a later one of the same name has another UID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId {
    #[serde(flatten)]
    pub key: ObjectKey,
    #[serde(default)]
    pub uid: Uid,
}

/// An object's UID. Every cached record has one or two, so the usual UUID takes no heap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Uid {
    Uuid(uuid::Uuid),
    /// A reference that a user wrote may hold any text.
    Other(Arc<str>),
}

impl Default for Uid {
    fn default() -> Self {
        Self::Other(Arc::default())
    }
}

impl From<&str> for Uid {
    fn from(text: &str) -> Self {
        let canonical = text.len() == uuid::fmt::Hyphenated::LENGTH
            && !text.bytes().any(|b| b.is_ascii_uppercase());
        match uuid::Uuid::try_parse(text) {
            Ok(uuid) if canonical => Self::Uuid(uuid),
            _ => Self::Other(text.into()),
        }
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Other(text) => text.fmt(f),
        }
    }
}

impl Serialize for Uid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Uid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| text.as_str().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_prints_as_it_was_written() {
        for text in [
            "0a1b2c3d-0000-4000-8000-00000000000f",
            "0A1B2C3D-0000-4000-8000-00000000000F",
            "0a1b2c3d00004000800000000000000f",
            "x",
            "",
        ] {
            assert_eq!(Uid::from(text).to_string(), text);
        }
    }

    #[test]
    fn a_name_that_would_leave_its_path_is_not_addressable() {
        for name in ["", ".", "..", "../secrets/x", "a%2Fb"] {
            assert!(!ObjectKey::new("ns", name).is_addressable(), "{name}");
        }
        assert!(ObjectKey::new("ns", "data.web-0").is_addressable());
    }
}
