//! Decodes what a watch receives into its owner's type.
//!
//! The watch itself sees only a [`Receiver`], so that all kinds share one copy of its code.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Version;
use super::error::Status;
use super::frames::Format;
use super::reply::{self, BadPage};

/// What a watch decodes objects into. It must also accept a bookmark's nearly empty object.
pub trait Listed: DeserializeOwned {
    fn resource_version(&self) -> &str;
}

/// What a watch tells its owner.
pub enum Event<T> {
    /// A list begins. Whatever is not put before `Listed` was deleted in the meantime.
    Listing,
    Put(T),
    Deleted(T),
    Listed,
    /// The list is complete and changes are flowing.
    Following,
    /// The resource is not granted or not installed. A required one that has been followed before
    /// is only waited for.
    Denied,
}

impl<T> Event<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Event<U> {
        match self {
            Self::Listing => Event::Listing,
            Self::Put(object) => Event::Put(convert(object)),
            Self::Deleted(object) => Event::Deleted(convert(object)),
            Self::Listed => Event::Listed,
            Self::Following => Event::Following,
            Self::Denied => Event::Denied,
        }
    }
}

/// An [`Event`] that has no object.
#[derive(Clone, Copy)]
pub(super) enum Milestone {
    Listing,
    Listed,
    Following,
    Denied,
}

/// Turns pages and frames into [`Event`]s.
pub(super) trait Receiver: Send {
    fn milestone(&mut self, milestone: Milestone);

    /// The items before an unreadable one are still put.
    fn page(&mut self, page: &[u8]) -> Result<(), BadPage>;

    /// `None` for an error event, or for one that is unreadable.
    fn frame(&mut self, format: Format, frame: &[u8]) -> Option<(EventType, Version)>;
}

#[derive(Deserialize)]
struct WireEvent<T> {
    #[serde(rename = "type")]
    change: EventType,
    object: T,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// The status in an error event.
pub(super) fn status_in(format: Format, frame: &[u8]) -> Option<Status> {
    let event = format.read::<WireEvent<Status>>(frame)?;
    (event.change == EventType::Error).then_some(event.object)
}

/// A receiver for the wire type `T`.
pub(super) struct Typed<'a, T>(pub &'a mut (dyn FnMut(Event<T>) + Send));

impl<T: Listed> Receiver for Typed<'_, T> {
    fn milestone(&mut self, milestone: Milestone) {
        (self.0)(match milestone {
            Milestone::Listing => Event::Listing,
            Milestone::Listed => Event::Listed,
            Milestone::Following => Event::Following,
            Milestone::Denied => Event::Denied,
        });
    }

    fn page(&mut self, page: &[u8]) -> Result<(), BadPage> {
        reply::each_item(page, &mut |item| (self.0)(Event::Put(item)))
    }

    fn frame(&mut self, format: Format, frame: &[u8]) -> Option<(EventType, Version)> {
        let WireEvent { change, object } = format.read::<WireEvent<T>>(frame)?;
        let version = object.resource_version().into();
        match change {
            EventType::Added | EventType::Modified => (self.0)(Event::Put(object)),
            EventType::Deleted => (self.0)(Event::Deleted(object)),
            EventType::Bookmark => {}
            EventType::Error => return None,
        }
        Some((change, version))
    }
}
