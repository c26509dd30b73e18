//! The simulated kube-apiserver: the [`Store`](super::store::Store) over HTTP, with faults.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::replica::Process;
use super::store::{self, JOURNALS, LEASES, NOT_FOUND, Object, Refused, VOLUMES};
use super::weather::{happens, latency, pick, up_to};
use super::world::{NAMESPACE, World};
use crate::clients::cluster::protobuf::MEDIA_TYPE;
use crate::testing::protobuf;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// kube-apiserver abandons a write after 34 s.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
const LONGEST_STALL: Duration = Duration::from_secs(25);
const BOOKMARK_INTERVAL: Duration = Duration::from_mins(1);
/// Far below the usual limit, so that lists have pages.
const PAGE_SIZE: usize = 3;

/// A client whose requests come from `process`.
pub fn client(process: &Arc<Process>) -> kube::Client {
    let process = process.clone();
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let process = process.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = Request::new(&head, body.collect_bytes().await.unwrap());
            process.reachable().await;
            // A request that is under way goes on without its sender.
            let response = tokio::spawn(serve(process.clone(), request)).await;
            process.reachable().await;
            response
        }
    });
    kube::Client::new(service, NAMESPACE)
}

struct Request {
    method: Method,
    /// Empty for discovery.
    resource: String,
    name: String,
    of_status: bool,
    query: BTreeMap<String, String>,
    /// A server-side apply merges the lists that matter here in the same way.
    strategic: bool,
    /// The resource's kind, if the client prefers protobuf.
    protobuf: Option<&'static str>,
    body: Bytes,
}

impl Request {
    fn new(head: &http::request::Parts, body: Bytes) -> Self {
        let path = Vec::from_iter(head.uri.path().split('/').skip(1));
        let path = &path[if path[0] == "api" { 2 } else { 3 }..];
        let path = if path.len() > 2 && path[0] == "namespaces" { &path[2..] } else { path };
        let segment = |index: usize| path.get(index).copied().unwrap_or_default().to_owned();
        let query = head.uri.query().unwrap_or_default();
        let content_type = head.headers.get("content-type").map(|value| value.to_str().unwrap());
        let resource = protobuf::BUILT_IN.into_iter().find(|known| known.plural == segment(0));
        let prefers_protobuf = head.headers["accept"].to_str().unwrap().starts_with(MEDIA_TYPE);
        Self {
            protobuf: prefers_protobuf.then(|| resource.unwrap().kind),
            method: head.method.clone(),
            resource: segment(0),
            name: segment(1),
            of_status: segment(2) == "status",
            query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            strategic: content_type
                .is_some_and(|name| name.contains("strategic") || name.contains("apply")),
            body,
        }
    }

    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    fn selects(&self, object: &Object) -> bool {
        let terms = |name| self.parameter(name).split(',').filter_map(|term| term.split_once('='));
        let field = |path: &str| object.text(&format!("/{}", path.replace('.', "/")));
        terms("fieldSelector").all(|(path, wanted)| field(path) == wanted)
            && terms("labelSelector").all(|(k, v)| object.value["metadata"]["labels"][k] == v)
    }
}

/// A request ends with the kube-apiserver that took it.
async fn serve(process: Arc<Process>, request: Request) -> Response<Body> {
    let stopped = process.world.lock().server_stopped.clone();
    let response = stopped.run_until_cancelled(answer(process, request)).await;
    response.unwrap_or_else(|| respond(Err(Refused(503, "ServiceUnavailable", "etcd is down"))))
}

async fn answer(process: Arc<Process>, request: Request) -> Response<Body> {
    if request.resource == "events" {
        process.world.lock().note_event(&serde_json::from_slice(&request.body).unwrap());
        return respond(Ok(request.body));
    }
    let weather = process.world.lock().weather;
    let delay = async || match happens(weather.slow_request) {
        true => process.world.delay(up_to(pick(&[LONGEST_DELAY / 10, LONGEST_DELAY]))).await,
        false => latency().await,
    };
    let _busy = (request.resource != LEASES).then(|| process.world.busy());
    let sent = Instant::now();
    delay().await;
    if happens(weather.refusal) {
        return respond(Err(Refused(pick(&[429, 500]), "Injected", "try again")));
    }
    if request.resource == JOURNALS && !process.world.lock().has_journal {
        return respond(Err(NOT_FOUND));
    }
    if request.parameter("watch") == "true" {
        return watch(process, request);
    }
    let mut reply = if request.method == Method::GET {
        read(&mut process.world.lock(), &request)
    } else if request.resource == LEASES {
        write(&process, &request)
    } else {
        let patience = LONGEST_DELAY.saturating_sub(sent.elapsed());
        process.may_crash_at(patience, || write(&process, &request)).await.unwrap_or(Err(NOT_FOUND))
    };
    if request.method != Method::GET && happens(weather.lost_reply) {
        reply = Err(Refused(504, "Timeout", "the reply was lost"));
    }
    delay().await;
    respond(reply)
}

fn respond(reply: Result<Bytes, Refused>) -> Response<Body> {
    let (code, body) = match reply {
        Ok(body) => (200, body),
        // Priority and fairness refuses in plain text, and admission with a Status.
        Err(Refused(429, ..)) if fastrand::bool() => (429, "Too many requests".into()),
        Err(refused) => (refused.0, status(&refused).to_string().into()),
    };
    Response::builder().status(code).body(Full::new(body).boxed_unsync()).unwrap()
}

fn status(Refused(code, reason, message): &Refused) -> Value {
    json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message })
}

fn read(world: &mut World, request: &Request) -> Result<Bytes, Refused> {
    if request.resource.is_empty() {
        let resources = [store::SNAPSHOTS, store::GROUP_CONTENTS, "volumeattributesclasses"].map(|name| {
            json!({ "name": name, "singularName": "", "kind": "", "namespaced": true, "verbs": [] })
        });
        return Ok(json!({ "groupVersion": "", "resources": resources }).to_string().into());
    }
    if request.name.is_empty() {
        return Ok(list(world, request));
    }
    let object = world.store.get(&request.resource, &request.name).ok_or(NOT_FOUND)?;
    if request.resource == VOLUMES {
        world.note_live_read(&object);
    }
    Ok(object.json.clone())
}

/// Every page shows the version of the first, which the continue token carries.
fn list(world: &mut World, request: &Request) -> Bytes {
    let token = request.parameter("continue").split_once('/');
    let (version, after) = token.map_or((world.store.version, ""), |t| (t.0.parse().unwrap(), t.1));
    let mut objects = BTreeMap::new();
    let history = &world.store.collection(&request.resource).history;
    for change in history.iter().take_while(|change| change.version <= version) {
        objects.insert(change.object.name(), (change.kind != "DELETED").then_some(&change.object));
    }
    let objects = objects.into_values().flatten();
    let mut rest = objects.filter(|object| object.name() > after && request.selects(object));
    let size = request.parameter("limit").parse().unwrap_or(PAGE_SIZE).min(PAGE_SIZE);
    let page = Vec::from_iter(rest.by_ref().take(size));
    let next = rest.next().map(|_| format!("{version}/{}", page[size - 1].name()));
    let metadata =
        json!({ "resourceVersion": version.to_string(), "continue": next.unwrap_or_default() });
    if let Some(kind) = request.protobuf {
        let items = Vec::from_iter(page.iter().map(|object| &object.value));
        let list = json!({ "metadata": metadata, "items": items });
        return protobuf::encode(&format!("{kind}List"), &list).into();
    }
    let items = Vec::from_iter(page.iter().map(|object| str::from_utf8(&object.json).unwrap()));
    format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(",")).into()
}

fn write(process: &Process, request: &Request) -> Result<Bytes, Refused> {
    let Request { method, resource, name, .. } = request;
    let world = &mut *process.world.lock();
    if resource != LEASES && happens(world.weather.rival_write) {
        world.touch(resource, name);
    }
    let mut body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let result = match *method {
        Method::POST => world.store.create(resource, body),
        Method::DELETE => world.store.delete(resource, name, &body["preconditions"]),
        _ => world.store.get(resource, name).ok_or(NOT_FOUND).and_then(|old| {
            if method == Method::PATCH {
                let patch = std::mem::replace(&mut body, old.value.clone());
                let merge =
                    if request.strategic { store::merge_strategically } else { json_patch::merge };
                merge(&mut body, &patch);
            }
            let fixed = if request.of_status { "spec" } else { "status" };
            if let Some(kept) = old.value.get(fixed) {
                body[fixed] = kept.clone();
            }
            world.store.replace(resource, name, body)
        }),
    };
    match &result {
        Ok(lease) if resource == LEASES => world.note_lease(process, lease),
        Ok(object) => world.wrote(process, method.as_str(), resource, object),
        Err(Refused(_, reason, _)) => {
            world.log(format!("{process}: {method} {resource}/{name}: {reason}"));
        }
    }
    result.map(|object| object.json.clone())
}

fn watch(process: Arc<Process>, request: Request) -> Response<Body> {
    let content_type = if request.protobuf.is_some() { MEDIA_TYPE } else { "application/json" };
    let mut watcher = Watcher { process, seen: 0, request, ended: false };
    watcher.seen = watcher.request.parameter("resourceVersion").parse().unwrap_or_else(|_| {
        // With no version, a watch starts from the current state.
        let object = watcher.process.world.lock().store.all(&watcher.request.resource);
        let object = object.into_iter().filter(|object| watcher.request.selects(object));
        let versions = object.map(|o| o.text("/metadata/resourceVersion").parse::<u64>().unwrap());
        versions.min().map_or(0, |oldest| oldest - 1)
    });
    let stopped = watcher.process.world.lock().server_stopped.clone().cancelled_owned();
    let lines = stream::unfold(watcher, |mut watcher| async move {
        let line = watcher.next().await?;
        watcher.process.reachable().await;
        Some((Ok(Frame::data(line.into())), watcher))
    });
    let body = StreamBody::new(lines.take_until(stopped).fuse()).boxed_unsync();
    Response::builder().header("content-type", content_type).body(body).unwrap()
}

struct Watcher {
    process: Arc<Process>,
    request: Request,
    seen: u64,
    ended: bool,
}

impl Watcher {
    async fn next(&mut self) -> Option<Vec<u8>> {
        let protobuf = self.request.protobuf;
        let line = |change: &str, object: &Value| match protobuf {
            Some(_) if change == "ERROR" => protobuf::frame(change, "Status", object),
            Some(kind) => protobuf::frame(change, kind, object),
            None => format!("{{\"type\":\"{change}\",\"object\":{object}}}\n").into_bytes(),
        };
        if self.ended {
            return None;
        }
        let (kind, object) = loop {
            let changed = match self.poll() {
                Ok(change) => break change,
                Err(changed) => changed,
            };
            if timeout(BOOKMARK_INTERVAL, changed.notified()).await.is_err()
                && self.request.parameter("allowWatchBookmarks") == "true"
            {
                let object = json!({ "metadata": { "resourceVersion": self.seen.to_string() } });
                return Some(line("BOOKMARK", &object));
            }
        };
        let weather = self.process.world.lock().weather;
        if happens(weather.stalled_watch) {
            self.process.world.delay(up_to(pick(&[LONGEST_STALL / 10, LONGEST_STALL]))).await;
        }
        self.process.caught_up(&self.request.resource).await;
        latency().await;
        self.ended = happens(weather.broken_watch);
        if self.ended {
            let expired = status(&Refused(410, "Expired", "too old resource version"));
            return fastrand::bool().then(|| line("ERROR", &expired));
        }
        Some(line(kind, &object.value))
    }

    /// The next change, or else what announces it.
    fn poll(&mut self) -> Result<(&'static str, Arc<Object>), Arc<tokio::sync::Notify>> {
        let store = &mut self.process.world.lock().store;
        let current = store.version;
        let collection = store.collection(&self.request.resource);
        let start = collection.history.partition_point(|change| change.version <= self.seen);
        let next = collection.history[start..].iter().find(|c| self.request.selects(&c.object));
        // A watch from a version that lies ahead is accepted, and waits for it in silence.
        self.seen = next.map_or(current.max(self.seen), |change| change.version);
        next.map(|change| (change.kind, change.object.clone()))
            .ok_or_else(|| collection.changed.clone())
    }
}
