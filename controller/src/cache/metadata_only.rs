//! Kinds that are read live when an operation needs them.
//!
//! Their watches are optional and keep only metadata: enough to see that an object came,
//! went or changed, and to wake what waits for it.

use smol_str::SmolStr;

use super::settings::Settings;
use super::{Meta, MetadataOnly, Record};
use crate::clients::cluster::Resource;

macro_rules! metadata_record {
    ($(#[$doc:meta])* $name:ident, $resource:expr) => {
        $(#[$doc])*
        #[derive(Debug, PartialEq)]
        pub struct $name {
            pub meta: Meta,
        }

        impl Record for $name {
            const RESOURCE: Resource = $resource;
            type Wire = MetadataOnly;

            fn fold(wire: MetadataOnly, settings: &Settings) -> Self {
                Self { meta: wire.metadata.fold(settings) }
            }

            fn meta(&self) -> &Meta {
                &self.meta
            }
        }
    };
}

metadata_record!(
    /// A VolumeAttributesClass.
    AttributesClass,
    Resource::ATTRIBUTES_CLASSES
);
metadata_record!(
    /// A ReferenceGrant.
    Grant,
    Resource::GRANTS
);

/// A ProvisionJournal of this driver.
#[derive(Debug, PartialEq)]
pub struct JournalObject {
    pub meta: Meta,
    /// The volumes whose entries an operator gives up on.
    pub abandoned: Box<[SmolStr]>,
}

impl Record for JournalObject {
    const RESOURCE: Resource = Resource::JOURNALS;
    type Wire = MetadataOnly;

    fn fold(MetadataOnly { metadata }: MetadataOnly, settings: &Settings) -> Self {
        let names = metadata.annotations.abandon.iter().flat_map(|list| list.split(','));
        Self {
            meta: metadata.fold(settings),
            abandoned: names.map(|name| name.trim().into()).collect(),
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
