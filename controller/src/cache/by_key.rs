//! A record as the key of a tree, which then holds a pointer and no copy of its names.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::sync::Arc;

use super::Record;
use crate::clients::cluster::ObjectKey;

/// A record that is compared by its namespace and name alone.
#[derive(Debug)]
pub(super) struct ByKey<R>(pub Arc<R>);

impl<R: Record> Borrow<ObjectKey> for ByKey<R> {
    fn borrow(&self) -> &ObjectKey {
        self.0.meta().key()
    }
}

impl<R: Record> Ord for ByKey<R> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.meta().key().cmp(other.0.meta().key())
    }
}

impl<R: Record> PartialOrd for ByKey<R> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<R: Record> PartialEq for ByKey<R> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<R: Record> Eq for ByKey<R> {}
