//! Get, list and watch over a store.

mod encode;
mod list;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http::HeaderMap;
use tokio_util::sync::CancellationToken;

use self::encode::Encoder;
use self::list::Page;
use self::watch::Watcher;
use crate::request::selector::Selection;
use crate::request::{ListOptions, Query, WatchOptions, accept};
use crate::status::ApiError;
use crate::store::{Key, UntypedStore};

/// A streamed reply is encoded in pieces of about this size, and only as the client takes them.
const CHUNK_BYTES: usize = 32 << 10;

/// One request for the rows of one kind.
pub(crate) struct Read<'a> {
    pub store: &'a Arc<UntypedStore>,
    pub query: &'a Query,
    pub headers: &'a HeaderMap,
}

impl Read<'_> {
    pub fn get(&self, key: &Key) -> Result<Vec<u8>, ApiError> {
        let encoder = self.encoder(false)?;
        let at_least = self.query.version()?.unwrap_or(0);
        let (version, entry) = self.store.read(|cache| (cache.version(), cache.get(key)))?;
        if at_least > version {
            return Err(ApiError::too_new(at_least, version));
        }
        let kind = &self.store.kind;
        let entry =
            entry.ok_or_else(|| ApiError::not_found(&kind.group, kind.plural, &key.name))?;
        let mut out = Vec::new();
        encoder.single(&entry.row, entry.version, true, &mut out);
        Ok(out)
    }

    pub fn list(&self, selection: &Selection) -> Result<BoxStream<'static, Bytes>, ApiError> {
        let encoder = self.encoder(true)?;
        selection.check_fields(&self.store.kind)?;
        let page = Page::select(self.store, selection, &ListOptions::parse(self.query)?)?;
        Ok(stream::iter(page.into_chunks(encoder)).boxed())
    }

    /// The events of a watch, until its timeout, the store's closing or `stop`.
    pub fn watch(
        &self,
        selection: Selection,
        stop: CancellationToken,
    ) -> Result<BoxStream<'static, Bytes>, ApiError> {
        let encoder = self.encoder(false)?;
        selection.check_fields(&self.store.kind)?;
        let options = WatchOptions::parse(self.query)?;
        let watcher = Watcher::start(self.store.clone(), selection, options, encoder, stop)?;
        let next = |mut watcher: Watcher| async { Some((watcher.next_chunk().await?, watcher)) };
        Ok(stream::unfold(watcher, next).fuse().boxed())
    }

    fn encoder(&self, list: bool) -> Result<Encoder, ApiError> {
        let shape = accept::shape(self.headers, list)?;
        Ok(Encoder::new(self.store.clone(), shape, self.query.include_object()?))
    }
}
