//! Receives a request's body, within limits that hold over all requests together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};
use crate::state::Server;

/// A client that sends less than this on average times out, even if it never stalls.
const LEAST_BYTES_PER_SECOND: f64 = 4096.0;
/// A body up to this size takes none of the shared memory, so that large ones cannot lock it out.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// Returns the body, and its share of the memory for bodies.
pub(crate) async fn receive(
    mut body: Body,
    server: &Server,
) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let limit = server.config.max_request_bytes;
    let timeout = server.config.client_timeout;
    let mut deadline = Instant::now() + timeout;
    let is_too_large = body.size_hint().lower() > limit as u64;
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is larger than {limit} bytes"),
        )
    };
    let take_share = |bytes: usize| {
        let share = server.body_bytes.clone().try_acquire_many_owned(bytes as u32);
        share.map_err(|_| ApiError::busy("too many large requests are under way"))
    };
    let mut share = take_share(0)?;
    let mut bytes = Vec::new();
    if is_too_large {
        return Err(refuse(body, too_large()));
    }
    loop {
        let frame = tokio::select! {
            biased;
            frame = timeout_at(deadline, body.frame()) => frame.map_err(|_| {
                ApiError::fixed(StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive in time")
            })?,
            () = server.stopping.cancelled() => {
                return Err(ApiError::fixed(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
            }
        };
        let Some(frame) = frame else {
            return Ok((bytes, share));
        };
        let frame = frame.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the request's body broke off: {error}"))
                .because("the body broke off")
        })?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > limit {
            return Err(refuse(body, too_large()));
        }
        let earned = Duration::from_secs_f64(data.len() as f64 / LEAST_BYTES_PER_SECOND);
        deadline = (deadline + earned).min(Instant::now() + timeout);
        let is_small = bytes.len() + data.len() <= SMALL_BODY_BYTES;
        match take_share(if is_small { 0 } else { data.len() }) {
            Ok(more) => share.merge(more),
            Err(error) => return Err(refuse(body, error)),
        }
        bytes.extend_from_slice(&data);
    }
}

/// Most clients read no reply until they have sent everything, so the rest of the body is
/// received and discarded.
fn refuse(mut body: Body, error: ApiError) -> ApiError {
    const LINGER: Duration = Duration::from_secs(5);
    let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
    tokio::spawn(tokio::time::timeout(LINGER, discard));
    error
}
