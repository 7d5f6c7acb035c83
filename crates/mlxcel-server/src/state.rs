//! What every request shares.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::metrics::Metrics;
use crate::models::Models;
use crate::stamps::now;

/// The bodies that are being received or prepared share the memory of this many largest requests.
const LARGEST_BODIES: usize = 4;
const LEAST_BODY_BYTES: usize = 64 << 20;
/// How many requests of each class are prepared at once. The classes are: with media, large and small.
const PREPARERS: usize = 4;
/// Requests that embed or rerank at once. Each holds a thread, and small ones share passes.
const RETRIEVERS: usize = 16;
/// Recordings that are transcribed at once. Each holds a thread, and their windows share passes.
const TRANSCRIBERS: usize = 32;
/// The memory that running and waiting requests may hold in tiles, and in frames of video and of sound.
pub(crate) const TILE_BYTES: usize = 512 << 20;
/// The other memory that running and waiting requests may hold: texts, tokens, tools, grammars and options.
pub(crate) const PREPARED_BYTES: usize = 64 << 20;
/// The memory that requests may hold before they are prepared, beyond the size of their bodies.
pub(crate) const UNPREPARED_BYTES: usize = 128 << 20;

/// The server's settings, apart from those of its models.
pub struct ServerConfig {
    /// The key that every request but `/health` must carry.
    pub api_key: Option<String>,
    /// The web pages that may call the API; `*` is any.
    pub allowed_origins: Vec<String>,
    /// The names that the server is meant to be reached by, besides its addresses and `localhost`.
    pub host_names: Vec<String>,
    /// The largest body that is accepted.
    pub max_request_bytes: usize,
    /// The largest form with a recording, which goes to the disk and not into memory.
    pub max_upload_bytes: usize,
    /// How long a client may stall while it sends a request or reads a reply.
    pub client_timeout: Duration,
}

pub(crate) struct Server {
    pub models: Models,
    pub config: ServerConfig,
    pub metrics: Metrics,
    /// A permit for each sequence that may run or wait.
    pub sequence_permits: Arc<Semaphore>,
    /// The sequences that may run or wait, over all models.
    pub capacity: usize,
    /// This semaphore and the next four have a permit for each byte.
    pub body_bytes: Arc<Semaphore>,
    pub upload_bytes: Arc<Semaphore>,
    pub unprepared_bytes: Arc<Semaphore>,
    pub prepared_bytes: Arc<Semaphore>,
    pub tile_bytes: Arc<Semaphore>,
    pub large_preparers: Arc<Semaphore>,
    pub text_preparers: Arc<Semaphore>,
    pub media_preparers: Arc<Semaphore>,
    pub retrievers: Arc<Semaphore>,
    pub transcribers: Arc<Semaphore>,
    pub stopping: CancellationToken,
    /// When the server started, in Unix seconds.
    pub started: u64,
}

impl Server {
    pub fn new(models: Models, config: ServerConfig) -> Self {
        let capacity = models.capacity();
        let [body_bytes, upload_bytes] = [config.max_request_bytes, config.max_upload_bytes]
            .map(|largest| largest.saturating_mul(LARGEST_BODIES).max(LEAST_BODY_BYTES));
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Self {
            models,
            config,
            metrics: Metrics::new(),
            sequence_permits: permits(capacity),
            capacity,
            body_bytes: permits(body_bytes),
            upload_bytes: permits(upload_bytes),
            unprepared_bytes: permits(UNPREPARED_BYTES),
            prepared_bytes: permits(PREPARED_BYTES),
            tile_bytes: permits(TILE_BYTES),
            large_preparers: permits(PREPARERS),
            text_preparers: permits(PREPARERS),
            media_preparers: permits(PREPARERS),
            retrievers: permits(RETRIEVERS),
            transcribers: permits(TRANSCRIBERS),
            stopping: CancellationToken::new(),
            started: now(),
        }
    }
}
