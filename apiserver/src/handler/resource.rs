//! Requests for rows: from our own store, or else from the leader.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use bytes::Bytes;
use futures::StreamExt;
use http::header;

use super::{Call, Handler};
use crate::auth::Access;
use crate::forward;
use crate::limiter::Permit;
use crate::read::Read;
use crate::request::selector::Selection;
use crate::request::{Query, ResourcePath, Verb};
use crate::status::{ApiError, json_response};
use crate::store::{Key, UntypedStore};

impl Handler {
    pub(super) fn store(&self, path: &ResourcePath) -> Option<&Arc<UntypedStore>> {
        self.stores.iter().find(|store| store.kind.plural == path.resource)
    }

    pub(super) async fn serve_resource(
        &self,
        call: Call<'_>,
        path: &ResourcePath,
        verb: Verb,
        query: &Query,
    ) -> Result<Response, ApiError> {
        let selection = Selection::parse(path, query, self.limits.selector_bytes);
        let selected = match verb {
            Verb::List | Verb::Watch => selection.as_ref().ok(),
            _ => None,
        };
        let access = Access::Resource { verb, group: &self.group, path, selection: selected };
        self.authorize(&call, access).await?;

        let store = self.store(path).filter(|store| fits(store, path));
        let store = store.ok_or_else(ApiError::no_such_path)?;
        let (limiter, total_time) = match verb {
            Verb::Get | Verb::List => (&self.requests, self.limits.request_time),
            Verb::Watch => (&self.watchers, Duration::MAX),
            _ => {
                return Err(ApiError::method_not_allowed(&format!(
                    "{} is not supported on resources of kind \"{}.{}\"",
                    verb.as_str(),
                    path.resource,
                    self.group
                )));
            }
        };
        let permit = limiter.take(&call.origin.flow)?;
        if !store.is_open()
            && let Some(leader) = self.leader_for(&call)
        {
            return match verb {
                Verb::Watch => self.relay_watch(call, leader, permit).await,
                _ => self.relay(call, &leader, Bytes::new(), permit).await,
            };
        }

        let read = Read { store, query, headers: &call.request.headers };
        let mut response = if let (Verb::Get, Some(name)) = (verb, &path.name) {
            json_response(read.get(&Key::new(path.namespace.as_deref(), name))?)
        } else {
            let chunks = match verb {
                Verb::Watch => read.watch(selection?, self.stop.clone())?,
                _ => read.list(&selection?)?,
            };
            json_response(self.delivery(call, permit, total_time).stream(chunks.map(Ok)))
        };
        for warning in store.warnings() {
            response.headers_mut().append(header::WARNING, warning);
        }
        Ok(response)
    }

    /// Streams the leader's reply as it is.
    pub(super) async fn relay(
        &self,
        call: Call<'_>,
        leader: &str,
        body: Bytes,
        permit: Permit,
    ) -> Result<Response, ApiError> {
        let response = self.forwarder.send(leader, call.request, &call.origin, body).await?;
        let delivery = self.delivery(call, permit, self.limits.request_time);
        Ok(response.map(|body| delivery.stream(forward::chunks(body))))
    }

    pub(super) async fn relay_watch(
        &self,
        call: Call<'_>,
        leader: String,
        permit: Permit,
    ) -> Result<Response, ApiError> {
        let response =
            self.forwarder.send(&leader, call.request, &call.origin, Bytes::new()).await?;
        let delivery = self.delivery(call, permit, Duration::MAX);
        if !response.status().is_success() {
            return Ok(response.map(|status| delivery.stream(forward::chunks(status))));
        }
        let events = |body| self.forwarder.events(leader, body, self.stop.clone());
        Ok(response.map(|body| delivery.stream(events(body).map(Ok))))
    }
}

/// Whether the path suits the kind's scope. Reports, the only subresources, do not come here.
fn fits(store: &UntypedStore, path: &ResourcePath) -> bool {
    let scoped = match (store.kind.is_namespaced(), &path.namespace) {
        (true, None) => path.name.is_none(),
        (namespaced, Some(_)) => namespaced,
        (false, None) => true,
    };
    scoped && path.subresource.is_none()
}
