//! What takes minutes against a real kube-apiserver, on a paused clock.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::*;

#[derive(Deserialize)]
struct Nothing;

impl Listed for Nothing {
    fn resource_version(&self) -> &str {
        ""
    }
}

/// A server of empty lists and quiet watches.
#[derive(Default)]
struct Server {
    version: u64,
    /// Ends the watches of claims after this long, in place of their timeout.
    claims_end_after: Option<Duration>,
    refuses_watches: bool,
    /// The resource of each list so far.
    lists: Vec<String>,
}

fn api(server: &Arc<Mutex<Server>>) -> Api {
    let server = server.clone();
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let mut server = server.lock();
        let resource = request.uri().path().rsplit('/').next().unwrap().to_owned();
        let mut query = form_urlencoded::parse(request.uri().query().unwrap().as_bytes());
        let seconds = query.find(|(name, _)| name == "timeoutSeconds");
        let response = http::Response::builder().version(http::Version::HTTP_2);
        let response = match seconds.map(|(_, seconds)| seconds.parse().unwrap()) {
            None => {
                server.lists.push(resource);
                let list = json!({"metadata": {"resourceVersion": server.version.to_string()}});
                response.body(Full::from(list.to_string()).boxed_unsync())
            }
            Some(_) if server.refuses_watches => {
                response.status(403).body(Full::default().boxed_unsync())
            }
            Some(seconds) => {
                let early = if resource == Resource::CLAIMS.plural {
                    server.claims_end_after
                } else {
                    None
                };
                let end = stream::once(sleep(early.unwrap_or(Duration::from_secs(seconds))));
                let frames = end.map(|()| Ok::<_, Infallible>(Frame::data(Bytes::new())));
                response.body(StreamBody::new(frames).boxed_unsync())
            }
        };
        std::future::ready(response)
    });
    Api::new(kube::Client::new(service, "default"))
}

async fn watch_for(seconds: u64, api: &Api, resource: Resource) {
    let mut watch = Watch::new(api, Query::all(resource), Need::Required);
    timeout(Duration::from_secs(seconds), watch.run::<Nothing>(drop)).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_runs_to_its_timeout_is_resumed_without_a_list() {
    let server = Arc::default();
    watch_for(3600, &api(&server), Resource::CLAIMS).await;
    assert_eq!(server.lock().lists.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_cannot_be_opened_is_listed_again_only_once_it_can() {
    let server = Arc::new(Mutex::new(Server { refuses_watches: true, ..Server::default() }));
    let api = api(&server);
    tokio::join!(watch_for(700, &api, Resource::CLAIMS), async {
        sleep(Duration::from_secs(600)).await;
        assert_eq!(server.lock().lists.len(), 1);
        server.lock().refuses_watches = false;
    });
    assert_eq!(server.lock().lists.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn one_watch_that_sees_the_version_go_back_has_the_others_listed_again() {
    for (later_version, volume_lists) in [(200, 1), (50, 2)] {
        let claims_end_after = Some(Duration::from_secs(60));
        let server = Server { version: 100, claims_end_after, ..Server::default() };
        let server = Arc::new(Mutex::new(server));
        let api = api(&server);
        tokio::join!(
            watch_for(100, &api, Resource::CLAIMS),
            watch_for(100, &api, Resource::VOLUMES),
            async {
                sleep(Duration::from_secs(30)).await;
                server.lock().version = later_version;
            }
        );
        let lists = &server.lock().lists;
        let of_volumes = lists.iter().filter(|listed| *listed == Resource::VOLUMES.plural);
        assert_eq!(of_volumes.count(), volume_lists, "{lists:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_operation_refused_by_priority_and_fairness_pauses_other_requests() {
    let status = r#"{"kind":"Status","code":429}"#;
    let cases = [
        (Resource::CLAIMS, false, "Too many requests", true),
        (Resource::CLAIMS, false, status, false),
        (Resource::CAPACITIES, true, "Too many requests", false),
        (Resource::EVENTS, true, "Too many requests", false),
    ];
    for (resource, background, refusal, pauses) in cases {
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (code, body) = if request.method() == "GET" { (200, "{}") } else { (429, refusal) };
            let response = http::Response::builder().status(code).header("retry-after", "5");
            std::future::ready(response.body(Full::<Bytes>::from(body)))
        });
        let api = Api::new(kube::Client::new(service, "default"));
        let writer = if background { api.background() } else { api.clone() };
        let object = json!({});
        let (refused, waited) =
            tokio::join!(writer.create::<serde_json::Value>(resource, "a", &object), async {
                sleep(Duration::from_secs(1)).await;
                let (key, start) = (ObjectKey::new("b", "other"), Instant::now());
                api.get::<serde_json::Value>(Resource::CLAIMS, &key).await.unwrap();
                start.elapsed()
            });
        assert_eq!(refused.unwrap_err().kind, ErrorKind::Rejected);
        assert_eq!(!waited.is_zero(), pauses, "{resource}: {refusal}");
    }
}
