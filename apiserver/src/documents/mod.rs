//! Discovery and OpenAPI.
//!
//! While discovery fails, no namespace in the cluster finishes deleting. So these documents are
//! built once, and depend on no store, leader or limit.

mod discovery;
mod openapi;
mod schema;

use std::collections::HashMap;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use chandler_crds::VERSION;
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};

use self::schema::Dialect;
use crate::kind::Kind;
use crate::request::{Query, accept};
use crate::status::ApiError;
use crate::tls::sha256_hex;

const JSON: &str = "application/json";
/// The aggregator takes a reply for aggregated discovery only if it repeats these parameters.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

pub(crate) struct Documents {
    by_path: HashMap<String, Document>,
    aggregated: Document,
}

struct Document {
    body: Bytes,
    hash: String,
    content_type: &'static str,
}

impl Documents {
    pub fn new(group: &str, kinds: &[&Kind]) -> Self {
        let v3_path = format!("/openapi/v3/apis/{group}/{VERSION}");
        let v3 = Document::new(&openapi::document(group, kinds, Dialect::V3), JSON);
        let url = format!("{v3_path}?hash={}", v3.hash);
        let v3_index =
            json!({"paths": {format!("apis/{group}/{VERSION}"): {"serverRelativeURL": url}}});
        let plain = [
            ("/apis".to_owned(), discovery::group_list(group)),
            (format!("/apis/{group}"), discovery::group(group)),
            (format!("/apis/{group}/{VERSION}"), discovery::resource_list(group, kinds)),
            ("/openapi/v2".to_owned(), openapi::document(group, kinds, Dialect::V2)),
            ("/openapi/v3".to_owned(), v3_index),
        ];
        let plain = plain.into_iter().map(|(path, body)| (path, Document::new(&body, JSON)));
        Self {
            by_path: plain.chain([(v3_path, v3)]).collect(),
            aggregated: Document::new(&discovery::aggregated(group, kinds), AGGREGATED),
        }
    }

    pub fn has(&self, path: &str) -> bool {
        self.by_path.contains_key(path.trim_end_matches('/'))
    }

    pub fn respond(&self, request: &Parts) -> Result<Response, ApiError> {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(ApiError::method_not_allowed("this path can only be read"));
        }
        let path = request.uri.path().trim_end_matches('/');
        if path == "/apis" && accept::prefers_aggregated_discovery(&request.headers)? {
            return Ok(self.aggregated.respond(request));
        }
        accept::require_json(&request.headers)?;
        Ok(self.by_path.get(path).ok_or_else(ApiError::no_such_path)?.respond(request))
    }
}

impl Document {
    fn new(body: &Value, content_type: &'static str) -> Self {
        let body = Bytes::copy_from_slice(body.to_string().as_bytes());
        Self { hash: sha256_hex(&body), body, content_type }
    }

    fn respond(&self, request: &Parts) -> Response {
        let etag = HeaderValue::try_from(format!("\"{}\"", self.hash)).ok();
        let mut response = Response::new(Body::empty());
        if request.headers.get(header::IF_NONE_MATCH) == etag.as_ref() {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
        } else {
            *response.body_mut() = self.body.clone().into();
        }
        let query = Query::parse(request.uri.query().unwrap_or_default());
        let pinned = query.text("hash") == Some(&self.hash);
        let caching = if pinned { "public, immutable, max-age=31536000" } else { "no-cache" };
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(self.content_type));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static(caching));
        headers.insert(header::VARY, HeaderValue::from_static("Accept"));
        headers.extend(etag.map(|etag| (header::ETAG, etag)));
        response
    }
}
