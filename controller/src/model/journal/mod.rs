//! The journal of CreateVolume requests: its stored format, and the leader's copy of it.
//!
//! The [`Book`] is that copy. Entries that are opened together share a page, which is one
//! ProvisionJournal object.

mod book;
mod entry;
pub mod format;
mod origin;

pub use book::{
    Book, EntryId, EntryState, PageWrite, Progress, Stored, TrackedEntry, Urgency, Written,
};
pub use entry::{Content, Entry, StoredRequest, VolumeTemplate};
pub use origin::{Origin, TRUSTED_AGE};
