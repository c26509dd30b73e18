//! One page of a list.

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use k8s_openapi::jiff::Timestamp;

use super::CHUNK_BYTES;
use super::encode::{Encoder, list_metadata};
use crate::request::selector::Selection;
use crate::request::{ContinueToken, Freshness, ListOptions};
use crate::status::ApiError;
use crate::store::{Entry, Span, UntypedStore, Version, VersionOutOfRange};

pub(super) struct Page {
    pub version: Version,
    pub entries: Vec<Entry>,
    metadata: ListMeta,
}

impl Page {
    pub fn select(
        store: &UntypedStore,
        selection: &Selection,
        ListOptions { freshness, limit }: &ListOptions,
    ) -> Result<Self, ApiError> {
        let after = match freshness {
            Freshness::Continue(token) => Some(&token.after),
            _ => None,
        };
        let span = Span { namespace: selection.namespace.as_deref(), after };
        let (version, rewind) = store.read(|cache| {
            let version = match freshness {
                Freshness::AtLeast(version) => cache.version().max(*version),
                Freshness::Exactly(version) => *version,
                Freshness::Continue(token) => token.version,
            };
            (version, cache.rewind(version, span))
        })?;
        let rewind = rewind.map_err(|fault| match fault {
            _ if after.is_some() => ApiError::expired(
                "the continue token is too old to give a consistent list; start a new list",
            ),
            VersionOutOfRange::TooOld { oldest } => ApiError::too_old(version, oldest),
            VersionOutOfRange::TooNew { current } => ApiError::too_new(version, current),
        })?;

        let mut entries = rewind.finish(span);
        entries.retain(|entry| selection.matches(&entry.row.selectable));
        let mut metadata = list_metadata(version);
        if let Some(limit) = limit.filter(|limit| *limit < entries.len()) {
            let remaining = i64::try_from(entries.len() - limit).ok();
            entries.truncate(limit);
            let token =
                |last: &Entry| ContinueToken { version, after: last.row.key().clone() }.encode();
            metadata.continue_ = entries.last().map(token);
            if !selection.has_selectors() {
                metadata.remaining_item_count = remaining;
            }
        }
        entries.shrink_to_fit();
        Ok(Self { version, entries, metadata })
    }

    pub fn into_chunks(self, encoder: Encoder) -> impl Iterator<Item = Bytes> {
        let now = Timestamp::now();
        let mut start = Vec::new();
        encoder.list_start(&self.metadata, true, &mut start);
        let mut entries = self.entries.into_iter().enumerate();
        let mut next = Some(start);
        std::iter::from_fn(move || {
            let mut out = next.take()?;
            for (index, entry) in entries.by_ref() {
                if index > 0 {
                    out.push(b',');
                }
                encoder.item(&entry.row, entry.version, now, &mut out);
                if out.len() >= CHUNK_BYTES {
                    // With spare capacity for the row that takes the chunk past its size.
                    next = Some(Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 8));
                    return Some(out.into());
                }
            }
            out.extend_from_slice(Encoder::LIST_END);
            Some(out.into())
        })
    }
}
