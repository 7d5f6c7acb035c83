//! Receives a request's body, within limits that hold over all requests together.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};
use crate::state::Server;

/// A client that sends less than this on average times out, even if it never stalls.
const LEAST_BYTES_PER_SECOND: f64 = 4096.0;
/// A body up to this size takes none of the shared room, so that large ones cannot lock it out.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// Returns the body, and its share of the memory for bodies.
pub(super) async fn receive(
    body: Body,
    server: &Server,
) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let limit = server.config.max_request_bytes;
    let mut incoming = Incoming::new(body, server, limit, &server.body_bytes)?;
    let mut bytes = Vec::new();
    while let Some(data) = incoming.next().await? {
        bytes.extend_from_slice(&data);
    }
    Ok((bytes, incoming.share))
}

/// A body that is arriving.
pub(super) struct Incoming<'a> {
    body: Body,
    server: &'a Server,
    limit: usize,
    pub received: usize,
    deadline: Instant,
    /// Has a permit for each byte that all such bodies may take.
    room: &'a Arc<Semaphore>,
    pub share: OwnedSemaphorePermit,
}

impl<'a> Incoming<'a> {
    pub fn new(
        body: Body,
        server: &'a Server,
        limit: usize,
        room: &'a Arc<Semaphore>,
    ) -> Result<Self> {
        let deadline = Instant::now() + server.config.client_timeout;
        let share = take_share(room, 0)?;
        let mut incoming = Self { body, server, limit, received: 0, deadline, room, share };
        incoming.check_size(incoming.body.size_hint().lower())?;
        Ok(incoming)
    }

    /// The next piece, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let frame = tokio::select! {
            biased;
            frame = timeout_at(self.deadline, self.body.frame()) => frame.map_err(|_| {
                ApiError::fixed(StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive in time")
            })?,
            () = self.server.stopping.cancelled() => {
                return Err(ApiError::fixed(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
            }
        };
        let Some(frame) = frame else { return Ok(None) };
        let frame = frame.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the request's body broke off: {error}"))
                .because("the body broke off")
        })?;
        let data = frame.into_data().unwrap_or_default();
        self.received += data.len();
        self.check_size(self.received as u64)?;
        let earned = Duration::from_secs_f64(data.len() as f64 / LEAST_BYTES_PER_SECOND);
        self.deadline =
            (self.deadline + earned).min(Instant::now() + self.server.config.client_timeout);
        let is_small = self.received <= SMALL_BODY_BYTES;
        let more = take_share(self.room, if is_small { 0 } else { data.len() });
        let more = more.map_err(|error| self.refuse(error))?;
        self.share.merge(more);
        Ok(Some(data))
    }

    /// Most clients read no reply until they have sent everything, so the rest of the body is
    /// received and discarded.
    pub fn refuse(&mut self, error: ApiError) -> ApiError {
        const LINGER: Duration = Duration::from_secs(5);
        let mut body = std::mem::take(&mut self.body);
        let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
        tokio::spawn(tokio::time::timeout(LINGER, discard));
        error
    }

    fn check_size(&mut self, bytes: u64) -> Result<()> {
        if bytes <= self.limit as u64 {
            return Ok(());
        }
        let message = format!("the request is larger than {} bytes", self.limit);
        Err(self.refuse(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)))
    }
}

fn take_share(room: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit> {
    let share = room.clone().try_acquire_many_owned(bytes as u32);
    share.map_err(|_| ApiError::busy("too many large requests are under way"))
}
