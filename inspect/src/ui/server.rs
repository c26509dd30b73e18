//! The page's HTTP server, and the guard that keeps the user's credentials to the user.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Router;
use axum::extract::{Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use futures::stream::{self, Stream, StreamExt};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{HeaderName, StatusCode};
use k8s_openapi::jiff::Timestamp;
use subtle::ConstantTimeEq;
use tokio::time::sleep;

use super::App;
use super::address::Address;
use super::page::{self, Page, Scene, Sections, StorySection};
use crate::why::{pause_after, read_story};

/// However fast the rows change, a page is rendered no more often than this.
const PACE: Duration = Duration::from_millis(500);

const HEADERS: [(HeaderName, &str); 4] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "no-referrer"),
    (CACHE_CONTROL, "no-store"),
];

pub fn router(app: Arc<App>) -> Router {
    let asset = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(CONTENT_TYPE, kind)], text) })
    };
    Router::new()
        .route("/{token}/", get(whole_page))
        .route("/{token}/events", get(events))
        .route(
            "/{token}/page.css",
            asset("text/css; charset=utf-8", include_str!("../../assets/page.css")),
        )
        .route("/{token}/page.js", asset("text/javascript", include_str!("../../assets/page.js")))
        .route("/{token}/icon.svg", asset("image/svg+xml", include_str!("../../assets/icon.svg")))
        .layer(middleware::from_fn_with_state(app.clone(), guard))
        .with_state(app)
}

/// The token keeps out other local users. The host keeps out a web page whose name has been
/// pointed at loopback. Any port will do, since an SSH tunnel may have another.
async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> impl IntoResponse {
    let host =
        request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let token = request.uri().path().split('/').nth(1).unwrap_or_default();
    let response = if !host.is_some_and(|host| ["127.0.0.1", "localhost"].contains(&host.host())) {
        (StatusCode::FORBIDDEN, "This page answers only as 127.0.0.1 or localhost.\n")
            .into_response()
    } else if !bool::from(token.as_bytes().ct_eq(app.token.as_bytes())) {
        (
            StatusCode::FORBIDDEN,
            "Open the whole address that chandler ui printed. Each run has a new one.\n",
        )
            .into_response()
    } else {
        next.run(request).await
    };
    (HEADERS, response)
}

async fn whole_page(State(app): State<Arc<App>>, Query(address): Query<Address>) -> Response {
    let address = address.trimmed();
    let page = sections(&app, &address).and_then(|sections| {
        Page { cluster: &app.settings.cluster, address: &address, sections }.render()
    });
    match page {
        Ok(html) => Html(html).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// Each event has a section's ID and its new HTML.
async fn events(State(app): State<Arc<App>>, Query(address): Query<Address>) -> impl IntoResponse {
    let address = address.trimmed();
    let mut sent = BTreeMap::new();
    let renderings = stream::select(overviews(app.clone(), address.clone()), stories(app, address));
    let events = renderings.flat_map(move |rendering| {
        stream::iter(match rendering {
            Ok(mut sections) => {
                sections.retain(|(id, html)| sent.insert(*id, html.clone()).as_ref() != Some(html));
                // A line break would end the event's field.
                let event = |(id, html): (_, String)| {
                    Ok(Event::default().id(id).data(html.replace(['\r', '\n'], " ") + " "))
                };
                sections.into_iter().map(event).collect()
            }
            Err(error) => vec![Err(error)],
        })
    });
    Sse::new(events).keep_alive(KeepAlive::default())
}

/// Sampling the pools changes the mirror every few seconds, which keeps the ages current too.
fn overviews(app: Arc<App>, address: Address) -> impl Stream<Item = askama::Result<Sections>> {
    let mut changes = app.mirror.subscribe();
    changes.mark_changed();
    let ticks = stream::unfold((changes, Duration::ZERO), |(mut changes, pause)| async move {
        sleep(pause).await;
        changes.changed().await.ok().map(|()| ((), (changes, PACE)))
    });
    ticks.map(move |()| sections(&app, &address))
}

fn stories(app: Arc<App>, address: Address) -> impl Stream<Item = askama::Result<Sections>> {
    stream::unfold((app, address, Duration::ZERO), |(app, address, pause)| async move {
        sleep(pause).await;
        let reader = app.reader.knowing(app.mirror.borrow().groups.keys().cloned().collect());
        let story = match address.subject()? {
            Ok(subject) => read_story(&reader, &subject).await,
            Err(error) => Err(error),
        };
        let pause = pause_after(story.as_ref().ok());
        let section = StorySection {
            story: story.map_err(|error| format!("{error:#}")),
            now: Timestamp::now(),
        };
        Some((section.render().map(|html| vec![("steps", html)]), (app, address, pause)))
    })
}

fn sections(app: &App, address: &Address) -> askama::Result<Sections> {
    page::sections(&Scene { mirror: &app.mirror.borrow(), address, now: Timestamp::now() })
}
