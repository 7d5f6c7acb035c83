//! Who may call: the API key, and which web pages.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::page;
use crate::state::{Server, ServerConfig};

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
    let path = request.uri().path();
    let key = config.api_key.as_ref().filter(|_| path != "/health" && !page::is_asset(path));
    check_page(config, &request, key.is_some())?;
    if let Some(key) = key {
        let mut given = keys_in(request.headers());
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

/// Refuses a request that a stranger's web page may have sent.
fn check_page(config: &ServerConfig, request: &Request, needs_key: bool) -> Result<()> {
    let host = request.headers().get(header::HOST).map(HeaderValue::as_bytes);
    let is_meant = host.is_none_or(|host| is_own_name(config, host));
    let is_let_in = match request.headers().get(header::ORIGIN) {
        Some(origin) if is_allowed(&config.allowed_origins, origin) => true,
        Some(origin) if host.is_some_and(|host| is_origin_of(origin, host)) => is_meant,
        // CORS only hides the reply from a page. The request itself must not run either.
        Some(_) => {
            let message =
                "requests from web pages are refused; name this origin with --allow-origin";
            return Err(ApiError::fixed(StatusCode::FORBIDDEN, message));
        }
        // A page whose DNS record now points here (DNS rebinding) sends no `Origin` with a GET. Only
        // the name gives it away.
        None if request.method().is_safe() => {
            let is_open = config.allowed_origins.iter().any(|origin| origin == "*");
            is_meant || is_open || needs_key || request.uri().path() == "/health"
        }
        None => true,
    };
    let message = "the server does not go by this host name; add the name with --allow-host";
    if is_let_in { Ok(()) } else { Err(ApiError::fixed(StatusCode::FORBIDDEN, message)) }
}

/// Whether a `Host` header has an address, a name that no public DNS record can have, or a name that
/// the server was given.
fn is_own_name(config: &ServerConfig, host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else {
        return false;
    };
    let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || matches!(name.rsplit('.').next(), Some("localhost" | "internal"))
        || config.host_names.iter().any(|own| own.eq_ignore_ascii_case(&name))
}

/// The scheme is `https` behind a proxy.
fn is_origin_of(origin: &HeaderValue, host: &[u8]) -> bool {
    let authority = |scheme: &&str| origin.as_bytes().strip_prefix(scheme.as_bytes());
    ["http://", "https://"].iter().filter_map(authority).any(|own| own.eq_ignore_ascii_case(host))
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
