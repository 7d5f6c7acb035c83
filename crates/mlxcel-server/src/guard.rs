//! Who may call: the API key, and web pages from other origins.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::state::Server;

pub(crate) fn cors(allowed: &[String]) -> CorsLayer {
    let allowed = allowed.to_vec();
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_allowed(&allowed, origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
}

pub(crate) async fn check(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let config = &server.config;
    let headers = request.headers();
    // CORS only hides the reply from a page. The request itself must not run either.
    if headers
        .get(header::ORIGIN)
        .is_some_and(|origin| !is_allowed(&config.allowed_origins, origin))
    {
        return Err(ApiError::fixed(
            StatusCode::FORBIDDEN,
            "requests from web pages are refused; name this origin with --allow-origin",
        ));
    }
    if let Some(key) = &config.api_key
        && request.uri().path() != "/health"
    {
        let mut given = keys_in(headers);
        if !given.any(|given| given.ct_eq(key.as_bytes()).into()) {
            return Err(ApiError::fixed(
                StatusCode::UNAUTHORIZED,
                "the API key is missing or wrong",
            )
            .with_code("invalid_api_key"));
        }
    }
    Ok(next.run(request).await)
}

/// OpenAI's clients send a bearer token, and Anthropic's send a bearer token or `x-api-key`.
fn keys_in(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

fn is_allowed(allowed: &[String], origin: &HeaderValue) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || allowed.trim_end_matches('/') == origin)
}
