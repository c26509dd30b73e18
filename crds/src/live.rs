//! Values that change over time without a change to their row.

use std::fmt;
use std::sync::Arc;

/// A figure that is computed when a Table is read, such as a queue position.
///
/// It is no part of its row's content: it is never serialized and never makes two rows differ,
/// so a moving figure causes no watch event.
#[derive(Clone)]
pub struct Live<T>(Option<Arc<dyn Fn() -> Option<T> + Send + Sync>>);

impl<T> Live<T> {
    /// A figure that `read` computes. It runs on a reader's thread and must not block.
    pub fn new(read: impl Fn() -> Option<T> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(read)))
    }

    /// The figure as it stands now.
    pub fn get(&self) -> Option<T> {
        self.0.as_ref().and_then(|read| read())
    }

    /// The same figure in another form.
    pub(crate) fn map<U>(&self, convert: fn(T) -> Option<U>) -> Live<U>
    where
        T: 'static,
        U: 'static,
    {
        self.0.clone().map_or_else(Live::default, |read| Live::new(move || convert(read()?)))
    }
}

impl<T> Default for Live<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> PartialEq for Live<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T: fmt::Debug> fmt::Debug for Live<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
