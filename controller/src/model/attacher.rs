//! What the attacher knows beyond the cache.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

/// Both are by the attachment's name.
#[derive(Debug, Default)]
pub struct AttacherMemory {
    /// The attachments that the backend disagrees with.
    pub forced: BTreeSet<SmolStr>,
    /// What a predecessor may still be asking of the driver.
    pub in_doubt: BTreeMap<SmolStr, Call>,
}

/// A call that a predecessor may have left running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Publish,
    Unpublish,
    /// The attachment was deleted before its publish was seen to succeed.
    Either,
}
