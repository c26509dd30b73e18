//! The scheduler extender's routes. The API server has checked the caller and the body's size.

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Json, Response};
use axum::routing::post;
use chandler_controller::{ExtenderError, ExtenderRequest, Hub};

/// What the scheduler's `urlPrefix` ends with.
pub const PREFIX: &str = "/extender";

/// The `filter` and `prioritize` verbs.
pub fn routes(hub: Hub) -> Router {
    let verbs = Router::new().route("/filter", post(filter)).route("/prioritize", post(prioritize));
    Router::new().nest(PREFIX, verbs).layer(DefaultBodyLimit::disable()).with_state(hub)
}

async fn filter(State(hub): State<Hub>, body: Bytes) -> Response {
    answer(&body, |request| Json(hub.filter(request)).into_response())
}

async fn prioritize(State(hub): State<Hub>, body: Bytes) -> Response {
    answer(&body, |request| Json(hub.prioritize(request)).into_response())
}

fn answer(body: &[u8], reply: impl FnOnce(&ExtenderRequest) -> Response) -> Response {
    let error = match ExtenderRequest::parse(body) {
        Ok(request) => return reply(&request),
        Err(error) => error,
    };
    let code = match error {
        ExtenderError::Malformed(_) => StatusCode::BAD_REQUEST,
        ExtenderError::TooLarge(..) => StatusCode::PAYLOAD_TOO_LARGE,
    };
    (code, Json(serde_json::json!({ "Error": error.to_string() }))).into_response()
}
