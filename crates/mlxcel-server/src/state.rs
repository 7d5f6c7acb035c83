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
/// Requests that are prepared at once: so many with images, so many large ones and so many others.
const PREPARERS: usize = 4;
/// Requests that embed or rerank at once. Each holds a thread, and small ones share passes.
const RETRIEVERS: usize = 16;
/// What running and waiting requests may hold in images' tiles.
pub(crate) const TILE_BYTES: usize = 512 << 20;
/// What they may hold otherwise: texts, tokens, tools, grammars and options.
pub(crate) const PREPARED_BYTES: usize = 64 << 20;
/// What those that are yet to be prepared may hold, beyond their bodies' size.
pub(crate) const UNPREPARED_BYTES: usize = 128 << 20;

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
    /// These four have a permit for each byte.
    pub body_bytes: Arc<Semaphore>,
    pub unprepared_bytes: Arc<Semaphore>,
    pub prepared_bytes: Arc<Semaphore>,
    pub tile_bytes: Arc<Semaphore>,
    pub large_preparers: Arc<Semaphore>,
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
            unprepared_bytes: permits(UNPREPARED_BYTES),
            prepared_bytes: permits(PREPARED_BYTES),
            tile_bytes: permits(TILE_BYTES),
            large_preparers: permits(PREPARERS),
            text_preparers: permits(PREPARERS),
            image_preparers: permits(PREPARERS),
            retrievers: permits(RETRIEVERS),
            stopping: CancellationToken::new(),
            started: now(),
        }
    }
}
