//! What every request shares.

use std::sync::Arc;
use std::time::Duration;

use mlxcel::Chat;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::metrics::Metrics;
use crate::models::Models;
use crate::stamps::now;

/// The bodies that are being received or prepared hold at most this many of the largest.
const LARGEST_BODIES: usize = 4;
const LEAST_BODY_BYTES: usize = 64 << 20;
/// Requests that are prepared at once: so many with images, and so many without.
const PREPARERS: usize = 4;
/// Requests that embed or rerank at once. Each holds a thread, and small ones share passes.
const RETRIEVERS: usize = 16;
/// What the prompts of running and waiting requests may hold, which is mostly their images' tiles.
pub(crate) const PROMPT_BYTES: usize = 512 << 20;

pub struct Settings {
    pub api_key: Option<String>,
    /// The web pages that may call the API; `*` is any.
    pub allowed_origins: Vec<String>,
    pub max_request_bytes: usize,
    /// How long a client may neither send what it owes nor read what it asked for.
    pub client_timeout: Duration,
    /// The template and its variables, and a system message for chats that have none.
    pub chat: Chat,
}

pub(crate) struct Server {
    pub models: Models,
    pub settings: Settings,
    pub metrics: Metrics,
    /// A permit for each sequence that may run or wait.
    pub places: Arc<Semaphore>,
    pub capacity: usize,
    /// These two have a permit for each byte.
    pub body_bytes: Arc<Semaphore>,
    pub prompt_bytes: Arc<Semaphore>,
    pub text_preparers: Arc<Semaphore>,
    pub image_preparers: Arc<Semaphore>,
    pub retrievers: Arc<Semaphore>,
    pub stopping: CancellationToken,
    pub started: u64,
}

impl Server {
    pub fn new(models: Models, settings: Settings) -> Self {
        let capacity = models.capacity();
        let body_bytes =
            settings.max_request_bytes.saturating_mul(LARGEST_BODIES).max(LEAST_BODY_BYTES);
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Self {
            models,
            settings,
            metrics: Metrics::new(),
            places: permits(capacity),
            capacity,
            body_bytes: permits(body_bytes),
            prompt_bytes: permits(PROMPT_BYTES),
            text_preparers: permits(PREPARERS),
            image_preparers: permits(PREPARERS),
            retrievers: permits(RETRIEVERS),
            stopping: CancellationToken::new(),
            started: now(),
        }
    }
}
